"""Learning-rate schedules. Ours are functions of the step, so they have no state and can be stretched."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ddp_suite.errors import UserError
from ddp_suite.runs.records import Metrics

_Fraction = Annotated[float, Field(ge=0, le=1)]


@dataclass(frozen=True)
class Moment:
    """A tick is a step or an epoch, as `scheduler.interval` says, counted from the end of the warm-up."""

    tick: float
    """Whole, unless a budget stretches a schedule of steps."""
    ticks: int
    ticks_per_epoch: int


Curve = Callable[[float, Moment], float]
"""From the optimizer's rate and a moment to the rate at that moment."""


# The curves are named in lower case, like the options that they stand for.


@dataclass(frozen=True)
class constant:
    def __call__(self, rate: float, now: Moment) -> float:
        return rate


@dataclass(frozen=True)
class step:
    step_epochs: PositiveFloat = 30
    gamma: PositiveFloat = 0.1

    def __call__(self, rate: float, now: Moment) -> float:
        return rate * self.gamma ** int(now.tick // max(1, round(self.step_epochs * now.ticks_per_epoch)))


@dataclass(frozen=True)
class exponential:
    gamma: PositiveFloat = 0.9
    """The factor per epoch."""

    def __call__(self, rate: float, now: Moment) -> float:
        return rate * math.pow(self.gamma, now.tick / now.ticks_per_epoch)


@dataclass(frozen=True)
class linear:
    min_lr: NonNegativeFloat = 0.0

    def __call__(self, rate: float, now: Moment) -> float:
        return rate + (self.min_lr - rate) * now.tick / now.ticks


@dataclass(frozen=True)
class cosine:
    min_lr: NonNegativeFloat = 0.0

    def __call__(self, rate: float, now: Moment) -> float:
        return _along_cosine(rate, self.min_lr, now.tick / now.ticks)


@dataclass(frozen=True)
class one_cycle:
    """Peaks at the optimizer's rate. Momentum stays as it is."""

    pct_start: _Fraction = 0.3
    div_factor: PositiveFloat = 25
    final_div_factor: PositiveFloat = 1e4

    def __call__(self, rate: float, now: Moment) -> float:
        start = rate / self.div_factor
        peak = self.pct_start * now.ticks - 1
        tick = min(now.tick, now.ticks - 1)
        if tick <= peak:
            return _along_cosine(start, rate, tick / peak if peak else 1)
        return _along_cosine(rate, start / self.final_div_factor, (tick - peak) / (now.ticks - 1 - peak))


def _along_cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


@dataclass(frozen=True)
class ScheduleSettings:
    make: Callable[[Optimizer], Curve | LRScheduler]
    interval: Literal["step", "epoch"] = "step"
    warmup_epochs: NonNegativeFloat | Literal["auto"] = 0
    warmup: Literal["linear", "constant"] = "linear"
    warmup_start_factor: _Fraction = 0.01
    monitor: str | None = None
    """What ReduceLROnPlateau follows."""


class Schedule:
    """A warm-up, then one of our curves or any torch scheduler. `steps` stretches all of it."""

    def __init__(
        self,
        settings: ScheduleSettings,
        optimizer: Optimizer,
        epochs: int,
        steps_per_epoch: int,
        steps: int | None = None,
    ) -> None:
        self._pace = Fraction(epochs * steps_per_epoch, steps or epochs * steps_per_epoch)
        self._most_ticks_at_once = 1 if self._pace == 1 else sys.maxsize
        self._settings = settings
        self._optimizer = optimizer
        self._base_rates = [float(group["lr"]) for group in optimizer.param_groups]
        self._ticks_per_epoch = steps_per_epoch if settings.interval == "step" else 1
        self._steps_per_tick = steps_per_epoch // self._ticks_per_epoch
        warmup_epochs = min(5, epochs / 10) if settings.warmup_epochs == "auto" else settings.warmup_epochs
        self._warmup_ticks = round(warmup_epochs * self._ticks_per_epoch)
        self.warmup_steps = math.ceil(self._warmup_ticks * self._steps_per_tick / self._pace)
        self._ticks = epochs * self._ticks_per_epoch - self._warmup_ticks
        self._after_warmup = settings.make(optimizer)
        self._torch_groups = _cyclic_settings(optimizer)  # As a torch scheduler last left them.
        self.plateau = self._after_warmup if isinstance(self._after_warmup, ReduceLROnPlateau) else None
        self._monitor = "val_loss"

    def follow(self, monitor: str, higher_is_better: bool) -> None:
        """Give ReduceLROnPlateau its metric. Its default mode, `min`, gives way to the metric's direction."""
        assert self.plateau
        if self.plateau.mode == "max" and not higher_is_better:
            raise UserError(f"scheduler.mode=max does not suit {monitor}, of which lower is better.")
        if higher_is_better:
            self.plateau.mode = "max"
            self.plateau.mode_worse = -math.inf
            self.plateau.best = -math.inf
        self._monitor = monitor

    def apply(self, step: int) -> None:
        """Set the rates for this step. The rate with which a group was added is its base."""
        groups = self._optimizer.param_groups
        tick = self._tick(step)
        main = self._after_warmup
        self._base_rates += [float(group["lr"]) for group in groups[len(self._base_rates) :]]
        if tick < 0:
            start = self._settings.warmup_start_factor
            progress = 1 + tick / self._warmup_ticks if self._settings.warmup == "linear" else 0
            self._set([{"lr": rate * (start + (1 - start) * progress)} for rate in self._base_rates])
        elif isinstance(main, LRScheduler):
            for _ in range(0 if self.plateau else min(int(tick) - main.last_epoch, self._most_ticks_at_once)):
                self._step_torch(main.step)
            # A torch scheduler knows only the groups that it began with. Later ones keep pace with the first.
            factor = self._torch_groups[0]["lr"] / self._base_rates[0] if self._base_rates[0] else 1
            added = self._base_rates[len(self._torch_groups) :]
            self._set([*self._torch_groups, *({"lr": rate * factor} for rate in added)])
        else:
            now = Moment(tick, self._ticks, self._ticks_per_epoch)
            self._set([{"lr": main(rate, now)} for rate in self._base_rates])

    def observe(self, steps: int, metrics: Metrics) -> None:
        """An epoch's metrics, after that many steps. A score from the warm-up says nothing of a plateau."""
        if (plateau := self.plateau) and self._monitor in metrics and self._tick(steps - 1) >= 0:
            self._step_torch(lambda: plateau.step(metrics[self._monitor]))

    def state_dict(self) -> dict[str, Any]:
        if not isinstance(self._after_warmup, LRScheduler):
            return {}
        return {
            "scheduler": self._after_warmup.state_dict(),
            "groups": self._torch_groups,
            "monitor": self._monitor,
            "pace": str(self._pace),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("pace", "1") != str(self._pace) and not self.plateau:
            self._most_ticks_at_once = sys.maxsize  # For another length, a new one catches up.
        elif isinstance(self._after_warmup, LRScheduler):
            self._torch_groups = state["groups"]
            if state["monitor"] == self._monitor:  # Else its best is of another metric.
                self._after_warmup.load_state_dict(state["scheduler"])

    def _tick(self, step: int) -> float:
        ticks = step * self._pace / self._steps_per_tick - self._warmup_ticks
        is_whole = self._settings.interval == "epoch" or ticks.denominator == 1
        return math.floor(ticks) if is_whole else float(ticks)

    def _step_torch(self, advance: Callable[[], None]) -> None:
        self._set(self._torch_groups)
        groups = self._optimizer.param_groups
        self._optimizer.param_groups = groups[: len(self._torch_groups)]
        advance()
        self._torch_groups = _cyclic_settings(self._optimizer)
        self._optimizer.param_groups = groups

    def _set(self, settings: list[dict[str, Any]]) -> None:
        for group, values in zip(self._optimizer.param_groups, settings, strict=False):
            group.update(values)


def _cyclic_settings(optimizer: Optimizer) -> list[dict[str, Any]]:
    """What any torch scheduler may change."""
    return [
        {n: group[n] for n in ("lr", "momentum", "betas") if n in group} for group in optimizer.param_groups
    ]
