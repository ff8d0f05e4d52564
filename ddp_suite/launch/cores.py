"""Dividing a host's cores among the ranks on it."""

import math
import os
import re
import socket
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # It needs torch.
    from ddp_suite.launch.world import World

CGROUP = Path("/sys/fs/cgroup")


def allowed_cpus() -> set[int]:
    """What the launcher or batch system gave this process, not what the host has."""
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def core_of(cpu: int) -> tuple[int, int]:
    """The socket, and the first hardware thread of the core."""
    topology = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology")
    try:
        siblings = re.split(r"\D", (topology / "thread_siblings_list").read_text())
        return int((topology / "physical_package_id").read_text()), int(siblings[0])
    except OSError:
        return 0, cpu


def _container_quota() -> float:
    """In cores, under cgroup v2 or v1. With no limit they say `max` and -1."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join((CGROUP / name).read_text() for name in names).split())
            if quota > 0:
                return max(1, quota // period)
    return math.inf


def socket_count() -> int:
    return len({core_of(cpu)[0] for cpu in allowed_cpus()})


def core_count() -> int:
    """Physical cores: a second hardware thread does not speed up matrix products."""
    return int(min(len(set(map(core_of, allowed_cpus()))), _container_quota()))


def cores_per_rank(world: "World") -> int:
    """A rank that its launcher bound to cores has them to itself. Others share."""
    host = socket.gethostname()
    cpus = allowed_cpus()
    neighbours = [theirs for other, theirs in world.all_gather((host, cpus)) if other == host]
    sharing = sum(bool(cpus & theirs) for theirs in neighbours)
    return max(1, int(min(core_count() / sharing, _container_quota() / len(neighbours))))
