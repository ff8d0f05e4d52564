import json
import shutil

import kit
import pytest
import torch
from harness import TINY, Run, assert_same_weights, contents, trouble

BASE = [*TINY, "trainer.epochs=3", "augment=crop_flip", "trainer.log_every_steps=3", "backend.nproc=2"]
WORSENING = "+dataset.mislabel_val=true trainer.epochs=8"
TORCH_SCHEDULER = "scheduler=constant scheduler._target_=torch.optim.lr_scheduler."
STATEFUL_PARTS = {
    "ddp's buckets, moving average": "backend.nproc=3 sync.bucket_mb=0.01 callbacks=ema",
    "allreduce, torch scheduler": "sync=allreduce backend.nproc=3 trainer.micro_batch_size=3 "
    f"{TORCH_SCHEDULER}OneCycleLR +scheduler.max_lr=0.1 +scheduler.total_steps=12",
    "adamw, best score, transforms in workers": "optimizer=adamw optimizer.decay_norms_and_biases=false "
    f"{WORSENING} callbacks.checkpoints.monitor=val_loss "
    "augment=randaugment loader.workers=1 backend.nproc=1",
    "loss scale": "backend.precision=fp16 loss.class_weights=[50,50,50] optimizer.lr=0.001",
    "patience": f"{WORSENING} callbacks=early_stopping callbacks.early_stopping.patience=3",
    "plateau": f"{WORSENING} {TORCH_SCHEDULER}ReduceLROnPlateau +scheduler.patience=1",
}


@pytest.mark.slow
@pytest.mark.parametrize("part", STATEFUL_PARTS)
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(shell, part):
    overrides = [*BASE, *STATEFUL_PARTS[part].split()]
    unbroken = shell.train(*overrides, into="unbroken")
    last_rank = unbroken.result["world_size"] - 1
    run = shell.train(*overrides, *trouble("SIGTERM", step=9, rank=last_rank), status=143)
    assert run.result["status"] == "interrupted"
    run = shell.resume(run)
    assert run.result["resumed_at_steps"] == [9]
    assert run.bits() == unbroken.bits()
    if "best score" in part:
        assert run.checkpoint("best")["step"] < 9
    if part == "loss scale":
        scale = run.checkpoint()["training"]["loss_scale"]
        assert scale == unbroken.checkpoint()["training"]["loss_scale"]
        assert scale["scale"] < 65536
    if part == "patience":
        assert run.result["steps"] == 4 * (1 + 3)
    if part == "plateau":
        assert run.result["history"]["lr"][-1] < 0.01


@pytest.fixture(scope="module")
def finished(module_shell):
    return module_shell.train(*BASE)


@pytest.fixture
def copy(shell, finished):
    return Run(shutil.copytree(finished.path, shell.folder / "a copy [é=1]"))


@pytest.mark.slow
def test_a_signal_on_an_epochs_last_step_leaves_its_validation_to_the_resume(shell, finished):
    run = shell.train(*BASE, *trouble("SIGUSR1", step=4), status=138)
    assert (run.result["steps"], run.result["history"]["val_loss"]) == (4, [])
    assert shell.resume(run).bits() == finished.bits()


def test_max_steps_keeps_the_schedule_and_can_be_lifted(shell, finished):
    run = shell.train(*BASE, "trainer.max_steps=6")
    assert (run.result["status"], run.result["steps"], run.result["train"]["count"]) == ("finished", 6, 32)
    assert shell.resume(run, "trainer.max_steps=null").bits() == finished.bits()


@pytest.mark.slow
def test_another_rank_count_sees_every_sample_once_in_the_same_global_batch(shell):
    spied = [*BASE, "augment._target_=kit.Spy", "trainer.batch_size_per_rank=8"]
    run = shell.resume(shell.train(*spied, *trouble("SIGTERM", step=6), status=143), "backend.nproc=3")
    assert [seen[:2] for seen in kit.take_seen(shell.folder)] == [(e, s) for e in range(3) for s in range(50)]
    assert (run.result["steps"], run.result["world_size"], run.result["batch_size"]) == (12, 3, 16)


@pytest.mark.slow
def test_another_memory_layout_keeps_the_momentum(shell, finished):
    run = shell.train(*BASE, *trouble("SIGTERM", step=9), status=143)
    assert_same_weights(shell.resume(run, "backend.channels_last=false").weights(), finished.weights(), 0.05)


def test_resuming_a_finished_run_changes_nothing(shell, copy):
    before = contents(copy.path)
    assert "already finished" in shell.resume(copy).output
    assert contents(copy.path) == before


@pytest.mark.slow
def test_more_epochs_stretch_the_schedule(shell, copy, finished):
    run = shell.resume(copy, "trainer.epochs=5", "backend=auto", "backend.nproc=1")
    assert "schedule is laid over the new length" in run.output
    assert run.result["history"]["train_loss"][:3] == finished.result["history"]["train_loss"]
    assert (
        run.result["history"]["lr"][3:] == shell.train(*BASE, "trainer.epochs=5").result["history"]["lr"][3:]
    )
    assert [record["epoch"] for record in run.records("epoch")] == [1, 2, 3, 4, 5]
    assert len(run.records("final")) == 1


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("model=resnet9", "model._target_ was ddp_suite.models.small_cnn"),
        ("seed=1", "seed was 0 and would be 1"),
        ("trainer.batch_size=8", "trainer.batch_size was 16"),
        ("trainer.epochs=2", "already reached 3"),
        ("trainer.epoch=5", "Did you mean trainer.epochs?"),
    ],
)
def test_changes_that_the_state_does_not_fit_are_refused(shell, copy, override, cause):
    before = contents(copy.path)
    assert cause in shell.refuse("train", f"resume={copy.path}", override)
    assert contents(copy.path) == before


@pytest.mark.slow
def test_other_data_is_refused(shell):
    run = shell.train(*BASE, "dataset._target_=kit.patterns_from_environment", "trainer.epochs=1")
    output = shell.refuse("train", f"resume={run.path}", "trainer.epochs=2", env={"KIT_SALT": "1"})
    assert "not what this run was trained on" in output


def test_a_new_run_never_overwrites_an_old_one(shell, copy):
    before = contents(copy.path)
    assert "already holds a run" in shell.refuse("train", *BASE, f"hydra.run.dir={copy.path}")
    assert contents(copy.path) == before


@pytest.mark.slow
def test_two_processes_cannot_have_one_run(shell, finished):
    first = shell.start("train", *BASE, *trouble("pause", step=6), "hydra.run.dir=run")
    first.wait_for((shell.folder / "troubled").exists)
    assert "Another process is running" in shell.refuse("train", "resume=run")
    (shell.folder / "go-on").touch()
    first.wait()
    assert Run(shell.folder / "run").bits() == finished.bits()


@pytest.mark.slow
@pytest.mark.parametrize("step", [2, 6])
def test_resume_auto_repeats_one_command_with_or_without_a_checkpoint(shell, finished, step):
    command = [*BASE, "resume=auto", *trouble("SIGKILL", step)]
    identity = shell.train(*command, status=1).result["id"]
    run = shell.train(*command)
    assert (run.result["id"], run.result["resumed_at_steps"]) == (identity, [4] if step > 4 else [])
    assert run.bits() == finished.bits()


@pytest.mark.parametrize("newer", ["checkpoint", "folder"])
def test_a_newer_format_is_named_as_such(shell, copy, newer):
    if newer == "checkpoint":
        torch.save(copy.checkpoint() | {"format_version": 3}, copy.path / "checkpoints/last.pt")
    else:
        (copy.path / "result.json").write_text(json.dumps(copy.result | {"format_version": 3}))
    assert "newer than this ddp-suite reads" in shell.refuse(
        "train", f"resume={copy.path}", "trainer.epochs=4"
    )


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "more"), [(5, []), (11, []), (12, ["trainer.eval_every_epochs=2"])])
def test_a_score_that_only_max_steps_called_for_does_not_stay_best(shell, steps, more):
    job = [*BASE, "sync=exact", "trainer.epochs=4", "callbacks.checkpoints._target_=kit.PrefersStep", *more]
    job += [f"+callbacks.checkpoints.step={steps}"]
    run = shell.train(*job, f"trainer.max_steps={steps}")
    assert run.checkpoint("best")["step"] == steps
    assert shell.resume(run, "trainer.max_steps=null").bits() == shell.train(*job, into="unbroken").bits()


@pytest.mark.slow
def test_a_score_that_only_max_steps_called_for_uses_up_no_patience(shell):
    job = [*BASE, "trainer.epochs=6", "trainer.eval_every_epochs=2", "callbacks=early_stopping"]
    job += ["callbacks.early_stopping.patience=1", "callbacks.early_stopping.min_delta=99"]
    run = shell.resume(shell.train(*job, "trainer.max_steps=12"), "trainer.max_steps=null")
    assert (run.result["steps"], run.result["stopped_early"]) == (16, True)


@pytest.mark.slow
def test_changes_that_affect_the_promise_of_exact_are_said_aloud(shell):
    run = shell.train(*BASE, "sync=exact", "trainer.max_steps=2")
    assert not shell.resume(run, "trainer.max_steps=3", "backend.nproc=3").warnings
    output = shell.resume(run, "trainer.max_steps=4", "sync.shards=3", "trainer.eval_batch_size=2").output
    assert "Warning: With another sync.shards, the bits will not be" in output
    assert "Warning: With another trainer.eval_batch_size, the scores" in output
