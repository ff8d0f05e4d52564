"""Shards, Parquet, arrays and archives against the pictures that went into them."""

import gzip
import io
import json
import pickle
import shutil
import tarfile
import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import webdataset
from harness import QUIET, REPOSITORY, TINY, trouble
from PIL import Image

from ddp_suite import data
from ddp_suite.data.cache import Cache
from ddp_suite.data.decoding import decode
from ddp_suite.errors import UserError

pytestmark = pytest.mark.usefixtures("own_cache")
CLASSES = ["plane", "car", "bird"]
PIXELS = np.random.default_rng(0).integers(0, 256, (60, 8, 8, 3), np.uint8)
PIXELS[:, 0, 0, 0] = np.arange(60)
LABELS = np.arange(60) % 3
PARTS = {
    "train-0": range(3),
    "train-1": range(3, 41),
    "train-2": range(41, 50),
    "validation-0": range(50, 60),
}
SPLITS = {"train": range(50), "val": range(50, 60)}


def encoded(number):
    Image.fromarray(PIXELS[number]).save(content := io.BytesIO(), "png")
    return content.getvalue()


def write_shards(root, sample=lambda n: {"cls": int(LABELS[n])}, parts=PARTS):
    root.mkdir()
    for name, numbers in parts.items():
        with webdataset.TarWriter(str(root / f"{name}.tar")) as shard:
            for n in numbers:
                shard.write({"__key__": f"{n:03}", "png": encoded(n), **sample(n)})
    return root


def write_parquet(root, columns=lambda rows: {"label": LABELS[rows]}, parts=PARTS, names=CLASSES, **options):
    """In the form that the `datasets` library writes."""
    (root / "data").mkdir(parents=True)
    features = {"img": {"_type": "Image"}, "label": {"names": names, "_type": "ClassLabel"}}
    for name, numbers in parts.items():
        table = pa.table({"img": [{"bytes": encoded(n), "path": None} for n in numbers], **columns(numbers)})
        table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
        pq.write_table(table, root / "data" / f"{name}.parquet", **{"row_group_size": 7} | options)
    return root


def write_npz(root):
    named = {
        f"{s}_{kind}": a[rows]
        for s, rows in SPLITS.items()
        for kind, a in (("images", PIXELS), ("labels", LABELS[:, None]))
    }
    np.savez_compressed(root.with_suffix(".npz"), **named)
    return root.with_suffix(".npz")


def write_npy(root):
    root.mkdir()
    for split, rows in SPLITS.items():
        np.save(root / f"X_{split}.npy", PIXELS[rows].transpose(0, 3, 1, 2))
        np.save(root / f"y_{split}.npy", np.eye(3)[LABELS[rows]])
    return root


def write_hdf5(root):
    root.mkdir()
    for name, rows in PARTS.items():
        with h5py.File(root / f"{name}.h5", "w") as file:
            file.create_dataset("set/x", data=PIXELS[rows], compression="gzip")
            file["set/masks"], file["set/y"] = PIXELS[rows, ..., 0], LABELS[rows].reshape(-1, 1, 1, 1)
            file["list_classes"] = np.array([*CLASSES, "unseen"], "S")
    return root


def write_folders(root):
    for split, rows in SPLITS.items():
        for n in rows:
            (root / split / str(LABELS[n])).mkdir(parents=True, exist_ok=True)
            (root / split / str(LABELS[n]) / f"{n}.png").write_bytes(encoded(n))
    return root


def packed(kind):
    return lambda root: shutil.make_archive(write_folders(root), kind, root.parent, root.name)


def compressed_shards(root):
    for file in write_shards(root).iterdir():
        file.with_suffix(".tgz").write_bytes(gzip.compress(file.read_bytes()))
        file.unlink()
    return root


FORMS = {
    "shards": ("webdataset", write_shards),
    "compressed shards": ("webdataset", compressed_shards),
    "shards with JSON": (
        "webdataset",
        lambda root: write_shards(root, lambda n: {"json": {"label": int(LABELS[n])}}),
    ),
    "parquet": ("parquet", write_parquet),
    "npz": ("arrays", write_npz),
    "npy": ("arrays", write_npy),
    "hdf5": ("arrays", write_hdf5),
    **{kind: ("folder", packed(kind)) for kind in ("zip", "tar", "gztar")},
}


def assert_holds(source, splits=SPLITS):
    assert list(source.splits()) == list(splits)
    for split, images in source.splits().items():
        pictures = np.stack(images.read(np.arange(len(images)), data.Preprocessing(8, (0,) * 3, (1,) * 3)))
        numbers = pictures[:, 0, 0, 0]
        assert sorted(numbers) == list(splits[split])
        assert np.array_equal(pictures, PIXELS[numbers]) and np.array_equal(images.labels, LABELS[numbers])


@pytest.mark.parametrize("form", FORMS)
def test_each_image_is_there_once_with_its_label(tmp_path, form):
    reader, write = FORMS[form]
    source = getattr(data, reader)(write(tmp_path / "set"))
    assert_holds(source)
    assert source.classes[:3] == (CLASSES if form in ("parquet", "hdf5") else ["0", "1", "2"])


EXACT = [*QUIET, "sync=exact", "backend.precision=fp32", "trainer.batch_size=16", "trainer.epochs=2"]


@pytest.fixture(scope="module")
def of_arrays(module_shell):
    return module_shell.train(
        *EXACT, "dataset=arrays", f"dataset.root={write_npz(module_shell.folder / 'set')}", "backend.nproc=1"
    )


@pytest.mark.slow
@pytest.mark.parametrize("form", ["shards", "parquet"])
def test_three_ranks_with_workers_and_a_kill_give_the_bits_of_one_rank_on_arrays(shell, of_arrays, form):
    reader, write = FORMS[form]
    job = [*EXACT, f"dataset={reader}", f"dataset.root={write(shell.folder / 'set')}", "backend.nproc=3"]
    job += [
        "loader.cache=false",
        "loader.workers=1",
        "trainer.checkpoint_every_steps=1",
        "backend.restarts=1",
    ]
    run = shell.train(*job, *trouble("SIGKILL", 6, rank=2))
    assert run.result["restarts"] == 1 and run.result["resumed_at_steps"][0] in (5, 6)
    assert run.bits() == of_arrays.bits()
    assert f"{run.result['val']['accuracy']:.2%}" in shell.run("evaluate", "checkpoint=run").output


def test_an_archive_is_the_same_data_as_its_folder(tmp_path):
    archive = packed("zip")(tmp_path / "set")
    assert data.folder(archive).fingerprint() == data.folder(tmp_path / "set").fingerprint()


def test_links_in_a_tar_are_followed(tmp_path):
    root = write_folders(tmp_path / "set")
    (root / "train/0/same.png").hardlink_to(root / "train/0/0.png")
    (root / "train/0/soft.png").symlink_to("3.png")
    assert (
        data.folder(shutil.make_archive(root, "tar", root)).fingerprint() == data.folder(root).fingerprint()
    )


@pytest.mark.parametrize("form", FORMS)
def test_a_file_that_is_cut_off_is_named(tmp_path, form):
    reader, write = FORMS[form]
    root = tmp_path / write(tmp_path / "set")
    file = root if root.is_file() else max(root.rglob("*.*"), key=lambda path: path.stat().st_size)
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2 // 512 * 512])
    with pytest.raises(UserError, match=file.name):
        getattr(data, reader)(root)


def test_a_shard_that_ends_between_two_samples_is_cut_off_too(tmp_path):
    file = write_shards(tmp_path / "set") / "train-1.tar"
    with tarfile.open(file) as archive:
        end = archive.getmembers()[10].offset
    file.write_bytes(file.read_bytes()[:end])
    with pytest.raises(UserError, match=r"train-1\.tar is cut off"):
        data.webdataset(file.parent)


def test_shards_are_indexed_once_and_again_when_they_change(tmp_path, monkeypatch):
    root, opened, plain_open = write_shards(tmp_path / "set"), [], tarfile.open
    data.webdataset(root)
    shutil.copy(root / "train-0.tar", root / "train-2.tar")
    monkeypatch.setattr(
        tarfile, "open", lambda **given: opened.append(given["fileobj"].name) or plain_open(**given)
    )
    assert len(data.webdataset(root).train) == 44 and opened == [str(root / "train-2.tar")]


def test_with_the_cache_off_a_compressed_shard_is_refused_with_what_to_do(tmp_path):
    with pytest.raises(UserError, match=r"Decompress it to a plain \.tar"):
        data.webdataset(compressed_shards(tmp_path / "set"), cache=Cache(mode=False))


@pytest.mark.parametrize("mode", ["auto", False])
def test_large_row_groups_go_through_the_cache_or_are_called_slow(tmp_path, monkeypatch, mode):
    monkeypatch.setattr("ddp_suite.data.readers.parquet._LARGEST_GROUP", 100)
    source = data.parquet(write_parquet(tmp_path / "set"), cache=Cache(mode=mode))
    assert_holds(source)
    assert len(list(tmp_path.rglob("*.copy"))) == (4 if mode else 0)
    assert bool(source.train.containers[0].slowness) == (not mode)


def test_a_large_npz_goes_through_the_cache_and_not_through_memory(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", x=np.ones((200, 512, 512), np.uint8), y=np.arange(200) % 2)
    tracemalloc.start()
    images = data.arrays(tmp_path / "a.npz").train
    assert images.read(np.array([199]), data.Preprocessing(8, (0,), (1,)))[0].all()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 200 * 512 * 512 / 10


def test_a_column_or_a_field_holds_rows_out(tmp_path):
    whole, word = {"all": range(60)}, ["train"] * 50 + ["valid"] * 10
    assert_holds(data.parquet(write_parquet(tmp_path / "a", lambda _: {"label": LABELS, "use": word}, whole)))
    shards = write_shards(
        tmp_path / "b", lambda n: {"cls": int(LABELS[n]), "json": {"is_valid": n >= 50}}, whole
    )
    assert_holds(data.webdataset(shards))


def test_an_unlabelled_test_split_and_other_files_are_left_unused(tmp_path):
    parts = PARTS | {"test-0": range(5), "unlabeled-0": range(5)}
    root = write_parquet(
        tmp_path / "set", lambda rows: {"label": LABELS[rows] if len(rows) != 5 else [-1] * 5}, parts
    )
    assert_holds(source := data.parquet(root))
    assert source.account.unused == ["data/unlabeled-0.parquet", "data/test-0.parquet"]


def test_classes_are_matched_by_name_across_files_and_can_be_named(tmp_path):
    write_parquet(tmp_path / "set/train", parts={"0": range(50)})
    write_parquet(
        tmp_path / "set/val", lambda rows: {"label": 2 - LABELS[rows]}, {"0": range(50, 60)}, CLASSES[::-1]
    )
    assert_holds(data.parquet(tmp_path / "set"))
    assert_holds(source := data.webdataset(write_shards(tmp_path / "shards"), classes=CLASSES))
    assert source.classes == CLASSES


def test_what_is_unclear_is_refused_until_a_key_names_it(tmp_path):
    root = write_parquet(tmp_path / "a", lambda rows: {"fine": LABELS[rows], "coarse": LABELS[rows] // 2})
    with pytest.raises(UserError, match=r"'img', 'fine', 'coarse'. Add dataset.columns.label"):
        data.parquet(root)
    assert_holds(data.parquet(root, columns={"label": "fine"}))
    root = write_shards(tmp_path / "b", lambda n: {"jpg": encoded(0), "kind": str(LABELS[n])})
    with pytest.raises(UserError, match=r"several images. Add dataset.columns.file"):
        data.webdataset(root)
    assert_holds(data.webdataset(root, columns={"file": "png", "label": "kind"}))
    np.savez(tmp_path / "c.npz", scans=PIXELS, age=LABELS * 9, grade=LABELS)
    with pytest.raises(UserError, match=r"age \(60,\), grade \(60,\). Set dataset.names.labels"):
        data.arrays(tmp_path / "c.npz")
    assert_holds(data.arrays(tmp_path / "c.npz", names={"labels": "grade"}), {"train": range(60)})
    np.savez(tmp_path / "d.npz", x=np.zeros((4, 8, 8, 8)), y=LABELS[:4])
    with pytest.raises(UserError, match=r"dataset\.channel_axis"):
        data.arrays(tmp_path / "d.npz")
    for name in ("cropped", "whole"):
        write_parquet(tmp_path / "e" / name)
    with pytest.raises(UserError, match="several data sets"):
        data.parquet(tmp_path / "e")


@pytest.mark.slow
def test_test_shards_alone_are_scored_but_not_trained_on(shell, of_arrays):
    job = [
        "dataset=webdataset",
        f"dataset.root={write_shards(shell.folder / 'set', parts={'test': range(50, 60)})}",
    ]
    assert "has only test images" in shell.refuse("train", *QUIET, *job)
    output = shell.run("evaluate", f"checkpoint={of_arrays.path}", *job).output
    assert f"{of_arrays.result['val']['accuracy']:.2%}" in output


@pytest.mark.slow
def test_under_a_launcher_one_rank_of_a_host_lists_the_data(shell):
    write_folders(shell.folder / "set")
    counting = "def read(root):\n    print('listing', file=open('reads', 'a'))\n    return data.folder(root)"
    shell.write({"mine.py": f"from ddp_suite import data\n{counting}"})
    job = [*TINY, "dataset._target_=mine.read", "dataset.root=set", "backend.nproc=2"]
    shell.torchrun(REPOSITORY / "train.py", *job).wait()
    assert (shell.folder / "reads").read_text() == "listing\n"


def test_files_of_different_sets_are_not_merged_unless_a_pattern_says_so(tmp_path):
    for name, rows in (("breast", range(30)), ("chest", range(30, 60))):
        np.savez(tmp_path / f"{name}.npz", images=PIXELS[rows], labels=LABELS[rows])
    with pytest.raises(UserError, match="several data sets"):
        data.arrays(tmp_path)
    assert_holds(data.arrays(tmp_path / "*st.npz"), {"train": range(60)})


@pytest.mark.parametrize(
    "arrays",
    [
        {"Xtrain": PIXELS[:50], "ytrain": LABELS[:50], "Xeval": PIXELS[50:], "yeval": LABELS[50:]}
        | {"x_test": PIXELS[:5], "test_ids": LABELS[:5]},
        {"images": PIXELS, "grade": LABELS, "split": np.array(["train"] * 50 + ["val"] * 10)},
        {"images": PIXELS, "labels": LABELS, "is_valid": np.arange(60) >= 50},
    ],
)
def test_arrays_mark_their_splits_in_many_ways(tmp_path, arrays):
    np.savez(tmp_path / "set.npz", **arrays)
    assert_holds(data.arrays(tmp_path / "set.npz"))


def test_two_classes_of_one_name_stay_apart(tmp_path):
    source = data.parquet(write_parquet(tmp_path, names=["crane", "dog", "crane"]))
    assert source.classes == ["crane (0)", "dog", "crane (2)"]


def descriptors():
    return {int(link.name) for link in Path("/proc/self/fd").iterdir()}


def pixels_of(images):
    return np.stack([decode(images.stored(sample), 3) for sample in range(len(images))])


@pytest.mark.parametrize("form", ["shards", "parquet"])
def test_a_file_is_opened_once_and_takes_no_descriptor_that_others_count_on(tmp_path, monkeypatch, form):
    monkeypatch.setattr("ddp_suite.data.readers.parquet._LARGEST_GROUP", 1)
    write, read = {"shards": (write_shards, data.webdataset), "parquet": (write_parquet, data.parquet)}[form]
    train = read(write(tmp_path / "set")).train
    before = descriptors()
    assert (pixels_of(train) == PIXELS[:50]).all()
    assert [number >= 1024 for number in descriptors() - before] == [True] * 3
    assert (pixels_of(pickle.loads(pickle.dumps(train))) == PIXELS[:50]).all()
    for folder in ("set", "cache"):
        shutil.rmtree(tmp_path / folder, ignore_errors=True)
    assert (pixels_of(train) == PIXELS[:50]).all()


@pytest.mark.skipif(int(pa.__version__.partition(".")[0]) < 21, reason="this pyarrow cannot write one")
def test_images_in_a_column_of_binary_views(tmp_path):
    images = pa.array(list(map(encoded, range(60))), pa.binary_view())
    pq.write_table(pa.table({"image": images, "label": LABELS}), tmp_path / "train.parquet")
    assert (pixels_of(data.parquet(tmp_path).train) == PIXELS).all()


def test_an_hdf5_file_that_the_users_script_has_open(tmp_path):
    with h5py.File(tmp_path / "set.h5", "w") as file:
        file.update(images=PIXELS, labels=LABELS)
    with h5py.File(tmp_path / "set.h5"):
        assert (pixels_of(data.arrays(tmp_path / "set.h5").train) == PIXELS).all()


@pytest.mark.parametrize("mode", ["auto", False])
def test_deep_hdf5_chunks_go_through_the_cache_or_are_called_slow(tmp_path, monkeypatch, mode):
    monkeypatch.setattr("ddp_suite.data.readers.array_files._LARGEST_INFLATED", 1000)
    with h5py.File(tmp_path / "set.h5", "w") as file:
        file.create_dataset("images", data=PIXELS, chunks=(25, 2, 2, 1), compression="gzip")
        file["labels"] = LABELS
    train = data.arrays(tmp_path / "set.h5", cache=Cache(tmp_path / "cache", mode)).train
    assert (pixels_of(train) == PIXELS).all()
    is_copied = any(tmp_path.glob("cache/*.copy"))
    assert (is_copied, "chunks of one image" in train.containers[0].slowness) == (bool(mode), not mode)
