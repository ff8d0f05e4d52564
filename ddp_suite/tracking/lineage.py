"""Telling which MLflow run is a folder's, when copies of the folder have been resumed apart.

Each resume adds a random token to the run's lineage, so copies differ in it from then on.
"""

from contextlib import suppress
from pathlib import Path

from mlflow.entities import Run

from ddp_suite.errors import UserError
from ddp_suite.runs.folder import RunFolder
from ddp_suite.runs.records import Result

LINEAGE_TAG = "ddp_suite.lineage"


def lineage(result: Result) -> str:
    return "".join(result["lineage"])


def original(run: Run, folder: RunFolder, result: Result) -> Result | None:
    """The result in the folder that `run` was sent from, if that is another one and is still there."""
    source = Path(run.data.tags.get("folder", folder.path))
    with suppress(UserError, OSError):
        if not source.samefile(folder.path) and (theirs := RunFolder(source).read_result()):
            return theirs if theirs["id"] == result["id"] else None
    return None


def continues(folder: RunFolder, result: Result, run: Run) -> bool:
    """The original keeps its run. A folder that has moved does too, unless a copy got further first."""
    own = lineage(result)
    sent = run.data.tags.get(LINEAGE_TAG, "")
    if theirs := original(run, folder, result):
        return own == lineage(theirs)
    return bool(own.startswith(sent) or sent.startswith(own))
