import pytest
import torch
import torchvision
import yaml
from harness import REPOSITORY, TINY
from hydra.utils import instantiate
from torch.nn import functional

from ddp_suite import models
from ddp_suite.jobs.building.model import ModelBuilder
from ddp_suite.models.t2t import _linear_attention

BY_NAME = {"timm", "transformers", "pretrained"}
NAMES = sorted({file.stem for file in (REPOSITORY / "conf/model").glob("*.yaml")} - BY_NAME)


def section(name, **changes):
    return yaml.safe_load((REPOSITORY / f"conf/model/{name}.yaml").read_text()) | changes


def count(model):
    return sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("name", "theirs"),
    [
        *((f"resnet{depth}",) * 2 for depth in (18, 34, 50, 101)),
        ("resnext50", "resnext50_32x4d"),
        *((f"vgg{depth}", f"vgg{depth}_bn") for depth in (11, 13, 16, 19)),
    ],
)
def test_torchvisions_models_have_its_published_counts_and_its_keys(name, theirs):
    with torch.device("meta"):
        ours, reference = instantiate(section(name)), torchvision.models.get_model(theirs)
    assert count(ours) == torchvision.models.get_model_weights(theirs).DEFAULT.meta["num_params"]
    assert ours.state_dict().keys() == reference.state_dict().keys()


def test_the_other_published_counts():
    with torch.device("meta"):
        assert count(models.mnist_cnn()) == 21_840
        assert count(models.vgg(norm=False)) == 138_357_544
        millions = {"resnext101": 44.2, "t2t_vit_14": 21.5, "t2t_vit_t_14": 21.5, "t2t_vit_t_12": 6.9}
        assert {name: round(count(instantiate(section(name))) / 1e6, 1) for name in millions} == millions
        assert round(count(models.resnet9(width=64)) / 1e6, 1) == 6.6


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in NAMES if name[-2:] not in ("01", "34", "13", "16", "19")])
def test_each_size_grey_or_colour(name):
    """Left out are those that only repeat another's blocks more often."""
    for size, channels in [(28, 1), (32, 3), (64, 1), (224, 3)]:
        with torch.device("meta"):
            model = ModelBuilder.of(section(name))(7, channels, (size, size), False)
            assert model(torch.empty(2, channels, size, size)).shape == (2, 7)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_can_fit_a_handful_of_images(name):
    torch.manual_seed(0)
    size = 8 if "t2t" in name else 16
    model = ModelBuilder.of(section(name, **{"head": "small"} if "vgg" in name else {}))(
        4, 3, (size, size), False
    )
    images, labels = torch.randn(8, 3, size, size), torch.arange(8) % 4
    optimizer = torch.optim.Adam(model.parameters(), 3e-3 if "cnn" in name else 3e-4, fused=True)
    for step in range(100):
        logits = model(images)
        if step and torch.equal(logits.argmax(1), labels):
            return
        optimizer.zero_grad()
        functional.cross_entropy(logits, labels).backward()
        optimizer.step()
    pytest.fail("8 images were not learned in 100 steps")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *("mnist_cnn", "quick_cnn", "resnet9", "resnext50", "resnet18 model.skip=false"),
        *("vgg11 model.head=small", "t2t_vit_14 model.depth=1", "t2t_vit_t_12 model.depth=1"),
        "timm model.name=test_vit",
    ],
)
def test_each_kind_of_block_takes_a_step_on_two_ranks(shell, name):
    if name.startswith("timm"):
        pytest.importorskip("timm")
    step = ["+dataset.size=16", "+dataset.train=4", "+dataset.val=1", "+dataset.test=0", "trainer.epochs=1"]
    quick = ["optimizer.momentum=0", "~callbacks.checkpoints", "backend.nproc=2", "backend.precision=fp32"]
    step += ["trainer.clip_grad_norm=1"]  # BatchNorm over 2 values blows gradients up, if no skip helps.
    run = shell.train(*TINY, *step, *quick, *f"model={name}".split())
    assert run.result["steps"] == 1
    assert run.records("step")[0]["metrics"]["grad_norm"] > 0
    assert not run.warnings
    (run.path / "checkpoints/last.pt").unlink()


def test_without_skips_a_block_is_only_its_branch():
    plain, skipping = (
        models.resnet(depth=18, skip=skip, zero_init_residual=False).eval() for skip in (False, True)
    )
    assert not any("downsample" in key for key in plain.state_dict())
    plain.load_state_dict(skipping.state_dict(), strict=False)
    block, maps = skipping.layer1[0], torch.randn(1, 64, 4, 4)
    branch = block.bn2(block.conv2(block.bn1(block.conv1(maps)).relu()))
    torch.testing.assert_close(plain.layer1[0](maps), branch.relu())


def test_the_small_stem_keeps_the_resolution():
    model = models.resnet(depth=18, stem="small", in_channels=1)
    assert model.maxpool(model.conv1(torch.zeros(1, 1, 32, 32))).shape == (1, 64, 32, 32)


def test_the_performer_estimates_softmax_attention():
    torch.manual_seed(0)
    query, key, value = 0.5 * torch.randn(3, 2, 9, 4)
    exact = (query @ key.transpose(1, 2)).softmax(-1) @ value
    estimate = _linear_attention(query, key, value, torch.randn(200_000, 4))
    assert (estimate - exact).abs().max() < 0.03 < (value.mean(1, keepdim=True) - exact).abs().max()


def test_mirroring_averages_two_views_except_in_training():
    plain, mirroring, images = (
        models.quick_cnn(width=4),
        models.quick_cnn(width=4, mirror=True),
        torch.randn(3, 3, 32, 32),
    )
    mirroring.load_state_dict(plain.state_dict())
    torch.testing.assert_close(mirroring(images), plain(images))
    torch.testing.assert_close(mirroring.eval()(images), (plain.eval()(images) + plain(images.flip(3))) / 2)
