"""About once a second the ranks exchange their status: sums, timings, and any stop signal.

Every decision is taken from what all ranks have gathered, so they all take it at the same step.
"""

from collections.abc import Collection
from dataclasses import dataclass, field

from ddp_suite.launch.world import World
from ddp_suite.runs.records import Metrics
from ddp_suite.training.progress import Meter

_SECONDS_BETWEEN_BEATS = 1.0


@dataclass(frozen=True)
class RankStatus:
    meter: Meter
    diverged_at: int | None
    seconds: dict[str, float]
    peak_memory_mib: float
    signal: int
    wants_checkpoint: bool


@dataclass
class Throughput:
    images: int = 0
    seconds: float = 0.0

    @property
    def images_per_second(self) -> float | None:
        return self.images / self.seconds if self.seconds else None


@dataclass
class _RankTotals:
    meter: Meter = field(default_factory=Meter)
    own_seconds: float = 0.0
    steps: int = 0


class Heartbeat:
    def __init__(self, world: World, step: int) -> None:
        self._world = world
        self._last_step = step
        self._interval = 1
        self._ranks = [_RankTotals() for _ in range(world.size)]
        self._beats = 0
        self.steady = Throughput()
        """Without the first step, which pays for warming up, unless it is the only one."""
        self.recent = Throughput()
        self.peak_memory_mib = 0.0

    def is_due(self, step: int) -> bool:
        return step >= self._last_step + self._interval

    def beat(self, step: int, own: RankStatus) -> list[RankStatus]:
        statuses = self._world.all_gather(own)
        steps = step - self._last_step
        self._last_step = step
        seconds = max(sum(status.seconds.values()) for status in statuses)
        self._interval = max(1, min(4 * self._interval, int(_SECONDS_BETWEEN_BEATS * steps / seconds)))
        self.peak_memory_mib = max(self.peak_memory_mib, *(status.peak_memory_mib for status in statuses))
        self._beats += 1
        if self._beats == 2:
            self.steady = Throughput()
        for pace in (self.steady, self.recent):
            pace.images += sum(status.meter.count for status in statuses)
            pace.seconds += seconds
        for totals, status in zip(self._ranks, statuses, strict=True):
            totals.meter += status.meter
            totals.steps += steps
            # Without sync: the fast ranks wait there, which would make all look alike.
            totals.own_seconds += status.seconds.get("data", 0) + status.seconds.get("compute", 0)
        return statuses

    def share_peak_memory(self, own: float) -> float:
        """After an evaluation, which has no beats."""
        self.peak_memory_mib = max(self.peak_memory_mib, *self._world.all_gather(own))
        return self.peak_memory_mib

    def take_rank_figures(self, names: Collection[str]) -> list[Metrics]:
        """Each rank's own figures since the last call."""
        ranks = self._ranks
        self._ranks = [_RankTotals() for _ in self._ranks]
        return [
            {
                **{f"train_{name}": totals.meter.mean(name) for name in names},
                "images": totals.meter.count,
                "step_seconds": totals.own_seconds / totals.steps,
            }
            for totals in ranks
            if totals.steps
        ]
