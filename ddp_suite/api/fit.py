"""Training from code: objects in place of a config, in the calling process."""

import builtins
import copy
import inspect
import itertools
import signal
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import Dataset

from ddp_suite.api.describing import config_of, describe, plain
from ddp_suite.backends import Backend, auto
from ddp_suite.backends.runtime import Runtime
from ddp_suite.callbacks import Callback, Checkpoints, Console, MLflow, Plots
from ddp_suite.checking import check_fields, checked_value, settings
from ddp_suite.data import Augment, Preprocessing, SampleTable, Source
from ddp_suite.data.builder import DataBuilder
from ddp_suite.data.images import StoredImages
from ddp_suite.data.settings import DatasetSettings, LoaderSettings
from ddp_suite.errors import UserError
from ddp_suite.jobs.process import Process
from ddp_suite.jobs.ranks.agreement import agree_on
from ddp_suite.jobs.ranks.rank import run_rank
from ddp_suite.jobs.ranks.train import TrainRunner
from ddp_suite.launch.placement import Placement
from ddp_suite.launch.signals import StopRequest
from ddp_suite.launch.watchdog import Sign
from ddp_suite.models.weights import own_preprocessing
from ddp_suite.reports.announce import announce
from ddp_suite.runs.config import Config
from ddp_suite.runs.credentials import concealed
from ddp_suite.runs.folder import RunFolder
from ddp_suite.runs.job import Job, Start
from ddp_suite.runs.logs import JobLog, log, log_to_console
from ddp_suite.runs.outcome import Outcome
from ddp_suite.runs.records import Result
from ddp_suite.tasks import Classification, Metric, Task
from ddp_suite.tracking.background import finish_tracking
from ddp_suite.tracking.destination import Destination, settle_section
from ddp_suite.training import DdpSync, cosine
from ddp_suite.training.checkpoint import Checkpoint, find_checkpoint, load_checkpoint
from ddp_suite.training.components import (
    Components,
    load_task,
    seed_initial_weights,
    set_up_task,
    trainer_settings,
)
from ddp_suite.training.optimizers import OptimizerFactory
from ddp_suite.training.publishing import save_models_later
from ddp_suite.training.schedules import Curve, ScheduleSettings
from ddp_suite.training.seen import training_source
from ddp_suite.training.settings import TrainerSettings
from ddp_suite.training.sync import GradientSync

_SGD = partial(torch.optim.SGD, lr=0.05, momentum=0.9, weight_decay=5e-4)
_Section = Mapping[str, Any] | None


def fit(
    model: nn.Module,
    data: Source | SampleTable | Dataset[Any],
    folder: str | Path,
    *,
    optimizer: Callable[..., Optimizer] = _SGD,
    groups: Sequence[Mapping[str, Any]] = (),
    scheduler: Curve | Callable[[Optimizer], LRScheduler] | None = None,
    task: Task | None = None,
    loss: Callable[[Tensor, Tensor], Tensor] | None = None,
    metrics: Mapping[str, Metric | Callable[..., Any]] | None = None,
    augment: Augment | None = None,
    sync: GradientSync | None = None,
    backend: Backend | None = None,
    callbacks: Sequence[Callback] = (),
    trainer: _Section = None,
    schedule: _Section = None,
    dataset: _Section = None,
    loader: _Section = None,
    mlflow: _Section = None,
    seed: int = 0,
    resume: bool = False,
) -> Result:
    """Train a copy of `model`, load the best weights into it, and return `folder`'s result.json.

    Under a launcher every rank calls this. Without one, the run is serial. docs/python.md has the arguments.
    """
    started = time.time()
    process = Process(is_ours=False)
    run = RunFolder(Path(folder).absolute())
    backend = copy.copy(backend) if backend else auto()  # The sync and the model's trial change it.
    sync = sync or DdpSync()
    augment = augment or Augment()
    task = Classification() if task is None else task
    loss = task.default_loss() if loss is None else loss
    scheduler = scheduler or cosine()
    rules = [dict(rule) for rule in groups]
    # As on the command line, a cosine begins with a warm-up.
    schedule = ({"warmup_epochs": "auto"} if isinstance(scheduler, cosine) else {}) | dict(schedule or {})
    named_metrics = {name: m if isinstance(m, Metric) else Metric(m) for name, m in (metrics or {}).items()}
    for part in (backend, sync, augment, *callbacks):
        check_fields(type(part).__name__, part)
    _refuse_misuse(model, optimizer, dataset or {}, backend, process.placement)
    sync.configure(backend)
    sections: dict[str, Any] = {
        "trainer": settings(TrainerSettings, "trainer", trainer or {}),
        "dataset": settings(DatasetSettings, "dataset", dataset or {}),
        "loader": settings(LoaderSettings, "loader", loader or {}),
        "mlflow": settings(Destination, "mlflow", _without_secrets(settle_section(mlflow or {}, Path.cwd()))),
    }
    factory = OptimizerFactory(optimizer, groups=rules)
    schedule_settings = settings(ScheduleSettings, "schedule", schedule, make=_schedule_maker(scheduler))
    usual = [
        Checkpoints(f"val_{task.main_metric}"),
        Console(),
        Plots(),
        MLflow(sections["mlflow"], process.sender),
    ]
    named_callbacks = _by_name(usual, callbacks)
    data_builder = DataBuilder(
        lambda _: data,
        _cache_name(data, run),
        sections["dataset"],
        sections["loader"],
        started,
        task.is_multilabel,
    )

    objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "task": task, "loss": loss}
    config = config_of(objects | {"augment": augment, "sync": sync, "backend": backend}, sections)
    config |= {"schedule": plain(schedule), "seed": checked_value("seed", seed, int)}
    config["optimizer"] |= {"groups": plain(rules)} if rules else {}
    config["task"]["metrics"] = {name: describe(m.function)["made_by"] for name, m in named_metrics.items()}

    def build(ranks: int, source: Source | None) -> Components:
        kept = {key: job.config["dataset"][key] for key in ("duplicates", "groups")}  # A resumed run's.
        data_builder.settings = replace(data_builder.settings, **kept)
        source = source or training_source(job, data_builder, Checkpoint())
        seed_initial_weights(config["seed"])
        own = copy.deepcopy(model)  # Devices, layouts and IPEX all change a model in place.
        known = (
            Preprocessing(**job.earlier["preprocessing"]) if job.has_checkpoint else own_preprocessing(own)
        )
        prepared = data_builder.prepare(source, data_builder.preprocessing(source, known, job.has_checkpoint))
        set_up_task(task, loss, named_metrics, prepared)
        components = Components(
            model=own,
            data=prepared,
            augment=augment,
            task=task,
            optimizer=factory,
            schedule=schedule_settings,
            sync=sync,
            callbacks=named_callbacks,
            settings=trainer_settings(job),
            seed=config["seed"],
        )
        components.check(job, backend, ranks)
        return components

    start = Start.RESUME if resume else Start.NEW
    typed = frozenset(f"dataset.{key}" for key in dataset or ())
    job = Job(_without_secrets(config), run, "ddp_suite.fit", start, typed=typed, started=started)
    with closing(process), _keeping_torchs_settings():
        if _is_interactive() and not resume and process.placement.world_size == 1:
            _move_aside(run)
        job = agree_on(job, process)
        runner = _FitRunner(job, process, backend, data_builder, build)
        outcome = run_rank(job, lambda *_: runner, process)
    if not _gives_a_result(outcome):
        raise SystemExit(outcome.exit_status) if outcome.status == "interrupted" else outcome.as_error()
    if not runner.best:  # A probe was stopped.
        return runner.result
    model.eval().load_state_dict(runner.best["model"])
    load_task(task, runner.best)
    return runner.result


def _is_interactive() -> bool:
    """At a prompt or in a notebook, where no batch system waits for an exit status."""
    return hasattr(sys, "ps1") or hasattr(builtins, "__IPYTHON__")


def _gives_a_result(outcome: Outcome) -> bool:
    is_out_of_time = outcome.status == "interrupted" and outcome.signal == signal.SIGALRM
    return outcome.is_finished or (is_out_of_time and _is_interactive())


def _move_aside(run: RunFolder) -> None:
    """So that a cell can be run again. A folder with anything else in it is refused as usual."""
    if run.holds_only_a_run() and run.read_result() and not Path.cwd().is_relative_to(run.path):
        names = (run.path.with_name(f"{run.path.name}.{number}") for number in itertools.count(1))
        with run.locked():
            earlier = run.path.rename(next(name for name in names if not name.exists()))
        log_to_console()
        log.warning("The earlier run is now in %s.", earlier)


def _without_secrets(config: Config) -> Config:
    """Nothing is built from it, so they need not be kept."""
    return concealed(config, keep=lambda *_: None)


@contextmanager
def _keeping_torchs_settings() -> Iterator[None]:
    """A backend sets them for the whole process, which here is the user's."""
    threads = torch.get_num_threads()
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    only_warns = torch.is_deterministic_algorithms_warn_only_enabled()
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        torch.use_deterministic_algorithms(is_deterministic, warn_only=only_warns)


class _FitRunner(TrainRunner):
    """Every rank also gets the result and the best weights, even of a run that had finished before."""

    def run(self, runtime: Runtime, stop: StopRequest, job_log: JobLog) -> Outcome:
        job = self._job
        result = Result()
        best = Checkpoint()
        outcome = Outcome() if job.is_done else super().run(runtime, stop, job_log)
        if runtime.world.is_leader:
            destination = Destination(**job.config["mlflow"])
            if job.is_done:
                announce(job.folder, job.earlier, was_done=True)
            if job.is_done and destination.enabled and destination.asks_more_of(job.folder):
                with runtime.watchdog.during("packing the model"):
                    self._send_model(destination)
            with runtime.watchdog.during("waiting for MLflow", Sign.NONE):
                finish_tracking(self._process.sender, [job.folder], destination)
            result = job.folder.read_result()
            if _gives_a_result(outcome) and (outcome.is_finished or result["steps"]):
                best = load_checkpoint(find_checkpoint(job.folder.path))
        self.result, self.best = runtime.world.broadcast((result, best))
        return outcome

    def _send_model(self, destination: Destination) -> None:
        run = self._job.folder
        if not run.has_current_classifier():
            best = load_checkpoint(find_checkpoint(run.path))
            model = self._components.plain_model().eval()
            model.load_state_dict(best["model"])
            load_task(self._components.task, best)
            save_models_later(run, model, self._components.task, self._components.data.preprocessing)
        self._process.sender.send_again(run, destination)


def _refuse_misuse(
    model: object, optimizer: object, dataset: Mapping[str, Any], backend: Backend, placement: Placement
) -> None:
    if not isinstance(model, nn.Module):
        raise UserError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    if isinstance(optimizer, Optimizer):
        raise UserError("optimizer must make one, as functools.partial(torch.optim.SGD, lr=0.1) does.")
    if "root" in dataset:
        raise UserError(
            "fit does not read dataset.root. Give it the data, as in ddp_suite.data.folder(ROOT)."
        )
    if backend.nproc not in ("auto", placement.world_size):
        raise UserError(
            f"fit starts no ranks. For {backend.nproc}, run the script under torchrun or mpiexec."
        )
    if backend.restarts:
        raise UserError("fit cannot restart your script. Run it under `torchrun --max-restarts N`.")
    if placement.world_size > 1 and torch.distributed.is_initialized():
        raise UserError(
            "There is a process group already, from init_process_group or from a fit that crashed. "
            "fit makes its own."
        )


def _schedule_maker(scheduler: Callable[..., Any]) -> Callable[[Optimizer], Any]:
    """A torch scheduler is made from the optimizer. A curve takes a rate and a moment."""
    parameters = inspect.signature(scheduler).parameters.values() if callable(scheduler) else ()
    needed = sum(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters)
    is_curve = needed == 2 and not inspect.isclass(scheduler) and not isinstance(scheduler, partial)
    if needed != 1 and not is_curve:
        raise UserError(
            "scheduler must be a curve, as in ddp_suite.training.cosine(), "
            "or make one from the optimizer, as functools.partial(StepLR, step_size=30) does."
        )
    return (lambda _: scheduler) if is_curve else scheduler


def _cache_name(data: object, run: RunFolder) -> str:
    """Runs on the same files share a cache."""
    files = getattr(data, "train", None)
    return (
        str(Path(files.path(0)).absolute())
        if isinstance(files, StoredImages) and len(files)
        else str(run.path)
    )


def _by_name(defaults: Sequence[Callback], given: Sequence[Callback]) -> dict[str, Callback]:
    """A given callback replaces the default of its kind. The names match saved state to callbacks."""
    named: dict[str, Callback] = {}
    for callback in (*(d for d in defaults if not any(isinstance(g, type(d)) for g in given)), *given):
        name = type(callback).__name__
        named[f"{name}{len(named)}" if name in named else name] = callback
    return named
