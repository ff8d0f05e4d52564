"""Judging each row against the first."""

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass, replace
from enum import Enum
from typing import Literal

import numpy as np

from ddp_suite.data.randomness import Indices
from ddp_suite.reports.intervals import Floats, Scores, SeedNoise, guessed_noise, half_width, least_half_width
from ddp_suite.reports.predictions import Predictions, read_groups
from ddp_suite.reports.rows import Row, RunSummary
from ddp_suite.reports.scores import FROM_0_TO_1

_SEEDS_AFTER_ONE = 5
_MOST_SEEDS = 20


class Limit(Enum):
    """Why a verdict is missing, or rests on less than it could."""

    OTHER_DATA = "no verdict, since the data or the folds are not those of #1"
    NO_SPREAD = (
        "no verdict, since {figure} cannot be had image by image from predictions.csv. Two seeds give one"
    )
    DIVERGED = "worse whatever the score, since a run diverged"
    ONE_SEED = "there is one seed, so the interval allows for a cautious guess at seed noise"
    NO_IMAGES = (
        "the interval leaves out the luck of the images, "
        "since {figure} cannot be had image by image from predictions.csv"
    )


@dataclass(frozen=True)
class Verdict:
    word: Literal["best", "identical", "tied", "undecided", "worse"] | None = None
    difference: float | None = None
    """This row's score less the first's."""
    half_width: float = 0.0
    twin: int | None = None
    """The number of an earlier row that has the same weights."""
    limit: Limit | None = None
    bounds: tuple[float, float] = (-math.inf, math.inf)
    """What the difference can be at all, beside the first row's score."""
    seeds_needed: int | None = None
    """About how many would decide it, if seeds can."""

    @property
    def is_among_the_best(self) -> bool:
        return self.word in ("best", "identical", "tied")

    @property
    def interval(self) -> tuple[float, float] | None:
        if self.difference is None:
            return None
        low, high = self.bounds
        return max(self.difference - self.half_width, low), min(self.difference + self.half_width, high)


def judge(rows: list[Row], figure: str, margin: float) -> list[Verdict]:
    """`rows` are ranked by `figure`, such as `val_accuracy`, and those that lack it come last."""
    scored = [row for row in rows if row.scored(figure)]
    if not scored:
        return [Verdict() for _ in rows]
    twins = _twins(scored, figure)
    if figure.startswith("test_"):  # A choice by the test set would flatter its score.
        return [Verdict(twin=twin) for twin in _twins(rows, figure)]
    data = scored[0].data(figure)
    rivals = [row for row, twin in zip(scored, twins, strict=True) if not twin and row.data(figure) == data]
    seeds = [_by_seed(runs, figure) for row in rivals for runs in _by_data(row, figure).values()]
    noise = SeedNoise.of(list(scores.values()) for scores in seeds)
    groups = _groups(rivals, figure) if len(rivals) > 1 else {}
    first = _scores(scored[0], figure, groups) if len(rivals) > 1 else []
    verdicts = list[Verdict]()
    for row, twin in zip(scored[1:], twins[1:], strict=True):
        if row.data(figure) != data:
            verdicts.append(Verdict(twin=twin, limit=Limit.OTHER_DATA))
        elif row.has_diverged and not scored[0].has_diverged:
            verdicts.append(Verdict("worse", twin=twin, limit=Limit.DIVERGED))
        elif twin == 1:
            verdicts.append(Verdict("identical", 0.0))
        else:
            folds = list(zip(first, _scores(row, figure, groups), strict=True))
            verdict = _compare(folds, len(rivals), noise, margin)
            verdicts.append(replace(verdict, twin=twin, bounds=_bounds(scored[0], figure)))
    is_best = not verdicts or any(verdict.word for verdict in verdicts)
    return [Verdict("best" if is_best else None), *verdicts, *(Verdict() for _ in rows[len(scored) :])]


def _compare(folds: list[tuple[Scores, Scores]], rows: int, noise: SeedNoise, margin: float) -> Verdict:
    if (width := half_width(folds, rows, noise)) is None:
        return Verdict(limit=Limit.NO_SPREAD)
    difference = statistics.fmean(other.mean - first.mean for first, other in folds)
    seeds = min((len(scores.by_seed) for scores in folds[0] if scores.guessed_noise), default=0)
    limit = None
    if len(folds) == 1 and any(scores.by_image is None for scores in folds[0]):
        limit = Limit.NO_IMAGES
    elif len(folds) == 1 and seeds == 1:
        limit = Limit.ONE_SEED
    gap = abs(difference)
    if gap + width <= margin:
        return Verdict("tied", difference, width, limit=limit)
    if gap > width:
        return Verdict("worse", difference, width, limit=limit)
    needed = _seeds_needed(seeds, width, least_half_width(folds, rows), max(gap, margin - gap))
    return Verdict("undecided", difference, width, limit=limit, seeds_needed=needed)


def _seeds_needed(seeds: int, width: float, least: float, enough: float) -> int | None:
    """To narrow the interval from `width` to `enough`. Seeds leave `least` of it."""
    if not seeds or (seeds > 2 and least >= enough):
        return None
    if seeds <= 2:  # Their noise is hardly known.
        return _SEEDS_AFTER_ONE
    needed = math.ceil(seeds * (width**2 - least**2) / (enough**2 - least**2))
    return max(min(needed, _MOST_SEEDS), seeds + 2)


def _bounds(first: Row, figure: str) -> tuple[float, float]:
    mean = first.mean(figure) or 0
    if figure.endswith(FROM_0_TO_1):
        return -mean, 1 - mean
    return -mean if figure.endswith("_loss") and mean >= 0 else -math.inf, math.inf


def _twins(rows: list[Row], figure: str) -> list[int | None]:
    """The same weights can still score otherwise, as with mirrored images, and are then no twins."""
    numbers: dict[object, int] = {}
    twins: list[int | None] = []
    for number, row in enumerate(rows, 1):
        hashes = frozenset(run.result.get("weights_hash") for run in row.scored(figure))
        first = (
            number if None in hashes or not hashes else numbers.setdefault((hashes, row.data(figure)), number)
        )
        is_alike = math.isclose(row.mean(figure) or 0, rows[first - 1].mean(figure) or 0, rel_tol=1e-6)
        twins.append(first if first < number and is_alike else None)
    return twins


def _by_data(row: Row, figure: str) -> dict[str, list[RunSummary]]:
    runs = defaultdict(list)
    for run in row.scored(figure):
        runs[run.data].append(run)
    return dict(sorted(runs.items()))


def _repeats(runs: list[RunSummary]) -> dict[str, list[RunSummary]]:
    """By seed. A run that was made twice is no more evidence than one."""
    repeats = defaultdict(list)
    for run in runs:
        repeats[run.settings["seed"]].append(run)
    return dict(sorted(repeats.items()))


def _by_seed(runs: list[RunSummary], figure: str) -> dict[str, float]:
    return {seed: Row({}, own).mean(figure) or 0 for seed, own in _repeats(runs).items()}


def _groups(rows: list[Row], figure: str) -> dict[str, Indices]:
    """By data, from any run that has them. An earlier release's has none, and all must be paired alike."""
    found = {}
    for run in (run for row in rows for run in row.scored(figure)):
        if (
            run.data not in found
            and (groups := read_groups(run.folder, figure.partition("_")[0])) is not None
        ):
            found[run.data] = groups
    return found


def _by_image(runs: list[RunSummary], figure: str, groups: Indices | None) -> Floats | None:
    split, _, metric = figure.partition("_")
    by_seed = []
    for repeats in _repeats(runs).values():
        own = []
        for run in repeats:
            predictions = Predictions.read(run.folder, split)
            predictions = predictions and replace(predictions, groups=groups)
            if not predictions or (values := predictions.by_image(metric, run.figures[figure] or 0)) is None:
                return None
            own.append(values)
        by_seed.append(np.mean(own, axis=0))
    return np.stack(by_seed)


def _scores(row: Row, figure: str, groups: dict[str, Indices]) -> list[Scores]:
    found = []
    for runs in _by_data(row, figure).values():
        counts = runs[0].result["image_counts"]
        images = counts[figure.partition("_")[0]]
        by_seed = _by_seed(runs, figure)
        is_bounded = figure.endswith(FROM_0_TO_1)
        scale = 1.0 if is_bounded else max(map(abs, by_seed.values()))
        # A perfect score is still an image away from a mistake.
        error = max(1 - statistics.fmean(by_seed.values()) if is_bounded else scale, (scale or 1) / images)
        noise = guessed_noise(error, scale or 1, max(run.result["steps"] for run in runs))
        by_image = _by_image(runs, figure, groups.get(runs[0].data))
        found.append(Scores(by_seed, by_image, images, images / counts["train"], scale, noise))
    return found
