"""Handing Hydra a config that is not on its search path: the primary config that `--config-name` names.

It is composed over our defaults and under any recipe. A section with its own `_target_` becomes an option of
its group, so that no default option's keys leak into it, and `model=resnet18` replaces it whole.
"""

from collections.abc import Sequence
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import Override

from ddp_suite.jobs.config.stored import escaped, lasting_keys, usable_again
from ddp_suite.jobs.hydra_versions import FOR_STORE
from ddp_suite.runs.config import GROUPS, Config

GIVEN = "_given_"
_DEFAULT_CALLBACKS = ("checkpoints", "console", "plots", "mlflow")


def use_config(config: Config, callbacks: Sequence[str] = ()) -> None:
    """`callbacks` names options to add. Entries of `defaults` are written as in a primary config."""
    body = dict(config)
    entries = list[Any]()
    picks = dict[str, Any]()
    for entry in body.pop("defaults", []):
        if isinstance(entry, str):
            entries += [] if entry.lstrip("/") in ("config", "_self_") else [f"/{entry.lstrip('/')}"]
            continue
        ((key, option),) = entry.items()
        *keywords, group = key.replace(" /", " ").lstrip("/").split()
        if "override" in keywords or group in (*GROUPS, "callbacks"):  # Our own list has these already.
            picks[group] = option
        elif group != "experiment":
            entries.append({" ".join([*keywords, f"/{group}"]): option})
    for group in GROUPS:
        if group not in picks and isinstance(body.get(group), dict) and "_target_" in body[group]:
            picks[group] = GIVEN
            body[group] = _store_option(group, body[group])
    entries += [f"/callbacks/{name}" for name in callbacks]
    defaults = [*entries, "_self_", *({f"override /{group}": option} for group, option in picks.items())]
    ConfigStore.instance().store(
        "config", {"defaults": defaults} | body, "given", package="_global_", **FOR_STORE
    )


def use_runs_config(stored: Config, callbacks: Sequence[str], overrides: Sequence[Override]) -> None:
    """For a new run like a stored one. It has the very callbacks that that had, so ours are cleared first."""
    stored = usable_again(stored, overrides)
    stored["mlflow"]["run_id"] = None  # That MLflow run is the old run's.
    ConfigStore.instance().store(GIVEN, dict.fromkeys(_DEFAULT_CALLBACKS), "callbacks", **FOR_STORE)
    use_config(escaped(stored), [GIVEN, *callbacks])


def _store_option(group: str, section: Config) -> Config:
    """Returns the keys that outlast the option."""
    lasting = lasting_keys(group, section)
    ConfigStore.instance().store(
        GIVEN, {key: section[key] for key in section if key not in lasting}, group, **FOR_STORE
    )
    return lasting
