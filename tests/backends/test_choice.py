import pytest
import torch
from harness import TINY

from ddp_suite.backends.catalogue import BACKENDS

no_gpu = pytest.mark.skipif(torch.cuda.is_available() or torch.xpu.is_available(), reason="there is a GPU")


@pytest.mark.slow
@no_gpu
@pytest.mark.parametrize(
    ("backend", "remedy"), [("xpu_ccl", "download.pytorch.org/whl/xpu"), ("cuda_nccl", "NVIDIA GPU")]
)
def test_a_named_backend_never_falls_back_and_is_refused_before_the_data_is_looked_for(
    shell, backend, remedy
):
    output = shell.refuse("train", f"backend={backend}", "dataset=imagenet")
    assert f"backend={backend} cannot run here" in output
    assert remedy in output
    assert "What works here: backend=cpu_gloo" in output
    assert not list(shell.folder.glob("[!.]*"))


@pytest.mark.slow
@no_gpu
def test_auto_says_what_it_took_and_why(shell):
    run = shell.train(*TINY, "backend=auto", "backend.nproc=2", "backend.threads=3")
    assert "cpu_gloo, chosen by auto (cuda_nccl: " in run.output
    used = {"device": "cpu", "collectives": "gloo", "precision": "fp32", "ipex": False, "threads": 3}
    assert used.items() <= run.result["backend"].items()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("distribution", "module", "override"),
    [
        ("intel_extension_for_pytorch", "intel_extension_for_pytorch", "backend.ipex=true"),
        ("oneccl_bind_pt", "oneccl_bindings_for_pytorch", "backend=cpu_ccl"),
    ],
)
def test_a_mismatched_intel_package_is_reported_without_being_imported(shell, distribution, module, override):
    site = shell.folder / "site"
    (site / f"{distribution}-2.1.0.dist-info").mkdir(parents=True)
    (site / f"{distribution}-2.1.0.dist-info/METADATA").write_text(
        f"Name: {distribution}\nVersion: 2.1.0+xpu\n"
    )
    (site / f"{module}.py").write_text("import os; os._exit(127)")  # What the real one does on a mismatch.
    output = shell.refuse("train", override, "mlflow.enabled=false", env={"PYTHONPATH": str(site)})
    assert f"2.1.0+xpu does not match torch {torch.__version__}" in output


def test_doctor_gives_each_backends_verdict(shell):
    output = shell.run("doctor").output
    assert "cpu_gloo: available" in output
    for kind in BACKENDS:
        assert f"{kind.name}: " in output
        assert all(problem in output for problem in kind().problems())
