"""Deep and multi-band images, and pictures of another shape than the model's."""

import csv

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from harness import QUIET
from PIL import Image, ImageOps

from ddp_suite import data
from ddp_suite.data.builder import DataBuilder
from ddp_suite.data.decoding import BrokenImage, decode
from ddp_suite.data.settings import DatasetSettings, LoaderSettings
from ddp_suite.errors import UserError

pytestmark = pytest.mark.usefixtures("own_cache")
RAMP = np.tile(np.linspace(0, 1, 64, dtype=np.float32), (64, 1))
LEVELS = (255 * RAMP[..., None]).round()
COLOUR = np.dstack([RAMP, RAMP.T, 1 - RAMP])
BANDS = np.dstack([np.roll(RAMP, 4 * band, axis=1) for band in range(13)])


def tiff(values, **options):
    return lambda path: tifffile.imwrite(path, values, **options)


def png(values):
    return lambda path: path.write_bytes(imagecodecs.png_encode(values.round().astype(np.uint16)))


def uint16(values):
    return values.round().astype(np.uint16)


FILES = {
    "float past 1": (tiff(RAMP * 1.02), RAMP),
    "kelvin": (tiff(290 + 20 * RAMP), RAMP),
    "decibel": (tiff(25 * RAMP.astype(np.float64) - 25), RAMP),
    "signed CT": (tiff((1400 * RAMP - 1000).astype(np.int16), compression="lzw"), RAMP),
    "white is 0": (tiff(uint16(65535 * RAMP), photometric="miniswhite"), 1 - RAMP),
    "turned": (tiff(uint16(4095 * RAMP), extratags=[(274, "H", 1, 6)]), np.rot90(RAMP, -1)),
    **{f"{bits} bits in a PNG": (png((2**bits - 1) * RAMP), RAMP) for bits in (8, 10, 12)},
    "12-bit colour PNG": (png(4095 * COLOUR), COLOUR),
    "12-bit colour TIFF": (tiff(uint16(4095 * COLOUR), photometric="rgb"), COLOUR),
    "bands by pixel": (tiff(uint16(9000 * BANDS), photometric="minisblack", planarconfig="contig"), BANDS),
    "bands by plane": (
        tiff(uint16(9000 * BANDS).transpose(2, 0, 1), photometric="minisblack", planarconfig="separate"),
        BANDS,
    ),
    "bands by page": (tiff(BANDS.transpose(2, 0, 1)), BANDS),
    "a fourth band called alpha": (tiff(uint16(199 * BANDS[..., :4] * 9), photometric="rgb"), BANDS[..., :4]),
    "near infrared": (
        tiff((255 * BANDS[..., :4]).round().astype(np.uint8), photometric="rgb", extrasamples=[0]),
        BANDS[..., :4],
    ),
}


def prepared(source, of_weights=None, **settings):
    builder = DataBuilder(lambda _: source, "x", DatasetSettings(**settings), LoaderSettings(cache=False))
    return builder.preprocessing(source, of_weights)


def read(paths, **settings):
    source = data.Source("ab", data.FileImages(paths, [0] * len(paths)))
    return [p.numpy() for p in source.train.read(np.arange(len(paths)), prepared(source, **settings))]


@pytest.mark.parametrize("name", FILES)
def test_every_level_and_band_is_kept(tmp_path, name):
    save, expected = FILES[name]
    save(tmp_path / "image")
    (found,) = read([tmp_path / "image"])
    assert found.shape == np.atleast_3d(expected).shape
    assert abs(found - 255 * np.atleast_3d(expected)).max() <= 1


def test_one_range_serves_all_images_and_can_be_given(tmp_path):
    paths = [tmp_path / "dim.tif", tmp_path / "bright.tif"]
    for path, peak in zip(paths, (0.8, 4), strict=True):
        tifffile.imwrite(path, peak * RAMP)
    assert [picture.max() for picture in read(paths)] == [51, 255]
    assert [picture.max() for picture in read(paths, value_range=(0, 2))] == [102, 255]


def save_scenes(folder, scenes):
    paths = [folder / f"{number}.tif" for number in range(len(scenes))]
    for path, values in zip(paths, scenes, strict=True):
        tifffile.imwrite(
            path, values, photometric="minisblack", planarconfig="contig" if values.ndim > 2 else None
        )
    return paths


def assert_keeps_the_signal(found, values):
    """The levels are many, and in the order of the values."""
    order = np.argsort(values, axis=None)
    assert len(np.unique(found)) >= 48 and (np.diff(found.ravel()[order].astype(int)) >= 0).all()


def test_an_index_band_keeps_its_levels_beside_reflectances(tmp_path):
    scenes = (np.random.default_rng(0).random((12, 16, 16, 4)) * [4000, 4000, 4000, 1]).astype(np.float32)
    found = np.stack(read(save_scenes(tmp_path, scenes)))
    assert abs(found - scenes / [4000, 4000, 4000, 1] * 255).max() <= 1.5


@pytest.mark.parametrize(
    ("kind", "marks"),
    [
        (np.float32, [-9999]),
        (np.float32, [-3.4e38]),
        (np.float32, [np.nan, 1e20]),
        (np.float32, [-7777, -8888]),
        (np.int16, [-32768, 32767]),
        (np.uint16, [65535]),
        (np.uint16, [61234]),
    ],
)
def test_marks_for_missing_data_cost_the_rest_few_levels(tmp_path, kind, marks):
    scenes = np.random.default_rng(0).uniform(100, 400, (12, 16, 16)).astype(kind)
    is_real = np.ones(scenes.shape, bool)
    for number, mark in enumerate(marks):
        scenes[:, 5 * number : 5 * number + 5] = scenes[0] = mark  # A third of each, and all of one.
        is_real[:, 5 * number : 5 * number + 5] = is_real[0] = False
    found = np.stack(read(save_scenes(tmp_path, scenes)))[..., 0]
    assert len(np.unique(found[is_real])) > 150
    assert_keeps_the_signal(found[is_real], scenes[is_real])


@pytest.mark.parametrize("bright", [(1200, 2000), (50000, 60000)])
def test_a_rare_bright_class_is_not_clipped_and_flattens_no_other(tmp_path, bright):
    generator = np.random.default_rng(0)
    scenes = generator.integers(0, 1000, (400, 8, 8), np.uint16)
    scenes[1:3] = generator.integers(*bright, (2, 8, 8))  # Between those that a sample of 128 looks at.
    found = np.stack(read(save_scenes(tmp_path, scenes)))[..., 0]
    assert_keeps_the_signal(found[3:], scenes[3:])
    assert found[1:3].min() > found[3:].max() and len(np.unique(found[1:3])) > 16


@pytest.mark.parametrize("count", [2, 300])
@pytest.mark.parametrize("spread", [0, 3000])
def test_ordinary_images_get_one_straight_range(tmp_path, count, spread):
    generator = np.random.default_rng(0)
    scenes = generator.normal(generator.uniform(5000, 5000 + spread, (count, 1, 1)), 500, (count, 8, 8))
    source = data.Source("ab", data.FileImages(save_scenes(tmp_path, scenes), [0] * count))
    assert prepared(source).value_range == (scenes.min(), scenes.max())


def test_small_bright_spots_stay_apart_beside_a_mark(tmp_path):
    scenes = np.random.default_rng(0).normal(200, 30, (40, 32, 32)).astype(np.uint16)
    scenes[:, :2, :2] = np.resize([1500, 1700], 40)[:, None, None]
    scenes[:, -1] = 61234
    found = np.stack(read(save_scenes(tmp_path, scenes))).astype(int)
    assert found[1, 0, 0] - found[0, 0, 0] > 10 and len(np.unique(found)) > 64


def test_a_mark_beside_few_values_does_not_merge_them(tmp_path):
    scenes = np.random.default_rng(0).integers(0, 5, (8, 8, 8)).astype(np.int16)
    scenes[:, 0] = -3000
    levels = np.unique(read(save_scenes(tmp_path, scenes))).astype(int)
    assert len(levels) == 6 and np.diff(levels).min() > 10


@pytest.mark.parametrize(("peak", "expected"), [(150, (0, 200)), (2000, (0, 2000))])
def test_the_weights_range_stays_unless_it_would_clip_the_new_data(tmp_path, peak, expected):
    source = data.Source("ab", data.FileImages(save_scenes(tmp_path, [peak * RAMP]), [0]))
    assert prepared(source, data.Preprocessing(8, (0,), (1,), value_range=(0, 200))).value_range == expected


@pytest.mark.parametrize("suffix", ["tif", "png"])
@pytest.mark.parametrize("kind", [np.uint8, np.uint16])
def test_an_alpha_that_is_nowhere_opaque_is_a_band_in_all_images(tmp_path, suffix, kind):
    peak = np.iinfo(kind).max
    scenes = np.random.default_rng(0).integers(0, peak, (5, 8, 8, 4), kind)
    scenes[0, 0, 0] = [0, 0, 0, peak]  # A cloud.
    paths = [tmp_path / f"{number}.{suffix}" for number in range(5)]
    for path, values in zip(paths, scenes, strict=True):
        if suffix == "png":
            path.write_bytes(imagecodecs.png_encode(values))
        else:
            tifffile.imwrite(path, values, photometric="rgb", extrasamples=["unassalpha"])
    assert abs(np.stack(read(paths)) - scenes / peak * 255).max() <= 0.51
    assert read(paths[:1])[0].shape == (8, 8, 3) and read(paths[:1], channels=4)[0].shape == (8, 8, 4)


def test_weights_for_colour_lose_no_band_unless_told_to(tmp_path):
    paths = save_scenes(tmp_path, np.ones((2, 8, 8, 4), np.uint8))
    source, for_colour = (
        data.Source("ab", data.FileImages(paths, [0, 1])),
        data.Preprocessing(8, (0,) * 3, (1,) * 3),
    )
    assert prepared(source, for_colour).channels == 4
    with pytest.raises(UserError, match="4 bands, but the weights take 1"):
        prepared(source, data.Preprocessing(8, (0,), (1,)))
    assert prepared(source, for_colour, channels=3).channels == 3


def test_a_model_without_a_range_sees_what_it_did_and_is_warned(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("ddp_suite.data.bands._warnings", iter(range(8)))
    tifffile.imwrite(tmp_path / "a.tif", uint16(4095 * RAMP))
    assert np.array_equal(decode(str(tmp_path / "a.tif"), 1)[..., 0], (uint16(4095 * RAMP) / 257).round())
    assert "values from 0 to 4095, which are read as 0 to 65535" in caplog.text


@pytest.mark.slow
def test_bands_train_and_predict_with_the_runs_range(shell):
    generator = np.random.default_rng(0)
    for number in range(48):
        values = generator.integers(100, 140, (8, 8, 5), dtype=np.uint16)
        values[..., 4] += 60 * (number % 2)  # Only the last band tells the classes apart.
        (folder := shell.folder / "scenes" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(folder / f"{number}.tif", values, photometric="minisblack", planarconfig="contig")
    job = [
        "dataset=folder",
        "dataset.root=scenes",
        "augment=none",
        "trainer.batch_size=8",
        "trainer.epochs=6",
    ]
    run = shell.train(*QUIET, *job, "backend.nproc=1")
    assert "5x8x8" in run.output and run.checkpoint()["preprocessing"]["value_range"] == (100, 199)
    shell.run("predict", "checkpoint=run", "input=scenes/a", "output=a.csv")
    assert {row["label"] for row in csv.DictReader((shell.folder / "a.csv").open())} == {"a"}
    assert run.result["val"]["accuracy"] == 1


def test_a_tiff_that_cannot_be_read_is_called_a_tiff(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", RAMP.astype(np.complex64))
    for content in (path.read_bytes(), path.read_bytes()[:12]):
        path.write_bytes(content)
        with pytest.raises(BrokenImage, match="it is a TIFF"):
            decode(str(path), 1)


def photo(size=(128, 128)):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)).resize(size)


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"subsampling": 0, "quality": 100}])
def test_a_jpeg_may_lack_its_end_marker_and_nothing_more(tmp_path, options):
    photo().save(path := tmp_path / "a.jpg", **options)
    whole, expected = path.read_bytes(), decode(str(path), 3, 32)
    for lacking in (1, 2):
        path.write_bytes(whole[:-lacking])
        assert np.array_equal(decode(str(path), 3, 32), expected)
    for lacking in (8, 100, len(whole) // 2):
        path.write_bytes(whole[:-lacking])
        with pytest.raises(BrokenImage, match="truncated"):
            decode(str(path), 3, 32)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.parametrize("exif", [b"garbage!", b"II*\0\xff\xff\xff\x7f", b"MM\0*\0\0\0\x08\0\x09\x01"])
def test_malformed_exif_spoils_no_picture(tmp_path, suffix, exif):
    photo().save(tmp_path / f"good.{suffix}")
    photo().save(tmp_path / f"odd.{suffix}", exif=b"Exif\0\0" + exif)
    assert np.array_equal(*(decode(str(tmp_path / f"{name}.{suffix}"), 3) for name in ("good", "odd")))


def test_heic(tmp_path):
    pytest.importorskip("pillow_heif").from_pillow(photo()).save(tmp_path / "a.heic", quality=-1, chroma=444)
    assert abs(decode(str(tmp_path / "a.heic"), 3).astype(int) - photo()).mean() < 2


@pytest.mark.parametrize("fit", ["crop", "squash", "pad"])
@pytest.mark.parametrize("size", [(32, 32), (16, 40)])
def test_each_fit_is_pillows(fit, size, caplog):
    wide = photo((160, 40))
    source = data.Source("ab", data.ArrayImages(np.array(wide)[None], [0]))
    preprocessing = prepared(source, image_size=size, fit=fit, mean=[0.2])
    expected = {
        "crop": ImageOps.fit(wide, size[::-1], Image.Resampling.BILINEAR),
        "squash": wide.resize(size[::-1], Image.Resampling.BILINEAR),
        "pad": ImageOps.pad(wide, size[::-1], Image.Resampling.BILINEAR, color=(51, 51, 51)),
    }[fit]
    assert abs(preprocessing.fit(source.train.pixels)[0].numpy().astype(int) - expected).max() <= 2
    assert not caplog.text


@pytest.mark.parametrize("shape", [(16, 30), (30, 16), (32, 128)])
@pytest.mark.parametrize(
    ("of_weights", "settings"),
    [(None, {}), (None, {"image_size": 24}), (data.Preprocessing(24, (0,), (1,), 0.875), {})],
)
def test_both_ends_of_a_long_picture_are_kept_by_default(shape, of_weights, settings):
    pixels = np.zeros((2, *shape), np.uint8)
    pixels[0, :3, :3] = pixels[1, -3:, -3:] = 255
    source = data.Source("ab", data.ArrayImages(pixels, [0, 1]))
    preprocessing = prepared(source, of_weights, **settings)
    assert preprocessing.size == (24 if of_weights or settings else max(shape))
    assert (preprocessing.fit(source.train.pixels).flatten(1).amax(1) > 60).all()
    assert not prepared(source, of_weights, fit="crop", **settings).fit(source.train.pixels).any()


def test_photos_of_three_to_two_are_still_cropped():
    source = data.Source("ab", data.ArrayImages(np.zeros((2, 333, 500), np.uint8), [0, 1]))
    assert (prepared(source).fitting, prepared(source).size) == (None, 224)


@pytest.mark.parametrize("settings", [{"fit": "squash"}, {"image_size": (8, 32)}])
def test_a_random_crop_of_the_whole_area_shows_what_evaluation_does(settings):
    source = data.Source(
        "ab", data.ArrayImages(np.tile(LEVELS[:16, :, 0], (4, 1, 1)).astype(np.uint8), [0] * 4)
    )
    preprocessing, whole = prepared(source, **settings), data.ResizedCrop((1, 1), (1, 1), flip=False)
    found = whole(source.train.pixels, data.Draws(0, 0, np.arange(4)), preprocessing)
    torch.testing.assert_close(found, preprocessing.fit(source.train.pixels), atol=3, rtol=0)
