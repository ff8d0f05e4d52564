"""What to type after a sweep: the command that settles it, and the winner's last fit."""

import shlex
import statistics

from ddp_suite.reports.comparison import Comparison
from ddp_suite.reports.conclusion import numbers
from ddp_suite.reports.rows import RunSummary
from ddp_suite.runs.sweep import Advice, SweepCommand

_FOLDS = 5


def advise(comparison: Comparison, command: SweepCommand) -> list[Advice]:
    found = _settling(comparison, command)
    if command.winner is not None:
        found = [*_choice(comparison, command.winner), *found, _last_fit(comparison, command)]
    if any("command" in step for step in found):
        if command.launcher:
            found.append(Advice(text=f"Start it with {command.launcher}, on as many ranks as this sweep."))
        if "***" in command.text:
            found.append(Advice(text="Type the password again in place of ***."))
    return found


def _settling(comparison: Comparison, command: SweepCommand) -> list[Advice]:
    undecided = {i: verdict for i, verdict in enumerate(comparison.verdicts) if verdict.word == "undecided"}
    if not undecided:
        return []
    if command.sweeper == "search":
        return [Advice(text="A search gives no setting a second seed. hydra/sweeper=halving does.")]
    same_folder = f"hydra.sweep.dir={command.folder}"
    first = comparison.rows[0].scored(comparison.figure)
    if needs := {index: verdict.seeds_needed for index, verdict in undecided.items() if verdict.seeds_needed}:
        seeds = sorted({int(run.settings["seed"]) for run in comparison.runs})
        is_picked = any(run.was_paused for run in comparison.runs)
        count = max(max(needs.values()) + is_picked, len(seeds) + 1)
        seeds += range(seeds[-1] + 1, seeds[-1] + 1 + count - len(seeds))
        more = f"seed={','.join(map(str, seeds))}"
        if command.sweeper == "halving":
            more = f"hydra.sweeper.max_seeds={count}"
        text = f"To settle {numbers(needs)}, add seeds. Finished jobs are not run again:"
        return [Advice(text=text, command=command.changed([more, same_folder]))]
    images = sum({run.data: run.result["image_counts"]["val"] for run in first}.values())
    text = f"Seeds cannot settle {numbers(undecided)}, since {images:,} val images are too few."
    if first[0].result.get("folded_fingerprint"):
        return [Advice(text=f"{text} That takes more images, or a wider sweep.margin.")]
    folds = [f"dataset.folds={_FOLDS}", f"dataset.fold={','.join(map(str, range(_FOLDS)))}", same_folder]
    folded = command.changed(folds, ["dataset.val_fraction"])
    return [Advice(text=f"{text} Cross-validation scores all of train, in new jobs:", command=folded)]


def _choice(comparison: Comparison, winner: tuple[str, ...]) -> list[Advice]:
    """The first run of each setting and fold is the one that a grid would have had."""
    found = [Advice(text="The winner's overrides:", command=shlex.join(winner))] if winner else []
    seed = comparison.runs[0].settings["seed"]
    firsts = [run for run in comparison.runs if run.settings["seed"] == seed]
    if grid := sum(map(_planned_images, firsts)):
        spent = sum(map(_images, firsts))
        seeds = sum(map(_images, comparison.runs)) - spent
        text = (
            f"Choosing the finalists took {spent:,} images, {spent / grid:.0%} of a one-seed grid's {grid:,}."
        )
        found.append(Advice(text=text + (f" New seeds took {seeds:,} more." if seeds else "")))
    return found


def _images(run: RunSummary, steps: int | None = None) -> int:
    """That it has trained on, or would in that many steps."""
    steps = run.result["steps"] if steps is None else steps
    return steps and round(steps / run.result["steps_per_epoch"] * run.result["image_counts"]["train"])


def _planned_images(run: RunSummary) -> int:
    if run.result["status"] == "finished" or not run.result.get("steps_per_epoch"):
        return _images(run)
    trainer = run.folder.read_config()["trainer"]
    steps = run.result.get("step_budget") or trainer["epochs"] * run.result["steps_per_epoch"]
    return _images(run, min(steps, trainer["max_steps"] or steps))


def _last_fit(comparison: Comparison, command: SweepCommand) -> Advice:
    """What val has decided in the winner's runs must now be said."""
    runs = comparison.rows[0].scored(comparison.figure)
    config = runs[0].folder.read_config()
    added = [*command.as_one_run, *(command.winner or ()), "dataset.train_on_val=true"]
    removed = [*command.swept_keys, "--multirun", "-m", "dataset.val_fraction", "dataset.split_seed"]
    removed += ["hydra/sweeper", "hydra/launcher", "hydra.sweeper.", "hydra.launcher.", "hydra.sweep."]
    if config["dataset"]["folds"]:
        added += ["dataset.folds=null", "dataset.fold=null"]
    if penalty := runs[0].result.get("probe_penalty"):
        added.append(f"adapt.penalty={penalty:.3g}")
    if config["choices"]["scheduler"] == "plateau":
        added += ["scheduler.monitor=train_loss", "++scheduler.mode=min"]
    best_epoch = round(statistics.fmean(run.result["best_epoch"] for run in runs))
    if stops_early := "early_stopping" in config["callbacks"]:
        added.append("~callbacks.early_stopping")
    if penalty and not best_epoch:  # No epoch has beaten the probe.
        added.insert(0, "adapt=probe")
        removed.append("adapt.")
    elif stops_early or best_epoch <= runs[0].result["steps"] / runs[0].result["steps_per_epoch"] / 2:
        added.append(f"trainer.epochs={max(best_epoch, 1)}")
        added += [
            f"trainer.{key}=null" for key in ("time_budget", "step_budget") if config["trainer"].get(key)
        ]
    return Advice(
        text="For the last fit, on train and val together:", command=command.changed(added, removed)
    )
