"""The real IPEX, oneCCL and GPUs, wherever they are present, and the simulated GPU."""

import csv
import json
import os
import shutil
import sys

import kit
import pytest
import torch
from harness import (
    PLAIN_NET,
    QUIET,
    SIMULATED_CUDA,
    TINY,
    TORCHRUN,
    TRAIN,
    Run,
    assert_same_weights,
    needs_simulated_gpu,
    on_loopback,
    trouble,
)

from ddp_suite.backends import CpuCcl, CpuGloo, CudaNccl, XpuCcl
from ddp_suite.jobs.config.search_path import shipped

EACH_RANK = "+callbacks.each={_target_:kit.SaveEachRank}"


def needing(mark, backend, *overrides):
    problems = backend.problems()
    marks = [getattr(pytest.mark, mark), pytest.mark.skipif(bool(problems), reason=" ".join(problems))]
    return pytest.param([f"backend={backend.name}", *overrides], marks=marks, id=mark)


def ranks_for(gpus):
    """These jobs are too small for more. `make test-gpu` runs `verify` on all."""
    return f"backend.nproc={min(gpus, 4)}"


IPEX = needing("ipex", CpuGloo(ipex=True), "backend.ipex=true", "backend.nproc=2")
CCL = needing("ccl", CpuCcl(), "backend.nproc=2")
GPUS = [
    needing("xpu", XpuCcl(), ranks_for(torch.xpu.device_count())),
    needing("cuda", CudaNccl(), ranks_for(torch.cuda.device_count())),
    pytest.param(
        [*SIMULATED_CUDA, ranks_for(int(os.environ.get("SIMULATED_GPUS", 2)))],
        marks=needs_simulated_gpu,
        id="simulated",
    ),
]
everywhere = pytest.mark.parametrize("backend", [IPEX, CCL, *GPUS])


@pytest.fixture(scope="module")
def serial(module_shell):
    return module_shell.train(*TINY, *PLAIN_NET, "backend.nproc=1", "augment=resized_crop")


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize("backend", [CCL, *GPUS])
@pytest.mark.parametrize(
    "sync, used",
    [
        ("ddp", "broadcast start_sum"),
        ("allreduce", "broadcast start_sum"),
        ("exact", "all_gather all_to_all broadcast"),
    ],
)
def test_one_device_runs_its_librarys_collectives(shell, serial, backend, sync, used):
    targets = [text.partition("=")[2] for text in backend if text.startswith("backend._target_=")]
    kind = next(iter(targets), None) or shipped(backend[0].replace("=", "/"))["_target_"]
    lone = ["backend.nproc=1", "backend._target_=gpu_kit.with_a_group_of_one", f"+backend.kind={kind}"]
    job = [*TINY, *PLAIN_NET, "augment=resized_crop", f"sync={sync}", *backend, *lone]
    run = shell.train(*job, "+callbacks.notes._target_=gpu_kit.NotesCollectives")
    assert run.result["backend"]["collectives"] in ("nccl", "xccl", "ccl")
    assert (shell.folder / "collectives.txt").read_text() == used
    assert_same_weights(run.weights(), serial.weights(), 0.03)


@pytest.mark.slow
@pytest.mark.parametrize("backend", [CCL])
@pytest.mark.parametrize("launcher", ["torchrun", "mpiexec", "mpiexec as on Aurora", "one CPU"])
def test_oneccl_under_a_launcher(shell, serial, backend, launcher):
    if launcher.startswith("mpiexec") and not shutil.which("mpiexec.hydra"):
        pytest.skip("Intel MPI is not on PATH")
    first_cpu = min(os.sched_getaffinity(0))
    prefix = {
        "torchrun": [*TORCHRUN, "--nproc-per-node=2", *on_loopback(), TRAIN[1]],
        "one CPU": ["taskset", "-c", first_cpu, *TRAIN],
    }.get(launcher, ["mpiexec.hydra", "-n", "2", *TRAIN])
    env = {"CCL_ATL_TRANSPORT": "mpi", "CCL_KVS_MODE": "mpi"} if "Aurora" in launcher else {}
    job = [*TINY, *PLAIN_NET, "augment=resized_crop", *backend]
    job.append("+callbacks.cpus={_target_:gpu_kit.NotesCpus,of_all_threads:true}")
    shell.spawn(*prefix, *job, "hydra.run.dir=run", env=env).wait()
    run = Run(shell.folder / "run")
    assert (run.result["backend"]["collectives"], run.result["world_size"]) == ("ccl", 2)
    assert_same_weights(run.weights(), serial.weights())
    assert launcher != "one CPU" or (shell.folder / "cpus-0").read_text() == str({first_cpu})


@pytest.mark.slow
@pytest.mark.parametrize("backend", GPUS)
@pytest.mark.parametrize(
    "options",
    [
        "backend.precision=fp16 sync=ddp sync.compress_bf16=true",
        "backend.precision=fp16 sync=allreduce optimizer=adamw optimizer.lr=0.01 trainer.clip_grad_norm=1",
        "backend.precision=fp16 sync=exact sync.shards=8",
        "backend.sync_batchnorm=true backend.precision=bf16",
    ],
)
def test_gpu_options_learn(shell, backend, options):
    result = shell.train(*TINY, *backend, *options.split(), "trainer.epochs=8").result
    assert result["backend"]["device"] != "cpu"
    assert result["test"]["accuracy"] > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("backend", GPUS[:2])
@pytest.mark.parametrize("mode", ["true", "reduce-overhead trainer.micro_batch_size=4"])
def test_a_compiled_model_ends_on_the_same_weights(shell, serial, backend, mode):
    run = shell.train(*TINY, *PLAIN_NET, "augment=resized_crop", *backend, *f"backend.compile={mode}".split())
    assert_same_weights(run.weights(), serial.weights(), 0.03)


@pytest.mark.slow
@pytest.mark.parametrize("backend", GPUS)
def test_exact_gives_one_hash_twice_and_on_one_rank(shell, backend):
    job = [*TINY, *backend, "sync=exact", "sync.shards=8", "backend.precision=auto", "augment=cutmix"]
    assert shell.train(*job).bits() == shell.train(*job, "backend.nproc=1", into="again").bits()


@pytest.mark.slow
@pytest.mark.parametrize("backend", GPUS)
@pytest.mark.parametrize(
    "data",
    [
        "dataset=folder dataset.root=photos augment=resized_crop dataset.image_size=8",
        "dataset=folder dataset.root=photos loader.cache=false loader.workers=2 loader.copy_stream=true",
        "dataset._target_=kit.float_patterns loader.workers=0 augment=none augment.mixup=1",
        "dataset._target_=kit.patterns augment=randaugment",
        "dataset._target_=kit.patterns_to_enlarge augment=crop_flip",
    ],
    ids=["cache", "files", "floats", "transforms", "bicubic"],
)
def test_each_kind_of_data_reaches_the_gpu_as_it_does_the_cpu(shell, backend, data):
    kit.write_photos(shell.folder / "photos", per_class=12)
    shell.run("verify", *backend, "trainer.batch_size=16", *data.split(), "hydra.run.dir=out")
    report = json.loads((shell.folder / "out/verify.json").read_text())
    assert (report["passed"], report["steps"], report["stages"][0]["comparisons"] >= 6) == (True, 3, True)


@pytest.mark.slow
@pytest.mark.parametrize("backend", GPUS)
def test_evaluate_predict_and_bench_run_on_the_gpu(shell, backend):
    kit.write_photos(shell.folder / "photos", per_class=12)
    job = ["dataset=folder", "dataset.root=photos", "loader.cache=false", "loader.workers=1", *QUIET]
    job += ["trainer.batch_size=16", *backend]
    result = shell.train(*job, "trainer.epochs=8").result
    shell.run("evaluate", "checkpoint=run", "output=scored", *backend)
    scored = json.loads((shell.folder / "scored/evaluation.json").read_text())
    assert (scored["backend"], scored["loss"]) == (
        result["backend"],
        pytest.approx(result["val"]["loss"], 0.02),
    )
    shell.run("predict", "checkpoint=run", "input=photos", "output=labels.csv", *backend)
    rows = list(csv.DictReader((shell.folder / "labels.csv").read_text().splitlines()))
    assert [row["label"] for row in rows] == [name for name in kit.COLOURS for _ in range(12)]
    for kind in ("loader", "scaling", "sync")[: 3 if result["world_size"] > 1 else 2]:
        quick = ["bench.seconds=0.05", "bench.max_mb=0.01", "bench.workers=[1]", f"hydra.run.dir={kind}"]
        shell.run("bench", kind, *job, *quick)
        assert json.loads((shell.folder / kind / "bench.json").read_text())["backend"] == result["backend"]


@pytest.mark.slow
@pytest.mark.parametrize("backend", [IPEX, CCL, *GPUS[:2]])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_verify_passes_on_resnet50(shell, backend, precision):
    job = ["model=resnet50", "+dataset.size=32", "trainer.batch_size=32", "verify.steps=2"]
    assert "Passed" in shell.run("verify", *TINY, *job, *backend, f"backend.precision={precision}").output


@pytest.mark.slow
@pytest.mark.parametrize("backend", [CCL, *GPUS])
def test_a_job_on_one_host_listens_on_loopback_only(shell, backend):
    for name in ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME", "FI_TCP_IFACE", "CCL_KVS_IFACE"):
        shell.environment.pop(name, None)
    shell.train(*TINY, *backend, "+callbacks.listeners._target_=gpu_kit.NotesListeners")
    listeners = {host for file in shell.folder.glob("listeners-*") for host in file.read_text().split()}
    assert listeners - {"::1"} == {"127.0.0.1"}
