"""Starting from existing weights."""

import argparse
import shutil
from functools import partial

import kit
import numpy as np
import pytest
import safetensors.torch
import torch
import torchvision
from harness import QUIET, TINY, assert_same_weights
from omegaconf import OmegaConf
from PIL import Image

from ddp_suite import UserError, models
from ddp_suite.jobs.building.model import ModelBuilder
from ddp_suite.models.weights import load_weights
from ddp_suite.training.checkpoint import load_any_weights

SERIAL = [*TINY, "backend.nproc=1"]
STANDING_STILL = ["optimizer.lr=0", "trainer.epochs=1"]


@pytest.fixture(scope="module")
def trained(module_shell):
    return module_shell.train(*SERIAL, "trainer.epochs=5")


@pytest.mark.slow
@pytest.mark.parametrize("form", ["folder", "checkpoint", "plain", "prefixed", "nested", "safetensors"])
def test_each_kind_of_file_is_scored_before_training(shell, trained, form):
    weights, path = trained.weights("best"), shell.folder / "weights.pt"
    if form in ("folder", "checkpoint"):
        path = trained.path if form == "folder" else trained.path / "checkpoints/best.pt"
    elif form == "safetensors":
        safetensors.torch.save_file(weights, path := path.with_suffix(".safetensors"))
    else:
        prefixed = {f"_orig_mod.module.{key}": value for key, value in weights.items()}
        torch.save(
            {"plain": weights, "prefixed": prefixed, "nested": {"epoch": 3, "state_dict": prefixed}}[form],
            path,
        )
    first = shell.train(*SERIAL, "trainer.epochs=1", f"weights={path}").records("epoch")[0]
    assert (first["step"], first["metrics"]["val_loss"]) == (0, trained.result["val"]["loss"])


@pytest.mark.slow
def test_weights_of_another_model_are_refused(shell, trained):
    assert "do not fit this model (missing: " in shell.refuse(
        "train", *SERIAL, "model=resnet9", f"weights={trained.path}"
    )


@pytest.mark.slow
def test_the_head_is_matched_by_class_name(shell):
    photos = kit.write_photos(shell.folder / "photos")
    job = [*QUIET, "dataset=folder", "dataset.root=photos", "backend.nproc=1", *STANDING_STILL]
    first = shell.train(*job, "seed=1", into="first")
    shutil.move(photos / "green", photos / "a new name")
    second = shell.train(*job, "weights=first")
    assert second.result["classes"] == ["a new name", "blue", "red"]
    old, new = first.weights()["fc.weight"], second.weights()["fc.weight"]
    assert torch.equal(new[[1, 2]], old[[0, 2]])
    assert not torch.equal(new[0], old[1])


@pytest.mark.slow
def test_pretrained_torchvision_weights_with_a_new_head_and_the_rest_frozen(shell):
    """torchvision finds the file in its own cache, as it would after `prepare`."""
    published, hub = torchvision.models.resnet18().state_dict(), shell.folder / "torch/hub/checkpoints"
    hub.mkdir(parents=True)
    torch.save(published, hub / torchvision.models.ResNet18_Weights.DEFAULT.url.rpartition("/")[2])
    kit.write_photos(shell.folder / "photos", per_class=2)
    job = [
        *QUIET,
        "experiment=finetune",
        "model=resnet18",
        "model.freeze=true",
        "dataset.root=photos",
        "trainer.epochs=1",
    ]
    run = shell.train(*job, "backend.nproc=2", env={"TORCH_HOME": str(shell.folder / "torch")})
    found, preprocessing = run.weights(), run.checkpoint()["preprocessing"]
    assert (preprocessing["size"], preprocessing["crop_fraction"]) == (224, 224 / 256)
    assert preprocessing["mean"] == (0.485, 0.456, 0.406)
    assert found.pop("fc.weight").shape == (3, 512)
    del found["fc.bias"], published["fc.weight"], published["fc.bias"]
    assert_same_weights(found, published, tolerance=0)
    shutil.rmtree(shell.folder / "torch")
    assert shell.resume(run, "trainer.epochs=2").checkpoint()["preprocessing"] == preprocessing


def test_pretrained_timm_weights_bring_their_own_preprocessing(shell):
    timm = pytest.importorskip("timm")

    published = timm.create_model("test_resnet", num_classes=3).eval()
    published.pretrained_cfg |= {
        "mean": (0.1, 0.2, 0.3),
        "crop_pct": 0.8,
        "input_size": (3, 32, 32),
        "num_classes": 3,
    }
    (hub := shell.folder / "hub").mkdir()
    timm.models._hub.save_for_hf(published, hub, safe_serialization=False)
    model = models.timm(f"local-dir:{hub}", num_classes=3, pretrained=True).eval()
    assert_same_weights(model.state_dict(), published.state_dict(), tolerance=0)
    photo = Image.open(kit.write_photos(shell.folder / "photos", size=(70, 50)) / "red/red_0_0.png")
    theirs = timm.data.create_transform(**timm.data.resolve_model_data_config(published))(photo)
    picture = torchvision.transforms.functional.pil_to_tensor(photo).permute(1, 2, 0)
    ours = model.preprocessing.normalise(model.preprocessing.fit([picture]))[0]
    assert (ours - theirs).abs().max() < 2.5 / 255 / min(model.preprocessing.std)


class Touching:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_other_trainers_checkpoints_load_and_run_no_code(tmp_path):
    state, marker = kit.PlainNet().state_dict(), tmp_path / "ran"
    settings = {"optimizer": partial(torch.optim.Adam, lr=0.1), "net": OmegaConf.create({"a": [1]})}
    files = {
        "timm": {
            "state_dict": state,
            "args": argparse.Namespace(lr=0.1, output=tmp_path),
            "metric": np.float64(1),
        },
        "torchvision": {"model": state, "args": argparse.Namespace(lr=0.1)},
        "Lightning": {
            "state_dict": {f"net.{key}": value for key, value in state.items()}
            | {"loss.weight": torch.ones(3)},
            "hyper_parameters": kit.AttributeDict(settings),
        },
        "a stranger's": {"model": state, "extra": Touching(marker)},
    }
    for name, content in files.items():
        torch.save(content, tmp_path / name)
        load_weights(model := kit.PlainNet(), load_any_weights(tmp_path / name)["model"], name)
        assert_same_weights(model.state_dict(), state, tolerance=0)
    torch.save({"model": state, "extra": kit.RunsCodeWhenUnpickled(marker)}, tmp_path / "system call")
    with pytest.raises(UserError, match="could run code"):
        load_any_weights(tmp_path / "system call")
    assert not marker.exists()
    twice = {f"{prefix}.{key}": value for key, value in state.items() for prefix in ("student", "teacher")}
    with pytest.raises(UserError, match="more than once"):
        load_weights(model, twice, "file")
    torch.save(model, tmp_path / "whole")
    with pytest.raises(UserError, match="holds no state dict"):
        load_any_weights(tmp_path / "whole")


@pytest.mark.slow
@pytest.mark.floors
@pytest.mark.parametrize("model", ["model.name=resnet18", "model=resnet18"])
def test_a_file_beside_pretrained_needs_no_network_and_keeps_the_models_preprocessing(shell, model):
    pytest.importorskip("timm")
    state = torchvision.models.resnet18().state_dict()
    safetensors.torch.save_file(state, shell.folder / "model.safetensors")
    for file in kit.write_photos(shell.folder / "grey", per_class=2).rglob("*.png"):
        Image.open(file).convert("L").save(file)
    job = [
        *QUIET,
        "experiment=finetune",
        model,
        "dataset.root=grey",
        "weights=model.safetensors",
        "backend.nproc=1",
    ]
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(shell.folder), "TORCH_HOME": str(shell.folder)}
    run = shell.train(*job, *STANDING_STILL, env=offline)
    assert (run.result["preprocessing"]["size"], run.result["preprocessing"]["mean"]) == (
        224,
        [0.485, 0.456, 0.406],
    )
    assert torch.equal(run.weights()["conv1.weight"], state["conv1.weight"]) and not run.warnings
    output = shell.run("prepare", *job, "model.pretrained=false", env=offline).output
    assert "size and normalisation come from the data" in output


@pytest.mark.parametrize("mode, share", [("center", 0.8), ("squash", 0.8), ("border", 0.8), ("squash", 1.15)])
def test_timms_crop_mode_is_honoured(mode, share):
    timm = pytest.importorskip("timm")
    overlay = {"crop_mode": mode, "crop_pct": share, "input_size": (3, 32, 32), "mean": (0.2, 0.4, 0.6)}
    model = models.timm("test_resnet", pretrained=True, has_weights=True, pretrained_cfg_overlay=overlay)
    pixels = np.random.default_rng(0).integers(0, 256, (6, 12, 3), np.uint8)
    photo = Image.fromarray(pixels).resize((160, 80))
    theirs = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(photo)
    ours = model.preprocessing.normalise(model.preprocessing.fit([torch.from_numpy(np.array(photo))]))[0]
    assert (ours - theirs).abs().max() < 2.5 / 255 / min(model.preprocessing.std)


@pytest.mark.parametrize("name", ["deit_tiny_distilled_patch16_224", "levit_128s"])
def test_both_heads_of_a_distilled_model_are_replaced(name):
    pytest.importorskip("timm")
    state, model = models.timm(name).state_dict(), models.timm(name, num_classes=3, freeze=True)
    load_weights(model, state, "file")
    renewed = [key for key, value in model.state_dict().items() if not torch.equal(value, state[key])]
    trained = [key for key, parameter in model.named_parameters() if parameter.requires_grad]
    assert len(renewed) == 4 and {key.partition(".")[0] for key in renewed + trained} == {"head", "head_dist"}


def test_further_keys_reach_timm():
    pytest.importorskip("timm")
    section = {"_target_": "ddp_suite.models.timm", "name": "test_vit"}
    model = ModelBuilder.of(section | {"drop_path_rate": 0.1})(3, 3, (32, 48), False)
    assert model.blocks[-1].drop_path1.drop_prob == pytest.approx(0.1)
    assert model(torch.zeros(1, 3, 32, 48)).shape == (1, 3)
    with pytest.raises(UserError, match=r"no setting model\.drop_pth_rate .* drop_path_rate"):
        ModelBuilder.of(section | {"drop_pth_rate": 0.1})(3, 3, None, False)


def test_a_vits_file_loads_at_another_size_as_timms_own_download_does(tmp_path):
    timm = pytest.importorskip("timm")
    safetensors.torch.save_file(
        state := timm.create_model("test_vit").state_dict(), tmp_path / "vit.safetensors"
    )
    overlay = {"file": str(tmp_path / "vit.safetensors")}
    theirs = timm.create_model(
        "test_vit", pretrained=True, pretrained_cfg_overlay=overlay, img_size=(32, 64), in_chans=5
    )
    load_weights(model := models.timm("test_vit", image_shape=(32, 64), in_channels=5), state, "the file")
    assert_same_weights(model.state_dict(), theirs.state_dict())


def test_only_a_pretraining_heads_extra_keys_are_dropped(caplog, monkeypatch):
    monkeypatch.setattr("ddp_suite.runs.logs.log.propagate", True)
    caplog.set_level("INFO", "ddp_suite")
    model = models.resnet(depth=18, num_classes=3)
    body = {key: value + 1 for key, value in model.state_dict().items() if not key.startswith("fc.")}
    extra = dict.fromkeys(["mask_token", "decoder_embed.weight", "fc.0.weight"], torch.zeros(2))
    load_weights(model, body | extra, "the file")
    assert (
        torch.equal(model.conv1.weight, body["conv1.weight"]) and "mask_token, decoder_embed" in caplog.text
    )
    for state in (models.resnet(depth=34).state_dict(), body | {"layer5.weight": torch.zeros(2)}):
        with pytest.raises(UserError, match="not in the model: layer"):
            load_weights(model, state, "the file")


@pytest.mark.parametrize(
    ("name", "hint"),
    [("resnet18.a1_in1", "resnet18.a1_in1k"), ("resnet_18", "resnet18"), ("dinov2", "patch14_dinov2")],
)
def test_a_mistyped_name_gets_the_nearest(name, hint):
    pytest.importorskip("timm")
    with pytest.raises(UserError, match=hint):
        models.pretrained(name)


class Remembers(kit.PlainNet):
    """As LeViT does its attention biases."""

    kept = None

    def train(self, mode=True):
        self.kept = None if mode else self.kept
        return super().train(mode)

    def forward(self, images):
        if not self.training and self.kept is None:
            self.kept = self[-1].bias.detach() * 50
        return super().forward(images) + (self[-1].bias * 50 if self.training else self.kept)


def test_a_model_that_remembers_in_evaluation_mode_is_scored_on_its_latest_weights(fit):
    run = fit(Remembers())
    (model := Remembers().eval()).load_state_dict(run.weights())
    val = kit.patterns().val
    loss = torch.nn.functional.cross_entropy(model(kit.normalised(val.pixels)), torch.from_numpy(val.labels))
    assert run.result["history"]["val_loss"][-1] == pytest.approx(loss.item(), rel=1e-4)
