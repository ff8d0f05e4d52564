"""What a data set's `_target_` returns: its classes and splits."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Dataset

from ddp_suite.data.identity import Identities
from ddp_suite.data.images import ArrayImages, Images
from ddp_suite.data.packed import PackedImages
from ddp_suite.data.preprocessing import Preprocessing
from ddp_suite.data.randomness import Indices
from ddp_suite.data.torch_images import TorchImages
from ddp_suite.errors import UserError

_MOST_BYTES_SENT = 2**31
Mask = NDArray[np.bool_]
Split = Images | Dataset[Any]


@dataclass(frozen=True)
class Account:
    """What there is to say about how the data was read and cut."""

    origins: dict[str, str] = field(default_factory=dict)
    """Where each split came from."""
    unused: list[str] = field(default_factory=list)
    not_for_training: str = ""
    """Why `train` may only be scored."""
    notes: tuple[str, ...] = ()
    """What was done to keep the scores true."""
    is_standard: bool = False
    """A published benchmark, whose copies stay."""
    guessed_groups: str = ""
    """Where the groups came from, if nobody named them."""
    guessed_order: bool = False
    """Whether the classes are numbers that are in the order of text because nobody chose."""
    has_class_columns: bool = False
    """Whether several labels come from a column for each class, so that other classes are not known."""
    folded_fingerprint: str | None = None
    """Of the data before a fold was held out, which all its folds share."""
    folded_content_fingerprint: str | None = None
    seen_at_start: str = ""
    """Which images the starting weights had been trained on, as `leaks.packed` gives it."""


STANDARD = Account(is_standard=True)


@dataclass(init=False)
class Source:
    """A data set as it comes. Labels index `classes`. Without `val`, a part of `train` is held out."""

    classes: list[str]
    train: Images
    val: Images | None
    test: Images | None
    preprocessing: Preprocessing | None
    """The usual one for this data, or None to have it measured."""
    skipped_files: int
    account: Account
    groups: Indices | None
    """Of train's images. A hold-out or a fold takes a group whole."""
    held_out_groups: dict[str, Indices]
    """Of val's and test's images, numbered along with train's. -1 is for an image with none."""

    def __init__(
        self,
        classes: Iterable[object] | None,
        train: Split,
        val: Split | None = None,
        test: Split | None = None,
        preprocessing: Preprocessing | None = None,
        skipped_files: int = 0,
        account: Account | None = None,
        groups: Sequence[object] | NDArray[Any] | None = None,
        held_out_groups: dict[str, Indices] | None = None,
    ) -> None:
        """With no `classes`, a torch Dataset's are taken from it."""
        # NumPy's strings would make a checkpoint that cannot be loaded safely.
        self.classes = [] if classes is None else [str(name) for name in classes]
        self.train = _as_images("train", train)
        self.val = None if val is None else _as_images("val", val)
        self.test = None if test is None else _as_images("test", test)
        self.preprocessing = preprocessing
        self.skipped_files = skipped_files
        self.account = account or Account()
        self.held_out_groups = held_out_groups or {}
        if groups is not None and np.shape(groups := np.asarray(groups)) != (len(self.train),):
            raise UserError(f"groups needs one value for each of train's {len(self.train)} images.")
        self.groups = None if groups is None else _numbered(np.asarray(groups))

    def splits(self) -> dict[str, Images]:
        named = {"train": self.train, "val": self.val, "test": self.test}
        return {name: images for name, images in named.items() if images is not None and len(images)}

    def is_cheap_to_send(self) -> bool:
        """Whether another process can unpickle it quickly, and without importing the user's code."""
        splits = self.splits().values()
        size = sum(images.pixels.numel() for images in splits if isinstance(images, ArrayImages))
        kinds = {type(self), *map(type, splits)}
        for images in splits:
            kinds.update(map(type, images.containers if isinstance(images, PackedImages) else ()))
        are_ours = all(kind.__module__.startswith("ddp_suite.") for kind in kinds)
        return size <= _MOST_BYTES_SENT and are_ours and TorchImages not in kinds

    def with_splits(self, splits: dict[str, Images], groups: dict[str, Indices]) -> "Source":
        """`groups` are by split too."""
        return replace(
            self,
            train=splits["train"],
            val=splits.get("val"),
            test=splits.get("test"),
            groups=groups.get("train"),
            held_out_groups={name: own for name, own in groups.items() if name != "train"},
        )

    def without(self, split: str, is_lost: Mask) -> "Source":
        kept = np.flatnonzero(~is_lost)
        splits = {"train": self.train} | self.splits() | {split: self.splits()[split].select(kept)}
        groups = {name: own[kept] if name == split else own for name, own in self.groups_by_split().items()}
        return self.with_splits(splits, groups)

    def groups_by_split(self) -> dict[str, Indices]:
        return {} if self.groups is None else {"train": self.groups, **self.held_out_groups}

    def noting(self, note: str) -> "Source":
        return self.with_account(notes=(*self.account.notes, note))

    def with_account(self, **changes: Any) -> "Source":
        return replace(self, account=replace(self.account, **changes))

    def identities(self) -> Identities:
        return np.concatenate([images.identities for images in self.splits().values()])

    def fingerprint(self) -> str:
        """Of classes, labels, and files' names and sizes."""
        return self._digest(lambda images: images.fingerprint())

    def content_fingerprint(self) -> str:
        return self._digest(lambda images: images.identities.tobytes())

    def _digest(self, describe: Callable[[Images], bytes]) -> str:
        digest = hashlib.sha256(ascii(self.classes).encode())
        for name, images in self.splits().items():
            digest.update(name.encode() + images.labels.tobytes() + describe(images))
        return digest.hexdigest()[:16]


def _numbered(groups: NDArray[Any]) -> Indices:
    """Small numbers stay, so that they still mean the same in a selection."""
    is_numbered = groups.dtype == np.int64 and 0 <= groups.min(initial=0) <= groups.max(initial=0) < 2**27
    return groups if is_numbered else np.unique(groups, return_inverse=True)[1].astype(np.int64)


def _as_images(name: str, split: Split) -> Images:
    return split if isinstance(split, Images) else TorchImages(split, name)
