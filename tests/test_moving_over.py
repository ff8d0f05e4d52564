"""The ordinary PyTorch project with which docs/migrating.md opens, from its YAML file alone."""

import importlib.util
import json

import kit
import pytest
import torch
from harness import QUIET, examples, trouble
from sklearn.metrics import f1_score

COMMAND = ["--config-name", "scans", *QUIET, "backend=cpu_gloo", "backend.precision=fp32"]
EXACT = [*COMMAND, "sync=exact", "sync.shards=3"]


@pytest.fixture(scope="module")
def project(module_shell):
    files = examples("docs/migrating.md")
    assert "ddp_suite" not in files["project.py"]
    module_shell.write(files)
    tints = {"healthy": (120, 120, 120), "mild": (190, 110, 90), "severe": (70, 170, 190)}
    for seed, split in enumerate(("train", "val")):
        for (name, tint), count in zip(tints.items(), (31, 12, 7), strict=True):
            kit.write_photos(
                module_shell.folder / "scans" / split, count, {name: tint}, (40, 30), seed + count
            )
    return module_shell


@pytest.fixture(scope="module")
def serial(project):
    return project.train(*EXACT, "backend.nproc=1", "loader.workers=0", into="serial")


@pytest.mark.slow
def test_best_is_the_epoch_of_the_highest_macro_f1_by_the_projects_own_code(project, serial):
    spec = importlib.util.spec_from_file_location("project", project.folder / "project.py")
    spec.loader.exec_module(own := importlib.util.module_from_spec(spec))
    model, val = own.Net(3, width=32).eval(), own.Scans(project.folder / "scans/val", train=False)
    model.load_state_dict(serial.weights("best"))
    images, labels = torch.utils.data.default_collate(list(val))
    scores = serial.result["history"]["val_macro_f1"]
    assert f1_score(labels, model(images)[0].argmax(1), average="macro") == pytest.approx(max(scores))
    assert scores[serial.result["best_epoch"] - 1] == max(scores) > min(scores)
    assert serial.result["classes"] == ["healthy", "mild", "severe"] and "3x24x32" in serial.output


@pytest.mark.slow
def test_one_hash_on_three_ranks_with_workers(project, serial):
    assert project.train(*EXACT, "backend.nproc=3", "loader.workers=1", into="three").bits() == serial.bits()


@pytest.mark.slow
def test_one_hash_through_a_kill_and_a_resume_on_other_ranks(project, serial):
    saving = [*EXACT, "backend.nproc=3", "trainer.checkpoint_every_steps=1"]
    run = project.train(*saving, *trouble("SIGKILL", 5, rank=1), into="killed", status=1)
    assert project.resume(run, "backend.nproc=1", "loader.workers=2").bits() == serial.bits()


@pytest.mark.slow
def test_the_trained_model_is_evaluated_and_exported(project, serial):
    assert "add trust=true" in project.refuse("evaluate", "checkpoint=serial")
    project.run("evaluate", "checkpoint=serial", "trust=true", "output=scores", "backend.nproc=2")
    scores = json.loads((project.folder / "scores/evaluation.json").read_text())
    assert {key: scores[key] for key in serial.result["val"]} == serial.result["val"]
    project.run("export", "checkpoint=serial", "trust=true", "output=model.onnx")
    assert (project.folder / "model.onnx").exists()
    refusal = project.refuse("predict", "checkpoint=serial", "trust=true", "input=scans/val", "output=a.csv")
    assert "a Dataset's own transform" in refusal
