"""Labels: a class number for each image, or for multi-label data a row of 0 and 1 with a column a class."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ddp_suite.data.randomness import Indices
from ddp_suite.errors import UserError

Labels = NDArray[Any]
SEPARATOR = "|"


def as_labels(values: Any, where: str) -> Labels:
    """Nothing is rounded."""
    if isinstance(values, np.ndarray) and values.ndim == 2 and values.shape[1] > 1 and values.dtype == bool:
        return values.astype(np.uint8)
    try:
        numbers = np.array(values.cpu().numpy() if isinstance(values, Tensor) else values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise UserError(f"{where} needs class numbers as labels: {error}.") from error
    if numbers.ndim == 2 and numbers.shape[1] > 1 and np.isin(numbers, (0, 1)).all():
        return numbers.astype(np.uint8)
    if not numbers.ndim or numbers.size != len(numbers):
        raise UserError(
            f"{where} needs one class number for each image, or a row of 0 and 1, "
            f"not labels of shape {numbers.shape}."
        )
    if len(odd := numbers[~np.isfinite(numbers) | (numbers != numbers.round())]):
        raise UserError(f"{where} has the label {odd[0]:g}, which is no class number.")
    return numbers.reshape(-1).astype(np.int64)


def class_counts(labels: Labels, classes: int = 0) -> Indices:
    counts: Indices = (
        labels.sum(axis=0, dtype=np.int64) if labels.ndim > 1 else np.bincount(labels, None, classes)
    )
    return counts


def lost_classes(labels: Labels, kept: Labels, classes: Sequence[str]) -> list[str]:
    """Those that occur in `labels`, and no longer in `kept`."""
    before = class_counts(labels, len(classes))
    after = class_counts(kept, len(classes))
    return [classes[label] for label in np.flatnonzero((before > 0) & (after == 0)).tolist()]


def fits(labels: Labels, classes: int) -> bool:
    return bool(
        labels.shape[1] == classes if labels.ndim > 1 else 0 <= labels.min() <= labels.max() < classes
    )


def strata(labels: Labels) -> Indices:
    """What to keep in proportion. An image with several labels goes by its rarest, and none is a kind too."""
    if labels.ndim == 1:
        return labels
    by_rarity = np.argsort(class_counts(labels), kind="stable")
    rarest: Indices = by_rarity[labels[:, by_rarity].argmax(axis=1)]
    return np.where(labels.any(axis=1), rarest, np.int64(labels.shape[1])).astype(np.int64)


def renumbered(labels: Labels, numbers: Indices, classes: int) -> Labels:
    """With class n as `numbers[n]` of that many. -1 is for a class that does not occur."""
    if labels.ndim == 1:
        return np.take(numbers, labels)
    moved = np.zeros((len(labels), classes), labels.dtype)
    moved[:, numbers[numbers >= 0]] = labels[:, numbers >= 0]
    return moved


def as_text(labels: Labels, classes: Sequence[str]) -> list[str]:
    if labels.ndim == 1:
        return [classes[label] for label in labels.tolist()]
    return [SEPARATOR.join(classes[label] for label in np.flatnonzero(row).tolist()) for row in labels]


def decisions(probabilities: NDArray[Any], thresholds: NDArray[Any]) -> tuple[Labels, NDArray[Any]]:
    """The classes that reach their thresholds, and the confidence: the least among them, or that of none."""
    labels = probabilities >= thresholds
    least = np.where(labels, probabilities, 1).min(axis=1)
    return labels, np.where(labels.any(axis=1), least, 1 - probabilities.max(axis=1))
