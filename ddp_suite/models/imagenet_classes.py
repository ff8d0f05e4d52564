"""What the outputs of a published model are called."""

from importlib.util import find_spec
from typing import Any

from torch import nn
from torchvision.models import ResNet18_Weights

from ddp_suite.models.huggingface import origin_of


def class_namings(model: nn.Module, count: int) -> list[list[str]]:
    """For people first, and then as ImageNet's folders are named, where timm is there to say."""
    stated: dict[str, Any] = getattr(model, "pretrained_cfg", {})
    if isinstance(names := stated.get("label_names"), list) and len(names) == count:
        return [list(map(str, names))]
    namings = [list(ResNet18_Weights.DEFAULT.meta["categories"])] if count == 1000 else []
    if (origin := origin_of(model)) and origin.labels:
        namings.insert(0, origin.labels)
    if find_spec("timm"):
        from timm.data import ImageNetInfo, infer_imagenet_subset  # type: ignore[attr-defined]

        if subset := infer_imagenet_subset({"num_classes": count}):
            info: Any = ImageNetInfo(subset)
            wnids = list(info.label_names())
            namings = [*(namings or [list(map(info.label_name_to_description, wnids))]), wnids]
    return namings
