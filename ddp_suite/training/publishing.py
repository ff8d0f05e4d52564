"""The models that MLflow is sent, as folders in a finished run's."""

import io
import shutil
import warnings
from collections.abc import Callable
from contextlib import redirect_stderr
from functools import partial
from pathlib import Path

from torch import nn

from ddp_suite.data.preprocessing import Preprocessing
from ddp_suite.errors import JobError
from ddp_suite.models.export import ModelBundle, save_mlflow_model
from ddp_suite.models.packaging import save_classifier
from ddp_suite.runs.files import write_file
from ddp_suite.runs.folder import RunFolder
from ddp_suite.runs.logs import log, silenced
from ddp_suite.tasks import Task


def save_models(run: RunFolder, model: nn.Module, task: Task, preprocessing: Preprocessing) -> bool:
    """`model` has the best weights. A failure costs a warning. Returns whether it can be served."""
    bundle = ModelBundle(
        model, preprocessing, task.classes, task.decision_thresholds(), task.confidence_temperature
    )
    _save(run.path / "model", partial(save_mlflow_model, bundle))
    if is_saved := _save(run.path / "classifier", partial(save_classifier, bundle, task.confidences)):
        write_file(run.classifier_stamp, run.read_result()["weights_hash"])
    return is_saved


def save_models_later(run: RunFolder, model: nn.Module, task: Task, preprocessing: Preprocessing) -> None:
    """For a command that has nothing else to do, and so fails without them."""
    with run.locked():
        if not save_models(run, model, task, preprocessing):
            raise JobError(f"The model of {run.path} cannot be packed, so it was not registered.")


def _save(path: Path, save: Callable[[Path], None]) -> bool:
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
        return False
    return True
