"""Real ranks under real launchers. DDP_SUITE_TEST_MPIEXEC names another MPI's launcher to test."""

import json
import os
import time

import psutil
import pytest
from harness import (
    MPIEXEC,
    PLAIN_NET,
    TINY,
    TRAIN,
    Run,
    assert_same_weights,
    free_port,
    needs_mpi,
    on_loopback,
    runs_in,
    trouble,
)

JOB = [*TINY, *PLAIN_NET, "augment=crop_flip", "backend.timeout=120"]


@pytest.fixture(scope="module")
def serial(module_shell):
    return module_shell.train(*JOB, "backend.nproc=1")


def meeting_by(rendezvous, folder):
    """With a file that an earlier job has left, or a damaged one."""
    (folder / "stale file").write_text(json.dumps({"host": "127.0.0.1", "port": free_port()}))
    (folder / "junk file").write_text("\0junk")
    place = f"tcp://127.0.0.1:{free_port()}" if rendezvous == "tcp" else f"file://{folder / rendezvous}"
    return f"backend.init_method={place}"


def check_sweep(shell, serial, launcher, collectives=("gloo",)):
    (sweep,) = (shell.folder / "multirun").iterdir()
    runs, expected = runs_in(sweep), [(2, name) for name in collectives for _ in range(3)]
    assert [path.name for path in sorted(sweep.glob("[0-9]*"))] == [str(n) for n in range(len(expected))]
    assert len((sweep / "summary.csv").read_text().splitlines()) == 1 + len(expected)
    assert [(run.result["world_size"], run.result["backend"]["collectives"]) for run in runs] == expected
    for run in runs:
        assert launcher in run.result["backend"]["launcher"]
        assert_same_weights(run.weights(), serial.weights())
        assert run.result["test"] == pytest.approx(serial.result["test"], rel=1e-4)


EVERY_SYNC = ["sync=ddp,allreduce,exact", "-m"]


def start_two_ranks(shell, launcher, *job):
    if launcher == "torchrun":
        return shell.torchrun(TRAIN[1], *job)
    return shell.start("train", *job, "backend.nproc=2")


@pytest.mark.slow
@pytest.mark.floors
@pytest.mark.parametrize("launcher", ["ddp-suite", "torchrun"])
def test_every_sync_gives_the_same_weights(shell, serial, launcher):
    assert start_two_ranks(shell, launcher, *JOB, *EVERY_SYNC).wait().output.count("Finished after") == 3
    check_sweep(shell, serial, launcher)


@pytest.mark.slow
@pytest.mark.parametrize("rendezvous", ["tcp", "stale file"])
@pytest.mark.parametrize("launcher", ["ddp-suite", "torchrun"])
def test_the_other_ways_to_meet(shell, serial, launcher, rendezvous):
    start_two_ranks(shell, launcher, *JOB, meeting_by(rendezvous, shell.folder), "hydra.run.dir=run").wait()
    run = Run(shell.folder / "run")
    assert (run.result["world_size"], run.result["backend"]["launcher"]) == (2, launcher)
    assert_same_weights(run.weights(), serial.weights())


@pytest.mark.slow
@pytest.mark.floors
@needs_mpi
def test_mpiexec_gives_the_same_weights_over_gloo_and_over_mpi(shell, serial):
    job = [override for override in JOB if override != "backend=cpu_gloo"]
    job += ["backend=cpu_gloo,cpu_mpi", *EVERY_SYNC, meeting_by("junk file", shell.folder)]
    assert shell.spawn(*MPIEXEC, *TRAIN, *job).wait().output.count("Finished after") == 6
    check_sweep(shell, serial, "MPI", collectives=["gloo", "mpi"])


@pytest.mark.slow
@needs_mpi
def test_cpu_mpi_starts_its_own_ranks_which_are_tracked_and_get_a_signal(shell):
    job = [*JOB, "backend=cpu_mpi", "backend.nproc=2", "trainer.epochs=10000", *trouble("crawl", 2)]
    command = shell.start(
        "train", *job, "mlflow.enabled=true", "mlflow.wait_seconds=120", "hydra.run.dir=run"
    )
    command.wait_for((shell.folder / "troubled").exists)
    command.process.terminate()
    command.wait(143)
    run = Run(shell.folder / "run")
    assert (run.result["world_size"], run.result["backend"]["collectives"]) == (2, "mpi")
    assert (run.result["status"], run.result["steps"]) == ("interrupted", run.checkpoint()["step"])
    assert run.result["mlflow_run_id"]


@pytest.mark.slow
@needs_mpi
def test_the_first_error_is_shown_and_recorded_under_mpiexec_and_a_wrapper(shell):
    wrapper = ["sh", "-c", '"$@"; exit $?', "wrapper"]
    job = [*JOB, *trouble("raise", 3, rank=1), "hydra.run.dir=run"]
    done = shell.spawn(*MPIEXEC, *wrapper, *TRAIN, *job).wait(None)
    assert done.status != 0
    assert done.output.count("ZeroDivisionError: the trouble") == 1
    assert "the trouble that came first" in Run(shell.folder / "run").result["error"]


@pytest.mark.slow
@pytest.mark.slurm
@pytest.mark.skipif(
    not os.environ.get("DDP_SUITE_TEST_SLURM"), reason="set DDP_SUITE_TEST_SLURM=1 on a cluster"
)
def test_srun(shell, serial):
    shell.spawn("srun", "--ntasks=2", *TRAIN, *JOB, *EVERY_SYNC).wait()
    check_sweep(shell, serial, "srun")


@pytest.mark.slow
def test_torch_distributed_launch_with_new_interpreters(shell, serial):
    shell.start(
        "--nproc-per-node=2", *on_loopback(), TRAIN[1], *JOB, module="torch.distributed.launch"
    ).wait()
    (folder,) = (shell.folder / "outputs").iterdir()
    assert_same_weights(Run(folder).weights(), serial.weights())


@pytest.mark.slow
def test_torchrun_restarts_a_killed_run_which_goes_on_by_itself(shell, serial):
    job = [*JOB, "resume=auto", "hydra.run.dir=run", *trouble("SIGKILL", 6, rank=1)]
    shell.torchrun(TRAIN[1], *job, options=["--max-restarts=1"]).wait()
    run = Run(shell.folder / "run")
    assert (run.result["status"], run.result["resumed_at_steps"]) == ("finished", [4])
    assert_same_weights(run.weights(), serial.weights())


@pytest.mark.slow
def test_torchrun_on_two_nodes(shell, serial):
    nodes = ["--nnodes=2", "--nproc-per-node=1", *on_loopback()]
    for node in [shell.torchrun(TRAIN[1], *JOB, options=[*nodes, f"--node-rank={rank}"]) for rank in (0, 1)]:
        node.wait()
    (folder,) = (shell.folder / "outputs").iterdir()
    assert_same_weights(Run(folder).weights(), serial.weights())


@pytest.mark.slow
def test_ranks_that_start_seconds_apart_and_share_no_files_make_and_resume_one_run(by_hand, serial):
    early = by_hand.start(1, *JOB, "trainer.max_steps=5")
    time.sleep(2.5)
    by_hand.start(0, *JOB, "trainer.max_steps=5").wait()
    assert [line for line in early.wait().output.splitlines() if not line.startswith("[Gloo]")] == []
    (folder,) = (by_hand.shells[0].folder / "outputs").iterdir()
    resume = [f"resume=outputs/{folder.name}", "trainer.max_steps=null"]
    for command in [by_hand.start(rank, *resume, f"dataset.root=on{rank}") for rank in (0, 1)]:
        command.wait()
    assert_same_weights(Run(folder).weights(), serial.weights())
    assert not list(by_hand.shells[1].folder.glob("[!.]*"))


@pytest.mark.slow
def test_ranks_with_different_configs_are_refused(by_hand):
    first, second = by_hand.start(0, *JOB), by_hand.start(1, *JOB, "optimizer.lr=0.2", "seed=3")
    assert "seed (0 and 3), optimizer.lr (0.05 and 0.2)" in first.wait(2).output
    second.wait(2)
    assert not (by_hand.shells[0].folder / "outputs").exists()


@pytest.mark.slow
def test_a_path_that_begins_with_the_runs_folder_is_no_difference(by_hand, tmp_path):
    job = [*JOB, f"hydra.run.dir={tmp_path}/cats"]
    job += [f"+callbacks.trouble={{_target_:kit.Trouble,action:'{tmp_path}/cats.csv',step:999}}"]
    for command in [by_hand.start(rank, *job) for rank in (0, 1)]:
        command.wait()
    assert Run(tmp_path / "cats").result["status"] == "finished"


@pytest.mark.slow
@pytest.mark.parametrize("by_hand", [3], indirect=True)
def test_a_rank_that_never_arrives(by_hand):
    first, second = (by_hand.start(rank, *JOB, "backend.timeout=6") for rank in (0, 1))
    assert "Only 2 of 3 ranks arrived (missing: rank 2) within 6 s (backend.timeout)." in first.wait(1).output
    assert "2 of 3 ranks" in second.wait(1).output


@pytest.mark.slow
def test_hosts_with_other_data_are_refused(by_hand):
    by_hand.shells[1].environment["KIT_SALT"] = "1"
    first, _ = (
        by_hand.start(rank, *JOB, "dataset._target_=kit.patterns_from_environment") for rank in (0, 1)
    )
    assert "Rank 1 has other data than rank 0" in first.wait(2).output


@pytest.mark.slow
def test_a_sweep_under_a_launcher_goes_on_past_a_bad_job(by_hand):
    sweep = [*JOB, "-m", "optimizer.lr=-1,1e30,0.1", "hydra.sweep.dir=sweep"]
    for command in [by_hand.start(rank, *sweep) for rank in (0, 1)]:
        command.wait(1)
    statuses = [run.result["status"] for run in runs_in(by_hand.shells[0].folder / "sweep")]
    assert statuses == ["failed", "diverged", "finished"]


@pytest.mark.slow
def test_a_search_is_refused_under_a_launcher(by_hand):
    pytest.importorskip("optuna")
    assert "must be a plain grid" in by_hand.start(0, *JOB, "experiment=search_lr").wait(2).output


@pytest.mark.slow
def test_two_jobs_started_together_do_not_collide(shell):
    time.sleep(1 - time.time() % 1)
    for job in [shell.start("train", *JOB, "backend.nproc=2") for _ in range(3)]:
        job.wait()
    assert [run.result["status"] for run in runs_in(shell.folder / "outputs")] == ["finished"] * 3


@pytest.mark.slow
@needs_mpi
def test_two_mpiexec_runs_in_one_batch_job_do_not_meet(shell):
    job = [*MPIEXEC, *TRAIN, *JOB, *trouble("pause", 1)]
    first = shell.spawn(*job, "hydra.run.dir=first", env={"PBS_JOBID": "7.server"})
    first.wait_for((shell.folder / "troubled").exists)
    shell.spawn(*job, "seed=1", "hydra.run.dir=second", env={"PBS_JOBID": "7.server"}).wait()
    (shell.folder / "go-on").touch()
    first.wait()
    assert [run.result["status"] for run in runs_in(shell.folder)] == ["finished"] * 2


@pytest.mark.slow
def test_a_job_of_one_pod_starts_its_own_ranks(shell):
    pod = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "localhost", "MASTER_PORT": "23456"}
    assert shell.train(*JOB, "backend.nproc=2", env=pod).result["world_size"] == 2
    launched = shell.train(*JOB, "backend.nproc=2", into="launched", env=pod | {"LOCAL_RANK": "0"})
    assert "backend.nproc=2 does not apply: a script starts the ranks" in launched.output


@pytest.mark.slow
@pytest.mark.skipif(not any(a.address == "::1" for a in psutil.net_if_addrs()["lo"]), reason="needs IPv6")
def test_an_ipv6_address(by_hand, serial):
    apart = {"MASTER_ADDR": "::1", "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1, "GLOO_SOCKET_IFNAME": "lo"}
    for command in by_hand.start_all(*JOB, "hydra.run.dir=run", env=apart):
        command.wait()
    assert_same_weights(Run(by_hand.shells[0].folder / "run").weights(), serial.weights())
