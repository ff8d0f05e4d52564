"""Judging each row against the first."""

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass
from enum import Enum
from typing import Literal

import numpy as np

from ddp_suite.reports.intervals import Floats, Scores, SeedNoise, half_width
from ddp_suite.reports.predictions import Predictions
from ddp_suite.reports.rows import Row, RunSummary

_FROM_0_TO_1 = ("accuracy", "_macro_f1", "_auc", "_map")


class Limit(Enum):
    """Why a verdict is missing, or rests on less than it could."""

    OTHER_DATA = "no verdict, since the data or the folds are not those of #1"
    NO_SPREAD = (
        "no verdict, since {figure} cannot be had image by image from predictions.csv. Two seeds give one"
    )
    ONE_SEED = "the interval leaves out seed noise, since there is one seed. Add seed=1,2,3 to a sweep"
    TWO_SEEDS = "two seeds leave a wide interval, and more may break the tie"
    NO_IMAGES = (
        "the interval leaves out the luck of the images, "
        "since {figure} cannot be had image by image from predictions.csv"
    )


@dataclass(frozen=True)
class Verdict:
    word: Literal["best", "identical", "tied", "worse"] | None = None
    difference: float | None = None
    """This row's score less the first's."""
    half_width: float = 0.0
    twin: int | None = None
    """The number of an earlier row that has the same weights."""
    limit: Limit | None = None

    @property
    def is_among_the_best(self) -> bool:
        return self.word in ("best", "identical", "tied")

    @property
    def interval(self) -> tuple[float, float] | None:
        if self.difference is None:
            return None
        return self.difference - self.half_width, self.difference + self.half_width


def judge(rows: list[Row], figure: str) -> list[Verdict]:
    """`rows` are ranked by `figure`, such as `val_accuracy`, and those that lack it come last."""
    scored = [row for row in rows if row.scored(figure)]
    if not scored:
        return [Verdict() for _ in rows]
    twins = _twins(scored, figure)
    data = scored[0].data(figure)
    rivals = [row for row, twin in zip(scored, twins, strict=True) if not twin and row.data(figure) == data]
    seeds = [_by_seed(runs, figure) for row in rivals for runs in _by_data(row, figure).values()]
    noise = SeedNoise.of(list(scores.values()) for scores in seeds)
    first = _scores(scored[0], figure) if len(rivals) > 1 else []
    verdicts = list[Verdict]()
    for row, twin in zip(scored[1:], twins[1:], strict=True):
        if row.data(figure) != data:
            verdicts.append(Verdict(twin=twin, limit=Limit.OTHER_DATA))
        elif twin == 1:
            verdicts.append(Verdict("identical", 0.0))
        else:
            folds = list(zip(first, _scores(row, figure), strict=True))
            verdicts.append(_compare(folds, len(rivals), noise, twin))
    is_best = not verdicts or any(verdict.word for verdict in verdicts)
    return [Verdict("best" if is_best else None), *verdicts, *(Verdict() for _ in rows[len(scored) :])]


def _compare(folds: list[tuple[Scores, Scores]], rows: int, noise: SeedNoise, twin: int | None) -> Verdict:
    if (width := half_width(folds, rows, noise)) is None:
        return Verdict(twin=twin, limit=Limit.NO_SPREAD)
    difference = statistics.fmean(other.mean - first.mean for first, other in folds)
    limit = None
    is_worse = abs(difference) > width
    seeds = max(len(scores.by_seed) for scores in folds[0])
    if len(folds) == 1 and any(scores.by_image is None for scores in folds[0]):
        limit = Limit.NO_IMAGES
    elif len(folds) == 1 and seeds == 1:
        limit = Limit.ONE_SEED
    elif len(folds) == 1 and seeds == 2 and not is_worse:
        limit = Limit.TWO_SEEDS
    return Verdict("worse" if is_worse else "tied", difference, width, twin, limit)


def _twins(rows: list[Row], figure: str) -> list[int | None]:
    """The same weights can still score otherwise, as with mirrored images, and are then no twins."""
    numbers: dict[object, int] = {}
    twins: list[int | None] = []
    for number, row in enumerate(rows, 1):
        hashes = frozenset(run.result.get("weights_hash") for run in row.scored(figure))
        first = number if None in hashes else numbers.setdefault((hashes, row.data(figure)), number)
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


def _by_image(runs: list[RunSummary], figure: str) -> Floats | None:
    split, _, metric = figure.partition("_")
    by_seed = []
    for repeats in _repeats(runs).values():
        own = []
        for run in repeats:
            predictions = Predictions.read(run.folder, split)
            if not predictions or (values := predictions.by_image(metric, run.figures[figure] or 0)) is None:
                return None
            own.append(values)
        by_seed.append(np.mean(own, axis=0))
    return np.stack(by_seed)


def _scores(row: Row, figure: str) -> list[Scores]:
    found = []
    for runs in _by_data(row, figure).values():
        counts = runs[0].result["image_counts"]
        images = counts[figure.partition("_")[0]]
        by_seed = _by_seed(runs, figure)
        scale = 1.0 if figure.endswith(_FROM_0_TO_1) else max(map(abs, by_seed.values()))
        found.append(Scores(by_seed, _by_image(runs, figure), images, images / counts["train"], scale))
    return found
