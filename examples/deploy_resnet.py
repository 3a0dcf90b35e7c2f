"""Put a pretrained image model on a crossbar, and measure its accuracy after `calibrate` and after `adapt`.

    pip install timm
    python examples/deploy_resnet.py --data-dir DATA
    python examples/deploy_resnet.py --model timm/resnet50.a1_in1k --data path/to/images --size 224

The model first gets a new last layer for the data set's classes, a linear probe, which is fitted digitally. Then all
layers go on the chip. `calibrate` only sets each layer's input range, and `adapt` also fits digital corrections. Both
see 200 training images without their labels. docs/pretrained.md has the results.
"""

import argparse
import statistics
import time
from pathlib import Path

import timm
import torch
from torch.nn import functional as F

import analognn as ann

YEAR = 365 * 86_400


def load(options, device):
    """Return the model, the data set, and a function that gives batches of it as the model expects them."""
    data = ann.experiment.load_data(options.data, options.data_dir, pixels="unit")
    source = "local-dir" if Path(options.model).is_dir() else "hf-hub"
    model = timm.create_model(f"{source}:{options.model}", pretrained=True).to(device).eval()
    mean, std = (torch.tensor(model.pretrained_cfg[key], device=device)[:, None, None] for key in ("mean", "std"))

    def batches(split, count):
        for x, labels in split.subset(count).batches(50):
            x = F.interpolate(x.to(device), options.size, mode="bilinear")
            yield (x - mean) / std, labels.to(device)  # a grey image broadcasts to three channels

    return model, data, batches


def fit_probe(model, batches, classes):
    """Replace the last layer by a logistic regression on the model's features."""
    with torch.no_grad():
        pairs = [(model.forward_head(model.forward_features(x), pre_logits=True), labels) for x, labels in batches]
    features, labels = map(torch.cat, zip(*pairs, strict=True))
    model.reset_classifier(classes)
    probe = model.to(features.device).eval().get_classifier()
    optimizer = torch.optim.LBFGS(probe.parameters(), max_iter=200, line_search_fn="strong_wolfe")

    def loss():
        optimizer.zero_grad()
        (value := F.cross_entropy(probe(features), labels) + 1e-3 * probe.weight.square().sum()).backward()
        return value

    optimizer.step(loss)


def accuracy(model, batches):
    with torch.no_grad():
        return float(torch.cat([model(x).argmax(1) == labels for x, labels in batches]).float().mean())


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="timm/resnet18.a1_in1k", help="a timm model's name or folder")
    parser.add_argument("--data", default="cifar10", help="a name, or a folder with train/CLASS/* and test/CLASS/*")
    parser.add_argument("--data-dir", help="where the data is, or is downloaded to")
    parser.add_argument("--size", type=int, default=96, help="the side in pixels that images are scaled to")
    parser.add_argument("--probe-images", type=int, default=3000, help="training images to fit the last layer to")
    parser.add_argument("--test-images", type=int, default=1000, help="images to test on")
    parser.add_argument("--chips", type=int, default=3, help="simulated chips to test on")
    parser.add_argument("--ages", type=float, nargs="+", default=[0, YEAR], help="times since programming, in seconds")
    options = parser.parse_args(argv)

    torch.manual_seed(0)
    model, data, batches = load(options, "cuda" if torch.cuda.is_available() else "cpu")
    fit_probe(model, batches(data.train, options.probe_images), len(data.classes))
    typical, test = [x for x, _ in batches(data.train, 200)], list(batches(data.test, options.test_images))
    digital = accuracy(model, test)
    print(f"Digital accuracy on {sum(len(x) for x, _ in test):,} images: {digital:.1%}")

    net = ann.convert(model, ann.hardware.Crossbar(), typical[0][:2])
    ann.hardware.calibrate(net, typical)  # it warns if the model is far from the digital one

    def measure(net):
        """`evaluate_chips` has programmed and aged one chip. `adapt` fits the network to that one."""
        calibrated, start = accuracy(net, test), time.perf_counter()
        report = ann.hardware.adapt(net, typical)
        seconds, adapted = time.perf_counter() - start, accuracy(net, test)
        print(f"\n{report}\nIt took {seconds:.0f} s. Accuracy: {calibrated:.1%} before, {adapted:.1%} after.")
        return {"calibrate": calibrated, "adapt": adapted}

    rows = ann.hardware.evaluate_chips(net, measure, chips=options.chips, ages=options.ages, progress=False)
    print(f"\nMean accuracy over {options.chips} chips (digital: {digital:.1%})")
    for age in options.ages:
        before, after = (statistics.mean(r[key] for r in rows if r["age"] == age) for key in ("calibrate", "adapt"))
        print(f"{age:>12,.0f} s   calibrate {before:.1%}   adapt {after:.1%}, or {after / digital:.1%} of digital")
    return rows


if __name__ == "__main__":
    main()
