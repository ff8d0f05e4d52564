"""Small, fast convolutional networks."""

from collections import OrderedDict
from typing import Annotated

from pydantic import Field, PositiveInt
from torch import Tensor, nn

from ddp_suite.errors import UserError

Probability = Annotated[float, Field(ge=0, lt=1)]


def require_size(image_size: int, least: int, model: str) -> None:
    if image_size < least:
        raise UserError(
            f"{model} needs images of at least {least} px, not {image_size}. Set dataset.image_size."
        )


def _convolution(inputs: int, outputs: int, pool: bool = False) -> nn.Sequential:
    layers = [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(True)]
    return nn.Sequential(*layers, nn.MaxPool2d(2, ceil_mode=True)) if pool else nn.Sequential(*layers)


def small_cnn(
    *,
    num_classes: int = 10,
    in_channels: int = 1,
    image_size: int = 28,
    width: PositiveInt = 16,
    dropout: Probability = 0.1,
) -> nn.Module:
    """Three convolutions with BatchNorm."""
    require_size(image_size, 5, "small_cnn")
    features = nn.Sequential(
        _convolution(in_channels, width, pool=True),
        _convolution(width, 2 * width, pool=True),
        _convolution(2 * width, 4 * width),
        _Quadrants(),
    )
    layers = {"features": features, "dropout": nn.Dropout(dropout), "fc": nn.Linear(16 * width, num_classes)}
    return nn.Sequential(OrderedDict(layers))


class _Quadrants(nn.Module):
    """Averages each quarter of the map. Unlike adaptive pooling, it is deterministic on GPUs and exports."""

    def forward(self, maps: Tensor) -> Tensor:
        height, width = maps.shape[2:]
        window = ((height + 1) // 2, (width + 1) // 2)
        stride = (height // 2, width // 2)
        return nn.functional.avg_pool2d(maps, window, stride).flatten(1)


def mnist_cnn(*, num_classes: int = 10, in_channels: int = 1, image_size: int = 28) -> nn.Module:
    """The classic two-convolution network: 21,840 parameters on MNIST."""
    require_size(image_size, 16, "mnist_cnn")
    side = ((image_size - 4) // 2 - 4) // 2
    return nn.Sequential(
        OrderedDict(
            conv1=nn.Conv2d(in_channels, 10, 5),
            pool1=nn.Sequential(nn.MaxPool2d(2), nn.ReLU()),
            conv2=nn.Conv2d(10, 20, 5),
            pool2=nn.Sequential(nn.Dropout2d(), nn.MaxPool2d(2), nn.ReLU(), nn.Flatten()),
            fc1=nn.Linear(20 * side * side, 50),
            dropout=nn.Sequential(nn.ReLU(), nn.Dropout()),
            fc2=nn.Linear(50, num_classes),
        )
    )


class _Residual(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input)  # type: ignore[no-any-return, no-untyped-call]


class ScaledPeaks(nn.Module):
    """Each channel's maximum, scaled down so that the first logits are small."""

    def forward(self, maps: Tensor) -> Tensor:
        return maps.amax(dim=(2, 3)) * 0.125


def resnet9(*, num_classes: int = 10, in_channels: int = 3, width: PositiveInt = 32) -> nn.Module:
    """Eight convolutions in two residual stages. Width 64 is the DAWNBench network's."""
    features = nn.Sequential(
        _convolution(in_channels, width),
        _convolution(width, 2 * width, pool=True),
        _Residual(_convolution(2 * width, 2 * width), _convolution(2 * width, 2 * width)),
        _convolution(2 * width, 4 * width, pool=True),
        _convolution(4 * width, 8 * width, pool=True),
        _Residual(_convolution(8 * width, 8 * width), _convolution(8 * width, 8 * width)),
        ScaledPeaks(),
    )
    return nn.Sequential(OrderedDict(features=features, fc=nn.Linear(8 * width, num_classes)))
