"""One run's folder: the record that MLflow, reports and resuming all read."""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import yaml

from ddp_suite.errors import JobError, UserError, some
from ddp_suite.runs import upgrade
from ddp_suite.runs.config import Config
from ddp_suite.runs.credentials import scrubbed
from ddp_suite.runs.files import find_files, read_json, strict_json, write_file, write_json
from ddp_suite.runs.locks import holding
from ddp_suite.runs.logs import log
from ddp_suite.runs.outcome import VANISHED, Outcome
from ddp_suite.runs.records import Record, Result

_RESERVED = (
    *("metrics.jsonl", "metrics.damaged", "environment.json", "mlflow.json", "checkpoints/epoch_*.pt"),
    *("predictions.csv", "per_class.csv", "confusion.csv", "confusion.png", "curves.png", "mistakes.png"),
    *("checkpoints/best_before_stop.pt", "model", "classifier", "tensorboard", "profile"),
    *("sweep.json", "bench.json"),  # These would make it another kind of folder.
)
"""What a run may replace, beside the files that show it to be one. train.log is only added to."""


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def config_file(self) -> Path:
        return self.path / "config.yaml"

    @property
    def result_file(self) -> Path:
        return self.path / "result.json"

    @property
    def metrics_file(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def predictions_file(self) -> Path:
        return self.path / "predictions.csv"

    @property
    def environment_file(self) -> Path:
        return self.path / "environment.json"

    @property
    def delivery_file(self) -> Path:
        """How far the run has been sent to MLflow."""
        return self.path / "mlflow.json"

    @property
    def classifier_stamp(self) -> Path:
        """Which weights the packed classifier has."""
        return self.path / "classifier" / "weights_hash.txt"

    def has_current_classifier(self) -> bool:
        stamp = self.classifier_stamp
        return stamp.is_file() and stamp.read_text(errors="replace") == self.read_result().get("weights_hash")

    def checkpoint(self, name: str) -> Path:
        return self.path / "checkpoints" / f"{name}.pt"

    def resumable_checkpoints(self) -> list[Path]:
        """Newest first."""
        return [path for path in map(self.checkpoint, ("last", "previous")) if path.exists()]

    def holds_run(self) -> bool:
        files = self.config_file, self.result_file, *map(self.checkpoint, ("last", "previous", "best"))
        return any(file.exists() for file in files)

    def holds_only_a_run(self) -> bool:
        own = (*_RESERVED, "config.yaml", "result.json", "train.log", "checkpoints", ".lock", ".mlflow.lock")
        return self.result_file.exists() and all(file.name in own for file in self.path.iterdir())

    def files_in_the_way(self) -> list[Path]:
        """Of a new run."""
        return [file for pattern in _RESERVED for file in self.path.glob(pattern)]

    def refuse_files_in_the_way(self, key: str) -> None:
        if files := self.files_in_the_way():
            names = some(file.relative_to(self.path) for file in files)
            raise UserError(f"{self.path} holds {names}, which a run would replace. Choose another {key}.")

    def reserves(self, file: Path) -> bool:
        """Whether a run is here that may write the file, or the folder that it lies in."""
        first = file.absolute().relative_to(self.path).parts[0]
        return first in _RESERVED and self.config_file.exists() and self.result_file.exists()

    @contextmanager
    def locked(self, wait_seconds: float = 2) -> Iterator[None]:
        """Whoever writes the run holds this lock. The system frees it if the holder dies."""
        with ExitStack() as held:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                held.enter_context(holding(self.path / ".lock", wait_seconds))
            except TimeoutError:
                raise UserError(f"Another process is running {self.path}. Wait for it, or stop it.") from None
            except OSError as error:
                raise UserError(f"Cannot use {self.path} as a run folder: {error.strerror}.") from error
            yield

    def is_held(self) -> bool:
        try:
            with holding(self.path / ".lock", wait_seconds=0):
                return False
        except TimeoutError:
            return True
        except OSError:  # Nobody runs in a folder that cannot be written.
            return False

    def read_config(self) -> Config:
        try:
            config = yaml.safe_load(self.config_file.read_bytes())
        except OSError as error:
            raise UserError(f"{self.path} is not a run folder: it has no config.yaml.") from error
        except yaml.YAMLError as error:
            raise UserError(f"{self.config_file} is damaged: {error}") from error
        if not isinstance(config, dict) or "choices" not in config:
            raise UserError(f"{self.config_file} is not the config of a ddp-suite run.")
        return upgrade.config(self.config_file, config, lambda: self.read_result().get("classes", []))

    def write_config(self, config: Config) -> None:
        write_file(self.config_file, yaml.safe_dump(config, sort_keys=False, allow_unicode=True))

    def read_result(self) -> Result:
        """Empty if the run has not started."""
        result = read_json(self.result_file)
        return cast(Result, result and upgrade.result(self.result_file, result))

    def ending(self) -> list[Any]:
        """What MLflow must have been sent to be up to date. Empty if there is nothing to send."""
        result = self.read_result()
        return [result["status"], result["steps"]] if result else []

    def write_result(self, result: Result) -> None:
        mlflow_run_id = read_json(self.delivery_file).get("run_id") or result["mlflow_run_id"]
        error = result["error"] and scrubbed(result["error"])
        write_json(self.result_file, result | {"mlflow_run_id": mlflow_run_id, "error": error})

    def write_outcome(self, outcome: Outcome, result: Result) -> None:
        """The one place where a job gives its run a final status."""
        self.write_result(result | outcome.as_result())

    def close_if_abandoned(self, outcome: Outcome = VANISHED) -> None:
        """For a run that says `running` although no process holds it. An error that it has noted stays."""
        if self.read_result().get("status") != "running":
            return
        with suppress(JobError), self.locked(wait_seconds=1):
            result = self.read_result()
            if result["status"] == "running":
                error = result["error"] or outcome.error or VANISHED.error
                self.write_outcome(replace(outcome, error=error), result)

    def drop(self) -> None:
        """Of a paused run that will not go on, only best.pt stays. A resume starts it again."""
        with self.locked():
            result = self.read_result()
            if result["status"] in ("paused", "dropped"):
                self.write_result(result | {"status": "dropped", "checkpoint_step": None})
                for file in reversed(self.resumable_checkpoints()):
                    file.unlink()

    def append_record(self, record: Record) -> None:
        try:
            with self.metrics_file.open("a") as file:
                file.write(strict_json(record) + "\n")
        except OSError as error:
            raise JobError(f"Cannot write {self.metrics_file}: {error.strerror}.") from error

    def sync_records(self) -> None:
        with suppress(OSError), self.metrics_file.open("a") as file:
            os.fsync(file.fileno())

    def records_from(self, offset: int) -> tuple[list[Record | None], int]:
        """A record for each whole line past that byte, or None if it is damaged, and where they end."""
        if not self.metrics_file.exists():
            return [], offset
        with self.metrics_file.open("rb") as file:
            file.seek(offset)
            *lines, _ = file.read().split(b"\n")  # A crash or a write in progress can leave part of one.
        return [_as_record(line) for line in lines], offset + sum(map(len, lines)) + len(lines)

    def read_records(self) -> list[Record]:
        return list(filter(None, self.records_from(0)[0]))

    def warn_of_lost_records(self) -> None:
        """For those who read a run that has ended."""
        records = self.records_from(0)[0]
        result = self.read_result()
        epochs = sum(bool(record and record["kind"] == "epoch" and record["epoch"]) for record in records)
        if None in records or epochs < len(result.get("history", {}).get("train_loss", ())):
            state = "damaged" if self.metrics_file.exists() else "missing"
            log.warning("%s is %s, so the run's curves have gaps.", self.metrics_file, state)

    def keep_records(self, count: int, step: int) -> list[Record]:
        """Drop what was recorded after the checkpoint that a run resumes from, which had `count`."""
        records = self.records_from(0)[0][:count]
        kept = [record for record in records if record and record["step"] <= step]
        aside = self.metrics_file.with_suffix(".damaged") if None in records else None
        if len(kept) < count:
            state = "incomplete" if self.metrics_file.exists() else "missing"
            state = f"damaged (now kept as {aside.name})" if aside else state
            lost = f"{count - len(kept)} of its {count} records are lost"
            log.warning("%s is %s: %s. The training is not affected.", self.metrics_file, state, lost)
        write_file(self.metrics_file, "".join(strict_json(record) + "\n" for record in kept), aside)
        return kept


def _as_record(line: bytes) -> Record | None:
    with suppress(ValueError, TypeError):
        if {"kind", "step", "epoch", "time", "elapsed", "metrics"} <= set(record := json.loads(line)):
            return cast(Record, record)
    return None


def find_runs(paths: list[Path], marks: tuple[str, ...] = ("result.json",)) -> list[RunFolder]:
    """The folders at or below the given paths that hold a config and one of `marks`."""
    found: dict[Path, RunFolder] = {}
    for path in paths:
        files = sorted(find_files(path, marks), key=lambda file: (len(str(file)), file))
        runs = [RunFolder(file.parent.resolve()) for file in files]
        runs = [run for run in runs if run.config_file.exists()]
        if not runs:
            cause = "holds no run folder (one with result.json)" if path.exists() else "does not exist"
            raise UserError(f"{path} {cause}.")
        found.update({run.path: run for run in runs})
    return list(found.values())
