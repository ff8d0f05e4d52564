"""Run folders as the releases wrote them. They must keep working, so never write them again."""

import json
import shlex
import shutil

import pytest
import torch
import yaml
from harness import TESTS, Run, assert_same_weights

DATA = {"format1": [], "format1_with_tasks": ["dataset.root=old/photos"]}
"""For each layout, where its images are."""


@pytest.fixture(params=DATA)
def layout(request):
    return request.param


@pytest.fixture
def old(shell, layout):
    return Run(shutil.copytree(TESTS / "fixtures" / layout, shell.folder / "old"))


def test_evaluates_to_its_recorded_score(shell, old, layout):
    shell.run("evaluate", "checkpoint=old", "output=scores", "backend=cpu_gloo", *DATA[layout])
    found = json.loads((shell.folder / "scores/evaluation.json").read_text())
    assert {key: found[key] for key in old.result["test"]} == pytest.approx(old.result["test"], rel=1e-4)


def test_resumes_mid_epoch_to_where_its_command_leads_today_and_is_then_of_format_2(shell, old, layout):
    command = shlex.split(json.loads((old.path / "environment.json").read_text())["command"])
    job = [override for override in command[2:-1] if not override.startswith("dataset.root")]
    fresh = shell.train(*job, *DATA[layout], "trainer.max_steps=null")
    run = shell.resume(old, *DATA[layout], "trainer.max_steps=null")
    assert (run.result["resumed_at_steps"], run.result["steps"]) == ([6], 12)
    assert_same_weights(run.weights(), fresh.weights(), tolerance=1e-3)  # Its first steps ran on another CPU.
    stored = [run.result, run.checkpoint(), yaml.safe_load((run.path / "config.yaml").read_text())]
    assert [part["format_version"] for part in stored] == [2, 2, 2]


def test_is_reported(shell, old):
    shell.run("report", "old")
    score = old.result["test"][old.result.get("main_metric", "accuracy")]
    page = (old.path / "report.html").read_text()
    assert f">{100 * score:.2f}<" in page or f">{score:.4f}<" in page


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["format1_with_tasks"])
def test_a_secret_that_it_stored_is_passed_on_no_further(shell, old):
    assert "an-example" in (old.path / "config.yaml").read_text()
    shell.run("report", "old")
    shell.resume(old, "dataset.root=old/photos", "trainer.max_steps=null")
    written = [(old.path / name).read_text() for name in ("report.html", "config.yaml")]
    assert "an-example" not in str([*written, torch.load(old.path / "checkpoints/last.pt")["config"]])
