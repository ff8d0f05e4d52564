"""Image models of Hugging Face's transformers, by hub name or folder. No code of theirs is downloaded."""

import inspect
import json
import logging
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from ddp_suite.data.preprocessing import Preprocessing
from ddp_suite.errors import UserError, import_extra, nearest, some, suggest
from ddp_suite.models.heads import freeze_all_but_head, heads, keys_of

log = logging.getLogger(__name__)
_CLASSIFIER = "ForImageClassification"
_WELL_KNOWN = (
    *(f"facebook/dinov2-{size}" for size in ("small", "base", "large", "giant")),
    *(f"facebook/convnext-{size}-224" for size in ("tiny", "small", "base", "large")),
    *(f"google/vit-{size}-patch16-224" for size in ("base", "large")),
    *(f"microsoft/resnet-{depth}" for depth in (18, 34, 50, 101)),
    "microsoft/swin-tiny-patch4-window7-224",
    "openai/clip-vit-base-patch16",
)
_INTERPOLATIONS = {Image.Resampling.NEAREST: "nearest-exact", Image.Resampling.BILINEAR: "bilinear"}
_NO_CODE: dict[str, Any] = {"trust_remote_code": False}


@dataclass(frozen=True)
class Origin:
    """What a model of these carries as its attribute `origin`."""

    architecture: str
    """JSON from which it is built again, without the hub or its folder."""
    labels: list[str] | None
    """The names of its outputs, if its head is the published one."""


def origin_of(model: nn.Module) -> Origin | None:
    found = getattr(model, "origin", None)
    return found if isinstance(found, Origin) else None


def transformers(
    name: str,
    *,
    num_classes: int | None = None,
    in_channels: int = 3,
    pretrained: bool = True,
    freeze: bool = False,
    has_weights: bool = False,
    stored_architecture: str | None = None,
    **options: Any,
) -> nn.Module:
    """`options`, such as `drop_path_rate`, are set in the model's config."""
    library = _library()
    preprocessing = None
    if stored_architecture:
        stored = json.loads(stored_architecture)
        config = library.AutoConfig.for_model(**stored["config"])
        is_bgr = stored["is_bgr"]
    else:
        name = os.path.expanduser(name)  # noqa: PTH111  # A Path would respell a hub name.
        with _fetching(name):
            config = library.AutoConfig.from_pretrained(name, **_NO_CODE)
        config = _without_text_tower(config)
        _refuse_other_kinds(config, name)
        with _fetching(name):
            processor = library.AutoImageProcessor.from_pretrained(name, **_NO_CODE)
        preprocessing, is_bgr = _preprocessing(processor)
    _set_options(config, options, name)
    _refuse_other_kinds(config, name)
    config._attn_implementation = config._experts_implementation = None  # They could name code to download.
    labels = [config.id2label[number] for number in range(config.num_labels)]
    config.num_labels = num_classes or config.num_labels
    if pretrained and not has_weights:
        model, has_head = _published(config, name)
        if not (has_head or num_classes):
            raise UserError(f"{name} has no head, and so no classes. Train one with experiment=probe.")
    else:
        _vision_part(config).num_channels = in_channels
        model = _with_head(_auto_class(config).from_config(config, dtype=torch.float32, **_NO_CODE))
    model.register_forward_pre_hook(partial(_adapt_call, is_bgr), with_kwargs=True)
    plain = {key: value for key, value in config.to_dict().items() if key not in ("id2label", "label2id")}
    is_named = not num_classes and labels[:1] != ["LABEL_0"]
    model.origin = Origin(json.dumps({"config": plain, "is_bgr": is_bgr}), labels if is_named else None)
    if pretrained and preprocessing:
        model.preprocessing = preprocessing
    built: nn.Module = model.train()
    return freeze_all_but_head(built) if freeze else built


def _library() -> Any:
    os.environ.setdefault("USE_HUB_KERNELS", "0")  # Or its layers may download theirs.
    library = import_extra("transformers", "transformers")
    library.logging.set_verbosity_error()  # It would report each new head as missing weights.
    library.logging.disable_progress_bar()
    return library


@contextmanager
def _fetching(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub's client and each file format have errors of their own.
        cause = str(error).strip().partition("\n")[0].partition(". ")[0].removesuffix(".")
        remedy = "It needs config.json, preprocessor_config.json and the weights, as save_pretrained writes."
        if not Path(name).is_dir():
            known = {*_WELL_KNOWN, *_downloaded()}
            remedy = "" if name in known else nearest(name, known)
            remedy += " Offline, run `ddp-suite prepare` with the same overrides on a host with a network."
        raise UserError(f"Cannot get the model {name}: {cause}.\n{remedy.strip()}") from error


def _downloaded() -> list[str]:
    hub = import_extra("huggingface_hub", "transformers")
    with suppress(hub.errors.CacheNotFound):
        repositories = hub.scan_cache_dir().repos
        return [each.repo_id for each in repositories if each.repo_type == "model" and each.revisions]
    return []


def _vision_part(config: Any) -> Any:
    return getattr(config, "vision_config", None) or config


def _without_text_tower(config: Any) -> Any:
    """The classifier that transformers has for CLIP and its kin would discard their trained pooling."""
    is_classifier = any(_CLASSIFIER in name for name in config.architectures or ())
    return config if is_classifier else _vision_part(config)


def _refuse_other_kinds(config: Any, name: str) -> None:
    """Also one that wraps another library's model, which would then be built from its arguments."""
    if re.search(r'"model_type": "timm', json.dumps(config.to_dict(), default=str)):
        raise UserError(f"{name} wraps one of timm's models. Use model=timm with that one's name.")
    if not hasattr(_vision_part(config), "num_channels") or getattr(config, "backbone_config", None):
        raise UserError(f"{name} is a {config.model_type} model, which is no image classifier or backbone.")


def _set_options(config: Any, options: dict[str, Any], name: str) -> None:
    known = [key for key in config.to_dict() if not key.startswith("_")]
    if unknown := [key for key in options if key not in known]:
        hint = suggest(unknown[0], [*known, "name", "pretrained", "freeze"])
        raise UserError(f"There is no setting model.{unknown[0]} for {name}. {hint}")
    # A masked autoencoder would see a random quarter of each image.
    config.update(({"mask_ratio": 0.0} if "mask_ratio" in known else {}) | options)


def _auto_class(config: Any) -> Any:
    library = _library()
    has_classifier = type(config) in library.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
    return library.AutoModelForImageClassification if has_classifier else library.AutoModel


def _published(config: Any, name: str) -> tuple[Any, bool]:
    """And whether its head is the published one. Nothing else may be new."""
    with _fetching(name):
        loaded, report = _load(_auto_class(config), name, config, **_NO_CODE)
    model = _with_head(loaded)
    new = _not_loaded(report)
    head = set(keys_of(model, heads(model)))
    # A norm before the head, as BEiT's pooler has, starts as good as it can be.
    lacking = [
        key
        for key, value in loaded.named_parameters()
        if key in new - head and value.dim() > 1 and not key.endswith("mask_token")
    ]
    if lacking:
        raise UserError(
            f"The weights of {name} do not fit its config, or your model keys: {some(lacking, 3)}."
        )
    return model, model is loaded and not new & head


def _load(kind: Any, name: str | None, config: Any, **more: Any) -> tuple[Any, dict[str, Any]]:
    model, report = kind.from_pretrained(
        name,
        config=config,
        dtype=torch.float32,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
        **more,
    )
    return model, report


def _not_loaded(report: dict[str, Any]) -> set[str]:
    return {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}


def in_own_names(model: Any, state: Mapping[str, Tensor], origin: str) -> dict[str, Tensor]:
    """transformers renames weights as it loads them, since files keep the names of earlier versions."""
    is_pooled = isinstance(model, _PooledClassifier)
    inner = model.backbone if is_pooled else model
    prefix = "backbone." if is_pooled else ""
    head = {key: state[key] for key in keys_of(model, heads(model)) if key in state}
    rest = {key.removeprefix(prefix): value for key, value in state.items() if key not in head}
    with torch.random.fork_rng([]):
        loaded, report = _load(type(inner), None, inner.config, state_dict=rest)
    new = _not_loaded(report)
    kinds = {re.sub(r"\d+", "", key) for key in loaded.state_dict()}
    unused = sorted(report["unexpected_keys"])
    if deeper := [key for key in unused if any(kind.endswith(re.sub(r"\d+", "", key)) for kind in kinds)]:
        raise UserError(
            f"The weights in {origin} do not fit this model (not in the model: {some(deeper, 3)})."
        )
    if unused:
        log.info("Not loaded from %s, since the classifier has no such part: %s.", origin, some(unused, 3))
    return {prefix + key: value for key, value in loaded.state_dict().items() if key not in new} | head


def _with_head(model: Any) -> Any:
    return model if _CLASSIFIER in type(model).__name__ else _PooledClassifier(model)


class _PooledClassifier(nn.Module):
    """For a backbone that transformers has no classifier for: a head on its pooled output or mean token."""

    def __init__(self, backbone: Any) -> None:
        super().__init__()
        config = backbone.config
        self.backbone = backbone
        width = getattr(config, "hidden_size", None) or config.hidden_sizes[-1]
        self.classifier = nn.Linear(width, config.num_labels)

    def forward(self, images: Tensor, **options: Any) -> Tensor:
        output = self.backbone(images, **options)
        pooled = getattr(output, "pooler_output", None)
        features = output.last_hidden_state.mean(dim=1) if pooled is None else pooled.flatten(1)
        logits: Tensor = self.classifier(features)
        return logits


def _adapt_call(
    is_bgr: bool, model: Any, arguments: tuple[Tensor, ...], keywords: dict[str, Any]
) -> tuple[tuple[Tensor, ...], dict[str, Any]]:
    """So that it takes RGB images of any size."""
    inner = model.backbone if isinstance(model, _PooledClassifier) else model
    if any(
        "interpolate_pos_encoding" in inspect.signature(each.forward).parameters
        for each in (inner, *inner.children())
    ):
        keywords = {"interpolate_pos_encoding": True} | keywords
    # A masked autoencoder would shuffle its patches by chance.
    if "noise" in inspect.signature(inner.forward).parameters:
        count, _, height, width = arguments[0].shape
        patches = (height // inner.config.patch_size) * (width // inner.config.patch_size)
        keywords = {"noise": torch.arange(patches, device=arguments[0].device).expand(count, -1)} | keywords
    return ((arguments[0].flip(1),) if is_bgr else arguments), keywords


def _preprocessing(processor: Any) -> tuple[Preprocessing, bool]:
    """And whether the model takes blue first. Values are measured, since each processor has its own keys."""
    black, white, red = (
        processor(Image.new("RGB", (64, 64), colour), return_tensors="pt")["pixel_values"][0].double()
        for colour in ("black", "white", "red")
    )
    if black.dim() != 3:
        raise UserError(f"{type(processor).__name__} does not give images as channels x height x width.")
    channels, height, width = black.shape
    black, white, red = (image[:, height // 2, width // 2] for image in (black, white, red))
    is_bgr = channels == 3 and bool(red[0] == black[0])
    std = 1 / (white - black)
    mean = -black * std
    order = slice(None, None, -1 if is_bgr else 1)
    stated = processor.to_dict()
    size = stated.get("size") or {}
    scaled = size.get("shortest_edge") or size.get("height") or height
    is_convnexts = (
        "crop_pct" in stated and "shortest_edge" in size
    )  # It crops below 384 px, and else squashes.
    squashes = height >= 384 if is_convnexts else "height" in size
    return Preprocessing(
        height,
        tuple(mean.round(decimals=6).tolist()[order]),
        tuple(std.round(decimals=6).tolist()[order]),
        (stated["crop_pct"] or 1) if is_convnexts and not squashes else min(1, height / scaled),
        _INTERPOLATIONS.get(stated.get("resample"), "bicubic"),
        width=width,
        fitting="squash" if squashes else None,
    ), is_bgr
