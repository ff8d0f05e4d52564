"""Several labels to an image, from the table to the exported model, against scikit-learn."""

import csv
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors
import torch
from harness import QUIET, Run, trouble
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn import metrics
from torch.nn import functional
from torch.utils.data import TensorDataset

import ddp_suite
from ddp_suite import UserError, data, models
from ddp_suite.tasks import Batch, MultiLabel
from ddp_suite.tasks.metrics import average_precision, best_threshold
from ddp_suite.training import BinaryCrossEntropy

CLASSES = ["blue", "green", "red"]
_generator = np.random.default_rng(0)
TRUE = _generator.random((120, 3)) < [0.2, 0.4, 0.6]
_SHADES = 100 + 40 * TRUE[:, ::-1] + _generator.normal(0, 15, TRUE.shape)
PIXELS = (_SHADES[:, None, None] + _generator.normal(0, 5, (120, 8, 8, 3))).astype(np.uint8)
SETS = [[name for name, is_set in zip(CLASSES, row, strict=True) if is_set] for row in TRUE]
SPLITS = ["train"] * 60 + ["val"] * 30 + ["test"] * 30
JOB = [
    *(*QUIET[:1], "task=multilabel", "dataset=folder", "dataset.root=photos", "sync=exact", "augment=mixup"),
    *("backend.precision=fp32", "trainer.epochs=4", "trainer.batch_size=16", "trainer.eval_batch_size=7"),
    *("loss.pos_weight=balanced", "trainer.sampling=balanced", "trainer.checkpoint_every_steps=1"),
    "+task.metrics.hamming={_target_:sklearn.metrics.hamming_loss}",
]
TABLES = {
    **{
        s: ["file\tlabels", *(f"{n:03}\t{s.join(own)}" for n, own in enumerate(SETS))]
        for s in ("|", "; ", ",", " ")
    },
    "lists": ["file\tlabels", *(f"{n:03}\t{own}" for n, own in enumerate(SETS))],
    "NumPy's lists": ["file\tlabels", *(f"{n:03}\t{np.array(own)}" for n, own in enumerate(SETS))],
    "tuples": ["file\tlabels", *(f"{n:03}\t{tuple(own)}" for n, own in enumerate(SETS))],
    "cells and rows": [
        "file\tlabels",
        *(f"{n:03}\t{';'.join(part)}" for n, own in enumerate(SETS) for part in (own[:2], own[2:])),
    ],
    "rows": ["file\tlabel", *(f"{n:03}\t{name}" for n, own in enumerate(SETS) for name in own or [""])],
    "columns": [
        "file,blue,green,red",
        *(f"{n:03},{b:d},{g:d},{r:d}" for n, (b, g, r) in enumerate(TRUE.tolist())),
    ],
}


def write_photos(root, lines):
    root.mkdir(exist_ok=True)
    for number, pixels in enumerate(PIXELS):
        Image.fromarray(pixels).save(root / f"{number:03}.png")
    (root / "labels.csv").write_text("\n".join(lines))
    return root


def with_splits(shell):
    write_photos(
        shell.folder / "photos", map(",".join, zip(TABLES["columns"], ["split", *SPLITS], strict=True))
    )


@pytest.mark.parametrize("form", TABLES)
def test_every_form_of_table_gives_the_same_labels(tmp_path, form):
    source = data.folder(write_photos(tmp_path, TABLES[form]), multilabel=True)
    assert source.classes == CLASSES and np.array_equal(source.train.labels, TRUE)


def test_columns_can_be_picked_and_an_uncertain_label_is_refused(tmp_path):
    lines = ["file,a b,c,d", "000,1,0,-1", "001,0,1,0", "002,0,0,1"]
    with pytest.raises(UserError, match="line 2 has '-1' in the column 'd'"):
        data.folder(write_photos(tmp_path, lines), multilabel=True)
    source = data.folder(tmp_path, columns={"label": ["a b", "c"]}, multilabel=True)
    assert source.classes == ["a b", "c"] and source.train.labels.tolist() == [[1, 0], [0, 1], [0, 0]]


def test_lists_of_0_and_1_a_class_called_target_and_a_missing_cell(tmp_path):
    def read(*lines):
        source = data.folder(write_photos(tmp_path, lines), multilabel=True)
        return source.classes, source.train.labels.tolist()

    rows = [[1, 0, 1], [0, 1, 0]]
    assert read("file;labels", "000;[1, 0, 1]", "001;[0 1 0]") == (["0", "1", "2"], rows)
    assert read("file,a,b,target", "000,1,0,1", "001,0,1,0") == (["a", "b", "target"], rows)
    with pytest.raises(UserError, match="line 3 has 'NA' in the column 'c'"):
        read("file,a,b,c", "000,1,0,1", "001,0,1,NA")


def test_arrays_and_parquet(tmp_path):
    np.savez(tmp_path / "a.npz", images=PIXELS, labels=TRUE)
    with pytest.raises(UserError, match="task=multilabel"):
        data.arrays(tmp_path / "a.npz")
    assert np.array_equal(data.arrays(tmp_path / "a.npz", multilabel=True).train.labels, TRUE)
    features = {"labels": {"_type": "List", "feature": {"_type": "ClassLabel", "names": CLASSES}}}
    table = pa.table({"image": [b"x"] * 120, "labels": [np.flatnonzero(row) for row in TRUE]})
    table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    pq.write_table(table, tmp_path / "a.parquet")
    with pytest.raises(UserError, match="task=multilabel"):
        data.parquet(tmp_path / "a.parquet")
    source = data.parquet(tmp_path / "a.parquet", multilabel=True)
    assert source.classes == CLASSES and np.array_equal(source.train.labels, TRUE)


@pytest.fixture(scope="module")
def run(module_shell):
    with_splits(module_shell)
    return module_shell.train(*JOB, "backend.nproc=1")


def rows(file, split=None):
    with file.open(newline="") as text:
        return [row for row in csv.DictReader(text) if split in (None, row.get("split"))]


def hot(table, column):
    return np.array([[name in row[column].split("|") for name in CLASSES] for row in table])


def probabilities(table):
    return np.array([[row[f"p_{name}"] for name in CLASSES] for row in table], np.float32)


def test_the_scores_are_scikit_learns_and_the_thresholds_are_validations_best(run):
    thresholds = run.checkpoint("best")["task"]["thresholds"].numpy()
    for split, true in (("test", TRUE[90:]), ("val", TRUE[60:90])):
        table = rows(run.path / "predictions.csv", split)
        said, shares = hot(table, "label"), probabilities(table)
        assert np.array_equal(hot(table, "true"), true) and np.array_equal(said, shares >= thresholds)
        assert run.result[split] == pytest.approx(
            {
                "loss": metrics.log_loss(true.ravel(), shares.ravel()),
                "map": metrics.average_precision_score(true, shares),
                "macro_f1": metrics.f1_score(true, said, average="macro"),
                "auc": metrics.roc_auc_score(true, shares),
                "accuracy": metrics.accuracy_score(true, said),
                "hamming": metrics.hamming_loss(true, said),
                "count": 30,
            },
            rel=1e-5,
        )
    for column in range(3):
        best = max(
            metrics.f1_score(true[:, column], shares[:, column] >= level) for level in shares[:, column]
        )
        assert metrics.f1_score(true[:, column], said[:, column]) == pytest.approx(best)
    assert run.result["test"]["map"] > 0.7 and run.result["monitor"] == "val_map"
    assert (run.path / "mistakes.png").exists() and len(rows(run.path / "per_class.csv")) == 3


@pytest.mark.slow
def test_three_ranks_that_are_killed_and_resumed_give_the_same_run(module_shell, run):
    other = module_shell.train(*JOB, "backend.nproc=3", *trouble("SIGKILL", 10, 1), into="other", status=None)
    assert other.result["status"] != "finished"
    assert module_shell.resume(other).bits() == run.bits()
    assert (other.path / "predictions.csv").read_bytes() == (run.path / "predictions.csv").read_bytes()


@pytest.mark.slow
def test_evaluate_predict_export_and_report_understand_it(module_shell, run):
    shell, expected = module_shell, rows(run.path / "predictions.csv", "test")
    shell.run("evaluate", "checkpoint=run", "output=scored", "backend.nproc=2", "trust=true")
    assert rows(shell.folder / "scored/predictions.csv") == expected
    shell.run("export", "checkpoint=run", "output=m.safetensors")
    with safetensors.safe_open(shell.folder / "m.safetensors", "pt") as file:
        assert (
            json.loads(file.metadata()["thresholds"]) == run.checkpoint("best")["task"]["thresholds"].tolist()
        )
    for model in ("checkpoint=run", "weights=m.safetensors"):
        shell.run("predict", model, "input=photos", "output=said.csv", "backend.precision=fp32")
        assert [row["label"] for row in rows(shell.folder / "said.csv")[90:]] == [
            row["label"] for row in expected
        ]
    assert "val map" in shell.run("report", "run").output


def test_a_dataset_through_fit(tmp_path):
    images = torch.from_numpy(PIXELS).permute(0, 3, 1, 2) / 64 - 2
    job = [
        models.small_cnn(num_classes=3, in_channels=3),
        TensorDataset(images, torch.from_numpy(TRUE).float()),
    ]
    options = {
        "trainer": {"epochs": 3, "batch_size": 16},
        "mlflow": {"enabled": False},
        "loader": {"workers": 0, "cache": False},
    }
    with pytest.raises(UserError, match="needs task=multilabel"):
        ddp_suite.fit(*job, tmp_path / "refused", **options)
    assert ddp_suite.fit(*job, tmp_path / "run", task=MultiLabel(), **options)["val"]["auc"] > 0.8
    table = rows(Run(tmp_path / "run").path / "predictions.csv")
    assert [row["true"] for row in table] == [
        "|".join(map(str, np.flatnonzero(TRUE[int(r["image"])]))) for r in table
    ]


def test_the_loss_under_mixup_is_of_the_mixed_targets_with_weights():
    task, true, logits = MultiLabel(), torch.from_numpy(TRUE), torch.randn(120, 3)
    counts = dict(zip(CLASSES, TRUE.sum(axis=0).tolist(), strict=True))
    task.setup(
        CLASSES, BinaryCrossEntropy(class_counts=counts, image_count=120, pos_weight="balanced"), {}, 0
    )
    mixed, weights = 0.7 * true + 0.3 * true.roll(1, 0), (~true).sum(0) / true.sum(0)
    expected = functional.binary_cross_entropy_with_logits(logits, mixed, pos_weight=weights)
    torch.testing.assert_close(
        task.training_step(lambda _: logits, Batch(logits, true, 0.7))["loss"], expected
    )


@given(st.lists(st.tuples(st.integers(0, 5), st.booleans()), min_size=1, max_size=12))
def test_tied_scores(pairs):
    scores, true = (np.array(part) for part in zip(*pairs, (2, True), (3, False), strict=True))
    scores = (scores / 5).astype(np.float32)
    assert average_precision(scores, true) == pytest.approx(metrics.average_precision_score(true, scores))

    def f1(level):
        return 2 * (true & (scores >= level)).sum() / (true.sum() + (scores >= level).sum())

    assert f1(np.float32(best_threshold(scores, true))) == pytest.approx(max(map(f1, scores)))
