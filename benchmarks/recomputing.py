"""ResNet-50's training pass at 224 px on one core, with backend.checkpoint_activations against without."""

import statistics
import time

import torch
from torch import nn

from ddp_suite import models
from ddp_suite.backends.cpu_tuning import keep_freed_memory
from ddp_suite.backends.runtime import Runtime
from ddp_suite.training.memory import PeakMemory

PAIRS = 5
IMAGES = 5


def main() -> None:
    torch.set_num_threads(1)
    keep_freed_memory()
    runtimes = [
        Runtime(channels_last=True, matmul_convolutions=True, checkpoint_activations=on)
        for on in (False, True)
    ]
    sides = [runtime.for_training(runtime.place(models.resnet(depth=50))) for runtime in runtimes]
    images = runtimes[0].in_layout(torch.randn(IMAGES, 3, 224, 224))

    def seconds(model: nn.Module) -> float:
        start = time.perf_counter()
        model(images).sum().backward()
        return time.perf_counter() - start

    def mib(model: nn.Module) -> float:
        with PeakMemory(model) as memory:
            seconds(model)
        return float(memory.peak) / IMAGES / 2**20

    plain, recomputed = map(mib, sides)
    print(f"Activations: {recomputed / plain:.2f}x, {recomputed:.0f} against {plain:.0f} MiB an image")
    speeds = [seconds(sides[0]) / seconds(sides[1]) for _ in range(PAIRS)]
    print(f"Speed: {statistics.median(speeds):.2f}x ({min(speeds):.2f} to {max(speeds):.2f})")


if __name__ == "__main__":
    main()
