"""A label means what its file means, or the doubt is refused with the key that settles it."""

import csv

import numpy as np
import pytest
import torch
from scans import Scan, builder, class_folders, encoded, pixels, save
from torchvision.datasets import ImageFolder

from ddp_suite import data
from ddp_suite.data.labels import as_text
from ddp_suite.errors import UserError

pytestmark = pytest.mark.usefixtures("own_cache")


def labels_of(root, cells, **more):
    for number in range(len(cells)):
        save(root / f"{number}.bmp", encoded(number))
    with (root / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("file", "label"), *((f"{n}.bmp", cell) for n, cell in enumerate(cells))])
    source = data.folder(root, **more)
    return [
        label
        for _, label in sorted(
            zip(source.train.names(), as_text(source.train.labels, source.classes), strict=True)
        )
    ]


def test_a_space_parts_labels_only_where_that_is_known(tmp_path):
    cells = ["golden retriever", "cat", "tabby cat"]
    with pytest.raises(UserError, match=r"line 2 has 'golden retriever'.*dataset\.label_separator=space"):
        labels_of(tmp_path, cells, multilabel=True)
    assert labels_of(tmp_path, cells, multilabel=True, label_separator="|") == cells
    assert labels_of(tmp_path, cells, multilabel=True, classes=cells) == cells
    assert labels_of(tmp_path, cells, multilabel=True, label_separator="space")[0] == "golden|retriever"


@pytest.mark.parametrize(
    ("cells", "more", "expected"),
    [
        (["cat dog", "cat", "dog"], {}, ["cat|dog", "cat", "dog"]),
        (["16 0", "7"], {}, ["0|16", "7"]),
        (["golden retriever;cat", "cat"], {}, ["cat|golden retriever", "cat"]),
        (["a, b/c", "c"], {"label_separator": "/"}, ["a, b|c", "c"]),
        (["[1.0, 0.0, 1.0]", "[0. 1. 0.]"], {}, ["0|2", "1"]),
        (["[True, False, True]", "[False, True, False]"], {}, ["0|2", "1"]),
        (["['a b', \"it's\"]", "[]"], {}, ["a b|it's", ""]),
    ],
)
def test_cells_of_several_labels(tmp_path, cells, more, expected):
    assert labels_of(tmp_path, cells, multilabel=True, **more) == expected


@pytest.mark.parametrize(
    "cells",
    [
        ["cat dog", "cat", "dog"],
        ["clear primary", "agriculture clear primary", "clear primary water", "haze primary"],
        ["cat;indoor", "cat;outdoor", "dog;indoor", "dog;outdoor"],
        ["16 0", "7"],
        ["[1, 2]", "[1]", "[2]"],
        ["cat;indoor", "cat", "dog"],
        ["cat+dog", "cat", "dog"],
        ["cat", "cat outdoor", "dog", "dog outdoor"],
    ],
)
def test_sets_of_tags_need_the_task_or_a_word_that_each_is_one(tmp_path, cells):
    with pytest.raises(UserError, match=r"task=multilabel.*dataset\.label_separator"):
        labels_of(tmp_path, cells)
    assert labels_of(tmp_path, cells, label_separator="|") == cells


@pytest.mark.parametrize(
    "cells",
    [
        ["golden retriever", "labrador retriever", "pug"],
        ["tench, Tinca tinca", "goldfish, Carassius auratus"],
        ["Tomato healthy", "Tomato blight", "Potato healthy", "Potato blight"],
        ["rose", "lenten rose", "sword lily", "water lily", "moon orchid"],
        ["mask", "no mask", "incorrect mask"],
        ["bear", "polar bear", "fox", "arctic fox"],
        ["-1", "1"],
        ["-2", "-1", "0"],
        ["+", "-", "7"],
        ["none", "scratch"],
    ],
)
def test_ordinary_names_are_one_class_each(tmp_path, cells):
    assert labels_of(tmp_path, cells) == cells


@pytest.mark.parametrize("multilabel", [False, True])
@pytest.mark.parametrize("mark", ["-1", "-100", "NA", "None", "?", "-", "unlabeled", "255"])
def test_a_mark_for_no_label_is_a_class_only_if_it_is_listed(tmp_path, mark, multilabel):
    cells = ["0", "1", mark]
    with pytest.raises(UserError, match=r"line 4 has .* no label.*dataset\.classes"):
        labels_of(tmp_path, cells, multilabel=multilabel)
    assert labels_of(tmp_path, cells, multilabel=multilabel, classes=cells) == cells


@pytest.mark.parametrize("multilabel", [False, True])
@pytest.mark.parametrize(
    "cell",
    [
        '{"choices": ["cat", "dog"]}',
        "{'cat': 1, 'dog': 0}",
        "[{'name': 'cat'}]",
        "[[1, 2], [3]]",
        "tensor([0, 1])",
        "cat:0.9|dog:0.1",
    ],
)
def test_no_structured_cell_or_piece_of_one_is_a_class(tmp_path, cell, multilabel):
    with pytest.raises(UserError, match=r"line 3 has .* neither a label nor a plain list"):
        labels_of(tmp_path, ["cat", cell], multilabel=multilabel)


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ("[0.2, 0.8]", "fractions"),
        ("cat, oak (red, old)", "cannot be parted"),
        ("tench, Tinca tinca", "one label or several"),
    ],
)
def test_pieces_are_refused(tmp_path, cell, cause):
    with pytest.raises(UserError, match=cause):
        labels_of(tmp_path, ["cat", cell], multilabel=True)


@pytest.mark.parametrize("multilabel", [False, True])
def test_an_empty_or_missing_label_column_is_named(tmp_path, multilabel):
    with pytest.raises(UserError, match="its label column 'label' is empty"):
        labels_of(tmp_path, ["", ""], multilabel=multilabel)
    save(tmp_path / "labels.csv", "file\n0.bmp\n1.bmp")
    with pytest.raises(UserError, match="it has no label column"):
        data.folder(tmp_path, multilabel=multilabel)


def arrays_with(path, labels, **more):
    np.savez(path, images=list(map(pixels, range(len(labels)))), labels=labels, **more)
    return path


@pytest.mark.parametrize("is_stored", [False, True])
@pytest.mark.parametrize(("labels", "first"), [([1, 2, 3], None), ([0, 1, 2], None), ([1, 2], 1)])
def test_names_go_to_labels_that_count_from_0_or_1(tmp_path, is_stored, labels, first):
    names = ["ant", "bee", "cat", "dog"][: 3 + bool(first)]
    file = arrays_with(tmp_path / "a.npz", labels * 3, **({"classes": names} if is_stored else {}))
    given = {} if is_stored else {"classes": names}
    if first:
        with pytest.raises(UserError, match=r"from 0 or from 1.*dataset\.first_label=1"):
            data.arrays(file, **given)
    source = data.arrays(file, first_label=first, **given)
    assert as_text(source.train.labels, source.classes) == names[: len(labels)] * 3


def test_minus_one_in_an_array_is_no_class(tmp_path):
    with pytest.raises(UserError, match=r"images\[3\] has '-1'"):
        data.arrays(arrays_with(tmp_path / "a.npz", [0, 1, 2, -1]))


@pytest.mark.parametrize(
    ("transform", "classes", "labels"),
    [
        (lambda label: label // 2, "01", [0, 0, 1, 1]),
        (lambda label: 3 - label, "0123", [3, 2, 1, 0]),
        (torch.tensor, "abcd", [0, 1, 2, 3]),
    ],
)
def test_a_datasets_classes_name_its_labels_only_if_its_transform_keeps_them(
    tmp_path, transform, classes, labels
):
    class_folders(tmp_path / "set", [Scan(n, "abcd"[n]) for n in range(4)])
    source = builder(lambda: ImageFolder(tmp_path / "set/train", target_transform=transform)).read()
    assert (source.classes, source.train.labels.tolist()) == (list(classes), labels)


def test_a_written_list_of_one_label_is_that_label(tmp_path):
    assert labels_of(tmp_path, ["['cat']", "dog", "cat"]) == ["cat", "dog", "cat"]


def test_a_folder_may_be_called_none(tmp_path):
    assert class_folders(tmp_path / "set", [Scan(0, "None"), Scan(1, "Mild")])().classes == ["Mild", "None"]


def test_a_second_separator_makes_no_class(tmp_path):
    with pytest.raises(UserError, match="'cat;dog' joins labels otherwise"):
        labels_of(tmp_path, ["cat|dog", "cat;dog"], multilabel=True)
