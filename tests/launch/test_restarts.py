"""Jobs that go on by themselves after a fault, and end on the bits of an unbroken run."""

import os
import signal

import pytest
from harness import MPIEXEC, TINY, TRAIN, Run, needs_mpi, runs_in, trouble

EXACT = [*TINY, "sync=exact", "trainer.epochs=3", "augment=crop_flip"]
JOB = [*EXACT, "backend.nproc=2", "backend.restarts=2"]


@pytest.fixture(scope="module")
def unbroken(module_shell):
    return module_shell.train(*EXACT).bits()


def assert_healed(run, unbroken, resumed_at=(4,)):
    assert (run.result["status"], run.result["error"], run.result["restarts"]) == ("finished", None, 1)
    assert run.result["resumed_at_steps"] == list(resumed_at)
    assert run.bits() == unbroken


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "rank", "cause"),
    [
        ("SIGKILL", 0, "Rank 0 was killed by SIGKILL"),
        ("SIGSEGV", 1, "Rank 1 was killed by SIGSEGV"),
        ("raise", 1, "the trouble that came first"),
        ("SIGSTOP", 1, "rank 1: does not answer"),
        ("worker_SIGKILL", 1, "A loader worker died"),
        ("worker_SIGSTOP", 0, "rank 0: waiting for the data of step"),
    ],
)
def test_a_fault_is_healed_in_the_same_folder(shell, unbroken, fault, rank, cause):
    timeout = ["backend.timeout=6"] if "STOP" in fault else []
    shell.run("train", *JOB, "loader.workers=1", *timeout, *trouble(fault, 5, rank))
    (run,) = runs_in(shell.folder / "outputs")
    assert_healed(run, unbroken)
    log = (run.path / "train.log").read_text()
    assert cause in log and "Restart 1 of 2." in log


@pytest.mark.slow
def test_a_fault_before_the_first_checkpoint(shell, unbroken):
    run = shell.train(*JOB, *trouble("SIGKILL", 2))
    assert "had saved no checkpoint yet, so it starts again from step 0" in run.output
    assert_healed(run, unbroken, resumed_at=[])


@pytest.mark.slow
def test_the_restarts_run_out_and_callbacks_hear_of_one_ending(shell):
    run = shell.train(*JOB, "+callbacks.fails._target_=kit.AlwaysFails", status=1)
    assert (run.result["status"], run.result["restarts"]) == ("failed", 2)
    assert "at every step" in run.result["error"]
    assert (shell.folder / "endings.txt").read_text() == "failed\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "exit_status", "status"),
    [
        (trouble("poison", 6), 1, "diverged"),
        (trouble("SIGTERM", 6), 143, "interrupted"),
        (trouble("refuse", 6, rank=1), 2, "failed"),
    ],
)
def test_divergence_a_stop_and_bad_input_are_not_tried_again(shell, overrides, exit_status, status):
    run = shell.train(*JOB, *overrides, status=exit_status)
    assert (run.result["status"], run.result["restarts"]) == (status, 0)
    assert "Restart" not in run.output


def test_a_sweeps_job_is_healed(shell, unbroken):
    healed, other = shell.sweep(*JOB, "seed=0,1", *trouble("SIGKILL", 6))
    assert_healed(healed, unbroken)
    assert (other.result["status"], other.result["restarts"]) == ("finished", 0)


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "rank"), [("SIGKILL", 0), ("SIGSEGV", 1)])
def test_ranks_that_a_launcher_started_are_healed(by_hand, unbroken, fault, rank):
    for command in by_hand.start_all(*JOB, *trouble(fault, 6, rank), "hydra.run.dir=run"):
        command.wait()
    assert_healed(Run(by_hand.shells[0].folder / "run"), unbroken)


@pytest.mark.slow
def test_a_launchers_signal_reaches_a_rank_that_is_watched(by_hand):
    commands = by_hand.start_all(
        *JOB, *trouble("crawl", 2, rank=1), "trainer.epochs=999", "hydra.run.dir=run"
    )
    commands[1].wait_for((by_hand.shells[1].folder / "troubled").exists)
    os.kill(commands[1].pid, signal.SIGTERM)
    for command in commands:
        command.wait(143)
    run = Run(by_hand.shells[0].folder / "run")
    assert (run.result["status"], run.result["steps"]) == ("interrupted", run.checkpoint()["step"])


@pytest.mark.slow
@needs_mpi
@pytest.mark.parametrize("command", [[*MPIEXEC, *TRAIN, *JOB], [*TRAIN, *JOB, "backend=cpu_mpi"]])
def test_healing_under_mpi(shell, unbroken, command):
    shell.spawn(*command, *trouble("SIGKILL", 6, rank=1), "hydra.run.dir=run").wait()
    assert_healed(Run(shell.folder / "run"), unbroken)


@pytest.mark.slow
@needs_mpi
def test_mpis_own_ranks_cannot_be_restarted(shell):
    done = shell.spawn(*MPIEXEC, *TRAIN, *JOB, "backend=cpu_mpi").wait(2)
    assert "MPI cannot restart ranks" in done.output


@pytest.mark.slow
def test_torchruns_restart_finds_the_run_with_no_setting(shell, unbroken):
    shell.torchrun(TRAIN[1], *EXACT, *trouble("SIGKILL", 6), options=["--max-restarts=1"]).wait()
    (folder,) = (shell.folder / "outputs").iterdir()
    assert_healed(Run(folder), unbroken)


@pytest.mark.slow
def test_torchruns_restart_does_not_train_a_diverged_run_again(shell):
    output = (
        shell.torchrun(TRAIN[1], *EXACT, *trouble("poison", 6), options=["--max-restarts=1"]).wait(1).output
    )
    (run,) = runs_in(shell.folder / "outputs")
    assert "which a restart cannot mend" in output and run.result["status"] == "diverged"


@pytest.mark.slow
def test_torchruns_restart_does_not_undo_the_time_limit(shell):
    job = [*EXACT, "trainer.epochs=999", "trainer.time_limit=0.1"]
    assert "is not restarted" in shell.torchrun(TRAIN[1], *job, options=["--max-restarts=1"]).wait(1).output
    (run,) = runs_in(shell.folder / "outputs")
    assert (run.result["status"], run.result["resumed_at_steps"]) == ("interrupted", [])


@pytest.mark.slow
def test_rank_0_on_a_host_without_the_run_does_not_start_again(by_hand, shell):
    """The one path leads to the run on rank 1's host, and to nothing on rank 0's."""
    run = shell.train(*EXACT, "trainer.max_steps=5")
    (by_hand.shells[1].folder / "run").symlink_to(run.path)
    first, _ = by_hand.start_all(*EXACT, "resume=auto", "hydra.run.dir=/proc/self/cwd/run")
    assert "does not see the run" in first.wait(2).output


@pytest.mark.slow
@needs_mpi
def test_a_run_that_diverges_under_our_mpiexec_is_not_restarted(shell):
    job = [*TINY, "backend=cpu_mpi", "backend.nproc=2", "backend.restarts=2", "optimizer.lr=1e30"]
    run = shell.train(*job, status=1)
    assert run.result["status"] == "diverged" and "Restart" not in run.output
