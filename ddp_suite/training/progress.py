"""How far a run has come. It is the same on every rank, and is saved in `last.pt`. And what is due when."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from ddp_suite.runs.records import Record
from ddp_suite.training.settings import TrainerSettings

_SCALE = 2**40


@dataclass(frozen=True)
class Meter:
    """Values are added as integers, so the total does not depend on who added them or in what order."""

    sums: dict[str, int] = field(default_factory=dict)
    count: int = 0

    @classmethod
    def of(cls, sums: Mapping[str, float], count: int) -> "Meter":
        return cls({name: round(value * _SCALE) for name, value in sums.items()}, count)

    def __add__(self, other: "Meter") -> "Meter":
        sums = {name: self.sums.get(name, 0) + other.sums.get(name, 0) for name in self.sums | other.sums}
        return Meter(sums, self.count + other.count)

    def mean(self, name: str) -> float:
        return self.sums.get(name, 0) / (_SCALE * self.count) if self.count else math.nan

    def means(self, prefix: str = "") -> dict[str, float]:
        return {prefix + name: self.mean(name) for name in self.sums}


@dataclass
class Progress:
    step: int = 0
    epochs: int = 0
    """Those that are closed. Their records are in metrics.jsonl."""
    last_epoch: Record | None = None
    epoch_meter: Meter = field(default_factory=Meter)
    log_meter: Meter = field(default_factory=Meter)
    """Since the last step record."""
    learning_rates: dict[str, float] = field(default_factory=dict)
    """At the first step of the current epoch."""
    stopped_early: bool = False
    record_count: int = 0
    seconds: dict[str, float] = field(default_factory=dict)
    """By phase, averaged over the ranks."""
    elapsed: float = 0.0

    def add(self, meter: Meter, seconds: Mapping[str, float], ranks: int) -> None:
        """The sums and times of that many ranks together."""
        self.epoch_meter += meter
        self.log_meter += meter
        for phase, spent in seconds.items():
            self.seconds[phase] = self.seconds.get(phase, 0) + spent / ranks

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Progress":
        meters: dict[str, Any] = {key: Meter(**state[key]) for key in ("epoch_meter", "log_meter")}
        return cls(**state | meters)


@dataclass(frozen=True)
class Timetable:
    """What falls on which step. Steps count from 1."""

    settings: TrainerSettings
    steps_per_epoch: int
    takes_steps: bool = True

    @property
    def epochs(self) -> int:
        return self.epoch_of(self._planned_steps)

    @property
    def total_steps(self) -> int:
        return min(self._planned_steps, self.settings.max_steps or self._planned_steps)

    @property
    def is_cut_short(self) -> bool:
        return self.total_steps < self._planned_steps

    @property
    def _planned_steps(self) -> int:
        return self.settings.planned_steps(self.steps_per_epoch) if self.takes_steps else 0

    def epoch_of(self, step: int) -> int:
        return -(-step // self.steps_per_epoch)

    def opens_epoch(self, step: int) -> bool:
        return (step - 1) % self.steps_per_epoch == 0

    def closes_epoch(self, step: int) -> bool:
        return step % self.steps_per_epoch == 0

    def logs(self, step: int) -> bool:
        return self._always_logs(step) or step == self.total_steps

    def logs_only_as_the_last(self, step: int) -> bool:
        """A run that goes on past `trainer.max_steps` has no such record."""
        return step == self.total_steps and not self._always_logs(step)

    def _always_logs(self, step: int) -> bool:
        return step % self.settings.log_every_steps == 0 or self.closes_epoch(step)

    def validates(self, epoch: int) -> bool:
        return epoch % self.settings.eval_every_epochs == 0
