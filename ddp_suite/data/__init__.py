"""From files to batches: readers, splits, sample order, augmentation, the loader and its cache."""

from ddp_suite.data.augment import Augment, CropFlip, ResizedCrop, ResizeFlip
from ddp_suite.data.images import ArrayImages, FileImages
from ddp_suite.data.packed import Container
from ddp_suite.data.preprocessing import Preprocessing
from ddp_suite.data.randomness import Draws
from ddp_suite.data.readers.cifar import cifar10, cifar100
from ddp_suite.data.readers.digits import digits
from ddp_suite.data.readers.formats import arrays, folder, parquet, torch_datasets, webdataset
from ddp_suite.data.readers.imagenet import imagenet, tiny_imagenet
from ddp_suite.data.readers.mnist import fashion_mnist, mnist
from ddp_suite.data.readers.samples import Sample, SampleTable
from ddp_suite.data.source import Source

__all__ = [
    "ArrayImages",
    "Augment",
    "Container",
    "CropFlip",
    "Draws",
    "FileImages",
    "Preprocessing",
    "ResizeFlip",
    "ResizedCrop",
    "Sample",
    "SampleTable",
    "Source",
    "arrays",
    "cifar10",
    "cifar100",
    "digits",
    "fashion_mnist",
    "folder",
    "imagenet",
    "mnist",
    "parquet",
    "tiny_imagenet",
    "torch_datasets",
    "webdataset",
]
