"""A user's own torch Dataset, and the labels of any split."""

import random

import kit
import numpy as np
import pytest
import torch
from harness import TINY
from PIL import Image
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, random_split
from torchvision.datasets import ImageFolder

from ddp_suite import UserError
from ddp_suite.data import ArrayImages, Augment, FileImages, Source
from ddp_suite.data.builder import DataBuilder
from ddp_suite.data.order import MicroBatch
from ddp_suite.data.settings import DatasetSettings, LoaderSettings

PIXELS = np.random.RandomState(0).randint(0, 256, (12, 6, 10, 3), dtype=np.uint8)
LABELS = [number % 3 for number in range(12)]


class Samples(Dataset):
    def __init__(self, sample):
        self.sample = sample

    def __len__(self):
        return len(PIXELS)

    def __getitem__(self, index):
        return self.sample(index)


def prepared(read, workers=0, **settings):
    builder = DataBuilder(
        lambda _: read(), "own", DatasetSettings(val_fraction=0, **settings), LoaderSettings(workers, False)
    )
    source = builder.training_source()
    return builder.prepare(source, builder.preprocessing(source, None))


def load(data, samples=range(12), split="train", epoch=0, seed=0):
    loader = data.loader(split, torch.device("cpu"), 1, Augment(), seed)
    ((_, batch),) = loader.batches(iter([MicroBatch(np.array(samples), epoch=epoch)]))
    return batch


@pytest.mark.parametrize(
    "sample",
    [
        lambda i: (Image.fromarray(PIXELS[i]), LABELS[i]),
        lambda i: (PIXELS[i], np.int64(LABELS[i])),
        lambda i: (torch.from_numpy(PIXELS[i]).permute(2, 0, 1), torch.tensor(LABELS[i]), "a path"),
        lambda i: {"image": PIXELS[i], "label": float(LABELS[i])},
    ],
)
def test_uint8_images_keep_their_shape_and_are_normalised(sample):
    batch = load(prepared(lambda: Samples(sample), mean=[0.5], std=[0.25]))
    torch.testing.assert_close(batch.images, kit.normalised(PIXELS))
    assert batch.targets.tolist() == LABELS


@pytest.mark.parametrize("shape", [(1, 6, 10), (5, 10, 6), (13, 4, 4)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_floats_reach_the_model_as_they_are(shape, dtype):
    images = torch.randn(12, *shape, dtype=dtype) * 1000
    assert load(prepared(lambda: TensorDataset(images, torch.tensor(LABELS)))).images.equal(images.float())


def test_uint8_images_of_many_channels():
    images = torch.randint(0, 256, (12, 7, 6, 10), dtype=torch.uint8)
    data = prepared(lambda: TensorDataset(images, torch.tensor(LABELS)), mean=[0], std=[1])
    torch.testing.assert_close(load(data).images, images / 255)


def noise(index):
    return torch.tensor([torch.rand(()), np.random.rand(), random.random()]).float().expand(1, 5, 3), LABELS[
        index
    ]


def test_randomness_is_a_function_of_seed_epoch_and_sample():
    data, state = prepared(lambda: Samples(noise)), torch.get_rng_state()
    whole = load(data).images
    assert torch.get_rng_state().equal(state)
    assert load(prepared(lambda: Samples(noise), workers=2), [7, 2]).images.equal(whole[[7, 2]])
    draws = torch.cat([whole, load(data, epoch=1).images, load(data, seed=1).images])[:, 0, 0]
    assert len(draws.unique()) == draws.numel()


@pytest.mark.slow
def test_a_generator_that_seeding_cannot_reach_is_warned_of(shell):
    code = """
import numpy as np

class Own:
    generator = np.random.default_rng()
    def __len__(self):
        return 20
    def __getitem__(self, index):
        return self.generator.random((3, 8, 8)), index % 2
"""
    shell.write({"mine.py": code})
    own = [text for text in TINY if not text.startswith("dataset")]
    run = shell.train(*own, "dataset=torch", "dataset.train={_target_:mine.Own}")
    assert run.output.count("Warning: train has randomness that seeding") == 1


def test_a_random_split_is_the_same_in_every_process():
    def halves():
        return Source(None, *random_split(Samples(lambda i: (PIXELS[i], LABELS[i])), [8, 4]))

    first = load(prepared(halves), range(8)).images
    torch.manual_seed(123)
    assert load(prepared(halves), range(8)).images.equal(first)


def test_classes_are_matched_by_name(tmp_path):
    kit.write_photos(tmp_path / "train", 2)
    kit.write_photos(tmp_path / "val", 2, {"red": kit.COLOURS["red"]})
    data = prepared(lambda: Source(None, ImageFolder(tmp_path / "train"), ImageFolder(tmp_path / "val")))
    assert [data.classes[label] for label in load(data, [0, 1], "val").targets] == ["red", "red"]


def test_a_targets_list_that_the_samples_contradict_is_not_believed():
    dataset = Samples(lambda i: (PIXELS[i], LABELS[i]))
    dataset.targets = [0] * 12
    assert prepared(lambda: dataset).splits["train"].labels.tolist() == LABELS


class Stream(IterableDataset):
    def __iter__(self):
        yield from zip(PIXELS, LABELS, strict=True)


@pytest.mark.parametrize(
    ("read", "cause"),
    [
        (Stream, "IterableDataset.*need to ask for sample i"),
        (lambda: Source(None, DataLoader(Samples(noise))), "Give its Dataset"),
        (lambda: Samples(lambda i: PIXELS[i]), r"must be \(image, label\)"),
        (lambda: Samples(lambda i: (PIXELS[i], 0.5)), "no class number"),
        (lambda: Samples(lambda i: (PIXELS[i], "cat")), "cat"),
        (lambda: Samples(lambda i: (PIXELS[i], i - 1)), "outside 0 to"),
        (lambda: Samples(lambda i: (PIXELS[i].astype(np.int32), LABELS[i])), "int32 pixels"),
        (lambda: Samples(lambda i: (torch.zeros(3, 8, 8 + i), LABELS[i])), "must resize"),
        (lambda: Samples(lambda i: (PIXELS[i], 1 // (i - 5))), r"(?s)train\[5\].*ZeroDivisionError"),
        (lambda: Source(["a", "b"], ArrayImages(PIXELS[:2], [0.9, 1.7])), "no class number"),
        (lambda: Source(["a", "b"], FileImages(["a.png", "b.png", "c.png"], [0, 1])), "3 .* 2 labels"),
    ],
)
def test_is_refused_with_its_cause(read, cause):
    with pytest.raises(UserError, match=cause):
        load(prepared(read))


@pytest.mark.timeout(60)
def test_a_dataset_that_cannot_be_pickled_is_read_by_workers(tmp_path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "scans.h5", "w") as file:
        file["pixels"] = PIXELS
    with h5py.File(tmp_path / "scans.h5") as file:
        dataset = Samples(lambda i: (file["pixels"][i], LABELS[i]))
        batch = load(prepared(lambda: dataset, workers=1, mean=[0.5], std=[0.25]))
    torch.testing.assert_close(batch.images, kit.normalised(PIXELS))
