"""The same images and transform through torchvision and DataLoader, as a hand-written script has them."""

from collections.abc import Callable
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset
from torchvision import transforms
from torchvision.transforms import InterpolationMode

from ddp_suite.data.augment import Augment, CropFlip, ResizedCrop, ResizeFlip
from ddp_suite.data.images import ArrayImages, FileImages, Images
from ddp_suite.data.preprocessing import Preprocessing


class Reference(Dataset[tuple[Tensor, int]]):
    """Reads files as ImageFolder does, and arrays as CIFAR10 does."""

    def __init__(
        self, images: ArrayImages | FileImages, preprocessing: Preprocessing, augment: Augment
    ) -> None:
        self._images = images
        self._labels = images.labels.tolist()
        self._pixels = images.pixels.squeeze(3).numpy() if isinstance(images, ArrayImages) else None
        self._mode = "L" if preprocessing.channels == 1 else "RGB"
        to_floats = [transforms.ToTensor()]
        if augment.transforms:
            to_floats = [
                transforms.PILToTensor(),
                *augment.transforms,
                transforms.ConvertImageDtype(torch.float),
            ]
        is_fitted = preprocessing.crop_fraction == 1 and (
            self._pixels is not None and self._pixels.shape[1:3] == (preprocessing.size,) * 2
        )
        geometry = _geometry(augment, preprocessing, is_fitted)
        self._transform = transforms.Compose(
            [*geometry, *to_floats, transforms.Normalize(preprocessing.mean, preprocessing.std)]
        )

    @classmethod
    def of(cls, images: Images, preprocessing: Preprocessing, augment: Augment) -> "Reference | None":
        """None for the user's own kind of images or geometry, which torchvision has no twin of."""
        is_known = type(augment) in (Augment, ResizeFlip, CropFlip, ResizedCrop)
        is_known = (
            is_known
            and preprocessing.channels in (1, 3)
            and not (preprocessing.fitting or preprocessing.width)
        )
        return (
            cls(images, preprocessing, augment)
            if is_known and isinstance(images, ArrayImages | FileImages)
            else None
        )

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, sample: int) -> tuple[Tensor, int]:
        if isinstance(self._images, FileImages):
            with Image.open(self._images.path(sample)) as file:
                picture = file.convert(self._mode)
        else:
            assert self._pixels is not None
            picture = Image.fromarray(self._pixels[sample])
            picture = picture if picture.mode == self._mode else picture.convert(self._mode)
        return self._transform(picture), self._labels[sample]


def _geometry(augment: Augment, preprocessing: Preprocessing, is_fitted: bool) -> list[Callable[..., Any]]:
    size = preprocessing.size
    mode = InterpolationMode(preprocessing.interpolation)
    steps = (
        []
        if is_fitted
        else [transforms.Resize(preprocessing.shorter_side, mode), transforms.CenterCrop(size)]
    )
    if isinstance(augment, ResizedCrop):
        steps = [transforms.RandomResizedCrop(size, augment.scale, augment.ratio, mode)]
    elif isinstance(augment, CropFlip):
        steps.append(transforms.RandomCrop(size, augment.padding))
    flips = getattr(augment, "flip", isinstance(augment, ResizeFlip))
    return [*steps, transforms.RandomHorizontalFlip()] if flips else steps
