"""A run's resolved settings, as plain nested dictionaries."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from ddp_suite.runs.credentials import holds_secret

Config = dict[str, Any]

GROUPS = ("backend", "sync", "model", "adapt", "dataset", "augment", "task", "loss", "optimizer", "scheduler")
SECTIONS = (*GROUPS, "callbacks", "trainer", "loader", "mlflow", "sweep")
SETTINGS = (*SECTIONS, "seed", "resume", "weights")
"""The top-level keys that a command reads. The user may add others, for interpolations to refer to."""
CLASSIFICATION = "ddp_suite.tasks.Classification"
CACHE_LIMIT_GB = 100.0
NOT_RECORDED = "<not recorded>"
"""A stored value that cannot be compared with any other."""


def without_free_keys(config: Config) -> Config:
    """Free keys have had their whole effect once the config is resolved. `fit` has a section of its own."""
    ours = (*SETTINGS, "choices", "from_code", *(["schedule"] if config.get("from_code") else []))
    return {key: value for key, value in config.items() if key in ours}


def model_name(config: Config) -> str:
    return str(config["model"].get("name") or config["choices"]["model"])


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in config.items():
        if isinstance(value, Mapping):
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def as_typed(value: object) -> str:
    """1e+09, and not 1000000000.0."""
    is_long = isinstance(value, float) and abs(value) >= 1e6 and float(f"{value:g}") == value
    return f"{value:g}" if is_long else str(value)


def shortened(text: str, digits: int = 3) -> str:
    """A number that a search has drawn, with no more digits than people read."""
    return f"{float(text):.{digits}g}" if re.fullmatch(r"-?\d+\.\d{10,}(e[-+]\d+)?", text) else text


def is_under(key: str, parents: Iterable[str]) -> bool:
    return any(key == parent or key.startswith(f"{parent}.") for parent in parents)


def differences(old: Config, new: Config, ignore: Iterable[str] = ()) -> dict[str, tuple[Any, Any]]:
    """The old and new value of each dotted key that is known to differ, and is not under one of `ignore`."""
    before = flatten(old)
    after = flatten(new)
    ignore = tuple(ignore)
    return {
        key: (before.get(key), after.get(key))
        for key in before | after
        if _differ(before.get(key), after.get(key)) and not is_under(key, ignore)
    }


def _differ(old: object, new: object) -> bool:
    if old in (new, NOT_RECORDED):
        return False
    return old is None or new is None or not (holds_secret(old) or holds_secret(new))
