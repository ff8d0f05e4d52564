"""One experiment in one MLflow store, and what it accepts."""

import getpass
import logging
import os
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import sqlalchemy
from mlflow import MlflowClient, MlflowException, set_tracking_uri
from mlflow.entities import Experiment, Run, RunTag

from ddp_suite.errors import JobError, UserError
from ddp_suite.runs.credentials import hide_credentials
from ddp_suite.runs.files import read_json, write_json
from ddp_suite.runs.folder import RunFolder
from ddp_suite.runs.locks import holding
from ddp_suite.runs.sweep import SweepFolder
from ddp_suite.tracking.destination import DEFAULT_EXPERIMENT, Destination
from ddp_suite.tracking.moving import ARTIFACTS, follow_move

logging.getLogger("mlflow").setLevel(logging.WARNING)

_ID_TAG = "ddp_suite.id"
_KIND_TAG = "mlflow.experimentKind"
_POSTGRES_LOCK = 0x6464705F73756974  # Any number that is ours alone.
_STATUSES = {"running": "RUNNING", "interrupted": "KILLED"}
_STATUSES |= dict.fromkeys(("finished", "paused", "dropped"), "FINISHED")
_ARTIFACTS = (
    "*.yaml",
    "*.png",
    "*.csv",
    "*.log",
    "result.json",
    "bench.json",
    "environment.json",
    "model/**/*",
)
_OWN_FILES = ("config.yaml", "result.json", "train.log", "bench.json", "bench.png", "environment.json")
LONGEST_VALUE = 5000


class Store:
    def __init__(self, destination: Destination) -> None:
        self.destination = destination
        with _alone_in_database(destination):
            self.client = MlflowClient(destination.openable_uri())
            self._given_run = self.client.get_run(destination.run_id) if destination.run_id else None
            experiment = self._experiment_by_id() or self._find_or_create_experiment()
            if destination.database_file:
                follow_move(destination.database_file, experiment.artifact_location)
        self._experiment_id = str(experiment.experiment_id)
        if experiment.lifecycle_stage != "active":
            raise UserError(
                f"the experiment {experiment.name!r} was deleted. Run `mlflow experiments restore -x "
                f"{experiment.experiment_id}`, or choose another with mlflow.experiment=NAME"
            )
        if _KIND_TAG not in experiment.tags:  # Older UIs choose their view by it.
            with suppress(MlflowException):  # We may be allowed to add runs, and no more.
                self.client.set_experiment_tag(self._experiment_id, _KIND_TAG, "custom_model_development")

    def _experiment_by_id(self) -> Experiment | None:
        """A name counts for more: a resumed run may be given one, and still has the ids of its start."""
        run = self._given_run
        if number := run.info.experiment_id if run else self.destination.experiment_id:
            experiment = self.client.get_experiment(number)
            if self.destination.experiment in (DEFAULT_EXPERIMENT, experiment.name):
                return experiment
        self._given_run = None
        return None

    def _find_or_create_experiment(self) -> Experiment:
        name = self.destination.experiment
        database = self.destination.database_file
        if self.destination.uri.startswith("databricks") and not name.startswith("/"):
            name = f"{_databricks_home(self.destination.uri)}/{name}"
        if (experiment := self.client.get_experiment_by_name(name)) is None:
            artifacts = (database.parent / ARTIFACTS).as_uri() if database else None
            try:
                return self.client.get_experiment(self.client.create_experiment(name, artifacts))
            except MlflowException:
                if (experiment := self.client.get_experiment_by_name(name)) is None:  # Else another job won.
                    raise
        return experiment

    def find_or_create_run(
        self,
        folder: Path,
        identity: str,
        name: str,
        started: float | None,
        is_own: Callable[[Run], bool] = lambda _: True,
        parent: Run | None = None,
        note: Path | None = None,
    ) -> Run:
        """`is_own` tells the runs of a folder's copies apart, which all have its `identity`.

        The first folder to come takes the run that `mlflow.run_id` names, and later ones are its children.
        A new run's id is left in `note`, for other processes, in case the store's search lags behind.
        """
        if not re.fullmatch(r"[0-9a-f]{32}", identity):  # It goes into a query.
            raise UserError(f"the id recorded in {folder} is damaged")
        with _locked(folder / ".mlflow.lock"):
            found: list[Run] = self.client.search_runs(
                [self._experiment_id], f"tags.`{_ID_TAG}` = '{identity}'"
            )
            found = found or self._noted_runs(note, identity)
            if own := sorted(
                filter(is_own, found), key=lambda run: run.data.tags.get("folder") != str(folder)
            ):
                return own[0]
            tags: dict[str, object] = {_ID_TAG: identity, "folder": folder}
            if not parent and (given := self._given_run):
                parent = self.client.get_run(given.info.run_id)
                if self._claims(parent, identity):
                    self.set_tags(parent.info.run_id, tags | {"mlflow.runName": self.destination.run_name})
                    return parent
            tags |= {"mlflow.user": _user(), "mlflow.source.name": "ddp-suite"}
            tags |= {"mlflow.parentRunId": parent.info.run_id} if parent else {}
            start_time = int(started * 1000) if started else None
            run = self.client.create_run(self._experiment_id, start_time, as_entries(tags), name[:250])
            with suppress(JobError):  # The folder may be a read-only copy.
                if note:
                    write_json(note, {"run_id": run.info.run_id})
            return run

    def _noted_runs(self, note: Path | None, identity: str) -> list[Run]:
        """None if the note is of another store or experiment, or its run was deleted."""
        with suppress(JobError, MlflowException):
            if note and re.fullmatch(r"[0-9a-f]{32}", run_id := str(read_json(note).get("run_id"))):
                run = self.client.get_run(run_id)
                is_here = (run.info.experiment_id, run.info.lifecycle_stage) == (
                    self._experiment_id,
                    "active",
                )
                return [run] if is_here and run.data.tags.get(_ID_TAG) == identity else []
        return []

    def _claims(self, run: Run, identity: str) -> bool:
        """By a param, which only one of several jobs can set. A tag would be overwritten."""
        if _ID_TAG in run.data.tags:
            return False
        try:
            self.client.log_param(run.info.run_id, _ID_TAG, identity)
        except MlflowException:
            if _ID_TAG not in self.client.get_run(run.info.run_id).data.params:
                raise
        return bool(self.client.get_run(run.info.run_id).data.params[_ID_TAG] == identity)

    def sweep_run(self, sweep: SweepFolder) -> Run:
        record = sweep.read()
        return self.find_or_create_run(
            sweep.path, record["id"], record["name"], record.get("started"), note=sweep.run_note
        )

    def set_tags(self, run_id: str, tags: Mapping[str, Any]) -> None:
        known = {key: value for key, value in tags.items() if value is not None}
        self.client.log_batch(run_id, tags=[RunTag(*pair) for pair in as_entries(known).items()])

    def send_file(self, run_id: str, file: Path, place: str | None = None) -> None:
        set_tracking_uri(self.client.tracking_uri)  # Artifacts on a server are found through the global one.
        self.client.log_artifact(run_id, str(file), place)

    def send_artifacts(self, run_id: str, folder: Path, started: float) -> None:
        """Not what lay in the folder before the run: that is the user's."""
        for file in (file for pattern in _ARTIFACTS for file in folder.glob(pattern)):
            is_inside = file.is_file() and file.resolve().is_relative_to(folder.resolve())  # Not by a link.
            if is_inside and (
                file.name in _OWN_FILES or RunFolder(folder).reserves(file) or file.stat().st_mtime >= started
            ):
                place = file.parent.relative_to(folder)
                self.send_file(run_id, file, str(place) if place.name else None)

    def set_status(self, run_id: str, status: str, ended: float | None = None) -> None:
        if status == "running":
            self.client.update_run(run_id, status="RUNNING")
        else:
            self.client.set_terminated(
                run_id, _STATUSES.get(status, "FAILED"), int(ended * 1000) if ended else None
            )


def warm_up_sqlite() -> None:
    """Loads MLflow's SQL layer on a database in memory, so that a job that is refused leaves no file."""
    with suppress(Exception):  # Opening the real store will say what is wrong.
        MlflowClient("sqlite:///:memory:").search_experiments()


def as_key(name: str) -> str:
    return re.sub(r"[^\w.\- ]|^\.|\.$", "_", name)[:250]


def as_metric_key(name: str) -> str:
    """A slash stays if it can, since the UI groups by it. MLflow takes the name for a path."""
    key = re.sub(r"[^\w.\- :/]", "_", name)[:250]
    return key if posixpath.normpath(key) == key and not key.startswith(("/", ".")) else as_key(name)


def as_entries(values: Mapping[str, Any]) -> dict[str, str]:
    """Keys and values as MLflow accepts them. config.yaml has them whole."""
    return {as_key(name): hide_credentials(str(value))[:LONGEST_VALUE] for name, value in values.items()}


def _user() -> str:
    try:
        return os.environ.get("MLFLOW_TRACKING_USERNAME") or getpass.getuser()
    except (KeyError, OSError):  # A container may run under a number that has no name.
        return f"uid {os.getuid()}"


def _databricks_home(uri: str) -> str:
    """Its experiments are paths in the workspace."""
    from databricks.sdk import WorkspaceClient

    try:
        return (
            f"/Users/{WorkspaceClient(profile=uri.partition('://')[2] or None).current_user.me().user_name}"
        )
    except (ValueError, OSError) as error:
        raise UserError(
            "Databricks needs a path, as in mlflow.experiment=/Users/YOU/ddp-suite, "
            f"and did not say who you are: {error}"
        ) from error


@contextmanager
def _alone_in_database(destination: Destination) -> Iterator[None]:
    """Two processes that create the tables at once break each other, and may leave half of them."""
    if file := destination.database_file:
        with _locked(file.with_name(f"{file.name}.lock")):
            yield
    elif destination.uri.startswith("postgresql"):
        try:
            engine = sqlalchemy.create_engine(destination.uri, poolclass=sqlalchemy.NullPool)
        except ImportError as error:
            driver = "'psycopg[binary]'" if error.name == "psycopg" else f"{error.name}-binary"
            raise UserError(f"PostgreSQL needs a driver: pip install {driver}") from error
        with engine.execution_options(isolation_level="AUTOCOMMIT").connect() as connection:
            connection.execute(sqlalchemy.select(sqlalchemy.func.pg_advisory_lock(_POSTGRES_LOCK)))
            yield
    else:
        yield


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    with ExitStack() as held:
        with suppress(OSError):  # Nobody races in a folder that cannot be written.
            path.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(holding(path))
        yield
