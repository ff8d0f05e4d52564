"""One class for each image."""

from torch import Tensor, nn
from torch.nn import functional

from ddp_suite.data.loader import Batch
from ddp_suite.tasks import metrics
from ddp_suite.tasks.calibration import fit_temperature, tempered_confidence
from ddp_suite.tasks.task import Task

_MOST_PROBABILITIES = 2**27  # Half a GiB, which rank 0 has to gather.


class Classification(Task):
    main_metric = "accuracy"
    training_metrics = ("loss", "accuracy")

    def training_step(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        return self.measure(self.logits(model(batch.images)), batch)

    def measure(self, logits: Tensor, batch: Batch) -> dict[str, Tensor]:
        """The `loss` group's mean, in float32, and the hits. A mixed image counts as its larger part."""
        loss = self.mixed_loss(logits, batch)
        targets = batch.targets if batch.own_share >= 0.5 else batch.targets.roll(1)
        return {"loss": loss, "accuracy": logits.argmax(dim=1) == targets}

    @property
    def needs_logits(self) -> bool:
        return type(self).probabilities is Classification.probabilities

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(dim=1)

    def evaluation_step(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Plain cross-entropy whatever the training loss, so that runs can be compared."""
        predictions = {"labels": logits.argmax(dim=1)}
        if self._has_top5:
            predictions["in_top5"] = (logits.topk(5).indices == targets[:, None]).any(dim=1)
        predictions["confidence"] = self.confidences(logits).amax(dim=1)
        predictions["loss"] = functional.cross_entropy(logits, targets, reduction="none")
        if self._has_auc or self.metrics:
            predictions["probabilities"] = self.probabilities(logits)
        return functional.cross_entropy(logits, targets, reduction="sum"), predictions

    def calibrate(self, predictions: dict[str, Tensor], targets: Tensor) -> None:
        """Only of our own softmax, whose logarithm gives the logits back."""
        if self.needs_logits and {"probabilities", "confidence"} <= set(predictions):
            probabilities = predictions["probabilities"]
            self.confidence_temperature = fit_temperature(probabilities, targets)
            predictions["confidence"] = tempered_confidence(probabilities, self.confidence_temperature)

    def score(self, predictions: dict[str, Tensor], targets: Tensor) -> dict[str, float]:
        labels = predictions["labels"].numpy()
        true = targets.numpy()
        scores = {"accuracy": int((labels == true).sum()) / len(true)}
        if self._has_top5:
            scores["top5_accuracy"] = int(predictions["in_top5"].sum()) / len(true)
        scores["macro_f1"] = metrics.macro_f1(labels, true)
        scores["balanced_accuracy"] = metrics.balanced_accuracy(labels, true)
        if self._has_auc and "probabilities" in predictions:
            scores["auc"] = metrics.auc(predictions["probabilities"].numpy(), true)
        return scores

    def higher_is_better(self) -> dict[str, bool]:
        names = {"accuracy": True, "top5_accuracy": self._has_top5, "macro_f1": True}
        names |= {"balanced_accuracy": True, "auc": self._has_auc}
        return {"loss": False} | {name: True for name, is_measured in names.items() if is_measured}

    @property
    def _has_top5(self) -> bool:
        return len(self.classes) > 5

    @property
    def _has_auc(self) -> bool:
        return self.images * len(self.classes) <= _MOST_PROBABILITIES
