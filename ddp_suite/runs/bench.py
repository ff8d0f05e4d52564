"""A benchmark's folder. It has a run's config and environment, and `bench.json` in place of a result."""

import secrets
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ddp_suite.runs import upgrade
from ddp_suite.runs.config import Config
from ddp_suite.runs.environment import describe_environment
from ddp_suite.runs.files import read_json, write_json
from ddp_suite.runs.folder import RunFolder
from ddp_suite.runs.records import FORMAT_VERSION

Row = dict[str, Any]
"""A `name`, and figures."""


@dataclass(frozen=True)
class BenchResult:
    tables: dict[str, list[Row]]
    verdict: str
    figures: dict[str, float] = field(default_factory=dict)


class BenchFolder(RunFolder):
    @property
    def file(self) -> Path:
        return self.path / "bench.json"

    def read(self) -> dict[str, Any]:
        return upgrade.unchanged(self.file, read_json(self.file))

    def write(self, config: Config, about: dict[str, Any], findings: BenchResult) -> None:
        self.write_config(config)
        write_json(
            self.environment_file, describe_environment(about["command"], about["backend"]["device_name"])
        )
        identity = {"format_version": FORMAT_VERSION, "id": secrets.token_hex(16)}
        write_json(self.file, identity | about | {"ended": time.time()} | asdict(findings))

    def ending(self) -> list[Any]:
        return ["finished"] if self.file.exists() else []

    def figures(self) -> dict[str, float]:
        """Every measured number, by its row's name and its column."""
        record = self.read()
        rows = (row for table in record["tables"].values() for row in table)
        cells = {f"{row['name']} {key}": value for row in rows for key, value in row.items()}
        return {key: value for key, value in (record["figures"] | cells).items() if isinstance(value, float)}
