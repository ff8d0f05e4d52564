"""What backend.precision=auto picks on a CPU."""

import json

import kit
import pytest
import torch
from harness import TINY
from torch import nn

from ddp_suite.backends import CpuGloo
from ddp_suite.data import Preprocessing
from ddp_suite.models import mnist_cnn, small_cnn
from ddp_suite.models.trial import try_model

WITH_BF16 = """
import os
from ddp_suite.backends import CpuGloo, devices

class Cpu(devices.Cpu):
    def has_native_bf16(self, device):
        return not os.path.exists("old_host")

class Backend(CpuGloo):
    hardware = Cpu()
"""
BACKEND = "backend._target_=with_bf16.Backend"
JOB = [*TINY, BACKEND, "backend.precision=auto"]


@pytest.fixture
def shell(shell):
    shell.write({"with_bf16.py": WITH_BF16})
    return shell


@pytest.mark.slow
@pytest.mark.parametrize(("width", "precision"), [(4, "fp32"), (16, "bf16")])
def test_follows_the_model_and_evaluate_follows_the_run(shell, width, precision):
    run = shell.train(*JOB, f"model.width={width}")
    shell.run("evaluate", "checkpoint=run", "output=scores", "trust=true", BACKEND)
    scores = json.loads((shell.folder / "scores/evaluation.json").read_text())
    assert run.result["backend"]["precision"] == scores["backend"]["precision"] == precision
    assert scores["loss"] == pytest.approx(run.result["test"]["loss"])


@pytest.mark.slow
@pytest.mark.parametrize(("width", "precision"), [(4, "fp32"), (16, "bf16")])
def test_weights_without_a_run_are_scored_as_training_would_score_them(shell, width, precision):
    model = small_cnn(num_classes=3, in_channels=3, image_size=8, width=width)
    torch.save(model.state_dict(), shell.folder / "theirs.pt")
    kit.write_photos(shell.folder / "photos")
    job = [BACKEND, "model=small_cnn", f"model.width={width}", "weights=theirs.pt"]
    job += ["dataset.image_size=8", "dataset.mean=[0,0,0]", "dataset.std=[1,1,1]"]
    shell.run("evaluate", *job, "dataset=folder", "dataset.root=photos", "output=scores")
    scores = json.loads((shell.folder / "scores/evaluation.json").read_text())
    labelled = shell.run("predict", *job, "input=photos", "output=labels.csv")
    assert scores["backend"]["precision"] == precision
    assert f"precision {precision}" in labelled.output


@pytest.mark.slow
@pytest.mark.parametrize(("width", "precision"), [(4, "bf16"), (16, "fp32")])
def test_a_resumed_run_keeps_what_it_had(shell, width, precision):
    run = shell.train(*JOB, f"model.width={width}", f"backend.precision={precision}", "trainer.max_steps=2")
    run = shell.resume(run, "backend.precision=auto", "trainer.max_steps=null")
    assert (run.result["steps"], run.result["backend"]["precision"]) == (8, precision)


@pytest.mark.slow
def test_a_resume_on_a_host_without_bf16_says_so(shell):
    run = shell.train(*JOB, "trainer.max_steps=2")
    shell.write({"old_host": ""})
    output = shell.resume(run, "trainer.max_steps=null").output
    assert "The run was in bf16, and on this hardware goes on in fp32." in output


def test_multiplications_for_each_value():
    images = Preprocessing(28, mean=(0.5,), std=(0.5,))
    values = [10 * 24 * 24, 20 * 8 * 8, 50, 10]
    products = [count * length for count, length in zip(values, (25, 250, 320, 50), strict=True)]
    assert try_model(mnist_cnn(), images, 10, CpuGloo()) == sum(products) / sum(values)
    depthwise = nn.Sequential(nn.Conv2d(1, 4, 14, 14), nn.Conv2d(4, 4, 2, groups=4), nn.Flatten())
    assert try_model(depthwise, images, 4, CpuGloo()) == (16 * 196 + 4 * 4) / 20
