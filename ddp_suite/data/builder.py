"""From a `Source` to `PreparedData`: checked, cut into splits, measured and cached."""

import logging
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path

import numpy as np
from torch.utils.data import Dataset

from ddp_suite.data import leaks, splits
from ddp_suite.data.bands import Levels, as_levels
from ddp_suite.data.cache import Cache, default_cache_dir
from ddp_suite.data.identity import NO_IDENTITIES, Identities
from ddp_suite.data.images import Images, StoredImages
from ddp_suite.data.labels import Labels, fits, lost_classes
from ddp_suite.data.levels import measure_levels, wider
from ddp_suite.data.packed import PackedImages
from ddp_suite.data.prepared import PreparedData
from ddp_suite.data.preprocessing import Preprocessing
from ddp_suite.data.randomness import Indices, Purpose, keeping_random_state, seed_all
from ddp_suite.data.readers.samples import SampleTable
from ddp_suite.data.readers.settle import settle
from ddp_suite.data.settings import DatasetSettings, LoaderSettings
from ddp_suite.data.source import Source
from ddp_suite.data.statistics import ImageStatistics
from ddp_suite.data.survey import survey
from ddp_suite.data.torch_images import Label, TorchImages
from ddp_suite.errors import UserError, some
from ddp_suite.launch.cores import core_count

log = logging.getLogger(__name__)
_MOST_SURVEY_WORKERS = 12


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
        self.identify(source)
        skipped = 0
        for name, images in source.splits().items():
            if not isinstance(images, StoredImages):
                continue
            if len(kept := self._cache.readable(images, f"{self.name} {name}")) == len(images):
                continue
            source = source.without(name, ~np.isin(np.arange(len(images)), kept))
            skipped += len(images) - len(kept)
            if emptied := lost_classes(images.labels, images.labels[kept], source.classes):
                raise UserError(
                    f"Every image of {some(emptied)} in {name} is "
                    "broken, so skipping them would lose a class. Fix them, or remove the class."
                )
        return replace(source, skipped_files=skipped)

    def _remember_labels(self, split: str, find: Callable[[], list[Label]]) -> list[Label]:
        """For this job only, since nothing tells when a Dataset has changed."""
        if self._cache.mode is False:
            return find()
        cache = replace(self._cache, not_before=self._started)
        return cache.remembered(f"{self.name} {self.settings.split_seed} {split}", "labels", "labels", find)

    def identify(self, source: Source) -> Source:
        """Call it before anything asks for the source's identities, or every file is read again."""
        for images in source.splits().values():
            files = images.files if isinstance(images, TorchImages) else images
            if isinstance(files, StoredImages):
                self._cache.identify(files)
        return source

    def cut(
        self, whole: Source, seen: Identities = NO_IDENTITIES, wanted: DatasetSettings | None = None
    ) -> Source:
        """With no image on two sides, and none of `seen` in val or test."""
        wanted = wanted or self.settings
        seen_at_start = leaks.packed(self.identify(whole), seen) if len(seen) else ""
        source = wanted.with_groups_of(whole).with_account(seen_at_start=seen_at_start)
        if wanted.train_on_val:  # First, so that what val shares with test is not trained on.
            source = splits.with_val_in_train(source)
        drops_copies = not wanted.keeps_copies_of(whole)
        drops_ambiguous = wanted.duplicates == "drop_ambiguous"
        # A quick trial on a subset reads no other file, so its copies are looked for last.
        looks_at_all = drops_copies and not wanted.max_images
        if looks_at_all or wanted.folds:
            self.identify(source)
        seen = leaks.with_their_groups(source, seen) if drops_copies else seen
        if looks_at_all:
            source = leaks.without_copies(source, drops_ambiguous)
        elif drops_copies:
            source = leaks.without_held_out_groups(source)
        # The copies that a published split has between train and test stay.
        unfit = seen if drops_copies or not len(seen) else np.setdiff1d(seen, source.train.identities)
        for split in ("val", "test"):
            source = leaks.without_seen(source, split, unfit)
        source = _with_val(source, wanted, seen, leaks.copy_sets(source.train) if looks_at_all else None)
        if not wanted.max_images:
            return source
        source = splits.with_at_most(source, wanted.max_images, wanted.split_seed)
        return leaks.without_copies(self.identify(source), drops_ambiguous) if drops_copies else source

    def seen_at_start(self, whole: Source, stored: str | None) -> Identities:
        """From what a run has stored of its `cut`."""
        return leaks.unpacked(self.identify(whole), stored) if stored else NO_IDENTITIES

    def training_source(
        self, typed: Collection[str] = (), seen_in: Callable[[Source], Identities] = lambda _: NO_IDENTITIES
    ) -> Source:
        """`typed` has the keys that must have an effect. `seen_in` gives what must not be scored."""
        whole = self.read()
        source = self.cut(whole, seen_in(whole))
        keeps_val = source.account.origins.get("val") == whole.account.origins.get("val")
        for key, reason in self._idle_keys(whole, keeps_val).items():
            if key in typed:
                raise UserError(f"{key} has no effect, since {reason}. Leave it out.")
        if source.account.not_for_training:
            raise UserError(source.account.not_for_training)
        if len(source.classes) < 2 or len(source.train) < 2:
            found = f"{len(source.train)} images of {len(source.classes)} classes"
            raise UserError(
                f"Training needs at least 2 images and 2 classes. {self.settings.root} gives {found}."
            )
        return source

    def _idle_keys(self, whole: Source, keeps_val: bool) -> dict[str, str]:
        """Each with the reason."""
        wanted = self.settings
        idle = {}
        if wanted.folds:
            idle["dataset.val_fraction"] = "a fold of dataset.folds is validated on"
        elif wanted.train_on_val:
            idle["dataset.val_fraction"] = "dataset.train_on_val holds nothing out"
        elif "val" in whole.splits() and keeps_val:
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
        from_dataset = own.from_dataset if own else None
        if base and is_settled:
            return wanted.applied_to(replace(base, from_dataset=from_dataset))
        sample = ImageStatistics(source.train, wanted.channels)
        levels: Levels | None = wanted.value_range
        if not levels:
            levels = wider(base.decoding.levels if base else None, self._levels(source.train, sample))
        base = replace(base or sample.preprocessing(levels), from_dataset=from_dataset).with_levels(levels)
        if sample.bands and base.channels == 3 and wanted.channels in (None, sample.bands):
            measured = sample.preprocessing(levels)  # Weights for colour know nothing of other bands.
            base = replace(base, mean=measured.mean, std=measured.std)
        found = wanted.applied_to(base)
        if sample.bands not in (None, found.channels) and not wanted.channels:
            raise UserError(
                f"The images have {sample.bands} bands, but the weights take {found.channels}. Only weights "
                "for red, green and blue are fitted to other bands."
            )
        if wanted.fit or found.fitting or not sample.loses_much_to(found.shape):
            return found
        # A size that came from the data follows the longer side, so that squashing costs no detail.
        side = None if of_weights or source.preprocessing else sample.longer_side()
        squashing = replace(wanted, fit="squash", image_size=wanted.image_size or side)
        return squashing.applied_to(base)

    def _levels(self, train: Images, sample: ImageStatistics) -> Levels | None:
        """With any hold-out, so that all cuts of the data share them and their cache."""
        if not (sample.has_deep_images and isinstance(train, StoredImages)):
            return None
        files = train.part_of[0] if train.part_of else train
        self._cache.identify(files)
        name = f"{self.name} levels {sample.bands}"
        (levels,) = self._cache.remembered(
            name, "levels", files.stamp().hex(), lambda: [measure_levels(files, sample.bands)]
        )
        return levels and as_levels(levels)

    def prepare(
        self, source: Source, preprocessing: Preprocessing, only: str | None = None, reads_once: bool = False
    ) -> PreparedData:
        """With files cached, if that is on. `auto` caches none that the job `reads_once`."""
        held_out = "with val" if self.settings.train_on_val else self.settings.val_fraction
        choice = held_out, self.settings.max_images, self.settings.split_seed
        fold = f" {self.settings.fold} of {self.settings.folds}" if self.settings.folds else ""

        def cached(name: str, images: Images) -> Images:
            if not isinstance(images, StoredImages) or (reads_once and self._cache.mode == "auto"):
                return images
            own = f"{self.name} {name} {choice}{fold}"
            whole = f"{self.name} train, uncut"
            return self._cache.decoded(images, own, preprocessing, whole, needs_the_rest=only != "val")

        if not only:
            self.identify(source)
        used = {
            name: cached(name, images) for name, images in source.splits().items() if only in (None, name)
        }
        if any(used[name] is not source.splits()[name] for name in used):
            self._cache.prune()
        if isinstance(train := used.get("train"), PackedImages):
            for slowness in {container.slowness for container in train.containers} - {""}:
                log.warning("%s", slowness)
        return PreparedData(source, used, preprocessing, self._workers, self._copy_stream, self._cache)


def _with_val(source: Source, wanted: DatasetSettings, seen: Identities, copies: Indices | None) -> Source:
    if (
        source.account.guessed_groups
        and source.groups is not None
        and len(np.unique(source.groups)) == len(source.train)
    ):
        source = replace(source, groups=None)  # A number for each image groups nothing.
    try:
        if wanted.folds:
            return splits.with_fold(source, wanted.fold or 0, wanted.folds, wanted.split_seed, seen, copies)
        if wanted.holds_out_of(source):
            return splits.with_hold_out(source, wanted.val_fraction, wanted.split_seed, seen, copies)
    except splits.TooFewGroups as error:
        advice = ""
        if source.groups is not None and (guessed := source.account.guessed_groups):
            advice += f" The groups are {guessed}. If they are none, add dataset.groups=false."
        if copies is not None:
            advice += " An image's copies count as one, unless you add dataset.duplicates=keep."
        raise UserError(f"{error}{advice}") from None
    return source
