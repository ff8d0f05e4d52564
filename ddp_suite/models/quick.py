"""A network for small images that learns in few epochs, on the ideas of Jordan 2024 (arXiv 2404.00498)."""

import math
from collections import OrderedDict

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from ddp_suite.models.small import ScaledPeaks, require_size

_SHIFT_SCALE = 8


def quick_cnn(
    *,
    num_classes: int = 10,
    in_channels: int = 3,
    image_size: int = 32,
    width: PositiveInt = 64,
    mirror: bool = False,
) -> nn.Module:
    """A fixed whitening layer, then three stages of two convolutions.

    With `mirror`, an image is scored together with its mirror image, except in training.
    """
    require_size(image_size, 2, "quick_cnn")
    pool = nn.MaxPool2d(2, ceil_mode=image_size < 17)  # Rounding down would leave nothing of such images.
    features = nn.Sequential(
        _Whitening(in_channels),
        _stage(8 * in_channels, width, pool),
        _stage(width, 2 * width, pool),
        _stage(2 * width, 4 * width, pool),
        ScaledPeaks(),
    )
    layers = OrderedDict(features=features, fc=nn.Linear(4 * width, num_classes, bias=False))
    return _Mirroring(layers) if mirror else nn.Sequential(layers)


class _Mirroring(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        views = [input] if self.training else [input, input.flip(3)]
        return torch.stack([nn.Sequential.forward(self, view) for view in views]).mean(dim=0)  # type: ignore[no-untyped-call]


def _stage(inputs: int, outputs: int, pool: nn.Module) -> nn.Sequential:
    """Pooling comes before the norm, which then has a quarter of the pixels to go through."""
    return nn.Sequential(
        *(_identity_convolution(inputs, outputs), pool, _ShiftNorm(outputs), nn.GELU()),
        *(_identity_convolution(outputs, outputs), _ShiftNorm(outputs), nn.GELU()),
    )


def _identity_convolution(inputs: int, outputs: int) -> nn.Conv2d:
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    nn.init.dirac_(convolution.weight[:inputs])
    return convolution


def _cosine_basis(size: int) -> Tensor:
    waves = torch.cos(math.pi / size * torch.arange(size)[:, None] * (torch.arange(size) + 0.5))
    return functional.normalize(waves, dim=1)


class _Whitening(nn.Module):
    """Cosine waves over colour and 2x2 pixels are nearly uncorrelated in photos, so scaling them whitens."""

    filters: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        filters = torch.kron(_cosine_basis(channels), torch.kron(_cosine_basis(2), _cosine_basis(2)))
        self.register_buffer("filters", torch.cat([filters, -filters]).view(-1, channels, 2, 2))
        self.norm = nn.BatchNorm2d(8 * channels, eps=5e-4, momentum=0.4, affine=False)

    def forward(self, images: Tensor) -> Tensor:
        return functional.gelu(self.norm(functional.conv2d(images, self.filters)))


class _ShiftNorm(nn.Module):
    """BatchNorm with no scale. Its shift is stored small, so SGD moves it 64 times as fast."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(channels, momentum=0.4, affine=False)
        self.shift = nn.Parameter(torch.zeros(channels))

    def forward(self, maps: Tensor) -> Tensor:
        normal: Tensor = self.norm(maps)
        return normal + (_SHIFT_SCALE * self.shift).to(normal.dtype)[:, None, None]
