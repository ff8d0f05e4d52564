"""Finding the logits in what a model returns."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ddp_suite.errors import UserError


def logits_of(output: object, class_count: int) -> Tensor:
    """The tensor itself, the part named `logits`, or else the part with a column for each class.

    Of several such parts a tuple's first counts, since an auxiliary head's come later.
    """
    named = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", output)
    if isinstance(named, Tensor):
        return named
    parts = (
        output
        if isinstance(output, Mapping)
        else dict(enumerate(output))
        if isinstance(output, tuple | list)
        else {}
    )
    shapes = {key: tuple(part.shape) for key, part in parts.items() if isinstance(part, Tensor)}
    fitting = [key for key, shape in shapes.items() if shape[1:] == (class_count,)]
    if not fitting or (len(fitting) > 1 and isinstance(output, Mapping)):
        raise UserError(
            f"Cannot tell which part of the model's {type(output).__name__} is the logits of "
            f"{class_count} classes: it holds {shapes or 'no tensor'}. Name that part `logits`."
        )
    logits: Tensor = parts[fitting[0]]
    return logits


class LogitsOnly(nn.Module):
    """For exporting a model that returns more."""

    def __init__(self, model: nn.Module, class_count: int) -> None:
        super().__init__()
        self.model = model
        self.class_count = class_count

    def forward(self, images: Tensor) -> Tensor:
        return logits_of(self.model(images), self.class_count)


class LastSigmoid(TorchFunctionMode):
    """Keeps what the last sigmoid gave, whether a layer, a function or a method applied it."""

    output: Tensor | None = None

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        output = function(*arguments, **(keywords or {}))
        if getattr(function, "__name__", "") in ("sigmoid", "sigmoid_", "special_expit"):
            self.output = output.clone()
        return output


def refuse_probabilities(logits: Tensor, last_sigmoid: Tensor | None) -> None:
    """The loss and the scores would take a softmax or a sigmoid of them again."""
    is_softmax = (logits >= 0).all() and (logits.sum(dim=1) - 1).abs().max() < 1e-4
    is_sigmoid = last_sigmoid is not None and torch.equal(last_sigmoid.flatten(), logits.flatten())
    if is_softmax or is_sigmoid:
        last = "softmax" if is_softmax else "sigmoid"
        raise UserError(
            f"The model ends in a {last}, but must give logits, in evaluation mode too. ddp-suite applies "
            f"its own, and with two the loss and the confidence are wrong. Remove the last {last}."
        )
