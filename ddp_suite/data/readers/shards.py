"""What all formats with many images to a file share: finding the files, and listing their rows."""

import glob
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import bracex

from ddp_suite.data.labels import SEPARATOR
from ddp_suite.data.packed import Container
from ddp_suite.data.readers.columns import Marks
from ddp_suite.data.readers.listing import DiskFolder
from ddp_suite.data.readers.naming import (
    HELD_OUT,
    class_name,
    is_number,
    is_numbered_part,
    names_contents,
    names_splits,
    split_in,
    split_named,
    strictest,
)
from ddp_suite.data.readers.samples import ClassOrder, Origin, Sample, SampleTable
from ddp_suite.data.readers.settle import split_of
from ddp_suite.data.readers.text import Cell, items_of
from ddp_suite.errors import UserError, some

_SPLIT_TABLES = (".csv", ".tsv", ".txt", ".json", ".jsonl")
_MOST_SHARDS = 1_000_000
_TABLES = (".csv", ".tsv", ".jsonl", "classes.txt", "classnames.txt")


@dataclass(frozen=True)
class Shard:
    container: Container
    name: str
    split: str | None
    """What its name or its folder says."""
    labels: Sequence[Cell]
    marks: Marks
    classes: Sequence[str] = ()
    """In the file's own order, if it lists them."""
    groups: Sequence[str] | None = None
    label_column: str = ""
    guessed_group_column: str = ""


@dataclass(frozen=True)
class Files:
    root: Path
    splits: dict[Path, str | None]
    unused: list[str]
    are_chosen: bool = False
    """By the user's own pattern."""
    split_files: Sequence[Path] = ()

    def name(self, path: Path) -> str:
        return path.name if path == self.root else str(path.relative_to(self.root))


def find_shards(root: Path, suffixes: tuple[str, ...], leaves_unmarked: bool = True) -> Files:
    """Beside files that are named train, those with no split in their names are left unused."""
    if root.is_file():
        return Files(root, {root: split_in(root.name)}, [])
    if not root.is_dir() and (matches := _matches(str(root))):
        top = Path(os.path.commonpath([path.parent for path in matches]))
        splits = {path: _split_named_by(path, top) for path in matches if path.is_file()}
        return Files(top, splits, [], are_chosen=True)
    if not root.is_dir():
        raise UserError(f"dataset.root={root} is not a file or a folder, and matches no file as a pattern.")
    everything = [Path(path) for folder in DiskFolder(root).walk() for path in folder.files]
    marks = {path: _split_named_by(path, root) for path in everything if path.name.lower().endswith(suffixes)}
    if not marks:
        raise UserError(f"There is no {some(suffixes, 3)} file in {root}.")
    is_picky = leaves_unmarked and "train" in marks.values()
    splits = {path: mark for path, mark in marks.items() if mark or not is_picky}
    unused = [p for p in everything if p not in splits and (p in marks or p.name.lower().endswith(_TABLES))]
    of_splits = [p for p in everything if p not in marks and _may_hold_out(p)]
    return Files(root, splits, [str(path.relative_to(root)) for path in unused], split_files=of_splits)


def _may_hold_out(file: Path) -> bool:
    is_named_so = names_splits(file.name) or split_named(file.stem) in HELD_OUT
    return is_named_so and file.suffix in _SPLIT_TABLES


def is_pattern(root: str) -> bool:
    return any(sign in root for sign in "*{")


def _matches(pattern: str) -> list[Path]:
    """WebDataset's `{000..146}` names each shard, so none may be missing."""
    try:
        names = bracex.expand(pattern, keep_escapes=True, limit=_MOST_SHARDS)
    except bracex.ExpansionLimitException:
        raise UserError(f"dataset.root={pattern} names over {_MOST_SHARDS:,} files, the limit.") from None
    found = {name: glob.glob(name) for name in names}  # noqa: PTH207
    if len(names) > 1 and (missing := [name for name, paths in found.items() if not paths]):
        raise UserError(f"dataset.root={pattern} names files that are not there: {some(missing, 3)}.")
    return sorted({Path(path) for paths in found.values() for path in paths})


def _split_named_by(path: Path, top: Path) -> str | None:
    return strictest(map(split_in, path.relative_to(top).parts))


def _refuse_several_sets(files: Files, shards: Sequence[Shard]) -> None:
    """The training shards of one set differ only in numbers, unless they lie in a folder named train."""
    sets: dict[tuple[str, ...], str] = {}
    for path in (shard.container.path for shard in shards if shard.split in (None, "train")):
        *folders, name = Path(files.name(path)).parts
        name = (
            ""
            if any(map(split_in, folders))
            else re.sub(r"[0-9a-f]{8,}(-[0-9a-f]{4})*|\d+", "", name.partition(".")[0])
        )
        sets.setdefault(
            (*(folder for folder in folders if not _is_packaging(folder)), name), files.name(path)
        )
    if len(sets) > 1 and not files.are_chosen:
        raise UserError(
            f"{files.root} seems to hold several data sets: {some(sets.values())}. "
            "Point dataset.root at one, or at those that belong together with a pattern such as 'DIR/*.tar'."
        )


def _is_packaging(folder: str) -> bool:
    is_counter = re.fullmatch(r"\d|0\d+", folder)  # 32 and 64 are more likely sizes.
    return bool(split_in(folder) or is_counter) or is_numbered_part(folder) or names_contents(folder)


def distinct(names: Sequence[str]) -> list[str]:
    """ImageNet has two classes `crane`. Such names get their numbers."""
    counts = Counter(names)
    return [
        class_name(name if counts[name] == 1 else f"{name} ({number})") for number, name in enumerate(names)
    ]


def table_of_shards(files: Files, shards: Sequence[Shard], classes: ClassOrder) -> SampleTable:
    _refuse_several_sets(files, shards)
    samples = []
    for shard in shards:
        origin = Origin(
            shard.name,
            str(shard.container.path),
            shard.split,
            label_column=shard.label_column,
            guessed_group_column=shard.guessed_group_column,
        )
        # The name of a file that is all the data says less than its rows do.
        of_marked = origin._replace(split=None) if files.root.is_file() else origin
        rows = zip(shard.labels, shard.marks, shard.groups or [""] * len(shard.labels), strict=True)
        samples += [
            Sample((shard.container, row), labels, mark, group, origin=of_marked if mark else origin)
            for row, (labels, mark, group) in enumerate(rows)
        ]
    if files.split_files and all(split_of(sample) == "train" for sample in samples):
        raise UserError(
            f"{files.split_files[0]} may hold images out, but beside shards and arrays it is not read. "
            "Save each split's own files. To train on them all, give dataset.root a pattern such as "
            "'DIR/*.tar'."
        )
    stored_classes = list(dict.fromkeys(name for shard in shards for name in shard.classes))
    return SampleTable(samples, classes, files.root, stored_classes, files.unused)


def named(cells: Sequence[Cell], classes: Sequence[str] = (), first: int = 0) -> list[Cell]:
    """Class numbers as names. -1 is how Hugging Face marks an image with no label."""
    if classes:
        cells = [_numbers_in(cell) for cell in cells]
    items = {item for cell in set(cells) for item in items_of(cell)}
    names = {item: class_name(item) for item in items}
    if classes and all(map(is_number, items - {""})):
        names = {"": "", "-1": ""} | {str(number): name for number, name in enumerate(classes, first)}
        if odd := items - set(names):
            raise ValueError(f"it names {len(classes)} classes, but has the label {min(odd)}")
    renamed: dict[Cell, Cell] = {
        cell: names[cell] if isinstance(cell, str) else tuple(names[item] for item in cell if names[item])
        for cell in set(cells)
    }
    return [renamed[cell] for cell in cells]


def _numbers_in(cell: Cell) -> Cell:
    """`0|2` as a list."""
    if not isinstance(cell, str) or SEPARATOR not in cell:
        return cell
    parts = tuple(filter(None, cell.split(SEPARATOR)))
    return parts if all(map(is_number, parts)) else cell
