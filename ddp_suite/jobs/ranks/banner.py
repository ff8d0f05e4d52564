"""What a job really uses, in the lines that it prints first."""

from ddp_suite.backends import Backend
from ddp_suite.backends.runtime import Runtime
from ddp_suite.jobs.job import Job
from ddp_suite.training.recipe import Recipe


def describe_setting(job: Job, recipe: Recipe, backend: Backend, runtime: Runtime) -> str:
    choices, used, dataset = job.config["choices"], runtime.describe(), recipe.dataset
    ranks, size = runtime.team.size, dataset.preprocessing.size
    order = recipe.order(ranks)
    lines = {
        "Backend": [backend.name + (f", chosen by auto ({backend.reason})" if backend.reason else "")],
        "Device": [
            f"{used['device']} ({used['device_name']})",
            f"collectives {used['collectives']}",
            f"IPEX {'on' if used['ipex'] else 'off'}",
            f"precision {used['precision']}",
            f"ranks {ranks}, started by {used['launcher']}",
            f"threads per rank {used['threads']}",
        ],
        "Data": [
            choices["dataset"],
            ", ".join(f"{len(images):,} {split}" for split, images in dataset.splits.items()),
            f"{len(dataset.classes)} classes",
            f"{dataset.preprocessing.channels}x{size}x{size}",
        ],
        "Model": [
            f"{job.config['model'].get('name') or choices['model']}, {recipe.parameter_count:,} parameters",
            f"global batch {order.batch_size}, in {recipe.shards_per_step(ranks)} shards",
            f"sync {choices['sync']}",
            f"{recipe.settings.epochs} epochs of {order.steps_per_epoch} steps",
        ],
    }
    return "\n".join(f"{title}: {' | '.join(parts)}" for title, parts in lines.items())
