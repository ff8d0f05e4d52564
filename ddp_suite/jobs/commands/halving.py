"""Successive halving: all settings train a little, the better ones go on, and the last get new seeds."""

import itertools
import math
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins
from hydra.plugins.sweeper import Sweeper
from hydra.types import TaskFunction
from omegaconf import DictConfig
from pydantic import Field, PositiveInt

from ddp_suite.checking import checked_value, settings
from ddp_suite.errors import UserError
from ddp_suite.jobs.commands.sweep import Round, Sweep, SweepStopped
from ddp_suite.jobs.config.arguments import Arguments, text_of
from ddp_suite.jobs.config.resolving import resolved
from ddp_suite.jobs.config.space import MOST_JOBS, Setting, settings_of, values_of
from ddp_suite.jobs.process import Process
from ddp_suite.reports.comparison import Comparison
from ddp_suite.reports.rows import Row, RunSummary
from ddp_suite.runs.config import flatten
from ddp_suite.runs.folder import RunFolder
from ddp_suite.runs.logs import log
from ddp_suite.runs.outcome import Outcome

_FIRST_NEW_SEEDS = 2  # The fewest that show their noise.
_OPTUNAS_KEYS = ("direction", "n_jobs", "sampler")  # A recipe for its search serves this one too.
Play = Callable[[Round, list[list[str]]], list[RunFolder | None]]
"""Runs jobs, each given by its overrides. One that has failed gives no folder."""


@dataclass(frozen=True)
class HalvingSettings:
    factor: Annotated[int, Field(ge=2)] = 3
    finalists: PositiveInt = 3
    max_seeds: Annotated[int, Field(ge=1, le=1000)] = 6
    n_trials: Annotated[int, Field(ge=1, le=MOST_JOBS)] | None = None
    seed: int = 0
    params: dict[str, Any] | None = None

    def rungs(self, count: int) -> list[tuple[float, int]]:
        """For that many settings: the share of their steps at which they pause, and how many go on."""
        kept = []
        while count > self.finalists:
            count = max(math.ceil(count / self.factor), self.finalists)
            kept.append(count)
        return [(self.factor ** (number - len(kept)), own) for number, own in enumerate(kept)]


class Halving:
    """Each choice follows from the runs' folders alone, so a repeated command makes it again."""

    def __init__(self, wanted: HalvingSettings, overrides: list[Override], seed: int, play: Play) -> None:
        self._wanted = wanted
        self._play = play
        # As in Hydra, the last of a key's overrides counts.
        by_key = {override.get_key_element().lstrip("+"): override for override in overrides}
        swept = {key: override for key, override in by_key.items() if override.is_sweep_override()}
        self._fixed = [text_of(each) for key, each in by_key.items() if key not in (*swept, "seed")]
        self._seeds = _seeds(swept.pop("seed", None), seed, wanted.max_seeds)
        folds = swept.pop("dataset.fold", None)
        self._folds = [[fold] for fold in values_of(folds)] if folds else [[]]
        self._settings = settings_of(list(swept.values()), wanted.n_trials, wanted.seed)
        self._jobs: dict[RunFolder, tuple[Setting, list[str]]] = {}
        self._tried: set[tuple[Setting, int]] = set()

    def choose(self) -> Setting | None:
        """The winner, unless no setting has trained to the end."""
        alive = self._settings
        for share, kept in self._wanted.rungs(len(alive)):
            log.info("\nHalving: %d settings train for %.0f%% of their steps.", len(alive), 100 * share)
            runs = self._train(Round(pause_at=share), alive, self._seeds[:1])
            alive = self._best_first(runs, share)[:kept]
            for setting in runs.keys() - set(alive):
                for run in runs[setting]:
                    run.drop()
            if not alive:
                return None
        log.info("\nHalving: the finalists train to the end.")
        self._train(Round(), alive, self._seeds[:1])
        if not (self._ended() and (comparison := self._add_seeds())):
            return None
        self._test(comparison)
        return self._setting_of(comparison.rows[0])

    def _train(
        self, kind: Round, chosen: Iterable[Setting], seeds: list[int]
    ) -> dict[Setting, list[RunFolder]]:
        """The runs that have not failed."""
        pairs = [pair for pair in itertools.product(chosen, seeds) if pair not in self._tried]
        if not kind.pause_at:
            self._tried.update(pairs)
        jobs = [
            (setting, [*self._fixed, *setting, *fold, f"seed={seed}"])
            for setting, seed in pairs
            for fold in self._folds
        ]
        runs = defaultdict(list)
        for job, run in zip(jobs, self._play(kind, [overrides for _, overrides in jobs]), strict=True):
            if run:
                self._jobs[run] = job
                runs[job[0]].append(run)
        return runs

    def _best_first(self, runs: dict[Setting, list[RunFolder]], share: float) -> list[Setting]:
        """Without those that lack a score on any fold. A tie goes to the lower loss."""
        if not runs:
            return []
        comparison = Comparison(run for own in runs.values() for run in own)
        summaries = {run.folder: run for run in comparison.runs}
        ranks = {}
        for setting, own in runs.items():
            scores = [summaries[run].score_at(share, comparison.metric) for run in own]
            losses = [summaries[run].score_at(share, "loss") or 0 for run in own]
            known = [score for score in scores if score is not None]
            if len(known) == len(self._folds):
                ranks[setting] = comparison.rank(math.fsum(known)), math.fsum(losses)
        return sorted(ranks, key=ranks.__getitem__)

    def _add_seeds(self) -> Comparison | None:
        """To the first row and those that may be as good, until that is known. None if none has a score."""
        new_seeds = self._seeds[1:]
        count = min(_FIRST_NEW_SEEDS, len(new_seeds))
        while True:
            comparison = Comparison(self._ended())
            first, *others = comparison.rows
            if first.mean(comparison.figure) is None:
                return None
            undecided = [
                row
                for row, verdict in zip(others, comparison.verdicts[1:], strict=True)
                if verdict.word in ("undecided", None) and row.scored(comparison.figure)
            ]
            due = [self._setting_of(row) for row in (first, *undecided) if row.depends_on_the_seed]
            if set(itertools.product(due, new_seeds[:count])) - self._tried:
                log.info("\nHalving: new seeds, up to %d, for %d of the finalists.", count, len(due))
                self._train(Round(), due, new_seeds[:count])
            elif undecided and count < len(new_seeds):
                count += 1
            else:
                return comparison

    def _ended(self) -> list[RunFolder]:
        return [run for run in self._jobs if run.read_result()["status"] in ("finished", "diverged")]

    def _setting_of(self, row: Row) -> Setting:
        return self._jobs[row.runs[0].folder][0]

    def _test(self, comparison: Comparison) -> None:
        """Only the winner's best run on val gives MLflow its model."""

        def rank(run: RunSummary) -> tuple[bool, float]:
            return comparison.rank(run.figures[comparison.figure])

        runs = sorted(comparison.rows[0].scored(comparison.figure), key=rank)
        best, *others = (self._jobs[run.folder][1] for run in runs)
        log.info("\nHalving: the winner alone is scored on test.")
        self._play(Round(scores_test=True, logs_model=True), [best])
        self._play(Round(scores_test=True), others)


def _seeds(sweep: Override | None, usual: int, count: int) -> list[int]:
    """Those that are swept, and then the numbers that follow."""
    texts = [text.partition("=")[2] for text in values_of(sweep)] if sweep else [str(usual)]
    if not all(text.lstrip("-").isdecimal() for text in texts):
        raise UserError(f"seed takes whole numbers, not {','.join(texts)[:80]}.")
    given = list(map(int, texts))
    return [*given, *range(max(given) + 1, max(given) + count)][:count]


class HalvingSweep(Sweep):
    """Launches the rounds that `Halving` asks for. Under a launcher, rank 0 chooses and tells the others."""

    def __init__(self, path: Path, first: DictConfig, arguments: Arguments, process: Process) -> None:
        from hydra_plugins.ddp_suite_halving import HalvingSweeper

        super().__init__(path, first, arguments, process)
        Plugins.instance().register(HalvingSweeper)  # Hydra 1.3 does not find it in an editable install.
        self._named_keys = list(dict.fromkeys([*self._named_keys, "seed"]))
        self._meeting = {}
        if process.placement.world_size > 1:
            self._meeting = flatten(resolved(first, Path.cwd(), only=("backend",)))

    def halve(self, hydra: Sweeper, wanted: HalvingSettings, overrides: list[Override], seed: int) -> None:
        def play(kind: Round, jobs: list[list[str]]) -> list[RunFolder | None]:
            self._tell_ranks([asdict(kind), jobs])
            return self._play(hydra, kind, jobs)

        halving = Halving(wanted, overrides, seed, play)
        if not self.is_leader:
            while told := self._tell_ranks(None):
                self._play(hydra, Round(**told[0]), told[1])
            return
        try:
            self._command = replace(self._command, winner=halving.choose())
        except Exception:  # Not SweepStopped, which every rank raises.
            self._tell_ranks(None)
            raise
        self._tell_ranks(None)

    def _play(self, hydra: Sweeper, kind: Round, jobs: list[list[str]]) -> list[RunFolder | None]:
        assert hydra.launcher
        first_number = len({run for run, _ in self._jobs()})
        self._round = kind
        self._launches.append(secrets.token_hex(4))
        if self.is_leader:
            self._folder.index_earlier_runs(self._launch)
        if not first_number:
            hydra.validate_batch_is_legal(jobs)
        for job in hydra.launcher.launch(jobs, first_number) if jobs else ():
            _ = job.return_value  # Raises what was not the job's own failure.
        ended = self._folder.jobs(self._launch)
        has_failed = self._settings.fail_fast and any(status for _, status in ended)
        is_broken = self._process and self._process.guard.failure
        if has_failed or is_broken or self._stop_signal or any(status > 128 for _, status in ended):
            raise SweepStopped
        return [None if status else run for run, status in ended]

    def _tell_ranks(self, message: Any) -> Any:
        """Rank 0's, on each of a launcher's ranks."""
        if not (self._process and self._meeting):
            return message
        from ddp_suite.jobs.ranks.agreement import rendezvous_settings  # It needs torch.

        self._process.meet(*rendezvous_settings(self._meeting))
        assert self._process.rendezvous
        return self._process.rendezvous.broadcast(message)

    def _status_of(self, outcome: Outcome) -> int:
        """A setting that diverges has only lost."""
        return 0 if outcome.status == "diverged" else outcome.exit_status

    def _lacks_its_answer(self) -> bool:
        return self.is_leader and self._command.winner is None


def run_halving(hydra: Sweeper, task: TaskFunction, given: dict[str, Any], arguments: list[str]) -> None:
    sweep = getattr(task, "__self__", None)
    if not (isinstance(sweep, HalvingSweep) and hydra.hydra_context and hydra.config):
        raise UserError("hydra/sweeper=halving works only with `ddp-suite train`.")
    given = {key: value for key, value in given.items() if key not in _OPTUNAS_KEYS}
    wanted = settings(HalvingSettings, "hydra.sweeper", given)
    in_file = [f"{key}={values}" for key, values in (wanted.params or {}).items()]
    overrides = OverridesParser.create(hydra.hydra_context.config_loader).parse_overrides(in_file + arguments)
    sweep.halve(hydra, wanted, overrides, checked_value("seed", hydra.config.seed, int))
