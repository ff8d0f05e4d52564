"""A comparison in words: which row to choose, and what to bear in mind."""

import shutil
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from ddp_suite.errors import some
from ddp_suite.reports.comparison import USED, Comparison
from ddp_suite.reports.rows import Row
from ddp_suite.reports.scores import remark_on_chance
from ddp_suite.reports.tables import ranking
from ddp_suite.runs.config import is_under
from ddp_suite.runs.logs import format_table, printable
from ddp_suite.runs.records import Result
from ddp_suite.runs.sweep import Advice

_MACHINE = ("backend", "sync", "loader")
_BATCH = "the images in a forward pass, which are BatchNorm's batch"
_RANKS = "the rank count, and with it dropout's draws and the order of sums"
_CAUSES: dict[str, Callable[[Any], object]] = {
    _BATCH: USED["per-rank batch"],
    "the precision": USED["precision"],
    _RANKS: lambda result: result["world_size"],
    "the device": lambda result: result["backend"]["device_name"],
    "IPEX": USED["IPEX"],
    "the threads": lambda result: result["backend"]["threads"],
}


def format_comparison(comparison: Comparison, advice: Iterable[Advice] = ()) -> str:
    lines = list(map(printable, [answer(comparison), *notes(comparison)]))
    for step in advice:
        lines += [
            printable(step["text"]),
            *([f"  {printable(step['command'])}"] if "command" in step else []),
        ]
    return "\n".join([_fitting_the_terminal(ranking(comparison)), "", *lines])


def _fitting_the_terminal(table: list[list[str]]) -> str:
    """The columns that do not fit follow as another table, of the rows that have something in them."""
    width = shutil.get_terminal_size(fallback=(sys.maxsize, 0)).columns
    places, *columns = zip(*table, strict=True)

    def formatted(part: list[tuple[str, ...]]) -> str:
        rows = zip(places, *part, strict=True)
        return format_table([list(row) for row in rows if part is parts[0] or set(row[1:]) != {"-"}])

    parts: list[list[tuple[str, ...]]] = [[]]
    for column in columns:
        parts[-1].append(column)
        if len(parts[-1]) > 1 and max(map(len, formatted(parts[-1]).splitlines())) > width:
            parts.append([parts[-1].pop()])
    return "\n\n".join(map(formatted, parts))


def numbers(indices: Iterable[int]) -> str:
    listed = some(f"#{index + 1}" for index in indices)
    return listed if listed.endswith("more") else " and ".join(listed.rsplit(", ", 1))


def _name(comparison: Comparison, index: int) -> str:
    return f"#{index + 1} ({comparison.rows[index].label})"


def answer(comparison: Comparison) -> str:
    """The best, what is tied with it, and the fastest of those."""
    first = comparison.rows[0]
    verdicts = comparison.verdicts
    if (mean := first.mean(comparison.figure)) is None:
        return f"No run has finished with a {comparison.figure}."
    score = f"{comparison.split} {comparison.metric} {comparison.show(mean)}{comparison.unit}"
    if len(comparison.rows) == 1:
        count = len(first.scored(comparison.figure))
        return f"The mean of {count} runs is {score}." if count > 1 else f"{first.label} reached {score}."
    if comparison.split == "test":
        return "There is no winner, since no run has a val split to choose by. Set dataset.val_fraction."
    if not verdicts[0].word:
        return f"{_name(comparison, 0)} leads with {score}, but whether that is real cannot be judged."
    found = {
        word: [index for index, verdict in enumerate(verdicts) if verdict.word == word]
        for word in ("identical", "tied", "undecided", "worse")
    }
    points = 100 * comparison.margin
    margin = (
        f"{points:g} point{'' if points == 1 else 's'}" if comparison.unit else f"{comparison.margin:.2g}"
    )
    clauses = [
        f"{numbers(found[word])} {one if len(found[word]) == 1 else several}"
        for word, one, several in (
            ("identical", "has the same weights", "have the same weights"),
            ("tied", f"is tied with it, within {margin}", f"are tied with it, within {margin}"),
            ("undecided", "is undecided", "are undecided"),
            ("worse", "is worse", "are worse"),
        )
        if found[word]
    ]
    if dropped := [index for index, row in enumerate(comparison.rows) if row.status == "dropped"]:
        clauses.append(f"{len(dropped)} more {'was' if len(dropped) == 1 else 'were'} dropped early")
    place = "leads" if found["undecided"] else "is best"
    best = "; ".join([f"{_name(comparison, 0)} {place}, with {score}", *clauses])
    return f"{best}. {_fastest(comparison)}".strip()


def _fastest(comparison: Comparison) -> str:
    best = [index for index, verdict in enumerate(comparison.verdicts) if verdict.is_among_the_best]
    speeds = {
        index: speed.images_per_second
        for index in best
        if (speed := comparison.speeds[index]) and speed.spread is not None
    }
    if len(speeds) < 2:
        return "The runs are too short to compare speeds." if len(best) > 1 else ""
    top = max(speeds, key=speeds.__getitem__)
    among = f"Of {numbers(speeds)}"
    judged = {index: comparison.speed_verdict(index, against=top) for index in speeds if index != top}
    if "slower" not in judged.values():
        span = f"{min(speeds.values()):,.0f} to {speeds[top]:,.0f} images/s"
        return f"{among}, none is faster beyond noise ({span})."
    gain = f", {speeds[top] / speeds[0]:.2f}x as fast as #1" if judged.get(0) == "slower" else ""
    near = numbers(index for index, word in judged.items() if word != "slower")
    fastest = f"{among}, the fastest is {_name(comparison, top) if top else '#1'}"
    fastest += f", at {speeds[top]:,.0f} images/s{gain}" + (f", within noise of {near}" if near else "")
    return f"{fastest}."


def notes(comparison: Comparison) -> list[str]:
    found = []
    rows = comparison.rows
    verdicts = comparison.verdicts
    if repeated := [index for index, row in enumerate(rows) if len(row.counted) < len(row.runs)]:
        found.append(f"For {numbers(repeated)}: the seed that made it a finalist is not counted.")
    if picked := [
        i for i, row in enumerate(rows) if any(r.was_paused for r in row.scored(comparison.figure))
    ]:
        found.append(
            f"For {numbers(picked)}: the score is of the seed that made it a finalist, which may flatter."
        )
    limits = defaultdict(list)
    twins = defaultdict(list)
    for index, verdict in enumerate(verdicts):
        limits[verdict.limit].append(index)
        twins[verdict.twin].append(index)
    found += [
        f"For {numbers(indices)}: {limit.value.format(figure=comparison.figure)}."
        for limit, indices in limits.items()
        if limit
    ]
    if partly := [
        i for i, row in enumerate(rows) if 0 < len(row.scored(comparison.figure)) < len(row.counted)
    ]:
        found.append(f"For {numbers(partly)}: only the runs that finished are counted, which may flatter.")
    for index, row in enumerate(rows):
        remarks = [remark for run in row.runs if (remark := remark_on_chance(run.result))]
        found += [
            f"{'A run of ' if len(row.runs) > 1 else ''}#{index + 1} {remark}" for remark in remarks[:1]
        ]
    if same := [numbers([twin - 1, *indices]) for twin, indices in twins.items() if twin]:
        found.append(f"The same weights: {'; '.join(same[:5])}.")
    return [*found, *_differences_in_use(rows), *_machine_effect(comparison)]


def _differences_in_use(rows: list[Row]) -> list[str]:
    found = []
    for name, read in USED.items():
        places: dict[object, list[int]] = defaultdict(list)
        for index, row in enumerate(rows):
            for value in {read(run.result) for run in row.runs} - {None}:
                places[value].append(index)
        if len(places) > 1:
            listed = "; ".join(f"{value} in {numbers(indices)}" for value, indices in places.items())
            found.append(f"These runs differ in {name}: {listed}.")
    return found


def _machine_effect(comparison: Comparison) -> list[str]:
    """Of the best two rows that trained the same thing on the same data, and score otherwise."""
    firsts: dict[object, int] = {}
    for index, row in enumerate(comparison.rows):
        if not (runs := row.scored(comparison.figure)):
            break
        recipe = [value for key, value in row.settings.items() if not is_under(key, _MACHINE)]
        repeats = frozenset((run.settings["seed"], run.data) for run in runs)
        first = firsts.setdefault((*recipe, runs[0].result.get("batch_size"), repeats), index)
        if comparison.show(row.mean(comparison.figure) or 0) != comparison.show(
            comparison.rows[first].mean(comparison.figure) or 0
        ):
            pair = comparison.rows[first].scored(comparison.figure)[0], runs[0]
            is_exact = all("sync.shards" in run.settings for run in pair)
            is_shared = all(run.settings.get("backend.sync_batchnorm") == "True" for run in pair)
            harmless = {_RANKS} if is_exact else {_BATCH} if is_shared else set()
            causes = _causes(pair[0].result, pair[1].result, harmless)
            remedy = "" if is_exact else "sync=exact gives the same bits on any rank count, and "
            return [
                f"#{first + 1} and #{index + 1} train the same thing, yet score otherwise. {causes}"
                f"{remedy}`ddp-suite verify` checks a backend against the CPU."
            ]
    return []


def _causes(first: Result, other: Result, harmless: set[str]) -> str:
    causes = [
        f"{name} ({read(first)} against {read(other)})"
        for name, read in _CAUSES.items()
        if read(first) != read(other) and name not in harmless
    ]
    return f"Known to differ: {'; '.join(causes)}. " if causes else ""
