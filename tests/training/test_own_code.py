"""Habits of people's own models, losses and callbacks."""

import copy

import kit
import numpy as np
import pytest
import torch
from harness import PLAIN_NET, TINY, Run, assert_same_weights
from torch import nn
from torch.nn import functional

from ddp_suite import UserError, backends, callbacks, tasks, training
from ddp_suite.jobs.building.model import ModelBuilder
from ddp_suite.jobs.failures import outcome_of


class WithHelpers(callbacks.Callback):
    epochs = 0

    def on_record(self, trainer, record):
        if self._check(record):
            self.on_epoch_end()

    def on_epoch_end(self):
        self.epochs += 1

    def _check(self, record):
        return record["kind"] == "epoch"

    def _is_best(self, score):
        raise NotImplementedError

    def _picks_best_by(self):
        return "my own rule"


def test_a_callbacks_helpers_may_have_any_name(fit):
    result = fit(callbacks=[helped := WithHelpers()]).result
    assert (helped.epochs, result["monitor"]) == (2, "val_accuracy")


@pytest.mark.parametrize("hook", ["on_epoch_end", "on_validation_epoch_end", "after_batch"])
def test_another_librarys_hook_is_refused(fit, hook):
    theirs = type("Theirs", (callbacks.Callback,), {hook: lambda self, trainer: None})
    with pytest.raises(UserError, match=f"has {hook}, which would never be called.*on_record"):
        fit(callbacks=[theirs()])


def test_a_hook_is_not_called_by_calling_its_parents(fit):
    class Theirs(callbacks.Callback):
        def on_epoch_end(self, trainer):
            super().on_epoch_end(trainer)

    with pytest.raises(UserError, match="has on_epoch_end"):
        fit(callbacks=[Theirs()])


class Keeps(callbacks.Callback):
    def __init__(self, state):
        self.state_dict = lambda: state


def test_a_callbacks_state_never_makes_a_checkpoint_that_cannot_be_opened(fit, tmp_path):
    run = fit(callbacks=[Keeps({"best": np.float32(0.5), "seen": (np.int64(1),)})])
    assert run.checkpoint()["training"]["callbacks"]["Keeps"] == {"best": 0.5, "seen": (1,)}
    with pytest.raises(UserError, match=r"callbacks.Keeps.state_dict\(\) holds a PosixPath"):
        fit(callbacks=[Keeps({"folder": tmp_path})], into="other")
    assert Run(tmp_path / "other").result["steps"] == 0


@pytest.mark.parametrize("rank", [None, 1])
@pytest.mark.parametrize(
    "error",
    [
        ConnectionResetError(104, "Connection reset by peer"),
        RuntimeError("Timed out waiting for Slack"),
        OSError("the server is out of memory"),
    ],
    ids=repr,
)
def test_the_users_error_is_not_taken_for_one_of_torchs(error, rank):
    with pytest.raises(type(error)) as caught:
        raise error
    message = outcome_of(caught.value, rank).error
    assert "Traceback" in message and "raise error" in message and "nother rank" not in message


def test_a_task_keeps_no_attribute_that_would_be_overwritten(fit):
    task = tasks.Classification()
    task.metrics = nn.ModuleDict()
    with pytest.raises(UserError, match=r"Classification\.metrics is set by ddp-suite"):
        fit(task=task)


def test_a_model_may_have_layers_called_preprocessing(fit):
    model = kit.PlainNet()
    model.preprocessing = nn.Identity()
    assert fit(model).result["preprocessing"]["size"] == 8


def test_smoothing_with_class_weights_equals_smoothing_on_repeated_images():
    logits, labels = torch.randn(4, 2, generator=torch.Generator().manual_seed(0)), torch.tensor([0, 0, 0, 1])
    loss = training.CrossEntropy(
        class_counts={"usual": 3, "rare": 1}, class_weights="balanced", label_smoothing=0.1
    )
    repeated = [0, 1, 2, 3, 3, 3]
    expected = functional.cross_entropy(logits[repeated], labels[repeated], label_smoothing=0.1)
    for targets in (labels, functional.one_hot(labels).float()):
        torch.testing.assert_close(loss(logits, targets).mean(), expected)


def with_body(is_frozen, is_lazy=False):
    body = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.Flatten())
    head = nn.LazyLinear(3) if is_lazy else nn.Linear(144, 3)
    return nn.Sequential(body.requires_grad_(not is_frozen), nn.BatchNorm1d(144), head)


@pytest.mark.parametrize(
    ("model", "updates"),
    [
        (nn.Sequential(*(part.eval() if n == 0 else part for n, part in enumerate(with_body(True)))), 0),
        (with_body(True).eval(), 0),
        (with_body(True), 8),
        (with_body(True, is_lazy=True), 8),
        (with_body(False).eval(), 8),
    ],
    ids=["frozen body", "all in evaluation", "in training mode", "lazy", "not frozen"],
)
def test_only_a_part_that_is_frozen_and_in_evaluation_mode_keeps_its_statistics(fit, model, updates):
    weights = fit(model).weights()
    assert (weights["0.1.num_batches_tracked"], weights["1.num_batches_tracked"]) == (updates, 8)


def test_a_part_that_is_unfrozen_trains_in_training_mode(fit):
    assert fit(with_body(True).eval(), callbacks=[kit.Unfreeze()]).weights()["0.1.num_batches_tracked"] == 7


@pytest.mark.parametrize(
    ("last", "name"),
    [
        (nn.Softmax(1), "softmax"),
        (nn.Sigmoid(), "sigmoid"),
        (nn.Sequential(nn.Unflatten(1, (3, 1, 1)), nn.Sigmoid(), nn.Flatten()), "sigmoid"),
    ],
)
def test_a_model_that_gives_probabilities_is_refused(fit, last, name):
    with pytest.raises(UserError, match=f"ends in a {name}"):
        fit(nn.Sequential(kit.PlainNet(), last))


class GatedAndWatched(nn.Module):
    def forward(self, logits):
        self.seen = None if self.training else logits.numpy()
        return logits * logits.sigmoid()


def test_a_model_may_gate_its_logits_and_leave_torch_in_evaluation(fit):
    assert fit(nn.Sequential(kit.PlainNet(), GatedAndWatched())).result["status"] == "finished"


def test_a_log_softmax_changes_nothing(fit):
    found = fit(nn.Sequential(*kit.PlainNet(), nn.LogSoftmax(1))).weights()
    assert_same_weights(found, fit(into="plain").weights())


def test_an_auxiliary_head_trains_on_two_ranks_as_on_one(shell, fit):
    run = shell.train(*TINY, *PLAIN_NET, "model._target_=kit.NetWithAuxiliaryHead", "backend.nproc=2")
    assert_same_weights(run.weights(), fit(kit.NetWithAuxiliaryHead(), into="serial").weights())


def test_num_classes_goes_only_to_a_builder_that_is_known_to_take_it():
    with torch.device("meta"):
        ours = ModelBuilder.of({"_target_": "kit.takes_anything", "bias": False})(7, 3, (8, 8), False)
        theirs = ModelBuilder.of({"_target_": "torchvision.models.resnet18"})(7, 3, (8, 8), False)
    assert (ours.bias, theirs.fc.out_features) == (None, 7)


def test_fit_leaves_the_backend_and_torchs_settings_as_they_were(fit):
    backend = backends.CpuGloo()
    before = copy.copy(backend)
    torch.set_num_threads(2)
    fit(backend=backend, sync=training.ExactSync(shards=2))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    assert (backend, threads, torch.are_deterministic_algorithms_enabled()) == (before, 2, False)


def test_fit_resumes_however_torch_prints_a_layer_but_not_with_another_layer(fit, monkeypatch):
    def model(dropout):
        return nn.Sequential(nn.Dropout(dropout), kit.PlainNet())

    fit(model(0.1), trainer={"max_steps": 2})
    monkeypatch.setattr(nn.Conv2d, "extra_repr", lambda _: "as a later torch has it")
    with pytest.raises(UserError, match=r"model\.layers was"):
        fit(model(0.2), resume=True)
    assert fit(model(0.1), resume=True).result["resumed_at_steps"] == [2]


@pytest.mark.parametrize(
    ("dataset", "cause"),
    [
        ({"val_fraction": 0}, "val_fraction has no effect, since the data has a val split"),
        ({"val_fraction": 0.2, "folds": 2}, "val_fraction has no effect, since a fold"),
        ({"skip_broken": True}, "skip_broken has no effect"),
    ],
)
def test_a_data_key_that_can_have_no_effect_is_refused(fit, dataset, cause):
    with pytest.raises(UserError, match=cause):
        fit(dataset=dataset)
