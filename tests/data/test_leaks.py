"""No image and no patient on two sides of a split, and none that the weights have seen in a score."""

import itertools
import os
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from scans import LAYOUTS, Scan, arrays, builder, class_folders, encoded, pixels, save, sides, table
from torch.utils.data import Subset, TensorDataset
from torchvision.datasets import ImageFolder

from ddp_suite import data
from ddp_suite.errors import UserError

pytestmark = pytest.mark.usefixtures("own_cache")


def plain(count, split="train", first=0):
    return [Scan(n, "ab"[n % 2], split=split) for n in range(first, first + count)]


def tangled(generator, has_patients, own_splits):
    """With copies in any split and under other patients, and patients in several splits."""
    scans = []
    for number in range(120):
        patient = f"patient_{number // 3}" if has_patients else ""
        split = own_splits[number // 12] if number // 12 < len(own_splits) else "train"
        scans.append(Scan(number, "ab"[number // 3 % 2], patient, split))
    for original, place in generator.integers(0, 120, (10, 2)).tolist():
        scans.append(scans[place]._replace(number=original, label=scans[original].label))
    return scans + [scans[3 * n]._replace(number=200 + n, split="train") for n in range(2)]


def assert_apart(trained, scored, scans):
    assert trained and scored and not set(trained) & set(scored)
    patients = {scan.number: scan.patient for scan in reversed(scans) if scan.patient}
    alone = {number for number in patients if sum(scan.number == number for scan in scans) == 1}
    assert not {patients[n] for n in alone & set(trained)} & {patients[n] for n in alone & set(scored)}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("seed", range(12))
def test_no_image_or_patient_is_on_two_sides_in_any_layout_nor_after_files_are_added(tmp_path, layout, seed):
    generator = np.random.default_rng([seed, LAYOUTS.index(layout)])
    scans = tangled(generator, seed % 2, [(), ("test",), ("val", "test")][seed % 3])
    settings = [{"val_fraction": 0.25}, {"folds": 4, "fold": 1}, {"val_fraction": 0.25, "max_images": 60}][
        seed // 4
    ]
    first = builder(layout(tmp_path / "first", scans), split_seed=seed, **settings).training_source()
    before = sides(first)
    for split in before.keys() - {"train"}:
        assert_apart(before["train"], before[split], scans)
    if "max_images" not in settings:
        assert set(before.get("test", ())) == {scan.number for scan in scans if scan.split == "test"}
    if seed % 3 == 0 and "max_images" not in settings:
        assert sorted(before["train"] + before["val"]) == sorted(scan.number for scan in scans)

    scans += [
        scans[n]._replace(number=300 + n) for n in generator.choice(range(24, 120), 4, replace=False).tolist()
    ]
    later = builder(
        layout(tmp_path / "later", scans),
        split_seed=seed + 1,
        **settings | {"fold": 0, "folds": 2} if seed % 4 == 0 else settings,
    )
    after = sides(later.training_source(seen_in=lambda _: first.train.identities))
    for split in after.keys() - {"train"}:
        assert_apart(after["train"], after[split], scans)
        assert not set(before["train"]) & set(after[split])
    assert_apart(before["train"], after["val"], scans)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("own_splits", [("test",), ("val", "test")])
def test_val_joins_train_but_for_what_it_shares_with_test(tmp_path, layout, own_splits):
    scans = tangled(np.random.default_rng(0), True, own_splits)
    scans += [Scan(400, "a", "late", own_splits[0]), Scan(401, "a", "late", "test")]
    scans += [Scan(402, "a", "other", own_splits[0]), Scan(402, "a", "third", "test")]
    read = layout(tmp_path / "set", scans)
    usual = sides(builder(read).training_source())
    joined = sides(builder(read, train_on_val=True).training_source())
    assert joined.keys() == {"train", "test"} and joined["test"] == usual["test"]
    assert_apart(joined["train"], joined["test"], scans)
    patients = {scan.patient for scan in scans if scan.split == "test"}
    barred = {scan.number for scan in scans if scan.patient in patients}
    assert set(joined["train"]) >= set(usual["train"] + usual["val"]) - barred > set(usual["train"]) - barred


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("own_splits, cut", [((), {}), (("val",), {}), ((), {"folds": 3, "max_images": 20})])
def test_each_val_image_keeps_its_group(tmp_path, layout, own_splits, cut):
    scans = tangled(np.random.default_rng(0), True, own_splits)[:120]
    source = builder(layout(tmp_path / "set", scans), **cut).training_source()
    sizes = np.unique(source.groups_by_split()["val"], return_counts=True)[1]
    assert sorted(sizes) == sorted(Counter(number // 3 for number in sides(source)["val"]).values())


def test_train_loses_its_copies_of_test_unless_they_are_kept(tmp_path):
    read = class_folders(tmp_path / "set", plain(20) + plain(6, "test"))
    source = builder(read, val_fraction=0).training_source()
    assert sorted(sides(source)["train"]) == list(range(6, 20)) and len(source.test) == 6
    assert source.account.notes == (
        "train loses 6 images that test has too (dataset.duplicates=keep keeps them)",
    )
    assert len(builder(read, val_fraction=0, duplicates="keep").training_source().train) == 20


def test_a_standard_set_keeps_its_copies():
    digits = data.digits()
    digits.test = digits.train.select(np.arange(100))
    assert len(builder(lambda: digits, val_fraction=0).training_source().train) == len(digits.train)
    assert len(builder(lambda: digits, val_fraction=0, duplicates="drop").training_source().train) < 1400


def test_every_image_is_in_one_fold_with_its_copies(tmp_path):
    read = class_folders(tmp_path / "set", plain(20) * 3)
    folds = [sides(builder(read, folds=4, fold=fold).training_source())["val"] for fold in range(4)]
    assert sorted(itertools.chain(*folds)) == sorted([*range(20)] * 3)
    assert [len(set(fold)) for fold in folds] == [5] * 4


@pytest.mark.parametrize("way", ["link", "links", "copy"])
def test_a_test_folder_that_is_train_again_is_refused(tmp_path, way):
    read = class_folders(root := tmp_path / "set", plain(8))
    if way == "link":
        (root / "test").symlink_to("train")
    else:
        shutil.copytree(
            root / "train", root / "test", copy_function=os.link if way == "links" else shutil.copy
        )
    with pytest.raises(UserError, match=r"only images that test has too.*dataset\.duplicates=keep"):
        builder(read).training_source()


def test_a_val_split_that_is_the_test_split_gives_way_to_a_hold_out(tmp_path):
    read = class_folders(tmp_path / "set", plain(20) + plain(6, "val", 20) + plain(6, "test", 20))
    found = sides(builder(read).training_source())
    assert (len(found["test"]), len(found["val"])) == (6, 2) and max(found["val"]) < 20


def test_image_folders_are_known_by_their_files(tmp_path):
    class_folders(root := tmp_path / "set", plain(20) + plain(6, "test"))
    source = builder(
        lambda: data.torch_datasets(ImageFolder(root / "train"), test=ImageFolder(root / "test"))
    ).training_source()
    assert (len(source.train), len(source.val), len(source.test)) == (13, 1, 6)


def test_an_array_that_is_given_as_val_too_is_not_scored():
    images = data.ArrayImages(np.array(list(map(pixels, range(20)))), np.arange(20) % 2)
    found = sides(builder(lambda: data.Source("ab", images, images)).training_source())
    assert sorted(found["train"] + found["val"]) == list(range(20))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_image_under_two_labels_is_refused_or_left_out(tmp_path, layout):
    read = layout(tmp_path / "set", [*plain(10), Scan(0, "b")])
    with pytest.raises(UserError, match=r"1 image with copies under other labels: .* is a, .* is b\."):
        builder(read).training_source()
    source = builder(read, duplicates="drop_ambiguous", val_fraction=0).training_source()
    assert sorted(sides(source)["train"]) == list(range(1, 10))


def test_an_array_loses_its_copy_of_a_test_image_of_another_label_and_a_folder_is_refused(tmp_path):
    scans = [*plain(10), Scan(0, "b", split="test")]  # As in BreastMNIST.
    assert sides(builder(arrays(tmp_path / "a", scans), val_fraction=0).training_source())["train"] == [
        *range(1, 10)
    ]
    with pytest.raises(UserError, match="copies under other labels"):
        builder(class_folders(tmp_path / "b", scans)).training_source()


def test_empty_files_are_broken_and_no_copies(tmp_path):
    read = class_folders(root := tmp_path / "set", plain(10))
    save(root / "train/a/empty.png", b"")
    save(root / "train/b/empty.png", b"")
    assert len(builder(read, val_fraction=0).training_source().train) == 12


def folders(root, paths):
    for number, path in enumerate(paths):
        save(root / path / f"{number}.bmp", encoded(number))
    return lambda **more: data.folder(root, **more)


@pytest.mark.parametrize(
    ("pattern", "more"),
    [
        ("{label}/patient_{n}", {}),
        ("{label}/patient00{n}_study{image}", {}),
        ("{label}/x{n}y/series{image}", {}),
        ("train/{label}/images/{name}", {}),
        ("{label}/kind{half}/sub-0{n}", {"class_depth": 1}),
        ("{name}/{label}", {"class_depth": 2}),
    ],
)
def test_folders_are_groups_wherever_they_lie_and_a_key_turns_that_off(tmp_path, pattern, more):
    names = ["ann", "bob", "cy", "dee", "eve", "fay", "gus", "hal"]
    rows = [(n, image) for n in range(8) for image in range(4)]
    paths = [
        pattern.format(label="ab"[n % 2], n=n, image=image, name=names[n], half=n // 4) for n, image in rows
    ]
    read = folders(tmp_path / "set", paths)
    source = builder(lambda: read(**more), val_fraction=0.25).training_source()
    assert len({rows[n][0] for n in sides(source)["val"]}) == 2 and len(source.val) == 8
    assert "dataset.groups=false" in source.account.notes[0]
    mixed = builder(lambda: read(**more), val_fraction=0.25, groups=False).training_source()
    assert len({rows[n][0] for n in sides(mixed)["val"]}) > 2


@pytest.mark.parametrize(
    "paths",
    [
        ["cat/siamese", "cat/persian", "dog/pug", "dog/boxer"],
        [f"class{n}/only_{n}x" for n in range(6)],
        [f"part_{n}/{label}" for n in (1, 2) for label in ("cat", "dog")],
    ],
)
def test_a_few_kinds_and_packaging_are_no_groups(tmp_path, paths):
    assert folders(tmp_path / "set", paths * 3)().groups is None


def test_kinds_that_a_published_split_has_on_both_sides_stay(tmp_path):
    paths = [f"{split}/{'ab'[n % 2]}/kind{n}x" for split in ("train", "test") for n in range(6)]
    assert len(builder(folders(tmp_path / "set", paths), val_fraction=0).training_source().train) == 6


def test_a_hold_out_of_few_groups_has_two_classes(tmp_path):
    scans = [Scan(n, "ab"[n // 5 % 2], f"patient{n // 5}") for n in range(30)]
    assert set(builder(class_folders(tmp_path / "set", scans)).training_source().val.labels) == {0, 1}


def test_a_guessed_group_that_cannot_be_held_out_names_its_key(tmp_path):
    read = table(tmp_path / "set", [scan._replace(patient=scan.label) for scan in plain(10)])
    with pytest.raises(UserError, match=r"column Patient ID.*dataset\.groups=false"):
        builder(read).training_source()
    assert len(builder(read, groups=False).training_source().val) == 1


@pytest.mark.parametrize("settings", [{}, {"folds": 3}])
def test_weights_that_have_seen_everything_get_no_hold_out(tmp_path, settings):
    read = class_folders(tmp_path / "set", plain(10))
    with pytest.raises(UserError, match=r"trained on.*dataset\.score_seen=true"):
        builder(read, **settings).training_source(seen_in=lambda whole: whole.train.identities)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_new_images_of_a_patient_that_the_weights_have_seen_are_not_scored(tmp_path, layout):
    scans = [Scan(n, "ab"[n // 2 % 2], f"patient{n // 2}") for n in range(24)]
    first = builder(layout(tmp_path / "first", scans[:8]), val_fraction=0).training_source()
    tested = [Scan(50, "a", "patient0", "test"), Scan(51, "a", "patient99", "test")]
    later = builder(layout(tmp_path / "later", scans + tested))
    assert sides(later.training_source(seen_in=lambda _: first.train.identities))["test"] == [51]


@pytest.mark.parametrize("name", ["patient_{}", "1025{}"])
def test_train_loses_the_patients_of_test_despite_a_stray_folder(tmp_path, name):
    paths = [f"train/{'ab'[n % 2]}/{name.format(n)}" for n in range(6)] + [f"test/a/{name.format(0)}"]
    read = folders(tmp_path / "set", paths + ["train/a/misc"] * ("patient" in name))
    assert 0 not in sides(builder(read, val_fraction=0).training_source())["train"]


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("subj_id", "{group}"),
        ("AnonPatientKey", "x{group}"),
        ("patient_id,lesion_id", ",{group}"),
        ("person,video_id", "{odd},{group}"),
    ],
)
@pytest.mark.parametrize("name", ["labels.csv", "metadata.csv"])
def test_a_column_gives_groups_in_the_labels_or_beside_class_folders(tmp_path, header, cells, name):
    read = folders(tmp_path / "set", ["ab"[n // 3 % 2] for n in range(24)])
    rows = [f"{n}.bmp,{'ab'[n // 3 % 2]},{cells.format(group=n // 3, odd=n % 2)}" for n in range(24)]
    save(tmp_path / "set" / name, "\n".join([f"file,label,{header}", *rows]))
    val = sides(builder(read, val_fraction=0.25).training_source())["val"]
    assert (len(val), len({number // 3 for number in val})) == (6, 2)


def test_an_image_folders_patients_are_groups(tmp_path):
    class_folders(tmp_path / "set", [Scan(n, "ab"[n // 3 % 2], f"patient{n // 3}") for n in range(24)])
    source = builder(lambda: ImageFolder(tmp_path / "set/train"), val_fraction=0.25).training_source()
    assert (len(source.val), len({path.split("/")[-2] for path in source.val.files.names()})) == (6, 2)


def test_subsets_of_one_dataset_do_not_overlap():
    whole = TensorDataset(torch.rand(20, 3, 4, 4), torch.arange(20) % 2)
    parts = data.torch_datasets(Subset(whole, range(16)), Subset(whole, range(12, 20)))
    assert builder(lambda: parts).training_source().train.names() == list(map(str, range(12)))
