"""The settings that a command line's sweeps stand for: the whole grid, or draws from it."""

import itertools
import math
import random
from collections.abc import Callable, Iterator

from hydra.core.override_parser.types import IntervalSweep, Override

from ddp_suite.errors import UserError
from ddp_suite.jobs.config.arguments import text_of

MOST_JOBS = 100_000
_MOST_DRAWINGS = 100
_TRIALS = "hydra.sweeper.n_trials=27"

Setting = tuple[str, ...]
"""An override for each swept key."""


def values_of(sweep: Override) -> list[str]:
    """As overrides."""
    if not sweep.is_discrete_sweep():
        raise UserError(f"{text_of(sweep)} needs a list of values.")
    values = list(itertools.islice(sweep.sweep_string_iterator(), MOST_JOBS + 1))
    if not 0 < len(values) <= MOST_JOBS:
        raise UserError(f"{text_of(sweep)} must have from 1 to {MOST_JOBS:,} values.")
    return [f"{sweep.get_key_element()}={value}" for value in dict.fromkeys(values)]


def settings_of(sweeps: list[Override], trials: int | None, seed: int) -> list[Setting]:
    if intervals := [sweep for sweep in sweeps if sweep.is_interval_sweep()]:
        if not trials:
            raise UserError(f"Say how many settings to draw from {text_of(intervals[0])}: {_TRIALS}.")
        return _drawn(sweeps, trials, seed)
    axes = list(map(values_of, sweeps))
    size = math.prod(map(len, axes))
    if trials and trials < size:
        return _drawn(sweeps, trials, seed)
    if size > MOST_JOBS:
        raise UserError(f"This grid has {size:,} settings, over the limit of {MOST_JOBS:,}. Add {_TRIALS}.")
    return list(itertools.product(*axes))


def _drawn(sweeps: list[Override], trials: int, seed: int) -> list[Setting]:
    """No two alike, so there are fewer if the ranges hold no more."""
    axes = list(map(_axis, sweeps))
    generator = random.Random(seed)
    found: dict[Setting, None] = {}
    for _ in range(_MOST_DRAWINGS):
        for places in _latin_hypercube(trials, len(axes), generator):
            found[tuple(axis(place) for axis, place in zip(axes, places, strict=True))] = None
            if len(found) == trials:
                return list(found)
    return list(found)


def _latin_hypercube(points: int, axes: int, generator: random.Random) -> Iterator[tuple[float, ...]]:
    """Each axis has a point in every one of its equal parts."""
    parts = [generator.sample(range(points), points) for _ in range(axes)]
    return zip(*([(part + generator.random()) / points for part in own] for own in parts), strict=True)


def _axis(sweep: Override) -> Callable[[float], str]:
    """From a place between 0 and 1 to an override."""
    interval = sweep.value()
    if not isinstance(interval, IntervalSweep):
        values = values_of(sweep)
        return lambda place: values[int(place * len(values))]
    low = interval.start or 0
    high = interval.end or 0
    is_log = "log" in interval.tags
    if not (low < high and math.isfinite(high - low)) or (is_log and low <= 0):
        raise UserError(f"{text_of(sweep)} must go from a low number to a higher one, above 0 if it is log.")

    def at(place: float) -> str:
        top = high + 1 if isinstance(high, int) else high
        value = low * (top / low) ** place if is_log else low + (top - low) * place
        # To a hundredth of the interval or finer, so that the winner can be typed.
        digits = 2 - math.floor(math.log10(min(high - low, value if is_log else math.inf)))
        short = math.floor(value) if isinstance(high, int) else round(value, digits)
        return f"{sweep.get_key_element()}={min(max(short, low), high)}"

    return at
