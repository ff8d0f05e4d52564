"""`backend.checkpoint_activations`: a block keeps only its input, and runs again in the backward pass."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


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
        runs = _runs(model)
        model.forward = partial(_in_runs, runs)  # type: ignore[method-assign]
        count += sum(len(run) > 1 for run in runs)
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


def _in_runs(runs: list[list[nn.Module]], values: Any) -> Any:
    for run in runs:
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
    if torch.compiler.is_compiling():  # A compiled graph changes each buffer once, and takes no context.
        return checkpoint(partial(forward, **keywords), *inputs, use_reentrant=False)
    before = _State(modules)
    return checkpoint(
        partial(forward, **keywords),
        *inputs,
        use_reentrant=False,
        context_fn=lambda: (nullcontext(), before.restored()),
    )


class _State:
    """What a pass reads and changes, besides torch's generators: buffers, and the other generators."""

    def __init__(self, modules: Sequence[nn.Module], copies: bool = True) -> None:
        self._modules = modules
        self._buffers = [
            (owner, name, buffer.clone() if copies else buffer)
            for module in modules
            for owner in module.modules()
            for name, buffer in owner.named_buffers(recurse=False)
        ]
        self._random = random.getstate()
        self._numpy = np.random.get_state()

    @contextmanager
    def restored(self) -> Iterator[None]:
        """So that the second pass gives the first one's values, and BatchNorm counts the batch once."""
        now = _State(self._modules, copies=False)
        self._apply()
        try:
            yield
        finally:
            now._apply()

    def _apply(self) -> None:
        for owner, name, buffer in self._buffers:
            setattr(owner, name, buffer)
        random.setstate(self._random)
        np.random.set_state(self._numpy)
