"""How long `cost` takes, as a multiple of one analog forward pass of the same call.

python benchmarks/cost_speed.py

The models have random weights, which take the same time as trained ones. distilgpt2 needs `transformers`.
"""

import argparse
import statistics

import torch
from tabulate import tabulate
from timing import interleave, ratio

import analognn as ann
from analognn.hardware.deployment.calibrate import set_ranges


def resnet18(batch):
    from torchvision.models import resnet18

    return resnet18(), torch.randn(batch, 3, 224, 224)


def distilgpt2(tokens):
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(GPT2Config(n_layer=6, use_cache=False)), torch.randint(50257, (1, tokens))


MODELS = {"resnet18": (resnet18, "images", (1, 8)), "distilgpt2": (distilgpt2, "tokens", (16, 128))}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args(argv)

    rows = []
    for name in options.models:
        build, unit, sizes = MODELS[name]
        torch.manual_seed(0)
        model, inputs = build(max(sizes))
        net = ann.convert(model.eval(), ann.hardware.Crossbar(), inputs)
        set_ranges(net, [inputs])
        for size in sizes:
            x = inputs[:size] if unit == "images" else inputs[:, :size]
            calls = {"forward": lambda net=net, x=x: net(x), "cost": lambda net=net, x=x: ann.hardware.cost(net, x)}
            with torch.no_grad():
                times = interleave(calls, options.rounds)
            seconds = [f"{statistics.median(times[call]):.2f}" for call in calls]
            rows.append([name, f"{size} {unit}", *seconds, str(ratio(times["cost"], times["forward"]))])
    print(tabulate(rows, ["Model", "Input", "Forward, s", "cost, s", "Ratio"], "github", disable_numparse=True))


if __name__ == "__main__":
    main()
