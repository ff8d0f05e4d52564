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
from ddp_suite.data.identity import (
    UNSETTLED,
    Identities,
    hashed,
    hashed_texts,
    identity_of,
    identity_of_file,
    settled_before,
    status_of,
)
from ddp_suite.data.labels import Labels, as_labels, renumbered
from ddp_suite.data.preprocessing import Pictures, Preprocessing
from ddp_suite.data.randomness import Draws, Indices
from ddp_suite.errors import UserError

Kind = TypeVar("Kind", bound="StoredImages")
_Chosen = TypeVar("_Chosen", bound="Images")
_MISSING = (-1, 0, 0, 0)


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

    def followed_by(self, other: "Images") -> "Images":
        """For `dataset.train_on_val`."""
        raise UserError(
            "dataset.train_on_val cannot join these train and val splits, which may be read differently. "
            "Give both as train, as torch's ConcatDataset does, and no val."
        )

    def renumber(self, numbers: Indices, classes: int) -> None:
        self.labels = renumbered(self.labels, numbers, classes)

    def names(self) -> list[str]:
        """What a person can find each image by: its path, or its number in the split that it came in."""
        return list(map(str, range(len(self))))

    def fingerprint(self) -> bytes:
        """The same for the same data, wherever it lies. No file is read for it."""
        raise NotImplementedError

    @cached_property
    def identities(self) -> Identities:
        """Of each image's content."""
        raise NotImplementedError

    def _with_known(self, chosen: _Chosen, samples: Indices, *names: str) -> _Chosen:
        """A selection, with its part of what has been found out about each image."""
        vars(chosen).update({name: own[samples] for name, own in vars(self).items() if name in names})
        return chosen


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
        known = {name: own for name, own in vars(self).items() if name in ("_numbers", "identities")}
        return ArrayImages, (self.pixels.numpy(), self.labels), known

    def names(self) -> list[str]:
        return super().names() if self._numbers is None else list(map(str, self._numbers))

    def read(self, samples: Indices, preprocessing: Preprocessing) -> Tensor:
        return self.pixels.index_select(0, torch.from_numpy(samples))

    def own_pixels(self) -> Tensor:
        return self.pixels

    def select(self, samples: Indices) -> "ArrayImages":
        chosen = ArrayImages(self.pixels.index_select(0, torch.from_numpy(samples)), self.labels[samples])
        chosen._numbers = samples if self._numbers is None else self._numbers[samples]
        return self._with_known(chosen, samples, "identities")

    def followed_by(self, other: Images) -> Images:
        if not (isinstance(other, ArrayImages) and other.pixels.shape[1:] == self.pixels.shape[1:]):
            return super().followed_by(other)
        pixels = torch.cat([self.own_pixels(), other.own_pixels()])
        return ArrayImages(pixels, np.concatenate([self.labels, other.labels]))

    @cached_property
    def identities(self) -> Identities:
        return np.fromiter(map(identity_of, self.own_pixels().numpy()), np.uint64, len(self))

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

    @cached_property
    def identities(self) -> Identities:
        """`Cache.identify` sets them without reading every file again."""
        return np.fromiter(map(self.identity, range(len(self))), np.uint64, len(self))

    def identity(self, sample: int) -> int:
        """One that is empty or cannot be read is like no other. Decoding names it."""
        raise NotImplementedError

    def stamp(self) -> bytes:
        """Changes with any image's content, or with their order."""
        return hashlib.sha256(self.identities.tobytes()).digest()

    def versions(self) -> tuple[Identities, Identities]:
        """For each image, a number for where it lies, and one that changes whenever its file may have."""
        raise NotImplementedError

    def read(self, samples: Indices, preprocessing: Preprocessing) -> list[Tensor]:
        return [torch.from_numpy(decode(self.stored(sample), *preprocessing.decoding)) for sample in samples]

    def select(self: Kind, samples: Indices) -> Kind:
        chosen = copy.copy(self)
        chosen._places = self._places[samples]
        chosen.labels = self.labels[samples]
        chosen.part_of = None
        return self._with_known(chosen, samples, "identities")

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
        return self._with_known(chosen, samples, "identities", "_status")

    def followed_by(self, other: Images) -> Images:
        if not isinstance(other, FileImages):
            return super().followed_by(other)
        return FileImages([*self.names(), *other.names()], np.concatenate([self.labels, other.labels]))

    def fingerprint(self) -> bytes:
        return self._names_and_sizes

    @cached_property
    def _names_and_sizes(self) -> bytes:
        digest = hashlib.sha256()
        for path, size in zip(self._places, self._status[:, 0].tolist(), strict=True):
            if size >= 0:
                digest.update(name_and_size(path, size))
        return digest.digest()

    def identity(self, sample: int) -> int:
        with suppress(OSError):
            if self._status[sample, 0] > 0:
                return identity_of_file(self._places[sample])
        return identity_of(self._places[sample])

    def versions(self) -> tuple[Identities, Identities]:
        sizes, changed, *_ = self._status.T
        is_settled = (sizes > 0) & (changed < settled_before())
        return hashed_texts(self._places), np.where(is_settled, hashed(*self._status.T), np.uint64(UNSETTLED))

    @cached_property
    def _status(self) -> Indices:
        """Asked for once, since a parallel file system is slow to answer for each file."""
        if self.part_of and isinstance(whole := self.part_of[0], FileImages):
            return whole._status[self.part_of[1]]
        return np.fromiter(map(_status_if_any, self._places), np.dtype((np.int64, 4)), len(self))


def _status_if_any(path: bytes) -> tuple[int, int, int, int]:
    try:
        return status_of(path)
    except OSError:  # Decoding names it.
        return _MISSING


def name_and_size(path: bytes, size: int) -> bytes:
    """A file's part of a fingerprint, whether or not it lies in an archive."""
    return b"%s %d\0" % (path.rpartition(b"/")[2], size)
