"""What a sample of the training images says about their size, bands and values."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from ddp_suite.data.bands import Bands, Levels, Pixels, guess_range
from ddp_suite.data.decoding import BrokenImage, alpha_of, channels_of, decode, open_image
from ddp_suite.data.images import ArrayImages, Images, StoredImages
from ddp_suite.data.preprocessing import Preprocessing
from ddp_suite.data.randomness import Indices
from ddp_suite.data.torch_images import TorchImages
from ddp_suite.errors import UserError

_SAMPLES = 128
_FEW_SAMPLES = 16
_LARGEST_SIZE = 224
_LONGEST_TO_CROP = 1.51  # 3:2, and its rounding to whole pixels.


def spread_samples(size: int, count: int) -> Indices:
    return np.unique(np.linspace(0, size - 1, count).astype(np.int64))


@dataclass(frozen=True)
class _ImageSummary:
    sample: int
    shape: tuple[int, int]
    channels: int
    is_deep: bool = False
    is_opaque_anywhere: bool | None = None
    """None unless it is RGB with a fourth band that is tagged as alpha."""


class ImageStatistics:
    """A first look, which reads only the header of an ordinary file."""

    def __init__(self, images: Images, channels: int | None = None) -> None:
        """`channels` is what the user has asked for."""
        self._images = images
        self._looks = list[_ImageSummary]()
        for sample in spread_samples(len(images), _SAMPLES).tolist():
            if isinstance(images, ArrayImages):
                _, height, width, own = images.pixels.shape
                self._looks.append(_ImageSummary(sample, (height, width), own))
            elif isinstance(images, StoredImages):
                with suppress(BrokenImage):  # It is named when training reaches it.
                    self._looks.append(_look_at(images, sample))
        shapes = images.shapes if isinstance(images, TorchImages) else [look.shape for look in self._looks]
        self._shapes = np.array(shapes).reshape(-1, 2)
        self.has_deep_images = any(look.is_deep for look in self._looks)
        self.bands = self._band_count(channels)
        """How many all the images have, if they are neither grey nor colour."""

    def _band_count(self, wanted: int | None) -> int | None:
        """An alpha that is nowhere opaque in most images is a band, such as infrared, in all."""
        with_four = sum(look.channels == 4 or look.is_opaque_anywhere is False for look in self._looks)
        alpha_is_band = wanted == 4 or (not wanted and 2 * with_four > len(self._looks))
        counts = {
            look.channels + (alpha_is_band and look.is_opaque_anywhere is not None) for look in self._looks
        }
        return counts.pop() if len(counts) == 1 and not counts & {1, 3} else None

    def loses_much_to(self, shape: tuple[int, int]) -> bool:
        """Whether a typical picture is longer than 3:2 against that shape: a crop would lose over a third."""
        stretch = self._shapes[:, 1] / self._shapes[:, 0] / (shape[1] / shape[0])
        return bool(len(stretch) and np.median(np.maximum(stretch, 1 / stretch)) > _LONGEST_TO_CROP)

    def longer_side(self) -> int:
        return min(int(np.median(self._shapes.max(axis=1))), _LARGEST_SIZE)

    def preprocessing(self, levels: Levels | None) -> Preprocessing:
        images = self._images
        pictures = list[Pixels]()
        if isinstance(images, ArrayImages):
            pictures = [images.pixels.numpy()[look.sample] for look in self._looks]
        elif isinstance(images, StoredImages):
            for look in self._looks:
                channels = self.bands or (1 if look.channels == 1 else 3)
                with suppress(BrokenImage):
                    pictures.append(decode(images.stored(look.sample), channels, 2 * _LARGEST_SIZE, levels))
            if not pictures:
                decode(images.stored(0), None)
        if not pictures:
            raise UserError("A Source with its own kind of Images must state its preprocessing.")
        return measure_pictures(pictures)


def _look_at(images: StoredImages, sample: int) -> _ImageSummary:
    with open_image(images.stored(sample), keeps_values=True) as image:
        is_deep = isinstance(image, Bands) and image.is_deep
        opacity = alpha_of(image)
        is_opaque_anywhere = None if opacity is None else bool(opacity.max() >= 1)
        return _ImageSummary(sample, image.size[::-1], channels_of(image), is_deep, is_opaque_anywhere)


def refuse_poor_guess(images: Images, preprocessing: Preprocessing, key: str) -> None:
    """For a model that has no range of deep values. A few dark images among the rest do not count."""
    if preprocessing.decoding.levels or not isinstance(images, StoredImages):
        return
    doubts = []
    for sample in spread_samples(len(images), _FEW_SAMPLES).tolist():
        with suppress(BrokenImage), open_image(images.stored(sample), keeps_values=True) as image:
            values = image.values if isinstance(image, Bands) and image.is_deep else None
            doubts.append("" if values is None else guess_range(values, images.path(sample))[1])
    if 2 * sum(map(bool, doubts)) > len(doubts):
        raise UserError(f"{max(doubts)}, since the model has no range of its own. Add {key}=[BLACK,WHITE].")


def measure_pictures(pictures: list[Pixels]) -> Preprocessing:
    """Photos larger than 224 px get ImageNet's geometry."""
    channels = max(picture.shape[2] for picture in pictures)
    values = [np.broadcast_to(p.reshape(-1, p.shape[2]), (p.size // p.shape[2], channels)) for p in pictures]
    spread = np.concatenate([pixels[:: max(1, len(pixels) // 4001)] for pixels in values]) / 255
    size = int(np.median([min(picture.shape[:2]) for picture in pictures]))
    return Preprocessing(
        size=min(size, _LARGEST_SIZE),
        mean=tuple(spread.mean(axis=0).round(2).tolist()),
        std=tuple(spread.std(axis=0).round(2).clip(min=0.05).tolist()),
        crop_fraction=0.875 if size > _LARGEST_SIZE else 1.0,
    )
