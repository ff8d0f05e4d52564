"""Choosing how a data set's deep values become 256 levels, from all its training images."""

from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ddp_suite.data.bands import Bands, Curve, Levels
from ddp_suite.data.decoding import BrokenImage, open_image
from ddp_suite.data.images import StoredImages
from ddp_suite.data.threads import map_samples

Extents = NDArray[np.float64]
"""Along the last axis: the lowest value, the usual low, the usual high, and the highest. NaN if unknown."""
_NO_DATA = (-32768, -32767, -99999, -9999, -999, 32767, 65535)
_MOST_VALUES = 10_000
_KNOTS = 17
_LONGEST_GAP = 2
_LONGEST_TAIL = 0.25
"""Both in widths of an image's usual values."""
_WORTH_A_CURVE = 4


def measure_levels(images: StoredImages, band_count: int | None) -> Levels | None:
    """One range from the lowest to the highest value, unless curves give some band 4 times the levels."""

    def extents(sample: int) -> Extents | None:
        with suppress(BrokenImage), open_image(images.stored(sample), True, band_count == 4) as image:
            if isinstance(image, Bands) and image.is_deep:
                return np.array([_extent(band) for band in np.moveaxis(image.values, 2, 0)])
        return None

    found = [own for own in map_samples(extents, range(len(images)), "Measuring") if own is not None]
    if not found or np.isnan(pooled := np.concatenate(found)).all():
        return None
    black = float(np.nanmin(pooled))
    white = float(np.nanmax(pooled))
    by_band = list(np.stack(found, axis=1)) if len(set(map(len, found))) == 1 else [pooled]
    curves, shares = zip(*(_curve(band, white - black) for band in by_band), strict=True)
    if max(shares) >= _WORTH_A_CURVE:
        return tuple(curves)
    return black, white if white > black else black + 1


def _extent(values: NDArray[Any]) -> list[float]:
    """Each value counts once, so a mark for missing data is an outlier however much it covers."""
    if not (finite := values[np.isfinite(values)]).size:
        return [np.nan] * 4
    distinct = np.unique(finite[:: 1 + finite.size // _MOST_VALUES]).astype(np.float64)
    usual = distinct[~np.isin(distinct, _NO_DATA) & (abs(distinct) < 1e19)]
    skipped = 0 if len(usual) < 8 else max(2, len(usual) // 50)
    low, high = usual[[skipped, -1 - skipped]] if len(usual) else (np.nan, np.nan)
    return [float(finite.min()), low, high, float(finite.max())]


def _curve(extents: Extents, whole_range: float) -> tuple[Curve, float]:
    """Straight, but for long stretches that few images use, which are shortened. Nothing is clipped.

    Also how many times more levels it gives the band's usual values than one range for all would.
    """
    known = extents[np.isfinite(extents)]
    usual = extents[np.isfinite(extents[:, 1]), 1:3]
    if not len(usual) or not np.ptp(known):
        start = float(known.min(initial=0))
        return ((start, 0), (start + max(1, abs(start)), 255)), 0
    widths = usual[:, 1] - usual[:, 0]
    if np.median(widths) > 0:  # Then an image of one value is more likely all missing.
        usual = usual[widths > 0]
    width = np.quantile(widths[widths > 0], 0.25) if widths.any() else np.ptp(usual) or np.ptp(known)
    inner = np.quantile(usual, np.linspace(0, 1, _KNOTS), method="nearest")
    knots = np.array([known.min(), *inner, known.max()])
    longest = width * np.array([_LONGEST_TAIL, *[_LONGEST_GAP] * (_KNOTS - 1), _LONGEST_TAIL])
    lengths = np.minimum(np.diff(knots), longest)
    levels = np.array([0, *(255 * lengths.cumsum() / lengths.sum())]).round(2)
    points = dict(zip(knots.tolist(), levels.tolist(), strict=True))
    return tuple(points.items()), whole_range / float(lengths.sum())
