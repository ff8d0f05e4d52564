"""What works in a plain Hydra app works here."""

import json

import pytest
import yaml
from harness import BIN, PLAIN_NET, QUIET, TINY, runs_in, trouble

SHORT = [*TINY, "trainer.max_steps=1"]
RECIPE = "trainer:\n  max_steps: 1\n"


def config(run):
    return yaml.safe_load((run.path / "config.yaml").read_text())


def first_rate(run):
    return run.result["history"]["lr"][0]


@pytest.mark.slow
def test_free_keys_can_be_referred_to_and_are_kept(shell):
    recipe = "tags: [a, b]\npaths:\n  cache: elsewhere\nloader:\n  cache_dir: ${paths.cache}\n"
    shell.write({"experiments/mine.yaml": recipe})
    run = shell.train(*SHORT, "experiment=mine", "scheduler=constant", "+lr=0.013", "optimizer.lr=${lr}")
    assert first_rate(run) == 0.013 and not run.warnings
    assert config(run)["tags"] == ["a", "b"] and config(run)["loader"]["cache_dir"].endswith("/elsewhere")
    assert shell.resume(run, "trainer.max_steps=2").result["steps"] == 2


@pytest.mark.slow
def test_a_free_key_that_looks_like_a_slip_is_refused_or_warned_of(shell):
    shell.write({"experiments/mine.yaml": "optimiser:\n  lr: 0.1\n"})
    assert "Did you mean optimizer?" in shell.refuse("train", *SHORT, "experiment=mine")
    assert "no effect. Did you mean optimizer.lr?" in shell.refuse("train", *SHORT, "+lr=0.01")


@pytest.mark.slow
def test_instantiates_own_keys(shell):
    code = """
import json
from torch import nn

def net(width, activation, sizes, num_classes):
    json.dump([width, type(sizes).__name__, activation.func.__name__], open("seen.json", "w"))
    return nn.Sequential(nn.Flatten(), nn.Linear(192, width), activation(), nn.Linear(width, num_classes))
"""
    model = "_target_: mine.net\n_args_: [7]\n_convert_: none\nsizes: [1, 2]\n"
    model += "activation: {_target_: torch.nn.LeakyReLU, _partial_: true, negative_slope: 0.2}\n"
    optimizer = "_target_: torch.optim.RMSprop\n_partial_: true\nlr: 0.002\n"
    shell.write({"mine.py": code, "conf/model/net.yaml": model, "conf/optimizer/rms.yaml": optimizer})
    run = shell.train(*SHORT, "model=net", "optimizer=rms", "scheduler=constant")
    assert json.loads((shell.folder / "seen.json").read_text()) == [7, "ListConfig", "LeakyReLU"]
    assert first_rate(run) == 0.002 and "square_avg" in run.checkpoint()["training"]["optimizer"][0]


@pytest.mark.slow
def test_a_recipe_and_callbacks_can_be_added_with_a_plus(shell):
    shell.write({"experiments/mine.yaml": RECIPE})
    run = shell.train(*TINY, "+experiment=mine", "+callbacks=ema", "+callbacks=early_stopping")
    assert run.result["steps"] == 1
    assert {"ema", "early_stopping", "checkpoints"} <= set(run.checkpoint()["training"]["callbacks"])


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("model=resnet1", "model=resnet101 model=resnet18"),
        ("trainer.ep", "trainer.epochs="),
        ("experiment=mi", "experiment=mine"),
    ],
)
def test_shell_completion(shell, typed, offered):
    shell.write({"experiments/mine.yaml": RECIPE})
    done = shell.run("-sc", "query=bash", env={"COMP_LINE": f"ddp-suite train {typed}"})
    assert done.output.strip() == offered


@pytest.mark.slow
def test_completion_installs_into_bash(shell):
    script = f'eval "$({BIN}/ddp-suite train -sc install=bash)" && complete -p'
    assert "hydra_bash_completion ddp-suite" in shell.spawn("bash", "-c", script).wait().output


@pytest.mark.parametrize("flags", [["--config-name", "mine"], ["-cp", "conf", "-cn", "mine.yaml"]])
def test_a_primary_config_of_the_users_own(shell, flags):
    text = "defaults:\n  - optimizer: adam\n  - _self_\nmodel:\n  _target_: kit.PlainNet\nseed: 4\n"
    shell.write({"conf/mine.yaml": text})
    stored = config(shell.train(*flags, *SHORT))
    assert stored["model"] == {"_target_": "kit.PlainNet"}
    assert (stored["seed"], stored["choices"]["optimizer"]) == (4, "adam")


@pytest.mark.slow
def test_a_new_run_from_an_old_ones_config(shell):
    settings = [*TINY, *PLAIN_NET, "callbacks=ema", "optimizer=adamw", "seed=3"]
    old, expected = (
        shell.train(*settings, into="old"),
        shell.train(*settings, "optimizer.lr=0.02", into="typed"),
    )
    before = old.bits()
    new = shell.train("--config-path", "old", "--config-name", "config", "optimizer.lr=0.02", into="new")
    assert new.bits() == expected.bits() != before == old.bits()
    assert config(new) == config(expected) and new.result["id"] != old.result["id"]


@pytest.mark.slow
def test_a_glob_of_recipes(shell):
    shell.write({f"experiments/mine_{seed}.yaml": f"{RECIPE}seed: {seed}\n" for seed in (5, 6)})
    assert [config(run)["seed"] for run in shell.sweep(*TINY, "experiment=glob(mine_*)")] == [5, 6]


@pytest.mark.slow
def test_a_comma_inside_an_interpolation_does_not_split_a_sweep(shell):
    runs = shell.sweep(*SHORT, "loader.cache_dir=${oc.env:NOT_SET,scratch}", "seed=1,2")
    assert [config(run)["loader"]["cache_dir"] for run in runs] == [str(shell.folder / "scratch")] * 2


@pytest.mark.slow
def test_choice_under_a_recipe_that_sets_multirun(shell):
    shell.write({"experiments/many.yaml": "hydra:\n  mode: MULTIRUN\n"})
    shell.run("train", *SHORT, "experiment=many", "seed=choice(7,8)", "hydra.sweep.dir=sweep")
    assert [config(run)["seed"] for run in runs_in(shell.folder / "sweep")] == [7, 8]


@pytest.mark.slow
def test_cfg_job_shows_what_the_run_uses(shell):
    finetune = yaml.safe_load(
        shell.run("train", "experiment=finetune", "optimizer=sgd", "--cfg", "job").output
    )
    assert finetune["optimizer"]["lr"] == 0.05
    recipe = "defaults:\n  - override /optimizer: adamw\noptimizer:\n  lr: 0.004\n"
    shell.write({"experiments/mine.yaml": recipe})
    typed = [
        *SHORT,
        "experiment=mine",
        "optimizer=sgd",
        "scheduler=constant",
        "+steps=3",
        "trainer.epochs=${steps}",
    ]
    shown, run = (
        yaml.safe_load(shell.run("train", *typed, "--cfg", "job", "--resolve").output),
        shell.train(*typed),
    )
    assert shown["optimizer"]["lr"] == first_rate(run) == 0.05
    assert all(shown[key] == config(run)[key] for key in ("optimizer", "trainer", "model", "callbacks"))


WATCHER = """
from hydra.experimental.callback import Callback

class Watcher(Callback):
    def on_job_end(self, config, job_return, **_):
        print(job_return.status.name, file=open(config.hydra.runtime.cwd + "/statuses.txt", "a"))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "status", "seen"),
    [
        ([], 0, ["COMPLETED"]),
        (trouble("poison", 1), 1, ["FAILED"]),
        ([*trouble("raise", 1), "backend.nproc=2"], 1, ["FAILED"]),
        (["trainer.epochs=-1"], 2, ["FAILED"]),
        (["-m", "seed=1,2", *trouble("poison", 1)], 1, ["FAILED", "COMPLETED"]),
    ],
)
def test_hydras_callbacks_see_the_true_outcome(shell, overrides, status, seen):
    shell.write({"watching.py": WATCHER})
    shell.run("train", *TINY, "+hydra.callbacks.mine._target_=watching.Watcher", *overrides, status=status)
    assert (shell.folder / "statuses.txt").read_text().split() == seen


@pytest.mark.slow
@pytest.mark.parametrize("more", [[], ["backend.nproc=2"], ["hydra/job_logging=default"]])
def test_the_users_logging_reaches_the_console_and_the_log_once(shell, more):
    code = """
import logging
import kit

log = logging.getLogger(__name__)

class Net(kit.PlainNet):
    def __init__(self):
        super().__init__()
        log.info("building mine")

class Talker(kit.Callback):
    def on_training_end(self, trainer):
        log.info("I saw %d steps", trainer.step)
        log.debug("too fine")
"""
    shell.write({"mine.py": code})
    run = shell.train(
        *SHORT, *PLAIN_NET, "model._target_=mine.Net", "+callbacks.talker._target_=mine.Talker", *more
    )
    for text in (run.output, (run.path / "train.log").read_text()):
        assert [text.count(line) for line in ("building mine", "I saw 1 steps", "too fine")] == [1, 1, 0]


@pytest.mark.slow
def test_an_empty_recipe_and_one_named_yml_are_explained(shell):
    shell.write({"experiments/empty.yaml": "# nothing yet\n", "experiments/other.yml": RECIPE})
    assert "is empty, so experiment=empty changes nothing" in shell.train(*SHORT, "experiment=empty").output
    assert "other.yml to other.yaml" in shell.refuse("train", *QUIET, "experiment=other")
