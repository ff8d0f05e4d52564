"""The pictures and per-class tables in a run's folder."""

import time

from ddp_suite.reports.classes import write_class_report
from ddp_suite.reports.curves import draw_curves
from ddp_suite.reports.sheets import draw_sheet
from ddp_suite.runs.folder import RunFolder
from ddp_suite.runs.records import Record, Result
from ddp_suite.training import Callback, Trainer
from ddp_suite.training.callback import passive
from ddp_suite.training.predictions import mistakes

_SECONDS_BETWEEN_DRAWINGS = 120


class Plots(Callback):
    def on_start(self, trainer: Trainer) -> None:
        self._last_drawn = time.monotonic()

    @passive
    def on_record(self, trainer: Trainer, record: Record) -> None:
        if record["kind"] == "epoch" and time.monotonic() - self._last_drawn > _SECONDS_BETWEEN_DRAWINGS:
            draw_curves(RunFolder(trainer.folder))
            self._last_drawn = time.monotonic()

    def on_end(self, trainer: Trainer, result: Result) -> None:
        # An interrupted job has no time to spare, and a probe has no curves.
        if result["status"] in ("finished", "diverged") and trainer.total_steps:
            draw_curves(RunFolder(trainer.folder))
        if trainer.final_scores:
            split = "test" if "test" in trainer.final_scores else "val"
            if labels := trainer.final_scores[split].true_and_predicted():
                write_class_report(trainer.folder, split, trainer.classes, *labels)
        sections = mistakes(trainer.final_scores, trainer.images, trainer.classes)
        draw_sheet(trainer.folder / "mistakes.png", sections, trainer.preprocessing)
