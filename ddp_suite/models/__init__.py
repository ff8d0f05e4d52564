"""Model builders. Each is given those of `num_classes`, `in_channels` and `image_size` that it names.

A pretrained model carries its weights' own `Preprocessing` as the attribute `preprocessing`.
"""

from ddp_suite.models.huggingface import transformers
from ddp_suite.models.quick import quick_cnn
from ddp_suite.models.small import mnist_cnn, resnet9, small_cnn
from ddp_suite.models.standard import pretrained, resnet, timm, vgg
from ddp_suite.models.t2t import t2t_vit

__all__ = [
    "mnist_cnn",
    "pretrained",
    "quick_cnn",
    "resnet",
    "resnet9",
    "small_cnn",
    "t2t_vit",
    "timm",
    "transformers",
    "vgg",
]
