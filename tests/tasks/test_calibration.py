"""The temperature that is fitted on val."""

import csv

import kit
import numpy as np
import pytest
import torch
from torch.nn import functional

from ddp_suite.callbacks import Checkpoints
from ddp_suite.reports.scores import remark_on_chance
from ddp_suite.tasks import calibration
from ddp_suite.tasks.calibration import fit_temperature, tempered_confidence
from ddp_suite.training import evaluation


@pytest.mark.parametrize("temperature", [0.2, 1, 6])
@pytest.mark.parametrize("classes", [2, 50])
def test_the_temperature_by_which_labels_were_drawn_is_found(temperature, classes):
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(6000, classes, generator=generator)
    labels = torch.multinomial(logits.softmax(1), 1, generator=generator)[:, 0]
    probabilities = (logits * temperature).softmax(1)
    found = fit_temperature(probabilities, labels)
    assert found == pytest.approx(temperature, rel=0.06)
    accuracy = (logits.argmax(1) == labels).float().mean().item()
    assert tempered_confidence(probabilities, found).mean().item() == pytest.approx(accuracy, abs=0.02)


def test_a_split_with_no_mistake_gives_the_confidence_that_its_size_supports():
    labels = torch.arange(18) % 2
    probabilities = functional.one_hot(labels).float().softmax(1)
    confidence = tempered_confidence(probabilities, fit_temperature(probabilities, labels))
    assert confidence.tolist() == pytest.approx([19 / 20] * 18, abs=0.002)


def test_a_timid_models_confidence_is_its_accuracy_and_its_labels_are_its_own(fit):
    data = kit.patterns(val=300, test=300)
    model = kit.PlainNet()
    run = fit(model, data, loss=torch.nn.CrossEntropyLoss(label_smoothing=0.7))
    rows = [row for row in csv.DictReader((run.path / "predictions.csv").open()) if row["split"] == "test"]
    with torch.no_grad():
        logits = model(kit.normalised(data.test.pixels))
    accuracy = run.result["test"]["accuracy"]
    confidence = [float(row["confidence"]) for row in rows]
    assert abs(np.mean(confidence) - accuracy) < 0.05 < abs(logits.softmax(1).amax(1).mean() - accuracy)
    assert [row["label"] for row in rows] == [f"class{label}" for label in logits.argmax(1)]
    tempered = (logits / run.checkpoint("best")["temperature"]).softmax(1).amax(1)
    assert confidence == pytest.approx(tempered.tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("classes", "images", "score", "is_chance"),
    [
        (10, 100, 0.13, True),
        (10, 100, 0.2, False),
        (2, 2, 1, False),
        (2, 78, 0.5, True),
        (102, 1020, 0.03, False),
    ],
)
def test_chance_goes_by_the_classes_and_the_images(classes, images, score, is_chance):
    val = {"balanced_accuracy": score, "count": images}
    result = {"status": "finished", "val": val, "history": {}, "classes": range(classes), "steps": 9}
    assert ("ended at chance" in (remark_on_chance(result) or "")) == is_chance


def test_a_large_split_gets_its_auc_at_the_end_unless_it_is_monitored_and_the_same_temperature(
    fit, monkeypatch
):
    monkeypatch.setattr(calibration, "_MOST_VALUES", 1)
    monkeypatch.setattr(calibration, "_FEWEST_IMAGES", 7)  # Some batches have none of them.
    job = {"data": kit.patterns(val=200), "trainer": {"eval_batch_size": 16}}
    whole = fit(into="whole", **job)
    monkeypatch.setattr(evaluation, "_MOST_PROBABILITIES_EACH_EPOCH", 500)
    brief = fit(into="brief", **job)
    assert (
        brief.result["history"] | {"val_auc": whole.result["history"]["val_auc"]} == whole.result["history"]
    )
    assert "val_auc" not in brief.result["history"] and brief.result["val"] == whole.result["val"]
    assert brief.checkpoint("best")["temperature"] == whole.checkpoint("best")["temperature"] != 1
    monitored = fit(into="monitored", callbacks=[Checkpoints(monitor="val_auc")], **job)
    assert monitored.result["history"] == whole.result["history"]
