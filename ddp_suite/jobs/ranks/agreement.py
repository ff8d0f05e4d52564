"""Ranks that a launcher started each read the command by themselves. Here they agree on one job."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from pydantic import PositiveFloat

from ddp_suite.backends import Backend
from ddp_suite.checking import checked_value
from ddp_suite.errors import UserError, some
from ddp_suite.jobs.failures import outcome_of
from ddp_suite.jobs.process import Process
from ddp_suite.launch import elastic
from ddp_suite.runs import resuming
from ddp_suite.runs.config import differences, flatten
from ddp_suite.runs.folder import RunFolder
from ddp_suite.runs.job import Job, Start
from ddp_suite.runs.keys import Trait, has_trait, keys_with
from ddp_suite.runs.logs import log, log_to_console
from ddp_suite.runs.outcome import Outcome

T = TypeVar("T")
_MAY_DIFFER = (*keys_with(Trait.OF_EACH_HOST), *keys_with(Trait.OF_RANK_ZERO))
_CLAIMED = ("earlier", "has_checkpoint", "is_done", "restarts", "name", "sweep_id")


def agree_on(job: Job, process: Process) -> Job:
    """Rank 0's job, once it has looked at the folder. Under a launcher all must have been given the same."""
    given = flatten(job.config) if job.given is None else job.given
    method, timeout = rendezvous_settings(given)
    process.meet(method, timeout)
    log_to_console(process.placement.is_leader)
    rendezvous = process.rendezvous
    own = (str(job.folder.path), given, elastic.recall(job.key))
    with process.watched(timeout) if rendezvous else nullcontext():
        ranks = rendezvous.gather(own) if rendezvous else [own]
        together(process, partial(_refuse_differences, ranks))
        if job.start and not job.refusal:
            job = _after_torchruns_restart(job, [elastic.RunNote(*note) for _, _, note in ranks if note])
        job = claim(job, process)
        if rendezvous:
            job = replace(job, config=_with_own_settings(rendezvous.broadcast(job.config), given))
            _refuse_a_hidden_run(job, process)
    elastic.remember(job.key, elastic.RunNote(str(job.folder.path), job.earlier.get("id")))
    return job


def claim(job: Job, process: Process) -> Job:
    """What rank 0 finds in the folder, on every rank."""
    job = together(process, lambda: resuming.claim(job) if process.placement.is_leader else job)
    if not process.rendezvous:
        return job
    found = {"folder": str(job.folder.path)} | {name: getattr(job, name) for name in _CLAIMED}
    found = process.rendezvous.broadcast(found)
    typed = frozenset() if found["has_checkpoint"] else job.typed
    return replace(job, **found | {"folder": RunFolder(Path(found["folder"])), "typed": typed})


def _refuse_differences(ranks: list[Any]) -> None:
    for rank, (folder, theirs, _) in enumerate(ranks):
        # Hydra gives the other ranks a scratch folder, which a setting may refer to.
        own = [key for key, value in theirs.items() if folder != ranks[0][0] and folder in str(value)]
        if found := differences(ranks[0][1], theirs, ignore=(*_MAY_DIFFER, *own)):
            listed = some((f"{key} ({first} and {other})" for key, (first, other) in found.items()), 10)
            raise UserError(f"Ranks 0 and {rank} were given different settings: {listed}.")


def _with_own_settings(config: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    for key, value in given.items():
        if has_trait(key, Trait.OF_EACH_HOST):
            section, _, name = key.rpartition(".")
            (config[section] if section else config)[name] = value
    return config


def _after_torchruns_restart(job: Job, notes: list[elastic.RunNote]) -> Job:
    """The job goes on in the folder that it had, if any rank remembers one."""
    if not notes:
        if elastic.has_restarted() and not job.folder.holds_run():
            log.warning("torchrun has restarted the job. No rank knows of a run, so it starts from step 0.")
        return job
    folder, run_id = max(notes, key=lambda note: note.run_id is not None)
    return replace(job, folder=RunFolder(Path(folder)), start=Start.RESTART, begun_run=run_id)


def _refuse_a_hidden_run(job: Job, process: Process) -> None:
    """With `resume=auto` on storage that is not shared, the run may lie on another rank's host."""
    assert process.rendezvous
    is_here = False
    with suppress(UserError, OSError):
        is_here = not job.earlier and job.folder.read_result().get("checkpoint_step") is not None
    is_hidden = any(process.rendezvous.gather(is_here)) and job.start is Start.RESUME

    def refuse() -> None:
        if is_hidden:
            raise resuming.not_visible(job.folder)

    together(process, refuse)


def rendezvous_settings(given: dict[str, Any]) -> tuple[str, float]:
    method, timeout = (given.get(f"backend.{k}", getattr(Backend, k)) for k in ("init_method", "timeout"))
    return (
        checked_value("backend.init_method", method, str),
        checked_value("backend.timeout", timeout, PositiveFloat),
    )


def job_timeout(job: Job) -> float:
    return rendezvous_settings(flatten(job.config))[1]


def together(process: Process, step: Callable[[], T]) -> T:
    """If the step fails on any rank, it fails on all, and they can go on to a sweep's next job."""
    if not (rendezvous := process.rendezvous):
        return step()
    failure = None
    try:
        value = step()
    except Exception as error:
        failure = outcome_of(error, process.placement.rank).to_json()
    if first := rendezvous.broadcast(next(filter(None, rendezvous.gather(failure)), None)):
        raise Outcome.from_json(first).as_error()
    return value
