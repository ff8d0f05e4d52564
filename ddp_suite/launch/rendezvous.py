"""The key-value store where ranks meet before they have a process group, and after one has broken."""

import json
import secrets
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

from torch.distributed import PrefixStore, Store, TCPStore  # type: ignore[attr-defined]

from ddp_suite.errors import JobError, UserError, some
from ddp_suite.launch import address as addresses
from ddp_suite.launch import elastic
from ddp_suite.launch.address import Address
from ddp_suite.launch.placement import OWN, Placement, has_mpi4py, mpi_world
from ddp_suite.runs.files import read_json, write_json

_POLL_SECONDS = 0.02
_READING_SECONDS = 1
NO_TIMEOUT = timedelta(days=20)
"""For what the watchdog covers. torch needs a figure, and keeps it in 32 bits of milliseconds."""


class Rendezvous:
    """Made once per process, by every rank. Returns when all have arrived."""

    def __init__(
        self,
        placement: Placement,
        init_method: str,
        timeout: float,
        parents: "socket.socket | Rendezvous | None" = None,
    ) -> None:
        """`parents` is what our own parent process has: a socket for rank 0, or a store that is up."""
        addresses.check_init_method(init_method)
        self.placement = placement
        self._timeout = timedelta(seconds=timeout)
        self._deadline = time.monotonic() + timeout
        self._exchanges = 0
        self._has_left = threading.Event()
        self._watcher: threading.Thread | None = None
        self._server: TCPStore | None = None
        file = None
        if isinstance(parents, Rendezvous):
            self._address: Address = parents._address
        elif init_method.startswith("file://"):
            self._address = self._meet_by_file(file := Path(init_method.removeprefix("file://")))
        else:
            self._address = self._find_leader(init_method, parents)
        self._prefix = secrets.token_hex(8)
        self._call_roll(self._connect())
        # The main thread may be waiting on its connection when other threads have something to say.
        self._side = PrefixStore(self._prefix, self._connect())
        if file and placement.is_leader:
            file.unlink(missing_ok=True)
        self._choose_interface()
        if not placement.is_counted:
            self._count_local_ranks()

    @contextmanager
    def without_timeout(self) -> Iterator[None]:
        self._store.set_timeout(NO_TIMEOUT)
        try:
            yield
        finally:
            self._store.set_timeout(self._timeout)

    def new_store(self) -> Store:
        """An empty store, for one process group."""
        self._exchanges += 1
        return PrefixStore(str(self._exchanges), self._store)

    def broadcast(self, value: Any) -> Any:
        """Rank 0's value, on every rank."""
        store = self.new_store()
        if self.placement.is_leader:
            store.set("value", json.dumps(value))
        return json.loads(store.get("value"))

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value on rank 0, and nothing on the others."""
        store = self.new_store()
        store.set(str(self.placement.rank), json.dumps(value))
        ranks = range(self.placement.world_size if self.placement.is_leader else 0)
        return [json.loads(store.get(str(rank))) for rank in ranks]

    def all_gather(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank."""
        return list(self.broadcast(self.gather(value)))

    def leave(self, together: bool) -> None:
        """Together if all is well: a launcher kills the rest when one exits, and rank 0 holds the store."""
        self._has_left.set()
        if self._watcher:  # A thread that is inside torch when Python exits aborts the process.
            self._watcher.join()
        with suppress(RuntimeError, OSError), ExitStack() as stack:
            # The others wait for the store to close, or their next rendezvous could find this one's.
            waits = together and self.broadcast(self._server is not None) and not self.placement.is_leader
            line = stack.enter_context(socket.create_connection(self._address, timeout=5)) if waits else None
            if together:
                self.gather(None)
            if line:
                line.recv(1)
        self._server = None

    def post_status(self, status: str, has_moved: bool) -> int:
        """Returns a count that grows while any rank makes progress."""
        self._side.set(f"here/{self.placement.rank}", status)
        return self._side.add("moves", int(has_moved))

    def statuses(self) -> list[bytes]:
        """Each rank's latest, or nothing."""
        return self._side.multi_get([f"here/{rank}" for rank in range(self.placement.world_size)])

    def first_failure(self, own: str, patience: float = 0) -> str:
        """Offer this rank's failure, unless another's comes within `patience`. Returns the job's first."""
        with suppress(RuntimeError):
            self._side.add("waiting", int(not self.placement.is_leader))  # Until `wait_until_reported` ends.
            self._wait_until(lambda: self._side.check(["failure"]), patience)
            return self._side.compare_set("failure", "", own).decode()
        return own

    def watch_for_failure(self, handle: Callable[[str], None]) -> None:
        """Rank 0 may be blocked in a collective when another rank fails, so a thread looks out."""

        def watch() -> None:
            with suppress(RuntimeError):
                while not self._has_left.wait(0.2):
                    if self._side.check(["failure"]):
                        handle(self._side.get("failure").decode())
                        break

        self._watcher = threading.Thread(target=watch, daemon=True, name="failure-watch")
        self._watcher.start()

    def wait_until_reported(self, seconds: float) -> bool:
        """Whether rank 0 has shown and recorded the failure. A launcher kills it once we exit."""
        is_reported = False
        with suppress(RuntimeError):
            is_reported = self._wait_until(lambda: self._side.check(["reported"]), seconds)
            self._side.add("waiting", -1)
        return is_reported

    def mark_reported(self) -> None:
        """The store ends with this process, so it stays until the ranks that wait have read this."""
        with suppress(RuntimeError):
            self._side.set("reported", "")
            self._wait_until(lambda: not self._side.add("waiting", 0), _READING_SECONDS)

    @staticmethod
    def _wait_until(condition: Callable[[], bool], seconds: float) -> bool:
        """The store's own `wait` would keep the other threads from using it."""
        deadline = time.monotonic() + seconds
        while not condition():
            if time.monotonic() > deadline:
                return False
            time.sleep(_POLL_SECONDS)
        return True

    def _serve(self, listener: socket.socket) -> None:
        port = listener.getsockname()[1]
        self._server = TCPStore(
            "::1" if listener.family == socket.AF_INET6 else addresses.LOOPBACK,
            port,
            is_master=True,
            timeout=self._timeout,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )

    def _find_leader(self, init_method: str, listener: socket.socket | None) -> Address:
        placement = self.placement
        found = None
        if init_method.startswith("tcp://"):
            found = addresses.parse_tcp(init_method)
        elif placement.launcher != OWN:
            found = addresses.stated_address(placement)
            if found and elastic.uses_agents_store():
                return found
            if not found and self._mpi_spans_the_job():
                listener = addresses.listen(placement) if placement.is_leader else None
                own = listener and addresses.own_address(placement, listener)
                found = mpi_world().bcast(own, root=0)
                if listener:
                    self._serve(listener)
                return Address(*found)
            found = found or addresses.derived_address(placement)
        if found:
            listener = addresses.listen(placement, found) if placement.is_leader else None
            found = Address(addresses.LOOPBACK, found.port) if placement.on_one_host else found
        else:
            assert listener, "our own parent process always opens one"
            found = addresses.own_address(placement, listener)
        if listener and placement.is_leader:
            self._serve(listener)
        return found

    def _mpi_spans_the_job(self) -> bool:
        """An mpi4py built for another MPI than the launcher's sees each rank alone, or aborts."""
        if not self.placement.under_mpi or self.placement.on_one_host or not has_mpi4py():
            return False
        with suppress(UserError):
            return bool(mpi_world().Get_size() == self.placement.world_size)
        return False

    def _meet_by_file(self, file: Path) -> Address:
        """The file only says where rank 0 listens. A stale one names a dead port, and is read again."""
        if self.placement.is_leader:
            listener = addresses.listen(self.placement)
            own = addresses.own_address(self.placement, listener)
            self._serve(listener)
            write_json(file, own._asdict())
            return own

        def read() -> Address | None:
            with suppress(UserError, TypeError, OSError):
                return Address(**read_json(file))
            return None

        return self._wait_for_leader(read, f"through {file}")

    def _wait_for_leader(self, find: Callable[[], Address | None], where: str) -> Address:
        while time.monotonic() < self._deadline:
            if found := find():
                with suppress(OSError), socket.create_connection(found, timeout=2):
                    return found
            time.sleep(_POLL_SECONDS)
        raise JobError(f"Rank 0 of {self.placement.world_size} did not answer {where} {self._in_time()}")

    def _in_time(self) -> str:
        advice = elastic.ADVICE if elastic.uses_agents_store() and not self.placement.on_one_host else ""
        return f"within {self._timeout.total_seconds():g} s (backend.timeout).{advice}"

    def _connect(self) -> Store:
        host, port = self._wait_for_leader(lambda: self._address, "at {}:{}".format(*self._address))
        # Ranks of another launch that were given the same port must not join ours.
        lobby = f"ddp-suite {addresses.launch_name(self.placement)}"
        return PrefixStore(lobby, TCPStore(host, port, timeout=self._timeout))

    def _call_roll(self, lobby: Store) -> None:
        """torchrun's store outlives a restart of its ranks, so nothing found in it can be trusted.

        Each rank leaves a fresh token, and rank 0 answers that token with a fresh prefix for all else.
        """
        size = self.placement.world_size
        token = secrets.token_hex(8)
        arrived = 0
        try:
            if not self.placement.is_leader:
                lobby.set(f"token/{self.placement.rank}", token)
                while not lobby.check([token]):
                    self._pause(lambda: f"Rank 0 of {size} did not arrive")
                self._prefix = lobby.get(token).decode()
            self._store = PrefixStore(self._prefix, lobby)
            self._store.set(f"here/{self.placement.rank}", "")
            arrived = self._store.add("arrived", 1)
            missing = list(range(size))
            while (arrived := self._store.add("arrived", 0)) < size:
                if self.placement.is_leader:
                    missing = [rank for rank in missing if not self._store.check([f"here/{rank}"])]
                    for key in (f"token/{rank}" for rank in missing if lobby.check([f"token/{rank}"])):
                        lobby.set(lobby.get(key).decode(), self._prefix)
                self._pause(self._describe_arrivals)
        except RuntimeError as error:
            raise JobError(f"Rank 0 left after {arrived} of {size} ranks had arrived.") from error

    def _describe_arrivals(self) -> str:
        size = self.placement.world_size
        missing = [rank for rank in range(size) if not self._store.check([f"here/{rank}"])]
        return f"Only {size - len(missing)} of {size} ranks arrived (missing: rank {some(missing)})"

    def _pause(self, describe: Callable[[], str]) -> None:
        if time.monotonic() > self._deadline:
            raise JobError(f"{describe()} {self._in_time()}")
        time.sleep(_POLL_SECONDS)

    def _count_local_ranks(self) -> None:
        """Those with different numbers, since containers with one rank each may share a host's name."""
        host = socket.gethostname()
        places = {tuple(place) for place in self.gather([host, self.placement.local_rank])}
        sizes = Counter(theirs for theirs, _ in places)
        self.placement = replace(self.placement, local_size=self.broadcast(sizes)[host], is_counted=True)

    def _choose_interface(self) -> None:
        # Rank 0 may know itself only as localhost, so it takes the route to the last rank.
        towards_leader = addresses.local_ip_towards(self._address.host)
        last_ranks_ip = self.gather(towards_leader)[-1:]
        leaders_ip = self.broadcast(last_ranks_ip and addresses.local_ip_towards(last_ranks_ip[0]))
        is_on_leaders_host = towards_leader.startswith(("127.", "::1")) or self.placement.is_leader
        addresses.choose_gloo_interface(self.placement, leaders_ip if is_on_leaders_host else towards_leader)
