"""`model=transformers` and `adapt=lora`, on tiny models that transformers has saved."""

import copy
import csv
import json
import shutil
from pathlib import Path

import kit
import mlflow
import numpy as np
import pandas
import pytest
import safetensors.torch
import torch
from harness import QUIET
from PIL import Image

from ddp_suite import UserError, models
from ddp_suite.models.heads import trial_features
from ddp_suite.models.imagenet_classes import class_namings
from ddp_suite.models.outputs import logits_of
from ddp_suite.models.weights import load_weights
from ddp_suite.training import Full, Lora
from ddp_suite.training.optimizers import layers_above

transformers = pytest.importorskip("transformers")
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
MOBILE = {"hidden_sizes": [8, 8, 8], "neck_hidden_sizes": [8] * 7, "image_size": 32}
CROP = {"size": {"shortest_edge": 36}, "crop_size": 32}
KINDS = {
    "squashed": ("vit", "ViTImageProcessor", {"size": 16, "image_mean": [0.1, 0.2, 0.3]}, {}),
    "cropped": ("dinov2", "BitImageProcessor", CROP, {}),
    "by crop_pct": ("resnet", "ConvNextImageProcessor", {"size": 32, "crop_pct": 0.8}, RESNET),
    "blue first": ("mobilevit", "MobileViTImageProcessor", CROP, MOBILE),
}


@pytest.mark.parametrize("name", KINDS)
def test_a_photo_gives_transformers_own_logits(tmp_path, name):
    kind, processor, preparing, config = KINDS[name]
    theirs = kit.write_transformer(tmp_path, kind, processor, preparing, id2label={0: "a", 1: "b"}, **config)
    photo = Image.open(next(kit.write_pictures(tmp_path, 1, size=64).rglob("*.png")))
    expected = transformers.AutoImageProcessor.from_pretrained(tmp_path)(
        photo, return_tensors="pt"
    ).pixel_values
    model = models.pretrained(str(tmp_path)).eval()
    preprocessing = model.preprocessing
    images = preprocessing.normalise(preprocessing.fit([torch.from_numpy(np.array(photo))]))
    in_their_order = images.flip(1) if name == "blue first" else images
    assert (in_their_order - expected).abs().max() < 2.5 / 255 / min(preprocessing.std)
    torch.testing.assert_close(model(images).logits, theirs(in_their_order).logits, rtol=1e-4, atol=0)
    assert class_namings(model, 2) == [["a", "b"]]


@pytest.mark.parametrize("kind", ["vit", "vit_mae"])
def test_a_backbone_gets_a_head_takes_any_size_and_is_built_again_without_its_folder(tmp_path, kind):
    theirs = kit.write_transformer(tmp_path / "model", kind, headless=True)
    with pytest.raises(UserError, match="has no head"):
        models.transformers(str(tmp_path / "model"))
    model = models.transformers(str(tmp_path / "model"), num_classes=5, freeze=True).eval()
    assert [name for name, own in model.named_parameters() if own.requires_grad] == [
        "classifier.weight",
        "classifier.bias",
    ]
    assert any(torch.equal(own, theirs.embeddings.cls_token) for own in model.parameters())
    images = torch.randn(2, 3, 24, 24)
    assert trial_features(model, images, 5).shape == (2, 16)
    shutil.rmtree(tmp_path / "model")
    again = models.pretrained(
        "model", num_classes=5, has_weights=True, stored_architecture=model.origin.architecture
    )
    load_weights(again.eval(), model.state_dict(), "the checkpoint", may_renew_head=False)
    assert torch.equal(logits_of(again(images), 5), logits_of(model(images), 5))


def test_the_hubs_file_loads_as_weights_though_transformers_has_renamed_them(tmp_path):
    kit.write_transformer(tmp_path, "dinov2", headless=True)
    model = models.transformers(str(tmp_path), num_classes=3, has_weights=True)
    assert not load_weights(model, safetensors.torch.load_file(tmp_path / "model.safetensors"), "the file")
    expected = models.transformers(str(tmp_path), num_classes=3).dinov2.state_dict()
    torch.testing.assert_close(model.dinov2.state_dict(), expected)
    shallow = models.transformers(str(tmp_path), num_classes=3, has_weights=True, num_hidden_layers=1)
    with pytest.raises(UserError, match="not in the model"):
        load_weights(shallow, safetensors.torch.load_file(tmp_path / "model.safetensors"), "the file")


TOWER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
SIGHT = TOWER | {"image_size": 16, "patch_size": 4}


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_a_model_of_images_and_text_is_probed_on_its_own_pooled_output(tmp_path, kind):
    theirs = kit.write_transformer(tmp_path, kind, headless=True, text_config=TOWER, vision_config=SIGHT)
    model = models.transformers(str(tmp_path), num_classes=3).eval()
    images = torch.randn(2, 3, 24, 24)
    expected = theirs.vision_model(images, interpolate_pos_encoding=True).pooler_output
    torch.testing.assert_close(trial_features(model, images, 3), expected)


def test_both_heads_of_a_distilled_model_are_new_and_probed(tmp_path):
    kit.write_transformer(tmp_path, "deit", architectures=["DeiTForImageClassificationWithTeacher"], **SIGHT)
    model = models.transformers(str(tmp_path), num_classes=3, freeze=True)
    assert Full().trainable_count(model) == 2 * 3 * 17
    assert trial_features(model, torch.randn(2, 3, 16, 16), 3).shape == (2, 32)


def test_a_stored_architecture_cannot_name_code_to_download():
    def built(config):
        stored = json.dumps({"config": config, "is_bgr": False})
        return models.transformers("x", num_classes=2, has_weights=True, stored_architecture=stored)

    model = built(SIGHT | {"model_type": "vit", "attn_implementation": "nobody/nothing"})
    assert model.config._attn_implementation == "sdpa"
    with pytest.raises(UserError, match="wraps one of timm's"):
        built({"model_type": "llava", "vision_config": {"model_type": "timm_wrapper", "num_channels": 3}})


def test_lora_reaches_attention_that_reads_its_layers_weight():
    model = models.timm("beit_base_patch16_224", image_size=32, num_classes=2, depth=1, embed_dim=24)
    Lora(targets=["*.qkv"]).prepare(model)
    torch.nn.init.normal_(model.head.weight)
    model(torch.randn(2, 3, 32, 32)).square().sum().backward()
    assert model.blocks[0].attn.qkv.lora_B["default"].weight.grad.any()


def test_layer_decay_counts_blocks_and_the_rate_goes_by_the_weights_size(tmp_path):
    kit.write_transformer(tmp_path, "dinov2", num_hidden_layers=3)
    model = models.transformers(str(tmp_path), num_classes=3)
    depths = layers_above(model)
    blocks = [{depth for name, depth in depths.items() if f"layer.{number}." in name} for number in range(3)]
    assert (depths["dinov2.embeddings.cls_token"], blocks, depths["classifier.bias"]) == (
        4,
        [{3}, {2}, {1}],
        0,
    )
    assert (Full().adam_rate(model, True), Full().adam_rate(model, False)) == (3e-4, 1e-3)  # 0.2 over 750


def test_slips_are_named(tmp_path, monkeypatch):
    kit.write_transformer(tmp_path / "vit")
    with pytest.raises(UserError, match="Did you mean hidden_dropout_prob"):
        models.transformers(str(tmp_path / "vit"), num_classes=2, hidden_dropout=0.1)
    with pytest.raises(UserError, match="do not fit"):
        models.transformers(str(tmp_path / "vit"), num_classes=2, num_hidden_layers=3)
    transformers.BertConfig().save_pretrained(tmp_path / "bert")
    with pytest.raises(UserError, match="no image classifier"):
        models.transformers(str(tmp_path / "bert"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="Did you mean facebook/dinov2-small"):
        models.pretrained("facebook/dinov2-smal")
    with pytest.raises(UserError, match="Use adapt=full"):
        Lora().prepare(models.resnet(depth=18))
    with pytest.raises(UserError, match="matches no linear layer"):
        Lora(targets=["*.query"]).prepare(models.timm("test_vit"))


def test_merged_weights_give_the_logits_of_pefts_layers():
    model = models.timm("test_vit", num_classes=3, image_size=32).eval()
    before = copy.deepcopy(model.state_dict())
    (lora := Lora(rank=2, alpha=6, targets=["*.qkv"])).prepare(model)
    assert lora.trainable_count(model) == 6 * 2 * (64 + 192) + 3 * 65
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    plain = lora.plain(copy.deepcopy(model))
    plain.load_state_dict(merged := lora.merged(model.state_dict()))
    images = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(plain(images), model.eval()(images), rtol=1e-4, atol=1e-5)
    changed = [key for key in before if not torch.equal(before[key], merged[key])]
    assert changed == [f"blocks.{number}.attn.qkv.weight" for number in range(6)]


@pytest.mark.slow
def test_lora_resumes_to_the_same_bits_and_is_served_when_the_models_folder_is_gone(shell):
    kit.write_transformer(shell.folder / "backbone", "dinov2", headless=True, hidden_dropout_prob=0.1)
    kit.write_pictures(shell.folder / "photos", 12)
    job = [*QUIET, "experiment=finetune", "model=transformers", "model.name=backbone", "dataset.root=photos"]
    job += ["adapt=lora", "sync=exact", "sync.shards=2", "trainer.batch_size=12", "trainer.epochs=2"]
    job += ["callbacks=ema", "optimizer.layer_decay=0.8", "callbacks.checkpoints.not_before_epoch=2"]
    whole = shell.train(*job, "backend.nproc=1", "backend.precision=fp32", into="whole")
    cut = shell.train(*job, "backend.nproc=2", "backend.precision=fp32", "trainer.max_steps=2", into="cut")
    start = models.transformers(str(shell.folder / "backbone"), num_classes=3).state_dict()
    shutil.rmtree(shell.folder / "backbone")
    assert shell.resume(cut, "trainer.max_steps=null").bits() == whole.bits()
    best = whole.weights("best")
    changed = [key for key in start if not torch.equal(start[key], best[key])]
    assert best.keys() == start.keys() and len(changed) == 2 * 6 + 2

    assert "registered as flowers" in shell.run("upload", "whole", "mlflow.register_as=flowers").output
    said = list(csv.DictReader((whole.path / "predictions.csv").open()))
    table = pandas.DataFrame({"image": [Path(row["image"]).read_bytes() for row in said]})
    served = mlflow.pyfunc.load_model(str(whole.path / "classifier")).predict(table)
    assert list(served["label"]) == [row["label"] for row in said]
    assert list(served["confidence"]) == pytest.approx([float(row["confidence"]) for row in said], abs=1e-4)
