"""Files decoded once and memory-mapped, so that all ranks on a host share one copy.

A cache holds exactly what decoding gives. An entry is a file of pixels that
ends with their shapes, and an index that is removed first and written last: an interrupted build leaves none.
"""

import hashlib
import itertools
import json
import logging
import math
import os
import shutil
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any, Literal, TypeVar

import numpy as np
import psutil
import torch
from torch import Tensor

from ddp_suite.data import pruning
from ddp_suite.data.decoding import BrokenImage, decode, open_image
from ddp_suite.data.feature_store import FeatureStore
from ddp_suite.data.identity import UNSETTLED, Identities
from ddp_suite.data.images import Images, Rows, StoredImages
from ddp_suite.data.preprocessing import Decoding, Preprocessing
from ddp_suite.data.randomness import Indices
from ddp_suite.data.threads import map_samples
from ddp_suite.errors import UserError, counted, some
from ddp_suite.runs.files import atomic_write, read_json
from ddp_suite.runs.locks import holding

log = logging.getLogger(__name__)
T = TypeVar("T")
_FORMAT = 2  # Part of every entry's name, so an entry of another format is never opened.
_NONE_KNOWN: Identities = np.zeros((3, 1), np.uint64)
_FILES_A_TASK = 256


def default_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ddp-suite")


class _MixedSizes(Images):
    def __init__(self, pixels: Tensor, shapes: Indices, rows: Indices, labels: Indices) -> None:
        ends = shapes.prod(axis=1).cumsum()
        self._pixels = pixels
        self._shapes = shapes[rows]
        self._ends = ends[rows]
        self.labels = labels

    def read(self, samples: Indices, preprocessing: Preprocessing) -> list[Tensor]:
        spans = zip(self._ends[samples].tolist(), self._shapes[samples].tolist(), strict=True)
        return [self._pixels[end - math.prod(shape) : end].view(shape) for end, shape in spans]


def _mapped(file: Path, labels: Indices, rows: Indices) -> Images:
    """Pictures of one size are an array, which is cut a batch at a time and can live on a GPU."""
    content = np.memmap(file, np.uint8, "c")
    shape_bytes = 3 * 4 * len(labels)
    shapes = np.frombuffer(content[-shape_bytes:], "<u4").reshape(-1, 3).astype(np.int64)
    pixels = torch.from_numpy(content[:-shape_bytes])
    if (shapes == shapes[0]).all():
        return Rows(pixels.view(len(labels), *shapes[0].tolist()), labels, rows)
    return _MixedSizes(pixels, shapes, rows, labels[rows])


@dataclass(frozen=True)
class Cache:
    folder: Path = field(default_factory=default_cache_dir)
    mode: bool | Literal["auto"] = "auto"
    not_before: float = 0
    """Older entries are built again."""
    limit_bytes: float = math.inf

    @cached_property
    def lease(self) -> pruning.Lease:
        """Whoever reads an entry later must keep this."""
        return pruning.Lease(self.folder)

    def decoded(
        self,
        files: StoredImages,
        name: str,
        preprocessing: Preprocessing,
        name_of_whole: str = "",
        needs_the_rest: bool = True,
    ) -> Images:
        """`name` identifies the entry, so that a change of files replaces it.

        Files that were split off are cached with the rest if that is needed too, so any cut can use it.
        """
        if self.mode is False:
            return files
        entries = [(files, np.arange(len(files)), name)]
        if files.part_of and name_of_whole:
            entries.insert(1 if needs_the_rest else 0, (*files.part_of, name_of_whole))
        try:
            for entry in entries:
                if found := self._open(*entry, preprocessing.decoding, may_build=entry is entries[-1]):
                    return found
            return files
        except OSError as error:
            cause = f"Cannot keep a cache in {self.folder}: {error.strerror}. Set loader.cache_dir."
            if self.mode is True:
                raise UserError(cause) from error
            log.warning("%s Reading the files directly.", cause)
            return files

    def prune(self) -> None:
        """Once the job has opened all its entries, which keeps them."""
        pruning.prune(self.folder, self.limit_bytes)

    def identify(self, files: StoredImages) -> None:
        """Reads only those that have changed since any job last did. It is kept even if pixels are not."""
        if "identities" in vars(files):
            return
        home = os.path.commonpath([Path(files.path(sample)).absolute().parent for sample in (0, -1)])
        with suppress(OSError), self._entry(_digest(f"{home} identities")) as index_file:
            file = index_file.with_suffix(".identities")
            known = _read_identities(file, self.not_before)
            if (updated := _identify(files, known)) is not known:
                with atomic_write(file, is_private=True) as content:
                    np.savez(content, updated)
            self._take(file)
        if "identities" not in vars(files):  # The folder cannot be written.
            _identify(files, _NONE_KNOWN)

    def readable(self, files: StoredImages, name: str) -> Indices:
        """Found before training, so that every rank has the same list."""
        broken = self.remembered(f"{name} broken", "broken", files.stamp().hex(), lambda: find_broken(files))
        if broken:
            listed = some(map(files.path, broken), limit=20)
            log.warning("Skipping %s: %s.", counted(len(broken), "broken file"), listed)
        return np.setdiff1d(np.arange(len(files)), broken)

    def remembered(self, name: str, key: str, stamp: str, find: Callable[[], list[T]]) -> list[T]:
        """What takes a pass over the data to find, so that one process of a host does it for all."""
        try:
            with self._entry(_digest(name)) as index_file:
                if not (index := self._fresh_index(index_file, stamp)):
                    index = {"stamp": stamp, key: find()}
                    _write_index(index_file, index)
            return list(index[key])
        except OSError:
            return find()

    def note(self, name: str, figures: dict[str, float]) -> None:
        """For `recall`."""
        if self.mode is not False:
            with suppress(OSError), self._entry(_digest(name)) as index_file:
                _write_index(index_file, {"stamp": "", "figures": figures})

    def recall(self, name: str) -> dict[str, float]:
        index = {} if self.mode is False else self._fresh_index(self.folder / f"{_digest(name)}.json", "")
        return dict(index.get("figures", {}))

    def features(self, name: str, width: int, images: int) -> FeatureStore | None:
        """One entry for all that a backbone has seen. None without room to begin it with these images."""
        if self.mode is False:
            return None
        try:
            with self._entry(_digest(f"{name} features")) as index_file:
                file = index_file.with_suffix(".features")
                if not (self._fresh_index(index_file, str(width)) and file.exists()):
                    file.unlink(missing_ok=True)
                    if not pruning.make_room(self.folder, self.limit_bytes, 4 * width * images):
                        return None
                    file.touch(0o600)
                    _write_index(index_file, {"stamp": str(width)})
                self._take(file)
                self.prune()
                lock = partial(holding, index_file.with_suffix(".lock"))
                return FeatureStore(width, file.open("a+b", buffering=0), lock)
        except OSError as error:
            log.warning("Cannot keep a cache in %s: %s. Set loader.cache_dir.", self.folder, error.strerror)
            return None

    def copy(self, name: str, stamp: str, size: int, write: Callable[[IO[bytes]], object]) -> Path | None:
        """A container in a form that can be read at random, of about `size` bytes. None without room."""
        if self.mode is False:
            return None
        try:
            # Each version has an entry of its own, since each of a job's workers opens its copy by name.
            container = _digest(f"{name} copy")[:12]
            with self._entry(container + _digest(stamp)[:12]) as index_file:
                if not self._is_whole(index_file, copy := index_file.with_suffix(".copy"), stamp):
                    for earlier in set(self.folder.glob(f"{container}*.copy")) - {copy}:
                        pruning.remove(earlier)
                    if not pruning.make_room(self.folder, self.limit_bytes, size):
                        return None
                    if size > shutil.disk_usage(self.folder).free / 2:
                        return None
                    with atomic_write(copy, is_private=True) as file:
                        write(file)
                    _write_index(index_file, {"stamp": stamp, "bytes": copy.stat().st_size})
                self._take(copy)
                return copy
        except OSError as error:
            if not error.errno:  # It is the container's fault, not the file system's.
                raise
            log.warning("Cannot keep a cache in %s: %s. Set loader.cache_dir.", self.folder, error.strerror)
            return None

    def _is_whole(self, index_file: Path, content: Path, stamp: str) -> bool:
        index = self._fresh_index(index_file, stamp)
        return bool(index) and content.exists() and content.stat().st_size == index["bytes"]

    def _take(self, content: Path) -> None:
        self.lease.add(content)
        with suppress(OSError):  # It may be another user's.
            content.chmod(0o600)

    @contextmanager
    def _entry(self, entry: str) -> Iterator[Path]:
        """Gives its index file, under its lock."""
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        if self.folder == default_cache_dir():
            with suppress(OSError):
                self.folder.chmod(0o700)
        with holding(self.folder / f"{entry}.lock"):
            yield self.folder / f"{entry}.json"

    def _fresh_index(self, file: Path, stamp: str) -> dict[str, Any]:
        with suppress(UserError):
            if (index := read_json(file)).get("stamp") == stamp and file.stat().st_mtime >= self.not_before:
                return index
        return {}

    def _open(
        self, files: StoredImages, rows: Indices, name: str, settings: Decoding, may_build: bool
    ) -> Images | None:
        name = f"{name} {settings if settings.levels else settings[:2]}"
        if not (may_build or (self.folder / f"{_digest(name)}.json").exists()):
            return None
        self.identify(files)
        stamp = files.stamp().hex()
        with self._entry(_digest(name)) as index_file:
            if not self._is_whole(index_file, pixels := index_file.with_suffix(".pixels"), stamp):
                for stale in (index_file, pixels):  # A job that has mapped it reads on.
                    stale.unlink(missing_ok=True)
                if not (may_build and self._has_room(_estimate_bytes(files, *settings[:2]))):
                    return None
                _build(pixels, files, settings)
                _write_index(index_file, {"stamp": stamp, "bytes": pixels.stat().st_size})
            self._take(pixels)
            return _mapped(pixels, files.labels, rows)

    def _has_room(self, needed: int) -> bool:
        """Makes room, if the entry is to be built."""
        if self.mode is True:
            pruning.prune(self.folder, self.limit_bytes - needed)
        elif needed > psutil.virtual_memory().total / 2 or not pruning.make_room(
            self.folder, self.limit_bytes, needed
        ):
            return False
        free = shutil.disk_usage(self.folder).free
        if self.mode is True and needed > free:
            raise UserError(
                f"The cache needs about {needed / 1e9:.1f} GB, and {self.folder} has {free / 1e9:.1f}. "
                "Set loader.cache_dir, or lower dataset.decode_size."
            )
        return self.mode is True or needed < free / 2


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(f"{_FORMAT} {text}")).hexdigest()[:24]


def _write_index(file: Path, index: dict[str, Any]) -> None:
    with atomic_write(file, is_private=True) as content:
        content.write(json.dumps(index).encode())


def _read_identities(file: Path, not_before: float) -> Identities:
    """Three rows: places in rising order, their versions, and their identities."""
    with suppress(OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile):
        if file.stat().st_mtime >= not_before:
            with np.load(file) as stored:
                return np.asarray(stored["arr_0"])
    return _NONE_KNOWN


def _identify(files: StoredImages, known: Identities) -> Identities:
    """Sets the files' identities. Returns `known` with what was learnt, or itself if nothing was."""
    places, versions = files.versions()
    rows = np.searchsorted(known[0], places).clip(max=known.shape[1] - 1)
    is_known = (known[0, rows] == places) & (known[1, rows] == versions) & (versions != UNSETTLED)
    identities = known[2, rows]
    unknown = np.flatnonzero(~is_known)
    read = map_samples(files.identity, unknown, "Identifying", _FILES_A_TASK)
    identities[unknown] = np.fromiter(read, np.uint64, len(unknown))
    files.identities = identities
    if not len(unknown):
        return known
    both = np.hstack([np.stack([places, versions, identities]), known])
    return both[:, np.unique(both[0], return_index=True)[1]]


def _build(pixels: Path, files: StoredImages, settings: Decoding) -> None:
    shapes = []
    with atomic_write(pixels, is_private=True) as file:
        for picture in map_samples(
            lambda n: decode(files.stored(n), *settings), range(len(files)), "Caching"
        ):
            file.write(picture.data)
            shapes.append(picture.shape)
        file.write(np.array(shapes, "<u4").tobytes())


def find_broken(files: StoredImages) -> list[int]:
    def is_broken(sample: int) -> bool:
        try:
            decode(files.stored(sample), None, shorter_side=32, levels=(0, 1))
        except BrokenImage:
            return True
        return False

    samples = range(len(files))
    return list(itertools.compress(samples, map_samples(is_broken, samples, "Checking")))


def _estimate_bytes(files: StoredImages, channels: int, decode_size: int | None) -> int:
    pixels = []
    for sample in range(0, len(files), max(1, len(files) // 64)):
        with open_image(files.stored(sample)) as image:
            scale = min(1.0, (decode_size or np.inf) / min(image.size))
            pixels.append(math.prod(image.size) * scale**2)
    return int(np.mean(pixels) * channels * len(files))
