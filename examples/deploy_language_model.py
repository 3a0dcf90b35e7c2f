"""Put a pretrained language model on a crossbar, and measure its perplexity after `calibrate` and after `adapt`.

    pip install transformers
    python examples/deploy_language_model.py
    python examples/deploy_language_model.py --model HuggingFaceTB/SmolLM2-135M-Instruct --input-range per_vector

`calibrate` only sets each layer's input range, and `adapt` also fits digital corrections. Neither trains the model.
The text is Python's own reference manual, unless --text names a file. It is cut into rows of tokens. The network is
adapted on rows from its first nine tenths, and tested on rows from the last tenth. docs/pretrained.md has the results.
"""

import argparse
import math
import statistics
import time
import warnings
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import analognn as ann

LENGTH = 128  # tokens in a row
YEAR = 365 * 86_400


def add_arguments(parser):
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a causal language model's name or folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 text file to use in place of Python's manual")
    parser.add_argument("--test-rows", type=int, default=16, help=f"rows of {LENGTH} tokens to test on")
    parser.add_argument(
        "--input-range",
        choices=["static", "per_vector"],
        default="static",
        help="one range for each layer, or one for each token",
    )
    parser.add_argument("--chips", type=int, default=3, help="simulated chips to test on")


def load(options):
    """Return the model, the rows of tokens to adapt or train on, and those to test on."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    text = options.text.read_text(encoding="utf-8") if options.text else "\n".join(dict.fromkeys(topics.values()))
    tokens = AutoTokenizer.from_pretrained(options.model)(" ".join(text.split()), verbose=False)["input_ids"]
    if len(tokens) < 10 * LENGTH:
        raise SystemExit(f"The text has {len(tokens)} tokens. Give one with at least {10 * LENGTH}.")
    rows = torch.tensor(tokens, device=device).unfold(0, LENGTH, LENGTH)
    parts = rows.tensor_split([len(rows) * 9 // 10])
    train, test = (part[torch.randperm(len(part), generator=torch.Generator().manual_seed(0))] for part in parts)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32, use_cache=False)
    return model.to(device), train, test[: options.test_rows]


def head_of(model):
    return next(path for path, module in model.named_modules() if module is model.get_output_embeddings())


def perplexity(model, rows):
    with torch.no_grad():
        losses = [model.eval()(batch, labels=batch).loss * len(batch) for batch in rows.split(4)]
    return math.exp(sum(losses) / len(rows))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_arguments(parser)
    parser.add_argument("--ages", type=float, nargs="+", default=[0, YEAR], help="times since programming, in seconds")
    parser.add_argument("--head-on-chip", action="store_true", help="put the output layer on the chip too")
    options = parser.parse_args(argv)
    model, train, test = load(options)
    batches = train[:16].split(2)

    chip = ann.hardware.Crossbar(input_range=options.input_range)
    net = ann.convert(model, chip, test[:1], skip=None if options.head_on_chip else head_of(model))
    digital = perplexity(model, test)
    print(f"Digital perplexity on {test.numel():,} tokens: {digital:.2f}")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ann.hardware.calibrate(net, batches)
    print(*(f"calibrate warns: {warning.message}\n" for warning in caught), sep="", end="")

    def measure(net):
        """`evaluate_chips` has programmed and aged one chip. `adapt` fits the network to that one."""
        calibrated, start = perplexity(net, test), time.perf_counter()
        report = ann.hardware.adapt(net, batches)
        seconds, adapted = time.perf_counter() - start, perplexity(net, test)
        print(f"\n{report}\nIt took {seconds:.0f} s. Perplexity: {calibrated:.4g} before, {adapted:.2f} after.")
        return {"calibrate": calibrated, "adapt": adapted}

    rows = ann.hardware.evaluate_chips(net, measure, chips=options.chips, ages=options.ages, progress=False)
    results = {"digital": digital}
    for age in options.ages:
        results[age] = {key: statistics.mean(r[key] for r in rows if r["age"] == age) for key in ("calibrate", "adapt")}
    print(f"\nMean perplexity over {options.chips} chips (digital: {digital:.2f})")
    for age in options.ages:
        calibrated, adapted = results[age].values()
        print(f"{age:>12,.0f} s   calibrate {calibrated:.4g}   adapt {adapted:.2f}, or {adapted / digital:.2f} x")
    return results


if __name__ == "__main__":
    main()
