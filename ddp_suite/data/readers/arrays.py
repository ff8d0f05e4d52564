"""NumPy's .npz and .npy, and HDF5: arrays of images beside arrays of labels."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ddp_suite.checking import settings
from ddp_suite.data.cache import Cache
from ddp_suite.data.readers.archives import indexing
from ddp_suite.data.readers.array_files import Array, ArrayRows, list_arrays
from ddp_suite.data.readers.classes import first_label
from ddp_suite.data.readers.columns import Columns, Marks
from ddp_suite.data.readers.naming import HELD_OUT, is_number, split_in, without_split, words
from ddp_suite.data.readers.samples import ClassOrder, SampleTable
from ddp_suite.data.readers.shards import Files, Shard, distinct, find_shards, named, table_of_shards
from ddp_suite.data.readers.text import Cell, as_text
from ddp_suite.errors import UserError, some

_SUFFIXES = (".npz", ".npy", ".h5", ".hdf5", ".hdf", ".he5", ".mat")
_USUAL = {
    "images": {"images", "image", "imgs", "img", "x", "data"},
    "labels": {"labels", "label", "y", "targets", "target"},
}


_TOGETHER: list[Callable[["Array"], object]] = [
    lambda array: array.path,
    lambda array: tuple(re.findall(r"\d+", array.path.stem)),
    lambda array: None,
]


@dataclass(frozen=True)
class _Names:
    """Patterns such as `*_x`, for an array's key or for the name of its .npy file."""

    images: str | None = None
    labels: str | None = None
    classes: str | None = None


def read_arrays(
    root: Path,
    names: dict[str, Any] | None,
    columns: Columns,
    channel_axis: Literal["first", "last"] | None,
    classes: ClassOrder,
    first: int | None,
    cache: Cache,
) -> SampleTable:
    """A column is another array with a value for each image, such as its split or its group."""
    files = find_shards(root, _SUFFIXES, leaves_unmarked=False)
    matlabs = [path for path in files.splits if path.suffix.lower() == ".mat"]
    for path in (
        matlabs if len(matlabs) < len(files.splits) else ()
    ):  # Beside others, they are of something else.
        files.unused.append(files.name(path))
        del files.splits[path]
    wanted = settings(_Names, "dataset.names", names or {})
    found = [array for path in files.splits for array in list_arrays(path)]
    class_lists, own_classes = _class_names(found, wanted)
    shards = []
    used = set(class_lists)
    label_names = set[tuple[str, ...]]()
    for split, group in _groups(files, [array for array in found if array not in used], wanted):
        images = _pick("images", list(filter(_is_images, group)), wanted.images, group, files)
        beside = {array.name: array for array in group if _is_labels(images, array)}
        with indexing(images.path):
            said, marks, groups, guessed_group = _columns(beside, columns, images.shape[0], wanted)
            container = ArrayRows(images, channel_axis, cache)
        fitting = [array for name, array in beside.items() if name not in said]
        if split in HELD_OUT and label_names:  # Its ids are no labels.
            fitting = [a for a in fitting if without_split(a.name) in label_names or _is_usual("labels", a)]
        cells: list[Cell] = [""] * images.shape[0]
        listed = own_classes
        pair = [images]
        if fitting or split in (None, "train"):
            pair.append(labels := _pick("labels", fitting, wanted.labels, group, files))
            label_names.add(without_split(labels.name))
            with indexing(labels.path):
                cells = _cells(labels)
            if (width := math.prod(labels.shape[1:])) > 1:  # A column is a class, even if it has no image.
                listed = own_classes or list(map(str, range(width)))
        name = " and ".join(_place(files, array) for array in pair)
        shards.append(
            Shard(container, name, split, cells, marks, listed, groups, pair[-1].name, guessed_group)
        )
        used |= {*pair, *(beside[name] for name in said)}
    files.unused.extend(_place(files, array) for array in found if array not in used)
    return table_of_shards(files, _with_class_names(shards, own_classes, first), classes)


def _with_class_names(shards: list[Shard], classes: list[str], first: int | None) -> list[Shard]:
    """All splits together tell whether the labels count from 1."""
    numbers = {
        cell for shard in shards for cell in set(shard.labels) if isinstance(cell, str) and is_number(cell)
    }
    if first is None:
        first = first_label(numbers - {"-1"}, len(classes)) if classes and numbers - {"-1"} else 0
    renamed = []
    for shard in shards:
        with indexing(shard.container.path):
            renamed.append(replace(shard, labels=named(shard.labels, classes, first if numbers else 0)))
    return renamed


def _columns(
    beside: dict[str, Array], columns: Columns, count: int, wanted: _Names
) -> tuple[list[str], Marks, Sequence[str] | None, str]:
    """The arrays that give splits or groups, what they give, and the array of groups if it is guessed."""
    cells = {
        name: list(map(as_text, np.ravel(array.load()[()]).tolist()))
        for name, array in beside.items()
        if math.prod(array.shape) == count and not (array.is_pickled or _is_usual("labels", array))
    }
    rows = [f"row {row}" for row in range(count)]
    said, marks = columns.marks(cells, rows)
    if not columns.group:  # `train_patients` is a column too, unless it is all that could be the labels.
        spare = [name for name in cells if name not in said and not fnmatchcase(name, wanted.labels or "")]
        has_labels = len(beside) - len(said) > 1
        by_role = {"_".join(without_split(name)).removesuffix("s"): name for name in spare if has_labels}
        guessed = by_role.get(
            columns.guessed_group({role: cells[name] for role, name in by_role.items()}), ""
        )
        groups = columns.groups({"group_id": cells[guessed]}, rows) if guessed else None
        return [*said, *filter(None, [guessed])], marks, groups, guessed
    return (
        [*said, *filter(None, [columns.find("group", list(cells))])],
        marks,
        columns.groups(cells, rows),
        "",
    )


def _place(files: Files, array: Array) -> str:
    return (
        array.key if files.root.is_file() and array.key else f"{files.name(array.path)} {array.key}".strip()
    )


def _is_images(array: Array) -> bool:
    return len(array.shape) in (3, 4) and array.dtype.kind in "buif" and min(sorted(array.shape[1:])[-2:]) > 1


def _is_labels(images: Array, array: Array) -> bool:
    return array.shape[:1] == images.shape[:1] and sum(side > 1 for side in array.shape[1:]) <= 1


def _class_names(found: list[Array], wanted: _Names) -> tuple[list[Array], list[str]]:
    """The arrays that name the classes, and those names."""
    counts = {array.shape[:1] for array in found if _is_images(array)}
    lists = [
        array
        for array in found
        if (
            fnmatchcase(array.name, wanted.classes)
            if wanted.classes
            else array.dtype.kind in "SUO"
            and not array.is_pickled
            and {"class", "classes", "classnames", "label", "labels"} & set(words(array.name))
            and array.shape[:1] not in counts
        )
    ]
    if wanted.classes and not lists:
        raise UserError(f"dataset.names.classes={wanted.classes} names none of {some(found, 12)}.")
    names = set()
    for array in lists:
        with indexing(array.path):
            names.add(tuple(distinct(list(map(as_text, np.ravel(array.load()[()]).tolist())))))
    if len(names) > 1:
        raise UserError(f"{some(lists)} name the classes differently. Add dataset.names.classes=NAME.")
    return lists, list(names.pop() if names else ())


def _groups(files: Files, found: list[Array], wanted: _Names) -> list[tuple[str | None, list[Array]]]:
    """The arrays that belong together, train's first: by file, or else by the numbers in file names."""
    by_split: dict[str | None, list[Array]] = defaultdict(list)
    for array in found:
        by_split[split_in(array.key) or files.splits[array.path]].append(array)
    if any(map(_is_images, by_split.get("train", ()))):
        by_split.pop(None, None)

    def is_wanted(array: Array) -> bool:
        return _is_images(array) and fnmatchcase(array.name, wanted.images or "*")

    split: str | None
    for split in [split for split, own in by_split.items() if split and not any(map(_is_images, own))]:
        counts = {array.shape[:1] for array in by_split.get(None, ()) if _is_images(array)}
        if counts and (rows := [array for array in by_split[split] if array.shape[:1] not in counts]):
            raise UserError(
                f"{some(rows)} may list a split's rows, which is not read. Save each split's own arrays."
            )
        by_split[None] += by_split.pop(split)  # Such as is_valid.
    groups = []
    for split in (None, "train", *HELD_OUT):
        own = by_split.get(split, [])
        for key in _TOGETHER:
            parts = defaultdict(list)
            for array in own:
                parts[key(array)].append(array)
            if all(len(part) > 1 for part in parts.values() if any(map(is_wanted, part))):
                break
        groups += [(split, part) for part in parts.values() if any(map(is_wanted, part))]
    if not groups:
        kind = f"named {wanted.images}" if wanted.images else "shaped as images x height x width"
        raise UserError(f"{files.root} has no array of images {kind}. It has {some(found, 12) or 'none'}.")
    return groups


def _is_usual(role: str, array: Array) -> bool:
    return bool(_USUAL[role] & set(words(array.name)))


def _pick(role: str, fitting: list[Array], pattern: str | None, group: list[Array], files: Files) -> Array:
    fitting = [array for array in fitting if fnmatchcase(array.name, pattern or "*")]
    if len(chosen := [array for array in fitting if _is_usual(role, array)] or fitting) != 1:
        raise UserError(
            f"Cannot tell which array in {files.root} holds the {role}: there are {some(group, 12)}. "
            f"Set dataset.names.{role}=NAME, in which * stands for the split."
        )
    return chosen[0]


def _cells(labels: Array) -> list[Cell]:
    values = np.asarray(labels.load()[()]).reshape(labels.shape[0], -1)
    if values.shape[1] > 1:
        if not np.isin(values, (0, 1)).all():
            raise ValueError(f"{labels} is neither one label to an image nor one-hot")
        return [tuple(map(str, np.flatnonzero(row).tolist())) for row in values]
    if values.dtype.kind == "f" and (values[np.isfinite(values)] % 1).any():
        raise ValueError(f"{labels} holds fractions, which are no classes")
    return list(map(as_text, values.ravel().tolist()))
