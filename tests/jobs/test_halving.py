"""`hydra/sweeper=halving`, on real runs."""

import csv
import json
import math
import shlex
import shutil
from collections import Counter

import mlflow
import numpy as np
import pytest
import torch
from harness import PLAIN_NET, TINY, TRAIN, Run, runs_in, trouble

from ddp_suite.errors import UserError
from ddp_suite.jobs.commands.halving import HalvingSettings
from ddp_suite.jobs.config.arguments import parse
from ddp_suite.jobs.config.space import settings_of
from ddp_suite.training.pausing import Pause

# 36 steps, with pauses after 9, inside an epoch, and after 18, at an epoch's end.
JOB = [*TINY, *PLAIN_NET, "+dataset.train=96", "+dataset.val=90", "trainer.epochs=6", "sync=exact"]
HALVING = ["hydra/sweeper=halving", "hydra.sweeper.factor=2", "hydra.sweeper.max_seeds=3"]
SWEEP = [*JOB, *HALVING, "hydra.sweeper.finalists=2", "optimizer.lr=1e-9,0.004,0.02,1e30,0.001"]
SMALL = [*JOB, *HALVING, "hydra.sweeper.finalists=1", "hydra.sweeper.max_seeds=2", "optimizer.lr=1e-9,0.02"]
TRACKED = ["mlflow.enabled=true", "mlflow.wait_seconds=120"]


def by_name(runs):
    return {run.result["name"].removeprefix("optimizer.lr="): run for run in runs}


def ending(folder):
    """All that a sweep decides."""
    keys = ("status", "steps", "weights_hash", "pauses", "val", "test")
    return {name: [run.result.get(key) for key in keys] for name, run in by_name(runs_in(folder)).items()}


def advice(folder):
    return json.loads((folder / "sweep.json").read_text())["advice"]


@pytest.fixture(scope="module")
def unbroken(module_shell):
    return by_name(module_shell.sweep(*SWEEP, *TRACKED, "mlflow.register_as=winner"))


@pytest.mark.slow
def test_losers_stop_early_and_a_survivor_has_the_bits_of_a_run_that_never_paused(unbroken, shell):
    firsts = {name: (run.result["status"], run.result["steps"]) for name, run in unbroken.items()}
    assert firsts["1e-09 seed=0"] == ("dropped", 9) and firsts["0.001 seed=0"] == ("dropped", 18)
    assert firsts["1e+30 seed=0"][0] == "diverged"
    assert firsts["0.02 seed=0"] == firsts["0.004 seed=0"] == ("finished", 36)
    for name in ("1e-09 seed=0", "0.001 seed=0"):
        assert [file.name for file in (unbroken[name].path / "checkpoints").iterdir()] == ["best.pt"]
    plain = shell.train(*JOB, "optimizer.lr=0.02")
    survivor = unbroken["0.02 seed=0"]
    assert survivor.result["resumed_at_steps"] == [9, 18]
    for key in ("weights_hash", "history", "val"):
        assert survivor.result[key] == plain.result[key]
    assert survivor.result["pauses"]["0.5"]["latest"]["loss"] == plain.result["history"]["val_loss"][2]

    dropped = Run(shutil.copytree(unbroken["0.001 seed=0"].path, shell.folder / "dropped"))
    again = shell.resume(dropped, "mlflow.enabled=false")
    assert again.bits() == shell.train(*JOB, "optimizer.lr=0.001", into="low").bits()


@pytest.mark.slow
def test_new_seeds_give_the_score_and_only_the_winner_is_tested(unbroken):
    tested = {name for name, run in unbroken.items() if run.result["test"]}
    assert tested == {"0.02 seed=1", "0.02 seed=2"}
    for name, run in unbroken.items():
        assert any("test_loss" in record["metrics"] for record in run.records()) == (name in tested)
    mean = np.mean([unbroken[name].result["val"]["accuracy"] for name in tested])
    folder = unbroken["0.02 seed=0"].path.parent
    verdict = json.loads((folder / "sweep.json").read_text())["verdict"]
    assert verdict.startswith("#1 (optimizer.lr=0.02)") and f"{mean:.2%}" in verdict
    lines = list(csv.DictReader((folder / "summary.csv").read_text().splitlines()))
    assert {line["seed"] for line in lines if line["verdict"] == "best"} == {"1", "2"}
    images = 16 * sum(run.result["steps"] for name, run in unbroken.items() if name.endswith("seed=0"))
    winner, saved, *_ = advice(folder)
    assert winner["command"] == "optimizer.lr=0.02"
    assert f"took {images:,} images" in saved["text"] and f"grid's {5 * 6 * 96:,}" in saved["text"]


@pytest.mark.slow
def test_the_console_the_page_and_mlflow_agree_and_a_dropped_run_is_no_failure(
    unbroken, module_shell, browser
):
    folder = module_shell.folder / "sweep"
    verdict = json.loads((folder / "sweep.json").read_text())["verdict"]
    last_fit = advice(folder)[-1]["command"]
    for output in (unbroken["0.02 seed=0"].output, module_shell.run("report", folder).output):
        assert verdict in output and last_fit in output
    page = browser.new_page()
    page.goto((folder / "report.html").as_uri())
    assert (
        page.inner_text("#answer") == verdict and page.locator(".advice code").last.inner_text() == last_fit
    )
    assert {"Where each setting stopped", "The score against each parameter"} < {
        *page.locator("h2").all_inner_texts()
    }

    client = mlflow.MlflowClient(f"sqlite:///{module_shell.folder}/mlflow.db")
    tracked = client.search_runs([client.get_experiment_by_name("ddp-suite").experiment_id])
    (parent,) = (run for run in tracked if "mlflow.parentRunId" not in run.data.tags)
    assert len(tracked) == len(unbroken) + 1
    assert Counter((run.data.tags["status"], run.info.status) for run in tracked) == {
        ("finished", "FINISHED"): len(unbroken) - 2,
        ("dropped", "FINISHED"): 2,
        ("diverged", "FAILED"): 1,
    }
    note = parent.data.tags["mlflow.note.content"]
    assert note.replace("\\", "").startswith(verdict) and last_fit in note.replace("\\\n    ", "")
    assert max(len(line) for line in note.splitlines() if line.startswith("    ")) < 100
    (version,) = client.search_model_versions()
    (registered,) = (run for run in unbroken.values() if run.result["mlflow_run_id"] == version.run_id)
    assert parent.data.metrics["best_val_accuracy"] == registered.result["val"]["accuracy"]
    assert registered.result["test"] and "test_accuracy" in parent.data.metrics


@pytest.mark.slow
def test_the_last_fit_runs_as_printed_and_trains_on_val(unbroken, module_shell, shell):
    command = shlex.split(advice(module_shell.folder / "sweep")[-1]["command"])
    run = shell.train(*command[2:], "mlflow.enabled=false", "mlflow.register_as=null")
    assert run.result["image_counts"] == {"train": 96 + 90, "test": 13}
    assert run.checkpoint()["config"]["optimizer"]["lr"] == 0.02 and run.result["test"]


@pytest.mark.slow
def test_killed_twice_it_ends_as_the_unbroken_sweep_did(unbroken, module_shell, shell):
    job = ["train", "-m", *SWEEP, "trainer.checkpoint_every_steps=5", *trouble("pause", 16)]
    job.append("hydra.sweep.dir=sweep")
    # First amid the steps that are averaged for the second pause, and then in a new seed's run.
    for stage in ("50% of their steps", "new seeds"):
        (troubled := shell.folder / "troubled").touch()
        command = shell.start(*job)
        command.wait_for(lambda: stage in command.output)  # noqa: B023
        troubled.unlink()
        command.wait_for(troubled.exists)
        command.kill()
        command.wait(None)
    shell.run(*job)
    assert len(runs_in(shell.folder / "sweep")) == len(unbroken)
    assert ending(shell.folder / "sweep") == ending(module_shell.folder / "sweep")
    assert any(15 in run.result["resumed_at_steps"] for run in runs_in(shell.folder / "sweep"))


@pytest.fixture(scope="module")
def small(module_shell):
    module_shell.sweep(*SMALL, into="small")
    return ending(module_shell.folder / "small")


@pytest.mark.slow
def test_under_torchrun_rank_0_chooses_for_all(small, shell):
    shell.write({"go.py": "from ddp_suite.cli import main\nraise SystemExit(main())"})
    shell.torchrun("go.py", "train", "-m", *SMALL, "backend.nproc=auto", "hydra.sweep.dir=sweep").wait()
    assert {run.result["world_size"] for run in runs_in(shell.folder / "sweep")} == {2}
    assert ending(shell.folder / "sweep") == small


@pytest.mark.slow
@pytest.mark.parametrize("launcher, plugin", [("side_by_side", "joblib"), ("submitit_local", "submitit")])
def test_hydras_launchers_run_its_rounds(small, shell, launcher, plugin):
    pytest.importorskip(f"hydra_plugins.hydra_{plugin}_launcher")
    job = [*SMALL, f"hydra/launcher={launcher}", "hydra.sweeper.max_seeds=1", "hydra.sweep.dir=sweep"]
    shell.spawn(*TRAIN, "-m", *job).wait()
    found = ending(shell.folder / "sweep")
    assert found["1e-09 seed=0"] == small["1e-09 seed=0"]
    assert found["0.02 seed=0"][:-1] == small["0.02 seed=0"][:-1] and found["0.02 seed=0"][-1]


@pytest.mark.slow
def test_it_needs_a_val_split_and_a_setting_that_does_not_diverge(shell):
    job = ["train", "-m", *SMALL]
    assert "needs a val split" in shell.refuse(*job, "dataset.train_on_val=true")
    assert "only the winner on test" in shell.refuse(*job, "trainer.eval_split=test")
    assert "sweep.margin=0.02" in shell.refuse(*job, "sweep.margin=2")
    assert "No run has finished" in shell.run(*job, "optimizer.lr=1e30,1e31", status=1).output


RECIPE = """
defaults:
  - override /hydra/sweeper: halving
hydra:
  mode: MULTIRUN
  sweeper:
    finalists: 1
    max_seeds: 1
    params: {optimizer.momentum: "0.1,0.2", optimizer.weight_decay: 0.003, dataset.fold: "0,1"}
"""


@pytest.mark.slow
def test_the_last_fit_of_a_recipe_with_folds_needs_no_val(shell):
    shell.write({"experiments/mine.yaml": RECIPE})
    job = [*JOB, "experiment=mine", "dataset.folds=2", "optimizer.momentum=0.8", "optimizer.lr=1e-9,0.05"]
    job += [
        "scheduler=plateau",
        "+callbacks=early_stopping",
        "mlflow.tracking_uri=http://127.0.0.1/?token=abc",
    ]
    runs = shell.sweep(*job)
    assert [run.result["status"] for run in runs] == ["dropped"] * 2 + ["finished"] * 2
    *_, last_fit, password = advice(shell.folder / "sweep")
    assert "abc" not in last_fit["command"] and "***" in password["text"]
    run = shell.train(*shlex.split(last_fit["command"])[2:])
    config = run.checkpoint()["config"]
    assert [config["optimizer"][key] for key in ("lr", "momentum", "weight_decay")] == [0.05, 0.8, 0.003]
    assert config["trainer"]["epochs"] == round(np.mean([own.result["best_epoch"] for own in runs[2:]]))


def test_the_mean_is_of_the_last_third_and_keeps_an_infinite_mask():
    model = torch.nn.Linear(1, 1)
    model.register_buffer("mask", torch.tensor([0, -math.inf]))
    pause = Pause(0.1, 90, warmup_steps=12, state={})
    for step in range(1, 13):
        model.weight.data.fill_(step)
        pause.observe(step, model)
    assert (pause.step, pause.mean["weight"].item()) == (12, np.mean([9, 10, 11, 12]))
    assert pause.mean["mask"].tolist() == [0, -math.inf]


@pytest.mark.parametrize(
    "count, rungs",
    [(3, []), (4, [(1 / 3, 3)]), (27, [(1 / 9, 9), (1 / 3, 3)]), (10, [(1 / 9, 4), (1 / 3, 3)])],
)
def test_rungs(count, rungs):
    assert HalvingSettings().rungs(count) == rungs


def drawn(*sweeps, trials, seed=0):
    found = settings_of(list(map(parse, sweeps)), trials, seed)
    return [[text.partition("=")[2] for text in column] for column in zip(*found, strict=True)]


def test_draws_cover_each_range_evenly_with_few_digits():
    sweeps = "a=tag(log,interval(1e-4,1))", "b=interval(0.99,0.999)", "c=int(interval(1,4))", "d=x,y"
    rates, betas, whole, names = drawn(*sweeps, trials=20)
    assert Counter(math.floor(math.log10(float(rate))) for rate in rates) == dict.fromkeys(range(-4, 0), 5)
    assert all(float(rate) == float(f"{float(rate):.3g}") for rate in rates)
    assert len(set(betas)) == 20 and all(0.99 <= float(beta) <= 0.999 for beta in betas)
    assert Counter(whole) == dict.fromkeys("1234", 5) and Counter(names) == {"x": 10, "y": 10}
    assert drawn(*sweeps, trials=20)[0] == rates != drawn(*sweeps, trials=20, seed=1)[0]


def test_a_grid_is_whole_unless_there_are_fewer_trials():
    grid = [parse("a=range(4)"), parse("+b=x,y")]
    assert len(settings_of(grid, None, 0)) == len(settings_of(grid, 100, 0)) == 8
    assert len(some := set(settings_of(grid, 7, 0))) == 7 and some < set(settings_of(grid, None, 0))


@pytest.mark.parametrize(
    "sweep, trials, said",
    [
        ("a=interval(0,1)", None, "n_trials"),
        ("a=tag(log,interval(0,1))", 3, "above 0"),
        ("a=interval(2,1)", 3, "low number"),
        ("a=range(1000000000)", 3, "100,000"),
    ],
)
def test_bad_ranges_are_refused(sweep, trials, said):
    with pytest.raises(UserError, match=said):
        settings_of([parse(sweep)], trials, 0)
