"""Which columns of a table hold the files, the labels and the split."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, Literal

from ddp_suite.checking import settings
from ddp_suite.data.readers.groups import group_columns, is_attribute
from ddp_suite.data.readers.naming import (
    HELD_OUT,
    class_name,
    is_number,
    names_splits,
    plain,
    split_in,
    split_named,
    strictest,
    words,
)
from ddp_suite.data.readers.text import Cell, may_be_missing, tidy_group
from ddp_suite.errors import some

_KNOWN = {  # The first that a table has is taken.
    "file": "path filepath filename file imagepath imagename imagefile image img imageid fname name id "
    "idcode imgfilename imgpath imgname imagefilename",
    "label": "label class classname labelname category target labels classid diagnosis choice",
    "split": "split set subset partition",
}
_FLAGS = {
    **dict.fromkeys(("true", "1", "1.0", "yes", "y", "t"), True),
    **dict.fromkeys(("false", "0", "0.0", "no", "n", "f", ""), False),
}
_BINARY = {"0": False, "0.0": False, "false": False, "": False, "1": True, "1.0": True, "true": True}
_SIGNS = {"-1": False, "1": True, "+1": True}
Role = Literal["file", "label", "split", "group"]
Marks = list[str | None]
"""Each row's split, where the table gives it one."""


class UnclearSplit(ValueError):
    """A table holds images out, but does not say which."""


@dataclass(frozen=True)
class Columns:
    file: str | None = None
    label: str | tuple[str, ...] | None = None
    """A list is of columns that hold 0 and 1."""
    split: Literal[False] | str | None = None
    """False if no column marks a split, whatever it looks like."""
    split_order: tuple[Literal["train", "val", "test"], ...] | None = None
    """What the numbers in a column of splits mean, from 0, or from 1 if it has no 0."""
    group: str | None = None
    prefers_binary: bool = False
    """Whether a column named `target` or the like, among others of 0 and 1, is just one of the classes."""

    @classmethod
    def of(cls, given: Mapping[str, Any] | None, prefers_binary: bool = False) -> "Columns":
        return settings(cls, "dataset.columns", given or {}, prefers_binary=prefers_binary)

    def find(self, role: Role, header: Sequence[str]) -> str | None:
        """Letter case, spaces and punctuation do not count."""
        if isinstance(named := getattr(self, role), tuple):
            return None
        if named in header and named:
            return str(named)
        by_spelling = {plain(name): name for name in reversed(header)}
        if role == "group" and not named:
            return next(iter(group_columns(header)), None)
        spellings = [] if named is False else [plain(named)] if named else _KNOWN[role].split()
        return next((by_spelling[spelling] for spelling in spellings if spelling in by_spelling), None)

    def lack(self, role: Role, header: Sequence[str]) -> ValueError:
        found = f"Its columns are {some(map(repr, header), 30)}"
        if named := getattr(self, role):
            return ValueError(f"it has no column {named!r} (dataset.columns.{role}). {found}")
        return ValueError(f"no column is known to hold the {role}. {found}. Add dataset.columns.{role}=NAME")

    def from_binary(
        self, others: Mapping[str, Sequence[str]], rows: Sequence[str]
    ) -> tuple[list[str], list[Cell]]:
        """Labels from columns of 0 and 1, one for each class: those columns, and each row's labels."""
        if isinstance(self.label, tuple):
            names = [Columns(label=name).find("label", list(others)) or "" for name in self.label]
            if "" in names:
                raise Columns(label=self.label[names.index("")]).lack("label", list(others))
        else:
            taken = ("", self.find("split", list(others)), self.group and self.find("group", list(others)))
            names = [
                name
                for name, cells in others.items()
                if name not in taken and not (words(name)[:1] == ["is"] and split_in(name))
                if _is_meant_as_binary(cells)
            ]
            if len(names) < 2 or self.label:
                return [], []
        values = [_binary(name, others[name], rows) for name in names]
        classes = list(map(class_name, names))
        return names, [tuple(compress(classes, row)) for row in zip(*values, strict=True)]

    def guessed_group(self, others: Mapping[str, Sequence[str]]) -> str:
        """The column that `groups` takes though nobody named it. `others` are all but the labels."""
        return "" if self.group else next(iter(_group_columns(others)), "")

    def groups(self, others: Mapping[str, Sequence[str]], rows: Sequence[str]) -> Sequence[str] | None:
        if not self.group:
            return _guessed_groups(others)
        if (column := self.find("group", list(others))) is None:
            raise ValueError(
                f"{self.lack('group', list(others))}. To do without, set dataset.columns.group=null"
            )
        for row, cell in zip(rows, others[column], strict=True):
            if not cell or may_be_missing(cell):
                raise ValueError(f"{row} has no {column}" + (cell and f", only {cell!r}"))
        return list(map(tidy_group, others[column]))

    def marks(self, others: Mapping[str, Sequence[str]], rows: Sequence[str]) -> tuple[list[str], Marks]:
        """The columns that mark splits, by their names or their values, and what they say of each row.

        `others` are all but the files and the labels. `rows` names each row for a message.
        """
        if (named := self.find("split", list(others))) is None and self.split:
            raise self.lack("split", list(others))
        numbered = named or next(
            (name for name in others if self.split is None and _is_about_splits(name)), ""
        )
        numbers = [cell.removesuffix(".0") for cell in others[numbered]] if numbered else []
        is_numbered = numbers and all(map(is_number, numbers))
        if is_numbered and (self.split_order or not self._is_flag(numbered, others)):
            return [numbered], self._from_numbers(numbered, numbers)
        candidates = [] if self.split is False else [named] if named else list(others)
        flags = [name for name in candidates if self._is_flag(name, others)]
        by_words = [n for n in candidates if n not in flags and (named or _holds_splits(others[n]))]
        remedy = "Add dataset.columns.split=NAME, or dataset.columns.split=false"
        if len(by_words) > 1:
            raise UnclearSplit(f"the columns {some(by_words)} all look like splits. {remedy}")
        if doubtful := [name for name in flags if not self.split and words(name)[0] not in ("is", "in")]:
            raise UnclearSplit(
                f"the column {doubtful[0]!r} may mark a split, or mean something else. {remedy}"
            )
        flags.sort(key=lambda name: split_in(name) == "train")  # is_valid knows more than `not is_train`.
        found = [_from_words(name, others[name], rows) for name in by_words]
        found += [_from_flags(name, others[name]) for name in flags]
        unmarked: Marks = [None] * len(rows)
        return [*by_words, *flags], list(map(strictest, zip(unmarked, *found, strict=True)))

    def _is_flag(self, name: str, others: Mapping[str, Sequence[str]]) -> bool:
        return _is_flag(name, others[name], bool(self.split))

    def _from_numbers(self, name: str, values: Sequence[str]) -> Marks:
        """Three numbers of which the first is the commonest are train, val and test, as in CelebA."""
        counts = Counter(map(int, values))
        first = int(0 not in counts)
        is_usual = sorted(counts) == [first, first + 1, first + 2] and counts[first] > max(
            counts[first + 1], counts[first + 2]
        )
        order = self.split_order or (("train", "val", "test") if is_usual else ())
        if not all(0 <= number - first < len(order) for number in counts):
            example = (
                ["train", "test"] if len(counts) == 2 else [*["train"] * (len(counts) - 2), "val", "test"]
            )
            raise UnclearSplit(
                f"the column {name!r} has the splits {some(sorted(counts), 10)}. Say what they mean, in that "
                f"order, as in 'dataset.columns.split_order=[{','.join(example[:10])}]'. "
                "If it means something else, add dataset.columns.split=false"
            )
        return [order[int(value) - first] for value in values]


def _group_columns(others: Mapping[str, Sequence[str]]) -> list[str]:
    return [
        name for name in group_columns(others) if any(others[name]) and not is_attribute(name, others[name])
    ]


def _guessed_groups(others: Mapping[str, Sequence[str]]) -> list[str] | None:
    """A row with no patient may still have a lesion."""
    groups = None
    for name in _group_columns(others):
        prefix = f"{name} " if groups else ""
        own = ["" if not cell or may_be_missing(cell) else prefix + tidy_group(cell) for cell in others[name]]
        groups = [first or later for first, later in zip(groups or own, own, strict=True)]
    return groups


def _is_about_splits(name: str) -> bool:
    return names_splits(name) or {"train", "test"} <= set(words(name))


def _splits_by_value(values: Sequence[str]) -> dict[str, str | None]:
    """Beside `train`, `test_ood` is a split too."""
    distinct = {value for value in values if len(value) < 32}
    has_train = any(value.lower() == "train" for value in distinct)
    return {value: split_named(value) or (split_in(value) if has_train else None) for value in distinct}


def _is_meant_as_binary(cells: Sequence[str]) -> bool:
    """A slip in one cell must be named, and must not lose the class."""
    filled = [cell.lower() for cell in cells if cell and not may_be_missing(cell)]
    return bool(filled) and sum(
        cell in _BINARY or cell in ("-1", "-1.0", "+1") for cell in filled
    ) >= 0.9 * len(filled)


def _binary(name: str, cells: Sequence[str], rows: Sequence[str]) -> list[bool]:
    """-1 means no in a column of -1 and 1. Beside 0 it usually means uncertain."""
    meanings = _SIGNS if set(cells) <= set(_SIGNS) else _BINARY
    for row, cell in zip(rows, cells, strict=True):
        if cell.lower() not in meanings:
            raise ValueError(
                f"{row} has {cell!r} in the column {name!r}, where a class's column needs 0 or 1"
            )
    return [meanings[cell.lower()] for cell in cells]


def _holds_splits(values: Sequence[str]) -> bool:
    named = _splits_by_value(values)
    if not set(named.values()) - {"train", None}:
        return False
    return 2 * sum(bool(named.get(value)) for value in values) >= sum(map(bool, values))


def _is_flag(name: str, values: Sequence[str], is_named: bool) -> bool:
    """A column such as is_valid. One that holds nothing out does not count, unless it was named."""
    is_about_a_split = split_named(
        " ".join(word for word in words(name) if word not in ("is", "in", "mask", "flag"))
    )
    if not (is_named or is_about_a_split) or not {value.lower() for value in values} <= set(_FLAGS):
        return False
    return is_named or any(_from_flags(name, values))


def _from_flags(name: str, values: Sequence[str]) -> Marks:
    split = split_in(name) or "val"
    said = {True: None, False: "test"} if split == "train" else {True: split, False: None}
    return [said[_FLAGS[value.lower()]] for value in values]


def _from_words(name: str, values: Sequence[str], rows: Sequence[str]) -> Marks:
    splits = _splits_by_value(values)
    for row, value in zip(rows, values, strict=True):
        if not splits.get(value):
            found = f"the split {value!r}" if value else "no split"
            raise (UnclearSplit if set(splits.values()) & set(HELD_OUT) else ValueError)(
                f"{row} has {found} in the column {name!r}: use train, val or test. "
                "If that column means something else, add dataset.columns.split=false"
            )
    return [splits[value] for value in values]
