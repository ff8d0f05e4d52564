"""The errors that users see as a short message, without a traceback."""

import difflib
import importlib
import shlex
from collections.abc import Iterable
from contextlib import suppress
from importlib import metadata
from types import ModuleType

_LOST_CONTACT = "Lost contact with another rank. It may have been killed, or its host may have failed."


class JobError(Exception):
    """The job cannot go on, for a cause that the message names."""

    exit_status = 1


class UserError(JobError):
    """The user's input is wrong. The message names the cause and the remedy."""

    exit_status = 2


class LostContact(JobError):
    """Another rank has gone. It may yet say why, which is then the error to show."""

    def __init__(self, message: str = _LOST_CONTACT) -> None:
        super().__init__(message)


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence with the nearest known word, or else all of them."""
    known = sorted(known)
    nearest = difflib.get_close_matches(word, known, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Known: {some(known, 25) or 'none'}."


def nearest(word: str, known: Iterable[str]) -> str:
    """A sentence with the few nearest of many names, if any is near."""
    found = difflib.get_close_matches(word, sorted(known))
    return f"Did you mean {' or '.join(found)}?" if found else ""


def some(names: Iterable[object], limit: int = 5) -> str:
    """The first few names, and how many more there are."""
    listed = [str(name) for name in names]
    more = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + more


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def install_hint(extra: str) -> str:
    """By the extra's packages, which works however ddp-suite itself was installed."""
    packages = []
    with suppress(metadata.PackageNotFoundError):
        needs = (need.partition(";") for need in metadata.requires("ddp-suite") or ())
        packages = [package.strip() for package, _, marker in needs if marker.endswith(f'== "{extra}"')]
    return f"Install the extra `{extra}`: pip install {shlex.join(packages or [f'.[{extra}]'])}"


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(f"This needs {error.name or module}. {install_hint(extra)}") from error
