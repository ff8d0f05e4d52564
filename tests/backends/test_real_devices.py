"""The real IPEX, oneCCL and GPUs, wherever they are present."""

import shutil
import sys

import pytest
import torch
from harness import PLAIN_NET, TINY, TORCHRUN, TRAIN, Run, assert_same_weights, free_port, trouble

from ddp_suite.backends import CpuCcl, CpuGloo, CudaNccl, XpuCcl

EACH_RANK = "+callbacks.each={_target_:kit.SaveEachRank}"


def needing(mark, backend, *overrides):
    problems = backend.problems()
    marks = [getattr(pytest.mark, mark), pytest.mark.skipif(bool(problems), reason=" ".join(problems))]
    return pytest.param([f"backend={backend.name}", *overrides], marks=marks, id=mark)


IPEX = needing("ipex", CpuGloo(ipex=True), "backend.ipex=true", "backend.nproc=2")
CCL = needing("ccl", CpuCcl(), "backend.nproc=2")
GPUS = [needing("xpu", XpuCcl(), "backend.nproc=auto"), needing("cuda", CudaNccl(), "backend.nproc=auto")]
everywhere = pytest.mark.parametrize("backend", [IPEX, CCL, *GPUS])


@pytest.fixture(scope="module")
def serial(module_shell):
    return module_shell.train(*TINY, *PLAIN_NET, "backend.nproc=1", "augment=resized_crop")


@everywhere
@pytest.mark.parametrize("sync", ["sync=ddp", "sync=allreduce", "sync=exact sync.shards=8"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_trains_as_a_serial_cpu_run_does_and_ranks_stay_identical(shell, serial, backend, sync, precision):
    job = [
        *TINY,
        *PLAIN_NET,
        "augment=resized_crop",
        *backend,
        *sync.split(),
        f"backend.precision={precision}",
    ]
    run = shell.train(*job, EACH_RANK)
    assert run.result["backend"]["precision"] == precision
    assert run.result["backend"]["ipex"] or "backend.ipex=true" not in backend
    is_ieee = precision == "fp32" and run.result["backend"]["device"] == "cpu"
    assert_same_weights(run.weights(), serial.weights(), 1e-5 if is_ieee else 0.03)
    first, *others = (torch.load(file) for file in shell.folder.glob("rank-*.pt"))
    assert 1 + len(others) == run.result["world_size"]
    for other in others:
        assert_same_weights(other, first, tolerance=0)


@everywhere
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_resumes_to_the_same_bits_and_the_checkpoint_loads_with_torch_alone(shell, backend, precision):
    job = [*TINY, *backend, f"backend.precision={precision}", "backend.deterministic=true", "callbacks=ema"]
    job += ["trainer.epochs=6", "trainer.log_every_steps=1", "optimizer=adamw", "optimizer.lr=0.01"]
    run = shell.resume(shell.train(*job, *trouble("SIGTERM", 6), status=143))
    assert run.bits() == shell.train(*job, into="unbroken").bits()
    assert run.result["train"]["accuracy"] > 0.9
    code = (
        "import sys; sys.modules['intel_extension_for_pytorch'] = None\n"
        "import torch; from ddp_suite.models import small_cnn\n"
        "weights = torch.load('run/checkpoints/last.pt')['model']\n"
        "small_cnn(num_classes=3, in_channels=3).load_state_dict(weights)\n"
        "print({(str(value.dtype), value.device.type) for value in weights.values() if value.dim()})"
    )
    assert "{('torch.float32', 'cpu')}" in shell.spawn(sys.executable, "-c", code).wait().output


@pytest.mark.parametrize("backend", [CCL])
@pytest.mark.parametrize("launcher", ["torchrun", "mpiexec"])
def test_oneccl_under_a_launcher(shell, serial, backend, launcher):
    if launcher == "mpiexec" and not shutil.which("mpiexec.hydra"):
        pytest.skip("Intel MPI is not on PATH")
    torchrun = [*TORCHRUN, "--nproc-per-node=2", f"--master-port={free_port()}", TRAIN[1]]
    prefix = torchrun if launcher == "torchrun" else ["mpiexec.hydra", "-n", "2", *TRAIN]
    shell.spawn(*prefix, *TINY, *PLAIN_NET, "augment=resized_crop", *backend, "hydra.run.dir=run").wait()
    run = Run(shell.folder / "run")
    assert (run.result["backend"]["collectives"], run.result["world_size"]) == ("ccl", 2)
    assert_same_weights(run.weights(), serial.weights())


@pytest.mark.parametrize("backend", GPUS)
@pytest.mark.parametrize(
    "option",
    ["backend.precision=fp16", "backend.compile=true", "backend.sync_batchnorm=true", "loader.workers=2"],
)
def test_gpu_options_learn(shell, backend, option):
    result = shell.train(*TINY, *backend, option, "trainer.epochs=10").result
    assert result["backend"]["device"] != "cpu"
    assert result["test"]["accuracy"] > 0.9
