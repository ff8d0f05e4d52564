"""`ddp-suite export`."""

from pathlib import Path

from ddp_suite.errors import UserError
from ddp_suite.jobs.building.model import trained_model
from ddp_suite.jobs.commands.trained import REQUIRED, Trained
from ddp_suite.jobs.config.arguments import tidy
from ddp_suite.jobs.logs import log
from ddp_suite.models.export import save_onnx, save_safetensors
from ddp_suite.training.checkpoint import stored_preprocessing


def export(typed: list[str]) -> int:
    trained = Trained(tidy("export", typed))
    config, checkpoint = trained.configure(output=REQUIRED), trained.checkpoint
    output = Path(config["output"])
    save = {".onnx": save_onnx, ".safetensors": save_safetensors}.get(output.suffix.lower())
    if save is None:
        raise UserError(f"output={output} must end in .onnx or .safetensors.")
    save(trained_model(config, checkpoint), stored_preprocessing(checkpoint), checkpoint["classes"], output)
    log.info("Wrote %s. Its metadata holds the classes and the preprocessing.", output)
    return 0
