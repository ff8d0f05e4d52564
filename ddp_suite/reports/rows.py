"""A run as a comparison sees it, and the runs that share a row."""

import statistics
from dataclasses import dataclass
from functools import cached_property

from ddp_suite.runs.config import as_typed, flatten, is_under, without_free_keys
from ddp_suite.runs.folder import RunFolder
from ddp_suite.runs.records import Record, Result, data_identity, higher_is_better, pause_key

_NOT_SETTINGS = ("mlflow", "sweep", "resume", "choices", "dataset.root", "loader.cache_dir")


@dataclass(frozen=True)
class RunSummary:
    folder: RunFolder
    result: Result
    settings: dict[str, str]
    objective: str | None
    margin: float | None = None

    @property
    def data(self) -> str:
        return data_identity(self.result)

    @classmethod
    def read(cls, folder: RunFolder) -> "RunSummary":
        config = without_free_keys(folder.read_config())
        values = {key: value for key, value in flatten(config).items() if not is_under(key, _NOT_SETTINGS)}
        result = folder.read_result()
        if result["world_size"]:  # A launcher decides this, and not the config.
            values["backend.nproc"] = result["world_size"]
        return cls(
            folder,
            result,
            {key: as_typed(value) for key, value in (config["choices"] | values).items()},
            config.get("sweep", {}).get("objective"),
            config.get("sweep", {}).get("margin"),
        )

    @property
    def was_paused(self) -> bool:
        """Then halving has judged its setting by it."""
        return bool(self.result.get("pauses"))

    def paused_scores(self, metric: str) -> dict[float, float]:
        """By the share of its steps, the better of the latest weights' and the averaged ones' on val."""
        better = max if higher_is_better(self.result).get(metric) else min
        found = {}
        for share, scores in self.result.get("pauses", {}).items():
            both = [own.get(metric) for own in (scores["latest"], scores["averaged"])]
            if known := [value for value in both if value is not None]:
                found[float(share)] = better(known)
        return dict(sorted(found.items()))

    def score_at(self, share: float, metric: str) -> float | None:
        """A run that had ended before that pause has its final score."""
        final = self.figures.get(f"val_{metric}")
        return self.paused_scores(metric).get(float(pause_key(share)), final)

    @cached_property
    def records(self) -> list[Record]:
        self.folder.warn_of_lost_records()
        return self.folder.read_records()

    @cached_property
    def figures(self) -> dict[str, float | None]:
        """Scores only of a finished run: one that stopped has none to compare."""
        result = self.result
        scores = result if result["status"] == "finished" else Result()
        best = [
            r["elapsed"]
            for r in self.records
            if r["kind"] == "epoch" and r["epoch"] == scores.get("best_epoch")
        ]
        return {
            **{
                f"{split}_{name}": value
                for split, score in (
                    ("val", scores.get("val")),
                    ("test", scores.get("test")),
                    ("train", scores.get("train")),
                )
                for name, value in (score or {}).items()
                if name != "count"
            },
            "images_per_second": result["images_per_second"],
            "seconds_to_best": best[-1] if best else None,
            "parameters": result.get("parameters"),
        }


@dataclass(frozen=True)
class Row:
    """Runs that differ only in seed or fold."""

    settings: dict[str, str]
    runs: list[RunSummary]

    @property
    def label(self) -> str:
        named = (
            value if "." not in key else f"{key}={value}" for key, value in self.settings.items() if value
        )
        return " ".join(named) or str(self.runs[0].result["name"])

    @property
    def status(self) -> str:
        statuses = [run.result["status"] for run in self.runs]
        kinds = sorted(set(statuses))
        return kinds[0] if len(kinds) == 1 else ", ".join(f"{statuses.count(kind)} {kind}" for kind in kinds)

    @property
    def depends_on_the_seed(self) -> bool:
        """A probe takes no steps, and has nothing random in it."""
        return any(run.result["steps"] for run in self.runs)

    @property
    def has_diverged(self) -> bool:
        return any(run.result["status"] == "diverged" for run in self.runs)

    @cached_property
    def counted(self) -> list[RunSummary]:
        """The run that got a setting through halving was lucky, so new seeds take its place."""
        new = [run for run in self.runs if not run.was_paused]
        return new if any(run.result["status"] == "finished" for run in new) else self.runs

    def paused_scores(self, metric: str) -> dict[float, float]:
        """The mean over its folds."""
        runs = [run.paused_scores(metric) for run in self.runs if run.was_paused]
        shares = [share for share in (runs[0] if runs else ()) if all(share in own for own in runs)]
        return {share: statistics.fmean(own[share] for own in runs) for share in shares}

    def values(self, figure: str) -> list[float]:
        return [value for run in self.counted if (value := run.figures.get(figure)) is not None]

    def mean(self, figure: str) -> float | None:
        return statistics.fmean(values) if (values := self.values(figure)) else None

    def spread(self, figure: str) -> float | None:
        """The sample standard deviation."""
        return statistics.stdev(values) if len(values := self.values(figure)) > 1 else None

    def scored(self, figure: str) -> list[RunSummary]:
        return [run for run in self.counted if run.figures.get(figure) is not None]

    def data(self, figure: str) -> frozenset[str]:
        """The fingerprints of what it was scored on, one for each fold."""
        return frozenset(run.data for run in self.scored(figure))
