"""What the user sees while a run goes: a bar on a terminal, and plain lines anywhere."""

import logging
import sys
import time

from tqdm import tqdm

from ddp_suite.errors import some
from ddp_suite.reports.scores import describe, headline_metrics
from ddp_suite.runs.logs import wrapped
from ddp_suite.runs.records import Metrics, Record, Result, main_metric
from ddp_suite.training import Callback, Trainer
from ddp_suite.training.callback import passive
from ddp_suite.training.predictions import never_predicted

log = logging.getLogger(__name__)
_SECONDS_BETWEEN_LINES = 30


class Console(Callback):
    def on_start(self, trainer: Trainer) -> None:
        self._last_line = time.monotonic()
        self._shown: Metrics = {}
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
            self._say(_epoch_line(trainer, record))

    def on_end(self, trainer: Trainer, result: Result) -> None:
        self._bar.close()
        if trainer.total_steps:
            log.info(
                "Time in steps: data %.1f s, compute %.1f s, sync %.1f s (issuing %.1f s, waiting %.1f s)",
                *(
                    result["seconds"][phase]
                    for phase in ("data", "compute", "sync", "sync_issue", "sync_wait")
                ),
            )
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


def _epoch_line(trainer: Trainer, record: Record) -> str:
    """What does not fit the line is left out, the least needed first."""
    metrics = record["metrics"]
    headlines = headline_metrics(trainer.result)
    monitor = trainer.result.get("monitor") or ""
    needed = {
        "train_loss",
        monitor,
        *(f"{split}_{name}" for split in ("val", "test") for name in headlines[-1:]),
    }
    spare = [f"{split}_{name}" for split in ("train", "test", "val") for name in (*headlines, "loss")]
    spare = [key for key in spare if key not in needed]
    is_best = trainer.best_step == record["step"]
    speed = trainer.running["images_per_second"]
    start = "Probe" if record.get("probed") else "Before training"
    title = f"Epoch {record['epoch']}/{trainer.total_epochs}" if record["epoch"] else start
    for left_out in range(len(spare) + 1):
        shown = {key: value for key, value in metrics.items() if key not in spare[:left_out]}
        scores = {
            split: describe(shown, ["loss", *headlines], f"{split}_") for split in ("train", "val", "test")
        }
        parts = [f"lr {metrics['lr']:.2g}"] if "lr" in metrics else []
        for split, text in scores.items():
            if text:
                mark = " (best)" if is_best and monitor and monitor.startswith(split) else ""
                parts.append(f"{split} {text}{mark}")
        line = wrapped(f"{title}: ", [*parts, *([f"{speed:,.0f} images/s"] if speed else [])], " | ")
        if "\n" not in line:
            break
    return line


def _describe_ranks(ranks: list[Metrics], metric: str) -> list[str]:
    """All of a few ranks, or the fastest and the slowest three of many."""
    by_time = sorted(range(len(ranks)), key=lambda rank: ranks[rank]["step_seconds"])
    shown = range(len(ranks)) if len(ranks) <= 8 else by_time[:1] + by_time[-3:]
    return [
        f"#{rank} {1000 * ranks[rank]['step_seconds']:.1f} ms a step, "
        + describe(ranks[rank], [metric if f"train_{metric}" in ranks[rank] else "loss"], "train_")
        for rank in shown
    ]
