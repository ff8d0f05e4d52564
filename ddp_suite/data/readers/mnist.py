"""MNIST and Fashion-MNIST, from idx files, gzipped or not."""

import gzip
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ddp_suite.data.bands import Pixels
from ddp_suite.data.images import ArrayImages
from ddp_suite.data.preprocessing import Preprocessing
from ddp_suite.data.readers.download import download
from ddp_suite.data.source import STANDARD, Source
from ddp_suite.errors import UserError

_FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)
_CLOTHES = "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot"


def mnist(root: str | Path, mirrors: Sequence[str] = (), checksums: Sequence[str] = ()) -> Source:
    train, test = _load(Path(root), ("mnist", "MNIST/raw", "MNIST"), mirrors, checksums)
    classes = [str(digit) for digit in range(10)]
    return Source(
        classes, train, test=test, preprocessing=Preprocessing(28, (0.1307,), (0.3081,)), account=STANDARD
    )


def fashion_mnist(root: str | Path, mirrors: Sequence[str] = (), checksums: Sequence[str] = ()) -> Source:
    train, test = _load(
        Path(root), ("fashion-mnist", "fashion_mnist", "FashionMNIST/raw"), mirrors, checksums
    )
    return Source(
        _CLOTHES.split(","),
        train,
        test=test,
        preprocessing=Preprocessing(28, (0.286,), (0.353,)),
        account=STANDARD,
    )


def _load(
    root: Path, usual_names: Sequence[str], mirrors: Sequence[str], checksums: Sequence[str]
) -> tuple[ArrayImages, ArrayImages]:
    # Named folders come first: the two data sets' files have the same names.
    folders = [*(root / name for name in usual_names), root / "raw", root]
    folder = max(folders, key=lambda folder: sum(bool(_find(folder, name)) for name in _FILES))
    if missing := [name for name in _FILES if not _find(folder, name)]:
        known = dict(zip(_FILES, checksums, strict=False))
        download({f"{name}.gz": known.get(name, "") for name in missing}, mirrors, folder)
    arrays = [_read_idx(_find(folder, name)[0]) for name in _FILES]
    return ArrayImages(arrays[0], arrays[1].tolist()), ArrayImages(arrays[2], arrays[3].tolist())


def _find(folder: Path, name: str) -> list[Path]:
    spellings = (name, f"{name}.gz", name.replace("-idx", ".idx"))
    return [folder / spelling for spelling in spellings if (folder / spelling).is_file()]


def _read_idx(path: Path) -> Pixels:
    try:
        content = path.read_bytes()
        content = gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
        axes = 3 if "images" in path.name else 1
        if content[:4] != bytes([0, 0, 8, axes]):
            raise ValueError("it has no idx header")
        shape = np.frombuffer(content, ">u4", count=axes, offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + 4 * axes).reshape(shape)
    except (OSError, ValueError, EOFError, zlib.error) as error:
        raise UserError(f"{path} is damaged: {error}. Replace it, or delete it to download it.") from error
