"""Refusing label text that would become a class which the file does not mean."""

import re
from collections import Counter
from collections.abc import Collection

from ddp_suite.data.labels import SEPARATOR
from ddp_suite.data.readers.naming import is_number
from ddp_suite.data.readers.text import PERHAPS_MISSING, is_missing_mark
from ddp_suite.errors import UserError

VOUCHING = "list the classes in dataset.classes"


def mark_for_no_label(labels: set[str]) -> str | None:
    """But -1 is a class beside 1, or beside -2 and so on, and `-` beside other signs."""
    numbers = {int(float(label)): label for label in labels if re.fullmatch(r"[+-]?\d{1,18}(\.0+)?", label)}
    negative = {number for number in numbers if number < 0}
    is_a_scale = set(numbers) == {-1, 1} or (len(negative) > 1 and min(negative) == -len(negative))
    marks = set() if is_a_scale else {numbers[number] for number in negative}
    top = max(numbers, default=0)
    if top in (255, 999, 9999) and 2 < len(numbers) < 100 and sorted(numbers)[-2] < len(numbers):
        marks.add(numbers[top])
    has_signs = any(len(label) == 1 and not label.isalnum() for label in labels - PERHAPS_MISSING)
    marks |= {label for label in labels & PERHAPS_MISSING if not (has_signs and len(label) == 1)}
    marks |= {
        label
        for label in labels
        if is_missing_mark(label) or re.fullmatch("(?i)unlabell?ed|no[ _]label", label)
    }
    return min(marks, default=None)


def is_structured(text: str) -> bool:
    """A mapping, weights such as `cat:0.9`, nested lists, or a call such as `tensor([0, 1])`."""
    return bool(
        re.search(r"""\{.*["'\w]\s*:.*\}|^[\[(]\s*[\[({]|^\w+\(\s*[\["']|\w:\s?[01]\.\d+\s*([|;,]|$)""", text)
    )


def is_piece(label: str) -> bool:
    """Of a cell that was parted where it should not be."""
    is_open = any(label.count(start) != label.count(end) for start, end in ("()", "[]", "{}"))
    return is_open or '"' in (label[0], label[-1]) or label[0] == "'"


def check_spelling(labels: set[str], where: str) -> None:
    """`Cat` beside `cat` is a slip, unless the classes are letters. So is `1.0` beside `1`."""
    seen: dict[str, str] = {}
    for label in sorted(label for label in labels if len(label) > 1 or label.isdigit()):
        other = seen.setdefault(re.sub(r"(?<=\d)[.,]0+$", "", label.casefold()), label)
        if other != label:
            raise UserError(
                f"Cannot use {where}: the labels {other!r} and {label!r} look like one class. "
                "Spell them alike."
            )


def set_of_tags(labels: set[str]) -> str | None:
    """One of these that looks like several labels, if any does."""
    for label in sorted(labels):
        is_a_list = re.fullmatch(r"""\[.*(['"]\s*,?\s*['"]|\d[, ]+\d).*\]""", label)
        if is_a_list or (SEPARATOR in label and len(label) > 1):
            return label
    return _with_shared_parts(labels) or _of_words_that_combine(labels)


def _parts(labels: Collection[str], separators: str) -> dict[str, list[str]]:
    parts = {
        label: [part.strip(" '\"[]") for part in re.split(separators, label)] for label in sorted(labels)
    }
    return {label: own for label, own in parts.items() if len(own) > 1 and all(own)}


def joined_labels(labels: set[str], separators: str) -> list[str]:
    """Those whose parts are all labels too."""
    return [label for label, own in _parts(labels, separators).items() if {*own} <= labels]


def _with_shared_parts(labels: set[str]) -> str | None:
    """`cat;indoor` beside `cat` and `dog;indoor`, but not ImageNet's `tench, Tinca tinca`."""
    several = _parts(labels, "[;,]")
    uses = Counter([*labels, *(part for own in several.values() for part in set(own))])
    shared = [
        label for label, own in several.items() if labels & {*own} or all(uses[part] > 1 for part in own)
    ]
    shared += joined_labels(labels, "[+/&]")
    return min(shared, default=None)


def _of_words_that_combine(labels: set[str]) -> str | None:
    """Words that are all labels or all numbers, or labels of which most add one word to another."""
    several = _parts(labels, " ")
    for label, words in several.items():
        if set(words) <= labels or all(map(is_number, words)):
            return label
    sets = Counter(frozenset(label.split()) for label in labels)
    bases = [(label, word, frozenset(own) - {word}) for label, own in several.items() for word in own]
    bases = [(label, word, base) for label, word, base in bases if base in sets]
    added = Counter(word for _, word, _ in bases)  # `polar` and `brown` are each added to `bear` alone.
    longer = sorted(
        {label for label, word, base in bases if len(base) > 1 or added[word] > 1}
        | {label for label, own in several.items() if sets[frozenset(own)] > 1}
    )
    return longer[0] if len(longer) >= max(2, len(several) / 2) else None


def has_commas_in_names(texts: Collection[str]) -> bool:
    """Whether no part of a cell with commas is in any other cell, as with `tench, Tinca tinca`."""
    uses = Counter(part for text in texts for part in {part.strip() for part in text.split(",")})
    return all(uses[part.strip()] == 1 for text in texts if "," in text for part in text.split(","))
