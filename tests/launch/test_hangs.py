"""No hang outlasts backend.timeout, and nothing healthy is taken for one."""

import os
import shlex
import signal
import subprocess
import threading
import time

import filelock
import kit
import pytest
import torch
from harness import PLAIN_NET, QUIET, TINY, TRAIN, Run, needs_mpi, runs_in, trouble

from ddp_suite.launch.watchdog import Watchdog

TIMEOUT = 5
JOB = [*TINY, "backend.nproc=2", f"backend.timeout={TIMEOUT}"]
STALLED = f"No progress within backend.timeout, {TIMEOUT} s."


def slow_data(how):
    return ["dataset._target_=kit.slow_patterns", f"+dataset.seconds={2 * TIMEOUT}", f"+dataset.how={how}"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "places"),
    [
        (
            trouble("hang", 2, 1),
            ["rank 0: in step 2", "rank 1: in callbacks.trouble.on_step, after step 2 (kit"],
        ),
        (trouble("SIGSTOP", 2, 0), ["It was in step 2", "Rank 0 does not answer"]),
        ([*trouble("poll", 2), "backend.nproc=1"], ["It was in callbacks.trouble.on_step"]),
        pytest.param(  # MPI's collectives spin, and have no time-out, like oneCCL's.
            [*trouble("hang", 4, 1), "backend=cpu_mpi", "backend.timeout=15"],
            ["rank 1: in callbacks"],
            marks=needs_mpi,
        ),
    ],
)
def test_a_hang_ends_the_job_and_says_where_each_rank_stood(shell, overrides, places):
    run = shell.train(*JOB, *overrides, status=1)
    assert [text for text in ("No progress within backend.timeout", *places) if text not in run.output] == []
    assert run.result["status"] == "failed" and "Traceback" not in run.output


@pytest.mark.slow
def test_the_only_rank_is_frozen(shell):
    run = shell.train(*JOB, "backend.nproc=1", *trouble("SIGSTOP", 2), status=1)
    assert "Rank 0 was frozen for longer than backend.timeout" in run.result["error"]


@pytest.mark.slow
def test_a_hang_in_the_users_code_before_the_start(shell):
    output = shell.train(*JOB, *slow_data("sleep"), status=1).output
    assert STALLED in output and "slow_patterns" in output


@pytest.mark.slow
def test_a_hang_in_fit_raises(shell):
    script = f"""
import ddp_suite, kit
from ddp_suite.backends import CpuGloo
try:
    ddp_suite.fit(
        kit.PlainNet(), kit.patterns(), "run", callbacks=[kit.Trouble("hang", 2)],
        backend=CpuGloo(timeout={TIMEOUT}), mlflow={{"enabled": False}},
    )
except ddp_suite.JobError as error:
    print("caught:", error)
"""
    shell.write({"script.py": script})
    assert f"caught: {STALLED}" in shell.start(module="script", env={"PYTHONPATH": "."}).wait().output
    assert Run(shell.folder / "run").result["status"] == "failed"


@pytest.mark.slow
@pytest.mark.parametrize("how", ["write", "compute"])
def test_ranks_wait_for_one_that_downloads_or_builds_for_long(by_hand, how):
    for command in by_hand.start_all(*JOB, *slow_data(how)):
        command.wait()


@pytest.mark.slow
def test_ranks_wait_for_a_continued_sweeps_look_at_the_data(by_hand):
    data = ["dataset._target_=kit.slow_patterns", "+dataset.how=compute", "+dataset.seconds=0"]
    for more in ({}, {"KIT_SECONDS": 2 * TIMEOUT}):
        for command in by_hand.start_all("-m", *JOB, *data, "hydra.sweep.dir=sweep", env=more):
            command.wait()
    assert [run.result["status"] for run in runs_in(by_hand.shells[0].folder / "sweep")] == ["finished"]


@pytest.mark.slow
def test_a_long_evaluation_is_no_hang(shell):
    slow = [
        "model._target_=kit.SlowToScore",
        "+dataset.val=16",
        "+dataset.test=1",
        "trainer.eval_batch_size=1",
    ]
    run = shell.train(*JOB, *PLAIN_NET, *slow, "trainer.epochs=1", "backend.nproc=1")
    assert run.result["val"]["count"] == 16


@pytest.mark.slow
def test_waiting_for_another_jobs_cache_is_no_hang(shell):
    kit.write_photos(shell.folder / "photos")
    job = [
        *QUIET,
        "dataset=folder",
        "dataset.root=photos",
        "trainer.max_steps=1",
        f"backend.timeout={TIMEOUT}",
    ]
    shell.run("prepare", *job)
    with filelock.FileLock(next(shell.folder.glob("cache/*/*.pixels")).with_suffix(".lock")):
        command = shell.start("train", *job)
        time.sleep(2.5 * TIMEOUT)
        assert command.status is None, command.output
    command.wait()


@pytest.mark.slow
def test_waiting_for_a_lock_that_a_frozen_rank_holds_is_a_hang(by_hand, tmp_path):
    data = ["dataset._target_=kit.patterns_behind_a_frozen_lock", f"+dataset.lock={tmp_path / 'lock'}"]
    output = by_hand.start_all(*JOB, *data)[0].wait(1).output
    assert STALLED in output and "rank 1: does not answer" in output


@pytest.mark.slow
def test_a_job_that_was_suspended_goes_on(shell):
    command = shell.start("train", *JOB, "+callbacks.crawl._target_=kit.Crawl", *trouble("crawl", 1))
    command.wait_for((shell.folder / "troubled").exists)
    os.killpg(command.pid, signal.SIGSTOP)
    time.sleep(2 * TIMEOUT)
    os.killpg(command.pid, signal.SIGCONT)
    command.wait()


@pytest.mark.slow
def test_a_worker_that_hangs_at_birth_is_forked_again(shell):
    run = shell.train(*TINY, "loader.workers=1", "+callbacks.hang._target_=kit.FirstWorkerHangsAtBirth")
    assert (shell.folder / "hung").exists()
    assert run.bits() == shell.train(*TINY, into="alone").bits()


WORKERS = [*QUIET, "dataset=folder", "dataset.root=photos", "loader.cache=false", "backend.nproc=1"]
WORKERS += ["dataset.image_size=224", "model.width=2", "trainer.batch_size=32", "trainer.epochs=3"]


@pytest.mark.slow
def test_workers_need_no_room_in_dev_shm_and_no_short_tmpdir(shell):
    """A batch is 4.8 MB."""
    small_shm = ["unshare", "--mount", "sh", "-c"]
    if subprocess.run([*small_shm, "true"], capture_output=True, timeout=30, check=False).returncode:
        pytest.skip("a mount namespace needs root")
    kit.write_photos(shell.folder / "photos", per_class=12)
    (long := shell.folder / ("long" * 30)).mkdir()
    job = shlex.join([*TRAIN, *WORKERS, "loader.workers=4", "backend.timeout=60", "hydra.run.dir=run"])
    shell.spawn(
        *small_shm, f"mount -t tmpfs -o size=2m none /dev/shm && exec {job}", env={"TMPDIR": str(long)}
    ).wait()
    assert Run(shell.folder / "run").bits() == shell.train(*WORKERS, "loader.workers=0", into="alone").bits()


@pytest.mark.slow
def test_a_graphs_replay_is_not_taken_for_compiling(monkeypatch):
    from torch._inductor import compile_fx, config

    has_hung = threading.Event()
    monkeypatch.setattr(config.triton, "cudagraph_trees", False)
    monkeypatch.setattr(compile_fx, "cudagraphify_impl", lambda *_, **__: lambda inputs: has_hung.wait(30))
    replay = compile_fx.cudagraphify(
        None, device_index=0, stack_traces=[], is_backward=False, is_inference=True
    )
    with Watchdog().watching(0.5, None, lambda *_: has_hung.set()):
        assert replay([])


@pytest.mark.slow
def test_compiling_is_no_hang():
    def slow_compiler(graph, inputs):
        time.sleep(3)
        return graph

    hangs = []
    compiled = torch.compile(lambda values: values + 1, backend=slow_compiler)
    with Watchdog().watching(1, None, lambda message, _: hangs.append(message)):
        compiled(torch.ones(1))
    assert hangs == []
