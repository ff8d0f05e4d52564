"""What earlier releases stored, as today's format. It is upgraded as it is read, and here alone.

Format 1 has two layouts. The first has no task, and the second added keys without raising the number.
Each step takes one format to the next, so a new format adds a step and changes none.
"""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ddp_suite.errors import UserError
from ddp_suite.runs.config import CACHE_LIMIT_GB, CLASSIFICATION, NOT_RECORDED, Config, flatten
from ddp_suite.runs.credentials import concealed
from ddp_suite.runs.records import FORMAT_VERSION

Stored = dict[str, Any]
_CURRENT = {"format_version": FORMAT_VERSION}
_METER_SCALE = 2**40
_FOLDER = "ddp_suite.data.folder"
_OWN_FORMATS = (_FOLDER, "ddp_suite.data.webdataset", "ddp_suite.data.parquet", "ddp_suite.data.arrays")
_FULL = {
    "_target_": "ddp_suite.training.Full",
    "probe_first": False,
    "penalty": None,
    "keep_statistics": False,
}
_DATASETS = "ddp_suite.data.torch_datasets"


def check_format(path: Path, version: object) -> None:
    if not isinstance(version, int):
        raise UserError(f"{path} was not written by ddp-suite: it has no format_version.")
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format {version}, newer than this ddp-suite reads ({FORMAT_VERSION}). "
            "Upgrade ddp-suite."
        )


def _format_of(path: Path, stored: Stored) -> int:
    check_format(path, stored.get("format_version"))
    return int(stored["format_version"])


def config(path: Path, stored: Config, classes: Callable[[], list[str]]) -> Config:
    """`classes` gives the run's."""
    if _format_of(path, {"format_version": 1} | stored) < 2:
        stored = _config_of_format_2(stored, classes)
    return stored | _CURRENT


def _config_of_format_2(stored: Config, classes: Callable[[], list[str]]) -> Config:
    if "task" not in stored:
        stored = _config_of_second_layout(stored, classes)
    stored = _read_and_cut_as_it_was(_without_idle_folder_keys(stored), classes)
    stored |= {
        "trainer": dict.fromkeys(("time_budget", "step_budget", "progressive_resize")) | stored["trainer"]
    }
    stored |= {"backend": {"checkpoint_activations": False} | stored["backend"]}
    if stored.get("from_code"):
        stored = _without_digests_of_reprs(stored)
    else:
        stored = stored | {"adapt": dict(_FULL), "choices": stored["choices"] | {"adapt": "full"}}
    # Its secrets still serve this process, unless the user has given new ones.
    return concealed(stored, keep=os.environ.setdefault)


def _config_of_second_layout(stored: Config, classes: Callable[[], list[str]]) -> Config:
    """With the keys that were added, at the values that mean what it meant."""
    added: Config = {
        "dataset": dict.fromkeys(("fit", "value_range", "folds", "fold")),
        "trainer": {"sampling": "shuffle"},
        "mlflow": dict.fromkeys(("register_as", "experiment_id", "run_id")),
        "backend": {"restarts": 0},
        "loader": {"cache_limit_gb": CACHE_LIMIT_GB, "copy_stream": False},
    }
    if stored.get("from_code"):
        added["choices"] = {"task": "Classification"}
        added["task"] = {"made_by": "Classification", "metrics": {}}
    else:
        added["choices"] = {"task": "classification"}
        added["task"] = {"_target_": CLASSIFICATION, "metrics": {}}
        added["optimizer"] = {"groups": [], "layer_decay": None}
        added["scheduler"] = {"monitor": None}
    if stored.get("dataset", {}).get("_target_") == _FOLDER:
        added["dataset"] |= _unset_folder_keys()
    return stored | {name: section | stored.get(name, {}) for name, section in added.items()}


def _unset_folder_keys() -> Config:
    columns = dict.fromkeys(("file", "label", "split", "group"))
    return {"columns": columns, "encoding": None, "classes": None, "class_depth": None}


def _without_idle_folder_keys(stored: Config) -> Config:
    """The user's own `_target_` under `dataset=folder` was not handed those that were unset."""
    dataset = stored.get("dataset", {})
    if "labels" not in dataset or dataset.get("_target_") == _FOLDER:
        return stored
    unset = _unset_folder_keys().items()
    return stored | {"dataset": {key: value for key, value in dataset.items() if (key, value) not in unset}}


def _read_and_cut_as_it_was(stored: Config, classes: Callable[[], list[str]]) -> Config:
    """It looked for no copies, groups or files of splits, and asked nothing about odd labels."""
    then = {"duplicates": "keep", "groups": False, "score_seen": False, "train_on_val": False}
    dataset = then | stored.get("dataset", {})
    target = dataset.get("_target_")
    if target in _OWN_FORMATS:
        dataset |= {"eval_as": "val", "first_label": 0, "label_separator": None}
        dataset["columns"] = dataset["columns"] | {"split_order": None}
    if target == _FOLDER:
        dataset["split_files"] = False
    if target in (*_OWN_FORMATS, _DATASETS) and dataset.get("classes") in (None, "numeric"):
        is_multilabel = stored["task"].get("_target_") != CLASSIFICATION
        if target == _DATASETS or is_multilabel or _are_doubtful(classes()):
            dataset["classes"] = classes() or None
    return stored | {"dataset": dataset}


def _are_doubtful(classes: list[str]) -> bool:
    """Any text was one class. `a|b`, `NA`, or `Cat` beside `cat`, is now one only if it is listed."""
    spellings = {re.sub(r"[.,]0+$", "", name.casefold()) for name in classes}
    odd = r"(?i)[|;,\[{(:+/& ]|^(-[\d.]+|255|9999?|\W+|na|none|null|unlabell?ed|no_label)$"
    return len(spellings) < len(classes) or any(re.search(odd, name) for name in classes)


def _without_digests_of_reprs(stored: Config) -> Config:
    """`fit` described modules by their `repr`, which changes with torch."""

    def is_digest(key: str, value: object) -> bool:
        return key == "layers" or bool(re.search(r"\w [0-9a-f]{12}\b", str(flatten({key: value}))))

    return stored | {
        group: {key: NOT_RECORDED if is_digest(key, value) else value for key, value in stored[group].items()}
        for group in ("model", "loss", "augment", "optimizer", "scheduler")
        if group in stored
    }


def result(path: Path, stored: Stored) -> Stored:
    if _format_of(path, stored) < 2:
        stored = {"restarts": 0, "lineage": []} | stored
        if "checkpoint_step" not in stored:
            stored["checkpoint_step"] = _checkpoint_step(stored)
    return stored | _CURRENT


def _checkpoint_step(stored: Stored) -> int | None:
    """The first layout does not say, but a run saved after each epoch, and whenever it stopped in order."""
    has_crashed = stored["status"] in ("failed", "diverged")
    if not has_crashed:
        return stored["steps"] or None
    after_epochs = len(stored["history"]["train_loss"]) * stored.get("steps_per_epoch", 0)
    return max([after_epochs, *stored["resumed_at_steps"]]) or None


def checkpoint(path: Path, stored: Stored) -> Stored:
    version = _format_of(path, stored)
    if version == FORMAT_VERSION:
        return stored
    stored = stored | {"config": config(path, stored["config"], lambda: stored["classes"])}
    if version < 2:
        stored.setdefault("precision", stored["config"]["backend"]["precision"])
        if "training" in stored and "epoch_tally" in stored["training"]["progress"]:
            stored["training"] = _training_state(stored["training"])
    return stored | _CURRENT


def _training_state(state: Stored) -> Stored:
    """Of the first layout."""
    progress = dict(state["progress"])
    for name in ("epoch", "log"):
        tally = progress.pop(f"{name}_tally")
        sums = {"loss": tally["scaled_loss"], "accuracy": tally["correct"] * _METER_SCALE}
        progress[f"{name}_meter"] = {"sums": sums, "count": tally["count"]}
    progress["learning_rates"] = {"lr": progress.pop("learning_rate")}
    progress["last_epoch"] = progress["epochs"][-1] if progress["epochs"] else None
    progress["epochs"] = len(progress["epochs"])
    schedule = state["schedule"] and state["schedule"] | {"monitor": "val_loss"}
    return state | {"progress": progress, "schedule": schedule, "group_steps": {}, "added_groups": []}


def unchanged(path: Path, stored: Stored) -> Stored:
    """For sweep.json and bench.json, whose keys are the same in every format."""
    check_format(path, stored.get("format_version"))
    return stored | _CURRENT
