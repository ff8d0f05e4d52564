"""From the `dataset` and `loader` sections to a `DataBuilder`."""

from pathlib import Path

import torch

from ddp_suite.data.builder import DataBuilder, DatasetSettings, LoaderSettings
from ddp_suite.data.sources.digits import digits
from ddp_suite.errors import UserError
from ddp_suite.jobs.building.checking import settings
from ddp_suite.jobs.building.targets import find_target
from ddp_suite.jobs.logs import log
from ddp_suite.runs.config import Config


def data_builder(config: Config, started: float = 0) -> DataBuilder:
    section = config["dataset"]
    if section.get("root") is None:
        raise UserError("dataset.root needs a value: add dataset.root=FOLDER to the command.")
    wanted = settings(DatasetSettings, "dataset", section)
    target = find_target("dataset", section, shared=DatasetSettings, offered=["root"])
    if target.function is digits and Path(wanted.root).name != DatasetSettings.root:
        log.warning("dataset=digits does not read dataset.root. For your own images, add dataset=folder.")
    return DataBuilder(
        lambda: target(root=Path(wanted.root)),
        f"{section['_target_']} {wanted.root} {target.arguments}",
        wanted,
        settings(LoaderSettings, "loader", config["loader"]),
        started,
    )


def data_fingerprint(config: Config) -> str:
    torch.set_num_threads(1)  # This may run in a fork, where a thread pool would hang.
    data = data_builder(config)
    return data.cut(data.read()).fingerprint()
