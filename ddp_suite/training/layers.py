"""How deep in a model each parameter lies, for a rate that falls with depth."""

from collections.abc import Iterator

from torch import nn

from ddp_suite.errors import import_extra


def layers_above(model: nn.Module) -> dict[str, int]:
    """By parameter, how many layers lie between its own and the output. A block counts as one layer."""
    if hasattr(model, "group_matcher"):  # timm's models know their own.
        matcher = model.group_matcher(coarse=False)  # type: ignore[operator]
        layers: dict[str, int] = import_extra("timm.models", "timm").group_parameters(
            model, matcher, reverse=True
        )
    else:
        layers = dict.fromkeys(dict(model.named_parameters(recurse=False)), 0)
        number = -1
        for prefix, block in _blocks(model, ""):
            own = dict(block.named_parameters(prefix))
            number += any(parameter.dim() > 1 for parameter in own.values())  # A norm joins the layer before.
            layers |= dict.fromkeys(own, max(number, 0))
    last = max(layers.values(), default=0)
    return {name: last - layer for name, layer in layers.items()}


def _blocks(model: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """Its parts in the order of their definition, with containers opened."""
    for name, part in model.named_children():
        is_container = isinstance(part, nn.Sequential | nn.ModuleList | nn.ModuleDict)
        holds_one = any(
            isinstance(inner, nn.Sequential | nn.ModuleList) and len(inner) > 2 for inner in part.children()
        )
        if is_container or (holds_one and not prefix):
            yield from _blocks(part, f"{prefix}{name}.")
        else:
            yield prefix + name, part
