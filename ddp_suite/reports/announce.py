"""Telling the user how a run or a sweep ended."""

import shlex

from ddp_suite.reports.scores import describe, describe_score, headline_metrics, remark_on_chance
from ddp_suite.runs import outputs
from ddp_suite.runs.config import Config
from ddp_suite.runs.folder import RunFolder
from ddp_suite.runs.logs import log
from ddp_suite.runs.records import Result
from ddp_suite.runs.sweep import SweepCommand, SweepFolder


def announce(folder: RunFolder, result: Result, was_done: bool = False) -> None:
    config = folder.read_config()
    if was_done:
        log.info("This run has already finished.%s", _how_to_train_further(config["trainer"], result))
    if result["status"] == "finished":
        log.info("%s", _describe_end(result))
        own_metrics = config["task"].get("metrics") or ()
        for split, score in (("Val", result["val"]), ("Test", result["test"])):
            if score:
                names = dict.fromkeys([*headline_metrics(result), "top5_accuracy", *own_metrics])
                log.info("%s: %s", split, describe_score(score, names))
        if remark := remark_on_chance(result):
            log.warning("This run %s", remark)
    elif result["status"] == "paused":
        scores = list(result["pauses"].values())[-1]
        latest, averaged = (
            describe(score, headline_metrics(result)) for score in (scores["latest"], scores["averaged"])
        )
        log.info(
            "Paused after %d steps. Val: %s; with averaged weights, %s.", result["steps"], latest, averaged
        )
    elif result["status"] == "interrupted":
        command = f"ddp-suite train {shlex.quote(f'resume={folder.path}')}"
        log.info(
            "%s To go on: %s",
            result["error"],
            "resume=True" if config.get("from_code") else command,
        )
    else:
        log.error("The run %s: %s", result["status"], result["error"])
    log.info("Folder: %s", shlex.quote(str(folder.path)))


def _how_to_train_further(trainer: Config, result: Result) -> str:
    if not result["steps"] or result["stopped_early"]:
        return ""
    if result["steps"] == trainer["max_steps"]:
        return " To train it further, add trainer.max_steps=null."
    if trainer.get("time_budget"):
        return " To train it further, add trainer.time_budget=null and trainer.step_budget=N."
    return f" To train it further, raise trainer.{'step_budget' if trainer.get('step_budget') else 'epochs'}."


def _describe_end(result: Result) -> str:
    if not result["steps"]:
        return "Finished."
    best = f"from epoch {result['best_epoch']}" if result["best_epoch"] else "the probe's"
    return f"Finished after {result['steps']} steps. The best weights are {best}."


def announce_sweep(command: SweepCommand, runs: list[RunFolder], status: str, draws: bool) -> None:
    sweep = SweepFolder(command.folder)
    path = str(sweep.path)
    with outputs.of_report(sweep.report_file).writing():
        sweep.report_file.unlink(missing_ok=True)  # It is of an earlier command's jobs.
    if runs:
        # These need SciPy and torch, which a sweep's start does not.
        from ddp_suite.reports.advice import advise
        from ddp_suite.reports.comparison import Comparison
        from ddp_suite.reports.conclusion import answer, format_comparison
        from ddp_suite.reports.tables import write_summary

        comparison = Comparison(runs)
        with sweep.summary.writing():
            write_summary(comparison, sweep.summary_file)
        advice = [] if status == "interrupted" else advise(comparison, command)
        sweep.update(verdict=answer(comparison), advice=advice)
        log.info("\n%s", format_comparison(comparison, advice))
        log.info("\nSummary: %s", shlex.quote(str(sweep.summary_file)))
        if draws and status != "interrupted":  # An interrupted job has no time to spare.
            from ddp_suite.reports.page import write_report

            write_report(comparison, sweep.report_file, advice)
            log.info("Report: %s", shlex.quote(str(sweep.report_file)))
        else:
            log.info("Charts: ddp-suite report %s", shlex.quote(path))
    if status == "interrupted":
        log.info("To go on, repeat the command with %s", shlex.quote(f"hydra.sweep.dir={path}"))
