"""Ranks that a launcher started each read their own settings, so they must agree before they begin."""

import json
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any, TypeVar

from ddp_suite.errors import JobError, UserError, some
from ddp_suite.jobs.job import OF_EACH_HOST, Job
from ddp_suite.jobs.ranks.failures import Failure
from ddp_suite.launch.meeting import Meeting
from ddp_suite.runs.config import differences, flatten, is_under

T = TypeVar("T")
_OF_RANK_ZERO = ("mlflow", "output", "backend.nproc")


def together(meeting: Meeting | None, step: Callable[[], T]) -> T:
    """If the step fails on any rank, it fails on all, and they can go on to a sweep's next job."""
    if meeting is None:
        return step()
    failure = None
    try:
        value = step()
    except Exception as error:
        failure = Failure.of(error, meeting.placement.rank)
    if first := meeting.share(next(filter(None, meeting.collect(failure)), None)):
        message, exit_status = first
        raise (UserError if exit_status == UserError.exit_status else JobError)(message)
    return value


def agree_on_job(own: Job, settle: Callable[[Job], Job], meeting: Meeting) -> Job:
    # Hydra's output folder differs by rank, and a config may refer to it.
    configs = meeting.collect(json.loads(json.dumps(own.config).replace(own.folder_path, "")))

    def decide() -> dict[str, Any] | None:
        for rank, config in enumerate(configs):
            if found := differences(configs[0], config, ignore=(*OF_EACH_HOST, *_OF_RANK_ZERO, "choices")):
                listed = some((f"{key} ({ours} and {theirs})" for key, (ours, theirs) in found.items()), 10)
                raise UserError(f"Ranks 0 and {rank} were given different settings: {listed}.")
        return asdict(settle(own)) if configs else None

    job = Job(**meeting.share(together(meeting, decide)))
    for key, value in flatten(own.config).items():
        if is_under(key, own.host_keys):
            section, _, name = key.rpartition(".")
            (job.config[section] if section else job.config)[name] = value
    return replace(job, started=own.started)  # Hosts' clocks differ.
