"""A pass over many stored images, on all cores and with a progress bar."""

import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tqdm import tqdm

from ddp_suite.data.randomness import Indices
from ddp_suite.launch.cores import core_count

T = TypeVar("T")


def map_samples(
    function: Callable[[int], T], samples: range | Indices, verb: str, per_task: int = 1
) -> Iterator[T]:
    """In order, a few tasks at a time, so that results cannot pile up in memory."""

    def task(start: int) -> list[T]:
        return [function(int(sample)) for sample in samples[start : start + per_task]]

    threads = core_count()
    starts = range(0, len(samples), per_task)
    quiet = {} if sys.stderr.isatty() else {"mininterval": 30.0, "maxinterval": 30.0}
    with (
        ThreadPoolExecutor(threads) as pool,
        tqdm(total=len(samples), desc=verb, unit="img", delay=1, **quiet) as bar,  # type: ignore[call-overload]
    ):
        for first in range(0, len(starts), 16 * threads):
            for results in pool.map(task, starts[first : first + 16 * threads]):
                yield from results
                bar.update(len(results))
