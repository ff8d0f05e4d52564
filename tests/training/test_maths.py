"""The loop against a textbook one, and scores against the saved files."""

import kit
import pytest
import torch
from harness import PLAIN_NET, TINY, assert_same_weights
from sklearn.metrics import f1_score, recall_score, roc_auc_score
from torch.nn import functional

from ddp_suite import callbacks, models
from ddp_suite.data.order import Order

RECIPE = [
    *TINY,
    *PLAIN_NET,
    "scheduler.warmup_epochs=0",
    "loss.label_smoothing=0.1",
    "trainer.clip_grad_norm=0.8",
]


def textbook(train=50, batch_size=16, class_weights=None):
    pixels, labels = kit.pattern_images(train, 1)
    images, labels, order = kit.normalised(pixels), torch.as_tensor(labels), Order(train, batch_size, seed=0)
    model, steps = kit.PlainNet(), 2 * order.steps_per_epoch
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=5e-4)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    losses, norms = [0.0, 0.0], []
    for epoch, _, samples, _ in order.steps(0, steps):
        optimizer.zero_grad()
        logits = model(images[samples])
        each = functional.cross_entropy(logits, labels[samples], reduction="none", label_smoothing=0.1)
        each = each if class_weights is None else each * class_weights[labels[samples]]
        each.mean().backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.8).item())
        optimizer.step()
        scheduler.step()
        losses[epoch] += each.sum().item() / train
    return model.state_dict(), losses, norms


@pytest.mark.parametrize(
    "how",
    [
        "backend.nproc=1",
        "backend.nproc=2",
        "backend.nproc=2 trainer.micro_batch_size=3",
        "backend.nproc=2 trainer.batch_size=99 trainer.batch_size_per_rank=8",
        "backend.nproc=3 sync.bucket_mb=0.001 loader.workers=1",
        "backend.nproc=2 backend.channels_last=false backend.cpu_tuning=false",
        "backend.nproc=3 sync=allreduce trainer.micro_batch_size=4",
        "backend.nproc=2 sync=allreduce sync.flatten=false",
        "backend.nproc=2 sync=exact sync.shards=6",
    ],
)
def test_gives_the_weights_of_a_textbook_loop(shell, how):
    run = shell.train(*RECIPE, "trainer.log_every_steps=1", *how.split())
    weights, losses, norms = textbook()
    assert min(norms) < 0.8 < max(norms), "clipping should act on some steps only"
    assert_same_weights(run.weights(), weights)
    assert run.result["history"]["train_loss"] == pytest.approx(losses, rel=1e-5)
    assert [r["metrics"]["grad_norm"] for r in run.records("step")] == pytest.approx(norms, rel=1e-4)
    assert sum(rank["images"] for rank in run.result["ranks"]) == run.result["train"]["count"] == 50


@pytest.mark.slow
def test_balanced_class_weights(shell):
    run = shell.train(*RECIPE, "backend.nproc=2", "+dataset.train=7", "loss.class_weights=balanced")
    assert_same_weights(run.weights(), textbook(7, class_weights=torch.tensor([7 / 9, 7 / 6, 7 / 6]))[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    "how", ["sync.compress_bf16=true", "backend.precision=bf16", "backend.precision=fp16"]
)
def test_low_precision_is_near_but_not_equal(shell, how):
    found, expected = shell.train(*RECIPE, "backend.nproc=2", how).weights(), textbook()[0]
    assert_same_weights(found, expected, tolerance=0.03)
    assert max((found[key] - expected[key]).abs().max() for key in found) > 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(("train", "steps"), [(21, 4), (17, 2), (18, 4), (2, 2)])
def test_a_last_batch_that_is_short_or_single_or_smaller_than_the_rank_count(shell, train, steps):
    common = [f"+dataset.train={train}", "backend.nproc=3"]
    assert_same_weights(shell.train(*RECIPE, *common).weights(), textbook(train)[0])
    with_batchnorm = shell.train(*TINY, *common, into="batchnorm")
    assert (with_batchnorm.result["steps"], with_batchnorm.result["train"]["count"]) == (steps, train)
    assert with_batchnorm.weights()["features.0.1.num_batches_tracked"] == steps


@pytest.mark.slow
def test_a_rank_that_is_idle_from_the_start_joins_loss_scaling(shell):
    run = shell.train(
        *RECIPE, "+dataset.train=2", "backend.nproc=2", "backend.precision=fp16", "sync=allreduce"
    )
    assert run.result["steps"] == 2


def score_by_hand(weights, count, seed, classes=3, shift=0):
    model = models.small_cnn(num_classes=classes, in_channels=3).eval()
    model.load_state_dict(weights)
    pixels, labels = kit.pattern_images(count, seed, classes)
    logits, labels = model(kit.normalised(pixels)).detach(), torch.as_tensor((labels + shift) % classes)
    score = {
        "loss": functional.cross_entropy(logits, labels).item(),
        "accuracy": (logits.argmax(1) == labels).sum().item() / count,
        "count": count,
    }
    predicted, shares, present = logits.argmax(1), logits.softmax(1), labels.unique()
    score["macro_f1"] = f1_score(labels, predicted, average="macro")
    score["balanced_accuracy"] = recall_score(labels, predicted, labels=present, average="macro")
    areas = [roc_auc_score(labels == label, shares[:, label]) for label in present if len(present) > 1]
    score["auc"] = sum(areas) / len(areas) if areas else None
    if classes > 5:
        higher = (logits > logits.gather(1, labels[:, None])).sum(1)
        score["top5_accuracy"] = (higher < 5).sum().item() / count
    return {key: value and pytest.approx(value, rel=1e-4) for key, value in score.items()}


@pytest.mark.parametrize(("count", "ranks", "classes"), [(11, 1, 3), (11, 2, 5), (11, 3, 10), (1, 2, 3)])
def test_each_image_is_scored_once_and_the_score_is_the_saved_files(shell, count, ranks, classes):
    data = [f"+dataset.val={count}", f"+dataset.test={count}", f"+dataset.classes={classes}"]
    run = shell.train(
        *TINY, *data, f"backend.nproc={ranks}", "trainer.eval_batch_size=3", "augment=crop_flip"
    )
    assert run.result["val"] == score_by_hand(run.weights("best"), count, 2, classes)
    assert run.result["test"] == score_by_hand(run.weights("best"), count, 3, classes)
    last = score_by_hand(run.weights("last"), count, 2, classes)
    assert run.result["history"]["val_loss"][-1] == last["loss"]


GETS_WORSE = [
    *TINY,
    "+dataset.mislabel_val=true",
    "trainer.epochs=8",
    "scheduler=constant",
    "backend.nproc=2",
]


def test_best_is_not_last_when_an_earlier_epoch_was_better(shell):
    run = shell.train(*GETS_WORSE, "callbacks.checkpoints.keep_every_epochs=3")
    accuracies, best = run.result["history"]["val_accuracy"], run.checkpoint("best")
    assert best["epoch"] == run.result["best_epoch"] < 8
    assert accuracies[best["epoch"] - 1] == max(accuracies) == run.result["val"]["accuracy"] > accuracies[-1]
    assert run.result["test"] == score_by_hand(best["model"], 13, 3)
    kept = sorted(path.stem for path in (run.path / "checkpoints").iterdir())
    assert kept == ["best", "epoch_0003", "epoch_0006", "last", "previous"]


@pytest.mark.slow
def test_best_by_another_metric_and_not_before_an_epoch(shell):
    choice = ["callbacks.checkpoints.monitor=val_loss", "callbacks.checkpoints.not_before_epoch=5"]
    result = shell.train(*GETS_WORSE, *choice).result
    losses = result["history"]["val_loss"]
    assert min(losses[:4]) < min(losses[4:]) == losses[result["best_epoch"] - 1]


def test_the_test_curve_never_picks_the_best(fit):
    trainer = {"eval_split": "test", "epochs": 5, "eval_every_epochs": 2, "eval_at_start": True}
    run = fit(data=kit.patterns(val=0), dataset={"val_fraction": 0}, trainer=trainer)
    assert [r["epoch"] for r in run.records("epoch") if "test_loss" in r["metrics"]] == [0, 2, 4, 5]
    assert (run.result["val"], run.result["best_epoch"]) == (None, 5)
    assert_same_weights(run.weights("best"), run.weights("last"), tolerance=0)


@pytest.mark.slow
def test_order_and_augmentation_follow_epoch_and_seed_but_not_ranks_or_workers(shell):
    def seen(name, *overrides):
        shell.train(*TINY, "augment._target_=kit.Spy", *overrides, into=name)
        return kit.take_seen(shell.folder)

    serial = seen("serial", "backend.nproc=1")
    assert [entry[:2] for entry in serial] == [(epoch, sample) for epoch in (0, 1) for sample in range(50)]
    assert seen("parallel", "backend.nproc=3", "loader.workers=2", "trainer.micro_batch_size=2") == serial
    reseeded = seen("reseeded", "backend.nproc=1", "seed=1")
    for first, second in ((serial[:50], serial[50:]), (serial[:50], reseeded[:50])):
        assert sum(a[2] != b[2] for a, b in zip(first, second, strict=True)) > 45


@pytest.mark.slow
def test_unused_parameters(shell):
    model = [*TINY, *PLAIN_NET, "model._target_=kit.PartlyUnusedNet", "backend.nproc=2"]
    assert "sync.find_unused_parameters=true" in shell.train(*model, status=1).output
    found = shell.train(*model, "sync.find_unused_parameters=true", into="ddp").weights()
    assert_same_weights(found, shell.train(*model, "sync=allreduce", into="allreduce").weights())


def test_the_moving_average_is_what_is_saved(fit):
    one_step_epochs = {"batch_size": 50, "epochs": 4}
    plain = fit(trainer=one_step_epochs, callbacks=[callbacks.Checkpoints(keep_every_epochs=1)], into="plain")
    average = kit.PlainNet().state_dict()
    for step in range(1, 5):
        decay, weights = min(0.2, step / (step + 9)), plain.weights(f"epoch_{step:04d}")
        average = {key: decay * average[key] + (1 - decay) * weights[key] for key in average}
    averaged = fit(trainer=one_step_epochs, callbacks=[callbacks.WeightAveraging(0.2)])
    assert_same_weights(averaged.weights(), average)
    assert_same_weights(averaged.checkpoint()["training"]["model"], plain.weights())


@pytest.mark.slow
def test_time_is_split_by_phase_and_each_rank_has_its_own_figures(shell):
    result = shell.train(*TINY, "sync=allreduce", "backend.nproc=2").result
    seconds = result["seconds"]
    assert min(seconds.values()) > 0
    assert seconds["sync"] == pytest.approx(seconds["sync_issue"] + seconds["sync_wait"])
    hits = sum(rank["train_accuracy"] * rank["images"] for rank in result["ranks"])
    assert hits == pytest.approx(result["train"]["accuracy"] * 50)
    assert [rank["images"] for rank in result["ranks"]] == [26, 24]
