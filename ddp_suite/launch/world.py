"""Small messages between ranks, always over gloo on the CPU, whatever carries the gradients.

They go up a binomial tree and are broadcast from its root. Gloo's all-reduce and all-gather go round a ring,
which takes as many hops as there are ranks.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ddp_suite.launch.placement import Placement

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    """The default is a serial run, which has no process group."""

    placement: Placement = Placement()  # noqa: RUF009
    group: dist.ProcessGroup | None = None

    @property
    def rank(self) -> int:
        return self.placement.rank

    @property
    def size(self) -> int:
        return self.placement.world_size

    @property
    def is_leader(self) -> bool:
        return self.placement.is_leader

    @property
    def is_serial(self) -> bool:
        """One rank may have a group too, so that a lone GPU can try its collectives."""
        return self.group is None

    @property
    def _parent(self) -> int:
        return self.rank & (self.rank - 1)

    @property
    def _children(self) -> list[int]:
        """Each heads the ranks from itself to the next."""
        end = min(self.size, 2 * self.rank - self._parent) if self.rank else self.size
        return [self.rank + 2**power for power in range((end - self.rank - 1).bit_length())]

    def reduce(self, value: T, combine: Callable[[T, T], T]) -> T:
        """All ranks' values, combined in rank order, on every rank."""
        for child in self._children:
            box: list[Any] = [None]
            dist.recv_object_list(box, src=child, group=self.group)
            value = combine(value, box[0])
        if self.rank:
            dist.send_object_list([value], dst=self._parent, group=self.group)
        return self.broadcast(value)

    def all_gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order, on every rank."""
        return self.reduce([value], operator.add)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order, on rank 0, and nothing on the others."""
        values: list[Any] = [value] * self.size if self.is_leader else []
        if self.size > 1:
            dist.gather_object(value, values or None, dst=0, group=self.group)
        return values

    def hand_over(self, value: T | None, sender: int) -> T | None:
        """One rank's value, on rank 0. The other ranks are not held up."""
        box = [value]
        if sender and self.rank == sender:
            dist.send_object_list(box, dst=0, group=self.group)
        elif sender and self.is_leader:
            dist.recv_object_list(box, src=sender, group=self.group)
        return box[0] if self.is_leader else None

    def any(self, flag: bool) -> bool:
        """Whether any rank's is set. Much cheaper than sending objects."""
        if self.size == 1:
            return flag
        count = torch.tensor([int(flag)])
        for child in self._children:
            dist.recv(theirs := torch.empty_like(count), src=child, group=self.group)
            count += theirs
        if self.rank:
            dist.send(count, dst=self._parent, group=self.group)
        dist.broadcast(count, src=0, group=self.group)
        return bool(count)

    def broadcast(self, value: T) -> T:
        """Rank 0's value, on every rank."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, src=0, group=self.group)
        return box[0]
