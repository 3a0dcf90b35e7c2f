"""The command's report."""

from __future__ import annotations

import platform
import statistics
import time
import warnings
from collections.abc import Callable

import torch
from torch import nn

from analognn import hardware
from analognn.check.cases import CHIPS, EFFECTS
from analognn.check.compare import DTYPES, Verdict, compare
from analognn.check.on_gpu import GPU_CHECKS
from analognn.experiment import build_model, storage
from analognn.experiment.errors import ExperimentError, RunStopped
from analognn.graph import convert
from analognn.kernels.context import backend_for

_ROUNDS, _STEPS = 9, 10


def check(device_name: str | None, say: Callable[[str], None]) -> None:
    """Raises `RunStopped` if anything differs from the reference."""
    device, start = _device(device_name), time.monotonic()
    say(", ".join(f"{name} {version}" for name, version in storage.versions().items()))
    say(f"Device: {_describe(device)}. Back end: {_backend(device)}.")
    say("\nForward and backward, against plain torch operations on the CPU:")
    width, failures = max(map(len, EFFECTS | CHIPS | GPU_CHECKS)) + 2, []
    names = [str(dtype).removeprefix("torch.") for dtype in DTYPES]
    say((" " * width + "".join(f"{name:10}" for name in names)).rstrip())
    for case_name, case in (EFFECTS | CHIPS).items():
        verdicts = [compare(case, device, dtype, case_name in CHIPS) for dtype in DTYPES]
        say((f"{case_name:{width}}" + "".join(f"{verdict!s:10}" for verdict in verdicts)).rstrip())
        failures += [f"{case_name} in {n}: {v.failure}" for n, v in zip(names, verdicts, strict=True) if v.failure]
    for name, attempt in GPU_CHECKS.items() if device.type == "cuda" else ():
        try:
            verdict = Verdict(attempt(device))
        except Exception as error:
            verdict = Verdict(f"{type(error).__name__}: {error}")
        say(f"{name:{width}}{verdict}")
        failures += [f"{name}: {verdict.failure}"] if verdict.failure else []
    if failures:
        say("\n" + "\n".join(failures))
        raise RunStopped(
            f"{len(failures)} checks failed, so do not trust this machine's results. "
            "ANALOGNN_BACKEND=torch does without the fused kernels: run the check again with that set."
        )
    say("\nA training step of mlp on 128 images:")
    for line in _timings(device):
        say(line)
    say(f"\nAll checks passed, in {time.monotonic() - start:.0f} s.")


def _device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.ones(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:  # a build without CUDA asserts
        reason = str(error).strip().splitlines()[0][:200].rstrip(".")
        raise ExperimentError(f'--device "{name}" cannot be used ({reason}). Give one such as cpu or cuda:0.') from None
    return device


def _describe(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device}, {torch.cuda.get_device_name(device)}, CUDA {torch.version.cuda}"
    return f"cpu, {platform.machine()}, threads: {torch.get_num_threads()}" if device.type == "cpu" else str(device)


def _backend(device: torch.device) -> str:
    try:
        name = backend_for(device)
    except ValueError as error:
        raise ExperimentError(str(error)) from None
    return "torch, which fuses nothing" if name == "torch" else name


def _timings(device: torch.device) -> list[str]:
    """The contenders take turns, and each round is compared with its own digital step."""
    chips = {"digital": None, "SignalChain()": hardware.SignalChain(), "Crossbar()": hardware.Crossbar()}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # about untrained weights
        steps = {name: _training(chip, device) for name, chip in chips.items()}
        rounds = [{name: seconds() for name, seconds in steps.items()} for _ in range(_ROUNDS + 1)][1:]
    return [
        f"{name:16}{1000 * statistics.median(one[name] for one in rounds):6.2f} ms"
        f"{statistics.median(one[name] / one['digital'] for one in rounds):7.1f} times digital"
        for name in chips
    ]


def _training(chip: hardware.Description | None, device: torch.device) -> Callable[[], float]:
    net = build_model("mlp", (1, 28, 28)).to(device)
    x, labels = torch.rand(128, 1, 28, 28, device=device), torch.randint(10, (_STEPS, 128), device=device)
    if chip is not None:
        hardware.calibrate(net := convert(net, chip, x), [x])  # type: ignore[arg-type]
    optimizer = torch.optim.SGD(net.parameters(), 0.01)

    def seconds() -> float:
        start = time.perf_counter()
        for batch in labels:
            optimizer.zero_grad()
            (loss := nn.functional.cross_entropy(net(x), batch)).backward()
            optimizer.step()
        loss.item()  # waits for the device
        return (time.perf_counter() - start) / _STEPS

    return seconds
