"""Images that lie many to a file. A format needs only a `Container`, which gives image i."""

import fcntl
import hashlib
import os
import resource
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ddp_suite.data.decoding import BrokenImage, Member, reading
from ddp_suite.data.identity import UNSETTLED, Identities, hashed, identity_of, settled_before, status_of
from ddp_suite.data.images import Images, StoredImages
from ddp_suite.data.labels import as_labels
from ddp_suite.data.preprocessing import Preprocessing
from ddp_suite.data.pruning import Lease
from ddp_suite.data.randomness import Indices

T = TypeVar("T")
_MOST_OPEN_FILES = 128
_USUAL_FILE_LIMIT = 1024
MOST_IMAGE_BYTES = 2**30


class Container:
    """A file of many images. It is pickled and forked, so its open files are `opened`, or a `SpanReader`."""

    slowness = ""
    """Why it is slow to read at random, if it is."""
    _threads_share_files = False

    def __init__(self, path: str | Path, lease: Lease | None = None) -> None:
        """`lease` keeps the copy in the cache that it is read from."""
        self._lease = lease
        self.path = Path(path)
        self.size = self.path.stat().st_size
        self.contents = str(self.path.absolute())
        self.stamp = ""
        self.is_settled = True
        self.depend_on(self.path)

    def choose(self, choice: object) -> None:
        """For a file whose rows can be read in several ways, as by column."""
        self.contents += f" {choice}"
        self.stamp += f" {choice}"

    def depend_on(self, file: Path) -> None:
        """What is kept of its images is made again when this file changes."""
        status = status_of(file)
        self.stamp += f"{file.absolute()} {status}"
        self.is_settled &= status[1] < settled_before()

    def name(self, row: int) -> str:
        return f"{self.path}[{row}]"

    def read(self, row: int) -> bytes | NDArray[Any]:
        """An image file's bytes, or values as height x width x bands."""
        raise NotImplementedError

    def fingerprint(self, row: int) -> bytes:
        return b"%d %d\0" % (self.size, row)

    def opened(self, open_it: Callable[..., T], *arguments: Any) -> T:
        """This thread's own, since another, or a fork, would share the position in the file."""
        owner = os.getpid() if self._threads_share_files else threading.get_native_id()
        found: T = _opened(owner, self.stamp, open_it, *arguments)
        return found


@lru_cache(_MOST_OPEN_FILES)
def _opened(_owner: int, _stamp: str, open_it: Callable[..., Any], *arguments: Any) -> Any:
    return open_it(*arguments)


class SpanReader:
    """Keeps its file open, since on Lustre each open is a request to the metadata server."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor: int | None = None

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return SpanReader, (self._path,)

    def read(self, start: int, size: int) -> bytes:
        if size > MOST_IMAGE_BYTES:
            raise ValueError("it is larger than 1 GiB")
        if self._descriptor:
            return os.pread(self._descriptor, size, start)
        with self._path.open("rb", buffering=0) as file:
            with suppress(OSError, ValueError):  # With none to spare, it is opened anew each time.
                self._descriptor = _spare_descriptor(file.fileno())
                weakref.finalize(self, os.close, self._descriptor)
            return os.pread(file.fileno(), size, start)


def _spare_descriptor(descriptor: int) -> int:
    """A copy above the usual limit, so that thousands of shards take none that other code counts on."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, _USUAL_FILE_LIMIT)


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

    def followed_by(self, other: Images) -> Images:
        if not isinstance(other, PackedImages):
            return super().followed_by(other)
        places = np.concatenate([self._places, other._places + np.array([len(self.containers), 0])])
        labels = np.concatenate([self.labels, other.labels])
        return PackedImages([*self.containers, *other.containers], places, labels)

    def fingerprint(self) -> bytes:
        digest = hashlib.sha256()
        for container, row in map(self._find, range(len(self))):
            digest.update(container.fingerprint(row))
        return digest.digest()

    def identity(self, sample: int) -> int:
        with suppress(BrokenImage):
            if len(content := self.stored(sample).content):
                return identity_of(content)
        return identity_of(os.fsencode(self.path(sample)))

    def versions(self) -> tuple[Identities, Identities]:
        def for_each(describe: Callable[[Container], str]) -> Identities:
            own = [identity_of(os.fsencode(describe(container))) for container in self.containers]
            return np.array(own, np.uint64)[numbers]

        numbers, rows = self._places.T
        is_settled = np.array([container.is_settled for container in self.containers])[numbers]
        versions = np.where(is_settled, for_each(lambda container: container.stamp), np.uint64(UNSETTLED))
        return hashed(for_each(lambda container: container.contents), rows), versions
