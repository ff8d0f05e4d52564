"""From a config section to what its `_target_` names, with checked arguments."""

import inspect
import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import MISSING, dataclass, fields
from functools import partial
from typing import Any

from hydra.errors import HydraException
from hydra.utils import get_object, instantiate

from ddp_suite.checking import annotated_with, checked_arguments, unbound_parameters
from ddp_suite.errors import JobError, UserError, import_extra
from ddp_suite.jobs.hydra_versions import FOR_INSTANTIATE
from ddp_suite.runs.credentials import revealed

HYDRA_KEYS = ("_target_", "_args_", "_convert_", "_recursive_", "_partial_")
logging.getLogger("hydra.utils").disabled = True  # It would log each error that we go on to explain.


@dataclass(frozen=True)
class Target:
    """A section, checked and not yet built. We complete every call, so `_partial_` changes nothing."""

    where: str
    function: Callable[..., Any]
    arguments: dict[str, Any]
    hydra_keys: dict[str, Any]
    is_the_object: bool = False
    """For a loss or a metric that is a plain function."""

    def partial(self, **offered: Any) -> "partial[Any]":
        """Each offered value is passed if the function names it, and the section does not."""
        converts = "_convert_" in self.hydra_keys
        nested = {
            k: v
            for k, v in self.arguments.items()
            if targets_in(v) or (converts and isinstance(v, dict | list))
        }
        try:
            built = instantiate(
                {"_convert_": "all", **self.hydra_keys, **nested, "_partial_": True}, **FOR_INSTANTIATE
            )
        except (HydraException, JobError) as error:
            key = str(error).partition("full_key: ")[2]
            raise UserError(
                f"Cannot build {self.where}{key and '.'}{key}: {error.__cause__ or error}"
            ) from error
        named = list(inspect.signature(self.function).parameters)[len(built.args) :]
        given = {name: value for name, value in offered.items() if name in named}
        return partial(self.function, *built.args, **given | self.arguments | built.keywords)

    def instantiate(self, *services: object, **offered: Any) -> Any:
        """A service, such as the cache, goes to a parameter that is annotated with its class."""
        for service in services:
            offered |= dict.fromkeys(annotated_with(self.function, type(service)), service)
        try:
            return self.partial(**offered) if self.is_the_object else self.partial(**offered)()
        except ValueError as error:
            raise UserError(f"{self.where}: {error}") from error


def find_target(
    where: str, section: Any, offered: Collection[str] = (), shared: type | None = None, scores: bool = False
) -> Target:
    """`offered` names arguments that we supply. `shared` is a dataclass of keys that are not the target's.

    With `scores`, a function that still lacks two arguments is itself the loss or the metric.
    """
    if not isinstance(section, Mapping) or "_target_" not in section:
        raise UserError(
            f"{where} needs a `_target_`, the class or function that builds it. Is its name right?"
        )
    if str(section["_target_"]).startswith("timm."):
        import_extra("timm", "timm")
    try:
        function = get_object(str(section["_target_"]))
    except (ImportError, ValueError, HydraException) as error:
        raise UserError(
            f"Cannot load {where}._target_={section['_target_']}: {error.__cause__ or error}"
        ) from error
    if "_args_" in section and {"params", "optimizer"} & set(offered):
        raise UserError(
            f"{where} is given its first argument by ddp-suite, so name the others in place of _args_."
        )
    others = _keys_of(shared) if shared else []
    section = revealed({key: value for key, value in section.items() if key not in others}, where)
    arguments = {key: value for key, value in section.items() if key not in HYDRA_KEYS}
    unbound = unbound_parameters(function, len(section.get("_args_", ())), [*arguments, *offered])
    is_the_object = scores and not inspect.isclass(function) and len(unbound) >= 2
    nested = [key for key, value in arguments.items() if targets_in(value)]
    checked = checked_arguments(where, function, arguments, offered, others, unchecked=nested)
    if unbound and not is_the_object:
        raise UserError(f"{where}.{unbound[0]} needs a value.")
    return Target(
        where, function, checked, {key: section[key] for key in HYDRA_KEYS if key in section}, is_the_object
    )


def _keys_of(shared: type) -> list[str]:
    """A field with no default is one that we supply."""
    return [
        field.name for field in fields(shared) if (field.default, field.default_factory) != (MISSING, MISSING)
    ]


def targets_in(value: Any) -> list[object]:
    """At any depth."""
    if isinstance(value, Mapping):
        own = [value["_target_"]] if "_target_" in value else []
        return own + targets_in(list(value.values()))
    return [target for each in value for target in targets_in(each)] if isinstance(value, list) else []
