"""How often halving picks a setting within the margin of the best, beside Hyperband and random search.

python benchmarks/halving.py record SWEEP OVERRIDES    trains all of a grid with 5 seeds, through each pause
python benchmarks/halving.py replay SWEEP              needs the extra `optuna`

The truth is each setting's mean over its seeds. A replay deals each setting's seeds in a new order.
"""

import logging
import random
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

import optuna

from ddp_suite.cli import main
from ddp_suite.jobs.commands.halving import Halving, HalvingSettings
from ddp_suite.jobs.commands.sweep import Round
from ddp_suite.jobs.config.arguments import parse
from ddp_suite.reports.comparison import Comparison
from ddp_suite.reports.predictions import Predictions
from ddp_suite.reports.rows import RunSummary
from ddp_suite.reports.scores import MARGIN
from ddp_suite.runs.folder import RunFolder, find_runs

SEEDS = 5
REPLAYS = 200
Values = tuple[str, ...]
Deal = dict[Values, list[RunSummary]]
Pick = tuple[Values, float, float]
"""The setting, and in whole runs what the choice and the new seeds have cost."""


def record(folder: str, *overrides: str) -> int:
    def train_all(halving: Halving) -> tuple[str, ...]:
        for share in [*dict(HalvingSettings().rungs(len(halving._settings))), None]:
            halving._train(Round(pause_at=share), halving._settings, list(range(SEEDS)))
        return ()

    with mock.patch.object(Halving, "choose", train_all):
        return main(["train", "-m", "hydra/sweeper=halving", f"hydra.sweep.dir={folder}", *overrides])


def final(run: RunSummary) -> float:
    return run.figures.get("val_accuracy") or 0


def early(run: RunSummary, weights: str) -> dict[float, float]:
    pauses: Any = run.result.get("pauses", {})
    return {float(share): scores[weights]["accuracy"] for share, scores in pauses.items()}


def halving(deal: Deal, keys: list[str], max_seeds: int, averages: bool = True) -> Pick:
    """The sweeper's own code, on recorded runs."""
    summaries = {}
    trained = {}

    def play(kind: Round, jobs: list[list[str]]) -> list[RunFolder | None]:
        folders: list[RunFolder | None] = []
        for job in jobs:
            *values, seed = (override.partition("=")[2] for override in job)
            run = deal[tuple(values)][int(seed)]
            pauses = run.result.get("pauses", {}) if seed == "0" else {}
            if not averages:
                pauses = {share: own | {"averaged": own["latest"]} for share, own in pauses.items()}
            result = run.result | {"pauses": pauses}
            result |= {"status": "paused"} if kind.pause_at else {}
            summaries[run.folder] = replace(run, result=result, settings=run.settings | {"seed": seed})
            vars(summaries[run.folder])["records"] = run.records
            trained[run.folder, seed == "0"] = kind.pause_at or 1
            folders.append(run.folder)
        return folders

    axes = [",".join(dict.fromkeys(values)) for values in zip(*deal, strict=True)]
    grid = [parse(f"{key}={values}") for key, values in zip(keys, axes, strict=True)]
    with (
        mock.patch.object(RunSummary, "read", summaries.__getitem__),
        mock.patch.object(RunFolder, "read_result", lambda folder: summaries[folder].result),
        mock.patch.object(RunFolder, "drop"),
    ):
        winner = Halving(HalvingSettings(max_seeds=max_seeds), grid, 0, play).choose() or ()
    choice = sum(share for (_, is_first), share in trained.items() if is_first)
    return tuple(text.partition("=")[2] for text in winner), choice, sum(trained.values()) - choice


def hyperband(deal: Deal, budget: float, seed: int) -> Pick:
    """With Optuna's default sampler, on the val curve. The trial that crosses the budget may finish."""
    spent = 0.0
    tries: dict[Values, int] = defaultdict(int)
    axes = [sorted(set(values)) for values in zip(*deal, strict=True)]

    def objective(trial: optuna.Trial) -> float:
        nonlocal spent
        values = tuple(str(trial.suggest_categorical(str(n), axis)) for n, axis in enumerate(axes))
        run = deal[values][tries[values] % SEEDS]
        tries[values] += 1
        for share, score in early(run, "latest").items():
            trial.report(score, round(9 * share))
            if trial.should_prune():
                spent += share
                raise optuna.TrialPruned
        spent += 1
        return final(run)

    study = optuna.create_study(
        study_name=str(seed),
        direction="maximize",
        sampler=optuna.samplers.TPESampler(seed=seed),
        pruner=optuna.pruners.HyperbandPruner(min_resource=1, max_resource=9, reduction_factor=3),
    )
    while spent < budget - 1e-6:
        study.optimize(objective, n_trials=1)
    return tuple(study.best_params[str(n)] for n in range(len(axes))), spent, 0


def best_of_whole_runs(deal: Deal, count: int, seed: int) -> Pick:
    tried = random.Random(seed).sample(list(deal), count)
    return max(tried, key=lambda values: final(deal[values][0])), count, 0


def replay(folder: str) -> int:
    comparison = Comparison(find_runs([Path(folder)]))
    keys = list(comparison.rows[0].settings)
    recorded = {tuple(row.settings.values()): row.runs for row in comparison.rows}
    truth = {values: statistics.fmean(map(final, runs)) for values, runs in recorded.items()}
    best = max(truth.values())
    good = sum(score >= best - MARGIN for score in truth.values())
    print(f"{good} of {len(truth)} settings are within {MARGIN:.0%} of the best, which has {best:.2%}.")
    generator = random.Random(0)
    deals = [{own: generator.sample(runs, SEEDS) for own, runs in recorded.items()} for _ in range(REPLAYS)]
    budget = round(halving(deals[0], keys, 1)[1])
    methods: dict[str, Callable[[Deal, int], Pick]] = {
        "halving": lambda deal, _: halving(deal, keys, SEEDS),
        "halving, no new seeds": lambda deal, _: halving(deal, keys, 1),
        "the same without averaging": lambda deal, _: halving(deal, keys, 1, averages=False),
        "Hyperband": lambda deal, seed: hyperband(deal, budget, seed),
        "random search": lambda deal, seed: best_of_whole_runs(deal, budget, seed),
        "one-seed grid": lambda deal, seed: best_of_whole_runs(deal, len(deal), seed),
    }
    for name, method in methods.items():
        picks, choices, seeds = zip(*(method(deal, seed) for seed, deal in enumerate(deals)), strict=True)
        losses = [best - truth[pick] for pick in picks]
        mean = statistics.fmean
        print(
            f"{name}: within the margin in {mean(loss <= MARGIN for loss in losses):.1%}, "
            f"{100 * mean(losses):.2f} points short on average, for {mean(choices) / len(truth):.0%} "
            f"of the grid's images and {mean(seeds) / len(truth):.0%} for new seeds"
        )
    return 0


if __name__ == "__main__":
    if sys.argv[1] == "record":
        sys.exit(record(*sys.argv[2:]))
    optuna.logging.set_verbosity(logging.WARNING)
    with mock.patch.object(
        Predictions, "read", cache(Predictions.read)
    ):  # Each file once, not once a replay.
        sys.exit(replay(sys.argv[2]))
