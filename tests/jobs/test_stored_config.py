"""The command line's changes to a stored config."""

import json

import pytest
from harness import TINY
from omegaconf import OmegaConf

from ddp_suite import UserError
from ddp_suite.jobs.config.composing import read_arguments
from ddp_suite.jobs.config.resolving import training_config
from ddp_suite.jobs.config.stored import merged
from ddp_suite.runs.config import differences

OWN_OPTION = "# @package _global_\nwait: 9\ncallbacks:\n  mine:\n    patience: ${wait}"


@pytest.fixture
def changes(shell, monkeypatch):
    shell.write({"conf/callbacks/mine.yaml": OWN_OPTION})
    monkeypatch.chdir(shell.folder)
    stored, _ = training_config(read_arguments("train", ["backend.nproc=3", "sync.bucket_mb=1"]).overrides)
    stored["mlflow"]["run_name"] = "${not.a.key}"

    def changes(typed):
        arguments = read_arguments("train", typed.split())
        config = merged(stored, arguments.overrides, arguments.added_callbacks)
        found = differences(stored, OmegaConf.to_container(config, resolve=True))
        return {key: new for key, (_, new) in found.items() if not key.endswith("_target_")}

    return changes


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("sync=ddp callbacks=[] hydra.job.chdir=true", {}),
        ("callbacks=null", {}),
        ("trainer.max_steps=${trainer.epochs}", {"trainer.max_steps": 20}),
        ("+trainer.epochs=3 mlflow.tags.a=b", {"trainer.epochs": 3, "mlflow.tags.a": "b"}),
        ("~trainer.epochs=20", {"trainer.epochs": None}),
        ("backend=cpu_mpi", {"choices.backend": "cpu_mpi"}),
        ("callbacks.ema.decay=0.5 +callbacks=ema", {"callbacks.ema.decay": 0.5}),
        ("callbacks=mine", {"wait": 9, "callbacks.mine.patience": 9}),
    ],
)
def test_only_what_was_typed_changes(changes, typed, expected):
    assert changes(typed) == expected


def test_another_option_takes_none_of_the_stored_ones_keys(changes):
    found = changes("sync=exact")
    assert (found["sync.bucket_mb"], found["sync.shards"]) == (None, 4)


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("trainer.epoch=3", "Did you mean trainer.epochs"),
        ("~trainer.epochs=5", "is 20"),
        ("~no.key", "no setting"),
    ],
)
def test_a_slip_is_refused(changes, typed, cause):
    with pytest.raises(UserError, match=cause):
        changes(typed)


WATCHER = """
import json
from hydra.experimental.callback import Callback as HydraCallback
from ddp_suite.callbacks import MLflow

class Tracker(MLflow):
    def __init__(self, destination, sender, api_key):
        super().__init__(destination, sender)
        self.api_key = api_key

    def on_step(self, trainer):
        if trainer.step == 3:
            raise PermissionError(f"401 for {self.api_key}")

class Watcher(HydraCallback):
    def on_job_end(self, config, job_return, **more):
        try:
            job_return.return_value
        except Exception as error:
            json.dump([config.trainer.max_steps, str(error)], open("seen.json", "w"))
"""


@pytest.mark.slow
def test_hydras_callbacks_see_a_resumed_runs_config_and_its_error_without_secrets(shell):
    shell.write({"mine.py": WATCHER})
    tracker = ["callbacks.mlflow._target_=mine.Tracker", "+callbacks.mlflow.api_key=${oc.env:API_KEY}"]
    shell.train(*TINY, *tracker, "trainer.max_steps=2", env={"API_KEY": "hush-hush"})
    resume = ["train", "resume=run", "trainer.max_steps=4", "+hydra.callbacks.w._target_=mine.Watcher"]
    shell.run(*resume, env={"API_KEY": "hush-hush"}, status=1)
    steps, error = json.loads((shell.folder / "seen.json").read_text())
    assert steps == 4 and error.endswith("401 for ***")
