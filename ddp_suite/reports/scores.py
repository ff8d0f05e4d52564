"""Metrics as text. An accuracy is shown as a percentage, and any other as it is."""

import math
from collections.abc import Iterable

from ddp_suite.errors import UserError
from ddp_suite.runs.records import Metrics, Result, main_metric

FROM_0_TO_1 = ("accuracy", "_macro_f1", "_auc", "_map")
MARGIN = 0.01


def check_margin(margin: float, figure: str) -> None:
    if margin >= 1 and figure.endswith(FROM_0_TO_1):
        raise UserError(
            f"sweep.margin={margin:g} would tie all rows, since {figure} goes from 0 to 1. "
            f"For {margin:g} in a hundred, give sweep.margin={margin / 100:g}."
        )


def is_percentage(name: str) -> bool:
    return name.endswith("accuracy")


def describe(metrics: Metrics, names: Iterable[str], prefix: str = "") -> str:
    """Those of `names` that were measured."""
    values = {name: value for name in names if (value := metrics.get(prefix + name)) is not None}
    return ", ".join(
        f"{'top-5' if name == 'top5_accuracy' else name} {value:{'.2%' if is_percentage(name) else '.4f'}}"
        for name, value in values.items()
    )


def describe_score(score: Metrics, names: Iterable[str]) -> str:
    """With the loss and the count last."""
    first = [name for name in names if name not in ("loss", "count")]
    return f"{describe(score, [*first, 'loss'])}, {score['count']:,} images"


def headline_metrics(result: Result) -> list[str]:
    """The task's main metric, and the one that picks the best epoch."""
    names = [main_metric(result), (result.get("monitor") or "").partition("_")[2]]
    return [name for name in dict.fromkeys(names) if name not in ("", "loss")]


def remark_on_chance(result: Result) -> str | None:
    """The rest of a sentence about a finished run whose best or last weights do no better than a guess."""
    if result["status"] != "finished" or not (best := result["val"] or result["test"]):
        return None
    last = {
        key.removeprefix("val_"): own[-1] for key, own in result["history"].items() if own and "val_" in key
    }
    if figure := _at_chance(best, best["count"], len(result["classes"])):
        remedy = "Check the labels" + (
            ", and try a lower optimizer.lr or more epochs." if result["steps"] else "."
        )
        return f"ended at chance ({figure}). {remedy}"
    if figure := _at_chance(last, best["count"], len(result["classes"])):
        return f"fell to chance by its last epoch ({figure}). Try a lower optimizer.lr."
    return None


def _at_chance(metrics: Metrics, images: int, classes: int) -> str | None:
    """Within two standard errors of a guess's score, and on few images within a quarter of the way to 1."""
    for name, guess in (("balanced_accuracy", 1 / classes), ("auc", 0.5)):
        if (value := metrics.get(name)) is not None:
            margin = min(2 * math.sqrt(guess * (1 - guess) / images), (1 - guess) / 4)
            return describe(metrics, [name]) if value <= guess + margin else None
    return None
