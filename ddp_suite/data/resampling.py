"""Resizing another box of each picture in two matrix products, as a GPU needs it.

The filters are those of Pillow and of torch's antialiased resize, so the pixels differ only by rounding.
"""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ddp_suite.data.to_device import to_device


def _triangle(distance: Tensor) -> Tensor:
    return (1 - distance).clamp_(min=0)


def _cubic(distance: Tensor) -> Tensor:
    """Keys's, with a = -1/2."""
    near = (1.5 * distance - 2.5) * distance.square() + 1
    far = -0.5 * (distance - 1) * (2 - distance).clamp_(min=0).square()
    return torch.where(distance < 1, near, far)


FILTERS: dict[str, Callable[[Tensor], Tensor]] = {"bilinear": _triangle, "bicubic": _cubic}


def resize_boxes(
    stack: Tensor, boxes: NDArray[np.int64], flips: NDArray[np.bool_], shape: tuple[int, int], mode: str
) -> Tensor:
    """uint8 as batch x height x width x channels. A box is top, left, height and width."""
    numbers = np.column_stack([boxes, flips]).astype(np.float32)
    top, left, height, width, flipped = to_device(numbers, stack.device)[:, :, None, None].unbind(1)
    across = _weights(left, width, stack.shape[2], shape[1], mode)
    across = torch.where(flipped > 0, across.flip(1), across)
    down = _weights(top, height, stack.shape[1], shape[0], mode)
    narrowed = _rounded(torch.einsum("bhwc,bxw->bhxc", stack.float(), across))
    return _rounded(torch.einsum("byh,bhxc->byxc", down, narrowed)).byte()


def _rounded(levels: Tensor) -> Tensor:
    """As the CPU does it: after each pass, and with halves going up."""
    return levels.add_(0.5).floor_().clamp_(0, 255)


def _weights(start: Tensor, length: Tensor, inputs: int, outputs: int, mode: str) -> Tensor:
    """Batch x outputs x inputs, along one axis. A box that shrinks widens the filter."""
    scale = length / outputs
    sources = torch.arange(inputs, device=start.device) + 0.5 - start
    centres = (torch.arange(outputs, device=start.device)[:, None] + 0.5) * scale
    weights = FILTERS[mode]((sources - centres).abs_() / scale.clamp(min=1))
    weights *= (sources > 0) & (sources < length)
    return weights / weights.sum(dim=2, keepdim=True)
