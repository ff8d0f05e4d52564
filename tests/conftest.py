import os
import shutil
from unittest import mock

import kit
import pytest
import torch
from harness import ByHand, Run, Shell
from hypothesis import settings

import ddp_suite
from ddp_suite import UserError
from ddp_suite.backends import CpuGloo
from ddp_suite.jobs.config.composing import read_arguments
from ddp_suite.jobs.config.errors import explaining_config_errors
from ddp_suite.jobs.config.resolving import training_config
from ddp_suite.jobs.process import Process
from ddp_suite.jobs.ranks.runners import train_runner
from ddp_suite.launch.importing import importing_for_good
from ddp_suite.launch.placement import Placement
from ddp_suite.runs.folder import RunFolder
from ddp_suite.runs.job import Job
from ddp_suite.runs.logs import log

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with importing_for_good():
        return (yield)


def pytest_collection_modifyitems(items):
    """The files whose tests mostly wait go first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: item.path.parent.name not in ("launch", "tracking"))


@pytest.fixture(scope="session")
def first_environment():
    return {key: value for key, value in os.environ.items() if not key.startswith("MLFLOW_TRACKING")}


@pytest.fixture(autouse=True)
def _own_environment(first_environment):
    """No test gets the variables that an earlier one left, as MLflow's `set_tracking_uri` does."""
    with mock.patch.dict(os.environ, first_environment, clear=True):
        yield


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def shell(tmp_path):
    shell = Shell(tmp_path)
    yield shell
    shell.close()


@pytest.fixture(scope="module")
def module_shell(tmp_path_factory):
    """For runs that a file's tests share."""
    shell = Shell(tmp_path_factory.mktemp("shared"))
    yield shell
    shell.close()


@pytest.fixture
def fit(tmp_path, monkeypatch):
    """`ddp_suite.fit` in this process, with TINY's settings."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(log, "handlers", [])  # Its console would outlive the test.
    monkeypatch.setattr(log, "propagate", True)

    def fit(model=None, data=None, into="run", trainer=None, callbacks=(), **more):
        ddp_suite.fit(
            kit.PlainNet() if model is None else model,
            data or kit.patterns(),
            tmp_path / into,
            trainer={"epochs": 2, "batch_size": 16} | (trainer or {}),
            callbacks=[kit.NoPlots(), *callbacks],
            **{"backend": CpuGloo(precision="fp32"), "mlflow": {"enabled": False}} | more,
        )
        return Run(tmp_path / into)

    return fit


@pytest.fixture
def refusal(tmp_path, monkeypatch):
    """Builds a training job in this process, as its command does before any rank starts. Gives the error."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))

    def refusal(*typed):
        with pytest.raises(UserError) as caught, explaining_config_errors(typed):
            overrides = read_arguments("train", list(typed)).overrides
            config, keys = training_config(overrides)
            runner = train_runner(Job(config, RunFolder(tmp_path), "", typed=keys), Process())
            runner.build(runner.backend.local_ranks(Placement()), None)
        return str(caught.value)

    return refusal


@pytest.fixture
def by_hand(request, tmp_path):
    ranks = ByHand(tmp_path, getattr(request, "param", 2))
    yield ranks
    for shell in ranks.shells:
        shell.close()


@pytest.fixture(scope="module")
def browser():
    browsers = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("there is no chromium on PATH")
    with browsers.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)
