"""A model's head, which makes the logits, and the features that it makes them of."""

import copy
import threading
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ddp_suite.errors import UserError
from ddp_suite.models.freezing import keep_running_statistics
from ddp_suite.models.outputs import logits_of


def heads(model: nn.Module) -> list[nn.Module]:
    """Two, if the model is distilled. Where no library tells, it is the last layer."""
    named = model.get_classifier() if hasattr(model, "get_classifier") else None  # type: ignore[operator]
    found = [head for head in (named if isinstance(named, tuple) else [named]) if isinstance(head, nn.Module)]
    return found or _heads_of_transformers(model) or _last_layer(model)


def _heads_of_transformers(model: Any) -> list[nn.Module]:
    """Its parts beside the backbone that end in an output for each label."""
    if not hasattr(model, "base_model_prefix"):
        return []
    return [
        part
        for part in model.children()
        if part is not model.base_model
        if [getattr(last, "out_features", None) for last in _last_layer(part)] == [model.config.num_labels]
    ]


def last_layers(model: nn.Module) -> list[nn.Module]:
    """Of each head."""
    return [last for head in heads(model) for last in _last_layer(head)]


def _last_layer(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if list(module.parameters(recurse=False))][-1:]


def keys_of(model: nn.Module, parts: list[nn.Module]) -> list[str]:
    own = {id(parameter) for part in parts for parameter in part.parameters()}
    return [name for name, parameter in model.named_parameters() if id(parameter) in own]


def freeze_all_but_head(model: nn.Module) -> nn.Module:
    """Running statistics are frozen too."""
    head = keys_of(model, heads(model))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name in head)
    keep_running_statistics(model)
    return model


def trains_more_than_head(model: nn.Module) -> bool:
    head = keys_of(model, heads(model))
    return any(parameter.requires_grad for name, parameter in model.named_parameters() if name not in head)


class NoLinearHead(UserError):
    pass


@dataclass(frozen=True)
class LinearHead:
    """Logits from features. It stands for all of a model's last layers, whose outputs are averaged."""

    weight: Tensor
    """Classes x features."""
    bias: Tensor | None

    def __call__(self, features: Tensor) -> Tensor:
        return nn.functional.linear(features, self.weight, self.bias)

    @classmethod
    def of(cls, model: nn.Module) -> "LinearHead":
        layers = _linear_layers(model)
        weight = torch.cat([layer.weight.detach().flatten(1) for layer in layers], dim=1) / len(layers)
        biases = [layer.bias.detach() for layer in layers if layer.bias is not None]
        return cls(weight, torch.stack(biases).mean(dim=0) if biases else None)

    def to(self, device: torch.device | str) -> "LinearHead":
        return LinearHead(self.weight.to(device), None if self.bias is None else self.bias.to(device))

    def scaled(self, factor: float) -> "LinearHead":
        return LinearHead(self.weight * factor, None if self.bias is None else self.bias * factor)

    @torch.no_grad()
    def put_into(self, model: nn.Module) -> None:
        layers = _linear_layers(model)
        parts = self.weight.split([layer.weight[0].numel() for layer in layers], dim=1)
        for layer, part in zip(layers, parts, strict=True):
            layer.weight.copy_(part.reshape(layer.weight.shape) * len(layers))
            if layer.bias is not None and self.bias is not None:
                layer.bias.copy_(self.bias)


def _linear_layers(model: nn.Module) -> list[nn.Linear | nn.Conv2d]:
    layers = last_layers(model)
    linear = [layer for layer in layers if isinstance(layer, nn.Linear | nn.Conv2d)]
    if not linear or linear != layers:
        raise NoLinearHead("the model's last layer is not a linear one")
    return linear


class Backbone(nn.Module):
    """Gives what the model's last layers are given. Several threads may call it at once."""

    def __init__(self, model: nn.Module) -> None:
        """It takes the model over."""
        super().__init__()
        self.model = model.eval().requires_grad_(False)
        self._layers = _linear_layers(model)
        self._inputs: dict[tuple[int, nn.Module], Tensor] = {}
        for layer in self._layers:
            layer.register_forward_pre_hook(self._keep)

    def _keep(self, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self._inputs[threading.get_ident(), layer] = inputs[0]

    def forward(self, images: Tensor) -> Tensor:
        return self.with_output(images)[0]

    def with_output(self, images: Tensor) -> tuple[Tensor, object]:
        output = self.model(images)
        found = [self._inputs.pop((threading.get_ident(), layer), None) for layer in self._layers]
        parts = [part.flatten(1) for part in found if part is not None]
        if [part.shape for part in parts] != [(len(images), each.weight[0].numel()) for each in self._layers]:
            raise NoLinearHead("the model's last layer is not given one vector for each image")
        return torch.cat(parts, dim=1).float(), output


@torch.no_grad()
def trial_features(model: nn.Module, images: Tensor, class_count: int) -> Tensor:
    """Refuses a model whose logits are not what its last layer gives. That is tried with a random one."""
    model = copy.deepcopy(model).cpu()
    own = LinearHead.of(model)
    weight = torch.randn(own.weight.shape, generator=torch.Generator().manual_seed(0))
    head = LinearHead(weight, own.bias)
    head.put_into(model)
    features, output = Backbone(model).with_output(images)
    expected = head(features)
    logits = logits_of(output, class_count)
    if logits.shape != expected.shape or (logits - expected).abs().max() > 1e-3 * expected.abs().max():
        raise NoLinearHead("the model's logits are not what its last layer gives")
    return features
