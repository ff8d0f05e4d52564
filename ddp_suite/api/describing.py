"""A config for objects that a script has built: for reports, and for a resume to compare with."""

import hashlib
import inspect
import re
from dataclasses import asdict, fields, is_dataclass
from enum import Enum
from functools import partial
from typing import Any

from torch import nn

from ddp_suite.runs.config import Config
from ddp_suite.runs.records import FORMAT_VERSION
from ddp_suite.tasks import Task


def config_of(parts: dict[str, Any], sections: dict[str, Any]) -> Config:
    described = {group: describe(part) for group, part in parts.items()}
    buffers = parts["loss"].named_buffers() if isinstance(parts["loss"], nn.Module) else ()
    described["loss"] |= {name: _digest(str(values.tolist())) for name, values in buffers}  # Class weights.
    choices = {group: section["made_by"] for group, section in described.items()} | {"dataset": "code"}
    config = described | {name: plain(asdict(section)) for name, section in sections.items()}
    return config | {"weights": None, "from_code": True, "choices": choices, "format_version": FORMAT_VERSION}


def describe(part: Any) -> Config:
    """Its class or function, and as many of its arguments as can be seen. Nothing can be built from it."""
    arguments = {}
    if isinstance(part, partial):
        arguments = part.keywords
        part = part.func
    elif inspect.isfunction(part):
        arguments = dict(inspect.getclosurevars(part).nonlocals)
    elif isinstance(part, nn.Module):
        own = {name: value for name, value in vars(part).items() if isinstance(value, int | float | str)}
        arguments = {name: value for name, value in own.items() if name != "training" and name[0] != "_"}
        if isinstance(part, Task):  # Not what `setup` gave it in an earlier run.
            arguments.pop("images", None)
        else:
            arguments["layers"] = _digest_of_layers(part)
    elif is_dataclass(part):
        arguments = {field.name: getattr(part, field.name) for field in fields(part) if field.init}
    maker = part if hasattr(part, "__qualname__") else type(part)
    return {"made_by": re.sub(r"\.<locals>\.(<lambda>|curve)$", "", maker.__qualname__), **plain(arguments)}


def _digest_of_layers(module: nn.Module) -> str:
    """Not of its `repr`, which changes with torch."""
    layers = [
        (name, type(layer).__name__, _chosen_arguments(layer)) for name, layer in module.named_modules()
    ]
    weights = module.state_dict().items()
    shapes = [(name, tuple(value.shape)) for name, value in weights if not nn.parameter.is_lazy(value)]
    return _digest(f"{layers} {shapes}")


def _chosen_arguments(layer: nn.Module) -> list[tuple[str, str]]:
    """Those that it keeps under their own names. Defaults are left out, since a library adds new ones."""
    defaults = {name: p.default for name, p in inspect.signature(type(layer).__init__).parameters.items()}
    kept = {name: _as_text(value) for name, value in vars(layer).items() if name in defaults}
    return sorted((name, text) for name, text in kept.items() if text != _as_text(defaults[name]))


def _as_text(value: object) -> str:
    return value.name if isinstance(value, Enum) else str(plain(value))


def _digest(text: str) -> str:
    """Without addresses, which differ from process to process."""
    return hashlib.sha256(re.sub("0x[0-9a-f]+", "", text).encode()).hexdigest()[:12]


def plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [plain(inner) for inner in value]
    if isinstance(value, nn.Module):  # Such as torchvision's transforms.
        return f"{type(value).__name__} {_digest_of_layers(value)}"
    kinds = [kind for kind in (bool, int, float, str) if isinstance(value, kind)]  # NumPy's floats too.
    return None if value is None else kinds[0](value) if kinds else type(value).__name__
