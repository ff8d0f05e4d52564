"""Making any torch optimizer for a model."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.optim import Optimizer

from ddp_suite.errors import UserError


@dataclass(frozen=True)
class OptimizerRecipe:
    target: Callable[..., Optimizer]
    arguments: dict[str, Any]
    decay_norms_and_biases: bool = True
    lr_reference_batch: PositiveInt | None = None
    """If set, the rate is scaled by the global batch over this."""

    @classmethod
    def of(cls, make: Callable[..., Optimizer]) -> "OptimizerRecipe":
        """A `partial` is taken apart, so that its class and its arguments can be seen."""
        return cls(make.func, make.keywords) if isinstance(make, partial) and not make.args else cls(make, {})

    def build(self, model: nn.Module, batch_size: int, fused: bool) -> Optimizer:
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        groups = parameters if self.decay_norms_and_biases else _with_decay_on_matrices(parameters)
        takes_fused = "fused" in inspect.signature(self.target).parameters
        arguments = {"fused": True} if fused and takes_fused and "foreach" not in self.arguments else {}
        try:
            optimizer = self.target(groups, **arguments | self.arguments)
        except ValueError as error:
            raise UserError(f"optimizer: {error}.") from error
        held = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        if not held <= set(model.parameters()):
            raise UserError(
                "The optimizer holds parameters that would never train. Make it from the list that it is "
                "given: those belong to the copy of the model that trains, in the same order."
            )
        if self.lr_reference_batch:
            for group in optimizer.param_groups:
                group["lr"] *= batch_size / self.lr_reference_batch
        return optimizer


def _with_decay_on_matrices(parameters: list[nn.Parameter]) -> list[dict[str, Any]]:
    return [
        {"params": [parameter for parameter in parameters if parameter.dim() > 1]},
        {"params": [parameter for parameter in parameters if parameter.dim() <= 1], "weight_decay": 0.0},
    ]


def load_optimizer_state(optimizer: Optimizer, state: dict[int, dict[str, Any]]) -> None:
    """Only the per-parameter state: rates and the choice of kernel belong to this launch."""
    optimizer.load_state_dict({"state": state, "param_groups": optimizer.state_dict()["param_groups"]})
    for parameter, own in optimizer.state.items():
        for name, value in own.items():
            # Fused kernels walk raw memory, so state must be laid out as its parameter is.
            if isinstance(value, Tensor) and value.dim() and value.shape == parameter.shape:
                own[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
