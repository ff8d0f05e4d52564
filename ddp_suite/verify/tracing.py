"""Writing down what a rank computes for each of its micro-batches."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ddp_suite.backends.transfers import on_host
from ddp_suite.data.loader import Batch
from ddp_suite.data.order import MicroBatch

Named = dict[str, Tensor]
Call = tuple[str, int]
"""A layer's name, and how often it had run in that pass."""
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.SyncBatchNorm, nn.GroupNorm, nn.InstanceNorm2d)


@dataclass(frozen=True)
class Trace:
    """One forward and backward pass, on the host."""

    place: str
    micro_batch: MicroBatch
    batch: Batch
    outputs: list[tuple[str, Tensor]]
    gradients: Named
    """This pass's own part of the step's, in the order of the backward pass."""
    norm_gradients: dict[Call, Tensor]
    """Of each normalisation layer's input, still times the loss scale."""
    loss_scale: float

    @classmethod
    def of_all(cls, traces: Sequence["Trace"]) -> "Trace":
        """As one pass, which is what SyncBatchNorm makes of them."""
        first = traces[0]
        batches = [trace.batch for trace in traces]
        outputs = [
            (calls[0][0], torch.cat([output for _, output in calls]))
            for calls in zip(*(trace.outputs for trace in traces), strict=False)
            if calls[0][1].dim() and len({output.shape[1:] for _, output in calls}) == 1
        ]
        return cls(
            f"step {first.micro_batch.step + 1}",
            first.micro_batch,
            Batch(torch.cat([b.images for b in batches]), torch.cat([b.targets for b in batches])),
            outputs,
            {
                name: torch.stack([trace.gradients[name] for trace in traces]).sum(0)
                for name in first.gradients
            },
            {
                call: torch.cat([trace.norm_gradients[call] for trace in traces])
                for call in first.norm_gradients
            },
            first.loss_scale,
        )


def watch_outputs(whole: nn.Module, see: Callable[[str, Tensor], Tensor]) -> None:
    """`see` gets each layer's name and output, or the first of several, and gives what to go on with."""

    def hook(name: str, _layer: nn.Module, _inputs: Any, output: Any) -> Any:
        if type(output) is tuple and output:
            return hook(name, _layer, _inputs, output[0]), *output[1:]
        return see(name, output) if isinstance(output, Tensor) and output.is_floating_point() else output

    for name, layer in whole.named_modules():
        if type(layer) not in (nn.Sequential, nn.Identity):
            layer.register_forward_hook(partial(hook, name))


def watch_norm_gradients(whole: nn.Module, see: Callable[[Call, Tensor], Tensor | None]) -> Counter[str]:
    """`see` gets the gradient of each normalisation layer's input. Clear the answer before each pass."""
    calls = Counter[str]()

    def hook(name: str, _layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        # A compiled graph takes no such hook, and needs none: its kernels round only their result.
        if not torch.compiler.is_compiling() and inputs and inputs[0].requires_grad:
            inputs[0].register_hook(partial(see, (name, calls[name])))
            calls[name] += 1

    for name, layer in whole.named_modules():
        if isinstance(layer, _NORMS):
            layer.register_forward_pre_hook(partial(hook, name))
    return calls


def named_on_host(tensors: Named) -> Named:
    return dict(zip(tensors, on_host(list(tensors.values())), strict=True))


class Tracer:
    def __init__(self, whole: nn.Module, rank: int) -> None:
        self._rank = rank
        self._outputs: list[tuple[str, Tensor]] = []
        self._gradients: Named = {}
        self._norm_gradients: dict[Call, Tensor] = {}
        self._begun: tuple[MicroBatch, Batch, float] | None = None
        self._traces: list[Trace] = []
        watch_outputs(whole, self._note_output)
        self._norm_calls = watch_norm_gradients(whole, self._note_norm_gradient)
        for name, parameter in whole.named_parameters():
            if parameter.requires_grad:
                parameter.register_hook(partial(self._note_gradient, name))

    def _note_output(self, name: str, output: Tensor) -> Tensor:
        # On the host, to spare the device's memory. A compiled graph must stay on the device.
        place = output.device if torch.compiler.is_compiling() else "cpu"
        self._outputs.append((name, output.detach().to(place, copy=True)))
        return output

    def _note_norm_gradient(self, call: Call, gradient: Tensor | None) -> None:
        if gradient is not None:
            self._norm_gradients[call] = gradient.to("cpu", copy=True)

    def _note_gradient(self, name: str, gradient: Tensor | None) -> None:
        if gradient is not None:
            self._gradients[name] = gradient.clone()

    def following(
        self, batches: Iterator[tuple[MicroBatch, Batch]], loss_scale: float
    ) -> Iterator[tuple[MicroBatch, Batch]]:
        """A pass has ended when the next batch is asked for."""
        for micro_batch, batch in batches:
            self._close_trace()
            images, targets = on_host([batch.images, batch.targets])
            self._begun = micro_batch, replace(batch, images=images.clone(), targets=targets), loss_scale
            yield micro_batch, batch

    def take(self) -> list[Trace]:
        self._close_trace()
        traces = self._traces
        self._traces = []
        return traces

    def _close_trace(self) -> None:
        if self._begun:
            micro_batch, batch, loss_scale = self._begun
            outputs = [(name, output.cpu()) for name, output in self._outputs]
            gradients = {name: value.cpu().float() / loss_scale for name, value in self._gradients.items()}
            place = f"step {micro_batch.step + 1}, rank {self._rank}"
            of_norms = dict(self._norm_gradients)
            self._traces.append(Trace(place, micro_batch, batch, outputs, gradients, of_norms, loss_scale))
        self._begun = None
        self._outputs.clear()
        self._gradients.clear()
        self._norm_gradients.clear()
        self._norm_calls.clear()
