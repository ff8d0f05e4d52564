"""Two hosts as two network namespaces. The second cannot see the first one's working folder."""

import os
import shlex
import subprocess

import pytest
from harness import PLAIN_NET, TINY, TRAIN, Run, assert_same_weights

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


def test_two_hosts_with_two_ranks_and_one(shell, hosts):
    job, folders, nodes = [*TINY, *PLAIN_NET], [shell.folder / "host0", shell.folder / "host1"], []
    for folder in folders:
        folder.mkdir()
    for number, host in enumerate(hosts):
        options = ["--nnodes=2", f"--node-rank={number}", f"--nproc-per-node={2 - number}"]
        options += ["--run-path", "--start-method=fork", f"--master-addr={ADDRESSES[0]}"]
        launch = [
            TRAIN[0],
            "-c",
            "import preloaded, torch; torch.distributed.run.main()",
            *options,
            TRAIN[1],
            *job,
        ]
        hide_other = f"mount -t tmpfs none {shlex.quote(str(folders[1 - number]))}"
        script = f"hostname localhost && {hide_other} && exec {shlex.join(launch)}"
        isolated = ["ip", "netns", "exec", host, "unshare", "--uts", "--mount", "sh", "-c", script]
        nodes.append(shell.spawn(*isolated, cwd=folders[number]))
    for node in nodes:
        node.wait()
    (folder,) = (folders[0] / "outputs").iterdir()
    assert not list(folders[1].iterdir())
    assert Run(folder).result["world_size"] == 3
    assert_same_weights(Run(folder).weights(), shell.train(*job, "backend.nproc=1").weights())
