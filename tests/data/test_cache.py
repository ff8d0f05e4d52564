"""The decoded cache, broken files and `prepare`, through whole runs."""

import gc
import os
import pickle
import shutil
import tracemalloc

import kit
import numpy as np
import pytest
import torch
from harness import QUIET, TINY, trouble
from PIL import Image

from ddp_suite import data
from ddp_suite.data.cache import Cache
from ddp_suite.data.loader import Loader
from ddp_suite.data.order import evaluation_batches

FOLDER = [*QUIET, "dataset=folder", "dataset.root=photos", "augment=resized_crop", "dataset.image_size=12"]
FOLDER += ["trainer.epochs=2", "trainer.batch_size=8", "backend.nproc=2"]


@pytest.fixture
def photos(shell):
    kit.write_photos(shell.folder / "photos", size=(60, 40), per_class=3)
    return kit.write_photos(shell.folder / "photos", size=(12, 12), per_class=3, seed=1)


def stamps(folder):
    return {
        path: path.stat().st_mtime_ns
        for path in folder.rglob("*")
        if path.suffix not in (".lock", ".identities") and path.is_file()
    }


def test_cache_and_workers_change_no_bit_and_the_data_is_not_touched(shell, photos):
    before, cache = stamps(photos), shell.folder / "cache"
    direct = shell.train(*FOLDER, "loader.cache=false", into="direct")
    assert not list(cache.rglob("*.pixels"))
    assert "train: 16 images, cached" in shell.run("prepare", *FOLDER, "backend=xpu_ccl").output
    prepared = stamps(cache)
    assert shell.train(*FOLDER, "loader.workers=2").bits() == direct.bits()
    assert stamps(cache) == prepared
    assert shell.train(*FOLDER, "loader.cache=rebuild", into="rebuilt").bits() == direct.bits()
    assert stamps(cache).keys() == prepared.keys()
    assert not set(stamps(cache).values()) & set(prepared.values())
    assert stamps(photos) == before


@pytest.mark.slow
def test_own_ranks_share_one_reading_of_the_data(shell):
    shell.train(*TINY, "dataset._target_=kit.counted_patterns", "backend.nproc=2")
    assert (shell.folder / "reads.txt").read_text() == "read\n"


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("augment", [None, data.CropFlip(), data.ResizedCrop()])
def test_files_of_one_size_are_cached_as_an_array_that_gives_the_same_batches(tmp_path, augment, channels):
    files = data.folder(kit.write_photos(tmp_path / "photos", size=(31, 23))).train
    preprocessing = data.Preprocessing(12, (0,) * channels, (1,) * channels, decode_size=20)
    cached = Cache(tmp_path / "cache").decoded(files, "train", preprocessing)
    assert isinstance(cached, data.ArrayImages)
    loaders = (
        Loader(images, preprocessing, torch.device("cpu"), augment=augment) for images in (cached, files)
    )
    ((_, ours),), ((_, direct),) = (loader.batches(evaluation_batches(18, 18, 0, 1)) for loader in loaders)
    assert torch.equal(ours.images, direct.images) and torch.equal(ours.targets, direct.targets)


def assert_cache_matches(cache, photos, preprocessing):
    files = data.folder(photos).train
    cached, samples = cache.decoded(files, "train", preprocessing), torch.arange(len(files)).numpy()
    assert cached is not files
    torch.testing.assert_close(list(cached.read(samples, preprocessing)), files.read(samples, preprocessing))


def test_the_cache_follows_files_and_settings_and_survives_an_interrupted_build(shell, photos):
    cache, colour = Cache(shell.folder / "cache"), data.Preprocessing(12, (0,) * 3, (1,) * 3, decode_size=24)
    assert_cache_matches(cache, photos, colour)
    shutil.copy(photos / "red/red_0_0.png", photos / "blue/blue_0_0.png")
    assert_cache_matches(cache, photos, colour)
    (pixels,) = cache.folder.glob("*.pixels")
    os.truncate(pixels, 100)
    assert_cache_matches(cache, photos, colour)
    pixels.with_suffix(".json").unlink()
    pixels.rename(pixels.with_name(f".{pixels.name}.partial"))
    assert_cache_matches(cache, photos, colour)
    assert not list(cache.folder.glob(".*partial"))
    assert_cache_matches(cache, photos, data.Preprocessing(8, (0,), (1,), decode_size=16))


def test_the_cache_notices_an_edit_that_keeps_a_files_size(tmp_path):
    cache, colour = Cache(tmp_path / "cache"), data.Preprocessing(4, (0,) * 3, (1,) * 3)
    (file := tmp_path / "photos/one/picture.bmp").parent.mkdir(parents=True)
    for second, name in enumerate(("red", "blue")):
        Image.new("RGB", (4, 4), name).save(file)
        os.utime(file, (second, second))
        assert_cache_matches(cache, tmp_path / "photos", colour)


@pytest.mark.slow
@pytest.mark.parametrize("mode", [False, True])
def test_memory_does_not_grow_with_the_pixels_on_disk(tmp_path, mode):
    one = kit.write_photos(tmp_path / "photos", per_class=1, size=(200, 200)) / "red/red_0_0.png"
    preprocessing = data.Preprocessing(16, (0,) * 3, (1,) * 3)

    def peak(count):
        tracemalloc.start()
        images = Cache(tmp_path / "cache", mode).decoded(
            data.FileImages([one] * count, [0] * count), "x", preprocessing
        )
        batches = Loader(images, preprocessing, torch.device("cpu")).batches(
            evaluation_batches(count, 8, 0, 1)
        )
        assert sum(len(batch.targets) for _, batch in batches) == count
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    few = 32 * (os.cpu_count() or 1)
    assert peak(few + 400) - peak(few) < 400 * 200 * 200 * 3 / 10


@pytest.mark.slow
@pytest.mark.parametrize(
    "how", ["loader.cache=true", "loader.cache=false", "loader.cache=false loader.workers=1"]
)
def test_a_broken_file_stops_the_run_and_is_named(shell, photos, how):
    (photos / "red/half.png").write_bytes((photos / "red/red_0_0.png").read_bytes()[:200])
    assert "red/half.png" in shell.refuse("train", *FOLDER, *how.split())


@pytest.mark.slow
def test_skipping_broken_files_gives_the_run_without_them(shell, photos):
    clean = shell.train(*FOLDER, into="clean")
    (photos / "red/empty.jpg").touch()
    (photos / "blue/text.png").write_text("not found")
    assert "2 files cannot be read" in shell.refuse("prepare", *FOLDER)
    run = shell.train(*FOLDER, "dataset.skip_broken=true")
    assert run.output.count("Skipping 2 broken files") == 1
    assert run.result["skipped_files"] == 2
    assert run.bits() == clean.bits()


@pytest.mark.slow
def test_every_cut_of_the_data_shares_one_entry(shell, photos):
    shell.run("prepare", *FOLDER)
    built, other_cut = stamps(shell.folder / "cache"), ["dataset.split_seed=1", "dataset.val_fraction=0.3"]
    run = shell.train(*FOLDER, *other_cut)
    shell.run("evaluate", "checkpoint=run", "split=val")
    assert stamps(shell.folder / "cache") == built and len(list(shell.folder.rglob("*.pixels"))) == 1
    assert run.bits() == shell.train(*FOLDER, *other_cut, "loader.cache=false", into="direct").bits()


@pytest.mark.slow
def test_the_limit_removes_the_entry_unused_the_longest_and_what_killed_builds_left(shell):
    folder, entries = shell.folder / "kept", {}
    job = ["prepare", "dataset=folder", "loader.cache_dir=kept", "loader.cache_limit_gb=4e-5"]  # Two entries.
    for name in "abc":
        kit.write_photos(shell.folder / name)
    for name in "ab":
        shell.run(*job, f"dataset.root={name}")
        (entries[name],) = set(folder.glob("*.pixels")) - set(entries.values())
    left, foreign = folder / f".{'0' * 24}.pixels.partial", folder / "notes.pixels"
    left.touch()
    foreign.touch()
    for name in "ac":
        shell.run(*job, f"dataset.root={name}")
    assert [file.exists() for file in (entries["a"], entries["b"], left, foreign)] == [
        True,
        False,
        False,
        True,
    ]
    assert "read from files" in shell.run(*job, "dataset.root=b", "loader.cache_limit_gb=1e-5").output


@pytest.mark.slow
def test_splits_that_only_together_pass_the_limit_do_not_remove_each_other(shell):
    for seed, split in enumerate(("train", "val", "test")):
        kit.write_photos(shell.folder / "photos" / split, seed=seed)
    job = ["prepare", "dataset=folder", "dataset.root=photos", "loader.cache_limit_gb=4e-5"]  # Two entries.
    assert "test: 18 images, read from files" in shell.run(*job).output
    built = stamps(shell.folder / "cache")
    shell.run(*job)
    assert stamps(shell.folder / "cache") == built and len(list(shell.folder.rglob("*.pixels"))) == 2


def packed(folder, seed):
    """A compressed tar, whose plain copy has 40 kB."""
    kit.write_photos(folder / f"photos{seed}", seed=seed)
    return shutil.make_archive(folder / "photos", "gztar", folder / f"photos{seed}")


def pixels_of(source):
    return source.train.read(np.arange(18), data.Preprocessing(16, (0,) * 3, (1,) * 3))


def test_a_copy_stays_while_a_job_reads_it_in_any_process_and_goes_afterwards(tmp_path):
    def prune_as_another_job():
        gc.collect()
        Cache(tmp_path / "cache", limit_bytes=1).prune()

    source = data.folder(packed(tmp_path, 0), cache=Cache(tmp_path / "cache"))
    expected = pixels_of(source)
    source = pickle.loads(pickle.dumps(source))  # As the check before the start hands it to the ranks.
    prune_as_another_job()
    data.folder(packed(tmp_path, 1), cache=Cache(tmp_path / "cache"))  # The tar has changed since.
    torch.testing.assert_close(pixels_of(source), expected)
    del source
    prune_as_another_job()
    assert not [*tmp_path.glob("cache/*.copy"), *tmp_path.glob("cache/lease*")]


@pytest.mark.slow
def test_a_second_job_does_not_take_the_copy_that_the_first_streams_from(shell, photos):
    for name, colour in kit.COLOURS.items():  # Their tar fits in the cache, and their pixels do not.
        (folder := shell.folder / "plain" / name).mkdir(parents=True)
        for number in range(3):
            Image.new("RGB", (100, 100), (colour[0] + number, *colour[1:])).save(folder / f"{number}.png")
    tar = shutil.make_archive(shell.folder / "plain", "gztar", shell.folder / "plain")
    job = [*QUIET, "dataset=folder", "loader.cache_limit_gb=4e-5", "backend.nproc=1", "trainer.epochs=2"]
    first = shell.start("train", *job, f"dataset.root={tar}", *trouble("pause", 1))
    first.wait_for((shell.folder / "troubled").exists)
    assert "cached" in shell.run("prepare", *job, "dataset.root=photos", "loader.cache=true").output
    (shell.folder / "go-on").touch()
    assert "Finished after 2 steps" in first.wait().output


def test_the_limit_counts_all_of_a_jobs_copies(tmp_path):
    cache = Cache(tmp_path, limit_bytes=1200)
    copies = [cache.copy(f"shard {n}", "stamp", 500, lambda file: file.write(bytes(500))) for n in range(6)]
    assert [bool(copy and copy.exists()) for copy in copies] == [True] * 2 + [False] * 4


def test_what_is_cached_is_for_its_owner_alone(tmp_path):
    cache = Cache(tmp_path / "cache")
    files = data.folder(packed(tmp_path, 0), cache=cache).train
    cache.decoded(files, "train", data.Preprocessing(8, (0,), (1,)))
    kept = [cache.folder, *(file for file in cache.folder.iterdir() if file.suffix != ".lock")]
    assert {(file.suffix, file.stat().st_mode & 0o077) for file in kept} == {
        (suffix, 0) for suffix in ("", ".copy", ".identities", ".json", ".pixels")
    }
