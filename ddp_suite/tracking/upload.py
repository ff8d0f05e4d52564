"""Sending folders to MLflow after their runs have ended."""

import os
from dataclasses import replace
from pathlib import Path

from ddp_suite.checking import settings
from ddp_suite.errors import JobError, UserError
from ddp_suite.runs.files import read_json
from ddp_suite.runs.folder import RunFolder
from ddp_suite.runs.logs import log
from ddp_suite.runs.sweep import SweepFolder
from ddp_suite.tracking import sender
from ddp_suite.tracking.destination import (
    DEFAULT_EXPERIMENT,
    DEFAULT_URI,
    URI_VARIABLE,
    VARIABLES,
    Destination,
    settle_uri,
)
from ddp_suite.tracking.store import Store

_CREDENTIALS = ("MLFLOW_TRACKING_TOKEN", "MLFLOW_TRACKING_PASSWORD")


def upload_runs(runs: list[RunFolder], values: dict[str, str]) -> None:
    """`values` may hold `mlflow.tracking_uri`, `mlflow.experiment` and `mlflow.register_as`."""
    failures = 0
    sweeps = set()
    # Read now: MLflow exports the address of each store that it has been sent to.
    named = values.get("mlflow.tracking_uri") or os.environ.get(URI_VARIABLE)
    name = values.get("mlflow.register_as")
    for run in runs:
        try:
            run.close_if_abandoned()
            run.warn_of_lost_records()
            destination = _destination(run, named, values.get("mlflow.experiment"))
            store = Store(replace(destination, register_as=name or destination.register_as))
            is_whole = sender.open_sender(run.path, store).send()
            if (sweep := SweepFolder.around(run)) and sweep not in sweeps:
                sender.SweepSender(sweep, store).send()
                sweeps.add(sweep)
        except Exception as error:  # One run must not hold back the others.
            failures += 1
            log.error("Cannot send %s: %s", run.path, sender.describe_error(error))
        else:
            log.info(
                "Sent %s%s: %s", run.path, "" if is_whole else ", so far", store.destination.how_to_view()
            )
            if name:
                log.info(
                    "Model: runs:/%s/classifier, registered as %s",
                    read_json(run.delivery_file)["run_id"],
                    name,
                )
    if failures:
        raise JobError(f"{failures} of {len(runs)} runs were not sent. Sending again does no harm.")


def _destination(run: RunFolder, uri: str | None, experiment: str | None) -> Destination:
    """The command line, then the environment, then the run's own config.

    A database that is not there, as when the folder was copied from a cluster, gives way to the default.
    """
    stored = settings(Destination, "mlflow", run.read_config()["mlflow"])
    if not uri and stored.tracking_uri:
        if not stored.database_file and any(map(os.environ.get, _CREDENTIALS)):
            raise UserError(
                "your MLflow credentials go only to a server that you name. "
                f"If this one is yours, add mlflow.tracking_uri={stored.tracking_uri}"
            )
        if not stored.database_file or stored.database_file.parent.exists():
            uri = stored.tracking_uri
    uri = settle_uri(uri or DEFAULT_URI, Path.cwd())
    if experiment or uri != stored.tracking_uri:  # Another store has other things under these ids.
        stored = replace(stored, experiment_id=None, run_id=None)
    if not (experiment or stored.experiment_id or stored.run_id) and stored.experiment == DEFAULT_EXPERIMENT:
        experiment = os.environ.get(VARIABLES["experiment"])
        stored = replace(stored, experiment_id=os.environ.get(VARIABLES["experiment_id"]))
    return replace(stored, tracking_uri=uri, experiment=experiment or stored.experiment)
