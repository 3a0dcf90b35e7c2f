"""What only a GPU can show: that its many threads agree, and that a CUDA graph draws fresh noise."""

from __future__ import annotations

from collections.abc import Callable

import torch

from analognn.hardware.statistics import moments
from analognn.kernels import Elementwise, Noise, normal


class RandomGain(Elementwise):
    """Its backward pass has to draw the same noise again."""

    def formula(self, x: torch.Tensor, noise: Noise) -> torch.Tensor:
        return x * (1 + 0.1 * noise.normal())


def _statistics(device: torch.device) -> str | None:
    x = 3 + normal((5_000_011,), 1, device=device)
    found = torch.stack([torch.stack(moments(x)) for _ in range(200)])
    if not torch.equal(found, found[:1].expand_as(found)):
        return "the same statistic came out differently"
    exact = torch.stack([x.double().mean(), x.double().std()])
    return None if torch.allclose(found[0].double(), exact, rtol=1e-4) else f"{found[0].tolist()} for {exact.tolist()}"


def _graph(device: torch.device) -> str | None:
    effect, x = RandomGain(), torch.ones(10_000, device=device, requires_grad=True)

    def step() -> tuple[torch.Tensor, torch.Tensor]:
        y = effect(x)
        return y.detach(), torch.autograd.grad(y.sum(), x)[0]

    with torch.cuda.device(device):
        side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(3):
                step()
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.graph(graph):
            y, grad = step()
        graph.replay()
        first = y.clone()
        graph.replay()
    if abs(float((y - first).std()) / (0.1 * 2**0.5) - 1) > 0.1:
        return "two replays did not draw independent noise"
    return None if torch.allclose(y, grad) else "the backward pass drew other noise than the forward pass"


# Each gives what went wrong, or None.
GPU_CHECKS: dict[str, Callable[[torch.device], str | None]] = {
    "Statistics of a large tensor": _statistics,
    "Noise in a CUDA graph": _graph,
}
