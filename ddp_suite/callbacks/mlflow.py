"""Recording a run in MLflow. The run only writes its folder; another process sends it."""

import logging
from contextlib import suppress

import psutil

from ddp_suite.errors import JobError
from ddp_suite.runs.files import read_json
from ddp_suite.runs.folder import RunFolder
from ddp_suite.runs.records import Record, Result
from ddp_suite.tracking.background import BackgroundSender
from ddp_suite.tracking.destination import Destination
from ddp_suite.training import Callback, Trainer
from ddp_suite.training.callback import passive
from ddp_suite.training.publishing import save_models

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
        if self._destination.wants_model and result["status"] == "finished":
            save_models(
                RunFolder(trainer.folder), trainer.scored_model(), trainer.task, trainer.preprocessing
            )
        self._sender.follow(trainer.folder, self._destination)
