"""From a command line to Hydra's composed config."""

import itertools
import math
import secrets
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import ChoiceSweep, Override, RangeSweep
from omegaconf import DictConfig, OmegaConf

from ddp_suite.errors import UserError
from ddp_suite.jobs.config.arguments import Arguments, parse, quote, split_arguments, text_of
from ddp_suite.jobs.config.primary import use_config, use_runs_config
from ddp_suite.jobs.config.search_path import CONF, compose, mount, read_yaml
from ddp_suite.jobs.hydra_versions import register_resolver
from ddp_suite.runs.config import GROUPS, Config
from ddp_suite.runs.credentials import as_interpolations
from ddp_suite.runs.folder import RunFolder


def read_arguments(command: str, typed: list[str], own_keys: Config | None = None) -> Arguments:
    """Also tells Hydra of the folders and files that they name, and of the command's `own_keys`."""
    raw = split_arguments(command, typed)
    named = [flag for flag in ("--config-path", "--config-dir") if flag in raw.flags]
    folders = {flag: Path(raw.flags[flag]).expanduser() for flag in named}
    for flag, folder in folders.items():
        if not (raw.flags[flag] and folder.is_dir()):
            raise UserError(
                f"{flag} takes a folder that is laid out like conf/, and {raw.flags[flag]!r} is none."
            )
    mount([folder.absolute() for folder in folders.values()])
    token = secrets.token_hex(3)  # Jobs started in the same second must not share a folder.
    register_resolver("launch_token", lambda: token, replace=True)
    arguments = raw.parsed(is_sweep=True)
    lifted = _use_primary(_primary_file(raw.flags, list(folders.values())), arguments, own_keys or {})
    is_sweep = "--multirun" in raw.flags or arguments.value("hydra.mode") == "MULTIRUN"
    picks = [
        each
        for each in lifted + arguments.overrides
        if each.key_or_group in ("experiment", "hydra.searchpath")
    ]
    recipe = None
    if command == "train" and (is_sweep or picks or {"--config-name", "--config-path"} & set(raw.flags)):
        recipe = compose(picks)
        is_sweep |= "MULTIRUN" in str(recipe.hydra.mode) and arguments.value("hydra.mode") != "RUN"
    if not is_sweep:  # A comma in a path is then part of it.
        arguments = raw.parsed(is_sweep=False)
    overrides = _forced_where_swept(arguments.overrides, recipe) if recipe else arguments.overrides
    flags = raw.flags | ({"--multirun": ""} if is_sweep else {})
    return replace(arguments, overrides=lifted + overrides, flags=flags)


def _forced_where_swept(overrides: list[Override], recipe: DictConfig) -> list[Override]:
    """In `model=resnet18,resnet50 model.stem=small`, Hydra would look for `stem` in the default model."""
    swept = swept_keys(recipe, overrides)
    sections = tuple(f"{group}." for group in GROUPS if group in swept or "experiment" in swept)
    in_recipe = recipe.hydra.sweeper.get("params") or ()  # A key replaces that sweep only if written alike.
    return [
        parse(f"++{text_of(override)}")
        if text_of(override).startswith(sections) and override.key_or_group not in in_recipe
        else override
        for override in overrides
    ]


def _primary_file(flags: dict[str, str], folders: list[Path]) -> Path | None:
    if not {"--config-name", "--config-path"} & set(flags):
        return None
    name = f"{flags.get('--config-name', 'config').removesuffix('.yaml')}.yaml"
    places = folders[:1] if "--config-path" in flags else [*folders, Path("conf"), CONF]
    if not (file := next((place / name for place in places if (place / name).is_file()), None)):
        raise UserError(f"There is no {places[0] / name}. Give --config-path FOLDER and --config-name NAME.")
    return None if file.samefile(CONF / "config.yaml") else file


def _use_primary(file: Path | None, arguments: Arguments, own_keys: Config) -> list[Override]:
    """Returns as overrides what Hydra allows only in its own primary config."""
    if file and (run := RunFolder(file.parent)).config_file == file and run.result_file.exists():
        use_runs_config(run.read_config() | own_keys, arguments.added_callbacks, arguments.overrides)
        return []
    config: Any = OmegaConf.to_container(read_yaml(file)) if file else {}
    paths = config.get("hydra", {}).pop("searchpath", None)
    picks = [entry for entry in config.get("defaults", []) if isinstance(entry, dict)]
    if config or own_keys or arguments.added_callbacks:  # submitit pickles what Hydra is given here.
        use_config(as_interpolations(config) | own_keys, arguments.added_callbacks)
    lifted = [f"hydra.searchpath=[{','.join(map(quote, paths))}]"] if paths else []
    if not any(override.key_or_group == "experiment" for override in arguments.overrides):
        lifted += [f"experiment={pick['experiment']}" for pick in picks if pick.get("experiment")]
    return list(map(parse, lifted))


def _of_sweeper(composed: DictConfig, overrides: list[Override]) -> dict[str, Override]:
    """The last of each key, a recipe's `params` first."""
    in_file = [f"{key}={values}" for key, values in (composed.hydra.sweeper.get("params") or {}).items()]
    return {override.key_or_group: override for override in [*map(parse, in_file), *overrides]}


def _sweeps(composed: DictConfig, overrides: list[Override]) -> dict[str, Override]:
    return {key: each for key, each in _of_sweeper(composed, overrides).items() if each.is_sweep_override()}


def fixed_by_recipe(composed: DictConfig, overrides: list[Override]) -> list[str]:
    """Single values among its `params`, which only a sweep applies."""
    every = _of_sweeper(composed, overrides).values()
    return [text_of(each) for each in every if not (each.is_sweep_override() or each in overrides)]


def swept_keys(composed: DictConfig, overrides: list[Override]) -> list[str]:
    return list(_sweeps(composed, overrides))


def most_ranks(composed: DictConfig, overrides: list[Override]) -> int:
    """The largest rank count that a grid names."""
    counts = [composed.backend.get("nproc")]
    if sweep := _sweeps(composed, overrides).get("backend.nproc"):
        counts += itertools.islice(sweep.sweep_iterator(), 1000) if sweep.is_discrete_sweep() else ()
    return max((count for count in counts if isinstance(count, int)), default=1)


def grid_size(composed: DictConfig, overrides: list[Override]) -> int:
    """Without listing the jobs, as Hydra would. A `glob` counts as one."""

    def size(sweep: object) -> int:
        if isinstance(sweep, RangeSweep) and sweep.step:
            return max(0, math.ceil(min(((sweep.stop or 0) - (sweep.start or 0)) / sweep.step, 1e30)))
        return len(sweep.list) if isinstance(sweep, ChoiceSweep) else 1

    return math.prod(size(override.value()) for override in _sweeps(composed, overrides).values())


def fresh_folder(command: str) -> str:
    return f"outputs/{command}_{time.strftime('%Y-%m-%d_%H-%M-%S')}_{secrets.token_hex(3)}"
