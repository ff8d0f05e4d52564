"""The peer: ResNet-50 on CIFAR-10 as one writes it by hand, in fp32 with torchvision's transforms.

    torchrun --nproc-per-node 2 benchmarks/plain_ddp.py DATA --batch-size 128 --steps 20

Prints the images per second of all ranks, without the first step.
"""

import argparse
import itertools
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from PIL import Image
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler
from torchvision import models, transforms

from ddp_suite.data import ArrayImages, cifar10


class Cifar(Dataset[tuple[torch.Tensor, int]]):
    """Works as torchvision's CIFAR10 does, but reads files whatever their checksum."""

    def __init__(self, root: Path) -> None:
        train = cifar10(root).train
        assert isinstance(train, ArrayImages)
        self.pixels, self.labels = train.pixels.numpy(), train.labels.tolist()
        self.transform = transforms.Compose(
            [
                transforms.RandomCrop(32, padding=4),
                transforms.RandomHorizontalFlip(),
                transforms.ToTensor(),
                transforms.Normalize((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)),
            ]
        )

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.transform(Image.fromarray(self.pixels[index])), self.labels[index]


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("root", type=Path)
    parser.add_argument("--batch-size", type=int, default=128, help="global")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--workers", type=int, default=0)
    options = parser.parse_args()

    device = torch.device("cpu")
    if torch.accelerator.is_available():
        torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
        device = torch.accelerator.current_accelerator() or device
    dist.init_process_group(dist.get_default_backend_for_device(device))
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // dist.get_world_size()))
    data = Cifar(options.root)
    per_rank = options.batch_size // dist.get_world_size()
    loader = DataLoader(data, per_rank, sampler=DistributedSampler(data), num_workers=options.workers)
    model = DistributedDataParallel(models.resnet50(num_classes=10).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, weight_decay=5e-4)

    ends = []
    for images, labels in itertools.islice(loader, options.steps):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
        loss.backward()
        optimizer.step()
        loss.item()
        ends.append(time.perf_counter())
    if dist.get_rank() == 0:
        print(options.batch_size * (len(ends) - 1) / (ends[-1] - ends[0]))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
