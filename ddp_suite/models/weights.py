"""Putting existing weights into a model, and freezing them."""

import logging
import re
from collections.abc import Mapping

from torch import Tensor, nn

from ddp_suite.data.preprocessing import Preprocessing
from ddp_suite.errors import UserError, some

log = logging.getLogger(__name__)
_WRAPPER_PREFIXES = re.compile(r"^((module|_orig_mod)\.)+")


def _heads(model: nn.Module) -> list[nn.Module]:
    """What makes the logits: timm names it (two, if the model is distilled), and else the last layer."""
    named = model.get_classifier() if hasattr(model, "get_classifier") else None  # type: ignore[operator]
    heads = [head for head in (named if isinstance(named, tuple) else [named]) if isinstance(head, nn.Module)]
    return heads or _last_layer(model)


def _last_layer(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if list(module.parameters(recurse=False))][-1:]


def _keys(model: nn.Module, parts: list[nn.Module]) -> list[str]:
    own = {id(parameter) for part in parts for parameter in part.parameters()}
    return [name for name, parameter in model.named_parameters() if id(parameter) in own]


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
    key = _keys(model, _last_layer(_heads(model)[0]))[0]
    given = _unwrapped(state, model.state_dict(), origin)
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
    given = _unwrapped(state, own, origin)
    layers = [last for head in _heads(model) for last in _last_layer(head)]
    head = _keys(model, layers) if may_renew_head else []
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


def freeze_all_but_head(model: nn.Module) -> nn.Module:
    """Running statistics are frozen too."""
    head = _keys(model, _heads(model))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name in head)
    for module in model.modules():
        if getattr(module, "track_running_stats", False):
            module.register_forward_pre_hook(_use_running_statistics)
    return model


def _use_running_statistics(module: nn.Module, _inputs: object) -> None:
    module.training = False
