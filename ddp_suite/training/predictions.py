"""What a model said of each image: predictions.csv, and its worst mistakes."""

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
from torch import Tensor

from ddp_suite.data.labels import as_text, class_counts
from ddp_suite.data.prepared import PreparedData
from ddp_suite.data.randomness import Indices
from ddp_suite.runs.files import write_csv
from ddp_suite.tasks import Task
from ddp_suite.training.evaluation import Score

_MISTAKES = 16


def _by_image(scores: Mapping[str, Score]) -> dict[str, Score]:
    """Those whose task says enough. Only rank 0 has any."""
    return {split: s for split, s in scores.items() if {"labels", "confidence", "loss"} <= set(s.predictions)}


def write_predictions(folder: Path, scores: Mapping[str, Score], data: PreparedData, task: Task) -> None:
    rows: list[list[object]] = []
    groups = data.source.groups_by_split()
    for split, score in _by_image(scores).items():
        found = score.predictions
        texts = [as_text(labels, task.classes) for labels in score.true_and_predicted() or ()]
        figures = [found["confidence"], found["loss"]]
        if task.probability_columns():
            figures += found["probabilities"].unbind(1)
        # As NumPy's floats, which print with just the digits that tell them apart.
        columns = [data.source.splits()[split].names(), *texts, *(own.numpy() for own in figures)]
        if groups:  # As numbers, since a patient's name should not travel with the scores.
            columns.append(groups.get(split, np.full(len(found["loss"]), -1)))
        rows += ([split, *cells] for cells in zip(*columns, strict=True))
    if rows:
        header = ["split", "image", "true", "label", "confidence", "loss", *task.probability_columns()]
        header += ["group"] if groups else []
        write_csv(folder / "predictions.csv", [header, *rows])


def mistakes(
    scores: Mapping[str, Score], images_of: Callable[[str, Indices], Tensor], classes: list[str]
) -> dict[str, list[tuple[Tensor, str]]]:
    """By a title for each split: the wrong images with the highest loss, as inputs with captions."""
    sections = {}
    for split, score in _by_image(scores).items():
        true, said = score.true_and_predicted() or (np.arange(0), np.arange(0))
        is_wrong = (true != said).reshape(len(true), -1).any(axis=1)
        worst = np.argsort(-score.predictions["loss"].numpy(), kind="stable")
        worst = (worst[is_wrong[worst]] if is_wrong.any() else worst)[:_MISTAKES]
        images = images_of(split, worst)
        confidences = score.predictions["confidence"][worst].tolist()
        captions = [
            f"true: {right or 'none'}\nsaid: {guess or 'none'}\n{confidence:.0%} sure"
            for right, guess, confidence in zip(
                as_text(true[worst], classes), as_text(said[worst], classes), confidences, strict=True
            )
        ]
        title = (
            f"the worst of {is_wrong.sum():,} mistakes" if is_wrong.any() else "no mistakes; the least sure"
        )
        sections[f"{split}: {title} in {len(true):,} images"] = list(zip(images, captions, strict=True))
    return sections


def never_predicted(scores: Mapping[str, Score], classes: list[str]) -> list[str]:
    """The classes that have images in these splits, but were said of none."""
    true, said = np.zeros((2, len(classes)), np.int64)
    for labels in filter(None, (score.true_and_predicted() for score in scores.values())):
        true = true + class_counts(labels[0], len(classes))
        said = said + class_counts(labels[1], len(classes))
    return [classes[label] for label in np.flatnonzero((true > 0) & (said == 0))]
