"""An audit of all of a data set's splits together."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ddp_suite.backends.runtime import Runtime
from ddp_suite.data.feature_store import Features
from ddp_suite.data.labels import Labels
from ddp_suite.data.leaks import renumbered_groups
from ddp_suite.data.order import MicroBatch
from ddp_suite.data.prepared import PreparedData
from ddp_suite.data.preprocessing import Fitting
from ddp_suite.data.randomness import Indices
from ddp_suite.models.heads import LinearHead
from ddp_suite.probing.duplicates import THUMBNAIL_SIDE, Pairs, alike_pairs, neighbours
from ddp_suite.probing.suspects import CrossValidation, Opinions, joined
from ddp_suite.probing.threads import Threads

MOST_IMAGES = 500_000
_BATCH = 32


@dataclass(frozen=True)
class AllImages:
    """They are numbered through, split after split."""

    data: PreparedData

    @cached_property
    def labels(self) -> Labels:
        return np.concatenate([images.labels for images in self.data.splits.values()])

    @cached_property
    def places(self) -> list[tuple[str, str]]:
        """Each one's split and name."""
        return [(split, name) for split, own in self.data.source.splits().items() for name in own.names()]

    def groups(self) -> Indices:
        """An image with none has one of its own."""
        known = self.data.source.groups_by_split()
        groups = np.concatenate(
            [known.get(split, np.full(len(own), -1)) for split, own in self.data.splits.items()]
        )
        return renumbered_groups(groups)

    def pictures(self, samples: Indices, side: int, fitting: Fitting, cores: int = 1) -> Iterator[Tensor]:
        """Batches of uint8, as images x channels x side x side, uncropped. `samples` are sorted."""
        known = self.data.preprocessing
        plain = {"mean": (0,) * known.channels, "std": (1 / 255,) * known.channels}
        wanted = replace(known, size=side, width=None, crop_fraction=1, fitting=fitting, **plain)  # type: ignore[arg-type]
        is_float = known.from_dataset == "float"
        data = (
            self.data if is_float else replace(self.data, preprocessing=replace(wanted, decode_size=4 * side))
        )
        starts = itertools.accumulate(map(len, data.splits.values()), initial=0)
        for (split, images), first in zip(data.splits.items(), starts, strict=False):
            own = samples[(samples >= first) & (samples < first + len(images))] - first
            parts = (MicroBatch(own[start : start + _BATCH]) for start in range(0, len(own), _BATCH))
            with closing(data.loader(split, torch.device("cpu"), cores).batches(parts)) as batches:
                for _, batch in batches:
                    yield (_stretched(batch.images, side) if is_float else batch.images).round().byte()


def _stretched(images: Tensor, side: int) -> Tensor:
    """How a Dataset has scaled its floats is not known."""
    images = torch.nn.functional.adaptive_avg_pool2d(images.float(), side)
    images = images - images.amin(dim=(1, 2, 3), keepdim=True)
    return 255 * images / images.amax(dim=(1, 2, 3), keepdim=True).clamp(min=1e-12)


@dataclass(frozen=True)
class Audit:
    images: AllImages
    pairs: Pairs
    opinions: Opinions

    @cached_property
    def suspects(self) -> Indices:
        return self.opinions.suspects(self.images.labels)


def run_audit(
    data: PreparedData,
    by_split: list[Features],
    like: LinearHead,
    runtime: Runtime,
    threads: Threads,
    seed: int,
) -> Audit:
    """By rank 0 alone."""
    images = AllImages(data)
    features = Features(by_split[0].store, np.concatenate([own.rows for own in by_split]))

    def noting(doing: str) -> Callable[[], None]:
        return lambda: runtime.watchdog.note(doing)

    thumbnails = torch.empty(len(features), data.preprocessing.channels, THUMBNAIL_SIDE**2, dtype=torch.uint8)
    done = 0
    for batch in images.pictures(np.arange(len(features)), THUMBNAIL_SIDE, "squash", runtime.cores):
        runtime.watchdog.note(f"reading image {done} for its thumbnail")
        thumbnails[done : done + len(batch)] = batch.flatten(2)
        done += len(batch)
    pairs = alike_pairs(
        neighbours(features, runtime.device, threads, noting("comparing features")), thumbnails
    )
    validation = CrossValidation(
        features, images.labels, like.to(runtime.device), threads, noting("fitting heads")
    )
    return Audit(images, pairs, validation.opinions(joined(images.groups(), pairs.images, pairs.twins), seed))
