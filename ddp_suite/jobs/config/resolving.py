"""From Hydra's composed config to the plain, resolved one that a job uses and stores."""

import difflib
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf, open_dict

from ddp_suite.errors import UserError
from ddp_suite.jobs.config.arguments import parse
from ddp_suite.jobs.config.primary import GIVEN
from ddp_suite.jobs.config.search_path import (
    CONF,
    compose,
    find_configs,
    hydra_runtime,
    job_overrides,
    read_yaml,
    shipped,
)
from ddp_suite.launch.placement import is_leader
from ddp_suite.runs.config import GROUPS, SECTIONS, SETTINGS, Config, flatten
from ddp_suite.runs.credentials import concealed, holds_secret, revealed
from ddp_suite.runs.logs import log
from ddp_suite.runs.records import FORMAT_VERSION
from ddp_suite.tracking.destination import settle_section

_DIGITS = "ddp_suite.data.digits"
_NOT_SETTINGS = ("hydra", "bench", "verify", "choices", "format_version")


def finish_composing(composed: DictConfig, node: Any) -> Config:
    """In place, as `--cfg job` shows it. `node` is Hydra's own. Returns the option of each group."""
    _check_sections(composed)
    choices = {group: node.runtime.choices.get(group) for group in (*GROUPS, "experiment")}
    overrides = job_overrides(node)
    with open_dict(composed):
        stored = composed.pop("choices", None) or {}  # If `--config-name` has named a run's config.
        composed.pop("format_version", None)
        _apply_what_was_typed(composed, overrides, is_stored=bool(stored))
        _drop_recipe_leftovers(composed, node, choices, overrides)
    _warn(_doubts_about_files(node, choices))
    for group in (group for group in GROUPS if choices[group] == GIVEN):
        choices[group] = stored.get(group) or composed[group]._target_.rpartition(".")[2]
    return choices | {"experiment": choices["experiment"] or stored.get("experiment")}


def finish_merging(merged: DictConfig, overrides: Sequence[Override]) -> None:
    """As `finish_composing`, for a stored config."""
    _check_sections(merged)
    _apply_what_was_typed(merged, overrides, is_stored=True)


def _check_sections(config: DictConfig) -> None:
    for key in SECTIONS:
        if not isinstance(config.get(key), DictConfig):
            remedy = f" To pick an option in a file, list `override /{key}: NAME` under `defaults`."
            raise UserError(
                f"{key} must hold keys and values, not {config.get(key)!r}."
                + (remedy if key in GROUPS else "")
            )


def _apply_what_was_typed(config: DictConfig, overrides: Sequence[Override], is_stored: bool) -> None:
    typed = {override.key_or_group for override in overrides}
    if "trainer.batch_size" in typed and "trainer.batch_size_per_rank" not in typed:
        config.trainer.batch_size_per_rank = None
    for name in [name for name in config.callbacks if is_stored and config.callbacks[name] is None]:
        del config.callbacks[name]
    typed_tops = {key.partition(".")[0] for key in typed}
    free = [str(key) for key in config if key not in (*SETTINGS, *_NOT_SETTINGS)]
    _warn(_check_free_keys(config, [key for key in free if not is_stored or key in typed_tops], typed_tops))


def _warn(warnings: list[str]) -> None:
    if is_leader():
        for warning in warnings:
            log.warning("%s", warning)


def job_config(composed: DictConfig, node: Any) -> Config:
    choices = finish_composing(composed, node)
    return resolved(composed, Path(hydra_runtime(node)["cwd"])) | {
        "choices": choices,
        "format_version": FORMAT_VERSION,
    }


def training_config(overrides: list[Override]) -> tuple[Config, frozenset[str]]:
    """With its typed keys. For commands that take a job's overrides, but do not run under `hydra.main`."""
    composed = compose(overrides)
    HydraConfig.instance().set_config(composed)
    return job_config(composed, composed.hydra), typed_keys(composed, overrides)


def resolved(composed: DictConfig, start: Path, only: Collection[str] = ()) -> Config:
    """Without secrets, and with absolute paths, so that a run can be resumed from any folder."""
    config: Config = {
        str(key): OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
        if OmegaConf.is_config(value := composed[key])
        else value
        for key in only or composed
        if key != "hydra"
    }
    raw: Any = OmegaConf.to_container(composed)
    raw.pop("hydra", None)
    config = concealed(config, raw)
    for name, key in (("dataset", "root"), ("loader", "cache_dir"), (None, "weights")):
        section = config.get(name, {}) if name else config
        if (path := section.get(key)) is not None:
            section[key] = str(start / Path(str(path)).expanduser()) if path or key == "root" else None
    if "mlflow" in config:
        section = config["mlflow"]
        uri = section.get("tracking_uri")
        section["tracking_uri"] = revealed(uri, "mlflow.tracking_uri")
        config["mlflow"] = settle_section(section, start, uri_is_secret=holds_secret(uri))
    return config


def _drop_recipe_leftovers(
    composed: DictConfig, node: Any, choices: Config, overrides: list[Override]
) -> None:
    """`optimizer=adamw` on top of a recipe for SGD must not inherit that recipe's rate and momentum.

    What means the same for every option stays, such as a warm-up, or `pretrained` for another model.
    """
    picks, keys = _picks_and_keys(node, choices["experiment"])
    for group, option in picks.items():
        if keys[group] and option != choices[group]:
            own = [override for override in overrides if override.key_or_group.startswith(f"{group}.")]
            fresh: Any = OmegaConf.to_container(compose([parse(f"{group}={choices[group]}"), *own])[group])
            old: Any = OmegaConf.to_container(composed[group])
            lasting = fresh if group == "model" else shipped("config").get(group, ())
            composed[group] = fresh | {
                key: old[key] for key in keys[group] if key in lasting and key != "root"
            }


def _picks_and_keys(node: Any, name: str | None) -> tuple[dict[str, str], dict[str, list[str]]]:
    """By group: the option that a recipe picks and the keys that it sets, or a recipe that it extends."""
    recipe = next(map(read_yaml, find_configs(node, f"experiment/{name}.yaml")), DictConfig({}))
    picks: dict[str, str] = {}
    keys = {group: list(recipe.get(group) or ()) for group in GROUPS}
    for entry in recipe.get("defaults", []):
        if isinstance(entry, str):
            base_picks, base_keys = _picks_and_keys(
                node, entry.removeprefix("/experiment/").removesuffix(".yaml")
            )
            picks = picks | base_picks
            keys = {group: base_keys[group] + keys[group] for group in GROUPS}
        else:
            picks |= {key.rpartition("/")[2]: option for key, option in entry.items()}
    return {group: picks[group] for group in GROUPS if group in picks}, keys


def _check_free_keys(composed: DictConfig, free: list[str], typed: Collection[str]) -> list[str]:
    """A key that nothing refers to may be a slip. Refuses a near miss of a real key, and returns warnings."""
    raw: Any = OmegaConf.to_container(composed) if free else {}
    real = flatten({key: raw[key] for key in SECTIONS if key in raw})
    warnings = []
    for key in free:
        if _is_referred_to(key, raw):
            continue
        if nearest := difflib.get_close_matches(key.lower(), [*SETTINGS, "experiment", "from_code"], 1, 0.8):
            remedy = f"Did you mean {nearest[0]}?" if nearest[0] != key else "Give your own key another name."
            raise UserError(f"There is no setting {key}. {remedy}")
        if same_end := [k for k in real if k.endswith(f".{key}") and not k.startswith(("mlflow", "call"))]:
            doubt = f"Nothing refers to {key}, so it has no effect. Did you mean {same_end[0]}?"
            if key in typed:
                raise UserError(doubt)
            warnings.append(doubt)
        elif isinstance(raw[key], dict) and "_target_" in raw[key]:
            warnings.append(f"Nothing refers to {key}, so its _target_ is not built.")
    return warnings


def _is_referred_to(key: str, raw: Config) -> bool:
    """By an interpolation, which may be relative."""
    name = re.escape(key.rpartition(".")[2])
    return bool(re.search(rf"\$\{{([^}}]*[\s:,{{])?(\.*{re.escape(key)}|\.+{name})\b", str(raw)))


def typed_keys(
    composed: DictConfig, overrides: Sequence[Override], swept: Collection[str] = ()
) -> frozenset[str]:
    """Those that the command line sets, and that must have an effect on this job.

    Not one that another key refers to, nor one that may be meant for another of a sweep's jobs.
    """
    raw: Any = OmegaConf.to_container(composed)
    raw.pop("hydra", None)
    keys = {override.key_or_group for override in overrides if not override.is_delete()}
    dataset = raw["dataset"]
    if dataset.get("_target_") == _DIGITS and Path(str(dataset.get("root"))).name != "data":
        keys.add("dataset.root")  # A file that names a folder has left out the data set.

    def is_for_this_job(key: str) -> bool:
        if key == "dataset.root":  # Only another reader could have a use for it.
            return not {"dataset", "dataset._target_", "experiment"} & set(swept)
        others = {other.partition(".")[0] for other in swept if other not in (key, "dataset.fold")}
        return not others & {key.partition(".")[0], "experiment"}

    return frozenset(key for key in keys if is_for_this_job(key) and not _is_referred_to(key, raw))


def _doubts_about_files(node: Any, choices: Config) -> list[str]:
    doubts = []
    for group, name in (choices | {"callbacks": node.runtime.choices.get("callbacks")}).items():
        for file in find_configs(node, f"{group}/{name}.yml"):
            doubts.append(f"{file} is not read, since its name does not end in .yaml.")
        files = find_configs(node, f"{group}/{name}.yaml")
        ours = CONF / group / f"{name}.yaml"
        if files and group == "experiment" and not read_yaml(files[0]):
            doubts.append(f"{files[0]} is empty, so experiment={name} changes nothing. Has it been saved?")
        elif ours in files[1:] and read_yaml(files[0]) != read_yaml(ours):
            doubts.append(f"{files[0]} is used in place of ddp-suite's own {name}.")
    return doubts
