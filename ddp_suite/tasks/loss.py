"""Training losses. Any module that maps logits and labels to a mean or a loss per image will do."""

from collections.abc import Mapping
from typing import Annotated, Literal

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor, nn
from torch.nn import functional

from ddp_suite.errors import UserError, some


class CrossEntropy(nn.CrossEntropyLoss):
    """With class weights it still divides by the images, so that how a batch is cut cannot matter."""

    def __init__(
        self,
        *,
        class_counts: Mapping[str, int] | None = None,
        label_smoothing: Annotated[float, Field(ge=0, le=1)] = 0.0,
        class_weights: Literal["balanced"]
        | list[NonNegativeFloat]
        | dict[str, NonNegativeFloat]
        | None = None,
    ) -> None:
        weights = None if class_weights is None else _weights(class_weights, class_counts)
        super().__init__(weights, reduction="none", label_smoothing=label_smoothing)

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        """An image weighs what its own class does.

        torch weighs the smoothed share by the classes that it goes to, which pulls every image to the rarest.
        """
        if self.weight is None or not self.label_smoothing:
            return super().forward(logits, targets)
        losses = functional.cross_entropy(
            logits, targets, reduction="none", label_smoothing=self.label_smoothing
        )
        return losses * (targets @ self.weight if targets.is_floating_point() else self.weight[targets])


class BinaryCrossEntropy(nn.BCEWithLogitsLoss):
    """For each image, the mean over the classes. `balanced` weighs positives by negatives over positives."""

    is_multilabel = True

    def __init__(
        self,
        *,
        class_counts: Mapping[str, int] | None = None,
        image_count: int | None = None,
        pos_weight: Literal["balanced"] | list[NonNegativeFloat] | dict[str, NonNegativeFloat] | None = None,
    ) -> None:
        weights = None
        if pos_weight == "balanced":
            if class_counts is None or image_count is None:
                raise UserError(
                    "pos_weight=balanced needs class_counts and image_count, of the training images."
                )
            weights = torch.tensor(
                [max(1, image_count - count) / max(1, count) for count in class_counts.values()]
            )
        elif pos_weight is not None:
            weights = _weights(pos_weight, class_counts, "pos_weight")
        super().__init__(reduction="none", pos_weight=weights)

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        return super().forward(logits, targets).mean(dim=1)


def _weights(
    wanted: str | list[float] | dict[str, float], counts: Mapping[str, int] | None, key: str = "class_weights"
) -> Tensor:
    if counts is None:
        raise UserError(f"{key} needs class_counts: each class's name and its training images, in order.")
    if isinstance(wanted, str):  # Every class weighs the same, and the average image weighs 1.
        per_class = sum(counts.values()) / sum(count > 0 for count in counts.values())
        return torch.tensor([per_class / count if count else 0.0 for count in counts.values()])
    if isinstance(wanted, dict):
        if unknown := set(wanted) - set(counts):
            raise UserError(f"loss.{key} names {some(unknown)}, but the classes are {some(counts)}.")
        wanted = [wanted.get(name, 1.0) for name in counts]
    if len(wanted) != len(counts):
        raise UserError(f"loss.{key} has {len(wanted)} weights for {len(counts)} classes.")
    return torch.tensor(wanted, dtype=torch.float32)
