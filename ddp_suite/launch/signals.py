"""Turning signals into a request to stop at the next safe step."""

import ctypes
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP)
_ECHO_SECONDS = 0.2  # One Ctrl-C can arrive twice: from the terminal, and passed on by a launcher.
_PR_SET_PDEATHSIG = 1


def handle_stop_signals(handler: Any) -> dict[signal.Signals, Any]:
    """Returns the earlier handlers. SIGHUP stays ignored if it is, as under `nohup`."""
    ignored = [signal.SIGHUP] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else []
    return {number: signal.signal(number, handler) for number in STOP_SIGNALS if number not in ignored}


class Interrupted(Exception):
    """All ranks raise it at once. SIGALRM stands for the time limit."""

    def __init__(self, number: int) -> None:
        self.signal = number
        self.cause = "trainer.time_limit" if number == signal.SIGALRM else signal.Signals(number).name


class StopRequest:
    """The first stop signal that this process received, or 0."""

    def __init__(self) -> None:
        self.signal = 0
        self._first_ctrl_c: float | None = None

    @contextmanager
    def listening(self, end_at_once: Callable[[], None] = lambda: os._exit(130)) -> Iterator["StopRequest"]:
        def receive(number: int, _frame: FrameType | None) -> None:
            self.signal = self.signal or number
            if number == signal.SIGINT:
                self._first_ctrl_c = self._first_ctrl_c or time.monotonic()
                if time.monotonic() - self._first_ctrl_c > _ECHO_SECONDS:
                    end_at_once()

        previous = handle_stop_signals(receive)
        try:
            yield self
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler or signal.SIG_DFL)

    def end_on_signal(self) -> None:
        """Stop listening, and let a signal end the process, as well as one that has already come."""
        handle_stop_signals(signal.SIG_DFL)
        if self.signal:
            signal.raise_signal(self.signal)


def die_with_parent() -> None:
    """Have Linux kill this process when its parent ends, however that ends."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
