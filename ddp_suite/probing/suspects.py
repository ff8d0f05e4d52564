"""Likely wrong labels: those that a head disagrees with, if it has seen neither the image nor its like."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from torch import Tensor
from torch.nn import functional

from ddp_suite.data.feature_store import Features
from ddp_suite.data.labels import Labels, class_counts
from ddp_suite.data.randomness import Indices
from ddp_suite.data.splits import folds_of
from ddp_suite.models.heads import LinearHead
from ddp_suite.probing.regression import CHUNK, PENALTIES, Regression
from ddp_suite.probing.threads import Threads

_FOLDS = 5
_SURE = 0.9


@dataclass(frozen=True)
class Opinions:
    """Of each image, out of fold."""

    suggested: Labels
    doubt: NDArray[np.float64]
    """1 less the probability of its label. NaN if the other folds have no image of that class."""

    def suspects(self, labels: Labels) -> Indices:
        """The worst first."""
        differs = (self.suggested != labels).reshape(len(labels), -1).any(axis=1)
        found = np.flatnonzero(differs & ~np.isnan(self.doubt))
        return found[np.argsort(-self.doubt[found], kind="stable")]


def joined(groups: Indices, first: Indices, second: Indices) -> Indices:
    """The groups, with each of these pairs of images in one."""
    links = sparse.coo_array((np.ones(len(first)), (groups[first], groups[second])), (groups.max() + 1,) * 2)
    return np.asarray(sparse.csgraph.connected_components(links, directed=False)[1][groups], np.int64)


class CrossValidation:
    def __init__(
        self,
        features: Features,
        labels: Labels,
        like: LinearHead,
        threads: Threads,
        on_pass: Callable[[], None],
    ) -> None:
        self._features = features
        self._labels = labels
        self._like = like
        self._threads = threads
        self._on_pass = on_pass

    def opinions(self, groups: Indices, seed: int) -> Opinions:
        """A second round learns without the first one's worst suspects, which blur the classes."""
        labels = self._labels
        _, firsts, group_of = np.unique(groups, return_index=True, return_inverse=True)
        if len(firsts) < 2:
            return Opinions(labels, np.full(len(labels), np.nan))
        folds = folds_of(labels[firsts], None, min(_FOLDS, len(firsts)), seed)[group_of]
        first = self._round(folds, np.ones(len(labels), bool))
        return self._round(folds, self._trusted(first))

    def _trusted(self, opinions: Opinions) -> NDArray[np.bool_]:
        """No class loses over a quarter of its images, or a hard one would not be learnt at all."""
        is_trusted = np.ones(len(self._labels), bool)
        allowance = class_counts(self._labels) // 4
        for sample in opinions.suspects(self._labels):
            own = self._labels[sample] if self._labels.ndim == 1 else np.flatnonzero(self._labels[sample])
            if opinions.doubt[sample] > _SURE and (allowance[own] > 0).all():
                allowance[own] -= 1
                is_trusted[sample] = False
        return is_trusted

    def _round(self, folds: Indices, is_trusted: NDArray[np.bool_]) -> Opinions:
        """The first fold chooses the penalty for all."""
        labels = self._labels
        found = Opinions(labels.copy(), np.full(len(labels), np.nan))
        penalty = None
        for fold in np.unique(folds):
            train = np.flatnonzero((folds != fold) & is_trusted)
            held = np.flatnonzero(folds == fold)
            if not len(train):
                continue
            if labels.ndim == 1:
                held = held[np.isin(labels[held], labels[train])]
            features = self._features.select(train)
            regression = Regression(features, labels[train], self._like, _loss, self._threads, self._on_pass)
            penalty = penalty or self._best_penalty(regression, held[is_trusted[held]]) or 1 / len(train)
            head = regression.solve(penalty).head
            for part in _parts(held):
                found.suggested[part], found.doubt[part] = _judge(*self._logits_and_labels(head, part))
        return found

    def _best_penalty(self, regression: Regression, held: Indices) -> float | None:
        best = None
        least = math.inf
        for penalty in PENALTIES[2:] if len(held) else ():
            head = regression.solve(penalty).head
            loss = sum(
                len(part) * _loss(*self._logits_and_labels(head, part)).item() for part in _parts(held)
            )
            if loss > 0.99 * least and best and best < 1:  # The strongest all leave the head near zero.
                break
            best = penalty
            least = loss
        return best

    def _logits_and_labels(self, head: LinearHead, samples: Indices) -> tuple[Tensor, Tensor]:
        features = torch.from_numpy(self._features[samples]).to(head.weight.device)
        return head(features).cpu(), torch.from_numpy(self._labels[samples])


def _parts(samples: Indices) -> list[Indices]:
    return [samples[start : start + CHUNK] for start in range(0, len(samples), CHUNK)]


def _loss(logits: Tensor, labels: Tensor) -> Tensor:
    if labels.dim() == 1:
        return functional.cross_entropy(logits, labels)
    return functional.binary_cross_entropy_with_logits(logits, labels.float()) * labels.shape[1]


def _judge(logits: Tensor, labels: Tensor) -> tuple[Labels, NDArray[np.float64]]:
    """With several labels, the doubt is that of the most doubtful class."""
    logits = logits.double()  # In float32 the worst would all tie at 1.
    if labels.dim() == 1:
        own = logits.softmax(dim=1).gather(1, labels[:, None])[:, 0]
        return logits.argmax(dim=1).numpy(), (1 - own).numpy()
    return (logits > 0).numpy(), (logits.sigmoid() - labels).abs().amax(dim=1).numpy()
