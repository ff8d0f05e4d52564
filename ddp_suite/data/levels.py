"""Choosing how a data set's deep values become 256 levels, from all its training images."""

from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ddp_suite.data.bands import Bands, Curve, Levels, are_curves
from ddp_suite.data.decoding import BrokenImage, open_image
from ddp_suite.data.images import StoredImages
from ddp_suite.data.threads import map_samples

Extents = NDArray[np.float64]
"""Along the last axis: the two lowest values, the usual low and high, and the two highest. NaN if unknown."""
_NO_DATA = (-32768, -32767, -99999, -9999, -999, 32767, 65535)
_MOST_VALUES = 10_000
_TAIL = np.array([0, 0.005, 0.01, 0.02, 0.04])
_QUANTILES = np.unique([*_TAIL, *np.linspace(0, 1, 17), *(1 - _TAIL)])
_WIDEST_GAPS = 4
_LONGEST_GAP = 2
_LONGEST_RARE_GAP = 0.25
_LONGEST_TAIL = 1
"""All three in widths of an image's usual values."""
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
        return [np.nan] * 6
    distinct = np.unique(finite[:: 1 + finite.size // _MOST_VALUES]).astype(np.float64)
    usual = distinct[~np.isin(distinct, _NO_DATA) & (abs(distinct) < 1e19)]
    for _ in range(2):  # Marks at either end, among too few values for a percentile.
        usual = usual[1:] if len(usual) > 2 and usual[1] - usual[0] > 8 * np.ptp(usual[1:]) else usual
        usual = usual[:-1] if len(usual) > 2 and usual[-1] - usual[-2] > 8 * np.ptp(usual[:-1]) else usual
    skipped = 0 if len(usual) < 8 else max(2, len(usual) // 50)
    low = usual[skipped] if len(usual) else np.nan
    high = usual[-1 - skipped] if len(usual) else np.nan
    lowest = finite.min()
    highest = finite.max()
    next_lowest = finite.min(where=finite > lowest, initial=highest)
    next_highest = finite.max(where=finite < highest, initial=lowest)
    return list(map(float, (lowest, next_lowest, low, high, next_highest, highest)))


def _curve(extents: Extents, whole_range: float) -> tuple[Curve, float]:
    """Straight, but for long stretches that few images use, which are shortened. Nothing is clipped.

    Also how many times more levels it gives the band's usual values than one range for all would.
    """
    known = extents[np.isfinite(extents)]
    usual = extents[np.isfinite(extents[:, 2]), 2:4]
    if not len(usual) or not np.ptp(known):
        start = float(known.min(initial=0))
        return ((start, 0), (start + max(1, abs(start)), 255)), 0
    widths = usual[:, 1] - usual[:, 0]
    if np.median(widths) > 0:  # Then an image of one value is more likely all missing.
        usual = usual[widths > 0]
    width = np.quantile(widths[widths > 0], 0.25) if widths.any() else np.ptp(usual) or np.ptp(known)
    inner, shares = _inner_knots(usual)
    longest = width * np.maximum(np.minimum(16 * shares, 1) * _LONGEST_GAP, _LONGEST_RARE_GAP)
    below = np.append(_outer_knots(known[known < inner[0]]), inner[0])
    above = np.insert(_outer_knots(known[known > inner[-1]]), 0, inner[-1])
    knots = np.concatenate([below[:-1], inner, above[1:]])
    lengths = np.concatenate([_tail(below, width), np.minimum(np.diff(inner), longest), _tail(above, width)])
    levels = np.array([0, *(255 * lengths.cumsum() / lengths.sum())]).round(2)
    points = dict(zip(knots.tolist(), levels.tolist(), strict=True))
    return tuple(points.items()), whole_range / float(lengths.sum())


def _inner_knots(usual: Extents) -> tuple[Extents, Extents]:
    """At quantiles, and beside the widest gaps. Also the share of the images that reach between each two."""
    ordered = np.sort(usual, axis=None)
    gaps = np.argsort(np.diff(ordered), kind="stable")[-_WIDEST_GAPS:]
    quantiles = (_QUANTILES * (len(ordered) - 1)).round().astype(np.int64)
    knots = ordered[np.unique([*quantiles, *gaps, *(gaps + 1)])]
    lows, highs = np.sort(usual, axis=0).T
    reaching = np.searchsorted(lows, knots[1:]) - np.searchsorted(highs, knots[:-1], side="right")
    return knots, reaching.clip(min=0) / len(usual)


def _outer_knots(extremes: Extents) -> Extents:
    """So that a small bright spot keeps its own levels beside a mark."""
    return np.unique(np.quantile(extremes, _QUANTILES, method="nearest")) if len(extremes) else extremes


def _tail(knots: Extents, width: float) -> Extents:
    lengths = np.minimum(np.diff(knots), _LONGEST_RARE_GAP * width)
    return np.asarray(lengths / max(1, lengths.sum() / (_LONGEST_TAIL * width)))


def wider(of_weights: Levels | None, measured: Levels | None) -> Levels | None:
    """The weights', unless they would clip the new data by over a tenth of their span."""
    if not (of_weights and measured):
        return of_weights or measured
    low, high = _span(of_weights)
    new_low, new_high = _span(measured)
    return measured if max(low - new_low, new_high - high) > (high - low) / 10 else of_weights


def _span(levels: Levels) -> list[float]:
    ends = np.array([[curve[0][0], curve[-1][0]] for curve in levels] if are_curves(levels) else levels)
    return [float(ends.min()), float(ends.max())]
