"""The handle on the process that sends folders to MLflow.

It is a process and not a thread, so it takes no time from training, can be ended when a server hangs, and
outlives a killed run long enough to say so. One serves a whole sweep; forked ranks share their parent's.
"""

import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from ddp_suite.runs.credentials import hide_credentials
from ddp_suite.runs.files import read_json, write_json
from ddp_suite.runs.folder import RunFolder
from ddp_suite.runs.logs import log
from ddp_suite.tracking.destination import Destination


class BackgroundSender:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._owner = 0
        self.has_sent_again = False
        self.crash: str | None = None
        """Why the process ended by itself, known after `finish`."""

    def start(self, destination: Destination) -> None:
        """Starting early lets MLflow's import overlap torch's."""
        if self._process is None:
            options = ["--sqlite"] if destination.database_file else []
            self._owner = os.getpid()
            self._errors = tempfile.TemporaryFile()  # noqa: SIM115
            self._process = subprocess.Popen(
                [sys.executable, "-m", "ddp_suite.tracking.follower", *options],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=self._errors,
                bufsize=0,
                start_new_session=True,  # Out of reach of the signals that stop the run.
            )

    def follow(self, folder: Path, destination: Destination) -> None:
        """Have a run or sweep folder sent now, and from then on until it has ended."""
        if not destination.enabled:
            return
        self.start(destination)
        assert self._process and self._process.stdin
        request = {
            "folder": str(folder),
            "destination": asdict(destination) | {"tracking_uri": destination.uri},
        }
        with suppress(OSError):
            self._process.stdin.write(json.dumps(request).encode() + b"\n")

    def send_again(self, run: RunFolder, destination: Destination) -> None:
        """A run that has ended, and now has more to send."""
        write_json(run.delivery_file, read_json(run.delivery_file) | {"sent": None})
        self.follow(run.path, destination)
        self.has_sent_again = True

    def finish(self) -> None:
        """Wait for the rest to be sent. The process itself gives up after `mlflow.wait_seconds`."""
        if self._process is None or self._owner != os.getpid():
            return
        process = self._process
        self._process = None
        assert process.stdin
        with suppress(OSError):
            process.stdin.write(b"\n")  # Not just the end of input: a forked process may hold the pipe too.
        process.stdin.close()
        with self._errors as errors:
            if (status := process.wait()) < 0:
                self.crash = f"the sender was killed by {signal.Signals(-status).name}"
            elif status:
                errors.seek(0)
                said = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
                self.crash = f"the sender crashed: {hide_credentials(said)[:400] or f'exit status {status}'}"


def undelivered(folder: RunFolder) -> str | None:
    """Why MLflow does not have the whole run, or None if it has."""
    delivery = read_json(folder.delivery_file)
    if delivery.get("sent") == folder.ending():
        return None
    return str(delivery.get("error") or "it did not answer within mlflow.wait_seconds")


def finish_tracking(sender: BackgroundSender, folders: Sequence[RunFolder], destination: Destination) -> None:
    """Wait a bounded time for MLflow, and say where the runs are or how to send them later."""
    sender.finish()
    folders = [folder for folder in folders if folder.ending()]
    if not (destination.enabled and folders):
        return
    if causes := {folder: cause for folder in folders if (cause := undelivered(folder))}:
        words = [str(folder.path) for folder in causes]
        if destination.register_as and len(causes) == 1:
            words.append(f"mlflow.register_as={destination.register_as}")
        cause = next(iter(causes.values()))
        log.warning(
            "MLflow does not have everything: %s\nNothing is lost. Send it with: ddp-suite upload %s",
            sender.crash or cause,
            shlex.join(words),
        )
    else:
        log.info("MLflow: %s", destination.how_to_view())
        delivery = read_json(folders[0].delivery_file)
        if destination.ui_address and (page := delivery.get("page")):
            log.info("Open: %s%s", destination.ui_address, page)
        if len(folders) == 1 and (folders[0].path / "classifier").exists():
            registered = f", registered as {destination.register_as}" if destination.register_as else ""
            log.info("Model: runs:/%s/classifier%s", delivery["run_id"], registered)
