"""What the once-a-second status costs on more ranks than we have.

python benchmarks/many_ranks.py

`World.reduce` runs for each rank in turn, and a message arrives a fixed time after it was sent.
"""

import pickle
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch.distributed as dist

from ddp_suite.launch.placement import Placement
from ddp_suite.launch.world import World
from ddp_suite.training.heartbeat import Status
from ddp_suite.training.progress import Meter

HOP_SECONDS = 500e-6  # For an object, which is two messages. Several times what TCP takes in a cluster.


class Reduction(NamedTuple):
    value: Any
    hops: int
    """On the longest way up to rank 0. The broadcast takes as many down."""
    largest_bytes: int
    seconds: float


def simulate(values: list[Any], combine: Callable[[Any, Any], Any]) -> Reduction:
    """From the last rank down, since each hears only from later ones."""
    sent: dict[tuple[int, int], tuple[bytes, int, float]] = {}
    rank = hops = largest = 0
    started = 0.0

    def send(box: list[Any], dst: int, group: None) -> None:
        nonlocal largest
        message = pickle.dumps(box)
        largest = max(largest, len(message))
        sent[rank, dst] = message, hops + 1, time.perf_counter() - started + HOP_SECONDS

    def receive(box: list[Any], src: int, group: None) -> None:
        nonlocal hops, started
        message, its_hops, arrival = sent.pop((src, rank))
        hops = max(hops, its_hops)
        started = min(started, time.perf_counter() - arrival)  # This rank's clock jumps over the wait.
        box[:] = pickle.loads(message)

    stand_ins: dict[str, Any] = {"send_object_list": send, "recv_object_list": receive}
    with mock.patch.multiple(dist, **stand_ins, broadcast_object_list=lambda *_, **__: None):
        for rank in reversed(range(len(values))):
            hops = 0
            started = time.perf_counter()
            value = World(Placement(rank=rank, world_size=len(values))).reduce(values[rank], combine)
            seconds = time.perf_counter() - started
    assert not sent, "Every message must be received."
    return Reduction(value, hops, largest, seconds + (len(values) - 1).bit_length() * HOP_SECONDS)


def status_of(rank: int) -> Status:
    seconds = dict.fromkeys(("data", "compute", "sync_issue", "sync_wait", "other"), 0.2)
    return Status(Meter.of({"loss": rank / 7, "accuracy": 90}, 128), None, seconds, 1, rank, False, 0, False)


def main() -> None:
    for ranks in (96, 1536, 12288):
        runs = [simulate(list(map(status_of, range(ranks))), Status.__add__) for _ in range(5)]
        milliseconds = 1000 * statistics.median(run.seconds for run in runs)
        print(f"{ranks:,} ranks: {milliseconds:.1f} ms, in messages of up to {runs[0].largest_bytes} bytes")


if __name__ == "__main__":
    main()
