"""Writing a run's result.json and metrics.jsonl. Only rank 0 writes."""

import math
import time
from collections import defaultdict

from torch import Tensor

from ddp_suite.launch.world import World
from ddp_suite.runs.folder import RunFolder
from ddp_suite.runs.outcome import Outcome
from ddp_suite.runs.records import Kind, Metrics, Record, Result
from ddp_suite.training.progress import Progress

_SYNC_PHASES = ("sync_issue", "sync_wait")
_SECONDS_BETWEEN_RESULTS = 5
_SYSTEM = "system/"


class Recorder:
    def __init__(self, folder: RunFolder, result: Result, progress: Progress, world: World) -> None:
        self._folder = folder if world.is_leader else None
        self._progress = progress
        self.result = result
        self._started = time.monotonic() - progress.elapsed
        self._epochs: list[Metrics] = world.broadcast(self._restore(folder) if world.is_leader else [])
        self._written_at = -math.inf
        self._written_epochs = 0
        self._logged: dict[tuple[Kind, int, int], Metrics] = defaultdict(dict)
        """By kind, step and epoch, what callbacks have logged since the last `flush`."""

    def _restore(self, folder: RunFolder) -> list[Metrics]:
        """Each closed epoch's metrics. Where a record is lost, result.json may still have them."""
        progress = self._progress
        history = self.result["history"]
        kept = folder.keep_records(progress.record_count, progress.step)
        progress.record_count = len(kept)
        known = {r["epoch"]: r["metrics"] for r in (*kept, progress.last_epoch) if r and r["kind"] == "epoch"}
        return [
            known.get(n + 1) or {key: values[n] for key, values in history.items() if n < len(values)}
            for n in range(progress.epochs)
        ]

    def add(self, kind: Kind, epoch: int, metrics: Metrics, details: Record | None = None) -> Record:
        self.flush()
        record = self._append(kind, self._progress.step, epoch, metrics, details or {})
        if kind == "epoch" and epoch:
            self._progress.epochs = epoch
            self._progress.last_epoch = record
            self._epochs.append(metrics)
        return record

    def log(self, name: str, value: float | Tensor, epoch: int) -> None:
        """A tensor is read only by `flush`, so that the host need not wait for the device."""
        if self._folder:
            kind: Kind = "system" if name.startswith(_SYSTEM) else "logged"
            kept = value.detach().clone() if isinstance(value, Tensor) else value
            self._logged[kind, self._progress.step, epoch][name.removeprefix(_SYSTEM)] = kept

    def flush(self) -> None:
        for (kind, step, epoch), values in self._logged.items():
            self._append(kind, step, epoch, {name: float(value) for name, value in values.items()}, {})
        self._logged.clear()

    def _append(self, kind: Kind, step: int, epoch: int, metrics: Metrics, details: Record) -> Record:
        progress = self._progress
        progress.elapsed = time.monotonic() - self._started
        record: Record = {
            "kind": kind,
            "step": step,
            "epoch": epoch,
            "time": round(time.time(), 3),
            "elapsed": round(progress.elapsed, 3),
            "metrics": metrics,
        }
        record.update(details)
        progress.record_count += 1
        if self._folder:
            self._folder.append_record(record)
        return record

    def is_due(self) -> bool:
        """result.json holds the whole history, so a run of many short epochs cannot write it after each."""
        has_grown = len(self._epochs) - self._written_epochs >= len(self._epochs) // 10
        is_first_save = self.result.get("checkpoint_step") is None
        return has_grown or is_first_save or time.monotonic() - self._written_at > _SECONDS_BETWEEN_RESULTS

    def update(self, fields: Result) -> None:
        self._refresh(fields)
        if self._folder:
            self._folder.write_result(self.result)

    def close(self, outcome: Outcome, fields: Result) -> None:
        self._refresh(fields)
        if self._folder:
            self._folder.write_outcome(outcome, self.result)
        self.result |= outcome.as_result()

    def _refresh(self, fields: Result) -> None:
        progress = self._progress
        epochs = self._epochs
        self._written_at = time.monotonic()
        self._written_epochs = len(epochs)
        progress.elapsed = time.monotonic() - self._started
        keys = dict.fromkeys([*self.result["history"], *(key for metrics in epochs for key in metrics)])
        keys.pop("peak_memory_mib", None)
        seconds = {phase: progress.seconds.get(phase, 0.0) for phase in ("data", "compute", *_SYNC_PHASES)}
        self.result |= {
            "steps": progress.step,
            "stopped_early": progress.stopped_early,
            "elapsed": progress.elapsed,
            "seconds": seconds | {"sync": sum(seconds[phase] for phase in _SYNC_PHASES)},
            "history": {key: [metrics.get(key) for metrics in epochs] for key in keys},
        }
        self.result |= fields
        if last := progress.last_epoch:
            train = {
                k.removeprefix("train_"): v for k, v in last["metrics"].items() if k.startswith("train_")
            }
            self.result |= {"train": train | {"count": last["images"]}, "ranks": last["ranks"]}
