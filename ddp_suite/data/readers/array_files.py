"""The arrays in .npz, .npy, HDF5 and MATLAB files, and reading their rows where they lie."""

import re
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import suppress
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
_LARGEST_INFLATED = 2**18  # To read one image.
_LARGEST_COPIED = 2**28  # At once.


@dataclass(frozen=True)
class Array:
    path: Path
    key: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    other_files: tuple[Path, ...] = ()
    """Those that an HDF5 file's link or virtual array leads to."""
    axes: tuple[int, ...] | None = None
    """Of a MATLAB file's array, in the order of `shape`."""

    @property
    def name(self) -> str:
        return self.key or self.path.stem

    @property
    def is_pickled(self) -> bool:
        return self.dtype.hasobject and self.path.suffix.lower() in (".npy", ".npz")

    def __str__(self) -> str:
        return f"{self.name} {self.shape}"

    def load(self) -> Any:
        """Whole only from an .npz or a MATLAB file."""
        return _load(self.path, self.key, self.axes)


def _load(path: Path, key: str, axes: tuple[int, ...] | None = None) -> Any:
    if axes:
        return np.transpose(_matlab_variable(path, key), axes)
    if not key:
        return np.load(path, mmap_mode="r")
    if path.suffix.lower() == ".npz":
        with np.load(path) as file:
            return file[key]
    return _open_hdf5(path)[key]


def _open_hdf5(path: Path) -> Any:
    library = import_extra("h5py", "hdf5")
    with suppress(OSError):  # It refuses if the user's script has the file open, with locks.
        return library.File(path, "r", locking=False)  # Lustre and read-only mounts may lack them.
    return library.File(path, "r")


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
        if path.suffix.lower() == ".mat":
            return _matlab_arrays(path)
        return list(_hdf5_arrays(path, _open_hdf5(path)))


def _hdf5_arrays(path: Path, group: Any, prefix: str = "", met: set[Any] | None = None) -> Iterator[Array]:
    """Each once, and through links to other files, which h5py's own `visit` passes over."""
    met = {group.id} if met is None else met
    links = {name: group.get(name, getlink=True) for name in sorted(group)}
    for name in sorted(
        links, key=lambda name: hasattr(links[name], "path")
    ):  # An array's own name comes first.
        if (inner := group.get(name)) is None and hasattr(links[name], "filename"):
            raise ValueError(f"{prefix}{name} links to {links[name].filename}, which is missing or lacks it")
        if inner is None or inner.id in met:
            continue
        met.add(inner.id)
        if hasattr(inner, "keys"):
            yield from _hdf5_arrays(path, inner, f"{prefix}{name}/", met)
        elif getattr(inner, "shape", None):
            home = Path(inner.file.filename)
            sources = (
                {home.parent / own.file_name for own in inner.virtual_sources()}
                if inner.is_virtual
                else set()
            )
            if missing := [file for file in sources if not file.exists()]:  # It would be read as zeros.
                raise ValueError(f"{prefix}{name} is made of {missing[0]}, which is missing")
            yield Array(
                path,
                prefix + name,
                inner.shape,
                inner.dtype,
                tuple(sorted({home, *sources} - {path, home.parent})),
            )


def _is_hdf5(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(10) == b"MATLAB 7.3"


def _matlab_variable(path: Path, key: str) -> NDArray[Any]:
    """With its axes as MATLAB shows them."""
    from scipy.io import loadmat

    if _is_hdf5(path):
        return np.transpose(_open_hdf5(path)[key][()])
    return np.asarray(loadmat(str(path), variable_names=[key])[key])


def _matlab_arrays(path: Path) -> list[Array]:
    """Those of numbers, with the images along the first axis. MATLAB has them along the last."""
    from scipy.io import whosmat

    if _is_hdf5(path):
        listed = [(own.key, own.shape[::-1], own.dtype.name) for own in _hdf5_arrays(path, _open_hdf5(path))]
    else:
        try:
            listed = whosmat(str(path))
        except Exception as error:  # A damaged file can fail in any way.
            raise ValueError(f"it is damaged, or no MATLAB file ({error})") from error
    listed = [own for own in listed if re.fullmatch(r"u?int\d+|float\d+|double|single|logical", own[2])]
    counts = {max(shape) for _, shape, _ in listed if len(shape) == 2}
    arrays = []
    for key, shape, kind in listed:
        axes = tuple(range(len(shape)))
        is_first = shape[0] >= shape[1] if len(shape) == 2 else _has_images_first(shape, counts)
        axes = axes if is_first else (axes[-1], *axes[:-1])
        dtype = np.dtype("uint8" if kind == "logical" else kind)
        arrays.append(Array(path, key, tuple(shape[axis] for axis in axes), dtype, axes=axes))
    return arrays


def _has_images_first(shape: tuple[int, ...], counts: set[int]) -> bool:
    """By the labels' count, or else by where the channels are."""
    if (shape[0] in counts) != (shape[-1] in counts):
        return shape[0] in counts
    return len(shape) == 4 and shape[3] in (1, 3) and shape[2] not in (1, 3)


class ArrayRows(Container):
    _threads_share_files = True

    def __init__(self, array: Array, channel_axis: str | None, cache: Cache) -> None:
        super().__init__(array.path, cache.lease)
        self.choose(f"{array.key} {channel_axis}")
        self._key = array.key
        for file in array.other_files:
            self.depend_on(file)
        self._source = (array.path, array.key, array.axes)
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
        if array.path.suffix.lower() in (".npz", ".mat") and size > _LARGEST_IN_MEMORY:
            self._source = self._unpacked(array, size, cache), "", None
        elif not array.key:
            array.load()  # Finds a file that is cut off.
        elif array.path.suffix.lower() not in (".npz", ".mat"):
            self._copy_if_chunks_are_deep(array, size, cache)

    def _copy_if_chunks_are_deep(self, array: Array, size: int, cache: Cache) -> None:
        """HDF5 inflates whole chunks, and h5py's own hold a few pixels each of hundreds of images."""
        values = array.load()
        depth = values.chunks[0] if values.compression else 1
        if depth == 1 or depth * size // len(values) <= _LARGEST_INFLATED:
            return

        def write(copy: IO[bytes]) -> None:
            header = {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
            np.lib.format.write_array_header_2_0(copy, header)
            at_once = max(1, min(depth, _LARGEST_COPIED * len(values) // size))
            for start in range(0, len(values), at_once):
                copy.write(values[start : start + at_once].data)

        if copy := cache.copy(f"{self.path.absolute()} {self._key}", self.stamp, size, write):
            self._source = copy, "", None
        else:
            self.slowness = (
                "Compressed chunks of many images are slow to read at random. Leave loader.cache on, with "
                "room for a copy, or write chunks of one image."
            )

    def _unpacked(self, array: Array, size: int, cache: Cache) -> Path:
        def write(copy: IO[bytes]) -> None:
            if array.axes:
                np.save(copy, np.ascontiguousarray(array.load()))
                return
            with zipfile.ZipFile(self.path) as archive:
                shutil.copyfileobj(archive.open(f"{self._key}.npy"), copy)

        if copy := cache.copy(f"{self.path.absolute()} {self._key}", self.stamp, size, write):
            return copy
        raise ValueError(
            f"a large {self.path.suffix} cannot be read at random. Save its arrays as .npy files, "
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
