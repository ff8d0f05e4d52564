"""What a folder's contents are called in MLflow."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Run

from ddp_suite.runs.config import GROUPS, Config, flatten
from ddp_suite.runs.credentials import hide_credentials
from ddp_suite.runs.records import Metrics, Record, Result
from ddp_suite.tracking.store import as_entries, as_metric_key

_SHOWN_OF_A_NAME = 17


def child_name(name: str, folder: Path) -> str:
    """The UI cuts a name short, so a long one starts with its job's number, and loses what all jobs share."""
    if len(name) <= _SHOWN_OF_A_NAME:
        return name
    short = re.sub(rf"(?<!\S)((?:{'|'.join(GROUPS)}|experiment)=|[\w.]+\.(?=\w+=))", "", name)
    return f"{folder.name} {short}" if re.fullmatch(r"\d+(_\d+)?", folder.name) else short


def page(run: Run) -> str:
    """Its address in the UI, which without that query opens on its GenAI view in a new browser."""
    return f"/#/experiments/{run.info.experiment_id}/runs/{run.info.run_id}?workflowType=machine_learning"


def params(config: Config) -> dict[str, str]:
    found = as_entries(flatten(config) | config["choices"])
    return {key: value for key, value in found.items() if not key.startswith("choices.")}


def dataset(config: Config, result: Result) -> DatasetInput:
    name = str(config["choices"]["dataset"])
    root = hide_credentials(config["dataset"].get("root") or "")
    is_users_own = "columns" in config["dataset"]  # Then the option names only its format.
    described = Dataset(
        name=(Path(root).name if is_users_own else name)[:250] or name,
        digest=result.get("content_fingerprint") or result["data_fingerprint"],
        source_type="local",
        source=json.dumps({"uri": root}),
        profile=json.dumps({"num_rows": sum(result["image_counts"].values()), **result["image_counts"]}),
    )
    return DatasetInput(described, [InputTag("mlflow.data.context", "training")])


def curve_points(record: Record, steps_per_epoch: int | None) -> Iterator[Metric]:
    """Epoch metrics are plotted by epoch, and the rest by step. The UI pairs two metrics by that number."""
    kind = record["kind"]
    metrics = record["metrics"]
    if kind == "final":
        return
    if kind == "epoch":
        metrics = metrics | {"epoch": record["epoch"]}
    elif kind == "step" and steps_per_epoch:
        metrics = metrics | {"epoch": record["step"] / steps_per_epoch}
    for name, value in metrics.items():
        key = {"step": f"step_{name}", "system": f"system/{name}"}.get(kind, name)
        if kind == "epoch" and name.startswith("test_"):
            key = f"epoch_{name}"
        if record.get("whole") is False and name != "epoch":  # A resumed run will have another value.
            key = f"{key}_partial_epoch"
        if value is not None:
            yield Metric(
                as_metric_key(key),
                value,
                int(record["time"] * 1000),
                record["epoch" if kind == "epoch" else "step"],
            )


def final_scores(metrics: Metrics, time: float) -> list[Metric]:
    """At step 0, since the UI draws bars only of such metrics. Of several values it shows the latest."""
    return [
        Metric(as_metric_key(f"best_{name}" if name.startswith("val_") else name), value, int(time * 1000), 0)
        for name, value in metrics.items()
        if value is not None
    ]


def totals(result: Result) -> list[Metric]:
    figures: Metrics = {f"seconds_{phase}": seconds for phase, seconds in result["seconds"].items()}
    figures["images_per_second"] = result["images_per_second"]
    time = result.get("started", 0) + result.get("elapsed", 0)
    return final_scores({name: value for name, value in figures.items() if value}, time)
