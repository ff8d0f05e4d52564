"""From the samples' label cells to classes and their numbers, for one label to an image or for several."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from ddp_suite.data.labels import SEPARATOR, Labels
from ddp_suite.data.readers import label_checks
from ddp_suite.data.readers.label_checks import VOUCHING
from ddp_suite.data.readers.listing import name_of
from ddp_suite.data.readers.naming import class_name, is_number
from ddp_suite.data.readers.samples import ORDERS, ClassOrder, Place, Sample, SampleTable
from ddp_suite.data.readers.text import PERHAPS_MISSING, Cell, is_missing_mark, items_of, to_text
from ddp_suite.errors import UserError, some

Names = tuple[str, ...]
"""An image's classes."""
_Key = TypeVar("_Key")
_FLAGS = dict.fromkeys(("0.", "0.0", "false"), "0") | dict.fromkeys(("1.", "1.0", "true"), "1")
_NEEDS_ANOTHER_TASK = "Several labels to an image need task=multilabel"


class _Reading:
    """How cells are read. Each is looked at once, however many samples have it."""

    def __init__(self, splits: Mapping[str, Sequence[Sample]], table: SampleTable) -> None:
        self._table = table
        self._samples = [sample for samples in splits.values() for sample in samples]
        self._first: dict[Cell, Sample] = {}
        for sample in self._samples:
            self._first.setdefault(sample.labels, sample)
        self._in_cells = {sample.labels for sample in self._samples if sample.origin.has_cells}
        for cell, sample in self._first.items():
            if is_missing_mark(cell):
                raise sample.refusal(f"has no label, only {cell!r}")
        self._listed = {
            *table.stored_classes,
            *(() if table.classes in ORDERS else listed_classes(table.classes)),
        }
        for cell in filter(self._in_cells.__contains__, self._first):
            if odd := [
                text
                for text in items_of(cell)
                if text not in self._listed and label_checks.is_structured(text)
            ]:
                raise self._first[cell].refusal(
                    f"has {odd[0][:80]!r}, which is neither a label nor a plain list of labels"
                )
        self._names = self._read_cells()
        self._refuse_marks()

    def _refuse_marks(self) -> None:
        labels = self._doubtful({name for own in self._names.values() for name in own})
        typed = {name for cell in self._in_cells for name in self._names[cell]}
        if mark := label_checks.mark_for_no_label(
            labels - (PERHAPS_MISSING - typed)
        ):  # `None` names a folder.
            first = next(sample for sample in self._samples if mark in self._names[sample.labels])
            raise first.refusal(
                f"has {mark!r}, which usually marks an image with no label. Leave such images out. "
                f"If it is a class, {VOUCHING}"
            )

    def _read_cells(self) -> dict[Cell, Names]:
        raise NotImplementedError

    def _joined(self, rows: Sequence[Sample]) -> Names:
        """The classes of an image that has these rows in one table."""
        raise NotImplementedError

    def encode(self, names: Sequence[Names], numbers: Mapping[str, int], classes: list[str]) -> Labels:
        raise NotImplementedError

    def _sort_key(self, names: Names, numbers: Mapping[str, int]) -> int:
        return 0

    def names_by_image(self, samples: Sequence[Sample]) -> dict[Place, Names]:
        names = {sample.image: self._names[sample.labels] for sample in samples}
        if len(names) == len(samples):
            return names
        rows: dict[Place, dict[str, list[Sample]]] = {}
        for sample in samples:
            rows.setdefault(sample.image, {}).setdefault(sample.origin.path, []).append(sample)
        for image, by_table in rows.items():
            names[image], *others = map(self._joined, by_table.values())
            if any(set(other) != set(names[image]) for other in others):
                name = next(iter(by_table.values()))[0].image_name
                raise UserError(f"{some(by_table)} disagree about the label of {name}.")
        return names

    def in_order(self, names: Mapping[Place, Names], numbers: Mapping[str, int]) -> list[Place]:
        """Files by class and name, so that the same images give the same run in any layout.

        A container's images keep their order, so that a pass reads it from front to back.
        """
        paths = [place for place in names if isinstance(place, str)]
        if not paths:
            return list(names)
        if len(paths) < len(names):
            raise UserError("The samples must all be files, or all be rows of containers.")
        return [*sorted(paths, key=lambda path: (self._sort_key(names[path], numbers), name_of(path), path))]

    def _doubtful(self, names: Collection[str]) -> set[str]:
        """Listing the classes vouches for them."""
        if self._table.classes not in ORDERS:
            return set()
        return set(names) - set(self._table.stored_classes)

    @property
    def _where(self) -> str:
        return some(dict.fromkeys(sample.origin.path for sample in self._first.values()), 2)


class OneLabel(_Reading):
    def _read_cells(self) -> dict[Cell, Names]:
        names: dict[Cell, Names] = {cell: items_of(cell) for cell in self._first if cell}
        names.update(_with_flags_as_numbers({c: c for c in self._in_cells if isinstance(c, tuple)}).items())
        for text in self._in_cells - self._listed:
            if isinstance(text, str) and (lone := re.fullmatch(r"""\[(['"])([^'"]+)\1\]""", text)):
                names[text] = (lone[2],)
        for cell, sample in self._first.items():
            if not names.get(cell):
                raise sample.refusal("has no label" + _for_one_column(cell, sample))
            if len(names[cell]) > 1:
                raise sample.refusal(f"has the labels {some(names[cell])}" + _for_one_column(cell, sample))
        typed = self._doubtful([name for cell in self._in_cells for name in names[cell]])
        label_checks.check_spelling(typed, self._where)
        separator = self._table.label_separator
        several = (
            min((n for n in typed if separator in n), default=None)
            if separator
            else label_checks.set_of_tags(typed)
        )
        if several:
            raise UserError(
                f"Cannot use {self._where}: {several!r} looks like several labels, which need "
                f"task=multilabel. If each such text is one class, {VOUCHING}"
                + ("." if SEPARATOR in several or separator else ", or add 'dataset.label_separator=|'.")
            )
        return names

    def _joined(self, rows: Sequence[Sample]) -> Names:
        first = rows[0]
        for row in rows:
            if self._names[row.labels] != self._names[first.labels]:
                which = f"lines {first.line} and {row.line}" if row.line else "two rows"
                raise UserError(
                    f"Cannot use {row.origin.path}: {which} disagree about {row.image_name}. "
                    f"{_NEEDS_ANOTHER_TASK}."
                )
        return self._names[first.labels]

    def _sort_key(self, names: Names, numbers: Mapping[str, int]) -> int:
        return numbers[names[0]]

    def encode(self, names: Sequence[Names], numbers: Mapping[str, int], classes: list[str]) -> Labels:
        return np.array([numbers[name] for (name,) in names], np.int64)


def _for_one_column(cell: Cell, sample: Sample) -> str:
    """Advice for a list, which may come from columns of 0 and 1."""
    if isinstance(cell, str):
        return ""
    advice = f". {_NEEDS_ANOTHER_TASK}, as does none"
    return f"{advice}. For one of the columns, add dataset.columns.label=NAME" if sample.line else advice


class SeveralLabels(_Reading):
    def _read_cells(self) -> dict[Cell, Names]:
        texts = [cell for cell in self._first if isinstance(cell, str)]
        names: dict[Cell, Names] = {cell: items_of(cell) for cell in self._first}
        lists = {cell: names[cell] for cell in self._in_cells if isinstance(cell, tuple)}
        names.update(_with_flags_as_numbers(lists).items())
        written = {text: _list_items(text) for text in filter(_is_written_list, texts)}
        names.update(_with_flags_as_numbers(written).items())
        plain = [text for text in texts if not _is_written_list(text)]
        plain = [text for text in plain if text not in self._listed]
        separator = self._table.label_separator or self._separator(plain)
        for text in plain:
            names[text] = tuple(filter(None, map(str.strip, text.split(separator) if separator else [text])))
        for cell in filter(self._in_cells.__contains__, self._first):
            self._check_parts(cell, self._doubtful(names[cell]))
        labels = self._doubtful({name for own in names.values() for name in own})
        label_checks.check_spelling(labels, self._where)
        if not self._table.label_separator and (joined := label_checks.joined_labels(labels, "[;,]")):
            raise UserError(
                f"Cannot use {self._where}: {joined[0]!r} joins labels otherwise than the other cells do. "
                "Use one separator, or name it with dataset.label_separator."
            )
        return names

    def _check_parts(self, cell: Cell, names: set[str]) -> None:
        sample = self._first[cell]
        if isinstance(cell, str) and cell not in names and any(map(label_checks.is_piece, names)):
            raise sample.refusal(
                f"has {cell[:80]!r}, which cannot be parted into labels. Join labels with |, or say what "
                "parts them with dataset.label_separator"
            )
        is_a_list = isinstance(cell, tuple) or _is_written_list(cell)
        if is_a_list and names and any(re.fullmatch(r"-?\d*\.\d+(e-\d+)?", name) for name in names):
            raise sample.refusal(f"has fractions such as {max(names)}, which are no classes. Give 0 and 1")

    def _separator(self, texts: Sequence[str]) -> str | None:
        """The first of bar, semicolon and comma that occurs, or else a space if each word is a known label.

        But beside lists only a bar parts names, and in a table with a row for each label no space does.
        """
        if any(isinstance(cell, tuple) for cell in self._in_cells):
            return SEPARATOR
        for separator in (SEPARATOR, ";", ","):
            if not (first := next((text for text in texts if separator in text), None)):
                continue
            if separator == "," and label_checks.has_commas_in_names({*texts, *self._listed}):
                raise self._doubt_of(first, ",")
            return separator
        images = {sample.image for sample in self._samples}
        if len({(sample.image, sample.labels) for sample in self._samples}) > len(images):
            return None
        known = {*texts, *self._listed}
        for text in texts:
            if not all(word in known or is_number(word) for word in text.split()):
                raise self._doubt_of(text, "space")
        return " "

    def _doubt_of(self, text: str, separator: str) -> UserError:
        return self._first[text].refusal(
            f"has {text!r}, which may be one label or several. For several, add "
            f"dataset.label_separator={separator}. For one, add 'dataset.label_separator=|'"
        )

    def _joined(self, rows: Sequence[Sample]) -> Names:
        return tuple(name for row in rows for name in self._names[row.labels])

    def encode(self, names: Sequence[Names], numbers: Mapping[str, int], classes: list[str]) -> Labels:
        if len(classes) < 2:
            raise UserError(
                f"task=multilabel needs at least 2 classes, and the data has {some(classes) or 'none'}."
            )
        rows = np.zeros((len(names), len(classes)), bool)
        for row, own in zip(rows, names, strict=True):
            row[[numbers[name] for name in own]] = True
        return rows


def _is_written_list(text: str) -> bool:
    return bool(re.fullmatch(r"\[.*\]|\(.*\)|\{.*\}", text))


def _with_flags_as_numbers(lists: Mapping[_Key, Sequence[str]]) -> dict[_Key, Names]:
    """Equally long lists of 0 and 1 have a place for each class."""
    flags = {text: [_FLAGS.get(item.lower(), item) for item in row] for text, row in lists.items()}
    rows = list(flags.values())
    are_of_one_length = len(set(map(len, rows))) == 1
    has_repeats = any(len(set(row)) < len(row) for row in rows)
    if are_of_one_length and has_repeats and set().union(*rows) <= {"0", "1"}:
        lists = {text: [str(n) for n, item in enumerate(row) if item == "1"] for text, row in flags.items()}
    return {text: tuple(filter(None, items)) for text, items in lists.items()}


def _list_items(text: str) -> list[str]:
    """As Python, NumPy or JSON writes a list."""
    quoted = [single or double for single, double in re.findall(r"""'([^']*)'|"([^"]*)\"""", text)]
    return quoted or [item.strip() for item in text[1:-1].split("," if "," in text else None)]


def number_classes(
    names: Mapping[str, Mapping[Place, Names]], table: SampleTable
) -> tuple[list[str], dict[str, int]]:
    """The classes in their order, and the number of each name that the splits' images have."""
    found = {split: set[str]().union(*set(own.values())) for split, own in names.items()}
    if table.classes not in ORDERS:
        return _number_as_listed(
            set().union(*found.values()), listed_classes(table.classes), table.first_label
        )
    classes = _in_order(found["train"], table)
    for split, own in found.items():
        if unknown := sorted(own - set(classes)):
            raise UserError(
                f"{split} has classes that train does not: {some(unknown)}. Rename or remove them."
            )
    return classes, {name: number for number, name in enumerate(classes)}


def _number_as_listed(
    names: set[str], classes: list[str], first: int | None
) -> tuple[list[str], dict[str, int]]:
    numbers = {name: number for number, name in enumerate(classes)}
    if names <= set(numbers):
        return classes, numbers
    if not names & set(numbers) and all(map(is_number, names)):  # The list gives numbers their names.
        first = first_label(names, len(classes)) if first is None else first
        numbers = {name: int(name) - first for name in names if 0 <= int(name) - first < len(classes)}
        if names <= set(numbers):
            return classes, numbers
    raise UserError(f"dataset.classes lacks {some(sorted(names - set(numbers)))}, which the data has.")


def first_label(labels: Collection[str], class_count: int) -> int:
    """Whether these numbers count that many named classes from 0 or from 1."""
    numbers = set(map(int, labels))
    if min(numbers) > 0 and max(numbers) < class_count:
        raise UserError(
            f"The labels reach from {min(numbers)} to {max(numbers)}, so they may count the {class_count} "
            "classes from 0 or from 1. Add dataset.first_label=0 or dataset.first_label=1."
        )
    return int(min(numbers) > 0)


def has_number_labels(table: SampleTable) -> bool:
    first = table.samples[0]
    return first.origin.has_number_labels or not isinstance(first.image, str)


def _in_order(names: set[str], table: SampleTable) -> list[str]:
    """The files' own order, or else that of text. What is stored as a number is ordered as one."""
    classes = list(table.stored_classes) or sorted(names)
    words = [name for name in classes if not is_number(name)]
    if table.classes == "numeric" and words:
        raise UserError(f"dataset.classes=numeric needs classes that are numbers, not {some(words)}.")
    if table.classes == "text":
        return sorted(classes)
    if words or (table.stored_classes and not table.classes):
        return classes
    return sorted(classes, key=int) if table.classes == "numeric" or has_number_labels(table) else classes


def listed_classes(wanted: ClassOrder) -> list[str]:
    if isinstance(wanted, str):
        try:
            text, _ = to_text(Path(wanted).expanduser().read_bytes())
        except (OSError, ValueError) as error:
            raise UserError(
                f"dataset.classes takes a list, `numeric`, `text`, or a file with a name to a line: {error}."
            ) from error
        wanted = [line.strip() for line in text.splitlines() if line.strip()]
    classes = [class_name(str(name)) for name in wanted or ()]
    if len(set(classes)) < len(classes):
        twice = sorted(name for name, count in Counter(classes).items() if count > 1)
        raise UserError(f"dataset.classes has {some(twice)} more than once.")
    return classes
