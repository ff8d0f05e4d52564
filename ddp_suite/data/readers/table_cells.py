"""A table's header and rows, whatever its separator and whatever stands above it."""

import csv
import itertools
import json
import re
import sys
from collections.abc import Callable, Iterator

from ddp_suite.data.readers.columns import Columns
from ddp_suite.data.readers.listing import IMAGE_SUFFIXES
from ddp_suite.data.readers.naming import names_splits, plain, split_in, split_named
from ddp_suite.data.readers.text import Cell, as_cell
from ddp_suite.errors import some

_SEPARATORS = ",;\t| "
_LONGEST_LINE = 2**20
_HEADER_LINES = 1000
Lines = Iterator[tuple[int, list[str]]]
"""Each line's number and cells. One at a time, so that a bad table is refused at once."""


def read_cells(
    text: str, columns: Columns, is_image: Callable[[str], object], lone_name: str = ""
) -> tuple[list[str], Lines]:
    """The right separator is the one that reveals a header, or else a file's name in the first cell.

    `lone_name` is the name of a file that nobody asked for, which tells what it is if it has no header.
    """
    starts = {s: list(itertools.islice(_lines(text, s, _HEADER_LINES), 20)) for s in _SEPARATORS}

    def below(separator: str, position: int) -> tuple[list[str], Lines]:
        header = starts[separator][position][1]
        return header, _below_header(itertools.islice(_lines(text, separator), position + 1, None), header)

    def is_followed_by_a_file(separator: str, position: int, column: str) -> bool:
        place = starts[separator][position][1].index(column)
        later = starts[separator][position + 1 :]
        return any(place < len(cells) and is_image(cells[place]) for _, cells in later)

    headers = [
        (separator, position, column)
        for separator, start in starts.items()
        for position, (_, cells) in enumerate(start)
        if (column := columns.find("file", cells)) is not None
    ]
    for separator, position, column in headers:
        is_sure = separator != " " or is_followed_by_a_file(separator, position, column)  # Or it is a title.
        if is_sure and columns.find("label", starts[separator][position][1]) is not None:
            return below(separator, position)
    may_lack_a_header = not (columns.file or columns.label)
    for separator, start in starts.items():
        cell = start[0][1][0] if may_lack_a_header and start else ""
        is_a_list = bool(cell and split_in(lone_name)) and len(start[0][1]) == 1
        is_lost = (is_a_list or cell.lower().endswith(IMAGE_SUFFIXES)) and not set(cell) & set(_SEPARATORS)
        width = len(start[0][1]) if cell and (is_lost or is_image(cell)) else 0
        if width in (1, 2) and all(len(cells) == width for _, cells in _lines(text, separator)):
            is_split = names_splits(lone_name) or all(
                split_named(cells[-1]) for _, cells in _lines(text, separator)
            )
            return ["file", "split" if is_split else "label"][:width], _lines(text, separator)
    for separator, position, column in headers:
        if is_followed_by_a_file(separator, position, column):
            return below(separator, position)
    first = [cells for separator in _SEPARATORS[:-1] for _, cells in starts[separator]]
    widest = max(first, key=lambda cells: sum(map(bool, cells)), default=[])
    if columns.file and columns.find("file", widest) is None:
        raise columns.lack("file", widest)
    raise ValueError(
        "it needs a header with a column `path` (or file, image) and a column `label` (or class). "
        f"Found: {some(map(_shortened, widest), 30) or 'nothing'}. "
        "Name the columns with dataset.columns.file=NAME dataset.columns.label=NAME"
    )


def _shortened(cell: str) -> str:
    return repr(cell[:60])


def read_json_lines(text: str) -> tuple[list[str], Iterator[tuple[int, list[Cell]]]]:
    """Hugging Face's metadata.jsonl: an object to a line."""
    records = []
    for number, line in enumerate(_raw_lines(text), 1):
        if line.strip():
            try:
                records.append((number, {key: as_cell(value) for key, value in json.loads(line).items()}))
            except (ValueError, AttributeError, RecursionError):
                raise ValueError(f"line {number} is not a JSON object") from None
    header = list(dict.fromkeys(key for _, record in records for key in record))
    return header, ((number, [record.get(key, "") for key in header]) for number, record in records)


def _raw_lines(text: str) -> Iterator[str]:
    for found in re.finditer(r"[^\r\n]*(?:\r\n?|\n|$)", text):
        if found.end() - found.start() > _LONGEST_LINE:
            raise ValueError(f"it has a line of over {_LONGEST_LINE:,} characters, which is the limit")
        yield found[0]


def _lines(text: str, separator: str, most: int | None = None) -> Lines:
    raw = itertools.islice(_raw_lines(text), most)
    if separator == " ":
        rows = enumerate(map(_split_at_spaces, raw), 1)
    else:
        reader = csv.reader(raw, delimiter=separator, skipinitialspace=True)
        rows = ((reader.line_num, row) for row in reader)  # type: ignore[assignment]
    for number, row in rows:
        if any(row) and any(cells := [sys.intern(cell.strip().strip("\u200b\ufeff")) for cell in row]):
            yield number, cells


def _split_at_spaces(line: str) -> list[str]:
    """Such lists have no quotes, so a file's name with spaces in it is known by its suffix."""
    found = re.match(r"(?i)\s*(\S.*?\.(?:jpe?g|png|tiff?|bmp|webp))(?=\s|$)", line[:1000])
    return [found[1], *line[found.end() :].split()] if found else line.split()


def _below_header(lines: Lines, header: list[str]) -> Lines:
    """Each with as many cells as the header, which a table that was joined from several may repeat."""
    width = len(header)
    spellings = list(map(plain, header))
    for line, cells in lines:
        if any(cells[width:]):
            raise ValueError(f"line {line} has more cells than the header. Quote text with separators")
        if plain(cells[0]) != spellings[0] or list(map(plain, cells)) != spellings:
            yield line, cells[:width] + [""] * (width - len(cells))


def column_of_images(text: str, is_image: Callable[[str], object]) -> str | None:
    """By its cells, for a table whose first line is a header of unknown names."""
    for separator in _SEPARATORS:
        header, *rows = [
            cells for _, cells in itertools.islice(_lines(text, separator, _HEADER_LINES), 6)
        ] or [[]]
        for name, *cells in zip(header, *rows, strict=False):
            if cells and not is_image(name) and all("." in cell and is_image(cell) for cell in cells):
                return str(name)
    return None
