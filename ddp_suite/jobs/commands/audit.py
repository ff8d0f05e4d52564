"""`ddp-suite audit`."""

import shlex
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ddp_suite.backends.runtime import Runtime
from ddp_suite.checking import checked_value, settings
from ddp_suite.data import Source
from ddp_suite.data.splits import with_at_most
from ddp_suite.errors import UserError
from ddp_suite.jobs.building.from_config import data_builder, instantiate_backend
from ddp_suite.jobs.building.model import ModelBuilder, initial_model, starting_weights
from ddp_suite.jobs.config.arguments import parse
from ddp_suite.jobs.config.composing import fresh_folder, read_arguments
from ddp_suite.jobs.config.resolving import training_config
from ddp_suite.jobs.process import Process
from ddp_suite.jobs.ranks.rank import Runner
from ddp_suite.jobs.ranks.running import run_job
from ddp_suite.launch.signals import StopRequest
from ddp_suite.models.export import example_input
from ddp_suite.models.heads import LinearHead, NoLinearHead, trial_features
from ddp_suite.models.trial import try_model
from ddp_suite.probing.audit import MOST_IMAGES, run_audit
from ddp_suite.probing.features import Extractor
from ddp_suite.probing.threads import own_threads
from ddp_suite.reports.audit import FILES, summary, write_audit
from ddp_suite.runs.config import flatten, model_name, without_free_keys
from ddp_suite.runs.folder import RunFolder
from ddp_suite.runs.job import Job, refusal_of
from ddp_suite.runs.logs import JobLog, log
from ddp_suite.runs.outcome import Outcome
from ddp_suite.runs.outputs import OVERWRITE_OR_MOVE, Outputs
from ddp_suite.training.components import seed_initial_weights, trainer_settings
from ddp_suite.training.seen import Ancestry


@dataclass(frozen=True)
class AuditSettings:
    output: str | None = None
    overwrite: bool = False


def audit(typed: list[str], process: Process) -> int:
    defaults = vars(AuditSettings())
    arguments = read_arguments("audit", typed, defaults)
    has_recipe = arguments.value("experiment") or {"--config-name", "--config-path"} & set(arguments.flags)
    config, keys = training_config(([] if has_recipe else [parse("experiment=probe")]) + arguments.overrides)
    if config["resume"]:
        raise UserError("`audit` has nothing to resume. Give the run's overrides instead.")
    wanted = settings(AuditSettings, "", {key: config[key] for key in defaults})
    folder = Path(wanted.output or arguments.value("hydra.run.dir") or fresh_folder("audit")).absolute()
    refusal = (
        None
        if wanted.overwrite
        else refusal_of(lambda: _outputs(folder).refuse_to_replace(OVERWRITE_OR_MOVE))
    )
    given = flatten(without_free_keys(config))
    job = Job(config, RunFolder(folder), arguments.command, refusal=refusal, given=given, typed=keys)
    return run_job(job, AuditRunner, process)[1].exit_status


def _outputs(folder: Path) -> Outputs:
    return Outputs("audit", [folder / name for name in FILES])


class AuditRunner(Runner):
    def __init__(self, job: Job, process: Process) -> None:
        self._job = job
        self._seed = checked_value("seed", job.config["seed"], int)
        self._trainer = trainer_settings(job)
        self._build_model = ModelBuilder.of(job.config["model"])
        self.backend = instantiate_backend(job.config["backend"])
        self.data = data_builder(job)

    def build(self, ranks: int, source: Source | None) -> Source:
        source = source or self._all_images()
        start = starting_weights(self._job)
        seed_initial_weights(self._seed)
        self._model, preprocessing = initial_model(self._job, self._build_model, self.data, source, start)
        self._data = self.data.prepare(source, preprocessing, reads_once=True)
        self.backend.fit_precision_to(
            try_model(self._model, preprocessing, len(source.classes), self.backend)
        )
        try:
            trial_features(self._model, example_input(preprocessing), len(source.classes))
        except NoLinearHead as error:
            raise UserError(f"`audit` cannot get features, since {error}. Use another model.") from None
        if np.isin(source.identities(), Ancestry.of(start).seen).any():
            raise UserError(
                "These weights were trained on these images, so they have learnt the wrong labels too. "
                "Leave `weights` out, and audit with a published backbone."
            )
        if self._build_model.target.arguments.get("pretrained") is False and not start:
            log.warning("The model has random weights, so its view of the labels is worth little.")
        return source

    def _all_images(self) -> Source:
        """As they come: with their copies, and with nothing held out."""
        wanted = self.data.settings
        source = wanted.with_groups_of(self.data.read())
        if wanted.max_images:
            source = with_at_most(source, wanted.max_images, wanted.split_seed)
        count = sum(map(len, source.splits().values()))
        if count > MOST_IMAGES:
            raise UserError(
                f"`audit` compares every pair of images, and takes at most {MOST_IMAGES:,}, not {count:,}. "
                "Audit the data in parts, or set dataset.max_images."
            )
        if count < 2 or len(source.classes) < 2:
            raise UserError(
                f"`audit` needs at least 2 images and 2 classes, not {count} and {len(source.classes)}."
            )
        return self.data.identify(source)

    def run(self, runtime: Runtime, stop: StopRequest, job_log: JobLog) -> Outcome:
        stop.end_on_signal()  # The features are saved as they come.
        config = self._job.config
        data = self._data
        counts = ", ".join(f"{count:,} {split}" for split, count in data.image_counts().items())
        log.info("Auditing %s images with %s.\n%s", counts, model_name(config), "\n".join(data.account()))
        like = LinearHead.of(self._model)
        batch_size = self._trainer.evaluation_batch_size(self._trainer.batch_size)
        with (
            own_threads(runtime) as threads,
            closing(Extractor(self._model, data, runtime, batch_size)) as extractor,
        ):
            found = extractor.extract(list(data.splits), threads, lambda: None)
            log.info("Features: %s. Comparing them.", found.describe())
            if runtime.world.is_leader:
                result = run_audit(data, list(found.features.values()), like, runtime, threads, self._seed)
                folder = self._job.folder.path
                with runtime.watchdog.during("writing the audit"), _outputs(folder).writing():
                    write_audit(result, folder, Path(config["dataset"]["root"]), model_name(config))
                log.info("%s\nPage: %s", "\n".join(summary(result)), shlex.quote(str(folder / FILES[-1])))
        return Outcome()
