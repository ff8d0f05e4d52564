"""A user's own task, loss and model outputs, against plain PyTorch."""

from types import SimpleNamespace

import kit
import pytest
import torch
from harness import PLAIN_NET, QUIET, TINY, assert_same_weights, examples, trouble
from torch.nn import functional

from ddp_suite import UserError, models
from ddp_suite.models.outputs import logits_of

LOGITS, FEATURES = torch.randn(4, 3), torch.randn(4, 9)
# One step is the whole of train, so the order cannot matter.
FULL_BATCH = [
    "trainer.batch_size=50",
    "scheduler=constant",
    "optimizer.momentum=0",
    "optimizer.weight_decay=0",
]


@pytest.mark.parametrize(
    "output",
    [
        LOGITS,
        (LOGITS, FEATURES),
        [FEATURES, LOGITS],
        {"features": FEATURES, "logits": LOGITS},
        SimpleNamespace(logits=LOGITS, loss=None),
    ],
)
def test_logits_are_found_in_a_models_output(output):
    assert logits_of(output, 3) is LOGITS


@pytest.mark.parametrize("output", [None, {"a": LOGITS, "b": LOGITS}, "text"])
def test_an_output_without_clear_logits_is_refused(output):
    with pytest.raises(UserError, match="logits"):
        logits_of(output, 3)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["tuple", "dict", "object"])
def test_such_a_model_trains_to_the_same_bits(module_shell, form):
    plain = module_shell.train(*TINY, *PLAIN_NET, "backend.nproc=2", "resume=auto", into="plain")
    wrapped = [*PLAIN_NET, "model._target_=kit.WrappingNet", f"+model.form={form}"]
    assert module_shell.train(*TINY, *wrapped, "backend.nproc=2", into=form).bits() == plain.bits()


TEMPERED = ["loss=tempered", *TINY, *PLAIN_NET, "trainer.epochs=3"]
TEMPERED_FILE = {"conf/loss/tempered.yaml": "_target_: kit.TemperedLoss"}


@pytest.mark.slow
@pytest.mark.parametrize("sync", ["ddp", "allreduce", "exact"])
def test_a_losss_own_parameters_are_trained_synced_and_saved(shell, sync):
    shell.write(TEMPERED_FILE)
    run = shell.train(*TEMPERED, *FULL_BATCH, f"sync={sync}", "backend.nproc=2")
    model, loss, (pixels, labels) = kit.PlainNet(), kit.TemperedLoss(), kit.pattern_images(50, seed=1)
    optimizer = torch.optim.SGD([*model.parameters(), *loss.parameters()], lr=0.05)
    for _ in range(3):
        optimizer.zero_grad()
        loss(model(kit.normalised(pixels)), torch.tensor(labels)).backward()
        optimizer.step()
    assert abs(loss.scale.item() - 1) > 5e-4
    assert_same_weights(run.checkpoint()["task"], loss.state_dict(prefix="loss."))
    assert_same_weights(run.weights(), model.state_dict())


@pytest.mark.slow
def test_they_come_back_on_a_resume(shell):
    shell.write(TEMPERED_FILE)
    whole = shell.train(*TEMPERED, "sync=exact", "optimizer=adamw", into="whole")
    stopping = ["sync=exact", "optimizer=adamw", "backend.nproc=2", "trainer.checkpoint_every_steps=1"]
    run = shell.train(*TEMPERED, *stopping, *trouble("SIGKILL", 7), status=1)
    assert shell.resume(run).bits() == whole.bits()
    assert run.checkpoint()["task"]["loss.scale"] == whole.checkpoint()["task"]["loss.scale"]


@pytest.mark.slow
def test_the_manuals_distillation(shell):
    shell.write(examples("docs/extending.md"))
    digits = [*QUIET, "backend=cpu_gloo", "backend.precision=fp32", "backend.nproc=2", "trainer.epochs=3"]
    teacher = shell.train(*digits, into="outputs/teacher")
    # With no share for the labels, all that the student learns has come through the task.
    student = shell.train(
        *digits, "task=distillation", "task.share=1", "model.width=16", "trainer.batch_size=32"
    )
    history = student.result["history"]
    assert history["train_loss"] == pytest.approx(history["train_soft_loss"])
    assert student.result["test"]["accuracy"] > 0.6
    kept = {key.removeprefix("teacher."): value for key, value in student.checkpoint()["task"].items()}
    assert_same_weights(kept, teacher.weights("best"), tolerance=0)
    models.small_cnn(num_classes=10, in_channels=1, width=16).load_state_dict(student.weights("best"))
    scored = shell.run("evaluate", "checkpoint=run", "task=classification").output
    assert f"accuracy {student.result['test']['accuracy']:.2%}" in scored


@pytest.mark.slow
def test_a_task_that_knows_nothing_of_accuracy(shell):
    shell.write({"conf/task/squared.yaml": "_target_: kit.SquaredError"})
    own = [
        *TINY,
        *PLAIN_NET,
        "task=squared",
        "callbacks.checkpoints.monitor=val_margin",
        "optimizer.lr=0.002",
    ]
    run = shell.train(*[text for text in own if "plots" not in text], "backend.nproc=2")
    model, (pixels, labels) = kit.PlainNet(), kit.pattern_images(11, seed=2)
    model.load_state_dict(run.weights("best"))
    logits, wanted = model(kit.normalised(pixels)), functional.one_hot(torch.tensor(labels))
    expected = {
        "loss": (logits - wanted).square().sum(1).mean().item(),
        "margin": (logits * wanted).sum(1).mean().item(),
    }
    assert run.result["val"] == pytest.approx(expected | {"count": 11}, rel=1e-4)
    assert "margin" in run.output and "accuracy" not in run.output and (run.path / "curves.png").exists()
    assert "margin" in shell.run("report", "run").output
