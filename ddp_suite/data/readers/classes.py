"""From the samples' label cells to classes and their numbers, for one label to an image or for several."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from ddp_suite.data.labels import SEPARATOR, Labels
from ddp_suite.data.readers.listing import name_of
from ddp_suite.data.readers.naming import class_name, is_number
from ddp_suite.data.readers.samples import ClassOrder, Place, Sample, SampleTable
from ddp_suite.data.readers.text import PERHAPS_MISSING, Cell, is_missing_mark, items_of, to_text
from ddp_suite.errors import UserError, some

log = logging.getLogger(__name__)
Names = tuple[str, ...]
"""An image's classes."""
_Key = TypeVar("_Key")
_NEEDS_ANOTHER_TASK = "Several labels to an image need task=multilabel"


class _Reading:
    """How cells are read. Each is looked at once, however many samples have it."""

    def __init__(self, splits: Mapping[str, Sequence[Sample]], table: SampleTable) -> None:
        self._table = table
        self._samples = [sample for samples in splits.values() for sample in samples]
        self._first = {sample.labels: sample for sample in reversed(self._samples)}
        self._in_cells = {sample.labels for sample in self._samples if sample.origin.has_cells}
        for cell, sample in self._first.items():
            if is_missing_mark(cell):
                raise sample.refusal(f"has no label, only {cell!r}")
        self._names = self._read_cells()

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
        if self._table.classes not in (None, "numeric"):
            return set()
        return set(names) - set(self._table.stored_classes)

    @property
    def _where(self) -> str:
        return some(dict.fromkeys(sample.origin.path for sample in reversed(self._first.values())), 2)


class OneLabel(_Reading):
    def _read_cells(self) -> dict[Cell, Names]:
        for cell, sample in self._first.items():
            if not cell:
                raise sample.refusal("has no label" + _for_one_column(cell, sample))
            if len(items_of(cell)) > 1:
                raise sample.refusal(f"has the labels {some(cell)}" + _for_one_column(cell, sample))
        typed = self._doubtful([name for cell in self._in_cells for name in items_of(cell)])
        if mark := next(filter(is_missing_mark, typed), None):  # As the one item of a list.
            raise self._first[(mark,)].refusal(f"has no label, only {mark!r}")
        _check_spelling(typed, self._where)
        _check_each_is_one(typed, self._where)
        return {cell: items_of(cell) for cell in self._first}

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
        separator = self._separator(plain)
        listed = self._table.classes if isinstance(self._table.classes, list) else ()
        for text in set(plain) - {*listed, *self._table.stored_classes}:
            names[text] = tuple(filter(None, map(str.strip, text.split(separator) if separator else [text])))
        _check_spelling(self._doubtful({name for own in names.values() for name in own}), self._where)
        return names

    def _separator(self, texts: Sequence[str]) -> str | None:
        """The first of bar, semicolon, comma and space that occurs.

        But beside lists only a bar parts names, and in a table with a row for each label no space does.
        """
        if any(isinstance(cell, tuple) for cell in self._in_cells):
            return SEPARATOR
        for separator in (SEPARATOR, ";", ","):
            if any(separator in text for text in texts):
                return separator
        images = {sample.image for sample in self._samples}
        has_a_row_for_each = len({(sample.image, sample.labels) for sample in self._samples}) > len(images)
        return None if has_a_row_for_each else " "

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
    rows = list(lists.values())
    are_of_one_length = len(set(map(len, rows))) == 1
    has_repeats = any(len(set(row)) < len(row) for row in rows)
    if are_of_one_length and has_repeats and set().union(*rows) <= {"0", "1"}:
        lists = {text: [str(n) for n, item in enumerate(row) if item == "1"] for text, row in lists.items()}
    return {text: tuple(filter(None, items)) for text, items in lists.items()}


def _list_items(text: str) -> list[str]:
    """As Python, NumPy or JSON writes a list."""
    quoted = [single or double for single, double in re.findall(r"""'([^']*)'|"([^"]*)\"""", text)]
    return quoted or [item.strip() for item in text[1:-1].split("," if "," in text else None)]


def _check_spelling(labels: set[str], where: str) -> None:
    """`Cat` beside `cat` is a slip, unless the classes are letters. So is `1.0` beside `1`."""
    seen: dict[str, str] = {}
    for label in sorted(label for label in labels if len(label) > 1 or label.isdigit()):
        other = seen.setdefault(re.sub(r"(?<=\d)[.,]0+$", "", label.casefold()), label)
        if other != label:
            raise UserError(
                f"Cannot use {where}: the labels {other!r} and {label!r} look like one class. "
                "Spell them alike."
            )
    if doubtful := sorted(PERHAPS_MISSING & labels):
        log.warning(
            "%s in %s is taken as a class. If it means no label, remove those rows.", some(doubtful), where
        )


def _check_each_is_one(labels: set[str], where: str) -> None:
    def joins_labels(label: str, separators: str) -> bool:
        parts = [part.strip(" '\"[]") for part in re.split(separators, label)]
        is_a_list = label.startswith("[") and label.endswith("]") and "'" in label
        return len(parts) > 1 and all(parts) and (is_a_list or set(parts) <= labels)

    for label in sorted(labels):
        if (SEPARATOR in label and len(label) > 1) or joins_labels(label, "[;,]"):
            raise UserError(
                f"Cannot use {where}: {label!r} looks like several labels, which need task=multilabel. "
                "If each such text is one class, list them all in dataset.classes."
            )
    if several := sorted(label for label in labels if joins_labels(label, " ")):
        log.warning(
            "%r in %s is taken as one class. For several labels, use task=multilabel.", several[0], where
        )


def number_classes(
    names: Mapping[str, Mapping[Place, Names]], table: SampleTable
) -> tuple[list[str], dict[str, int]]:
    """The classes in their order, and the number of each name that the splits' images have."""
    found = {split: set[str]().union(*set(own.values())) for split, own in names.items()}
    if table.classes not in (None, "numeric"):
        return _number_as_listed(set().union(*found.values()), listed_classes(table.classes))
    classes = _in_order(found["train"], table)
    for split, own in found.items():
        if unknown := sorted(own - set(classes)):
            raise UserError(
                f"{split} has classes that train does not: {some(unknown)}. Rename or remove them."
            )
    return classes, {name: number for number, name in enumerate(classes)}


def _number_as_listed(names: set[str], classes: list[str]) -> tuple[list[str], dict[str, int]]:
    numbers = {name: number for number, name in enumerate(classes)}
    if names <= set(numbers):
        return classes, numbers
    if not names & set(numbers) and all(is_number(name) and 0 <= int(name) < len(classes) for name in names):
        return classes, {name: int(name) for name in names}  # The list gives numbers their names.
    raise UserError(f"dataset.classes lacks {some(sorted(names - set(numbers)))}, which the data has.")


def _in_order(names: set[str], table: SampleTable) -> list[str]:
    """The files' own order, or else that of text. Numbers in containers are in the order of numbers."""
    classes = list(table.stored_classes) or sorted(names)
    words = [name for name in classes if not is_number(name)]
    if table.classes == "numeric" and words:
        raise UserError(f"dataset.classes=numeric needs classes that are numbers, not {some(words)}.")
    if words or (table.stored_classes and not table.classes):
        return classes
    by_number = sorted(classes, key=int)
    if table.classes == "numeric" or not isinstance(table.samples[0].image, str):
        return by_number
    if classes != by_number:
        log.warning(
            "The classes are numbers in the order of text (%s), so output n is not class n, as it may be "
            "in weights from elsewhere. For the order of numbers, set dataset.classes=numeric.",
            some(classes, 4),
        )
    return classes


def listed_classes(wanted: ClassOrder) -> list[str]:
    if isinstance(wanted, str):
        try:
            text, _ = to_text(Path(wanted).expanduser().read_bytes())
        except (OSError, ValueError) as error:
            raise UserError(
                f"dataset.classes takes a list, `numeric`, or a file with a name to a line: {error}."
            ) from error
        wanted = [line.strip() for line in text.splitlines() if line.strip()]
    classes = [class_name(str(name)) for name in wanted or ()]
    if len(set(classes)) < len(classes):
        twice = sorted(name for name, count in Counter(classes).items() if count > 1)
        raise UserError(f"dataset.classes has {some(twice)} more than once.")
    return classes
