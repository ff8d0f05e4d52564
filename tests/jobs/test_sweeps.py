import csv
import json
import os
import signal

import pytest
from harness import PLAIN_NET, TINY, TRAIN, assert_same_weights, runs_in, trouble

from ddp_suite.runs.folder import RunFolder
from ddp_suite.runs.job import Job
from ddp_suite.runs.sweep import SweepFolder

JOB = [*TINY, *PLAIN_NET, "backend.nproc=2"]
SERIAL = [*TINY, *PLAIN_NET]
EACH_RANK = "+callbacks.each={_target_:kit.SaveEachRank}"


def summary(shell):
    with (shell.folder / "sweep/summary.csv").open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
def test_rank_counts_really_differ(shell):
    runs = shell.sweep(*TINY, "backend.nproc=1,2", EACH_RANK)
    assert [(run.result["world_size"], run.result["backend"]["collectives"]) for run in runs] == [
        (1, "none"),
        (2, "gloo"),
    ]
    assert len(list(shell.folder.glob("cpus-*.txt"))) == 3
    assert "differ in per-rank batch" in runs[0].output


@pytest.mark.slow
def test_failed_jobs_are_reported_at_once_and_rank_last_while_the_others_go_on(shell):
    runs = shell.sweep(*JOB, "optimizer.lr=0.03,1e30,-1,0.0001,0.05", *trouble("raise", 1, rank=1), status=1)
    assert [run.result["status"] for run in runs] == ["failed", "diverged", "failed", "finished", "finished"]
    output = runs[0].output
    assert (
        output.index("ZeroDivisionError")
        < output.index("Job 1:")
        < output.index("diverged")
        < output.index("Job 2:")
    )
    rows = summary(shell)
    assert [row["optimizer.lr"] for row in rows[:2]] == ["0.05", "0.0001"]
    assert (
        float(rows[0]["val_accuracy"]) == runs[4].result["val"]["accuracy"] > float(rows[1]["val_accuracy"])
    )
    assert [row["val_accuracy"] for row in rows[2:]] == [""] * 3


def test_fail_fast(shell):
    runs = shell.sweep(*SERIAL, "optimizer.lr=0.1,1e30,0.2", "sweep.fail_fast=true", status=1)
    assert [run.result["status"] for run in runs] == ["finished", "diverged"]
    assert len(summary(shell)) == 2


@pytest.mark.slow
def test_an_interrupted_sweep_continues_and_never_reuses_other_settings(shell):
    job = [*SERIAL, *trouble("SIGTERM", 6), "trainer.log_every_steps=1"]
    first, partial = shell.sweep(*job, "trainer.epochs=1,2,3", status=143)
    assert "hydra.sweep.dir=" in first.output
    assert (first.result["status"], partial.result["status"]) == ("finished", "interrupted")
    untouched = (first.path / "result.json").read_bytes()
    runs = shell.sweep(*job, "trainer.epochs=1,2,3")
    assert (first.path / "result.json").read_bytes() == untouched
    assert [(run.result["steps"], run.result["resumed_at_steps"]) for run in runs] == [
        (4, []),
        (8, [6]),
        (12, []),
    ]
    assert runs[1].bits() == shell.train(*job).bits()

    runs = shell.sweep(*job, "trainer.epochs=4,1")
    assert {run.path.name: run.result["steps"] for run in runs} == {"0": 4, "1": 8, "2": 12, "0_1": 16}
    assert sorted(row["trainer.epochs"] for row in summary(shell)) == ["1", "4"]


@pytest.mark.slow
@pytest.mark.floors
def test_optuna_searches_on_validation_and_survives_a_diverged_trial(shell):
    pytest.importorskip("optuna")
    search = [
        *SERIAL,
        "experiment=search_lr",
        "hydra.sweeper.n_trials=6",
        "hydra.sweeper.sampler.seed=1",
        "+dataset.mislabel_val=true",
    ]
    runs = shell.sweep(*search, "optimizer.lr=choice(1e30,0.000001,0.05)", status=1)
    assert {run.result["status"] for run in runs} == {"finished", "diverged"}
    scores = [
        (run.result["val"]["accuracy"], run.result["test"]["accuracy"]) for run in runs if run.result["val"]
    ]
    assert max(scores) != max(scores, key=lambda score: score[1])
    assert f"best_value: {max(scores)[0]}" in (shell.folder / "sweep/optimization_results.yaml").read_text()


@pytest.mark.slow
def test_a_study_storage_that_optuna_cannot_use_is_refused(shell):
    if not pytest.importorskip("optuna").__version__.startswith("2."):
        pytest.skip("this Optuna can")
    search = [*SERIAL, "experiment=search_lr", "hydra.sweeper.storage=sqlite:///study.db"]
    assert "cannot use SQLAlchemy 2" in shell.refuse("train", *search)
    assert not list(shell.folder.glob("[!.]*"))


@pytest.mark.slow
def test_a_search_goes_on_from_its_database(shell):
    optuna = pytest.importorskip("optuna", minversion="3")
    storage = f"sqlite:///{shell.folder}/study.db"
    search = [*SERIAL, "experiment=search_lr", "hydra.sweeper.n_trials=2", "hydra.sweeper.study_name=lr"]
    for seed in (0, 1):
        runs = shell.sweep(
            *search, f"hydra.sweeper.storage='{storage}'", f"hydra.sweeper.sampler.seed={seed}"
        )
    trials = optuna.load_study(study_name="lr", storage=storage).trials
    tried = {run.checkpoint()["config"]["optimizer"]["lr"]: run.result["val"]["accuracy"] for run in runs}
    assert len(trials) == 4 and {trial.params["optimizer.lr"]: trial.value for trial in trials} == tried


@pytest.mark.slow
@pytest.mark.floors
@pytest.mark.parametrize(
    "launcher",
    [
        "hydra/launcher=submitit_local hydra.launcher.tasks_per_node=2",
        pytest.param(
            "hydra/launcher=slurm",
            marks=[
                pytest.mark.slurm,
                pytest.mark.skipif(
                    not os.environ.get("DDP_SUITE_TEST_SLURM"), reason="set DDP_SUITE_TEST_SLURM=1"
                ),
            ],
        ),
    ],
)
def test_submitits_tasks_are_one_run(shell, launcher):
    pytest.importorskip("submitit")
    (run,) = shell.sweep(*SERIAL, *launcher.split())
    assert (run.result["world_size"], len(summary(shell))) == (2, 1)
    assert_same_weights(run.weights(), shell.train(*JOB).weights())


@pytest.mark.slow
@pytest.mark.floors
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_jobs_side_by_side_have_their_own_cores(shell):
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    jobs = [
        *SERIAL,
        "hydra/launcher=side_by_side",
        "seed=1,2",
        EACH_RANK,
        "hydra.sweep.dir=sweep",
    ]
    command = shell.spawn(*TRAIN, "-m", *jobs, *trouble("pause", 1))
    command.wait_for(lambda: list(shell.folder.glob("cpus-*.txt")))  # One ends while the other is held.
    (shell.folder / "go-on").touch()
    command.wait()
    first, second = (set(json.loads(file.read_text())) for file in shell.folder.glob("cpus-*.txt"))
    assert first | second == os.sched_getaffinity(0)
    assert not first & second
    assert len(runs_in(shell.folder / "sweep")) == len(summary(shell)) == 2


@pytest.mark.slow
def test_a_finished_job_is_not_reused_for_other_data(shell):
    sweep = [
        "train",
        "-m",
        *SERIAL,
        "dataset._target_=kit.patterns_from_environment",
        "hydra.sweep.dir=sweep",
    ]
    for salt in "010":
        shell.run(*sweep, env={"KIT_SALT": salt})
    assert [run.path.name for run in runs_in(shell.folder / "sweep")] == ["0", "0_1"]


@pytest.mark.slow
def test_a_swept_groups_own_keys_can_be_set_and_a_bad_config_stops_only_its_job(shell):
    (run,) = shell.sweep(*TINY, "model=timm,resnet9", "model.width=4", "trainer.epochs=1", status=2)
    assert "model.name needs a value" in run.output
    assert run.weights()["fc.weight"].shape == (3, 32)
    own_key = ["model=quick_cnn,quick_cnn", "model.mirror=true"]  # The default model has no such key.
    runs = shell.sweep(*TINY, *own_key, "model.width=2", "trainer.max_steps=1", into="b")
    assert [run.checkpoint()["config"]["model"]["mirror"] for run in runs] == [True, True]


@pytest.mark.slow
def test_a_signal_during_a_jobs_last_step_still_stops_the_sweep(shell):
    (run,) = shell.sweep(*JOB, "seed=1,2", *trouble("SIGTERM", 8, rank=1), status=143)
    assert run.result["status"] == "finished"


@pytest.mark.slow
@pytest.mark.parametrize("tasks", [1, 2])
def test_submitit_requeues_a_preempted_job(shell, tasks):
    pytest.importorskip("submitit")
    launcher = ["hydra/launcher=submitit_local", f"hydra.launcher.tasks_per_node={tasks}"]
    job = [*SERIAL, "sync=exact", "+dataset.train=500", "trainer.epochs=1"]
    command = shell.start(
        "train",
        "-m",
        *job,
        *launcher,
        "+callbacks.crawl._target_=kit.Crawl",
        *trouble("crawl", 2),
        "hydra.sweep.dir=sweep",
    )
    command.wait_for((shell.folder / "troubled").exists)
    for task in (
        p
        for p in command.family()
        if "submitit.core._submit" in p.cmdline() and "submitit.local._local" in p.parent().cmdline()
    ):
        task.send_signal(signal.SIGUSR2)
    command.wait_for(lambda: runs_in(shell.folder / "sweep")[0].result["resumed_at_steps"])
    (shell.folder / "hurry").touch()
    command.wait()
    (run,) = runs_in(shell.folder / "sweep")
    assert run.bits() == shell.train(*job).bits() and len(summary(shell)) == 1


def test_a_job_reads_no_other_jobs_config(tmp_path, monkeypatch):
    sweep, read = SweepFolder(tmp_path), []
    jobs = [
        Job({"seed": n, "task": {}, "choices": {}}, RunFolder(tmp_path / f"new{n}"), "") for n in range(20)
    ]
    for number, job in enumerate(jobs):
        stored = job.config | {"seed": float(number), "weights": None, "format_version": 2}
        RunFolder(tmp_path / str(number)).write_config(stored)
    sweep.index_earlier_runs("launch")
    read_config = RunFolder.read_config
    monkeypatch.setattr(RunFolder, "read_config", lambda run: read.append(run) or read_config(run))
    found = [sweep.folder_for(job, "launch", str) for job in jobs]
    assert found == read == [RunFolder(tmp_path / str(number)) for number in range(20)]
