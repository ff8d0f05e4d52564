"""CIFAR-10 and CIFAR-100, from pickled or binary batches, unpacked or in their archive."""

import io
import pickle
import tarfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from ddp_suite.data.bands import Pixels
from ddp_suite.data.images import ArrayImages
from ddp_suite.data.preprocessing import Preprocessing
from ddp_suite.data.readers.download import download
from ddp_suite.data.source import STANDARD, Source
from ddp_suite.errors import UserError

_IMAGE_BYTES = 3 * 32 * 32
_CIFAR10_CLASSES = "airplane automobile bird cat deer dog frog horse ship truck"


@dataclass(frozen=True)
class _Layout:
    name: str
    folders: tuple[str, ...]
    train: tuple[str, ...]
    test: str
    pickled_names: str
    text_names: str
    label_prefix: str
    label_bytes: int

    def files(self, suffix: str) -> list[str]:
        return [name + suffix for name in (*self.train, self.test)]


_TEN = _Layout(
    name="cifar-10",
    folders=("cifar-10-batches-py", "cifar-10-batches-bin"),
    train=tuple(f"data_batch_{number}" for number in range(1, 6)),
    test="test_batch",
    pickled_names="batches.meta",
    text_names="batches.meta.txt",
    label_prefix="",
    label_bytes=1,
)
_HUNDRED = _Layout(
    name="cifar-100",
    folders=("cifar-100-python", "cifar-100-binary"),
    train=("train",),
    test="test",
    pickled_names="meta",
    text_names="fine_label_names.txt",
    label_prefix="fine_",
    label_bytes=2,
)


def cifar10(root: str | Path, mirrors: Sequence[str] = (), checksum: str = "") -> Source:
    classes, train, test = _load(_TEN, Path(root), mirrors, checksum)
    preprocessing = Preprocessing(32, (0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010))
    return Source(
        classes or _CIFAR10_CLASSES.split(), train, test=test, preprocessing=preprocessing, account=STANDARD
    )


def cifar100(root: str | Path, mirrors: Sequence[str] = (), checksum: str = "") -> Source:
    classes, train, test = _load(_HUNDRED, Path(root), mirrors, checksum)
    preprocessing = Preprocessing(32, (0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762))
    return Source(
        classes or [str(n) for n in range(100)],
        train,
        test=test,
        preprocessing=preprocessing,
        account=STANDARD,
    )


def _load(
    layout: _Layout, root: Path, mirrors: Sequence[str], checksum: str
) -> tuple[list[str], ArrayImages, ArrayImages]:
    place = _locate(layout, root)
    if place is None:
        place = root / f"{layout.name}-python.tar.gz"
        download({place.name: checksum}, mirrors, root)
    try:
        files = _read_files(layout, place)
        suffix = ".bin" if any(name.endswith(".bin") for name in files) else ""
        *train, test = (_parse_batch(layout, name, files[name]) for name in layout.files(suffix))
        return _class_names(layout, files), _join(train), _join([test])
    except KeyError as error:
        raise UserError(f"The CIFAR data in {place} lacks {error}.") from error
    except (OSError, ValueError, TypeError, EOFError, tarfile.TarError, zlib.error) as error:
        raise UserError(f"The CIFAR data in {place} is damaged: {error}. Replace it.") from error


def _locate(layout: _Layout, root: Path) -> Path | None:
    """A whole copy if there is one, and else a part, so that the missing file gets named."""
    folders = [*(root / name for name in layout.folders), root]
    present = [
        (folder, [(folder / name).is_file() for name in layout.files(suffix)])
        for folder in folders
        for suffix in ("", ".bin")
    ]
    archives = [root, *(root / f"{layout.name}-{kind}.tar.gz" for kind in ("python", "binary"))]
    candidates = (
        *(folder for folder, found in present if all(found)),
        *(archive for archive in archives if archive.is_file()),
        *(folder for folder, found in present if any(found)),
    )
    return candidates[0] if candidates else None


def _read_files(layout: _Layout, place: Path) -> dict[str, bytes]:
    wanted = {*layout.files(""), *layout.files(".bin"), layout.pickled_names, layout.text_names}
    if place.is_dir():
        return {name: (place / name).read_bytes() for name in wanted if (place / name).is_file()}
    files = {}
    with tarfile.open(place, "r|*") as archive:  # Read in place: nothing is unpacked to disk.
        for member in archive:
            name = PurePosixPath(member.name).name
            if name in wanted and member.isfile() and (file := archive.extractfile(member)):
                files[name] = file.read()
    return files


def _parse_batch(layout: _Layout, name: str, content: bytes) -> tuple[Pixels, list[int]]:
    if name.endswith(".bin"):
        rows = np.frombuffer(content, np.uint8).reshape(-1, layout.label_bytes + _IMAGE_BYTES)
        return rows[:, layout.label_bytes :], rows[:, layout.label_bytes - 1].tolist()
    batch = _unpickle(name, content)
    return np.asarray(batch["data"]).reshape(-1, _IMAGE_BYTES), list(batch[f"{layout.label_prefix}labels"])


def _join(batches: list[tuple[Pixels, list[int]]]) -> ArrayImages:
    planes = np.concatenate([pixels for pixels, _ in batches]).reshape(-1, 3, 32, 32)
    pixels = np.stack([planes[:, channel] for channel in range(3)], axis=3)
    return ArrayImages(pixels, [label for _, labels in batches for label in labels])


def _class_names(layout: _Layout, files: dict[str, bytes]) -> list[str]:
    if layout.pickled_names in files:
        meta = _unpickle(layout.pickled_names, files[layout.pickled_names])
        return [_text(name) for name in meta[f"{layout.label_prefix}label_names"]]
    return files.get(layout.text_names, b"").decode().split()


class _ArrayUnpickler(pickle.Unpickler):
    """Builds arrays and plain values, and refuses everything else that a pickle can ask for."""

    _ALLOWED = frozenset(
        {
            "numpy.ndarray",
            "numpy.dtype",
            "numpy.core.multiarray._reconstruct",
            "numpy.core.multiarray.scalar",
            "numpy.core.numeric._frombuffer",
        }
    )

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):  # How Python 3 writes bytes in protocol 2.
            return lambda text, _encoding: text.encode("latin1")
        if f"{module.replace('._core', '.core')}.{name}" not in self._ALLOWED:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}, which no CIFAR file does")
        if np.__version__ >= "2":
            module = module.replace(".core", "._core")
        return super().find_class(module, name)


def _unpickle(name: str, content: bytes) -> dict[str, Any]:
    try:
        loaded = _ArrayUnpickler(io.BytesIO(content), encoding="latin1").load()
        return {_text(key): value for key, value in loaded.items()}
    except (pickle.UnpicklingError, AttributeError, IndexError, EOFError) as error:
        raise ValueError(f"{name}: {error}") from error


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)
