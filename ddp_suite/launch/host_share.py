"""Giving each of several jobs on one host its own cores and devices."""

import itertools
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ddp_suite.launch.cores import allowed_cpus, core_of
from ddp_suite.runs.locks import holding


@contextmanager
def share_of_host(lock_folder: Path, jobs: int) -> Iterator[tuple[int, int]]:
    """Holds a free position, as `Placement.share`. Processes started in the block inherit its cores."""
    if jobs == 1:
        yield 0, 1
        return
    lock_folder.mkdir(parents=True, exist_ok=True)
    held = ExitStack()
    for position in itertools.cycle(range(jobs)):
        with suppress(TimeoutError):
            held.enter_context(holding(lock_folder / f"share-{position}.lock", wait_seconds=0))
            break
        time.sleep(0.01)
    cpus = sorted(allowed_cpus(), key=core_of)
    own = cpus[position * len(cpus) // jobs : (position + 1) * len(cpus) // jobs] or [
        cpus[position % len(cpus)]
    ]
    os.sched_setaffinity(0, own)
    try:
        yield position, jobs
    finally:
        os.sched_setaffinity(0, cpus)
        held.close()
