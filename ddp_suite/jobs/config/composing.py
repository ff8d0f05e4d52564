"""From a command line to Hydra's composed config."""

import itertools
import math
import secrets
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.types import ChoiceSweep, Override, RangeSweep
from omegaconf import DictConfig, OmegaConf

from ddp_suite.errors import UserError
from ddp_suite.jobs.config.arguments import Arguments, parse, quote, split_arguments
from ddp_suite.jobs.config.given import use_config, use_stored_config
from ddp_suite.jobs.config.search_path import CONF, mount, read_yaml
from ddp_suite.runs.config import GROUPS, Config
from ddp_suite.runs.credentials import as_interpolations
from ddp_suite.runs.folder import RunFolder


def compose(overrides: Sequence[str], name: str = "config") -> DictConfig:
    """With the `hydra` node. Swept keys are left at their defaults."""
    single = [text for text in overrides if not parse(text).is_sweep_override()]
    is_running = GlobalHydra.instance().is_initialized()
    with nullcontext() if is_running else hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        return hydra.compose(name, single, return_hydra_config=True)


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
    OmegaConf.register_new_resolver("launch_token", lambda: token, replace=True)
    arguments = raw.tidied(is_sweep=True)
    first = _use_primary(_primary_file(raw.flags, list(folders.values())), arguments, own_keys or {})
    is_sweep = "--multirun" in raw.flags or arguments.value("hydra.mode") == "MULTIRUN"
    picks = [t for t in first + arguments.overrides if t.startswith(("experiment=", "hydra.searchpath="))]
    swept, in_file = [], list[str]()
    if command == "train" and (is_sweep or picks or {"--config-name", "--config-path"} & set(raw.flags)):
        recipe = compose(picks)
        is_sweep |= "MULTIRUN" in str(recipe.hydra.mode) and arguments.value("hydra.mode") != "RUN"
        swept = [f"{k}." for k in swept_keys(recipe, arguments.overrides) if k in (*GROUPS, "experiment")]
        in_file = [f"{key}=" for key in recipe.hydra.sweeper.get("params") or ()]
    arguments = raw.tidied(is_sweep)
    # `model=resnet18,resnet50 model.stem=small`: Hydra would look for `stem` in the default model.
    unknown = tuple(f"{group}." for group in GROUPS) if "experiment." in swept else tuple(swept)
    # A key replaces the recipe's sweep of it only if it is written alike.
    overrides = [
        f"++{text}" if text.startswith(unknown) and not text.startswith(tuple(in_file)) else text
        for text in arguments.overrides
    ]
    flags = raw.flags | ({"--multirun": ""} if is_sweep else {})
    return replace(arguments, overrides=first + overrides, flags=flags)


def _primary_file(flags: dict[str, str], folders: list[Path]) -> Path | None:
    if not {"--config-name", "--config-path"} & set(flags):
        return None
    name = f"{flags.get('--config-name', 'config').removesuffix('.yaml')}.yaml"
    places = folders[:1] if "--config-path" in flags else [*folders, Path("conf"), CONF]
    if not (file := next((place / name for place in places if (place / name).is_file()), None)):
        raise UserError(f"There is no {places[0] / name}. Give --config-path FOLDER and --config-name NAME.")
    return None if file.samefile(CONF / "config.yaml") else file


def _use_primary(file: Path | None, arguments: Arguments, own_keys: Config) -> list[str]:
    """Returns as overrides what Hydra allows only in its own primary config."""
    if file and (run := RunFolder(file.parent)).config_file == file and run.result_file.exists():
        stored = run.read_config()
        stored["mlflow"]["run_id"] = None  # That MLflow run is the old run's.
        use_stored_config(stored | own_keys, arguments.added_callbacks, arguments.overrides)
        return []
    config: Any = OmegaConf.to_container(read_yaml(file)) if file else {}
    paths = config.get("hydra", {}).pop("searchpath", None)
    picks = [entry for entry in config.get("defaults", []) if isinstance(entry, dict)]
    if config or own_keys or arguments.added_callbacks:  # submitit pickles what Hydra is given here.
        use_config(as_interpolations(config) | own_keys, arguments.added_callbacks)
    lifted = [f"hydra.searchpath=[{','.join(map(quote, paths))}]"] if paths else []
    if not any(text.startswith("experiment=") for text in arguments.overrides):
        lifted += [f"experiment={pick['experiment']}" for pick in picks if pick.get("experiment")]
    return lifted


def _sweeps(composed: DictConfig, overrides: list[str]) -> dict[str, Override]:
    in_file = [f"{key}={values}" for key, values in (composed.hydra.sweeper.get("params") or {}).items()]
    return {o.key_or_group: o for o in map(parse, in_file + overrides) if o.is_sweep_override()}


def swept_keys(composed: DictConfig, overrides: list[str]) -> list[str]:
    return list(_sweeps(composed, overrides))


def most_ranks(composed: DictConfig, overrides: list[str]) -> int:
    """The largest rank count that a grid names."""
    counts = [composed.backend.get("nproc")]
    if sweep := _sweeps(composed, overrides).get("backend.nproc"):
        counts += itertools.islice(sweep.sweep_iterator(), 1000) if sweep.is_discrete_sweep() else ()
    return max((count for count in counts if isinstance(count, int)), default=1)


def grid_size(composed: DictConfig, overrides: list[str]) -> int:
    """Without listing the jobs, as Hydra would. A `glob` counts as one."""

    def size(sweep: object) -> int:
        if isinstance(sweep, RangeSweep) and sweep.step:
            return max(0, math.ceil(min(((sweep.stop or 0) - (sweep.start or 0)) / sweep.step, 1e30)))
        return len(sweep.list) if isinstance(sweep, ChoiceSweep) else 1

    return math.prod(size(override.value()) for override in _sweeps(composed, overrides).values())


def fresh_folder(command: str) -> str:
    return f"outputs/{command}_{time.strftime('%Y-%m-%d_%H-%M-%S')}_{secrets.token_hex(3)}"
