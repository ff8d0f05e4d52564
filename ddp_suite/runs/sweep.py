"""A sweep's folder: its identity, and how each job of one launch of it ended."""

import hashlib
import itertools
import json
import secrets
import shlex
import shutil
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, Literal, TypedDict

from ddp_suite.errors import UserError, some
from ddp_suite.runs import outputs, upgrade
from ddp_suite.runs.config import Config, flatten, is_under, without_free_keys
from ddp_suite.runs.credentials import without_variable_names
from ddp_suite.runs.files import find_files, read_json, write_json
from ddp_suite.runs.folder import RunFolder
from ddp_suite.runs.job import Job
from ddp_suite.runs.keys import Trait, keys_with
from ddp_suite.runs.outcome import Outcome
from ddp_suite.runs.records import FORMAT_VERSION, Result, blank_result, has_same_inputs

_NO_EFFECT_ON_RESULTS = keys_with(Trait.NO_EFFECT_ON_RESULTS)
_HYDRAS_FILES = ("multirun.yaml", "optimization_results.yaml")
SweeperKind = Literal["grid", "halving", "search"]


class Advice(TypedDict, total=False):
    """What to do after a sweep."""

    text: str
    command: str


@dataclass(frozen=True)
class SweepCommand:
    text: str
    """As it was typed, without passwords."""
    folder: Path
    sweeper: SweeperKind
    swept_keys: list[str]
    as_one_run: list[str]
    """What a single run needs in place of a recipe's sweep."""
    launcher: str | None
    winner: tuple[str, ...] | None = None
    """The overrides that halving has chosen."""

    def changed(self, added: Iterable[str], removed: Collection[str] = ()) -> str:
        """An added override replaces any of its key. One of `removed` that ends in a dot is a section."""
        added = list(added)
        keys = {*removed, *map(_key, added)}
        sections = tuple(key for key in removed if key.endswith("."))
        words = shlex.split(self.text)
        kept = [word for word in words if not (_key(word) in keys or _key(word).startswith(sections))]
        return shlex.join([*kept, *added])


def _key(word: str) -> str:
    return word.partition("=")[0].lstrip("+")


@dataclass(frozen=True)
class SweepFolder:
    path: Path

    @property
    def file(self) -> Path:
        return self.path / "sweep.json"

    @property
    def summary_file(self) -> Path:
        return self.path / "summary.csv"

    @property
    def report_file(self) -> Path:
        return self.path / "report.html"

    @property
    def summary(self) -> outputs.Outputs:
        return outputs.Outputs("sweep", [self.summary_file], b"rank," if self.file.exists() else None)

    def refuse_files_in_the_way(self) -> None:
        remedy = "Choose another hydra.sweep.dir, or move what is in the way."
        if RunFolder(self.path).holds_run():
            raise UserError(f"{self.path} holds a single run, or a config.yaml. {remedy}")
        if not self.read() and (files := [name for name in _HYDRAS_FILES if (self.path / name).exists()]):
            raise UserError(f"{self.path} holds {some(files)}, which a sweep would replace. {remedy}")
        self.summary.refuse_to_replace(remedy)
        outputs.of_report(self.report_file).refuse_to_replace(remedy)

    @classmethod
    def around(cls, run: RunFolder) -> "SweepFolder | None":
        """The sweep that the run belongs to, if the run still lies in its folder."""
        wanted = run.read_result().get("sweep_id")
        candidates = (cls(parent) for parent in run.path.parents if wanted)
        return next((sweep for sweep in candidates if sweep.read().get("id") == wanted), None)

    def read(self) -> dict[str, Any]:
        sweep = read_json(self.file)
        return sweep and upgrade.unchanged(self.file, sweep)

    def update(self, **fields: Any) -> None:
        sweep = self.read() or {"format_version": FORMAT_VERSION, "id": secrets.token_hex(16)}
        write_json(self.file, sweep | fields)

    def discard_if_unused(self) -> bool:
        """Removes what the sweep has written, if no job ever started."""
        if is_unused := not any(find_files(self.path, ["config.yaml"])):
            shutil.rmtree(self.path / ".jobs", ignore_errors=True)
            for file in (self.file, self.path / "multirun.yaml", self.path / ".lock"):
                file.unlink(missing_ok=True)
        return is_unused

    @property
    def run_note(self) -> Path:
        """Names its run in MLflow, for the jobs that are about to look for it."""
        return self.path / ".jobs" / "mlflow.json"

    def launch_folder(self, launch: str) -> Path:
        """Where the jobs of one launch leave notes, each in its own file: they may run on other hosts."""
        return self.path / ".jobs" / launch

    def index_earlier_runs(self, launch: str) -> None:
        """Once, by their settings, so that no job has to read all the others' configs."""
        by_settings = defaultdict(list)
        for run in (RunFolder(file.parent) for file in sorted(find_files(self.path, ["config.yaml"]))):
            with suppress(UserError):
                by_settings[_digest_of_settings(run.read_config())].append(str(run.path))
        for digest, folders in by_settings.items():
            write_json(self.launch_folder(launch) / "earlier" / digest, {"folders": folders})

    def folder_for(self, job: Job, launch: str, inputs: Callable[[], Result]) -> RunFolder:
        """The folder of a run with these very settings, data and starting weights, or else a free one."""
        digest = _digest_of_settings(job.config)
        earlier = read_json(self.launch_folder(launch) / "earlier" / digest).get("folders", [])
        # A job that the batch system has queued again finds its own run among these.
        own = (f"{job.folder.path}_{number}" if number else job.folder.path for number in itertools.count())
        for run in (RunFolder(Path(path)) for path in itertools.chain(earlier, own)):
            if not run.holds_run():
                if not run.files_in_the_way():
                    break
                continue
            with suppress(UserError):
                is_taken = self._taken_mark(launch, run).exists()
                if is_taken or _digest_of_settings(run.read_config()) != digest or run.is_held():
                    continue
                recorded = run.read_result()
                if not recorded.get("data_fingerprint") or has_same_inputs(recorded, inputs()):
                    break
        return run

    def record_refusal(self, job: Job, outcome: Outcome) -> bool:
        """A job that could not start still has its row in the summary, unless its folder is another's."""
        run = job.folder
        with suppress(UserError), run.locked(wait_seconds=0):
            if run.holds_run():
                is_same_job = _digest_of_settings(run.read_config()) == _digest_of_settings(job.config)
                if run.read_result().get("steps") or not is_same_job:
                    return False
            elif run.files_in_the_way():
                return False
            run.write_config(job.config)
            identity: Result = {"name": job.run_name(), "sweep_id": job.sweep_id, "started": job.started}
            result = run.read_result() or blank_result() | identity
            run.write_outcome(outcome, result)
            return True
        return False

    def _taken_mark(self, launch: str, run: RunFolder) -> Path:
        return self.launch_folder(launch) / "taken" / hashlib.sha256(bytes(run.path)).hexdigest()[:16]

    def report_job(self, launch: str, number: int, run: RunFolder, exit_status: int) -> None:
        entry = {"number": number, "folder": str(run.path), "exit_status": exit_status}
        write_json(self.launch_folder(launch) / f"{number}.json", entry)
        write_json(self._taken_mark(launch, run), entry)
        if exit_status:
            (self.launch_folder(launch) / "failed").touch()

    def has_failed(self, launch: str) -> bool:
        return (self.launch_folder(launch) / "failed").exists()

    def jobs(self, launch: str) -> list[tuple[RunFolder, int]]:
        """Each reported job's folder and exit status, in order."""
        entries = [read_json(file) for file in self.launch_folder(launch).glob("*.json")]
        entries.sort(key=lambda entry: entry["number"])
        return [(RunFolder(Path(entry["folder"])), entry["exit_status"]) for entry in entries]


def _digest_of_settings(config: Config) -> str:
    """Equal if the results would be. A missing key counts as null, and 1 as 1.0."""
    flat = flatten(without_free_keys(config)).items()
    kept = {
        key: value for key, value in flat if value is not None and not is_under(key, _NO_EFFECT_ON_RESULTS)
    }
    text = without_variable_names(json.dumps(kept, default=str))
    exact = json.loads(text, parse_int=Fraction, parse_float=Fraction)
    return hashlib.sha256(json.dumps(exact, sort_keys=True, default=repr).encode()).hexdigest()[:32]
