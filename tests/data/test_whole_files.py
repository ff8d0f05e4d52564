"""Nothing that a container holds vanishes or is garbled: links, joined tars, names, and MATLAB's files."""

import gzip
import io
import shutil
import struct
import tarfile
import zipfile
import zlib

import h5py
import numpy as np
import pytest
from scans import Scan, class_folders, encoded, numbers_in, pixels, save, shards, sides
from scipy.io import savemat

from ddp_suite import data
from ddp_suite.errors import UserError

pytestmark = pytest.mark.usefixtures("own_cache")
PIXELS = np.array(list(map(pixels, range(10))))
LABELS = np.arange(10) % 2


def scans(numbers):
    return [Scan(n, "ab"[n % 2]) for n in numbers]


@pytest.mark.parametrize("is_virtual", [False, True])
def test_hdf5_leads_to_other_files_and_names_one_that_is_gone(tmp_path, is_virtual):
    with h5py.File(tmp_path / "other.bin", "w") as file:
        file["test/images"], file["test/labels"] = PIXELS[6:], LABELS[6:]
    with h5py.File(tmp_path / "main.h5", "w") as file:
        file["train/images"], file["train/labels"] = PIXELS[:6], LABELS[:6]
        file["train/again"], file["loop"] = h5py.SoftLink("/train/images"), h5py.SoftLink("/")
        if is_virtual:
            layout = h5py.VirtualLayout(PIXELS[6:].shape, np.uint8)
            layout[:] = h5py.VirtualSource("other.bin", "test/images", PIXELS[6:].shape)
            file.create_virtual_dataset("test/images", layout)
            file["test/labels"] = LABELS[6:]
        else:
            file["test"] = h5py.ExternalLink("other.bin", "test")
    assert sides(data.arrays(tmp_path / "main.h5")) == {"train": list(range(6)), "test": list(range(6, 10))}
    (gone := tmp_path / "elsewhere").mkdir()
    with pytest.raises(UserError, match=r"other\.bin, which is missing"):
        data.arrays(shutil.copy(tmp_path / "main.h5", gone))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_shards_that_cat_has_joined_are_read_to_the_end(tmp_path, pack):
    for part in range(3):
        shards(tmp_path / str(part), scans(range(4 * part, 4 * part + 4)))
    joined = b"".join(pack((tmp_path / f"{part}/train-0.tar").read_bytes()) for part in range(3))
    save(tmp_path / "all.tar", joined)
    assert numbers_in(data.webdataset(tmp_path / "all.tar").train) == list(range(12))
    save(tmp_path / "cut.tar", joined[: 5 * len(joined) // 6])
    with pytest.raises(UserError, match="cut off or damaged"):
        data.webdataset(tmp_path / "cut.tar")


def test_joined_archives_lose_no_image(tmp_path):
    class_folders(tmp_path / "set", scans(range(6)))
    parts = [shutil.make_archive(tmp_path / name, "tar", tmp_path / "set/train", name) for name in "ab"]
    first, second = ((tmp_path / part).read_bytes() for part in parts)
    save(tmp_path / "all.tar", first + second)
    assert sorted(numbers_in(data.folder(tmp_path / "all.tar").train)) == list(range(6))
    save(tmp_path / "twice.tar", first + second + first)
    with pytest.raises(UserError, match=r"two of them have a/0\.bmp"):
        data.folder(tmp_path / "twice.tar")


@pytest.mark.parametrize(
    ("names", "code_page"), [(["猫", "狗"], "gbk"), (["café", "thé"], "cp437"), (["ёж", "кот"], "cp866")]
)
def test_a_zips_unicode_path_field_gives_the_names(tmp_path, names, code_page):
    content = io.BytesIO()
    stored = [f"{name}/1.bmp".encode(code_page) for name in names]
    with zipfile.ZipFile(content, "w") as file:
        for number, name in enumerate(names):
            field = struct.pack("<BI", 1, zlib.crc32(stored[number])) + f"{name}/1.bmp".encode()
            member = zipfile.ZipInfo("XY"[number] * len(stored[number]))  # zipfile writes no code page.
            member.extra = struct.pack("<HH", 0x7075, len(field)) + field
            file.writestr(member, encoded(number))
    whole = content.getvalue()
    for letter, name in zip((b"X", b"Y"), stored, strict=True):
        whole = whole.replace(letter * len(name), name)
    save(tmp_path / "a.zip", whole)
    source = data.folder(tmp_path / "a.zip")
    assert [names[number] for number in numbers_in(source.train)] == source.classes == sorted(names)


def save_version_7_3(path, variables):
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, value in variables.items():
            file[name] = np.atleast_2d(value).T
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")


@pytest.mark.parametrize("write", [savemat, save_version_7_3])
@pytest.mark.parametrize("count", [4, 10])  # 4 is also the images' side.
@pytest.mark.parametrize("axis", [0, 3])
def test_matlab_arrays_with_the_images_along_either_end(tmp_path, write, count, axis):
    labels = LABELS[:count, None] + 1.0
    write(
        tmp_path / "train_32x32.mat",
        {"X": np.moveaxis(PIXELS[:count], 0, axis), "y": labels if axis else labels.T},
    )
    source = data.arrays(tmp_path, classes=["one", "two"])
    assert np.array_equal([source.train.stored(n).content for n in range(count)], PIXELS[:count])
    assert source.train.labels.tolist() == LABELS[:count].tolist()


def test_a_large_matlab_array_is_read_from_a_copy(tmp_path, monkeypatch):
    monkeypatch.setattr("ddp_suite.data.readers.array_files._LARGEST_IN_MEMORY", 0)
    savemat(tmp_path / "a.mat", {"X": np.moveaxis(PIXELS, 0, 3), "y": LABELS})
    assert numbers_in(data.arrays(tmp_path / "a.mat").train) == list(range(10)) and list(
        tmp_path.rglob("*.copy")
    )


def test_flowers_as_it_is_published(tmp_path):
    for number in range(24):
        save(tmp_path / f"jpg/image_{number + 1:05}.bmp", encoded(number))
        save(tmp_path / f"segmim/segmim_{number + 1:05}.bmp", encoded(99))
    savemat(tmp_path / "imagelabels.mat", {"labels": np.arange(24) % 12 + 1})
    savemat(tmp_path / "setid.mat", {"trnid": np.arange(13, 25), "valid": [2, 1], "tstid": np.arange(3, 13)})
    source = data.folder(tmp_path)
    assert sides(source) == {"train": list(range(12, 24)), "val": [0, 1], "test": list(range(2, 12))}
    assert source.classes == [str(n) for n in range(1, 13)] and source.account.unused == ["segmim/"]
    (tmp_path / "jpg/image_00001.bmp").unlink()
    with pytest.raises(UserError, match=r"24 labels.*23 images in jpg"):
        data.folder(tmp_path)


def npy_shard(path, labels, suffix):
    with tarfile.open(path, "w") as tar:
        for number, label in enumerate(labels):
            np.save(content := io.BytesIO(), label)
            for name, whole in {"bmp": encoded(number), suffix: content.getvalue()}.items():
                member = tarfile.TarInfo(f"{number}.{name}")
                member.size = len(whole)
                tar.addfile(member, io.BytesIO(whole))
    return path


@pytest.mark.parametrize(("suffix", "columns"), [("npy", {"label": "npy"}), ("label.npy", {})])
def test_npy_labels_in_shards(tmp_path, suffix, columns):
    rows = np.array([[1, 0, 1], [0, 1, 0], [0, 0, 0]], np.float32)
    several = data.webdataset(npy_shard(tmp_path / "a.tar", rows, suffix), columns=columns, multilabel=True)
    assert np.array_equal(several.train.labels, rows)
    for name, labels in (("numbers", [2, 0, 1]), ("one-hot", np.eye(3)[[2, 0, 1]])):
        source = data.webdataset(npy_shard(tmp_path / f"{name}.tar", labels, suffix), columns=columns)
        assert source.train.labels.tolist() == [2, 0, 1]


def test_shards_without_a_known_label_name_their_members(tmp_path):
    with pytest.raises(UserError, match=r"'bmp', 'npy'.*dataset\.columns\.label=NAME"):
        data.webdataset(npy_shard(tmp_path / "a.tar", [0, 1], "npy"))


def test_braces_name_exactly_their_shards(tmp_path):
    for part in range(12):
        shards(tmp_path / f"in{part}", scans([part]))
        (tmp_path / f"in{part}/train-0.tar").rename(tmp_path / f"s-{part:03}.tar")
    assert numbers_in(data.webdataset(tmp_path / "s-{008..010}.tar").train) == [8, 9, 10]
    with pytest.raises(UserError, match=r"not there: .*s-012\.tar"):
        data.webdataset(tmp_path / "s-{010..012}.tar")
    with pytest.raises(UserError, match="the limit"):
        data.webdataset(tmp_path / "s-{0..99999999999}.tar")
