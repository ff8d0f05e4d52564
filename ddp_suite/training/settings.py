"""The `trainer` section of the config."""

import re
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from ddp_suite.errors import UserError

_BatchSize = Annotated[int, Field(ge=2)]  # BatchNorm cannot train on one image.
_Scale = Annotated[float, Field(gt=0, le=1)]


@dataclass(frozen=True)
class TrainerSettings:
    epochs: PositiveInt = 20
    batch_size: _BatchSize = 128
    max_steps: PositiveInt | None = None
    batch_size_per_rank: PositiveInt | None = None
    micro_batch_size: _BatchSize | Literal["auto"] | None = None
    eval_batch_size: PositiveInt | None = None
    clip_grad_norm: PositiveFloat | None = None
    time_budget: PositiveFloat | str | None = None
    step_budget: PositiveInt | None = None
    time_limit: PositiveFloat | str | None = None
    checkpoint_every_steps: PositiveInt | None = None
    checkpoint_every_minutes: PositiveFloat | None = 10
    eval_every_epochs: PositiveInt = 1
    eval_at_start: bool = False
    eval_split: Literal["val", "test"] = "val"
    log_every_steps: PositiveInt = 50
    sampling: Literal["shuffle", "balanced"] = "shuffle"
    progressive_resize: list[_Scale] | None = None
    """The run is cut into equal stages, and each trains on images scaled by its entry."""

    def __post_init__(self) -> None:
        self.seconds("time_limit")
        self.seconds("time_budget")
        if self.time_budget and self.step_budget:
            raise UserError("Give trainer.time_budget or trainer.step_budget, and set the other to null.")

    @property
    def largest_pass(self) -> int | None:
        """`auto` sets no limit until a rank has looked at its memory."""
        return None if self.micro_batch_size == "auto" else self.micro_batch_size

    @property
    def scales(self) -> list[float]:
        return self.progressive_resize or [1.0]

    def planned_steps(self, steps_per_epoch: int) -> int:
        """Over which the schedule and the scales are laid. `max_steps` only stops them."""
        return self.step_budget or self.epochs * steps_per_epoch

    def global_batch_size(self, ranks: int) -> int:
        size = self.batch_size_per_rank * ranks if self.batch_size_per_rank else self.batch_size
        if size < 2:
            raise UserError("A global batch needs at least 2 images. Raise trainer.batch_size_per_rank.")
        return size

    def evaluation_batch_size(self, global_batch_size: int) -> int:
        return self.eval_batch_size or min(self.largest_pass or 256, max(global_batch_size, 64), 256)

    def seconds(self, key: Literal["time_limit", "time_budget"]) -> float:
        value: float | str | None = getattr(self, key)
        if not isinstance(value, str):
            return value or float("inf")
        if match := re.fullmatch(r"(\d+(?:\.\d+)?)([smhd])", value):
            return float(match[1]) * {"s": 1, "m": 60, "h": 3600, "d": 86400}[match[2]]
        if match := re.fullmatch(r"(\d+):(\d\d):(\d\d)", value):
            return int(match[1]) * 3600 + int(match[2]) * 60 + int(match[3])
        raise UserError(f"trainer.{key}={value} must be seconds, or like 90m, 2h or 1:30:00.")
