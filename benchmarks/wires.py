"""What exact wires cost: programming a 512 x 512 pair, evaluating, and a training step of `mlp`.

Programming is compared with the same method of merging blocks in plain NumPy, on one array of the pair at a time.
"""

import argparse
import statistics
from functools import partial

import numpy as np
import torch
from timing import interleave, memory_status, ratio
from torch import nn
from workloads import training_step, workload

import analognn as ann
from analognn.hardware import Crossbar, Wires


def merged(g, ohms=0.35):
    """The matrix of a square array in siemens, whose side is a power of two. Ports are left, right, top, bottom."""
    y = np.zeros((*g.shape, 4, 4))
    for a, b, link in (0, 1, 1 / ohms), (2, 3, 1 / ohms), (1, 3, g):
        y[..., a, a] += link
        y[..., b, b] += link
        y[..., a, b] = y[..., b, a] = -link
    high = wide = 1
    while y.shape[:2] != (1, 1):
        sideways, sizes = wide == high, np.array([high, high, wide, wide])
        halves = (y[:, 0::2], y[:, 1::2]) if sideways else (y[0::2], y[1::2])
        high, wide = (high, 2 * wide) if sideways else (2 * high, wide)
        kept, shared = 2 * high + 2 * wide, sizes[0 if sideways else 2]
        left, right, top, bottom, seam = np.split(np.arange(kept + shared), np.cumsum([high, high, wide, wide]))
        if sideways:
            (top_1, top_2), (bottom_1, bottom_2) = np.split(top, 2), np.split(bottom, 2)
            places = np.r_[left, seam, top_1, bottom_1], np.r_[seam, right, top_2, bottom_2]
        else:
            (left_1, left_2), (right_1, right_2) = np.split(left, 2), np.split(right, 2)
            places = np.r_[left_1, right_1, top, seam], np.r_[left_2, right_2, seam, bottom]
        y = np.zeros((*halves[0].shape[:2], kept + shared, kept + shared))
        for half, place in zip(halves, places, strict=True):
            y[..., place[:, None], place] += half
        y = eliminated(y, np.arange(kept), seam)
    left, right, top, bottom = np.split(np.arange(4 * high), 4)
    return -eliminated(y[0, 0], np.r_[left, top], np.r_[right, bottom])[:high, high:]


def eliminated(y, kept, gone):
    coupling = y[..., kept[:, None], gone]
    return y[..., kept[:, None], kept] - coupling @ np.linalg.solve(
        y[..., gone[:, None], gone], coupling.swapaxes(-1, -2)
    )


def calibrated(chip, model, x):
    ann.hardware.calibrate(net := ann.convert(model, chip, x), [x[:16]])
    return net, torch.optim.SGD(net.parameters(), lr=0.01)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args(argv)
    torch.manual_seed(0)
    layer, x = nn.Linear(options.size, options.size, bias=False), torch.randn(128, options.size)
    nn.init.trunc_normal_(layer.weight, std=0.4, a=-1, b=1)
    net = ann.convert(layer, Crossbar(wires=Wires()), x).eval()

    def program():
        ann.hardware.program(net, seed=1)
        net(x[:1])

    program()
    print(f"Peak memory of the process after programming: {memory_status('VmHWM') / 2**30:.2f} GiB")
    pair = ann.hardware.read_conductances(net)["(model)"][0]["present"].double()
    difference = np.abs(merged(1e-6 * pair[0].numpy()) * 1e6 - Wires().transfer(pair[0]).numpy()).max()
    times = interleave({"ours": program, "plain": lambda: [merged(1e-6 * g.numpy()) for g in pair]}, options.rounds)
    seconds = {name: statistics.median(values) for name, values in times.items()}
    print(f"Programming: {seconds['ours']:.2f} s, NumPy {seconds['plain']:.2f} s, ratio {ratio(*times.values())}")
    print(f"The two matrices differ by at most {difference:.1e} µS")

    chips = {"wires": Crossbar(wires=Wires()), "default": Crossbar(), "no IR drop": Crossbar(ir_drop=0)}
    build, calls = {name: partial(calibrated, chip) for name, chip in chips.items()}, {}
    for name in chips:
        model, x, _ = workload("mlp")
        calls[name] = torch.no_grad()(partial(build[name](model, x)[0].eval(), x))
    steps = {name: training_step(build[name], *workload("mlp"), check=True) for name in chips}
    for label, contenders in ("Evaluation", calls), ("Training step", steps):
        times = interleave(contenders, 8 * options.rounds)
        against = ", ".join(f"{ratio(times['wires'], times[name])} times {name}" for name in list(chips)[1:])
        print(f"{label} of mlp: {1000 * statistics.median(times['wires']):.1f} ms, {against}")


if __name__ == "__main__":
    main()
