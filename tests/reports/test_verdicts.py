"""Verdicts on real runs."""

import csv
import json
import shlex
import shutil

import numpy as np
import pytest
from harness import PLAIN_NET, QUIET, TESTS, TINY, Run, needs_mpi
from scipy import stats

from ddp_suite.reports.charts import line_widths
from ddp_suite.reports.comparison import Comparison
from ddp_suite.reports.conclusion import answer, format_comparison
from ddp_suite.reports.predictions import Predictions
from ddp_suite.runs.files import read_csv, write_csv
from ddp_suite.runs.folder import RunFolder

JOB = [*TINY, *PLAIN_NET, "+dataset.val=400", "trainer.log_every_steps=1"]


def lines(file):
    with file.open(newline="") as text:
        return list(csv.DictReader(text))


def compare(*runs, metric=None, margin=None):
    return Comparison([RunFolder(run.path) for run in runs], metric, margin)


def words(comparison):
    return [verdict.word for verdict in comparison.verdicts]


def copy(run, folder, **result):
    twin = Run(shutil.copytree(run.path, folder))
    (twin.path / "result.json").write_text(json.dumps(run.result | result))
    return twin


@pytest.fixture(scope="module")
def runs(module_shell):
    """By rate, then seed."""
    grid = ["optimizer.lr=0.05,0.0500001,1e-9,1e9", "seed=1,2,3"]
    found = module_shell.sweep(*JOB, *grid, "sweep.margin=0.07", status=1)
    return [found[start : start + 3] for start in range(0, 12, 3)]


@pytest.mark.slow
def test_a_sweep_ends_in_verdicts(runs):
    summary = lines(runs[0][0].path.parent / "summary.csv")
    assert {(line["optimizer.lr"], line["verdict"]) for line in summary} == {
        ("0.05", "best"),
        ("0.0500001", "tied"),
        ("1e-09", "worse"),
        ("1e+09", ""),
    }
    worse = next(line for line in summary if line["verdict"] == "worse")
    means = [np.mean([run.result["val"]["accuracy"] for run in seeds]) for seeds in runs[:3]]
    assert float(worse["difference"]) == pytest.approx(means[2] - means[0])
    assert float(worse["difference_low"]) < float(worse["difference"]) < float(worse["difference_high"]) < 0
    tied = next(line for line in summary if line["verdict"] == "tied")
    seed_noise = np.std([run.result["val"]["accuracy"] for run in runs[0]])
    assert float(tied["difference_high"]) < seed_noise  # Pairing cancels it.
    output = runs[0][0].output
    assert (
        "#1 (optimizer.lr=0.05) is best" in output
        and "#2 is tied with it, within 7 points; #3 is worse." in output
    )
    assert "seed noise" not in output and "1000000000" not in output


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["accuracy", "loss"])
def test_probes_are_paired_by_image_and_one_seed_of_training_is_trusted_less(runs, metric, tmp_path):
    pair = [copy(run, tmp_path / run.path.name, steps=0) for run in (runs[0][0], runs[2][0])]
    first, other = (
        [
            float(line["loss"] if metric == "loss" else line["true"] == line["label"])
            for line in lines(run.path / "predictions.csv")
            if line["split"] == "val"
        ]
        for run in pair
    )
    comparison = compare(*reversed(pair), metric=f"val_{metric}")
    assert words(comparison) == ["best", "worse"]
    expected = stats.ttest_rel(other, first).confidence_interval()
    assert comparison.verdicts[1].interval == pytest.approx(expected, abs=0.002)
    assert "seed noise" not in format_comparison(comparison)
    trained = compare(runs[0][0], runs[2][0], metric=f"val_{metric}")
    assert trained.verdicts[1].half_width > 2 * comparison.verdicts[1].half_width
    assert "guess at seed noise" in format_comparison(trained)


@pytest.mark.slow
def test_one_seed_is_undecided_and_the_printed_command_settles_it(shell):
    job = [*JOB, "trainer.epochs=3", "sweep.margin=0.02", "optimizer.lr=0.05,0.0500001"]
    output = shell.sweep(*job, into="my sweep")[0].output
    assert "leads, with" in output and "#2 is undecided" in output and "fastest" not in output
    (advice,) = json.loads((shell.folder / "my sweep/sweep.json").read_text())["advice"]
    assert f"\n  {advice['command']}\n" in output
    output = shell.run(*shlex.split(advice["command"])[1:], env={"COLUMNS": "60"}).output
    assert output.count("Already finished") == 2 and "#2 is tied with it" in output
    tables = [line for line in output.splitlines() if line[:3] in ("#  ", "1  ", "2  ")]
    assert max(map(len, tables)) <= 60 and "parameters" in "".join(tables)


@pytest.mark.slow
def test_tied_needs_the_margin_and_an_interval_stays_within_the_metric(runs):
    close = [*runs[0], *runs[1]]
    assert [words(compare(*close, margin=margin))[1] for margin in (0.001, 0.1)] == ["undecided", "tied"]
    assert compare(*close, margin=0.001).verdicts[1].seeds_needed is None  # An image is 0.0025.
    wide = compare(*runs[0][:2], *runs[2][1:])
    first, verdict = wide.rows[0].mean("val_accuracy"), wide.verdicts[1]
    assert verdict.difference - verdict.half_width < -first
    assert 0 <= first + verdict.interval[0] < first + verdict.interval[1] <= 1


@pytest.mark.slow
def test_a_setting_that_diverged_with_one_seed_cannot_win(runs, tmp_path):
    wild = copy(runs[0][2], tmp_path / "wild", status="diverged")
    comparison = compare(*runs[0][:2], wild, *runs[2])
    assert comparison.rows[0].settings == {"optimizer.lr": "1e-09"} and words(comparison) == ["best", "worse"]
    assert "since a run diverged" in format_comparison(comparison)


@pytest.mark.slow
def test_with_no_val_split_there_is_no_winner(shell):
    found = shell.sweep(*JOB, "dataset.train_on_val=true", "optimizer.lr=1e-9,0.05")
    summary = lines(shell.folder / "sweep/summary.csv")
    assert [(line["optimizer.lr"], line["verdict"]) for line in summary] == [("1e-09", ""), ("0.05", "")]
    assert float(summary[0]["test_accuracy"]) < float(summary[1]["test_accuracy"])
    assert "There is no winner" in found[0].output


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["val_macro_f1", "balanced_accuracy", "val_auc", "train_loss"])
def test_any_monitored_metric_ranks_and_is_judged(runs, metric):
    comparison = compare(*runs[2], *runs[0], metric=metric)
    assert (comparison.rows[0].settings, words(comparison)) == ({"optimizer.lr": "0.05"}, ["best", "worse"])
    assert ("luck of the images" in format_comparison(comparison)) == (metric in ("val_auc", "train_loss"))


@pytest.mark.slow
def test_seeds_alone_give_a_mean(runs):
    mean = np.mean([run.result["val"]["accuracy"] for run in runs[0]])
    assert answer(compare(*runs[0])) == f"The mean of 3 runs is val accuracy {mean:.2%}."


@pytest.mark.slow
def test_other_seeds_can_be_compared_and_a_run_made_twice_counts_once(runs, tmp_path):
    unpaired = compare(*runs[0], *runs[2][1:]).verdicts[1]
    good, bad = ([run.result["val"]["accuracy"] for run in own] for own in (runs[0], runs[2][1:]))
    assert unpaired.difference == pytest.approx(np.mean(bad) - np.mean(good))
    assert unpaired.word == "worse" and unpaired.half_width > stats.t.ppf(0.975, 3) * stats.sem(good)
    once, twice = (
        compare(runs[0][0], runs[2][0], *more) for more in ([], [copy(runs[2][0], tmp_path / "b")])
    )
    assert once.verdicts == twice.verdicts


@pytest.mark.slow
def test_runs_on_other_data_get_no_verdict(runs, shell):
    comparison = compare(runs[0][0], shell.train(*JOB, "seed=1", "optimizer.lr=0.05", "+dataset.salt=1"))
    assert words(comparison) == [None, None]
    assert "cannot be judged" in answer(comparison) and "the data or the folds" in format_comparison(
        comparison
    )


@pytest.mark.slow
def test_the_first_releases_runs_report_without_a_verdict(shell):
    for name in "ab":
        run = Run(shutil.copytree(TESTS / "fixtures/format1", shell.folder / name))
    config = run.path / "config.yaml"
    config.write_text(config.read_text().replace("lr: 0.01", "lr: 0.02"))
    assert "For #2: no verdict" in shell.run("report", "a", "b").output


@pytest.mark.slow
def test_a_cut_predictions_file_is_named_and_not_used(runs, shell):
    cut = copy(runs[2][0], shell.folder / "cut").path / "predictions.csv"
    cut.write_bytes(cut.read_bytes()[:2000])
    output = shell.run("report", runs[0][0].path, "cut").output
    assert f"{cut} is damaged" in output and "For #2: no verdict" in output


@pytest.mark.slow
def test_the_fastest_of_the_tied_is_named_only_if_it_is_faster(runs, tmp_path):
    def at_speed(run, speed):
        twin = copy(run, tmp_path / str(len(list(tmp_path.iterdir()))), images_per_second=speed)
        records = twin.records()
        for number, record in enumerate(records):
            record["metrics"]["images_per_second"] = speed * (1 + 0.1 * (-1) ** number)
        (twin.path / "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        return twin

    def said(speed, **more):
        speeds = [1000, speed, 9000]
        return answer(compare(*(at_speed(run, speeds[n]) for n in range(3) for run in runs[n]), **more))

    assert "fastest is #2 (optimizer.lr=0.0500001), at 2,000 images/s, 2.00x as fast as #1." in said(2000)
    assert "none is faster beyond noise" in said(1020)
    assert "fastest" not in said(3000, margin=0)


@pytest.mark.slow
def test_folds_are_paired(shell):
    job = [*JOB, "+dataset.train=150", "dataset.folds=3", "dataset.fold=0,1,2", "optimizer.lr=0.05,1e-9"]
    found = shell.sweep(*job)
    comparison = compare(*found)
    gaps = np.diff([run.result["val"]["accuracy"] for run in found])[::2]
    assert words(comparison) == ["best", "worse"]
    assert comparison.verdicts[1].half_width >= stats.t.ppf(0.975, 2) * stats.sem(gaps)
    assert words(compare(*found[:-1])) == [None, None]
    lucky = copy(found[0], shell.folder / "lucky", val=found[0].result["val"] | {"accuracy": 1.0})
    config = lucky.path / "config.yaml"
    config.write_text(config.read_text().replace("lr: 0.05", "lr: 0.06"))
    assert words(compare(lucky, *found)) == ["best", "worse", None]  # It lacks two folds.


@pytest.mark.slow
@needs_mpi
def test_compare_backends_isolates_the_machine_and_plain_ddp_is_explained(shell):
    job = [*QUIET, "experiment=compare_backends", "trainer.epochs=1", "trainer.max_steps=3"]
    found = shell.sweep(*job)
    assert [line["verdict"] for line in lines(shell.folder / "sweep/summary.csv")] == [
        "best",
        *["identical"] * 3,
    ]
    assert len({run.result["weights_hash"] for run in found}) == 1
    assert "#2, #3 and #4 have the same weights" in found[0].output
    plain = shell.sweep(*job, "backend=cpu_gloo", "sync=ddp", "sweep.objective=val_loss", into="plain")
    assert plain[0].result["weights_hash"] != plain[1].result["weights_hash"]
    for expected in ("val loss", "BatchNorm's batch (", "sync=exact gives", "ddp-suite verify"):
        assert expected in plain[0].output
    wide = shell.sweep(*job, "backend=cpu_gloo", "backend.nproc=1,6", "backend.timeout=0", into="6", status=2)
    assert [RunFolder(run.path).read_config()["sync"]["shards"] for run in wide] == [6, 6]


@pytest.mark.slow
def test_the_same_weights_that_score_otherwise_are_not_identical(runs, tmp_path):
    mirrored = copy(runs[2][0], tmp_path / "other", weights_hash=runs[0][0].result["weights_hash"])
    assert compare(runs[0][0], mirrored).verdicts[1].difference < 0


@pytest.mark.slow
def test_odd_class_names_and_sets_of_labels_are_read_back(runs, tmp_path):
    classes = ["=1+1", "-", "'quoted', and\nbroken"]
    run = copy(runs[0][0], tmp_path / "run", classes=classes, val={"count": 2})
    cells = [
        ["val", "@a", "=1+1|-", "", 0.5, 1, 0.1, 0.2, 0.3],
        ["val", "b", classes[2], "-", 0.5, 1, 1, 1, 1],
    ]
    write_csv(run.path / "predictions.csv", cells)
    assert [line[:4] for line in read_csv(run.path / "predictions.csv")] == [line[:4] for line in cells]
    found = Predictions.read(RunFolder(run.path), "val")
    assert (found.true.tolist(), found.labels.tolist()) == ([[1, 1, 0], [0, 0, 1]], [[0, 0, 0], [0, 1, 0]])


def test_curves_that_coincide_get_nested_widths():
    same, apart = ([1, 2], [0.5, 0.9]), ([1, 2], [0.5, 0.7])
    widths = line_widths([same, apart, same, ([1, 2], [0.5, 0.9001])])
    assert widths[0] > widths[2] + 2 > widths[3] + 4 and widths[1] == widths[3]


@pytest.mark.slow
def test_a_metric_on_a_small_scale_is_judged_on_that_scale(runs, tmp_path):
    def with_error(run, error):
        known = run.result["higher_is_better"] | {"error": False}
        score = run.result["val"] | {"error": error}
        twin = copy(run, tmp_path / run.path.name, val=score, higher_is_better=known)
        config = twin.path / "config.yaml"
        config.write_text(config.read_text().replace("margin: 0.07", "margin: null"))
        return twin

    both = [with_error(run, 1e-6 * (10 * n + seed)) for n in (1, 2) for seed, run in enumerate(runs[n][::-1])]
    assert words(compare(*both, metric="val_error")) == ["best", "worse"]


@pytest.mark.slow
def test_another_global_batch_is_not_the_same_thing(runs, shell):
    first, other = runs[0][0], copy(runs[2][0], shell.folder / "other")
    shutil.copy(first.path / "config.yaml", other.path)
    change = {"batch_size": 2 * first.result["batch_size"], "world_size": 2 * first.result["world_size"]}
    said = format_comparison(compare(first, copy(other, shell.folder / "wider", **change)))
    assert "differ in global batch" in said and "the same thing" not in said
