"""A run's resolved settings, as plain nested dictionaries."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

Config = dict[str, Any]

_URI_CREDENTIALS = re.compile(r"(?<=://)(?:[^/\s]+|[^/\s:]+:(?!\d+/)\S*)@")
_URI_SECRET_PARAMETER = re.compile(r"(?i)(?<=[?&;])(\w*(?:password|pwd|token|secret)=)[^&;\s]+")


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in config.items():
        if isinstance(value, Mapping):
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def is_under(key: str, parents: Iterable[str]) -> bool:
    return any(key == parent or key.startswith(f"{parent}.") for parent in parents)


def differences(old: Config, new: Config, ignore: Iterable[str] = ()) -> dict[str, tuple[Any, Any]]:
    """The old and new value of each dotted key that differs and is not under one of `ignore`."""
    before, after, ignore = flatten(old), flatten(new), tuple(ignore)
    return {
        key: (before.get(key), after.get(key))
        for key in before | after
        if before.get(key) != after.get(key) and not is_under(key, ignore)
    }


def hide_credentials(text: str) -> str:
    return _URI_SECRET_PARAMETER.sub(r"\1***", _URI_CREDENTIALS.sub("***@", text))
