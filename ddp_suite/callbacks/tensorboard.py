"""Scalars for TensorBoard, in the run's `tensorboard/` folder."""

import shutil

from ddp_suite.errors import import_extra
from ddp_suite.runs.folder import RunFolder
from ddp_suite.runs.records import Record, Result
from ddp_suite.training import Callback, Trainer
from ddp_suite.training.callback import passive

_STEP_TAGS = {"loss": "Step/Loss", "grad_norm": "Step/GradientNorm"}


def _tag(kind: str, name: str) -> str | None:
    """An epoch's `val_macro_f1` is `Macro_f1/val`, and the final test's is `Test/Macro_f1`."""
    first, _, rest = name.partition("_")
    if kind == "logged":
        return name
    if kind == "step":
        return _STEP_TAGS.get(name)
    if kind == "final":
        return f"Test/{rest.capitalize()}" if first == "test" else None
    if first == "lr":
        return f"LearningRate/{rest}" if rest else "LearningRate"
    return f"{rest.capitalize()}/{first}" if first in ("train", "val", "test") else None


class TensorBoard(Callback):
    def __init__(self) -> None:
        self._library = import_extra("torch.utils.tensorboard", "tensorboard")

    def on_start(self, trainer: Trainer) -> None:
        # Written anew from the run's records, so that a resumed run has no doubled points.
        folder = trainer.folder / "tensorboard"
        shutil.rmtree(folder, ignore_errors=True)
        self._writer = self._library.SummaryWriter(folder)
        self._offset = 0
        self._write_new_records(trainer)

    @passive
    def on_record(self, trainer: Trainer, record: Record) -> None:
        self._write_new_records(trainer)

    def on_end(self, trainer: Trainer, result: Result) -> None:
        self._write_new_records(trainer)
        self._writer.close()

    def _write_new_records(self, trainer: Trainer) -> None:
        """From the file, which also has what callbacks have logged."""
        records, self._offset = RunFolder(trainer.folder).records_from(self._offset)
        for record in filter(None, records):
            position = record["epoch"] if record["kind"] in ("epoch", "final") else record["step"]
            for name, value in record["metrics"].items():
                if (tag := _tag(record["kind"], name)) and value is not None:
                    self._writer.add_scalar(tag, value, position, walltime=record["time"])
