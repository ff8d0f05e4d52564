"""A folded model against the one that it was made from."""

import copy
import json

import pytest
import torch
from harness import TINY
from torch import nn

from ddp_suite import models
from ddp_suite.backends.runtime import Runtime

TUNED = Runtime(channels_last=True, matmul_convolutions=True)


def fold(model):
    return TUNED.folded(model, torch.randn(1, 3, 32, 32))


def as_if_trained(model):
    torch.manual_seed(0)
    for norm in (layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)):
        for values in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
            if values is not None:
                nn.init.uniform_(values, 0.5, 1.5)
    return model.eval()


def norms_computed(model, images):
    with torch.profiler.profile() as profile:
        model(images)
    return sum(event.count for event in profile.key_averages() if event.key == "aten::batch_norm")


@pytest.mark.parametrize(
    ("build", "norms_left"),
    [
        (lambda: models.resnet(depth=18, num_classes=5), 0),
        (lambda: models.quick_cnn(width=8, mirror=True), 8),
    ],
)
def test_the_logits_stay_and_the_model_is_untouched(build, norms_left):
    plain = as_if_trained(build())
    model = TUNED.for_scoring(copy.deepcopy(plain))
    folded = fold(model)
    for side in (32, 20):
        images = TUNED.in_layout(torch.randn(4, 3, side, side))
        with torch.no_grad():
            torch.testing.assert_close(folded(images), plain(images), rtol=1e-4, atol=1e-4)
    assert norms_computed(folded, images) == norms_left
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)


class Block(nn.Module):
    def __init__(self, path, **options):
        super().__init__()
        self.conv, self.norm, self.path = nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3, **options), path

    def forward(self, images):
        return self.path(self, images)


def adds_the_convolutions_output(block, images):
    maps = block.conv(images)
    return block.norm(maps) + maps


def stores_a_tensor(block, images):
    block.first = getattr(block, "first", images[0, 0, 0, 0] * 0)
    return block.norm(block.conv(images)) + block.first


PATHS = {
    "plain": lambda b, x: b.norm(b.conv(x)) * b.norm.num_features,
    "shared output": adds_the_convolutions_output,
    "convolution twice": lambda b, x: b.conv(b.norm(b.conv(x))),
    "norm twice": lambda b, x: b.norm(b.norm(b.conv(x))),
    "weights read": lambda b, x: b.norm(b.conv(x)) + b.conv.weight.sum(),
    "bias read": lambda b, x: b.norm(b.conv(x)) + b.conv.bias.sum(),
    "changed in place": lambda b, x: b.norm(b.conv(x).relu_()),
    "given by name": lambda b, x: b.norm(input=b.conv(x)),
    "stores a tensor": stores_a_tensor,
}


@pytest.mark.parametrize("options", [{}, {"affine": False}, {"track_running_stats": False}])
@pytest.mark.parametrize("name", PATHS)
def test_any_use_of_the_layers_gives_the_same_answer(name, options):
    plain = as_if_trained(Block(PATHS[name], **options))
    folded = fold(TUNED.for_scoring(copy.deepcopy(plain)))
    images = torch.randn(4, 3, 28, 28)
    with torch.no_grad():
        torch.testing.assert_close(folded(images), plain(images), rtol=1e-4, atol=1e-5)


def test_a_hook_sees_what_it_would_have():
    model = TUNED.for_scoring(as_if_trained(Block(PATHS["plain"])))
    seen, images = [], torch.randn(2, 3, 4, 4)
    model.conv.register_forward_hook(lambda layer, inputs, output: seen.append(output))
    for each in (model, fold(model)):
        each(images)
    torch.testing.assert_close(*seen[-2:])


def test_weights_are_cast_once_for_each_precision():
    plain = as_if_trained(Block(PATHS["plain"]))
    folded = fold(TUNED.for_scoring(copy.deepcopy(plain)))
    images = torch.randn(2, 3, 4, 4)
    with torch.no_grad(), torch.autocast("cpu"):
        folded(images)
        with torch.profiler.profile(record_shapes=True) as profile:
            rough = folded(images)
    casts = [event.input_shapes[0] for event in profile.events() if event.name == "aten::_to_copy"]
    assert casts and [3, 3] not in casts
    torch.testing.assert_close(rough.float(), plain(images), rtol=0.03, atol=0.1)
    torch.testing.assert_close(folded(images), plain(images))


def test_a_run_that_keeps_its_statistics_logs_what_evaluate_finds(shell):
    job = [*TINY, "trainer.epochs=1", "backend.precision=bf16"]
    shell.train(*job, into="first")
    run = shell.train(*job, "weights=first", "adapt.keep_statistics=true", "dataset.score_seen=true")
    shell.run(
        "evaluate",
        "checkpoint=run",
        "trust=true",
        "output=again",
        "backend.nproc=1",
        "backend.precision=bf16",
    )
    assert (
        json.loads((shell.folder / "again/evaluation.json").read_text())["loss"] == run.result["test"]["loss"]
    )
