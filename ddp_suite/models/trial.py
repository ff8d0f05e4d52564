"""Trying a model on two images, so that a misfit is explained before any rank starts."""

import copy
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ddp_suite.backends import Backend
from ddp_suite.backends.runtime import Runtime
from ddp_suite.data.preprocessing import Preprocessing
from ddp_suite.errors import UserError
from ddp_suite.models.export import example_input
from ddp_suite.models.outputs import LastSigmoid, logits_of, refuse_probabilities

log = logging.getLogger(__name__)


def try_model(
    model: nn.Module,
    preprocessing: Preprocessing,
    class_count: int,
    backend: Backend,
    own_logits: Callable[[object], Tensor] | None = None,
) -> float:
    """Also gives lazy layers their shapes, and turns `channels_last` off if the model cannot take it.

    `own_logits` finds the part of the output that must not be probabilities yet.
    Returns how many multiplications its convolutions and linear layers make for each value that they give.
    """
    images = example_input(preprocessing)
    calls: list[tuple[int, int]] = []
    last_sigmoid = LastSigmoid()

    def count(layer: nn.Module, inputs: object, output: object) -> None:
        if isinstance(output, Tensor) and isinstance(weight := getattr(layer, "weight", None), Tensor):
            calls.append((output.numel() * weight.shape[1:].numel(), output.numel()))

    def forward(runtime: Runtime) -> object:
        if any(map(nn.parameter.is_lazy, model.parameters())):
            with torch.no_grad(), _evaluating(model):
                model(images)
        trial = runtime.place(copy.deepcopy(model)).eval()
        for layer in trial.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                layer.register_forward_hook(count)
        calls.clear()
        with torch.no_grad(), last_sigmoid:
            return trial(runtime.in_layout(images))

    try:
        output = in_working_layout(backend, forward)
    except (RuntimeError, AssertionError, ValueError) as error:
        is_ours = preprocessing.from_dataset != "float"
        raise UserError(
            f"The model cannot take images of {'x'.join(map(str, images.shape[1:]))}: {error}\n"
            + (
                "Set dataset.image_size or dataset.channels."
                if is_ours
                else "Change the Dataset's transform."
            )
        ) from error
    if (shape := tuple(logits_of(output, class_count).shape)) != (len(images), class_count):
        raise UserError(
            f"For 2 images the model must give logits of shape (2, {class_count}), not {shape}. "
            "Its builder is given the number of classes if it has a parameter named num_classes."
        )
    if own_logits:
        refuse_probabilities(own_logits(output), last_sigmoid.output)
    values = sum(values for _, values in calls)
    return sum(multiplications for multiplications, _ in calls) / values if values else math.inf


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """Each part then has its own mode again."""
    modes = {part: part.training for part in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for part, mode in modes.items():
            part.training = mode


def in_working_layout(backend: Backend, attempt: Callable[[Runtime], object]) -> object:
    """Much code flattens feature maps with `view`, which fails on channels-last memory."""
    try:
        return attempt(Runtime(channels_last=backend.channels_last))
    except RuntimeError as error:
        if not (backend.channels_last and "view size is not compatible" in str(error)):
            raise
    log.info("backend.channels_last is off, since the model calls `view` where it needs `reshape`.")
    backend.channels_last = False
    return attempt(Runtime())
