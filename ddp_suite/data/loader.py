"""Turning shards into batches on the training device."""

import signal
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ddp_suite.data.augment import Augment
from ddp_suite.data.images import ArrayImages, Images
from ddp_suite.data.mixing import mix
from ddp_suite.data.order import Shard
from ddp_suite.data.preprocessing import Preprocessing
from ddp_suite.data.randomness import Draws, Purpose
from ddp_suite.errors import JobError
from ddp_suite.launch.signals import STOP_SIGNALS, die_with_parent

_MOST_WORKERS = 12
_MOST_RESIDENT_BYTES = 2**31


@dataclass(frozen=True)
class Batch:
    shard: Shard
    images: Tensor
    labels: Tensor
    own_share: float = 1.0
    """Under mixup and CutMix, the rest of each image comes from the one before it."""


class Loader(Dataset[Any]):
    """Arrays are cut on the device. Files and torchvision transforms go through worker processes."""

    def __init__(
        self,
        images: Images,
        preprocessing: Preprocessing,
        device: torch.device,
        *,
        augment: Augment | None = None,
        seed: int = 0,
        workers: int = 0,
    ) -> None:
        self.images, self.preprocessing, self.device = images, preprocessing, device
        self.augment, self.seed, self.workers = augment, seed, workers
        if not workers and _can_stay_on(images, device, augment):
            self.images = ArrayImages(images.pixels.to(device), images.labels)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, shard: Shard) -> tuple[Shard, Tensor | JobError]:
        """A shard's uint8 pictures. An error is returned, since torch would wrap it in a traceback."""
        size = self.preprocessing.size
        if not len(shard.samples):
            return shard, torch.empty(0, size, size, self.preprocessing.channels, dtype=torch.uint8)
        try:
            pictures = self.images.read(shard.samples, self.preprocessing)
            if self.augment is None:
                return shard, self.preprocessing.fit(pictures).contiguous()
            draws = Draws(self.seed, shard.epoch, shard.samples)
            return shard, self.augment(pictures, draws, self.preprocessing).contiguous()
        except JobError as error:
            return shard, error

    def batches(self, shards: Iterable[Shard]) -> Generator[Batch, None, None]:
        loaded: Iterable[tuple[Shard, Tensor | JobError]] = map(self.__getitem__, shards)
        if self.workers:
            loaded = DataLoader(
                self,
                batch_size=None,
                sampler=shards,
                collate_fn=tuple,
                num_workers=self.workers,
                pin_memory=self.device.type != "cpu",
                worker_init_fn=_start_worker,
                multiprocessing_context="fork",
            )
        for shard, pictures in loaded:
            if isinstance(pictures, JobError):
                raise pictures
            yield self._finish(shard, pictures)

    def _finish(self, shard: Shard, pictures: Tensor) -> Batch:
        images = self.preprocessing.normalise(pictures.to(self.device, non_blocking=True))
        own_share, augment = 1.0, self.augment
        if augment and (augment.mixup or augment.cutmix) and len(images):
            position = self.seed, Purpose.MIX, shard.step, shard.index
            images, own_share = mix(images, augment.mixup, augment.cutmix, *position)
        labels = torch.from_numpy(self.images.labels[shard.samples]).to(self.device, non_blocking=True)
        return Batch(shard, images, labels, own_share)


def _can_stay_on(images: Images, device: torch.device, augment: Augment | None) -> TypeGuard[ArrayImages]:
    if not isinstance(images, ArrayImages) or (augment and augment.transforms):
        return False
    return device.type == "cpu" or images.pixels.numel() <= _MOST_RESIDENT_BYTES


def choose_workers(images: Images, augment: Augment | None, device: torch.device, cores: int) -> int:
    """When the CPU also trains, workers get a small part of the rank's cores."""
    if _can_stay_on(images, device, augment):
        return 0
    return min(_MOST_WORKERS, cores // 4 if device.type == "cpu" else max(1, cores - 1))


def _start_worker(_index: int) -> None:
    # A batch system signals every process, and the rank needs its workers until it has saved.
    die_with_parent()
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
