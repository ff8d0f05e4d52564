"""The arrays in .npz, .npy and HDF5 files, and reading their rows where they lie."""

import shutil
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from ddp_suite.data.bands import MAX_PIXELS
from ddp_suite.data.cache import Cache
from ddp_suite.data.packed import Container
from ddp_suite.data.readers.archives import indexing
from ddp_suite.errors import import_extra

_LARGEST_IN_MEMORY = 2**25


@dataclass(frozen=True)
class Array:
    path: Path
    key: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def name(self) -> str:
        return self.key or self.path.stem

    @property
    def is_pickled(self) -> bool:
        return self.dtype.hasobject and self.path.suffix.lower() in (".npy", ".npz")

    def __str__(self) -> str:
        return f"{self.name} {self.shape}"

    def load(self) -> Any:
        """Whole only from an .npz."""
        return _load(self.path, self.key)


def _load(path: Path, key: str) -> Any:
    if not key:
        return np.load(path, mmap_mode="r")
    if path.suffix.lower() == ".npz":
        with np.load(path) as file:
            return file[key]
    # Without locks, which Lustre and read-only mounts may lack.
    return import_extra("h5py", "hdf5").File(path, "r", locking=False)[key]


def list_arrays(path: Path) -> list[Array]:
    """From headers alone."""

    def from_header(key: str, file: IO[bytes]) -> Array:
        is_first_version = np.lib.format.read_magic(file) == (1, 0)
        read = (
            np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
        )
        shape, _, dtype = read(file)
        return Array(path, key, shape, dtype)

    with indexing(path):
        if path.suffix.lower() == ".npy":
            with path.open("rb") as file:
                return [from_header("", file)]
        if path.suffix.lower() == ".npz":
            with zipfile.ZipFile(path) as archive:
                return [
                    from_header(n[:-4], archive.open(n)) for n in archive.namelist() if n.endswith(".npy")
                ]
        top = _load(path, "/")
        keys = list[str]()
        top.visit(keys.append)
        return [
            Array(path, key, top[key].shape, top[key].dtype)
            for key in keys
            if getattr(top[key], "shape", None)
        ]


class ArrayRows(Container):
    def __init__(self, array: Array, channel_axis: str | None, cache: Cache) -> None:
        super().__init__(array.path, cache.lease)
        self.stamp = f"{self.stamp} {array.key} {channel_axis}"
        self._key = array.key
        self._source = (array.path, array.key)
        sides = array.shape[1:]
        if np.prod(sides, dtype=float) > 4 * MAX_PIXELS:
            raise ValueError(f"the images of {array} are too large")
        if len(sides) == 3 and not channel_axis:
            ends = {"first": sides[0] < min(sides[1:]), "last": sides[2] < min(sides[:2])}
            if not (channel_axis := next((end for end, is_shortest in ends.items() if is_shortest), None)):
                raise ValueError(
                    f"either end of {array} may be the channels. Set dataset.channel_axis=first or last"
                )
        self._has_channels_first = len(sides) == 3 and channel_axis == "first"
        size = int(np.prod(array.shape)) * array.dtype.itemsize
        if array.path.suffix.lower() == ".npz" and size > _LARGEST_IN_MEMORY:
            self._source = self._unpacked(size, cache), ""
        elif not array.key:
            array.load()  # Finds a file that is cut off.

    def _unpacked(self, size: int, cache: Cache) -> Path:
        def write(copy: IO[bytes]) -> None:
            with zipfile.ZipFile(self.path) as archive:
                shutil.copyfileobj(archive.open(f"{self._key}.npy"), copy)

        if copy := cache.copy(f"{self.path.absolute()} {self._key}", self.stamp, size, write):
            return copy
        raise ValueError(
            "a large .npz cannot be read at random. Unzip it to .npy files, "
            "or leave loader.cache on, with room for a copy in loader.cache_dir and loader.cache_limit_gb"
        )

    def name(self, row: int) -> str:
        return f"{self.path} {self._key}".strip() + f"[{row}]"

    def read(self, row: int) -> NDArray[Any]:
        values = np.asarray(self.opened(_load, *self._source)[row])
        values = values * np.uint8(255) if values.dtype == bool else values
        return (
            np.moveaxis(values, 0, 2) if self._has_channels_first else values.reshape(*values.shape[:2], -1)
        )
