"""The `mlflow` section of the config: where runs go."""

import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import psutil
from pydantic import NonNegativeFloat

from ddp_suite.errors import UserError
from ddp_suite.runs.credentials import hide_credentials
from ddp_suite.runs.files import read_json
from ddp_suite.runs.folder import RunFolder

URI_VARIABLE = "MLFLOW_TRACKING_URI"
_SQLITE = "sqlite:///"
DEFAULT_URI = f"{_SQLITE}mlflow.db"
DEFAULT_EXPERIMENT = "ddp-suite"
VARIABLES = {
    "experiment": "MLFLOW_EXPERIMENT_NAME",
    "experiment_id": "MLFLOW_EXPERIMENT_ID",
    "run_id": "MLFLOW_RUN_ID",
    "system_metrics": "MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING",
}
"""Only MLflow's fluent API reads these, and we use its client."""
_SERVED_BY_HAND = ("file:", "sqlite", "postgresql", "mysql", "mssql")
_NETWORK_FILE_SYSTEMS = ("nfs", "lustre", "gpfs", "cifs", "smb", "beegfs", "ceph", "panfs", "wekafs", "fuse.")


def settle_section(given: Mapping[str, Any], start: Path, uri_is_secret: bool = False) -> dict[str, Any]:
    """The `mlflow` section as it is saved with a run. MLflow's variables fill in what `given` leaves open."""
    own = {key: value for key, value in given.items() if value is not None or key not in VARIABLES}
    found: dict[str, Any] = {key: os.environ[name] for key, name in VARIABLES.items() if os.environ.get(name)}
    if "system_metrics" in found:
        found["system_metrics"] = found["system_metrics"].lower() in ("true", "1")
    uri = str(own.get("tracking_uri") or "")
    if own.keys() & {"experiment", "experiment_id", "run_id"}:
        found = {key: value for key, value in found.items() if key == "system_metrics"}
    elif uri and os.environ.get(URI_VARIABLE, uri) != uri:  # The ids are another store's.
        found = {key: value for key, value in found.items() if not key.endswith("_id")}
    unset = {key: getattr(Destination, key) for key in VARIABLES}
    return dict(given) | unset | found | own | {"tracking_uri": settle_uri(uri, start, uri_is_secret)}


def settle_uri(uri: str | None, start: Path, is_secret: bool = False) -> str | None:
    """The URI as it is saved with a run: absolute, and None if it holds a password.

    Such a URI is put in the environment, where the sender finds it.
    """
    uri = uri or os.environ.get(URI_VARIABLE) or DEFAULT_URI
    if is_secret or hide_credentials(uri) != uri:
        if os.environ.get(URI_VARIABLE, uri) != uri:  # A sweep's next job would take these for this store's.
            os.environ.pop(VARIABLES["experiment_id"], None)
            os.environ.pop(VARIABLES["run_id"], None)
        os.environ[URI_VARIABLE] = uri
        return None
    if uri.startswith(_SQLITE):
        return f"{_SQLITE}{_escaped(start) / Path(uri.removeprefix(_SQLITE)).expanduser()}"
    if re.fullmatch(r"[\w.-]+:\d+(/.*)?", uri):
        raise UserError(f"The MLflow address {uri} needs its scheme, as in http://{uri}.")
    if re.match(r"(?!file:)[a-zA-Z][\w+.-]+:|databricks(-uc)?$", uri):  # MLflow's to read, or a plugin's.
        return uri
    path = start / Path(unquote(urlsplit(uri).path) if uri.startswith("file:") else uri).expanduser()
    if path.suffix in (".db", ".sqlite"):
        return f"{_SQLITE}{_escaped(path)}"
    # MLflow refuses its old folder store unless this is set, so a folder gets a database.
    allows_folders = os.environ.get("MLFLOW_ALLOW_FILE_STORE", "").lower() in ("true", "1")
    return path.as_uri() if allows_folders else f"{_SQLITE}{_escaped(path) / 'mlflow.db'}"


def _escaped(path: Path) -> Path:
    """As a part of a URI."""
    return Path(re.sub("[%?#]", lambda found: quote(found[0]), str(path)))


@dataclass(frozen=True)
class Destination:
    enabled: bool = True
    tracking_uri: str | None = None
    experiment: str = DEFAULT_EXPERIMENT
    run_name: str | None = None
    tags: dict[str, str | bool | None] = field(default_factory=dict)
    system_metrics: bool = False
    log_model: bool = False
    register_as: str | None = None
    wait_seconds: NonNegativeFloat = 30
    experiment_id: str | None = None
    run_id: str | None = None

    @property
    def wants_model(self) -> bool:
        return bool(self.log_model or self.register_as)

    def asks_more_of(self, finished: RunFolder) -> bool:
        """Whether it wants a model that this store may lack, or lack under this name."""
        had = finished.read_config()["mlflow"]
        if self.register_as:
            is_sent = read_json(finished.delivery_file).get("sent") == finished.ending()
            is_same = all(getattr(self, key) == had.get(key) for key in ("register_as", "tracking_uri"))
            return not (is_same and is_sent and (finished.path / "classifier").exists())
        return self.log_model and not (had.get("log_model") or had.get("register_as"))

    @property
    def uri(self) -> str:
        return self.tracking_uri or settle_uri(None, Path.cwd()) or os.environ[URI_VARIABLE]

    @property
    def database_file(self) -> Path | None:
        path = unquote(self.uri.removeprefix(_SQLITE).partition("?")[0])
        return Path(path) if self.uri.startswith(_SQLITE) else None

    def openable_uri(self) -> str:
        """Only some versions of SQLAlchemy undo escapes, so such a folder is reached by a descriptor."""
        if not (database := self.database_file) or _escaped(database.parent) == database.parent:
            return self.uri
        folder = os.open(database.parent, os.O_PATH)
        return f"{_SQLITE}/proc/self/fd/{folder}/{self.uri.rpartition('/')[2]}"

    def how_to_view(self) -> str:
        uri = hide_credentials(self.uri)
        database = self.database_file
        if database and _escaped(database.parent) != database.parent:
            name = shlex.quote(_SQLITE + database.name)
            return f"cd {shlex.quote(str(database.parent))} && mlflow ui --backend-store-uri {name}"
        return f"mlflow ui --backend-store-uri {shlex.quote(uri)}" if uri.startswith(_SERVED_BY_HAND) else uri

    @property
    def ui_address(self) -> str | None:
        """None for a managed platform, which has addresses of its own."""
        if self.uri.startswith(("http://", "https://")):
            parts = urlsplit(self.uri)
            return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"
        return "http://127.0.0.1:5000" if self.uri.startswith(_SERVED_BY_HAND) else None

    def warnings(self) -> list[str]:
        if not self.database_file:
            return []
        path = self.database_file.resolve()
        mounts = [
            mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)
        ]
        kind = max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype if mounts else ""
        if not kind.startswith(_NETWORK_FILE_SYSTEMS):
            return []
        return [
            f"{path} is on a network file system ({kind}), where SQLite is unsafe for jobs on several "
            "hosts at once. Use an MLflow server, or set "
            "mlflow.enabled=false and run `ddp-suite upload` afterwards."
        ]
