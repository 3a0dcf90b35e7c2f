"""Two published results, measured here and printed beside the papers' figures.

python benchmarks/published.py tile
python benchmarks/published.py alignment --data-dir DATA

"tile" is the error of the standard crossbar tile of Rasch et al. (Nat. Commun. 14, 5282, 2023, equation 20). Where
aihwkit is installed, its preset for that paper is measured too. on_chip.py says how to install it.

"alignment" trains two tanh layers of 800 on MNIST by backpropagation and by the two kinds of feedback alignment, after
Nøkland (NeurIPS 2016). The settings are those of the author's code, anokland/dfa-torch, but for the number of epochs.
"""

import argparse
import importlib.util
import statistics

import torch
from tabulate import tabulate
from torch import nn

import analognn as ann
from analognn.hardware import PCM, Crossbar, WeightMapping

SIZE, WEIGHT_STD, PUBLISHED_TILE_ERROR = 512, 0.246, 15
# Whether each output's weights are scaled to fill the window, whether the devices have 1/f noise, and their age.
# The paper's figure leaves drift out, and says no more on these.
CASES = {
    "New, without 1/f noise": (True, False, 0.0),
    "New": (True, True, 0.0),
    "1 hour": (True, True, 3600.0),
    "1 day": (True, True, 86_400.0),
    "1 year": (True, True, 365 * 86_400.0),
    "Unscaled weights, new, without 1/f noise": (False, False, 0.0),
    "Unscaled weights, new": (False, True, 0.0),
}

LR, BATCH = 1e-4, 64
BACKPROPAGATION, ALIGNMENT, DIRECT = "Backpropagation", "Feedback alignment", "Direct feedback alignment"
METHODS = {"backpropagation": BACKPROPAGATION, "feedback": ALIGNMENT, "direct": DIRECT}
# Second-hand: these are from public notes on the paper, and not from the paper itself.
PUBLISHED_TEST_ERRORS = {BACKPROPAGATION: 1.60, ALIGNMENT: 1.64, DIRECT: 1.74}


class AsGiven(WeightMapping):
    def scales(self, matrix, tiles):
        return matrix.new_ones(len(matrix), len(tiles.sizes))


class UnscaledCrossbar(Crossbar):
    """A weight of 1 is the top of the devices' window, whatever each output's largest weight is."""

    def build_mapping(self):
        return AsGiven(self)


def our_tile(layer, x, is_scaled, flickers, age, seed):
    chip = (Crossbar if is_scaled else UnscaledCrossbar)(device=PCM(flicker_noise=float(flickers)))
    net = ann.convert(layer, chip, x).eval()
    ann.hardware.write_ranges(net, dict.fromkeys(ann.hardware.read_ranges(net), 1.0))
    ann.hardware.program(net, seed)
    ann.hardware.drift(net, age)
    return net


def aihwkit_tile(layer, x, is_scaled, flickers, age, seed):
    from aihwkit.inference import PCMLikeNoiseModel
    from aihwkit.nn.conversion import convert_to_analog
    from aihwkit.simulator.presets import StandardHWATrainingPreset

    config = StandardHWATrainingPreset(noise_model=PCMLikeNoiseModel(read_noise_scale=float(flickers)))
    config.pre_post.input_range.init_value, config.pre_post.input_range.init_from_data = 1.0, 0
    config.mapping.weight_scaling_omega = float(is_scaled)
    net = convert_to_analog(layer, config).eval()
    net.program_analog_weights()
    net.drift_analog_weights(age)
    return net


@torch.no_grad()
def tile_error(build, case, vectors, seed):
    """The mean length of the error over the mean length of the exact product, in percent."""
    torch.manual_seed(seed)
    layer, x = nn.Linear(SIZE, SIZE, bias=False), 2 * torch.rand(vectors, SIZE) - 1
    layer.weight.normal_(std=WEIGHT_STD).clamp_(-1, 1)
    exact, analog = layer(x), build(layer, x, *case, seed)(x)
    return 100 * ((analog - exact).norm(dim=1).mean() / exact.norm(dim=1).mean()).item()


def spread(values):
    return f"{statistics.mean(values):.2f}" + (f" ± {statistics.stdev(values):.2f}" if len(values) > 1 else "")


def tile(options):
    builders = {"analognn": our_tile} | ({"aihwkit": aihwkit_tile} if importlib.util.find_spec("aihwkit") else {})
    rows, seeds = [], range(options.seeds)
    for label, case in CASES.items():
        errors = ([tile_error(build, case, options.vectors, seed) for seed in seeds] for build in builders.values())
        rows.append([label, *map(spread, errors)])
    print(tabulate(rows, ["", *(f"{name}, %" for name in builders)], "github", disable_numparse=True))
    print(f"Mean and standard deviation over {options.seeds} seeds.")
    print(f"The paper gives {PUBLISHED_TILE_ERROR}%, without drift.")


def network(method, example, width):
    """The author's code starts the layers at zero, but for backpropagation and the first of feedback alignment."""
    layers = nn.Linear(example.shape[1], width), nn.Linear(width, width), nn.Linear(width, 10)
    for layer in {BACKPROPAGATION: (), ALIGNMENT: layers[1:], DIRECT: layers}[method]:
        nn.init.zeros_(layer.weight)
        nn.init.zeros_(layer.bias)
    net = ann.record(nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2]), example)
    if method == ALIGNMENT:
        net.set_backward(["2", "4"], ann.nn.FeedbackAlignment())
    elif method == DIRECT:
        ann.nn.direct_feedback_alignment(net)
    return net


@torch.no_grad()
def error_rate(net, split):
    wrong = sum((net(x.flatten(1)).argmax(1) != labels).sum().item() for x, labels in split.batches(1000))
    return 100 * wrong / len(split)


def train(method, data, options, seed):
    """The errors on the training set and on the test set, both after the last epoch."""
    torch.manual_seed(seed)
    net = network(method, data.example.flatten(1), options.width)
    optimizer = torch.optim.RMSprop(net.parameters(), lr=LR)
    for _ in range(options.epochs):
        for x, labels in data.train.batches(BATCH, shuffle=True):
            optimizer.zero_grad()
            targets = nn.functional.one_hot(labels, 10).float()
            nn.functional.binary_cross_entropy_with_logits(net(x.flatten(1)), targets, reduction="sum").backward()
            optimizer.step()
    return error_rate(net.eval(), data.train), error_rate(net, data.test)


def alignment(options):
    data, rows = ann.experiment.load_data(options.data, options.data_dir), []
    for method in (METHODS[name] for name in options.methods):
        training, test = zip(*(train(method, data, options, seed) for seed in range(options.seeds)), strict=True)
        each = ", ".join(f"{one:.2f}" for one in test)
        means = (f"{one:.2f}" for one in (statistics.mean(test), PUBLISHED_TEST_ERRORS[method]))
        rows.append([method, f"{statistics.mean(training):.2f}", each, *means])
    headers = ["", "Training error, %", "Test error by seed, %", "Mean", "Published"]
    print(tabulate(rows, headers, "github", disable_numparse=True))
    print(f"Measured on {data.name} with layers of {options.width}, after the last of {options.epochs} epochs.")
    print("The published figures are second-hand, and for MNIST with layers of 800 and up to 300 epochs.")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("tile")
    command.add_argument("--vectors", type=int, default=1000, help="inputs for each matrix")
    command.add_argument("--seeds", type=int, default=10, help="each draws a matrix, its inputs and a chip")
    command.set_defaults(run=tile)
    command = commands.add_parser("alignment")
    command.add_argument("--data", default="mnist")
    command.add_argument("--data-dir")
    command.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    command.add_argument("--width", type=int, default=800)
    command.add_argument("--epochs", type=int, default=15)
    command.add_argument("--seeds", type=int, default=2)
    command.set_defaults(run=alignment)
    options = parser.parse_args(argv)
    options.run(options)


if __name__ == "__main__":
    main()
