"""`ddp-suite train`: one run, a resumed one, or a sweep, each under `@hydra.main`."""

import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from ddp_suite.errors import UserError
from ddp_suite.jobs.commands.single import SingleRun
from ddp_suite.jobs.commands.sweep import Sweep, SweepStopped, sweeper_of
from ddp_suite.jobs.config.arguments import Arguments, parse, quote, text_of
from ddp_suite.jobs.config.composing import read_arguments
from ddp_suite.jobs.config.resolving import finish_composing
from ddp_suite.jobs.config.search_path import CONF, compose
from ddp_suite.jobs.config.stored import escaped
from ddp_suite.jobs.hydra_versions import FOR_MAIN, for_a_grid
from ddp_suite.jobs.process import Process


def train(typed: list[str], process: Process) -> int:
    started = time.time()
    arguments = read_arguments("train", typed)
    single = SingleRun(arguments, process, started)
    arguments = replace(arguments, overrides=single.hydras_overrides)
    under_hydra = hydra.main(config_path=str(CONF), config_name=single.config_name, **FOR_MAIN)
    if arguments.flags.get("--cfg") in ("job", "all"):
        return _show(arguments, single)
    if {"--cfg", "--info", "--hydra-help", "--shell-completion"} & set(arguments.flags):
        with _as_command_line(arguments):
            under_hydra(single.run)()  # Hydra prints its answer, and runs nothing.
        return 0
    first = compose(arguments.overrides, single.config_name)
    is_sweep = "--multirun" in arguments.flags
    key = "hydra.sweep.dir" if is_sweep else "hydra.run.dir"
    with _output_folder(first, key, process.placement.is_leader) as folder, ExitStack() as held:
        jobs = _sweep_class(first)(folder, first, arguments, process) if is_sweep else single
        if isinstance(jobs, Sweep) and process.placement.is_leader:
            held.enter_context(jobs.holding_its_folder())
        if is_sweep and sweeper_of(first) == "grid":
            overrides = [parse(text) for each in arguments.overrides for text in for_a_grid(each)]
            arguments = replace(arguments, overrides=overrides)
        try:
            with suppress(SweepStopped), _as_command_line(arguments, f"{key}={quote(escaped(str(folder)))}"):
                under_hydra(jobs.run)()
        except BaseException as error:
            jobs.end(process, error)
            raise
        return jobs.end(process)


def _sweep_class(first: DictConfig) -> type[Sweep]:
    if sweeper_of(first) != "halving":
        return Sweep
    from ddp_suite.jobs.commands.halving import HalvingSweep  # Its statistics are slow to import.

    return HalvingSweep


def _show(arguments: Arguments, single: SingleRun) -> int:
    """As Hydra's `--cfg` does, but after the last step of composing."""
    composed = compose(arguments.overrides, single.config_name)
    package = arguments.flags.get("--package", "").replace("_global_", "")
    HydraConfig.instance().set_config(composed)
    if not single.has_stored_config:
        finish_composing(composed, composed.hydra)
    keys = [str(key) for key in composed if key != "hydra" or arguments.flags["--cfg"] == "all"]
    if (shown := OmegaConf.select(OmegaConf.masked_copy(composed, keys), package)) is None:
        raise UserError(f"There is no setting {package}.")
    if OmegaConf.is_config(shown):
        header = f"# @package {package}\n" if package else ""
        shown = header + OmegaConf.to_yaml(shown, resolve="--resolve" in arguments.flags).rstrip()
    print(shown)
    return 0


@contextmanager
def _as_command_line(arguments: Arguments, *more: str) -> Iterator[None]:
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Or Hydra prints errors its own way, and exits.
    kept = {name: value for name, value in arguments.flags.items() if not name.startswith("--config")}
    flags = [f"{name}={value}" if value else name for name, value in kept.items()]
    typed = sys.argv
    sys.argv = [sys.argv[0], *map(text_of, arguments.overrides), *more, *flags]
    try:
        yield
    finally:
        sys.argv = typed


@contextmanager
def _output_folder(composed: DictConfig, key: str, is_leader: bool) -> Iterator[Path]:
    """Hydra makes its folder on every rank. Only rank 0's may stay, and only if something is in it."""
    HydraConfig.instance().set_config(composed)
    with tempfile.TemporaryDirectory() as elsewhere:
        folder = Path(OmegaConf.select(composed, key) if is_leader else elsewhere).expanduser().absolute()
        fresh = [path for path in (folder, *folder.parents) if not path.exists()]
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"Cannot make {folder}: {error.strerror}. Choose another {key}.") from error
        try:
            yield folder
        finally:
            for path in fresh:
                with suppress(OSError):
                    path.rmdir()
