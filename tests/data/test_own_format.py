"""The manual's data format, which knows nothing of splits, classes or tasks."""

import csv
import io
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import kit
import numpy as np
import pytest
import torch
from harness import QUIET, examples

from ddp_suite import UserError
from ddp_suite.data import Container, Sample, SampleTable
from ddp_suite.data.readers.settle import settle

JOB = [
    *QUIET,
    "dataset=photo_database",
    "trainer.batch_size=8",
    "trainer.epochs=6",
    "dataset.val_fraction=0.25",
]


def write_database(shell, label=str):
    """Returns each row's patient and split."""
    kit.write_photos(shell.folder / "loose", 12)
    files = sorted((shell.folder / "loose").rglob("*.png"))
    rows = [
        (file.read_bytes(), label(file.parent.name), "test" if number % 12 < 2 else None, number // 2)
        for number, file in enumerate(files)
    ]
    with closing(sqlite3.connect(shell.folder / "photos.db")) as database, database:
        database.execute("CREATE TABLE photos (image, label, split, patient)")
        database.executemany("INSERT INTO photos VALUES (?, ?, ?, ?)", rows)
    shell.write(examples("docs/extending.md"))
    return {number: (patient, split) for number, (_, _, split, patient) in enumerate(rows, 1)}


def test_it_trains_on_two_ranks_with_its_splits_and_whole_groups(shell):
    rows = write_database(shell)
    run = shell.train(*JOB, "backend.nproc=2", "loader.cache=false", "loader.workers=1")
    scored = {"val": set(), "test": set()}
    for line in csv.DictReader(io.StringIO((run.path / "predictions.csv").read_text())):
        scored[line["split"]].add(int(line["image"].rpartition("[")[2].removesuffix("]")))
    assert scored["test"] == {row for row, (_, split) in rows.items() if split}
    patients = {rows[row][0] for row in scored["val"]}
    assert scored["val"] == {row for row, (patient, _) in rows.items() if patient in patients} != set()
    assert run.result["test"]["accuracy"] == 1


def test_the_task_says_what_its_labels_mean(shell):
    write_database(shell, label="{};photo".format)
    run = shell.train(*JOB, "backend.nproc=1", "trainer.epochs=1", "task=multilabel")
    assert run.result["classes"] == sorted(["photo", *(each.name for each in shell.folder.glob("loose/*"))])


def test_fit_takes_a_table_of_files_with_numbers_as_labels(fit, tmp_path):
    kit.write_photos(tmp_path / "loose", 4)
    files = sorted((tmp_path / "loose").rglob("*.png"))
    table = SampleTable([Sample(file, number // 4) for number, file in enumerate(files)], ["a", "b", "c"])
    assert fit(data=table, dataset={"image_size": 8}).result["classes"] == ["a", "b", "c"]


def test_a_split_that_is_none_of_ours_is_refused():
    with pytest.raises(UserError, match="has the split 'spare'"):
        SampleTable([Sample("a.png", "cat", "spare")])


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        ([np.array(["a", "b"]), np.array(["b"]), set()], ["a", "b"]),
        ([[1, 1, 0], [0, 1, 0], [0, 0, 0]], ["0", "1"]),
        ([torch.tensor([3, 4]), np.float32(4), None], ["3", "4"]),
        ([["a  a", "b"], "b", ""], ["a a", "b"]),
    ],
)
def test_labels_as_libraries_give_them(labels, classes):
    source = settle(SampleTable([Sample(f"{n}.png", own) for n, own in enumerate(labels)]), multilabel=True)
    assert (source.classes, source.train.labels.tolist()) == (classes, [[1, 1], [0, 1], [0, 0]])


def test_a_group_is_one_however_it_is_spelt():
    source = settle(SampleTable([Sample("1.png", "a", group="P1"), Sample("2.png", "b", group="p1")]))
    assert len(set(source.groups)) == 1


def test_threads_do_not_share_what_a_container_has_opened():
    container = Container(__file__)
    own = container.opened(object)
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(container.opened, object).result() is not own is container.opened(object)
