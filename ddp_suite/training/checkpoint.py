"""Checkpoint files: tensors and plain values only, so that loading one runs no code."""

import io
import json
import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any, TypedDict, cast

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from ddp_suite.errors import UserError
from ddp_suite.runs import upgrade
from ddp_suite.runs.config import Config
from ddp_suite.runs.files import write_file
from ddp_suite.runs.folder import RunFolder
from ddp_suite.runs.records import FORMAT_VERSION, Record

Weights = dict[str, Tensor]
_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.Size, torch.dtype, torch.device)


class DamagedFile(UserError):
    pass


class AddedGroup(TypedDict):
    names: list[str | None]
    """None stands for a parameter that is neither the model's nor the task's."""
    settings: dict[str, Any]


class TrainingState(TypedDict, total=False):
    """What resuming needs, besides the weights that were scored."""

    optimizer: dict[int, dict[str, Any]]
    group_steps: dict[int, Any]
    undecayed: list[str]
    added_groups: list[AddedGroup]
    schedule: dict[str, Any]
    loss_scale: dict[str, Any]
    progress: dict[str, Any]
    callbacks: dict[str, dict[str, Any]]
    pause: dict[str, Any]
    model: Weights


class Checkpoint(TypedDict, total=False):
    """docs/formats.md says what each key holds."""

    format_version: int
    step: int
    epoch: int
    model: Weights
    task: Weights
    classes: list[str]
    config: Config
    preprocessing: dict[str, Any]
    data_fingerprint: str
    content_fingerprint: str
    seen: Tensor
    seen_at_start: str
    precision: str
    architecture: str
    temperature: float
    record: Record
    training: TrainingState


def save_checkpoint(path: Path, checkpoint: Checkpoint, keep_as: Path | None = None) -> None:
    content = io.BytesIO()  # Writing through torch would hide a full disk behind an assertion.
    torch.save(_portable({"format_version": FORMAT_VERSION, **checkpoint}), content)
    write_file(path, content.getbuffer(), keep_as)


def _portable(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().cpu().clone(memory_format=torch.contiguous_format)
    if isinstance(value, dict):
        return {key: _portable(inner) for key, inner in value.items()}
    return [_portable(inner) for inner in value] if isinstance(value, list) else value


def loadable(state: Any, where: str) -> Any:
    """The user's state, which must not make a checkpoint that cannot be opened."""
    if isinstance(state, np.generic):
        return state.item()
    if isinstance(state, dict):
        return {loadable(key, where): loadable(inner, where) for key, inner in state.items()}
    if type(state) in (list, tuple, set):
        return type(state)(loadable(inner, where) for inner in state)
    if type(state) in _PLAIN or isinstance(state, Tensor):
        return state
    raise UserError(
        f"{where} holds a {type(state).__name__}, with which the run could not be resumed. "
        "Give only tensors, numbers and text, in lists and dictionaries."
    )


def may_have_guessed_ranges(checkpoint: Checkpoint) -> bool:
    """Whether its run may have trained on deep images without a range, as the first runs did."""
    return bool(checkpoint.get("data_fingerprint")) and "content_fingerprint" not in checkpoint


def find_checkpoint(path: Path) -> Path:
    """A run folder stands for its best weights, or its last if it has not picked any."""
    if not path.is_dir():
        return path
    for candidate in (
        RunFolder(path).checkpoint("best"),
        path / "best.pt",
        RunFolder(path).checkpoint("last"),
    ):
        if candidate.exists():
            return candidate
    raise UserError(f"{path} has no checkpoints/best.pt. Give a run folder or a checkpoint file.")


class _Inert:
    """Stands in for a class or a function that someone else's checkpoint names, so that it is not run."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def _stand_ins(path: Path) -> list[Any]:
    """For the settings that trainers keep beside their weights, such as an argparse.Namespace."""

    def stand_in(name: str) -> type:
        if name.lower().endswith("dict"):  # torch puts items into plain dictionaries only.
            return type("Inert", (), {"__new__": lambda *_: OrderedDict()})
        return type("Inert", (_Inert,), {})

    is_modern = zipfile.is_zipfile(path)  # torch cannot list the names in a file from before 1.6.
    names = (
        torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_modern else ["argparse.Namespace"]
    )
    return [(stand_in(name), name) for name in names]


def _load(path: Path, is_foreign: bool = False) -> Any:
    if not path.is_file():
        raise UserError(f"There is no file {path}.")
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if part := archive.testzip():  # torch does not check, and would load flipped bits.
                    raise ValueError(f"{part} fails its checksum")
        with torch.serialization.safe_globals(_stand_ins(path) if is_foreign else []):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise DamagedFile(
            f"{path} is damaged, or holds objects other than tensors and plain values. It was not loaded, "
            "because that could run code. If you trust it, save its state dict to a new file."
        ) from error
    except Exception as error:  # A damaged file can fail in any way.
        cause = str(error).split(". ")[0] or "it ends too soon"
        raise DamagedFile(f"{path} is damaged or is not a checkpoint: {cause}.") from error


def load_checkpoint(path: Path) -> Checkpoint:
    checkpoint = _load(path)
    upgrade.check_format(path, checkpoint.get("format_version") if isinstance(checkpoint, dict) else None)
    if missing := {"model", "classes", "config", "preprocessing"} - set(checkpoint):
        raise DamagedFile(f"{path} is damaged: it lacks {', '.join(sorted(missing))}.")
    return cast(Checkpoint, upgrade.checkpoint(path, checkpoint))


def load_any_weights(path: Path) -> Checkpoint:
    """Our checkpoint, or else `{"model": ...}` with the state dict found in the file."""
    content = _load(path, is_foreign=True)
    if path.suffix == ".safetensors":
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
        is_our_export = set(metadata) - {"thresholds", "temperature"} == {"classes", "preprocessing"}
        details = {key: json.loads(text) for key, text in metadata.items() if is_our_export}
        if "thresholds" in details:
            details["task"] = {"thresholds": torch.tensor(details.pop("thresholds"))}
        return cast(Checkpoint, {"model": content} | details)
    if isinstance(content, dict) and "format_version" in content and "classes" in content:
        return load_checkpoint(path)
    if isinstance(content, dict):
        for state in (
            content,
            *map(content.get, ("model", "state_dict", "model_state_dict", "model_state", "net")),
        ):
            if state and isinstance(state, dict) and all(isinstance(v, Tensor) for v in state.values()):
                return {"model": state}
    raise UserError(
        f"{path} holds no state dict, alone or under `model` or `state_dict`. A whole model that was "
        "pickled is not loaded, because that could run code."
    )
