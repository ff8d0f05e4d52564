"""How much of the host's memory a rank may take."""

import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from ddp_suite.launch import cores

OWN_CGROUPS = Path("/proc/self/cgroup")
# By controller: where it is mounted, the file with its limit, and the statistic of what cannot be evicted.
_CGROUPS = {"": ("", "memory.max", "anon"), "memory": ("memory", "memory.limit_in_bytes", "total_rss")}


def free_host_memory(ranks: int) -> int:
    """An equal share of what the host, Slurm and any container leave, and at most what `ulimit -v` does."""
    shared = min([psutil.virtual_memory().available, *_left_by_cgroups()]) // ranks
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    return (
        shared if limit == resource.RLIM_INFINITY else min(shared, limit - psutil.Process().memory_info().vms)
    )


def _left_by_cgroups() -> Iterator[int]:
    """Under cgroup v2 and v1. Slurm sets its limit on a parent of the task's."""
    for line in OWN_CGROUPS.read_text().splitlines():
        _, controller, own = line.split(":", 2)
        if controller in _CGROUPS:
            mount, limit, used = _CGROUPS[controller]
            for group in (Path(own), *Path(own).parents):
                folder = cores.CGROUP / mount / group.relative_to("/")
                with suppress(OSError, ValueError, KeyError):  # With no limit it says `max`.
                    statistics = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                    yield int((folder / limit).read_text()) - int(statistics[used])
