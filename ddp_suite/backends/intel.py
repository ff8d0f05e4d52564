"""Intel's two add-on packages, and oneCCL's environment."""

import importlib
import os
from dataclasses import dataclass
from types import ModuleType

import torch

from ddp_suite.errors import UserError
from ddp_suite.launch.placement import Placement
from ddp_suite.runs.environment import installed_version


@dataclass(frozen=True)
class IntelPackage:
    distribution: str
    module: str
    extra: str

    def problem(self) -> str | None:
        """Judged from metadata: importing a mismatched build ends the process, past any `except`."""
        version = installed_version(self.distribution)
        remedy = f"It needs torch 2.8 and the extra `{self.extra}`: see docs/backends.md."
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
    """Outside MPI, oneCCL must be told who is on this host. What the user exported stands."""
    if placement.under_mpi and placement.launcher != "Open MPI":  # oneCCL speaks only to MPICH's family.
        return
    for name, value in {
        "CCL_PROCESS_LAUNCHER": "none",
        "CCL_ATL_TRANSPORT": "ofi",
        "CCL_LOCAL_RANK": placement.local_rank,
        "CCL_LOCAL_SIZE": placement.local_size,
        # The bindings derive the two above from these, and else assume a single host.
        "LOCAL_RANK": placement.local_rank,
        "LOCAL_WORLD_SIZE": placement.local_size,
    }.items():
        os.environ.setdefault(name, str(value))
