"""The same bits on any number of ranks.

Floating-point sums depend on their order, so the order is fixed: shard 0, shard 1, and so on. In each
round every rank computes one shard, and sends each rank the slice of the gradient that this rank adds up.
A rank with no shard left sends zeros, which change no bit. All this costs at most three more copies of the
model, however many shards there are.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from pydantic import PositiveInt
from torch import nn

from ddp_suite.backends import Backend
from ddp_suite.backends.runtime import Runtime
from ddp_suite.data.order import MicroBatch
from ddp_suite.errors import UserError
from ddp_suite.training.stopwatch import Stopwatch
from ddp_suite.training.sync import FlatBuffer, GradientSync


@dataclass
class ExactSync(GradientSync):
    shards: PositiveInt = 4

    def configure(self, backend: Backend) -> None:
        if backend.sync_batchnorm:
            raise UserError("sync=exact normalises each shard alone. Turn off backend.sync_batchnorm.")
        if backend.compile:
            raise UserError(
                "Compiled kernels depend on what a rank has seen. Turn off backend.compile for sync=exact."
            )
        backend.deterministic = True
        backend.sums_by_host = False
        if backend.threads == "auto":  # Kernels split their sums by thread.
            backend.threads = 1

    def micro_batches_per_step(self, batch_size: int, micro_batch_size: int | None, ranks: int) -> int:
        if self.shards < ranks:
            raise UserError(f"sync.shards={self.shards} must be at least the rank count, {ranks}.")
        if 2 * self.shards > batch_size:
            raise UserError(f"sync.shards={self.shards} needs a global batch of at least {2 * self.shards}.")
        if micro_batch_size and micro_batch_size * self.shards < batch_size:
            raise UserError(
                "Under sync=exact a shard is the micro-batch: raise sync.shards to make it smaller. "
                f"{micro_batch_size} images take sync.shards={-(-batch_size // micro_batch_size)}."
            )
        return self.shards

    def attach(self, model: nn.Module, runtime: Runtime, stopwatch: Stopwatch) -> nn.Module:
        super().attach(model, runtime, stopwatch)
        saved = model.state_dict().keys()
        ranks = runtime.world.size
        self._model = model
        # Flags and infinite masks are constants, and would not survive the arithmetic.
        self._buffer_names = [
            name
            for name, buffer in model.named_buffers()
            if name in saved and buffer.dtype != torch.bool and buffer.isfinite().all()
        ]
        self._flat = FlatBuffer([*self._parameters, *self._buffers()], runtime.device, multiple_of=ranks)
        self._before = FlatBuffer(self._buffers(), runtime.device)
        start = sum(parameter.numel() for parameter in self._parameters)
        self._buffer_changes = self._flat.whole[start : start + len(self._before.whole)]
        self._received = self._flat.whole if runtime.world.is_serial else torch.empty_like(self._flat.whole)
        self._own_total = torch.zeros_like(self._flat.whole.view(ranks, -1)[0])
        return model

    def _buffers(self) -> list[torch.Tensor]:
        buffers = dict(self._model.named_buffers())
        return [buffers[name] for name in self._buffer_names]

    @contextmanager
    def computing(self, micro_batch: MicroBatch) -> Iterator[None]:
        """Every shard starts from the step's running statistics, and its change to them is averaged."""
        self._before.fill(self._buffers())
        yield
        self._stopwatch.lap("compute")
        buffers = self._buffers()
        self._flat.fill(self.gradients() + buffers)
        self._buffer_changes.sub_(self._before.whole).mul_(
            len(micro_batch.samples) / max(1, micro_batch.step_size)
        )
        self._before.copy_to(buffers)
        for parameter in self._parameters:
            parameter.grad = None
        self._stopwatch.lap("sync_issue")
        if not self._runtime.world.is_serial:
            self._runtime.collectives.all_to_all(self._received, self._flat.whole)
        for part in self._received.view(self._runtime.world.size, -1):
            self._own_total += part
        self._stopwatch.lap("sync_wait")

    def finish(self) -> None:
        if not self._runtime.world.is_serial:
            self._runtime.collectives.all_gather(self._flat.whole, self._own_total)
        else:
            self._flat.whole.copy_(self._own_total)
        self._own_total.zero_()
        self._flat.become_gradients(self._parameters)
        self._before.whole += self._buffer_changes
        buffers = self._buffers()
        for buffer, value in zip(buffers, self._before.views, strict=True):
            if not buffer.is_floating_point():
                value.round_()
        self._before.copy_to(buffers)
        self._stopwatch.lap("sync_wait")
