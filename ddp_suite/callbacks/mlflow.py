"""Recording a run in MLflow. The run only writes its folder; another process sends it."""

import io
import logging
import shutil
import warnings
from collections.abc import Callable
from contextlib import redirect_stderr, suppress
from functools import partial
from pathlib import Path

import psutil

from ddp_suite.errors import JobError
from ddp_suite.models.export import ModelBundle, save_mlflow_model
from ddp_suite.models.packaging import save_classifier
from ddp_suite.runs.files import read_json
from ddp_suite.runs.folder import RunFolder
from ddp_suite.runs.logs import silenced
from ddp_suite.runs.records import Record, Result
from ddp_suite.tracking.background import BackgroundSender
from ddp_suite.tracking.destination import Destination
from ddp_suite.training import Callback, Trainer
from ddp_suite.training.callback import passive

log = logging.getLogger(__name__)


class MLflow(Callback):
    def __init__(self, destination: Destination, sender: BackgroundSender) -> None:
        self._destination = destination
        self._sender = sender
        self._has_warned = False

    def on_start(self, trainer: Trainer) -> None:
        if self._destination.enabled:
            for warning in self._destination.warnings():
                log.warning("%s", warning)
            self._sender.follow(trainer.folder, self._destination)

    @passive
    def on_record(self, trainer: Trainer, record: Record) -> None:
        if not self._destination.enabled:
            return
        if self._destination.system_metrics and record["kind"] == "step":
            trainer.log("system/cpu_utilization_percentage", psutil.cpu_percent())
            trainer.log("system/system_memory_usage_percentage", psutil.virtual_memory().percent)
            trainer.log("system/peak_memory_mib", trainer.running["peak_memory_mib"])
        if record["kind"] == "epoch" and not self._has_warned:
            with suppress(JobError):
                if error := read_json(RunFolder(trainer.folder).delivery_file).get("error"):
                    self._has_warned = True
                    log.warning("MLflow is not taking the run, which goes on regardless: %s", error)

    def on_end(self, trainer: Trainer, result: Result) -> None:
        if not self._destination.enabled:
            return
        if (self._destination.log_model or self._destination.register_as) and result["status"] == "finished":
            task = trainer.task
            model = trainer.scored_model()
            bundle = ModelBundle(model, trainer.preprocessing, trainer.classes, task.decision_thresholds())
            _save(trainer.folder / "model", partial(save_mlflow_model, bundle))
            _save(trainer.folder / "classifier", partial(save_classifier, bundle, task.probabilities))
        self._sender.follow(trainer.folder, self._destination)


def _save(path: Path, save: Callable[[Path], None]) -> None:
    shutil.rmtree(path, ignore_errors=True)  # A run that was extended has an older one.
    try:
        # torch.export prints its whole graph when it fails.
        with silenced(True), redirect_stderr(io.StringIO()), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            save(path)
    except Exception as error:  # Tracing can fail in any way.
        shutil.rmtree(path, ignore_errors=True)
        cause = str(error).strip().partition("\n")[0][:200].removesuffix(".") or type(error).__name__
        log.warning("MLflow gets no %s: %s. The weights are in checkpoints/best.pt.", path.name, cause)
