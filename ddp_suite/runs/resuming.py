"""Deciding, from what a folder holds, whether a job is new, continues a run, or has nothing to do."""

import signal
import socket
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

from ddp_suite.errors import JobError, UserError
from ddp_suite.runs.config import Config, differences, without_free_keys
from ddp_suite.runs.files import read_json
from ddp_suite.runs.folder import RunFolder
from ddp_suite.runs.job import Job, Start
from ddp_suite.runs.keys import Trait, keys_with
from ddp_suite.runs.logs import log
from ddp_suite.runs.records import Result, pause_key

_LENGTH = ("trainer.epochs", "trainer.max_steps", "trainer.time_budget", "trainer.step_budget")
_ANOTHER_LENGTH = "For another length, add trainer.time_budget=null and trainer.step_budget=N."


def claim(job: Job) -> Job:
    """Rank 0's look at the folder, which refuses it or says what it holds."""
    if job.refusal:
        raise UserError(job.refusal)
    starts: dict[Start, Callable[[Job], Job]] = {
        Start.NEW: _new_run,
        Start.RESUME: _continued_run,
        Start.RESTART: _restarted_run,
    }
    return starts[job.start](job) if job.start else job


def _new_run(job: Job) -> Job:
    if job.folder.holds_run():
        resume = "True" if job.config.get("from_code") else "auto"
        raise UserError(
            f"{job.folder.path} already holds a run, which a new one never overwrites. "
            f"Continue it with resume={resume}, or choose another {_folder_key(job)}."
        )
    job.folder.refuse_files_in_the_way(_folder_key(job))
    return job


def _folder_key(job: Job) -> str:
    return "folder" if job.config.get("from_code") else "hydra.run.dir"


def run_to_resume(path: Path) -> RunFolder:
    """What `resume=PATH` names."""
    if not path.exists():
        raise UserError(f"Cannot resume {path}: there is no such folder. resume takes a run folder, or auto.")
    if path.is_file() and path.name != "last.pt":
        raise UserError(f"resume takes a run folder. To start a new run from {path.name}, use weights=FILE.")
    if (path / "sweep.json").exists():
        raise UserError(f"{path} is a sweep. Repeat its command with hydra.sweep.dir={path} to continue it.")
    return RunFolder(path.parents[1] if path.is_file() else path)


def config_after_a_move(run: RunFolder) -> Config:
    """If the folder in which the run was started is gone, what lay in it is looked for in the working one."""
    config = run.read_config()
    start = read_json(run.environment_file).get("working_folder")
    if not start or Path(start).exists():
        return config
    for section, key, prefix in (
        ("dataset", "root", ""),
        ("loader", "cache_dir", ""),
        ("mlflow", "tracking_uri", "sqlite:///"),
    ):
        path = str(config[section].get(key)).removeprefix(prefix)
        path = unquote(path) if prefix else path
        if Path(path).is_relative_to(start):
            config[section][key] = f"{prefix}{Path(path).relative_to(start)}"
    return config


def _continued_run(job: Job, wait_seconds: float = 2) -> Job:
    """`resume=auto`: go on with the folder's run if it has one."""
    folder = job.folder
    if not folder.holds_run():
        return _new_run(job)
    with folder.locked(wait_seconds):  # Refuses a run that is still going.
        stored = folder.read_config()
        earlier = folder.read_result()
    has_checkpoint = bool(folder.resumable_checkpoints())
    if not earlier and (has_checkpoint or folder.checkpoint("best").exists()):
        raise UserError(f"Cannot resume {folder.path}: result.json is gone. Start a new run with weights=.")
    is_finished = earlier.get("status") == "finished"
    if earlier.get("steps") or has_checkpoint or is_finished:
        _refuse_changes(stored, job.config, earlier)
    owes_test = job.scores_test and earlier.get("test_withheld")
    is_done = is_finished and not (_is_longer(stored, job.config, earlier) or owes_test)
    is_done |= bool(job.pause_at and pause_key(job.pause_at) in earlier.get("pauses", {}))
    if earlier.get("checkpoint_step") is not None and not (has_checkpoint or is_done):
        raise UserError(
            f"Cannot resume {folder.path}: it had reached step {earlier['steps']}, but checkpoints/last.pt "
            "is gone, and so is previous.pt. Put one back, or start a new run with weights=RUN_DIR."
        )
    if has_checkpoint:
        job = replace(job, typed=frozenset(), config=_read_as_before(job.config, stored))
    restarts = earlier.get("restarts", 0)
    return replace(job, earlier=earlier, has_checkpoint=has_checkpoint, is_done=is_done, restarts=restarts)


def _read_as_before(config: Config, stored: Config) -> Config:
    names = [key.removeprefix("dataset.") for key in keys_with(Trait.KEPT_ON_RESUME)]
    unset = [name for name in names if config["dataset"].get(name, "") is None]
    return config | {"dataset": config["dataset"] | {name: stored["dataset"].get(name) for name in unset}}


def _restarted_run(job: Job) -> Job:
    if job.begun_run and job.folder.read_result().get("id") != job.begun_run:
        raise not_visible(job.folder)
    # A former rank 0 that was cut off keeps the folder until its watchdog ends it.
    again = _continued_run(job, wait_seconds=job.config["backend"].get("timeout", 0) + 30)
    if again.earlier.get("status") == "diverged":
        raise JobError(f"The run in {job.folder.path} has diverged, which a restart cannot mend.")
    if again.earlier.get("status") == "interrupted" and again.earlier["signal"] == signal.SIGALRM:
        raise JobError(f"The run in {job.folder.path} has reached trainer.time_limit, and is not restarted.")
    if again.is_done:
        log.warning("The run had finished, but what its callbacks write at the end may be missing.")
    return replace(again, restarts=max(job.restarts, again.restarts) + 1)


def not_visible(folder: RunFolder) -> UserError:
    return UserError(
        f"Rank 0 is now on {socket.gethostname()}, which does not see the run in {folder.path}, and would "
        "start again from step 0. Keep the run's folder on storage that all hosts share."
    )


def _refuse_changes(stored: Config, config: Config, earlier: Result) -> None:
    free = keys_with(Trait.FREE_ON_RESUME)
    if changes := differences(without_free_keys(stored), without_free_keys(config), free):
        listed = "; ".join(f"{key} was {old} and would be {new}" for key, (old, new) in changes.items())
        raise UserError(
            f"Cannot resume with settings that the saved state does not fit: {listed}. "
            "To go on from these weights with other settings, start a new run with weights=RUN_DIR."
        )
    trainer = config["trainer"]
    if trainer.get("time_budget") not in (None, stored["trainer"].get("time_budget")):
        raise UserError(
            "Cannot resume with another trainer.time_budget: the run's steps were planned when it began. "
            + _ANOTHER_LENGTH
        )
    done = dict.fromkeys(("max_steps", "step_budget"), earlier["steps"])
    if not (trainer.get("time_budget") or trainer.get("step_budget")):
        done["epochs"] = -(-earlier["steps"] // earlier["steps_per_epoch"])
    elif trainer["epochs"] != stored["trainer"]["epochs"]:
        raise UserError(f"Under a budget, trainer.epochs does not set the run's length. {_ANOTHER_LENGTH}")
    for key, count in done.items():
        if isinstance(wanted := trainer.get(key), int) and wanted < count:
            raise UserError(
                f"Cannot resume with trainer.{key}={wanted}: the run has already reached {count}."
            )


def _is_longer(stored: Config, config: Config, earlier: Result) -> bool:
    can_go_on = bool(earlier["steps"]) and not earlier["stopped_early"]  # A probe takes no steps.
    return can_go_on and any(key in _LENGTH for key in differences(stored, config))
