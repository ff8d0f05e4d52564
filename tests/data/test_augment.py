"""Geometry against torchvision."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional

from ddp_suite.data import ArrayImages, Augment, CropFlip, Preprocessing, ResizedCrop, ResizeFlip
from ddp_suite.data.loader import Loader
from ddp_suite.data.order import MicroBatch
from ddp_suite.data.randomness import Draws
from ddp_suite.data.resampling import resize_boxes
from ddp_suite.errors import UserError

SIZE = 12
PLAIN = Preprocessing(SIZE, (0.0,) * 3, (1.0,) * 3)


def noise(*shape):
    return torch.randint(
        1, 256, (*shape, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(sum(shape))
    )


def planes(picture):
    return picture.movedim(-1, -3)


def draws(count, epoch=0):
    return Draws(0, epoch, np.arange(count))


@pytest.mark.parametrize("shape", [(12, 12), (30, 17), (9, 40), (16, 16)])
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_evaluation_is_resize_centre_crop_and_normalise(shape, interpolation):
    ours, pictures = (
        Preprocessing(SIZE, (0.1, 0.5, 0.7), (0.2, 0.3, 0.4), 0.75, interpolation),
        noise(2, *shape),
    )
    steps = [
        v2.Resize(16, v2.InterpolationMode(interpolation)),
        v2.CenterCrop(SIZE),
        v2.ToDtype(torch.float32, True),
    ]
    expected = v2.Compose([*steps, v2.Normalize(ours.mean, ours.std)])(planes(pictures))
    # Older torchvision resizes bytes through floats on some processors, which moves a level here and there.
    tolerance = 1.01 / (255 * 0.2) if torch.__version__ < "2.10" else 1e-5
    for form in (pictures, list(pictures)):
        torch.testing.assert_close(ours.normalise(ours.fit(form)), expected, atol=tolerance, rtol=1.3e-6)


def test_crop_flip_is_a_padded_crop_and_reaches_every_place_evenly():
    picture = noise(SIZE, SIZE)
    padded, places = functional.pad(planes(picture), [2]), {}
    for top, left, flip in itertools.product(range(5), range(5), (False, True)):
        crop = functional.crop(padded, top, left, SIZE, SIZE)
        places[(functional.horizontal_flip(crop) if flip else crop).contiguous().numpy().tobytes()] = 0
    for output in CropFlip(padding=2)(picture.expand(5000, -1, -1, -1), draws(5000), PLAIN):
        places[planes(output).contiguous().numpy().tobytes()] += 1
    assert 60 < min(places.values()) <= max(places.values()) < 140


@pytest.mark.parametrize("shapes", [[(12, 12)] * 40, [(12, 12), (50, 31), (7, 90), (1, 1)] * 10])
def test_resized_crop_cuts_its_box_as_torchvision_would(shapes):
    pictures, augment = [noise(*shape) for shape in shapes], ResizedCrop(flip=False)
    boxes = augment.boxes(np.array(shapes), draws(40).uniform(23)[:, 1:])
    for picture, box, output in zip(
        pictures, boxes.tolist(), augment(pictures, draws(40), PLAIN), strict=True
    ):
        expected = functional.resized_crop(planes(picture), *box, [SIZE, SIZE])
        assert (planes(output).int() - expected.int()).abs().max() <= 1


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("shape", [(SIZE, SIZE), (5, 7), (50, 31)])
def test_the_products_for_gpus_give_the_cpus_pixels(mode, shape):
    pictures, augment, numbers = noise(40, *shape), ResizedCrop(), draws(40).uniform(23)
    boxes = augment.boxes(np.array([shape] * 40), numbers[:, 1:], aspect=9 / SIZE)
    on_cpu = augment(pictures, draws(40), replace(PLAIN, width=9, interpolation=mode))
    errors = (resize_boxes(pictures, boxes, numbers[:, 0] < 0.5, (SIZE, 9), mode).int() - on_cpu).abs()
    assert errors.max() <= 2
    assert errors.float().mean() < 0.05


@pytest.mark.parametrize("shape", [(64, 64), (100, 300), (400, 10)])
def test_resized_crop_draws_boxes_as_torchvision_does(shape):
    torch.manual_seed(0)
    image, count = torch.zeros(3, *shape), 2000
    theirs = np.array(
        [v2.RandomResizedCrop.get_params(image, [0.08, 1], [3 / 4, 4 / 3]) for _ in range(count)]
    )
    ours = ResizedCrop().boxes(np.array([shape] * count), draws(count).uniform(22))
    assert (ours[:, :2] >= 0).all()
    assert (ours[:, :2] + ours[:, 2:] <= shape).all()
    quantiles = [np.quantile(boxes, [0.1, 0.5, 0.9], axis=0) / (shape * 2) for boxes in (ours, theirs)]
    assert abs(quantiles[0] - quantiles[1]).max() < 0.05


def test_resize_flip_mirrors_about_half():
    pictures = noise(400, SIZE, SIZE)
    output = ResizeFlip()(pictures, draws(400), PLAIN)
    same, mirrored = ((output == other).flatten(1).all(1) for other in (pictures, pictures.flip(2)))
    assert (same ^ mirrored).all()
    assert 160 < mirrored.sum() < 240


@pytest.mark.parametrize(
    "augment", [CropFlip(), ResizedCrop(), ResizeFlip(), Augment(transforms=[v2.RandAugment()])]
)
def test_a_sample_does_not_depend_on_its_company_and_leaves_the_data_and_torchs_generator_alone(augment):
    pictures, part = noise(16, SIZE, SIZE), np.array([9, 2, 5])
    original, state = pictures.clone(), torch.get_rng_state()
    whole = augment(pictures, draws(16), PLAIN)
    assert torch.equal(augment(pictures[part], Draws(0, 0, part), PLAIN), whole[part])
    assert torch.equal(augment(list(pictures), draws(16), PLAIN), whole)
    assert not torch.equal(augment(pictures, draws(16, epoch=1), PLAIN), whole)
    assert torch.equal(pictures, original)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_transform_that_changes_the_type_is_explained():
    with pytest.raises(UserError, match="uint8"):
        Augment(transforms=[v2.ToDtype(torch.float32)])(noise(2, SIZE, SIZE), draws(2), PLAIN)


@pytest.mark.parametrize(
    ("options", "kinds"), [({"mixup": 1}, {1}), ({"cutmix": 1}, {2}), ({"mixup": 1, "cutmix": 1}, {1, 2})]
)
def test_mixed_images_hold_the_share_that_their_labels_get(options, kinds):
    levels = np.array([0, 100, 250], dtype=np.uint8)
    images = ArrayImages(np.broadcast_to(levels[:, None, None, None], (3, SIZE, SIZE, 3)), [0, 1, 2])
    loader, seen = Loader(images, PLAIN, torch.device("cpu"), augment=Augment(**options)), set()
    for _, batch in loader.batches(MicroBatch(np.arange(3), step=step) for step in range(30)):
        expected = batch.own_share * levels + (1 - batch.own_share) * levels[batch.targets.roll(1)]
        assert (255 * batch.images.mean(dim=(1, 2, 3))).tolist() == pytest.approx(expected, abs=1e-3)
        if batch.own_share < 1:
            seen.add(len(batch.images[0].unique()))
    assert seen == kinds


@pytest.mark.parametrize("augment", [CropFlip(0, "alternate"), ResizedCrop((1, 1), (1, 1), "alternate")])
def test_alternating_flips_show_each_image_both_ways_in_any_two_epochs(augment):
    pictures = noise(200, SIZE, SIZE)
    first, second, third = (augment(pictures, draws(200, epoch), PLAIN) for epoch in range(3))
    assert second.equal(first.flip(2)) and third.equal(first)
    assert 70 < (first == pictures).flatten(1).all(dim=1).sum() < 130
    assert augment(pictures[50:53], Draws(0, 1, np.arange(50, 53)), PLAIN).equal(second[50:53])
