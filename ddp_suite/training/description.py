"""What a run really uses: for its result.json, and for the lines that it prints first."""

import textwrap

from ddp_suite.backends import Backend
from ddp_suite.backends.runtime import Runtime
from ddp_suite.runs.config import Config, model_name
from ddp_suite.runs.logs import wrapped
from ddp_suite.runs.records import Result
from ddp_suite.training.components import Components


def describe_run(components: Components, runtime: Runtime) -> Result:
    ranks, data = runtime.world.size, components.data
    order = components.order(ranks)
    picker = components.best_picker
    return {
        "world_size": ranks,
        "backend": runtime.describe(),
        "classes": data.classes,
        "batch_size": order.batch_size,
        "steps_per_epoch": order.steps_per_epoch,
        "micro_batch_size": -(-order.batch_size // components.micro_batches_per_step(ranks)),
        "parameters": components.parameter_count,
        "preprocessing": data.preprocessing.as_dict(),
        "data_fingerprint": data.fingerprint,
        "skipped_files": data.source.skipped_files,
        "image_counts": data.image_counts(),
        "main_metric": components.task.main_metric,
        "monitor": picker.monitor if picker else None,
        "higher_is_better": components.higher_is_better,
        "folded_fingerprint": data.source.account.folded_fingerprint,
    }


def describe_setting(config: Config, components: Components, backend: Backend, runtime: Runtime) -> str:
    choices, used, data = config["choices"], runtime.describe(), components.data
    ranks, (height, width) = runtime.world.size, data.preprocessing.shape
    order, passes = components.order(ranks), components.micro_batches_per_step(ranks)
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
        "Model": [
            f"{model_name(config)}, {components.parameter_count:,} parameters",
            f"global batch {order.batch_size}, {passes} forward passes a step",
            f"sync {choices['sync']}",
            f"{components.settings.epochs} epochs of {order.steps_per_epoch} steps",
        ],
    }
    backend_line, device_line, data_line, model_line = (
        wrapped(f"{title}: ", parts, " " if title == "Backend" else " | ") for title, parts in lines.items()
    )
    return "\n".join([backend_line, device_line, data_line, *data.account(), model_line])
