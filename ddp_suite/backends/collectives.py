"""The few operations that move gradients and weights between ranks."""

import copy
import os
from collections.abc import Callable
from typing import Any, cast

import torch.distributed as dist
from torch import Tensor

from ddp_suite.errors import UserError
from ddp_suite.launch.placement import Placement, mpi_world
from ddp_suite.launch.rendezvous import NO_TIMEOUT

Wait = Callable[[], object]


def new_cpu_group(ranks: list[int] | None = None) -> dist.ProcessGroup:
    """A new group inherits the default group's device, and torch refuses an XPU for gloo."""
    world = dist.group.WORLD
    assert world
    device = world.bound_device_id
    world.bound_device_id = None
    try:
        return cast(dist.ProcessGroup, dist.new_group(ranks, backend="gloo", timeout=NO_TIMEOUT))
    finally:
        if device:
            world.bound_device_id = device


class Collectives:
    """Over one of torch's process groups. Only sums: oneCCL's bindings cannot average."""

    group: dist.ProcessGroup | None = None

    def among_first(self, count: int) -> "Collectives":
        """Every rank calls this, and the first `count` may use the answer."""
        part = copy.copy(self)
        part.group = cast(dist.ProcessGroup, dist.new_group(list(range(count)), NO_TIMEOUT))
        return part

    def start_sum(self, tensor: Tensor) -> Wait:
        """Begin to sum `tensor` over the ranks, in place."""
        work: dist.Work = dist.all_reduce(tensor, group=self.group, async_op=True)
        return work.wait

    def broadcast(self, tensor: Tensor) -> None:
        dist.broadcast(tensor, src=0, group=self.group)

    def all_to_all(self, received: Tensor, sent: Tensor) -> None:
        dist.all_to_all_single(received, sent, group=self.group)

    def all_gather(self, whole: Tensor, part: Tensor) -> None:
        dist.all_gather(list(whole.view(-1, len(part))), part, group=self.group)


class MpiCollectives(Collectives):
    """Gradients go through mpi4py, since PyPI's torch has no MPI. Weights still go over gloo."""

    def __init__(self, placement: Placement) -> None:
        self._world = mpi_world()
        if self._world.Get_size() != placement.world_size:
            raise UserError(
                f"{placement.launcher} started {placement.world_size} ranks, but MPI sees "
                f"{self._world.Get_size()}. Start backend=cpu_mpi with the mpiexec of the MPI that mpi4py "
                "loads (MPI4PY_LIBMPI names another), with `srun --mpi=pmi2`, or with no launcher."
            )

    def among_first(self, count: int) -> Collectives:
        part = super().among_first(count)
        assert isinstance(part, MpiCollectives)
        part._world = self._world.Split(int(self._world.Get_rank() >= count))
        return part

    def start_sum(self, tensor: Tensor) -> Wait:
        from mpi4py import MPI

        summed = tensor.float()  # MPI has no 16-bit floats. A float32 tensor is not copied.
        request = self._world.Iallreduce(MPI.IN_PLACE, summed.numpy())

        def wait() -> None:
            self._finish(request)
            tensor.copy_(summed)

        return wait

    def all_to_all(self, received: Tensor, sent: Tensor) -> None:
        self._finish(self._world.Ialltoall(sent.numpy(), received.numpy()))

    def all_gather(self, whole: Tensor, part: Tensor) -> None:
        self._finish(self._world.Iallgather(part.numpy(), whole.numpy()))

    def _finish(self, request: Any) -> None:
        """MPI's own wait spins on a core that another rank may need."""
        while not request.Test():
            os.sched_yield()
