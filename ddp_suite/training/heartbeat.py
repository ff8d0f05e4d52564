"""About once a second the ranks add up their status: sums, timings, and any stop signal.

Every decision is taken from that one sum, so they all take it at the same step.
"""

from collections.abc import Collection
from dataclasses import dataclass

from ddp_suite.launch.world import World
from ddp_suite.runs.records import Metrics
from ddp_suite.training.progress import Meter

_SECONDS_BETWEEN_BEATS = 1.0


@dataclass(frozen=True)
class Status:
    """Of one rank or of many, since the last beat. Its size does not grow with their number."""

    meter: Meter
    diverged_at: int | None
    seconds: dict[str, float]
    """By phase, summed over the ranks."""
    longest_seconds: float
    peak_memory_mib: float
    is_warming_up: bool
    signal: int
    wants_checkpoint: bool

    def __add__(self, later: "Status") -> "Status":
        phases = self.seconds | later.seconds
        return Status(
            self.meter + later.meter,
            min(filter(None, (self.diverged_at, later.diverged_at)), default=None),
            {phase: self.seconds.get(phase, 0) + later.seconds.get(phase, 0) for phase in phases},
            max(self.longest_seconds, later.longest_seconds),
            max(self.peak_memory_mib, later.peak_memory_mib),
            self.is_warming_up or later.is_warming_up,
            max(self.signal, later.signal),
            self.wants_checkpoint,  # Rank 0's clock decides.
        )


@dataclass
class Throughput:
    images: int = 0
    seconds: float = 0.0

    @property
    def images_per_second(self) -> float | None:
        return self.images / self.seconds if self.seconds else None


class Heartbeat:
    """Its speed and memory leave out what went into warming up, unless there was nothing else."""

    def __init__(self, world: World, step: int, autotunes: bool) -> None:
        self._world = world
        self._autotunes = autotunes
        self._last_step = step
        self._interval = 1
        self._steady = Throughput()
        self._warming_up = Throughput()
        self.recent = Throughput()
        self._steady_peak = 0.0
        self._any_peak = 0.0
        self._forget_own_totals()

    @property
    def images_per_second(self) -> float | None:
        return self._steady.images_per_second or self._warming_up.images_per_second

    @property
    def peak_memory_mib(self) -> float:
        return (self._autotunes and self._steady_peak) or self._any_peak

    def is_due(self, step: int) -> bool:
        return step >= self._last_step + self._interval

    def beat(self, step: int, own: Status) -> Status:
        """Returns all ranks' together."""
        status = self._world.reduce(own, Status.__add__)
        steps = step - self._last_step
        self._last_step = step
        seconds = status.longest_seconds
        self._interval = max(1, min(4 * self._interval, int(_SECONDS_BETWEEN_BEATS * steps / seconds)))
        self._any_peak = max(self._any_peak, status.peak_memory_mib)
        if not status.is_warming_up:
            self._steady_peak = max(self._steady_peak, status.peak_memory_mib)
        for pace in (self._warming_up if status.is_warming_up else self._steady, self.recent):
            pace.images += status.meter.count
            pace.seconds += seconds
        self._own_meter += own.meter
        self._own_steps += steps
        # Without sync: the fast ranks wait there, which would make all look alike.
        self._own_seconds += own.seconds.get("data", 0) + own.seconds.get("compute", 0)
        return status

    def share_peak_memory(self, own: float) -> float:
        """After an evaluation, which has no beats. Its shapes are autotuned too."""
        self._any_peak = max(self._any_peak, self._world.reduce(own, max))
        return self.peak_memory_mib

    def take_rank_figures(self, names: Collection[str]) -> list[Metrics]:
        """Each rank's own figures since the last call."""
        if not self._own_steps:
            return []
        own: Metrics = {f"train_{name}": self._own_meter.mean(name) for name in names}
        own |= {"images": self._own_meter.count, "step_seconds": self._own_seconds / self._own_steps}
        self._forget_own_totals()
        return self._world.all_gather(own)

    def _forget_own_totals(self) -> None:
        self._own_meter = Meter()
        self._own_seconds = 0.0
        self._own_steps = 0
