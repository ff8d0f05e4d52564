"""Ways to add up the ranks' gradients.

Each micro-batch's loss is already divided by the images in the whole step, so the sum is the average.
"""

import inspect
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn
from torch.distributed import GradBucket  # type: ignore[attr-defined]
from torch.nn.parallel import DistributedDataParallel

from ddp_suite.backends import Backend
from ddp_suite.backends.collectives import Wait
from ddp_suite.backends.runtime import Runtime
from ddp_suite.backends.transfers import copy_all
from ddp_suite.data.order import MicroBatch
from ddp_suite.training.stopwatch import Stopwatch

# Only rank 0's running statistics are scored and saved, so nothing needs sending. torch renamed the option.
_HAS_NEW_NAME = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
_KEEP_OWN_BUFFERS: dict[str, Any] = {"forward_sync_buffers" if _HAS_NEW_NAME else "broadcast_buffers": False}


class GradientSync:
    def configure(self, backend: Backend) -> None:
        """Pin or refuse backend settings, before it starts."""

    def micro_batches_per_step(self, batch_size: int, micro_batch_size: int | None, ranks: int) -> int:
        per_rank = -(-batch_size // ranks)
        return ranks * -(-per_rank // (micro_batch_size or per_rank))

    def attach(self, model: nn.Module, runtime: Runtime, stopwatch: Stopwatch) -> nn.Module:
        """Returns the module to call. It is called again if other parameters come to train."""
        self._runtime = runtime
        self._stopwatch = stopwatch
        self._parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        return model

    @contextmanager
    def computing(self, micro_batch: MicroBatch) -> Iterator[None]:
        """Around one micro-batch's forward and backward pass."""
        yield
        self._stopwatch.lap("compute")

    def finish(self) -> None:
        """After the last micro-batch. Leaves the step's gradient in every rank's parameters."""

    def gradients(self) -> list[Tensor]:
        """With zeros put in where there are none yet."""
        for parameter in self._parameters:
            if parameter.grad is None:  # Unused here, but maybe not on another rank.
                parameter.grad = torch.zeros_like(parameter)
        return [parameter.grad for parameter in self._parameters]  # type: ignore[misc]


@dataclass
class DdpSync(GradientSync):
    """torch's DistributedDataParallel, which sums buckets of gradients during the backward pass."""

    bucket_mb: PositiveFloat = 25
    find_unused_parameters: bool = False
    compress_bf16: bool = False
    expects_unused: bool = field(default=False, init=False)
    """A trial step has left some parameters without a gradient."""

    def attach(self, model: nn.Module, runtime: Runtime, stopwatch: Stopwatch) -> nn.Module:
        super().attach(model, runtime, stopwatch)
        self._wrapper: DistributedDataParallel | None = None
        self._sums: list[tuple[Wait, Tensor, Tensor]] = []
        if runtime.world.is_serial:
            return model
        self._wrapper = DistributedDataParallel(
            model,
            process_group=runtime.collectives.group,
            bucket_cap_mb=self.bucket_mb,
            find_unused_parameters=self.find_unused_parameters or self.expects_unused,
            gradient_as_bucket_view=True,
            init_sync=False,  # Every rank has rank 0's weights already.
            **_KEEP_OWN_BUFFERS,
        )
        # A weak reference: the collector cannot see a cycle through C++, and a sweep would keep every model.
        self._wrapper.register_comm_hook(weakref.proxy(self), DdpSync._sum_bucket)
        return self._wrapper

    def _sum_bucket(self, bucket: GradBucket) -> torch.futures.Future[Tensor]:
        """DDP is told that the sum is done, and `finish` waits for it. The gradients are views of the bucket.

        The sum's own future will not do: with oneCCL's bindings it is ready as soon as the sum is queued.
        """
        self._stopwatch.lap("compute")
        gradients = bucket.buffer()
        sent = gradients.bfloat16() if self.compress_bf16 else gradients
        self._sums.append((self._runtime.collectives.start_sum(sent), gradients, sent))
        self._stopwatch.lap("sync_issue")
        done: torch.futures.Future[Tensor] = torch.futures.Future()
        done.set_result(gradients)
        return done

    @contextmanager
    def computing(self, micro_batch: MicroBatch) -> Iterator[None]:
        with self._wrapper.no_sync() if self._wrapper and not micro_batch.is_last else nullcontext():
            yield
        self._stopwatch.lap("compute")

    def finish(self) -> None:
        sums = self._sums
        self._sums = []
        for wait, gradients, sent in sums:
            wait()
            if sent is not gradients:
                gradients.copy_(sent)
        if sums:
            self._stopwatch.lap("sync_wait")


@dataclass
class AllReduceSync(GradientSync):
    """No wrapper: asynchronous all-reduces after the backward pass, one in all or one per parameter."""

    flatten: bool = True

    def attach(self, model: nn.Module, runtime: Runtime, stopwatch: Stopwatch) -> nn.Module:
        super().attach(model, runtime, stopwatch)
        self._flat = None if runtime.world.is_serial else FlatBuffer(self._parameters, runtime.device)
        return model

    def finish(self) -> None:
        if self._flat is None:
            return
        self._flat.fill(self.gradients())
        parts = [self._flat.whole] if self.flatten else self._flat.parts
        waits = [self._runtime.collectives.start_sum(part) for part in parts]
        self._stopwatch.lap("sync_issue")
        for wait in waits:
            wait()
        self._flat.become_gradients(self._parameters)
        self._stopwatch.lap("sync_wait")


class FlatBuffer:
    """One float32 vector with a view shaped, and laid out in memory, like each of some tensors."""

    def __init__(self, like: Sequence[Tensor], device: torch.device, multiple_of: int = 1) -> None:
        sizes = [tensor.numel() for tensor in like]
        self.whole = torch.zeros(sum(sizes) + -sum(sizes) % multiple_of, device=device)
        self.parts = list(self.whole[: sum(sizes)].split(sizes)) if sizes else []
        self.views = [
            part.as_strided(tensor.shape, torch.empty_like(tensor, device="meta").stride())
            for part, tensor in zip(self.parts, like, strict=True)
        ]

    def fill(self, tensors: list[Tensor]) -> None:
        copy_all(self.views, tensors)

    def copy_to(self, tensors: list[Tensor]) -> None:
        copy_all(tensors, self.views)

    def become_gradients(self, parameters: Sequence[Tensor]) -> None:
        for parameter, view in zip(parameters, self.views, strict=False):
            parameter.grad = view.to(parameter.dtype)
