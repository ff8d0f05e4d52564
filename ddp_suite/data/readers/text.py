"""Text and cells, as people, spreadsheets and libraries save them."""

import re
import sys
from collections.abc import Mapping, Sequence

from bs4 import UnicodeDammit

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


def as_cell(value: object) -> Cell:
    """A value of a typed table, such as JSON or Parquet."""
    if isinstance(value, list | tuple):
        return tuple(filter(None, map(as_text, value)))
    return as_text(value)


def as_text(value: object) -> str:
    if value is None or value != value:  # NaN is pandas's empty cell.
        return ""
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    return sys.intern(text.removesuffix(".0") if isinstance(value, float) else text.strip())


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
