"""Intel's two add-on packages, and oneCCL's environment."""

import importlib
import itertools
import os
from dataclasses import dataclass
from types import ModuleType

import torch

from ddp_suite.errors import UserError
from ddp_suite.launch.cores import allowed_cpus
from ddp_suite.launch.placement import BY_HAND, OWN, Placement, mpi_world
from ddp_suite.runs.environment import installed_version
from ddp_suite.runs.logs import log

_THROUGH_MPI = {
    "CCL_PROCESS_LAUNCHER": ("pmix", "hydra"),
    "CCL_ATL_TRANSPORT": ("mpi",),
    "CCL_KVS_MODE": ("mpi", "pmix_ofi", "pmix_ofi_shm"),
}


@dataclass(frozen=True)
class IntelPackage:
    distribution: str
    module: str
    extra: str

    def problem(self) -> str | None:
        """Judged from metadata: importing a mismatched build ends the process, past any `except`."""
        version = installed_version(self.distribution)
        remedy = f"It needs torch 2.8 and the extra `{self.extra}`: see docs/install.md."
        if version is None:
            return f"{self.distribution} is not installed. {remedy}"
        if version.split(".")[:2] != torch.__version__.split(".")[:2]:
            return f"{self.distribution} {version} does not match torch {torch.__version__}. {remedy}"
        return None

    def load(self) -> ModuleType:
        try:
            return importlib.import_module(self.module)
        except (ImportError, OSError) as error:
            raise UserError(
                f"{self.distribution} is installed but does not load: {error}. "
                "Has oneAPI's setvars.sh or the cluster's module been loaded?"
            ) from error


IPEX = IntelPackage("intel-extension-for-pytorch", "intel_extension_for_pytorch", "ipex")
CCL_BINDINGS = IntelPackage("oneccl_bind_pt", "oneccl_bindings_for_pytorch", "ccl")


def prepare_oneccl(placement: Placement) -> None:
    """What the user exported stands, if it can work."""
    if not placement.under_mpi or placement.launcher == "Open MPI":  # oneCCL speaks only to MPICH's family.
        _describe_host(placement)
    if placement.on_one_host:  # Or its store and its TCP transport listen on the host's network.
        os.environ.setdefault("CCL_KVS_IFACE", "lo")
        os.environ.setdefault("FI_TCP_IFACE", "lo")
    if os.environ.get("CCL_KVS_MODE") == "mpi":
        _start_mpi(placement)
    # Intel MPI tells oneCCL the rank's CPUs. Otherwise it takes the host's last, and aborts if it may not.
    if "I_MPI_PIN_INFO" not in os.environ and os.environ.get("CCL_WORKER_AFFINITY", "auto") in ("", "auto"):
        workers = placement.local_size * int(os.environ.get("CCL_WORKER_COUNT") or 1)
        cpus = itertools.cycle(sorted(allowed_cpus(), reverse=True))
        os.environ["CCL_WORKER_AFFINITY"] = ",".join(map(str, itertools.islice(cpus, workers)))


def _start_mpi(placement: Placement) -> None:
    """In this mode oneCCL uses MPI before it starts it."""
    try:
        size = mpi_world().Get_size()
    except UserError as error:
        raise UserError(f"CCL_KVS_MODE=mpi is set. {error}") from error
    if size != placement.world_size:
        raise UserError(
            f"CCL_KVS_MODE=mpi is set, but mpi4py sees {size} of {placement.world_size} ranks. "
            "Unset it, or use the mpiexec of the MPI that mpi4py loads."
        )


def _describe_host(placement: Placement) -> None:
    place = {
        "CCL_LOCAL_RANK": str(placement.local_rank),
        "CCL_LOCAL_SIZE": str(placement.local_size),
        # The bindings derive the two above from these, and else assume a single host.
        "LOCAL_RANK": str(placement.local_rank),
        "LOCAL_WORLD_SIZE": str(placement.local_size),
    }
    if placement.is_forked or placement.launcher in (OWN, BY_HAND, "torchrun"):  # They only inherit theirs.
        os.environ.update(place)
        unfit = [name for name, values in _THROUGH_MPI.items() if os.environ.get(name) in values]
        if dropped := ", ".join(f"{name}={os.environ.pop(name)}" for name in unfit):
            log.info("MPI did not start these ranks, so oneCCL runs without %s.", dropped)
    for name, value in {"CCL_PROCESS_LAUNCHER": "none", "CCL_ATL_TRANSPORT": "ofi", **place}.items():
        os.environ.setdefault(name, value)
