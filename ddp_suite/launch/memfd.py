"""Files that lie in memory and have no path, for processes to share."""

import ctypes
import os

_MFD_CLOEXEC = 1


def memory_file(name: str) -> int:
    """A descriptor. Not os.memfd_create, which many of conda's and uv's Pythons lack."""
    file: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if file < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return file
