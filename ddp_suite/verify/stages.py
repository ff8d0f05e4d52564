"""The stages of a step that are compared, and how far each may be off."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ddp_suite.verify.tracing import Named

# Of one layer's output, and of a layer's gradient. TF32 has as many digits as fp16.
_LIMITS = {"fp32": (1e-4, 1e-3), "tf32": (5e-3, 3e-2), "fp16": (5e-3, 3e-2), "bf16": (4e-2, 2e-1)}
_NEGLIGIBLE = 0.01  # Beside the model's typical gradient. One that should cancel out is all rounding.


@dataclass
class Stage:
    name: str
    limit: float
    error: float = 0.0
    """The largest, or else the first that is over the limit."""
    place: str | None = None
    comparisons: int = 0

    @property
    def differs(self) -> bool:
        return self.error > self.limit

    def add(self, error: float, place: str) -> None:
        self.comparisons += 1
        if not self.differs and not error <= self.error:
            self.error = math.inf if math.isnan(error) else error
            self.place = place


class Stages:
    def __init__(self, precision: str, sums_in_16_bits: bool) -> None:
        self.batches = Stage("batches", 1e-5)
        self.outputs = Stage("layer outputs", _LIMITS[precision][0])
        self.backward = Stage("backward pass", _LIMITS[precision][1])
        self.sum = Stage("summed gradient", 2e-2 if sums_in_16_bits else 1e-4)
        self.weights = Stage("updated weights", 2e-2 if sums_in_16_bits else 1e-3)
        self.ranks = Stage("ranks alike", 0)

    def __iter__(self) -> Iterator[Stage]:
        return iter(vars(self).values())

    @property
    def first_difference(self) -> Stage | None:
        return next((stage for stage in self if stage.differs), None)


def norm(tensor: Tensor) -> float:
    """Without infinities, which masks are meant to hold."""
    return float(torch.linalg.vector_norm(tensor.masked_fill(tensor.isinf(), 0), dtype=torch.float64))


def relative_error(found: Tensor, expected: Tensor, least_scale: float = 0) -> float:
    difference = (found - expected).masked_fill_(found == expected, 0)
    distance = float(torch.linalg.vector_norm(difference, dtype=torch.float64))
    return distance and distance / max(norm(expected), least_scale, 1e-30)


def gradient_errors(found: Named, expected: Named) -> Iterator[tuple[str, float]]:
    """Layer by layer, in the order of `found`. A gradient that one side lacks is zero there."""
    size = sum(gradient.numel() for gradient in expected.values())
    typical = math.hypot(*map(norm, expected.values())) / math.sqrt(size or 1)
    both = found | expected
    layers = dict[str, list[str]]()
    for name in both:
        layers.setdefault(name.rpartition(".")[0], []).append(name)
    for layer, names in layers.items():
        theirs, ours = (
            torch.cat([side.get(name, torch.zeros_like(both[name])).flatten() for name in names])
            for side in (found, expected)
        )
        yield layer, relative_error(theirs, ours, _NEGLIGIBLE * typical * math.sqrt(len(ours)))


def shown(name: str) -> str:
    """The model's parts go by their own names, and the task's begin with `task`."""
    return "the model itself" if name == "model" else name.removeprefix("model.")
