"""Writing files so that a crash or a full disk never leaves half of one."""

import csv
import io
import json
import math
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from ddp_suite.errors import JobError, UserError

_NUMBER = re.compile(r"[+-]([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")


def partial_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


@contextmanager
def atomic_write(path: Path, keep_as: Path | None = None, is_private: bool = False) -> Iterator[IO[bytes]]:
    """Replace `path`, durably, if the block succeeds. Each path has one writer at a time."""
    partial = partial_of(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.unlink(missing_ok=True)  # One that was left behind would keep its permissions.
        partial.touch(0o600 if is_private else 0o666)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if keep_as and path.exists():
            path.replace(keep_as)
        partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()
    folder = os.open(path.parent, os.O_RDONLY)
    with suppress(OSError):  # Some network file systems cannot sync a folder.
        os.fsync(folder)
    os.close(folder)


def write_file(path: Path, content: str | bytes | memoryview, keep_as: Path | None = None) -> None:
    """`keep_as` is where the file that it replaces goes."""
    try:
        with atomic_write(path, keep_as) as file:
            file.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
    except OSError as error:
        raise JobError(f"Cannot write {path}: {error.strerror}. Any earlier copy is intact.") from error


def strict_json(value: Any, indent: int | None = None) -> str:
    """JSON has no NaN or infinity: they become null."""

    def finite(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: finite(inner) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return [finite(inner) for inner in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(finite(value), indent=indent, allow_nan=False)


def write_json(path: Path, value: Any) -> None:
    write_file(path, strict_json(value, indent=2) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """The file's object, or an empty one if there is no file."""
    try:
        value = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}.") from error
    if not isinstance(value, dict):
        raise UserError(f"{path} is damaged: it holds no JSON object.")
    return value


def _guarded(cell: object) -> object:
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula and not _NUMBER.fullmatch(str(cell)) else cell


def write_csv(path: Path, rows: Iterable[Sequence[object]]) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe. -1 is no formula."""
    text = io.StringIO()
    csv.writer(text).writerows([_guarded(cell) for cell in row] for row in rows)
    write_file(path, text.getvalue())


def read_csv(path: Path) -> Iterator[list[str]]:
    """The rows that `write_csv` was given, as text."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        for row in csv.reader(file):
            yield [cell[1:] if cell[:1] == "'" and _guarded(cell[1:]) == cell else cell for cell in row]


def find_files(folder: Path, names: Collection[str]) -> Iterator[Path]:
    """Those of these names at or below `folder`. Links to folders are not followed."""
    pending = [folder]
    while pending:  # rglob would recurse, and overflow on folders that are nested deeply.
        with suppress(OSError), os.scandir(pending.pop()) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    pending.append(Path(entry.path))
                elif entry.name in names:
                    yield Path(entry.path)
