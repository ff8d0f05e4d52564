"""What a sample of the training images says about their size, bands and values."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ddp_suite.data.bands import Bands, Pixels, ValueRange
from ddp_suite.data.decoding import BrokenImage, channels_of, decode, open_image
from ddp_suite.data.images import ArrayImages, Images, StoredImages
from ddp_suite.data.preprocessing import Preprocessing
from ddp_suite.data.randomness import Indices
from ddp_suite.errors import UserError

log = logging.getLogger(__name__)
_SAMPLES = 128
_LARGEST_SIZE = 224
_FEW_LEVELS = 16


def spread_samples(size: int, count: int) -> Indices:
    return np.unique(np.linspace(0, size - 1, count).astype(np.int64))


@dataclass(frozen=True)
class _ImageSummary:
    sample: int
    shape: tuple[int, int]
    channels: int
    levels: NDArray[np.float64] | None = None
    """A deep image's lowest value, its 1st and 99th percentiles, and its highest."""


class ImageStatistics:
    """A first look, which reads only the header of an ordinary file."""

    def __init__(self, images: Images) -> None:
        self._images = images
        self._looks = list[_ImageSummary]()
        for sample in spread_samples(len(images), _SAMPLES).tolist():
            if isinstance(images, ArrayImages):
                _, height, width, channels = images.pixels.shape
                self._looks.append(_ImageSummary(sample, (height, width), channels))
            elif isinstance(images, StoredImages):
                # A broken one is named when training reaches it.
                with suppress(BrokenImage), open_image(images.stored(sample), keeps_values=True) as image:
                    levels = _levels(image.values) if isinstance(image, Bands) and image.is_deep else None
                    self._looks.append(_ImageSummary(sample, image.size[::-1], channels_of(image), levels))
        counts = {look.channels for look in self._looks}
        self.bands = counts.pop() if len(counts) == 1 and not counts & {1, 3} else None
        """How many all the images have, if they are neither grey nor colour."""

    def value_range(self) -> ValueRange | None:
        """From the lowest to the highest value of the deep images, if there are any."""
        deep = np.array([look.levels for look in self._looks if look.levels is not None])
        if not len(deep):
            return None
        black = float(deep.min())
        white = float(deep.max())
        if 0 < np.median(deep[:, 2] - deep[:, 1]) < (white - black) * _FEW_LEVELS / 255:
            log.warning(
                "The images' values reach from %g to %g, so a typical one keeps under %d grey levels. "
                "If the extremes do not matter, set dataset.value_range=[%g,%g].",
                *(black, white, _FEW_LEVELS, np.quantile(deep[:, 1], 0.1), np.quantile(deep[:, 2], 0.9)),
            )
        return black, white if white > black else black + 1

    def preprocessing(self, value_range: ValueRange | None) -> Preprocessing:
        images = self._images
        pictures = list[Pixels]()
        if isinstance(images, ArrayImages):
            pictures = [images.pixels.numpy()[look.sample] for look in self._looks]
        elif isinstance(images, StoredImages):
            for look in self._looks:
                channels = self.bands or (1 if look.channels == 1 else 3)
                with suppress(BrokenImage):
                    pictures.append(
                        decode(images.stored(look.sample), channels, 2 * _LARGEST_SIZE, value_range)
                    )
            if not pictures:
                decode(images.stored(0), None)
        if not pictures:
            raise UserError("A Source with its own kind of Images must state its preprocessing.")
        return measure_pictures(pictures)

    def warn_of_cropping(self, preprocessing: Preprocessing) -> None:
        if preprocessing.fitting or not self._looks:
            return
        shapes = np.array([look.shape for look in self._looks])
        height, width = preprocessing.shape
        stretch = shapes[:, 1] / shapes[:, 0] / (width / height)
        if (kept := np.median(np.minimum(stretch, 1 / stretch))) < 0.5:
            usual = np.median(shapes, axis=0)
            log.warning(
                "Cropping to %dx%d keeps only %.0f%% of a typical image. To keep all of it, set "
                "dataset.image_size=[%d,%d], dataset.fit=squash or dataset.fit=pad.",
                *(height, width, 100 * kept, *(usual * min(1, 2 * _LARGEST_SIZE / usual.max())).clip(min=1)),
            )


def _levels(values: NDArray[Any]) -> NDArray[np.float64]:
    finite = values[np.isfinite(values)]
    if not finite.size:
        raise ValueError("none of its values is a number")
    thinned = finite[:: 1 + finite.size // 10**5].astype(np.float64)
    return np.array([finite.min(), *np.quantile(thinned, [0.01, 0.99]), finite.max()], np.float64)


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
