"""What differs between Hydra 1.3 and 1.4, each of which warns without its own arguments."""

from typing import Any

import hydra.utils
from hydra.core.override_parser.types import Override
from omegaconf import OmegaConf

from ddp_suite.runs.config import GROUPS

# A config is the user's own code. What a checkpoint names is vetted where it is read.
_ANY_TARGET = getattr(hydra.utils, "UNSAFE_DISABLE_EXECUTION_CHECKS", None)
_IS_NEWER = _ANY_TARGET is not None

FOR_INITIALIZE: dict[str, Any] = {} if _IS_NEWER else {"version_base": "1.3"}
FOR_MAIN: dict[str, Any] = {"execution_whitelist": _ANY_TARGET} if _IS_NEWER else FOR_INITIALIZE
FOR_INSTANTIATE: dict[str, Any] = {"_execution_whitelist_": _ANY_TARGET} if _IS_NEWER else {}
FOR_STORE: dict[str, Any] = {"replace": True} if _IS_NEWER else {}
register_resolver: Any = OmegaConf.register_resolver if _IS_NEWER else OmegaConf.register_new_resolver


def for_a_grid(override: Override) -> list[str]:
    """The grid's sweeper turns `~key` into `~key=null`, which in 1.4 deletes only a null."""
    key = override.key_or_group
    is_group = "/" in key or key in (*GROUPS, "callbacks", "experiment")
    needs_a_null = _IS_NEWER and override.input_line == f"~{key}" and not is_group
    return [*[f"{key}=null"] * needs_a_null, str(override.input_line)]
