"""A backbone's features, kept under each image's identity in a file that only grows."""

import os
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from ddp_suite.data.identity import Identities, hashed
from ddp_suite.data.randomness import Indices
from ddp_suite.errors import UserError

Values = NDArray[np.float32]
_BYTES_AT_ONCE = 2**24


class FeatureStore:
    """A record has a checksum, so what a kill or a power cut has spoilt is simply computed again."""

    def __init__(
        self,
        width: int,
        file: IO[bytes] | None = None,
        lock: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        """`file` is unbuffered, and open to append. Without one, the features last for this job."""
        self.width = width
        self._record = np.dtype([("identity", "<u8"), ("checksum", "<u8"), ("values", "<f4", (width,))])
        self._file = file or tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        self._lock = lock
        self._checked = 0
        """How many records have been looked at."""
        self._identities: Identities = np.empty(0, np.uint64)
        self._rows: Indices = np.empty(0, np.int64)

    def close(self) -> None:
        self._file.close()

    def add(self, identities: Identities, values: Values) -> None:
        records = np.empty(len(identities), self._record)
        records["identity"] = identities
        records["values"] = values
        records["checksum"] = _checksums(records)
        content = memoryview(records.tobytes())
        with self._lock():
            try:
                self._file.truncate(self._count() * self._record.itemsize)
                while content:
                    content = content[self._file.write(content) :]
            except OSError as error:
                raise UserError(
                    f"Cannot keep the features: {error.strerror}. Set loader.cache_dir, "
                    "or TMPDIR if loader.cache is off."
                ) from error

    def rows(self, identities: Identities) -> Indices:
        """Where each lies, or -1."""
        self._catch_up()
        if not len(self._rows):
            return np.full(len(identities), -1)
        places = np.searchsorted(self._identities, identities).clip(max=len(self._rows) - 1)
        return np.where(self._identities[places] == identities, self._rows[places], -1)

    def read(self, rows: Indices) -> Values:
        """Not through a memory map, whose pages would count as this process's memory."""
        starts = np.flatnonzero(np.diff(rows, prepend=-2) != 1)
        runs = zip(rows[starts].tolist(), np.diff(starts, append=len(rows)).tolist(), strict=True)
        content = b"".join(self._bytes(first, count) for first, count in runs)
        return np.array(np.frombuffer(content, self._record)["values"])

    def _bytes(self, first: int, count: int) -> bytes:
        return os.pread(self._file.fileno(), count * self._record.itemsize, first * self._record.itemsize)

    def _count(self) -> int:
        return os.fstat(self._file.fileno()).st_size // self._record.itemsize

    def _catch_up(self) -> None:
        with self._lock():  # Another job may be adding some.
            count = self._count()
        identities = [self._identities]
        rows = [self._rows]
        step = max(1, _BYTES_AT_ONCE // self._record.itemsize)
        for first in range(self._checked, count, step):
            records = np.frombuffer(self._bytes(first, min(step, count - first)), self._record)
            whole = np.flatnonzero(records["checksum"] == _checksums(records))
            identities.append(records["identity"][whole])
            rows.append(first + whole)
        if count > self._checked:
            self._identities, firsts = np.unique(np.concatenate(identities), return_index=True)
            self._rows = np.concatenate(rows)[firsts]
            self._checked = count


def _checksums(records: NDArray[Any]) -> Identities:
    sums = records["values"].view(np.uint32).sum(axis=1, dtype=np.uint64)
    return hashed(records["identity"], sums + np.uint64(1))


@dataclass(frozen=True)
class Features:
    """Of some images, in their order. They are read when they are asked for."""

    store: FeatureStore
    rows: Indices

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, samples: Indices | slice) -> Values:
        return self.store.read(self.rows[samples])

    def select(self, samples: Indices) -> "Features":
        return Features(self.store, self.rows[samples])
