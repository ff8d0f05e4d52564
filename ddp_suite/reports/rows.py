"""A run as a comparison sees it, and the runs that share a row."""

import statistics
from dataclasses import dataclass
from functools import cached_property

from ddp_suite.runs.config import as_typed, flatten, is_under, without_free_keys
from ddp_suite.runs.folder import RunFolder
from ddp_suite.runs.records import Record, Result, data_identity

_NOT_SETTINGS = ("mlflow", "sweep", "resume", "choices", "dataset.root", "loader.cache_dir")


@dataclass(frozen=True)
class RunSummary:
    folder: RunFolder
    result: Result
    settings: dict[str, str]
    objective: str | None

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
        )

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

    def values(self, figure: str) -> list[float]:
        return [value for run in self.runs if (value := run.figures.get(figure)) is not None]

    def mean(self, figure: str) -> float | None:
        return statistics.fmean(values) if (values := self.values(figure)) else None

    def spread(self, figure: str) -> float | None:
        """The sample standard deviation."""
        return statistics.stdev(values) if len(values := self.values(figure)) > 1 else None

    def scored(self, figure: str) -> list[RunSummary]:
        return [run for run in self.runs if run.figures.get(figure) is not None]

    def data(self, figure: str) -> frozenset[str]:
        """The fingerprints of what it was scored on, one for each fold."""
        return frozenset(run.data for run in self.scored(figure))
