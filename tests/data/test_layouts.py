"""Data sets as they are published: each is read rightly, or refused with an override that then works."""

import io
import re
import shlex
import shutil
from collections import Counter

import numpy as np
import pytest
import yaml
from harness import QUIET
from PIL import Image

from ddp_suite import data
from ddp_suite.errors import UserError

_png = io.BytesIO()
Image.new("RGB", (8, 8)).save(_png, "png")


def expanded(pattern):
    if not (found := re.search(r"{(.*?)}", pattern)):
        return [pattern]
    return [p for word in found[1].split(",") for p in expanded(pattern.replace(found[0], word, 1))]


def write(root, patterns, tables=None):
    """`a/{b,c}` is two folders, with two images each. A pattern with a suffix names files."""
    for name in (name for pattern in patterns.split() for name in expanded(pattern.replace("~", " "))):
        for file in [name] if re.search(r"\.(png|xml)$", name) else [f"{name}/1.png", f"{name}/2.png"]:
            (root / file).parent.mkdir(parents=True, exist_ok=True)
            (root / file).write_bytes(_png.getvalue() + file.encode())  # No two are copies.
    for name, text in (tables or {}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text if isinstance(text, bytes) else text.replace("\\", "\n").encode())
    return root


def counts(source):
    return {
        split: " ".join(
            f"{name}{count}" for name, count in Counter(source.classes[n] for n in images.labels).items()
        )
        for split, images in source.splits().items()
    }


TWO, FOUR = "cat2 dog2", "cat4 dog4"
LAYOUTS = {
    "seg_train/seg_train/{cat,dog} seg_test/seg_test/{cat,dog} seg_pred/seg_pred": (
        {"train": TWO, "test": TWO},
        ["seg_pred/"],
    ),
    "set/{cat,dog}/{images,masks}": ({"train": TWO}, ["set/cat/masks/", "set/dog/masks/"]),
    "{images,masks}/{cat,dog}": ({"train": TWO}, ["masks/"]),
    "{train,val}/{Images,GroundTruth}/{cat,dog}": (
        {"train": TWO, "val": TWO},
        ["train/GroundTruth/", "val/GroundTruth/"],
    ),
    "{cat,dog} {cat,dog}/masks": ({"train": TWO}, ["cat/masks/", "dog/masks/"]),
    "{cat,dog}/{1,2}{,_mask}.png": ({"train": TWO}, ["2 images in cat/", "2 images in dog/"]),
    "Images/{cat,dog} Annotation/{cat,dog}/1.xml": ({"train": TWO}, []),
    "part_{1,2}/{cat,dog}": ({"train": FOUR}, []),
    "train.X{1,2}/{cat,dog} val.X/{cat,dog}": ({"train": FOUR, "val": TWO}, []),
    "{cat,dog} pets/{cat,dog}": ({"train": TWO}, ["pets/"]),
    "{cat,dog}/{train,test}": ({"train": TWO, "test": TWO}, []),
    "train/{cat,dog} train/{cat,dog}/2021/valid": ({"train": TWO, "val": TWO}, []),
    "train/{cat,dog} val/cat/{a,b}": ({"train": TWO, "val": "cat4"}, []),
    "train/{cat,dog} test/test": ({"train": TWO}, ["test/"]),
    "{TrainImages,TestImages}/{cat,dog}": ({"train": TWO, "test": TWO}, []),
    "{train,test,test_old}/{cat,dog}": ({"train": TWO, "test": TWO}, ["test_old/"]),
    "{cat,dog}/patient{1,2}": ({"train": FOUR}, []),
    "{cat,dog}/{train,eval,holdout}": (dict.fromkeys(("train", "val", "test"), TWO), []),
    "cat/cat_{train,test} dog/dog_{train,test}": ({"train": TWO, "test": TWO}, []),
    "cat/{cat,cat~GT} dog/{dog,dog~GT}": ({"train": TWO}, ["cat/cat GT/", "dog/dog GT/"]),
    "{face,face_mask} 1.png": ({"train": "face2 face_mask2"}, ["1 image in ./"]),
    "train/{cat,dog} train/cat/dev": ({"train": "cat4 dog2"}, []),
    "{mask,no_mask}": ({"train": "mask2 no_mask2"}, []),
    "{bullet~train,test~tube}": ({"train": "bullet train2 test tube2"}, []),
}


@pytest.mark.parametrize("patterns", LAYOUTS)
@pytest.mark.parametrize("packing", [None, "zip", "tar"])
def test_packaging_is_seen_through(tmp_path, monkeypatch, patterns, packing):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    root = write(tmp_path / "data", patterns)
    source = data.folder(shutil.make_archive(root, packing, root) if packing else root)
    assert (counts(source), source.account.unused) == LAYOUTS[patterns]


def follow(root, message):
    """The data, read with the first override that the message gives."""
    key, value = shlex.split(re.search(r"'dataset\.\w+=.*?'|dataset\.\w+=\S+(?=\.( |$))", message)[0])[
        0
    ].split("=")
    return data.folder(**{"root": root, key.removeprefix("dataset."): yaml.safe_load(value)})


ROWS = "1.png,cat\\2.png,dog"
DOUBTFUL = {
    "Kaggle": (
        "{train,test}_images",
        {"train.csv": f"image_id,label\\{ROWS}", "sample_submission.csv": "image_id,label\\1.png,cat"},
        {"train": "cat1 dog1"},
    ),
    "a table for each split": (
        "{train,val}",
        {"train.csv": f"id,label\\{ROWS}", "val.csv": f"id,label\\{ROWS}"},
        {"train": "cat1 dog1", "val": "cat1 dog1"},
    ),
    "numbered parts": ("x_part_1/1.png x_part_2/2.png", {"my table.csv": ROWS}, {"train": "cat1 dog1"}),
    "one folder and a list": ("images", {"train.txt": "images/1.png 0\\images/2.png 1"}, {"train": "01 11"}),
    "images beside annotations": ("{images,annotations}", {"all.csv": ROWS}, {"train": "cat1 dog1"}),
    "domains": ("{photo,sketch}/{cat,dog}", {}, {"train": FOUR}),
    "patients": ("{10253,10254}/{0,1}", {}, {"train": "04 14"}),
    "sites with splits": ("{north,south}/{train,test}/{cat,dog}", {}, {"train": FOUR, "test": FOUR}),
    "parts with a class each": ("part1/cat part2/dog", {}, {"train": TWO}),
    "collections": ("colon_image_sets/cat lung_image_sets/dog", {}, {"train": TWO}),
    "folds": ("fold_{0,1}/{train,val}/{cat,dog}", {}, {"train": TWO, "val": TWO}),
    "splits with long names": ("ISIC_{Training,Test}_Input", {"train.csv": ROWS}, {"train": "cat1 dog1"}),
    "tables in the splits": (
        "{train,valid}",
        dict.fromkeys(("train/_annotations.csv", "valid/_annotations.csv"), ROWS),
        {"train": "cat1 dog1", "val": "cat1 dog1"},
    ),
    "samples beside the data": ("data/{cat,dog} samples", {}, {"train": TWO}),
    "several data sets": ("a/train/{cat,dog} b/{x,y}", {}, {"train": TWO}),
    "a test folder among classes": ("{control,test}", {}, {"train": "control2 test2"}),
}


@pytest.mark.parametrize("name", DOUBTFUL)
def test_a_doubtful_layout_is_refused_with_an_override_that_works(tmp_path, name):
    patterns, tables, expected = DOUBTFUL[name]
    with pytest.raises(UserError) as refusal:
        data.folder(write(tmp_path, patterns, tables))
    assert counts(follow(tmp_path, str(refusal.value))) == expected


def test_a_table_that_labels_otherwise_or_holds_another_split_is_named(tmp_path, caplog):
    write(tmp_path, "{aa,bb}", {"truth.csv": "path,label\\aa/1.png,cat\\aa/2.png,dog"})
    with pytest.raises(UserError, match="labels the images otherwise") as refusal:
        data.folder(tmp_path)
    assert counts(follow(tmp_path, str(refusal.value))) == {"train": "cat1 dog1"}
    assert counts(data.folder(tmp_path, labels=None)) == {"train": "aa2 bb2"}
    write(tmp_path, "", {"train.txt": "aa/1.png 0\\bb/1.png 1", "val.txt": "aa/2.png 0"})
    assert counts(data.folder(tmp_path, "train.txt")) == {"train": "01 11"}
    assert counts(follow(tmp_path, caplog.messages[-1])) == {"train": "01 11", "val": "01"}


PER_SPLIT = {
    "metadata.csv": f"file_name,label\\{ROWS}",
    "metadata.jsonl": '{"file_name": "1.png", "label": "cat"}\\{"label": "dog", "file_name": "2.png"}',
    "_classes.csv": "filename, cat, dog\\1.png, 1, 0\\2.png, 0, 1",
    "any name.tsv": ROWS.replace(",", "\t"),
}


@pytest.mark.parametrize("name", PER_SPLIT)
def test_a_table_in_each_split(tmp_path, name):
    write(
        tmp_path,
        "{train,valid,test}",
        dict.fromkeys(expanded(f"{{train,valid,test}}/{name}"), PER_SPLIT[name]),
    )
    for labels in [name] if "any" in name else [name, "labels.csv"]:
        assert counts(data.folder(tmp_path, labels)) == dict.fromkeys(("train", "val", "test"), "cat1 dog1")


def marked(header, first, second, third):
    return f"name,label,{header}\\1.png,cat,{first}\\2.png,dog,{second}\\3.png,cat,{third}"


@pytest.mark.parametrize(
    ("table", "columns", "split"),
    [
        (marked("is_valid", False, False, True), {}, "val"),
        (marked("isTest", 0, 0, 1), {}, "test"),
        (marked("is_training_img", 1, 1, 0), {}, "test"),
        (marked("data set", "train", "train", "valid"), {}, "val"),
        (marked("phase", "TRAIN", "TRAIN", "Validation"), {}, "val"),
        (marked("holdout", "no", "no", "yes"), {"split": "holdout"}, "test"),
        (marked("is_val,is_train", "0,1", "0,1", "1,0"), {}, "val"),
        ("name,cat,dog,is_valid\\1.png,1,0,0\\2.png,0,1,0\\3.png,1,0,1", {}, "val"),
    ],
)
def test_a_column_holds_images_out_under_any_name(tmp_path, table, columns, split):
    write(tmp_path, "{1,2,3}.png", {"labels.csv": table})
    assert counts(data.folder(tmp_path, columns=columns)) == {"train": "cat1 dog1", split: "cat1"}


@pytest.mark.parametrize(
    "table",
    [marked("valid", 1, 1, 0), marked("a,b", "train,val", "val,train", "val,val"), marked("set", 1, 2, 3)],
)
def test_a_doubtful_split_column_is_refused_and_can_be_ignored(tmp_path, table):
    with pytest.raises(UserError, match=r"dataset\.columns\.split=false"):
        data.folder(write(tmp_path, "{1,2,3}.png", {"labels.csv": table}))
    assert counts(data.folder(tmp_path, columns={"split": False})) == {"train": "cat2 dog1"}


def test_a_folder_at_any_depth_holds_a_tables_images_out(tmp_path):
    table = "path,label,is_valid\\1.png,cat,0\\2.png,test,0\\3.png,cat,1\\4.png,cat,0"
    write(tmp_path, "a/train/{1,3}.png a/train/test/2.png a/b/test/c/4.png", {"labels.csv": table})
    assert counts(data.folder(tmp_path)) == {"train": "cat1 test1", "val": "cat1", "test": "cat1"}


@pytest.mark.parametrize(
    ("table", "columns"),
    [
        ("id_code,diagnosis\\1,0\\2,1", {}),
        ("Width,Roi.X1,ClassId,Path\\8,5,0,in/1.png\\8,5,1,in/2.png", {}),
        ("annotator,choice,id,image\\1,0,2,/data/upload/1/1.png\\1,1,1,/data/upload/1/2.png", {}),
        ("path label\\in/1.png   0\\in/2.png 1", {}),
        ("lesion,picture,dx,dx_type\\a,1,0,x\\b,2,1,x", {"file": "Picture", "label": "dx"}),
        ("path,label,noisy_labels_0\\1,5,0\\2,6,1", {"label": "noisy_labels_0"}),
    ],
)
def test_columns_by_known_names_or_by_key(tmp_path, table, columns):
    source = data.folder(write(tmp_path, "in", {"labels.csv": table}), columns=columns)
    assert [source.train.path(n)[-5:] for n in range(2)] == ["1.png", "2.png"]
    assert counts(source) == {"train": "01 11"}


@pytest.mark.parametrize(
    ("table", "columns", "cause"),
    [
        ("image_id,dx,age\\1,mel,50", {}, "'image_id', 'dx', 'age'. Add dataset.columns.label=NAME"),
        ("photo;kind;age\\1;mel;50", {}, "Found: 'photo', 'kind', 'age'"),
        (f"file,label\\{ROWS}", {"label": "dx"}, "no column 'dx' .* 'file', 'label'"),
        (f"file,label\\{ROWS}", {"file": "photo"}, "no column 'photo' .* 'file', 'label'"),
        (f"file,label\\{ROWS}", {"lable": "dx"}, "Did you mean label"),
        ("file,label,label\\1.png,a,b", {}, "two columns 'label'"),
        *(
            (f"file,label\\1.png,cat\\2.png,{m}", {}, "line 3 has no label")
            for m in ("#N/A", "#REF!", "NaN", "NULL")
        ),
        *(
            (f'file,label\\1.png,cat\\2.png,"{m}"', {}, "task=multilabel")
            for m in ("cat|outdoor", "['a', 'b']")
        ),
        (
            "file,cat,dog\\1.png,1,1\\2.png,0,1",
            {},
            "line 2 has the labels cat, dog.*task=multilabel.*columns.label",
        ),
        ("file,Cat,cat\\1.png,1,0\\2.png,0,1", {}, "look like one class"),
        ("file,cat,dog\\1.png,1,0\\2.png,0,0", {}, "line 3 has no label.*task=multilabel"),
    ],
)
def test_what_a_table_leaves_unclear_is_refused(tmp_path, table, columns, cause):
    with pytest.raises(UserError, match=cause):
        data.folder(write(tmp_path, "in", {"labels.csv": table}), columns=columns)


@pytest.mark.parametrize(
    ("encoding", "names"),
    [("cp1251", ["кошка", "собака"]), ("gbk", ["狗", "猫"]), ("cp932", ["いぬ", "ねこ"])],
)
def test_another_code_page_is_named_or_warned_of(tmp_path, caplog, encoding, names):
    write(tmp_path, "in", {"labels.csv": "file,label\n1.png,{}\n2.png,{}".format(*names).encode(encoding)})
    assert data.folder(tmp_path, encoding=encoding).classes == names and not caplog.text
    data.folder(tmp_path)
    assert "is not UTF-8" in caplog.text and "dataset.encoding" in caplog.text
    with pytest.raises(UserError, match="not text in utf-8"):
        data.folder(tmp_path, encoding="utf-8")


@pytest.mark.parametrize(
    ("saved_as", "named"),
    [("utf-16-be", None), ("utf-16-be", "utf-16"), ("utf-16-le", "utf-16"), ("utf-8", "utf-8")],
)
def test_a_byte_order_mark_is_followed_whether_or_not_the_encoding_is_named(tmp_path, saved_as, named):
    text = '\ufeff"file","label"\n1.png,café\n2.png,thé'
    write(tmp_path, "in", {"labels.csv": text.encode(saved_as)})
    assert data.folder(tmp_path, encoding=named).classes == ["café", "thé"]


def test_labels_that_have_lost_letters_do_not_become_one_class(tmp_path):
    write(tmp_path, "in", {"labels.csv": "file,label\\1.png,\ufffd\\2.png,\ufffd"})
    with pytest.raises(UserError, match=r"line 2 has lost a letter.*dataset\.encoding"):
        data.folder(tmp_path)


@pytest.mark.parametrize("multilabel", [False, True])
def test_a_test_table_with_no_labels_is_left_out(tmp_path, multilabel):
    tables = {"train.csv": f"file,label\\{ROWS}", "test.csv": "file,label\\3.png,"}
    source = data.folder(write(tmp_path, "{1,2,3}.png", tables), list(tables), multilabel=multilabel)
    assert list(source.splits()) == ["train"] and "test.csv (column label)" in source.account.unused


def test_a_class_folders_name_is_one_label_whatever_it_holds(tmp_path):
    assert data.folder(write(tmp_path, "{a|b,c~d}"), multilabel=True).classes == ["a|b", "c d"]


def test_class_folders_in_one_split_change_nothing_about_anothers_table(tmp_path):
    write(
        tmp_path,
        "train/{1,2,3}.png val/{cat,dog}",
        {"train/labels.csv": f"file,label\\{ROWS}\\3.png,cat dog"},
    )
    assert data.folder(tmp_path, multilabel=True).classes == ["cat", "dog"]


def test_minus_one_is_a_label_if_train_has_that_class(tmp_path):
    write(tmp_path, "train/{-1,1} val/1.png", {"val/labels.csv": "file,label\\1.png,-1"})
    assert counts(data.folder(tmp_path))["val"] == "-11"


def test_links_file_no_image_under_another_class(tmp_path):
    root = write(tmp_path, "{train,val}/{cat,dog}") / "train"
    (root / "cat/up").symlink_to("..")
    (root / "cat/further").symlink_to("../..")
    assert counts(data.folder(root)) == {"train": TWO}
    (root / "cat/across").symlink_to("../dog")
    with pytest.raises(UserError, match="under both cat and dog"):
        data.folder(root)


def test_the_order_of_classes(tmp_path):
    root = write(tmp_path / "data", "{0,1,2,10}")
    assert data.folder(root).classes == ["0", "1", "10", "2"]
    assert data.folder(root, classes="numeric").classes == ["0", "1", "2", "10"]
    (tmp_path / "names.txt").write_text("\n".join("abcdefghijk"))
    for classes, last in ((["10", "2", "1", "0"], 0), (str(tmp_path / "names.txt"), 10)):
        images = data.folder(root, classes=classes).train
        assert {label for n, label in enumerate(images.labels) if "/10/" in images.path(n)} == {last}
    with pytest.raises(UserError, match=r"dataset\.classes lacks 10"):
        data.folder(root, classes=["0", "1", "2"])


def test_imagenet_as_its_archives_unpack(tmp_path):
    from scipy.io import savemat

    write(tmp_path, "ILSVRC2012_img_train/{n01,n02} ILSVRC2012_img_val/ILSVRC2012_val_0000000{1,2,3}.png")
    with pytest.raises(UserError, match="neither class folders nor a label file"):
        data.imagenet(tmp_path)
    write(tmp_path, "", {"ILSVRC2012_devkit_t12/data/ILSVRC2012_validation_ground_truth.txt": "1\\2\\1"})
    synsets = np.array([(1, "n02"), (2, "n01")], [("ILSVRC2012_ID", object), ("WNID", object)])
    savemat(tmp_path / "ILSVRC2012_devkit_t12/data/meta.mat", {"synsets": synsets})
    assert counts(data.imagenet(tmp_path)) == {"train": "n012 n022", "test": "n011 n022"}


@pytest.mark.parametrize(
    "level", ["", "ILSVRC", "ILSVRC/Data", "ILSVRC/Data/CLS-LOC", "ILSVRC/Data/CLS-LOC/train"]
)
def test_kaggles_imagenet_from_any_level(tmp_path, level):
    table = {"LOC_val_solution.csv": "ImageId,PredictionString\\1,n02 0 0 1 1\\2,n01 0 0 1 1"}
    write(tmp_path, "ILSVRC/Data/CLS-LOC/{train/n01,train/n02,val,test}", table)
    assert counts(data.imagenet(tmp_path / level)) == {"train": "n012 n022", "test": "n011 n021"}


@pytest.mark.slow
def test_a_run_and_prepare_say_what_was_read(shell):
    write(shell.folder / "pets", "{train,test}/{cat,dog} extra", {"notes.csv": "a,b"})
    job = [*QUIET, "dataset=folder", "dataset.root=pets", "backend.nproc=1", "trainer.epochs=1"]
    account = """
  Classes: cat (1), dog (2)
  train from: class folders in train
  val from: train, held out
  test from: class folders in test
  Unused: notes.csv, extra/
"""
    assert account in shell.train(*job).output
    assert account in shell.run("prepare", *job).output
    (sheet,) = shell.folder.glob("outputs/prepare_*/samples.png")
    assert (np.array(Image.open(sheet).convert("L")) == 0).mean() > 0.05  # The black images.


@pytest.mark.slow
def test_skipping_broken_files_may_not_lose_a_class(shell):
    write(shell.folder / "pets", "{cat,dog}", {"bird/1.png": "no image"})
    job = ["prepare", "dataset=folder", "dataset.root=pets", "dataset.skip_broken=true"]
    assert "Every image of bird in train is broken" in shell.refuse(*job)


@pytest.mark.slow
def test_a_list_of_tables_on_the_command_line_takes_its_splits_from_their_folders(shell):
    tables = {"train/all.csv": ROWS, "test/all.csv": "3.png,cat"}
    write(shell.folder / "pets", "images/{1,2,3}.png", tables)
    job = ["prepare", "dataset=folder", "dataset.root=pets", "dataset.labels=[train/all.csv,test/all.csv]"]
    assert "test from: test/all.csv" in shell.run(*job).output


def test_a_list_that_names_a_lost_file_still_holds_the_others_out(tmp_path):
    source = data.folder(write(tmp_path, "{cat,dog}", {"test.txt": "cat/1.png\\cat/gone.png"}))
    assert counts(source) == {"train": "cat1 dog2", "test": "cat1"}


def test_images_in_a_format_that_is_not_read_are_counted_and_lose_no_class(tmp_path, caplog):
    with pytest.raises(UserError, match="bird may be a class") as refusal:
        data.folder(write(tmp_path, "{cat,dog}", {"bird/1.dcm": "", "cat/3.dcm": ""}))
    assert follow(tmp_path, str(refusal.value)).account.unused == ["2 .dcm files"]
    assert "2 .dcm files" in caplog.text
