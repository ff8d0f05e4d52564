"""Reading a table of files and labels. What is unclear is refused with its line."""

import csv
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from ddp_suite.data.readers.columns import Columns, UnclearSplit
from ddp_suite.data.readers.file_finder import FileFinder
from ddp_suite.data.readers.listing import name_of
from ddp_suite.data.readers.naming import class_name, split_in
from ddp_suite.data.readers.samples import Origin, Sample
from ddp_suite.data.readers.table_cells import column_of_images, read_cells, read_json_lines
from ddp_suite.data.readers.text import Cell, as_text_columns, items_of, tidy_labels, to_text
from ddp_suite.errors import UserError, some

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".lst", ".list")
_WORKBOOKS = (".xlsx", ".xls", ".ods")
_MAX_BYTES = 2**30
_MOST_LOST_FILES = 20
"""Of a table that nobody named, and that is no split's. Past that and those found, it is of other images."""
_Lines = Iterable[tuple[int, Sequence[Cell]]]


class UnclearTable(UserError):
    """It is about these images, and holds some out, so it cannot be passed over."""


@dataclass(frozen=True)
class LabelTable:
    samples: list[Sample]
    columns: list[str]
    """Those that gave the labels and the splits."""
    encoding: str
    origin: Origin

    @property
    def has_labels(self) -> bool:
        """If not, each label is the name of the file's folder."""
        return self.origin.has_cells


def read_label_table(
    path: str, finder: FileFinder, columns: Columns, encoding: str | None, is_named: bool = True
) -> LabelTable:
    """One that nobody named still says which images it holds out, though it lacks labels or some files."""
    try:
        if path.lower().endswith(_WORKBOOKS):
            raise ValueError("it is a workbook. Save its sheet as CSV")
        text, encoding = to_text(finder.folder.read(path, _MAX_BYTES), encoding)
        lines: _Lines
        if path.lower().endswith(".jsonl"):
            header, lines = read_json_lines(text)
        else:
            if not (is_named or columns.file):
                columns = replace(columns, file=column_of_images(text, finder.candidates))
            header, lines = read_cells(text, columns, finder.candidates, "" if is_named else name_of(path))
        file_column = _file_column(header, columns)
        found = _find_files(lines, header.index(file_column), finder, split_in(name_of(path)), is_named)
        numbers, images, rows = zip(*found, strict=True)
        cells = dict(zip(header, zip(*rows, strict=True), strict=True))
        del cells[file_column]
        others = as_text_columns(cells)
        row_names = [f"line {number}" for number in numbers]

        label_columns, labels = _labels(cells, others, columns, row_names)
        unread = {name: own for name, own in others.items() if name not in label_columns}
        split_columns, splits = columns.marks(unread, row_names)
        if not (is_named or columns.prefers_binary or all(len(items_of(cell)) == 1 for cell in labels)):
            label_columns.clear()  # They are attributes, which say nothing against a class.
            labels.clear()
        may_hold_labels = is_named and set(others) - {"", columns.find("group", list(others)), *split_columns}
        if not label_columns and (columns.label or may_hold_labels):
            raise columns.lack("label", header)
        labels = labels or [(class_name(image.split("/")[-2]),) for image in images]
        groups = columns.groups(others if columns.group else unread, row_names) or [""] * len(rows)

        origin = Origin(
            name_of(path),
            path,
            has_cells=bool(label_columns),
            label_column=label_columns[0] if len(label_columns) == 1 else "",
            has_class_columns=len(label_columns) > 1,
            guessed_group_column=columns.guessed_group(unread),
        )
        samples = [
            Sample(image, label, split, group, origin=origin, line=number)
            for image, label, split, group, number in zip(
                images, labels, splits, groups, numbers, strict=True
            )
        ]
        _refuse_conflicts(samples)
    except UnclearSplit as error:
        raise UnclearTable(f"Cannot use {path}: {error}.") from error
    except (ValueError, csv.Error, OSError) as error:
        raise UserError(f"Cannot use {path}: {error}.") from error
    return LabelTable(samples, [*label_columns, *split_columns], encoding, origin)


def _file_column(header: list[str], columns: Columns) -> str:
    file = columns.find("file", header)
    if file is None:
        raise columns.lack("file", header)
    for name in (file, columns.find("label", header)):
        if name and header.count(name) > 1:
            raise ValueError(f"it has two columns {name!r}")
    return file


def _find_files(
    lines: _Lines, column: int, finder: FileFinder, split: str | None, is_named: bool
) -> list[tuple[int, str, Sequence[Cell]]]:
    """Each line's number, image and cells."""
    found: list[tuple[int, str, Sequence[Cell]]] = []
    for count, (number, cells) in enumerate(lines):
        typed = str(cells[column])
        paths = finder.candidates(typed, split)
        if len(paths) == 1:
            found.append((number, paths[0], cells))
        elif paths:
            raise ValueError(f"line {number} names {typed!r}, which could be any of {some(paths)}")
        elif is_named or (not split and count - len(found) >= _MOST_LOST_FILES + len(found)):
            hint = "" if typed.isascii() else ". If its letters look wrong, set dataset.encoding"
            problem = f"names {typed!r}, which is not an image in the data's folder{hint}"
            raise ValueError(f"line {number} {problem if typed else 'has no file'}")
    if not found:
        raise ValueError("it has no rows")
    return found


def _labels(
    cells: Mapping[str, Sequence[Cell]],
    texts: Mapping[str, Sequence[str]],
    columns: Columns,
    lines: list[str],
) -> tuple[list[str], list[Cell]]:
    """The columns that hold labels, and each row's. Both are empty if there are none."""
    column = columns.find("label", list(cells))
    if column is None:
        return columns.from_binary(texts, lines)
    if columns.prefers_binary and not columns.label:
        binary_columns, labels = columns.from_binary(texts, lines)
        if column in binary_columns:
            return binary_columns, labels
    tidied: dict[Cell, Cell] = {}
    for cell, line in zip(cells[column], lines, strict=True):
        try:
            if cell not in tidied:
                tidied[cell] = tidy_labels(cell)
        except ValueError as error:
            raise ValueError(f"{line} {error}") from None
    return [column], [tidied[cell] for cell in cells[column]]


def _refuse_conflicts(samples: list[Sample]) -> None:
    """An image may have a row for each of its labels, but only one split and group."""
    first: dict[object, Sample] = {}
    for sample in samples:
        earlier = first.setdefault(sample.image, sample)
        if (earlier.split, earlier.group) != (sample.split, sample.group):
            raise ValueError(f"lines {earlier.line} and {sample.line} disagree about {sample.image_name}")
