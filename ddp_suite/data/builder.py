"""From a `Source` to `PreparedData`: checked, cut into splits, measured and cached."""

import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch.utils.data import Dataset

from ddp_suite.data.bands import ValueRange
from ddp_suite.data.cache import Cache, default_cache_dir
from ddp_suite.data.images import Images, StoredImages
from ddp_suite.data.labels import Labels, class_counts, fits
from ddp_suite.data.packed import PackedImages
from ddp_suite.data.prepared import PreparedData
from ddp_suite.data.preprocessing import Fitting, Preprocessing
from ddp_suite.data.randomness import Purpose, keeping_random_state, seed_all
from ddp_suite.data.readers.samples import SampleTable
from ddp_suite.data.readers.settle import settle
from ddp_suite.data.source import Source
from ddp_suite.data.splits import cut
from ddp_suite.data.statistics import ImageStatistics
from ddp_suite.data.survey import survey
from ddp_suite.data.torch_images import Label, TorchImages
from ddp_suite.errors import UserError, some
from ddp_suite.launch.cores import core_count
from ddp_suite.runs.config import CACHE_LIMIT_GB

log = logging.getLogger(__name__)
_MOST_SURVEY_WORKERS = 12
_Side = Annotated[int, Field(ge=1, le=8192)]


@dataclass(frozen=True)
class DatasetSettings:
    root: str = "data"
    val_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.1
    split_seed: int = 0
    folds: Annotated[int, Field(ge=2)] | None = None
    fold: NonNegativeInt | None = None
    max_images: Annotated[int, Field(ge=2)] | None = None
    image_size: _Side | tuple[_Side, _Side] | None = None
    fit: Fitting | None = None
    value_range: ValueRange | None = None
    channels: Literal[1, 3] | None = None
    mean: list[float] | None = None
    std: list[PositiveFloat] | None = None
    decode_size: PositiveInt | None = None
    skip_broken: bool = False

    def __post_init__(self) -> None:
        if self.fold is not None and self.fold >= (self.folds or 0):
            raise UserError(
                f"dataset.fold={self.fold} does not fit dataset.folds={self.folds}. Folds count from 0."
            )
        if self.value_range and self.value_range[0] == self.value_range[1]:
            raise UserError("dataset.value_range needs two different values: black and white.")

    @property
    def shape(self) -> tuple[int, int] | None:
        return (self.image_size, self.image_size) if isinstance(self.image_size, int) else self.image_size

    @property
    def fold_and_count(self) -> tuple[int, int] | None:
        return (self.fold or 0, self.folds) if self.folds else None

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
        )


@dataclass(frozen=True)
class LoaderSettings:
    workers: NonNegativeInt | Literal["auto"] = "auto"
    cache: bool | Literal["auto", "rebuild"] = "auto"
    cache_dir: str | None = None
    cache_limit_gb: PositiveFloat = CACHE_LIMIT_GB
    copy_stream: bool = False


class DataBuilder:
    def __init__(
        self,
        read: Callable[[Cache], object],
        name: str,
        settings: DatasetSettings,
        loader: LoaderSettings,
        started: float = 0,
        multilabel: bool = False,
    ) -> None:
        """`name` tells this data's cache from others. `rebuild` replaces one made before `started`."""
        self._read = read
        self.name = name
        self.settings = settings
        self._started = started
        self._multilabel = multilabel
        self.given: object = None
        """What `read` gave, here or on another rank of this host."""
        self._workers = None if loader.workers == "auto" else loader.workers
        self._copy_stream = loader.copy_stream
        folder = Path(loader.cache_dir) if loader.cache_dir else default_cache_dir()
        mode, not_before = (True, started) if loader.cache == "rebuild" else (loader.cache, 0)
        self._cache = Cache(folder, mode, not_before, 1e9 * loader.cache_limit_gb)

    def list_data(self) -> object:
        if self.given is None:
            with keeping_random_state():
                # A `random_split` must agree on all ranks.
                seed_all(self.settings.split_seed, Purpose.SOURCE)
                given = self._read(self._cache)
            self.given = settle(given, self._multilabel) if isinstance(given, SampleTable) else given
        return self.given

    def read(self) -> Source:
        """As it comes, but for broken files if they are to be skipped."""
        given = self.list_data()
        self.given = None  # What is cut off need not stay in memory.
        if not isinstance(given, Source | Dataset):
            kind = type(given).__name__
            raise UserError(
                f"The data set must be a ddp_suite.data.Source, a SampleTable or a torch Dataset, not {kind}."
            )
        workers = min(core_count(), _MOST_SURVEY_WORKERS) if self._workers is None else self._workers
        source = given if isinstance(given, Source) else Source(None, given)
        source = survey(source, workers, self._remember_labels, holds_out=self.settings.val_fraction > 0)
        for name, images in source.splits().items():
            self._check_labels(name, images.labels, len(source.classes))
        source = self._without_broken(source) if self.settings.skip_broken else source
        if "train" not in source.splits():
            raise UserError(f"The data in {self.settings.root} has no readable training images.")
        return source

    def _check_labels(self, split: str, labels: Labels, classes: int) -> None:
        if labels.ndim > 1 and not self._multilabel:
            raise UserError(f"{split} has a row of 0 and 1 for each image, which needs task=multilabel.")
        if labels.ndim == 1 and self._multilabel:
            raise UserError(
                f"task=multilabel needs a row of 0 and 1 for each image, but {split} has class numbers. "
                "From Python, give the reader multilabel=True."
            )
        if not fits(labels, classes):
            raise UserError(f"{split} has labels outside 0 to {classes - 1}, its classes.")

    def _without_broken(self, source: Source) -> Source:
        splits = source.splits()
        groups = source.groups
        skipped = 0
        for name, images in splits.items():
            if not isinstance(images, StoredImages):
                continue
            if len(kept := self._cache.readable(images, f"{self.name} {name}")) == len(images):
                continue
            splits[name] = images.select(kept)
            skipped += len(images) - len(kept)
            groups = groups[kept] if name == "train" and groups is not None else groups
            before, after = (
                class_counts(each.labels, len(source.classes)) for each in (images, splits[name])
            )
            if len(emptied := np.flatnonzero((before > 0) & (after == 0))):
                raise UserError(
                    f"Every image of {some(source.classes[label] for label in emptied)} in {name} is "
                    "broken, so skipping them would lose a class. Fix them, or remove the class."
                )
        return replace(source.with_splits(splits, groups), skipped_files=skipped)

    def _remember_labels(self, split: str, find: Callable[[], list[Label]]) -> list[Label]:
        """For this job only, since nothing tells when a Dataset has changed."""
        if self._cache.mode is False:
            return find()
        cache = replace(self._cache, not_before=self._started)
        return cache.remembered(f"{self.name} {self.settings.split_seed} {split}", "labels", "labels", find)

    def cut(self, source: Source) -> Source:
        wanted = self.settings
        return cut(source, wanted.val_fraction, wanted.max_images, wanted.split_seed, wanted.fold_and_count)

    def training_source(self, typed: Collection[str] = ()) -> Source:
        """`typed` has the keys that must have an effect."""
        whole = self.read()
        for key, reason in self._idle_keys(whole).items():
            if key in typed:
                raise UserError(f"{key} has no effect, since {reason}. Leave it out.")
        source = self.cut(whole)
        if source.account.not_for_training:
            raise UserError(source.account.not_for_training)
        if len(source.classes) < 2 or len(source.train) < 2:
            found = f"{len(source.train)} images of {len(source.classes)} classes"
            raise UserError(
                f"Training needs at least 2 images and 2 classes. {self.settings.root} gives {found}."
            )
        return source

    def _idle_keys(self, whole: Source) -> dict[str, str]:
        """Each with the reason."""
        wanted = self.settings
        idle = {}
        if wanted.folds:
            idle["dataset.val_fraction"] = "a fold of dataset.folds is validated on"
        elif "val" in whole.splits():
            idle["dataset.val_fraction"] = "the data has a val split of its own"
            if "val" in whole.account.origins and not wanted.max_images:  # A user's reader may use the seed.
                idle["dataset.split_seed"] = idle["dataset.val_fraction"]
        elif not (wanted.val_fraction or wanted.max_images) and "train" in whole.account.origins:
            idle["dataset.split_seed"] = "dataset.val_fraction=0 holds nothing out"
        if not any(isinstance(images, StoredImages) for images in whole.splits().values()):
            reason = "ddp-suite does not decode this data's images"
            idle |= {
                f"dataset.{key}": reason for key in ("skip_broken", "decode_size") if getattr(wanted, key)
            }
        return idle

    def preprocessing(
        self, source: Source, of_weights: Preprocessing | None, is_settled: bool = False
    ) -> Preprocessing:
        """What the user set, or else what the weights were trained with, or else what suits the data.

        `is_settled` is for weights that are scored or resumed. Nothing is then taken from the data.
        """
        wanted = self.settings
        own = source.train.preprocessing if isinstance(source.train, TorchImages) else None
        if own and own.from_dataset == "float":
            keys = ["image_size", "fit", "value_range", "channels", "mean", "std"]
            if keys := [key for key in keys if getattr(wanted, key)]:
                raise UserError(
                    f"dataset.{keys[0]} does not apply: a Dataset's floats go to the model as they are."
                )
            return own
        if of_weights and of_weights.from_dataset == "float":  # How those were made is not known.
            of_weights = None
        base = of_weights or source.preprocessing or own
        sample = None if base and is_settled else ImageStatistics(source.train)
        value_range = wanted.value_range or (base.value_range if base else None)
        value_range = value_range or (sample.value_range() if sample else None)
        if not base:
            assert sample
            base = sample.preprocessing(value_range)
        found = wanted.applied_to(
            replace(base, value_range=value_range, from_dataset=own.from_dataset if own else None)
        )
        if sample and sample.bands not in (None, found.channels):
            log.warning("The images have %d bands, but the model takes %d.", sample.bands, found.channels)
        if sample and not wanted.fit:
            sample.warn_of_cropping(found)
        return found

    def prepare(self, source: Source, preprocessing: Preprocessing, only: str | None = None) -> PreparedData:
        """With files cached, if that is on."""
        choice = self.settings.val_fraction, self.settings.max_images, self.settings.split_seed
        fold = f" {self.settings.fold} of {self.settings.folds}" if self.settings.folds else ""

        def cached(name: str, images: Images) -> Images:
            if not isinstance(images, StoredImages):
                return images
            own = f"{self.name} {name} {choice}{fold}"
            whole = f"{self.name} train, uncut"
            return self._cache.decoded(images, own, preprocessing, whole, needs_the_rest=only != "val")

        splits = {
            name: cached(name, images) for name, images in source.splits().items() if only in (None, name)
        }
        if any(splits[name] is not source.splits()[name] for name in splits):
            self._cache.prune()
        if isinstance(train := splits.get("train"), PackedImages):
            for slowness in {container.slowness for container in train.containers} - {""}:
                log.warning("%s", slowness)
        return PreparedData(
            source, splits, preprocessing, source.fingerprint(), self._workers, self._copy_stream
        )
