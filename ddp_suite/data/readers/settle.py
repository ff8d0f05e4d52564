"""From a table of samples to a `Source`. Each image's split is decided here, and nowhere else."""

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from ddp_suite.data.images import FileImages, Images
from ddp_suite.data.labels import Labels
from ddp_suite.data.packed import PackedImages
from ddp_suite.data.randomness import Indices
from ddp_suite.data.readers.classes import Names, OneLabel, SeveralLabels, has_number_labels, number_classes
from ddp_suite.data.readers.groups import groups_of_paths, numbered
from ddp_suite.data.readers.naming import is_number, strictest
from ddp_suite.data.readers.samples import Place, Sample, SampleTable
from ddp_suite.data.readers.text import is_missing_mark, items_of
from ddp_suite.data.source import Account, Source
from ddp_suite.errors import UserError, counted, some

log = logging.getLogger(__name__)
_Splits = dict[str, list[Sample]]


def split_of(sample: Sample) -> str:
    """Its table's or its shard's if that is held out, or else its row's, or else its folders', or train.

    It may still be `eval`, which `settle` makes val or test.
    """
    return _split(sample.origin.split, sample.split or sample.folder_split)


@cache
def _split(of_origin: str | None, own: str | None) -> str:
    return strictest([of_origin, own]) or "train"


def settle(table: SampleTable, multilabel: bool = False) -> Source:
    splits = _by_split(table.samples)
    notes = _place_eval(splits, table)
    left_out = _leave_out_unlabelled(splits, table)
    not_for_training = _ensure_train(splits, table)
    _refuse_images_on_both_sides(splits)
    _refuse_empty_column(splits["train"])
    origins = {split: _origins(samples) for split, samples in splits.items()}

    reading = (SeveralLabels if multilabel else OneLabel)(splits, table)
    names = {split: reading.names_by_image(samples) for split, samples in splits.items()}
    classes, numbers = number_classes(names, table)
    places = {split: reading.in_order(own, numbers) for split, own in names.items()}
    images = {
        split: _images(table, own, reading.encode([names[split][place] for place in own], numbers, classes))
        for split, own in places.items()
    }
    groups, guessed_groups = _groups(splits, names, places, table)
    is_as_text = table.classes is None and all(map(is_number, classes)) and not has_number_labels(table)
    account = Account(
        origins,
        table.unused + left_out,
        not_for_training,
        notes,
        guessed_groups=guessed_groups,
        has_class_columns=multilabel and table.samples[0].origin.has_class_columns,
        guessed_order=is_as_text and not table.stored_classes,
    )
    return Source(
        classes,
        images["train"],
        images.get("val"),
        images.get("test"),
        account=account,
        groups=groups.pop("train", None),
        held_out_groups=groups,
    )


def _by_split(samples: Sequence[Sample]) -> _Splits:
    splits: _Splits = defaultdict(list)
    for sample in samples:
        splits[split_of(sample)].append(sample)
    overruled = Counter(
        (sample.origin.path, sample.folder_split)
        for sample in splits.get("train", ())
        if sample.folder_split not in (None, "train")
    )
    for (path, split), count in overruled.items():
        log.warning(
            "%s puts %d images from %s folders in train, and they are trained on.", path, count, split
        )
    return dict(splits)


def _place_eval(splits: _Splits, table: SampleTable) -> tuple[str, ...]:
    """It is the test split, as for Hugging Face, unless the data has one of those and no val."""
    if "eval" not in splits:
        return ()
    split = table.eval_as or ("val" if "test" in splits and "val" not in splits else "test")
    own = {*map(id, splits.pop("eval")), *map(id, splits.get(split, ()))}
    splits[split] = [sample for sample in table.samples if id(sample) in own]
    other = "val" if split == "test" else "test"
    return () if table.eval_as else (f"eval is read as {split} (dataset.eval_as={other} changes that)",)


def _refuse_empty_column(train: Sequence[Sample]) -> None:
    origin = train[0].origin
    if origin.label_column and not any(sample.labels for sample in train):
        raise UserError(
            f"Cannot use {origin.path}: its label column {origin.label_column!r} is empty. "
            "If another has the labels, add dataset.columns.label=NAME."
        )


def _origins(samples: Sequence[Sample]) -> str:
    return some(dict.fromkeys(sample.origin.name for sample in samples), 3)


def _leave_out_unlabelled(splits: _Splits, table: SampleTable) -> list[str]:
    """Competitions publish their test images with empty labels, or with -1. Returns what was left out."""
    cells = {split: {sample.labels for sample in samples} for split, samples in splits.items()}
    known = {name for cell in cells.get("train", ()) for name in items_of(cell)}
    known.update(table.classes if isinstance(table.classes, list) else ())
    left_out = []
    for split in [split for split in splits if split != "train"]:
        is_empty = all(cell == "" or is_missing_mark(cell) for cell in cells[split])
        is_hidden = cells[split] == {"-1"} and "-1" not in known
        if (is_empty or is_hidden) and len(splits) > 1:
            left_out.append(_origins(splits.pop(split)))
            log.warning("%s has no labels, so it is left out.", left_out[-1])
    return left_out


def _ensure_train(splits: _Splits, table: SampleTable) -> str:
    """A lone val or test split stands in for train, to be scored. Returns why it may not train."""
    if "train" in splits:
        return ""
    where = table.root or "The data"
    if len(splits) != 1:
        raise UserError(f"{where} has no training images{', only val and test' if splits else ''}.")
    only, samples = splits.popitem()
    splits["train"] = samples
    if not (table.root and table.root.is_file()):
        return f"{where} has only {only} images. To train on a file of them, point dataset.root at it."
    log.warning("%s is marked as %s. It is all that was given, so it is read as train.", table.root, only)
    return ""


def _refuse_images_on_both_sides(splits: _Splits) -> None:
    for split in ("val", "test"):
        held_out = {sample.image for sample in splits.get(split, ())}
        if not held_out:
            continue
        if both := {sample.image: sample for sample in splits["train"] if sample.image in held_out}:
            first = min(sample.image_name for sample in both.values())
            raise UserError(
                f"The tables put {counted(len(both), 'image')} in both train and {split}: {first}."
            )


def _groups(
    splits: _Splits,
    names: Mapping[str, Mapping[Place, Names]],
    places: Mapping[str, Sequence[Place]],
    table: SampleTable,
) -> tuple[dict[str, Indices], str]:
    """By split, and where they were found if nobody named them."""
    if grouped := [sample for samples in splits.values() for sample in samples if sample.group]:
        by_image = {sample.image: str(sample.group) for sample in grouped}
        groups = {split: [by_image.get(place, "") for place in own] for split, own in places.items()}
        guessed = (column := grouped[0].origin.guessed_group_column) and f"from the column {column}"
    elif table.folder or table.has_paths:
        paths = {split: list(map(_inner_path, own)) for split, own in places.items()}
        classes = {split: [names[split][place] for place in own] for split, own in places.items()}
        groups, guessed = groups_of_paths(paths, classes, table.folder.path if table.folder else "")
    else:
        return {}, ""
    found = numbered(groups, list(map(_name, places["train"]))) if groups else {}
    return found, guessed if found else ""


def _name(place: Place) -> str:
    return place if isinstance(place, str) else place[0].name(place[1])


def _inner_path(place: Place) -> str:
    return place if isinstance(place, str) else _name(place).removeprefix(str(place[0].path))


def _images(table: SampleTable, places: Sequence[Any], labels: Labels) -> Images:
    if table.folder:
        return table.folder.as_images(places, labels)
    if isinstance(places[0], str):
        return FileImages(places, labels)
    containers = list(dict.fromkeys(container for container, _ in places))
    numbers = {container: number for number, container in enumerate(containers)}
    return PackedImages(containers, np.array([(numbers[own], row) for own, row in places]), labels)
