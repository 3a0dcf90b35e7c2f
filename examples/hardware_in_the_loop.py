"""Train with a device in the loop, and compare that with training on a model of the device alone.

    python examples/hardware_in_the_loop.py --data-dir DATA

The forward pass of all three layers of an MLP runs on a simulated device in another process. The backward pass uses the
device's twin, a digital model of it. Here the twin is the plain `nn.Linear`, which knows none of the device's faults.
The script needs the extra `pip install ".[remote]"`. See docs/remote.md.
"""

import argparse
import copy
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.nn import functional as F

import analognn as ann
from analognn.experiment import build_model, evaluate, fit, load_data

_chip = torch.Generator().manual_seed(1)
GAIN = 0.8 + 0.2 * torch.randn(256, generator=_chip)  # of each output channel
OFFSET = 0.5 * torch.randn(256, generator=_chip)
SATURATION = 8.0  # with a much lower limit, training diverges unless the twin saturates too
NOISE = 0.05


def device(x, weight, bias):
    """What the lab's computer would run. Here the chip is simulated."""
    channels = len(weight)
    y = GAIN[:channels] * F.linear(x, weight, bias) + OFFSET[:channels]
    return SATURATION * torch.tanh(y / SATURATION) + NOISE * torch.randn(y.shape, generator=_chip)


@contextmanager
def lab_computer():
    """Start the server on a free loopback port, and give its endpoint."""
    here = Path(__file__).resolve()
    command = ["-m", "analognn", "serve", f"{here.stem}:device", "--name", "chip", "--listen", "tcp/127.0.0.1:0"]
    with subprocess.Popen([sys.executable, *command], cwd=here.parent, stdout=subprocess.PIPE, text=True) as server:
        try:
            announcement = server.stdout.readline()
            if not announcement:
                sys.exit("The server did not start.")
            yield announcement.split()[-1]
        finally:
            server.terminate()


def on_device(model, example, endpoint):
    net = ann.record(model, example)
    net.replace("fc*", lambda layer: ann.remote.RemoteLayer("chip", layer, connect=endpoint))
    return net


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", default="mnist", help="mnist, or digits for a quick run")
    parser.add_argument("--data-dir", help="where the data is, or is downloaded to")
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args(arguments)

    torch.manual_seed(0)
    data = load_data(options.data, data_dir=options.data_dir)
    alone = build_model("mlp", data.shape, classes=10)
    in_the_loop = copy.deepcopy(alone)
    with lab_computer() as endpoint:
        fit(alone, data, epochs=options.epochs)
        net = on_device(in_the_loop, data.example, endpoint)
        fit(net, data, epochs=options.epochs)
        results = {
            "trained on the twin, tested on the twin": evaluate(alone, data.test),
            "trained on the twin, tested on the device": evaluate(on_device(alone, data.example, endpoint), data.test),
            "trained in the loop, tested on the device": evaluate(net, data.test),
        }
    for label, accuracy in results.items():
        print(f"{label:<43}{accuracy:.2%}")
    return list(results.values())


if __name__ == "__main__":
    main()
