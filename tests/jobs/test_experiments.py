"""The default run, every shipped recipe, and a user's own configs and code."""

import fcntl
import os
import pty
import re
import struct
import termios
from pathlib import Path

import kit
import pytest
import yaml
from harness import QUIET, REPOSITORY, TINY, runs_in, trouble

RECIPES = sorted(file.stem for file in (REPOSITORY / "experiments").glob("*.yaml"))


@pytest.mark.slow
def test_the_default_run_learns_digits_and_leaves_a_whole_folder(shell):
    output = shell.run("train", "mlflow.enabled=false", "backend.nproc=2").output
    (run,) = runs_in(shell.folder / "outputs")
    assert run.result["test"]["accuracy"] >= 0.96
    assert f"Test: accuracy {run.result['test']['accuracy']:.2%}" in output
    assert output.count("Epoch 20/20") == (run.path / "train.log").read_text().count("Epoch 20/20") == 1
    assert "\r" not in output
    assert "Warning" not in output
    assert {"config.yaml", "metrics.jsonl", "curves.png", "confusion.png"} <= {
        path.name for path in run.path.iterdir()
    }
    assert all(len(values) == 20 for values in run.result["history"].values())
    assert run.checkpoint("best")["config"] == yaml.safe_load((run.path / "config.yaml").read_text())
    assert run.result["peak_memory_mib"] > 100


@pytest.mark.slow
def test_a_terminal_gets_a_bar(shell):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 40, 120, 0, 0))
    shell.start("train", *TINY, "backend.nproc=2", *trouble("crawl", 1), log=Path(os.ttyname(theirs))).wait()
    os.set_blocking(ours, False)
    screen = b"".join(iter(lambda: os.fdopen(ours, "rb", 0, closefd=False).read(), None)).decode()
    assert re.search(r"%\|.*\| \d/8, ETA .* images/s, loss \d", screen)


@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPES)
def test_every_recipe_runs(shell, name):
    """As shipped, but on one rank, a few small images and shallow ResNets."""
    recipe = yaml.safe_load((REPOSITORY / f"experiments/{name}.yaml").read_text())
    swept = recipe.get("hydra", {}).get("sweeper", {}).get("params", {})
    for seed, split in enumerate(("train", "val")):
        kit.write_photos(shell.folder / "photos" / split, per_class=3, seed=seed)
    small = [
        *QUIET,
        f"experiment={name}",
        f"dataset.image_size={16 if name in ('mnist_allreduce', 'ablate_norm') else 8}",
        "trainer.epochs=1",
        "hydra.run.dir=all/0",
    ]
    small += [
        "hydra.sweep.dir=all",
        "dataset.max_images=12",
        "~callbacks.checkpoints",
        "backend.nproc=1",
    ]
    small += (
        ["dataset.root=photos"] if "imagenet" in name or name in ("finetune", "probe") else ["dataset=digits"]
    )
    small += ["dataset.folds=2"] * (name == "cross_validate")
    small += ["seed=1"] * ("seed" in swept) + ["hydra.sweeper.n_trials=2"] * (name == "search_lr")
    small += ["model.pretrained=false"] * (name in ("finetune", "probe"))
    small += ["model.depth=18"] * (name in ("ablate_skip", "cifar10_resnet50", "imagenet_resnet50"))
    shell.run("train", *small)
    runs = runs_in(shell.folder / "all")
    assert len(runs) >= 1 + bool(swept)
    assert {run.result["status"] for run in runs} == {"finished"}


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["mnist_allreduce", "extended"])
def test_another_optimizer_does_not_inherit_a_recipes_rate_or_momentum(shell, recipe):
    shell.write({"experiments/extended.yaml": "defaults: [mnist_allreduce, _self_]\nseed: 1"})
    job = [*QUIET, "dataset=digits", "trainer.max_steps=1", "backend.nproc=1", "hydra.job.chdir=true"]
    run = shell.train(*job, f"experiment={recipe}", "optimizer=adamw")
    optimizer = run.checkpoint()["config"]["optimizer"]
    assert (optimizer["lr"], optimizer["weight_decay"], "momentum" in optimizer) == (1e-3, 0.05, False)
    assert run.result["batch_size"] == 64


@pytest.mark.slow
def test_a_users_own_model_and_experiment_need_no_fork(shell):
    files = {
        "mine.py": "from torch import nn\ndef net(num_classes, image_size, hidden: int):\n"
        "    return nn.Sequential(nn.Flatten(), nn.Linear(image_size**2, hidden), "
        "nn.Linear(hidden, num_classes))",
        "conf/model/mine.yaml": "_target_: mine.net\nhidden: 4",
        "conf/config.yaml": "unrelated: true",
        "experiments/ours.yaml": "\ufeffdefaults:\r\n  - override /model: mine\r\ntrainer:\r\n  epochs: 1",
    }
    shell.write(files)
    run = shell.train(*QUIET, "experiment=ours", "model.hidden=5", "backend.nproc=2", "hydra.job.chdir=true")
    assert run.result["parameters"] == 785 * 5 + 6 * 10


@pytest.mark.slow
def test_a_users_option_wins_over_a_shipped_one_and_says_so(shell):
    shell.write({"conf/optimizer/sgd.yaml": "_target_: torch.optim.SGD\nlr: 0.25"})
    run = shell.train(*TINY, "scheduler=constant", "backend.nproc=2")
    assert run.result["history"]["lr"] == [0.25, 0.25]
    assert run.output.count("conf/optimizer/sgd.yaml is used in place of ddp-suite's own sgd.") == 1


@pytest.mark.slow
def test_config_dir_adds_options_and_recipes(shell):
    shell.write(
        {
            "my configs/config.yaml": "unrelated: true",
            "my configs/optimizer/slow.yaml": "_target_: torch.optim.SGD\nlr: 0.125",
            "my configs/experiment/flat.yaml": "defaults:\n  - override /scheduler: constant",
        }
    )
    (run,) = shell.sweep("--config-dir", "my configs", *TINY, "optimizer=slow", "experiment=flat")
    assert run.result["history"]["lr"] == [0.125, 0.125]
    assert "Did you mean slow?" in shell.refuse("prepare", "--config-dir=my configs", "optimizer=slo")


HOOK = """
from pathlib import Path
from hydra.experimental.callback import Callback

class Hook(Callback):
    def on_job_end(self, config, job_return, **_):
        Path(job_return.working_dir, ".hydra/ended").touch()
"""


@pytest.mark.slow
def test_hydras_own_job_settings_and_callbacks_apply(shell):
    hook = "+hydra.callbacks.keep._target_=hook.Hook"
    shell.write({"hook.py": HOOK})
    job = [
        *TINY,
        "dataset._target_=kit.counted_patterns",
        "hydra.job.chdir=true",
        "hydra.output_subdir=.hydra",
    ]
    run = shell.train(*job, hook)
    assert (run.path / "reads.txt").exists()
    assert {"overrides.yaml", "ended"} <= {file.name for file in run.path.glob(".hydra/*")}


@pytest.mark.slow
@pytest.mark.floors
def test_tensorboard_and_the_profiler(shell):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run = shell.train(*TINY, "callbacks=[tensorboard,profiler]", "callbacks.profiler.steps=2")
    run = shell.resume(run, "trainer.epochs=3")
    board = events.EventAccumulator(str(run.path / "tensorboard")).Reload()
    history, test = run.result["history"], run.result["test"]
    expected = {
        f"{q.title()}/{s}": history[f"{s}_{q}"] for s in ("train", "val") for q in ("loss", "accuracy")
    }
    expected |= {
        "LearningRate": history["lr"],
        "Test/Loss": [test["loss"]],
        "Test/Accuracy": [test["accuracy"]],
    }
    for tag, values in expected.items():
        assert [point.value for point in board.Scalars(tag)] == pytest.approx(values, rel=1e-6)
    assert "aten::" in (run.path / "profile/operators.txt").read_text()


@pytest.mark.slow
def test_a_typed_batch_size_beats_a_recipes_batch_per_rank(shell):
    job = [*QUIET, "experiment=cifar10_resnet50", "model=small_cnn", "dataset=digits", "trainer.max_steps=1"]
    assert shell.train(*job, "trainer.batch_size=64").result["batch_size"] == 64
