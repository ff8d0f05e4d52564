"""Learning-rate schedules. Ours are functions of the step, so they have no state and can be stretched."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

_Fraction = Annotated[float, Field(ge=0, le=1)]


@dataclass(frozen=True)
class Moment:
    """A tick is a step or an epoch, as `scheduler.interval` says, counted from the end of the warm-up."""

    tick: int
    ticks: int
    ticks_per_epoch: int


Curve = Callable[[float, Moment], float]
"""From the optimizer's rate and a moment to the rate at that moment."""


def constant() -> Curve:
    return lambda rate, now: rate


def step(step_epochs: PositiveFloat = 30, gamma: PositiveFloat = 0.1) -> Curve:
    return lambda rate, now: rate * gamma ** (now.tick // max(1, round(step_epochs * now.ticks_per_epoch)))


def exponential(gamma: PositiveFloat = 0.9) -> Curve:
    """`gamma` is the factor per epoch."""
    return lambda rate, now: rate * gamma ** (now.tick / now.ticks_per_epoch)


def cosine(min_lr: NonNegativeFloat = 0.0) -> Curve:
    return lambda rate, now: _along_cosine(rate, min_lr, now.tick / now.ticks)


def one_cycle(
    pct_start: _Fraction = 0.3, div_factor: PositiveFloat = 25, final_div_factor: PositiveFloat = 1e4
) -> Curve:
    """Peaks at the optimizer's rate. Momentum stays as it is."""

    def curve(rate: float, now: Moment) -> float:
        start, peak = rate / div_factor, pct_start * now.ticks - 1
        if now.tick <= peak:
            return _along_cosine(start, rate, now.tick / peak if peak else 1)
        return _along_cosine(rate, start / final_div_factor, (now.tick - peak) / (now.ticks - 1 - peak))

    return curve


def _along_cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


@dataclass(frozen=True)
class ScheduleRecipe:
    make: Callable[[Optimizer], Curve | LRScheduler]
    interval: Literal["step", "epoch"] = "step"
    warmup_epochs: NonNegativeFloat | Literal["auto"] = 0
    warmup: Literal["linear", "constant"] = "linear"
    warmup_start_factor: _Fraction = 0.01


class Schedule:
    """A warm-up, then one of our curves or any torch scheduler."""

    def __init__(
        self, recipe: ScheduleRecipe, optimizer: Optimizer, epochs: int, steps_per_epoch: int
    ) -> None:
        self._recipe, self._optimizer = recipe, optimizer
        self._base_rates = [float(group["lr"]) for group in optimizer.param_groups]
        self._ticks_per_epoch = steps_per_epoch if recipe.interval == "step" else 1
        self._steps_per_tick = steps_per_epoch // self._ticks_per_epoch
        warmup_epochs = min(5, epochs / 10) if recipe.warmup_epochs == "auto" else recipe.warmup_epochs
        self._warmup_ticks = round(warmup_epochs * self._ticks_per_epoch)
        self._ticks = epochs * self._ticks_per_epoch - self._warmup_ticks
        self._after_warmup = recipe.make(optimizer)
        self._torch_groups = self._group_settings()  # As a torch scheduler last left them.

    @property
    def follows_validation(self) -> bool:
        return isinstance(self._after_warmup, ReduceLROnPlateau)

    def apply(self, step: int) -> float:
        """Set the rates for this step, and return the first group's."""
        tick, main = step // self._steps_per_tick - self._warmup_ticks, self._after_warmup
        if tick < 0:
            start = self._recipe.warmup_start_factor
            progress = 1 + tick / self._warmup_ticks if self._recipe.warmup == "linear" else 0
            self._set([{"lr": rate * (start + (1 - start) * progress)} for rate in self._base_rates])
        elif isinstance(main, LRScheduler):
            self._set(self._torch_groups)
            if not self.follows_validation and main.last_epoch < tick:
                main.step()
                self._torch_groups = self._group_settings()
        else:
            now = Moment(tick, self._ticks, self._ticks_per_epoch)
            self._set([{"lr": main(rate, now)} for rate in self._base_rates])
        return float(self._optimizer.param_groups[0]["lr"])

    def observe(self, val_loss: float) -> None:
        if isinstance(self._after_warmup, ReduceLROnPlateau):
            self._set(self._torch_groups)
            self._after_warmup.step(val_loss)
            self._torch_groups = self._group_settings()

    def state_dict(self) -> dict[str, Any]:
        if not isinstance(self._after_warmup, LRScheduler):
            return {}
        return {"scheduler": self._after_warmup.state_dict(), "groups": self._torch_groups}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if isinstance(self._after_warmup, LRScheduler):
            self._after_warmup.load_state_dict(state["scheduler"])
            self._torch_groups = state["groups"]

    def _group_settings(self) -> list[dict[str, Any]]:
        names = ("lr", "momentum", "betas")  # Cyclic schedulers change all three.
        return [{n: group[n] for n in names if n in group} for group in self._optimizer.param_groups]

    def _set(self, settings: list[dict[str, Any]]) -> None:
        for group, values in zip(self._optimizer.param_groups, settings, strict=True):
            group.update(values)
