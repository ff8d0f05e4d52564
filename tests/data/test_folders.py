"""Each layout against the clean one."""

import shutil
import unicodedata
from pathlib import Path

import kit
import pytest

from ddp_suite import data
from ddp_suite.errors import UserError


def listing(source):
    return {
        split: [(Path(images.path(n)).name, source.classes[label]) for n, label in enumerate(images.labels)]
        for split, images in source.splits().items()
    }


def expected(seed, classes=kit.COLOURS, per_class=2):
    return [(f"{name}_{seed}_{number}.png", name) for name in classes for number in range(per_class)]


def write(folder, seed=0, **options):
    return kit.write_photos(folder, per_class=2, seed=seed, **options)


@pytest.mark.parametrize(
    "names",
    [
        "train val test",
        "Training Validation Testing",
        "training_set valid test_set",
        "seg_train Val-Images seg_test",
    ],
)
def test_val_stays_val_and_test_stays_test(tmp_path, names):
    for seed, name in enumerate(names.split()):
        write(tmp_path / "unpacked archive" / name, seed)
    assert listing(data.folder(tmp_path)) == {"train": expected(0), "val": expected(1), "test": expected(2)}


def test_leftovers_are_skipped_and_nested_linked_or_unnamed_images_are_found(tmp_path):
    root = write(tmp_path / "photos")
    image = root / "red/red_0_0.png"
    for leftover in (
        ".ipynb_checkpoints/a.png",
        "__MACOSX/red/._a.png",
        "red/.ipynb_checkpoints/a.png",
        "red/._a.png",
        "red/@eaDir/a.png",
        "$RECYCLE.BIN/a.png",
        "preview.png",
    ):
        (root / leftover).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(image, root / leftover)
    for leftover in ("red/Thumbs.db", "red/desktop.ini", "red/.DS_Store", "red/notes", "README.md"):
        (root / leftover).write_text("not an image")
    (root / "empty").mkdir()
    (root / "blue/more").mkdir()
    (root / "blue/blue_0_0.png").rename(root / "blue/more/blue_0_0.png")
    (root / "blue/more/loop").symlink_to(root / "blue")
    (root / "green").rename(tmp_path / "elsewhere")
    (root / "green").symlink_to(tmp_path / "elsewhere")
    assert listing(data.folder(root)) == {"train": expected(0)}
    image.rename(root / "red/red_0_0")
    assert ("red_0_0", "red") in listing(data.folder(root))["train"]


def test_a_class_missing_from_val_shifts_nothing_and_an_unknown_one_is_named(tmp_path):
    write(tmp_path / "train")
    write(tmp_path / "val", 1, classes={"red": (200, 0, 0)})
    assert data.folder(tmp_path).val.labels.tolist() == [2, 2]
    write(tmp_path / "val", 1, classes={"pink": (200, 99, 99)})
    with pytest.raises(UserError, match="val has classes that train does not: pink"):
        data.folder(tmp_path)


def test_accents_match_however_the_file_system_spells_them(tmp_path):
    for split, form in (("train", "NFC"), ("val", "NFD")):
        write(tmp_path / split, classes={"a": (99, 99, 99), unicodedata.normalize(form, "é"): (99, 99, 99)})
    assert data.folder(tmp_path).val.labels.tolist() == [0, 0, 1, 1]


def test_an_unlabelled_test_folder_is_never_scored(tmp_path):
    write(tmp_path / "train")
    write(tmp_path / "test", classes={"images": (99, 99, 99)})
    assert listing(data.folder(tmp_path)) == {"train": expected(0)}


ROWS = [(f"images/{name}", label) for name, label in expected(0)]


def table(header="path,label", row="{0},{1}", before="", between="\n"):
    return before + between.join([header, *(row.format(*cells) for cells in ROWS)]) + between


TABLES = {
    "clean": table(),
    "semicolons": table("path;label", "{0};{1}"),
    "tabs in UTF-16": table("path\tlabel", "{0}\t{1}").encode("utf-16"),
    "BOM and CRLF": table(before="\ufeff", between="\r\n"),
    "letter case": table("File Name,CLASS").replace(".png", ".PNG"),
    "title rows": table(before="Photos, labelled in May\n,\n"),
    "separator hint": table("path;label", "{0};{1}", before="sep=;\n"),
    "blank rows": table(between="\n,\n\n"),
    "Windows paths": table().replace("images/", "C:\\Users\\me\\images\\"),
    "bare names with no suffix": table("id,label").replace("images/", "").replace(".png", ""),
    "other columns": table(",label,note,image", '7,{1},"née, 1",{0}').encode("cp1252"),
    "quotes and spaces": table('"path", "label"', ' "{0}", {1} '),
    "no header": table().partition("\n")[2],
    "twice over": table() + table(),
}


@pytest.fixture
def flat(tmp_path):
    (tmp_path / "images").mkdir()
    for file in list(write(tmp_path / "staged").rglob("*.png")):
        file.rename(tmp_path / "images" / file.name)
    shutil.rmtree(tmp_path / "staged")
    return tmp_path


@pytest.mark.parametrize("variant", TABLES)
def test_label_tables_read_the_same(flat, variant):
    content = TABLES[variant]
    (flat / "Labels.CSV").write_bytes(content.encode() if isinstance(content, str) else content)
    assert listing(data.folder(flat)) == {"train": expected(0)}


def test_a_split_column(flat):
    lines = (f"{path},{label},{'Valid' if path.endswith('1.png') else 'train'}" for path, label in ROWS)
    (flat / "mine.csv").write_text("\n".join(["path,label,split", *lines]))
    assert listing(data.folder(flat, "mine.csv")) == {"train": expected(0)[::2], "val": expected(0)[1::2]}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (table() + "images/gone.png,red\n", "line 8 names 'images/gone.png', which is not an image"),
        (table() + "images/red_0_0.png,blue\n", "lines 6 and 8 disagree"),
        (table().replace("red_0_1.png,red", "red_0_1.png,"), "line 7 has no label"),
        (table().replace("red_0_1.png,red", "red_0_1.png,Red"), "'Red' and 'red' look like one class"),
        (table().replace("red_0_1.png,red", "red_0_1.png,red,dark"), "line 7 has more cells"),
        (table().replace("red_0_1.png,red", "red_0_1.png,\x1b[0mred"), "line 7 has a control character"),
        (table("a,b"), "needs a header"),
        ("path,label\n", "no rows"),
    ],
)
def test_unclear_tables_are_refused_with_the_cause(flat, content, cause):
    (flat / "labels.csv").write_text(content)
    with pytest.raises(UserError, match=cause):
        data.folder(flat)


def flatten_into(folder, staged):
    folder.mkdir(parents=True)
    for file in list(staged.rglob("*.png")):
        file.rename(folder / file.name)
    shutil.rmtree(staged)


def test_tiny_imagenet_original_and_rearranged(tmp_path):
    order, root = ["red", "blue", "green"], tmp_path / "tiny-imagenet-200"
    for name in order:
        flatten_into(
            root / "train" / name / "images", write(tmp_path / "staged", classes={name: (99, 99, 99)})
        )
        (root / "train" / name / f"{name}_boxes.txt").write_text("0 0 1 1")
    flatten_into(root / "val/images", write(tmp_path / "staged", 1))
    flatten_into(root / "test/images", write(tmp_path / "staged", 2))
    (root / "wnids.txt").write_text("\n".join(order))
    (root / "val/val_annotations.txt").write_text("".join(f"{n}\t{c}\t0\t1\t2\t3\n" for n, c in expected(1)))
    wanted = {"train": expected(0, order), "test": expected(1, order)}
    assert listing(data.tiny_imagenet(tmp_path)) == listing(data.tiny_imagenet(root)) == wanted
    assert data.tiny_imagenet(root).classes == order
    shutil.rmtree(root / "val")
    write(root / "val", 1)
    assert listing(data.tiny_imagenet(root)) == wanted


@pytest.mark.parametrize(
    ("name", "line"),
    [
        (None, None),
        ("val.txt", "{file} {number}"),
        ("LOC_val_solution.csv", "{stem},{label} 1 2 3 4"),
        ("imagenet_2012_validation_synset_labels.txt", "{label}"),
    ],
)
def test_imagenet_val_in_class_folders_or_flat(tmp_path, name, line):
    write(tmp_path / "train")
    if name:
        flatten_into(tmp_path / "val", write(tmp_path / "staged", 1))
        with pytest.raises(UserError, match="neither class folders nor a label file"):
            data.imagenet(tmp_path)
        lines = (
            line.format(file=f, stem=f[:-4], label=c, number=list(kit.COLOURS).index(c))
            for f, c in expected(1)
        )
        (tmp_path / name).write_text("\n".join(lines))
    else:
        write(tmp_path / "val", 1)
    assert listing(data.imagenet(tmp_path)) == {"train": expected(0), "test": expected(1)}


def test_a_class_may_be_called_train(tmp_path):
    classes = dict.fromkeys(["bullet train", "bus", "train"], (99, 99, 99))
    assert listing(data.folder(write(tmp_path, classes=classes))) == {"train": expected(0, classes)}


def test_a_table_follows_split_folders(tmp_path):
    for seed, name in enumerate(["train_set", "test_set"]):
        flatten_into(tmp_path / name, write(tmp_path / "staged", seed))
    (tmp_path / "labels.csv").write_text(
        "".join(f"{name},{label}\n" for name, label in expected(0) + expected(1))
    )
    assert listing(data.folder(tmp_path)) == {"train": expected(0), "test": expected(1)}
