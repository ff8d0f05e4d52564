"""Packing a model with the code that reads images, so that it is served without ddp-suite."""

import hashlib
import json
import re
import tempfile
from collections.abc import Callable
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor, nn

from ddp_suite.models import serving
from ddp_suite.models.export import ModelBundle, example_input

_REQUIREMENTS = ("mlflow", "torch", "torchvision", "numpy", "pandas")
_DECODERS = ("pillow", "simplejpeg", "tifffile", "imagecodecs")


class _Probabilities(nn.Module):
    def __init__(self, model: nn.Module, of_logits: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.model = model
        self._of_logits = of_logits

    def forward(self, images: Tensor) -> Tensor:
        return self._of_logits(self.model(images))


def save_classifier(bundle: ModelBundle, probabilities: Callable[[Tensor], Tensor], path: Path) -> None:
    import mlflow.pyfunc
    from mlflow.models import ModelSignature
    from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema

    if bundle.preprocessing.from_dataset == "float":
        raise ValueError("it was trained on a Dataset's own floats, and that transform cannot be packed")
    model = _Probabilities(bundle.giving_logits(), probabilities)
    images = example_input(bundle.preprocessing)
    program = torch.export.export(model.eval(), (images,), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    torch.testing.assert_close(program.module()(images[:1]), model(images[:1]), rtol=0, atol=1e-4)
    outputs = Schema([ColSpec("string", "label"), ColSpec("double", "confidence")])
    params = ParamSchema([ParamSpec("runners_up", "long", 0)])
    names = [*_REQUIREMENTS, *_DECODERS, *(["pillow-heif"] if find_spec("pillow_heif") else [])]
    with tempfile.TemporaryDirectory() as scratch:
        (data := Path(scratch, "classifier")).mkdir()
        torch.export.save(program, data / serving.PROGRAM)
        (data / serving.METADATA).write_text(json.dumps(bundle.metadata()))
        package = _copy_code(Path(scratch))
        mlflow.pyfunc.save_model(
            str(path),
            loader_module=serving.__name__.replace("ddp_suite", package.name),
            data_path=str(data),
            code_paths=[str(package)],
            signature=ModelSignature(Schema([ColSpec("binary", "image")]), outputs, params),
            pip_requirements=[f"{name}=={metadata.version(name).partition('+')[0]}" for name in names],
            metadata=bundle.metadata(),
        )


def _copy_code(folder: Path) -> Path:
    """Under a name of its own, which clashes with no installed ddp-suite and no other release's model."""
    root = Path(serving.__file__).parents[1]
    sources = dict[Path, str]()
    pending = [Path("models/serving.py")]
    while pending:
        if (file := pending.pop()) not in sources:
            sources[file] = (root / file).read_text()
            for module, names in re.findall(r"(?m)^from ddp_suite\.([\w.]+) import (.+)", sources[file]):
                place = Path(*module.split("."))
                inner = [place / f"{name}.py" for name in names.split(", ")]
                pending += inner if (root / place).is_dir() else [place.with_suffix(".py")]
    package = (
        folder / f"ddp_suite_served_{hashlib.sha256(''.join(sources.values()).encode()).hexdigest()[:8]}"
    )
    for file, text in sources.items():
        (package / file).parent.mkdir(parents=True, exist_ok=True)
        (package / file).with_name("__init__.py").touch()
        (package / file).write_text(text.replace("from ddp_suite.", f"from {package.name}."))
    return package
