"""Training from code: objects in place of a config, in the calling process."""

import copy
import inspect
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ddp_suite.backends import Backend, auto
from ddp_suite.backends.catalogue import require_working
from ddp_suite.callbacks import Callback, Checkpoints, Console, MLflow, Plots
from ddp_suite.data import Augment, FileImages, Source
from ddp_suite.data.builder import DataBuilder, DatasetSettings, LoaderSettings
from ddp_suite.errors import JobError, UserError
from ddp_suite.jobs.building.checking import check_fields, checked_value, settings
from ddp_suite.jobs.building.describing import config_of, plain
from ddp_suite.jobs.job import Job
from ddp_suite.jobs.logs import log_to_console
from ddp_suite.jobs.ranks.in_process import train_in_process
from ddp_suite.launch.placement import Placement, detect
from ddp_suite.runs.folder import Result
from ddp_suite.tracking.destination import Destination, settle_uri
from ddp_suite.training import CrossEntropy, DdpSync, cosine
from ddp_suite.training.optimizers import OptimizerRecipe
from ddp_suite.training.recipe import Recipe
from ddp_suite.training.schedules import Curve, ScheduleRecipe
from ddp_suite.training.settings import TrainerSettings
from ddp_suite.training.sync import GradientSync

_SGD = partial(torch.optim.SGD, lr=0.05, momentum=0.9, weight_decay=5e-4)
_Section = Mapping[str, Any] | None


def fit(
    model: nn.Module,
    data: Source,
    folder: str | Path,
    *,
    optimizer: Callable[..., Optimizer] = _SGD,
    scheduler: Curve | Callable[[Optimizer], LRScheduler] | None = None,
    loss: nn.Module | None = None,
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
    started, placement = time.time(), detect() or Placement()
    backend, sync, augment = backend or auto(), sync or DdpSync(), augment or Augment()
    loss, seed = CrossEntropy() if loss is None else loss, checked_value("seed", seed, int)
    scheduler = scheduler or cosine()
    schedule = _usual_schedule(scheduler) | dict(schedule or {})
    for part in (backend, sync, augment, *callbacks):
        check_fields(type(part).__name__, part)
    _refuse_misuse(model, optimizer, dataset or {}, backend, placement)
    sync.configure(backend)
    require_working(backend)
    log_to_console(placement.is_leader)
    tracking = dict(mlflow or {})
    tracking["tracking_uri"] = settle_uri(tracking.get("tracking_uri"), Path.cwd())
    sections: dict[str, Any] = {
        "trainer": settings(TrainerSettings, "trainer", trainer or {}),
        "dataset": settings(DatasetSettings, "dataset", dataset or {}),
        "loader": settings(LoaderSettings, "loader", loader or {}),
        "mlflow": settings(Destination, "mlflow", tracking),
    }
    rates = settings(ScheduleRecipe, "schedule", schedule, make=_schedule_maker(scheduler))
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loss": loss}
    config = config_of(parts | {"augment": augment, "sync": sync, "backend": backend}, sections)
    config |= {"schedule": plain(schedule), "seed": seed}

    def build_recipe(job: Job) -> Recipe:
        builder = DataBuilder(
            lambda: data, _cache_name(data), sections["dataset"], sections["loader"], started
        )
        source = builder.training_source()
        recipe = Recipe(
            copy.deepcopy(model),  # Devices, layouts and IPEX all change a model in place.
            builder.dataset(source, builder.preprocessing(source, getattr(model, "preprocessing", None))),
            augment,
            loss,
            OptimizerRecipe.of(optimizer),
            rates,
            sync,
            _by_name([Checkpoints(), Console(), Plots(), MLflow(sections["mlflow"])], callbacks),
            settings(TrainerSettings, "trainer", job.trainer_section()),
            seed,
        )
        recipe.check(placement.world_size)
        return recipe

    job = Job("train", config, str(Path(folder).absolute()), "ddp_suite.fit", started=started)
    result, weights = train_in_process(job, resume, build_recipe, backend, placement)
    if result["status"] == "interrupted":
        raise SystemExit(128 + result["signal"])
    if result["status"] != "finished":
        raise JobError(result["error"])
    model.eval().load_state_dict(weights)
    return result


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
    if placement.world_size > 1 and torch.distributed.is_initialized():
        raise UserError(
            "There is a process group already, from init_process_group or from a fit that crashed. "
            "fit makes its own."
        )


def _usual_schedule(scheduler: object) -> dict[str, Any]:
    """As on the command line, a cosine begins with a warm-up."""
    is_cosine = getattr(scheduler, "__code__", None) is cosine().__code__
    return {"warmup_epochs": "auto"} if is_cosine else {}


def _schedule_maker(scheduler: Callable[..., Any]) -> Callable[[Optimizer], Any]:
    """A torch scheduler is made from the optimizer. A curve takes a rate and a moment."""
    parameters = inspect.signature(scheduler).parameters.values() if callable(scheduler) else ()
    needed = sum(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters)
    is_curve = needed == 2 and inspect.isfunction(scheduler)
    if needed != 1 and not is_curve:
        raise UserError(
            "scheduler must be a curve, as in ddp_suite.training.cosine(), "
            "or make one from the optimizer, as functools.partial(StepLR, step_size=30) does."
        )
    return (lambda _: scheduler) if is_curve else scheduler


def _cache_name(data: Source) -> str:
    """Runs on the same files share a cache."""
    files = getattr(data, "train", None)
    return str(Path(files.path(0)).absolute()) if isinstance(files, FileImages) and len(files) else ""


def _by_name(defaults: Sequence[Callback], given: Sequence[Callback]) -> dict[str, Callback]:
    """A given callback replaces the default of its kind. The names match saved state to callbacks."""
    named: dict[str, Callback] = {}
    for callback in (*(d for d in defaults if not any(isinstance(g, type(d)) for g in given)), *given):
        name = type(callback).__name__
        named[f"{name}{len(named)}" if name in named else name] = callback
    return named
