"""What of a model trains: all of it, its head alone, or low-rank updates of its linear layers."""

import statistics
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, ClassVar

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import nn

from ddp_suite.errors import UserError, import_extra, some
from ddp_suite.models.heads import freeze_all_but_head, heads, last_layers, trains_more_than_head
from ddp_suite.training.checkpoint import Weights

_ADAPTER = "default"
_RATE_OF_NEW_WEIGHTS = 1e-3
_RATE_OVER_SIZE = 1 / 750  # docs/measurements.md has the runs that chose both.


@dataclass
class Adaptation:
    probe_first: bool = False
    """Whether the head is solved on the backbone's features before the first step."""
    penalty: PositiveFloat | None = None
    """The probe's. By default it is chosen on val."""
    keep_statistics: bool = False
    """Whether the BatchNorm layers of pretrained or given weights keep their running statistics."""

    takes_steps: ClassVar[bool] = True

    @property
    def probes(self) -> bool:
        return self.probe_first or not self.takes_steps

    def prepare(self, model: nn.Module) -> None:
        """In place, once the model has its starting weights."""

    def adds(self, key: str) -> bool:
        """Whether a weight of the prepared model is one that the plain one lacks."""
        return False

    def plain(self, model: nn.Module) -> nn.Module:
        """Undoes in place what `prepare` has added to its layers."""
        return model

    def merged(self, weights: Weights) -> Weights:
        """The prepared model's, for the plain one. Those are scored and saved."""
        return weights

    def trainable_count(self, model: nn.Module) -> int:
        return sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)

    def adam_rate(self, model: nn.Module, is_trained: bool) -> float:
        """For `optimizer.lr=auto`. Adam moves each weight by about the rate, however large the weight is.

        Families differ fifteen-fold in that size, and a rate that suits a ResNet ruins DINOv2.
        """
        if not (is_trained and trains_more_than_head(model)):
            return _RATE_OF_NEW_WEIGHTS
        matrices = (own.detach() for own in model.parameters() if own.dim() in (2, 4) and own.requires_grad)
        size = statistics.median([own.square().mean().item() ** 0.5 for own in matrices] or [0])
        return float(f"{size * _RATE_OVER_SIZE:.0e}") or _RATE_OF_NEW_WEIGHTS


@dataclass
class Full(Adaptation):
    """All that is not frozen."""


@dataclass
class Probe(Adaptation):
    """The last layer, which is solved and takes no steps."""

    takes_steps = False

    def trainable_count(self, model: nn.Module) -> int:
        return sum(parameter.numel() for layer in last_layers(model) for parameter in layer.parameters())


@dataclass
class Lora(Adaptation):
    """The head, and an update of low rank beside each linear layer (Hu et al. 2021)."""

    rank: PositiveInt = 8
    alpha: PositiveFloat = 16
    """The update is scaled by this over the rank."""
    targets: list[str] | None = None
    """Globs on the names of linear layers. By default all but the head's."""

    def prepare(self, model: nn.Module) -> None:
        peft = import_extra("peft", "transformers")
        names = self._target_names(model)
        freeze_all_but_head(model)
        config = peft.LoraConfig(r=self.rank, lora_alpha=self.alpha, target_modules=names)
        peft.inject_adapter_in_model(config, model, _ADAPTER)
        for head in heads(model):
            head.requires_grad_()
        for part in model.modules():
            # Or timm's BEiT and EVA read the layer's weight, and skip the layer.
            if hasattr(part, "qkv_bias_separate"):
                vars(part)["qkv_bias_separate"] = True

    def _target_names(self, model: nn.Module) -> list[str]:
        of_head = {layer for head in heads(model) for layer in head.modules()}
        # Not a subclass: attention reads its output layer's weights without calling it.
        linear = {
            name: layer
            for name, layer in model.named_modules()
            if type(layer) is nn.Linear and layer not in of_head
        }
        if not linear:
            raise UserError(
                "adapt=lora is for models with linear layers, such as transformers. This one has none "
                "beside its head. Use adapt=full."
            )
        if not any(layer.weight.requires_grad for layer in linear.values()):
            raise UserError("adapt=lora freezes the backbone itself. Leave model.freeze out.")
        for pattern in self.targets or ():
            if not any(fnmatchcase(name, pattern) for name in linear):
                raise UserError(f"adapt.targets: {pattern!r} matches no linear layer: {some(linear, 8)}.")
        return [name for name in linear if any(fnmatchcase(name, each) for each in self.targets or ["*"])]

    def adds(self, key: str) -> bool:
        return ".lora_" in key

    def plain(self, model: nn.Module) -> nn.Module:
        layers: list[tuple[str, Any]] = list(model.named_modules())
        for name, layer in layers:
            if hasattr(layer, "lora_A"):
                model.set_submodule(name, layer.get_base_layer())
        return model

    @torch.no_grad()
    def merged(self, weights: Weights) -> Weights:
        """From weights and not by peft's merge, since they may be an average that no model holds."""
        plain = {key.replace(".base_layer.", "."): own for key, own in weights.items() if not self.adds(key)}
        for layer in (
            key.removesuffix(".base_layer.weight") for key in weights if ".base_layer.weight" in key
        ):
            down, up = (weights[f"{layer}.lora_{part}.{_ADAPTER}.weight"] for part in "AB")
            plain[f"{layer}.weight"] = plain[f"{layer}.weight"].addmm(up, down, alpha=self.alpha / self.rank)
        return plain

    def adam_rate(self, model: nn.Module, is_trained: bool) -> float:
        return _RATE_OF_NEW_WEIGHTS
