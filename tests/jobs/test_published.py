"""evaluate, predict and export on a model that no run has trained, and what a run says of each image."""

import csv
import json
import sys

import kit
import numpy as np
import pytest
import safetensors
import torch
import torchvision
from harness import QUIET, TINY, TRAIN
from PIL import Image

from ddp_suite import models


def rows(file):
    with file.open(newline="") as text:
        return list(csv.DictReader(text))


@pytest.mark.slow
def test_a_pretrained_model_as_it_is(shell):
    """torchvision finds the file in its own cache."""
    torch.manual_seed(0)
    published, hub = torchvision.models.resnet18().eval(), shell.folder / "torch/hub/checkpoints"
    weights, env = torchvision.models.ResNet18_Weights.DEFAULT, {"TORCH_HOME": str(shell.folder / "torch")}
    hub.mkdir(parents=True)
    torch.save(published.state_dict(), hub / weights.url.rpartition("/")[2])
    classes = {"n01443537": (200, 30, 30), "n02123045": (30, 30, 200)}
    files = sorted(
        kit.write_photos(shell.folder / "photos", 2, classes=classes, size=(300, 260)).rglob("*.png")
    )
    with torch.no_grad():
        logits = published(torch.stack([weights.transforms()(Image.open(file)) for file in files]))
    model, fp32 = ["model=resnet18", "model.pretrained=true"], "backend.precision=fp32"
    assert (
        "precision fp32" in shell.run("predict", *model, fp32, "input=photos", "output=a.csv", env=env).output
    )
    said = rows(shell.folder / "a.csv")
    assert [row["label"] for row in said] == [weights.meta["categories"][n] for n in logits.argmax(dim=1)]
    shell.run("export", *model, "output=m.safetensors", env=env)
    with safetensors.safe_open(shell.folder / "m.safetensors", "pt") as file:
        assert json.loads(file.metadata()["classes"])[1] == "goldfish"
    pytest.importorskip("timm")  # It knows the folders' names.
    shell.run("evaluate", *model, fp32, "dataset=folder", "dataset.root=photos", "output=scored", env=env)
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor([1, 1, 281, 281])).item()
    assert json.loads((shell.folder / "scored/evaluation.json").read_text())["loss"] == pytest.approx(
        loss, 1e-3
    )


@pytest.mark.slow
def test_a_file_of_weights_is_told_what_it_does_not_say(shell):
    photos = kit.write_photos(shell.folder / "photos", size=(16, 16))
    model = models.small_cnn(num_classes=3, in_channels=3).eval()
    torch.save(model.state_dict(), shell.folder / "w.pt")
    pixels = torch.from_numpy(np.stack([Image.open(file) for file in sorted(photos.rglob("*.png"))]))
    expected = model((pixels.permute(0, 3, 1, 2) / 255 - 0.5) / 0.25).softmax(dim=1).amax(dim=1).tolist()
    predict = ["predict", "weights=w.pt", "input=photos", "output=a.csv"]
    assert "does not say how its images were prepared" in shell.refuse(*predict)
    told = [
        f"dataset.image_size={pixels.shape[1]}",
        "dataset.mean=[.5,.5,.5]",
        "dataset.std=[.25]",
        "backend.precision=fp32",
    ]
    shell.run(*predict, *told, "classes=[x,y,z]")
    said = rows(shell.folder / "a.csv")
    assert [float(row["confidence"]) for row in said] == pytest.approx(expected, abs=1e-5) and said[0][
        "label"
    ] in "xyz"
    output = shell.run(
        "evaluate", "weights=w.pt", *told, "dataset=folder", "dataset.root=photos", "output=b"
    ).output
    assert "in this order: blue, green, red" in output
    assert [float(row["confidence"]) for row in rows(shell.folder / "b/predictions.csv")] == pytest.approx(
        expected, abs=1e-5
    )
    assert "checkpoint needs a value" in shell.refuse(
        "predict", "model=resnet18", "input=photos", "output=a.csv"
    )


@pytest.mark.slow
def test_a_run_lists_its_predictions_and_names_a_class_that_it_never_predicts(shell):
    classes = {"-1": (200, 30, 30), "+1": (30, 30, 200), "=1+1": (200, 30, 30)}
    for seed, split in enumerate(("train", "val", "test")):
        kit.write_photos(shell.folder / "photos" / split, seed=seed, classes=classes)
    job = ["dataset=folder", "dataset.root=photos", "loss.class_weights=[1,1,0]", "trainer.epochs=12"]
    run = shell.train(*QUIET[:1], *job, "callbacks.checkpoints.monitor=val_macro_f1", "backend.nproc=2")
    table = rows(run.path / "predictions.csv")
    assert list(table[0]) == ["split", "image", "true", "label", "confidence", "loss"]
    assert {row["true"] for row in table} == {"-1", "+1", "'=1+1"}
    for split in ("val", "test"):
        own = [row for row in table if row["split"] == split]
        assert all(f"/{split}/{row['true'].lstrip(chr(39))}/" in row["image"] for row in own)
        assert np.mean([row["true"] == row["label"] for row in own]) == run.result[split]["accuracy"]
        assert np.mean([float(row["loss"]) for row in own]) == pytest.approx(run.result[split]["loss"])
    assert "Never predicted on val or test: =1+1" in run.output
    sheet = np.array(Image.open(run.path / "mistakes.png").convert("RGB")).astype(int)
    assert (sheet[..., 0] - sheet[..., 2] > 100).mean() > 0.1 and not (
        sheet[..., 2] - sheet[..., 0] > 100
    ).any()
    lines = [line for line in run.output.splitlines() if line.startswith("Epoch")]
    (header,) = (line for line in run.output.splitlines() if "train loss" in line)
    assert " lr " in header and "val macro_f1" in header
    assert [line for line in lines if "(best)" in line][-1].startswith(f"Epoch {run.result['best_epoch']}/")
    ours = [line for line in run.output.splitlines() if "peer ranks" not in line]  # torch 2.8's gloo prints.
    assert not [line for line in ours if len(line) > 100 and str(shell.folder) not in line]


@pytest.mark.slow
def test_the_first_line_comes_before_torch_is_loaded(shell):
    command = shell.spawn(sys.executable, "-X", "importtime", TRAIN[1], *TINY, "trainer.max_steps=1")
    output = command.wait().output
    assert output.index("Starting") < output.index("| torch\n" if "| torch\n" in output else " torch\n")
