"""A copy of a model for scoring, in which each BatchNorm is part of the convolution before it."""

import copy
from collections import Counter
from functools import cached_property

import torch
from torch import Tensor, fx, nn
from torch.nn.utils import fuse_conv_bn_weights

from ddp_suite.backends.cpu_tuning import MatmulConv2d


def fold_batch_norms(model: nn.Module) -> nn.Module:
    """`model` is in evaluation mode, and stays as it is. The copy does not follow later changes to it."""
    if not (pairs := _pairs(model)):
        return model
    model = _sharing_weights(model)
    for first, second in pairs:
        _fold(model.get_submodule(first), model.get_submodule(second))
    return model


def _fold(convolution: nn.Module, norm: nn.Module) -> None:
    assert isinstance(convolution, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d)
    assert norm.running_mean is not None and norm.running_var is not None
    convolution.weight, convolution.bias = fuse_conv_bn_weights(
        convolution.weight,
        convolution.bias,
        norm.running_mean,
        norm.running_var,
        norm.eps,
        norm.weight,
        norm.bias,
    )
    norm.__class__ = _FoldedNorm
    if type(convolution) is MatmulConv2d:
        convolution.__class__ = _FoldedConv2d


class _FoldedConv2d(MatmulConv2d):
    """Its weights never change, so each matrix is laid out and cast once, and not for every batch."""

    @cached_property
    def _matrices(self) -> dict[object, Tensor]:
        return {}

    def matrix(self, size: tuple[int, int] | None = None) -> Tensor:
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else self.weight.dtype
        if (size, dtype) not in self._matrices:
            self._matrices[size, dtype] = super().matrix(size).to(dtype)
        return self._matrices[size, dtype]


class _FoldedNorm(nn.BatchNorm2d):
    """It keeps its attributes, which the model's code may read."""

    def forward(self, input: Tensor) -> Tensor:
        return input


def _pairs(model: nn.Module) -> list[tuple[str, str]]:
    """The names of each convolution and norm that nothing but each other uses, as the model's graph shows."""
    layers = dict(model.named_modules())
    norms = {name for name, layer in layers.items() if _has_fixed_statistics(layer)}
    if not norms or any(layer._forward_hooks or layer._forward_pre_hooks for layer in layers.values()):
        return []
    try:
        # A forward may store what it is given, so a copy is traced. The wrapper leaves its options unset.
        nodes = _Tracer().trace(nn.Sequential(_sharing_weights(model))).nodes
    except Exception:  # Its code depends on the tensors' values or shapes, and can fail in any way.
        return []
    calls = {node: str(node.target).partition(".")[2] for node in nodes if node.op == "call_module"}
    uses = Counter(calls.values())
    uses.update(
        str(node.target).partition(".")[2].rpartition(".")[0] for node in nodes if node.op == "get_attr"
    )
    return [
        (name, calls[user])
        for node, name in calls.items()
        if type(layers[name]) in (nn.Conv2d, MatmulConv2d) and uses[name] == len(node.users) == 1
        for user in node.users
        if calls.get(user) in norms and uses[calls[user]] == 1
    ]


def _has_fixed_statistics(layer: nn.Module) -> bool:
    """A subclass, such as timm's with an activation, does more than normalise."""
    return type(layer) is nn.BatchNorm2d and not layer.training and layer.running_mean is not None


class _Tracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return isinstance(m, MatmulConv2d) or super().is_leaf_module(m, module_qualified_name)


def _sharing_weights(model: nn.Module) -> nn.Module:
    return copy.deepcopy(model, {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())})
