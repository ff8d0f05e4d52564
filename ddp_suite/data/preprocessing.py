"""How a picture becomes a model's input. Checkpoints store this, so prediction matches training."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import cache
from typing import Any, Literal, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional

from ddp_suite.data.bands import Curves, Levels, ValueRange, are_curves, as_levels
from ddp_suite.data.resampling import FILTERS, resize_boxes

Fitting = Literal["crop", "squash", "pad"]
Pictures = Tensor | list[Tensor]
"""uint8 pictures as height x width x channels: stacked, or listed because their sizes may differ."""

# What torchvision ends up calling on a CPU. For small pictures, the way there is much of the cost.
_KERNELS: dict[str, Callable[..., Tensor] | None] = {
    mode: getattr(torch._C._nn, f"_upsample_{mode}2d_aa", None) for mode in ("bilinear", "bicubic")
}


class Decoding(NamedTuple):
    """The part of a preprocessing that decides a file's pixels, and so a cache's."""

    channels: int
    shorter_side: int | None
    levels: Levels | None


@dataclass(frozen=True)
class Preprocessing:
    size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop_fraction: float = 1.0
    """Evaluation scales the shorter side to `size / crop_fraction` and keeps the centre, or pads it."""
    interpolation: str = "bilinear"
    decode_size: int | None = None
    """Files with a longer shorter side are shrunk to it as they are decoded."""
    width: int | None = None
    """Of images that are not square. `size` is then their height."""
    from_dataset: Literal["uint8", "float"] | None = None
    """What a torch Dataset's own transforms gave. Its floats go to the model as they are."""
    fitting: Fitting | None = None
    """How a picture of another shape is fitted. By default it is cropped."""
    value_range: ValueRange | None = None
    """Of deep images. Without it or `curves`, each image's is guessed."""
    curves: Curves | None = None
    """In place of one range that would leave a band few levels."""

    def __post_init__(self) -> None:
        """Plain values, since NumPy's would make a checkpoint that cannot be loaded safely."""
        vars(self).update(
            size=int(self.size),
            mean=tuple(map(float, self.mean)),
            std=tuple(map(float, self.std)),
            crop_fraction=float(self.crop_fraction),
            decode_size=self.decode_size and int(self.decode_size),
            width=None if self.width in (None, self.size) else int(self.width or 0),
            fitting=None if self.fitting == "crop" else self.fitting,
            value_range=self.value_range and tuple(map(float, self.value_range)),
            curves=self.curves and as_levels(self.curves),
        )

    def as_dict(self) -> dict[str, Any]:
        """As it is stored. The last five keys stand only where they apply."""
        optional = ("width", "from_dataset", "fitting", "value_range", "curves")
        return {key: value for key, value in asdict(self).items() if value or key not in optional}

    @property
    def shape(self) -> tuple[int, int]:
        return self.size, self.width or self.size

    @property
    def channels(self) -> int:
        return len(self.mean)

    @property
    def shorter_side(self) -> int:
        return int(self.size / self.crop_fraction + 1e-6)

    @property
    def decoding(self) -> Decoding:
        return Decoding(self.channels, self.decode_size, self.curves or self.value_range)

    def with_levels(self, levels: Levels | None) -> "Preprocessing":
        if are_curves(levels):
            return replace(self, value_range=None, curves=levels)
        return replace(self, value_range=cast(ValueRange | None, levels), curves=None)

    def for_colour(self) -> "Preprocessing":
        """Of grey images, for a model that takes three channels."""
        return replace(self, mean=self.mean * 3, std=self.std * 3)

    def fit(self, pictures: Pictures) -> Tensor:
        """The evaluation geometry."""
        if isinstance(pictures, list):
            return torch.cat([self.fit(picture[None]) for picture in pictures])
        least_height, least_width = (int(side / self.crop_fraction + 1e-6) for side in self.shape)
        height, width = pictures.shape[1:3]
        if self.fitting == "squash":
            covering = least_height, least_width
        elif self.fitting == "pad":
            shrink = max(height / least_height, width / least_width)
            covering = max(1, round(height / shrink)), max(1, round(width / shrink))
        elif height * least_width <= width * least_height:
            covering = least_height, least_height * width // height
        else:
            covering = least_width * height // width, least_width
        if covering != (height, width) and not pictures.is_cpu and self.interpolation in FILTERS:
            whole = np.tile([0, 0, height, width], (len(pictures), 1))
            pictures = resize_boxes(pictures, whole, np.zeros(len(whole), bool), covering, self.interpolation)
        elif covering != (height, width):
            pictures = resize(pictures.permute(0, 3, 1, 2), covering, self.interpolation).permute(0, 2, 3, 1)
        pictures = self._padded(pictures) if self.fitting == "pad" or self.crop_fraction > 1 else pictures
        height, width = self.shape
        top = round((pictures.shape[1] - height) / 2)
        left = round((pictures.shape[2] - width) / 2)
        return pictures[:, top : top + height, left : left + width]

    def _padded(self, pictures: Tensor) -> Tensor:
        """With the mean colour, which the model sees as 0. A crop that is too large has black, as in timm."""
        count, height, width, channels = pictures.shape
        mean = self.mean if channels == self.channels else (sum(self.mean) / self.channels,) * channels
        padded = pictures.new_empty(count, max(height, self.shape[0]), max(width, self.shape[1]), channels)
        for channel, level in enumerate(mean if self.fitting == "pad" else [0.0] * channels):
            padded[..., channel].fill_(min(255, max(0, round(255 * level))))
        top = (padded.shape[1] - height) // 2
        left = (padded.shape[2] - width) // 2
        padded[:, top : top + height, left : left + width] = pictures
        return padded

    def normalise(self, pictures: Tensor) -> Tensor:
        """A uint8 stack to floats, as batch x channels x height x width in channels-last memory."""
        count, height, width, channels = pictures.shape
        if channels > self.channels:
            grey = functional.rgb_to_grayscale(pictures.permute(0, 3, 1, 2))
            pictures = grey.permute(0, 2, 3, 1)
        rows = pictures.expand(-1, -1, -1, self.channels).reshape(count, height, width * self.channels)
        scale, shift = _row_constants(self, width, pictures.device)
        rows = rows.float().mul_(scale).add_(shift)
        return rows.view(count, height, width, self.channels).permute(0, 3, 1, 2)


def resize(planes: Tensor, size: tuple[int, int], interpolation: str) -> Tensor:
    """uint8 as batch x channels x height x width, with antialiasing."""
    kernel = _KERNELS.get(interpolation) if planes.is_cpu else None
    if kernel:
        return kernel(planes, size, False, None)
    resized: Tensor = functional.resize(planes, list(size), InterpolationMode(interpolation), antialias=True)
    return resized


@cache
def _row_constants(preprocessing: Preprocessing, width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Repeated along a row, because broadcasting over 3 channels would not vectorise."""
    mean = torch.tensor(preprocessing.mean)
    std = torch.tensor(preprocessing.std)
    return (1 / (255 * std)).repeat(width).to(device), (-mean / std).repeat(width).to(device)
