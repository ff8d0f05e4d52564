"""Following a project's folder that has moved, with its mlflow.db and mlartifacts/ in it.

MLflow stores where artifacts lie as absolute addresses, and has no call that changes them.
"""

import sqlite3
from contextlib import closing
from pathlib import Path
from urllib.parse import unquote, urlsplit

ARTIFACTS = "mlartifacts"
_ADDRESSES = {
    "experiments": "artifact_location",
    "runs": "artifact_uri",
    "logged_models": "artifact_location",
    "model_versions": "storage_location",
}
"""Each table's column."""


def follow_move(database: Path, location: str) -> None:
    """`location` is where an experiment in the database keeps its artifacts."""
    old = Path(unquote(urlsplit(location).path))
    new = database.parent / ARTIFACTS
    if not location.startswith("file:") or old.name != ARTIFACTS or old.resolve() == new.resolve():
        return
    with closing(sqlite3.connect(database, timeout=60)) as connection, connection:
        moved = [
            (table, column, address)
            for table, column in _ADDRESSES.items()
            for (address,) in connection.execute(f"SELECT {column} FROM {table}")
            if str(address).startswith(f"{location}/")
            and (new / address.removeprefix(f"{location}/")).exists()
        ]
        if old.parent.exists() and not moved:  # Somebody keeps the artifacts apart from the database.
            return
        for table, column, address in [*moved, ("experiments", _ADDRESSES["experiments"], location)]:
            connection.execute(
                f"UPDATE {table} SET {column} = ? WHERE {column} = ?",
                (new.as_uri() + address.removeprefix(location), address),
            )
