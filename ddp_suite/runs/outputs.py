"""The files that a command leaves for the user. It replaces only what it wrote for the same purpose.

A receipt in `.ddp-suite/` beside each file holds its purpose and checksum, so one that was edited since, as
predictions are when their labels get corrected, is the user's.
"""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ddp_suite.errors import JobError, UserError, some
from ddp_suite.runs.files import write_file
from ddp_suite.runs.folder import RunFolder

OVERWRITE_OR_MOVE = "Choose another output, or add overwrite=true."
_CHARTS = ("differences", "by_epoch", "by_time", "speed_accuracy", "time", "scaling")
_EVALUATION = (
    "evaluation.json",
    "predictions.csv",
    "per_class.csv",
    "confusion.csv",
    "confusion.png",
    "mistakes.png",
)


@dataclass(frozen=True)
class Outputs:
    purpose: str
    files: Sequence[Path]
    hallmark: bytes | None = None
    """How the first file begins if it is ours. That vouches for files which have no receipt."""

    def refuse_to_replace(self, remedy: str) -> None:
        """Call it before any work."""
        if of_a_run := [file for file in self.files if _belongs_to_a_run(file)]:
            raise UserError(
                f"{some(of_a_run, 3)} would be taken for a part of the run that is there. {remedy}"
            )
        if foreign := [file for file in self.files if os.path.lexists(file) and not self._is_ours(file)]:
            raise UserError(
                f"{some(foreign, 3)} would be replaced, but `{self.purpose}` did not write "
                f"{'it, or it has' if len(foreign) == 1 else 'them, or they have'} changed since. {remedy}"
            )

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Leaves a receipt for each of the files that the block writes."""
        before = [_identity(file) for file in self.files]
        vouched_for = [file for file in self.files if not _receipt(file).exists() and self._is_ours(file)]
        try:
            yield
        finally:
            for file, identity in zip(self.files, before, strict=True):
                with suppress(OSError, JobError):  # Without one, the file is merely not replaced next time.
                    if _identity(file) != identity or file in vouched_for:
                        write_file(_receipt(file), self._signature(file))

    def _is_ours(self, file: Path) -> bool:
        with suppress(OSError):
            if _receipt(file).exists():
                return _receipt(file).read_text(errors="replace") == self._signature(file)
            if self.hallmark and not _receipt(self.files[0]).exists():
                with self.files[0].open("rb") as first:
                    return b"".join(first.read(4096).split()).startswith(b"".join(self.hallmark.split()))
        return False

    def _signature(self, file: Path) -> str:
        digest = hashlib.sha256()
        with file.open("rb") as content:
            while block := content.read(2**20):
                digest.update(block)
        return f"{self.purpose} {digest.hexdigest()}\n"


def of_evaluation(folder: Path) -> Outputs:
    hallmark = b'{"format_version": 1, "checkpoint":'
    return Outputs("evaluate", [folder / name for name in _EVALUATION], hallmark)


def of_report(page: Path) -> Outputs:
    hallmark = b"""<!doctype html> <html lang="en"> <meta charset="utf-8">
        <meta name="viewport" content="width=device-width, initial-scale=1">
        <meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:;"""
    return Outputs("report", [page, *(page.with_name(f"{name}.png") for name in _CHARTS)], hallmark)


def _receipt(file: Path) -> Path:
    return file.parent / ".ddp-suite" / f"{file.name}.sha256"


def _identity(file: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        status = file.stat()
        return status.st_ino, status.st_mtime_ns
    return None


def _belongs_to_a_run(file: Path) -> bool:
    """Or will, when the run ends."""
    return any(RunFolder(folder).reserves(file) for folder in file.absolute().parents[:2])
