"""Splitting a rank's time into phases without making the host wait for the device."""

import itertools
import time
from collections import defaultdict
from typing import Any

import torch

from ddp_suite.backends.runtime import Runtime

_STEPS_BETWEEN_SAMPLES = 17  # A prime, since n workers that fall behind stall every n-th step.
_FIRST_SAMPLE = 3  # The steps before it warm up, and are timed for themselves.
_STALL_SECONDS = 0.005
_STEPS_AFTER_A_STALL = 100


class Stopwatch:
    """The host runs ahead of a GPU, so its clock gives the total but not where the GPU's time went.

    Events in the device's queue tell that. They cost time, so samples stand for the steps that are alike.
    While the host has to wait for batches they are not alike, and each is timed.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._module = torch.get_device_module(runtime.device) if runtime.is_accelerator else None
        self._can_sample = runtime.hardware.can_time_events(runtime.world.placement)
        self._steps = 0
        self._timed_until = _FIRST_SAMPLE
        self._sampled: dict[str, float] = defaultdict(float)
        self.restart()

    def restart(self) -> None:
        self._marks = [("", time.perf_counter())]
        self._timed: dict[int, list[tuple[str, Any]]] = {}
        """Each timed step's events."""
        self._unforeseen = 0.0
        """The host's waits for data in steps that were not timed."""

    def begin_step(self) -> None:
        self._steps += 1
        if self._can_sample and (_is_sample(self._steps) or self._steps <= self._timed_until):
            self._timed[self._steps] = [("", self._recorded_event(is_timed=True))]

    def lap(self, phase: str) -> None:
        """Charge the time since the last mark to `phase`."""
        now = time.perf_counter()
        if phase == "data" and (wait := now - self._marks[-1][1]) > _STALL_SECONDS:
            self._unforeseen += 0 if self._steps in self._timed else wait
            self._timed_until = self._steps + _STEPS_AFTER_A_STALL
        self._marks.append((phase, now))
        if events := self._timed.get(self._steps):
            events.append((phase, self._recorded_event(is_timed=True)))

    def read(self) -> dict[str, float]:
        """Seconds by phase since the last reading. This one waits for the device."""
        if self._module:
            done = self._recorded_event(is_timed=False)
            while not done.query():  # Unlike `synchronize`, this lets signal handlers run.
                time.sleep(1e-4)
            self._marks.append(("compute", time.perf_counter()))
        on_host = _by_phase(self._marks)
        self._marks = self._marks[-1:]
        return self._on_device(on_host) if self._can_sample else on_host

    def _on_device(self, on_host: dict[str, float]) -> dict[str, float]:
        """The timed steps' phases, and the rest of the host's total in the shares of all samples so far."""
        seconds: dict[str, float] = defaultdict(float)
        for number, events in self._timed.items():
            marks = [(phase, events[0][1].elapsed_time(event) / 1000) for phase, event in events]
            for phase, spent in _by_phase(marks).items():
                seconds[phase] += spent
                self._sampled[phase] += spent if _is_sample(number) else 0
        self._timed = {}
        rest = max(0, sum(on_host.values()) - sum(seconds.values()))
        seconds["data"] += (stalled := min(self._unforeseen, rest))
        self._unforeseen = 0
        rest -= stalled
        shares = self._sampled if any(self._sampled.values()) else on_host
        for phase, part in shares.items():
            seconds[phase] += rest * part / sum(shares.values())
        return dict(seconds)

    def _recorded_event(self, is_timed: bool) -> Any:
        assert self._module
        event = self._module.Event(enable_timing=is_timed)
        event.record()
        return event


def _is_sample(step: int) -> bool:
    return step % _STEPS_BETWEEN_SAMPLES == _FIRST_SAMPLE


def _by_phase(marks: list[tuple[str, float]]) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(float)
    for (_, start), (phase, end) in itertools.pairwise(marks):
        if phase:  # An empty one begins a stretch.
            totals[phase] += end - start
    return dict(totals)
