"""A child process that runs trials, one after another.

A trial never runs in the sweep's own process or in a Dask worker's: it could take that down with it, and two trials in
one process would share torch's generator. Jobs and replies are lines of JSON. The child ends as soon as its input
closes, so it does not outlive a parent that was killed.
"""

from __future__ import annotations

import functools
import json
import os
import queue
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from analognn.experiment.errors import ExperimentError, ModelError, RunStopped

_THREAD_LIMITS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS")


class Worker:
    """The parent's handle. It starts the child when first needed, and again after a crash."""

    def __init__(self, threads: int, environment: Mapping[str, str] | None = None) -> None:
        self.environment = {**os.environ, **dict.fromkeys(_THREAD_LIMITS, str(threads)), **(environment or {})}
        self.environment |= {"WORLD_SIZE": "1", "RANK": "0"}  # a scheduler's own would make the trial wait for a team
        self.process: subprocess.Popen[str] | None = None
        self.closed = False
        self.lock = threading.Lock()

    def run(self, job: Mapping[str, Any]) -> dict[str, Any]:
        """Returns `{"metrics": ...}` or `{"error": ...}`."""
        with self.lock:
            if self.closed:
                return {"error": "The sweep was stopped."}
            if self.process is None:
                self.process = subprocess.Popen(
                    [sys.executable, "-m", __name__],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                    env=self.environment,
                    start_new_session=True,  # Ctrl-C is for the parent alone
                )
            process = self.process
        assert process.stdin is not None and process.stdout is not None
        with suppress(OSError, ValueError):
            print(json.dumps(job), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())
        self._reap()
        status = process.returncode
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        return {"error": f"The trial's process {how}. It may have run out of memory."}

    def close(self) -> None:
        self.closed = True
        self._reap()

    def _reap(self) -> None:
        with self.lock:
            if self.process is not None:
                with suppress(OSError), self.process:
                    self.process.kill()
                self.process = None


def _serve() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # a model that prints must not write into the replies
    jobs: queue.Queue[str] = queue.Queue()
    # Not sys.stdin: a thread that holds its lock makes the interpreter abort when a trial calls sys.exit.
    requests = os.fdopen(os.dup(0))
    # On Windows, a library that is being loaded asks about standard input, and hangs while a thread is reading that.
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    from analognn.experiment.data.load import load_data

    def listen() -> None:
        for line in requests:
            jobs.put(line)
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    loader = functools.lru_cache(maxsize=1)(load_data)
    while True:
        print(json.dumps(_attempt(json.loads(jobs.get()), loader)), file=replies, flush=True)


def _attempt(job: Mapping[str, Any], loader: Callable[..., Any]) -> dict[str, Any]:
    from analognn.experiment import config, run

    folder = Path(job["folder"])
    with suppress(OSError):  # for ./data and the user's modules. A machine of a cluster may lack the folder
        os.chdir(job["cwd"])
    try:
        return {"metrics": run.run(config.resolve(job["experiment"]), folder, resume=True, loader=loader)}
    except ModelError as error:
        return _unforeseen(error.__cause__, error.advice)
    except (ExperimentError, RunStopped) as error:
        return {"error": str(error)}
    except Exception as error:
        return _unforeseen(error)


def _unforeseen(error: BaseException | None, advice: str = "") -> dict[str, Any]:
    """The traceback goes to a file in the trial's folder."""
    return {"error": f"{type(error).__name__}: {error}{advice and f'. {advice}'}", "traceback": traceback.format_exc()}


if __name__ == "__main__":
    _serve()
