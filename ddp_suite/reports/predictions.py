"""Reading predictions.csv back, and how much each image adds to a score."""

import csv
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ddp_suite.data.labels import SEPARATOR, Labels
from ddp_suite.data.leaks import renumbered_groups
from ddp_suite.data.randomness import Indices, Purpose, permutation
from ddp_suite.reports.intervals import Floats
from ddp_suite.runs.files import read_csv
from ddp_suite.runs.folder import RunFolder
from ddp_suite.runs.logs import log
from ddp_suite.tasks import metrics

_BLOCKS = 50
_Function = Callable[[Any, Any], float]


@dataclass(frozen=True)
class Predictions:
    images: list[str]
    true: Labels
    labels: Labels
    confidence: Floats
    loss: Floats
    probabilities: Floats | None
    """Of multi-label data, or of two classes."""
    groups: Indices | None = None
    """Numbered from 0."""

    @classmethod
    def read(cls, folder: RunFolder, split: str) -> "Predictions | None":
        """None if the run has none."""
        result = folder.read_result()
        score = {"val": result["val"], "test": result["test"]}.get(split)
        if not score or not folder.predictions_file.exists():
            return None
        try:
            rows = [row for row in read_csv(folder.predictions_file) if row[:1] in (["split"], [split])]
            has_groups = bool(rows) and rows[0][0] == "split" and rows.pop(0)[-1] == "group"
            if len(rows) != score["count"]:
                raise ValueError(f"it has {len(rows):,} of the {score['count']:,} {split} images")
            return cls._of(rows, result["classes"], has_groups)
        except (OSError, ValueError, KeyError, csv.Error) as error:
            log.warning("%s is damaged, and is left out: %s", folder.predictions_file, error)
            return None

    @classmethod
    def _of(cls, rows: list[list[str]], classes: list[str], has_groups: bool) -> "Predictions":
        _, images, *columns = zip(*rows, strict=True)
        groups = renumbered_groups(np.array(columns.pop(), np.int64)) if has_groups else None
        confidence, loss, *by_class = (np.array(column, np.float64) for column in columns[2:])
        numbers = {name.encode(errors="backslashreplace").decode(): n for n, name in enumerate(classes)}
        true, labels = (_as_labels(column, numbers, bool(by_class)) for column in columns[:2])
        if not by_class and len(classes) == 2:
            by_class = [np.where(labels == number, confidence, 1 - confidence) for number in (0, 1)]
        probabilities = np.stack(by_class, 1) if by_class else None
        return cls(list(images), true, labels, confidence, loss, probabilities, groups)

    @property
    def is_right(self) -> NDArray[np.bool_]:
        hits: NDArray[np.bool_] = (self.true == self.labels).reshape(len(self.true), -1).all(axis=1)
        return hits

    def by_image(self, metric: str, score: float) -> Floats | None:
        """Values whose mean varies as the metric does. None unless these predictions give that score.

        For a metric that is no mean over images, they are the jackknife's pseudo-values of blocks of images.
        A group's images are alike, so they give one value, or lie in one block.
        """
        groups = np.arange(len(self.true)) if self.groups is None else self.groups
        sizes = np.bincount(groups)
        if metric in ("accuracy", "loss"):
            values = self.loss if metric == "loss" else self.is_right.astype(np.float64)
            if not _agree(mean := values.mean(), score):
                return None
            by_group: Floats = mean + np.bincount(groups, values - mean) / sizes.mean()
            return by_group
        function, said = self._function(metric)
        if not function or said is None or not _agree(function(said, self.true), score):
            return None
        if (count := min(_BLOCKS, len(sizes))) < 2:
            return None
        block = permutation(len(sizes), 0, Purpose.SUBSET)[groups] % count
        without = np.array([function(said[block != n], self.true[block != n]) for n in range(count)])
        return count * score - (count - 1) * without if np.isfinite(without).all() else None

    def _function(self, metric: str) -> tuple[_Function | None, NDArray[Any] | None]:
        """And what it takes before the true labels."""
        known: dict[str, _Function] = (
            {"macro_f1": metrics.macro_f1, "balanced_accuracy": metrics.balanced_accuracy, "auc": metrics.auc}
            if self.true.ndim == 1
            else {
                "macro_f1": metrics.multilabel_f1,
                "auc": metrics.multilabel_auc,
                "map": metrics.mean_average_precision,
            }
        )
        return known.get(metric), self.probabilities if metric in ("auc", "map") else self.labels


def read_groups(folder: RunFolder, split: str) -> Indices | None:
    """Of a run without any, only the header is read."""
    with suppress(OSError, ValueError, csv.Error):
        if next(iter(read_csv(folder.predictions_file)), [])[-1:] == ["group"]:
            found = Predictions.read(folder, split)
            return found.groups if found else None
    return None


def _agree(found: float, score: float) -> bool:
    """A task of the user's may mean something else by one of our names."""
    return math.isclose(found, score, rel_tol=2e-3, abs_tol=1e-6)


def _as_labels(cells: tuple[str, ...], numbers: dict[str, int], is_multilabel: bool) -> Labels:
    if not is_multilabel:
        return np.array([numbers[cell] for cell in cells])
    labels = np.zeros((len(cells), len(numbers)), bool)
    for row, cell in zip(labels, cells, strict=True):
        row[[numbers[name] for name in cell.split(SEPARATOR) if name]] = True
    return labels
