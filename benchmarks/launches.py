"""Count the operations that one training step sends to a GPU. It needs Triton, and no GPU.

The step runs on meta tensors, which have shapes and no values, and takes the paths that CUDA tensors take. Each torch
operation that computes or copies something counts as one, and so does each launch of a fused kernel. The optimiser's
own operations are left out, and the work that follows its step is counted.
"""

import argparse
from collections import Counter
from unittest import mock

import torch
from tabulate import tabulate
from torch import nn
from workloads import workload

import analognn as ann
from analognn._torch_private import TransparentMode, without_function_modes
from analognn.kernels.backends.cuda import launch

CHIPS = {
    "`SignalChain()`": (ann.hardware.SignalChain(), torch.float32),
    "The same in bfloat16": (ann.hardware.SignalChain(), torch.bfloat16),
    "`SignalChain(autorange=True)`": (ann.hardware.SignalChain(autorange=True), torch.float32),
    "The same with gains in bfloat16": (ann.hardware.SignalChain(autorange=True), torch.bfloat16),
    "`Crossbar()`": (ann.hardware.Crossbar(), torch.float32),
}
# These only reserve memory, or look at it in another way, though torch does not mark them as views.
FREE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "unsafe_split"}


class Counting(TransparentMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        with without_function_modes():
            result = func(*args, **(kwargs or {}))
            name, values = func.overloadpacket.__name__, torch.utils._pytree.tree_leaves((args, result))
            if not func.is_view and name not in FREE and any(getattr(value, "is_meta", False) for value in values):
                self.counts[name] += 1
        return result


def count(name, chip=None, dtype=torch.float32):
    """By operation, for a step after the crossbar's warm-up."""
    model, x, labels = workload(name)
    net = model if chip is None else ann.convert(model, chip, x[:2])
    if isinstance(chip, ann.hardware.Crossbar):
        with ann.kernels.use_backend("torch"):
            ann.hardware.calibrate(net, [x[:2]])
            net(x[:2])  # a first call reads whether each layer has its range
    net, x, labels = net.to("meta", dtype), x.to("meta", dtype), labels.to("meta")
    for _ in range(2):  # the first step makes what is kept
        net.zero_grad()
        counting = Counting()
        launches = mock.patch.object(launch, "start", lambda *_, counts=counting.counts: counts.update(["fused"]))
        with ann.kernels.use_backend("triton"), launches, counting:
            nn.functional.cross_entropy(net(x), labels).backward()
            if chip is not None:
                ann.hardware.step(net)
    return counting.counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["mlp", "resnet18"])
    parser.add_argument("--details", action="store_true", help="Also print the count of each operation.")
    options = parser.parse_args()
    digital = {name: count(name).total() for name in options.models}
    rows = [["Digital", *digital.values()]]
    for label, (chip, dtype) in CHIPS.items():
        counts = {name: count(name, chip, dtype) for name in options.models}
        rows.append([label, *(f"{one.total()} ({one.total() / digital[name]:.2f})" for name, one in counts.items())])
        for name, one in counts.items() if options.details else ():
            print(f"{label}, {name}: {dict(one.most_common())}")
    print(tabulate(rows, ["", *options.models], tablefmt="github"))


if __name__ == "__main__":
    main()
