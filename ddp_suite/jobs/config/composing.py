"""From Hydra's composed config, or a stored one with overrides, to one plain, resolved dictionary."""

import copy
import secrets
import time
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, cast

import hydra
from hydra.core.global_hydra import GlobalHydra
from omegaconf import DictConfig, OmegaConf

from ddp_suite.errors import UserError, suggest
from ddp_suite.jobs.config import search_path
from ddp_suite.jobs.config.arguments import parse
from ddp_suite.jobs.config.hints import unknown_key
from ddp_suite.jobs.config.search_path import CONF, GROUPS, read_yaml
from ddp_suite.runs.config import Config, flatten
from ddp_suite.tracking.destination import settle_uri

_PATHS = (("dataset", "root"), ("loader", "cache_dir"))
_SECTIONS = (*GROUPS, "callbacks", "trainer", "loader", "mlflow", "sweep")
_TOP_LEVEL = (*_SECTIONS, "seed", "resume", "weights")


def prepare_hydra() -> None:
    search_path.register()
    token = secrets.token_hex(3)  # Jobs started in the same second must not share a folder.
    OmegaConf.register_new_resolver("launch_token", lambda: token, replace=True)


def initialised_hydra() -> AbstractContextManager[object]:
    is_running = GlobalHydra.instance().is_initialized()
    return nullcontext() if is_running else hydra.initialize_config_dir(str(CONF), version_base="1.3")


def compose(overrides: list[str]) -> DictConfig:
    """With the `hydra` node."""
    with initialised_hydra():
        return hydra.compose("config", overrides, return_hydra_config=True)


def plain(composed: DictConfig, hydra_node: Any = None) -> Config:
    """Resolved, with the name of each group's option under `choices`."""
    hydra_node = hydra_node or composed.hydra
    choices = {group: hydra_node.runtime.choices.get(group) for group in (*GROUPS, "experiment")}
    config = {
        str(key): OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
        if OmegaConf.is_config(value := composed[key])
        else value
        for key in composed
        if key != "hydra"
    }
    for key in config:
        if key not in _TOP_LEVEL:
            raise UserError(f"There is no setting {key}. {suggest(key, _TOP_LEVEL)}")
    for key in _SECTIONS:
        if not isinstance(config.get(key), dict):
            remedy = f" To pick an option in a file, list `override /{key}: NAME` under `defaults`."
            raise UserError(
                f"{key} must hold keys and values, not {config.get(key)!r}.{remedy * (key in GROUPS)}"
            )
    return config | {"choices": choices}


def shipped(name: str) -> Config:
    """One of our own files, whatever the user's `conf/` holds."""
    content = cast(Config, OmegaConf.to_container(read_yaml(CONF / f"{name}.yaml")))
    return {key: value for key, value in content.items() if key not in ("defaults", "hydra")}


def shipped_defaults() -> Config:
    """For commands that continue from stored settings, and so should not depend on the working folder."""
    config = shipped("config")
    return config | {"backend": config["backend"] | shipped("backend/auto"), "choices": {"backend": "auto"}}


def without_recipe_leftovers(config: Config, overrides: list[str]) -> Config:
    """`optimizer=adamw` on top of a recipe for SGD must not inherit that recipe's rate and momentum.

    What means the same for every option stays, such as a warm-up, or `pretrained` for another model.
    """
    typed = {parse(text).key_or_group for text in overrides}
    if "trainer.batch_size" in typed and "trainer.batch_size_per_rank" not in typed:
        config["trainer"]["batch_size_per_rank"] = None
    picks, keys = _picks_and_keys(config["choices"]["experiment"])
    for group, option in picks.items():
        if keys[group] and option != config["choices"][group]:
            own = [text for text in overrides if parse(text).key_or_group.startswith(f"{group}.")]
            fresh = compose([f"{group}={config['choices'][group]}", *own])[group]
            values = cast(Config, OmegaConf.to_container(fresh, resolve=True, throw_on_missing=True))
            lasting = values if group == "model" else shipped("config").get(group, ())
            kept = {key: config[group][key] for key in keys[group] if key in lasting and key != "root"}
            config[group] = values | kept
    return config


def _picks_and_keys(name: str | None) -> tuple[dict[str, str], dict[str, list[str]]]:
    """By group: the option that a recipe picks and the keys that it sets, or a recipe that it extends."""
    files = [folder / f"{name}.yaml" for folder in search_path.folders("experiment") if name]
    recipe = next((read_yaml(file) for file in files if file.is_file()), DictConfig({}))
    picks: dict[str, str] = {}
    keys = {group: list(recipe.get(group) or ()) for group in GROUPS}
    for entry in recipe.get("defaults", []):
        if isinstance(entry, str):
            base_picks, base_keys = _picks_and_keys(entry.removeprefix("/experiment/").removesuffix(".yaml"))
            picks, keys = picks | base_picks, {group: base_keys[group] + keys[group] for group in GROUPS}
        else:
            picks |= {key.rpartition("/")[2]: option for key, option in entry.items()}
    return {group: picks[group] for group in GROUPS if group in picks}, keys


def training_config(overrides: list[str]) -> Config:
    """For the commands that take a training job's overrides, but do not run under `hydra.main`."""
    return with_absolute_paths(without_recipe_leftovers(plain(compose(overrides)), overrides), Path.cwd())


def fresh_folder(command: str) -> str:
    return f"outputs/{command}_{time.strftime('%Y-%m-%d_%H-%M-%S')}_{secrets.token_hex(3)}"


def with_absolute_paths(config: Config, start: Path) -> Config:
    """So that a run can be resumed from any folder."""

    def absolute(path: Any) -> str | None:
        return None if path is None else str(start / Path(str(path)).expanduser())

    for section, key in _PATHS:
        if key in config.get(section, {}):
            config[section][key] = absolute(config[section][key])
    if config.get("weights"):
        config["weights"] = absolute(config["weights"])
    if "mlflow" in config:
        uri = config["mlflow"].get("tracking_uri")
        config["mlflow"]["tracking_uri"] = settle_uri(uri and str(uri), start)
    return config


def apply_overrides(stored: Config, overrides: list[str]) -> Config:
    """Like Hydra's overrides, on a config that is already resolved. Its own text is never interpolated."""
    config, parsed = copy.deepcopy(stored), [parse(text) for text in overrides]
    for override in parsed:
        key = override.key_or_group
        if key in GROUPS and key in config and override.value() != config["choices"][key]:
            option = compose([f"{key}={override.value()}"])[key]
            fresh = cast(Config, OmegaConf.to_container(option, resolve=True))
            shared = set(shipped("config")[key]) - {"root"} if key in ("backend", "dataset") else ()
            config[key] = fresh | {name: value for name, value in config[key].items() if name in shared}
            config["choices"][key] = override.value()
        elif key == "callbacks" and key in config:
            config[key] = plain(compose([override.input_line or ""]))[key] | config[key]
    for override in parsed:
        if override.key_or_group not in config or override.key_or_group not in (*GROUPS, "callbacks"):
            *parents, last = override.key_or_group.split(".")
            node: Any = config
            for parent in parents:
                node = node.get(parent) if isinstance(node, dict) else None
            may_add = override.is_add() or override.is_force_add()
            if not isinstance(node, dict) or not (last in node or may_add):
                raise UserError(unknown_key(override.key_or_group, config))
            if override.is_delete():
                del node[last]
            else:
                node[last] = OmegaConf.to_container(OmegaConf.create([override.value()]), resolve=True)[0]  # type: ignore[index]
    if missing := [key for key, value in flatten(config).items() if value == "???"]:
        raise UserError(f"{missing[0]} needs a value: add {missing[0]}=... to the command.")
    return config
