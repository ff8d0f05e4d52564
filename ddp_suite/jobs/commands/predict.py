"""`ddp-suite predict`."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import NonNegativeInt, PositiveInt

from ddp_suite.backends.catalogue import require_working
from ddp_suite.data import Preprocessing
from ddp_suite.data.bands import ValueRange
from ddp_suite.data.statistics import refuse_poor_guess
from ddp_suite.errors import UserError
from ddp_suite.jobs.building.from_checkpoint import (
    TrainedSettings,
    checkpoint_of,
    trained_model,
    trained_task,
)
from ddp_suite.jobs.building.from_config import instantiate_backend
from ddp_suite.jobs.commands.trained import Trained
from ddp_suite.jobs.config.search_path import shipped
from ddp_suite.launch.placement import Placement
from ddp_suite.runs.files import write_csv
from ddp_suite.runs.logs import log
from ddp_suite.runs.outputs import Outputs
from ddp_suite.training.checkpoint import may_have_guessed_ranges
from ddp_suite.training.inference import files_to_label, label_files


@dataclass(frozen=True, kw_only=True)
class PredictSettings(TrainedSettings):
    input: str
    runners_up: NonNegativeInt = 2
    batch_size: PositiveInt = 64
    skip_broken: bool = False
    value_range: ValueRange | None = None

    def __post_init__(self) -> None:
        if Path(self.output).suffix.lower() != ".csv":
            raise UserError(f"output={self.output} must be a .csv file.")
        if self.value_range and self.value_range[0] == self.value_range[1]:
            raise UserError("value_range needs two different values: black and white.")


def predict(typed: list[str]) -> int:
    trained = Trained("predict", typed)
    sections = trained.task_sections(with_metrics=False)
    config = trained.configure(PredictSettings, backend=shipped("backend/auto"), **sections)
    wanted = PredictSettings.of(config)
    output = Path(wanted.output)
    outputs = Outputs("predict", [output])
    wanted.check_outputs(outputs)
    checkpoint = trained.checkpoint or checkpoint_of(config)
    preprocessing = Preprocessing(**checkpoint["preprocessing"])
    if wanted.value_range:
        preprocessing = preprocessing.with_levels(wanted.value_range)
    files = files_to_label(Path(wanted.input), wanted.skip_broken, preprocessing)
    if not may_have_guessed_ranges(checkpoint):
        refuse_poor_guess(files, preprocessing, "value_range")
    backend = instantiate_backend(config["backend"])
    require_working(backend)
    model = trained_model(config, checkpoint, backend)
    task = trained_task(config, checkpoint, 0)
    with backend.start(Placement(), None) as runtime:
        used = runtime.describe()
        log.info("Device: %s (%s) | precision %s", used["device"], used["device_name"], used["precision"])
        rows = label_files(model, task, files, preprocessing, runtime, wanted.batch_size, wanted.runners_up)
    with outputs.writing():
        write_csv(output, rows)
    log.info("Wrote %d predictions to %s", len(files), output)
    return 0
