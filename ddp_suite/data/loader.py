"""Turning micro-batches of sample numbers into tensors on the training device."""

import itertools
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import dataclass
from typing import TypeGuard

import numpy as np
import torch
from torch import Tensor

from ddp_suite.data.augment import Augment, mix, scaled
from ddp_suite.data.images import ArrayImages, Images
from ddp_suite.data.order import MicroBatch
from ddp_suite.data.preprocessing import Pictures, Preprocessing
from ddp_suite.data.randomness import Draws, Indices, Purpose
from ddp_suite.data.to_device import CopyStream, to_device
from ddp_suite.data.workers import map_in_workers

_MOST_WORKERS = 12
_MOST_RESIDENT_BYTES = 2**31
_ORDER_AHEAD = 256  # Micro-batches whose sample numbers go to the device in one copy.
_Loaded = tuple[MicroBatch, Tensor, Indices | Tensor]


@dataclass(frozen=True)
class Batch:
    """What one forward pass sees."""

    images: Tensor
    targets: Tensor
    own_share: float = 1.0
    """Under mixup and CutMix, the rest of each image comes from the one before it."""


class Loader:
    """Arrays are cut on the device. Files, Datasets and torchvision transforms go through workers."""

    def __init__(
        self,
        images: Images,
        preprocessing: Preprocessing,
        device: torch.device,
        *,
        augment: Augment | None = None,
        seed: int = 0,
        workers: int = 0,
        copy_stream: bool = False,
    ) -> None:
        self.images = images
        self.preprocessing = preprocessing
        self.device = device
        self.augment = augment
        self.seed = seed
        self.workers = workers
        self._is_on_gpu = device.type != "cpu"
        self._upload = CopyStream(device).to_device if copy_stream and self._is_on_gpu else to_device
        self._resident: tuple[Tensor, Tensor] | None = None
        if self._is_on_gpu and not workers and _can_stay_on(images, device, augment):
            self._resident = images.own_pixels().to(device), torch.from_numpy(images.labels).to(device)

    def __len__(self) -> int:
        return len(self.images)

    def batches(self, micro_batches: Iterable[MicroBatch]) -> Generator[tuple[MicroBatch, Batch], None, None]:
        with closing(self._loaded(micro_batches)) as loaded:
            yield from itertools.starmap(self._finish, loaded)

    def _loaded(self, micro_batches: Iterable[MicroBatch]) -> Generator[_Loaded, None, None]:
        if not self._resident:
            yield from map_in_workers(self._load, micro_batches, self.workers, self._is_on_gpu)
            return
        pixels, labels = self._resident
        remaining = iter(micro_batches)
        while ahead := list(itertools.islice(remaining, _ORDER_AHEAD)):
            order = to_device(np.concatenate([micro_batch.samples for micro_batch in ahead]), self.device)
            for micro_batch, rows in zip(ahead, order.split([len(m.samples) for m in ahead]), strict=True):
                if micro_batch.is_empty:
                    yield self._load(micro_batch)
                else:
                    stack = self._cut(pixels.index_select(0, rows), self._draws(micro_batch))
                    yield micro_batch, stack, labels.index_select(0, rows)

    def _draws(self, micro_batch: MicroBatch) -> Draws:
        return Draws(self.seed, micro_batch.epoch, micro_batch.samples, micro_batch.repeats)

    def _load(self, micro_batch: MicroBatch) -> _Loaded:
        """The part that a worker can do. Pictures are uint8, unless a Dataset has made floats of them."""
        preprocessing = self.preprocessing
        draws = self._draws(micro_batch)
        if micro_batch.is_empty:
            return micro_batch, torch.empty(0, preprocessing.channels, *preprocessing.shape), draws.samples
        pictures, labels = self.images.load(draws, preprocessing)
        if isinstance(pictures, Tensor) and pictures.is_floating_point():
            return micro_batch, pictures, labels
        return micro_batch, self._cut(pictures, draws), labels

    def _cut(self, pictures: Pictures, draws: Draws) -> Tensor:
        preprocessing = self.preprocessing
        stack = self.augment(pictures, draws, preprocessing) if self.augment else preprocessing.fit(pictures)
        return stack.contiguous()

    def _finish(
        self, micro_batch: MicroBatch, pictures: Tensor, labels: Indices | Tensor
    ) -> tuple[MicroBatch, Batch]:
        images = self._upload(pictures, self.device)
        if not (self.preprocessing.from_dataset == "float" or micro_batch.is_empty):
            images = self.preprocessing.normalise(images)
        if micro_batch.scale != 1 and len(images):
            images = scaled(images, micro_batch.scale)
        own_share = 1.0
        augment = self.augment
        if augment and (augment.mixup or augment.cutmix) and len(images):
            position = self.seed, Purpose.MIX, micro_batch.step, micro_batch.index
            images, own_share = mix(images, augment.mixup, augment.cutmix, *position)
        return micro_batch, Batch(images, to_device(labels, self.device), own_share)


def _can_stay_on(images: Images, device: torch.device, augment: Augment | None) -> TypeGuard[ArrayImages]:
    if not isinstance(images, ArrayImages) or (augment and augment.transforms):
        return False
    return device.type == "cpu" or len(images) * images.pixels[0].numel() <= _MOST_RESIDENT_BYTES


def choose_workers(images: Images, augment: Augment | None, device: torch.device, cores: int) -> int:
    """When the CPU also trains, workers get a small part of the rank's cores."""
    if _can_stay_on(images, device, augment):
        return 0
    return min(_MOST_WORKERS, cores // 4 if device.type == "cpu" else max(1, cores - 1))
