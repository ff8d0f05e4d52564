"""Scores class by class, and the confusion matrix."""

from pathlib import Path

import numpy as np

from ddp_suite.data.labels import Labels, class_counts
from ddp_suite.reports.figures import drawing, shorten
from ddp_suite.runs.files import write_csv
from ddp_suite.runs.logs import format_table

_MOST_CLASSES_IN_A_MATRIX = 2000
_MOST_CLASSES_TO_NAME = 40
_MOST_CLASSES_SHOWN = 20


def per_class(
    classes: list[str], labels: Labels, predictions: Labels
) -> list[tuple[str, float, float, float, int]]:
    """Name, precision, recall, F1 and images of each class. Nothing over nothing counts as 0."""
    right = labels[labels == predictions] if labels.ndim == 1 else labels & predictions
    hits, true, predicted = (class_counts(part, len(classes)) for part in (right, labels, predictions))
    ratios = (
        hits / predicted.clip(min=1),
        hits / true.clip(min=1),
        2 * hits / (true + predicted).clip(min=1),
    )
    return list(zip(classes, *(ratio.tolist() for ratio in ratios), true.tolist(), strict=True))


def class_table(classes: list[str], labels: Labels, predictions: Labels) -> str:
    """Of the classes that occur, or the worst of many."""
    rows = [row for row in per_class(classes, labels, predictions) if row[-1]]
    title = ""
    if len(rows) > _MOST_CLASSES_SHOWN:
        title = f"The {_MOST_CLASSES_SHOWN} classes with the lowest F1:\n"
        rows = sorted(rows, key=lambda row: row[3])[:_MOST_CLASSES_SHOWN]
    cells = [[row[0], *(f"{ratio:.4f}" for ratio in row[1:4]), str(row[4])] for row in rows]
    return title + format_table([["class", "precision", "recall", "f1", "count"], *cells])


def write_class_report(
    folder: Path, split: str, classes: list[str], labels: Labels, predictions: Labels
) -> None:
    header = ("class", "precision", "recall", "f1", "count")
    write_csv(folder / "per_class.csv", [header, *per_class(classes, labels, predictions)])
    if (size := len(classes)) > _MOST_CLASSES_IN_A_MATRIX or labels.ndim > 1:
        return
    matrix = np.bincount(labels * size + predictions, minlength=size * size).reshape(size, size)
    rows = ([name, *row] for name, row in zip(classes, matrix.tolist(), strict=True))
    write_csv(folder / "confusion.csv", [["true \\ predicted", *classes], *rows])
    _draw_confusion(folder / "confusion.png", split, classes, matrix)


def _draw_confusion(path: Path, split: str, classes: list[str], matrix: Labels) -> None:
    side = min(4 + len(classes) / 5, 10)
    shares = matrix / matrix.sum(axis=1, keepdims=True).clip(min=1)
    with drawing(path, side + 1, side) as figure:
        axes = figure.subplots()
        figure.colorbar(axes.imshow(shares, cmap="Blues", vmin=0, vmax=1), label="share of the true class")
        axes.set(xlabel="predicted", ylabel="true", title=f"{split}: {matrix.sum():,} images")
        axes.grid(visible=False)
        if len(classes) <= _MOST_CLASSES_TO_NAME:
            names = [shorten(name, 20) for name in classes]
            axes.set_xticks(range(len(names)), names, rotation=45, ha="right", rotation_mode="anchor")
            axes.set_yticks(range(len(names)), names)
        if len(classes) <= 20:
            for row, column in np.argwhere(matrix):
                colour = "white" if shares[row, column] > 0.5 else "black"
                axes.text(
                    column, row, str(matrix[row, column]), ha="center", va="center", color=colour, size=8
                )
