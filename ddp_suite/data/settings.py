"""The `dataset` and `loader` keys that every data set has."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from ddp_suite.data.bands import ValueRange
from ddp_suite.data.preprocessing import Fitting, Preprocessing
from ddp_suite.data.source import Source
from ddp_suite.errors import UserError
from ddp_suite.runs.config import CACHE_LIMIT_GB

_Side = Annotated[int, Field(ge=1, le=8192)]


@dataclass(frozen=True)
class DatasetSettings:
    root: str = "data"
    val_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.1
    train_on_val: bool = False
    split_seed: int = 0
    folds: Annotated[int, Field(ge=2)] | None = None
    fold: NonNegativeInt | None = None
    max_images: Annotated[int, Field(ge=2)] | None = None
    image_size: _Side | tuple[_Side, _Side] | None = None
    fit: Fitting | None = None
    value_range: ValueRange | None = None
    channels: Annotated[int, Field(ge=1, le=4096)] | None = None
    mean: list[float] | None = None
    std: list[PositiveFloat] | None = None
    decode_size: PositiveInt | None = None
    skip_broken: bool = False
    duplicates: Literal["drop", "drop_ambiguous", "keep"] | None = None
    groups: Literal[False] | None = None
    score_seen: bool = False

    def __post_init__(self) -> None:
        if self.fold is not None and self.fold >= (self.folds or 0):
            raise UserError(
                f"dataset.fold={self.fold} does not fit dataset.folds={self.folds}. Folds count from 0."
            )
        if self.train_on_val and self.folds:
            raise UserError("dataset.train_on_val leaves no val, so it cannot go with dataset.folds.")
        if self.value_range and self.value_range[0] == self.value_range[1]:
            raise UserError("dataset.value_range needs two different values: black and white.")

    @property
    def shape(self) -> tuple[int, int] | None:
        return (self.image_size, self.image_size) if isinstance(self.image_size, int) else self.image_size

    def holds_out_of(self, whole: Source) -> bool:
        return bool(self.folds or (self.val_fraction and not (whole.val or self.train_on_val)))

    def keeps_copies_of(self, whole: Source) -> bool:
        return self.duplicates == "keep" if self.duplicates else whole.account.is_standard

    def with_groups_of(self, whole: Source) -> Source:
        is_ignored = self.groups is False and whole.account.guessed_groups
        return replace(whole, groups=None) if is_ignored else whole

    def applied_to(self, base: Preprocessing) -> Preprocessing:
        channels = self.channels or base.channels
        shape = self.shape or base.shape

        def per_channel(name: str, given: list[float] | None, usual: tuple[float, ...]) -> tuple[float, ...]:
            if given and len(given) not in (1, channels):
                raise UserError(f"dataset.{name} has {len(given)} values for images of {channels} channels.")
            values = tuple(given or usual)
            return values if len(values) == channels else (sum(values) / len(values),) * channels

        return replace(
            base,
            size=shape[0],
            width=shape[1],
            mean=per_channel("mean", self.mean, base.mean),
            std=per_channel("std", self.std, base.std),
            crop_fraction=1 if self.fit in ("squash", "pad") else base.crop_fraction,
            decode_size=self.decode_size or (shape == base.shape and base.decode_size) or 2 * max(shape),
            fitting=self.fit or base.fitting,
            value_range=self.value_range or base.value_range,
            curves=None if self.value_range else base.curves,
        )


@dataclass(frozen=True)
class LoaderSettings:
    workers: NonNegativeInt | Literal["auto"] = "auto"
    cache: bool | Literal["auto", "rebuild"] = "auto"
    cache_dir: str | None = None
    cache_limit_gb: PositiveFloat = CACHE_LIMIT_GB
    copy_stream: bool = False
