"""Running a job on its ranks, whoever started them."""

import functools
import gc
import json
import socket
import sys
import tempfile
from collections.abc import Callable
from dataclasses import asdict, replace

import torch

from ddp_suite.backends import Backend
from ddp_suite.data.images import Source
from ddp_suite.jobs.building.checking import checked_value
from ddp_suite.jobs.building.recipe import build_backend, build_recipe
from ddp_suite.jobs.job import Job
from ddp_suite.jobs.logs import log, log_to_console, silenced
from ddp_suite.jobs.ranks.agreement import agree_on_job, together
from ddp_suite.jobs.ranks.bench import BenchWork
from ddp_suite.jobs.ranks.evaluate import EvaluationWork
from ddp_suite.jobs.ranks.failures import FailureGuard
from ddp_suite.jobs.ranks.train import TrainingWork
from ddp_suite.jobs.ranks.work import Work
from ddp_suite.launch import launched, local
from ddp_suite.launch.address import check_init_method
from ddp_suite.launch.local import Ending
from ddp_suite.launch.meeting import Meeting
from ddp_suite.launch.placement import Placement, detect
from ddp_suite.launch.signals import StopRequest
from ddp_suite.runs.folder import RunFolder

_guard_of = functools.cache(FailureGuard)


def run_job(job: Job, settle: Callable[[Job], Job]) -> tuple[Job, Ending]:
    """`settle` is rank 0's last word on the job: its folder, and what it resumes."""
    placement = detect()
    if placement and placement.world_size > 1:
        return _run_as_launched_rank(job, settle, placement)
    job = settle(job)
    return job, Ending(0) if job.is_done else _run_on_own_ranks(job, only_one=placement is not None)


def _make_work(job: Job, ranks: int, is_leader: bool, source: Source | None = None) -> Work:
    torch.set_num_threads(1)  # Initial weights must not depend on the thread count.
    if job.kind == "evaluate":
        return EvaluationWork(job)
    recipe = build_recipe(job, ranks, source)
    return TrainingWork(job, recipe, is_leader) if job.kind == "train" else BenchWork(job, recipe, ranks)


def _run_on_own_ranks(job: Job, only_one: bool) -> Ending:
    def check() -> tuple[int, bool, Source | None]:
        """Also downloads, lists and caches. Forked ranks then share one copy of what it read."""
        backend = build_backend(job.config)
        count = 1 if only_one else backend.local_ranks()
        through_mpiexec = backend.starts_through_mpiexec and count > 1
        log_to_console(is_leader=not through_mpiexec)  # mpiexec's rank 0 would say the same again.
        source = _make_work(job, count, is_leader=True).source
        is_sent = source and not through_mpiexec and source.is_cheap_to_send()
        return count, through_mpiexec, source if is_sent else None

    def rank_main(placement: Placement, listener: socket.socket) -> int:
        log_to_console(placement.is_leader)
        guard = FailureGuard(None)
        try:
            # A second Ctrl-C is the parent's to judge: a rank gets each one twice, maybe a long step apart.
            with StopRequest().listening(end_at_once=lambda: None) as stop:
                meeting = Meeting(placement, *_rendezvous(job), listener) if count > 1 else None
                guard, backend = FailureGuard(meeting), build_backend(job.config)
                with silenced():  # The check has said it.
                    guard.work = _make_work(job, count, placement.is_leader, source)
                with backend.start(placement, meeting) as runtime:
                    status = guard.work.run(backend, runtime, stop)
                local.exit_now(status)
        except Exception as error:
            guard.fail(error)

    count, through_mpiexec, source = local.in_child(check)
    if through_mpiexec:
        with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
            json.dump(asdict(job), file)
            file.flush()
            ending = local.mpiexec_ranks(
                count, [sys.executable, "-m", "ddp_suite.jobs.ranks.mpi_rank", file.name]
            )
    else:
        ending = local.fork_ranks(count, rank_main)
    if ending.unreported_cause:
        log.error("%s", ending.unreported_cause)
    return _reconciled(ending, job.folder) if job.kind == "train" else ending


def _reconciled(ending: Ending, folder: RunFolder) -> Ending:
    """The parent and the folder each know a part of how the run ended."""
    if not ending.exit_status:
        return replace(ending, late_signal=ending.late_signal or folder.read_result()["signal"] or 0)
    status = "interrupted" if ending.exit_status > 128 else "failed"
    folder.close_if_abandoned(status, ending.unreported_cause or "A rank ended without a word.")
    return ending


def _rendezvous(job: Job) -> tuple[str, float]:
    init_method = checked_value("backend.init_method", job.config["backend"]["init_method"], str)
    check_init_method(init_method)
    return init_method, checked_value("backend.timeout", job.config["backend"]["timeout"], float)


def _run_as_launched_rank(job: Job, settle: Callable[[Job], Job], placement: Placement) -> tuple[Job, Ending]:
    log_to_console()  # Until the ranks have met, nobody else can speak for this one.
    meeting = launched.meet(placement, *_rendezvous(job))
    guard = _guard_of(meeting)
    guard.work = None
    gc.collect()  # Frees the device memory of a sweep's earlier job.
    log_to_console(placement.is_leader)
    with StopRequest().listening() as stop:
        job = agree_on_job(job, settle, meeting)
        if job.is_done:
            return job, Ending(0)
        backend: Backend = together(meeting, lambda: build_backend(job.config))
        together(meeting, lambda: backend.hardware.check_ranks(placement))
        guard.work = together(meeting, lambda: _make_work(job, placement.world_size, placement.is_leader))
        try:
            with backend.start(placement, meeting) as runtime:
                status = guard.work.run(backend, runtime, stop)
                return job, Ending(status, late_signal=max(runtime.team.gather(stop.signal)))
        except Exception as error:
            guard.fail(error)
