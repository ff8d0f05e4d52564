"""Splitting a rank's time into phases without making the host wait for the device."""

import itertools
import time
from collections import defaultdict
from typing import Any

import torch

from ddp_suite.backends.runtime import Runtime

_STEPS_BETWEEN_SAMPLES = 17  # A prime, since n workers that fall behind stall every n-th step.


class Stopwatch:
    """The host runs ahead of a GPU, so its clock gives the total but not where the GPU's time went.

    Events in the device's queue tell that. They cost time, so only sampled steps get them.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._module = torch.get_device_module(runtime.device) if runtime.is_accelerator else None
        self._can_sample = runtime.hardware.can_time_events(runtime.world.placement)
        self.restart()

    def restart(self) -> None:
        self._marks = [("", time.perf_counter())]
        self._events: list[tuple[str, Any]] = []
        self._is_sampling = False

    def begin_step(self, number: int, will_be_read: bool) -> None:
        is_due = number % _STEPS_BETWEEN_SAMPLES == 0 or (will_be_read and not self._events)
        self._is_sampling = self._can_sample and is_due
        if self._is_sampling:
            self._events.append(("", self._recorded_event(is_timed=True)))

    def lap(self, phase: str) -> None:
        """Charge the time since the last mark to `phase`."""
        self._marks.append((phase, time.perf_counter()))
        if self._is_sampling:
            self._events.append((phase, self._recorded_event(is_timed=True)))

    def read(self) -> dict[str, float]:
        """Seconds by phase since the last reading. This one waits for the device."""
        if self._module:
            done = self._recorded_event(is_timed=False)
            while not done.query():  # Unlike `synchronize`, this lets signal handlers run.
                time.sleep(1e-4)
            self._marks.append(("compute", time.perf_counter()))
        seconds = _by_phase(self._marks)
        sampled = _by_phase([(phase, self._events[0][1].elapsed_time(e)) for phase, e in self._events])
        if whole := sum(sampled.values()):
            seconds = {phase: sum(seconds.values()) * part / whole for phase, part in sampled.items()}
        self._marks = self._marks[-1:]
        self._events = []
        self._is_sampling = False
        return seconds

    def _recorded_event(self, is_timed: bool) -> Any:
        assert self._module
        event = self._module.Event(enable_timing=is_timed)
        event.record()
        return event


def _by_phase(marks: list[tuple[str, float]]) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(float)
    for (_, start), (phase, end) in itertools.pairwise(marks):
        if phase:  # An empty one begins a stretch.
            totals[phase] += end - start
    return dict(totals)
