"""From the `model` section, or from a checkpoint, to a model."""

import inspect
from dataclasses import replace

from torch import nn

from ddp_suite.errors import UserError
from ddp_suite.jobs.building.checking import Target
from ddp_suite.jobs.building.targets import find_target
from ddp_suite.models.trial import try_model
from ddp_suite.models.weights import load_weights
from ddp_suite.runs.config import Config
from ddp_suite.training.checkpoint import Checkpoint, stored_preprocessing


def model_target(section: Config) -> Target:
    return find_target("model", section, offered=("num_classes", "in_channels", "image_size"))


def build_model(target: Target, class_count: int, channels: int, image_size: int | None) -> nn.Module:
    if any(p.kind is p.VAR_KEYWORD for p in inspect.signature(target.function).parameters.values()):
        target = replace(target, arguments=target.arguments | {"num_classes": class_count})  # torchvision's.
    model = target(num_classes=class_count, in_channels=channels, image_size=image_size)
    if not isinstance(model, nn.Module):
        raise UserError(f"model._target_ must return a torch.nn.Module, not {type(model).__name__}.")
    return model


def without_pretraining(target: Target) -> Target:
    """For a model whose weights come from a file: nothing needs downloading."""
    is_pretrained = target.arguments.get("pretrained")
    return replace(target, arguments=target.arguments | {"pretrained": False}) if is_pretrained else target


def trained_model(config: Config, checkpoint: Checkpoint) -> nn.Module:
    """The config's model with the checkpoint's weights, which must fit it whole."""
    target, preprocessing = (
        without_pretraining(model_target(config["model"])),
        stored_preprocessing(checkpoint),
    )
    model = build_model(target, len(checkpoint["classes"]), preprocessing.channels, preprocessing.size)
    load_weights(model, checkpoint["model"], config["checkpoint"], may_renew_head=False)
    try_model(model, preprocessing, len(checkpoint["classes"]))
    return model.eval()
