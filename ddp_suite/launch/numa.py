"""Keeping a rank on the cores that are close to its memory and its GPU."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ddp_suite.launch.cores import allowed_cpus

SYSFS = Path("/sys")


def _nodes() -> dict[int, set[int]]:
    """Each NUMA node's CPUs, in order. Nodes that are only memory are left out."""
    nodes: dict[int, set[int]] = {}
    for link in SYSFS.glob("devices/system/node/node[0-9]*/cpu[0-9]*"):
        nodes.setdefault(int(link.parent.name.removeprefix("node")), set()).add(int(link.name[3:]))
    return dict(sorted(nodes.items()))


def cpus_of_share(position: int, shares: int) -> set[int]:
    """When the nodes are dealt out in order. None unless every share comes out the same size."""
    nodes = [cpus & allowed_cpus() for cpus in _nodes().values()]
    if len(set(map(len, nodes))) != 1 or (len(nodes) % shares and shares % len(nodes)):
        return set()
    first = position * len(nodes) // shares
    return set().union(*nodes[first : first + max(1, len(nodes) // shares)])


def cpus_near(gpu: str, gpus: Sequence[str]) -> set[int]:
    """Its node, or else its socket, if `gpus` together then get every CPU. They are PCI addresses.

    A DGX A100's GPUs hang on every second node.
    """
    with suppress(OSError, KeyError):
        nodes = _nodes()
        near = {own: nodes[int((SYSFS / "bus/pci/devices" / own / "numa_node").read_text())] for own in gpus}
        everywhere = set().union(*nodes.values()) & allowed_cpus()
        if everywhere <= set().union(*near.values()):
            return near[gpu]
        if set(map(_socket, everywhere)) <= {_socket(min(cpus)) for cpus in near.values()}:
            return set().union(
                *(cpus for cpus in nodes.values() if _socket(min(cpus)) == _socket(min(near[gpu])))
            )
    return set()


def _socket(cpu: int) -> int:
    return int((SYSFS / f"devices/system/cpu/cpu{cpu}/topology/physical_package_id").read_text())


def bind(cpus: set[int]) -> None:
    """Only if all are this job's: a batch system may have given it a few cores here and most elsewhere."""
    if cpus and cpus <= allowed_cpus():
        os.sched_setaffinity(0, cpus)
