"""What a comparison ranks by and shows first, when nobody names a metric."""

import csv
from functools import partial

import kit
import numpy as np
import torch

from ddp_suite.callbacks import Checkpoints
from ddp_suite.data import ArrayImages, Source
from ddp_suite.reports.comparison import Comparison
from ddp_suite.reports.predictions import Predictions
from ddp_suite.reports.tables import figure_columns, write_summary
from ddp_suite.runs.files import read_csv, write_csv
from ddp_suite.runs.folder import RunFolder, find_runs
from ddp_suite.tasks import MultiLabel


def test_runs_are_ranked_by_the_loss_that_they_monitor(fit, tmp_path):
    runs = [fit(callbacks=[Checkpoints("val_loss")], trainer={"epochs": n}, into=f"runs/{n}") for n in (1, 3)]
    comparison = Comparison(find_runs([tmp_path / "runs"]))
    assert comparison.figure == "val_loss"
    assert [row.mean("val_loss") for row in comparison.rows] == sorted(r.result["val"]["loss"] for r in runs)


def test_a_tasks_own_metric_leads_the_summary_and_the_history(fit, tmp_path):
    plain = kit.patterns()
    data = Source(plain.classes, ArrayImages(plain.train.pixels, np.eye(3)[plain.train.labels]))
    run = fit(data=data, task=MultiLabel())
    assert list(run.result["history"])[:4] == ["train_loss", "val_loss", "val_map", "lr"]
    write_summary(Comparison(find_runs([run.path])), tmp_path / "summary.csv")
    header, line = csv.reader((tmp_path / "summary.csv").read_text().splitlines())
    assert (header[1], float(line[1])) == ("val_map", run.result["val"]["map"])


def test_drawn_rates_are_shown_with_the_digits_that_tell_them_apart(fit, tmp_path):
    for rate in (0.012345678901234567, 0.012335678901234567, 0.2):
        fit(optimizer=partial(torch.optim.SGD, lr=rate), trainer={"epochs": 1}, into=f"runs/{rate}")
    rows = Comparison(find_runs([tmp_path / "runs"])).rows
    assert {row.settings["optimizer.lr"] for row in rows} == {"0.01235", "0.01234", "0.2"}


def test_predictions_have_each_images_group(fit, tmp_path):
    plain = kit.patterns(train=90)
    data = Source(plain.classes, plain.train, groups=[f"name {n // 3}" for n in range(90)])
    run = fit(data=data, dataset={"val_fraction": 0.3})
    found = Predictions.read(RunFolder(run.path), "val")
    patients = [int(image) // 3 for image in found.images]
    assert len(set(zip(patients, found.groups, strict=True))) == len(set(patients)) == found.groups.max() + 1
    assert "name" not in (run.path / "predictions.csv").read_text()

    # An earlier release wrote no groups.
    old = fit(data=data, dataset={"val_fraction": 0.3}, trainer={"epochs": 1}, into="old")
    with_groups = Comparison(find_runs([run.path, old.path])).verdicts
    file = old.path / "predictions.csv"
    write_csv(file, [line[:-1] for line in read_csv(file)])
    assert Comparison(find_runs([run.path, old.path])).verdicts == with_groups and with_groups[1].half_width


def test_each_row_is_timed_to_the_best_score_that_all_have_reached(fit, tmp_path):
    job = {"data": kit.patterns(val=200), "trainer": {"epochs": 6}}
    runs = [
        fit(optimizer=partial(torch.optim.SGD, lr=rate), into=f"runs/{rate}", **job) for rate in (0.3, 0.03)
    ]
    curves = [{r["elapsed"]: r["metrics"]["val_accuracy"] for r in run.records("epoch")} for run in runs]
    common = min(max(curve.values()) for curve in curves)
    times = [min(seconds for seconds, score in curve.items() if score >= common) for curve in curves]
    assert times[0] < max(curves[0]) and common < max(curves[0].values())
    comparison = Comparison(find_runs([tmp_path / "runs"]))
    assert figure_columns(comparison)[f"seconds to {common:.2%}"] == [f"{own:.1f}" for own in times]
    assert [comparison.seconds_to_common_score(row.runs[0]) for row in comparison.rows] == times
