"""Checking settings against the signature of the function or dataclass that takes them.

The signature is the schema, so a user's own class is checked as ours are.
"""

import inspect
import typing
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from typing import Any, TypeVar

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError

from ddp_suite.errors import UserError, suggest

T = TypeVar("T")
_VALIDATION = ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True, allow_inf_nan=False)
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def settings(kind: type[T], where: str, section: Mapping[str, Any], **supplied: Any) -> T:
    """A dataclass from a section. If the section has a `_target_`, its other keys belong to that."""
    names = inspect.signature(kind).parameters
    own = {key: value for key, value in section.items() if key in names or "_target_" not in section}
    return kind(**checked_arguments(where, kind, own, supplied) | supplied)


def check_fields(where: str, built: object) -> None:
    """For an object that a script has built."""
    if not is_dataclass(built):
        return
    hints = _type_hints(type(built))
    for field in fields(built):
        if field.name in hints:
            checked_value(f"{where}.{field.name}", getattr(built, field.name), hints[field.name])


def checked_arguments(
    where: str,
    function: Callable[..., Any],
    arguments: dict[str, Any],
    offered: Collection[str] = (),
    other_keys: Collection[str] = (),
    unchecked: Collection[str] = (),
) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters.values()
    named = {parameter.name: parameter for parameter in parameters if parameter.kind not in _VARIADIC}
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    prefix = f"{where}." if where else ""
    for key in arguments:
        if key not in named and not takes_any:
            known = [name for name in (*named, *other_keys) if name not in offered]
            raise UserError(f"There is no setting {prefix}{key}. {suggest(str(key), known)}")
    hints = {key: hint for key, hint in _type_hints(function).items() if key not in unchecked}
    return {
        key: checked_value(f"{prefix}{key}", value, hints.get(key, Any)) for key, value in arguments.items()
    }


def unbound_parameters(function: Callable[..., Any], positional: int, named: Collection[str]) -> list[str]:
    """Those with no default that these positional and named arguments leave without a value."""
    parameters = list(inspect.signature(function).parameters.values())[positional:]
    return [
        p.name for p in parameters if p.default is p.empty and p.kind not in _VARIADIC and p.name not in named
    ]


def annotated_with(function: Callable[..., Any], kind: type) -> list[str]:
    """The parameters whose annotation is that class, alone or in a union, here or in a base class."""
    owners = function.__mro__ if inspect.isclass(function) else [function]
    hints = [entry for owner in owners for entry in _type_hints(owner).items()]
    return [name for name, hint in hints if name != "return" and kind in (hint, *typing.get_args(hint))]


def _type_hints(function: Callable[..., Any]) -> dict[str, Any]:
    function = inspect.unwrap(function)
    with suppress(NameError, TypeError):
        return typing.get_type_hints(
            function.__init__ if inspect.isclass(function) else function, include_extras=True
        )
    return {}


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
