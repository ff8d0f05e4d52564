"""Putting existing weights into a model."""

import hashlib
import logging
import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ddp_suite.data.preprocessing import Preprocessing
from ddp_suite.errors import UserError, import_extra, some
from ddp_suite.models import huggingface
from ddp_suite.models.heads import keys_of, last_layers

log = logging.getLogger(__name__)
_WRAPPER_PREFIXES = re.compile(r"^((module|_orig_mod)\.)+")
_OF_PRETRAINING = re.compile(r"mask_token|decoder|project|predict|head|queue|prototypes")


def _in_own_names(model: nn.Module, state: Mapping[str, Tensor], origin: str) -> dict[str, Tensor]:
    own = model.state_dict()
    given = _unwrapped(state, own, origin)
    if huggingface.origin_of(model) and set(given) != set(own):
        return huggingface.in_own_names(model, given, origin)
    return given


def _unwrapped(state: Mapping[str, Tensor], own: Mapping[str, Tensor], origin: str) -> dict[str, Tensor]:
    """Without the prefix that DDP, torch.compile or a Lightning module puts before the model's keys."""
    if set(state) == set(own):
        return dict(state)
    given = {_WRAPPER_PREFIXES.sub("", key): value for key, value in state.items()}
    first = next(iter(own), "")
    counts = {
        prefix: sum(prefix + key in given for key in own)
        for prefix in (key.removesuffix(first) for key in given if key.endswith(f".{first}"))
    }
    best = [prefix for prefix, count in counts.items() if count == max(counts.values())]
    if not best or counts[best[0]] <= sum(key in given for key in own):
        return given
    if len(best) > 1:
        raise UserError(
            f"{origin} holds this model more than once, under {some(best)} Save one to a new file."
        )
    if others := [key for key in given if not key.startswith(best[0])]:
        log.info("The weights are under %s in %s. Not loaded: %s.", best[0], origin, some(others, 3))
    return {key.removeprefix(best[0]): value for key, value in given.items() if key.startswith(best[0])}


def own_preprocessing(model: nn.Module) -> Preprocessing | None:
    """A pretrained model's. The user's may have layers of that name."""
    found = getattr(model, "preprocessing", None)
    return found if isinstance(found, Preprocessing) else None


def head_size(model: nn.Module, state: Mapping[str, Tensor], origin: str) -> int:
    """How many classes the weights have. The model may have been built for any number."""
    key = keys_of(model, last_layers(model)[:1])[0]
    given = _in_own_names(model, state, origin)
    if key not in given:
        raise UserError(
            f"The weights in {origin} do not fit this model: they have no {key}. Name their model."
        )
    return len(given[key])


def are_for_colour(state: Mapping[str, Tensor], grey_model: nn.Module) -> bool:
    own = grey_model.state_dict()
    given = _unwrapped(state, own, "The file")
    return any(key in own and (own[key].shape[1:2], given[key].shape[1:2]) == ((1,), (3,)) for key in given)


def load_weights(
    model: nn.Module,
    state: Mapping[str, Tensor],
    origin: str,
    classes: tuple[list[str], list[str]] | None = None,
    may_renew_head: bool = True,
) -> bool:
    """Everything must fit but the head. Returns whether any of that was kept.

    `classes` are the weights' and the data's, if both are known.
    """
    own = model.state_dict()
    given = _in_own_names(model, state, origin)
    head = keys_of(model, last_layers(model)) if may_renew_head else []
    if extra := _of_pretraining(given, own, head):
        log.info("Not loaded from %s, since only its pretraining needed them: %s.", origin, some(extra, 3))
        given = {key: value for key, value in given.items() if key not in extra}
    _fit_position_embeddings(model, given)
    if may_renew_head:  # Only training makes sense of other bands.
        _fit_bands(model, given)
    for key in own:
        if key.endswith("num_batches_tracked"):  # Old files predate it.
            given.setdefault(key, own[key])

    def shape(weights: Mapping[str, Tensor], key: str) -> tuple[int, ...]:
        return weights[key].shape[1:] if key in head else weights[key].shape  # The head has a row per class.

    misfits = {
        "missing": [key for key in own if key not in given and key not in head],
        "not in the model": [key for key in given if key not in own],
        "of another shape": [key for key in own if key in given and shape(given, key) != shape(own, key)],
    }
    if any(misfits.values()):
        listed = "; ".join(f"{kind}: {some(keys, 3)}" for kind, keys in misfits.items() if keys)
        raise UserError(f"The weights in {origin} do not fit this model ({listed}).")
    keeps_head = True
    if classes and classes[0] != classes[1]:
        rows = {name: row for row, name in enumerate(classes[0])}
        shared = [(row, rows[name]) for row, name in enumerate(classes[1]) if name in rows]
        for key in head:
            trained = given[key]
            given[key] = own[key].clone()
            for row, trained_row in shared:
                given[key][row] = trained[trained_row]
        log.info("The head keeps %d of %d classes from %s, by name.", len(shared), len(classes[1]), origin)
    elif any(key not in given or given[key].shape != own[key].shape for key in head):
        given |= {key: own[key] for key in head}
        log.info("%s has other classes, so the head is new.", origin)
        keeps_head = False
    model.load_state_dict(given)
    return keeps_head


def _of_pretraining(given: Mapping[str, Tensor], own: Mapping[str, Tensor], head: list[str]) -> list[str]:
    """A self-supervised model's decoder or projection: a part that this one lacks, or has its head for.

    Any other extra key may be a deeper model's, and is a misfit.
    """
    parts = {key.partition(".")[0] for key in own}
    in_place_of_head = tuple(key.rpartition(".")[0] + "." for key in head if key not in given)
    return [
        key
        for key in given
        if key not in own
        if key.startswith(in_place_of_head)
        or ((part := key.partition(".")[0]) not in parts and _OF_PRETRAINING.search(part))
    ]


def _fit_bands(model: nn.Module, given: dict[str, Tensor]) -> None:
    """In place, as timm does for its own downloads."""
    own = model.state_dict()
    convolutions = (name for name, layer in model.named_modules() if isinstance(layer, nn.Conv2d))
    if (key := f"{next(convolutions, '')}.weight") in given:
        bands = own[key].shape[1]
        if given[key].shape[1:2] == (3,) and bands not in (1, 3):
            given[key] = given[key].repeat(1, math.ceil(bands / 3), 1, 1)[:, :bands] * (3 / bands)
            log.info("The first convolution's weights for red, green and blue now go round %d bands.", bands)


def _fit_position_embeddings(model: Any, given: dict[str, Tensor]) -> None:
    """In place, for one of timm's ViTs at another size."""
    own = model.state_dict()
    grid = getattr(getattr(model, "patch_embed", None), "grid_size", None)
    if grid and "pos_embed" in given and "pos_embed" in own and given["pos_embed"].dim() == 3:
        tokens = own["pos_embed"].shape[1] - math.prod(grid)
        patches = given["pos_embed"].shape[1] - tokens
        if patches != math.prod(grid) and math.isqrt(max(patches, 1)) ** 2 == patches:
            resample = import_extra("timm.layers", "timm").resample_abs_pos_embed
            given["pos_embed"] = resample(given["pos_embed"], list(grid), num_prefix_tokens=tokens)
            log.info("The position embeddings are resampled to %dx%d patches.", *grid)


def weights_hash(*state_dicts: Mapping[str, Tensor]) -> str:
    """Of names, shapes and bits, so the same on any device and in any memory layout."""
    digest = hashlib.sha256()
    for weights in state_dicts:
        for name, value in sorted(weights.items()):
            digest.update(f"{name} {value.dtype} {tuple(value.shape)}".encode())
            flat = value.detach().cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
            digest.update(flat.view(torch.uint8).numpy().data)
    return digest.hexdigest()
