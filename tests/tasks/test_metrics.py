"""Metrics against scikit-learn, and what they can drive."""

import csv

import kit
import numpy as np
import pytest
import torch
from harness import PLAIN_NET, TINY, examples, runs_in
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as reference

from ddp_suite.tasks import metrics

HARD = [*TINY, *PLAIN_NET, "+dataset.classes=5", "+dataset.val=43", "optimizer.lr=0.01", "trainer.epochs=4"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@given(st.integers(2, 6), st.integers(2, 40), st.integers(0, 10**6))
def test_ours_are_scikit_learns_with_ties_and_missing_classes(classes, count, seed):
    generator = np.random.RandomState(seed)
    true = generator.randint(0, classes, count)
    scores = torch.tensor(generator.randint(0, 3, (count, classes))).float().softmax(1).numpy()
    labels, present = scores.argmax(1), np.unique(true)
    assert metrics.macro_f1(labels, true) == pytest.approx(reference.f1_score(true, labels, average="macro"))
    assert metrics.balanced_accuracy(labels, true) == pytest.approx(
        reference.balanced_accuracy_score(true, labels)
    )
    if len(present) == 1:
        assert np.isnan(metrics.auc(scores, true))
    else:
        areas = [reference.roc_auc_score(true == n, scores[:, n]) for n in (present if classes > 2 else [1])]
        assert metrics.auc(scores, true) == pytest.approx(np.mean(areas))


@pytest.fixture(scope="module")
def scored(module_shell):
    module_shell.write(examples("docs/extending.md"))
    exact = [*HARD, "experiment=scored", "sync=exact", "sync.shards=3", "trainer.eval_batch_size=8"]
    return [module_shell.train(*exact, f"backend.nproc={ranks}", into=f"on{ranks}") for ranks in (1, 3)]


@pytest.mark.slow
def test_a_runs_scores_are_scikit_learns_on_any_rank_count(scored):
    model, (pixels, true) = kit.PlainNet(5), kit.pattern_images(43, seed=2, classes=5)
    model.load_state_dict(scored[1].weights("best"))
    scores = model(kit.normalised(pixels)).softmax(1).detach().numpy()
    labels = scores.argmax(1)
    expected = {
        "macro_f1": reference.f1_score(true, labels, average="macro"),
        "balanced_accuracy": reference.balanced_accuracy_score(true, labels),
        "auc": reference.roc_auc_score(true, scores, multi_class="ovr"),
        "top2": reference.top_k_accuracy_score(true, scores, k=2),
        "kappa": reference.cohen_kappa_score(true, labels, weights="quadratic"),
    }
    assert max(expected.values()) < 1
    assert {name: scored[1].result["val"][name] for name in expected} == pytest.approx(expected)
    assert scored[0].bits() == scored[1].bits()
    assert f"top2 {expected['top2']:.4f}" in scored[1].output.partition("Val: ")[2]


SCRIPTED = """
class Scripted:
    def __init__(self, values):
        self.values = iter(values)
    def __call__(self, probabilities, targets):
        return next(self.values, 0)
"""


def scripted(shell, values, name="own"):
    """A metric whose values are known beforehand."""
    shell.write({"scripted.py": SCRIPTED})
    return [*TINY, f"+task.metrics.{name}={{_target_:scripted.Scripted,values:{values}}}", "trainer.epochs=6"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "more", "best", "epochs"),
    [("own", [], 2, 4), ("own_error", [], 1, 3), ("own", ["+task.metrics.own.higher_is_better=false"], 1, 3)],
)
def test_a_users_metric_picks_the_best_and_stops_early(shell, name, more, best, epochs):
    monitors = [f"callbacks.{kind}.monitor=val_{name}" for kind in ("checkpoints", "early_stopping")]
    stopping = ["callbacks=early_stopping", "callbacks.early_stopping.patience=2"]
    result = shell.train(*scripted(shell, [1, 5, 3, 4, 9, 0], name), *more, *stopping, *monitors).result
    assert (result["best_epoch"], len(result["history"]["lr"])) == (best, epochs)


PLATEAU = ["scheduler=plateau", "scheduler.patience=0", "scheduler.factor=0.5", "optimizer.lr=0.08"]


@pytest.mark.slow
def test_plateau_follows_its_monitor_and_waits_for_the_warm_up(shell):
    warm = ["scheduler.warmup_epochs=2", "scheduler.warmup=constant", "scheduler.warmup_start_factor=0.25"]
    run = shell.train(*scripted(shell, [9, 8, 1, 2, 2, 3]), *PLATEAU, *warm, "scheduler.monitor=val_own")
    assert run.result["history"]["lr"] == [0.02, 0.02, 0.08, 0.08, 0.08, 0.04]


@pytest.mark.slow
def test_plateau_with_mode_max_follows_accuracy(shell):
    history = shell.train(*HARD, *PLATEAU, "optimizer.lr=0.01", "+scheduler.mode=max").result["history"]
    optimizer, expected = torch.optim.SGD([torch.zeros(1)], lr=0.01), []
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", factor=0.5, patience=0)
    for accuracy in history["val_accuracy"]:
        expected.append(optimizer.param_groups[0]["lr"])
        plateau.step(accuracy)
    assert history["val_loss"][1] < history["val_loss"][0] and expected[2] == 0.01
    assert history["lr"] == expected


def ranked(file):
    return list(csv.DictReader(file.open(encoding="utf-8-sig")))


@pytest.mark.slow
def test_a_metric_ranks_a_sweep_and_its_report(shell):
    shell.write({"scripted.py": "def fixed(probabilities, targets, value):\n    return value\n"})
    own = ["+task.metrics.own._target_=scripted.fixed", "+task.metrics.own.value=2,7,4"]
    shell.sweep(*TINY, *own, "trainer.max_steps=1", "sweep.objective=val_own")
    assert [float(row["val_own"]) for row in ranked(shell.folder / "sweep/summary.csv")] == [7, 4, 2]
    assert "val_macro_f1" in shell.refuse("report", "sweep", "metric=val_macro_f2")
    assert "auc" in shell.run("report", "sweep", "metric=val_auc").output


@pytest.mark.slow
def test_a_search_optimises_macro_f1(shell):
    search = ["experiment=search_lr", "hydra.sweeper.n_trials=3", "sweep.objective=val_macro_f1"]
    overrides = [text for text in HARD if not text.startswith("optimizer.lr")]
    shell.sweep(*overrides, *search, "trainer.max_steps=2")
    found = (shell.folder / "sweep/optimization_results.yaml").read_text()
    scores = [run.result["val"]["macro_f1"] for run in runs_in(shell.folder / "sweep")]
    assert f"best_value: {max(scores)}" in found and len(set(scores)) > 1
