"""`ddp-suite export`."""

from pathlib import Path

from ddp_suite.backends import CpuGloo
from ddp_suite.data import Preprocessing
from ddp_suite.errors import UserError
from ddp_suite.jobs.building.from_checkpoint import TrainedSettings, checkpoint_of, trained_model
from ddp_suite.jobs.commands.trained import Trained
from ddp_suite.models.export import ModelBundle, save_onnx, save_safetensors
from ddp_suite.runs.logs import log
from ddp_suite.runs.outputs import Outputs


def export(typed: list[str]) -> int:
    trained = Trained("export", typed)
    config = trained.configure(TrainedSettings)
    wanted = TrainedSettings.of(config)
    output = Path(wanted.output)
    save = {".onnx": save_onnx, ".safetensors": save_safetensors}.get(output.suffix.lower())
    if save is None:
        raise UserError(f"output={output} must end in .onnx or .safetensors.")
    outputs = Outputs("export", [output])
    wanted.check_outputs(outputs)
    checkpoint = trained.checkpoint or checkpoint_of(config)
    model = trained_model(config, checkpoint, CpuGloo(channels_last=False))
    found = checkpoint.get("task", {})
    thresholds = found["thresholds"].tolist() if "thresholds" in found else None
    preprocessing = Preprocessing(**checkpoint["preprocessing"])
    temperature = checkpoint.get("temperature", 1.0)
    bundle = ModelBundle(model, preprocessing, checkpoint["classes"], thresholds, temperature)
    with outputs.writing():
        save(bundle, output)
    log.info("Wrote %s. Its metadata holds the classes and the preprocessing.", output)
    return 0
