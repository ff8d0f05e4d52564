import os
import signal
import time

import psutil
import pytest
from harness import TINY, TRAIN, Run, trouble, wait_until

BASE = [*TINY, "backend.nproc=2", "trainer.epochs=3"]
ENDLESS = [*BASE, "trainer.epochs=100000", "+dataset.train=5000", "hydra.run.dir=run"]


def start(shell, *overrides):
    command = shell.start("train", *ENDLESS, *overrides)
    command.wait_for((shell.folder / "troubled").exists)
    return command


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "target"),
    [
        *((name, "parent") for name in ("SIGTERM", "SIGUSR1", "SIGUSR2", "SIGINT")),
        *((name, "rank 1") for name in ("SIGUSR2", "SIGINT")),
        *((name, "every process") for name in ("SIGTERM", "SIGINT", "SIGHUP")),
    ],
)
def test_a_signal_stops_all_ranks_at_one_step_and_saves(shell, name, target):
    command, number = start(shell, *trouble("crawl", 2, rank=1), "loader.workers=1"), getattr(signal, name)
    rank_one = int((shell.folder / "troubled").read_text())
    os.kill({"parent": command.pid, "rank 1": rank_one, "every process": -command.pid}[target], number)
    output, run = command.wait(128 + number).output, Run(shell.folder / "run")
    assert f"Stopped by {name}" in output
    assert f"ddp-suite train resume={run.path}" in output
    assert "Traceback" not in output
    assert run.result["status"] == "interrupted"
    assert run.checkpoint()["step"] == run.result["steps"] >= 2


@pytest.mark.slow
def test_a_terminal_that_goes_away_saves_the_run(shell):
    ours, theirs = os.openpty()
    command = shell.spawn(
        "sh", "-c", f'exec "$@" <>{os.ttyname(theirs)} >&0 2>&0', "sh", *TRAIN, *ENDLESS, *trouble("crawl", 2)
    )
    command.wait_for((shell.folder / "troubled").exists)
    os.close(ours)
    os.close(theirs)
    command.wait(128 + signal.SIGHUP)
    run = Run(shell.folder / "run")
    assert (run.result["status"], run.result["steps"]) == ("interrupted", run.checkpoint()["step"])


@pytest.mark.slow
def test_under_nohup_a_hangup_changes_nothing(shell):
    command = shell.spawn("nohup", *TRAIN, *BASE, *trouble("pause", 2), "loader.workers=1")
    command.wait_for((shell.folder / "troubled").exists)
    os.killpg(command.pid, signal.SIGHUP)
    (shell.folder / "go-on").touch()
    assert "Finished after 12 steps" in command.wait().output


@pytest.mark.slow
def test_a_second_ctrl_c_ends_it_at_once(shell):
    command = start(shell, *trouble("hang", 2, rank=1))
    os.killpg(command.pid, signal.SIGINT)
    time.sleep(0.6)
    assert command.status is None
    os.killpg(command.pid, signal.SIGINT)
    command.wait(130, seconds=60)
    assert Run(shell.folder / "run").result["status"] == "interrupted"


@pytest.mark.slow
def test_a_time_limit_interrupts_and_saves(shell):
    run = shell.train(*ENDLESS, "trainer.time_limit=2s", status=128 + signal.SIGALRM)
    assert "Stopped by trainer.time_limit" in run.output
    assert (run.result["status"], run.result["steps"]) == ("interrupted", run.checkpoint()["step"])


@pytest.mark.slow
def test_checkpoints_by_the_clock(shell):
    command = start(shell, *trouble("crawl", 1), "trainer.checkpoint_every_minutes=0.005")
    command.wait_for((shell.folder / "run/checkpoints/last.pt").exists)
    assert Run(shell.folder / "run").checkpoint()["epoch"] == 0


@pytest.mark.parametrize("rank", [0, 1])
def test_the_first_error_is_the_only_one_shown(shell, rank):
    run = shell.train(*BASE, *trouble("raise", 6, rank), status=1)
    assert (
        run.output.count("ZeroDivisionError: the trouble that came first")
        == run.output.count("Traceback")
        == 1
    )
    assert f"Rank {rank}:" in run.output
    assert "Lost contact" not in run.output
    assert run.result["status"] == "failed"
    assert "the trouble that came first" in run.result["error"]
    assert "the trouble that came first" in (run.path / "train.log").read_text()


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_dies_ends_the_job(shell, rank):
    run = shell.train(*BASE, *trouble("SIGKILL", 6, rank), status=1)
    assert f"Rank {rank} was killed by SIGKILL" in run.result["error"]
    assert (run.result["status"], run.checkpoint()["step"]) == ("failed", 4)


@pytest.mark.slow
@pytest.mark.floors
def test_killing_the_parent_leaves_no_orphans(shell):
    command = start(shell, *trouble("crawl", 2), "loader.workers=1")
    wait_until(lambda: len(command.family()) == 4)
    family = command.family()
    os.kill(command.pid, signal.SIGKILL)
    wait_until(lambda: not any(map(is_alive, family)))


@pytest.mark.slow
def test_out_of_memory_names_the_setting_to_lower(shell):
    output = shell.train(*BASE, *trouble("allocate", 2, rank=1), status=1).output
    assert "Lower trainer.micro_batch_size" in output
    assert "Traceback" not in output


@pytest.mark.slow
def test_a_full_disk_leaves_the_last_good_checkpoint(shell):
    run = shell.train(*BASE, *trouble("fill_disk", 6), status=1)
    assert "Cannot write" in run.result["error"]
    assert sorted(path.name for path in (run.path / "checkpoints").iterdir()) == ["best.pt", "last.pt"]
    assert run.checkpoint()["step"] == 4
    assert shell.resume(run).bits() == shell.train(*BASE, into="unbroken").bits()


@pytest.mark.slow
@pytest.mark.parametrize(("step", "cause"), [(6, "loss was not finite at step 7"), (8, "no longer finite")])
def test_diverged_weights_replace_no_checkpoint(shell, step, cause):
    run = shell.train(*BASE, *trouble("poison", step), status=1)
    assert (run.result["status"], run.result["test"]) == ("diverged", None)
    assert cause in run.output
    for name in ("best", "last"):
        assert run.checkpoint(name)["step"] == 4
        assert all(value.isfinite().all() for value in run.weights(name).values())
