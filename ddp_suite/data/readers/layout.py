"""Walking a folder of images down to its class folders or its tables."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field

from ddp_suite.data.readers import class_folders, matlab
from ddp_suite.data.readers.class_folders import contents
from ddp_suite.data.readers.columns import Columns
from ddp_suite.data.readers.file_finder import FileFinder
from ddp_suite.data.readers.label_table import LabelTable, read_label_table
from ddp_suite.data.readers.listing import Folder, name_of
from ddp_suite.data.readers.naming import (
    HELD_OUT,
    class_name,
    names_contents,
    split_in,
    split_named,
    strictest,
    without_split,
    words,
)
from ddp_suite.data.readers.samples import ClassOrder, Origin, Sample
from ddp_suite.data.readers.settle import split_of
from ddp_suite.data.readers.text import Cell, items_of
from ddp_suite.errors import UserError, some

log = logging.getLogger(__name__)
USUAL_TABLE = "labels.csv"
_CONVENTIONS = ("metadata.csv", "metadata.jsonl", "_classes.csv")  # Hugging Face's and Roboflow's.
_UNLABELLED = ("images", "unknown", "unlabeled", "unlabelled")


class DoubtfulLayout(UserError):
    """A table may settle it."""

    def __init__(self, message: str, may_be_classes: bool) -> None:
        super().__init__(message)
        self.may_be_classes = may_be_classes


@dataclass
class Layout:
    root: Folder
    table_names: list[str]
    columns: Columns
    encoding: str | None
    classes: ClassOrder
    class_depth: int | None
    samples: list[Sample] = field(default_factory=list)
    tables: dict[str, str] = field(default_factory=dict)
    """Those that were read, with the names that they were found by."""
    packaging: list[Folder] = field(default_factory=list)
    """The folders that were walked through, above any class."""
    class_parents: list[Folder] = field(default_factory=list)
    _known_classes: set[str] = field(default_factory=set)
    """Train's, so far."""
    _class_of_folder: dict[str, str] = field(default_factory=dict)

    def relative(self, path: str) -> str:
        return path.removeprefix(self.root.path + "/") if path != self.root.path else "."

    def read(self, folder: Folder, split: str | None = None) -> None:
        self.packaging.append(folder)
        if tables := self._tables_in(folder):
            self._read_tables(folder, tables, split)
            return
        if path := self._matlab_labels_in(folder):
            samples, read = matlab.read_labels(path, folder)
            self.tables |= dict.fromkeys(read, self.table_names[0])
            self._add([sample._replace(folder_split=split) for sample in samples])
            return
        inner = class_folders.without_second_copy(contents(folder))
        if not split and (splits := class_folders.split_folders(folder, self._has_labels)):
            for name, parts in splits.items():
                for part in parts:
                    self.read(part, name)
        elif self._are_wrappers(inner):
            for wrapper in inner:
                self.read(wrapper, split)
        elif split in HELD_OUT and self._are_unlabelled(inner):
            log.warning("%s has no labelled images, so it is left out.", folder.path)
        else:
            self._read_classes(folder, inner, split)

    def _has_labels(self, folder: Folder) -> bool:
        return bool(contents(folder) or self._tables_in(folder))

    def _matlab_labels_in(self, folder: Folder) -> str | None:
        """The file that is named, or else the usual one where there are no class folders."""
        if len(self.table_names) == 1 and self.table_names[0].lower().endswith(".mat"):
            return folder.find(self.table_names[0])
        path = matlab.label_file_in(folder) if self.table_names == [USUAL_TABLE] else None
        others = (inner for inner in contents(folder) if not matlab.is_of_masks(inner))
        return path if path and sum(1 for _ in others) < 2 else None

    def _tables_in(self, folder: Folder) -> dict[str, str]:
        found = {
            path: name
            for name in self.table_names
            if not name.lower().endswith(".mat") and (path := folder.find(name))
        }
        if (
            found
            or self.table_names != [USUAL_TABLE]
            or not (usual := list(filter(None, map(folder.find, _CONVENTIONS))))
        ):
            return found
        is_flat = all(names_contents(inner.name) and not contents(inner) for inner in contents(folder))
        return {usual[0]: USUAL_TABLE} if is_flat else {}

    def _are_wrappers(self, folders: list[Folder]) -> bool:
        """The folder that an archive unpacked into, or the numbered parts that it came in."""
        if len(folders) == 1:
            return self._has_labels(folders[0]) and class_name(folders[0].name) not in self._known_classes
        return bool(folders) and not self.class_depth and class_folders.are_parts(folders)

    def _are_unlabelled(self, folders: list[Folder]) -> bool:
        return all(
            f.name not in self._known_classes
            and (f.name.lower() in _UNLABELLED or split_named(f.name) or names_contents(f.name))
            for f in folders
        )

    def _read_classes(self, parent: Folder, folders: list[Folder], split: str | None) -> None:
        is_checked = not self.class_depth and split in (None, "train")
        is_listed = isinstance(self.classes, list) and {f.name for f in folders} <= set(self.classes)
        if is_checked and not is_listed and (doubt := class_folders.doubt_about(folders)):
            raise DoubtfulLayout(
                f"The folders in {parent.path} ({some(f.name for f in folders)}) may not be classes. {doubt}",
                may_be_classes=not class_folders.are_splits(folders),
            )
        self.class_parents.append(parent)
        place = parent.name if parent is self.root else self.relative(parent.path)
        for top in folders:
            for filed in class_folders.file_under(top, self.class_depth or 1, None, split):
                self._add_class_folder(filed, place, split)

    def _add_class_folder(self, filed: class_folders.FiledFolder, place: str, split: str | None) -> None:
        if filed.label is None or not (images := class_folders.without_mask_files(filed.folder)):
            return
        other = self._class_of_folder.setdefault(filed.folder.real_path, filed.label)
        if other != filed.label:
            raise UserError(f"A link files {filed.folder.real_path} under both {other} and {filed.label}.")
        inside = "" if filed.split in (split, "train") else f", marked {filed.split} inside them"
        origin = Origin(f"class folders in {place}{inside}", self.root.path, split, has_cells=False)
        labels = (filed.label,)
        self._add([Sample(path, labels, folder_split=filed.split, origin=origin) for path in images])

    def _read_tables(self, folder: Folder, paths: dict[str, str], split: str | None) -> None:
        finder = FileFinder(folder)
        for path, name in paths.items():
            table = read_label_table(path, finder, self.columns, self.encoding)
            self.tables[path] = name
            self._check_labels(path, table)
            # Of several tables, each one's name and folders give its split.
            marks = map(split_in, [*finder.folders_of(path), name_of(path)] if len(paths) > 1 else ())
            origin = table.origin._replace(name=self._describe(path, table), split=strictest([split, *marks]))
            samples = zip(table.samples, _folder_splits(table, finder), strict=True)
            self._add([sample._replace(origin=origin, folder_split=own) for sample, own in samples])

    def _check_labels(self, path: str, table: LabelTable) -> None:
        labels = {label for sample in table.samples for label in items_of(sample.labels)}
        home = name_of(path.rpartition("/")[0])
        if not (table.has_labels or self.class_depth) and any(
            names_contents(label) or split_named(label) not in (None, "train") or labels == {home}
            for label in labels
        ):
            raise UserError(
                f"Cannot use {path}: it has no label column, and its files are not in class folders."
            )
        is_guessed = not (self.encoding or table.encoding.startswith("utf-"))
        if is_guessed and (accented := [label for label in labels if not label.isascii()]):
            log.warning(
                "%s is not UTF-8, and was read as %s. If the label %r looks wrong, set dataset.encoding.",
                path,
                table.encoding,
                min(accented),
            )

    def _describe(self, path: str, table: LabelTable) -> str:
        if not table.columns:
            return self.relative(path)
        word = "columns" if len(table.columns) > 1 else "column"
        return f"{self.relative(path)} ({word} {some(table.columns, 3)})"

    def _add(self, samples: list[Sample]) -> None:
        self.samples += samples
        for cell in {sample.labels for sample in samples if split_of(sample) == "train"}:
            self._known_classes.update(items_of(cell))


def _folder_splits(table: LabelTable, finder: FileFinder) -> Iterator[str | None]:
    """The split that each row's folders name, at any depth. A folder named like the label is its class's."""
    known: dict[tuple[str, Cell], str | None] = {}
    of_train = {without_split(f.name) for f in finder.folder.walk() if split_in(f.name) == "train"}
    for sample in table.samples:
        path = str(sample.image)
        key = path.rpartition("/")[0], sample.labels
        if key not in known:
            known[key] = strictest(
                # Further down, `cars_test` needs a `cars_train`, or `test tube` would count.
                split_in(name) if not depth or without_split(name) in of_train else split_named(name)
                for depth, name in enumerate(finder.folders_of(path))
                if words(name) != words(" ".join(items_of(sample.labels)))
            )
        yield known[key]
