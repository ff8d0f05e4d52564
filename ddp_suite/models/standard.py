"""torchvision's ResNet, ResNeXt and VGG with their state-dict keys, and any timm model.

With `has_weights`, they will come from a file: `pretrained` then brings only their preprocessing.
"""

import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, Literal

from torch import Tensor, nn
from torchvision import models as vision
from torchvision.models.resnet import BasicBlock, Bottleneck

from ddp_suite.data.preprocessing import Fitting, Preprocessing
from ddp_suite.errors import UserError, import_extra, nearest, some, suggest
from ddp_suite.models.heads import freeze_all_but_head
from ddp_suite.models.huggingface import transformers
from ddp_suite.models.small import require_size
from ddp_suite.models.weights import load_weights

_CROP_MODES: dict[str, Fitting] = {"squash": "squash", "border": "pad"}
_RESNET_STAGES = {18: [2, 2, 2, 2], 34: [3, 4, 6, 3], 50: [3, 4, 6, 3], 101: [3, 4, 23, 3]}


def resnet(
    *,
    num_classes: int = 1000,
    in_channels: int = 3,
    depth: Literal[18, 34, 50, 101] = 50,
    resnext: bool = False,
    stem: Literal["imagenet", "small"] = "imagenet",
    skip: bool = True,
    zero_init_residual: bool = True,
    pretrained: bool = False,
    freeze: bool = False,
    has_weights: bool = False,
) -> nn.Module:
    """`stem="small"` is a 3x3 convolution with no stride or pooling. ResNeXt is 32x4d."""
    if resnext and depth < 50:
        raise UserError("ResNeXt has depth 50 or 101.")
    residual, plain = (BasicBlock, _PlainBasicBlock) if depth < 50 else (Bottleneck, _PlainBottleneck)
    model = vision.ResNet(
        residual if skip else plain,
        _RESNET_STAGES[depth],
        num_classes,
        zero_init_residual=zero_init_residual and skip,  # With no skip, a zeroed block passes nothing.
        groups=32 if resnext else 1,
        width_per_group=4 if resnext else 64,
    )
    if stem == "small":
        model.conv1 = _first_convolution(in_channels, 3, stride=1)
        model.maxpool = nn.Identity()
    elif in_channels != 3 and (has_weights or not pretrained):
        model.conv1 = _first_convolution(in_channels, 7, stride=2)
    if pretrained:
        name = f"resnext{depth}_32x4d" if resnext else f"resnet{depth}"
        _load_torchvision_weights(
            model, name, is_standard=stem == "imagenet" and skip, has_weights=has_weights
        )
    return freeze_all_but_head(model) if freeze else model


def _first_convolution(channels: int, kernel: int, stride: int) -> nn.Conv2d:
    convolution = nn.Conv2d(channels, 64, kernel, stride, padding=kernel // 2, bias=False)
    nn.init.kaiming_normal_(convolution.weight, mode="fan_out", nonlinearity="relu")
    return convolution


class _WithoutSkip(nn.Module):
    """A block with no addition, and so no projection shortcut."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.downsample = None

    def forward(self, maps: Tensor) -> Tensor:
        for number in (number for number in (1, 2, 3) if hasattr(self, f"conv{number}")):
            maps = getattr(self, f"bn{number}")(getattr(self, f"conv{number}")(maps)).relu()
        return maps


class _PlainBasicBlock(_WithoutSkip, BasicBlock):  # type: ignore[misc]
    pass


class _PlainBottleneck(_WithoutSkip, Bottleneck):  # type: ignore[misc]
    pass


def vgg(
    *,
    num_classes: int = 1000,
    in_channels: int = 3,
    image_size: int | None = 224,
    depth: Literal[11, 13, 16, 19] = 16,
    norm: bool = True,
    head: Literal["imagenet", "small"] = "imagenet",
    pretrained: bool = False,
    freeze: bool = False,
    has_weights: bool = False,
) -> nn.Module:
    """`head="small"` is one linear layer, in place of the standard head's 120 million parameters."""
    name = f"vgg{depth}{'_bn' if norm else ''}"
    size = image_size or 224
    require_size(size, 16, "VGG")
    if head == "small":
        stages = vision.vgg.cfgs[{11: "A", 13: "B", 16: "D", 19: "E"}[depth]]
        model = _SmallHeadVgg(vision.vgg.make_layers(stages, batch_norm=norm), num_classes)
    else:
        model = vision.get_model(name, num_classes=num_classes)
    if size < 32:
        model.features[-1] = nn.Identity()  # The fifth pooling would leave nothing.
    if in_channels != 3 and (has_weights or not pretrained):
        model.features[0] = nn.Conv2d(in_channels, 64, 3, padding=1)
        _initialise_like_vgg(model.features[0])
    if pretrained:
        _load_torchvision_weights(model, name, is_standard=head == "imagenet", has_weights=has_weights)
    return freeze_all_but_head(model) if freeze else model


def _initialise_like_vgg(module: nn.Module) -> None:
    if isinstance(module, nn.Conv2d) and module.bias is not None:
        nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
        nn.init.zeros_(module.bias)


class _SmallHeadVgg(nn.Module):
    def __init__(self, features: nn.Sequential, num_classes: int) -> None:
        super().__init__()
        self.features = features.apply(_initialise_like_vgg)
        self.classifier = nn.Linear(512, num_classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.classifier(self.features(images).mean(dim=(2, 3)))  # type: ignore[no-any-return]


@contextmanager
def _downloading(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # Each hub client has errors of its own.
        raise UserError(
            f"Cannot get the pretrained {name}: {error}\nRun `ddp-suite prepare` with the same overrides "
            "on a host with a network, or give a file as weights=FILE."
        ) from error


def _load_torchvision_weights(model: Any, name: str, is_standard: bool, has_weights: bool) -> None:
    if has_weights and not (is_standard and name in vision.list_models()):
        return
    if not is_standard:
        raise UserError(f"The pretrained {name} fits only the standard stem, skips and head.")
    if name not in vision.list_models():
        raise UserError(f"torchvision has no weights for {name}. Use model=timm model.name={name}.")
    weights = vision.get_model_weights(name).DEFAULT
    if not has_weights:
        with _downloading(name):
            state = weights.get_state_dict(check_hash=True, weights_only=True)
        load_weights(model, state, name)
    transform = weights.transforms()
    size = transform.crop_size[0]
    crop_fraction = transform.crop_size[0] / transform.resize_size[0]
    model.preprocessing = Preprocessing(
        size, tuple(transform.mean), tuple(transform.std), crop_fraction, transform.interpolation.value
    )


def timm(
    name: str,
    *,
    num_classes: int | None = 1000,
    in_channels: int = 3,
    image_size: int | None = None,
    pretrained: bool = False,
    freeze: bool = False,
    has_weights: bool = False,
    image_shape: tuple[int, int] | None = None,
    **options: Any,
) -> nn.Module:
    """`options`, such as `drop_path_rate`, go to timm's `create_model`."""
    library = import_extra("timm", "timm")
    downloads = pretrained and not has_weights
    if "checkpoint_path" in options:
        raise UserError("Give a file of weights as weights=FILE, not as model.checkpoint_path.")
    ours: dict[str, Any] = {"num_classes": num_classes, "in_chans": 3 if downloads else in_channels}
    if ":" not in name:
        _refuse_unknown_name(library, name, downloads)
        known = library.models.get_pretrained_cfg(name.partition(".")[0])
        if (image_shape or image_size) and known and known.fixed_input_size:
            ours["img_size"] = image_shape if image_shape and len(set(image_shape)) > 1 else image_size
    with _downloading(name) if downloads else nullcontext():
        try:
            model = library.create_model(name, pretrained=downloads, **ours | options)
        except TypeError as error:
            if not (unknown := [key for key in options if repr(key) in str(error)]):
                raise
            known_keys = [*inspect.signature(timm).parameters, "drop_rate", "drop_path_rate"]
            raise UserError(
                f"There is no setting model.{unknown[0]} for {name}. {suggest(unknown[0], known_keys)}"
            ) from error
    if pretrained:
        transform = library.data.resolve_model_data_config(model)
        model.preprocessing = Preprocessing(
            transform["input_size"][1],
            tuple(transform["mean"]),
            tuple(transform["std"]),
            transform["crop_pct"],
            transform["interpolation"],
            width=transform["input_size"][2],
            fitting=_CROP_MODES.get(transform["crop_mode"]),
        )
    return freeze_all_but_head(model) if freeze else model


def _refuse_unknown_name(library: Any, name: str, downloads: bool) -> None:
    with suppress(RuntimeError):  # Its tag is unknown.
        if library.is_model(name):
            found = library.models.get_pretrained_cfg(name)
            if not downloads or (found and found.has_weights):
                return
    if "/" in name:
        raise UserError(f"timm has no model {name}. For one of transformers, add model=transformers.")
    known = library.list_pretrained() if "." in name else library.list_models()
    known = [each for each in known if not downloads or "." in each or library.is_model_pretrained(each)]
    kind = "pretrained model" if library.is_model(name) else "model"
    with_its_words = [each for each in known if all(word in each for word in re.findall(r"[^\W_]+", name))]
    hint = nearest(name, known) or (f"It has {some(with_its_words)}." if with_its_words else "")
    raise UserError(f"timm has no {kind} {name}. {hint or 'timm.list_pretrained() lists them.'}")


def pretrained(
    name: str,
    *,
    num_classes: int | None = None,
    in_channels: int = 3,
    image_size: int | None = None,
    image_shape: tuple[int, int] | None = None,
    pretrained: bool = True,
    freeze: bool = False,
    has_weights: bool = False,
    stored_architecture: str | None = None,
    **options: Any,
) -> nn.Module:
    """A folder or a name like OWNER/MODEL is transformers', and any other timm's. So one sweep has both."""
    options |= {"num_classes": num_classes, "in_channels": in_channels, "has_weights": has_weights}
    options |= {"pretrained": pretrained, "freeze": freeze}
    is_folder = Path(name, "preprocessor_config.json").expanduser().exists()
    if stored_architecture or is_folder or ("/" in name and ":" not in name and not name.startswith("timm/")):
        return transformers(name, stored_architecture=stored_architecture, **options)
    return timm(name.removeprefix("timm/"), image_size=image_size, image_shape=image_shape, **options)
