"""`ddp-suite predict`."""

from dataclasses import replace
from pathlib import Path

from pydantic import NonNegativeInt, PositiveInt

from ddp_suite.backends.catalogue import require_working
from ddp_suite.checking import checked_value, settings
from ddp_suite.data import Preprocessing
from ddp_suite.data.builder import DatasetSettings
from ddp_suite.errors import UserError
from ddp_suite.jobs.building.from_config import instantiate_backend
from ddp_suite.jobs.building.published import checkpoint_of
from ddp_suite.jobs.commands.trained import REQUIRED, Trained, check_outputs, trained_model, trained_task
from ddp_suite.jobs.config.search_path import shipped
from ddp_suite.launch.placement import Placement
from ddp_suite.runs.files import write_csv
from ddp_suite.runs.logs import log
from ddp_suite.runs.outputs import Outputs
from ddp_suite.training.labelling import files_to_label, label_files


def predict(typed: list[str]) -> int:
    trained = Trained("predict", typed)
    own = {"input": REQUIRED, "output": REQUIRED, "runners_up": 2, "batch_size": 64, "skip_broken": False}
    config = trained.configure(
        backend=shipped("backend/auto"), **trained.task_sections(with_metrics=False), value_range=None, **own
    )
    runners_up = checked_value("runners_up", config["runners_up"], NonNegativeInt)
    batch_size = checked_value("batch_size", config["batch_size"], PositiveInt)
    output = Path(config["output"])
    if output.suffix.lower() != ".csv":
        raise UserError(f"output={output} must be a .csv file.")
    outputs = Outputs("predict", [output])
    check_outputs(outputs, config)
    checkpoint, given = trained.checkpoint or checkpoint_of(config), {"value_range": config["value_range"]}
    preprocessing = Preprocessing(**checkpoint["preprocessing"])
    if value_range := settings(DatasetSettings, "predict", given).value_range:
        preprocessing = replace(preprocessing, value_range=value_range)
    skip_broken = checked_value("skip_broken", config["skip_broken"], bool)
    files = files_to_label(Path(config["input"]), skip_broken, preprocessing)
    require_working(backend := instantiate_backend(config["backend"]))
    model, task = trained_model(config, checkpoint, backend), trained_task(config, checkpoint, 0)
    with backend.start(Placement(), None) as runtime:
        used = runtime.describe()
        log.info("Device: %s (%s) | precision %s", used["device"], used["device_name"], used["precision"])
        rows = label_files(model, task, files, preprocessing, runtime, batch_size, runners_up)
    with outputs.writing():
        write_csv(output, rows)
    log.info("Wrote %d predictions to %s", len(files), output)
    return 0
