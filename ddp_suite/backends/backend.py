"""A backend is a kind of device and a collectives library, with the settings that all of them share."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import torch
import torch.distributed as dist
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from ddp_suite.backends.collectives import Collectives, new_cpu_group
from ddp_suite.backends.cpu_tuning import keep_freed_memory
from ddp_suite.backends.devices import Cpu, Gpu, Hardware
from ddp_suite.backends.intel import IPEX
from ddp_suite.backends.runtime import Runtime
from ddp_suite.backends.shared_memory import SharedMemoryCollectives
from ddp_suite.errors import UserError, some
from ddp_suite.launch import numa
from ddp_suite.launch.address import check_init_method
from ddp_suite.launch.cores import cores_per_rank
from ddp_suite.launch.host import CannotShare
from ddp_suite.launch.placement import BY_HAND, OWN, Placement
from ddp_suite.launch.rendezvous import NO_TIMEOUT, Rendezvous
from ddp_suite.launch.world import World
from ddp_suite.runs.logs import log

Auto = Literal["auto"]
CompileMode = Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]
_MOST_LOCAL_RANKS = 1024


@dataclass(kw_only=True)
class Backend:
    name: ClassVar[str]
    hardware: ClassVar[Hardware] = Cpu()
    starts_through_mpiexec: ClassVar[bool] = False

    nproc: PositiveInt | Auto = "auto"
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    ipex: bool | Auto = "auto"
    threads: PositiveInt | Auto = "auto"
    timeout: PositiveFloat = 600
    init_method: str = "env://"
    deterministic: bool = False
    compile: bool | CompileMode = False
    checkpoint_activations: bool = False
    sync_batchnorm: bool = False
    channels_last: bool = True
    cpu_tuning: bool = True
    restarts: NonNegativeInt = 0
    reason: str | None = field(default=None, init=False)
    """Why `auto` chose this backend."""
    auto_is_fp32: bool = field(default=False, init=False)
    """Whatever the hardware has: the model gains nothing from 16 bits, or the run was in fp32 so far."""
    sums_by_host: bool = field(default=True, init=False)
    """Whether the sync lets each host add up its own ranks' gradients first."""

    def __post_init__(self) -> None:
        check_init_method(self.init_method)
        if self.nproc != "auto" and self.nproc > _MOST_LOCAL_RANKS:
            raise UserError(
                f"backend.nproc={self.nproc} is over the limit of {_MOST_LOCAL_RANKS:,} ranks on one host. "
                "For several hosts, use a launcher."
            )
        if self.sync_batchnorm and not isinstance(self.hardware, Gpu):
            raise UserError("backend.sync_batchnorm needs GPUs: torch has no SyncBatchNorm for the CPU.")
        if self.ipex is True and self.precision == "fp16":
            raise UserError("IPEX does not train in fp16. Use backend.precision=bf16 or backend.ipex=false.")

    def problems(self) -> list[str]:
        """What is missing on this host, each with its remedy."""
        found = [self.hardware.problem(), self.library_problem(), self.ipex is True and IPEX.problem()]
        return [problem for problem in found if problem]

    def library_problem(self) -> str | None:
        return None

    def prefers_ipex(self) -> bool:
        return False

    def load_library(self, placement: Placement) -> str:
        """Get the collectives library ready, and return torch's name for it."""
        return "gloo"

    def fit_precision_to(self, intensity: float) -> None:
        """Of the model: its multiplications for each value. 16 bits only slow a light one down."""
        self.auto_is_fp32 = intensity < self.hardware.least_intensity_for_16_bits

    def local_ranks(self, parent: Placement) -> int:
        """How many ranks to start when no launcher did."""
        count = self.hardware.default_ranks(parent) if self.nproc == "auto" else self.nproc
        self.hardware.check_ranks(Placement(world_size=count, local_size=count, share=parent.share))
        return count

    def collectives_for(self, placement: Placement, library: str) -> tuple[Collectives, str]:
        return Collectives(), library

    @contextmanager
    def start(self, placement: Placement, rendezvous: Rendezvous | None) -> Iterator[Runtime]:
        """`rendezvous` is None in a serial run."""
        ipex = self._uses_ipex()
        if ipex:
            IPEX.load()  # Before any device call, and before the oneCCL bindings.
        # Not `warn_only`, which would leave attention's kernel as it is.
        torch.use_deterministic_algorithms(self.deterministic)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        device = self.hardware.select(placement, self.deterministic)  # Before the group exists.
        if placement.launcher == OWN and placement.is_forked:  # A launcher does its own binding.
            numa.bind(self.hardware.nearby_cpus(device, placement))
        runtime = Runtime(World(placement), self.hardware, device, ipex=ipex)
        self._choose_numerics(runtime)
        if rendezvous:
            self._join(runtime, rendezvous)
        runtime.cores = cores_per_rank(runtime.world)
        torch.set_num_threads(self._thread_count(runtime))
        yield runtime
        # Not on failure: a group with a dead member can hang here.
        if rendezvous:
            runtime.world.all_gather(None)
            dist.destroy_process_group()

    def _join(self, runtime: Runtime, rendezvous: Rendezvous) -> None:
        placement = rendezvous.placement
        self._check_agreement(runtime, rendezvous)
        library = self.load_library(placement)
        runtime.collectives, runtime.collectives_name = self.collectives_for(placement, library)
        dist.init_process_group(
            library,
            store=rendezvous.new_store(),
            rank=placement.rank,
            world_size=placement.world_size,
            timeout=NO_TIMEOUT,
            device_id=runtime.device if library in ("nccl", "xccl") else None,
        )
        assert dist.group.WORLD
        runtime.world = World(placement, dist.group.WORLD if library == "gloo" else new_cpu_group())
        is_plain_gloo = library == "gloo" and type(runtime.collectives) is Collectives
        if self.cpu_tuning and is_plain_gloo and not runtime.is_accelerator:
            try:
                shared = SharedMemoryCollectives.of(runtime.world, self.sums_by_host)
                runtime.collectives = shared or runtime.collectives
            except CannotShare as error:
                log.warning("The ranks cannot share memory (%s), so they use gloo, which is slower.", error)

    def _check_agreement(self, runtime: Runtime, rendezvous: Rendezvous) -> None:
        """Before the group is made, which would hang or fail obscurely. Only rank 0 reads every rank's."""
        placement = rendezvous.placement
        kind = f"{self.name} in {runtime.precision}"
        ranks = rendezvous.gather(
            [kind, self.hardware.identity(runtime.device), self.hardware.visible(placement)]
        )
        if problem := rendezvous.broadcast(ranks and self._disagreement(ranks, placement.launcher)):
            raise UserError(problem)

    def _disagreement(self, ranks: list[Any], launcher: str) -> str | None:
        kinds, devices, visible = zip(*ranks, strict=True)
        if len(set(kinds)) > 1:
            return f"The hosts would use {some(sorted(set(kinds)))}. Set backend and backend.precision."
        if devices[0] and len(set(devices)) < len(devices):
            return (
                f"{len(devices)} ranks need a GPU each, but they were given {len(set(devices))}. "
                "Lower the launcher's ranks per host."
            )
        count = len(set().union(*visible))
        # torchrun and mpiexec are told a count. A batch system's or a pod's may be only its default.
        if count > len(devices) and self.nproc == "auto" and launcher in ("srun", BY_HAND):
            remedy = "--ntasks-per-node" if launcher == "srun" else "torchrun in each pod"
            return (
                f"The job has {count} GPUs but {len(devices)} ranks, so some would idle. Start a rank for "
                f"each, with {remedy}, or add backend.nproc={len(devices)} to use no more."
            )
        return None

    def _uses_ipex(self) -> bool:
        if self.ipex == "auto":
            return self.prefers_ipex() and self.precision != "fp16" and IPEX.problem() is None
        return self.ipex

    def _choose_numerics(self, runtime: Runtime) -> None:
        runtime.precision = self.precision
        if self.precision == "auto":
            fastest = self.hardware.fastest_precision(runtime.device)
            runtime.precision = "fp32" if self.auto_is_fp32 else fastest
        if self.precision == "fp16" and not self.hardware.has_float64(runtime.device):
            raise UserError("This GPU has no float64, which fp16 loss scaling needs. Use bf16 or fp32.")
        runtime.channels_last = self.channels_last
        runtime.compile = "default" if self.compile is True else self.compile or None
        runtime.checkpoint_activations = self.checkpoint_activations
        runtime.sync_batchnorm = self.sync_batchnorm
        if self.cpu_tuning and not runtime.is_accelerator:
            keep_freed_memory()
            runtime.matmul_convolutions = runtime.channels_last and not (runtime.ipex or self.compile)

    def _thread_count(self, runtime: Runtime) -> int:
        if self.threads != "auto":
            return self.threads
        exported = os.environ.get("OMP_NUM_THREADS", "")
        # torchrun and pyxis's hook export 1 unasked, along with RANK.
        is_unasked = exported == "1" and "RANK" in os.environ
        if exported.isdigit() and int(exported) > 0 and not is_unasked:
            return int(exported)
        return runtime.cores
