"""Checking a config section against what its `_target_` accepts, and calling it.

The target's signature is the schema, so a user's own class is checked as ours are.
"""

import inspect
import logging
import sys
import typing
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, TypeVar

from hydra.errors import HydraException
from hydra.utils import get_object, instantiate
from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError

from ddp_suite.errors import JobError, UserError, suggest

T = TypeVar("T")
_VALIDATION = ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True, allow_inf_nan=False)
_SUPPLIED = ("target", "arguments", "make")  # Fields of the shared settings that no config holds.
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)

logging.getLogger("hydra.utils").disabled = True  # It would log each error that we go on to explain.


@dataclass(frozen=True)
class Target:
    where: str
    function: Callable[..., Any]
    arguments: dict[str, Any]

    def accepts(self, name: str) -> bool:
        return name in inspect.signature(self.function).parameters

    def __call__(self, **offered: Any) -> Any:
        """Each offered value is passed if the function names it."""
        given = {name: value for name, value in offered.items() if self.accepts(name)}
        try:
            return self.function(**given | self.arguments)
        except ValueError as error:
            raise UserError(f"{self.where}: {error}") from error


def find_target(
    where: str, section: Any, offered: Collection[str] = (), shared: type | None = None
) -> Target:
    """`offered` names arguments that we supply. Keys that are fields of `shared` are not the target's."""
    if not isinstance(section, Mapping) or "_target_" not in section:
        raise UserError(
            f"{where} needs a `_target_`, the class or function that builds it. Is its name right?"
        )
    if str(Path.cwd()) not in sys.path:  # For the user's own modules.
        sys.path.append(str(Path.cwd()))
    try:
        function = get_object(str(section["_target_"]))
    except (ImportError, ValueError, HydraException) as error:
        cause = error.__cause__ or error
        raise UserError(f"Cannot load {where}._target_={section['_target_']}: {cause}") from error
    others = [field.name for field in fields(shared) if field.name not in _SUPPLIED] if shared else []
    arguments = {key: value for key, value in section.items() if key not in ("_target_", *others)}
    nested = {key: value for key, value in arguments.items() if has_target(value)}
    checked = _checked(where, function, arguments, offered, others, unchecked=nested)
    return Target(where, function, checked | {key: _built(f"{where}.{key}", nested[key]) for key in nested})


def settings(kind: type[T], where: str, section: Mapping[str, Any], **supplied: Any) -> T:
    """A dataclass from a section. If the section has a `_target_`, its other keys belong to that."""
    names = inspect.signature(kind).parameters
    own = {key: value for key, value in section.items() if key in names or "_target_" not in section}
    return kind(**_checked(where, kind, own, supplied), **supplied)


def _checked(
    where: str,
    function: Callable[..., Any],
    arguments: dict[str, Any],
    offered: Collection[str],
    other_keys: Collection[str] = (),
    unchecked: Collection[str] = (),
) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters.values()
    named = {parameter.name: parameter for parameter in parameters if parameter.kind not in _VARIADIC}
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    for key in arguments:
        if key in offered:
            raise UserError(f"{where}.{key} cannot be set: it comes from the data and the run.")
        if key not in named and not takes_any:
            known = [name for name in (*named, *other_keys) if name not in offered]
            raise UserError(f"There is no setting {where}.{key}. {suggest(str(key), known)}")
    for name, parameter in named.items():
        if parameter.default is parameter.empty and name not in (*arguments, *offered):
            raise UserError(f"{where}.{name} needs a value.")
    hints = {key: hint for key, hint in _type_hints(function).items() if key not in unchecked}
    return {
        key: checked_value(f"{where}.{key}", value, hints.get(key, Any)) for key, value in arguments.items()
    }


def _type_hints(function: Callable[..., Any]) -> dict[str, Any]:
    function = inspect.unwrap(function)
    with suppress(NameError, TypeError):
        return typing.get_type_hints(
            function.__init__ if inspect.isclass(function) else function, include_extras=True
        )
    return {}


def _built(key: str, value: Any) -> Any:
    try:
        return instantiate({"value": value}, _convert_="all")["value"]
    except (HydraException, JobError) as error:
        raise UserError(f"Cannot build {key}: {error.__cause__ or error}") from error


def checked_value(key: str, value: Any, annotation: Any) -> Any:
    """Builds nothing, so it is safe on a stranger's config. So is `settings`."""
    try:
        adapter = TypeAdapter(annotation, config=_VALIDATION)
    except PydanticUserError:
        return value
    try:
        checked = adapter.validate_python(value)
    except ValidationError as error:
        demands = dict.fromkeys(problem["msg"].removeprefix("Input should be ") for problem in error.errors())
        wanted = " or ".join(demand.partition(", unable")[0] for demand in demands)
        raise UserError(f"{key}={value!r} is not valid. Expected: {wanted}.") from None
    if isinstance(value, bool) and type(checked) in (int, float):
        raise UserError(f"{key}={value!r} is not valid. Expected: a number.")
    return checked


def has_target(value: Any) -> bool:
    if isinstance(value, Mapping):
        return "_target_" in value or any(map(has_target, value.values()))
    return isinstance(value, list) and any(map(has_target, value))
