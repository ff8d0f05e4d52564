"""Images that lie many to a file. A format needs only a `Container`, which gives image i."""

import hashlib
import os
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ddp_suite.data.decoding import Member, reading
from ddp_suite.data.images import StoredImages
from ddp_suite.data.labels import as_labels
from ddp_suite.data.preprocessing import Preprocessing
from ddp_suite.data.pruning import Lease
from ddp_suite.data.randomness import Indices

T = TypeVar("T")
_MOST_OPEN_FILES = 128
MOST_IMAGE_BYTES = 2**30


class Container:
    """A file of many images. It is pickled and forked, so it holds no open file: `opened` does."""

    slowness = ""
    """Why it is slow to read at random, if it is."""

    def __init__(self, path: str | Path, lease: Lease | None = None) -> None:
        """`lease` keeps the copy in the cache that it is read from."""
        self._lease = lease
        self.path = Path(path)
        status = self.path.stat()
        self.size = status.st_size
        self.stamp = f"{self.path.absolute()} {status.st_size} {status.st_mtime_ns}"

    def name(self, row: int) -> str:
        return f"{self.path}[{row}]"

    def read(self, row: int) -> bytes | NDArray[Any]:
        """An image file's bytes, or values as height x width x bands."""
        raise NotImplementedError

    def fingerprint(self, row: int) -> bytes:
        return b"%d %d\0" % (self.size, row)

    def opened(self, open_it: Callable[..., T], *arguments: Any) -> T:
        """This process's own, since a fork would share the position in the file."""
        found: T = _opened(os.getpid(), self.stamp, open_it, *arguments)
        return found


@lru_cache(_MOST_OPEN_FILES)
def _opened(_process: int, _stamp: str, open_it: Callable[..., Any], *arguments: Any) -> Any:
    return open_it(*arguments)


def read_span(file: Path, start: int, size: int) -> bytes:
    if size > MOST_IMAGE_BYTES:
        raise ValueError("it is larger than 1 GiB")
    descriptor = os.open(file, os.O_RDONLY)
    try:
        return os.pread(descriptor, size, start)
    finally:
        os.close(descriptor)


class PackedImages(StoredImages):
    def __init__(self, containers: Sequence[Container], places: Indices, labels: Indices) -> None:
        """A place is a container's number and a row of it."""
        self.containers = containers
        self._places = places
        self.labels = as_labels(labels, "A container")

    def _find(self, sample: int) -> tuple[Container, int]:
        number, row = self._places[sample].tolist()
        return self.containers[number], row

    def path(self, sample: int) -> str:
        container, row = self._find(sample)
        return container.name(row)

    def stored(self, sample: int) -> Member:
        container, row = self._find(sample)
        with reading(name := container.name(row)):
            return Member(name, container.read(row))

    def read(self, samples: Indices, preprocessing: Preprocessing) -> list[Tensor]:
        """In stored order, so that a batch fetches no block of a container twice."""
        order = np.lexsort(self._places[samples].T[::-1])
        pictures = super().read(samples[order], preprocessing)
        return [pictures[place] for place in np.argsort(order)]

    def fingerprint(self) -> bytes:
        digest = hashlib.sha256()
        for container, row in map(self._find, range(len(self))):
            digest.update(container.fingerprint(row))
        return digest.digest()

    def stamp(self) -> bytes:
        stamps = "\0".join(container.stamp for container in self.containers)
        return hashlib.sha256(os.fsencode(stamps) + self._places.tobytes()).digest()
