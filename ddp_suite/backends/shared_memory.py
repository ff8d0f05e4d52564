"""Collectives between CPU ranks: through memory within a host, and over gloo between hosts.

A tensor passes in pieces through a window with a row for each rank, so its size does not matter.
"""

from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from ddp_suite.backends.collectives import Collectives, Wait, new_cpu_group
from ddp_suite.launch.host import Host, join_host
from ddp_suite.launch.world import World

_ROW_BYTES = 2**20


class SharedMemoryCollectives(Collectives):
    def __init__(self, host: Host, group: dist.ProcessGroup | None = None) -> None:
        """Every rank makes one at the same time."""
        self._host = host
        self.group = group
        self._size = len(host.ranks)
        self._index = host.ranks.index(host.rank)
        self._is_one_host = len(host.hosts) == 1
        self._firsts = None if self._is_one_host else new_cpu_group([ranks[0] for ranks in host.hosts])
        self._window = torch.frombuffer(host.memory, dtype=torch.uint8).view(-1, _ROW_BYTES)

    @classmethod
    def of(cls, world: World, sums_by_host: bool = True) -> "SharedMemoryCollectives | None":
        """None if it would go unused. Between hosts, it serves only for the sum of each host's ranks."""
        host = join_host(world, _ROW_BYTES)
        is_used = len(host.hosts) == 1 or (sums_by_host and len(host.hosts) < world.size)
        return cls(host) if is_used else None

    def among_first(self, count: int) -> Collectives:
        return SharedMemoryCollectives(self._host.among_first(count), super().among_first(count).group)

    def start_sum(self, tensor: Tensor) -> Wait:
        if self._is_one_host:  # The ranks' own cores do the work, so there is nothing to overlap.
            return partial(self._sum_on_host, tensor)
        self._sum_on_host(tensor)
        work = None if self._index else dist.all_reduce(tensor, group=self._firsts, async_op=True)

        def wait() -> None:
            if work:
                work.wait()
            self._broadcast_on_host(tensor)

        return wait

    def all_to_all(self, received: Tensor, sent: Tensor) -> None:
        if not self._is_one_host:
            super().all_to_all(received, sent)
            return
        size = self._size
        rows = self._rows(sent)
        width = rows.shape[1] // size
        pieces = (tensor.view(size, -1).split(width, dim=1) for tensor in (received, sent))
        for theirs, own in zip(*pieces, strict=True):
            table = rows[:, : own.numel()].unflatten(1, own.shape)
            table[self._index].copy_(own)
            self._host.barrier(sent.numel())
            theirs.copy_(table[:, self._index])
            self._host.barrier()

    def all_gather(self, whole: Tensor, part: Tensor) -> None:
        if not self._is_one_host:
            super().all_gather(whole, part)
            return
        rows = self._rows(part)
        for pieces in whole.view(self._size, -1).split(rows.shape[1], dim=1):
            own, part = part.tensor_split([pieces.shape[1]])
            rows[self._index, : len(own)].copy_(own)
            self._host.barrier(whole.numel())
            pieces.copy_(rows[:, : len(own)])
            self._host.barrier()

    def _rows(self, like: Tensor) -> Tensor:
        return self._window[: self._size].view(like.dtype)

    def _sum_on_host(self, tensor: Tensor) -> None:
        """Each rank adds one slice of every row, in rank order, so all get the same bits every time."""
        if self._size == 1:
            return
        rows = self._rows(tensor)
        totals = self._window[-1].view(tensor.dtype)
        for piece in tensor.view(-1).split(len(totals)):
            count = len(piece)
            own = slice(count * self._index // self._size, count * (self._index + 1) // self._size)
            rows[self._index, :count].copy_(piece)
            self._host.barrier(tensor.numel())
            first, second, *others = rows[:, own].unbind()
            total = torch.add(first, second, out=totals[own])
            for other in others:
                total += other
            self._host.barrier()
            piece.copy_(totals[:count])

    def _broadcast_on_host(self, tensor: Tensor) -> None:
        if self._size == 1:
            return
        row = self._rows(tensor)[0]
        for piece in tensor.view(-1).split(len(row)):
            if not self._index:
                row[: len(piece)].copy_(piece)
            self._host.barrier()
            if self._index:
                piece.copy_(row[: len(piece)])
            self._host.barrier()
