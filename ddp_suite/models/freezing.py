"""Parts of a model that do not train."""

from torch import nn


def held_in_evaluation(model: nn.Module) -> list[nn.Module]:
    """The parts that their author froze and put in evaluation mode, with all that is in them.

    The mode alone says nothing, since libraries hand over whole models in it.
    """
    held = []
    for part in model.children():
        parameters = list(part.parameters())
        is_frozen = not any(parameter.requires_grad for parameter in parameters)
        if not part.training and is_frozen and (parameters or model.training):
            held.append(part)
        else:
            held += held_in_evaluation(part)
    return held


def start_training(model: nn.Module, held: list[nn.Module]) -> nn.Module:
    """Training mode, but for those of `held` that are still frozen."""
    model.train()
    for part in held:
        _hold(part)
    return model


def _hold(part: nn.Module) -> None:
    if not any(parameter.requires_grad for parameter in part.parameters()):
        part.eval()
        return
    for inner in part.children():
        if list(inner.parameters()):
            _hold(inner)


def keep_running_statistics(model: nn.Module) -> None:
    """BatchNorm then normalises by them in training too, and leaves them as they are."""
    for module in model.modules():
        if getattr(module, "track_running_stats", False):
            module.register_forward_pre_hook(_use_running_statistics)


def _use_running_statistics(module: nn.Module, _inputs: object) -> None:
    module.training = False
