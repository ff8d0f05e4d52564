"""A schedule that is stretched to some steps, and the steps that fit into some time."""

import builtins
import math
from functools import partial
from types import SimpleNamespace

import kit
import pytest
import torch
from harness import PLAIN_NET, TINY, Run, trouble

from ddp_suite import UserError, training
from ddp_suite.bench import budget


def rates(run):
    return [record["metrics"]["lr"] for record in run.records("step")]


@pytest.mark.parametrize(
    "scheduler",
    [
        training.cosine(),
        training.step(step_epochs=1),
        partial(torch.optim.lr_scheduler.CosineAnnealingLR, T_max=12),
    ],
    ids=["cosine", "step", "torch"],
)
def test_the_whole_schedule_is_stretched(fit, scheduler):
    def train(steps):
        trainer = {"epochs": 4, "step_budget": steps, "log_every_steps": 1}
        return fit(into=str(steps), scheduler=scheduler, schedule={"warmup_epochs": 1}, trainer=trainer)

    usual = rates(train(None))
    assert rates(train(32))[::2] == usual
    short = train(6)
    assert rates(short)[::3] == usual[::8]
    assert (short.result["status"], short.result["steps"], short.result["test"]["count"]) == (
        "finished",
        6,
        13,
    )


@pytest.mark.parametrize("steps", [6, 40])
def test_a_stretched_curve_is_smooth(fit, steps):
    run = fit(
        optimizer=partial(torch.optim.SGD, lr=0.1),
        scheduler=training.linear(),
        trainer={"epochs": 4, "step_budget": steps, "log_every_steps": 1},
    )
    assert rates(run) == pytest.approx([0.1 * (1 - step / steps) for step in range(steps)])


@pytest.mark.parametrize("pct_start", [0.5, 1])
def test_a_stretched_cycle_stays_at_its_last_rate(fit, pct_start):
    trainer = {"epochs": 2, "step_budget": 24, "log_every_steps": 1}
    last = rates(fit(scheduler=training.one_cycle(pct_start), trainer=trainer))[-3:]
    assert last == [last[0]] * 3


@pytest.mark.parametrize(
    ("length", "advice"),
    [
        ({}, "raise trainer.epochs"),
        ({"max_steps": 3}, "add trainer.max_steps=null"),
        ({"max_steps": 100}, "raise trainer.epochs"),
        ({"step_budget": 3}, "raise trainer.step_budget"),
    ],
)
def test_a_finished_run_names_the_key_that_ended_it(fit, capfd, length, advice):
    for _ in range(2):
        fit(trainer=length, resume=True)
    assert f"To train it further, {advice}." in "".join(capfd.readouterr())


@pytest.fixture
def paces(monkeypatch):
    """In place of what the rehearsal has timed. A budget of days makes the real time negligible."""
    monkeypatch.setattr(budget, "time_steps", lambda *_, **__: SimpleNamespace(seconds=3000))
    monkeypatch.setattr(budget, "_seconds_to_score_an_image", lambda *_: 100)
    monkeypatch.setattr(budget, "_seconds_to_save", lambda *_: 200)


@pytest.mark.parametrize("hours, last_epoch_is_whole", [(10, False), (96, True)])
def test_the_plan_fills_the_budget_with_steps_scores_and_saves(fit, paces, hours, last_epoch_is_whole):
    result = fit(trainer={"time_budget": f"{hours}h"}).result
    steps = result["steps"]
    epochs = math.ceil(steps / 4)
    spent = 3000 * steps + epochs * (11 * 100 + 200) + (11 + 13) * 100
    assert 0.75 * 3600 * hours < spent < 3600 * hours
    assert (result["step_budget"], steps % 4 == 0 or not last_epoch_is_whole) == (steps, True)


def test_the_plan_allows_for_the_cheaper_steps_of_smaller_images(fit, paces, monkeypatch):
    usual = fit(into="usual", trainer={"time_budget": "10h"}).result["steps"]
    monkeypatch.setattr(
        budget, "time_steps", lambda *_, scale, **__: SimpleNamespace(seconds=6000 * scale**2)
    )
    trainer = {"time_budget": "10h", "progressive_resize": [0.5, 0.5, 1]}
    assert fit(kit.MeanColour(), trainer=trainer).result["steps"] == usual


def test_a_budget_that_leaves_no_step_is_refused(fit, paces):
    with pytest.raises(UserError, match="leaves no time to train"):
        fit(trainer={"time_budget": "1h"})


@pytest.mark.slow
def test_a_resume_keeps_the_plan_and_its_steps_repeat_the_run(shell):
    job = [*TINY, *PLAIN_NET, "sync=exact", "trainer.epochs=1"]
    slow = ["model._target_=kit.SlowUntilResumed", "trainer.time_budget=60s"]
    run = shell.train(*job, *slow, "backend.nproc=2", *trouble("SIGTERM", 5), status=143)
    steps = run.result["step_budget"]
    assert f"trainer.step_budget={steps}" in run.output
    assert "planned when it began" in shell.refuse("train", "resume=run", "trainer.time_budget=1h")
    shell.resume(run, "backend.nproc=1")
    assert run.result["steps"] == steps
    assert run.bits() == shell.train(*job, f"trainer.step_budget={steps}", into="again").bits()


def test_in_a_notebook_a_cell_runs_again_and_a_time_limit_gives_a_result(fit, monkeypatch):
    with pytest.raises(SystemExit):
        fit(trainer={"time_limit": 1e-3})
    monkeypatch.setattr(builtins, "__IPYTHON__", True, raising=False)
    model = kit.PlainNet()
    stopped = fit(model, trainer={"time_limit": 1e-3})
    assert stopped.result["status"] == "interrupted"
    assert torch.equal(model[0].weight, stopped.weights()["0.weight"])
    earlier = stopped.result["id"]
    assert fit().result["status"] == "finished"
    assert Run(stopped.path.with_name("run.2")).result["id"] == earlier
    (stopped.path / "notes.txt").touch()
    with pytest.raises(UserError, match="already holds a run"):
        fit()


def test_with_more_steps_a_torch_scheduler_is_laid_over_the_new_length(fit):
    def train(steps, **more):
        trainer = {"epochs": 4, "step_budget": steps, "log_every_steps": 1} | more.pop("trainer", {})
        scheduler = partial(torch.optim.lr_scheduler.CosineAnnealingLR, T_max=16)
        return fit(scheduler=scheduler, trainer=trainer, resume=True, **more)

    train(4)
    with pytest.raises(UserError, match="does not set the run's length"):
        train(4, trainer={"epochs": 8})
    assert rates(train(16))[4:] == rates(train(16, into="whole"))[4:]
