"""What the user sees while a run goes: a bar on a terminal, and plain lines anywhere."""

import logging
import sys
import time

from tqdm import tqdm

from ddp_suite.errors import some
from ddp_suite.reports.scores import describe, headline_metrics, is_percentage
from ddp_suite.runs.logs import columns, wrapped
from ddp_suite.runs.records import Metrics, Record, Result, main_metric
from ddp_suite.training import Callback, Trainer
from ddp_suite.training.callback import passive
from ddp_suite.training.predictions import never_predicted

log = logging.getLogger(__name__)
_SECONDS_BETWEEN_LINES = 30
_NARROWEST = 7
_BEST = " (best)"


class Console(Callback):
    def on_start(self, trainer: Trainer) -> None:
        self._last_line = time.monotonic()
        self._shown: Metrics = {}
        self._table: _EpochTable | None = None
        self._bar = tqdm(
            total=trainer.total_steps,
            initial=trainer.step,
            disable=not (sys.stderr.isatty() and trainer.total_steps),
            leave=False,
            dynamic_ncols=True,
            bar_format="{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}, ETA {remaining}{postfix}",
        )

    @passive
    def on_step(self, trainer: Trainer) -> None:
        self._bar.update()
        running = trainer.running
        speed = running["images_per_second"]
        if running == self._shown or "loss" not in running or not speed:
            return
        self._shown = running
        figures = f"epoch {trainer.epoch}, {speed:,.0f} images/s, loss {running['loss']:.4f}"
        self._bar.set_postfix_str(figures, refresh=False)
        if self._bar.disable and time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            images_left = (trainer.total_steps - trainer.step) * trainer.result["batch_size"]
            remaining = tqdm.format_interval(images_left / speed)
            self._say(f"Step {trainer.step}/{trainer.total_steps}: {figures}, ETA {remaining}")

    @passive
    def on_record(self, trainer: Trainer, record: Record) -> None:
        if record["kind"] == "epoch" and trainer.total_steps:
            # The first record may be of an epoch that was not scored.
            if not self._table or self._table.lacks_test_of(record):
                self._table = _EpochTable(trainer, record)
                self._say(self._table.header)
            figures = record["metrics"] | {"images/s": trainer.running["images_per_second"]}
            self._say(self._table.line(record, figures, is_best=trainer.best_step == record["step"]))

    def on_end(self, trainer: Trainer, result: Result) -> None:
        self._bar.close()
        if trainer.total_steps:
            seconds = result["seconds"]
            parts = [f"{phase} {seconds[phase]:.1f} s" for phase in ("data", "compute", "sync")]
            parts[-1] += f" (issuing {seconds['sync_issue']:.1f} s, waiting {seconds['sync_wait']:.1f} s)"
            log.info("%s", wrapped("Time in steps: ", parts, ", "))
        if len(ranks := result.get("ranks", [])) > 1:
            log.info(
                "%s", wrapped("Ranks in the last epoch: ", _describe_ranks(ranks, main_metric(result)), "; ")
            )
        if missed := never_predicted(trainer.final_scores, trainer.classes):
            title = f"Never predicted on {' or '.join(trainer.final_scores)}: "
            log.info("%s", wrapped(title, some(missed, 20).split(", "), ", "))

    def _say(self, line: str) -> None:
        self._last_line = time.monotonic()
        log.info("%s", line)


class _EpochTable:
    """Its columns are chosen once. What does not fit the terminal is left out, the least needed first."""

    def __init__(self, trainer: Trainer, first: Record) -> None:
        result = trainer.result
        self._epochs = trainer.total_epochs
        self._title_width = len(f"Epoch {self._epochs}/{self._epochs}")
        headlines = headline_metrics(result)
        splits = ["val"] if "val" in result["image_counts"] else []
        self._has_test = "test_loss" in first["metrics"]
        splits += ["test"] if self._has_test else []
        trained = [name for name in headlines if name in trainer.task.training_metrics]
        self._keys = ["lr", *(f"train_{name}" for name in ("loss", *trained))]
        self._keys += [f"{split}_{name}" for split in splits for name in ("loss", *headlines)]
        self._keys.append("images/s")
        needed = {
            "train_loss",
            result["monitor"],
            *(f"{s}_{name}" for s in splits for name in headlines[-1:]),
        }
        spare = [f"{split}_{name}" for split in ("train", "test", "val") for name in (*headlines, "loss")]
        for key in (key for key in (*spare, "lr", "images/s") if key in self._keys and key not in needed):
            if len(self.header) + len(_BEST) > columns():
                self._keys.remove(key)

    @property
    def header(self) -> str:
        return self._join("", {key: key.replace("_", " ", 1) for key in self._keys})

    def lacks_test_of(self, record: Record) -> bool:
        return "test_loss" in record["metrics"] and not self._has_test

    def line(self, record: Record, figures: Metrics, is_best: bool) -> str:
        start = "Probe" if record.get("probed") else "Start"
        title = f"Epoch {record['epoch']}/{self._epochs}" if record["epoch"] else start
        return self._join(title, {key: _cell(key, figures.get(key)) for key in self._keys}) + _BEST * is_best

    def _join(self, title: str, cells: dict[str, str]) -> str:
        padded = (cell.rjust(max(len(key), _NARROWEST)) for key, cell in cells.items())
        return "  ".join([title.ljust(self._title_width), *padded])


def _cell(key: str, value: float | None) -> str:
    style = {"lr": ".2g", "images/s": ",.0f"}.get(key, ".2%" if is_percentage(key) else ".4f")
    return "-" if value is None else format(value, style)


def _describe_ranks(ranks: list[Metrics], metric: str) -> list[str]:
    """All of a few ranks, or the fastest and the slowest three of many."""
    by_time = sorted(range(len(ranks)), key=lambda rank: ranks[rank]["step_seconds"])
    shown = range(len(ranks)) if len(ranks) <= 8 else by_time[:1] + by_time[-3:]
    return [
        f"#{rank} {1000 * ranks[rank]['step_seconds']:.1f} ms a step, "
        + describe(ranks[rank], [metric if f"train_{metric}" in ranks[rank] else "loss"], "train_")
        for rank in shown
    ]
