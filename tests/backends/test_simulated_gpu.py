"""What a GPU would pay for, or refuse, as the simulated one counts and checks it."""

import json
import os
import statistics
import sys

import pytest
import torch
from harness import (
    PLAIN_NET,
    SIMULATED_CUDA,
    SIMULATED_XPU,
    TINY,
    assert_same_weights,
    needs_mpi,
    needs_simulated_gpu,
)

pytestmark = needs_simulated_gpu
ON_CUDA, ON_XPU = [*TINY, *SIMULATED_CUDA], [*TINY, *SIMULATED_XPU]
STALLS = ("host reads", "pageable copies", "blocking copies")


def model(name):
    return {"SIMULATED_GPU": name}


def counted(shell, *overrides, into="run"):
    """For each step after the first."""
    shell.train(*ON_CUDA, "+callbacks.counts._target_=simulated.Counts", *overrides, into=into)
    return json.loads((shell.folder / "counts.json").read_text())[1:]


def steady(shell, *overrides, batch=16, into="run"):
    """The usual counts of 20 steps, in a few of which the ranks exchange their status."""
    size = [f"trainer.batch_size={batch}", f"+dataset.train={20 * batch}", "trainer.epochs=1"]
    steps = counted(shell, *size, *overrides, into=into)
    assert not [step for step in steps if "pageable copies" in step or "blocking copies" in step]
    keys = {*STALLS, "timing events", *(key for step in steps for key in step)}
    return {key: statistics.median_low(step.get(key, 0) for step in steps) for key in keys}


@pytest.mark.slow
def test_the_simulated_gpu_refuses_and_counts_what_a_real_one_would_mind(shell):
    shell.write(
        {
            "strict.py": "import pytest, torch, simulated\n"
            "from simulated.device import counts\n"
            "ones = torch.ones(3).to('sim')\n"
            "assert ones.sum().item() == 3 and ones.cpu().tolist() == [1, 1, 1]\n"
            "torch.ones(3).to('sim', non_blocking=True)\n"
            f"assert [counts[key] for key in {STALLS}] == [2, 1, 1]\n"
            "with torch.sim.stream(torch.sim.Stream()): early = torch.ones(3).to('sim', non_blocking=True)\n"
            "for wrong in (ones.numpy, ones.double, early.sum, lambda: ones + torch.ones(3)):\n"
            "    with pytest.raises((RuntimeError, TypeError)): wrong()\n"
        }
    )
    shell.spawn(sys.executable, "strict.py", env=model("arc")).wait()


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        "backend.precision=fp16 trainer.clip_grad_norm=1 augment=mixup callbacks=ema",
        "backend.precision=bf16 sync=allreduce optimizer=adamw augment=cutmix",
        "sync=exact augment=crop_flip",
        "loader.workers=1 augment=crop_flip",
    ],
)
def test_a_steady_step_never_waits_for_the_gpu_and_is_not_timed(shell, options):
    usual = steady(shell, *options.split())
    assert [usual[key] for key in (*STALLS, "timing events")] == [0, 0, 0, 0]


@pytest.mark.slow
def test_the_operators_of_a_step_do_not_grow_with_the_batch(shell):
    job = [*PLAIN_NET, "augment=resized_crop", "dataset.image_size=6"]
    small, large = (steady(shell, *job, batch=size, into=f"run{size}") for size in (8, 64))
    assert small["operators"] == large["operators"] < 130
    assert small["pinned copies"] == 1  # The boxes. Images, labels and order are on the device.


@pytest.mark.slow
def test_an_epochs_end_reads_from_the_gpu_a_few_times_however_large_the_model(shell):
    steps = counted(shell, "model=resnet18", "+dataset.size=32", "optimizer=adamw", "callbacks=ema")
    assert 0 < max(step.get("host reads", 0) for step in steps) <= 14


def test_copies_can_go_over_a_side_stream(shell):
    usual = steady(shell, "loader.workers=1", "loader.copy_stream=true")
    assert usual["copies on a side stream"] == usual["recorded streams"] == 1


@pytest.mark.slow
def test_sampled_steps_still_give_every_phase_its_share_of_the_time(shell):
    run = shell.train(*ON_CUDA, "+dataset.train=320")
    seconds = run.result["seconds"]
    assert all(seconds.values())
    assert seconds["data"] + seconds["compute"] + seconds["sync"] < run.result["elapsed"]
    assert "each GPU gets only 8 images" in run.output


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_an_arc_without_float64_trains_with_the_defaults(shell, optimizer):
    job = [*ON_XPU, "backend.precision=auto", "backend.ipex=false", f"optimizer={optimizer}", "callbacks=ema"]
    assert shell.train(*job, "augment=resized_crop", env=model("arc")).result["status"] == "finished"


@pytest.mark.slow
@pytest.mark.parametrize(("gpu", "precision"), [("t4", "fp16"), ("p100", "fp32")])
def test_auto_takes_fp16_where_there_are_tensor_cores_but_no_bf16(shell, gpu, precision):
    run = shell.train(*ON_CUDA, "backend.precision=auto", env=model(gpu))
    assert run.result["backend"]["precision"] == precision


@pytest.mark.slow
def test_fused_sgd_survives_a_first_step_that_overflows(shell):
    job = [*ON_CUDA, *PLAIN_NET, "backend.precision=fp16", "loss.class_weights=[8,8,8]", "optimizer.lr=0.005"]
    fused, plain = shell.train(*job), shell.train(*job, "+optimizer.foreach=false", into="plain")
    assert 2**10 < fused.checkpoint()["training"]["loss_scale"]["scale"] < 2**16
    assert_same_weights(fused.weights(), plain.weights(), 1e-3)


@pytest.mark.slow
def test_sync_batchnorm_trains_the_network_that_one_rank_would(shell):
    job = ["model=mnist_cnn", "model._target_=gpu_kit.normed_net"]  # A last batch leaves rank 1 empty.
    synced = shell.train(*ON_CUDA, *job, "backend.sync_batchnorm=true")
    assert_same_weights(synced.weights(), shell.train(*TINY, *job, into="serial").weights(), 1e-4)


@pytest.mark.slow
def test_sync_batchnorm_refuses_a_layer_that_it_would_change(shell):
    job = ["model=mnist_cnn", "model._target_=gpu_kit.net_with_its_own_norm", "backend.sync_batchnorm=true"]
    assert "would lose `forward` of 0, a _DoublingNorm" in shell.refuse("train", *ON_CUDA, *job)


@pytest.mark.slow
def test_sync_batchnorm_keeps_to_the_ranks_that_a_benchmark_uses(shell):
    job = [
        *ON_CUDA,
        "backend.nproc=4",
        "backend.sync_batchnorm=true",
        "bench.seconds=0.01",
        "backend.timeout=30",
    ]
    assert "4 ranks are" in shell.run("bench", "scaling", *job, env={"SIMULATED_GPUS": "4"}).output


@pytest.mark.slow
def test_forked_ranks_drop_auroras_settings_for_mpi_and_leave_its_ipex_alone(shell):
    aurora = {"CCL_PROCESS_LAUNCHER": "pmix", "CCL_ATL_TRANSPORT": "mpi", "CCL_KVS_MODE": "mpi"}
    run = shell.train(*ON_XPU, env=aurora | {"CCL_LOCAL_RANK": "0"})
    assert "without CCL_PROCESS_LAUNCHER=pmix, CCL_ATL_TRANSPORT=mpi, CCL_KVS_MODE=mpi" in run.output
    assert (run.result["backend"]["collectives"], run.result["backend"]["ipex"]) == ("xccl", False)


@pytest.mark.slow
@pytest.mark.parametrize(("gpu", "asked"), [("modern", "true"), ("bindings", "auto")])
def test_ipex_is_used_when_asked_for_and_with_the_bindings(shell, gpu, asked):
    assert shell.train(*ON_XPU, f"backend.ipex={asked}", env=model(gpu)).result["backend"]["ipex"]


@pytest.mark.slow
@needs_mpi
def test_a_lone_task_of_pals_does_not_fork_once_it_has_started_mpi(shell):
    job = [*ON_XPU, "+callbacks.each._target_=kit.SaveEachRank"]
    command = shell.start("train", *job, env={"PALS_RANKID": "0", "PALS_LOCAL_RANKID": "0"})
    command.wait()
    assert [file.name for file in shell.folder.glob("cpus-*")] == [f"cpus-{command.pid}.txt"]


@pytest.mark.parametrize("compress", ["false", "true"])
def test_the_step_waits_for_the_bindings_sum(shell, compress):
    job = [*ON_XPU, *PLAIN_NET, f"sync.compress_bf16={compress}", "backend.ipex=false"]
    bound = shell.train(*job, env=model("bindings"))
    assert bound.result["backend"]["collectives"] == "ccl"
    serial = shell.train(*TINY, *PLAIN_NET, into="serial")
    assert_same_weights(bound.weights(), serial.weights(), 2e-3 if compress == "true" else 1e-5)


def test_exact_on_the_gpu_gives_the_cpus_bits_and_counts_its_batches(shell):
    job = ["sync=exact", "backend.cpu_tuning=false", "augment=crop_flip"]
    run = shell.train(*ON_CUDA, *job)
    assert_same_weights(run.weights(), shell.train(*TINY, *job, into="cpu").weights(), tolerance=0)
    assert {int(value) for value in run.weights().values() if value.dtype == torch.int64} == {8}


@pytest.mark.slow
def test_training_goes_on_while_checkpoints_wait_for_a_slow_disk(shell):
    job = [*ON_CUDA, "trainer.epochs=5", "callbacks.checkpoints.monitor=train_loss", "backend.timeout=30"]
    run = shell.train(*job, "+callbacks.disk={_target_:gpu_kit.SlowDisk,until_step:20}")
    landed = [line.split() for line in (shell.folder / "landed.txt").read_text().splitlines()]
    assert (landed[:2], landed[-2:]) == ([["best", "4"], ["last", "4"]], [["best", "20"], ["last", "20"]])
    assert len(landed) < 10
    assert run.result["checkpoint_step"] == 20
    assert run.bits() == shell.train(*job, into="quick").bits()


@pytest.mark.slow
def test_a_write_that_fails_in_the_background_fails_the_run_and_spares_the_last_checkpoint(shell):
    job = [*ON_CUDA, "trainer.epochs=3"]
    disk = "+callbacks.disk={_target_:gpu_kit.SlowDisk,until_step:0,fails:true}"
    run = shell.train(*job, disk, status=1)
    assert (run.result["status"], run.result["checkpoint_step"], run.checkpoint()["step"]) == ("failed", 4, 4)
    assert "No space left on device" in run.result["error"]


@pytest.mark.slow
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it takes two CPUs")
@pytest.mark.parametrize(
    ("backend", "order"),
    [("ddp_suite.backends.CpuGloo", 1), ("simulated.XpuCcl", 1), ("simulated.CudaNccl", -1)],
)
def test_own_ranks_are_bound_to_their_numa_nodes(shell, backend, order):
    cpus = sorted(os.sched_getaffinity(0))[:2]
    shell.write({f"sys/devices/system/node/node{node}/cpu{cpu}": "" for node, cpu in enumerate(cpus)})
    shell.write(
        {f"sys/bus/pci/devices/0000:{bus}:00.0/numa_node": node for bus, node in (("1a", "1"), ("1b", "0"))}
    )
    job = [*TINY, "backend.nproc=2", "backend._target_=gpu_kit.on_two_sockets", f"+backend.kind={backend}"]
    shell.train(*job, "+callbacks.each._target_=gpu_kit.NotesCpus")
    assert [(shell.folder / f"cpus-{rank}").read_text() for rank in (0, 1)] == [
        f"{{{cpu}}}" for cpu in cpus[::order]
    ]


@pytest.mark.slow
def test_ranks_with_no_local_size_count_it_and_one_core_each_earns_a_warning(by_hand):
    """The simulated oneCCL asserts the local size."""
    job = [*ON_XPU, "backend.ipex=false", "augment=randaugment", "trainer.max_steps=1"]
    first, second = by_hand.start_all(*job, env={"LOCAL_WORLD_SIZE": None})
    for command in (first, second):
        os.sched_setaffinity(command.pid, {min(os.sched_getaffinity(0))})
    second.wait()
    assert "Each rank has one core" in first.wait().output


@pytest.mark.slow
def test_exact_trains_a_model_whose_pooling_has_no_deterministic_kernel(shell):
    job = ["model=mnist_cnn", "model._target_=gpu_kit.pooled_like_vgg", "sync=exact"]
    on_cpu = shell.train(*TINY, *job, into="cpu")
    assert_same_weights(shell.train(*ON_CUDA, *job).weights(), on_cpu.weights())
