"""Scores of a whole split. Ours are made of counts, and mean what scikit-learn's do."""

import inspect
import math
import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ddp_suite.data.randomness import Indices


@dataclass(frozen=True)
class Metric:
    """The user's `function(predictions, targets)`, or one of scikit-learn's, which takes `y_true` first."""

    function: Callable[..., Any]
    higher_is_better: bool | None = None
    """By default as the function's attribute of this name says, or else true unless it is a loss or error."""

    def direction(self, name: str) -> bool:
        for stated in (self.higher_is_better, getattr(self.function, "higher_is_better", None)):
            if stated is not None:
                return bool(stated)
        own_name = getattr(getattr(self.function, "func", self.function), "__name__", "")
        return not any(text.endswith(("loss", "error")) for text in (name, own_name))

    def __call__(self, probabilities: Tensor, targets: Tensor, labels: Tensor | None = None) -> float:
        first, second, *_ = [*inspect.signature(self.function).parameters, "", ""]
        if first not in ("y_true", "labels_true", "y1"):
            if hasattr(self.function, "reset"):  # torchmetrics would keep every epoch's predictions.
                self.function.reset()
            return float(self.function(probabilities, targets))
        if second not in ("y_score", "y_prob", "y_proba"):
            labels = probabilities.argmax(dim=1) if labels is None else labels
            return float(self.function(targets.numpy(), labels.numpy()))
        scores = probabilities[:, 1] if (targets.dim(), probabilities.shape[1]) == (1, 2) else probabilities
        return float(self.function(targets.numpy(), scores.numpy()))


def _counts(labels: Indices, true: Indices) -> tuple[Indices, ...]:
    """Each class's hits, images and predictions."""
    size = 1 + max(labels.max(), true.max())
    return tuple(np.bincount(part, minlength=size) for part in (true[labels == true], true, labels))


def macro_f1(labels: Indices, true: Indices) -> float:
    """Over the classes that occur or are predicted."""
    hits, images, predicted = _counts(labels, true)
    seen = images + predicted > 0
    return statistics.fmean(2 * hits[seen] / (images + predicted)[seen])


def balanced_accuracy(labels: Indices, true: Indices) -> float:
    """The mean recall of the classes that occur."""
    hits, images, _ = _counts(labels, true)
    return statistics.fmean(hits[images > 0] / images[images > 0])


def auc(probabilities: NDArray[np.float32], true: Indices) -> float:
    """The area under the ROC curve: each class that occurs against the rest, averaged. NaN for one class."""
    present = np.unique(true).tolist()
    if len(present) < 2:
        return math.nan
    classes = [1] if probabilities.shape[1] == 2 else present
    return statistics.fmean(binary_auc(probabilities[:, number], true == number) for number in classes)


def binary_auc(scores: NDArray[np.float32], is_positive: NDArray[np.bool_]) -> float:
    """The share of pairs in which the positive scores above the negative. A tie counts half."""
    ordered = np.sort(scores)
    positives = scores[is_positive]
    half_wins = int(
        ordered.searchsorted(positives, "left").sum() + ordered.searchsorted(positives, "right").sum()
    )
    half_wins -= len(positives) ** 2  # The positives' pairs among themselves.
    return half_wins / (2 * len(positives) * (len(scores) - len(positives)))


def _by_threshold(scores: NDArray[np.float32], is_positive: NDArray[np.bool_]) -> tuple[NDArray[Any], ...]:
    """Each distinct score from the highest down, with the positives and the images that reach it."""
    order = np.argsort(-scores, kind="stable")
    lasts = np.flatnonzero(np.diff(scores[order], append=-np.inf))
    return scores[order][lasts], is_positive[order].cumsum()[lasts], lasts + 1


def average_precision(scores: NDArray[np.float32], is_positive: NDArray[np.bool_]) -> float:
    _, hits, images = _by_threshold(scores, is_positive)
    terms = np.diff(hits, prepend=0) * hits / images
    return math.fsum(terms[terms > 0].tolist()) / int(hits[-1])


def mean_average_precision(probabilities: NDArray[np.float32], true: NDArray[np.bool_]) -> float:
    columns = zip(probabilities.T, true.T, strict=True)
    return _mean(average_precision(*column) for column in columns if column[1].any())


def multilabel_auc(probabilities: NDArray[np.float32], true: NDArray[np.bool_]) -> float:
    columns = zip(probabilities.T, true.T, strict=True)
    return _mean(binary_auc(*column) for column in columns if 0 < column[1].mean() < 1)


def multilabel_f1(labels: NDArray[np.bool_], true: NDArray[np.bool_]) -> float:
    hits = (labels & true).sum(axis=0)
    both = labels.sum(axis=0) + true.sum(axis=0)
    return _mean(2 * hits[both > 0] / both[both > 0])


def _mean(by_class: Iterable[float]) -> float:
    """Over the classes for which a figure is defined, which may be none."""
    return statistics.fmean(list(by_class) or [math.nan])


def best_threshold(scores: NDArray[np.float32], is_positive: NDArray[np.bool_]) -> float:
    """For the best F1, and halfway to the next score. A half, if there are not both kinds to go by."""
    if is_positive.all() or not is_positive.any():
        return 0.5
    levels, hits, images = _by_threshold(scores, is_positive)
    best = int(np.argmax(hits / (images + hits[-1])))
    below = levels[best + 1] if best + 1 < len(levels) else np.float32(0)
    return float(max((levels[best] + below) / 2, np.nextafter(below, levels[best])))
