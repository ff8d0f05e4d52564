"""Ending a job when a rank fails, so that the first failure is the one shown and recorded."""

import re
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from ddp_suite.errors import JobError, LostContact
from ddp_suite.launch.local import exit_now
from ddp_suite.runs.logs import log
from ddp_suite.runs.outcome import Outcome

if TYPE_CHECKING:
    from ddp_suite.launch.rendezvous import Rendezvous

_UNBLOCKING_SECONDS = 2
_REPORT_SECONDS = 5
_PATIENCE_SECONDS = 0.5  # For the rank that failed first to say why.
# torch raises RuntimeError for all of these, so only its wording tells them apart.
OUT_OF_MEMORY = JobError(
    "Out of memory. Lower trainer.micro_batch_size or set it to auto (the global batch stays the same; under "
    "sync=exact, raise sync.shards), or trainer.eval_batch_size if it happened in evaluation."
)
_KNOWN_CAUSES = {
    r"out of memory|can't allocate memory|MemoryError|OUT_OF_(DEVICE|HOST)_MEMORY": OUT_OF_MEMORY,
    r"does not have a deterministic implementation": JobError(
        "This model needs an operator with no deterministic kernel on this device, so it cannot run with "
        "backend.deterministic=true or sync=exact."
    ),
    r"Expected to have finished reduction": JobError(
        "Some of the model's parameters get no gradient. Set sync.find_unused_parameters=true."
    ),
    r"DataLoader worker.*(killed|exited)": JobError(
        "A loader worker died. If nobody killed it, memory ran out: lower loader.workers."
    ),
}
_CAUSES_BETWEEN_RANKS = {
    r"Timed out waiting|wait timeout|collective operation timeout": JobError(
        "Another rank did not answer within backend.timeout. It may hang, or need a longer time-out."
    ),
    r"Connection (closed|reset) by peer|gloo.*(Broken pipe|Read error)|DistNetworkError"
    r"|remote process exited": LostContact(),
}


def outcome_of(error: BaseException, rank: int | None) -> Outcome:
    """`rank` is None when there is only one."""
    where = "" if rank is None else f"Rank {rank}: "
    if isinstance(error, JobError):
        return replace(Outcome.of_error(error), error=f"{where if rank else ''}{error}")
    if cause := known_cause(error, rank):
        return Outcome("failed", f"{where}{cause}\n({str(error).strip()[:300]}){_place_in_users_code(error)}")
    return Outcome("failed", where + "".join(traceback.format_exception(error)).rstrip())


def known_cause(error: BaseException, rank: int | None) -> JobError | None:
    if not isinstance(error, RuntimeError | MemoryError):
        return error if isinstance(error, JobError) else None
    causes = dict(_KNOWN_CAUSES)
    # The user's code talks to servers of its own, whose errors read like torch's.
    if rank is not None and not _place_in_users_code(error):
        causes |= _CAUSES_BETWEEN_RANKS
    text = f"{type(error).__name__} {error}"
    return next((cause for pattern, cause in causes.items() if re.search(pattern, text)), None)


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

    def __init__(self, rendezvous: "Rendezvous | None", exit: Callable[[Outcome], None] | None) -> None:
        self._rendezvous = rendezvous
        self._rank = rendezvous.placement.rank if rendezvous else None
        self._exit = exit
        self._once = threading.Lock()
        self._is_unwinding = threading.Event()
        self.failure: Outcome | None = None
        self.record: Callable[[Outcome], None] | None = None
        if rendezvous and rendezvous.placement.is_leader:
            rendezvous.watch_for_failure(self._hear_of_failure)

    def fail(self, error: BaseException) -> Outcome:
        """This rank's error. Returns the job's first, once rank 0 has reported it."""
        self._is_unwinding.set()
        rendezvous = self._rendezvous
        own = outcome_of(error, self._rank)
        if not rendezvous or self.failure:
            return self._report(own)
        patience = _PATIENCE_SECONDS if isinstance(known_cause(error, self._rank), LostContact) else 0
        with self._giving_up_after(patience + _REPORT_SECONDS, own):  # The store may be frozen.
            first = Outcome.from_json(rendezvous.first_failure(own.to_json(), patience))
            is_heard = rendezvous.placement.is_leader or rendezvous.wait_until_reported(_REPORT_SECONDS - 1)
        if first.to_json() == own.to_json() and not is_heard:
            self._give_up(own)
        return self._report(first)

    @contextmanager
    def ending_hangs(self) -> Iterator[Callable[[str, bool], None]]:
        """Gives what the watchdog calls, in its thread. In the user's script that raises a JobError."""
        hangs: list[JobError] = []
        is_raised = threading.Event()

        def raise_hang(*_: object) -> None:
            if hangs:
                is_raised.set()
                raise hangs.pop()

        def end(message: str, is_cut_off: bool) -> None:
            if not self._exit:
                is_raised.clear()
                hangs.append(JobError(message))
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)
                if is_raised.wait(_UNBLOCKING_SECONDS):
                    return
                self._exit = exit_now  # A collective or a driver's call cannot be interrupted.
            own = outcome_of(JobError(message), self._rank)
            if is_cut_off:
                self._give_up(own)
            with self._giving_up_after(2 * _REPORT_SECONDS, own):  # The disk may hang too.
                first = self.fail(JobError(message))
            self._exit(first)

        earlier = signal.signal(signal.SIGURG, raise_hang)
        try:
            yield end
        finally:
            signal.signal(signal.SIGURG, earlier or signal.SIG_DFL)

    def _report(self, failure: Outcome) -> Outcome:
        with self._once:  # The watching thread and the main one may both get here.
            if self.failure:
                return self.failure
            self.failure = failure
            if not self._rank:
                if self._exit:
                    log.error("%s", failure.error)
                with suppress(JobError):  # The disk may be full.
                    if self.record:
                        self.record(failure)
                if self._rendezvous:
                    self._rendezvous.mark_reported()
            return failure

    def _hear_of_failure(self, first: str) -> None:
        """In rank 0's watching thread. The main one gets an error when that rank exits, or is stuck."""
        failure = self._report(Outcome.from_json(first))
        if self._exit and not self._is_unwinding.wait(_UNBLOCKING_SECONDS):
            self._exit(failure)

    @contextmanager
    def _giving_up_after(self, seconds: float, failure: Outcome) -> Iterator[None]:
        deadline = threading.Timer(seconds, self._give_up, [failure])
        deadline.start()
        yield
        deadline.cancel()

    def _give_up(self, failure: Outcome) -> None:
        if self._exit:
            with suppress(OSError):
                print(f"Error: {failure.error}", file=sys.stderr, flush=True)
            self._exit(failure)
