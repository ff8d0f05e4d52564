import os
import shutil

import pytest
import torch
from harness import ByHand, Shell
from hypothesis import settings

from ddp_suite.launch.importing import importing_for_good

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with importing_for_good():
        return (yield)


def pytest_collection_modifyitems(items):
    """Slow files first, so that no worker is left alone with one at the end."""
    slow = [
        "test_devices",
        "test_simulated_gpu",
        "test_resume",
        "test_maths",
        "test_two_hosts",
        "test_hangs",
        "test_restarts",
        "test_platforms",
        "test_launchers",
        "test_mlflow",
        "test_models",
        "test_sweeps",
        "test_experiments",
        "test_faults",
    ]
    items.sort(key=lambda item: [*slow, item.path.stem].index(item.path.stem))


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
