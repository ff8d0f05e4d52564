"""A linear head on standardised features, solved by L-BFGS under an L2 penalty.

The features are read a chunk at a time, so memory does not grow with them.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ddp_suite.data.feature_store import Features
from ddp_suite.data.labels import Labels, strata
from ddp_suite.data.randomness import Indices
from ddp_suite.errors import UserError
from ddp_suite.models.heads import LinearHead
from ddp_suite.probing.threads import Threads

MeanLoss = Callable[[Tensor, Tensor], Tensor]
"""Of logits and labels."""
CHUNK = 512
PENALTIES = [10 ** (1 - step / 2) for step in range(15)]
_MOST_RESIDENT_BYTES = 2**30
_MOST_ITERATIONS = 1000
_TOLERANCE = 1e-4  # Of the gradient's largest entry, as a share of the square root of the penalty.


@dataclass(frozen=True)
class Solution:
    head: LinearHead
    penalty: float
    has_converged: bool


class Regression:
    """Minimises the mean loss, plus the penalty times half the sum of the squared weights."""

    def __init__(
        self,
        features: Features,
        labels: Labels,
        like: LinearHead,
        loss: MeanLoss,
        threads: Threads,
        on_pass: Callable[[], None],
        is_balanced: bool = False,
    ) -> None:
        """`like` gives the head's shape and device. `on_pass` is called before each pass over the data."""
        self._features = features
        self._labels = labels
        self._loss = loss
        self._threads = threads
        self._on_pass = on_pass
        self._device = like.weight.device
        self._has_bias = like.bias is not None
        self._chunks = list(_chunks(labels, is_balanced))
        self._mean, self._scale = self._moments()
        self._resident: dict[int, tuple[Tensor, Tensor]] = {}
        self._resident_chunks = _MOST_RESIDENT_BYTES // (4 * CHUNK * (features.store.width + labels[0].size))
        classes, width = like.weight.shape
        self._solution = torch.zeros(classes, width + 1, device=self._device)
        """A row for each class, with the bias last."""

    def _moments(self) -> tuple[Tensor, Tensor]:
        """Each variance is raised by the mean one, so that a feature that hardly varies is not blown up."""

        def sums(chunk: tuple[Indices, float]) -> np.ndarray:
            values = self._features[chunk[0]].astype(np.float64)
            return np.stack([values.sum(axis=0), np.square(values).sum(axis=0)])

        self._on_pass()
        mean, squares = np.asarray(sum(self._threads.map(sums, self._chunks))) / len(self._features)
        mean *= self._has_bias
        variance = (squares - mean**2).clip(min=0)
        scale = np.sqrt(variance + variance.mean() + 1e-12)
        return torch.from_numpy(mean).float().to(self._device), torch.from_numpy(scale).float().to(
            self._device
        )

    def _chunk(self, number: int) -> tuple[Tensor, Tensor]:
        """With a last column for the bias."""
        if found := self._resident.get(number):
            return found
        samples = self._chunks[number][0]
        values = (torch.from_numpy(self._features[samples]).to(self._device) - self._mean) / self._scale
        inputs = torch.cat([values, values.new_full((len(values), 1), self._has_bias)], dim=1)
        found = inputs, torch.from_numpy(self._labels[samples]).to(self._device)
        if number < self._resident_chunks:
            self._resident[number] = found
        return found

    def _part(self, number: int) -> tuple[Tensor, Tensor]:
        """A chunk's share of the loss and of its gradient."""
        inputs, labels = self._chunk(number)
        logits = (inputs @ self._solution.T).requires_grad_()
        with torch.enable_grad():
            loss = self._loss(logits, labels) * self._chunks[number][1]
        return loss.detach(), torch.autograd.grad(loss, logits)[0].T @ inputs

    def solve(self, penalty: float) -> Solution:
        """From the last solution on, so go from strong penalties to weak ones."""
        solution = self._solution

        def objective() -> Tensor:
            self._on_pass()
            gradient = penalty * solution
            gradient[:, -1] = 0
            terms = [(gradient * solution).sum() / 2]
            for loss, own in self._threads.map(self._part, range(len(self._chunks))):
                terms.append(loss)
                gradient += own
            solution.grad = gradient
            if not math.isfinite(total := math.fsum(torch.stack(terms).tolist())):
                raise UserError("The probe's loss is not finite. Check the `loss` settings.")
            return torch.tensor(total, dtype=torch.float64)

        solver = torch.optim.LBFGS(
            [solution],
            max_iter=_MOST_ITERATIONS,
            max_eval=2 * _MOST_ITERATIONS,
            tolerance_grad=_TOLERANCE * math.sqrt(penalty),
            history_size=10,
            line_search_fn="strong_wolfe",
        )
        solver.step(objective)
        weight = solution[:, :-1] / self._scale
        head = LinearHead(weight, solution[:, -1] - weight @ self._mean if self._has_bias else None)
        return Solution(head, penalty, solver.state[solution]["n_iter"] < _MOST_ITERATIONS)


def _chunks(labels: Labels, is_balanced: bool) -> Iterator[tuple[Indices, float]]:
    """Each with its share of the loss. If balanced, all strata have the same."""
    kinds = strata(labels) if is_balanced else np.zeros(len(labels), np.int64)
    ends = np.unique(kinds, return_counts=True)[1].cumsum()
    for stratum in np.split(np.argsort(kinds, kind="stable"), ends[:-1]):
        for start in range(0, len(stratum), CHUNK):
            chunk = stratum[start : start + CHUNK]
            yield chunk, len(chunk) / len(stratum) / len(ends)
