"""CPU speed-ups that leave the maths and the state dict alone. `backend.cpu_tuning=false` turns them off."""

import ctypes
import platform
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ddp_suite.runs.environment import processor_name

_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
# On these processors MKL's fp32 product runs at half the speed of oneDNN's.
_MKL_IS_SLOW = "AMD" in processor_name() and torch.backends.cpu.get_cpu_capability() == "AVX512"
_LARGE_MAP = 28 * 28  # From here on, oneDNN's forward pass is the faster on others too.
_ONEDNN_BATCH = 16  # On one thread, torch keeps smaller 1x1 convolutions from oneDNN.


def keep_freed_memory() -> None:
    """glibc returns large blocks to the kernel, so each step would fault its activations in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


class MatmulConv2d(nn.Conv2d):
    """Computes as one matrix product where oneDNN's convolution is slow.

    That is for 1x1 kernels, for 3x3 kernels on maps of at most 2x2, where most taps see only padding, and for
    those that halve a map of 4x4. In bf16, it is also for the weights' gradient on other maps of up to 4x4.
    """

    def forward(self, input: Tensor) -> Tensor:
        count, _, height, width = input.shape
        down, across = self.stride
        # One pixel fits either layout, and BatchNorm's backward is 20 times slower if its tensors claim both.
        pixels = (
            input.reshape(count, 1, 1, self.in_channels)
            if height == width == 1
            else input.permute(0, 2, 3, 1)
        )
        if self.kernel_size == (1, 1):
            pixels = pixels if self.stride == (1, 1) else pixels[:, ::down, ::across]
            output = _product(pixels, self.matrix(), self.bias)
        elif height <= 2 and width <= 2:
            output = _product(pixels.flatten(1), self.matrix((height, width)), None)
            output = output.view(count, -(-height // down), -(-width // across), self.out_channels)
            output = output if self.bias is None else output + self.bias.to(output.dtype)
        elif (height, width, down, across) == (4, 4, 2, 2):
            output = _product(_four_patches(pixels), self.matrix(), self.bias)
        elif max(height, width) <= 4 and self.stride == (1, 1) and _trains_in_bf16(self.weight):
            maps: Tensor = _SmallMapConvolution.apply(input.bfloat16(), self.weight.bfloat16())
            return maps if self.bias is None else maps + self.bias.bfloat16()[:, None, None]
        else:
            return super().forward(input)
        is_one_pixel = output.shape[1:3] == (1, 1)
        return output.view(count, self.out_channels, 1, 1) if is_one_pixel else output.permute(0, 3, 1, 2)

    def matrix(self, size: tuple[int, int] | None = None) -> Tensor:
        """The weights, to multiply a patch by, or with `size` a whole map."""
        if not size:
            is_pointwise = self.kernel_size == (1, 1)
            return self.weight.flatten(1) if is_pointwise else self.weight.permute(0, 2, 3, 1).flatten(1)
        rows, columns = (range(0, side, step) for side, step in zip(size, self.stride, strict=True))
        windows = [(1 - row, 1 - column) for row in rows for column in columns]
        matrix: Tensor = _KernelWindows.apply(self.weight, windows, *size)
        return matrix


def _trains_in_bf16(weight: Tensor) -> bool:
    is_bf16 = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.bfloat16
    return is_bf16 and weight.requires_grad and torch.is_grad_enabled()


def _four_patches(pixels: Tensor) -> Tensor:
    """Of 3x3 pixels each, as the rows of a 2x2 map."""
    padded = functional.pad(pixels, (0, 0, 1, 0, 1, 0))
    patches = [padded[:, top : top + 3, left : left + 3] for top in (0, 2) for left in (0, 2)]
    return torch.stack(patches, dim=1).reshape(len(pixels), 2, 2, 9 * pixels.shape[3])


def _product(rows: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    """Where MKL is slow, as a 1x1 convolution of a few long images, which goes to oneDNN."""
    is_fp32 = rows.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    is_slow = _MKL_IS_SLOW or (rows.shape[1:-1].numel() >= _LARGE_MAP and not torch.is_grad_enabled())
    if not (is_slow and is_fp32) or rows.shape[:-1].numel() % _ONEDNN_BATCH or not rows.numel():
        # Strided rows become a batch of tiny products, unless the matrix needs a gradient.
        return functional.linear(rows.contiguous(), matrix, bias)
    images = rows.reshape(_ONEDNN_BATCH, 1, -1, rows.shape[-1]).permute(0, 3, 1, 2)
    output = functional.conv2d(images, matrix[:, :, None, None], bias)
    return output.permute(0, 2, 3, 1).reshape(*rows.shape[:-1], len(matrix))


class _SmallMapConvolution(torch.autograd.Function):
    """Of 3x3 kernels. With AMX, oneDNN's weight gradient takes five times as long as its output."""

    @staticmethod
    def forward(context: Any, maps: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(maps, weight)
        return functional.conv2d(maps, weight, padding=1)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        maps, weight = context.saved_tensors
        padded = functional.pad(maps.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1))
        patches = padded.unfold(1, 3, 1).unfold(2, 3, 1).movedim(3, -1).flatten(3).flatten(0, 2)
        taps = gradient.permute(0, 2, 3, 1).flatten(0, 2).T @ patches
        of_maps = functional.conv_transpose2d(gradient, weight, padding=1)
        return of_maps, taps.view(len(weight), 3, 3, -1).permute(0, 3, 1, 2)


class _KernelWindows(torch.autograd.Function):
    """The taps that each output pixel applies to the whole input, as the rows of a matrix.

    Autograd's own slicing would fill one kernel-sized gradient per window.
    """

    @staticmethod
    def forward(
        context: Any, weight: Tensor, windows: list[tuple[int, int]], height: int, width: int
    ) -> Tensor:
        context.windows = windows
        context.size = (height, width)
        context.shape = weight.shape
        taps = weight.permute(0, 2, 3, 1)
        parts = [taps[:, top : top + height, left : left + width] for top, left in windows]
        return torch.stack(parts).flatten(2).flatten(0, 1)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        height, width = context.size
        outputs, inputs, _, _ = context.shape
        taps = gradient.new_zeros(outputs, 3, 3, inputs)
        parts = gradient.reshape(-1, outputs, height, width, inputs)
        for (top, left), part in zip(context.windows, parts, strict=True):
            taps[:, top : top + height, left : left + width] += part
        return taps.permute(0, 3, 1, 2), None, None, None


def use_matmul_convolutions(model: nn.Module, enabled: bool) -> None:
    for module in model.modules():
        if (
            isinstance(module, nn.Conv2d)
            and type(module) in (nn.Conv2d, MatmulConv2d)  # Any other subclass has a forward of its own.
            and (module.kernel_size, module.padding) in (((1, 1), (0, 0)), ((3, 3), (1, 1)))
            and (module.groups, module.dilation, module.padding_mode) == (1, (1, 1), "zeros")
        ):
            module.__class__ = MatmulConv2d if enabled else nn.Conv2d
