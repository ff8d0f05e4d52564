"""The life of a rank, whoever started it: build the job, start the backend, and run or fail."""

import gc
import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from ddp_suite.backends import Backend
from ddp_suite.backends.catalogue import require_working
from ddp_suite.backends.runtime import Runtime
from ddp_suite.data import Source
from ddp_suite.data.builder import DataBuilder
from ddp_suite.jobs.process import Process
from ddp_suite.jobs.ranks.agreement import job_timeout, together
from ddp_suite.jobs.ranks.listing import list_once_per_host
from ddp_suite.launch.signals import StopRequest, handle_stop_signals
from ddp_suite.runs.job import Job
from ddp_suite.runs.logs import JobLog, silenced
from ddp_suite.runs.outcome import Outcome


class Runner:
    """What the ranks do in one kind of job. Making it checks the settings and builds the backend."""

    backend: Backend
    data: DataBuilder

    def build(self, ranks: int, source: Source | None) -> Source | None:
        """All that needs no device and no other rank. Takes and gives the data, if ranks can share it."""
        raise NotImplementedError

    def run(self, runtime: Runtime, stop: StopRequest, job_log: JobLog) -> Outcome:
        raise NotImplementedError

    def record_failure(self, failure: Outcome) -> None:
        """Called on rank 0 when any rank has failed."""


MakeRunner = Callable[[Job, Process], Runner]


@dataclass(frozen=True)
class DryRun:
    """What our own ranks take over from the process that built the job before them, to check it."""

    source: Source | None
    log_lines: Sequence[str]


def run_rank(job: Job, make_runner: MakeRunner, process: Process, dry_run: DryRun | None = None) -> Outcome:
    placement = process.placement
    process.guard.record = None
    gc.collect()  # Frees the device memory of a sweep's earlier job.
    stop = StopRequest()
    job_log = JobLog(job.folder.path, dry_run.log_lines if dry_run else ())
    # Of our own ranks, only the parent judges a second Ctrl-C: they get each one twice, maybe far apart.
    listening = stop.listening(end_at_once=lambda: None) if placement.is_forked else stop.listening()
    with listening, job_log.listening(placement.is_leader):
        with process.watched(job_timeout(job)):
            runner = _build(job, make_runner, process, dry_run)
            process.guard.record = runner.record_failure
            try:
                with runner.backend.start(placement, process.rendezvous) as runtime:
                    runtime.watchdog = process.watchdog
                    outcome = runner.run(runtime, stop, job_log)
                    outcome = outcome.with_signal(max(runtime.world.all_gather(stop.signal)))
            except Exception as error:
                outcome = process.guard.fail(error)
                if not process.is_ours:
                    raise
        if placement.is_forked:  # While it still listens, so that no signal changes its status.
            process.close()
            process.exit(outcome)
    if process.guard.failure:  # The launcher is about to end this rank, which has more to say.
        handle_stop_signals(signal.SIG_IGN)
    return outcome


def _build(job: Job, make_runner: MakeRunner, process: Process, dry_run: DryRun | None) -> Runner:
    """A step that fails on one rank fails on all."""

    def check() -> Runner:
        with process.watchdog.during("building the job"):
            runner = make_runner(job, process)
            require_working(runner.backend)
            runner.backend.hardware.check_ranks(process.placement)
        return runner

    def build() -> None:
        with process.watchdog.during("building the job"):
            runner.build(process.placement.world_size, dry_run.source if dry_run else None)
        process.watchdog.note("waiting for the other ranks to start")

    torch.set_num_threads(1)  # Initial weights must not depend on the thread count.
    with silenced(dry_run is not None):
        runner = together(process, check)
        if process.rendezvous and process.is_ours and not dry_run:
            list_once_per_host(runner.data, process)
        together(process, build)
    return runner
