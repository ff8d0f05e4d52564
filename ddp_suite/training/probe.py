"""A run's linear probe: its head is solved on the backbone's features, and its penalty chosen on val."""

import copy
import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from ddp_suite.backends.runtime import Runtime
from ddp_suite.data.feature_store import Features
from ddp_suite.data.loader import Batch
from ddp_suite.data.order import evaluation_batches
from ddp_suite.data.randomness import Indices
from ddp_suite.data.statistics import spread_samples
from ddp_suite.launch.signals import Interrupted
from ddp_suite.models.heads import LinearHead, keys_of, last_layers, trains_more_than_head
from ddp_suite.probing.features import Extractor
from ddp_suite.probing.regression import CHUNK, PENALTIES, Regression, Solution
from ddp_suite.probing.threads import Threads, own_threads
from ddp_suite.runs.logs import log
from ddp_suite.runs.records import Metrics
from ddp_suite.tasks import Task
from ddp_suite.training.checkpoint import Weights
from ddp_suite.training.components import Components
from ddp_suite.training.evaluation import Score, score_logits

_PATIENCE = 2
_STARTING_LOGITS = 1.5  # Their root mean square. With less, the backbone is distorted to make up for it.


@dataclass(frozen=True)
class FittedProbe:
    head: Weights
    """The last layers' weights. Those that go on to train are scaled down."""
    scores: dict[str, Score]
    """Of val, and of test if the run will need that. The features give them, so no image is read again."""
    penalty: float | None
    """None if the model's own head was better."""
    images_per_second: float | None
    seconds: float


def fit_probe(components: Components, runtime: Runtime, stop_signal: Callable[[], int]) -> FittedProbe:
    """Every rank calls this. It gives the model its head, and calibrates the task."""
    began = time.monotonic()
    world = runtime.world
    data = components.data
    needs_test = not components.adapt.takes_steps or components.settings.eval_split == "test"
    splits = [split for split in data.splits if split != "test" or needs_test]

    def check_stop() -> None:
        if number := max(world.all_gather(stop_signal())):
            raise Interrupted(number)

    batch_size = components.settings.evaluation_batch_size(components.order(world.size).batch_size)
    with (
        own_threads(runtime) as threads,
        closing(Extractor(components.plain_model(), data, runtime, batch_size)) as extractor,
    ):
        found = extractor.extract(splits, threads, check_stop)
        search = _Search(components, runtime, found.features, threads, stop_signal)
        solution = None
        if world.is_leader:
            with suppress(Interrupted):  # All ranks hear of it next.
                solution = search.best()
        check_stop()
        chosen = world.broadcast(search.chosen(solution) if solution else None)
        assert chosen
        head, penalty, softening = chosen
        scores = {split: search.score(head, split, runtime) for split in splits[1:]}
    model = components.model
    head.put_into(model)
    weights = {key: model.state_dict()[key].clone() for key in keys_of(model, last_layers(model))}
    if components.adapt.takes_steps and trains_more_than_head(model):
        head.scaled(softening).put_into(model)
    choice = f"penalty {penalty:.2g}" if penalty else "the given head is better, and stays"
    log.info("Features: %s | %s", found.describe(), choice)
    return FittedProbe(weights, scores, penalty, found.images_per_second, time.monotonic() - began)


def _without_smoothing(task: Task) -> Task:
    """The penalty does that job, and a fine-tune then starts from the very head of `experiment=probe`."""
    if not (isinstance(task.loss, nn.CrossEntropyLoss) and task.loss.label_smoothing):
        return task
    plain = copy.deepcopy(task)
    vars(plain.loss)["label_smoothing"] = 0.0
    return plain


class _Search:
    """Rank 0's search for the penalty."""

    def __init__(
        self,
        components: Components,
        runtime: Runtime,
        features: dict[str, Features],
        threads: Threads,
        stop_signal: Callable[[], int],
    ) -> None:
        self._components = components
        self._runtime = runtime
        self._features = features
        self._threads = threads
        self._stop_signal = stop_signal
        self._task = components.task.to(runtime.device)
        self._unsmoothed = _without_smoothing(self._task)
        self._own_head = LinearHead.of(components.model).to(runtime.device)
        picker = components.best_picker
        is_on_val = picker and picker.monitor.startswith("val_")
        self._monitor = picker.monitor if picker and is_on_val else f"val_{self._task.main_metric}"

    def best(self) -> Solution:
        components = self._components
        labels = components.data.splits["train"].labels
        is_balanced = components.settings.sampling == "balanced"
        regression = Regression(
            self._features["train"],
            labels,
            self._own_head,
            self._loss,
            self._threads,
            self._note,
            is_balanced,
        )
        if components.adapt.penalty or "val" not in self._features:
            wanted = components.adapt.penalty or 1 / len(labels)
            for penalty in (each for each in PENALTIES[::2] if each > wanted):
                regression.solve(penalty)
            return regression.solve(wanted)
        return self._best_on_val(regression)

    def _best_on_val(self, regression: Regression) -> Solution:
        """Weaker penalties are tried while the monitor or the loss improves, and a little further."""
        best: tuple[tuple[float, float], Solution] | None = None
        least_loss = math.inf
        waited = 0
        for penalty in PENALTIES:
            solution = regression.solve(penalty)
            merit = self._merit(solution.head)
            waited = 0 if best is None or merit > best[0] or -merit[1] < least_loss else waited + 1
            least_loss = min(least_loss, -merit[1])
            if best is None or merit > best[0]:
                best = merit, solution
            if waited == _PATIENCE:
                break
        assert best
        return best[1]

    def chosen(self, solution: Solution) -> tuple[LinearHead, float | None, float]:
        """The head, its penalty, and by how much to scale it before the backbone trains.

        A head that fits the training images leaves their loss no useful gradient. Scaling changes no label.
        Fine-tuning keeps the head of given weights if that wins on both the monitor and the loss.
        """
        components = self._components
        may_stay = (
            components.adapt.takes_steps and components.ancestry.weights_hash and "val" in self._features
        )
        if may_stay and all(np.greater_equal(self._merit(self._own_head), self._merit(solution.head))):
            return self._own_head.to("cpu"), None, 1
        if not solution.has_converged:
            log.warning("The probe's solver ran out of iterations. A larger adapt.penalty converges sooner.")
        head = solution.head.to("cpu")
        train = self._features["train"]
        logits = head(torch.from_numpy(train[spread_samples(len(train), CHUNK)]))
        return (
            head,
            solution.penalty,
            _STARTING_LOGITS / max(_STARTING_LOGITS, logits.square().mean().item() ** 0.5),
        )

    def _merit(self, head: LinearHead) -> tuple[float, float]:
        """Higher is better. A tie goes to the lower loss, as between epochs."""
        metrics: Metrics = self.score(head, "val", self._runtime.alone()).metrics
        sign = 1 if self._components.monitors[self._monitor] else -1
        value = sign * metrics.get(self._monitor.removeprefix("val_"), math.nan)
        return -math.inf if math.isnan(value) else value, -metrics["loss"]

    def score(self, head: LinearHead, split: str, runtime: Runtime) -> Score:
        """Every rank of `runtime` calls this."""
        head = head.to(runtime.device)
        labels = self._components.data.splits[split].labels
        batches = evaluation_batches(len(labels), CHUNK, 0, 1) if self._features else []

        def passes() -> Iterator[tuple[Indices, Tensor, Tensor]]:
            for samples in (batch.samples for batch in batches):
                runtime.watchdog.note(f"scoring image {samples[0]} of {split}")
                with runtime.autocast():
                    logits = head(torch.from_numpy(self._features[split][samples]).to(runtime.device))
                yield samples, logits.float(), torch.from_numpy(labels[samples]).to(runtime.device)

        return score_logits(self._task, batches, passes(), runtime, calibrates=split == "val")

    def _loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Summed over a multi-label task's classes, so that a penalty means the same for any number."""
        if not self._task.is_multilabel:
            return self._unsmoothed.mixed_loss(logits, Batch(logits, labels))
        return self._task.mixed_loss(logits, Batch(logits, labels.float())) * labels.shape[1]

    def _note(self) -> None:
        self._runtime.watchdog.note("solving the probe")
        if number := self._stop_signal():
            raise Interrupted(number)
