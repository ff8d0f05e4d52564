"""Ending a job that has made no progress for `backend.timeout`, and saying where each rank stood.

No other time-out applies once the ranks have met. A rank may wait for as long as another one gets on.
"""

import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from enum import Enum, auto
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import psutil

from ddp_suite.errors import some

if TYPE_CHECKING:  # It needs torch.
    from ddp_suite.launch.rendezvous import Rendezvous

_BUSY_SHARE = 0.02  # Of one core. A loop that polls and sleeps takes less.
_FOLLOWERS_DELAY = 4  # In looks. Rank 0 knows more, so it speaks first if it can.
_PLUMBING = {"torch", *sys.stdlib_module_names}
_DEBUGGING = ("bdb",)
_LOCKING = ("filelock",)
_COMPILING = ("compile_fx", "autotune", "coordinate_descent")  # Kernels are tuned at their first launch.


class Sign(Enum):
    """What shows that a rank is not hung."""

    NOTES = auto()
    """A call of `note`, on any rank. A stuck collective spins, so being busy proves nothing."""
    EFFORT = auto()
    """This rank computes, reads or writes. For code that calls no `note`, such as the user's download."""
    NONE = auto()
    """For a wait that has a limit of its own."""


class Watchdog:
    """The main thread tells it what it does. Nothing watches outside `watching`."""

    def __init__(self) -> None:
        self._notes = 0
        self._doing = "starting"
        self._sign = Sign.NOTES

    def note(self, doing: str) -> None:
        self._notes += 1
        self._doing = doing

    @contextmanager
    def during(self, doing: str, sign: Sign = Sign.EFFORT) -> Iterator[None]:
        before = self._doing, self._sign
        self.note(doing)
        self._sign = sign
        try:
            yield
        finally:
            self.note(before[0])
            self._sign = before[1]

    @contextmanager
    def watching(
        self, timeout: float, rendezvous: "Rendezvous | None", on_hang: Callable[[str, bool], None]
    ) -> Iterator[None]:
        """`on_hang` is called once, in another thread, with a message and whether rank 0 is out of reach."""
        done = threading.Event()
        board = _StatusExchange(rendezvous)
        pause = min(timeout / 20, 2)
        threads = [threading.Thread(target=board.exchange, args=(done, pause), daemon=True)]
        threads[0].start()  # Before `_Activity` lists the threads that do not count.

        def watch() -> None:
            if self._wait_for_hang(timeout, pause, board, done):
                message = f"No progress within backend.timeout, {timeout:g} s.{board.describe()}"
                on_hang(message, board.rank > 0 and board.is_silent)

        threads.append(threading.Thread(target=watch, daemon=True))
        threads[1].start()
        try:
            yield
        finally:
            done.set()
            for thread in threads:  # One that is inside torch when Python exits aborts the process.
                thread.join(timeout=5)

    def _wait_for_hang(
        self, timeout: float, pause: float, board: "_StatusExchange", done: threading.Event
    ) -> bool:
        effort = _Activity(_BUSY_SHARE * timeout)
        idle = 0.0
        notes = 0
        shared = 0
        looked = time.monotonic()
        while not done.wait(pause):
            # A long gap means that the whole job was suspended, by Ctrl-Z or the batch system.
            idle += min(time.monotonic() - looked, 2 * pause)
            looked = time.monotonic()
            stacks = _stacks()
            sign = self._sign
            calls = stacks[threading.main_thread().ident or 0]
            before = notes
            notes = self._notes + len(sys.modules)  # An import can take many seconds.
            if (
                notes != before
                or sign is Sign.NONE
                or _is_in(_DEBUGGING, calls)
                or (_is_in(_LOCKING, calls) and board.all_answer)  # The holder has a watchdog, unless frozen.
                or any(_compiles(call) for stack in stacks.values() for call in stack)
                or (sign is Sign.EFFORT and effort.has_grown())
            ):
                idle = 0
                board.has_moved = True
            elif sign is Sign.NOTES and board.moves != shared:
                idle = 0
            shared = board.moves
            speaks_first = board.rank == 0 or sign is Sign.EFFORT
            board.own = f"{self._doing} ({_innermost_line(calls)})"
            board.is_wanted = speaks_first and idle > timeout / 2
            if idle > timeout + (0 if speaks_first else _FOLLOWERS_DELAY * pause):
                return True
        return False


class _StatusExchange:
    """What the ranks tell one another through the store, in a thread, which may block on a dead link."""

    def __init__(self, rendezvous: "Rendezvous | None") -> None:
        self._rendezvous = rendezvous
        self.rank = rendezvous.placement.rank if rendezvous else 0
        self.has_moved = False
        self.moves = 0
        self.own = ""
        self.is_wanted = False
        self._first: list[bytes] = []
        self._latest: list[bytes] = []

    def exchange(self, done: threading.Event, pause: float) -> None:
        with suppress(RuntimeError):
            while self._rendezvous and not done.wait(pause):
                has_moved = self.has_moved
                self.has_moved = False
                self.moves = self._rendezvous.post_status(json.dumps([time.time(), self.own]), has_moved)
                self._latest = self._rendezvous.statuses() if self.is_wanted else []
                self._first = self._latest and (self._first or self._latest)

    @property
    def is_silent(self) -> bool:
        return self._first == self._latest

    @property
    def all_answer(self) -> bool:
        """Known only while the others' posts are wanted."""
        changes = [first != latest for first, latest in zip(self._first, self._latest, strict=False)]
        return not self._rendezvous or (bool(changes) and all(changes))

    def describe(self) -> str:
        """A rank whose posts have stopped is silent. Ranks in the same place share a line."""
        if not self._rendezvous:
            return f" It was {self.own}."
        if self.is_silent:
            silent = "Rank 0" if self.rank else "The host of the ranks' store"
            return f" It was {self.own}. {silent} does not answer: it is frozen, dead or cut off."
        places: dict[str, list[int]] = {}
        for rank, (first, latest) in enumerate(zip(self._first, self._latest, strict=True)):
            place = json.loads(latest)[1] if latest else "starting"
            silence = "does not answer (frozen, dead or cut off); last seen " if first == latest else ""
            places.setdefault(silence + place, []).append(rank)
        return "".join(f"\n  rank {some(ranks, 8)}: {place}" for place, ranks in places.items())


class _Activity:
    """Processor time and bytes moved by the main thread, and by the threads and processes that it starts."""

    def __init__(self, busy_seconds: float) -> None:
        self._process = psutil.Process()
        self._busy_seconds = busy_seconds
        self._last = (0.0, 0)
        self._helpers = {thread.id for thread in self._process.threads()} - {os.getpid()}

    def has_grown(self) -> bool:
        seconds = 0.0
        moved = 0
        for process in (self._process, *self._process.children(recursive=True)):
            with suppress(psutil.Error, OSError):
                if os.getsid(process.pid) != os.getsid(0):  # Such as MLflow's sender, which never rests.
                    continue
                for thread in (thread for thread in process.threads() if thread.id not in self._helpers):
                    seconds += thread.user_time + thread.system_time
                    moved += _bytes_moved(process.pid, thread.id)
        if has_grown := abs(seconds - self._last[0]) > self._busy_seconds or moved != self._last[1]:
            self._last = seconds, moved
        return has_grown


def _bytes_moved(process: int, thread: int) -> int:
    with suppress(OSError):  # psutil has these counts only for a whole process.
        _, read, _, written, *_ = Path(f"/proc/{process}/task/{thread}/io").read_text().split()
        return int(read) + int(written)
    return 0


class _Call(NamedTuple):
    module: str
    function: str
    line: str


def _stacks() -> dict[int, list[_Call]]:
    """Each thread's calls, innermost first. Not the frames, which would keep their tensors alive."""
    return {
        thread: [
            _Call(
                str(frame.f_globals.get("__name__")),
                frame.f_code.co_name,
                f"{frame.f_code.co_filename.rpartition('/')[2]}:{line}, {frame.f_code.co_name}",
            )
            for frame, line in traceback.walk_stack(innermost)
        ]
        for thread, innermost in sys._current_frames().items()
        if thread != threading.get_ident()
    }


def _is_in(modules: tuple[str, ...], calls: list[_Call]) -> bool:
    return any(call.module.startswith(modules) for call in calls)


def _compiles(call: _Call) -> bool:
    """Not all of inductor does: each replay of a CUDA graph passes through it too."""
    is_inductor = call.module.startswith("torch._inductor") and any(
        word in call.function for word in _COMPILING
    )
    return is_inductor or call.module == "torch._dynamo.convert_frame"


def _innermost_line(calls: list[_Call]) -> str:
    return next((call for call in calls if call.module.partition(".")[0] not in _PLUMBING), calls[0]).line
