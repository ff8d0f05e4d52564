"""Any number of classes for each image."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from ddp_suite.data.labels import as_text, decisions
from ddp_suite.data.loader import Batch
from ddp_suite.errors import UserError
from ddp_suite.tasks import metrics
from ddp_suite.tasks.loss import BinaryCrossEntropy
from ddp_suite.tasks.metrics import Metric
from ddp_suite.tasks.task import Loss, Task


class MultiLabel(Task):
    main_metric = "map"
    is_multilabel = True
    thresholds: Tensor
    """A class is predicted from this probability on."""

    def setup(self, classes: list[str], loss: Loss, metrics: Mapping[str, Metric], images: int) -> None:
        if isinstance(loss, nn.CrossEntropyLoss):
            raise UserError("task=multilabel cannot use cross-entropy. Add loss=binary_cross_entropy.")
        super().setup(classes, loss, metrics, images)
        self.register_buffer("thresholds", torch.full((len(classes),), 0.5))

    def training_step(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        floats = Batch(batch.images, batch.targets.float(), batch.own_share)
        return {"loss": self.mixed_loss(self.logits(model(batch.images)), floats)}

    @property
    def needs_logits(self) -> bool:
        return type(self).probabilities is MultiLabel.probabilities

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def evaluation_step(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """With no weights whatever the training loss, so that runs can be compared."""
        losses = functional.binary_cross_entropy_with_logits(logits, targets.float(), reduction="none").mean(
            dim=1
        )
        return losses.sum(), {"probabilities": self.probabilities(logits), "loss": losses}

    def default_loss(self) -> Loss:
        return BinaryCrossEntropy()

    def apply_metric(self, metric: Metric, predictions: dict[str, Tensor], targets: Tensor) -> float:
        return metric(predictions["probabilities"].clone(), targets.clone(), predictions.get("labels"))

    def probability_columns(self) -> list[str]:
        return [f"p_{name}" for name in self.classes]

    def prediction_table(self, logits: Tensor, runners_up: int) -> dict[str, list[object]]:
        """Every class's probability, in place of runners-up."""
        probabilities = self.probabilities(logits).cpu()
        decided = self.decide({"probabilities": probabilities})
        return {
            "label": [*as_text(decided["labels"].numpy(), self.classes)],
            "confidence": decided["confidence"].tolist(),
            **dict(zip(self.probability_columns(), probabilities.T.tolist(), strict=True)),
        }

    def decision_thresholds(self) -> list[float]:
        return self.thresholds.tolist()

    def calibrate(self, predictions: dict[str, Tensor], targets: Tensor) -> None:
        columns = zip(predictions["probabilities"].numpy().T, targets.bool().numpy().T, strict=True)
        self.thresholds.copy_(torch.tensor([metrics.best_threshold(*column) for column in columns]))

    def decide(self, predictions: dict[str, Tensor]) -> dict[str, Tensor]:
        labels, confidence = decisions(predictions["probabilities"].numpy(), self.thresholds.cpu().numpy())
        return {"labels": torch.from_numpy(labels), "confidence": torch.from_numpy(confidence)}

    def score(self, predictions: dict[str, Tensor], targets: Tensor) -> dict[str, float]:
        labels = predictions["labels"].numpy()
        true = targets.bool().numpy()
        probabilities = predictions["probabilities"].numpy()
        return {
            "map": metrics.mean_average_precision(probabilities, true),
            "macro_f1": metrics.multilabel_f1(labels, true),
            "auc": metrics.multilabel_auc(probabilities, true),
            "accuracy": float((labels == true).all(axis=1).mean()),
        }

    def higher_is_better(self) -> dict[str, bool]:
        return {"loss": False} | dict.fromkeys(("map", "macro_f1", "auc", "accuracy"), True)
