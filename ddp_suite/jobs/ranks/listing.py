"""Under a launcher, one rank of each host lists the data for all: a parallel file system is slow at it."""

import os
import pickle
import socket
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

from ddp_suite.data import Source
from ddp_suite.data.builder import DataBuilder
from ddp_suite.data.images import StoredImages
from ddp_suite.jobs.process import Process
from ddp_suite.jobs.ranks.agreement import together


def list_once_per_host(data: DataBuilder, process: Process) -> None:
    """A rank that does not get the listing, as in a container of its own, later makes one itself."""
    rendezvous = process.rendezvous
    assert rendezvous
    hosts = rendezvous.all_gather(own := f"{socket.gethostname()} {data.name}")
    first = hosts.index(own)
    rank = process.placement.rank

    def write() -> str | None:
        if rank != first or hosts.count(own) == 1:
            return None
        with process.watchdog.during("listing the data"):
            source = data.list_data()
            if not (
                isinstance(source, Source)
                and isinstance(source.train, StoredImages)
                and source.is_cheap_to_send()
            ):
                return None
            source.fingerprint()  # It looks up every file's status, which then travels along.
            with suppress(OSError):
                file = Path(kept.enter_context(tempfile.TemporaryDirectory(prefix="ddp-suite-")), "listing")
                file.write_bytes(pickle.dumps(source))
                return str(file)
            return None

    def read(name: str | None) -> None:
        with suppress(OSError):
            if name and rank != first and Path(name).stat().st_uid == os.getuid():
                data.given = pickle.loads(Path(name).read_bytes())

    with ExitStack() as kept:
        names = rendezvous.all_gather(together(process, write))
        together(process, lambda: read(names[first]))
