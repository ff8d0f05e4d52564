import subprocess
import sys

import pytest

from ddp_suite.errors import UserError
from ddp_suite.launch import cores, numa
from ddp_suite.launch.address import derived_address, first_slurm_node, stated_address
from ddp_suite.launch.placement import BY_HAND, Placement, detect


def variables(text):
    return dict(pair.split("=") for pair in text.split())


SRUN = (
    "SLURM_PROCID=9 SLURM_STEP_NUM_TASKS=10 SLURM_LOCALID=1 SLURM_STEP_TASKS_PER_NODE=4(x2),2 SLURM_NODEID=2"
)
OUTER_SRUN = "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=5 SLURM_LOCALID=0 SLURM_STEP_TASKS_PER_NODE=1(x5)"
TORCHRUN = "RANK=9 WORLD_SIZE=10 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2"
MPICH = "PMI_RANK=9 PMI_SIZE=10 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2"
COPIED = "RANK=9 WORLD_SIZE=10 LOCAL_RANK=1"  # By a wrapper script, or by enroot's 50-slurm-pytorch.sh.
CRAY = "SLURM_JOB_ID=7 SLURM_STEP_ID=2 PALS_APID=7.2"  # Slurm's mpi/cray_shasta.


@pytest.mark.parametrize(
    ("launcher", "environment"),
    [
        ("torchrun", TORCHRUN),
        ("torchrun", f"{TORCHRUN} {OUTER_SRUN} PMI_RANK=1 PMI_SIZE=5 MPI_LOCALRANKID=0"),
        ("MPICH or Intel MPI", MPICH),
        ("MPICH or Intel MPI", f"{MPICH} {OUTER_SRUN}"),
        (
            "Open MPI",
            " ".join(f"OMPI_COMM_WORLD_{p}" for p in ("RANK=9", "SIZE=10", "LOCAL_RANK=1", "LOCAL_SIZE=2")),
        ),
        (
            "MVAPICH",
            " ".join(f"MV2_COMM_WORLD_{p}" for p in ("RANK=9", "SIZE=10", "LOCAL_RANK=1", "LOCAL_SIZE=2")),
        ),
        ("PALS", "PALS_RANKID=9 PALS_LOCAL_RANKID=1 PALS_LOCAL_SIZE=2 PMI_RANK=9 PMI_SIZE=10"),
        ("srun", SRUN),
        ("srun", f"{SRUN} PMI_RANK=9 PMI_SIZE=10"),
        ("srun", f"{SRUN} {COPIED}"),
        ("srun", f"{SRUN} SLURM_PROCID=4 SLURM_LOCALID=0 {COPIED}"),  # The wrapper has an order of its own.
        ("srun", f"{SRUN} {CRAY} PALS_RANKID=9"),
        ("srun", f"{SRUN} {CRAY} {COPIED} PALS_RANKID=9 PALS_LOCAL_RANKID=1 PMI_RANK=9 PMI_SIZE=10"),
        ("MPICH or Intel MPI", f"{MPICH} {COPIED} {OUTER_SRUN}"),
        (
            "PALS",
            f"PALS_APID=f3a1 PALS_RANKID=9 PALS_LOCAL_SIZE=2 PMI_SIZE=10 {COPIED} SLURM_JOB_ID=7",
        ),
    ],
)
def test_one_launchers_variables_are_read(launcher, environment):
    assert detect(variables(environment)) == Placement(launcher, 9, 10, 1, 2)


def test_pals_asks_mpi_for_the_world_size():
    pytest.importorskip("mpi4py")
    code = "from ddp_suite.launch.placement import detect; print(detect({'PALS_RANKID': '0'}).world_size)"
    assert subprocess.check_output([sys.executable, "-c", code], timeout=60).strip() == b"1"


@pytest.mark.parametrize(
    "environment",
    [
        "",
        "RANK=3",
        "SLURM_NTASKS=8 SLURM_PROCID=0 SLURM_LOCALID=0",
        "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=8 SLURM_STEP_ID=4294967290",
        "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1",
        "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 RANK=0 WORLD_SIZE=1 LOCAL_RANK=0",
        f"SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 {CRAY} PALS_RANKID=0 PMI_RANK=0 PMI_SIZE=1",
    ],
)
def test_a_batch_or_interactive_shell_is_no_launcher(environment):
    assert detect(variables(environment)) is None


@pytest.mark.parametrize("environment", ["RANK=two WORLD_SIZE=4", "RANK=4 WORLD_SIZE=4"])
def test_senseless_variables_are_named(environment):
    with pytest.raises(UserError, match="RANK="):
        detect(variables(environment))


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("a", "a"),
        ("a,b", "a"),
        ("gpu[07-09,12],cpu1", "gpu07"),
        ("r[1-2]n[03,05]", "r1n03"),
        ("x,n[1-3]", "x"),
    ],
)
def test_first_slurm_node(nodes, first):
    assert first_slurm_node(nodes) == first


def test_rank_zero_is_found_from_the_batch_system(tmp_path):
    srun, pals = Placement("srun", 1, 4, 1, 2), Placement("PALS", 1, 4, 1, 2)
    steps = [variables(f"SLURM_STEP_NODELIST=n[3-4] SLURM_JOB_ID=7 SLURM_STEP_ID={step}") for step in (0, 1)]
    first, second = (derived_address(srun, step) for step in steps)
    assert (first.host, first) == ("n3", derived_address(Placement("srun", 3, 4, 1, 2), steps[0]))
    assert first.port != second.port
    (tmp_path / "nodes").write_text("x1\nx2\n")
    assert derived_address(pals, {"PBS_NODEFILE": str(tmp_path / "nodes"), "PBS_JOBID": "5"}).host == "x1"
    assert stated_address(pals, variables("MASTER_ADDR=head MASTER_PORT=1234")) == ("head", 1234)
    with pytest.raises(UserError, match="MASTER_ADDR"):
        derived_address(pals, {})


def test_a_step_on_a_cray_meets_on_its_own_first_node():
    nodes = "SLURM_JOB_NODELIST=nid[001-008] SLURM_STEP_NODELIST=nid[003-005]"
    environment = variables(f"{SRUN} {CRAY} PALS_RANKID=9 PMI_SIZE=10 {nodes}")
    assert derived_address(detect(environment), environment).host == "nid003"


def test_a_script_that_starts_ranks_inside_a_step_is_not_taken_for_srun():
    found = detect(variables(f"{COPIED} {OUTER_SRUN}"))
    assert found == Placement(BY_HAND, 9, 10, 1, is_counted=False)


@pytest.mark.parametrize(
    "files, expected",
    [
        ({"cpu.max": "250000 100000"}, 2),
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu/cpu.cfs_quota_us": "300000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
    ],
)
def test_a_containers_quota_limits_the_cores(shell, monkeypatch, files, expected):
    shell.write(files)
    monkeypatch.setattr(cores, "CGROUP", shell.folder)
    monkeypatch.setattr(cores, "allowed_cpus", lambda: set(range(10_000, 10_064)))
    assert cores.core_count() == expected


@pytest.mark.parametrize(
    "gpus_nodes, first_gpus_cpus",
    [
        (range(8), range(2)),
        ([3, 3, 1, 1, 7, 7, 5, 5], range(8)),  # A DGX A100.
        ([1, 3], []),
        ([-1, -1], []),
    ],
)
def test_binding_to_the_gpus_leaves_no_core_unused(shell, monkeypatch, gpus_nodes, first_gpus_cpus):
    for cpu in range(16):
        shell.write({f"devices/system/node/node{cpu // 2}/cpu{cpu}": ""})
        shell.write({f"devices/system/cpu/cpu{cpu}/topology/physical_package_id": str(cpu // 8)})
    gpus = {f"0000:{number}:00.0": node for number, node in enumerate(gpus_nodes)}
    shell.write({f"bus/pci/devices/{gpu}/numa_node": str(node) for gpu, node in gpus.items()})
    monkeypatch.setattr(numa, "SYSFS", shell.folder)
    monkeypatch.setattr(numa, "allowed_cpus", lambda: set(range(16)))
    bound = [numa.cpus_near(gpu, list(gpus)) for gpu in gpus]
    assert bound[0] == set(first_gpus_cpus)
    assert len(set().union(*bound)) in (0, 16)
