"""Small messages between ranks, always over gloo on the CPU, whatever carries the gradients."""

from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as dist

from ddp_suite.launch.placement import Placement

T = TypeVar("T")


@dataclass(frozen=True)
class Team:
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

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order, on every rank."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def share(self, value: T) -> T:
        """Rank 0's value, on every rank."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, src=0, group=self.group)
        return box[0]
