"""Through whole commands: no score on images that the weights have seen, and none on stale data."""

import csv
import json
import os
import shutil
from pathlib import Path

import kit
import numpy as np
import pytest
import tifffile
import torch
from harness import QUIET, Run, runs_in

PHOTOS = [*QUIET, "dataset=folder", "dataset.root=photos", "backend.nproc=1", "trainer.epochs=1"]
PHOTOS += ["dataset.val_fraction=0.25", "trainer.batch_size=8"]
pytestmark = pytest.mark.slow


def scored(folder):
    return {Path(row["image"]).name for row in csv.DictReader((folder / "predictions.csv").open())}


def swap(first, second):
    """Their content, and nothing that `ls -l` shows."""
    contents = first.read_bytes(), second.read_bytes()
    for file, content in zip((second, first), contents, strict=True):
        times = file.stat()
        file.write_bytes(content)
        os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))


@pytest.fixture
def photos(shell):
    """All of one size in bytes."""
    files = sorted(kit.write_photos(shell.folder / "photos", 8).rglob("*.png"))
    for file in files:
        file.write_bytes(file.read_bytes().ljust(2000, b"\0"))
    return files


def test_what_a_run_trained_on_is_never_scored_by_it_or_its_heirs(shell, photos):
    held_out = scored(shell.train(*PHOTOS).path)
    folds = [option for option in PHOTOS if "val_fraction" not in option]
    swept = shell.sweep(*folds, "weights=run", "dataset.folds=2", "dataset.fold=0,1")
    assert scored(swept[0].path) | scored(swept[1].path) == held_out and len(held_out) == 6
    heir = shell.train(*PHOTOS, "weights=sweep/0", "dataset.split_seed=5", "backend.nproc=2", into="heir")
    assert scored(heir.path) <= scored(swept[0].path) and "were not trained on" in heir.output

    shutil.rmtree(shell.folder / "sweep")
    before = scored(heir.path)
    assert scored(shell.resume(heir, "trainer.epochs=2").path) == before
    assert len(heir.checkpoint()["seen"]) == 24 - len(before)
    shell.run("evaluate", "checkpoint=heir", "output=same")
    assert scored(shell.folder / "same") == before

    kit.write_photos(shell.folder / "photos", 1, {"blue": kit.COLOURS["blue"]}, seed=6)
    shutil.copytree(shell.folder / "photos", shell.folder / "copy")
    for name, more in {"added": [], "copied": ["dataset.root=copy"]}.items():
        shell.run("evaluate", "checkpoint=run", *more, f"output={name}")
        assert scored(shell.folder / name) == held_out | {"blue_6_0.png"}
    shell.run("evaluate", "checkpoint=run", "dataset.root=copy", "dataset.score_seen=true", "output=all")
    assert len(scored(shell.folder / "all")) == 25


def test_a_checkpoint_that_lists_no_images_is_known_by_its_data_or_refused(shell, photos):
    run = shell.train(*PHOTOS)
    unlisted = {
        key: own for key, own in run.checkpoint("best").items() if not key.startswith(("seen", "content"))
    }
    torch.save(unlisted, shell.folder / "old.pt")
    heir = shell.train(*PHOTOS, "weights=old.pt", "dataset.split_seed=5", into="heir")
    assert scored(heir.path) <= scored(run.path)
    photos[0].unlink()
    assert "dataset.score_seen=true" in shell.refuse("evaluate", "checkpoint=old.pt")
    assert "dataset.score_seen=true" in shell.refuse("train", *PHOTOS, "weights=old.pt")


def test_a_resume_takes_a_copy_of_its_data_and_no_other_pixels(shell, photos):
    run = shell.train(*PHOTOS)
    shutil.copytree(shell.folder / "photos", shell.folder / "copy")
    assert "already finished" in shell.train(*PHOTOS, "resume=auto").output
    swap(photos[0], photos[-1])
    assert "on other data" in shell.refuse("train", *PHOTOS, "resume=auto", "hydra.run.dir=run")
    assert "not what this run was trained on" in shell.refuse("train", "resume=run", "trainer.epochs=2")
    assert shell.resume(run, "dataset.root=copy", "trainer.epochs=2").result["status"] == "finished"


def test_a_continued_sweep_trains_again_on_new_pixels_or_from_new_weights(shell, photos):
    weights = shell.train(*PHOTOS).weights()

    def sweep(shift):
        torch.save({key: value + shift for key, value in weights.items()}, shell.folder / "start.pt")
        return len(shell.sweep(*PHOTOS, "weights=start.pt", "seed=1"))

    assert [sweep(0), sweep(0), sweep(1)] == [1, 1, 2]
    swap(photos[0], photos[-1])
    assert sweep(1) == 3
    assert len({run.result["data_fingerprint"] for run in runs_in(shell.folder / "sweep")}) == 1
    assert "differ in data" in shell.run("report", "sweep").output


@pytest.mark.parametrize("order", ["numeric", "text"])
def test_an_outside_head_has_one_order_in_train_and_evaluate(shell, order):
    greys = {str(number): (30 + 17 * number,) * 3 for number in range(12)}
    kit.write_photos(shell.folder / "photos", 4, greys)
    names = sorted(greys, key=int if order == "numeric" else str)
    centres = torch.tensor([greys[name][0] / 255 for name in names])
    # The nearest centre to a picture's mean.
    head = {"2.weight": 2000 * centres[:, None].repeat(1, 3) / 3, "2.bias": -1000 * centres**2}
    torch.save(head, shell.folder / "head.pt")
    job = ["model._target_=kit.MeanColour", "weights=head.pt", "dataset=folder", "dataset.root=photos"]
    job += ["model=mnist_cnn", "dataset.image_size=16", "dataset.mean=[0]", "dataset.std=[1]"]
    training = [*job, *QUIET, "backend.nproc=1", "trainer.epochs=1", "optimizer.lr=0"]
    for command in (["evaluate", *job], ["train", *training]):
        assert "dataset.classes=text" in shell.refuse(*command)
    shell.run("evaluate", *job, f"dataset.classes={order}", "output=scored")
    assert json.loads((shell.folder / "scored/evaluation.json").read_text())["accuracy"] == 1
    shell.train(*training, f"dataset.classes={order}")
    assert Run(shell.folder / "run").result["val"]["accuracy"] == 1


def test_what_a_model_cannot_be_scored_on_rightly_is_refused(shell, photos):
    rows = [f"{file.name},{n % 2},{n // 2 % 2},{n // 4 % 2}" for n, file in enumerate(photos)]
    shell.write({"photos/labels.csv": "\n".join(["file,a,b,c", *rows])})
    shell.train(*PHOTOS, "task=multilabel")
    fewer = ["evaluate", "checkpoint=run", "dataset.columns.label=[a,b]"]
    assert "no column for c" in shell.refuse(*fewer)
    shell.run(*fewer, "dataset.classes=[a,b,c]")

    tifffile.imwrite(shell.folder / "deep.tif", np.arange(4096, dtype=np.uint16).reshape(64, 64))
    predict = ["predict", "checkpoint=run", "input=deep.tif", "output=a.csv"]
    assert "values from 0 to 4095" in shell.refuse(*predict)
    shell.run(*predict, "value_range=[0,4095]")

    torch.save(kit.MeanColour(1000).state_dict(), shell.folder / "imagenet.pt")
    outside = ["model=mnist_cnn", "model._target_=kit.MeanColour", "weights=imagenet.pt", "dataset=folder"]
    kit.write_photos(shell.folder / "others")
    assert "how its images were prepared" in shell.refuse("evaluate", *outside, "dataset.root=others")
