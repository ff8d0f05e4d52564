"""The few operations that move gradients and weights between ranks."""

import os
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ddp_suite.errors import JobError, UserError
from ddp_suite.launch.placement import Placement, mpi_world

Wait = Callable[[], object]


class Collectives:
    """Over torch's default process group. Only sums: oneCCL's bindings cannot average."""

    def start_sum(self, tensor: Tensor) -> Wait:
        """Begin to sum `tensor` over the ranks, in place."""
        work: dist.Work = dist.all_reduce(tensor, async_op=True)
        return work.wait

    def future_sum(self, tensor: Tensor) -> torch.futures.Future[Any]:
        """The same, in the form that DDP overlaps with the backward pass."""
        work: dist.Work = dist.all_reduce(tensor, async_op=True)
        return work.get_future()

    def broadcast(self, tensor: Tensor) -> None:
        dist.broadcast(tensor, src=0)

    def all_to_all(self, received: Tensor, sent: Tensor) -> None:
        dist.all_to_all_single(received, sent)

    def all_gather(self, whole: Tensor, part: Tensor) -> None:
        dist.all_gather(list(whole.view(-1, len(part))), part)


class MpiCollectives(Collectives):
    """Gradients go through mpi4py, since PyPI's torch has no MPI. Weights still go over gloo."""

    def __init__(self, placement: Placement, timeout: float) -> None:
        self._world = mpi_world()
        self._timeout = timeout
        if self._world.Get_size() != placement.world_size:
            raise UserError(
                f"{placement.launcher} started {placement.world_size} ranks, but MPI sees "
                f"{self._world.Get_size()}. Start backend=cpu_mpi with the mpiexec of the MPI that mpi4py "
                "loads (MPI4PY_LIBMPI names another), with `srun --mpi=pmi2`, or with no launcher."
            )

    def start_sum(self, tensor: Tensor) -> Wait:
        from mpi4py import MPI

        summed = tensor.float()  # MPI has no 16-bit floats. A float32 tensor is not copied.
        request = self._world.Iallreduce(MPI.IN_PLACE, summed.numpy())

        def wait() -> None:
            self._finish(request)
            tensor.copy_(summed)

        return wait

    def future_sum(self, tensor: Tensor) -> torch.futures.Future[Any]:
        self.start_sum(tensor)()  # MPI only makes progress while it is being called.
        future: torch.futures.Future[Any] = torch.futures.Future()
        future.set_result([tensor])
        return future

    def all_to_all(self, received: Tensor, sent: Tensor) -> None:
        self._finish(self._world.Ialltoall(sent.numpy(), received.numpy()))

    def all_gather(self, whole: Tensor, part: Tensor) -> None:
        self._finish(self._world.Iallgather(part.numpy(), whole.numpy()))

    def _finish(self, request: Any) -> None:
        """MPI's own wait has no time-out, and spins on a core that another rank may need."""
        deadline = time.monotonic() + self._timeout
        while not request.Test():
            if time.monotonic() > deadline:
                raise JobError(f"Another rank did not answer within {self._timeout:g} s (backend.timeout).")
            os.sched_yield()
