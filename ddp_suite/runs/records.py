"""The keys of metrics.jsonl and result.json. docs/formats.md says what each holds."""

import secrets
from typing import Any, Literal, TypedDict

FORMAT_VERSION = 2

Status = Literal["running", "finished", "failed", "diverged", "interrupted", "paused", "dropped"]
Kind = Literal["step", "epoch", "final", "logged", "system"]
Metrics = dict[str, Any]
"""Numbers by name. One that was not measured, or is not finite, may be None."""


class Record(TypedDict, total=False):
    kind: Kind
    step: int
    epoch: int
    time: float
    elapsed: float
    metrics: Metrics
    # An epoch's alone:
    images: int
    whole: bool
    provisional: bool
    ranks: list[Metrics]
    probed: bool


class BackendUsed(TypedDict):
    device: str
    device_name: str
    collectives: str
    shared_memory: bool
    precision: str
    ipex: bool
    threads: int
    channels_last: bool
    launcher: str


class PauseScores(TypedDict):
    """On val."""

    latest: Metrics
    averaged: Metrics


class Result(TypedDict, total=False):
    """A run lacks the keys that it did not get far enough to know."""

    format_version: int
    id: str
    name: str | None
    mlflow_run_id: str | None
    sweep_id: str | None
    status: Status
    error: str | None
    signal: int | None
    world_size: int | None
    backend: BackendUsed | None
    steps: int
    steps_per_epoch: int
    step_budget: int
    checkpoint_step: int | None
    resumed_at_steps: list[int]
    restarts: int
    lineage: list[str]
    best_epoch: int
    weights_hash: str
    stopped_early: bool
    pauses: dict[str, PauseScores]
    test_withheld: bool
    batch_size: int
    micro_batch_size: int
    classes: list[str]
    image_counts: dict[str, int]
    skipped_files: int
    data_fingerprint: str
    content_fingerprint: str
    folded_fingerprint: str | None
    folded_content_fingerprint: str | None
    start_weights_hash: str | None
    seen_at_start: str
    preprocessing: dict[str, Any]
    parameters: int
    trainable_parameters: int
    architecture: str
    auto_lr: float | None
    probe_penalty: float | None
    temperature: float
    train: Metrics | None
    val: Metrics | None
    test: Metrics | None
    history: dict[str, list[float | None]]
    main_metric: str
    monitor: str | None
    higher_is_better: dict[str, bool]
    images_per_second: float | None
    seconds: dict[str, float]
    ranks: list[Metrics]
    started: float
    elapsed: float
    peak_memory_mib: float


def blank_result() -> Result:
    return {
        "format_version": FORMAT_VERSION,
        "id": secrets.token_hex(16),
        "name": None,
        "status": "running",
        "error": None,
        "world_size": None,
        "steps": 0,
        "checkpoint_step": None,
        "resumed_at_steps": [],
        "restarts": 0,
        "lineage": [],
        "classes": [],
        "backend": None,
        "train": None,
        "val": None,
        "test": None,
        "images_per_second": None,
        "seconds": {"data": 0.0, "compute": 0.0, "sync": 0.0},
        "mlflow_run_id": None,
        "history": {},
    }


def series(
    records: list[Record], metric: str, against: Literal["epoch", "elapsed"] = "epoch"
) -> tuple[list[float], list[float]]:
    points = [r for r in records if r["kind"] == "epoch" and r["metrics"].get(metric) is not None]
    return [point[against] for point in points], [point["metrics"][metric] for point in points]


def pause_key(share: float) -> str:
    """Of `pauses`."""
    return f"{share:.4g}"


def main_metric(result: Result) -> str:
    return result.get("main_metric", "accuracy")


def higher_is_better(result: Result) -> dict[str, bool]:
    """For each metric of `val` and `test`. A run that does not say is taken for a classification."""
    return result.get("higher_is_better", {"loss": False, "accuracy": True, "top5_accuracy": True})


def data_identity(result: Result) -> str:
    """Equal for runs that had the same images on the same sides."""
    return result.get("data_fingerprint", "") + result.get("content_fingerprint", "")


def has_same_inputs(earlier: Result, now: Result) -> bool:
    """As far as the earlier run has recorded them."""
    keys = ("data_fingerprint", "content_fingerprint", "start_weights_hash")
    return all(earlier.get(key) in (None, now[key]) for key in keys if key in now)  # type: ignore[literal-required]
