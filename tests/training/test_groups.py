"""Parameter groups, by pattern or from a callback, against plain PyTorch."""

import kit
import pytest
import torch
from harness import PLAIN_NET, TINY, assert_same_weights, trouble
from torch.nn import functional

# One step is the whole of train, so the order cannot matter.
FULL_BATCH = [*TINY, *PLAIN_NET, "trainer.batch_size=50", "trainer.epochs=4", "optimizer.lr=0.01"]
HALVING = ["scheduler=exponential", "scheduler.gamma=0.5"]


def step(model, optimizer):
    pixels, labels = kit.pattern_images(50, seed=1)
    model.zero_grad()
    functional.cross_entropy(model(kit.normalised(pixels)), torch.tensor(labels)).backward()
    optimizer.step()
    for group in optimizer.param_groups:
        group["lr"] /= 2


@pytest.mark.slow
def test_the_first_pattern_that_matches_wins_and_each_rate_is_logged(shell):
    rules = "[{match:'4.*',lr_scale:10,name:head},{match:'*.bias',lr:0.03,weight_decay:0.5}]"
    run = shell.train(*FULL_BATCH, *HALVING, f"optimizer.groups={rules}", "backend.nproc=2")
    model = kit.PlainNet()
    groups = [
        {"params": [model[0].weight, model[2].weight]},
        {"params": model[4].parameters(), "lr": 0.1},
        {"params": [model[0].bias, model[2].bias], "lr": 0.03, "weight_decay": 0.5},
    ]
    optimizer = torch.optim.SGD(groups, lr=0.01, momentum=0.9, weight_decay=5e-4)
    for _ in range(4):
        step(model, optimizer)
    assert_same_weights(run.weights(), model.state_dict())
    rates = {name: values[1] for name, values in run.result["history"].items() if name.startswith("lr")}
    assert rates == pytest.approx({"lr": 0.005, "lr_head": 0.05, "lr_bias": 0.015})


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ("[{match:'fc.*',lr_scale:10}]", "'fc.*' matches no parameter that trains. Their names are like 0.*"),
        ("[{match:'*'},{match:'4.*'}]", "earlier patterns take all"),
        ("[{match:'4.*',lr_scael:2}]", "Did you mean lr_scale?"),
        ("[{lr_scale:2}]", "needs a `match`"),
    ],
)
def test_is_refused(refusal, rules, cause):
    assert cause in refusal(*FULL_BATCH, f"optimizer.groups={rules}")


UNFREEZING = [*FULL_BATCH, "model._target_=kit.FrozenNet", "+callbacks.thaw._target_=kit.Unfreeze"]
TORCH_HALVING = [*HALVING, "scheduler._target_=torch.optim.lr_scheduler.ExponentialLR"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sync", "schedule"), [("ddp", HALVING), ("allreduce", TORCH_HALVING), ("exact", HALVING)]
)
def test_a_callback_adds_a_group_that_survives_a_resume(shell, sync, schedule):
    run = shell.train(
        *UNFREEZING, *schedule, f"sync={sync}", "backend.nproc=2", *trouble("SIGKILL", 3), status=1
    )
    shell.resume(run)
    model = kit.FrozenNet()
    optimizer = torch.optim.SGD(list(model.parameters())[2:], lr=0.01, momentum=0.9, weight_decay=5e-4)
    for number in range(4):
        if number == 1:  # Its base is 0.2, and the schedule has halved the rates once.
            optimizer.add_param_group({"params": model[0].requires_grad_().parameters(), "lr": 0.1})
        step(model, optimizer)
    assert run.result["resumed_at_steps"] == [2]
    assert_same_weights(run.weights(), model.state_dict())


@pytest.mark.slow
def test_a_group_that_only_rank_0_would_have_is_refused(shell):
    output = shell.refuse("train", *UNFREEZING, "+callbacks.thaw.every_rank=false", "backend.nproc=2")
    assert "needs `every_rank = True`" in output
