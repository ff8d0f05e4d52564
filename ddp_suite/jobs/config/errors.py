"""Hydra's and OmegaConf's errors, as a short message with a remedy."""

import difflib
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import cast

import yaml
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from ddp_suite.errors import UserError, install_hint, some, suggest
from ddp_suite.jobs.config.arguments import parse
from ddp_suite.jobs.config.search_path import compose, find_configs, options
from ddp_suite.runs.config import GROUPS, Config, flatten

_OTHER_TOOLS_KEYS = {
    **dict.fromkeys(("gpus", "devices", "num_gpus", "world_size"), "Did you mean backend.nproc?"),
    **dict.fromkeys(
        ("checkpoint", "ckpt_path"), "weights=FILE starts from a file. resume=RUN_DIR continues a run."
    ),
    **dict.fromkeys(("num_classes", "in_channels"), "It comes from the data."),
}


@contextmanager
def explaining_config_errors(typed: Sequence[str] = ()) -> Iterator[None]:
    """`typed` is the command line, whose options decide which keys there are."""
    try:
        yield
    except MissingConfigException as error:
        raise UserError(_missing_option(error)) from error
    except MissingMandatoryValue as error:
        raise UserError(
            f"{error.full_key} needs a value: add {error.full_key}=... to the command."
        ) from error
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        message = re.sub(r"\n\s+(full_key|object_type|reference_type)\b.*", "", str(error))
        if match := re.match(r"Could not override '([^']+)'", message):
            picks = [text for text in typed if text.partition("=")[0] in (*GROUPS, "callbacks", "experiment")]
            composed = compose([])
            with suppress(HydraException):
                composed = compose(list(map(parse, picks)))
            raise unknown_key(match[1], composed) from error
        raise UserError(message or str(error.__cause__)) from error


def _missing_option(error: MissingConfigException) -> str:
    group, _, name = (error.missing_cfg_file or "").rpartition("/")
    if plugin := re.search(r"optuna|submitit|joblib", name + group if "hydra" in group else ""):
        return f"{group}={name} needs a plugin. {install_hint(plugin[0])}"
    if (top := group.partition("/")[0]) != group and top in (*GROUPS, "experiment"):
        place = "experiments/" if top == "experiment" else f"conf/{top}/"
        return f"{top} takes a name, not a path: NAME for NAME.yaml in {place}."
    with suppress(HydraException):
        for file in find_configs(compose([]).hydra, f"{group}/{name.removesuffix('.yml')}.yml"):
            return f"Hydra reads only files that end in .yaml. Rename {file} to {file.stem}.yaml."
    return f"There is no {group}={name}. {suggest(name, error.options or options(group))}"


def unknown_key(key: str, composed: DictConfig) -> UserError:
    config: Config = cast(Config, OmegaConf.to_container(composed)) | {"hydra": {}}
    section, _, last = key.rpartition(".")
    known = [name for name in flatten(config) if not re.search("^choices|_target_$", name)]
    same_end = [name for name in known if name.endswith(f".{last}") and not name.startswith("callbacks")]
    siblings = [name for name in known if name.startswith(f"{section}.")]
    if "trainer" in config and last in _OTHER_TOOLS_KEYS:
        hint = _OTHER_TOOLS_KEYS[last]
    elif same_end:
        hint = f"Did you mean {same_end[0]}?"
    elif siblings:
        nearest = difflib.get_close_matches(
            last, [name.removeprefix(f"{section}.") for name in siblings], n=1
        )
        hint = f"Did you mean {section}.{nearest[0]}?" if nearest else f"Known: {some(siblings, 25)}."
        hint += f" If its _target_ takes it, write +{key}=..." if section in GROUPS else ""
    else:
        tops = [name for name in config if name not in ("choices", "hydra")]
        hint = suggest(key, tops if not section or not difflib.get_close_matches(key, known) else known)
    return UserError(f"There is no setting {key}. {hint}")
