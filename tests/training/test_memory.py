"""Recomputing activations, and the micro-batch that fits."""

import copy
import random
import re

import kit
import pytest
import torch
import torchvision
from harness import SIMULATED_CUDA, TINY, assert_same_weights, needs_simulated_gpu
from torch import nn

from ddp_suite import UserError, models
from ddp_suite.backends import CpuGloo
from ddp_suite.backends.recomputing import checkpoint_blocks
from ddp_suite.launch import cores, host_memory
from ddp_suite.training.memory import PeakMemory


class Moody(nn.Module):
    """Its pass depends on Python's generator, on torch's, and on a buffer that it changes."""

    def __init__(self):
        super().__init__()
        self.layer = nn.utils.spectral_norm(nn.Conv2d(3, 3, 1))
        self.rest = nn.Sequential(nn.BatchNorm2d(3), nn.Dropout(0.5))

    def forward(self, maps):
        return maps + self.rest(self.layer(maps) * random.random()).sin()


def one_pass(model, images):
    torch.manual_seed(1)
    random.seed(1)
    with PeakMemory(model) as memory:
        model(images).square().sum().backward()
    after = torch.rand(1), random.random()
    return (
        {name: p.grad for name, p in model.named_parameters()} | model.state_dict(prefix="_"),
        after,
        memory.peak,
    )


@pytest.mark.parametrize(
    "build, most_memory",
    [
        (lambda: models.resnet(depth=50, num_classes=3, zero_init_residual=False), 0.45),
        (lambda: models.vgg(depth=11, head="small", num_classes=3, image_size=64), 0.9),
        (lambda: models.timm("test_vit", num_classes=3, image_size=64, drop_path_rate=0.5), 0.5),
        (lambda: torchvision.models.DenseNet(4, (3, 3), 8, num_classes=3), 0.9),
        (lambda: nn.Sequential(*(Moody() for _ in range(8))), 0.5),
    ],
    ids=["resnet", "vgg", "vit", "densenet", "moody"],
)
def test_recomputing_changes_no_bit_and_saves_memory(build, most_memory):
    plain = build()
    recomputed = copy.deepcopy(plain)
    assert checkpoint_blocks(recomputed)
    images = torch.randn(5, 3, 64, 64)
    expected, found = one_pass(plain, images), one_pass(copy.deepcopy(recomputed), images)
    assert_same_weights(found[0], expected[0], tolerance=0)
    assert found[1] == expected[1]
    assert found[2] < most_memory * expected[2]


def test_a_repeat_sees_the_model_as_its_pass_did_and_a_pass_sees_the_model_as_it_is():
    def gradients(model):
        torch.manual_seed(1)
        random.seed(1)
        model[2] = nn.Sigmoid()
        with model[3].layer.register_forward_hook(lambda *call: 3 * call[-1]):
            loss = model(torch.randn(4, 3, 5, 5)).square().sum()
        loss = loss + model.eval()(torch.randn(4, 3, 5, 5)).sum()
        model.train()
        loss.backward(retain_graph=True)
        loss.backward()
        return {name: parameter.grad for name, parameter in model.named_parameters()}

    plain = nn.Sequential(nn.Conv2d(3, 3, 1), nn.Dropout(), nn.Tanh(), Moody())
    recomputed = copy.deepcopy(plain)
    checkpoint_blocks(recomputed)
    assert_same_weights(gradients(recomputed), gradients(plain), tolerance=0)


class Normed(nn.Module):
    def __init__(self, breaks_the_graph):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 3, 1, bias=False), nn.BatchNorm2d(3))
        self.breaks_the_graph = breaks_the_graph

    def forward(self, images):
        maps = self.layers(images)
        if self.breaks_the_graph:
            torch._dynamo.graph_break()
        return maps.tanh()


@pytest.mark.slow
@pytest.mark.floors
@pytest.mark.parametrize(
    "build",
    [
        lambda: models.small_cnn(num_classes=3, in_channels=3, image_size=8, dropout=0),
        lambda: nn.Sequential(Normed(False), Normed(False)),
        lambda: nn.Sequential(Normed(False), Normed(True)),
    ],
    ids=["runs of layers", "blocks", "a graph break"],
)
def test_a_compiled_model_recomputes_too(build):
    torch.compiler.reset()
    torch.manual_seed(0)
    plain = build()
    recomputed = copy.deepcopy(plain)
    checkpoint_blocks(recomputed)
    images = torch.randn(5, 3, 8, 8)
    for model in (plain, torch.compile(recomputed, backend="aot_eager")):
        model(images).square().sum().backward()
    assert_same_weights(recomputed.state_dict(), plain.state_dict())
    assert_same_weights(
        *({name: p.grad for name, p in own.named_parameters()} for own in (recomputed, plain))
    )


def test_the_peak_is_of_the_tensors_that_are_alive_at_once():
    with PeakMemory(nn.Linear(10, 10)) as memory:
        kept = torch.zeros(1000)
        for _ in range(3):
            torch.zeros(500).add_(kept[:500])
        torch.zeros(100)  # As many as a weight.
    assert memory.peak == 4 * 1500


def test_a_run_that_recomputes_has_the_same_bits_and_a_model_without_blocks_is_refused(fit):
    model = models.small_cnn(num_classes=3, in_channels=3, image_size=8)
    backend = CpuGloo(precision="fp32", checkpoint_activations=True)
    assert fit(copy.deepcopy(model), backend=backend).bits() == fit(model, into="plain").bits()
    with pytest.raises(UserError, match="finds no blocks"):
        fit(kit.MeanColour(), backend=backend, into="refused")


@pytest.mark.parametrize(
    "own, files",
    [
        (
            "0::/job/task",
            {
                "job/memory.max": "9000",
                "job/memory.stat": "anon 1000\nfile 5000",
                "job/task/memory.max": "max",
            },
        ),
        ("4:memory:/pod", {"memory/memory.limit_in_bytes": "9000", "memory/memory.stat": "total_rss 1000"}),
    ],
)
def test_the_ranks_share_what_a_cgroup_leaves(shell, monkeypatch, own, files):
    shell.write(files | {"own": f"3:cpuset:/\n{own}\n"})
    monkeypatch.setattr(cores, "CGROUP", shell.folder)
    monkeypatch.setattr(host_memory, "OWN_CGROUPS", shell.folder / "own")
    assert host_memory.free_host_memory(ranks=4) == 2000


WIDE = [*TINY, *SIMULATED_CUDA, "model=mnist_cnn", "model._target_=gpu_kit.hungry_net", "+dataset.train=512"]


@pytest.mark.slow
@needs_simulated_gpu
def test_on_a_small_gpu_the_size_that_is_named_fits_and_auto_takes_it_and_keeps_it(shell):
    job = [*WIDE, "trainer.batch_size=256", "trainer.epochs=1"]
    small = {"SIMULATED_GPU_MIB": "64"}
    output = shell.train(*job, into="whole", status=1, env=small).output
    (size,) = re.findall(
        r"Out of memory with 128 images a pass. trainer.micro_batch_size=(\d+) should", output
    )
    named = shell.train(*job, f"trainer.micro_batch_size={size}", into="named", env=small)
    run = shell.train(*job, "trainer.micro_batch_size=auto", "trainer.max_steps=1", env=small)
    shell.resume(run, "trainer.max_steps=null")  # With memory to spare.
    assert (run.result["batch_size"], run.result["micro_batch_size"]) == (256, int(size))
    assert size in ("32", "64")  # By how long torch keeps one map.
    assert_same_weights(run.weights(), named.weights(), tolerance=0)


@pytest.mark.slow
def test_under_a_limit_on_a_cpu_auto_finds_what_fits(shell):
    job = [*WIDE, "backend=cpu_gloo", "backend._target_=gpu_kit.with_little_memory", "backend.nproc=1"]
    job += ["trainer.batch_size=512", "trainer.max_steps=1"]
    assert "Out of memory with 512 images" in shell.train(*job, into="whole", status=1).output
    assert 32 <= shell.train(*job, "trainer.micro_batch_size=auto").result["micro_batch_size"] <= 256
