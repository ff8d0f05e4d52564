"""ResNet-50 without gradients on one core, with backend.cpu_tuning against plain PyTorch.

Validation, `evaluate`, `predict` and a probe's features all run this way.
"""

import copy
import statistics
import time
from collections.abc import Callable

import torch
from torch import nn

from ddp_suite import models
from ddp_suite.backends.cpu_tuning import keep_freed_memory
from ddp_suite.backends.devices import Cpu
from ddp_suite.backends.runtime import Runtime

PAIRS, WARM_UP = 7, 2
BATCHES = ((8, 224), (128, 32))
"""Images, and their size."""


def timed_pass(model: nn.Module, images: torch.Tensor, precision: str, is_tuned: bool) -> Callable[[], float]:
    runtime = Runtime(precision=precision, channels_last=True, matmul_convolutions=is_tuned)
    model = runtime.folded(runtime.for_scoring(copy.deepcopy(model)), images[:1])
    images = runtime.in_layout(images)

    def seconds() -> float:
        start = time.perf_counter()
        with torch.no_grad(), runtime.autocast():
            model(images)
        return time.perf_counter() - start

    return seconds


def compare(count: int, size: int, precision: str) -> None:
    model = models.resnet(depth=50, num_classes=10)
    images = torch.randn(count, 3, size, size)
    plain, tuned = (timed_pass(model, images, precision, is_tuned) for is_tuned in (False, True))
    speeds = [plain() / tuned() for _ in range(WARM_UP + PAIRS)][WARM_UP:]
    spread = f"{min(speeds):.2f} to {max(speeds):.2f}"
    print(f"{count} images of {size} px in {precision}: {statistics.median(speeds):.2f}x ({spread})")


if __name__ == "__main__":
    torch.set_num_threads(1)
    keep_freed_memory()
    for precision in ("fp32", "bf16") if Cpu().has_native_bf16(torch.device("cpu")) else ("fp32",):
        for count, size in BATCHES:
            compare(count, size, precision)
