"""The job's steps, computed serially on the CPU in plain fp32.

Rounding grows from layer to layer until it hides real faults. So after each comparison the reference goes on
from the job's own value, and every error that it finds is that of one layer or stage.
"""

import copy
import math
from collections import defaultdict, deque
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ddp_suite.backends.runtime import Runtime
from ddp_suite.models.freezing import held_in_evaluation, start_training
from ddp_suite.training.components import Components
from ddp_suite.verify.dropout import NoDropout, turn_off_dropout_layers
from ddp_suite.verify.stages import Stages, gradient_errors, norm, relative_error, shown
from ddp_suite.verify.tracing import Call, Named, Trace, watch_norm_gradients, watch_outputs

_GREY_LEVELS = 2.5  # A GPU rounds otherwise in each of a resize's two passes.
_SMALLEST_UPDATE = 1e-3  # Beside the weights. Their last bits decide a smaller one.


class _Substitute(torch.autograd.Function):
    """The job's value, with the reference's derivative."""

    @staticmethod
    def forward(context: Any, own: Tensor, jobs: Tensor) -> Tensor:
        return torch.empty_like(own).copy_(jobs)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class _SerialBatchNorm(nn.SyncBatchNorm):
    forward = nn.BatchNorm2d.forward


class Reference:
    def __init__(self, components: Components, ranks: int) -> None:
        """Make it before the job moves the model to its device."""
        self._model, self._task = copy.deepcopy((components.model, components.task))
        start_training(self._model, held_in_evaluation(self._model))
        self._whole = nn.ModuleDict({"model": self._model, "task": self._task})
        for layer in (layer for layer in self._whole.modules() if isinstance(layer, nn.SyncBatchNorm)):
            bases = (
                (type(layer), _SerialBatchNorm)
                if type(layer) is not nn.SyncBatchNorm
                else (_SerialBatchNorm,)
            )
            layer.__class__ = type(type(layer).__name__, bases, {})
        turn_off_dropout_layers(self._whole)
        watch_outputs(self._whole, self._check_output)
        self._norm_calls = watch_norm_gradients(self._whole, self._check_norm_gradient)
        self._parameters = {name: p for name, p in self._whole.named_parameters() if p.requires_grad}
        batch_size = components.order(ranks).batch_size
        self._optimizer = components.optimizer.build(self._model, self._task, batch_size, fused=False)
        self._schedule = components.build_schedule(self._optimizer, ranks)
        self._clip = components.settings.clip_grad_norm
        data = replace(components.data, workers=0)
        self._loader = replace(components, data=data).training_loader(Runtime())
        self.draws_random_numbers = False

    def begin_step(self, state: Named, stages: Stages) -> None:
        self._whole.load_state_dict(state)
        self._stages = stages
        self._total = Named()

    def check_batch(self, trace: Trace) -> None:
        ((_, own),) = self._loader.batches([trace.micro_batch])
        jobs = trace.batch
        preprocessing = self._loader.preprocessing
        slack = 0 if preprocessing.from_dataset == "float" else _GREY_LEVELS / 255 / min(preprocessing.std)
        images = own.images + nn.functional.softshrink(jobs.images - own.images, slack)
        self._stages.batches.add(relative_error(images, own.images), f"the images ({trace.place})")
        are_equal = torch.equal(jobs.targets, own.targets) and jobs.own_share == own.own_share
        self._stages.batches.add(float(not are_equal), f"the labels ({trace.place})")

    def check_pass(self, trace: Trace) -> None:
        self._trace = trace
        self._norm_calls.clear()
        self._outputs = defaultdict[str, deque[Tensor]](deque)
        for name, output in trace.outputs:
            self._outputs[name].append(output)
        batch = replace(trace.batch, images=trace.batch.images.contiguous())
        random_state = torch.get_rng_state()
        self._whole.zero_grad()
        with NoDropout():
            loss = self._task.training_step(self._model, batch)["loss"].mean()
            (loss * len(batch.images) / trace.micro_batch.step_size).backward()
        self.draws_random_numbers |= not torch.equal(random_state, torch.get_rng_state())
        own = {name: p.grad for name, p in self._parameters.items() if p.grad is not None}
        for layer, error in gradient_errors(trace.gradients, own):
            self._stages.backward.add(error, f"{shown(layer)} ({trace.place})")
        for name, gradient in trace.gradients.items():
            self._total[name] = self._total.get(name, 0) + gradient

    def _check_output(self, name: str, output: Tensor) -> Tensor:
        jobs = self._outputs[name].popleft() if self._outputs[name] else None
        if jobs is None or jobs.shape != output.shape:  # Such as a layer that IPEX has merged into another.
            return output
        error = relative_error(jobs.float(), output.detach(), _least_scale(jobs))
        self._stages.outputs.add(error, f"{shown(name)} ({self._trace.place})")
        substitute: Tensor = _Substitute.apply(output, jobs)
        return substitute

    def _check_norm_gradient(self, call: Call, gradient: Tensor | None) -> Tensor | None:
        """It sums to 0, so the layer before adds up terms that cancel. Their roundings would not."""
        jobs = self._trace.norm_gradients.get(call)
        if jobs is None or gradient is None or jobs.shape != gradient.shape:
            return None
        scale = self._trace.loss_scale
        unscaled = jobs.float() / scale
        error = relative_error(unscaled, gradient, _least_scale(jobs) / scale)
        self._stages.backward.add(error, f"the input of {shown(call[0])} ({self._trace.place})")
        return unscaled

    def check_update(self, step: int, schedule_step: int, summed: Named, state: Named) -> None:
        for layer, error in gradient_errors(summed, self._total):
            self._stages.sum.add(error, f"{shown(layer)} (step {step + 1})")
        before = {name: parameter.detach().clone() for name, parameter in self._parameters.items()}
        for name, parameter in self._parameters.items():
            parameter.grad = summed.get(name)
        if self._clip:
            nn.utils.clip_grad_norm_(self._parameters.values(), self._clip)
        self._schedule.apply(schedule_step)
        self._optimizer.step()
        for name, old in before.items():
            updates = state[name] - old, self._parameters[name].detach() - old
            error = relative_error(*updates, _SMALLEST_UPDATE * norm(old))
            self._stages.weights.add(error, f"{shown(name)} (step {step + 1})")


def _least_scale(values: Tensor) -> float:
    """fp16 has fewer digits below its smallest normal number."""
    return torch.finfo(values.dtype).smallest_normal * math.sqrt(values.numel())
