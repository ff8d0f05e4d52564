"""What one rank does in a training job."""

import shlex
import time
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

from ddp_suite.backends import Backend
from ddp_suite.backends.runtime import Runtime
from ddp_suite.errors import UserError, some
from ddp_suite.jobs.job import Job
from ddp_suite.jobs.logs import log, logging_to
from ddp_suite.jobs.outcome import announce, run_name
from ddp_suite.jobs.ranks.banner import describe_setting
from ddp_suite.jobs.ranks.work import Work
from ddp_suite.launch.signals import StopRequest
from ddp_suite.runs.config import differences
from ddp_suite.runs.environment import describe_environment
from ddp_suite.runs.files import read_json, write_json
from ddp_suite.runs.folder import Result, blank_result
from ddp_suite.training.checkpoint import Checkpoint, load_checkpoint
from ddp_suite.training.exact import ExactSync
from ddp_suite.training.recipe import Recipe
from ddp_suite.training.trainer import Run, Trainer


class TrainingWork(Work):
    def __init__(self, job: Job, recipe: Recipe, is_leader: bool) -> None:
        self._job, self._recipe, self.source = job, recipe, recipe.dataset.source
        if job.has_checkpoint:
            _refuse_other_data(job, recipe)
        self._checkpoint = _last_checkpoint(job) if job.has_checkpoint and is_leader else None
        self._held = ExitStack()  # Not a `with` block: a failure is recorded before the folder is let go.
        self._unfinished: Result | None = None
        self._trainer: Trainer | None = None

    def run(self, backend: Backend, runtime: Runtime, stop: StopRequest) -> int:
        job, team = self._job, runtime.team
        fingerprints = team.gather(self._recipe.dataset.fingerprint)
        if odd := [rank for rank, theirs in enumerate(fingerprints) if theirs != fingerprints[0]]:
            raise UserError(f"Rank {some(odd)} has other data than rank 0. Is the copy on its host whole?")
        if team.is_leader:
            self._take_folder()
        checkpoint, self._checkpoint = team.share(self._checkpoint), None
        state = checkpoint["training"] if checkpoint else None
        if checkpoint:
            self._recipe.model.load_state_dict(checkpoint["training"].get("model", checkpoint["model"]))
        result = self._first_result(runtime, checkpoint)
        if team.is_leader:
            self._begin_record(backend, runtime, result)
        self._unfinished = result
        started = time.monotonic() - (time.time() - job.started)
        self._trainer = Trainer(
            self._recipe, runtime, Run(job.folder, job.config, result, state, stop, started)
        )
        result, self._unfinished = self._trainer.fit(), None
        with self._held:
            if team.is_leader:
                announce(job.folder, result)
        return {"finished": 0, "interrupted": 128 + (result["signal"] or 0)}.get(result["status"], 1)

    def record_failure(self, message: str) -> None:
        with self._held:
            if self._unfinished and self._trainer:
                self._trainer.end("failed", message)
            elif self._unfinished:
                self._job.folder.write_result(self._unfinished | {"status": "failed", "error": message})

    def _take_folder(self) -> None:
        folder, held = self._job.folder, self._held
        held.enter_context(folder.locked())
        now, then = folder.read_result(), self._job.earlier
        if any(now.get(key) != then.get(key) for key in ("id", "steps", "resumed_at_steps")):
            raise UserError(
                f"Another process has just run in {folder.path}. Try again, or use another folder."
            )
        held.enter_context(logging_to(folder.path / "train.log"))

    def _first_result(self, runtime: Runtime, checkpoint: Checkpoint | None) -> Result:
        job, recipe, ranks = self._job, self._recipe, runtime.team.size
        batch_size = recipe.order(ranks).batch_size
        kept = ("id", "started", "mlflow_run_id", "sweep_id", "name", "resumed_at_steps")
        result: Result = blank_result() | {"started": job.started, "sweep_id": job.sweep_id}
        result["name"] = run_name(job, f"{ranks}x{runtime.device.type}")
        result |= job.earlier if checkpoint else {key: job.earlier[key] for key in kept if key in job.earlier}
        return result | {
            "status": "running",
            "error": None,
            "val": None,
            "test": None,
            "resumed_at_steps": result["resumed_at_steps"] + ([checkpoint["step"]] if checkpoint else []),
            "world_size": ranks,
            "backend": runtime.describe(),
            "classes": recipe.dataset.classes,
            "batch_size": batch_size,
            "steps_per_epoch": recipe.order(ranks).steps_per_epoch,
            "micro_batch_size": -(-batch_size // recipe.shards_per_step(ranks)),
            "parameters": recipe.parameter_count,
            "preprocessing": asdict(recipe.dataset.preprocessing),
            "data_fingerprint": recipe.dataset.fingerprint,
            "skipped_files": recipe.dataset.source.skipped_files,
            "image_counts": {name: len(images) for name, images in recipe.dataset.splits.items()},
        }

    def _begin_record(self, backend: Backend, runtime: Runtime, result: Result) -> None:
        job, folder = self._job, self._job.folder
        changes = differences(folder.read_config(), job.config, ["choices"]) if job.has_checkpoint else {}
        environment = describe_environment(job.command, result["backend"]["device_name"])
        if first := read_json(folder.environment_file):
            environment = first | {"resumed": [*first.get("resumed", []), environment]}
        if not job.earlier:
            folder.write_config(job.config)
        folder.write_result(result)
        if job.earlier:  # Last, or a kill in between would leave a longer run that says it has finished.
            folder.write_config(job.config)
        write_json(folder.environment_file, environment)
        self._log_start(backend, runtime, result)
        if job.has_checkpoint:
            self._log_resume(result, changes)

    def _log_start(self, backend: Backend, runtime: Runtime, result: Result) -> None:
        log.info("%s", describe_setting(self._job, self._recipe, backend, runtime))
        if result["batch_size"] < 2 * runtime.team.size:
            log.warning("Shards have at least 2 images, so some ranks will idle. Raise trainer.batch_size.")
        log.info("Folder: %s", shlex.quote(str(self._job.folder.path)))

    def _log_resume(self, result: Result, changes: dict[str, tuple[Any, Any]]) -> None:
        listed = "".join(f"; {key} was {old} and is now {new}" for key, (old, new) in changes.items())
        log.info("Resuming at step %d%s", result["resumed_at_steps"][-1], listed)
        if "trainer.epochs" in changes:
            log.info("The learning-rate schedule is laid over the new length.")
        numerics = ("device_name", "precision", "threads", "ipex", "channels_last")
        changed = [key for key in numerics if result["backend"][key] != self._job.earlier["backend"][key]]
        if changed and isinstance(self._recipe.sync, ExactSync):
            log.warning("With another %s, the bits will not be an unbroken run's.", " and ".join(changed))


def _refuse_other_data(job: Job, recipe: Recipe) -> None:
    if recipe.dataset.fingerprint != job.earlier["data_fingerprint"]:
        counts = {name: len(images) for name, images in recipe.dataset.splits.items()}
        raise UserError(
            f"Cannot resume: the data in {job.config['dataset']['root']} is not what this run "
            "was trained on. "
            f"Its images, labels or classes differ (then {job.earlier['image_counts']}, now {counts}). "
            "Restore it, or start a new run from weights=RUN_DIR."
        )


def _last_checkpoint(job: Job) -> Checkpoint:
    path = job.folder.checkpoint("last")
    checkpoint = load_checkpoint(path)
    if "training" not in checkpoint or checkpoint["data_fingerprint"] != job.earlier["data_fingerprint"]:
        raise UserError(
            f"{path} is not this run's last checkpoint. Start a new run from it with weights=FILE."
        )
    return checkpoint
