"""MATLAB's files, and labels that they give by an image's place among the files, as Flowers-102's do."""

import io
from typing import Any

import numpy as np

from ddp_suite.data.readers.listing import Folder, name_of
from ddp_suite.data.readers.naming import split_in
from ddp_suite.data.readers.samples import Origin, Sample
from ddp_suite.errors import UserError, some

_MAX_BYTES = 2**27
_SPLIT_NAMES = {"trnid": "train", "tstid": "test"}


def read_variables(content: bytes) -> dict[str, Any]:
    """Structs as dictionaries. Raises ValueError for a file that cannot be read."""
    from scipy.io import loadmat

    try:
        found = loadmat(io.BytesIO(content), simplify_cells=True)
    except Exception as error:  # A damaged file can fail in any way.
        raise ValueError(f"it is damaged, or saved with -v7.3 ({error})") from error
    return {name: value for name, value in found.items() if not name.startswith("__")}


def is_of_masks(folder: Folder) -> bool:
    return folder.name == "segmim"  # Flowers-102 has as many of them as images.


def label_file_in(folder: Folder) -> str | None:
    return next((path for path in folder.files if name_of(path).lower().endswith("labels.mat")), None)


def read_labels(path: str, folder: Folder) -> tuple[list[Sample], list[str]]:
    """One number for each image of a folder, in the order of their names. Also the files that were read."""
    vectors = _vectors(path, folder)
    places = [inner for inner in folder.walk() if inner.images and not is_of_masks(inner)]
    fitting = [(inner, own) for inner in places for own in vectors.values() if len(own) == len(inner.images)]
    if len(fitting) != 1:
        raise UserError(
            f"Cannot use {path}: it needs one list of numbers that is as long as one folder's images. It has "
            f"{some(f'{len(own)} {name}' for name, own in vectors.items()) or 'none'}, and there are "
            f"{some(f'{len(inner.images)} images in {inner.name}' for inner in places) or 'no images'}. "
            "Other MATLAB files are not read: save the labels as labels.csv."
        )
    inner, labels = fitting[0]
    if len({len(name_of(image).partition(".")[0]) for image in inner.images}) > 1:
        raise UserError(
            f"Cannot use {path}: the order of the files is unclear. Pad their numbers with zeros."
        )
    ids = next((file for file in folder.files if name_of(file).lower().endswith("setid.mat")), None)
    splits = _splits(ids, folder, len(labels)) if ids else dict.fromkeys(range(1, len(labels) + 1))
    origin = Origin(" and ".join(map(name_of, filter(None, (path, ids)))), path, has_number_labels=True)
    samples = [
        Sample(inner.images[n - 1], str(labels[n - 1]), split, origin=origin) for n, split in splits.items()
    ]
    return samples, [path, *filter(None, [ids])]


def _splits(path: str, folder: Folder, count: int) -> dict[int, str | None]:
    """By an image's number, from 1."""
    splits: dict[int, str | None] = {}
    for name, numbers in _vectors(path, folder).items():
        if not (split := _SPLIT_NAMES.get(name) or split_in(name.removesuffix("id"))):
            raise UserError(f"Cannot use {path}: {name} names no split. Use trnid, valid and tstid.")
        if not 1 <= min(numbers) <= max(numbers) <= count or splits.keys() & numbers:
            raise UserError(
                f"Cannot use {path}: {name} needs numbers from 1 to {count} that no other list has."
            )
        splits |= dict.fromkeys(numbers, split)
    return splits


def _vectors(path: str, folder: Folder) -> dict[str, list[int]]:
    try:
        variables = read_variables(folder.read(path, _MAX_BYTES))
    except (ValueError, OSError) as error:
        raise UserError(f"Cannot use {path}: {error}.") from error
    arrays = {name: np.atleast_1d(value) for name, value in variables.items() if not isinstance(value, list)}
    return {
        name: own.astype(np.int64).tolist()
        for name, own in arrays.items()
        if own.ndim == 1 and own.size and own.dtype.kind in "uif" and not (own % 1).any()
    }
