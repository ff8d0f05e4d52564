"""Keeping the cache's folder to its size limit, without taking an entry from a job that reads it.

The folder may hold other files, which are left alone.
"""

import fcntl
import os
import secrets
import time
import weakref
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from ddp_suite.runs.locks import holding

_ENTRY = "[0-9a-f]" * 24


class Lease:
    """The entries that a job reads, listed in one file that is locked for as long as this object lives.

    A lock on each entry would take a descriptor for each of thousands of shards.
    """

    def __init__(self, folder: Path, entries: Iterable[Path] = ()) -> None:
        self._folder = folder
        self._entries: set[Path] = set()
        self._file: int | None = None
        for entry in entries:
            self.add(entry)

    def __reduce__(self) -> tuple[type, tuple[Path, list[Path]]]:
        """The process that is sent the data takes a lease of its own."""
        return Lease, (self._folder, list(self._entries))

    def add(self, entry: Path) -> None:
        with suppress(OSError):  # Nobody prunes a folder that cannot be written.
            os.utime(entry, ns=(time.time_ns(), entry.stat().st_mtime_ns))
            if entry not in self._entries:
                self._entries.add(entry)
                os.write(self._opened(), f"{entry.stem}\n".encode())

    def _opened(self) -> int:
        if self._file is None:
            draft = self._folder / f".lease-{os.getpid()}-{secrets.token_hex(4)}.lock"
            self._file = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
            weakref.finalize(self, os.close, self._file)  # Forks keep the lock until the last one closes.
            with suppress(OSError):
                fcntl.flock(self._file, fcntl.LOCK_EX)
            draft.rename(draft.with_name(draft.name[1:]))  # Only now, or it could be taken for a dead job's.
        return self._file


def make_room(folder: Path, limit_bytes: float, needed: int) -> bool:
    """False, with nothing removed, if the entries that are in use leave too little."""
    in_use = _in_use(folder)
    if (
        needed + sum(status.st_size for entry, status in _entries(folder).items() if entry.stem in in_use)
        > limit_bytes
    ):
        return False
    prune(folder, limit_bytes - needed)
    return True


def prune(folder: Path, limit_bytes: float) -> None:
    """Removes what killed builds have left, and then the entries that have been unused the longest."""
    for partial in folder.glob(f".{_ENTRY}.*.partial"):
        with suppress(OSError), holding(folder / f"{partial.name[1:25]}.lock", wait_seconds=0):
            partial.unlink()
    in_use = _in_use(folder)
    entries = _entries(folder)
    size = sum(status.st_size for status in entries.values())
    for entry, status in sorted(entries.items(), key=lambda entry: entry[1].st_atime):
        if size > limit_bytes and entry.stem not in in_use and remove(entry):
            size -= status.st_size


def remove(entry: Path) -> bool:
    """Unless a process is building, opening or reading it."""
    with suppress(OSError), holding(entry.with_suffix(".lock"), wait_seconds=0):
        if entry.stem not in _in_use(entry.parent):
            entry.with_suffix(".json").unlink(missing_ok=True)
            entry.unlink(missing_ok=True)
            return True
    return False


def _entries(folder: Path) -> dict[Path, os.stat_result]:
    entries = {}
    for entry in (
        file
        for kind in ("pixels", "copy", "identities", "features")
        for file in folder.glob(f"{_ENTRY}.{kind}")
    ):
        with suppress(OSError):
            entries[entry] = entry.stat()
    return entries


def _in_use(folder: Path) -> set[str]:
    """Also removes the leases of jobs that have ended."""
    entries: set[str] = set()
    for lease in folder.glob("lease-[0-9]*-????????.lock"):
        with suppress(OSError, ValueError), lease.open() as file:
            if _is_held(file.fileno(), int(lease.name.split("-")[1])):
                entries.update(file.read().split())
            else:
                lease.unlink()
    return entries


def _is_held(file: int, owner: int) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:  # Without flock, only this host's jobs can be seen.
        return psutil.pid_exists(owner)
    return False
