"""A user's map-style torch Dataset as a split. Each sample is read under a seed of its own."""

import copy
import traceback
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset
from torchvision.datasets import DatasetFolder

from ddp_suite.data.bands import Levels
from ddp_suite.data.decoding import channels_of, to_pixels
from ddp_suite.data.identity import Identities
from ddp_suite.data.images import FileImages, Images
from ddp_suite.data.labels import as_labels, fits, renumbered
from ddp_suite.data.preprocessing import Pictures, Preprocessing
from ddp_suite.data.randomness import Draws, Indices, Purpose, keeping_random_state, seed_all
from ddp_suite.errors import UserError, some

Label = int | list[int]
_IMAGE_KEYS = ("image", "img", "pixel_values")
_LABEL_KEYS = ("label", "target", "labels")


class TorchImages(Images):
    """`ddp_suite.data.survey` finds its labels and its preprocessing, before anything else uses it."""

    preprocessing: Preprocessing
    numbers: Indices
    """Our class number for each of the Dataset's own."""
    class_count: int
    shapes: list[tuple[int, int]]
    """Of a few of its pictures."""
    places: Identities
    """What a sample is known by without files."""

    def __init__(self, dataset: Any, name: str) -> None:
        kind = type(dataset).__name__
        if isinstance(dataset, IterableDataset):
            raise UserError(
                f"{name} is an IterableDataset ({kind}). Exact epochs and resuming need to ask for sample i, "
                "which a stream cannot give. Use a map-style Dataset, with __len__ and __getitem__."
            )
        if isinstance(dataset, DataLoader):
            raise UserError(f"{name} is a DataLoader. Give its Dataset: ddp-suite makes the batches.")
        if isinstance(dataset, str | Mapping) or not all(
            hasattr(dataset, m) for m in ("__len__", "__getitem__")
        ):
            raise UserError(f"{name} must be ArrayImages, FileImages or a map-style Dataset, not {kind}.")
        self.dataset = dataset
        self.name = name
        self._indices = np.arange(len(dataset))

    def __len__(self) -> int:
        return len(self._indices)

    def items(self, draws: Draws) -> list[tuple[Any, Label]]:
        """Each sample's image and label, as the Dataset gives them."""
        items = []
        with keeping_random_state():
            indices = self._indices[draws.samples]
            for index, identity in zip(indices.tolist(), draws.identities(indices).tolist(), strict=True):
                seed_all(draws.seed, Purpose.DATASET, draws.epoch, identity)
                try:
                    sample = self.dataset[index]
                except Exception as error:
                    trace = "".join(traceback.format_exception(error, limit=-3)[1:]).rstrip()
                    raise UserError(f"Cannot read {self.name}[{index}]:\n{trace}") from error
                items.append(_image_and_label(sample, f"{self.name}[{index}]"))
        return items

    def load(self, draws: Draws, preprocessing: Preprocessing) -> tuple[Pictures, Indices]:
        images, own_labels = zip(*self.items(draws), strict=True)
        if odd := [label for label in own_labels if not fits(np.array([label]), len(self.numbers))]:
            raise UserError(f"{self.name} gave the label {odd[0]}, outside 0 to {len(self.numbers) - 1}.")
        pictures = [
            as_picture(image, self.name, preprocessing.channels, preprocessing.decoding.levels)
            for image in images
        ]
        labels = renumbered(as_labels(own_labels, self.name), self.numbers, self.class_count)
        if any(
            picture.is_floating_point() != (preprocessing.from_dataset == "float") for picture in pictures
        ):
            raise UserError(f"{self.name} gives both floats and uint8 or PIL images. Keep to one kind.")
        shapes = {tuple(picture.shape) for picture in pictures}
        if len(shapes) == 1:
            return torch.stack(pictures), labels
        if preprocessing.from_dataset == "float":
            raise UserError(
                f"{self.name} gives floats of several shapes: {some(sorted(shapes))}. Floats go to the model "
                "as they are, so the Dataset's transform must resize them."
            )
        return pictures, labels

    def select(self, samples: Indices) -> "TorchImages":
        chosen = copy.copy(self)
        chosen._indices = self._indices[samples]
        chosen.labels = self.labels[samples]
        chosen.places = self.places[samples]
        chosen.files = None if self.files is None else self.files.select(samples)
        return chosen

    @cached_property
    def files(self) -> FileImages | None:
        """What it reads, if it is made of torchvision's folders."""
        paths = _paths(self.dataset)
        return None if paths is None else FileImages(paths, np.zeros(len(paths)))

    @property
    def identities(self) -> Identities:
        return self.places if self.files is None else self.files.identities

    def renumber(self, numbers: Indices, classes: int) -> None:
        super().renumber(numbers, classes)
        self.numbers = numbers[self.numbers]
        self.class_count = classes

    def names(self) -> list[str]:
        return list(map(str, self._indices))

    def fingerprint(self) -> bytes:
        """Not of pixels: a float transform's last bits differ from one processor to another."""
        return self._indices.tobytes()


def _paths(dataset: Any) -> list[str] | None:
    if isinstance(dataset, Subset):
        whole = _paths(dataset.dataset)
        return whole and [whole[index] for index in dataset.indices]
    if isinstance(dataset, ConcatDataset):
        parts = list(map(_paths, dataset.datasets))
        return [path for part in parts for path in part or ()] if all(parts) else None
    is_listed = isinstance(dataset, DatasetFolder) and len(dataset.samples) == len(dataset)
    return [sample[0] for sample in dataset.samples] if is_listed else None


def _image_and_label(sample: Any, where: str) -> tuple[Any, Label]:
    found = f"a {type(sample).__name__}"
    if isinstance(sample, Mapping):
        found = f"the keys {some(sample)}"
        sample = [
            sample[key] for keys in (_IMAGE_KEYS, _LABEL_KEYS) for key in [k for k in keys if k in sample][:1]
        ]
    if not isinstance(sample, Sequence) or len(sample) < 2:
        raise UserError(f"{where} must be (image, label), or a dictionary with those keys, but is {found}.")
    image, label = sample[:2]
    return image, as_labels([label.tolist() if isinstance(label, Tensor) else label], where)[0].tolist()


def as_picture(image: Any, where: str, channels: int | None = None, levels: Levels | None = None) -> Tensor:
    """Floats as they are, with a first axis of channels. All else as uint8, height x width x channels."""
    if isinstance(image, Image.Image):
        return torch.from_numpy(to_pixels(image, channels or channels_of(image), levels))
    if not isinstance(image, Tensor | np.ndarray) or image.ndim not in (2, 3):
        found = f"{type(image).__name__} {tuple(getattr(image, 'shape', ())) or ''}".strip()
        raise UserError(f"{where} must give a PIL image, or a tensor or array of 2 or 3 axes, not {found}.")
    # Without its subclass, since torchvision's tv_tensors would reach the model.
    picture = image.as_subclass(Tensor) if isinstance(image, Tensor) else torch.from_numpy(image.copy())
    if picture.is_floating_point():
        return picture.float() if picture.dim() == 3 else picture.float()[None]
    if picture.dtype != torch.uint8:
        raise UserError(f"{where} gives {picture.dtype} pixels. Turn them into floats or uint8.")
    if picture.dim() == 2:
        picture = picture[..., None]
    elif _has_channels_first(picture, usually=isinstance(image, Tensor)):
        picture = picture.permute(1, 2, 0)
    if channels not in (None, picture.shape[2]) and {channels, picture.shape[2]} != {1, 3}:
        raise UserError(
            f"{where} gives an image of {picture.shape[2]} channels, where {channels} are wanted."
        )
    return picture.expand(-1, -1, 3) if channels == 3 else picture


def _has_channels_first(picture: Tensor, usually: bool) -> bool:
    """Tensors usually have, and arrays have not. A short axis at one end alone overrules that."""
    is_first_short = picture.shape[0] <= 4
    is_last_short = picture.shape[2] <= 4
    return usually if is_first_short == is_last_short else is_first_short
