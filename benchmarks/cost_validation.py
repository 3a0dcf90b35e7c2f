"""Set the efficiency and the time that `cost` gives for one core beside those of two measured chips.

python benchmarks/cost_validation.py

HERMES: Le Gallo et al., Nature Electronics 6, 680 (2023). Its efficiencies are from the abstract. Its times, and the
make-up of its core, were seen only second-hand.
NeuRRAM: Wan et al., Nature 608, 504 (2022), as CiMLoop's tests read them from the paper's figures. A core's time is
the operations of all 48 cores over the chip's throughput.

The weights and the inputs are our assumptions, and are given in `hermes` and `neurram` below.
"""

import torch
from tabulate import tabulate
from torch import nn

import analognn as ann
from analognn.hardware import Crossbar, MeasuredDevice, Technology

VECTORS = 64
# By read phases, and by bits in and out: TOPS/W and ns.
HERMES = {1: (9.76, 133), 4: (2.48, 520)}
NEURRAM = {
    (1, 3): (43.08, 1482),
    (2, 4): (40.33, 1754),
    (3, 5): (23.09, 2699),
    (4, 6): (15.95, 4229),
    (5, 7): (11.33, 6966),
    (6, 8): (9.12, 12062),
}


def signs(*shape):
    return 2.0 * torch.randint(2, shape) - 1


def core(chip, weight, x):
    """One layer that fills one core, with an input range of 1."""
    model = nn.Sequential(nn.Linear(*reversed(weight.shape), bias=False))
    model[0].weight.data = weight
    net = ann.convert(model, chip, x)
    ann.hardware.write_ranges(net, {"0": 1.0})
    return net, x


def hermes():
    """Weights of 10 µS on average, and inputs that are spread evenly over the range."""
    weight = 0.8 * torch.rand(256, 256) * signs(256, 256)
    weight[:, 0] = 1
    return core(Crossbar.hermes(wires=None), weight, 2 * torch.rand(VECTORS, 256) - 1)


def neurram(bits_in, bits_out):
    """Devices of 1 and 4 µS in each pair, and each bit of the inputs on half of the time. One bit takes one pass."""
    bits = max(bits_in, 2)
    device, top = MeasuredDevice(levels=(1, 4), spread=(0, 0)), 2 ** (bits - 1) - 1
    chip = Crossbar(rows=128, cols=256, dac_bits=bits, pass_bits=1, adc_bits=bits_out, device=device)
    return core(chip, signs(256, 128), torch.randint(top + 1, (VECTORS, 128)) / top * signs(VECTORS, 128))


def compare(label, status, net, x, technology, reported):
    ours = ann.hardware.cost(net, x, technology=technology).per_sample(VECTORS)
    bare = ann.hardware.cost(net, x, technology=technology.replace(overhead_power=0))
    return {
        "Chip": label,
        "TOPS/W, reported": reported[0],
        "ours": ours.tops_per_watt,
        "off by": ours.tops_per_watt / reported[0] - 1,
        "which is": status,
        "without overhead": bare.tops_per_watt,
        "ns, reported": reported[1],
        "ours, ns": 1e9 * ours.latency,
        "time off by": 1e9 * ours.latency / reported[1] - 1,
    }


def main(argv=None):
    torch.manual_seed(0)
    rows, hermes_core = [], hermes()
    for phases, reported in HERMES.items():
        label, status = ("HERMES, one phase", "fitted") if phases == 1 else ("HERMES, four phases", "predicted")
        rows.append(compare(label, status, *hermes_core, Technology.hermes(sign_phases=phases), reported))
    for bits, reported in NEURRAM.items():
        label = f"NeuRRAM, {bits[0]} in, {bits[1]} out"
        rows.append(compare(label, "one fit to all six", *neurram(*bits), Technology.neurram(), reported))
    print(tabulate(rows, "keys", "github", floatfmt=("", ".2f", ".2f", "+.0%", "", ".1f", "", ".0f", "+.0%")))
    worst = max(abs(row[key]) for row in rows for key in ("off by", "time off by"))
    print(
        f"\nThe largest difference is {worst:.0%}. Each chip has one fitted number, its overhead power, "
        "which is included.\nHERMES's times are predicted, and the reported ones were seen only second-hand."
        "\nNeuRRAM's follow CiMLoop's formula for this chip, and are no prediction."
        "\nUse cost to compare designs, not to predict a chip."
    )
    return rows


if __name__ == "__main__":
    main()
