"""The processes that torchrun starts for one run. Alone, a process is a team of one."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import distributed, nn

from analognn.experiment.errors import ExperimentError, RunStopped
from analognn.experiment.loop import Tally

T = TypeVar("T")


@dataclass(frozen=True)
class Team:
    device: torch.device
    rank: int = 0
    size: int = 1

    def first(self, job: Callable[[], T]) -> T:
        """Run `job` in the first process only. All get its result, or its failure, so that none is left waiting."""
        if self.size == 1:
            return job()
        outcome: list[Any] = [None, None]
        if self.rank == 0:
            try:
                outcome[0] = job()
            except (ExperimentError, RunStopped, OSError) as error:
                outcome[1] = error
        distributed.broadcast_object_list(outcome)
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]

    def total(self, tally: Tally) -> Tally:
        if self.size == 1:
            return tally
        tallies = [Tally()] * self.size
        distributed.all_gather_object(tallies, tally)
        return sum(tallies, Tally())

    def all_finite(self, value: float) -> bool:
        if self.size > 1:
            total = torch.tensor(value, device=self.device)
            distributed.all_reduce(total)
            value = total.item()
        return math.isfinite(value)

    def share_state(self, net: nn.Module) -> None:
        """Give all the first process's running statistics, which are the ones that the checkpoint will hold."""
        if self.size > 1:
            state = self.first(lambda: {key: value.cpu() for key, value in net.state_dict().items()})
            if self.rank:
                net.load_state_dict(state)

    def wrap(self, net: nn.Module) -> nn.Module:
        return net if self.size == 1 else nn.parallel.DistributedDataParallel(net)


@contextmanager
def join(device_name: str) -> Iterator[Team]:
    size, rank = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
    if device_name == "auto":
        device_name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(device_name)
    if device.type == "cuda":
        index = int(os.environ.get("LOCAL_RANK", 0)) if size > 1 else device.index or 0
        if index >= torch.cuda.device_count():
            raise ExperimentError(
                f"There is no CUDA device {index}: torch finds {torch.cuda.device_count()}. "
                'Set training.device = "cpu", or start one process for each GPU.'
            )
        device = torch.device("cuda", index)
        torch.cuda.set_device(device)
    if size == 1:
        yield Team(device)
        return
    backend = "nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, os.environ.get("ANALOGNN_INIT_METHOD"), world_size=size, rank=rank)
    try:
        yield Team(device, rank, size)
    finally:
        distributed.destroy_process_group()
