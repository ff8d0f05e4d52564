"""What a table or a list holds out is never trained on."""

import json

import numpy as np
import pytest
from scans import Scan, encoded, parquet, save, shards, sides
from scipy.io import savemat

from ddp_suite import data
from ddp_suite.errors import UserError

pytestmark = pytest.mark.usefixtures("own_cache")
NAMES = [f"{'ab'[n % 2]}/img_{n}.bmp" for n in range(12)]
SPLITS = ["train"] * 6 + ["val"] * 2 + ["test"] * 4
OFFICIAL = {"train": [0, 1, 2, 3, 4, 5], "val": [6, 7], "test": [8, 9, 10, 11]}
BY_SPLIT = {split: [NAMES[n] for n in numbers] for split, numbers in OFFICIAL.items()}


def lines(header, cells, separator=","):
    return "\n".join(
        [
            *filter(None, [header]),
            *(f"{name}{separator}{cell}" for name, cell in zip(NAMES, cells, strict=True)),
        ]
    )


def numbered(*numbers):
    return [dict(zip(OFFICIAL, numbers, strict=True))[split] for split in SPLITS]


def read(root, files, **more):
    for number, name in enumerate(NAMES):
        save(root / name, encoded(number))
    for name, content in files.items():
        if name.endswith(".mat"):
            savemat(root / name, content)
        else:
            save(root / name, content if isinstance(content, str) else json.dumps(content))
    return {split: sorted(numbers) for split, numbers in sides(data.folder(root, **more)).items()}


LABELS = {"labels.csv": lines("file,label", "ab" * 6)}
FILES = {
    "words": {"splits.csv": lines("path,usage", SPLITS)},
    "from 0": {"list_eval_partition.csv": lines("image_id,partition", numbered(0, 1, 2))},
    "from 1": {"meta/sets.tsv": lines("file\tset", numbered(1, 2, 3), "\t")},
    "as floats": {"parts.csv": lines("file,split", numbered(0.0, 1.0, 2.0))},
    "no header": {"list_eval_partition.txt": lines("", numbered(0, 1, 2), " ")},
    "other columns": {
        "metadata.csv": lines(
            "photo,y,place,split", [f"{n % 2},{n // 2 % 2},{s}" for n, s in enumerate(numbered(0, 1, 2))]
        )
    },
    "lists": {f"{split}_list.txt": "\n".join(names) for split, names in BY_SPLIT.items()},
    "further down": {f"ImageSets/Main/{split}.txt": "\n".join(names) for split, names in BY_SPLIT.items()},
    "named by folders": {f"lists/{split}/files.lst": "\n".join(names) for split, names in BY_SPLIT.items()},
    "a partial download": {
        "val.txt": "\n".join(NAMES[6:8]),
        "test.txt": "\n".join([*(f"gone{n}" for n in range(50)), *NAMES[8:]]),
    },
    "a column of any such name": {"info.csv": lines("path,official_split", numbered(0, 1, 2))},
    "trainval": {
        "trainval.txt": "\n".join(NAMES[:8]),
        "val.txt": "\n".join(NAMES[6:8]),
        "test.txt": "\n".join(NAMES[8:]),
    },
    "JSON by split": {"splits.json": BY_SPLIT},
    "JSON by image": {"splits.json": dict(zip(NAMES, SPLITS, strict=True))},
    "JSON records": {
        "info.json": [{"file": name, "split": s} for name, s in zip(NAMES, SPLITS, strict=True)]
    },
    "MATLAB lists": {
        f"{split}_list.mat": {"file_list": np.array(own, object)} for split, own in BY_SPLIT.items()
    },
}


@pytest.mark.parametrize("labels", [{}, LABELS], ids=["class folders", "table"])
@pytest.mark.parametrize("name", FILES)
def test_a_file_beside_the_labels_gives_the_splits_unless_that_is_turned_off(tmp_path, name, labels):
    assert read(tmp_path, FILES[name] | labels) == OFFICIAL
    assert read(tmp_path, {}, split_files=False) == {"train": list(range(12))}


@pytest.mark.parametrize("name", ["labels.csv", "parts.csv"])
def test_other_numbers_need_their_meaning(tmp_path, name):
    files = {name: lines("file,label,split", [f"{'ab'[n % 2]},{int(n < 8)}" for n in range(12)])}
    with pytest.raises(UserError, match=r"has the splits 0, 1\..*dataset\.columns\.split_order="):
        read(tmp_path, files)
    found = read(tmp_path, {}, columns={"split_order": ["test", "train"]})
    assert found == {"train": list(range(8)), "test": OFFICIAL["test"]}


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"train_test_split.txt": "1 0\n2 1"}, "no split can be read"),
        ({"splits.json": {"train": [0, 1], "test": [2]}}, "no split can be read"),
        ({"splits.yaml": "train: [1, 2]\ntest: [3]", "val.txt": NAMES[0]}, "no split can be read"),
        ({"info.csv": lines("path,split", ["", *SPLITS[1:]])}, "line 2 has no split"),
        ({"valid_images.txt": "\n".join(NAMES[1:])}, "seems to hold out 11 of 12"),
        ({"test1.txt": NAMES[0], "train2.txt": NAMES[0]}, "disagree about the split"),
        (
            {
                "labels.csv": lines("file,label,split", [f"{'ab'[n % 2]},{s}" for n, s in enumerate(SPLITS)]),
                "test.txt": NAMES[0],
            },
            "marks as train",
        ),
    ],
)
def test_a_split_that_cannot_be_followed_is_refused(tmp_path, files, cause):
    with pytest.raises(UserError, match=rf"{cause}.*dataset\.split_files=false"):
        read(tmp_path, files)
    assert 0 in read(tmp_path, {}, split_files=False)["train"]


def test_lists_that_are_named_are_one_protocol_among_several(tmp_path):
    files = {"train1.txt": NAMES[:8], "test1.txt": NAMES[8:], "train2.txt": NAMES[4:], "test2.txt": NAMES[:4]}
    found = read(
        tmp_path, {name: "\n".join(own) for name, own in files.items()}, labels=["train2.txt", "test2.txt"]
    )
    assert found == {"train": list(range(4, 12)), "test": list(range(4))}


@pytest.mark.parametrize("layout", [shards, parquet])
@pytest.mark.parametrize(
    ("others", "expected"),
    [([], {"test": [2]}), (["validation"], {"val": [3], "test": [2]}), (["test"], {"val": [2], "test": [3]})],
)
def test_eval_is_the_test_split_unless_only_val_is_missing(tmp_path, layout, others, expected):
    splits = ["train", "train", "eval", *others]
    source = layout(tmp_path / "set", [Scan(n, "ab"[n % 2], split=split) for n, split in enumerate(splits)])()
    assert sides(source) == {"train": [0, 1], **expected}


def test_eval_can_be_val(tmp_path):
    shards(tmp_path / "set", [Scan(0, "a"), Scan(1, "b"), Scan(2, "a", split="eval")])
    assert sides(data.webdataset(tmp_path / "set", eval_as="val")) == {"train": [0, 1], "val": [2]}


def test_a_table_of_splits_beside_shards_is_not_passed_over(tmp_path):
    read = shards(tmp_path / "set", [Scan(0, "a"), Scan(1, "b")])
    save(tmp_path / "set/splits.csv", "key,split\n0,train\n1,test")
    with pytest.raises(UserError, match=r"splits\.csv may hold images out"):
        read()
    assert len(data.webdataset(tmp_path / "set/*.tar").train) == 2


@pytest.mark.parametrize(
    "files",
    [
        {"config.json": {"test_size": "img_3", "val_every": "img_5"}, "split_info.json": {"seed": 1}},
        {"test.csv": "id\nimg_1\nimg_2", "sample_submission.csv": "id,label\nimg_1,a"},
        {"test_classes.txt": "a"},
    ],
)
def test_files_about_something_else_hold_nothing_out(tmp_path, files):
    assert read(tmp_path, files) == {"train": list(range(12))}


def test_a_list_of_patients_holds_their_images_out(tmp_path):
    table = lines("file,label,patient_id", [f"{'ab'[n % 2]},P{n // 4}" for n in range(12)])
    found = read(tmp_path, {"labels.csv": table, "test_patients.txt": "P2\n"})
    assert found == {"train": list(range(8)), "test": OFFICIAL["test"]}


def test_lists_beside_masks_are_found(tmp_path):
    files = {"annotations/trimaps/1.png": "", "annotations/testlist01.txt": "\n".join(NAMES[8:])}
    assert read(tmp_path, files | LABELS)["test"] == OFFICIAL["test"]
