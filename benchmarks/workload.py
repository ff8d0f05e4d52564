"""What the peers train: the model, data and loop as one writes them by hand, and a clock."""

import argparse
import itertools
import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import Dataset
from torchvision import datasets, models, transforms

from ddp_suite import data
from ddp_suite.bench.reference import Reference
from ddp_suite.launch.cores import core_count
from ddp_suite.models import mnist_cnn

WARM_UP_STEPS = 2  # DDP rearranges its buckets in the second.


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("model", choices=["resnet50", "resnet50_224", "mnist_cnn"])
    parser.add_argument("root", type=Path)
    parser.add_argument("--batch-size", type=int, required=True, help="global")
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--workers", type=int, default=0, help="per rank")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--layout", choices=["contiguous_format", "channels_last"], default="channels_last")
    return parser.parse_args()


def share_cores() -> None:
    """torchrun would leave each rank one thread, however many cores there are."""
    torch.set_num_threads(max(1, core_count() // int(os.environ["LOCAL_WORLD_SIZE"])))


def join_ranks() -> torch.device:
    device = torch.device("cpu")
    if torch.accelerator.is_available():
        torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
        device = torch.accelerator.current_accelerator() or device
        torch.backends.cudnn.benchmark = True
    dist.init_process_group(dist.get_default_backend_for_device(device))
    share_cores()
    return device


def model_and_data(options: argparse.Namespace) -> tuple[nn.Module, Dataset[Any]]:
    """The data set is torchvision's transforms on one PIL image at a time."""
    if options.model == "resnet50_224":
        geometry = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()]
        values = [transforms.ToTensor(), transforms.Normalize(0.45, 0.225)]
        photos = datasets.ImageFolder(options.root, transforms.Compose(geometry + values))
        return models.resnet50(num_classes=len(photos.classes)).to(memory_format=layout(options)), photos
    if options.model == "resnet50":
        source = data.cifar10(options.root)
        model, augment = models.resnet50(num_classes=10), data.CropFlip()
    else:
        model, source, augment = mnist_cnn(), data.fashion_mnist(options.root), data.Augment()  # type: ignore[assignment]
    assert isinstance(source.train, data.ArrayImages) and source.preprocessing
    return model.to(memory_format=layout(options)), Reference(source.train, source.preprocessing, augment)


def layout(options: argparse.Namespace) -> torch.memory_format:
    return torch.channels_last if options.layout == "channels_last" else torch.contiguous_format


def sgd(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, weight_decay=5e-4)


def train(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    batches: Iterable[tuple[Tensor, Tensor]],
    device: torch.device,
    options: argparse.Namespace,
) -> None:
    queued = 2 * options.workers if device.type != "cpu" else 0
    clock = Clock(options, untimed=queued // 2)
    loaded = iter(batches)
    # What the workers queue while a GPU autotunes is dropped, as `bench scaling` drops ours.
    timed = itertools.islice(loaded, queued, queued + queued // 2 + options.steps - WARM_UP_STEPS)
    for images, labels in itertools.chain(itertools.islice(loaded, WARM_UP_STEPS), timed):
        images = images.to(device, non_blocking=True, memory_format=layout(options))
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=options.bf16):
            loss = nn.functional.cross_entropy(model(images), labels.to(device, non_blocking=True))
        loss.backward()
        optimizer.step()
        clock.tick()
    dist.destroy_process_group()


class Clock:
    """Waits for a GPU only at both ends, so that the peer is not slowed."""

    def __init__(self, options: argparse.Namespace, untimed: int = 0) -> None:
        self._options, self._steps, self._start = options, -untimed, 0.0

    def tick(self) -> None:
        self._steps += 1
        if self._steps not in (WARM_UP_STEPS, self._options.steps):
            return
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
        if self._steps == WARM_UP_STEPS:
            self._start = time.perf_counter()
        elif os.environ.get("RANK", "0") == "0":
            images = self._options.batch_size * (self._steps - WARM_UP_STEPS)
            print(f"images/s {images / (time.perf_counter() - self._start)}")
