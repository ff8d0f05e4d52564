"""The background process: reads folders to follow from standard input, and keeps sending them."""

import json
import os
import queue
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ddp_suite.errors import JobError
from ddp_suite.launch.importing import importing_mlflow
from ddp_suite.launch.signals import handle_stop_signals
from ddp_suite.runs.files import read_json, write_json
from ddp_suite.runs.folder import RunFolder
from ddp_suite.runs.sweep import SweepFolder
from ddp_suite.tracking.destination import Destination

if TYPE_CHECKING:
    from ddp_suite.tracking.sender import Sender

_SECONDS_BETWEEN_ROUNDS = 5
_FIRST_PAUSE_SECONDS = 0.5
Request = tuple[Path, Destination]


def _read_requests(requests: "queue.Queue[Request | None]") -> None:
    """When input ends, the job is over or dead, and the rest has a bounded time."""
    followed: dict[Path, Destination] = {}
    while line := sys.stdin.readline().strip():
        message = json.loads(line)
        path = Path(message["folder"])
        destination = Destination(**message["destination"])
        followed[path] = destination
        requests.put((path, destination))
    for path in followed:
        with suppress(JobError):
            RunFolder(path).close_if_abandoned()
            if SweepFolder(path).read().get("status") == "running":
                SweepFolder(path).update(status="interrupted")
    requests.put(None)
    time.sleep(max((destination.wait_seconds for destination in followed.values()), default=0))
    os._exit(0)


def _follow(requests: "queue.Queue[Request | None]") -> None:
    with importing_mlflow():
        from ddp_suite.tracking import sender
        from ddp_suite.tracking.store import Store, warm_up_sqlite

        if "--sqlite" in sys.argv and requests.empty():
            warm_up_sqlite()

    waiting: dict[Path, Destination] = {}
    senders: dict[Path, Sender] = {}

    def send_round() -> bool:
        """Whether something failed that may not fail again."""
        may_pass = False
        for path, destination in list(waiting.items()):
            try:
                if path not in senders:
                    senders[path] = sender.open_sender(path, Store(destination), is_on_its_host=True)
                if senders[path].send():
                    del waiting[path], senders[path]
            except Exception as error:  # Whatever it is, the next round starts afresh.
                senders.pop(path, None)
                _note_error(RunFolder(path), sender.describe_error(error))
                may_pass |= sender.may_pass(error)
        return may_pass

    while _take_requests(requests, waiting):
        send_round()
    pause = _FIRST_PAUSE_SECONDS
    while send_round():  # Until mlflow.wait_seconds ends this process.
        time.sleep(pause)
        pause = min(2 * pause, _SECONDS_BETWEEN_ROUNDS)


def _take_requests(requests: "queue.Queue[Request | None]", waiting: dict[Path, Destination]) -> bool:
    """Until the next round is due. False once the job is over."""
    try:
        request = requests.get(timeout=_SECONDS_BETWEEN_ROUNDS)
        while request:
            waiting.update([request])
            request = requests.get(timeout=0.1)
    except queue.Empty:
        return True
    return False


def _note_error(folder: RunFolder, error: str) -> None:
    with suppress(JobError):
        if folder.holds_run():
            write_json(folder.delivery_file, read_json(folder.delivery_file) | {"error": error})


def main() -> None:
    handle_stop_signals(signal.SIG_IGN)  # A batch system signals every process of a job.
    requests: queue.Queue[Request | None] = queue.Queue()
    threading.Thread(target=_read_requests, args=(requests,), daemon=True).start()
    try:
        _follow(requests)
    except BaseException:  # Python's own exit would abort, since a thread is reading standard input.
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    main()
