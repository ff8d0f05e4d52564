"""Giving each of several jobs on one host its own cores and devices."""

import itertools
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ddp_suite.launch.cores import allowed_cpus, core_of

_VARIABLE = "DDP_SUITE_SHARE"


def current_share() -> tuple[int, int]:
    """This job's position among the jobs on the host, and their number."""
    position, jobs = os.environ.get(_VARIABLE, "0/1").split("/")
    return int(position), int(jobs)


@contextmanager
def share_of_host(lock_folder: Path, jobs: int) -> Iterator[None]:
    """Holds a free position. Processes started in the block inherit it."""
    if jobs == 1:
        yield
        return
    lock_folder.mkdir(parents=True, exist_ok=True)
    for position in itertools.cycle(range(jobs)):
        with suppress(Timeout):
            lock = FileLock(lock_folder / f"share-{position}.lock")
            lock.acquire(timeout=0)
            break
        time.sleep(0.01)
    cpus = sorted(allowed_cpus(), key=core_of)
    own = cpus[position * len(cpus) // jobs : (position + 1) * len(cpus) // jobs] or [
        cpus[position % len(cpus)]
    ]
    os.environ[_VARIABLE] = f"{position}/{jobs}"
    os.sched_setaffinity(0, own)
    try:
        yield
    finally:
        os.sched_setaffinity(0, cpus)
        del os.environ[_VARIABLE]
        lock.release()
