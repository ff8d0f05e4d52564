"""The backends, and the choice among them."""

import os
from dataclasses import dataclass
from typing import Any, Literal

import torch.distributed as dist

from ddp_suite.backends.backend import Backend
from ddp_suite.backends.collectives import Collectives, MpiCollectives
from ddp_suite.backends.devices import Cuda, Xpu
from ddp_suite.backends.intel import CCL_BINDINGS, prepare_oneccl
from ddp_suite.checking import checked_arguments
from ddp_suite.errors import UserError, install_hint
from ddp_suite.launch.local import find_mpiexec
from ddp_suite.launch.placement import Placement, detect, has_mpi4py


class CpuGloo(Backend):
    name = "cpu_gloo"


class CpuMpi(Backend):
    name = "cpu_mpi"
    starts_through_mpiexec = True

    def library_problem(self) -> str | None:
        get_mpi = "Load your cluster's MPI, or run `pip install mpich`."
        if not has_mpi4py():
            return f"mpi4py is not installed. {install_hint('mpi')}"
        if detect() is None and find_mpiexec() is None:
            return f"There is no mpiexec on PATH. {get_mpi}"
        return None

    def load_library(self, placement: Placement) -> str:
        if placement.is_forked:
            raise UserError(
                f"MPI cannot restart ranks that {placement.launcher} has started. For backend.restarts, "
                "use backend=cpu_gloo, or start backend=cpu_mpi with no launcher."
            )
        return super().load_library(placement)

    def collectives_for(self, placement: Placement, library: str) -> tuple[Collectives, str]:
        return MpiCollectives(placement), "mpi"


class CpuCcl(Backend):
    name = "cpu_ccl"

    def prefers_ipex(self) -> bool:
        return True

    def library_problem(self) -> str | None:
        return CCL_BINDINGS.problem()

    def load_library(self, placement: Placement) -> str:
        prepare_oneccl(placement)
        CCL_BINDINGS.load()  # Importing them registers `ccl` with torch.
        return "ccl"


@dataclass(kw_only=True)
class XpuCcl(CpuCcl):
    name = "xpu_ccl"
    hardware = Xpu()

    collectives: Literal["auto", "xccl", "ccl"] = "auto"

    def _uses_xccl(self) -> bool:
        return self.collectives == "xccl" or (self.collectives == "auto" and dist.is_xccl_available())

    def prefers_ipex(self) -> bool:
        """A torch with xccl has IPEX's kernels, and IPEX would only sum gradients in bf16 and unfuse SGD."""
        return not self._uses_xccl()

    def library_problem(self) -> str | None:
        if self._uses_xccl():
            return None if dist.is_xccl_available() else "This torch has no xccl; XPU builds from 2.8 do."
        if self.nproc == 1 or not (problem := super().library_problem()):
            return None
        return problem if self.collectives == "ccl" else f"This torch has no xccl, and {problem}"

    def load_library(self, placement: Placement) -> str:
        if not self._uses_xccl():
            return super().load_library(placement)
        prepare_oneccl(placement)
        return "xccl"


class CudaNccl(Backend):
    name = "cuda_nccl"
    hardware = Cuda()

    def library_problem(self) -> str | None:
        return None if dist.is_nccl_available() else "This torch has no NCCL; CUDA builds for Linux do."

    def load_library(self, placement: Placement) -> str:
        if placement.on_one_host:  # NCCL would listen on any interface but that.
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        return "nccl"


BACKENDS = (CudaNccl, XpuCcl, CpuGloo, CpuMpi, CpuCcl)


def auto(**settings: Any) -> Backend:
    """GPUs if they work, and else the CPU backend that needs nothing installed."""
    settings = checked_arguments("backend", Backend, settings)
    passed_over = []
    for candidate in (CudaNccl, XpuCcl):
        problem = candidate.hardware.problem() or candidate().library_problem()
        if not problem:
            chosen: Backend = candidate(**settings)
            break
        passed_over.append(f"{candidate.name}: {problem.split('. ')[0]}")
    else:
        chosen = CpuGloo(**settings)
    chosen.reason = "; ".join(passed_over) or "the first choice"
    return chosen


def require_working(backend: Backend) -> None:
    """A backend never falls back to another."""
    if problems := backend.problems():
        working = ", ".join(f"backend={other.name}" for other in BACKENDS if not other().problems())
        listed = "".join(f"\n  - {problem}" for problem in problems)
        raise UserError(f"backend={backend.name} cannot run here:{listed}\nWhat works here: {working}.")
