"""What a comparison ranks by and shows first, when nobody names a metric."""

import csv

import kit
import numpy as np

from ddp_suite.callbacks import Checkpoints
from ddp_suite.data import ArrayImages, Source
from ddp_suite.reports.comparison import Comparison
from ddp_suite.reports.tables import write_summary
from ddp_suite.runs.folder import find_runs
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
