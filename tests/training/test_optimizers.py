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

from ddp_suite import models
from ddp_suite.data.order import Order
from ddp_suite.training.optimizers import OptimizerFactory, learning_rates

pytest.importorskip("timm")
NAMES = ["lars", "lamb", "muon"]


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_each_step_is_timms_own_across_a_resume(shell, name):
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
    tolerance = 1e-3 if name == "muon" else 1e-5  # It orthogonalises in bf16.
    assert [record["metrics"]["loss"] for record in run.records("step")] == pytest.approx(
        losses, rel=tolerance
    )
    assert_same_weights(run.weights(), model.state_dict(), tolerance)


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
