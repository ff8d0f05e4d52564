"""LARS, LAMB and Muon against a plain loop, and a rate that falls with depth."""

from functools import partial

import kit
import pytest
import torch
import yaml
from harness import PLAIN_NET, REPOSITORY, TINY, assert_same_weights, trouble
from hydra.utils import instantiate
from torch import nn
from torch.nn import functional

from ddp_suite import models, training
from ddp_suite.data.order import Order
from ddp_suite.training.optimizers import OptimizerFactory, learning_rates

pytest.importorskip("timm")
NAMES = ["lars", "lamb", "muon"]


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_each_step_is_the_optimizers_own_across_a_resume(shell, name):
    job = [*TINY, *PLAIN_NET, f"optimizer={name}", "scheduler=constant", "trainer.log_every_steps=1"]
    run = shell.resume(shell.train(*job, "trainer.max_steps=3"), "trainer.max_steps=8")
    pixels, labels = kit.pattern_images(50, 1)
    images, labels, model = kit.normalised(pixels), torch.as_tensor(labels), kit.PlainNet()
    section = yaml.safe_load((REPOSITORY / f"conf/optimizer/{name}.yaml").read_text())
    optimizer, losses = instantiate(section, _partial_=True, _convert_="all")(model.parameters()), []
    for _, _, samples, _ in Order(50, 16, seed=0).steps(0, 8):
        optimizer.zero_grad()
        (loss := functional.cross_entropy(model(images[samples]), labels[samples])).backward()
        optimizer.step()
        losses.append(loss.item())
    assert [record["metrics"]["loss"] for record in run.records("step")] == pytest.approx(losses, rel=1e-5)
    assert_same_weights(run.weights(), model.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_exact_keeps_its_bits_through_a_kill_on_other_ranks(shell, name):
    job = [
        *TINY,
        f"optimizer={name}",
        "sync=exact",
        "trainer.checkpoint_every_steps=1",
        "optimizer.layer_decay=0.8",
    ]
    unbroken = shell.train(*job, into="unbroken")
    run = shell.train(*job, "backend.nproc=3", "backend.restarts=1", *trouble("SIGKILL", 6))
    assert run.result["restarts"] == 1 and run.bits() == unbroken.bits()


def polar_by_svd(matrix, steps):
    left, values, right = torch.linalg.svd(matrix / matrix.norm(), full_matrices=False)
    for _ in range(steps):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return left * values @ right


@pytest.mark.parametrize("shape", [(4, 9), (9, 4), (5, 3, 3, 3)])
@pytest.mark.parametrize(("nesterov", "kernel_rms"), [(True, None), (False, 0.03)])
def test_muon_is_sgds_direction_with_its_singular_values_evened_out(shape, nesterov, kernel_rms):
    torch.manual_seed(0)
    weight = torch.randn(shape, dtype=torch.double)
    weight = weight.contiguous(memory_format=torch.channels_last) if len(shape) == 4 else weight
    expected, travelled = weight.clone(), torch.zeros_like(weight)
    muon = training.Muon([weight], 0.1, 0.6, nesterov, 0.5, ns_steps=3, kernel_rms=kernel_rms)
    sgd = torch.optim.SGD([travelled], 1, 0.6, nesterov=nesterov)
    for _ in range(3):
        weight.grad = travelled.grad = torch.randn_like(weight)
        muon.step()
        travelled.zero_()
        sgd.step()
        is_held = kernel_rms and len(shape) == 4
        expected *= kernel_rms * expected.numel() ** 0.5 / expected.norm() if is_held else 0.95
        direction = polar_by_svd(travelled.flatten(1), 3)
        expected += 0.1 * 0.2 * max(direction.shape) ** 0.5 * direction.view(shape)
        torch.testing.assert_close(weight, expected)


@pytest.mark.parametrize("steps", [1, 5, 8])
@pytest.mark.parametrize("rank", [1, 64])
def test_muon_stays_accurate_in_fp32_when_a_gradient_has_few_large_directions(steps, rank):
    torch.manual_seed(0)
    weight = torch.zeros(64, 576)
    weight.grad = torch.randn(64, rank) @ torch.randn(rank, 576) + 1e-3 * torch.randn_like(weight)
    training.Muon([weight], lr=1, ns_steps=steps).step()
    expected = -0.2 * 576**0.5 * polar_by_svd(weight.grad.double(), steps)
    assert (weight - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("shape", [(), (7,), (1, 1, 7), (7, 1, 1)])
def test_muon_gives_what_is_no_matrix_to_adamw(shape):
    torch.manual_seed(0)
    ours, theirs = torch.ones(shape), torch.ones(shape)
    optimizers = (
        training.Muon([ours], 0.1, kernel_rms=0.03),
        torch.optim.AdamW([theirs], 0.1, (0.9, 0.95), weight_decay=0.05),
    )
    for _ in range(3):
        ours.grad = theirs.grad = torch.randn(shape)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs)


def test_muon_leaves_zeros_with_no_gradient_at_zero():
    weight = torch.zeros(4, 4, 3, 3)
    weight.grad = torch.zeros_like(weight)
    training.Muon([weight], kernel_rms=0.03).step()
    assert weight.eq(0).all()


def rates(model, **settings):
    factory = OptimizerFactory(partial(torch.optim.SGD, lr=1.0), layer_decay=0.5, **settings)
    optimizer = factory.build(model, nn.Identity(), 8, fused=False)
    of = {parameter: group["lr"] for group in optimizer.param_groups for parameter in group["params"]}
    return {name: of[parameter] for name, parameter in model.named_parameters()}, learning_rates(optimizer)


@pytest.mark.parametrize("name", ["test_vit", "resnet18"])
def test_layer_decay_is_timms_for_its_models(name):
    from timm.optim import param_groups_layer_decay

    groups = param_groups_layer_decay(model := models.timm(name), layer_decay=0.5)
    theirs = {parameter: group["lr_scale"] for group in groups for parameter in group["params"]}
    assert rates(model)[0] == {name: theirs[parameter] for name, parameter in model.named_parameters()}


def test_layer_decay_goes_block_by_block_and_multiplies_a_groups_scale():
    rule = {"match": "layer4.*", "lr_scale": 3}
    found, logged = rates(models.resnet(depth=18), groups=[rule], decay_norms_and_biases=False)
    expected = {"fc.bias": 1, "layer4.1.conv1.weight": 1.5, "layer4.0.downsample.1.bias": 0.75}
    expected |= {"layer1.0.bn2.weight": 0.5**8, "bn1.bias": 0.5**9, "conv1.weight": 0.5**9}
    assert {name: found[name] for name in expected} == expected
    assert logged == {"lr": 1, "lr_layer4": 1.5}


def test_what_timm_keeps_from_decay_is_kept_from_it():
    import timm

    model = timm.create_model("test_vit")
    theirs = timm.optim.create_optimizer_v2(model, "adamw", weight_decay=0.1)
    factory = OptimizerFactory(partial(torch.optim.AdamW, weight_decay=0.1), decay_norms_and_biases=False)
    ours = factory.build(model, torch.nn.Module(), 8, fused=False)
    decays = [
        {p: g["weight_decay"] for g in each.param_groups for p in g["params"]} for each in (ours, theirs)
    ]
    assert decays[0] == decays[1] and decays[0][model.pos_embed] == 0


@pytest.mark.slow
def test_a_run_that_began_with_all_matrices_decayed_resumes_so(shell):
    job = [*TINY, *PLAIN_NET, "optimizer=adamw", "optimizer.decay_norms_and_biases=false"]
    unbroken, begun = shell.train(*job, into="unbroken"), shell.train(*job, "trainer.max_steps=4")
    checkpoint = begun.checkpoint()
    del checkpoint["training"]["undecayed"]  # As the earlier releases wrote it.
    torch.save(checkpoint, begun.path / "checkpoints/last.pt")
    env = {"KIT_UNDECAYED": "0.weight"}
    shell.run("train", "resume=run", "trainer.max_steps=null", env=env)
    assert_same_weights(begun.weights(), unbroken.weights(), tolerance=0)
    assert shell.train(*job, into="new", env=env).bits() != unbroken.bits()
