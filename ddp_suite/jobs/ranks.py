"""Running a job on its ranks, whoever started them.

As a program, this is the rank that `mpiexec` starts for `backend=cpu_mpi`.
"""

import gc
import json
import socket
import sys
import tempfile
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypeVar

import torch

from ddp_suite.backends import Backend
from ddp_suite.errors import JobError, UserError, some
from ddp_suite.jobs.build_recipe import build_backend
from ddp_suite.jobs.evaluate import EvaluationWork
from ddp_suite.jobs.failures import Failure, FailureGuard
from ddp_suite.jobs.job import OF_EACH_HOST, Job
from ddp_suite.jobs.logs import log, log_to_console
from ddp_suite.jobs.targets import checked_value
from ddp_suite.jobs.train_rank import TrainingWork
from ddp_suite.launch import local
from ddp_suite.launch.address import check_init_method
from ddp_suite.launch.local import Ending
from ddp_suite.launch.meeting import Meeting
from ddp_suite.launch.placement import Placement, detect
from ddp_suite.launch.signals import StopRequest
from ddp_suite.runs.config import differences, flatten, is_under
from ddp_suite.tracking import background

T = TypeVar("T")
Work = TrainingWork | EvaluationWork
_OF_RANK_ZERO = ("mlflow", "output", "backend.nproc")

_launched: tuple[Meeting, FailureGuard] | None = None  # Under a launcher, ranks meet once for a whole sweep.


def run_job(job: Job, settle: Callable[[Job], Job]) -> tuple[Job, Ending]:
    """`settle` is rank 0's last word on the job: its folder, and what it resumes."""
    placement = detect()
    if placement and placement.world_size > 1:
        return _run_as_launched_rank(job, settle, placement)
    job = settle(job)
    return job, Ending(0) if job.is_done else _run_on_own_ranks(job, only_one=placement is not None)


def leave() -> None:
    if _launched:
        _launched[0].part()


def _make_work(job: Job, ranks: int, is_leader: bool) -> Work:
    torch.set_num_threads(1)  # Initial weights must not depend on the thread count.
    return TrainingWork(job, ranks, is_leader) if job.kind == "train" else EvaluationWork(job)


def _run_on_own_ranks(job: Job, only_one: bool) -> Ending:
    def check() -> tuple[int, bool]:
        """Also downloads and caches, so that the ranks find everything ready."""
        log_to_console(is_leader=False)  # Rank 0 will say the same again.
        backend = build_backend(job.config)
        count = 1 if only_one else backend.local_ranks()
        _make_work(job, count, is_leader=True)
        return count, backend.starts_through_mpiexec and count > 1

    def rank_main(placement: Placement, listener: socket.socket) -> int:
        log_to_console(placement.is_leader)
        guard = FailureGuard(None)
        try:
            # A second Ctrl-C is the parent's to judge: a rank gets each one twice, maybe a long step apart.
            with StopRequest().listening(end_at_once=lambda: None) as stop:
                meeting = _meet(job, placement, listener) if count > 1 else None
                guard, backend = FailureGuard(meeting), build_backend(job.config)
                work = _make_work(job, count, placement.is_leader)
                with backend.start(placement, meeting) as runtime:
                    status = work.run(backend, runtime, stop, guard)
                local.exit_now(status)
        except Exception as error:
            guard.fail(error)

    count, through_mpiexec = local.in_child(check)
    if through_mpiexec:
        with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
            json.dump(asdict(job), file)
            file.flush()
            ending = local.mpiexec_ranks(count, [sys.executable, "-m", __name__, file.name])
    else:
        ending = local.fork_ranks(count, rank_main)
    if ending.unreported_cause:
        log.error("%s", ending.unreported_cause)
    if ending.exit_status and job.kind == "train":
        status = "interrupted" if ending.exit_status > 128 else "failed"
        job.folder.close_if_abandoned(status, ending.unreported_cause or "A rank ended without a word.")
    return ending


def _meet(job: Job, placement: Placement, listener: socket.socket | None = None) -> Meeting:
    init_method = checked_value("backend.init_method", job.config["backend"]["init_method"], str)
    check_init_method(init_method)
    timeout = checked_value("backend.timeout", job.config["backend"]["timeout"], float)
    return Meeting(placement, init_method, timeout, listener)


def _run_as_launched_rank(job: Job, settle: Callable[[Job], Job], placement: Placement) -> tuple[Job, Ending]:
    global _launched
    if _launched is None:
        log_to_console()  # Until the ranks have met, nobody else can speak for this one.
        meeting = _meet(job, placement)
        _launched = meeting, FailureGuard(meeting)
    meeting, guard = _launched
    gc.collect()  # Frees the device memory of a sweep's earlier job.
    log_to_console(placement.is_leader)
    with StopRequest().listening() as stop:
        job = _agree_on_job(job, settle, meeting)
        if job.is_done:
            return job, Ending(0)
        backend: Backend = _together(meeting, lambda: build_backend(job.config))
        _together(meeting, lambda: backend.hardware.check_ranks(placement))
        work = _together(meeting, lambda: _make_work(job, placement.world_size, placement.is_leader))
        try:
            with backend.start(placement, meeting) as runtime:
                status = work.run(backend, runtime, stop, guard)
                return job, Ending(status, signal=max(runtime.team.gather(stop.signal)))
        except Exception as error:
            guard.fail(error)


def _together(meeting: Meeting, step: Callable[[], T]) -> T:
    """If the step fails on any rank, it fails on all, and they can go on to a sweep's next job."""
    failure = None
    try:
        value = step()
    except Exception as error:
        failure = Failure.of(error, meeting.placement.rank)
    if first := meeting.share(next(filter(None, meeting.collect(failure)), None)):
        message, exit_status = first
        raise (UserError if exit_status == UserError.exit_status else JobError)(message)
    return value


def _agree_on_job(own: Job, settle: Callable[[Job], Job], meeting: Meeting) -> Job:
    # Hydra's output folder differs by rank, and a config may refer to it.
    configs = meeting.collect(json.loads(json.dumps(own.config).replace(own.folder_path, "")))

    def decide() -> dict[str, Any] | None:
        for rank, config in enumerate(configs):
            if found := differences(configs[0], config, ignore=(*OF_EACH_HOST, *_OF_RANK_ZERO, "choices")):
                listed = some((f"{key} ({ours} and {theirs})" for key, (ours, theirs) in found.items()), 10)
                raise UserError(f"Ranks 0 and {rank} were given different settings: {listed}.")
        return asdict(settle(own)) if configs else None

    job = Job(**meeting.share(_together(meeting, decide)))
    for key, value in flatten(own.config).items():
        if is_under(key, own.host_keys):
            section, _, name = key.rpartition(".")
            (job.config[section] if section else job.config)[name] = value
    return replace(job, started=own.started)  # Hosts' clocks differ.


def _main() -> int:
    job = Job(**json.loads(Path(sys.argv[1]).read_text()))
    placement = detect()
    try:
        if not placement or placement.world_size == 1:
            raise UserError(f"{local.find_mpiexec()} did not tell its processes their ranks.")
        return _run_as_launched_rank(job, lambda job: job, placement)[1].exit_status
    except JobError as error:
        log.error("%s", error)
        return error.exit_status
    finally:
        background.finish()
        leave()


if __name__ == "__main__":
    sys.exit(_main())
