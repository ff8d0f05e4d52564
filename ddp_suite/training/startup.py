"""Before the first step: opening the run's folder, and saying what the run really uses."""

import secrets
import shlex
import textwrap
from typing import Any

from ddp_suite.backends import Backend
from ddp_suite.backends.runtime import Runtime
from ddp_suite.checking import settings
from ddp_suite.data.loader import choose_workers
from ddp_suite.errors import UserError
from ddp_suite.launch.placement import OWN
from ddp_suite.runs.config import Config, differences, model_name
from ddp_suite.runs.environment import describe_environment
from ddp_suite.runs.files import read_json, write_json
from ddp_suite.runs.job import Job
from ddp_suite.runs.logs import log, wrapped
from ddp_suite.runs.records import Result, blank_result, has_same_inputs
from ddp_suite.tasks import Task
from ddp_suite.training.checkpoint import Checkpoint
from ddp_suite.training.components import Components
from ddp_suite.training.exact import ExactSync
from ddp_suite.training.settings import TrainerSettings

_FEW_IMAGES = 16
_KEPT_WITHOUT_A_CHECKPOINT = (
    "id",
    "started",
    "mlflow_run_id",
    "sweep_id",
    "name",
    "resumed_at_steps",
    "lineage",
    "pauses",
)


def check_same_data(job: Job, components: Components) -> None:
    if not has_same_inputs(job.earlier, _fingerprints(components)):
        raise UserError(
            f"Cannot resume: the data in {job.config['dataset']['root']} is not what this run was trained "
            f"on. Its images, labels or classes differ (then {job.earlier['image_counts']}, now "
            f"{components.data.image_counts()}). Restore it, or start a new run from weights=RUN_DIR."
        )


def _fingerprints(components: Components) -> Result:
    data = components.data
    return {"data_fingerprint": data.fingerprint, "content_fingerprint": data.content_fingerprint}


def first_result(job: Job, components: Components, runtime: Runtime, checkpoint: Checkpoint | None) -> Result:
    name = job.run_name(f"{runtime.world.size}x{runtime.device.type}")
    earlier: Any = {k: v for k, v in job.earlier.items() if checkpoint or k in _KEPT_WITHOUT_A_CHECKPOINT}
    result: Result = blank_result() | {"started": job.started, "sweep_id": job.sweep_id, "name": name}
    result["history"] = {key: [] for key in _usual_metrics(components.task)}
    result["start_weights_hash"] = components.ancestry.weights_hash
    result |= earlier
    if checkpoint:
        result["resumed_at_steps"] = [*result["resumed_at_steps"], checkpoint["step"]]
        result["checkpoint_step"] = checkpoint["step"]
    if job.earlier:  # From here on, a copy of the folder would be another run.
        result["lineage"] = [*result["lineage"], secrets.token_hex(3)]
    result |= {"status": "running", "error": None, "val": None, "test": None, "restarts": job.restarts}
    result.pop("test_withheld", None)
    if not job.scores_test and "test" in components.data.splits:
        result["test_withheld"] = True
    return result | describe_run(components, runtime)


def _usual_metrics(task: Task) -> list[str]:
    """The history has these even where they are not measured, as without a val split."""
    return [*(f"train_{name}" for name in task.training_metrics), "val_loss", f"val_{task.main_metric}", "lr"]


def check_untouched(job: Job) -> None:
    """Since the job looked at its folder. Call it with the folder's lock held."""
    now = job.folder.read_result()
    if any(now.get(key) != job.earlier.get(key) for key in ("id", "steps", "resumed_at_steps")):
        raise UserError(
            f"Another process has just run in {job.folder.path}. Try again, or use another folder."
        )


def begin_record(
    job: Job, components: Components, backend: Backend, runtime: Runtime, result: Result
) -> None:
    folder = job.folder
    used = runtime.describe()
    stored = folder.read_config() if job.has_checkpoint else job.config
    environment = describe_environment(job.command, used["device_name"])
    if first := read_json(folder.environment_file):
        environment = first | {"resumed": [*first.get("resumed", []), environment]}
    if not job.earlier:
        folder.write_config(job.config)
    folder.write_result(result)
    if job.earlier:  # Last, or a kill in between would leave a longer run that says it has finished.
        folder.write_config(job.config)
    write_json(folder.environment_file, environment)
    log.info("%s", describe_setting(job.config, components, backend, runtime))
    if (per_rank := result["batch_size"] // runtime.world.size) < 2:
        log.warning(
            "A forward pass has at least 2 images, so some ranks will idle. Raise trainer.batch_size."
        )
    elif runtime.is_accelerator and runtime.world.size > 1 and per_rank < _FEW_IMAGES:
        log.warning(
            "trainer.batch_size is the global batch, so each GPU gets only %d images a step and will mostly "
            "wait. Raise it, or set trainer.batch_size_per_rank.",
            per_rank,
        )
    is_bound = runtime.cores == 1 and runtime.world.placement.launcher != OWN
    if (
        runtime.is_accelerator
        and is_bound
        and choose_workers(components.data.splits["train"], components.augment, runtime.device, 1)
    ):
        log.warning(
            "Each rank has one core, which it shares with its loader's worker, so the GPU will mostly wait. "
            "Give it more, as with `mpiexec --bind-to none` or `srun --cpus-per-task=8`."
        )
    log.info("Folder: %s", shlex.quote(str(folder.path)))
    if job.has_checkpoint:
        _announce_resume(job, stored, components, result)
    elif job.earlier.get("status") == "dropped":
        log.warning("Its sweep dropped the run and its last checkpoint, so it starts again from step 0.")
    elif job.earlier.get("world_size"):
        log.warning("The run had saved no checkpoint yet, so it starts again from step 0.")


def _announce_resume(job: Job, stored: Config, components: Components, result: Result) -> None:
    changes = differences(stored, job.config, ["choices"])
    typed = {key: ["null" if value is None else value for value in pair] for key, pair in changes.items()}
    listed = "".join(f"; {key} was {old} and is now {new}" for key, (old, new) in typed.items())
    log.info("Resuming at step %d%s", result["resumed_at_steps"][-1], listed)
    if {"trainer.epochs", "trainer.step_budget", "trainer.time_budget"} & set(changes):
        stages = ", with the stages of trainer.progressive_resize," * bool(
            components.settings.progressive_resize
        )
        log.info("The learning-rate schedule%s is laid over the new length.", stages)
    before, now = (dict(run["backend"] or {}) for run in (job.earlier, result))
    if before.get("precision", now["precision"]) != now["precision"] and "backend.precision" not in changes:
        log.warning(
            "The run was in %s, and on this hardware goes on in %s.", before["precision"], now["precision"]
        )
    if not (isinstance(components.sync, ExactSync) or "shards" in stored["sync"]):
        return
    changed = [*differences(before, now, ["collectives", "shared_memory", "launcher", "device"])]
    changed += [key for key in ("sync.shards", "backend.cpu_tuning") if key in changes]
    if changed:
        log.warning("With another %s, the bits will not be an unbroken run's.", " and ".join(changed))
    sizes = {
        trainer.evaluation_batch_size(result["batch_size"])
        for trainer in (settings(TrainerSettings, "trainer", stored["trainer"]), components.settings)
    }
    if len(sizes) > 1 or "trainer.eval_every_epochs" in changes:
        log.warning(
            "With another trainer.%s, the scores and the best epoch may not be an unbroken run's.",
            "eval_batch_size" if len(sizes) > 1 else "eval_every_epochs",
        )


def describe_run(components: Components, runtime: Runtime) -> Result:
    ranks = runtime.world.size
    data = components.data
    order = components.order(ranks)
    picker = components.best_picker
    described: Result = {
        "world_size": ranks,
        "backend": runtime.describe(),
        "classes": data.classes,
        "batch_size": order.batch_size,
        "steps_per_epoch": order.steps_per_epoch,
        "micro_batch_size": components.micro_batch_size(ranks),
        "parameters": components.parameter_count,
        "trainable_parameters": components.adapt.trainable_count(components.model),
        "auto_lr": components.auto_lr,
        "preprocessing": data.preprocessing.as_dict(),
        **_fingerprints(components),
        "seen_at_start": data.source.account.seen_at_start,
        "skipped_files": data.source.skipped_files,
        "image_counts": data.image_counts(),
        "main_metric": components.task.main_metric,
        "monitor": picker.monitor if picker else None,
        "higher_is_better": components.higher_is_better,
        "folded_fingerprint": data.source.account.folded_fingerprint,
        "folded_content_fingerprint": data.source.account.folded_content_fingerprint,
    }
    return described | {"architecture": components.architecture} if components.architecture else described


def describe_setting(config: Config, components: Components, backend: Backend, runtime: Runtime) -> str:
    choices = config["choices"]
    used = runtime.describe()
    data = components.data
    ranks = runtime.world.size
    height, width = data.preprocessing.shape
    lines = {
        "Backend": textwrap.wrap(
            backend.name + (f", chosen by auto ({backend.reason})" if backend.reason else ""), 90
        ),
        "Device": [
            f"{used['device']} ({used['device_name']})",
            f"collectives {used['collectives']}{' and shared memory' if used['shared_memory'] else ''}",
            f"IPEX {'on' if used['ipex'] else 'off'}",
            f"precision {used['precision']}",
            f"ranks {ranks}, started by {used['launcher']}",
            f"threads per rank {used['threads']}",
        ],
        "Data": [
            choices["dataset"],
            ", ".join(f"{count:,} {split}" for split, count in data.image_counts().items()),
            f"{len(data.classes)} classes",
            f"{data.preprocessing.channels}x{height}x{width}",
        ],
        "Model": _describe_model(config, components, ranks),
    }
    backend_line, device_line, data_line, model_line = (
        wrapped(f"{title}: ", parts, " " if title == "Backend" else " | ") for title, parts in lines.items()
    )
    return "\n".join([backend_line, device_line, data_line, *data.account(), model_line])


def _describe_model(config: Config, components: Components, ranks: int) -> list[str]:
    count = components.parameter_count
    trainable = components.adapt.trainable_count(components.model)
    share = "all" if trainable == count else f"{trainable:,}"
    size = f"{model_name(config)}, {count:,} parameters, {share} trainable"
    if not components.adapt.takes_steps:
        return [size, "a linear probe, so there are no steps"]
    order = components.order(ranks)
    passes = components.micro_batches_per_step(ranks)
    scales = ", ".join(f"{scale:g}" for scale in components.settings.progressive_resize or ())
    return [
        size,
        *([f"lr {components.auto_lr:g}, chosen by auto"] if components.auto_lr else []),
        f"global batch {order.batch_size}, {passes} forward pass{'' if passes == 1 else 'es'} a step",
        f"sync {config['choices']['sync']}",
        _describe_length(components.settings, order.steps_per_epoch),
        *([f"images scaled by {scales} in turn, so early val scores are low"] if scales else []),
    ]


def _describe_length(trainer: TrainerSettings, per_epoch: int) -> str:
    if trainer.time_budget:
        return f"epochs of {per_epoch} steps, for {trainer.seconds('time_budget'):,.0f} s"
    epochs = round(trainer.step_budget / per_epoch, 2) if trainer.step_budget else trainer.epochs
    return f"{epochs:g} epochs of {per_epoch} steps"
