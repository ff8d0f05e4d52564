"""What a folder holds that was not read, and whether that casts doubt on what was."""

import logging
import shlex
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from ddp_suite.data.readers.beside import Beside, SideFile
from ddp_suite.data.readers.label_table import TABLE_SUFFIXES
from ddp_suite.data.readers.layout import Layout
from ddp_suite.data.readers.listing import Folder, name_of
from ddp_suite.data.readers.naming import HELD_OUT, SPLITS, names_splits, split_in, words
from ddp_suite.data.readers.settle import split_of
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
_MOST_FOLDERS_LOOKED_INTO = 9
_OTHER_READERS = {
    "dataset=parquet": (".parquet",),
    "dataset=webdataset": (".tar", ".cls"),
    "dataset=arrays": (".npz", ".npy", ".h5", ".hdf5", ".mat"),
    "dataset.root=THE_ARCHIVE": (".zip", ".tgz", ".tar.gz"),
}


class UnusedFiles:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.beside = Beside.of(layout)
        self._spares = self.beside.tables
        self._files = [file.path for file in self.beside.files if _may_hold_labels(file.path)]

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
        if labelled := self._override([spare for spare, table in self._spares.items() if table.has_labels]):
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
        for spare, table in self._spares.items():
            if not table.has_labels:
                continue
            own = spare.split
            rows = [sample for sample in table.samples if sample.image in train]
            holds_out = any((row.split or own) in HELD_OUT for row in rows)
            pairs = {(train[row.image], row.labels) for row in rows}
            is_alike = len(pairs) == len({ours for ours, _ in pairs}) == len({theirs for _, theirs in pairs})
            with_others = self._override(self._siblings(spare), *layout.tables.values())
            if not (is_alike or layout.tables):
                caveat = " That also trains on the images that it holds out." if holds_out else ""
                raise UserError(
                    f"{spare.path} labels the images otherwise than their folders do. To follow it, add "
                    f"{with_others}. To follow the folders, add dataset.labels=null.{caveat}"
                )
            if layout.tables and own and own not in splits and not holds_out:
                log.warning("%s is not read. To use it as %s, set %s.", spare.path, own, with_others)

    def _siblings(self, spare: SideFile) -> list[SideFile]:
        """Such as train.txt and test.txt, with labels."""
        return [
            other
            for other, table in self._spares.items()
            if other == spare
            or (spare.split and other.split and table.has_labels and other.path[-4:] == spare.path[-4:])
        ]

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

    @staticmethod
    def _override(spares: list[SideFile], *read: str) -> str:
        """One table, or one for each split."""
        by_split = {split_in(name_of(name)): name for name in reversed([*read, *(s.name for s in spares)])}
        names = [by_split[split] for split in ("train", "val", "test") if split in by_split]
        names = names if "train" in by_split else [*filter(None, [by_split.get(None)]), *names]
        value = names[0] if len(names) == 1 else f"[{','.join(map(_quoted, names))}]"
        return shlex.quote(f"dataset.labels={value}") if names else ""


def _may_hold_labels(path: str) -> bool:
    name = name_of(path).lower()
    is_a_list = name.endswith(TABLE_SUFFIXES) and {*SPLITS, "labels"} & set(words(name_of(path)))
    return name.endswith(_DATA_SUFFIXES) or bool(is_a_list) or names_splits(name)


def _quoted(name: str) -> str:
    return name if name.isascii() and not set(name) & set(" ,()[]{}=") else f'"{name}"'
