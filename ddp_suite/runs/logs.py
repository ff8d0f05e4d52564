"""One log per job, from rank 0: our lines and the user's, on the console and in train.log."""

import logging
import shutil
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tqdm import tqdm

from ddp_suite.runs.credentials import scrubbed

log = logging.getLogger("ddp_suite")
_MOST_COLUMNS = 100
_CHATTY_LIBRARIES = (
    "httpcore",
    "httpx",
    "huggingface_hub",
    "hydra",
    "matplotlib",
    "mlflow",
    "PIL",
    "timm",
    "torch",
)


def columns() -> int:
    return min(shutil.get_terminal_size((_MOST_COLUMNS, 0)).columns, _MOST_COLUMNS)


def printable(text: str) -> str:
    """So that users' names cannot move a terminal's cursor."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def format_table(rows: list[list[str]]) -> str:
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def wrapped(title: str, parts: Iterable[str], separator: str) -> str:
    """In lines that fit a terminal, broken only between parts."""
    lines = [title]
    for number, part in enumerate(parts):
        text = printable(part)
        lines[-1] += separator if number else ""
        if number and len(lines[-1] + text + separator.rstrip()) > columns():
            lines[-1:] = lines[-1].rstrip(), " " * min(len(title), 12)
        lines[-1] += text
    return "\n".join(lines)


def _is_wanted(record: logging.LogRecord) -> bool:
    return (
        record.levelno >= logging.WARNING
        or record.name.partition(".")[0].rstrip("0123456789") not in _CHATTY_LIBRARIES
    )


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        stream = sys.stdout if record.levelno < logging.WARNING else sys.stderr
        prefix = "" if record.levelno < logging.WARNING else f"{record.levelname.capitalize()}: "
        text = scrubbed(prefix + self.format(record)).encode(stream.encoding or "utf-8", "backslashreplace")
        with suppress(OSError):  # A closed pipe must not end the run before it saves.
            tqdm.write(text.decode(stream.encoding or "utf-8"), file=stream)
            stream.flush()


def log_to_console(is_leader: bool = True) -> None:
    tqdm.monitor_interval = 0  # No thread, so that this process can fork.
    tqdm.set_lock(threading.RLock())  # The default lock spans processes, and a killed rank would keep it.
    log.handlers = [_Console() if is_leader else logging.NullHandler()]
    log.propagate = False
    log.setLevel(logging.INFO)


class JobLog(logging.Handler):
    """Holds the lines back until the job has taken its folder."""

    def __init__(self, folder: Path, lines: Iterable[str] = ()) -> None:
        super().__init__()
        self.lines = list(lines)
        self._file = folder / "train.log"
        self._is_writing = False
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append(f"{scrubbed(self.format(record))}\n")
        if self._is_writing:
            with suppress(OSError), self._file.open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.writelines(self.lines)
            self.lines.clear()

    def start_writing(self) -> None:
        self._is_writing = True

    @contextmanager
    def listening(self, is_leader: bool) -> Iterator["JobLog"]:
        """The user's lines go to our console too, unless the user has set up `logging` another way."""
        root = logging.getLogger()
        level = logging.getLogger().level
        # hydra/job_logging=default writes the user's lines to the same file.
        is_written = any(getattr(other, "baseFilename", None) == str(self._file) for other in root.handlers)
        added = [] if is_written or not is_leader else [self] if root.handlers else [self, _Console()]
        root.setLevel(min(level, logging.INFO) if len(added) > 1 else level)
        log.addHandler(self)
        for handler in added:
            handler.addFilter(_is_wanted)
            root.addHandler(handler)
        try:
            yield self
        finally:
            root.setLevel(level)
            log.removeHandler(self)
            for handler in added:
                root.removeHandler(handler)


@contextmanager
def silenced(is_silent: bool) -> Iterator[None]:
    before = logging.getLogger().manager.disable
    logging.disable(logging.CRITICAL if is_silent else before)
    try:
        yield
    finally:
        logging.disable(before)
