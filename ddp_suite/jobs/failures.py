"""Ending a job when a rank fails, so that the first failure is the one shown and recorded."""

import json
import re
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, NamedTuple

from ddp_suite.errors import JobError
from ddp_suite.launch.local import exit_now
from ddp_suite.runs.logs import log

if TYPE_CHECKING:
    from ddp_suite.launch.rendezvous import Rendezvous

_UNBLOCKING_SECONDS = 2
_REPORT_SECONDS = 5
_LOST_CONTACT = "Lost contact with another rank. It may have been killed, or its host may have failed."
_KNOWN_CAUSES = {
    r"out of memory|can't allocate memory|MemoryError|OUT_OF_(DEVICE|HOST)_MEMORY": (
        "Out of memory. Lower trainer.micro_batch_size (the global batch stays the same; under sync=exact, "
        "raise sync.shards), or trainer.eval_batch_size if it happened in evaluation."
    ),
    r"does not have a deterministic implementation": (
        "This model needs an operator with no deterministic kernel on this device, so it cannot run with "
        "backend.deterministic=true or sync=exact. For VGG, model.head=small avoids it."
    ),
    r"Expected to have finished reduction": (
        "Some of the model's parameters get no gradient. Set sync.find_unused_parameters=true."
    ),
    r"DataLoader worker.*(killed|exited)": (
        "A loader worker died. If nobody killed it, memory ran out: lower loader.workers."
    ),
}
_CAUSES_BETWEEN_RANKS = {
    r"Timed out waiting|wait timeout|collective operation timeout": (
        "Another rank did not answer within backend.timeout. It may hang, or need a longer time-out."
    ),
    r"Connection (closed|reset) by peer|gloo.*(Broken pipe|Read error)|DistNetworkError": _LOST_CONTACT,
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
        # The user's code talks to servers of its own, whose errors read like torch's.
        place = _place_in_users_code(error)
        causes = _KNOWN_CAUSES | ({} if place or rank is None else _CAUSES_BETWEEN_RANKS)
        for pattern, explanation in causes.items() if isinstance(error, RuntimeError | MemoryError) else ():
            if re.search(pattern, f"{type(error).__name__} {error}"):
                return cls(f"{where}{explanation}\n({str(error).strip()[:300]}){place}", 1)
        return cls(where + "".join(traceback.format_exception(error)).rstrip(), 1)


def _place_in_users_code(error: BaseException) -> str:
    """As a line for a message. Empty if torch raised the error, or we did."""
    if not error.__traceback__:
        return ""
    *_, (frame, line) = traceback.walk_tb(error.__traceback__)
    if frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", "ddp_suite"):
        return ""
    return f"\nRaised in {frame.f_code.co_filename}, line {line}."


class FailureGuard:
    """`exit` ends a process that is stuck. Without it, the caller raises the error and shows it."""

    def __init__(self, rendezvous: "Rendezvous | None", exit: Callable[[int], None] | None) -> None:
        self._rendezvous, self._exit, self._once = rendezvous, exit, threading.Lock()
        self._is_unwinding = False
        self.failure: Failure | None = None
        self.record: Callable[[Failure], None] | None = None
        if rendezvous and rendezvous.placement.is_leader:
            rendezvous.watch_for_failure(self._hear_of_failure)

    def fail(self, error: BaseException) -> Failure:
        """This rank's error. Returns the job's first, once rank 0 has reported it."""
        rendezvous, self._is_unwinding = self._rendezvous, True
        own = Failure.of(error, rendezvous.placement.rank if rendezvous else None)
        if not rendezvous or self.failure:
            return self._report(own)
        if _LOST_CONTACT in own.message:
            time.sleep(0.5)  # Another rank failed first. Give it time to say why.
        deadline = threading.Timer(_REPORT_SECONDS, self._give_up, [own])  # The store may be frozen.
        deadline.start()
        first = Failure(*json.loads(rendezvous.first_failure(json.dumps(own))))
        is_heard = rendezvous.placement.is_leader or rendezvous.wait_until_reported(_REPORT_SECONDS - 1)
        deadline.cancel()
        if first == own and not is_heard:
            self._give_up(own)
        return self._report(first)

    @contextmanager
    def ending_hangs(self) -> Iterator[Callable[[str, bool], None]]:
        """Gives what the watchdog calls, in its thread. In the user's script that raises a JobError."""
        hangs: list[JobError] = []

        def raise_hang(*_: object) -> None:
            if hangs:
                raise hangs.pop()

        def end(message: str, is_cut_off: bool) -> None:
            if not self._exit:
                hangs.append(JobError(message))
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)
                time.sleep(_UNBLOCKING_SECONDS)
                if not hangs:  # It was raised.
                    return
                self._exit = exit_now  # A collective or a driver's call cannot be interrupted.
            own = Failure.of(JobError(message), self._rendezvous.placement.rank if self._rendezvous else None)
            if is_cut_off:
                self._give_up(own)
            deadline = threading.Timer(2 * _REPORT_SECONDS, self._give_up, [own])  # The disk may hang too.
            deadline.start()
            status = self.fail(JobError(message)).exit_status
            deadline.cancel()
            self._exit(status)

        earlier = signal.signal(signal.SIGURG, raise_hang)
        try:
            yield end
        finally:
            signal.signal(signal.SIGURG, earlier or signal.SIG_DFL)

    def _report(self, failure: Failure) -> Failure:
        with self._once:  # The watching thread and the main one may both get here.
            is_first, self.failure = not self.failure, self.failure or failure
            if is_first and (not self._rendezvous or self._rendezvous.placement.is_leader):
                if self._exit:
                    log.error("%s", failure.message)
                with suppress(JobError):  # The disk may be full.
                    if self.record:
                        self.record(failure)
                if self._rendezvous:
                    self._rendezvous.mark_reported()
            return self.failure

    def _hear_of_failure(self, first: str) -> None:
        """In rank 0's watching thread. The main one gets an error when that rank exits, or is stuck."""
        status = self._report(Failure(*json.loads(first))).exit_status
        if self._exit:
            time.sleep(_UNBLOCKING_SECONDS)
            if not self._is_unwinding:
                self._exit(status)

    def _give_up(self, failure: Failure) -> None:
        if self._exit:
            with suppress(OSError):
                print(f"Error: {failure.message}", file=sys.stderr, flush=True)
            self._exit(failure.exit_status)
