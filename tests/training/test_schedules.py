"""Rates against torch's own schedulers, and the optimizers' options."""

from functools import partial

import pytest
import torch
from torch.optim import lr_scheduler as reference

from ddp_suite import models, training
from ddp_suite.training.optimizers import OptimizerFactory, load_optimizer_state
from ddp_suite.training.schedules import Schedule, ScheduleSettings

EPOCHS, STEPS_PER_EPOCH = 12, 5
CURVES = {
    "constant": (lambda _: training.constant(), lambda o, ticks, per_epoch: reference.ConstantLR(o, 1.0)),
    "step": (
        lambda _: training.step(3, 0.5),
        lambda o, ticks, per_epoch: reference.StepLR(o, 3 * per_epoch, 0.5),
    ),
    "cosine": (
        lambda _: training.cosine(0.01),
        lambda o, ticks, per_epoch: reference.CosineAnnealingLR(o, ticks, 0.01),
    ),
    "linear": (
        lambda _: training.linear(0.01),
        lambda o, ticks, per_epoch: reference.LinearLR(o, 1.0, 0.1, ticks),
    ),
    "exponential": (
        lambda _: training.exponential(0.8),
        lambda o, ticks, per_epoch: reference.ExponentialLR(o, 0.8 ** (1 / per_epoch)),
    ),
    "one_cycle": (
        lambda _: training.one_cycle(),
        lambda o, ticks, per_epoch: reference.OneCycleLR(o, 0.1, ticks, cycle_momentum=False),
    ),
    "torch's own": (
        lambda o: reference.MultiStepLR(o, [2, 7]),
        lambda o, ticks, per_epoch: reference.MultiStepLR(o, [2, 7]),
    ),
}


def new_optimizer():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.1)
    optimizer.step()
    return optimizer


def rates(make, ticks):
    optimizer = new_optimizer()
    scheduler, found = make(optimizer), []
    for _ in range(ticks):
        found.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return found


@pytest.mark.parametrize("warmup", [None, "linear", "constant"])
@pytest.mark.parametrize("interval", ["step", "epoch"])
@pytest.mark.parametrize("name", CURVES)
def test_curves_match_torch(name, interval, warmup):
    ours, theirs = CURVES[name]
    per_epoch = STEPS_PER_EPOCH if interval == "step" else 1
    warm = 2 * per_epoch if warmup else 0
    ticks = EPOCHS * per_epoch - warm
    warming = {"linear": reference.LinearLR, "constant": reference.ConstantLR}.get(warmup)
    expected = rates(lambda o: warming(o, 0.2, total_iters=warm), warm) if warmup else []
    expected += rates(lambda o: theirs(o, ticks, per_epoch), ticks)

    settings = ScheduleSettings(ours, interval, 2 if warmup else 0, warmup or "linear", 0.2)
    optimizer = new_optimizer()
    schedule, found = Schedule(settings, optimizer, EPOCHS, STEPS_PER_EPOCH), []
    for step in range(EPOCHS * STEPS_PER_EPOCH):
        schedule.apply(step)
        found.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
    assert found == pytest.approx([rate for rate in expected for _ in range(STEPS_PER_EPOCH // per_epoch)])


def test_no_decay_on_norms_and_biases_and_a_rate_that_scales():
    model = models.small_cnn()
    factory = OptimizerFactory(partial(torch.optim.SGD, lr=0.1, weight_decay=1.0), False, 256)
    optimizer = factory.build(model, torch.nn.Module(), 512, fused=True)
    before = {name: value.clone() for name, value in model.named_parameters()}
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    for name, value in model.named_parameters():
        is_decayed = name.endswith((".0.weight", "fc.weight"))
        torch.testing.assert_close(value, before[name] * (0.8 if is_decayed else 1))


def test_saved_momentum_reaches_the_right_weights_in_any_layout():
    weight = torch.nn.Parameter(torch.zeros(2, 3, 3, 3).contiguous(memory_format=torch.channels_last))
    optimizer, momentum = torch.optim.SGD([weight], lr=1, momentum=0.5, fused=True), torch.randn(2, 3, 3, 3)
    load_optimizer_state(optimizer, {0: {"momentum_buffer": momentum.clone()}}, {})
    weight.grad = torch.zeros_like(weight)
    optimizer.step()
    torch.testing.assert_close(weight.data, -0.5 * momentum)
