"""Folds, groups and balanced sampling."""

import csv
from collections import Counter

import kit
import numpy as np
import pytest
from harness import QUIET, runs_in
from hypothesis import given
from hypothesis import strategies as st

from ddp_suite import data
from ddp_suite.data.order import Order
from ddp_suite.data.splits import folds_of, hold_out_mask

SIZES = st.lists(st.integers(1, 30), min_size=2, max_size=5)


@given(SIZES, st.integers(2, 5), st.integers(0, 9))
def test_folds_share_each_class_evenly(sizes, folds, seed):
    labels = np.repeat(np.arange(len(sizes) + 1), [*sizes, 5])
    found = folds_of(labels, None, folds, seed)
    for own in (found, *(found[labels == label] for label in range(len(sizes)))):
        assert np.ptp(np.bincount(own, minlength=folds)) <= 1


@pytest.mark.parametrize("seed", range(5))
def test_no_group_is_on_both_sides_and_the_rare_class_keeps_its_share(seed):
    generator = np.random.default_rng(seed)
    groups = generator.integers(0, 150, 600)
    labels = ((groups % 5 == 0) ^ (generator.random(600) < 0.03)).astype(np.int64)
    folds = folds_of(labels, groups, 5, seed)
    for is_held in (hold_out_mask(labels, groups, 0.2, seed), *(folds == fold for fold in range(5))):
        assert not set(groups[is_held]) & set(groups[~is_held])
        assert is_held.mean() == pytest.approx(0.2, abs=0.02)
        assert labels[is_held].mean() == pytest.approx(labels.mean(), abs=0.12)


@pytest.mark.parametrize("seed", range(10))
def test_one_large_group_does_not_swallow_the_hold_out(seed):
    groups = np.repeat(np.arange(5), [600, 100, 100, 100, 100])
    assert hold_out_mask(np.arange(1000) % 2, groups, 0.2, seed).sum() == 200


@given(SIZES, st.integers(0, 9))
def test_a_balanced_epoch_draws_equally_from_each_class_and_within_it(sizes, epoch):
    labels = np.repeat(2 * np.arange(len(sizes)), sizes)
    order = Order(len(labels), 4, 0, labels)
    first, end = epoch * order.steps_per_epoch, (epoch + 1) * order.steps_per_epoch
    batches = list(order.micro_batches(first, end, 1, 0, 1))
    drawn = np.bincount(np.concatenate([batch.samples for batch in batches]), minlength=len(labels))
    assert drawn.sum() == len(labels) and np.ptp([drawn[labels == label].sum() for label in set(labels)]) <= 1
    assert all(np.ptp(drawn[labels == label]) <= 1 for label in set(labels))
    numbers = np.concatenate([data.Draws(0, epoch, b.samples, b.repeats).uniform(1) for b in batches])
    assert len(np.unique(numbers)) == len(labels), "a repeat must be augmented anew"
    assert np.array_equal(next(order.micro_batches(end - 1, end, 1, 0, 1)).samples, batches[-1].samples)


@pytest.mark.slow
@pytest.mark.floors
def test_cross_validation_scores_each_image_once_and_makes_one_row(shell):
    files = sorted(kit.write_photos(shell.folder / "photos").rglob("*.png"))
    patients = {str(file): f"p{number // 2}" for number, file in enumerate(files)}
    lines = [
        "file,label,patient",
        *(f"{file.name},{file.parent.name},{patients[str(file)]}" for file in files),
    ]
    shell.write({"photos/labels.csv": "\n".join(lines)})
    job = [*QUIET, "experiment=cross_validate", "dataset=folder", "dataset.root=photos", "dataset.folds=3"]
    job += ["dataset.columns.group=patient", "trainer.epochs=1", "backend.nproc=1", "hydra.sweep.dir=sweep"]
    output = shell.run("train", *job).output
    runs = runs_in(shell.folder / "sweep")
    folds = [[row["image"] for row in csv.DictReader((run.path / "predictions.csv").open())] for run in runs]
    assert len(folds) == 3 and Counter(image for fold in folds for image in fold) == dict.fromkeys(
        patients, 1
    )
    assert sum(len({patients[image] for image in fold}) for fold in folds) == len(set(patients.values()))
    assert "\n1  3 " in output and "\n2  " not in output and "differ in data" not in output
    scored = shell.run("evaluate", "checkpoint=sweep/1").output
    assert f"loss {runs[1].result['val']['loss']:.4f}" in scored
    shell.run("export", "checkpoint=sweep/1", "output=m.safetensors")
    same_data = [text for text in job if text.startswith("dataset")]
    scored = shell.run("evaluate", "weights=m.safetensors", *same_data, "dataset.fold=1").output
    assert f"loss {runs[1].result['val']['loss']:.4f}, {len(folds[1])} images" in scored
    assert "Folds count from 0" in shell.refuse("train", *QUIET, "dataset.folds=3", "dataset.fold=3")
