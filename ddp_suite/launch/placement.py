"""Reading a process's rank from whichever launcher started it."""

import importlib.util
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ddp_suite.errors import UserError, install_hint

OWN = "ddp-suite"
BY_HAND = "a script"
"""Or a Kubernetes operator: whatever has set RANK and WORLD_SIZE with no launcher behind it."""

# Variables for rank, world size, local rank and local size. Launchers nest, so the innermost is first.
_TORCHRUN = {"torchrun": ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")}
_MPI = {
    name: tuple(f"{prefix}_COMM_WORLD_{part}" for part in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
    for name, prefix in (("Open MPI", "OMPI"), ("MVAPICH", "MV2"))
} | {
    "PALS": ("PALS_RANKID", "PMI_SIZE", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"),
    "MPICH or Intel MPI": ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
}
_SUBMITIT = {
    "submitit": tuple(f"SUBMITIT_LOCAL_{part}" for part in ("GLOBALID", "NTASKS", "LOCALID", "NTASKS"))
}
_SLURM = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE")
_LAUNCHERS: dict[str, tuple[str, ...]] = _TORCHRUN | _MPI | _SUBMITIT | {"srun": _SLURM}
_FIRST_RESERVED_SLURM_STEP = 0xFFFFFFF0  # The batch, extern and interactive steps.


@dataclass(frozen=True)
class Placement:
    launcher: str = OWN
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1
    share: tuple[int, int] = (0, 1)
    """This job's position among those that run side by side on the host, and their number."""
    is_forked: bool = False
    """By a process of ours, which watches it and passes signals on."""
    is_counted: bool = True
    """False if the launcher did not give the local size. The ranks then count it when they meet."""

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    @property
    def under_mpi(self) -> bool:
        return self.launcher in _MPI and not self.is_forked

    @property
    def on_one_host(self) -> bool:
        return self.local_size == self.world_size


def detect(environment: Mapping[str, str] = os.environ) -> Placement | None:
    """None if no launcher made this process one of its ranks."""
    found = [name for name, names in _LAUNCHERS.items() if _started_by(name, names, environment)]
    if not found:
        return None
    launcher, *outer = found
    names = _LAUNCHERS[launcher]
    if launcher == "torchrun" and "LOCAL_WORLD_SIZE" not in environment:
        # Not torchrun, but a wrapper script or pyxis's hook. A launcher of as many ranks knows more.
        size = environment["WORLD_SIZE"]
        launcher = next((name for name in outer if environment.get(_LAUNCHERS[name][1]) == size), BY_HAND)
        theirs = _LAUNCHERS.get(launcher, names)
        names = "RANK", "WORLD_SIZE", "LOCAL_RANK" if "LOCAL_RANK" in environment else theirs[2], theirs[3]
    placement = _read(launcher, names, environment)
    # A batch system's only task is a place to start ranks from, as in `srun --pty bash`.
    # So is a Kubeflow job's only pod, which has a rank but no local rank.
    is_pod = launcher == BY_HAND and "LOCAL_RANK" not in environment
    is_only_task = (is_pod or launcher in ("srun", "submitit")) and placement.world_size == 1
    return None if is_only_task else placement


def is_leader() -> bool:
    """Whether this process speaks for the job: it is rank 0, or no launcher started it."""
    return (detect() or Placement()).is_leader


def _started_by(launcher: str, names: tuple[str, ...], environment: Mapping[str, str]) -> bool:
    rank, world_size, local_rank, _ = names
    if rank not in environment:
        return False
    if launcher == "PALS":  # Slurm's plugin for Cray sets its variables too, and names the step in them.
        step = f"{environment.get('SLURM_JOB_ID')}.{environment.get('SLURM_STEP_ID')}"
        return environment.get("PALS_APID") != step
    if launcher == "MPICH or Intel MPI" and local_rank not in environment and _SLURM[1] in environment:
        return False  # `srun --mpi=pmi2` sets PMI_RANK too.
    if launcher == "srun" and int(environment.get("SLURM_STEP_ID", 0)) >= _FIRST_RESERVED_SLURM_STEP:
        return False
    return world_size in environment


def _read(launcher: str, names: tuple[str, ...], environment: Mapping[str, str]) -> Placement:
    def number(name: str, default: int = 0) -> int:
        try:
            return int(environment.get(name, default))
        except ValueError:
            raise UserError(f"{name}={environment[name]!r} is not a number. Fix or unset it.") from None

    rank = number(names[0])
    local_rank = number(names[2])
    world_size = number(names[1]) if names[1] in environment else mpi_world().Get_size()
    if launcher == "srun":
        local_size = _tasks_by_node(environment.get(names[3], str(world_size)))[number("SLURM_NODEID")]
    else:
        local_size = number(names[3], 1)
    if not 0 <= rank < world_size:
        raise UserError(f"{names[0]}={rank} does not fit {names[1]}={world_size}. Fix or unset them.")
    is_counted = launcher == "srun" or names[3] in environment
    return Placement(launcher, rank, world_size, local_rank, local_size, is_counted=is_counted)


def _tasks_by_node(text: str) -> list[int]:
    """Slurm writes 4, 4, 2 as `4(x2),2`."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    return [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]


def has_mpi4py() -> bool:
    return importlib.util.find_spec("mpi4py") is not None


def has_started_mpi(placement: Placement) -> bool:
    """In this process, or in the one that it was forked from."""
    return placement.launcher in _MPI and "mpi4py.MPI" in sys.modules


def mpi_world() -> Any:
    """MPI's world communicator. The first call initialises MPI."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        cause = str(error).splitlines()[0]
        raise UserError(f"This needs mpi4py and an MPI library ({cause}). {install_hint('mpi')}") from error
    return MPI.COMM_WORLD
