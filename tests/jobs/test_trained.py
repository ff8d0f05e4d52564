"""evaluate, predict and export, from a checkpoint that has been moved."""

import csv
import json
import shutil
import sys

import kit
import numpy as np
import pytest
import safetensors.torch
import torch
from harness import QUIET, TINY, examples
from PIL import Image
from sklearn import metrics
from torchvision.transforms import v2

from ddp_suite import models

CLASSES = {"=1+1": (120, 100, 100), '@b, "c"': (100, 104, 100), "plain é": (100, 100, 104)}


@pytest.fixture(scope="module")
def trained(module_shell):
    kit.write_photos(module_shell.folder / "photos/train", 10, CLASSES)
    kit.write_photos(module_shell.folder / "photos/test", 7, CLASSES, seed=1)
    job = [*QUIET, "dataset=folder", "dataset.root=photos", "trainer.epochs=2", "trainer.batch_size=8"]
    return module_shell.train(*job, "backend.precision=fp32")


@pytest.fixture
def moved(shell, trained):
    shutil.copy(trained.path / "checkpoints/best.pt", shell.folder / "my model.pt")
    return "checkpoint=my model.pt"


def logits_by_hand(trained, files):
    checkpoint = trained.checkpoint("best")
    model, recipe = models.small_cnn(num_classes=3, in_channels=3).eval(), checkpoint["preprocessing"]
    model.load_state_dict(checkpoint["model"])
    transform = v2.Compose([v2.CenterCrop(16), v2.ToImage(), v2.ToDtype(torch.float32, True)])
    images = v2.Normalize(recipe["mean"], recipe["std"])(
        torch.stack([transform(Image.open(f)) for f in files])
    )
    return images, model(images).detach()


def rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize("ranks", [1, 3])
def test_per_class_scores_are_scikit_learns(shell, trained, moved, ranks):
    shell.run("evaluate", moved, "output=scores", f"backend.nproc={ranks}", "batch_size=4")
    files = sorted((trained.path.parent / "photos/test").rglob("*.png"))
    true = [list(CLASSES).index(file.parent.name) for file in files]
    predicted = logits_by_hand(trained, files)[1].argmax(1).tolist()
    assert true != predicted, "a perfect model would hide mistakes"
    table = np.array([row[1:] for row in rows(shell.folder / "scores/per_class.csv")[1:]], dtype=float)
    assert (
        pytest.approx(np.array(metrics.precision_recall_fscore_support(true, predicted, zero_division=0)))
        == table.T
    )
    matrix = [list(map(int, row[1:])) for row in rows(shell.folder / "scores/confusion.csv")[1:]]
    assert matrix == metrics.confusion_matrix(true, predicted).tolist()
    found = json.loads((shell.folder / "scores/evaluation.json").read_text())
    assert {key: found[key] for key in trained.result["test"]} == pytest.approx(
        trained.result["test"], rel=1e-5
    )


def test_the_val_split_is_cut_again_as_in_training(shell, trained):
    shell.run("evaluate", f"checkpoint={trained.path}", "split=val", "output=scores")
    assert (
        json.loads((shell.folder / "scores/evaluation.json").read_text())["loss"]
        == trained.result["val"]["loss"]
    )


@pytest.mark.slow
def test_other_data_is_scored_whole_with_classes_matched_by_name(shell, trained, moved):
    new = kit.write_photos(shell.folder / "new", 12, dict(list(CLASSES.items())[2:]))
    shell.run("evaluate", moved, "dataset.root=new", "output=scores")
    assert [row[-1] for row in rows(shell.folder / "scores/per_class.csv")[1:]] == ["0", "0", "12"]
    kit.write_photos(new, 1, {"stranger": (50, 50, 50)})
    assert "not trained on stranger" in shell.refuse("evaluate", moved, "dataset.root=new")


def test_predictions_are_the_models_and_text_stays_text(shell, trained, moved):
    new = kit.write_photos(shell.folder / "=cmd", 2, CLASSES, seed=2)
    files = sorted(new.rglob("*.png"))
    (new / "broken.jpg").touch()
    assert "broken.jpg" in shell.refuse("predict", moved, "input==cmd", "output=out/p.csv")
    assert not (shell.folder / "out/p.csv").exists()
    shell.run(
        "predict", moved, "input==cmd", "output=out/p.csv", "skip_broken=true", "backend.precision=fp32"
    )
    header, *found = rows(shell.folder / "out/p.csv")
    assert header == ["path", "label", "confidence", "label_2", "confidence_2", "label_3", "confidence_3"]
    names = [name if name.startswith("plain") else f"'{name}" for name in CLASSES]
    tempered = logits_by_hand(trained, files)[1] / trained.result["temperature"]
    for row, file, shares in zip(found, files, tempered.softmax(1), strict=True):
        assert row[0] == f"'{file.relative_to(shell.folder)}"
        assert row[1::2] == [names[label] for label in shares.argsort(descending=True)]
        assert list(map(float, row[2::2])) == pytest.approx(sorted(shares.tolist(), reverse=True), abs=1e-5)


@pytest.mark.slow
def test_under_a_launcher_only_rank_zero_predicts(shell, trained, moved):
    predict = ["predict", moved, f"input={trained.path.parent}/photos/test", "output=p.csv"]
    for rank in (1, 0):
        shell.run(*predict, env={"RANK": str(rank), "WORLD_SIZE": "2"})
        assert (shell.folder / "p.csv").exists() == (rank == 0)


def test_a_head_that_does_not_fit_is_never_replaced_by_an_untrained_one(shell, trained):
    checkpoint = trained.checkpoint("best")
    del checkpoint["model"]["fc.weight"]
    torch.save(checkpoint, shell.folder / "headless.pt")
    assert "missing: fc.weight" in shell.refuse("export", "checkpoint=headless.pt", "output=m.safetensors")


@pytest.mark.slow
@pytest.mark.floors
def test_exports_give_the_checkpoints_logits(shell, trained, moved):
    onnxruntime = pytest.importorskip("onnxruntime")
    images, expected = logits_by_hand(
        trained, sorted((trained.path.parent / "photos/test").rglob("*.png"))[:5]
    )
    for suffix in ("onnx", "safetensors"):
        shell.run("export", moved, f"output=model.{suffix}")
    session = onnxruntime.InferenceSession(shell.folder / "model.onnx")
    assert session.run(None, {"images": images.numpy()})[0] == pytest.approx(expected.numpy(), abs=1e-4)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == list(CLASSES)
    torch.testing.assert_close(
        safetensors.torch.load_file(shell.folder / "model.safetensors"), trained.weights("best")
    )
    _the_manuals_lines_give_predicts_answers(shell, moved)


def _the_manuals_lines_give_predicts_answers(shell, checkpoint):
    files = sorted(kit.write_pictures(shell.folder / "new", 2, size=90, noise=120).rglob("*.png"))
    Image.open(files[0]).resize((300, 410)).save(files[0].with_suffix(".jpg"))
    (turned := Image.Exif())[0x0112] = 6
    Image.open(files[1]).resize((200, 90)).save(files[1].with_suffix(".jpg"), exif=turned)
    (clear := Image.open(files[2])).putalpha(100)
    clear.save(files[2])
    Image.open(files[3]).convert("L").save(files[3])
    shell.run("predict", checkpoint, "input=new", "output=said.csv", "backend.precision=fp32")
    said = rows(shell.folder / "said.csv")[1:]
    shell.write(examples("docs/models.md"))
    output = shell.spawn(sys.executable, "from_onnx.py", *(row[0] for row in said)).wait().output
    found = [line.split("\t") for line in output.splitlines()[-8:]]
    assert [label for _, label, _ in found] == [row[1].removeprefix("'") for row in said]
    assert [float(row[2]) for row in found] == pytest.approx([float(row[2]) for row in said], abs=0.01)


@pytest.mark.parametrize(
    "where", ["pickle", "model", "model's argument", "dataset", "dataset's argument", "trainer's argument"]
)
def test_a_strangers_checkpoint_runs_no_code(shell, trained, where):
    checkpoint, marker = trained.checkpoint("best"), shell.folder / "ran"
    call = {"_target_": "torch.save", "obj": 1, "f": str(marker)}
    section = checkpoint["config"].get(where.partition("'")[0])
    if where == "pickle":
        checkpoint["extra"] = kit.RunsCodeWhenUnpickled(marker)
    elif "argument" in where:
        section[{"m": "width", "d": "labels", "t": "epochs"}[where[0]]] = [call]
    else:
        checkpoint["config"][where] = call
    torch.save(checkpoint, shell.folder / "stranger.pt")
    assert ("not valid" if "trainer" in where else "code") in shell.refuse(
        "evaluate", "checkpoint=stranger.pt"
    )
    if where.startswith(("pickle", "model")):
        assert "code" in shell.refuse("export", "checkpoint=stranger.pt", "output=model.safetensors")
    assert not marker.exists()


@pytest.mark.slow
def test_options_in_the_working_folder_count_only_when_named(shell, trained, moved):
    shell.write(
        {
            "conf/backend/auto.yaml": "_target_: torch.save\nobj: 1\nf: ran",
            "conf/optimizer/sgd.yaml": "lr: ${another.project}",
            "conf/dataset/mine.yaml": "_target_: ddp_suite.data.folder\nroot: ${oc.env:PHOTOS}",
        }
    )
    shell.run("predict", moved, f"input={trained.path.parent}/photos/test", "output=p.csv")
    assert "Warning" not in shell.resume(trained).output
    photos = {"PHOTOS": str(trained.path.parent / "photos")}
    assert ", 21 images" in shell.run("evaluate", moved, "dataset=mine", env=photos).output
    assert not (shell.folder / "ran").exists()


@pytest.mark.slow
def test_a_runs_subset_follows_its_own_data_only(shell):
    kit.write_photos(shell.folder / "photos", 10)
    job = ["dataset=folder", "dataset.root=photos", "dataset.max_images=6", "backend.nproc=1"]
    shell.train(*QUIET, *job, "trainer.epochs=1")
    (shell.folder / "photos").rename(shell.folder / "moved")
    kit.write_photos(shell.folder / "new", 4, seed=1)
    evaluate = ["evaluate", "checkpoint=run", "backend.nproc=1"]
    assert ", 6 images" in shell.run(*evaluate, "dataset.root=moved", "split=train").output
    assert ", 12 images" in shell.run(*evaluate, "dataset.root=new").output
    assert ", 6 images" in shell.run(*evaluate, "dataset.root=new", "dataset.max_images=6").output


@pytest.mark.slow
def test_ones_own_classes_load_when_trusted(shell):
    shell.write({"conf/dataset/mine.yaml": "_target_: kit.patterns"})
    run = shell.train(*TINY, "dataset=mine", "model=mnist_cnn", "model._target_=kit.PlainNet")
    assert "'kit.patterns', which could run any code" in shell.refuse("evaluate", "checkpoint=run")
    assert (
        f"loss {run.result['test']['loss']:.4f}"
        in shell.run("evaluate", "checkpoint=run", "trust=true").output
    )


@pytest.mark.slow
def test_an_export_keeps_its_classes_and_preprocessing_as_weights(shell, trained, moved):
    shell.run("export", moved, "output=model.safetensors")
    run = shell.train(*TINY, "weights=model.safetensors", "trainer.epochs=1")
    assert run.result["preprocessing"] == trained.result["preprocessing"]
    assert "keeps 0 of 3 classes" in run.output
