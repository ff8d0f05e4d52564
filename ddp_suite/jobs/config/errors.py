"""Hydra's and OmegaConf's errors, as a short message with a remedy."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import cast

import yaml
from hydra.errors import HydraException, MissingConfigException
from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from ddp_suite.errors import UserError, install_hint, suggest
from ddp_suite.jobs.config.composing import compose
from ddp_suite.jobs.config.hints import unknown_key
from ddp_suite.jobs.config.search_path import GROUPS, options
from ddp_suite.runs.config import Config


@contextmanager
def explaining_config_errors(typed: Sequence[str] = ()) -> Iterator[None]:
    """`typed` is the command line, whose options decide which keys there are."""
    try:
        yield
    except MissingConfigException as error:
        group, _, name = (error.missing_cfg_file or "").rpartition("/")
        if plugin := re.search(r"optuna|submitit|joblib", name + group if "hydra" in group else ""):
            raise UserError(f"{group}={name} needs a plugin. {install_hint(plugin[0])}") from error
        if (top := group.partition("/")[0]) != group and top in (*GROUPS, "experiment"):
            place = "experiments/" if top == "experiment" else f"conf/{top}/"
            raise UserError(f"{top} takes a name, not a path: NAME for NAME.yaml in {place}.") from error
        known = error.options or options(group)
        raise UserError(f"There is no {group}={name}. {suggest(name, known)}") from error
    except MissingMandatoryValue as error:
        key = error.full_key
        raise UserError(f"{key} needs a value: add {key}=... to the command.") from error
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        message = re.sub(r"\n\s+(full_key|object_type|reference_type)\b.*", "", str(error))
        if match := re.match(r"Could not override '([^']+)'", message):
            message = unknown_key(match[1], _with_picked_options(typed))
        raise UserError(message or str(error.__cause__)) from error


def _with_picked_options(typed: Sequence[str]) -> Config:
    picks = [text for text in typed if text.partition("=")[0] in (*GROUPS, "callbacks", "experiment")]
    composed = compose([])
    with suppress(HydraException):  # As in a sweep over options.
        composed = compose(picks)
    return cast(Config, OmegaConf.to_container(composed)) | {"hydra": {}}
