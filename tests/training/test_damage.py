"""Resuming from a folder in which something has been lost."""

import json
import os
import shutil

import pytest
from harness import REPOSITORY, TINY, TRAIN, Run, contents, trouble

JOB = [*TINY, "trainer.epochs=4", "trainer.log_every_steps=2"]


@pytest.fixture(scope="module")
def unbroken(module_shell):
    return module_shell.train(*JOB, into="unbroken")


@pytest.fixture(scope="module")
def killed(module_shell):
    return module_shell.train(*JOB, *trouble("SIGKILL", 11), status=1)


@pytest.fixture
def run(shell, killed):
    (shell.folder / "troubled").touch()
    return Run(shutil.copytree(killed.path, shell.folder / "run"))


def damage(run, name, how):
    path = run.path / "checkpoints" / f"{name}.pt"
    content = bytearray(path.read_bytes())
    if how == "deleted":
        path.unlink()
    elif how == "one flipped bit":
        content[content.find(run.weights(name)["features.2.0.weight"].numpy().tobytes()) + 9] ^= 1
        path.write_bytes(content)
    else:
        os.truncate(path, {"empty": 0, "cut short": len(content) // 2}[how])


DAMAGE = ["deleted", "empty", "cut short", "one flipped bit"]


@pytest.mark.slow
@pytest.mark.parametrize("how", DAMAGE)
def test_the_checkpoint_before_stands_in_for_the_last(shell, run, unbroken, how):
    damage(run, "last", how)
    run = shell.resume(run)
    assert "last.pt is " in run.output and "Going on from previous.pt" in run.output
    assert run.result["resumed_at_steps"] == [4]
    assert run.bits() == unbroken.bits()


@pytest.mark.slow
@pytest.mark.parametrize("how", ["deleted", "cut short"])
def test_with_no_whole_checkpoint_nothing_is_touched(shell, run, how):
    for name in ("last", "previous"):
        damage(run, name, how)
    before = contents(run.path)
    assert "previous.pt" in shell.refuse("train", "resume=run", "backend.restarts=1")
    assert contents(run.path) == before


@pytest.mark.slow
def test_a_run_of_the_first_release_without_its_checkpoint_is_refused(shell):
    run = Run(shutil.copytree(REPOSITORY / "tests/fixtures/format1", shell.folder / "run"))
    (run.path / "checkpoints/last.pt").unlink()
    (run.path / "result.json").write_text(json.dumps(run.result | {"status": "failed"}))
    assert "last.pt is gone" in shell.refuse("train", "resume=run")


@pytest.mark.slow
@pytest.mark.parametrize(("state", "lost"), [("missing", 6), ("damaged", 2)])
def test_lost_records_are_reported_and_the_history_is_whole(shell, run, unbroken, state, lost):
    file = run.path / "metrics.jsonl"
    first, _, _, *rest = file.read_bytes().splitlines(keepends=True)
    file.unlink() if state == "missing" else file.write_bytes(b"".join([first, b"\0\xff\n", b"7\n", *rest]))
    assert f"metrics.jsonl is {state}" in shell.run("report", "run").output
    output = shell.resume(run).output
    assert f"metrics.jsonl is {state}" in output and f"{lost} of its 6 records are lost" in output
    assert run.result["history"] == unbroken.result["history"]
    assert [r["step"] for r in run.records()][6 - lost :] == [r["step"] for r in unbroken.records()][6:]


NO_FLOCK = """
#include <errno.h>
int flock(int file, int operation) { errno = ENOSYS; return -1; }
"""


@pytest.mark.slow
@pytest.mark.floors
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_without_flock_a_live_run_is_locked_and_one_killed_on_another_host_is_not(shell, unbroken):
    shell.write({"no_flock.c": NO_FLOCK})
    shell.spawn("cc", "-shared", "-fPIC", "-o", "no_flock.so", "no_flock.c").wait()
    shell.environment["LD_PRELOAD"] = str(shell.folder / "no_flock.so")
    first = shell.spawn(*TRAIN, *JOB, *trouble("pause", 6), "hydra.run.dir=run")
    first.wait_for((shell.folder / "troubled").exists)
    assert "Another process is running" in shell.spawn(*TRAIN, "resume=run").wait(2).output
    first.kill()
    lease = shell.folder / "run/.lock.lease"
    assert os.uname().nodename in lease.read_text()
    lease.write_text(lease.read_text().replace(os.uname().nodename, "another-host"))
    shell.spawn(*TRAIN, "resume=run").wait()
    assert Run(shell.folder / "run").bits() == unbroken.bits()


@pytest.mark.slow
@pytest.mark.parametrize("resume", [["resume=run"], [*JOB, "resume=auto", "hydra.run.dir=run"]])
def test_a_folder_that_was_tidied_down_to_its_best_weights_is_not_started_again(shell, run, resume):
    for name in ("result.json", "checkpoints/last.pt", "checkpoints/previous.pt"):
        (run.path / name).unlink()
    before = contents(run.path)
    assert "result.json is gone" in shell.refuse("train", *resume)
    (run.path / "config.yaml").unlink()
    assert "already holds a run" in shell.refuse("train", *JOB, "hydra.run.dir=run")
    assert contents(run.path).items() < before.items()
