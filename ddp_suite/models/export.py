"""Models that run without this package. Each takes normalised images and gives logits."""

import json
import warnings
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from ddp_suite.data.preprocessing import Preprocessing
from ddp_suite.errors import JobError, import_extra
from ddp_suite.models.outputs import LogitsOnly
from ddp_suite.runs.files import write_file


def example_input(preprocessing: Preprocessing, count: int = 2) -> Tensor:
    shape = (count, preprocessing.channels, *preprocessing.shape)
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@dataclass(frozen=True)
class ModelBundle:
    """A model on the CPU in evaluation mode, with what it takes to use it."""

    model: nn.Module
    preprocessing: Preprocessing
    classes: list[str]
    thresholds: list[float] | None = None
    """Of a multi-label model, for the sigmoid of each logit."""
    temperature: float = 1.0
    """The softmax of the logits over this is the calibrated confidence."""

    def metadata(self) -> dict[str, str]:
        known = {
            "classes": self.classes,
            "preprocessing": self.preprocessing.as_dict(),
            "thresholds": self.thresholds,
            "temperature": None if self.thresholds else self.temperature,
        }
        return {key: json.dumps(value) for key, value in known.items() if value}

    def giving_logits(self) -> nn.Module:
        with torch.no_grad():
            is_plain = isinstance(self.model(example_input(self.preprocessing)), Tensor)
        return self.model if is_plain else LogitsOnly(self.model, len(self.classes)).eval()


def save_safetensors(bundle: ModelBundle, path: Path) -> None:
    weights = {key: value.contiguous().clone() for key, value in bundle.model.state_dict().items()}
    write_file(path, safetensors.torch.save(weights, bundle.metadata()))


def save_onnx(bundle: ModelBundle, path: Path) -> None:
    """Written only once onnxruntime has given the model's own logits, at another batch size."""
    import_extra("onnxscript", "onnx")
    onnxruntime = import_extra("onnxruntime", "onnx")
    model = bundle.giving_logits()
    preprocessing = bundle.preprocessing
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They are about torch's own internals.
        program = torch.onnx.export(
            model,
            (example_input(preprocessing),),
            input_names=["images"],
            output_names=["logits"],
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    program.model.metadata_props.update(bundle.metadata())
    content = program.model_proto.SerializeToString()
    images = example_input(preprocessing, 3)
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    with torch.no_grad():
        expected = model(images)
        found = torch.from_numpy(session.run(None, {"images": images.numpy()})[0])
    if not (error := (found - expected).abs().max()) <= 1e-3 * (1 + expected.abs().max()):
        raise JobError(f"The ONNX model's logits are off by up to {error:.3g}, so it was not written.")
    write_file(path, content)


def save_mlflow_model(bundle: ModelBundle, path: Path) -> None:
    import mlflow.pytorch
    from mlflow.models import infer_signature

    model = bundle.giving_logits()
    images = example_input(bundle.preprocessing)
    mlflow.pytorch.save_model(
        model,
        str(path),
        input_example=images.numpy(),
        signature=infer_signature(images.numpy(), model(images).numpy()),
        pip_requirements=[f"torch=={torch.__version__.partition('+')[0]}"],
        metadata=bundle.metadata(),
    )
