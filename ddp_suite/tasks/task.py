"""What the loop asks of a task."""

import re
from collections.abc import Callable, Mapping
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from ddp_suite.data.loader import Batch
from ddp_suite.errors import UserError
from ddp_suite.models.outputs import logits_of
from ddp_suite.tasks.loss import CrossEntropy
from ddp_suite.tasks.metrics import Metric

Loss = Callable[[Tensor, Tensor], Tensor]


class Task(nn.Module):
    """Its parameters, and its loss's, are trained, synced and saved beside the model's.

    The model alone gives the logits that are scored, so that it can be exported without its task.
    """

    main_metric = "loss"
    """The one that the console, the curves and the report show unless told otherwise."""
    training_metrics: tuple[str, ...] = ("loss",)
    """Those of `training_step`'s values that a monitor can name."""
    is_multilabel = False
    """Whether its targets are rows of 0 and 1, and not class numbers."""
    confidence_temperature = 1.0
    """The logits are divided by it for a confidence, and for nothing else."""
    _is_set_up = False

    def setup(self, classes: list[str], loss: Loss, metrics: Mapping[str, Metric], images: int) -> None:
        """Called before any other method. `images` is the size of the largest split that is scored."""
        taken = [name for name in ("loss", "metrics", "images") if hasattr(self, name)]
        if taken and not self._is_set_up:
            raise UserError(f"{type(self).__name__}.{taken[0]} is set by ddp-suite. Rename your own.")
        self._is_set_up = True
        if getattr(loss, "is_multilabel", False) and not self.is_multilabel:
            raise UserError("loss=binary_cross_entropy needs task=multilabel.")
        self.classes = classes
        self.loss = loss
        self.metrics = dict(metrics)
        self.images = images
        for name in metrics:
            if name in (*self.higher_is_better(), "count") or not re.fullmatch(r"\w+", str(name)):
                raise UserError(f"task.metrics.{name} needs a name of its own, of letters, digits and _.")

    @property
    def needs_logits(self) -> bool:
        """Whether `probabilities` is known to apply a softmax or a sigmoid of its own."""
        return False

    def default_loss(self) -> Loss:
        """Where no `loss` is given."""
        return CrossEntropy()

    def logits(self, output: object) -> Tensor:
        """In float32, from a model's tensor, tuple, dictionary or object."""
        return logits_of(output, len(self.classes)).float()

    def mixed_loss(self, logits: Tensor, batch: Batch) -> Tensor:
        """The `loss` group's mean, in float32. Under mixup each image's two parts count by their shares."""
        share = batch.own_share
        device = logits.device.type
        with torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext():
            loss = self.loss(logits, batch.targets).mean()
            if share < 1:
                loss = share * loss + (1 - share) * self.loss(logits, batch.targets.roll(1, dims=0)).mean()
        return loss

    def training_step(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        """`loss`, and any other figures to log, each as a mean or by image. It runs under autocast."""
        raise NotImplementedError

    def probabilities(self, logits: Tensor) -> Tensor:
        raise NotImplementedError

    def confidences(self, logits: Tensor) -> Tensor:
        """The probabilities that users are given."""
        return self.probabilities(logits / self.confidence_temperature)

    def evaluation_step(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The batch's summed loss, and what `score` needs to know of each image.

        `task.metrics` are given the entry `probabilities`. The entry `labels` makes the confusion matrix,
        and with `confidence` and `loss` predictions.csv.
        """
        raise NotImplementedError

    def apply_metric(self, metric: Metric, predictions: dict[str, Tensor], targets: Tensor) -> float:
        """One of `task.metrics`, on copies, since it may change what it is given."""
        return metric(predictions["probabilities"].clone(), targets.clone())

    def probability_columns(self) -> list[str]:
        """Of predictions.csv, if one confidence cannot tell the classes' probabilities."""
        return []

    def prediction_table(self, logits: Tensor, runners_up: int) -> dict[str, list[object]]:
        """The columns that `predict` writes for a batch: by default each image's likeliest classes."""
        top = self.confidences(logits).cpu().topk(min(1 + runners_up, len(self.classes)))
        columns: dict[str, list[object]] = {}
        for place, (labels, shares) in enumerate(zip(top.indices.T, top.values.T, strict=True), 1):
            suffix = f"_{place}" if place > 1 else ""
            columns[f"label{suffix}"] = [self.classes[label] for label in labels.tolist()]
            columns[f"confidence{suffix}"] = shares.tolist()
        return columns

    def decision_thresholds(self) -> list[float] | None:
        """For an exported model's metadata, if a class is not simply the likeliest."""
        return None

    def calibrate(self, predictions: dict[str, Tensor], targets: Tensor) -> None:
        """Fits buffers, such as thresholds, to a run's validation images. Rank 0 does it before `decide`."""

    def decide(self, predictions: dict[str, Tensor]) -> dict[str, Tensor]:
        """Further entries for a whole split, which may depend on what `calibrate` found."""
        return {}

    def score(self, predictions: dict[str, Tensor], targets: Tensor) -> dict[str, float]:
        """A whole split's metrics, besides its loss. Rank 0 is given all its images, in order."""
        return {}

    def higher_is_better(self) -> dict[str, bool]:
        """For the loss, and for each metric that `score` gives."""
        return {"loss": False}
