"""A sweep from start to finish: run the trials that are left, and gather all results."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

from analognn.experiment import storage
from analognn.experiment.errors import ExperimentError
from analognn.experiment.sweep import pools, results
from analognn.experiment.sweep.grid import Grid
from analognn.experiment.sweep.results import Outcome

_ERROR = "error.txt"


def sweep(
    grid: Grid,
    out: Path,
    *,
    jobs: int | None = None,
    threads: int | None = None,
    scheduler: str | None = None,
    say: Callable[[str], None] = print,
) -> list[Outcome]:
    """Finished trials are skipped, interrupted ones resume, and failed ones are tried again."""
    if storage.holds_run(out):
        raise ExperimentError(f"{out} holds a single run. Give the sweep another --out.")
    with storage.claim(out):
        known = {folder.name.rpartition("_")[2]: folder for folder in (out / "trials").glob("*_*")}
        if (begun := grid.as_begun(known)) is not grid:
            grid = begun
            say('This sweep began with the fixed recipe, and goes on with it. To change, set training.recipe = "auto".')
        outcomes = [
            Outcome(trial, known.get(trial.digest, out / "trials" / trial.folder_name)) for trial in grid.trials
        ]
        for outcome in outcomes:
            outcome.metrics = storage.finished_metrics(outcome.folder)
        left = [outcome for outcome in outcomes if outcome.metrics is None]
        files = results.ResultFiles(out, say)
        done = len(outcomes) - len(left)
        say(f"Trials: {len(outcomes)}. Already finished: {done}.")
        results.write_table(grid, outcomes, files)
        if left:
            work = [_job(outcome) for outcome in left]
            replies = (
                pools.cluster(work, scheduler, threads, say) if scheduler else pools.local(work, jobs, threads, say)
            )
            with closing(replies):
                for count, (index, reply) in enumerate(replies, done + 1):
                    outcome = left[index]
                    _note(outcome, reply)
                    results.write_table(grid, outcomes, files)
                    verdict = (
                        f"{outcome.metrics['test_accuracy']:.2%}" if outcome.metrics else f"failed: {outcome.error}"
                    )
                    say(f"[{count}/{len(outcomes)}] {outcome.trial.label}  {verdict}")
        say(results.write_summaries(grid, outcomes, files))
    return outcomes


def _job(outcome: Outcome) -> dict[str, Any]:
    table = outcome.trial.experiment.model_dump(mode="json", exclude_none=True)
    return {"experiment": table, "folder": str(outcome.folder.resolve()), "cwd": str(Path.cwd())}


def _note(outcome: Outcome, reply: dict[str, Any]) -> None:
    outcome.metrics, outcome.error = reply.get("metrics"), reply.get("error")
    outcome.folder.mkdir(parents=True, exist_ok=True)
    if outcome.metrics is None:
        storage.write(outcome.folder / _ERROR, reply.get("traceback", f"{outcome.error}\n").encode(errors="replace"))
        return
    (outcome.folder / _ERROR).unlink(missing_ok=True)
    if storage.finished_metrics(outcome.folder) is None:  # the worker has another disk
        storage.write_json(outcome.folder / storage.METRICS, outcome.metrics)
