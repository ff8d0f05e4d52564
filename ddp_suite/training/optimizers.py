"""Making any torch optimizer for a model and its task, with parameter groups by name."""

import copy
import inspect
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from typing import Annotated, Any

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.optim import Optimizer

from ddp_suite.errors import UserError, import_extra, some, suggest
from ddp_suite.models.huggingface import origin_of

Group = dict[str, Any]
Named = dict[str, nn.Parameter]
_RULE_KEYS = ("match", "name", "lr_scale")


@dataclass(frozen=True)
class OptimizerFactory:
    make: Callable[..., Optimizer]
    """From parameters to an optimizer. A `partial` shows its class and arguments, which allows fusing."""
    decay_norms_and_biases: bool = True
    lr_reference_batch: PositiveInt | None = None
    """If set, the rate is scaled by the global batch over this."""
    groups: list[Group] = field(default_factory=list)
    """Rules: a glob on parameter names under `match`, and what differs for those parameters."""
    layer_decay: Annotated[float, Field(gt=0, le=1)] | None = None
    """The head has the whole rate, and each layer before it this share of the next one's."""

    def __post_init__(self) -> None:
        for rule in self.groups:
            if not isinstance(rule.get("match"), str):
                raise UserError(f"optimizer.groups needs a `match`, such as 'fc.*', in {rule}.")
            for key in ("lr", "lr_scale", "weight_decay"):
                if type(value := rule.get(key, 0)) not in (int, float) or not value >= 0:
                    raise UserError(f"optimizer.groups has {key}={value!r}. Expected: a number, at least 0.")

    @property
    def dampens(self) -> bool:
        given = self.make.keywords if isinstance(self.make, partial) else {}
        return any(settings.get("dampening") for settings in (given, *self.groups))

    def build(
        self,
        model: nn.Module,
        task: nn.Module,
        batch_size: int,
        fused: bool,
        undecayed: Collection[str] | None = None,
    ) -> Optimizer:
        undecayed = undecayed_names(model) if undecayed is None else undecayed
        own = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        others = task_parameters(model, task)
        rules = self._rules(own | others)
        groups = self._groups(own, rules, undecayed)
        groups = self._by_layer(groups, model) if self.layer_decay else groups
        is_plain = self.decay_norms_and_biases and not (self.groups or self.layer_decay)
        optimizer = self._make(list(own.values()) if is_plain else groups, fused)
        held = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        if not held <= {*model.parameters(), *task.parameters()}:
            raise UserError(
                "The optimizer holds parameters that would never train. Make it from the list that it is "
                "given: those belong to the copy of the model that trains, in the same order."
            )
        # The task's come last, so that the model's have the same places with or without them.
        for group in self._groups({name: p for name, p in others.items() if p not in held}, rules):
            if group["params"]:
                optimizer.add_param_group(group)
        known = [*_RULE_KEYS, *optimizer.defaults]
        if unknown := [key for rule in self.groups for key in rule if key not in known]:
            raise UserError(
                f"There is no setting {unknown[0]} in optimizer.groups. {suggest(unknown[0], known)}"
            )
        for group in optimizer.param_groups:
            group["lr"] *= group.pop("_lr_scale", 1)
            if self.lr_reference_batch:
                group["lr"] *= batch_size / self.lr_reference_batch
        return optimizer

    def _make(self, parameters: list[nn.Parameter] | list[Group], fused: bool) -> Optimizer:
        given = self.make.keywords if isinstance(self.make, partial) else {}
        fuses = (
            fused
            and "fused" in inspect.signature(self.make).parameters
            and not {"fused", "foreach"} & set(given)
        )
        try:
            return self.make(parameters, fused=True) if fuses else self.make(parameters)
        except ValueError as error:
            raise UserError(f"optimizer: {error}.") from error

    def _rules(self, named: Named) -> dict[str, int]:
        """The number of the first rule that matches, for each parameter that one does."""
        chosen: dict[str, int] = {}
        for number, rule in enumerate(self.groups):
            if not (matched := [name for name in named if fnmatchcase(name, rule["match"])]):
                known = dict.fromkeys(re.sub(r"\..*", ".*", name) for name in named)
                raise UserError(
                    f"optimizer.groups: {rule['match']!r} matches no parameter that trains. "
                    f"Their names are like {some(known, 12)}."
                )
            if set(matched) <= set(chosen):
                raise UserError(
                    f"optimizer.groups: earlier patterns take all that {rule['match']!r} matches."
                )
            chosen = dict.fromkeys(matched, number) | chosen
        return chosen

    def _groups(self, named: Named, rules: dict[str, int], undecayed: Collection[str] = ()) -> list[Group]:
        """First the parameters that no rule matches, whose rate is the one logged as `lr`."""
        groups: list[Group] = []
        decayed = {
            parameter for name, parameter in named.items() if parameter.dim() > 1 and name not in undecayed
        }
        for number, settings in [(None, {"name": ""}), *enumerate(self._settings())]:
            parameters = [parameter for name, parameter in named.items() if rules.get(name) == number]
            if self.decay_norms_and_biases:
                groups.append(settings | {"params": parameters})
            else:
                groups.append(settings | {"params": [p for p in parameters if p in decayed]})
                groups.append(
                    settings | {"params": [p for p in parameters if p not in decayed], "weight_decay": 0.0}
                )
        return [group for group in groups if group["params"] or not self.groups]

    def _by_layer(self, groups: list[Group], model: nn.Module) -> list[Group]:
        """Each group's part that is nearest to the output comes first, and keeps its name."""
        above = layers_above(model)
        parts = []
        depths = {parameter: above.get(name, 0) for name, parameter in model.named_parameters()}
        for group in groups:
            for place, depth in enumerate(sorted({depths[parameter] for parameter in group["params"]})):
                scale = group.get("_lr_scale", 1) * (self.layer_decay or 1) ** depth
                own = [parameter for parameter in group["params"] if depths[parameter] == depth]
                parts.append(
                    group | {"params": own, "_lr_scale": scale, "name": "" if place else group["name"]}
                )
        return parts

    def _settings(self) -> list[Group]:
        """Each rule's, under a name that no other has."""
        found: dict[str, Group] = {}
        for number, rule in enumerate(self.groups, 1):
            name = "_".join(re.findall(r"\w+", str(rule.get("name") or rule["match"])))
            name = name if name and name not in found else f"{name}{number}"
            own = {key: value for key, value in rule.items() if key not in _RULE_KEYS}
            found[name] = own | {"name": name, "_lr_scale": rule.get("lr_scale", 1)}
        return list(found.values())


def undecayed_names(model: nn.Module) -> list[str]:
    """What a model of timm's treats like its norms and biases, such as position embeddings."""
    listed = getattr(model, "no_weight_decay", None)
    return sorted(listed()) if callable(listed) else []


def task_parameters(model: nn.Module, task: nn.Module, frozen_too: bool = False) -> Named:
    """Those that are not the model's, named `loss.NAME` or `task.NAME`."""
    shared = set(model.parameters())
    return {
        name if name.startswith("loss.") else f"task.{name}": parameter
        for name, parameter in task.named_parameters()
        if (parameter.requires_grad or frozen_too) and parameter not in shared
    }


def start_momentum_at_zero(optimizer: Optimizer) -> None:
    """Fused SGD sets it in its first step, which loss scaling may skip, and some parameters may miss.

    Zeros give the same first step, unless it is dampened.
    """
    if isinstance(optimizer, torch.optim.SGD) and optimizer.defaults["fused"]:
        for group in (
            group for group in optimizer.param_groups if group["momentum"] and not group["dampening"]
        ):
            for parameter in group["params"]:
                if optimizer.state[parameter].get("momentum_buffer") is None:
                    optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


def learning_rates(optimizer: Optimizer) -> dict[str, float]:
    """`lr` is the first group's. Each group that stands apart is `lr_NAME` as well."""
    rates = {"lr": float(optimizer.param_groups[0]["lr"])}
    for number, group in enumerate(optimizer.param_groups):
        if name := group.get("name", f"group{number}" if number else ""):
            rates[f"lr_{name}"] = float(group["lr"])
    return rates


def group_steps(optimizer: Optimizer) -> dict[int, Any]:
    """LAMB counts its steps in its groups, where other optimizers keep only settings."""
    return {number: group["step"] for number, group in enumerate(optimizer.param_groups) if "step" in group}


def load_optimizer_state(
    optimizer: Optimizer, state: dict[int, dict[str, Any]], steps: dict[int, Any]
) -> None:
    """Not the groups' settings: rates and the choice of kernel belong to this launch."""
    for number, group in enumerate(optimizer.param_groups):
        group.update({"step": copy.copy(steps[number])} if number in steps else {})
    count = sum(len(group["params"]) for group in optimizer.param_groups)
    held = {number: values for number, values in state.items() if number < count}
    optimizer.load_state_dict({"state": held, "param_groups": optimizer.state_dict()["param_groups"]})
    for parameter, own in optimizer.state.items():
        for name, value in own.items():
            # Fused kernels walk raw memory, so state must be laid out as its parameter is.
            if isinstance(value, Tensor) and value.dim() and value.shape == parameter.shape:
                own[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def layers_above(model: nn.Module) -> dict[str, int]:
    """By parameter, how many layers lie between its own and the output. A block counts as one layer."""
    if hasattr(model, "group_matcher"):  # timm's models know their own.
        matcher = model.group_matcher(coarse=False)  # type: ignore[operator]
        layers: dict[str, int] = import_extra("timm.models", "timm").group_parameters(
            model, matcher, reverse=True
        )
    else:
        layers = dict.fromkeys(dict(model.named_parameters(recurse=False)), 0)
        number = -1
        for prefix, block in _blocks(model, "", opens_all=bool(origin_of(model))):
            own = dict(block.named_parameters(prefix))
            number += any(parameter.dim() > 1 for parameter in own.values())  # A norm joins the layer before.
            layers |= dict.fromkeys(own, max(number, 0))
    last = max(layers.values(), default=0)
    return {name: last - layer for name, layer in layers.items()}


def _blocks(model: nn.Module, prefix: str, opens_all: bool) -> Iterator[tuple[str, nn.Module]]:
    """Its parts in the order of their definition, with containers opened. transformers nests them deeply."""
    for name, part in model.named_children():
        is_container = isinstance(part, nn.Sequential | nn.ModuleList | nn.ModuleDict)
        holds_one = any(
            isinstance(inner, nn.Sequential | nn.ModuleList) and len(inner) > 2 for inner in part.children()
        )
        holds_list = opens_all and any(isinstance(inner, nn.ModuleList) for inner in part.modules())
        if is_container or holds_list or (holds_one and not prefix):
            yield from _blocks(part, f"{prefix}{name}.", opens_all)
        else:
            yield prefix + name, part
