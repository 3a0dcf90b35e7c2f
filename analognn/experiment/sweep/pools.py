"""Where a sweep's trials run: in local processes, or on a Dask cluster. Both yield each job's index and reply."""

from __future__ import annotations

import getpass
import itertools
import math
import os
import queue
import tempfile
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import torch
from filelock import FileLock, Timeout

from analognn.experiment.errors import ExperimentError, RunStopped
from analognn.experiment.sweep.worker import Worker

Replies = Generator[tuple[int, dict[str, Any]], None, None]
CONNECT_SECONDS = 10
_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def usable_cores() -> int:
    """torch's count honours OMP_NUM_THREADS, but not a container's quota."""
    cores = torch.get_num_threads()
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):
        quota, period = map(int, _CPU_QUOTA.read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


def share(cores: int, gpus: int, trials: int, jobs: int | None, threads: int | None) -> tuple[int, int]:
    """Processes, and threads for each. Unless both are given, they multiply to at most the cores."""
    jobs = min(trials, jobs or max(1, min(gpus or cores, cores // (threads or 1))))
    return jobs, threads or max(1, cores // jobs)


def _gpus_for(work: Sequence[dict[str, Any]]) -> list[str]:
    """The GPUs that this process sees, as CUDA_VISIBLE_DEVICES names them, if a trial leaves the choice open."""
    wants_gpu = any(job["experiment"]["training"]["device"] in ("auto", "cuda") for job in work)
    count = torch.cuda.device_count() if wants_gpu else 0
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:count] if visible else [str(index) for index in range(count)]


def local(work: Sequence[dict[str, Any]], jobs: int | None, threads: int | None, say: Callable[[str], None]) -> Replies:
    count = len(gpus := _gpus_for(work))
    jobs, threads = share(usable_cores(), count, len(work), jobs, threads)
    say(f"Processes: {jobs}. Threads in each: {threads}.")
    workers = [Worker(threads, {"CUDA_VISIBLE_DEVICES": gpus[i % count]} if gpus else {}) for i in range(jobs)]
    idle: queue.Queue[Worker] = queue.Queue()
    for worker in workers:
        idle.put(worker)

    def attempt(job: dict[str, Any]) -> dict[str, Any]:
        worker = idle.get()
        try:
            return worker.run(job)
        finally:
            idle.put(worker)

    with ThreadPoolExecutor(jobs) as pool:
        try:
            futures = {pool.submit(attempt, job): index for index, job in enumerate(work)}
            for future in as_completed(futures):
                yield futures[future], future.result()
        finally:
            for worker in workers:
                worker.close()


def run_once(job: dict[str, Any], threads: int) -> dict[str, Any]:
    """What a Dask worker calls. The trial gets a GPU with the fewest others, also those of other workers here.

    Each GPU has numbered places, which are lock files. The system frees those of a process that dies.
    """
    gpus = _gpus_for([job])
    for place, gpu in ((place, gpu) for place in itertools.count() for gpu in gpus) if gpus else ():
        name = f"analognn-{getpass.getuser()}-gpu-{quote(gpu.strip(), safe='')}-{place}.lock"
        try:
            claimed = FileLock(Path(tempfile.gettempdir(), name)).acquire(blocking=False)
        except Timeout:
            continue
        with claimed, closing(Worker(threads, {"CUDA_VISIBLE_DEVICES": gpu})) as worker:
            return worker.run(job)
    with closing(Worker(threads)) as worker:
        return worker.run(job)


def cluster(work: Sequence[dict[str, Any]], address: str, threads: int | None, say: Callable[[str], None]) -> Replies:
    """Dask hands a lost worker's trial to another, where it resumes from its checkpoint."""
    try:
        import distributed
    except ImportError as error:
        raise ExperimentError(
            '--scheduler needs Dask. In the folder of analognn, run: pip install ".[dask]"'
        ) from error
    try:
        client = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ExperimentError(
            f"No Dask scheduler answers at {address} ({error}). Start one, and give its address as tcp://HOST:PORT."
        ) from error
    with client:
        workers = len(client.nthreads())
        say(f"Dask workers: {workers}." if workers else "The cluster has no workers yet. Waiting for some.")
        futures = {
            client.submit(run_once, job, threads or 1, pure=False, priority=-index): index
            for index, job in enumerate(work)
        }
        for future in distributed.as_completed(futures, loop=client.loop):
            if future.cancelled():
                raise RunStopped(f"The scheduler at {address} was lost. Run the same command again to go on.")
            fault = future.exception()
            yield futures[future], {"error": f"{type(fault).__name__}: {fault}"} if fault else future.result()
