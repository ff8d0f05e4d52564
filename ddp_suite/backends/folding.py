"""A copy of a model for scoring, in which each BatchNorm is part of the convolution before it."""

import copy
from contextlib import ExitStack
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

from ddp_suite.backends.cpu_tuning import MatmulConv2d

_TOLERANCE = 1e-3  # Rounding moves the outputs of a deep model by about a hundredth of this.


@torch.no_grad()
def fold_batch_norms(model: nn.Module, example: Tensor) -> nn.Module:
    """The copy, if it gives the model's outputs for the example, and else the model itself.

    `model` is in evaluation mode, and stays as it is. The copy does not follow later changes to it.
    """
    if not any(map(_has_fixed_statistics, model.modules())):
        return model
    try:
        tensors = (*model.parameters(), *model.buffers())
        folded = copy.deepcopy(model, {id(tensor): tensor for tensor in tensors})
        expected, pairs = _output_and_pairs(folded, example)
        for convolution, norm in pairs:
            _fold(convolution, norm)
        torch.testing.assert_close(folded(example), expected, rtol=_TOLERANCE, atol=_TOLERANCE)
    except Exception:  # The model's own code uses these layers in some other way, and can fail in any.
        return model
    return folded


def _output_and_pairs(model: nn.Module, example: Tensor) -> tuple[object, list[tuple[nn.Module, nn.Module]]]:
    """The pairs are each convolution and the norm that is handed its output, unchanged."""
    makers: dict[Tensor, tuple[nn.Module, int]] = {}
    feeders: dict[nn.Module, nn.Module | None] = {}

    def note_output(convolution: nn.Module, inputs: object, output: Tensor) -> None:
        makers[output] = convolution, output._version  # An operation in place raises the version.

    def note_input(norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        convolution, version = makers.pop(inputs[0], (None, None))
        feeders[norm] = convolution if version == inputs[0]._version else None

    with ExitStack() as hooks:
        for layer in model.modules():
            if type(layer) in (nn.Conv2d, MatmulConv2d) and not layer._forward_hooks:
                hooks.enter_context(layer.register_forward_hook(note_output))
            elif _has_fixed_statistics(layer):
                hooks.enter_context(layer.register_forward_pre_hook(note_input))
        output = model(example)
    return output, [(convolution, norm) for norm, convolution in feeders.items() if convolution]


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


def _has_fixed_statistics(layer: nn.Module) -> bool:
    """A subclass, such as timm's with an activation, does more than normalise."""
    return type(layer) is nn.BatchNorm2d and not layer.training and layer.running_mean is not None
