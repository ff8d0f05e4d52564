"""Fetching a data set's files on first use."""

import hashlib
import http.client
import sys
import urllib.request
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tqdm import tqdm

from ddp_suite.errors import UserError
from ddp_suite.runs.files import atomic_write
from ddp_suite.runs.locks import holding

_CONNECT_SECONDS = 5
_STALL_SECONDS = 60
_FAILURES = (OSError, http.client.HTTPException, ValueError)


def download(checksums: Mapping[str, str], mirrors: Sequence[str], folder: Path) -> None:
    """Put each named file into `folder`, one process at a time. A file appears only once it is whole."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with holding(folder / ".download.lock"):
            for name, md5 in checksums.items():
                if not (folder / name).exists():
                    _fetch_from_any(
                        [f"{mirror.rstrip('/')}/{name}" for mirror in mirrors], folder / name, md5
                    )
    except OSError as error:
        missing = ", ".join(name for name in checksums if not (folder / name).exists())
        raise UserError(
            f"The data is not in {folder} and could not be downloaded.\n{error}\n"
            f"Put {missing} into {folder}, or point dataset.root at a copy, "
            "or run `ddp-suite prepare` with the same overrides on a host with a network."
        ) from error


def _fetch_from_any(urls: list[str], path: Path, md5: str) -> None:
    # All at once, so that a host with no network waits for one time-out and not one per mirror.
    with ThreadPoolExecutor() as pool:
        problems = dict(zip(urls, pool.map(_probe, urls), strict=True))
    for url in (url for url, problem in problems.items() if not problem):
        try:
            return _fetch(url, path, md5)
        except _FAILURES as error:
            problems[url] = str(error)
    raise OSError("\n".join(f"  {url}: {problem}" for url, problem in problems.items()) or "  No mirrors.")


def _probe(url: str) -> str | None:
    try:
        urllib.request.urlopen(url, timeout=_CONNECT_SECONDS).close()
    except _FAILURES as error:
        return str(error)
    return None


def _fetch(url: str, path: Path, md5: str) -> None:
    digest = hashlib.md5(usedforsecurity=False)
    with urllib.request.urlopen(url, timeout=_STALL_SECONDS) as response, atomic_write(path) as file:
        total = int(response.headers.get("Content-Length", 0)) or None
        interval = 0.1 if sys.stderr.isatty() else 30
        with tqdm(total=total, desc=path.name, unit="B", unit_scale=True, mininterval=interval) as bar:
            while chunk := response.read1(1 << 16):
                file.write(chunk)
                file.flush()  # Shows the watchdog that a slow download goes on.
                digest.update(chunk)
                bar.update(len(chunk))
        if digest.hexdigest() != md5:
            raise ValueError(f"its MD5 checksum is {digest.hexdigest()}, not {md5}")
