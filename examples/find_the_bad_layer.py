"""Find the layer that spoils a network on its chip.

python examples/find_the_bad_layer.py

A model is trained on the digits and put on a crossbar. One layer's output converter is then given a range that is far
too small, so that it clips. The printed tables and the web page both point at that layer. See docs/analysis.md.
"""

import argparse
from pathlib import Path

from torch import manual_seed
from torch.nn import functional as F

import analognn as ann
from analognn.analysis import diagnose, report, sensitivity
from analognn.experiment import build_model, evaluate, fit, load_data
from analognn.hardware import Crossbar, calibrate, configure


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layer", default="fc2", help="the layer to spoil: fc1, fc2 or fc3")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--out", type=Path, default="report.html", help="the web page to write")
    options = parser.parse_args(argv)

    manual_seed(0)
    data = load_data("digits")
    model = build_model("mlp", data.shape)
    fit(model, data, options.epochs, batch_size=32, progress=False)
    net = ann.convert(model, Crossbar(), data.example).eval()
    calibrate(net, [data.train[:256][0]])
    configure(net, only=options.layer, out_bound=0.02)  # the mistake: the default is 10

    x, labels = data.test[:64]

    def loss(logits):
        return F.cross_entropy(logits, labels)

    layers = diagnose(net, loss, x)
    ranking = sensitivity(net, lambda net: evaluate(net, data.test), progress=False)
    print(layers, ranking, sep="\n\n")
    page = report(ann.explain(net, loss, x), layers, ranking, title="Which layer is it?")
    options.out.write_text(page, encoding="utf-8")
    print(f"\nReport: {options.out}")


if __name__ == "__main__":
    main()
