"""What `bench` and `verify` share: a training job's settings, with a section of their own."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from ddp_suite.errors import UserError
from ddp_suite.jobs.config.composing import fresh_folder, read_arguments
from ddp_suite.jobs.config.resolving import training_config
from ddp_suite.runs.config import Config, flatten, without_free_keys
from ddp_suite.runs.folder import RunFolder
from ddp_suite.runs.job import Job, refusal_of
from ddp_suite.runs.outputs import Outputs


def diagnostic_job(command: str, typed: list[str], defaults: Config, files: Sequence[str]) -> Job:
    """The section is named after the command's first word, and the job after its last.

    `files` are those that it writes.
    """
    words = command.split()
    arguments = read_arguments(command, typed, {words[0]: defaults})
    config, keys = training_config(arguments.overrides)
    if config["resume"]:
        raise UserError(f"`{command}` has nothing to resume. Give the run's overrides instead.")
    folder = RunFolder(Path(arguments.value("hydra.run.dir") or fresh_folder("_".join(words))).absolute())
    given = flatten(without_free_keys(config) | {words[0]: config[words[0]]})
    refusal = refusal_of(
        partial(_check_folder, folder, Outputs(words[0], [folder.path / name for name in files]))
    )
    return Job(config, folder, arguments.command, refusal=refusal, given=given, typed=keys, name=words[-1])


def _check_folder(folder: RunFolder, outputs: Outputs) -> None:
    if folder.holds_run():
        raise UserError(f"{folder.path} already holds a run or a benchmark. Choose another hydra.run.dir.")
    outputs.refuse_to_replace("Choose another hydra.run.dir.")
