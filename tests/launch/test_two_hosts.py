"""Two hosts as two network namespaces."""

import os
import shlex
import subprocess
from functools import partial

import pytest
from harness import PLAIN_NET, TINY, TRAIN, Run, assert_same_weights, runs_in

ADDRESSES = ("10.77.0.1", "10.77.0.2")  # They exist only inside the two namespaces.


def ip(command):
    subprocess.run(["ip", *command.split()], check=True, capture_output=True, timeout=30)


@pytest.fixture
def hosts():
    names, made = [f"ddp-suite-{os.getpid()}-{number}" for number in (0, 1)], []
    try:
        for name in names:
            ip(f"netns add {name}")
            made.append(name)
        ip(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            for command in (f"addr add {address}/24 dev wire", "link set wire up", "link set lo up"):
                ip(f"-n {name} {command}")
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"network namespaces need root and iproute2: {getattr(error, 'stderr', error)}")
    else:
        yield names
    finally:
        for name in made:
            ip(f"netns delete {name}")


def torchrun(shell, host, options, job, cwd=None, hidden=None):
    launch = [TRAIN[0], "-c", "import preloaded, torch; torch.distributed.run.main()", *options]
    launch += ["--run-path", "--start-method=fork", TRAIN[1], *job]
    hide = f"mount -t tmpfs none {shlex.quote(str(hidden))}" if hidden else "true"
    shell.environment["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = str(int("--nnodes=1:2" in options))
    script = f"hostname localhost && {hide} && exec {shlex.join(launch)}"
    return shell.spawn(
        "ip", "netns", "exec", host, "unshare", "--uts", "--mount", "sh", "-c", script, cwd=cwd
    )


def static(number, ranks=1):
    return [
        "--nnodes=2",
        f"--node-rank={number}",
        f"--nproc-per-node={ranks}",
        f"--master-addr={ADDRESSES[0]}",
    ]


def elastic(number, ranks=1, serves=False):
    """The host with the lowest address has rank 0."""
    options = ["--nnodes=1:2", f"--nproc-per-node={ranks}", "--max-restarts=3", "--rdzv-backend=c10d"]
    conf = f"is_host={int(serves)},last_call_timeout=2,keep_alive_interval=1"
    server = ADDRESSES[number if serves else 1 - number]
    return [
        *options,
        f"--rdzv-endpoint={server}:29400",
        f"--rdzv-conf={conf}",
        f"--local-addr={ADDRESSES[number]}",
    ]


@pytest.mark.slow
def test_two_hosts_with_two_ranks_and_one(shell, hosts):
    job, folders = [*TINY, *PLAIN_NET], [shell.folder / "host0", shell.folder / "host1"]
    for folder in folders:
        folder.mkdir()
    for node in [
        torchrun(shell, hosts[n], static(n, 2 - n), job, folders[n], folders[1 - n]) for n in (0, 1)
    ]:
        node.wait()
    (folder,) = (folders[0] / "outputs").iterdir()
    assert not list(folders[1].iterdir())
    assert Run(folder).result["world_size"] == 3 and Run(folder).result["backend"]["shared_memory"]
    assert_same_weights(Run(folder).weights(), shell.train(*job, "backend.nproc=1").weights())


LONG = [*TINY, "sync=exact", "+dataset.train=6000", "trainer.epochs=2", "trainer.checkpoint_every_steps=3"]
LONG += ["model.width=4", "backend.timeout=20"]
CRAWL = "+callbacks.crawl._target_=kit.Crawl"


def wait_for_steps(node, folder, ranks):
    """Until that many ranks have saved a step of their own."""

    def has_saved():
        results = [run.result for run in runs_in(folder / "outputs")]
        return any(
            r["world_size"] == ranks and r["steps"] > max([0, *r["resumed_at_steps"]]) for r in results
        )

    node.wait_for(has_saved, seconds=180, pause=0.1)


@pytest.mark.slow
def test_the_host_of_rank_0_is_lost_mid_epoch_and_comes_back(shell, hosts):
    start = [
        partial(torchrun, shell, hosts[0], elastic(0, ranks=2), [*LONG, CRAWL]),
        partial(torchrun, shell, hosts[1], elastic(1, serves=True), [*LONG, CRAWL]),
    ]
    stays, leaves = start[1](), start[0]()
    wait_for_steps(stays, shell.folder, ranks=3)
    leaves.kill()
    wait_for_steps(stays, shell.folder, ranks=1)
    returns = start[0]()
    wait_for_steps(stays, shell.folder, ranks=3)
    (shell.folder / "hurry").touch()
    stays.wait()
    returns.wait()
    (run,) = runs_in(shell.folder / "outputs")
    assert (
        run.result["restarts"] >= 2 and 0 < run.result["resumed_at_steps"][-1] < run.result["steps_per_epoch"]
    )
    assert run.result["world_size"] == 3 and not run.result["backend"]["shared_memory"]
    assert run.bits() == shell.train(*LONG).bits()


@pytest.mark.slow
def test_rank_0_moves_to_a_host_that_does_not_share_the_folder(shell, hosts):
    folders = [shell.folder / "host0", shell.folder / "host1"]
    for folder in folders:
        folder.mkdir()
    options = [elastic(0), [*elastic(1, serves=True), "--nnodes=1:2", "--max-restarts=1"]]
    stays = torchrun(shell, hosts[1], options[1], [*LONG, CRAWL], folders[1], folders[0])
    wait_for_steps(stays, folders[1], ranks=1)
    joins = torchrun(shell, hosts[0], options[0], [*LONG, CRAWL], folders[0], folders[1])
    joins.wait_for(lambda: "would start again from step 0. Keep the run's folder on storage" in joins.output)
    assert not runs_in(folders[0] / "outputs")


@pytest.mark.slow
def test_a_cut_link_ends_both_hosts(shell, hosts):
    job = [*LONG, CRAWL, "backend.timeout=10"]
    nodes = [torchrun(shell, hosts[number], static(number), job) for number in (0, 1)]
    wait_for_steps(nodes[0], shell.folder, ranks=2)
    ip(f"-n {hosts[1]} link set wire down")
    assert "rank 1: does not answer (frozen, dead or cut off); last seen" in nodes[0].wait(1).output
    nodes[1].wait_for(lambda: "Rank 0 does not answer" in nodes[1].output)
    assert runs_in(shell.folder / "outputs")[0].result["status"] == "failed"
