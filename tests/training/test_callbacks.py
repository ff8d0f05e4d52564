"""What a user's callback may ask of the Trainer."""

import kit
import pytest
import torch
from harness import TINY, Run, assert_same_weights, trouble

from ddp_suite import UserError
from ddp_suite.callbacks import Callback, TensorBoard, WeightAveraging


@pytest.mark.parametrize("more", [[], [WeightAveraging()]])
def test_save_weights_writes_those_of_this_step(fit, more):
    run = fit(callbacks=[*more, kit.Trouble("save", 6)])
    stopped = fit(callbacks=more, trainer={"max_steps": 6}, into="stopped")
    assert sorted(file.name for file in (run.path / "checkpoints").iterdir()) == [
        "best.pt",
        "last.pt",
        "mid.pt",
        "previous.pt",
    ]
    assert_same_weights(run.weights("mid"), stopped.weights(), tolerance=0)


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "asker"), [(1, 0), (2, 0), (2, 1)])
def test_request_stop_makes_this_step_the_last(shell, ranks, asker):
    long = [*TINY, "+dataset.train=1000", f"backend.nproc={ranks}"]
    result = shell.train(*long, *trouble("request_stop", 30, asker)).result
    assert (result["status"], result["steps"], result["stopped_early"]) == ("finished", 30, True)


@pytest.mark.slow
def test_an_error_in_on_end_leaves_a_finished_run_finished(shell):
    run = shell.train(*TINY, "backend.nproc=2", "+callbacks.late._target_=kit.FailsAtTheEnd")
    assert (run.result["status"], run.result["error"]) == ("finished", None)
    assert "callbacks.late failed at the end" in run.output and "the notice was not sent" in run.output


class Logs(Callback):
    """A counter that changes in place, as a parameter does, and a figure of each epoch."""

    def on_start(self, trainer):
        self.counter = torch.tensor(float(trainer.step))

    def on_step(self, trainer):
        trainer.log("counter", self.counter.add_(1))

    def on_record(self, trainer, record):
        if record["kind"] == "epoch":
            trainer.log("gap", record["metrics"]["val_loss"] - record["metrics"]["train_loss"])


def logged(run, name):
    return [(r["step"], r["metrics"][name]) for r in run.records("logged") if name in r["metrics"]]


def test_each_logged_number_is_recorded_once_at_its_step_through_a_resume(fit):
    fit(callbacks=[Logs()], trainer={"max_steps": 6})
    run = fit(callbacks=[Logs()], resume=True)
    assert run.result["resumed_at_steps"] == [6]
    assert logged(run, "counter") == [(step, step) for step in range(1, 9)]
    history = run.result["history"]
    gaps = [val - train for val, train in zip(history["val_loss"], history["train_loss"], strict=True)]
    assert logged(run, "gap") == list(zip([4, 8], gaps, strict=True))


@pytest.mark.slow
def test_logged_numbers_reach_mlflow_and_tensorboard(fit, tmp_path):
    from mlflow import MlflowClient
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = fit(callbacks=[Logs(), TensorBoard()], mlflow={"wait_seconds": 120})
    expected = [(step, step) for step in range(1, 9)]
    client = MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    points = client.get_metric_history(run.result["mlflow_run_id"], "counter")
    assert sorted((point.step, point.value) for point in points) == expected
    events = EventAccumulator(str(run.path / "tensorboard")).Reload().Scalars("counter")
    assert [(event.step, event.value) for event in events] == expected


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("val_loss", 1, "logs val_loss itself"),
        ("step_loss", 1, "itself"),
        ("", 1, "needs a name"),
        ("mine", "high", "one number"),
        ("mine", torch.ones(2), "one number"),
    ],
)
def test_what_cannot_be_logged_is_refused(fit, name, value, cause):
    logs = type("Logs", (Callback,), {"on_step": lambda self, trainer: trainer.log(name, value)})
    with pytest.raises(UserError, match=cause):
        fit(callbacks=[logs()])


def test_what_was_logged_before_an_error_is_kept(fit, tmp_path):
    class Fails(Callback):
        def on_step(self, trainer):
            if trainer.step == 3:
                raise KeyError

    with pytest.raises(KeyError):
        fit(callbacks=[Logs(), Fails()])
    assert logged(Run(tmp_path / "run"), "counter") == [(1, 1), (2, 2), (3, 3)]


def test_a_users_callback_can_pick_the_best(shell):
    run = shell.train(*TINY, "~callbacks.checkpoints", "+callbacks.first._target_=kit.PicksTheFirst")
    assert (run.result["best_epoch"], run.result["monitor"]) == (1, "val_loss")
    assert [line.startswith("Epoch 1/") for line in run.output.splitlines() if "(best)" in line] == [True]


@pytest.mark.parametrize("columns, has_val_loss", [(100, True), (80, True), (62, False)])
def test_epoch_lines_keep_their_columns_and_fit_the_terminal(fit, capsys, monkeypatch, columns, has_val_loss):
    monkeypatch.setenv("COLUMNS", str(columns))
    run = fit(trainer={"epochs": 10, "eval_every_epochs": 2})
    output = capsys.readouterr().out.splitlines()
    (header,) = (line for line in output if "train loss" in line)
    lines = [line for line in output if line.startswith("Epoch")]
    assert {len(line.removesuffix(" (best)")) for line in lines} == {len(header)}
    assert max(map(len, lines)) <= columns and ("val loss" in header) == has_val_loss
    end = header.index("val accuracy") + len("val accuracy")
    shown = ["-" if score is None else f"{score:.2%}" for score in run.result["history"]["val_accuracy"]]
    assert [line[:end].split()[-1] for line in lines] == shown
