"""`backend.checkpoint_activations`: a block keeps only its input, and runs again in the backward pass."""

import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
# torch 2.8's graph changes a checkpointed block's buffers twice. The versions between are untried.
_COMPILES_BLOCKS = torch.__version__ >= "2.14"


def checkpoint_blocks(model: nn.Module) -> int:
    """Returns how many it found. The state dict stays as it is.

    A block is a module of several layers in a container, or a run of a Sequential's plain layers.
    """
    parts = [part for part in model.children() if not _is_layer(part)]
    blocks = [part for part in parts if isinstance(model, _CONTAINERS) and _is_block(part)]
    for block in blocks:
        block.forward = partial(_checkpointed, block.forward, [block])
    count = len(blocks) + sum(checkpoint_blocks(part) for part in parts if part not in blocks)
    if isinstance(model, nn.Sequential) and type(model).forward is nn.Sequential.forward:
        model.forward = partial(_in_runs, model)  # type: ignore[method-assign]
        count += sum(len(run) > 1 for run in _runs(model))
    return count


def _is_layer(module: nn.Module) -> bool:
    return next(module.children(), None) is None


def _is_block(module: nn.Module) -> bool:
    """Not a stage, which holds several blocks of one kind."""
    for container in (part for part in module.modules() if isinstance(part, _CONTAINERS)):
        kinds = [type(part) for part in container.children() if not _is_layer(part)]
        if any(kinds.count(kind) > 1 and kind is not nn.Sequential for kind in kinds):
            return False
    return not isinstance(module, _CONTAINERS)


def _runs(layers: nn.Sequential) -> list[list[nn.Module]]:
    """Each begins with a product, which leaves its input as it is. A ReLU may not."""
    runs: list[list[nn.Module]] = []
    for layer in layers:
        is_open = bool(runs) and _is_product(runs[-1][0])
        if is_open and _is_layer(layer) and not _is_product(layer):
            runs[-1].append(layer)
        else:
            runs.append([layer])
    return runs


def _is_product(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Conv2d | nn.Linear)


def _in_runs(layers: nn.Sequential, values: Any) -> Any:
    for run in _runs(layers):  # Anew, since a callback may have replaced a layer.
        values = _checkpointed(partial(_in_turn, run), run, values) if len(run) > 1 else run[0](values)
    return values


def _in_turn(layers: list[nn.Module], values: Any) -> Any:
    for layer in layers:
        values = layer(values)
    return values


def _checkpointed(
    forward: Callable[..., Any], modules: Sequence[nn.Module], /, *inputs: Any, **keywords: Any
) -> Any:
    if not torch.is_grad_enabled():
        return forward(*inputs, **keywords)
    return checkpoint(_Repeatable(forward, modules, keywords).run, *inputs, use_reentrant=False)


class _Repeatable:
    """A call whose repeats find all as the first did, and leave no trace, so BatchNorm counts a batch once.

    torch sees to its own generators.
    """

    def __init__(
        self, forward: Callable[..., Any], modules: Sequence[nn.Module], keywords: dict[str, Any]
    ) -> None:
        self._forward = forward
        self._modules = [inner for module in modules for inner in module.modules()]
        self._keywords = keywords
        self._first: tuple[_State, list[Any], dict[str, Any]] | None = None

    def run(self, *inputs: Any) -> Any:
        # Asked here and not by the caller, since after a graph break torch runs the whole block uncompiled.
        if torch.compiler.is_compiling():  # A compiled graph changes each buffer once, by itself.
            if not _COMPILES_BLOCKS:
                torch._dynamo.graph_break()
            return self._forward(*inputs, **self._keywords)
        if not self._first:
            # Tensors are left to torch. A list may grow afterwards, as DenseNet's features do.
            lists = [_copied(value) if isinstance(value, list | dict) else None for value in inputs]
            self._first = _State.of(self._modules).copy(), lists, _copied_values(self._keywords)
            return self._forward(*inputs, **self._keywords)
        state, lists, keywords = self._first
        given = [value if then is None else _copied(then) for value, then in zip(inputs, lists, strict=True)]
        now = _State.of(self._modules)
        state.copy().apply(self._modules)
        try:
            return self._forward(*given, **_copied_values(keywords))
        finally:
            now.apply(self._modules)


class _State(NamedTuple):
    """Each module's mode, weights, hooks and buffers, and Python's and NumPy's generators."""

    attributes: list[dict[str, Any]]
    buffers: list[dict[str, Tensor]]
    python: Any
    numpy: Any

    @classmethod
    def of(cls, modules: list[nn.Module]) -> "_State":
        attributes = [dict(vars(module)) for module in modules]
        buffers = [dict(module.named_buffers(recurse=False)) for module in modules]
        return cls(attributes, buffers, random.getstate(), np.random.get_state())

    def copy(self) -> "_State":
        buffers = [{name: buffer.clone() for name, buffer in own.items()} for own in self.buffers]
        return self._replace(attributes=list(map(_copied_values, self.attributes)), buffers=buffers)

    def apply(self, modules: list[nn.Module]) -> None:
        for module, attributes, buffers in zip(modules, self.attributes, self.buffers, strict=True):
            vars(module).update(attributes)
            for name, buffer in buffers.items():
                setattr(module, name, buffer)
        random.setstate(self.python)
        np.random.set_state(self.numpy)


def _copied(value: Any) -> Any:
    return value.copy() if isinstance(value, list | dict) else value


def _copied_values(values: dict[str, Any]) -> dict[str, Any]:
    return {name: _copied(value) for name, value in values.items()}
