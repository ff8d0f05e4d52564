"""Collectives through shared memory, on real ranks, against sums that each rank works out alone."""

import pytest
from harness import PLAIN_NET, TINY, TRAIN, Run, assert_same_weights

RANKS = """
import functools, multiprocessing, os, socket, sys, time
import pytest, torch, torch.distributed as dist
from ddp_suite.backends.shared_memory import SharedMemoryCollectives
from ddp_suite.errors import JobError, LostContact
from ddp_suite.launch import host
from ddp_suite.launch.placement import Placement
from ddp_suite.launch.world import World

PLACES = sys.argv[1]
vars(os).pop("memfd_create", None)  # As in many of conda's Pythons.
socket.setdefaulttimeout(0.2)

def vectors(ranks, count, dtype=torch.float32):
    return torch.randn(ranks, count, generator=torch.Generator().manual_seed(count)).to(dtype)

def check(collectives, rank, ranks):
    for count in (0, 1, 5, 2**18, 600_001):
        for dtype in (torch.float32, torch.bfloat16, torch.float64):
            every = vectors(ranks, count, dtype)
            by_host = [every[[place == one for place in PLACES[:ranks]]] for one in set(PLACES[:ranks])]
            expected = sum(functools.reduce(torch.add, rows) for rows in by_host)
            parts = every[rank].clone().tensor_split([count // 4])
            for wait in [collectives.start_sum(part) for part in parts]:
                wait()
            assert torch.cat(parts).equal(expected), (count, dtype)
    for count in (1, 300_001):
        every = vectors(ranks, ranks * count)
        found = torch.empty(ranks * count)
        collectives.all_to_all(found, every[rank].clone())
        assert found.equal(every[:, rank * count : (rank + 1) * count].flatten())
        collectives.all_gather(found, every[rank, :count].clone())
        assert found.equal(every[:, :count].flatten())

def main(rank):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=len(PLACES))
    host._place = lambda: PLACES[rank]
    world = World(Placement(rank=rank, world_size=len(PLACES)), dist.group.WORLD)
    collectives = SharedMemoryCollectives.of(world)
    time.sleep(0.5 * (rank == 2))
    check(collectives, rank, world.size)
    for count in (2, 3):
        part = collectives.among_first(count)
        if rank < count:
            check(part, rank, count)
    check(collectives, rank, world.size)
    pair = SharedMemoryCollectives.of(world).among_first(2)
    if rank < 2 and PLACES[0] == PLACES[1]:
        with pytest.raises(JobError, match="gradients of different sizes"):
            pair.start_sum(torch.ones(1 + rank))()
    world.all_gather(None)
    if rank != 2 and PLACES[rank] == PLACES[2]:
        with pytest.raises(LostContact):
            collectives.start_sum(torch.ones(1))()

ranks = [multiprocessing.get_context("fork").Process(target=main, args=[n]) for n in range(len(PLACES))]
for process in ranks:
    process.start()
for process in ranks:
    process.join()
print("exits", {process.exitcode for process in ranks})
"""


@pytest.mark.slow
@pytest.mark.parametrize("hosts", ["aaaa", "abaab"])
def test_every_collective_in_pieces_on_all_ranks_and_on_some_and_then_with_one_gone(shell, hosts):
    """Each letter is a rank's host. Real second hosts are in test_two_hosts.py."""
    shell.write({"ranks.py": RANKS})
    output = shell.start(hosts, module="ranks", env={"PYTHONPATH": "."}).wait().output
    assert "exits {0}" in output, output


@pytest.fixture(scope="module")
def over_gloo(module_shell):
    return module_shell.train(*TINY, *PLAIN_NET, "backend.nproc=2", "backend.cpu_tuning=false")


@pytest.mark.slow
def test_it_is_the_default_and_says_so(shell, over_gloo):
    run = shell.train(*TINY, *PLAIN_NET, "backend.nproc=2")
    assert "collectives gloo and shared memory" in run.output and "shared memory" not in over_gloo.output
    assert [one.result["backend"]["shared_memory"] for one in (run, over_gloo)] == [True, False]
    assert_same_weights(run.weights(), over_gloo.weights())


@pytest.mark.slow
def test_without_room_the_ranks_use_gloo(shell, over_gloo):
    job = [*TINY, *PLAIN_NET, "backend.nproc=2", "hydra.run.dir=run"]
    output = shell.spawn("prlimit", "--fsize=1000000", *TRAIN, *job).wait().output
    assert "The ranks cannot share memory (rank 0: File too large), so they use gloo" in output
    run = Run(shell.folder / "run")
    assert not run.result["backend"]["shared_memory"]
    assert_same_weights(run.weights(), over_gloo.weights())
