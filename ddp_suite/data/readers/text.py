"""Text and cells, as people, spreadsheets and libraries save them."""

import math
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from bs4 import UnicodeDammit

from ddp_suite.data.readers.naming import class_name
from ddp_suite.errors import UserError

Cell = str | tuple[str, ...]
"""Text, or the items of a list."""
PERHAPS_MISSING = frozenset({"NA", "na", "None", "null", "?", "-", "--", "."})
_MISSING = re.compile(r"#(N/A|NV|NULL!|NUM!|NAME\?|REF!|VALUE!|DIV/0!|SPILL!)|<NA>|NaN|nan|NULL|N/A|n/a|\\N")


def to_text(content: bytes, encoding: str | None = None) -> tuple[str, str]:
    """With the encoding that it was read in."""
    if not encoding:
        found = UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"])
        return found.unicode_markup or "", found.original_encoding or "utf-8"
    try:
        return content.decode(encoding).removeprefix("\ufeff"), encoding
    except LookupError:
        raise UserError(
            f"dataset.encoding={encoding} is no code page. Examples: cp1251, gbk, cp932."
        ) from None
    except UnicodeError as error:
        raise ValueError(f"it is not text in {encoding}") from error


def as_cell(value: Any) -> Cell:
    """A value of a typed table, such as JSON, Parquet or a data frame."""
    if hasattr(value, "tolist"):  # NumPy's and torch's arrays and numbers.
        value = value.tolist()
    if isinstance(value, list | tuple | set | frozenset):
        return tuple(item for inner in value for item in items_of(as_cell(inner)) if item)
    return as_text(value)


def as_text(value: object) -> str:
    if isinstance(value, float):
        return "" if math.isnan(value) else str(value).removesuffix(".0")  # NaN is pandas's empty cell.
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    return "" if value is None else sys.intern(str(value).strip())


def tidy_labels(cell: Cell) -> Cell:
    """Raises ValueError for characters that would make a class look like another."""
    if not isinstance(cell, str):
        return tuple(str(tidy_labels(item)) for item in cell)
    if re.search(r"[\x00-\x08\x0e-\x1f]", cell):
        raise ValueError(f"has a control character in the label {cell!r}")
    if "\N{REPLACEMENT CHARACTER}" in cell:
        raise ValueError(f"has lost a letter in the label {cell!r}. Mend it, or set dataset.encoding")
    return class_name(" ".join(cell.split()))


def tidy_group(text: str) -> str:
    """However it is spelt."""
    return text.casefold().removesuffix(".0")


def as_text_columns(columns: Mapping[str, Sequence[Cell]]) -> dict[str, list[str]]:
    """Only labels can be lists."""
    return {name: list(map(str, cells)) for name, cells in columns.items()}


def items_of(cell: Cell) -> tuple[str, ...]:
    return (cell,) if isinstance(cell, str) else cell


def is_missing_mark(cell: Cell) -> bool:
    """What spreadsheets, pandas and databases write for an empty cell."""
    return isinstance(cell, str) and bool(_MISSING.fullmatch(cell))


def may_be_missing(text: str) -> bool:
    return is_missing_mark(text) or text in PERHAPS_MISSING
