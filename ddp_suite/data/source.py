"""What a data set's `_target_` returns: its classes and splits."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Dataset

from ddp_suite.data.images import ArrayImages, Images
from ddp_suite.data.packed import PackedImages
from ddp_suite.data.preprocessing import Preprocessing
from ddp_suite.data.torch_images import TorchImages
from ddp_suite.errors import UserError

_MOST_BYTES_SENT = 2**31
Split = Images | Dataset[Any]


@dataclass(frozen=True)
class Account:
    """What a reader has to say about its reading."""

    origins: dict[str, str] = field(default_factory=dict)
    """Where each split came from."""
    unused: list[str] = field(default_factory=list)
    not_for_training: str = ""
    """Why `train` may only be scored."""
    folded_fingerprint: str | None = None
    """Of the data before a fold was held out, which all its folds share."""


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
    groups: NDArray[Any] | None
    """Of train's images. A hold-out or a fold takes a group whole."""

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
        self.groups = None if groups is None else np.asarray(groups)
        if self.groups is not None and self.groups.shape != (len(self.train),):
            raise UserError(f"groups needs one value for each of train's {len(self.train)} images.")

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

    def with_splits(self, splits: dict[str, Images], groups: NDArray[Any] | None = None) -> "Source":
        return replace(
            self, train=splits["train"], val=splits.get("val"), test=splits.get("test"), groups=groups
        )

    def fingerprint(self) -> str:
        digest = hashlib.sha256(ascii(self.classes).encode())
        for name, images in self.splits().items():
            digest.update(name.encode() + images.labels.tobytes() + images.fingerprint())
        return digest.hexdigest()[:16]


def _as_images(name: str, split: Split) -> Images:
    return split if isinstance(split, Images) else TorchImages(split, name)
