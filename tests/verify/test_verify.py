"""`ddp-suite verify` passes on what is right, and names the first thing that is not."""

import json

import pytest
from harness import SIMULATED_CUDA, SIMULATED_XPU, TINY, needs_mpi, needs_simulated_gpu

TWO = [*TINY, "backend.nproc=2"]
RECOMPUTING = "backend.checkpoint_activations=true"
BF16 = "backend.precision=bf16"
# Enough tokens that a LayerNorm which summed its gradient in bf16 would be caught.
TRANSFORMER = ["model=t2t_vit_t_12", "model.depth=1", "+dataset.size=32", "trainer.batch_size=32"]
ON_DIGITS = ["dataset._target_=ddp_suite.data.digits", "model=mnist_cnn", "trainer.batch_size=128"]


def verify(shell, *overrides, status=0, env=None):
    output = shell.run("verify", *TWO, *overrides, "hydra.run.dir=out", status=status, env=env).output
    report = json.loads((shell.folder / "out/verify.json").read_text())
    assert output.rstrip().endswith(report["verdict"])
    assert report["passed"] == (status == 0)
    return report


def faulty(fault):
    return ["model=mnist_cnn", "model._target_=gpu_kit.faulty_net", f"+model.fault={fault}"]


def simulated(*overrides, id):
    return pytest.param(list(overrides), marks=needs_simulated_gpu, id=id)


@pytest.mark.slow
@pytest.mark.parametrize(
    "job",
    [
        pytest.param(
            ["augment=mixup", "trainer.micro_batch_size=3", "trainer.clip_grad_norm=0.1"], id="fp32"
        ),
        pytest.param([BF16, "sync=exact", "sync.shards=3", "optimizer=adamw"], id="exact"),
        pytest.param(["backend.precision=fp16", "loss.class_weights=[8,8,8]"], id="overflow"),
        pytest.param(["backend.precision=fp16", *faulty("faint")], id="underflow"),
        pytest.param([BF16, "backend=cpu_mpi", "sync.compress_bf16=true"], marks=needs_mpi, id="mpi"),
        pytest.param([BF16, *TRANSFORMER], id="transformer"),
        pytest.param(
            [*faulty("none"), "loss=tempered"],
            id="own",
        ),
        pytest.param(
            ["model=mnist_cnn", "model._target_=gpu_kit.net_that_notes_its_graphs", "backend.compile=true"],
            id="compiled",
        ),
        simulated(*SIMULATED_XPU, BF16, "model=resnet18", "+dataset.size=32", RECOMPUTING, id="xpu"),
        simulated(
            *SIMULATED_CUDA, "backend.precision=fp16", "backend.sync_batchnorm=true", id="sync_batchnorm"
        ),
    ],
)
def test_a_sound_job_passes_every_stage(shell, job):
    shell.write({"conf/loss/tempered.yaml": "_target_: kit.TemperedLoss"})
    report = verify(shell, *job)
    assert report["steps"] == 3
    assert [stage["comparisons"] >= 3 for stage in report["stages"]] == [True] * 6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "difference"),
    [
        ([BF16, *faulty("forward")], "`layer outputs`, at 1 (step 1, rank 0)"),
        ([BF16, *faulty("backward")], "`backward pass`, at 0 (step 1, rank 1)"),
        ([BF16, "sync=allreduce", "sync._target_=gpu_kit.SumWithoutRankOne"], "`summed gradient`"),
        (["sync=allreduce", "sync._target_=gpu_kit.SumThatDriftsOnRankOne"], "`ranks alike`"),
        (["optimizer._target_=gpu_kit.SgdThatFusesWrongly"], "`updated weights`"),
        (
            ["augment=crop_flip", "augment._target_=gpu_kit.CropThatDiffersOnRankOne"],
            "the images (step 1, rank 1)",
        ),
        (
            [*ON_DIGITS, "model._target_=gpu_kit.net_with_a_faulty_norm"],
            "`backward pass`, at the input of 1 ",
        ),
        (faulty("noise"), "draws random numbers"),
        pytest.param(
            [*SIMULATED_CUDA, *faulty("forward")], "`layer outputs`, at 1 ", marks=needs_simulated_gpu
        ),
    ],
)
def test_the_first_difference_is_named(shell, job, difference):
    assert difference in verify(shell, *job, status=1)["verdict"]


@pytest.mark.slow
def test_under_a_launcher_every_rank_exits_with_the_verdict_and_rank_0_reports(by_hand):
    job = [*TINY, *faulty("backward"), "hydra.run.dir=out"]
    for command in [by_hand.start(rank, *job, command="verify") for rank in (0, 1)]:
        command.wait(status=1)
    reports = [list(shell.folder.rglob("verify.json")) for shell in by_hand.shells]
    assert list(map(len, reports)) == [1, 0]
    report = json.loads(reports[0][0].read_text())
    assert (report["backend"]["launcher"], report["config"]["model"]["fault"]) == ("torchrun", "backward")
    assert report["environment"]["packages"]["torch"]


@pytest.mark.slow
def test_terms_that_cancel_before_a_batch_norm_stay_far_from_the_limit(shell):
    report = verify(shell, *ON_DIGITS, BF16, "model._target_=gpu_kit.narrow_normed_net")
    (backward,) = (stage for stage in report["stages"] if stage["name"] == "backward pass")
    assert 0 < backward["error"] < backward["limit"] / 4
