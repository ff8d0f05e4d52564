"""A stored config with the command line's changes merged in: for a resume, evaluate, predict and export."""

import re
from collections.abc import Sequence
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, ListConfig, OmegaConf

from ddp_suite.errors import UserError
from ddp_suite.jobs.config.arguments import names_in, parse, text_of
from ddp_suite.jobs.config.errors import unknown_key
from ddp_suite.jobs.config.search_path import CONF, compose, read_yaml, shipped
from ddp_suite.jobs.hydra_versions import FOR_STORE
from ddp_suite.runs.config import GROUPS, Config


def merged(stored: Config, overrides: Sequence[Override], added_callbacks: Sequence[str] = ()) -> DictConfig:
    """Only the options that are named are composed. Naming the one in `choices` again changes nothing."""
    config: DictConfig = OmegaConf.create(escaped(stored))
    picks = {}
    callbacks = list(added_callbacks)
    changes = []
    for override in overrides:
        key = override.key_or_group
        names = names_in(override) if key in stored and not override.is_delete() else []
        if key == "callbacks" and (names or override.value() in (None, [])) and not override.is_delete():
            callbacks += names
        elif key in GROUPS and len(names) == 1:
            picks[key] = override
        elif not is_hydras(override):
            changes.append(override)
    picks = {group: pick for group, pick in picks.items() if pick.value() != stored["choices"].get(group)}
    paths = [override for override in overrides if override.key_or_group == "hydra.searchpath"]
    options = _options([*picks.values(), *paths], callbacks)
    for group, pick in picks.items():
        shared = shipped("config").get(group, {}) | escaped(lasting_keys(group, stored[group]))
        config[group] = OmegaConf.merge(shared, options.get(group, {}))
        config.choices[group] = pick.value()
    if callbacks:
        for name, section in options.get("callbacks", {}).items():
            config.callbacks[name] = OmegaConf.merge(section, config.callbacks.get(name) or {})
    for key in options.keys() - {*config, *GROUPS, "callbacks", "hydra"}:  # An option may refer to them.
        config[key] = options[key]
    for override in changes:
        _apply(override, config)
    return config


def hand_to_hydra(config: DictConfig) -> str:
    """As a primary config with nothing to compose, for Hydra's callbacks to see. Returns its name."""
    finished: Any = OmegaConf.to_container(config)
    ours: Any = OmegaConf.to_container(read_yaml(CONF / "config.yaml"))
    primary = finished | {"defaults": ["hydra/no_logging", "_self_"], "hydra": ours["hydra"]}
    ConfigStore.instance().store("_resumed_", primary, **FOR_STORE)
    return "_resumed_"


def is_hydras(override: Override) -> bool:
    return override.key_or_group.startswith(("hydra.", "hydra/"))


def _options(picks: Sequence[Override], callbacks: Sequence[str]) -> Config:
    """With nothing else, and unresolved. An option may override a group before it, so all are listed."""
    groups = dict.fromkeys(("augment", "loss", *GROUPS, "callbacks"))
    ConfigStore.instance().store("_options_", {"defaults": [{group: None} for group in groups]}, **FOR_STORE)
    named = [parse(f"callbacks=[{','.join(dict.fromkeys(callbacks))}]")] if callbacks else []
    options: Any = OmegaConf.to_container(compose([*picks, *named], "_options_"))
    return dict(options)


def _apply(override: Override, config: DictConfig) -> None:
    """`+key` sets a key whether or not it was stored."""
    key = override.key_or_group
    section, _, name = key.rpartition(".")
    parent = OmegaConf.select(config, section)
    is_item = isinstance(parent, ListConfig) and name.isdigit() and int(name) < len(parent)
    exists = is_item or (isinstance(parent, DictConfig) and name in list(parent))
    adds = override.is_add() or override.is_force_add() or isinstance(override.value(), dict)
    if not exists and (override.is_delete() or not adds):
        raise unknown_key(key, config)
    if override.is_delete():
        place = int(name) if is_item else name
        if override.value() is not None and override.value() != parent[place]:
            raise UserError(f"Cannot delete {text_of(override)[1:]}: its value is {parent[place]}.")
        del parent[place]
    else:
        OmegaConf.update(config, key, override.value())


def usable_again(stored: Config, overrides: Sequence[Override]) -> Config:
    """A run's config for training, with today's defaults for any key that it lacks."""
    if stored.get("from_code"):
        raise UserError("This run was made by ddp_suite.fit. Continue it from its script, with resume=True.")
    defaults = shipped("config")
    sections = {
        name: defaults[name] | own for name, own in stored.items() if isinstance(defaults.get(name), dict)
    }
    stored = defaults | stored | sections
    uris = [override.value() for override in overrides if override.key_or_group == "mlflow.tracking_uri"]
    if uris and uris[-1] != stored["mlflow"]["tracking_uri"]:  # The ids are the old store's.
        stored["mlflow"] |= {"experiment_id": None, "run_id": None}
    return stored


def lasting_keys(group: str, section: Config) -> Config:
    """Those that outlast an option: how ranks run, and how data is cut."""
    lasting = set(shipped("config")[group]) - {"root"} if group in ("backend", "dataset") else set()
    return {key: value for key, value in section.items() if key in lasting}


def escaped(value: Any) -> Any:
    """A resolved config's own text is never interpolated again."""
    if isinstance(value, dict):
        return {key: escaped(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [escaped(inner) for inner in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
