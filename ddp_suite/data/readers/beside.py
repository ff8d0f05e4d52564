"""The files that lie beside a folder's data, and those of them that are tables of its images."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from ddp_suite.data.readers.columns import Columns
from ddp_suite.data.readers.file_finder import FileFinder
from ddp_suite.data.readers.label_table import TABLE_SUFFIXES, LabelTable, UnclearTable, read_label_table
from ddp_suite.data.readers.layout import Layout
from ddp_suite.data.readers.listing import Folder, name_of
from ddp_suite.data.readers.naming import names_masks, names_splits, split_in, split_named, words
from ddp_suite.errors import UserError

MOST_FILES = 100  # A folder with more has a file for each image, not a few tables.
_MOST_TABLES = 12
_DEEPEST = 2


@dataclass(frozen=True)
class SideFile:
    path: str
    top: Folder
    """The data's folder that it lies in or below."""

    @property
    def name(self) -> str:
        """As dataset.labels would have it."""
        return self.path.removeprefix(self.top.path + "/")

    @property
    def split(self) -> str | None:
        """That it lists, by its name or its folder's."""
        *folders, name = self.name.split("/")
        return None if names_splits(name) else split_in(name) or split_named("".join(folders[-1:]))


@dataclass
class Beside:
    files: list[SideFile] = field(default_factory=list)
    tables: dict[SideFile, LabelTable] = field(default_factory=dict)
    """Those that nobody asked for, and that list images of the data."""
    unclear: list[UserError] = field(default_factory=list)
    """Of tables that hold images out, but could not be read."""

    @classmethod
    def of(cls, layout: Layout) -> "Beside":
        beside = cls()
        for top in layout.packaging:
            paths = [path for place in (top, *_side_folders(top)) for path in place.files]
            files = [
                SideFile(path, top) for path in paths if _may_be_a_list(path) and path not in layout.tables
            ]
            beside.files += files
            with suppress(UserError):  # A folder that cannot be listed.
                beside._read_tables(layout, files)
        return beside

    def _read_tables(self, layout: Layout, files: list[SideFile]) -> None:
        files = [f for f in files if f.path.lower().endswith(TABLE_SUFFIXES) and not is_submission(f)]
        if not (files and layout.table_names):
            return
        files.sort(
            key=lambda f: (f.path.lower().endswith(".txt"), not f.split, len(words(name_of(f.path))) > 2)
        )
        finder = FileFinder(files[0].top)
        for file in files[:_MOST_TABLES]:
            for columns in dict.fromkeys([layout.columns, Columns(split_order=layout.columns.split_order)]):
                try:
                    self.tables[file] = read_label_table(
                        file.path, finder, columns, layout.encoding, is_named=False
                    )
                    break
                except UserError as error:  # Otherwise it is about something else.
                    self.unclear += [error] if isinstance(error, UnclearTable) else []


def is_submission(file: SideFile) -> bool:
    return "submission" in words(name_of(file.path))


def _may_be_a_list(path: str) -> bool:
    return path.lower().endswith(
        (*TABLE_SUFFIXES, ".json", ".mat", ".yaml", ".yml", ".xlsx", ".xls", ".ods", ".parquet")
    )


def _side_folders(folder: Folder, depth: int = 1) -> Iterator[Folder]:
    """Such as `meta`, `ImageSets/Main`, and an `annotations` with masks further down."""
    for inner in folder.folders:
        is_annotations = names_masks(inner.name) and not inner.images
        if (is_annotations or not inner.holds_images) and len(inner.files) < MOST_FILES:
            yield inner
            if depth < _DEEPEST and len(inner.folders) < MOST_FILES:
                yield from _side_folders(inner, depth + 1)
