"""What one rank really runs on, once its backend has started."""

import math
import random
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from ddp_suite.backends.collectives import Collectives, new_cpu_group
from ddp_suite.backends.cpu_tuning import MatmulConv2d, use_matmul_convolutions
from ddp_suite.backends.devices import Cpu, Hardware
from ddp_suite.backends.folding import fold_batch_norms
from ddp_suite.backends.intel import IPEX
from ddp_suite.backends.recomputing import checkpoint_blocks
from ddp_suite.backends.shared_memory import SharedMemoryCollectives
from ddp_suite.backends.sync_batchnorm import synchronise_batch_norms
from ddp_suite.backends.transfers import packs, unpacked
from ddp_suite.launch.watchdog import Watchdog
from ddp_suite.launch.world import World
from ddp_suite.runs.records import BackendUsed

_MOST_BATCH_SIZES = 4  # Whole and last steps, each cut unevenly.
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass
class Runtime:
    """The default is one CPU process in fp32."""

    world: World = field(default_factory=World)
    hardware: Hardware = field(default_factory=Cpu)
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    collectives: Collectives = field(default_factory=Collectives)
    collectives_name: str = "none"
    cores: int = 1
    watchdog: Watchdog = field(default_factory=Watchdog)
    precision: str = "fp32"
    channels_last: bool = False
    matmul_convolutions: bool = False
    ipex: bool = False
    compile: str | None = None
    """torch.compile's mode."""
    checkpoint_activations: bool = False
    sync_batchnorm: bool = False

    @property
    def is_accelerator(self) -> bool:
        return self.device.type != "cpu"

    @property
    def memory_format(self) -> torch.memory_format:
        return torch.channels_last if self.channels_last else torch.contiguous_format

    @property
    def can_fuse(self) -> bool:
        """IPEX fuses the optimizer's step itself, and XPU's fused kernels compute in float64."""
        return not self.ipex and self.hardware.has_float64(self.device)

    @property
    def replays_graphs(self) -> bool:
        return self.compile in ("reduce-overhead", "max-autotune")

    @property
    def warm_up_passes(self) -> int:
        """Of each batch size. The first chooses or compiles kernels, and the second may record a graph."""
        return 2 if self.replays_graphs else 1

    def describe(self) -> BackendUsed:
        return {
            "device": self.device.type,
            "device_name": self.hardware.name(self.device),
            "collectives": self.collectives_name,
            "shared_memory": isinstance(self.collectives, SharedMemoryCollectives),
            "precision": self.precision,
            "ipex": self.ipex,
            "threads": torch.get_num_threads(),
            "channels_last": self.channels_last,
            "launcher": self.world.placement.launcher,
        }

    def first_ranks(self, count: int) -> "Runtime | None":
        """A runtime of fewer ranks. Every rank calls this, and those left out get None."""
        if count == self.world.size:
            return self
        group = new_cpu_group(list(range(count)))
        world = World(replace(self.world.placement, world_size=count), group if count > 1 else None)
        part = replace(self, world=world, collectives=self.collectives.among_first(count))
        return part if world.rank < count else None

    def alone(self) -> "Runtime":
        """For what this rank does while the others wait."""
        return replace(self, world=World())

    def synchronize(self) -> None:
        self.hardware.synchronize(self.device)

    def seed(self, seed: int) -> None:
        self.hardware.seed(seed)
        random.seed(seed)
        np.random.seed(seed)

    def in_layout(self, images: Tensor) -> Tensor:
        return images.contiguous(memory_format=self.memory_format)

    def autocast(self) -> AbstractContextManager[object]:
        if self.precision == "fp32":
            return nullcontext()
        return torch.autocast(self.device.type, _DTYPES[self.precision])

    def loss_scaler(self) -> torch.GradScaler:
        return torch.GradScaler(self.device.type, enabled=self.precision == "fp16")

    def place(self, model: nn.Module) -> nn.Module:
        model.to(self.device)
        use_matmul_convolutions(model, self.matmul_convolutions)
        # Only convolutions: a model may `view` its other 4-d parameters.
        for module in (module for module in model.modules() if isinstance(module, nn.Conv2d)):
            is_matrix = isinstance(module, MatmulConv2d) and module.kernel_size == (1, 1)
            module.to(memory_format=torch.contiguous_format if is_matrix else self.memory_format)
        return model

    def for_training(self, model: nn.Module) -> nn.Module:
        if self.sync_batchnorm and self.world.size > 1:
            synchronise_batch_norms(model, self.collectives.group)
        if not self.is_accelerator and self.precision != "fp32":
            for layer in (layer for layer in model.modules() if isinstance(layer, nn.LayerNorm)):
                layer.register_forward_pre_hook(_in_its_weights_type)
        if self.is_accelerator and torch.are_deterministic_algorithms_enabled():
            for pool in (pool for pool in model.modules() if type(pool) is nn.AdaptiveAvgPool2d):
                pool.__class__ = _DeterministicAvgPool
        if self.checkpoint_activations:
            checkpoint_blocks(model)
        return model

    def for_scoring(self, model: nn.Module) -> nn.Module:
        return self.place(model).eval().requires_grad_(False)

    def folded(self, model: nn.Module, example: Tensor) -> nn.Module:
        """To score the weights that a placed model has now. A GPU would gain nothing: a bias is a kernel."""
        return fold_batch_norms(model, self.in_layout(example)) if self.matmul_convolutions else model

    def optimize(
        self, model: nn.Module, optimizer: torch.optim.Optimizer
    ) -> tuple[nn.Module, torch.optim.Optimizer]:
        """Call this after weights and optimizer state are loaded, and before DDP or a scheduler is made.

        IPEX keeps hidden master weights that no later broadcast reaches, and replaces `optimizer.step`.
        """
        if not self.ipex:
            return model, optimizer
        # Prepacked weights would put optimizer state in a layout that only IPEX can read.
        model, optimizer = IPEX.load().optimize(
            model, optimizer=optimizer, dtype=_DTYPES[self.precision], inplace=True, weights_prepack=False
        )
        return model, optimizer

    def compiled(self, model: nn.Module, image_sizes: int) -> nn.Module:
        """A graph for each shape. After an epoch's short last batch, torch would use a general one."""
        if not self.compile:
            return model
        compiled = torch.compile(model, mode=self.compile, dynamic=False)
        config = torch._dynamo.config  # Past its limit, the last and largest images would run uncompiled.
        config.recompile_limit = max(config.recompile_limit, _MOST_BATCH_SIZES * image_sizes)
        return cast(nn.Module, compiled)

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Give every rank rank 0's values, in place."""
        if self.world.is_serial:
            return
        tensors = [tensor.detach() for tensor in tensors]
        for flat, positions in packs(tensors):
            self.collectives.broadcast(flat.view(torch.uint8))
            targets = [tensors[position] for position in positions]
            torch._foreach_copy_(targets, unpacked(flat, targets))

    def free_memory(self) -> int:
        return self.hardware.free_memory(self.device, self.world.placement)

    def peak_memory_mib(self) -> float:
        return self.hardware.peak_memory(self.device) / 2**20


def _in_its_weights_type(layer: nn.LayerNorm, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """As a GPU's autocast does. Given 16 bits, the CPU's kernel also sums its weight's gradient in them."""
    return inputs if layer.weight is None else tuple(value.to(layer.weight.dtype) for value in inputs)


class _DeterministicAvgPool(nn.AdaptiveAvgPool2d):
    """By slices. A GPU's kernel, which VGG and AlexNet need, has no deterministic backward pass."""

    def forward(self, maps: Tensor) -> Tensor:
        sizes = self.output_size if isinstance(self.output_size, Sequence) else [self.output_size] * 2
        if list(sizes) == [1, 1]:  # torch takes a mean for this.
            return super().forward(maps)
        for axis, size in zip((-2, -1), sizes, strict=True):
            length = maps.shape[axis]
            if size and size != length:
                spans = [(n * length // size, math.ceil((n + 1) * length / size)) for n in range(size)]
                maps = torch.stack([maps.narrow(axis, a, b - a).mean(axis) for a, b in spans], axis)
        return maps
