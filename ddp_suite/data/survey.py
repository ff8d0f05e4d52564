"""Finding out what a torch Dataset holds: its kind of image, its labels and its classes.

Workers do the reading. A Dataset that opens a file on first use must not do so in the rank itself, or
the workers that are forked later would share one file position.
"""

import logging
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset
from tqdm import tqdm

from ddp_suite.data.identity import hashed, identity_of
from ddp_suite.data.labels import as_labels, as_text, fits
from ddp_suite.data.preprocessing import Preprocessing
from ddp_suite.data.randomness import Draws, Indices, keeping_random_state
from ddp_suite.data.readers.groups import groups_of_paths, numbered
from ddp_suite.data.source import Source
from ddp_suite.data.statistics import measure_pictures, spread_samples
from ddp_suite.data.torch_images import Label, TorchImages, as_picture
from ddp_suite.data.workers import map_in_workers
from ddp_suite.errors import UserError, some

log = logging.getLogger(__name__)
_PROBES = 32
_REPEATS = 8
_CHUNK = 64
Remember = Callable[[str, Callable[[], list[Label]]], list[Label]]
"""Given a split's name and a way to find its labels, gives them. It may have them from another rank."""


@dataclass(frozen=True)
class _Probe:
    labels: list[Label]
    preprocessing: Preprocessing
    shapes: list[tuple[int, int]]
    is_repeatable: bool
    is_random: bool


def survey(source: Source, workers: int, remember: Remember, holds_out: bool) -> Source:
    """Completes the source's `TorchImages`, and gives it classes if it has none."""
    datasets = [images for images in source.splits().values() if isinstance(images, TorchImages)]
    if not datasets:
        return source
    # By number: a worker inherits the Datasets, and many cannot be pickled.
    probes = map_in_workers(lambda number: _probe(datasets[number]), range(len(datasets)), min(workers, 1))
    for images, probe in zip(datasets, list(probes), strict=True):
        images.preprocessing = probe.preprocessing
        images.shapes = probe.shapes
        images.labels = _labels(images, probe, workers, remember)
        _warn(images, probe, holds_out and images is source.train and "val" not in source.splits())
    _set_places(datasets)
    floats = [images.name for images in datasets if images.preprocessing.from_dataset == "float"]
    if others := floats and [name for name in source.splits() if name not in floats]:
        raise UserError(f"{floats[0]} gives floats, but {others[0]} does not. Give both a like transform.")
    train_classes = _own_classes(source.train.dataset) if isinstance(source.train, TorchImages) else []
    count = max(_class_count(images.labels) for images in source.splits().values())
    if not (source.classes or train_classes) and count > max(1000, len(source.train)):
        raise UserError(f"Labels must number the classes from 0, but one is {count - 1}.")
    classes = source.classes or train_classes or [str(number) for number in range(count)]
    # Stated classes give train's own their order if they hold them all, and else rename them.
    names = classes if train_classes and set(train_classes) <= set(classes) else train_classes
    for images in datasets:
        images.numbers = np.arange(len(classes))
        images.class_count = len(classes)
        _match_classes(images, names)
    return _with_folder_groups(replace(source, classes=classes))


def _set_places(datasets: list[TorchImages]) -> None:
    """A sample's number in the Dataset under any Subsets, and that Dataset's first split and labels."""
    wholes: dict[int, int] = {}
    for images in datasets:
        whole = images.dataset
        numbers = np.arange(len(images))
        while isinstance(whole, Subset):
            numbers = np.array(whole.indices, np.int64)[numbers]
            whole = whole.dataset
        labels = images.labels if whole is images.dataset else _listed_labels(whole)
        kind = f"{images.name} {type(whole).__name__} {len(whole)}".encode()
        known = wholes.setdefault(
            id(whole), identity_of(kind + (b"" if labels is None else labels.tobytes()))
        )
        images.places = hashed(np.full(len(images), known, np.uint64), numbers)


def _with_folder_groups(source: Source) -> Source:
    splits = source.splits()
    paths = {
        name: list(map(os.path.abspath, own.files.names()))
        for name, own in splits.items()
        if isinstance(own, TorchImages) and own.files
    }
    if source.groups is not None or "train" not in paths:
        return source
    if not all(fits(splits[name].labels, len(source.classes)) for name in paths):  # That is refused next.
        return source
    classes = {name: [(label,) for label in as_text(splits[name].labels, source.classes)] for name in paths}
    top = os.path.commonpath({os.path.dirname(path) for own in paths.values() for path in own})  # noqa: PTH120
    groups, guessed = groups_of_paths(paths, classes, top)
    if not (found := numbered(groups, paths["train"])):
        return source
    grouped = replace(source, groups=found.pop("train"), held_out_groups=found)
    return grouped.with_account(guessed_groups=guessed)


def _class_count(labels: Indices) -> int:
    return int(labels.shape[1] if labels.ndim > 1 else 1 + labels.max())


def _probe(images: TorchImages) -> _Probe:
    def read(samples: Indices, epoch: int = 0) -> tuple[list[Any], list[Label]]:
        items = images.items(Draws(0, epoch, samples))
        return [as_picture(image, images.name).cpu() for image, _ in items], [label for _, label in items]

    def reads_the_same(epoch: int) -> bool:
        again, _ = read(samples[:_REPEATS], epoch)
        return all(
            one.nan_to_num().equal(other.nan_to_num()) for one, other in zip(again, pictures, strict=False)
        )

    samples = spread_samples(len(images), _PROBES)
    pictures, labels = read(samples)
    if pictures[0].is_floating_point():
        channels, height, width = pictures[0].shape
        found = Preprocessing(height, (0,) * channels, (1,) * channels, width=width, from_dataset="float")
    else:
        found = replace(measure_pictures([picture.numpy() for picture in pictures]), from_dataset="uint8")
        if len({picture.shape[:2] for picture in pictures}) == 1:  # The Dataset has chosen the size.
            height, width = pictures[0].shape[:2]
            found = replace(found, size=height, width=width, crop_fraction=1)
    shapes = [(picture.shape[0], picture.shape[1]) for picture in pictures]
    return _Probe(
        labels, found, shapes, is_repeatable=reads_the_same(epoch=0), is_random=not reads_the_same(epoch=1)
    )


def _warn(images: TorchImages, probe: _Probe, gives_val: bool) -> None:
    if not probe.is_repeatable:
        log.warning(
            "%s has randomness that seeding torch, NumPy and `random` does not reach, such as a generator of "
            "its own. Its pixels will depend on the rank count, the workers and any resume.",
            images.name,
        )
    if probe.is_random and gives_val:
        log.warning(
            "val is held out from train, so it goes through train's random transforms. Set dataset.val."
        )
    found = probe.preprocessing
    if found.from_dataset == "float" and found.shape[1] <= 4 < found.channels:
        log.warning("%s seems to have its channels last. Floats go to the model as they are.", images.name)


def _labels(images: TorchImages, probe: _Probe, workers: int, remember: Remember) -> Indices:
    """The Dataset's own list if it agrees with the probed samples, or else from one pass over them all."""
    listed = _listed_labels(images.dataset)
    if listed is not None and listed[spread_samples(len(images), _PROBES)].tolist() == probe.labels:
        return listed

    def read(samples: Indices) -> list[Label]:
        return [label for _, label in images.items(Draws(0, 0, samples))]

    def scan() -> list[Label]:
        chunks = np.array_split(np.arange(len(images)), 1 + len(images) // _CHUNK)
        title = f"Reading {images.name}'s labels (a `targets` list would spare this)"
        answers = tqdm(map_in_workers(read, chunks, workers), title, len(chunks), delay=3, mininterval=10)
        return [label for labels in answers for label in labels]

    return as_labels(remember(f"{images.name} {len(images)} {probe.labels}", scan), images.name)


def _listed_labels(dataset: Any) -> Indices | None:
    if isinstance(dataset, Subset):
        whole = _listed_labels(dataset.dataset)
        return None if whole is None else whole[np.array(dataset.indices, dtype=np.int64)]
    if isinstance(dataset, ConcatDataset):
        parts = [labels for part in dataset.datasets if (labels := _listed_labels(part)) is not None]
        return np.concatenate(parts) if len(parts) == len(dataset.datasets) else None
    for name in ("targets", "labels"):
        with suppress(AttributeError, UserError):
            if len(labels := as_labels(getattr(dataset, name), name)) == len(dataset):
                return _transformed(dataset, labels)
    return None


def _transformed(dataset: Any, labels: Indices) -> Indices | None:
    """By its `target_transform`, as torchvision's Datasets have one. None if that takes something else."""
    if not (transform := getattr(dataset, "target_transform", None)):
        return labels
    with suppress(Exception), keeping_random_state():  # The user's code can fail in any way.
        own, places = np.unique(labels, return_inverse=True)
        changed = [np.asarray(transform(label)).tolist() for label in own.tolist()]
        return as_labels(changed, "target_transform")[places] if labels.ndim == 1 else None
    return None


def _own_classes(dataset: Any) -> list[str]:
    """As torchvision's Datasets list them, unless a `target_transform` gives their numbers other meanings."""
    if isinstance(dataset, Subset):
        return _own_classes(dataset.dataset)
    classes = getattr(dataset, "classes", None)
    if not (isinstance(classes, list | tuple | np.ndarray) and len(classes)):
        return []
    numbers = np.arange(len(classes))
    given = _transformed(dataset, numbers)
    is_changed = given is not None and not (
        np.array_equal(given, numbers) or np.array_equal(given, np.eye(len(numbers)))
    )
    return [] if is_changed else [str(name) for name in classes]


def _match_classes(images: TorchImages, train_classes: list[str]) -> None:
    """By name: an ImageFolder that lacks one of train's classes numbers the rest differently."""
    own = _own_classes(images.dataset)
    if not (own and train_classes) or own == train_classes:
        return
    numbers = {name: number for number, name in enumerate(train_classes)}
    if unknown := [name for name in own if name not in numbers]:
        raise UserError(f"{images.name} has classes that train lacks: {some(unknown)}.")
    if not fits(images.labels, len(own)):
        raise UserError(f"{images.name} has labels outside 0 to {len(own) - 1}, its own classes.")
    images.numbers = np.arange(len(own))
    images.renumber(np.array([numbers[name] for name in own]), len(train_classes))
