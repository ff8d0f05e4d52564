"""95% intervals for the difference between two rows' scores. docs/comparing.md explains the method."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray
from scipy import stats

Floats = NDArray[np.float64]
# Few seeds borrow from other rows up to this many degrees of freedom. More would trust too far that all rows
# are equally noisy.
_MOST_BORROWED_DEGREES = 6
_LEVEL_FOR_PAIRS_ALONE = 0.005  # A second chance to find a difference, so it must add few false ones.
_DEGREES_OF_A_GUESS = 1000
# A standard deviation over seeds, as a share of the error. Short runs vary most.
_NOISE_OF_ONE_STEP = 2
_LEAST_NOISE = 0.03
_MOST_NOISE = 0.2  # Of the metric's scale.


@cache
def critical_value(rows: int, degrees: int) -> float:
    """Tukey's, in standard errors. It allows for the first row's being picked as the best of that many."""
    if rows <= 2:
        return float(stats.t.ppf(0.975, degrees))
    return float(stats.studentized_range.ppf(0.95, rows, degrees)) / math.sqrt(2)


@dataclass(frozen=True)
class Scores:
    """One row's scores on one set of images."""

    by_seed: dict[str, float]
    """Sorted by seed, as `by_image` is."""
    by_image: Floats | None
    """Seeds x images, or blocks of images: values whose mean varies as the score does."""
    images: int
    held_out_ratio: float = 0.0
    """Of these images to the training images."""
    scale: float = 1.0
    """About what one image can score."""
    guessed_noise: float = 0.0
    """The variance from seed to seed, for when there is one. 0 if the seed has no effect."""

    @property
    def mean(self) -> float:
        return statistics.fmean(self.by_seed.values())


@dataclass(frozen=True)
class SeedNoise:
    """The variance of a score from seed to seed in a typical row. A median, since one row may be wild."""

    variance: float
    degrees: int

    @classmethod
    def of(cls, rows: Iterable[Sequence[float]]) -> "SeedNoise":
        rows = [row for row in rows if len(row) > 1]
        unbiased = [statistics.variance(row) * (len(row) - 1) / _chi2_median(len(row) - 1) for row in rows]
        return cls(statistics.median(unbiased or [0]), sum(len(row) - 1 for row in rows))


def guessed_noise(error: float, scale: float, steps: int) -> float:
    """A cautious variance for a score that is `error` short of perfect."""
    if not steps:
        return 0
    return min(error * max(_LEAST_NOISE, _NOISE_OF_ONE_STEP / math.sqrt(steps)), _MOST_NOISE * scale) ** 2


@cache
def _chi2_median(degrees: int) -> float:
    return float(stats.chi2.median(degrees))


def half_width(folds: Sequence[tuple[Scores, Scores]], rows: int, noise: SeedNoise) -> float | None:
    """`folds` pairs two rows' scores on each set of images. None if nothing shows how they vary."""
    one_image = _one_image(folds)
    by_image = [found for pair in folds if (found := _over_images(*pair))]
    images, unshared = (sum(found[part] for found in by_image) / len(folds) ** 2 for part in (0, 1))
    least = unshared + one_image
    of_runs = (
        _over_folds(folds, rows, least) if len(folds) > 1 else _over_seeds(*folds[0], rows, least, noise)
    )
    if len(by_image) < len(folds):
        return of_runs
    critical = critical_value(rows, sum(found[2] for found in by_image))
    of_images = critical * math.sqrt(images + one_image)
    if of_runs is None:
        return of_images
    # Seeds already vary by what each gets right by luck, and folds by their images too.
    shared = max(images - unshared, 0) if len(folds) == 1 else 0
    return max(of_images, math.hypot(of_runs, critical * math.sqrt(shared)))


def least_half_width(folds: Sequence[tuple[Scores, Scores]], rows: int) -> float:
    """What the luck of the images would leave with endless seeds. One seed cannot tell, and gives 0."""
    if any(len(scores.by_seed) == 1 and scores.guessed_noise for scores in folds[0]):
        return 0
    by_image = [found for pair in folds if (found := _over_images(*pair))]
    shared = sum(max(images - unshared, 0) for images, unshared, _ in by_image) / len(folds) ** 2
    degrees = sum(found[2] for found in by_image)
    return critical_value(rows, degrees) * math.sqrt(shared + _one_image(folds)) if by_image else 0


def _one_image(folds: Sequence[tuple[Scores, Scores]]) -> float:
    """The least variance, or a few images could prove equality."""
    return (folds[0][0].scale / sum(first.images for first, _ in folds)) ** 2


def _over_images(first: Scores, other: Scores) -> tuple[float, float, int] | None:
    """The difference's variance, the part of it that changes with the seed, and the degrees of freedom."""
    if first.by_image is None or other.by_image is None or (count := first.by_image.shape[1]) < 2:
        return None
    variance = float((other.by_image.mean(0) - first.by_image.mean(0)).var(ddof=1)) / count
    if (seeds := len(first.by_seed)) == 1 or list(first.by_seed) != list(other.by_seed):
        return variance, 0.0, count - 1
    each = other.by_image - first.by_image
    residuals = each - each.mean(0) - each.mean(1, keepdims=True) + each.mean()
    return variance, float((residuals**2).sum()) / ((seeds - 1) * (count - 1) * seeds * count), count - 1


def _over_seeds(first: Scores, other: Scores, rows: int, least: float, noise: SeedNoise) -> float | None:
    """The half-width for seeds alone. Their difference varies by `least` for certain."""
    both = [np.array(list(scores.by_seed.values())) for scores in (first, other)]
    guesses = [
        scores.guessed_noise and max(scores.guessed_noise, noise.variance) for scores in (first, other)
    ]
    if not any(guesses):
        return None
    if not (repeated := [row for row in both if len(row) > 1]):
        is_judged = first.by_image is not None and other.by_image is not None
        return critical_value(rows, _DEGREES_OF_A_GUESS) * math.sqrt(sum(guesses)) if is_judged else None
    own = unpaired = sum(
        float(row.var(ddof=1)) / len(row) if len(row) > 1 else guess and max(guess, repeated[0].var(ddof=1))
        for row, guess in zip(both, guesses, strict=True)
    )
    own_degrees = min(map(len, repeated)) - 1
    by_pairing = math.inf
    if list(first.by_seed) == list(other.by_seed):
        own = float((both[1] - both[0]).var(ddof=1)) / len(both[0])
        # Rows that move together from seed to seed, as two backends do, would lose that by borrowing.
        level = _LEVEL_FOR_PAIRS_ALONE / math.comb(max(rows, 2), 2)
        by_pairing = float(stats.t.isf(level / 2, own_degrees)) * math.sqrt(max(own, least))
    degrees = max(own_degrees, min(noise.degrees, _MOST_BORROWED_DEGREES))
    borrowed = max(unpaired, sum(noise.variance / len(row) for row in both))
    variance = (own_degrees * own + (degrees - own_degrees) * borrowed) / degrees
    return min(by_pairing, critical_value(rows, degrees) * math.sqrt(max(variance, least)))


def _over_folds(folds: Sequence[tuple[Scores, Scores]], rows: int, least: float) -> float:
    """The half-width, widened as by Nadeau and Bengio, since folds share most of their training images."""
    variance = statistics.variance(other.mean - first.mean for first, other in folds)
    variance *= 1 / len(folds) + folds[0][0].held_out_ratio
    return critical_value(rows, len(folds) - 1) * math.sqrt(max(variance, least))
