"""Images that Pillow's 8-bit modes cannot hold: deep ones, and those with bands other than RGB."""

import itertools
import logging
import math
from dataclasses import dataclass
from typing import IO, Any, TypeGuard, cast

import numpy as np
from numpy.typing import NDArray
from PIL import Image

log = logging.getLogger(__name__)
MAX_PIXELS = 120_000_000
Pixels = NDArray[np.uint8]
ValueRange = tuple[float, float]
"""The stored values that are black and white."""
Curve = tuple[tuple[float, float], ...]
"""Stored values in rising order, each with its level from 0 to 255. Between them it is straight."""
Curves = tuple[Curve, ...]
"""One for each band, or one for all."""
Levels = ValueRange | Curves

_MOST_WARNINGS = 8
_warnings = itertools.count()


@dataclass(frozen=True)
class Bands:
    values: NDArray[Any]
    """As stored, height x width x bands."""
    alpha: NDArray[Any] | None = None
    orientation: int = 1

    @property
    def size(self) -> tuple[int, int]:
        """As Pillow has it."""
        return self.values.shape[1], self.values.shape[0]

    @property
    def is_deep(self) -> bool:
        return bool(self.values.dtype != np.uint8)

    @property
    def opacity(self) -> NDArray[Any] | None:
        """From 0 to 1."""
        if self.alpha is None:
            return None
        opaque = 1 if self.alpha.dtype.kind == "f" else np.iinfo(self.alpha.dtype).max
        return np.asarray(self.alpha / opaque)

    def pixels(self, levels: Levels | None, name: str) -> Pixels:
        pixels = eight_bit(self.values, levels, name) if self.is_deep else self.values
        if (opacity := self.opacity) is None:
            return pixels
        on_white: Pixels = (255 - (255 - pixels) * opacity.clip(0, 1)).round().astype(np.uint8)
        return on_white


def as_levels(stored: Any) -> Any:
    """From the lists that JSON and checkpoints have, and with plain numbers."""
    return tuple(map(as_levels, stored)) if isinstance(stored, list | tuple | np.ndarray) else float(stored)


def are_curves(levels: Levels | None) -> TypeGuard[Curves]:
    return levels is not None and isinstance(levels[0], tuple)


def describe_levels(levels: Levels | None) -> str:
    if are_curves(levels):
        spans = ", ".join(f"{curve[0][0]:g} to {curve[-1][0]:g}" for curve in levels)
        return f"a curve for each band with little room for outliers, from {spans}"
    return "{:g} is black and {:g} is white".format(*levels) if levels else ""


def eight_bit(values: NDArray[Any], levels: Levels | None, name: str) -> Pixels:
    """What is not a number is black."""
    if are_curves(levels):
        planes = np.moveaxis(np.atleast_3d(values), 2, 0)
        mapped = [np.interp(own, *np.transpose(curve)) for own, curve in zip(planes, itertools.cycle(levels))]
        return np.asarray(np.nan_to_num(np.dstack(mapped)).round(), np.uint8).reshape(values.shape)
    black, white = cast(ValueRange | None, levels) or _guessed_range(values, name)
    exact: Any = np.float64 if black else np.float32  # Single precision would lose a narrow range far from 0.
    scaled = (values.astype(exact) - black) * (255 / (white - black))
    pixels: Pixels = np.nan_to_num(scaled).round().clip(0, 255).astype(np.uint8)
    return pixels


def guess_range(values: NDArray[Any], name: str) -> tuple[ValueRange, str]:
    """Image by image, as models without a stored range were trained. Also why it fits badly, if it does."""
    numbers = np.nan_to_num(values)
    low = float(numbers.min())
    high = float(numbers.max())
    white = 65535 if values.dtype.kind != "f" or high > 255 else 255 if high > 1 else 1
    fits_badly = low < 0 or high > white or 0 < high - low < white / 4
    doubt = f"{name} has values from {low:g} to {high:g}, which are read as 0 to {white}"
    return (0, white), doubt if fits_badly else ""


def _guessed_range(values: NDArray[Any], name: str) -> ValueRange:
    found, doubt = guess_range(values, name)
    if doubt:
        warn_of_guess(doubt)
    return found


def warn_of_guess(finding: str) -> None:
    if next(_warnings) < _MOST_WARNINGS:
        log.warning("%s. Set dataset.value_range=[BLACK,WHITE] (for predict, value_range).", finding)


def with_alpha(values: NDArray[Any], has_alpha: bool, orientation: int = 1) -> Bands:
    values = values.reshape(*values.shape[:2], -1)
    return (
        Bands(values[..., :-1], values[..., -1:], orientation)
        if has_alpha
        else Bands(values, None, orientation)
    )


def read_tiff(stream: IO[bytes], is_readable_by_pillow: bool, alpha_is_band: bool) -> Bands | None:
    """None where Pillow's picture is all that there is. Grey pages of one size are bands."""
    import tifffile

    stream.seek(0)
    with tifffile.TiffFile(stream) as file:
        series = file.series[0]
        page = series.keyframe
        shape = series.shape
        axes = series.axes
        has_alpha = len(page.extrasamples) == 1 and page.extrasamples[0] != tifffile.EXTRASAMPLE.UNSPECIFIED
        has_alpha &= not alpha_is_band
        is_inverted = page.photometric == tifffile.PHOTOMETRIC.MINISWHITE
        is_colour = page.photometric == tifffile.PHOTOMETRIC.RGB
        is_grey = is_inverted or page.photometric == tifffile.PHOTOMETRIC.MINISBLACK
        if is_colour:  # Further pages are other pictures.
            shape = page.shape
            axes = page.axes
        pixels = page.imagelength * page.imagewidth
        is_plain = page.dtype in (np.uint8, bool) and math.prod(shape) // pixels - has_alpha in (
            1,
            3 * is_colour,
        )
        if is_readable_by_pillow and (is_plain or not (is_grey or is_colour)):
            return None
        if not (is_grey or is_colour):
            raise ValueError(f"it is a TIFF in the colour space {page.photometric!r}")
        if pixels > MAX_PIXELS or math.prod(shape) > 4 * MAX_PIXELS:
            raise Image.DecompressionBombError
        values = (page if is_colour else series).asarray(maxworkers=1)
        values = np.moveaxis(values, (axes.index("Y"), axes.index("X")), (0, 1))
        orientation = int(page.tags.valueof("Orientation", 1))
    if values.dtype.kind not in "uif":
        raise ValueError(f"it is a TIFF of {values.dtype} values")
    if is_inverted:
        values = -values if values.dtype.kind == "f" else ~values
    if has_alpha and values.dtype != np.uint8:  # tifffile itself calls any fourth band alpha.
        peak = values[..., -1].max()
        has_alpha = peak == 1 if values.dtype.kind == "f" else peak == np.iinfo(values.dtype).max
    return with_alpha(values, has_alpha, orientation)


def read_deep_png(content: bytes, orientation: int, alpha_is_band: bool) -> Bands:
    """Pillow would keep only the high byte of each colour."""
    import imagecodecs

    values = imagecodecs.png_decode(content)
    return with_alpha(values, values.shape[2:] in ((2,), (4,)) and not alpha_is_band, orientation)
