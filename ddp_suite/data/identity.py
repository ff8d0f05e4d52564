"""An image is known by its content: 64 bits of its SHA-256.

Among a million images, two share an identity by chance once in 30 million data sets.
"""

import hashlib
import os
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ddp_suite.data.randomness import mixed

Identities = NDArray[np.uint64]
NO_IDENTITIES: Identities = np.empty(0, np.uint64)
UNSETTLED = 0
"""The version of a file that must be read again each time."""
_CLOCK_TICK_NS = 2 * 10**9  # The coarsest that file systems have.


def identity_of(content: bytes | NDArray[Any]) -> int:
    if isinstance(content, bytes):
        digest = hashlib.sha256(content)
    else:
        digest = hashlib.sha256(np.ascontiguousarray(content).data)
        digest.update(b"%r" % (content.shape[:2],))
    return int.from_bytes(digest.digest()[:8], "little")


def identity_of_file(path: bytes) -> int:
    digest = hashlib.sha256()
    file = os.open(path, os.O_RDONLY)
    try:
        while block := os.read(file, 2**16):
            digest.update(block)
    finally:
        os.close(file)
    return int.from_bytes(digest.digest()[:8], "little")


def hashed(*columns: NDArray[Any]) -> Identities:
    """One number for each row of these columns of whole numbers."""
    state = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        state = mixed(state + column.astype(np.uint64))
    return state


def hashed_texts(texts: NDArray[np.bytes_]) -> Identities:
    """The same for a text whatever the array's width."""
    width = -(-texts.itemsize // 8) * 8
    state = np.zeros(len(texts), np.uint64)
    for word in texts.astype(f"S{width}").view(np.uint64).reshape(len(texts), width // 8).T:
        state = np.where(word, mixed(state + word), state)
    return state


def status_of(path: str | bytes | os.PathLike[str]) -> tuple[int, int, int, int]:
    """Size, time of change, time of modification and inode. `mv` and `cp -p` keep the first and third."""
    status = os.stat(path)  # noqa: PTH116
    return status.st_size, status.st_ctime_ns, status.st_mtime_ns, status.st_ino % 2**63


def settled_before() -> int:
    """A file that changed later could change again without its times showing it."""
    return time.time_ns() - _CLOCK_TICK_NS
