"""Images that grow as a run goes on."""

from functools import partial

import kit
import pytest
import torch
from harness import TINY, assert_same_weights, trouble
from torch import nn
from torch.nn import functional
from torchvision.transforms.v2.functional import resize

from ddp_suite import UserError, training
from ddp_suite.data.order import Order


def any_size():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.Tanh(), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(16, 3)
    )


@pytest.mark.parametrize(
    ("length", "sides"),
    [
        ({}, [4, 4, 4, 6, 6, 6, 8, 8]),
        ({"max_steps": 4}, [4, 4, 4, 6]),
        ({"step_budget": 3}, [4, 6, 8]),
    ],
)
def test_each_stage_trains_on_its_size_and_scores_on_the_whole(fit, length, sides):
    run = fit(
        any_size(),
        optimizer=partial(torch.optim.SGD, lr=0.1),
        scheduler=training.constant(),
        trainer={"progressive_resize": [0.5, 0.75, 1]} | length,
    )
    pixels, labels = kit.pattern_images(50, 1)
    images, labels, model = kit.normalised(pixels), torch.as_tensor(labels), any_size()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for side, (_, _, samples, _) in zip(sides, Order(50, 16, seed=0).steps(0, len(sides)), strict=True):
        optimizer.zero_grad()
        small = resize(images[samples], [side, side], antialias=False)
        functional.cross_entropy(model(small), labels[samples]).backward()
        optimizer.step()
    assert_same_weights(run.weights(), model.state_dict())
    pixels, labels = kit.pattern_images(11, 2)
    loss = functional.cross_entropy(model(kit.normalised(pixels)), torch.as_tensor(labels))
    assert run.records("epoch")[-1]["metrics"]["val_loss"] == pytest.approx(loss.item(), rel=1e-5)


def test_a_model_of_one_size_is_refused_before_it_trains(fit):
    with pytest.raises(UserError, match=r"(?s)images of 4x4, which the 0.5 in .*progressive_resize=null"):
        fit(trainer={"progressive_resize": [0.5, 1]})


@pytest.mark.parametrize("value", ["[0,1]", "[24,32]", "0.5", "true"])
def test_only_a_list_of_shares_is_taken(refusal, value):
    assert "trainer.progressive_resize" in refusal(*TINY, f"trainer.progressive_resize={value}")


@pytest.mark.slow
def test_exact_keeps_its_bits_through_a_kill_on_other_ranks(shell):
    job = [*TINY, "model=quick_cnn", "model.width=8", "sync=exact", "trainer.checkpoint_every_steps=1"]
    job += ["trainer.progressive_resize=[0.5,0.75,1]", "augment=crop_flip", "augment.flip=alternate"]
    job += ["optimizer=muon", "optimizer.kernel_rms=0.03"]
    unbroken = shell.train(*job, into="unbroken")
    run = shell.train(*job, "backend.nproc=3", "backend.restarts=1", *trouble("SIGKILL", 6))
    assert run.result["restarts"] == 1 and run.bits() == unbroken.bits()
