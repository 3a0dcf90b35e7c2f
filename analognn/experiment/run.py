"""One run from start to finish: its folder, its logs and its checkpoints."""

from __future__ import annotations

import itertools
import re
import shlex
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from analognn.experiment import checkpoint, config, distributed, storage
from analognn.experiment.config import Experiment
from analognn.experiment.data.load import load_data
from analognn.experiment.data.split import Data
from analognn.experiment.errors import ExperimentError, RunStopped
from analognn.experiment.outputs import over_chips, run_cost
from analognn.experiment.outputs.inspection import Inspector
from analognn.experiment.outputs.logs import open_writer
from analognn.experiment.recipe import choice
from analognn.experiment.trainer import Trainer


def run(
    experiment: Experiment,
    out: Path | None = None,
    *,
    resume: bool = False,
    say: Callable[[str], None] | None = None,
    loader: Callable[..., Data] = load_data,
) -> dict[str, Any]:
    """Train in the folder `out`, and return the metrics. Progress is shown only if there is a `say` for it."""
    with ExitStack() as stack:
        crew = stack.enter_context(distributed.join(experiment.training.device))
        verbose = say is not None and crew.rank == 0
        tell = say if say is not None and verbose else lambda _: None
        if crew.device.type == "cuda":  # cuDNN's fastest algorithms would make a resumed run differ
            stack.enter_context(torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False))

        folder = out or crew.first(lambda: _default_folder(experiment, resume))
        if finished := crew.first(lambda: _inspect(folder, experiment, resume)):
            if crew.first(lambda: config.resolve(saved_table(folder))).evaluation != experiment.evaluation:
                tell("A finished run is not tested again. For other chips or ages, use load_run and evaluate_chips.")
            tell(f"The run in {folder} has already finished.\n{_verdict(finished)}")
            return finished
        source = experiment.data
        trainer = Trainer(experiment, loader(source.name, source.dir, size=source.size, pixels=source.pixels), crew)
        if not crew.first(lambda: checkpoint.latest(folder)):
            trainer.load_start()
        folder = out or crew.first(lambda: _default_folder(experiment, resume, create=True))
        crew.first(lambda: stack.enter_context(storage.claim(folder)))
        try:
            if saved := crew.first(lambda: _begin(folder, experiment, resume)):
                trainer.resume(saved)
            crew.first(lambda: _note_versions(folder, trainer))
            tell(_heading(trainer, folder))
            if used := _recipe(experiment):
                tell(choice.in_words(used))
            metrics = _train(trainer, folder, tell, verbose)
        except OSError as error:
            where = error.filename or folder
            raise RunStopped(f"Cannot use {where}: {error.strerror or error}. {_kept(folder)}") from error
        except RunStopped as error:
            raise RunStopped(f"Epoch {len(trainer.history) + 1}: {error} {_kept(folder, resumable=False)}") from error
        except KeyboardInterrupt:
            raise KeyboardInterrupt(_kept(folder)) from None
        tell(_verdict(metrics))
        return metrics


def _train(trainer: Trainer, folder: Path, tell: Callable[[str], None], progress: bool) -> dict[str, Any]:
    crew, epochs = trainer.team, trainer.settings.epochs
    with ExitStack() as stack:
        logs: Inspector  # of the first process only

        def start() -> None:
            nonlocal logs
            logs = Inspector(trainer, folder, stack.enter_context(open_writer(folder, len(trainer.history) + 1)))

        def keep() -> None:
            # Logs first: a kill before the checkpoint repeats the epoch, and one after it leaves no gap in them.
            logs.epoch()
            trainer.checkpoint().save(folder)
            storage.write_json(folder / storage.METRICS, _metrics(trainer))

        def finish() -> None:
            logs.finish()
            storage.write_json(folder / storage.METRICS, metrics)
            if (folder / storage.CHECKPOINT).exists():
                (folder / storage.PREVIOUS).unlink(missing_ok=True)

        crew.first(start)
        while len(trainer.history) < epochs:
            row = trainer.epoch(progress=progress)
            crew.first(keep)
            stage = " (digital)" if row["epoch"] <= trainer.coach.recipe.digital_epochs else ""
            tell(
                f"epoch {row['epoch']}/{epochs}{stage}  loss {row['train_loss']:.4f}  "
                f"train {row['train_accuracy']:.2%}  test {row['test_accuracy']:.2%}  {row['seconds']:.1f} s"
            )
        last = trainer.history[-1]
        metrics: dict[str, Any] = {key: last[key] for key in ("test_accuracy", "test_loss", "test_images")}
        if (trainee := trainer.coach.trainee(epochs)) is not trainer.net:
            metrics["digital_accuracy"] = trainer.test(trainee).accuracy
        metrics["chips"] = over_chips.measure(trainer, progress=progress and sys.stderr.isatty())
        metrics["cost"] = run_cost.for_metrics(trainer.net, trainer.data.test)
        metrics |= _metrics(trainer, finished=True)
        crew.first(finish)
    return metrics


def _metrics(trainer: Trainer, *, finished: bool = False) -> dict[str, Any]:
    experiment = trainer.experiment
    return {
        "finished": finished,
        "data": trainer.data.name,
        "model": experiment.model.name,
        "hardware": experiment.hardware.name,
        "seed": experiment.seed,
        "epochs": len(trainer.history),
        "recipe": _recipe(experiment),
        "seconds": sum(row["seconds"] for row in trainer.history),
        "history": trainer.history,
    }


def _recipe(experiment: Experiment) -> dict[str, dict[str, Any]]:
    recipe = experiment.recipe()
    return choice.stated(recipe, experiment.choices(may_raise_rate=recipe.lr_factor != 1))


def to_resume(table: Mapping[str, Any], out: Path | None) -> Experiment:
    """A table that names no recipe goes on with the fixed one, if that is what its run began with."""
    asked, fixed = config.resolve(table), config.resolve_as_fixed(table)
    for experiment in asked, fixed:
        if _holds(out or _default_folder(experiment, resume=True), experiment):
            return experiment
    return asked


def _holds(folder: Path, experiment: Experiment) -> bool:
    return (folder / storage.EXPERIMENT).exists() and not _difference(config.resolve(saved_table(folder)), experiment)


def _default_folder(experiment: Experiment, resume: bool, *, create: bool = False) -> Path:
    """A new folder under `runs`, or to resume, the newest one there that holds this experiment."""
    names = (Path(experiment.data.name).name.split(".")[0], experiment.model.name, experiment.hardware.name)
    stem = re.sub(r"[^\w-]+", "_", "-".join(names))
    taken = {
        int(match[1] or 1): folder
        for folder in Path("runs").glob(f"{stem}*")
        if (match := re.fullmatch(rf"{stem}(?:-(\d+))?", folder.name))
    }
    for _, folder in sorted(taken.items(), reverse=True) if resume else ():
        if _holds(folder, experiment):
            return folder
    for number in itertools.count(max(taken, default=0) + 1):
        folder = Path("runs", stem if number == 1 else f"{stem}-{number}")
        try:
            if create:
                folder.mkdir(parents=True)
        except FileExistsError:  # another run started at the same moment
            continue
        break
    return folder


def _inspect(folder: Path, experiment: Experiment, resume: bool) -> dict[str, Any] | None:
    """Refuse a folder that this run would spoil. Returns the metrics if there is nothing left to do."""
    if not storage.holds_run(folder):
        return None
    finished = storage.finished_metrics(folder)
    if not resume:
        state, fix = ("a finished", "") if finished else ("an unfinished", ", or add --resume to continue it")
        raise ExperimentError(f"{folder} already holds {state} run. Give another --out{fix}.")
    if (folder / storage.EXPERIMENT).exists():
        _require_same(folder, config.resolve(saved_table(folder)), experiment)
    elif not checkpoint.latest(folder):
        raise ExperimentError(f"{folder} holds a {storage.METRICS}, but no run to resume. Give another --out.")
    return finished


def _begin(folder: Path, experiment: Experiment, resume: bool) -> checkpoint.Checkpoint | None:
    _inspect(folder, experiment, resume)  # again, now that nobody else can write here
    saved = checkpoint.load(path) if (path := checkpoint.latest(folder)) else None
    if saved is not None:
        _require_same(folder, config.resolve(saved.experiment), experiment)
    if not (folder / storage.EXPERIMENT).exists():
        import tomli_w

        storage.write(folder / storage.EXPERIMENT, tomli_w.dumps(experiment.table()).encode())
    return saved


def _note_versions(folder: Path, trainer: Trainer) -> None:
    """A resumed run gets another file, named for the first epoch that it covers."""
    device, done = trainer.team.device, len(trainer.history)
    versions = storage.versions() | {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "threads": torch.get_num_threads(),
        "processes": trainer.team.size,
    }
    storage.write_json(folder / (f"versions.from-epoch-{done + 1}.json" if done else storage.VERSIONS), versions)


def saved_table(folder: Path) -> dict[str, Any]:
    """The experiment that a folder's run began with. Empty if there is no run yet."""
    if (folder / storage.EXPERIMENT).exists():
        return config.anchor(config.read(folder / storage.EXPERIMENT), folder)
    path = checkpoint.latest(folder)
    return checkpoint.load(path).experiment if path else {}


def _difference(saved: Experiment, asked: Experiment) -> str | None:
    old, new = saved.identity(), asked.identity()
    key = next((key for key in old | new if old.get(key) != new.get(key)), None)
    return key and f"{key} = {old.get(key)!r}, not {new.get(key)!r}"


def _require_same(folder: Path, saved: Experiment, asked: Experiment) -> None:
    if difference := _difference(saved, asked):
        raise ExperimentError(
            f"The run in {folder} has {difference}. Resume it with its own settings, or give another --out."
        )


def _kept(folder: Path, *, resumable: bool = True) -> str:
    path = checkpoint.latest(folder)
    kept = f"The last good checkpoint is {path}." if path else "No epoch has been saved yet."
    if resumable and (folder / storage.EXPERIMENT).exists():
        return f"{kept} Continue with: analognn train --resume --out {shlex.quote(str(folder))}"
    return kept


def _heading(trainer: Trainer, folder: Path) -> str:
    data, experiment, done = trainer.data, trainer.experiment, len(trainer.history)
    return (
        f"{experiment.model.name} on {experiment.hardware.name} ({trainer.team.device}), {data.name}: "
        f"{len(data.train):,} + {len(data.test):,} images of {'x'.join(map(str, data.shape))}, "
        f"{len(data.classes)} classes\n{f'Resuming after epoch {done} in' if done else 'Writing to'} {folder}"
    )


def _verdict(metrics: dict[str, Any]) -> str:
    spread = f"{over_chips.table(metrics['chips'])}\n" if metrics.get("chips") else ""
    return f"{spread}Test accuracy: {metrics['test_accuracy']:.2%}"
