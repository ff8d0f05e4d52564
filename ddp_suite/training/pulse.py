"""About once a second the ranks compare notes: sums, timings, and whether anyone wants to stop.

Every decision is taken from what all ranks have gathered, so they all take it at the same step.
"""

from dataclasses import dataclass, field
from typing import Any

from ddp_suite.launch.team import Team
from ddp_suite.training.tally import Tally

_SECONDS_BETWEEN_BEATS = 1.0


@dataclass(frozen=True)
class Note:
    tally: Tally
    diverged_at: int | None
    seconds: dict[str, float]
    peak_memory_mib: float
    signal: int
    wants_stop: bool
    wants_checkpoint: bool


@dataclass
class Pace:
    images: int = 0
    seconds: float = 0.0

    @property
    def images_per_second(self) -> float | None:
        return self.images / self.seconds if self.seconds else None


@dataclass
class _RankTotals:
    tally: Tally = field(default_factory=Tally)
    own_seconds: float = 0.0
    steps: int = 0


class Pulse:
    def __init__(self, team: Team, step: int) -> None:
        self._team, self._last_step, self._interval = team, step, 1
        self._ranks = [_RankTotals() for _ in range(team.size)]
        self._beats = 0
        self.steady = Pace()
        """Without the first step, which pays for warming up, unless it is the only one."""
        self.recent = Pace()
        self.peak_memory_mib = 0.0

    def is_due(self, step: int) -> bool:
        return step >= self._last_step + self._interval

    def beat(self, step: int, own: Note) -> list[Note]:
        notes = self._team.gather(own)
        steps, self._last_step = step - self._last_step, step
        seconds = max(sum(note.seconds.values()) for note in notes)
        self._interval = max(1, min(4 * self._interval, int(_SECONDS_BETWEEN_BEATS * steps / seconds)))
        self.peak_memory_mib = max(note.peak_memory_mib for note in notes)
        self._beats += 1
        if self._beats == 2:
            self.steady = Pace()
        for pace in (self.steady, self.recent):
            pace.images += sum(note.tally.count for note in notes)
            pace.seconds += seconds
        for totals, note in zip(self._ranks, notes, strict=True):
            totals.tally += note.tally
            totals.steps += steps
            # Without sync: the fast ranks wait there, which would make all look alike.
            totals.own_seconds += note.seconds.get("data", 0) + note.seconds.get("compute", 0)
        return notes

    def take_rank_figures(self) -> list[dict[str, Any]]:
        """Each rank's own figures since the last call."""
        ranks, self._ranks = self._ranks, [_RankTotals() for _ in self._ranks]
        return [
            {
                "train_accuracy": totals.tally.accuracy,
                "images": totals.tally.count,
                "step_seconds": totals.own_seconds / totals.steps,
            }
            for totals in ranks
            if totals.steps
        ]
