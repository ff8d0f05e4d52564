"""Ranking runs, by the settings in which they differ."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property

from ddp_suite.errors import UserError, suggest
from ddp_suite.reports.rows import Row, RunSummary
from ddp_suite.reports.scores import FROM_0_TO_1, MARGIN, is_percentage
from ddp_suite.reports.speed import Speed
from ddp_suite.reports.verdicts import Verdict, judge
from ddp_suite.runs.config import shortened
from ddp_suite.runs.folder import RunFolder
from ddp_suite.runs.keys import Trait, has_trait
from ddp_suite.runs.records import Result, data_identity, higher_is_better, main_metric, series
from ddp_suite.runs.sweep import SweepFolder


def _whole_data(result: Result) -> str | None:
    """The same for all folds."""
    if folded := result.get("folded_fingerprint"):
        return folded + (result.get("folded_content_fingerprint") or "")
    return data_identity(result) or None


USED: dict[str, Callable[[Result], object]] = {
    "precision": lambda result: result["backend"] and result["backend"]["precision"],
    "global batch": lambda result: result.get("batch_size"),
    "per-rank batch": lambda result: result.get("micro_batch_size"),
    "IPEX": lambda result: result["backend"] and result["backend"]["ipex"],
    "data": _whole_data,
}
"""What a run really used, which its settings may leave open."""


class Comparison:
    def __init__(
        self, folders: Iterable[RunFolder], metric: str | None = None, margin: float | None = None
    ) -> None:
        """`metric` is the one to rank by, as in `val_macro_f1`. `margin` replaces `sweep.margin`."""
        self.runs = _comparable([RunSummary.read(folder) for folder in folders])
        self.keys = _differing_keys([run.settings for run in self.runs])
        if len({_whole_data(run.result) for run in self.runs}) == 1:  # Then these made no difference.
            self.keys = [key for key in self.keys if not has_trait(key, Trait.KEPT_ON_RESUME)]
        directions = self._directions()
        wanted = metric or self._usual_metric()
        wanted = wanted if wanted in directions or wanted.startswith("val_") else f"val_{wanted}"
        if metric and wanted not in directions:
            raise UserError(f"No run has {metric}. {suggest(metric, directions)}")
        self.higher_is_better = directions.get(wanted, True)
        self.split, _, self.metric = wanted.partition("_")
        if self.split == "val" and not self._has(wanted) and self._has(f"test_{self.metric}"):
            self.split = "test"
        self.figure = f"{self.split}_{self.metric}"
        self.rows = self._ranked(self._rows())
        self.margin = self._usual_margin() if margin is None else margin

    def _usual_margin(self) -> float:
        """A sweep's own comes first: repeating it with another leaves the finished runs' configs alone."""
        sweep, *others = {SweepFolder.around(run.folder) for run in self.runs}
        given = [sweep.read().get("margin")] if sweep and not others else [run.margin for run in self.runs]
        scale = 1 if self.figure.endswith(FROM_0_TO_1) else abs(self.rows[0].mean(self.figure) or 0)
        return float(min(MARGIN * scale if margin is None else margin for margin in given))

    def _directions(self) -> dict[str, bool]:
        """Of all that a monitor can name."""
        known = {name: higher for run in self.runs for name, higher in higher_is_better(run.result).items()}
        trained = {name for run in self.runs for name in run.result["train"] or ()} - {"count"}
        return {f"val_{name}": higher for name, higher in known.items()} | {
            f"train_{name}": known.get(name, False) for name in trained
        }

    def _has(self, figure: str) -> bool:
        return any(run.figures.get(figure) is not None for run in self.runs)

    @property
    def _started(self) -> list[RunSummary]:
        return [run for run in self.runs if run.result["backend"]] or self.runs

    @property
    def main_metric(self) -> str:
        return main_metric(self._started[0].result)

    def _usual_metric(self) -> str:
        """What all the runs were searched for, or else chosen by, if that is not the task's main metric."""
        started = self._started
        main = f"val_{self.main_metric}"
        scored = {f"val_{name}" for name in higher_is_better(started[0].result)} - {main}
        for wanted in ({run.objective for run in started}, {run.result.get("monitor") for run in started}):
            if len(wanted) == 1 and wanted <= scored:
                return str(wanted.pop())
        return main

    def _rows(self) -> list[Row]:
        keys = [key for key in self.keys if key not in ("seed", "dataset.fold")]
        members = defaultdict(list)
        for run in self.runs:
            # The same settings on other hardware or data are another measurement, not another seed.
            used = (
                [read(run.result) for read in USED.values()],
                run.result["backend"] and run.result["backend"]["device_name"],
            )
            members[tuple(run.settings.get(key, "") for key in keys), str(used)].append(run)
        shown = {key: _readable({run.settings.get(key, "") for run in self.runs}) for key in keys}
        return [
            Row({key: shown[key][value] for key, value in zip(keys, values, strict=True)}, runs)
            for (values, _), runs in members.items()
        ]

    def _ranked(self, rows: list[Row]) -> list[Row]:
        """A row that lacks a fold comes after those that have it: it may lack the hardest.

        One with a run that diverged comes after those with none, however well its others did.
        """
        all_data = {row.data(self.figure) for row in rows}

        def place(row: Row) -> tuple[object, ...]:
            is_unscored, score = self.rank(row.mean(self.figure))
            own = row.data(self.figure)
            share, paused = max(row.paused_scores(self.metric).items(), default=(0, None))
            lacks_a_fold = any(own < other for other in all_data)
            return is_unscored, lacks_a_fold, row.has_diverged, score, -share, self.rank(paused)

        return sorted(rows, key=place)

    def rank(self, score: float | None) -> tuple[bool, float]:
        """A key that sorts the best first. The test set ranks nothing."""
        if self.split == "test":
            return score is None, 0
        return score is None, (-1 if self.higher_is_better else 1) * (score or 0)

    @cached_property
    def verdicts(self) -> list[Verdict]:
        return judge(self.rows, self.figure, self.margin)

    @cached_property
    def common_score(self) -> float | None:
        """The best that every scored run has reached after some epoch. None with one row, or no val."""
        rows = [runs for row in self.rows if (runs := row.scored(self.figure))]
        curves = [series(run.records, self.figure)[1] for runs in rows for run in runs]
        if self.split != "val" or len(rows) < 2 or not all(curves):
            return None
        return max((min(curve, key=self.rank) for curve in curves), key=self.rank)

    def seconds_to_common_score(self, run: RunSummary) -> float | None:
        if self.common_score is None or run.figures.get(self.figure) is None:
            return None
        common = self.rank(self.common_score)
        curve = zip(*series(run.records, self.figure, "elapsed"), strict=True)
        return next((seconds for seconds, score in curve if self.rank(score) <= common), None)

    @cached_property
    def speeds(self) -> list[Speed | None]:
        return [Speed.of(row) for row in self.rows]

    def speed_verdict(self, index: int, against: int = 0) -> str | None:
        """Of rows that trained to the end: one that broke off has not done the same work."""
        own = self.speeds[index]
        other = self.speeds[against]
        if not (own and other and index != against and all(self._finished[i] for i in (index, against))):
            return None
        return own.against(other, sum(self._finished))

    @cached_property
    def _finished(self) -> list[bool]:
        return [any(run.result["status"] == "finished" for run in row.runs) for row in self.rows]

    def show(self, score: float, sign: str = "") -> str:
        """A score or a difference, without its unit."""
        return f"{100 * score:{sign}.2f}" if is_percentage(self.metric) else f"{score:{sign}.4f}"

    @property
    def unit(self) -> str:
        return "%" if is_percentage(self.metric) else ""


def _readable(values: set[str]) -> dict[str, str]:
    """Each with the fewest digits that tell them all apart."""
    for digits in range(3, 17):
        short = {value: shortened(value, digits) for value in values}
        if len(set(short.values())) == len(values):
            return short
    return {value: value for value in values}


def _comparable(runs: list[RunSummary]) -> list[RunSummary]:
    """Content tells data apart only if every run has recorded it."""
    if any("data_fingerprint" in run.result and "content_fingerprint" not in run.result for run in runs):
        for run in runs:
            run.result.pop("content_fingerprint", None)
            run.result.pop("folded_content_fingerprint", None)
    return runs


def _differing_keys(settings: list[dict[str, str]]) -> list[str]:
    """Leaves out what follows from a choice: `model.depth` says nothing beside `model`."""

    def varies_by_itself(key: str) -> bool:
        group = key.partition(".")[0]
        values = defaultdict(set)
        for own in settings:
            values[own.get(group) if key not in (group, "backend.nproc") else None].add(own.get(key))
        return any(len(found) > 1 for found in values.values())

    return [key for key in dict.fromkeys(key for own in settings for key in own) if varies_by_itself(key)]
