"""An image is known by its content, which is read once."""

import hashlib
import os
import shutil
import time

import h5py
import numpy as np
import pytest
from scans import COLOUR, LAYOUTS, Scan, builder, class_folders, encoded, numbers_in, pixels

from ddp_suite import data
from ddp_suite.data import identity
from ddp_suite.data.images import FileImages
from ddp_suite.data.packed import PackedImages

pytestmark = pytest.mark.usefixtures("own_cache")
SCANS = [Scan(n, "ab"[n % 2]) for n in range(12)]


@pytest.fixture
def reads(monkeypatch):
    """The images that were read to be identified, with files counting as settled at once."""
    monkeypatch.setattr(identity, "_CLOCK_TICK_NS", 0)
    names = []
    for kind in (FileImages, PackedImages):

        def noting(images, sample, identify=kind.identity):
            names.append(images.path(sample))
            return identify(images, sample)

        monkeypatch.setattr(kind, "identity", noting)
    return names


def prepared(read):
    building = builder(read, val_fraction=0)
    return building.prepare(building.training_source(), COLOUR)


def test_an_identity_is_the_start_of_the_files_sha256(tmp_path):
    train = prepared(class_folders(tmp_path / "set", SCANS)).source.train
    expected = [hashlib.sha256(encoded(number)).digest()[:8] for number in numbers_in(train)]
    assert train.identities.astype("<u8").tobytes() == b"".join(expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_second_start_reads_nothing_and_a_copy_elsewhere_is_the_same_data(tmp_path, layout, reads):
    read = layout(tmp_path / "set", SCANS)
    first = prepared(read)
    assert prepared(read).content_fingerprint == first.content_fingerprint and len(reads) == 12
    assert prepared(layout(tmp_path / "copy", SCANS)).content_fingerprint == first.content_fingerprint


def test_only_the_file_that_changed_is_read_again(tmp_path, reads):
    prepared(read := class_folders(tmp_path / "set", SCANS))
    (changed := tmp_path / "set/train/a/0.bmp").unlink()
    changed.write_bytes(encoded(98) + b"!")
    (added := tmp_path / "set/train/b/new.bmp").write_bytes(encoded(99))
    assert {98, 99} < set(numbers_in(prepared(read).splits["train"]))
    assert reads[12:] == [str(changed), str(added)]


def test_a_file_that_has_only_just_changed_is_not_trusted(tmp_path, reads, monkeypatch):
    monkeypatch.setattr(identity, "_CLOCK_TICK_NS", 10**12)
    prepared(read := class_folders(tmp_path / "set", SCANS))
    prepared(read)
    assert len(reads) == 24


@pytest.mark.parametrize("layout", LAYOUTS)
def test_new_pixels_of_the_same_size_and_time_are_noticed(tmp_path, layout, reads):
    read = layout(tmp_path / "in/set", SCANS)
    layout(tmp_path / "other/set", [scan._replace(number=scan.number + 20) for scan in SCANS])
    files = [file for file in (tmp_path / "in").rglob("*") if file.is_file()]
    for file in files:
        os.utime(file, (0, 0))
    before = prepared(read)
    time.sleep(0.02)  # A tick of the file system's clock, which `reads` does not wait for.
    for file in files:
        shutil.copyfile(tmp_path / "other" / file.relative_to(tmp_path / "in"), file)
        os.utime(file, (0, 0))
    after = prepared(read)
    assert sorted(numbers_in(after.splits["train"])) == list(range(20, 32))
    assert after.content_fingerprint != before.content_fingerprint


def test_class_folders_that_were_swapped_give_their_new_pixels(tmp_path, reads):
    for number in range(8):
        (file := tmp_path / f"set/{'ab'[number % 2]}/{number // 2}.bmp").parent.mkdir(
            parents=True, exist_ok=True
        )
        file.write_bytes(encoded(number))
        os.utime(file, (0, 0))
    before = prepared(lambda: data.folder(tmp_path / "set"))
    assert numbers_in(before.splits["train"]) == [0, 2, 4, 6, 1, 3, 5, 7]
    for old, new in ("ax", "ba", "xb"):
        (tmp_path / "set" / old).rename(tmp_path / "set" / new)
    after = prepared(lambda: data.folder(tmp_path / "set"))
    assert after.is_cached("train") and after.fingerprint == before.fingerprint
    assert numbers_in(after.splits["train"]) == [1, 3, 5, 7, 0, 2, 4, 6]


def test_a_change_behind_an_external_link_is_noticed(tmp_path, reads):
    with h5py.File(tmp_path / "main.h5", "w") as file:
        file["images"], file["labels"] = h5py.ExternalLink("pixels.bin", "x"), [0, 1, 0, 1]
    for first in (0, 10):
        with h5py.File(tmp_path / "new.bin", "w") as file:
            file["x"] = list(map(pixels, range(first, first + 4)))
        (tmp_path / "new.bin").replace(tmp_path / "pixels.bin")
        data.packed._opened.cache_clear()  # A job's process would have ended.
        found = prepared(lambda: data.arrays(tmp_path / "main.h5"))
        assert numbers_in(found.splits["train"]) == list(range(first, first + 4))


@pytest.mark.parametrize(
    "damage", [lambda whole: whole[:40], lambda whole: whole[:300] + b"\xff" * 8 + whole[308:]]
)
def test_a_damaged_record_of_identities_is_made_again(tmp_path, reads, damage):
    first = prepared(read := class_folders(tmp_path / "set", SCANS))
    (record,) = tmp_path.rglob("*.identities")
    record.write_bytes(damage(record.read_bytes()))
    assert prepared(read).content_fingerprint == first.content_fingerprint and len(reads) == 24


def test_a_subset_reads_no_other_file(tmp_path, reads):
    source = builder(class_folders(tmp_path / "set", SCANS), max_images=4).training_source()
    assert len(reads) == len(source.train) + len(source.val) == 5


def test_a_paths_hash_does_not_depend_on_its_neighbours():
    alone, beside = (
        identity.hashed_texts(np.array(paths)) for paths in ([b"a/1.png"], [b"a/1.png", b"x" * 50])
    )
    assert alone[0] == beside[0] != beside[1]
