"""Copies from the host to the training device that the host does not wait for."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def to_device(values: NDArray[Any] | Tensor, device: torch.device) -> Tensor:
    """Through pinned memory: from any other, the driver may wait for all that the GPU has queued."""
    tensor = torch.as_tensor(values)
    if not tensor.is_cpu or device.type == "cpu":
        return tensor
    return tensor.contiguous().pin_memory().to(device, non_blocking=True)


class CopyStream:
    """A queue of its own for large copies, which then overlap the step that the GPU is still working on."""

    def __init__(self, device: torch.device) -> None:
        self._module = torch.get_device_module(device)
        self._stream = self._module.Stream(device)

    def to_device(self, tensor: Tensor, device: torch.device) -> Tensor:
        if not tensor.is_cpu:
            return tensor
        with self._module.stream(self._stream):
            copy = to_device(tensor, device)
        computing = self._module.current_stream(device)
        computing.wait_stream(self._stream)
        copy.record_stream(computing)  # Or the next copy could take its memory while the step reads it.
        return copy
