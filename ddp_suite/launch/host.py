"""Memory that the ranks of one host share, and a barrier among them.

The memory and the sockets have no path, so nothing outlives the ranks, and /dev/shm may be small.
"""

import errno
import mmap
import os
import select
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from ddp_suite.errors import JobError, LostContact
from ddp_suite.launch.memfd import memory_file
from ddp_suite.launch.world import World

_SPIN_SECONDS = 0.002  # Waking from sleep takes longer than summing a small model's gradient.


class CannotShare(Exception):
    """Raised on every rank, or on none."""


@dataclass(frozen=True)
class Host:
    hosts: list[list[int]]
    """The ranks of each host."""
    rank: int
    memory: mmap.mmap
    links: list[socket.socket]
    """From the host's first rank to each of the others, or from another to the first."""

    @property
    def ranks(self) -> list[int]:
        return next((ranks for ranks in self.hosts if self.rank in ranks), [self.rank])

    def among_first(self, count: int) -> "Host":
        """Every rank calls this, and the first `count` may use the answer."""
        self.barrier()
        hosts = [[rank for rank in ranks if rank < count] for ranks in self.hosts if ranks[0] < count]
        part = replace(self, hosts=hosts)
        return replace(part, links=self.links[: len(part.ranks) - 1])

    def barrier(self, size: int = 0) -> None:
        """`size` is of what the ranks exchange. Passing it through the kernel also orders their writes."""
        if not self.links:
            return
        *others, last = self.links
        own = size.to_bytes(8, "little")
        try:
            for link in others:
                _expect(link, own)
            last.sendall(own)
            _expect(last, own)
            for link in others:
                link.sendall(own)
        except ConnectionError as error:
            raise LostContact from error


def _expect(link: socket.socket, own: bytes) -> None:
    poller = select.poll()
    deadline = time.monotonic() + _SPIN_SECONDS
    poller.register(link, select.POLLIN)
    while not poller.poll(0) and time.monotonic() < deadline:
        os.sched_yield()
    if not (theirs := link.recv(len(own))):
        raise ConnectionResetError
    if theirs != own:
        raise JobError("The ranks have gradients of different sizes. Do they all train the same parameters?")


def join_host(world: World, bytes_per_rank: int) -> Host:
    """Every rank calls this. The memory has a share for each rank of the host, and one more."""
    with _agreed(world):
        place = _place()
    places, names = zip(*world.all_gather((place, f"\0ddp-suite-{uuid.uuid4()}".encode())), strict=True)
    hosts = [[rank for rank, theirs in enumerate(places) if theirs == one] for one in dict.fromkeys(places)]
    first, *others = next(ranks for ranks in hosts if world.rank in ranks)
    size = (len(others) + 2) * bytes_per_rank
    is_first = world.rank == first
    with ExitStack() as setting_up:
        with _agreed(world):
            own = setting_up.enter_context(socket.socket(socket.AF_UNIX))
            own.bind(names[world.rank])
            if is_first:
                own.listen(socket.SOMAXCONN)
                setting_up.callback(os.close, file := memory_file("ddp-suite"))
                os.posix_fallocate(file, 0, size)  # Or a lack of memory would show later, as SIGBUS.
        with _agreed(world):
            if not is_first:
                own.setblocking(False)  # A full queue is then an error, and not a hang.
                own.connect(names[first])
        with _agreed(world):
            links = _accept(own, [names[rank] for rank in others]) if is_first else [own.dup()]
            for link in links:
                link.setblocking(True)  # Whatever default time-out the user's code has set.
                if is_first:
                    socket.send_fds(link, [b"."], [file])
        with _agreed(world):
            if not is_first:
                if not (files := socket.recv_fds(links[0], 1, 1)[1]):
                    raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
                setting_up.callback(os.close, file := files[0])
            memory = mmap.mmap(file, size)
    return Host(hosts, world.rank, memory, links)


def _place() -> tuple[str, Path]:
    """Equal for processes that can reach one another's abstract sockets."""
    return Path("/proc/sys/kernel/random/boot_id").read_text(), Path("/proc/self/ns/net").readlink()


def _accept(listener: socket.socket, names: list[bytes]) -> list[socket.socket]:
    """Anyone on the host can connect, but only a rank holds its name."""
    links: dict[bytes, socket.socket] = {}
    while len(links) < len(names):
        link, name = listener.accept()
        if name in names:
            links[name] = link
        else:
            link.close()
    return [links[name] for name in names]


@contextmanager
def _agreed(world: World) -> Iterator[None]:
    own = None
    try:
        yield
    except OSError as error:
        own = f"rank {world.rank}: {error.strerror}"
    if problem := next(filter(None, world.all_gather(own)), None):
        raise CannotShare(problem)
