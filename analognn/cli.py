"""The `analognn` command. Each subcommand imports what it needs, so that help and bad flags do not wait for torch."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, NoReturn

import typer
from typer import Argument, Option

from analognn import __version__
from analognn._wording import suggest
from analognn.experiment.errors import ExperimentError, RunStopped
from analognn.experiment.names import DATA_SETS, HARDWARE, MODELS

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
DataDir = Annotated[str | None, Option(metavar="DIR", help="Where the data is, or is downloaded to. Default: ./data.")]


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0, 1 for a run that could not go on, 2 for bad input, 130 after Ctrl-C."""
    try:
        app(args=argv, prog_name="analognn")
    except SystemExit as stop:
        if not isinstance(stop.code, int):
            raise
        return stop.code
    return 0


@contextmanager
def _plain_errors(after_interrupt: str = "") -> Iterator[None]:
    """Anything else is a bug, and keeps its traceback."""

    def leave(message: str, status: int) -> NoReturn:
        print(message.strip(), file=sys.stderr)
        raise typer.Exit(status)

    try:
        yield
    except ExperimentError as error:
        leave(f"Error: {error}", 2)
    except (PermissionError, FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
        leave(f"Error: {error.filename}: {error.strerror}." if error.filename else f"Error: {error}", 2)
    except (RunStopped, OSError) as error:
        leave(f"Error: {error}", 1)
    except KeyboardInterrupt as interrupt:
        leave(f"Interrupted. {str(interrupt) or after_interrupt}", 130)


def _say(line: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(line.encode(encoding, "replace").decode(encoding), flush=True)


def _print_version(asked: bool) -> None:
    if asked:
        _say(f"analognn {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    """Train neural networks for noisy, coarse, drifting analog hardware."""


@app.command()
def train(
    file: Annotated[
        Path | None, Argument(metavar="EXPERIMENT.toml", help="A file of settings. Flags override it.")
    ] = None,
    data: Annotated[
        str | None, Option(metavar="NAME", help=f"{', '.join(DATA_SETS)}, or a folder of images. Default: digits.")
    ] = None,
    data_dir: DataDir = None,
    model: Annotated[
        str | None, Option(metavar="NAME", help=f"{', '.join(MODELS)}, or module:callable. Default: mlp.")
    ] = None,
    hardware: Annotated[
        str | None, Option(metavar="NAME", help=f"{', '.join(HARDWARE)}. Default: signal-chain.")
    ] = None,
    epochs: Annotated[
        int | None,
        Option(metavar="N", min=1, help="Passes over the training images. Default: 10, and 30 for the digits."),
    ] = None,
    seed: Annotated[
        int | None,
        Option(metavar="N", min=0, help="Picks the weights, the batches, the noise and the chip. Default: 0."),
    ] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="The run's folder. Default: a new one in ./runs.")] = None,
    resume: Annotated[bool, Option("--resume", help="Continue from the last checkpoint, if there is one.")] = False,
    start_from: Annotated[
        str | None, Option(metavar="PATH", help="Digital weights to start from: a run's folder or a state dict.")
    ] = None,
) -> None:
    """Train a classifier on simulated hardware, and print its test accuracy."""
    with _plain_errors():
        if hardware is not None and hardware not in HARDWARE:
            raise ExperimentError(f'--hardware "{hardware}" is unknown. {suggest(hardware, HARDWARE)}')
        if model is not None and model not in MODELS and ":" not in model:
            raise ExperimentError(
                f'--model "{model}" is unknown. {suggest(model, MODELS)} Your own is module:callable.'
            )
        from analognn.experiment import config

        flags = {
            "data.name": data,
            "data.dir": data_dir,
            "model.name": model,
            "hardware.name": hardware,
            "training.epochs": epochs,
            "training.start_from": start_from,
            "seed": seed,
        }
        table = {} if file is None else config.anchor(config.read(file), file.parent)
        if file is None and resume and out is not None:
            from analognn.experiment.run import saved_table

            table = saved_table(out)
        table, dropped = config.override(table, {key: value for key, value in flags.items() if value is not None})
        experiment = config.resolve(table)
        if dropped:
            _say(f"Not used, because they do not apply to {hardware}: {', '.join(dropped)}.")
        from analognn.experiment.run import run, to_resume

        run(to_resume(table, out) if resume else experiment, out, resume=resume, say=_say)


@app.command()
def sweep(
    file: Annotated[Path, Argument(metavar="SWEEP.toml", help="An experiment with a [grid] table and seeds.")],
    out: Annotated[Path, Option(metavar="DIR", help="The sweep's folder. Finished trials in it are skipped.")],
    data_dir: DataDir = None,
    jobs: Annotated[
        int | None, Option(metavar="N", min=1, help="Trials at once. Default: one for each core, or each GPU.")
    ] = None,
    threads: Annotated[
        int | None, Option(metavar="N", min=1, help="For each trial. Default: its share of the cores; on Dask, 1.")
    ] = None,
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Run on this Dask cluster.")] = None,
) -> None:
    """Run a grid of experiments, and write results.csv and heat maps."""
    with _plain_errors("Finished trials and epochs are kept. Run the same command again to go on."):
        if scheduler and jobs:
            raise ExperimentError(f"--jobs {jobs} is for local processes. With --scheduler, size the cluster instead.")
        from analognn.experiment.sweep import grid

        trials = grid.read(file, data_dir)
        from analognn.experiment.sweep.runner import sweep as run_sweep

        outcomes = run_sweep(trials, out, jobs=jobs, threads=threads, scheduler=scheduler, say=_say)
        _say(f"Results: {out / 'results.csv'} and {out / 'heatmap.png'}")
        if failed := sum(outcome.status == "failed" for outcome in outcomes):
            raise RunStopped(f"{failed} of {len(outcomes)} trials failed. results.csv gives the reasons.")


@app.command()
def report(
    folder: Annotated[Path, Argument(metavar="RUN_DIR", help="The folder that `analognn train` wrote.")],
    out: Annotated[
        Path | None, Option(metavar="FILE", help="The page. Default: report.html in the run's folder.")
    ] = None,
) -> None:
    """Write one web page for a run: curves, cost, layer table, sensitivity and both graphs."""
    with _plain_errors():
        from analognn.experiment.outputs.report import write_report

        _say(f"Report: {write_report(folder, out, say=_say)}")


@app.command()
def cost(
    folder: Annotated[Path, Argument(metavar="RUN_DIR", help="The folder that `analognn train` wrote.")],
    technology: Annotated[
        str | None, Option(metavar="NAME", help="default, hermes, neurram, or a TOML file of settings.")
    ] = None,
    data_dir: Annotated[str | None, Option(metavar="DIR", help="Where the data is. Default: as in the run.")] = None,
    trust_model: Annotated[
        bool, Option("--trust-model", help="Allow loading a run whose model is a module:callable.")
    ] = False,
) -> None:
    """Print the energy, latency and area of a run's network, for one image."""
    with _plain_errors():
        from analognn.experiment.outputs.run_cost import of_run

        _say(str(of_run(folder, technology, data_dir, trust_model)))


@app.command()
def check(
    device: Annotated[str | None, Option(metavar="NAME", help="Such as cuda:1. Default: cuda, or else cpu.")] = None,
) -> None:
    """Compare every effect and chip on this machine with the reference, and time a training step."""
    with _plain_errors():
        from analognn.check.run import check as run_check

        run_check(device, _say)


@app.command()
def serve(
    target: Annotated[str, Argument(metavar="MODULE:CALLABLE", help="The function that drives the device.")],
    name: Annotated[str, Option("--name", metavar="NAME", help="What a RemoteLayer calls this device.")],
    listen: Annotated[str, Option(metavar="ENDPOINT", help="A Zenoh endpoint.")] = "tcp/127.0.0.1:7447",
    config: Annotated[Path | None, Option(metavar="ZENOH.json5", help="Zenoh settings, such as TLS.")] = None,
    max_bytes: Annotated[int, Option(metavar="N", min=1, help="The largest message.")] = 2**28,
    public: Annotated[bool, Option("--public", help="Allow an address other than loopback.")] = False,
) -> None:
    """Offer a device to a RemoteLayer in another process."""
    with _plain_errors():
        from analognn.experiment.plugins import import_callable

        device = import_callable(target)
        try:
            from analognn.remote import serve_forever

            serve_forever(device, name, listen=listen, config=config, max_bytes=max_bytes, public=public)
        except (ValueError, ImportError) as error:
            raise ExperimentError(str(error)) from error
