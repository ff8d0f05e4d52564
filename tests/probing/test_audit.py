"""`ddp-suite audit`, on pictures with planted faults."""

import csv
from pathlib import Path

import kit
import numpy as np
import pytest
import torch
from harness import contents
from PIL import Image

from ddp_suite.data.feature_store import Features, FeatureStore
from ddp_suite.models.heads import LinearHead
from ddp_suite.probing import duplicates
from ddp_suite.probing.suspects import CrossValidation
from ddp_suite.probing.threads import Threads

JOB = ["audit", "model=mnist_cnn", "model._target_=kit.SmallBackbone", "dataset.root=photos", "output=audit"]
SWAPPED = {"train/c0/0_0_3.png": "c1", "train/c2/2_0_7.png": "c0", "val/c1/1_1_2.png": "c2"}
ODD = "=<b>&x.jpg"


@pytest.fixture(scope="module")
def audited(module_shell):
    photos = module_shell.folder / "photos"
    kit.write_pictures(photos / "train", 30)
    kit.write_pictures(photos / "val", 10, seed=1)
    for name, label in SWAPPED.items():
        (photos / name).rename(photos / name.partition("/")[0] / label / Path(name).name)
    Image.open(photos / "train/c0/0_0_0.png").resize((35, 30)).save(photos / "val/c0" / ODD, quality=90)
    Image.open(photos / "train/c1/1_0_0.png").save(photos / "train/c1/again.webp", quality=90)
    (photos / "val/c2/same.png").write_bytes((photos / "train/c2/2_0_0.png").read_bytes())
    before = contents(photos)
    output = module_shell.run(*JOB, "backend.nproc=2").output
    assert contents(photos) == before
    return output


def rows(shell, name):
    return list(csv.DictReader((shell.folder / "audit" / name).open()))


@pytest.mark.slow
@pytest.mark.floors
def test_it_finds_the_copies_and_the_swapped_labels(audited, module_shell):
    pairs = rows(module_shell, "duplicates.csv")
    assert {(p["split"], Path(p["image"]).name, p["twin_split"], Path(p["twin"]).name) for p in pairs} == {
        ("train", "0_0_0.png", "val", ODD),
        ("train", "1_0_0.png", "train", "again.webp"),
        ("train", "2_0_0.png", "val", "same.png"),
    }
    assert float(pairs[0]["similarity"]) == 1 and "3 pairs, 2 across splits" in audited
    suspects = rows(module_shell, "suspects.csv")
    assert list(suspects[0]) == ["split", "image", "label", "suggested", "score"]
    assert {(Path(s["image"]).name, s["label"], s["suggested"]) for s in suspects[:3]} == {
        (Path(name).name, label, Path(name).parent.name) for name, label in SWAPPED.items()
    }
    scores = [float(suspect["score"]) for suspect in suspects]
    assert scores == sorted(scores, reverse=True) and len(scores) < 8


@pytest.mark.slow
def test_its_page_shows_the_pictures_and_their_names_as_text(audited, module_shell, browser):
    page = browser.new_page(viewport={"width": 400, "height": 800})
    page.goto((module_shell.folder / "audit/audit.html").as_uri())
    assert page.evaluate("[...document.images].map(image => image.naturalWidth)").count(160) >= 15
    assert ODD in page.inner_text("#duplicates") and "0_0_3.png" in page.inner_text("#suspects")
    assert page.evaluate("document.documentElement.scrollWidth") <= 400


@pytest.mark.slow
def test_it_reuses_the_features_and_keeps_a_table_that_was_edited(audited, module_shell):
    before = contents(module_shell.folder / "audit")
    assert "Features: 0 computed" in module_shell.run(*JOB, "backend.nproc=1").output
    assert contents(module_shell.folder / "audit") == before
    with (module_shell.folder / "audit/suspects.csv").open("a") as file:
        file.write("checked\n")
    assert "overwrite=true" in module_shell.refuse(*JOB)


def stored(values):
    store = FeatureStore(values.shape[1])
    store.add(identities := np.arange(len(values), dtype=np.uint64), values.astype(np.float32))
    return Features(store, store.rows(identities))


def test_neighbours_in_blocks_are_those_of_all_pairs(monkeypatch):
    values = np.random.default_rng(0).normal(size=(67, 9))
    monkeypatch.setattr(duplicates, "_BLOCK", 16)
    monkeypatch.setattr(duplicates, "spread_samples", lambda size, _: np.arange(size))
    centred = values - values.mean(0)
    unit = centred / np.linalg.norm(centred, axis=1, keepdims=True)
    found = duplicates.neighbours(stored(values), torch.device("cpu"), Threads(), lambda: None)
    assert np.array_equal(found, np.argsort(-unit @ unit.T)[:, 1:11])


def test_scans_that_are_alike_only_in_what_all_share_are_no_copies():
    random = np.random.default_rng(0)
    scans = random.integers(20, 230, (1, 1, 576)) + random.integers(-6, 7, (30, 1, 576))
    scans[29] = scans[0]
    others = np.array([[other for other in range(30) if other != own] for own in range(30)])
    found = duplicates.alike_pairs(others, torch.from_numpy(scans).byte())
    assert (found.images.tolist(), found.twins.tolist()) == ([0], [29])


@pytest.mark.parametrize("is_multilabel", [False, True])
def test_a_wrong_label_is_found_though_its_group_agrees_with_it(is_multilabel):
    random = np.random.default_rng(0)
    true = np.arange(120) % 3
    values = np.hstack([np.eye(3)[true] * 6, np.zeros((120, 1))]) + random.normal(size=(120, 4)) * 0.3
    labels, groups = true.copy(), np.arange(120)
    values[[0, 3, 6, 9, 12, 15], 3] = 8  # One patient, whom a head could learn by heart.
    labels[[0, 3, 6, 9, 12, 15]], groups[[3, 6, 9, 12, 15]] = 1, 0
    labels = np.eye(3, dtype=np.uint8)[labels] if is_multilabel else labels
    like = LinearHead(torch.zeros(3, 4), torch.zeros(3))
    found = CrossValidation(stored(values), labels, like, Threads(), lambda: None).opinions(groups, 0)
    assert sorted(found.suspects(labels)) == [0, 3, 6, 9, 12, 15]


def test_the_only_image_of_a_class_is_not_judged():
    labels = np.array([0, 1] * 10 + [2])
    like = LinearHead(torch.zeros(3, 3), torch.zeros(3))
    found = CrossValidation(stored(np.eye(3)[labels]), labels, like, Threads(), lambda: None).opinions(
        np.arange(21), 0
    )
    assert not len(found.suspects(labels)) and np.flatnonzero(np.isnan(found.doubt)).tolist() == [20]
