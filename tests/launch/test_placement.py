import subprocess
import sys

import pytest

from ddp_suite.errors import UserError
from ddp_suite.launch.address import derived_address, first_slurm_node, stated_address
from ddp_suite.launch.placement import Placement, detect


def variables(text):
    return dict(pair.split("=") for pair in text.split())


SRUN = (
    "SLURM_PROCID=9 SLURM_STEP_NUM_TASKS=10 SLURM_LOCALID=1 SLURM_STEP_TASKS_PER_NODE=4(x2),2 SLURM_NODEID=2"
)
OUTER_SRUN = "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=5 SLURM_LOCALID=0 SLURM_STEP_TASKS_PER_NODE=1(x5)"
TORCHRUN = "RANK=9 WORLD_SIZE=10 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2"
MPICH = "PMI_RANK=9 PMI_SIZE=10 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2"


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
