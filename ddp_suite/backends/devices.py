"""What differs between kinds of device. All calls into torch.cuda and torch.xpu are here."""

import os
import re
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import torch

from ddp_suite.errors import UserError
from ddp_suite.launch import cores, numa
from ddp_suite.launch.host_memory import free_host_memory
from ddp_suite.launch.placement import BY_HAND, OWN, Placement, has_started_mpi
from ddp_suite.runs.environment import processor_name


class Hardware:
    """The defaults suit a device that needs no setting up."""

    least_intensity_for_16_bits = 0
    """In multiplications for each value that a model's layers give."""
    activation_overhead = 1
    """What activations take, over their own size."""

    @property
    def multiplies_in_tf32(self) -> bool:
        return False

    @property
    def autotunes(self) -> bool:
        """Whether the first pass of each shape tries kernels, with workspaces that no later one needs."""
        return False

    def problem(self) -> str | None:
        return None

    def default_ranks(self, placement: Placement) -> int:
        raise NotImplementedError

    def check_ranks(self, placement: Placement) -> None:
        """Refuses more ranks than the host has room for."""

    def select(self, placement: Placement, deterministic: bool) -> torch.device:
        raise NotImplementedError

    def name(self, device: torch.device) -> str:
        raise NotImplementedError

    def identity(self, device: torch.device) -> str | None:
        """Equal for two ranks that got the same device, if that is a fault."""
        return None

    def visible(self, placement: Placement) -> list[str | None]:
        """The identities of all that this rank could use."""
        return []

    def has_native_bf16(self, device: torch.device) -> bool:
        raise NotImplementedError

    def fastest_precision(self, device: torch.device) -> Literal["fp32", "bf16", "fp16"]:
        return "bf16" if self.has_native_bf16(device) else "fp32"

    def has_float64(self, device: torch.device) -> bool:
        return True

    def can_time_events(self, placement: Placement) -> bool:
        return False

    def nearby_cpus(self, device: torch.device, placement: Placement) -> set[int]:
        """Those of the rank's NUMA node, or none if that is not known."""
        return set()

    def synchronize(self, device: torch.device) -> None:
        """Wait until the device has done what it was given."""

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)  # torch.manual_seed costs more than a small step.

    def free_memory(self, device: torch.device, placement: Placement) -> int:
        """The bytes that this rank may still take."""
        raise NotImplementedError

    def peak_memory(self, device: torch.device) -> int:
        """In bytes, since the last call or longer."""
        raise NotImplementedError


class Cpu(Hardware):
    """Its ranks may outnumber its cores."""

    least_intensity_for_16_bits = 80  # bf16 speeds up long products, and slows most other kernels down.
    activation_overhead = 3  # For oneDNN's reordered copies, and the gaps that glibc leaves.

    def default_ranks(self, placement: Placement) -> int:
        return max(cores.socket_count(), min(2, cores.core_count()))

    def select(self, placement: Placement, deterministic: bool) -> torch.device:
        with suppress(OSError):  # Resets the peak: an earlier job of a sweep may have run in this process.
            Path("/proc/self/clear_refs").write_text("5")
        return torch.device("cpu")

    def nearby_cpus(self, device: torch.device, placement: Placement) -> set[int]:
        return numa.cpus_of_share(placement.local_rank, placement.local_size)

    def name(self, device: torch.device) -> str:
        return processor_name()

    def has_native_bf16(self, device: torch.device) -> bool:
        cpuinfo = Path("/proc/cpuinfo")
        flags = set(cpuinfo.read_text().split()) if cpuinfo.exists() else set()
        return bool(flags & {"avx512_bf16", "amx_bf16", "bf16"})

    def free_memory(self, device: torch.device, placement: Placement) -> int:
        return free_host_memory(placement.local_size * placement.share[1])

    def peak_memory(self, device: torch.device) -> int:
        """Less the pages of files: libraries and the cache are shared, and a fork touches fewer of them."""
        sizes = dict(re.findall(r"(\w+):\s+(\d+) kB", Path("/proc/self/status").read_text()))
        return 1024 * (int(sizes.get("VmHWM", sizes["VmRSS"])) - int(sizes.get("RssFile", 0)))


class Gpu(Hardware):
    type: str
    maker: str
    visibility_variables: tuple[str, ...]
    install: str

    @property
    def module(self) -> Any:
        return getattr(torch, self.type)

    def problem(self) -> str | None:
        if self.module.is_available():
            return None
        if getattr(torch.version, self.type, None) is None:
            return f"torch {torch.__version__} has no {self.maker} GPU support. {self.install}"
        return f"No {self.maker} GPU is visible. Check the driver and {self.visibility_variables[0]}."

    def _own_indices(self, placement: Placement) -> range:
        position, jobs = placement.share
        each = self.module.device_count() // jobs
        if not each:
            raise UserError(f"{jobs} jobs side by side need {jobs} GPUs. Lower hydra.launcher.n_jobs.")
        return range(position * each, (position + 1) * each)

    def default_ranks(self, placement: Placement) -> int:
        return len(self._own_indices(placement))

    def check_ranks(self, placement: Placement) -> None:
        if placement.is_forked and has_started_mpi(placement):  # An MPI that knows GPUs has opened them.
            raise UserError(
                "backend.restarts forks each rank, and a GPU cannot be used in a fork once MPI has started. "
                "MPI is not asked if you export MASTER_ADDR, and under PALS also PMI_SIZE."
            )
        count = len(self._own_indices(placement))
        # A launcher may show each rank only its own devices. Their identities then tell.
        is_masked = placement.launcher != OWN and any(map(os.environ.get, self.visibility_variables))
        if placement.local_size > count and not (is_masked or placement.launcher == BY_HAND):
            raise UserError(
                f"{placement.local_size} ranks on this host need a GPU each, but it has {count}. "
                "Lower backend.nproc, or the launcher's ranks per host."
            )

    def select(self, placement: Placement, deterministic: bool) -> torch.device:
        self.check_ranks(placement)
        indices = self._own_indices(placement)
        index = indices[placement.local_rank % len(indices)]
        self.module.set_device(index)
        self.module.reset_peak_memory_stats()  # An earlier job of a sweep may have run in this process.
        return torch.device(self.type, index)

    def visible(self, placement: Placement) -> list[str | None]:
        return [self.identity(torch.device(self.type, index)) for index in self._own_indices(placement)]

    def name(self, device: torch.device) -> str:
        return str(self.module.get_device_name(device))

    def has_native_bf16(self, device: torch.device) -> bool:
        return bool(self.module.is_bf16_supported(including_emulation=False))

    def can_time_events(self, placement: Placement) -> bool:
        return True

    def synchronize(self, device: torch.device) -> None:
        self.module.synchronize(device)

    def seed(self, seed: int) -> None:
        super().seed(seed)
        self.module.manual_seed(seed)

    def free_memory(self, device: torch.device, placement: Placement) -> int:
        cached = self.module.memory_reserved(device) - self.module.memory_allocated(device)
        return int(self.module.mem_get_info(device)[0] + cached)

    def peak_memory(self, device: torch.device) -> int:
        peak = int(self.module.max_memory_allocated(device))
        self.module.reset_peak_memory_stats()
        return peak


class Cuda(Gpu):
    type = "cuda"
    maker = "NVIDIA"
    visibility_variables = ("CUDA_VISIBLE_DEVICES", "SLURM_STEP_GPUS")
    install = "Install a CUDA build: `pip install --force-reinstall torch torchvision`."

    @property
    def multiplies_in_tf32(self) -> bool:
        """Unless NVIDIA's variable forbids it, or the user's script has turned it off for convolutions."""
        convolutions = getattr(torch.backends.cudnn, "conv", None)  # From torch 2.9 on.
        is_on = convolutions.fp32_precision == "tf32" if convolutions else torch.backends.cudnn.allow_tf32
        return is_on and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"

    @property
    def autotunes(self) -> bool:
        return torch.backends.cudnn.benchmark

    def select(self, placement: Placement, deterministic: bool) -> torch.device:
        if deterministic:  # cuBLAS reads this when it starts.
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.backends.cudnn.benchmark = not deterministic
        if self.multiplies_in_tf32 and getattr(torch.backends.cuda.matmul, "fp32_precision", "") != "ieee":
            torch.backends.cuda.matmul.allow_tf32 = True
        return super().select(placement, deterministic)

    def identity(self, device: torch.device) -> str:
        return f"{socket.gethostname()} {self.module.get_device_properties(device).uuid}"

    def fastest_precision(self, device: torch.device) -> Literal["fp32", "bf16", "fp16"]:
        has_tensor_cores = self.module.get_device_capability(device) >= (7, 0)
        return "bf16" if self.has_native_bf16(device) else "fp16" if has_tensor_cores else "fp32"

    def nearby_cpus(self, device: torch.device, placement: Placement) -> set[int]:
        indices = range(self.module.device_count())
        gpus = [self.module.get_device_properties(torch.device(self.type, index)) for index in indices]
        addresses = [
            f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0" for gpu in gpus
        ]
        return numa.cpus_near(addresses[device.index], addresses)


class Xpu(Gpu):
    type = "xpu"
    maker = "Intel"
    visibility_variables = ("ZE_AFFINITY_MASK", "ONEAPI_DEVICE_SELECTOR")
    install = (
        "Run `pip install --force-reinstall torch torchvision "
        "--index-url https://download.pytorch.org/whl/xpu`."
    )

    def identity(self, device: torch.device) -> str:
        """From the masks, since torch 2.8 gives no UUID. Under Slurm, a step's own GPUs may be renumbered."""
        masks = [os.environ.get(name) for name in self.visibility_variables]
        own_gpus = os.environ.get("SLURM_LOCALID") if "SLURM_GPUS_PER_TASK" in os.environ else None
        return f"{socket.gethostname()} {masks} {own_gpus} {device.index}"

    def has_float64(self, device: torch.device) -> bool:
        return bool(self.module.get_device_properties(device).has_fp64)

    def can_time_events(self, placement: Placement) -> bool:
        """Reading an event's time can hang beside a oneCCL before 2021.17, which came with torch 2.10."""
        return placement.world_size == 1 or torch.__version__ >= "2.10.0a0"

    def nearby_cpus(self, device: torch.device, placement: Placement) -> set[int]:
        """torch gives no PCI address. Devices are numbered socket by socket, unless a mask hides some."""
        is_masked = bool(os.environ.get("ZE_AFFINITY_MASK"))
        return set() if is_masked else numa.cpus_of_share(device.index, self.module.device_count())
