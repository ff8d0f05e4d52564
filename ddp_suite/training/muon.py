"""Muon (Jordan et al. 2024), in fp32.

torch's and timm's orthogonalise in bf16, which on a CPU without it takes longer than the rest of a step.
"""

import math
from collections.abc import Callable
from typing import Annotated, Any

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

_QUINTIC = (3.4445, -4.775, 2.0315)  # Steep at zero. It leaves singular values between about 0.7 and 1.2.
_STEPS_AT_ONCE = 3  # Each step on a Gram matrix multiplies its rounding errors by 12.
_ADAMW_RMS = 0.2  # Of a typical update. Matching it lets one rate serve both kinds of parameter.
_BETAS = (0.9, 0.95)
_EPSILON = 1e-8


class Muon(Optimizer):
    """Matrices and kernels follow their momentum, orthogonalised. Biases and norms get AdamW.

    With `kernel_rms`, convolutions are scaled to that root mean square before each step, in place of weight
    decay. That is for a model where a norm follows each of them, by the batch's own statistics.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: NonNegativeFloat = 0.01,
        momentum: Annotated[float, Field(ge=0, lt=1)] = 0.95,
        nesterov: bool = True,
        weight_decay: NonNegativeFloat = 0.05,
        ns_steps: PositiveInt = 5,
        kernel_rms: PositiveFloat | None = None,
    ) -> None:
        usual = {"lr": lr, "momentum": momentum, "nesterov": nesterov, "weight_decay": weight_decay}
        super().__init__(params, usual | {"ns_steps": ns_steps, "kernel_rms": kernel_rms})

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                is_matrix = weight.dim() > 1 and min(len(weight), weight[0].numel()) > 1
                if group["kernel_rms"] and group["lr"] and is_matrix and weight.dim() == 4:
                    weight.mul_(group["kernel_rms"] / weight.square().mean().sqrt().clamp(min=_EPSILON))
                else:
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                state = self.state[weight]
                update = _muon(weight.grad, state, group) if is_matrix else _adam(weight.grad, state)
                weight.sub_(update, alpha=group["lr"])
        return loss


def _muon(gradient: Tensor, state: dict[str, Any], group: dict[str, Any]) -> Tensor:
    if not state:
        state["momentum_buffer"] = torch.zeros_like(gradient)
    mean = state["momentum_buffer"].lerp_(gradient, 1 - group["momentum"])
    direction = gradient.lerp(mean, group["momentum"]) if group["nesterov"] else mean
    rows = direction.movedim(1, -1)  # With channels last, a kernel flattens without a copy.
    matrix = rows.flatten(1).to(torch.promote_types(rows.dtype, torch.float32))
    update = _orthogonalised(matrix, group["ns_steps"]).mul_(_ADAMW_RMS * math.sqrt(max(matrix.shape)))
    return update.reshape(rows.shape).movedim(-1, 1)


def _orthogonalised(matrix: Tensor, steps: int) -> Tensor:
    """Newton-Schulz iterations, which move every singular value towards 1."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalised(matrix.T, steps).T
    matrix = matrix / torch.linalg.vector_norm(matrix).clamp(min=_EPSILON)
    for done in range(0, steps, _STEPS_AT_ONCE):
        matrix = _combined_steps(matrix @ matrix.T, min(steps - done, _STEPS_AT_ONCE)) @ matrix
    return matrix


def _combined_steps(gram: Tensor, steps: int) -> Tensor:
    """What these steps multiply the matrix by. A kernel's Gram matrix is a ninth of its size."""
    first, third, fifth = _QUINTIC
    factor = torch.addmm(gram, gram, gram, beta=third, alpha=fifth)
    factor.diagonal().add_(first)
    return factor if steps == 1 else _combined_steps(factor @ gram @ factor, steps - 1) @ factor


def _adam(gradient: Tensor, state: dict[str, Any]) -> Tensor:
    if not state:
        state.update(count=0, exp_avg=torch.zeros_like(gradient), exp_avg_sq=torch.zeros_like(gradient))
    state["count"] += 1
    first, second = _BETAS
    mean: Tensor = state["exp_avg"].lerp_(gradient, 1 - first) / (1 - first ** state["count"])
    square: Tensor = state["exp_avg_sq"].lerp_(gradient.square(), 1 - second) / (1 - second ** state["count"])
    return mean / (square.sqrt() + _EPSILON)
