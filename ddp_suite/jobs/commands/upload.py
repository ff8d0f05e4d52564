"""`ddp-suite upload`."""

import re

from ddp_suite.errors import UserError
from ddp_suite.jobs.config.arguments import folders_and_settings
from ddp_suite.launch.importing import importing_mlflow
from ddp_suite.runs.folder import RunFolder, find_runs

_KEYS = ("mlflow.tracking_uri", "mlflow.experiment", "mlflow.register_as")
_OF_THE_MODEL = re.compile(r"trust=|\+*(model|task|loss)(\.[\w.]+)?=")


def upload(arguments: list[str]) -> int:
    registers = any(text.startswith("mlflow.register_as=") for text in arguments)
    of_the_model = [text for text in arguments if registers and _OF_THE_MODEL.match(text)]
    paths, values = folders_and_settings([text for text in arguments if text not in of_the_model], _KEYS)
    runs = find_runs(paths, ("result.json", "bench.json"))
    if registers:
        _package(_only_finished_run(runs), of_the_model)
    with importing_mlflow():
        from ddp_suite.tracking.upload import upload_runs

    upload_runs(runs, values)
    return 0


def _only_finished_run(runs: list[RunFolder]) -> RunFolder:
    if len(runs) > 1:
        raise UserError(
            f"mlflow.register_as takes one run, and these are {len(runs)}. Name its folder. "
            "A sweep's summary.csv has the best one's in its first line."
        )
    if (status := runs[0].read_result().get("status", "no training run")) != "finished":
        raise UserError(f"Only a finished run can be registered, and {runs[0].path} is {status}.")
    return runs[0]


def _package(run: RunFolder, overrides: list[str]) -> None:
    if run.has_current_classifier():
        return
    # Only now, since sending a run needs no torch.
    from ddp_suite.jobs.building.from_checkpoint import TrainedSettings, package_run
    from ddp_suite.jobs.commands.trained import Trained

    trained = Trained("upload", [f"checkpoint={run.path}", *overrides])
    package_run(
        run, trained.configure(TrainedSettings, output="", **trained.task_sections(with_metrics=False))
    )
