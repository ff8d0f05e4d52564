"""`ddp-suite train`: one run, a resumed one, or a sweep."""

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from ddp_suite.errors import UserError
from ddp_suite.jobs import resuming
from ddp_suite.jobs.building.checking import settings
from ddp_suite.jobs.commands.sweep import Sweep, SweepStopped, swept_keys
from ddp_suite.jobs.config.arguments import Arguments, parse, quote, tidy
from ddp_suite.jobs.config.composing import (
    apply_overrides,
    compose,
    plain,
    shipped_defaults,
    with_absolute_paths,
    without_recipe_leftovers,
)
from ddp_suite.jobs.config.errors import explaining_config_errors
from ddp_suite.jobs.config.hydra_runs import run_main, run_once
from ddp_suite.jobs.config.search_path import GROUPS
from ddp_suite.jobs.job import OF_EACH_HOST, Job
from ddp_suite.jobs.outcome import announce_done, finish_tracking
from ddp_suite.launch.importing import importing_for_good
from ddp_suite.launch.placement import is_leader
from ddp_suite.runs.config import Config, is_under
from ddp_suite.runs.folder import RunFolder
from ddp_suite.tracking import background
from ddp_suite.tracking.destination import Destination

_SHOWING_FLAGS = {"--cfg", "-c", "--info", "-i", "--hydra-help"}


def train(typed: list[str]) -> int:
    arguments, started = tidy("train", typed), time.time()
    if _SHOWING_FLAGS & {flag.partition("=")[0] for flag in arguments.flags}:
        run_main([*arguments.flags, *arguments.overrides], lambda _: None)
        return 0
    if arguments.value("resume") not in (None, "auto"):
        return _resume(arguments)
    arguments = _allowing_swept_groups_keys(arguments)
    first = compose([text for text in arguments.overrides if not parse(text).is_sweep_override()])
    HydraConfig.instance().set_config(first)
    if {"-m", "--multirun"} & set(arguments.flags) or "MULTIRUN" in str(first.hydra.mode):
        with _output_folder(first, "hydra.sweep.dir") as folder:
            return _sweep(arguments, Sweep.begin(folder, first, arguments, is_leader()))
    with _output_folder(first, "hydra.run.dir") as folder:
        return int(run_once(first, folder, lambda composed: _single(composed, arguments.command, started)))


@contextmanager
def _output_folder(composed: DictConfig, key: str) -> Iterator[Path]:
    """Hydra makes its folder on every rank. Only rank 0's may stay, and only if something is in it."""
    with tempfile.TemporaryDirectory() as elsewhere:
        folder = Path(OmegaConf.select(composed, key) if is_leader() else elsewhere).expanduser().absolute()
        fresh = [path for path in (folder, *folder.parents) if not path.exists()]
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"Cannot make {folder}: {error.strerror}. Choose another {key}.") from error
        try:
            yield folder
        finally:
            for path in fresh:
                with suppress(OSError):
                    path.rmdir()


def _allowing_swept_groups_keys(arguments: Arguments) -> Arguments:
    """`model=resnet18,resnet50 model.stem=small`: Hydra would look for `stem` in the default model."""
    recipe = [text for text in arguments.overrides if text.startswith("experiment=") and "," not in text]
    if not (recipe or arguments.flags):
        return arguments
    groups = tuple(f"{key}." for key in swept_keys(compose(recipe), arguments.overrides) if key in GROUPS)
    return replace(
        arguments, overrides=["++" * text.startswith(groups) + text for text in arguments.overrides]
    )


def job_config(composed: DictConfig) -> Config:
    """Inside Hydra's task function."""
    node = HydraConfig.get()
    with explaining_config_errors():
        config = without_recipe_leftovers(plain(composed, node), list(node.overrides.task))
    return with_absolute_paths(config, Path(node.runtime.cwd))


def _single(composed: DictConfig, command: str, started: float) -> int:
    config = job_config(composed)
    if config["resume"] not in (None, "auto"):
        raise UserError("Give resume=RUN_DIR on the command line. A file can only say `resume: auto`.")
    job = Job(
        "train", config | {"resume": None}, HydraConfig.get().runtime.output_dir, command, started=started
    )
    return _run(job, resuming.continued_run if config["resume"] else resuming.new_run)


def _resume(arguments: Arguments) -> int:
    """Only rank 0 may be able to see the folder, so until then the job is just the command line."""
    overrides = [text for text in arguments.overrides if parse(text).key_or_group != "resume"]
    if arguments.flags or any(text.startswith(("hydra", "experiment")) for text in overrides):
        raise UserError(
            "resume=RUN_DIR keeps its folder and config: leave out --multirun, experiment and hydra.*."
        )
    keys = {text: parse(text).key_or_group for text in overrides}
    own = [text for text in overrides if is_under(keys[text], (*OF_EACH_HOST, "backend.timeout"))]
    config = with_absolute_paths(apply_overrides(shipped_defaults(), own), Path.cwd())
    config["resume_with"] = [text for text in overrides if text not in own]  # For ranks to compare.
    folder = str(Path(arguments.value("resume") or "").absolute())
    job = Job("train", config, folder, arguments.command, host_keys=[keys[text] for text in own])
    return _run(job, lambda job: _stored_run(job, overrides))


def _stored_run(job: Job, overrides: list[str]) -> Job:
    """`resume=RUN_DIR`: the folder's own config, with the command line's changes."""
    path = job.folder.path
    if not path.exists():
        raise UserError(f"Cannot resume {path}: there is no such folder. resume takes a run folder, or auto.")
    if path.is_file():
        if path.name != "last.pt":
            raise UserError(
                f"resume takes a run folder. To start a new run from {path.name}, use weights=FILE."
            )
        path = path.parents[1]
    if (path / "sweep.json").exists():
        raise UserError(f"{path} is a sweep. Repeat its command with hydra.sweep.dir={path} to continue it.")
    stored = RunFolder(path).read_config()
    if stored.get("from_code"):
        raise UserError("This run was made by ddp_suite.fit. Continue it from its script, with resume=True.")
    config = with_absolute_paths(apply_overrides(stored, overrides), Path.cwd())
    return resuming.continued_run(replace(job, config=config, folder_path=str(path)))


def _run(job: Job, settle: Callable[[Job], Job]) -> int:
    if is_leader() and settings(Destination, "mlflow", job.config["mlflow"]).enabled:
        background.start()
    with importing_for_good():  # Only now: the sender imports MLflow meanwhile.
        from ddp_suite.jobs.ranks.starting import run_job

    job, ending = run_job(job, settle)
    if job.is_done:
        announce_done(job)
    elif is_leader() and ending.exit_status != UserError.exit_status:
        finish_tracking([job.folder], settings(Destination, "mlflow", job.config["mlflow"]))
    return ending.exit_status


def _sweep(arguments: Arguments, sweep: Sweep) -> int:
    def task(composed: DictConfig) -> float:
        return sweep.run_job(lambda: job_config(composed))

    stop_signal = 0
    try:
        run_main(
            [*arguments.flags, *arguments.overrides, f"hydra.sweep.dir={quote(str(sweep.folder.path))}"], task
        )
    except SweepStopped as stopped:
        stop_signal = stopped.signal
    except KeyboardInterrupt:
        stop_signal = 2
    except BaseException:
        sweep.end(0, has_crashed=True)
        raise
    return sweep.end(stop_signal)
