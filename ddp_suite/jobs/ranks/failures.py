"""Ending a job when a rank fails, so that the first failure is the one shown and recorded."""

import json
import os
import re
import sys
import threading
import time
import traceback
from typing import NamedTuple, NoReturn

from ddp_suite.errors import JobError
from ddp_suite.jobs.logs import log
from ddp_suite.jobs.ranks.work import Work
from ddp_suite.launch.meeting import Meeting
from ddp_suite.tracking import background

_REPORT_SECONDS = 5
_LOST_CONTACT = "Lost contact with another rank. It may have been killed, or its host may have failed."
_KNOWN_CAUSES = {
    r"out of memory|can't allocate memory|MemoryError|OUT_OF_(DEVICE|HOST)_MEMORY": (
        "Out of memory. Lower trainer.micro_batch_size (the global batch stays the same; under sync=exact, "
        "raise sync.shards), or trainer.eval_batch_size if it happened in evaluation."
    ),
    r"Timed out waiting|wait timeout|collective operation timeout": (
        "Another rank did not answer within backend.timeout. It may hang, or need a longer time-out."
    ),
    r"Connection (closed|reset) by peer|gloo.*(Broken pipe|Read error)|DistNetworkError": _LOST_CONTACT,
    r"does not have a deterministic implementation": (
        "This model needs an operator with no deterministic kernel on this device, so it cannot run with "
        "backend.deterministic=true or sync=exact. For VGG, model.head=small avoids it."
    ),
    r"Expected to have finished reduction": (
        "Some of the model's parameters get no gradient. Set sync.find_unused_parameters=true."
    ),
    r"DataLoader worker.*(killed|exited)|unable to .*shared memory": (
        "A loader worker died, or shared memory ran out. Lower loader.workers."
    ),
}


class Failure(NamedTuple):
    message: str
    exit_status: int

    @classmethod
    def of(cls, error: BaseException, rank: int | None) -> "Failure":
        """`rank` is None when there is only one."""
        where = "" if rank is None else f"Rank {rank}: "
        if isinstance(error, JobError):
            return cls(f"{where if rank else ''}{error}", error.exit_status)
        for pattern, explanation in _KNOWN_CAUSES.items():
            if re.search(pattern, f"{type(error).__name__} {error}"):
                return cls(f"{where}{explanation}\n({str(error).strip()[:300]})", 1)
        return cls(where + "".join(traceback.format_exception(error)).rstrip(), 1)


class FailureGuard:
    """One per process. A failed rank exits outright, because a broken process group cannot be left."""

    def __init__(self, meeting: Meeting | None) -> None:
        self._meeting = meeting
        self._is_leader = meeting is None or meeting.placement.is_leader
        self._once = threading.Lock()
        self.work: Work | None = None
        if meeting and self._is_leader:
            meeting.watch_for_failure(lambda first: self._report(Failure(*json.loads(first))))

    def fail(self, error: BaseException) -> NoReturn:
        meeting = self._meeting
        own = first = Failure.of(error, meeting.placement.rank if meeting else None)
        if meeting:
            if _LOST_CONTACT in own.message:
                time.sleep(0.5)  # An echo: let whoever knows the cause speak first.
            deadline = threading.Timer(_REPORT_SECONDS, _speak_and_exit, [own])  # Rank 0 may be frozen.
            deadline.start()
            first = Failure(*json.loads(meeting.first_failure(json.dumps(own))))
            if not self._is_leader:
                is_reported = meeting.wait_until_reported(_REPORT_SECONDS - 1)
                _speak_and_exit(first, is_silent=is_reported or first != own)
            deadline.cancel()
        self._report(first)

    def _report(self, failure: Failure) -> NoReturn:
        self._once.acquire()  # The watching thread and the main one may both get here.
        try:
            log.error("%s", failure.message)
            if self.work:
                self.work.record_failure(failure.message)
        finally:
            if self._meeting:
                self._meeting.mark_reported()
            _speak_and_exit(failure, is_silent=True)


def _speak_and_exit(failure: Failure, is_silent: bool = False) -> NoReturn:
    if not is_silent:
        print(f"Error: {failure.message}", file=sys.stderr, flush=True)
    try:
        sys.stdout.flush()
        background.finish()
    finally:
        os._exit(failure.exit_status)
