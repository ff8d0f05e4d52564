"""Starting ranks on this host and watching them to the end.

Ranks are forked, so torch is imported once per command and not once per rank and job. That is safe
because the parent never computes or touches a device: it asks `in_child` to do so.
docs/architecture.md says why this is not torch's elastic agent.
"""

import math
import mmap
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import wait
from multiprocessing.context import ForkProcess
from pathlib import Path
from typing import NoReturn, TypeVar

from ddp_suite.errors import JobError
from ddp_suite.launch.signals import STOP_SIGNALS, StopRequest, die_with_parent, handle_stop_signals
from ddp_suite.runs.credentials import scrubbed
from ddp_suite.runs.outcome import Outcome

T = TypeVar("T")
_GRACE_SECONDS = 3  # For the others, once one rank has failed.
_LOOK_SECONDS = 0.2
_LONGEST_ERROR = 8000  # Of the copy that the parent gets. The rank has shown and recorded all of it.


class _Child(ForkProcess):
    """Leaves its parent the outcome that `function` returns, and never outlives it."""

    def __init__(self, function: Callable[[], Outcome]) -> None:
        super().__init__()
        self._function = function
        self._parent = os.getpid()
        self._is_awake = mmap.mmap(-1, 1)
        self._asleep_seconds = 0.0
        self._looked = time.monotonic()
        self._outcome = mmap.mmap(-1, 16 * _LONGEST_ERROR)  # Unlike a pipe, it can never block.

    def run(self) -> None:
        die_with_parent()
        if os.getppid() != self._parent:
            os._exit(1)
        handle_stop_signals(signal.SIG_DFL)
        with suppress(OSError):  # multiprocessing closes it, which would break `breakpoint()`.
            sys.stdin = os.fdopen(0, closefd=False)
        threading.Thread(target=self._show_life, daemon=True).start()
        outcome = self._function()
        self.leave(outcome)
        sys.exit(outcome.exit_status)

    def leave(self, outcome: Outcome) -> None:
        error = outcome.error and scrubbed(outcome.error)[-_LONGEST_ERROR:]
        line = replace(outcome, error=error).to_json().encode() + b"\n"
        self._outcome[: len(line)] = line

    def outcome(self) -> Outcome:
        """Once it has exited. The user's code may have ended it before it could leave one."""
        line, is_whole, _ = self._outcome[:].partition(b"\n")
        return Outcome.from_json(line) if is_whole else Outcome.of_exit_status(self.exitcode or 0)

    def _show_life(self) -> None:
        while True:
            self._is_awake[0] = 1
            time.sleep(_LOOK_SECONDS)

    def is_frozen(self, timeout: float) -> bool:
        """Its own watchdog cannot run then. Time in which the whole job was suspended does not count."""
        passed = min(time.monotonic() - self._looked, 2 * _LOOK_SECONDS)
        self._looked = time.monotonic()
        self._asleep_seconds = 0 if self._is_awake[0] else self._asleep_seconds + passed
        self._is_awake[0] = 0
        return self._asleep_seconds > timeout


def exit_now(outcome: Outcome) -> NoReturn:
    """With no clean-up, which could hang, or let a late signal turn the status into another."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    if isinstance(child := multiprocessing.current_process(), _Child):
        child.leave(outcome)
    os._exit(outcome.exit_status)


def in_child(function: Callable[[], T], timeout: float = math.inf) -> T:
    """Call `function` in a short-lived child. A JobError that it raises is raised here."""
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def main() -> Outcome:
        try:
            sender.send(function())
        except JobError as error:
            sender.send(error)
        return Outcome()

    process = _Child(main)
    process.start()
    sender.close()
    try:
        while not receiver.poll(_LOOK_SECONDS) and process.is_alive():
            if process.is_frozen(timeout):
                raise JobError(f"The check before the start {_frozen_for(timeout)}.")
        answer: T | JobError = receiver.recv()
    except EOFError:
        process.join()
        raise JobError(f"The check before the start {_describe_exit(process.exitcode or 0)}.") from None
    finally:
        process.kill()
        process.join()
    if isinstance(answer, JobError):
        raise answer
    return answer


def fork_ranks(
    mains: Mapping[int, Callable[[], Outcome]],
    timeout: float,
    has_failed_elsewhere: Callable[[], bool] = lambda: False,
) -> Outcome:
    """`mains` has a function for each rank that this process is to start."""
    ranks = {rank: _Child(main) for rank, main in mains.items()}
    for process in ranks.values():
        process.start()
    forced = False

    def kill_all() -> None:
        nonlocal forced
        forced = True
        for process in ranks.values():
            process.kill()

    try:
        with StopRequest().listening(end_at_once=kill_all) as stop:
            outcome = _watch(ranks, stop, timeout, has_failed_elsewhere)
        if forced:
            return _unshown("A second Ctrl-C ended the run without saving.", signal.SIGINT)
        return outcome.with_signal(stop.signal)
    finally:
        kill_all()
        for process in ranks.values():
            process.join()


def _watch(
    ranks: Mapping[int, _Child], stop: StopRequest, timeout: float, has_failed_elsewhere: Callable[[], bool]
) -> Outcome:
    has_passed_on = False
    deadline = math.inf
    first_failed: _Child | None = None
    while time.monotonic() < deadline:
        statuses = {rank: process.exitcode for rank, process in ranks.items()}
        for rank, status in statuses.items():
            # The other ranks' watchdogs can say more, so they go first.
            if status is None and ranks[rank].is_frozen(timeout + min(1 + timeout / 2, 15)):
                return _unshown(f"Rank {rank} {_frozen_for(timeout)}.")
            if status is not None and -status in STOP_SIGNALS:
                return _unshown(f"Rank {rank} {_describe_exit(status)} before it could save.", -status)
            if status is not None and status < 0:
                return _unshown(f"Rank {rank} {_describe_exit(status)}.")
            if status and not first_failed:
                first_failed = ranks[rank]
        running = [ranks[rank] for rank, status in statuses.items() if status is None]
        if statuses.get(0):
            return ranks[0].outcome()
        if not running:
            return (first_failed or ranks[min(ranks)]).outcome()
        if first_failed or has_failed_elsewhere():
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        if stop.signal and not has_passed_on:
            has_passed_on = True
            for process in running:
                os.kill(process.pid or 0, stop.signal)
        wait([process.sentinel for process in running], timeout=_LOOK_SECONDS)
    if first_failed:
        return _unshown(f"A rank {_describe_exit(first_failed.exitcode or 0)}, and rank 0 did not answer.")
    return Outcome("failed")


def _unshown(cause: str, stop_signal: int = 0) -> Outcome:
    return Outcome("interrupted" if stop_signal else "failed", cause, stop_signal, is_shown=False)


def _frozen_for(timeout: float) -> str:
    return f"was frozen for longer than backend.timeout, {timeout:g} s"


def _describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    memory = (
        " (if nobody sent it, memory ran out: try trainer.micro_batch_size=auto, or fewer loader.workers)"
    )
    return f"was killed by {signal.Signals(-status).name}{memory if -status == signal.SIGKILL else ''}"


def find_mpiexec() -> str | None:
    """The environment's own first: an MPI installed with pip is the one that mpi4py loads."""
    return shutil.which("mpiexec", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")


def mpiexec_ranks(count: int, command: Sequence[str], outcome_file: Path) -> Outcome:
    """Rank 0 writes that file, if it gets the chance."""
    allow_more_ranks_than_cores = {
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
        "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
        "OMPI_MCA_hwloc_base_binding_policy": "none",
    }
    process = subprocess.Popen(
        [find_mpiexec() or "mpiexec", "-n", str(count), *command],
        env=allow_more_ranks_than_cores | dict(os.environ),
        stdin=subprocess.DEVNULL,
        start_new_session=True,  # The terminal's Ctrl-C must not reach it.
        preexec_fn=die_with_parent,
    )
    with StopRequest().listening(end_at_once=process.kill) as stop:
        while process.poll() is None and not stop.signal:
            time.sleep(0.05)
        process.send_signal(signal.SIGUSR1)  # The one signal that every mpiexec passes on.
        status = process.wait()
    if stop.signal:
        return Outcome("interrupted" if status else "finished", signal=stop.signal)
    with suppress(OSError, ValueError):
        outcome = Outcome.from_json(outcome_file.read_bytes())
        if outcome.is_finished == (status == 0):
            return outcome
    outcome = Outcome.of_exit_status(status)
    return outcome if outcome.signal in (0, *STOP_SIGNALS, signal.SIGALRM) else Outcome("failed")
