"""From a config section to what its `_target_` names, with checked arguments."""

import logging
import sys
from collections.abc import Collection, Mapping
from dataclasses import MISSING, fields
from typing import Any

from hydra.errors import HydraException
from hydra.utils import get_object, instantiate

from ddp_suite.errors import JobError, UserError
from ddp_suite.jobs.building.checking import Target, checked_arguments
from ddp_suite.jobs.start_folder import start_folder

logging.getLogger("hydra.utils").disabled = True  # It would log each error that we go on to explain.


def find_target(
    where: str, section: Any, offered: Collection[str] = (), shared: type | None = None
) -> Target:
    """`offered` names arguments that we supply. `shared`'s fields with defaults are not the target's."""
    if not isinstance(section, Mapping) or "_target_" not in section:
        raise UserError(
            f"{where} needs a `_target_`, the class or function that builds it. Is its name right?"
        )
    if str(start_folder()) not in sys.path:  # For the user's own modules.
        sys.path.append(str(start_folder()))
    try:
        function = get_object(str(section["_target_"]))
    except (ImportError, ValueError, HydraException) as error:
        cause = error.__cause__ or error
        raise UserError(f"Cannot load {where}._target_={section['_target_']}: {cause}") from error
    others = [field.name for field in fields(shared) if field.default is not MISSING] if shared else []
    arguments = {key: value for key, value in section.items() if key not in ("_target_", *others)}
    nested = {key: value for key, value in arguments.items() if has_target(value)}
    checked = checked_arguments(where, function, arguments, offered, others, unchecked=nested)
    return Target(where, function, checked | {key: _built(f"{where}.{key}", nested[key]) for key in nested})


def _built(key: str, value: Any) -> Any:
    try:
        return instantiate({"value": value}, _convert_="all")["value"]
    except (HydraException, JobError) as error:
        raise UserError(f"Cannot build {key}: {error.__cause__ or error}") from error


def has_target(value: Any) -> bool:
    if isinstance(value, Mapping):
        return "_target_" in value or any(map(has_target, value.values()))
    return isinstance(value, list) and any(map(has_target, value))
