"""Making MLflow show what a folder holds.

What has been sent is asked of MLflow and not remembered in the folder, so sending again does no harm,
from a copy of the folder or to another store too.
"""

import re
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from mlflow import MlflowException
from mlflow.entities import Metric, Param

from ddp_suite.errors import JobError
from ddp_suite.runs.bench import BenchFolder
from ddp_suite.runs.credentials import hide_credentials
from ddp_suite.runs.files import read_csv, read_json, write_json
from ddp_suite.runs.folder import RunFolder
from ddp_suite.runs.logs import printable
from ddp_suite.runs.records import Record, Result
from ddp_suite.runs.sweep import Advice, SweepFolder
from ddp_suite.tracking import lineage, models, names
from ddp_suite.tracking.gpus import gpu_metrics
from ddp_suite.tracking.points import Points
from ddp_suite.tracking.store import LONGEST_VALUE, Store, as_key

_NOTE_TAG = "mlflow.note.content"
_CODE_WIDTH = 90
_POINTER = "The numbers are the rows of report.html and summary.csv, under Artifacts."


class SweepSender:
    def __init__(self, folder: SweepFolder, store: Store) -> None:
        self._folder = folder
        self._store = store
        self._run = store.sweep_run(folder)
        self._status = None

    def send(self) -> bool:
        folder = self._folder
        store = self._store
        run_id = self._run.info.run_id
        sweep = self._folder.read()
        if sweep["status"] != self._status:
            store.set_tags(
                run_id, {"status": sweep["status"], "folder": folder.path, "command": sweep["command"]}
            )
            if sweep["status"] != "running" and folder.summary_file.exists():
                self._send_outcome(sweep.get("verdict"), sweep.get("advice", []))
            store.set_status(run_id, sweep["status"])
            self._status = sweep["status"]
        return self._status != "running"

    def _send_outcome(self, verdict: str | None, advice: list[Advice]) -> None:
        folder = self._folder
        store = self._store
        run = self._store.client.get_run(self._run.info.run_id)
        best = _best_line(folder)
        scores = {
            name: float(value)
            for name, value in best.items()
            if value and (name.startswith(("val_", "test_")) or name == "images_per_second")
        }
        if best.get("status") == "finished":
            Points(store, run).send_finals(names.final_scores(scores, folder.summary_file.stat().st_mtime))
            store.set_tags(run.info.run_id, {"best_job": best["folder"]})
            if (job := RunFolder(folder.path / Path(best["folder"]).name)).result_file.exists():
                store.client.log_inputs(
                    run.info.run_id, [names.dataset(job.read_config(), job.read_result())]
                )
        # The UI shows this as the description, in Markdown. One that the user has added to stays.
        if verdict and run.data.tags.get(_NOTE_TAG, _POINTER).endswith(_POINTER):
            parts = [_as_markdown(verdict)]
            for step in advice:
                parts.append(_as_markdown(step["text"]))
                parts += [_as_code(step["command"])] if "command" in step else []
            note = "\n\n".join(parts)[: LONGEST_VALUE - len(_POINTER) - 2]
            store.set_tags(run.info.run_id, {_NOTE_TAG: f"{note}\n\n{_POINTER}"})
        for file in (folder.summary_file, folder.report_file):
            if file.is_file() and not file.is_symlink():
                store.send_file(run.info.run_id, file)


def _best_line(folder: SweepFolder) -> dict[str, str]:
    """The best run of the first row, if val has chosen that."""
    header, *cells = read_csv(folder.summary_file)
    lines = [dict(zip(header, own, strict=False)) for own in cells]
    scored = [line for line in lines if any(line[name] for name in line if name.startswith("val_"))]
    return min(scored, key=lambda line: (line.get("row") != "1", not line.get("verdict")), default={})


def _as_markdown(text: str) -> str:
    """MLflow's UI shows the backslash before some signs, so those go by number."""
    escaped = re.sub(r"[\\`*_\[\]>#!]", r"\\\g<0>", printable(text))
    return re.sub(r"[<&~|$@]|:(?!\s|$)", lambda sign: f"&#{ord(sign[0])};", escaped)


def _as_code(command: str) -> str:
    """In short lines, or the UI would widen the page and cut the verdict off."""
    lines = [""]
    for word in re.findall(r"""(?:'[^']*'|"[^"]*"|\S)+""", printable(command)):
        if lines[-1] and len(lines[-1]) + len(word) > _CODE_WIDTH:
            lines.append("")
        lines[-1] += f" {word}"
    return " \\\n".join(f"   {line}" for line in lines)


class BenchSender:
    def __init__(self, folder: BenchFolder, store: Store) -> None:
        self._folder = folder
        self._store = store

    def send(self) -> bool:
        """A benchmark's folder is written whole, so it is sent in one go."""
        folder = self._folder
        store = self._store
        record = self._folder.read()
        run = store.find_or_create_run(folder.path, record["id"], record["name"], record["started"])
        run_id = run.info.run_id
        time = int(record["started"] * 1000)
        metrics = [Metric(as_key(key), value, time, 0) for key, value in folder.figures().items()]
        if run.info.status != "FINISHED":
            params = [Param(*pair) for pair in names.params(folder.read_config()).items()]
            store.client.log_batch(run_id, metrics=metrics, params=params)
            tags = {key: record[key] for key in ("bench", "verdict", "command", "world_size")}
            store.set_tags(
                run_id, tags | record["backend"] | {"folder": folder.path} | store.destination.tags
            )
            store.send_artifacts(run_id, folder.path, record["started"])
            store.set_status(run_id, "finished", record["ended"])
        _note_delivery(folder, run_id, names.page(run), folder.ending())
        return True


class RunSender:
    def __init__(self, folder: RunFolder, store: Store, is_on_its_host: bool) -> None:
        self._folder = folder
        self._store = store
        self._client = store.client
        self._reads_gpus = is_on_its_host and store.destination.system_metrics
        result = folder.read_result()
        name = result["name"] or ""
        is_own = partial(lineage.continues, folder, result)
        parent = store.sweep_run(sweep) if (sweep := SweepFolder.around(folder)) else None
        name = names.child_name(name, folder.path) if result.get("sweep_id") else name
        run = store.find_or_create_run(folder.path, result["id"], name, result.get("started"), is_own, parent)
        self._run_id = run.info.run_id
        self._params = dict(run.data.params)
        self._is_a_copy = lineage.original(run, folder, result) is not None
        self._sent_lineage = run.data.tags.get(lineage.LINEAGE_TAG, "")
        self._followed: int | None = None
        self._offset = 0
        self._points = Points(store, run)
        self._steps_per_epoch = result.get("steps_per_epoch")
        self._has_dataset = bool(run.inputs and run.inputs.dataset_inputs)
        self._page = names.page(parent or run)
        _note_delivery(folder, self._run_id, self._page, None)

    def send(self) -> bool:
        """Send what is new. True once the run has ended and all of it is there."""
        folder = self._folder
        ending = Result() if folder.is_held() else folder.read_result()
        has_ended = ending.get("status", "running") != "running"
        # Each start of the run puts a new metrics.jsonl in place. Otherwise it only grows.
        file = folder.metrics_file.stat().st_ino if folder.metrics_file.exists() else 0
        if has_ended or file != self._followed:
            self._send_description(ending or folder.read_result())
            if not has_ended:
                self._store.set_status(self._run_id, "running")
            self._followed = file
            self._offset = 0
        lines, self._offset = folder.records_from(self._offset)
        records = list(filter(None, lines))
        points = [point for record in records for point in names.curve_points(record, self._steps_per_epoch)]
        if not has_ended and self._reads_gpus and records:
            points += gpu_metrics(records[-1]["step"])
        self._points.send_curves(points)
        if has_ended:
            self._points.send_finals(_final_scores(records) + names.totals(ending))
            self._send_ending(ending, max((r["time"] for r in records), default=ending.get("started")))
        return has_ended

    def _send_description(self, result: Result) -> None:
        config = self._folder.read_config()
        environment = read_json(self._folder.environment_file)
        choices = config["choices"]
        backend = dict(result["backend"] or {})
        git = environment.get("git", {})
        params = names.params(config)
        self._steps_per_epoch = result.get("steps_per_epoch")
        new = [Param(key, value) for key, value in params.items() if key not in self._params]
        self._client.log_batch(self._run_id, params=new)
        self._params = params | self._params
        # A param cannot change, so what a resume changed goes in tags.
        tags: dict[str, Any] = {
            f"resumed.{key}": value for key, value in params.items() if self._params.get(key, value) != value
        }
        tags |= {group: choices.get(group) for group in ("model", "dataset", "backend")}
        tags |= {key: backend.get(key) for key in ("device", "device_name", "collectives", "precision")}
        tags |= {key: result.get(key) for key in ("world_size", "parameters", "data_fingerprint")}
        tags |= {
            "folder": None if self._is_a_copy else self._folder.path,
            lineage.LINEAGE_TAG: max(lineage.lineage(result), self._sent_lineage, key=len) or None,
            "restarts": result["restarts"] or None,
            "command": environment.get("command"),
            "git_dirty": git.get("dirty"),
            "mlflow.source.git.commit": git.get("commit"),
        }
        self._store.set_tags(self._run_id, tags | self._store.destination.tags)
        if result.get("data_fingerprint") and not self._has_dataset:
            self._client.log_inputs(self._run_id, [names.dataset(config, result)])
            self._has_dataset = True

    def _send_ending(self, result: Result, ended: float | None) -> None:
        if result["mlflow_run_id"] != self._run_id:
            with suppress(JobError), self._folder.locked():
                self._folder.write_result(self._folder.read_result())
        self._store.set_tags(self._run_id, {"status": result["status"], "error": result["error"] or None})
        if not result["error"] and "error" in self._client.get_run(self._run_id).data.tags:
            self._client.delete_tag(self._run_id, "error")  # It was resumed, and has ended well.
        self._store.set_status(self._run_id, result["status"], ended)
        self._store.send_artifacts(self._run_id, self._folder.path, result.get("started", 0))
        if result["status"] == "finished" and (self._folder.path / models.NAME / "MLmodel").exists():
            self._send_classifier(result["steps"])
        _note_delivery(self._folder, self._run_id, self._page, [result["status"], result["steps"]])

    def _send_classifier(self, step: int) -> None:
        scores = self._points.in_place(_final_scores(self._folder.read_records()))
        run = self._client.get_run(self._run_id)
        model_id = models.log_classifier(self._client, run, self._folder.path / models.NAME, scores, step)
        if name := self._store.destination.register_as:
            models.register(self._client, name, self._run_id, model_id)


Sender = RunSender | SweepSender | BenchSender


def open_sender(path: Path, store: Store, is_on_its_host: bool = False) -> Sender:
    if SweepFolder(path).file.exists():
        return SweepSender(SweepFolder(path), store)
    if BenchFolder(path).file.exists():
        return BenchSender(BenchFolder(path), store)
    return RunSender(RunFolder(path), store, is_on_its_host)


def _note_delivery(folder: RunFolder, run_id: str, page: str, ending: list[Any] | None) -> None:
    with suppress(JobError):  # The folder may be a read-only copy.
        write_json(folder.delivery_file, {"run_id": run_id, "page": page, "sent": ending})


def may_pass(error: Exception) -> bool:
    """Whether asking again can help. It cannot once the store has understood and refused."""
    if isinstance(error, MlflowException):
        status = int(error.get_http_status_code())
        return status in (408, 429) or status >= 500
    return not isinstance(error, JobError)


def describe_error(error: Exception) -> str:
    return hide_credentials(str(error).strip().partition("\n")[0] or repr(error))[:400]


def _final_scores(records: list[Record]) -> list[Metric]:
    finals = [record for record in records if record["kind"] == "final"]
    return names.final_scores(finals[-1]["metrics"], finals[-1]["time"]) if finals else []
