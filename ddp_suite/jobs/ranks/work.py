"""What the ranks of any kind of job have in common."""

from ddp_suite.backends import Backend
from ddp_suite.backends.runtime import Runtime
from ddp_suite.data.images import Source
from ddp_suite.launch.signals import StopRequest


class Work:
    """Making one builds and checks all that needs no device and no other rank. It writes no run folder."""

    source: Source | None = None
    """The data as it was read and cut, if the host's other ranks can start from it."""

    def run(self, backend: Backend, runtime: Runtime, stop: StopRequest) -> int:
        """Returns the exit status."""
        raise NotImplementedError

    def record_failure(self, message: str) -> None:
        """Called on rank 0 when any rank has failed."""
