"""Augmentation of whole uint8 batches. Subclass `Augment` and override `geometry` to add your own."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat
from torch import Tensor
from torch.nn import functional

from ddp_suite.data.preprocessing import Pictures, Preprocessing, resize
from ddp_suite.data.randomness import Draws, generator_seed
from ddp_suite.data.resampling import FILTERS, resize_boxes
from ddp_suite.data.to_device import to_device
from ddp_suite.errors import UserError

_Area = Annotated[float, Field(gt=0, le=1)]
_Flip = bool | Literal["alternate"]
_CROP_ATTEMPTS = 10
_UINT8_ONLY = (
    "augment.transforms must turn a uint8 tensor into one of the same height and width. "
    "Leave out resizing (dataset.image_size), ToTensor, conversion to float and Normalize."
)


@dataclass(kw_only=True)
class Augment:
    """No geometry of its own. Every subclass can add torchvision transforms, mixup and CutMix."""

    transforms: Sequence[Callable[[Tensor], Tensor]] = ()
    mixup: NonNegativeFloat = 0.0
    cutmix: NonNegativeFloat = 0.0

    def geometry(self, pictures: Pictures, draws: Draws, preprocessing: Preprocessing) -> Tensor:
        return preprocessing.fit(pictures)

    def __call__(self, pictures: Pictures, draws: Draws, preprocessing: Preprocessing) -> Tensor:
        stack = self.geometry(pictures, draws, preprocessing)
        if not self.transforms:
            return stack
        with torch.random.fork_rng(devices=[]):
            seeded = zip(stack, draws.generator_seeds(), strict=True)
            return torch.stack([self._transform(picture, seed) for picture, seed in seeded])

    def check(self, preprocessing: Preprocessing) -> None:
        """Refuses what cannot work on these images, before the run starts."""
        if preprocessing.from_dataset == "float" and (type(self) is not Augment or self.transforms):
            raise UserError(
                "The Dataset's floats go to the model as they are, so augment them in its own transform. "
                "Set augment=none, with which augment.mixup and augment.cutmix still work."
            )
        if self.transforms:
            with torch.random.fork_rng(devices=[]):
                self._transform(
                    torch.zeros(*preprocessing.shape, preprocessing.channels, dtype=torch.uint8), 0
                )

    def _transform(self, picture: Tensor, seed: int) -> Tensor:
        torch.default_generator.manual_seed(seed)
        image = picture.permute(2, 0, 1).clone()
        for transform in self.transforms:
            try:
                image = transform(image)
            except (TypeError, AttributeError) as error:  # It wanted a PIL image, or floats.
                raise UserError(f"{type(transform).__name__} failed: {error}\n{_UINT8_ONLY}") from error
        if (
            not isinstance(image, Tensor)
            or image.dtype != torch.uint8
            or image.shape[1:] != picture.shape[:2]
        ):
            raise UserError(_UINT8_ONLY)
        return image.permute(1, 2, 0)


@dataclass
class ResizeFlip(Augment):
    def geometry(self, pictures: Pictures, draws: Draws, preprocessing: Preprocessing) -> Tensor:
        return _mirror(preprocessing.fit(pictures), draws.uniform(1)[:, 0] < 0.5)


@dataclass
class CropFlip(Augment):
    """Pad with black, and crop back to size at a random place."""

    padding: NonNegativeInt = 4
    flip: _Flip = True

    def geometry(self, pictures: Pictures, draws: Draws, preprocessing: Preprocessing) -> Tensor:
        stack = preprocessing.fit(pictures)
        height, width = preprocessing.shape
        numbers = draws.uniform(3)
        padded = functional.pad(stack, (0, 0, *[self.padding] * 4))
        top, left = (numbers[:, :2] * (2 * self.padding + 1)).astype(np.int64).T
        windows = padded.unfold(1, height, 1).unfold(2, width, 1).permute(0, 1, 2, 4, 5, 3)
        places = np.stack([np.arange(len(stack)), top, left])
        if stack.is_cpu:  # NumPy copies whole rows, where torch would go byte by byte.
            cropped = torch.from_numpy(windows.numpy()[tuple(places)])
        else:
            cropped = windows[to_device(places, stack.device).unbind()]
        return _mirror(cropped, _flips(self.flip, draws, numbers[:, 2])) if self.flip else cropped


@dataclass
class ResizedCrop(Augment):
    """A box of random area and shape, scaled to size, with the distribution of RandomResizedCrop."""

    scale: tuple[_Area, _Area] = (0.08, 1.0)
    ratio: tuple[PositiveFloat, PositiveFloat] = (3 / 4, 4 / 3)
    flip: _Flip = True

    def geometry(self, pictures: Pictures, draws: Draws, preprocessing: Preprocessing) -> Tensor:
        numbers = draws.uniform(2 * _CROP_ATTEMPTS + 3)
        flips = _flips(self.flip, draws, numbers[:, 0])
        mode = preprocessing.interpolation
        height, width = preprocessing.shape
        if preprocessing.fitting:  # Boxes are then cut from what evaluation shows, with detail to spare.
            pictures = replace(preprocessing, size=2 * height, width=2 * width, crop_fraction=1).fit(pictures)
        shapes = np.array(
            [picture.shape[:2] for picture in pictures]
            if isinstance(pictures, list)
            else [pictures.shape[1:3]]
        )
        boxes = self.boxes(np.broadcast_to(shapes, (len(pictures), 2)), numbers[:, 1:], width / height)
        if isinstance(pictures, Tensor) and not pictures.is_cpu and mode in FILTERS:
            return resize_boxes(pictures, boxes, flips, preprocessing.shape, mode)
        crops = []
        for picture, box, flip in zip(pictures, boxes.tolist(), flips.tolist(), strict=True):
            crop = resize(_cut(picture, *box), preprocessing.shape, mode)
            crops.append(crop.flip(3) if flip else crop)
        return torch.cat(crops).permute(0, 2, 3, 1)

    def boxes(
        self, shapes: NDArray[np.int64], numbers: NDArray[np.float64], aspect: float = 1
    ) -> NDArray[np.int64]:
        """Top, left, height and width: the first attempt that fits, or else the centre.

        `ratio` is relative to `aspect`, the output's, so that it limits the distortion.
        """
        limits = [aspect * ratio for ratio in self.ratio]
        for_area, for_ratio, for_corner = np.split(numbers, [_CROP_ATTEMPTS, 2 * _CROP_ATTEMPTS], axis=1)
        areas = shapes.prod(axis=1, keepdims=True) * np.interp(for_area, (0, 1), self.scale)
        ratios = np.exp(np.interp(for_ratio, (0, 1), [math.log(ratio) for ratio in limits]))
        attempts = np.sqrt(np.stack([areas / ratios, areas * ratios], axis=2)).round()
        fits = ((attempts >= 1) & (attempts <= shapes[:, None])).all(axis=2)
        widest = (shapes[:, ::-1] * [1 / min(limits), max(limits)]).round().clip(min=1)
        found = fits.any(axis=1, keepdims=True)
        sides = np.where(
            found, attempts[np.arange(len(shapes)), fits.argmax(axis=1)], widest.clip(max=shapes)
        )
        corners = np.where(found, for_corner * (shapes - sides + 1), (shapes - sides) / 2)
        return np.hstack([corners, sides]).astype(np.int64)


def _cut(picture: Tensor, top: int, left: int, height: int, width: int) -> Tensor:
    """A box as a batch of one, in one call: slicing would take as long as resizing a small picture."""
    down, across, deep = picture.stride()
    start = int(picture.storage_offset()) + top * down + left * across
    return picture.as_strided(
        (1, picture.shape[2], height, width), (height * down, deep, down, across), start
    )


def _flips(flip: _Flip, draws: Draws, coins: NDArray[np.float64]) -> NDArray[np.bool_]:
    """With `alternate`, any two epochs in a row show each image both ways (Jordan 2024)."""
    return draws.alternating() if flip == "alternate" else (coins < 0.5) & bool(flip)


def _mirror(stack: Tensor, chosen: NDArray[np.bool_]) -> Tensor:
    """By selecting whole pictures, which is many times faster on a CPU than assigning them."""
    mirrored = stack.index_select(0, to_device(np.flatnonzero(chosen), stack.device)).flip(2)
    places = np.where(chosen, len(stack) + chosen.cumsum() - 1, np.arange(len(stack)))
    return torch.cat([stack, mirrored]).index_select(0, to_device(places, stack.device))


def scaled(images: Tensor, scale: float) -> Tensor:
    size = [max(1, round(scale * side)) for side in images.shape[2:]]
    return functional.interpolate(images, size, mode="bilinear")


def mix(images: Tensor, mixup: float, cutmix: float, *position: int) -> tuple[Tensor, float]:
    """The mixed images, and the share that each keeps of itself. With both on, a coin picks one."""
    generator = np.random.RandomState(generator_seed(*position))  # Its stream never changes.
    cuts = cutmix > 0 and (mixup == 0 or generator.uniform() < 0.5)
    alpha = cutmix if cuts else mixup
    kept = float(generator.beta(alpha, alpha))
    partners = images.roll(1, dims=0)
    if not cuts:
        return images.mul_(kept).add_(partners.mul_(1 - kept)), kept
    spans = []
    for side in images.shape[2:]:
        centre = generator.randint(side)
        half = int(side * math.sqrt(1 - kept) / 2)
        spans.append(slice(max(centre - half, 0), min(centre + half, side)))
    patch = partners[:, :, spans[0], spans[1]]
    images[:, :, spans[0], spans[1]] = patch
    return images, 1 - patch.numel() / images.numel()
