"""What a folder holds that was not read, and whether that casts doubt on what was."""

import logging
import shlex
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from ddp_suite.data.readers import split_files
from ddp_suite.data.readers.columns import Columns
from ddp_suite.data.readers.file_finder import FileFinder
from ddp_suite.data.readers.label_table import TABLE_SUFFIXES, LabelTable, UnclearTable, read_label_table
from ddp_suite.data.readers.layout import Layout
from ddp_suite.data.readers.listing import Folder, name_of
from ddp_suite.data.readers.naming import HELD_OUT, SPLITS, names_splits, split_in, words
from ddp_suite.data.readers.settle import split_of
from ddp_suite.data.readers.split_files import SplitFile
from ddp_suite.data.readers.text import Cell
from ddp_suite.errors import UserError, counted, some

log = logging.getLogger(__name__)
_DATA_SUFFIXES = (".csv", ".tsv", ".jsonl", ".json", ".xlsx", ".xls", ".ods", ".mat", ".parquet")
_UNREADABLE = (
    ".dcm",
    ".jxl",
    ".nii",
    ".svs",
    ".exr",
    ".psd",
    ".svg",
    ".dng",
    ".cr2",
    ".nef",
    ".arw",
    ".fits",
)
_MOST_TABLES = 12
_MOST_FILES_BESIDE = 100  # A folder with more has a file for each image, not a few tables.
_MOST_FOLDERS_LOOKED_INTO = 9
_OTHER_READERS = {
    "dataset=parquet": (".parquet",),
    "dataset=webdataset": (".tar", ".cls"),
    "dataset=arrays": (".npz", ".npy", ".h5", ".hdf5", ".mat"),
    "dataset.root=THE_ARCHIVE": (".zip", ".tgz", ".tar.gz"),
}


@dataclass(frozen=True)
class _UnusedTable:
    """A table that was not asked for, and that lists images of the data."""

    path: str
    name: str
    """As dataset.labels would have it."""
    table: LabelTable


class UnusedFiles:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._spares = list[_UnusedTable]()
        self._files = list[str]()
        self._beside = list[tuple[Folder, str]]()
        self._unclear = list[UserError]()
        for folder in layout.packaging:
            beside = [
                inner
                for inner in folder.folders
                if not inner.holds_images and len(inner.files) < _MOST_FILES_BESIDE
            ]
            files = [path for place in (folder, *beside) for path in place.files if path not in layout.tables]
            self._files += filter(_may_hold_labels, files)
            self._beside += [(folder, path) for path in files]
            self._spares += _spare_tables(layout, folder, files, self._unclear)

    def unused(self) -> list[str]:
        layout = self._layout
        used = {str(sample.image) for sample in layout.samples}
        tables = [
            p
            for p in dict.fromkeys([*(spare.path for spare in self._spares), *self._files])
            if p not in layout.tables
        ]
        return [*self._unreadable(), *map(layout.relative, tables), *self._unused_images(layout.root, used)]

    def _unreadable(self) -> list[str]:
        """Images in formats that are not decoded, which could be a whole class."""
        counts = Counter[str]()
        with suppress(UserError):  # A folder that cannot be listed.
            for folder in (folder for top in self._layout.packaging[:1] for folder in top.walk()):
                counts.update(
                    name.rpartition(".")[2]
                    for name in map(str.lower, folder.files)
                    if name.endswith(_UNREADABLE)
                )
        found = [counted(count, f".{suffix} file") for suffix, count in counts.items()]
        if found:
            log.warning("Left out, since that format is not read: %s.", some(found))
        return found

    def _unused_images(self, top: Folder, used: set[str]) -> Iterator[str]:
        """A folder of which nothing is used is named whole, and is not listed any further."""
        parents = {path.rpartition("/")[0] for path in used}
        above = {
            "/".join(parts[:end])
            for path in parents
            for parts in [path.split("/")]
            for end in range(len(parts) + 1)
        }
        pending = [top]
        while pending:
            folder = pending.pop()
            if folder.path not in above:
                yield f"{self._layout.relative(folder.path)}/"
                continue
            if count := sum(path not in used for path in folder.images):
                yield f"{counted(count, 'image')} in {self._layout.relative(folder.path)}/"
            pending += reversed(folder.image_folders)

    def advice(self) -> str:
        """For a layout that gave no sure labels."""
        if labelled := self._override([spare for spare in self._spares if spare.table.has_labels]):
            return f" To take the labels from a table, add {labelled}."
        tables = [spare.name for spare in self._spares] or [name_of(path) for path in self._files]
        splits = [
            inner for folder in self._layout.packaging for inner in folder.folders if split_in(inner.name)
        ]
        tables += [name_of(path) for folder in splits[:1] for path in folder.files if _may_hold_labels(path)]
        if tables := [name for name in tables if name.lower().endswith(TABLE_SUFFIXES)]:
            return f" If {some(tables)} holds the labels, add {shlex.quote(f'dataset.labels={tables[0]}')}."
        names = [
            name
            for f in self._layout.packaging
            for inner in (f, *f.folders[:_MOST_FOLDERS_LOOKED_INTO])
            for name in inner.files
        ]
        for override, suffixes in _OTHER_READERS.items():
            if found := next((name for name in names if name.lower().endswith(suffixes)), None):
                return f" For files such as {self._layout.relative(found)}, set {override}."
        return ""

    def check(self) -> None:
        """Refuses class folders that a table beside them labels otherwise."""
        self._refuse_unreadable_class()
        if not self._spares:
            return
        layout = self._layout
        splits = set(map(split_of, layout.samples))
        train = {sample.image: sample.labels for sample in layout.samples if split_of(sample) == "train"}
        for spare in self._spares:
            own = split_in(name_of(spare.path))
            rows = [sample for sample in spare.table.samples if sample.image in train]
            holds_out = any((row.split or own) in HELD_OUT for row in rows)
            is_alike = _are_alike({(train[row.image], row.labels) for row in rows})
            with_others = self._override(
                [s for s in self._spares if _are_siblings(s, spare)], *layout.tables.values()
            )
            if spare.table.has_labels and not is_alike and not layout.tables:
                raise UserError(
                    f"{spare.path} labels the images otherwise than their folders do. To follow it, add "
                    f"{with_others}. To follow the folders, add dataset.labels=null."
                )
            if spare.table.has_labels and layout.tables and own and own not in splits and not holds_out:
                log.warning("%s is not read. To use it as %s, set %s.", spare.path, own, with_others)

    def _refuse_unreadable_class(self) -> None:
        layout = self._layout
        for folder in (inner for parent in layout.class_parents for inner in parent.folders):
            if (
                not layout.class_depth
                and not folder.holds_images
                and (odd := [p for p in folder.files if p.lower().endswith(_UNREADABLE)])
            ):
                raise UserError(
                    f"{folder.path} may be a class, but files such as {name_of(odd[0])} are of a format that "
                    "is not read. Convert them. If it is no class, add dataset.class_depth=1."
                )

    def follow_split_files(self) -> None:
        """Takes out of train what the files beside the data hold out."""
        layout = self._layout
        if not layout.table_names:
            return
        held_out = set(map(split_of, layout.samples)) - {"train"}
        is_chosen = len(layout.table_names) > 1 or layout.columns.split is not None
        if self._unclear and not held_out:
            raise UserError(f"{self._unclear[0]} To do without that file, {split_files.IGNORING}.")
        if is_chosen and held_out:  # The other files are other protocols.
            return
        found = dict(self._split_files())
        for _, path in self._beside:
            if (
                names_splits(name_of(path))
                and _may_hold_labels(path)
                and not (held_out or any(found.values()))
            ):
                raise split_files.refuse_unread(path)
        files = [SplitFile(layout.relative(path), marks) for path, marks in found.items() if marks]
        if files:
            layout.samples = split_files.with_splits_of(files, layout.samples)
            used = {sample.origin.name for sample in layout.samples}
            layout.tables |= {path: "" for path in found if layout.relative(path) in used}

    def _split_files(self) -> Iterator[tuple[str, dict[str, str]]]:
        labels = {sample.image: sample.labels for sample in self._layout.samples} if self._spares else {}
        for spare in self._spares:
            rows = [row for row in spare.table.samples if row.image in labels]
            own = None if names_splits(name_of(spare.path)) else split_in(name_of(spare.path))
            # A competition's test table may share its files' names with train's, but not their labels.
            is_about_ours = not spare.table.has_labels or _are_alike(
                {(labels[r.image], r.labels) for r in rows}
            )
            marks = {str(row.image): row.split or own for row in rows if is_about_ours or row.split}
            yield spare.path, {image: split for image, split in marks.items() if split}
        finders: dict[Folder, FileFinder] = {}
        nested = [(f, path) for f, path in self._beside if path.lower().endswith(split_files.NESTED_SUFFIXES)]
        for folder, path in nested if len(nested) < _MOST_FILES_BESIDE else ():
            with suppress(UserError):  # A folder that cannot be listed.
                finders[folder] = finders.get(folder) or FileFinder(folder)
                yield path, split_files.read_nested(path, finders[folder])

    @staticmethod
    def _override(spares: list[_UnusedTable], *read: str) -> str:
        """One table, or one for each split."""
        by_split = {split_in(name_of(name)): name for name in reversed([*read, *(s.name for s in spares)])}
        names = [by_split[split] for split in ("train", "val", "test") if split in by_split]
        names = names if "train" in by_split else [*filter(None, [by_split.get(None)]), *names]
        value = names[0] if len(names) == 1 else f"[{','.join(map(_quoted, names))}]"
        return shlex.quote(f"dataset.labels={value}") if names else ""


def _are_alike(pairs: set[tuple[Cell, Cell]]) -> bool:
    """Whether two labellings differ only in their names."""
    return len(pairs) == len({ours for ours, _ in pairs}) == len({theirs for _, theirs in pairs})


def _may_hold_labels(path: str) -> bool:
    is_a_list = path.lower().endswith(".txt") and {*SPLITS, "labels", "split", "splits", "partition"} & set(
        words(name_of(path))
    )
    return path.lower().endswith(_DATA_SUFFIXES) or bool(is_a_list)


def _quoted(name: str) -> str:
    return name if name.isascii() and not set(name) & set(" ,()[]{}=") else f'"{name}"'


def _are_siblings(one: _UnusedTable, other: _UnusedTable) -> bool:
    """Such as train.txt and test.txt."""
    is_per_split = all(split_in(name_of(spare.path)) for spare in (one, other))
    is_alike = one.table.has_labels == other.table.has_labels and one.path[-4:] == other.path[-4:]
    return one is other or (is_per_split and is_alike)


def _spare_tables(
    layout: Layout, folder: Folder, files: list[str], unclear: list[UserError]
) -> Iterator[_UnusedTable]:
    tables = [
        p for p in files if p.lower().endswith(TABLE_SUFFIXES) and "submission" not in words(name_of(p))
    ]
    if not tables or not layout.table_names:
        return
    tables.sort(key=lambda path: (path.lower().endswith(".txt"), not split_in(name_of(path))))
    with suppress(UserError):  # A folder that cannot be listed.
        finder = FileFinder(folder)
        for path in tables[:_MOST_TABLES]:
            for columns in dict.fromkeys([layout.columns, Columns(split_order=layout.columns.split_order)]):
                try:
                    table = read_label_table(path, finder, columns, layout.encoding, is_named=False)
                except UserError as error:  # Otherwise it is about something else.
                    unclear += [error] if isinstance(error, UnclearTable) else []
                else:
                    yield _UnusedTable(path, path.removeprefix(folder.path + "/"), table)
                    break
