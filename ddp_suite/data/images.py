"""Labelled images: in memory, or stored and decoded when they are read."""

import copy
import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ddp_suite.data.bands import Pixels
from ddp_suite.data.decoding import Stored, decode
from ddp_suite.data.labels import Labels, as_labels, renumbered
from ddp_suite.data.preprocessing import Pictures, Preprocessing
from ddp_suite.data.randomness import Draws, Indices
from ddp_suite.errors import UserError

Kind = TypeVar("Kind", bound="StoredImages")


class Images:
    labels: Labels

    def __len__(self) -> int:
        return len(self.labels)

    def read(self, samples: Indices, preprocessing: Preprocessing) -> Pictures:
        raise NotImplementedError

    def load(self, draws: Draws, preprocessing: Preprocessing) -> tuple[Pictures, Indices]:
        """Pictures and labels. A split with no randomness of its own needs only `draws.samples`."""
        return self.read(draws.samples, preprocessing), self.labels[draws.samples]

    def select(self, samples: Indices) -> "Images":
        raise NotImplementedError

    def split_off(self, samples: Indices) -> "Images":
        """As `select`, when the rest will be used too."""
        return self.select(samples)

    def renumber(self, numbers: Indices, classes: int) -> None:
        self.labels = renumbered(self.labels, numbers, classes)

    def names(self) -> list[str]:
        """What a person can find each image by: its path, or its number in the split that it came in."""
        return list(map(str, range(len(self))))

    def fingerprint(self) -> bytes:
        """The same for the same data, wherever it lies."""
        raise NotImplementedError


class ArrayImages(Images):
    """uint8 pixels as images x height x width, with or without a last axis of channels."""

    _numbers: Indices | None = None

    def __init__(self, pixels: Pixels | Tensor, labels: Sequence[Any] | Labels) -> None:
        stack = torch.as_tensor(
            np.require(pixels, requirements=["C", "W"]) if isinstance(pixels, np.ndarray) else pixels
        )
        self.pixels = stack[..., None] if stack.dim() == 3 else stack
        self.labels = as_labels(labels, "ArrayImages")
        shape = self.pixels.shape[1:]
        has_channels_last = len(shape) == 3 and (shape[2] in (1, 3) or shape[2] < min(shape[:2]))
        if stack.dtype != torch.uint8 or not has_channels_last or len(stack) != len(labels):
            raise UserError(
                f"{len(labels)} labels need uint8 pixels of shape ({len(labels)}, height, width, channels), "
                f"not {stack.dtype} of shape {tuple(stack.shape)}."
            )

    def __reduce__(self) -> tuple[Any, ...]:
        # torch would pickle with more copies.
        return ArrayImages, (self.pixels.numpy(), self.labels), {"_numbers": self._numbers}

    def names(self) -> list[str]:
        return super().names() if self._numbers is None else list(map(str, self._numbers))

    def read(self, samples: Indices, preprocessing: Preprocessing) -> Tensor:
        return self.pixels.index_select(0, torch.from_numpy(samples))

    def own_pixels(self) -> Tensor:
        return self.pixels

    def select(self, samples: Indices) -> "ArrayImages":
        chosen = ArrayImages(self.pixels.index_select(0, torch.from_numpy(samples)), self.labels[samples])
        chosen._numbers = samples if self._numbers is None else self._numbers[samples]
        return chosen

    def fingerprint(self) -> bytes:
        return hashlib.sha256(self.pixels.contiguous().numpy().data).digest()


class Rows(ArrayImages):
    """Some of an array's images, with no copy made of them."""

    def __init__(self, pixels: Tensor, labels: Indices, rows: Indices) -> None:
        self.pixels = pixels
        self.labels = labels[rows]
        self._rows = rows

    def read(self, samples: Indices, preprocessing: Preprocessing) -> Tensor:
        return super().read(self._rows[samples], preprocessing)

    def own_pixels(self) -> Tensor:
        return self.pixels[self._rows]


class StoredImages(Images):
    """Decoded when they are read, so memory does not grow with the pixels on disk."""

    part_of: "tuple[StoredImages, Indices] | None" = None
    """The images that `split_off` took these from, and their numbers there."""
    _places: NDArray[Any]
    """Where each lies. Not a list: workers would copy every page of one by counting references."""

    def path(self, sample: int) -> str:
        raise NotImplementedError

    def stored(self, sample: int) -> Stored:
        raise NotImplementedError

    def names(self) -> list[str]:
        return list(map(self.path, range(len(self))))

    def stamp(self) -> bytes:
        """Changes when any file is touched or moved."""
        raise NotImplementedError

    def read(self, samples: Indices, preprocessing: Preprocessing) -> list[Tensor]:
        return [torch.from_numpy(decode(self.stored(sample), *preprocessing.decoding)) for sample in samples]

    def select(self: Kind, samples: Indices) -> Kind:
        chosen = copy.copy(self)
        chosen._places = self._places[samples]
        chosen.labels = self.labels[samples]
        chosen.part_of = None
        return chosen

    def split_off(self: Kind, samples: Indices) -> Kind:
        part = self.select(samples)
        part.part_of = self, samples
        return part


class FileImages(StoredImages):
    def __init__(self, paths: Sequence[str | Path], labels: Sequence[Any] | Labels) -> None:
        self._places = np.array([os.fsencode(path) for path in paths], dtype=bytes)
        self.labels = as_labels(labels, "FileImages")
        if len(self._places) != len(self.labels):
            raise UserError(f"FileImages has {len(self._places)} paths, but {len(self.labels)} labels.")

    def path(self, sample: int) -> str:
        return os.fsdecode(self._places[sample])

    def stored(self, sample: int) -> str:
        return self.path(sample)

    def select(self, samples: Indices) -> "FileImages":
        chosen = FileImages([], [])
        chosen._places = self._places[samples]
        chosen.labels = self.labels[samples]
        if "_sizes_and_times" in vars(self):
            chosen._sizes_and_times = self._sizes_and_times[samples]
        return chosen

    def fingerprint(self) -> bytes:
        """Of names and sizes: reading every byte would take as long as an epoch."""
        return self._digests[0]

    def stamp(self) -> bytes:
        return self._digests[1]

    @cached_property
    def _digests(self) -> tuple[bytes, bytes]:
        fingerprint = hashlib.sha256()
        stamp = hashlib.sha256()
        for path, size, changed in zip(self._places, *self._sizes_and_times.T, strict=True):
            if size >= 0:
                fingerprint.update(name_and_size(path, size))
                stamp.update(b"%s %d %d\0" % (path, changed, size))
        return fingerprint.digest(), stamp.digest()

    @cached_property
    def _sizes_and_times(self) -> Indices:
        """Asked for once, since a parallel file system is slow to answer for each file."""
        if self.part_of and isinstance(whole := self.part_of[0], FileImages):
            return whole._sizes_and_times[self.part_of[1]]
        found = np.full((len(self), 2), -1)
        for sample, path in enumerate(self._places):
            with suppress(OSError):  # Decoding names it.
                status = os.stat(path)  # noqa: PTH116
                found[sample] = status.st_size, status.st_mtime_ns
        return found


def name_and_size(path: bytes, size: int) -> bytes:
    """A file's part of a fingerprint, whether or not it lies in an archive."""
    return b"%s %d\0" % (path.rpartition(b"/")[2], size)
