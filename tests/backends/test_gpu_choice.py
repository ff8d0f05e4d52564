"""Which GPU each rank gets, on hosts with more of them than a test could simulate."""

import os
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from harness import MPIEXEC, needs_mpi
from torch.torch_version import TorchVersion

from ddp_suite.backends import CudaNccl, XpuCcl, auto
from ddp_suite.backends.backend import new_cpu_group
from ddp_suite.backends.devices import Gpu
from ddp_suite.errors import UserError
from ddp_suite.launch.placement import BY_HAND, Placement


class StandIn:
    def __init__(self):
        self.calls, self.count, self.has_bf16, self.has_fp64 = [], 4, True, True

    def is_available(self):
        return True

    def device_count(self):
        return self.count

    def set_device(self, index):
        self.calls.append(("set_device", index))

    def is_bf16_supported(self, including_emulation):
        return self.has_bf16 or including_emulation

    def get_device_properties(self, device):
        return SimpleNamespace(
            has_fp64=self.has_fp64, uuid=device.index, pci_domain_id=0, pci_bus_id=0, pci_device_id=0
        )

    def get_device_capability(self, device):
        return 6, 0

    def reset_peak_memory_stats(self):
        pass


class GroupRequested(Exception):
    """As far as a host without the device can go."""


@pytest.fixture
def gpu(monkeypatch):
    stand_in = StandIn()

    def request_group(library, device_id, **_):
        stand_in.calls.append(("init_process_group", library, device_id))
        raise GroupRequested

    monkeypatch.setattr(Gpu, "module", stand_in)
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(dist, "init_process_group", request_group)
    monkeypatch.setattr(dist, "is_xccl_available", lambda: True)
    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
    yield stand_in
    torch.use_deterministic_algorithms(False)
    torch.backends.cudnn.benchmark = False
    torch.backends.cudnn.allow_tf32 = True
    torch.set_num_threads(1)


def join(backend, placement, others=lambda own: []):
    """`others` gives what the other ranks say of themselves."""
    rendezvous = SimpleNamespace(
        placement=placement,
        new_store=dist.HashStore,
        gather=lambda own: [own, *others(own)],
        broadcast=lambda value: value,
    )
    with pytest.raises(GroupRequested), backend.start(placement, rendezvous):
        pass


def of_oneccl():
    return {key: value for key, value in os.environ.items() if key.startswith(("CCL", "ZE"))}


def test_oneccl_is_told_the_hosts_ranks_outside_mpi_and_what_the_user_exported_stands(gpu):
    os.environ["CCL_WORKER_AFFINITY"] = "4,5,6,7"
    join(XpuCcl(ipex=False), Placement("PALS", 6, 8, 2, 4))
    assert of_oneccl() == {"CCL_WORKER_AFFINITY": "4,5,6,7"}
    os.environ["CCL_ATL_TRANSPORT"] = "mpi"
    join(XpuCcl(ipex=False, nproc=4), Placement("srun", 6, 8, 2, 4))
    assert of_oneccl() == {
        "CCL_WORKER_AFFINITY": "4,5,6,7",
        "CCL_ATL_TRANSPORT": "mpi",
        "CCL_PROCESS_LAUNCHER": "none",
        "CCL_LOCAL_RANK": "2",
        "CCL_LOCAL_SIZE": "4",
    }


def test_oneccl_gets_a_cpu_of_the_ranks_own_for_each_worker_on_the_host(gpu, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {8, 9, 10})
    os.environ["CCL_WORKER_COUNT"] = "2"
    join(XpuCcl(ipex=False), Placement("PALS", 6, 8, 2, 4))
    assert os.environ["CCL_WORKER_AFFINITY"] == "10,9,8,10,9,8,10,9"


@needs_mpi
def test_mpi_is_started_before_oneccl_looks_for_its_peers_through_it(shell):
    code = (
        "import sys; from ddp_suite.backends.intel import prepare_oneccl\n"
        "from ddp_suite.launch.placement import detect\n"
        "prepare_oneccl(detect()); assert sys.modules['mpi4py.MPI'].Is_initialized()"
    )
    assert shell.spawn(*MPIEXEC, sys.executable, "-c", code, env={"CCL_KVS_MODE": "mpi"}).wait().status == 0


@pytest.mark.parametrize("kind, variable", [(CudaNccl, "NCCL_SOCKET_IFNAME"), (XpuCcl, "CCL_KVS_IFACE")])
def test_on_one_host_the_collectives_keep_to_loopback(gpu, kind, variable):
    join(kind(ipex=False), Placement("torchrun", 0, 4, 0, 2))
    assert variable not in os.environ
    join(kind(ipex=False), Placement("torchrun", 0, 2, 0, 2))
    assert os.environ[variable] == "lo"


@pytest.mark.parametrize(
    "launcher, remedy", [("srun", "--ntasks-per-node"), (BY_HAND, "torchrun in each pod")]
)
def test_gpus_stay_idle_only_if_the_user_has_given_a_count(gpu, launcher, remedy):
    def on_another_host(own):
        return [[own[0], "other 0", [f"other {number}" for number in range(4)]]]

    with pytest.raises(UserError, match=f"8 GPUs but 2 ranks.*{remedy}, or add backend.nproc=2"):
        join(CudaNccl(), Placement(launcher, 0, 2), on_another_host)
    join(CudaNccl(nproc=2), Placement(launcher, 0, 2), on_another_host)
    join(CudaNccl(), Placement("torchrun", 0, 2), on_another_host)


@pytest.mark.parametrize("by", ["nobody", "the script", "the variable"])
def test_tf32_is_on_unless_it_was_turned_off(gpu, by):
    torch.backends.cuda.matmul.allow_tf32 = False
    if by == "nobody" and hasattr(torch.backends.cudnn, "conv"):
        torch.backends.cuda.matmul.fp32_precision = "none"  # As in a new process.
    torch.backends.cudnn.allow_tf32 = by != "the script"
    os.environ.update({"NVIDIA_TF32_OVERRIDE": "0"} if by == "the variable" else {})
    with CudaNccl(precision="fp32").start(Placement(), None) as runtime:
        assert (
            torch.backends.cuda.matmul.allow_tf32 == runtime.hardware.multiplies_in_tf32 == (by == "nobody")
        )


def test_more_ranks_than_gpus_is_an_error_unless_each_rank_is_shown_its_own(gpu):
    assert CudaNccl().local_ranks(Placement()) == 4
    with pytest.raises(UserError, match="5 ranks on this host need a GPU each, but it has 4"):
        CudaNccl(nproc=5).local_ranks(Placement())
    gpu.count, placement = 1, Placement("PALS", 3, 4, 3, 4)
    with pytest.raises(UserError, match="need a GPU each"):
        join(XpuCcl(ipex=False), placement)
    os.environ["ZE_AFFINITY_MASK"] = "3"
    join(XpuCcl(ipex=False), placement)
    assert gpu.calls[0] == ("set_device", 0)


@pytest.mark.parametrize("kind", [XpuCcl, CudaNccl])
def test_ranks_that_were_shown_the_same_gpu_or_chose_other_backends_are_refused(gpu, kind):
    gpu.count, placement = 1, Placement("srun", 1, 2, 1, 2)
    os.environ.update(CUDA_VISIBLE_DEVICES="0", ZE_AFFINITY_MASK="0")
    with pytest.raises(UserError, match="2 ranks need a GPU each, but they were given 1"):
        join(kind(ipex=False), placement, lambda own: [own])
    with pytest.raises(UserError, match="The hosts would use cpu_gloo in fp32"):
        join(kind(ipex=False), placement, lambda own: [("cpu_gloo in fp32", None, [])])


def test_the_control_group_can_be_made_beside_a_group_that_is_bound_to_an_xpu(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        dist.group.WORLD.bound_device_id = torch.device("xpu:0")
        assert new_cpu_group().bound_device_id is None
        assert dist.group.WORLD.bound_device_id == torch.device("xpu:0")
    finally:
        dist.destroy_process_group()


def test_jobs_side_by_side_get_their_own_gpus(gpu):
    assert CudaNccl().local_ranks(Placement(share=(1, 2))) == 2
    join(CudaNccl(), Placement(rank=1, world_size=2, local_rank=1, local_size=2, share=(1, 2)))
    assert gpu.calls[0] == ("set_device", 3)


def test_precision_and_kernels_follow_the_hardware(gpu):
    assert isinstance(auto(), CudaNccl)
    with CudaNccl().start(Placement(), None) as runtime:
        assert (runtime.precision, torch.backends.cudnn.benchmark) == ("bf16", True)
        assert not runtime.matmul_convolutions
    gpu.has_bf16 = gpu.has_fp64 = False
    with CudaNccl(deterministic=True).start(Placement(), None) as runtime:
        assert (runtime.precision, torch.backends.cudnn.benchmark) == ("fp32", False)
        assert torch.are_deterministic_algorithms_enabled()
    with pytest.raises(UserError, match="no float64"), XpuCcl(precision="fp16").start(Placement(), None):
        pass


@pytest.mark.parametrize(
    ("version", "ranks", "is_safe"),
    [("2.8.0+xpu", 2, False), ("2.8.0+xpu", 1, True), ("2.10.0a0+git1", 2, True)],
)
def test_events_are_not_timed_beside_a_oneccl_that_can_hang_on_them(monkeypatch, version, ranks, is_safe):
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    assert XpuCcl.hardware.can_time_events(Placement(world_size=ranks)) == is_safe


def test_restarts_are_refused_where_mpi_has_started_before_the_fork(gpu, monkeypatch):
    forked = Placement("PALS", 0, 2, 0, 2, is_forked=True)
    monkeypatch.delitem(sys.modules, "mpi4py.MPI", raising=False)
    XpuCcl.hardware.check_ranks(forked)
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", SimpleNamespace())
    with pytest.raises(UserError, match="export MASTER_ADDR"):
        XpuCcl.hardware.check_ranks(forked)
