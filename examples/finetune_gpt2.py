"""Give a pretrained language model noisy, rounded weights, and fine-tune it to cope with them.

    pip install transformers
    python examples/finetune_gpt2.py

The text is Python's own reference manual, unless --text names a file. Its last tenth is held out to measure the
perplexity, where lower is better. The digital model is fine-tuned too, which shows how much of the gain comes from
learning the text, and how much from learning to cope with the noise.
"""

import argparse
import copy
import math
from pathlib import Path
from pydoc_data.topics import topics

import torch
from tqdm.auto import trange
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

import analognn as ann


def with_analog_weights(model, example, bits, noise):
    net = ann.record(model, example, {"use_cache": False})
    # GPT-2's linear layers are of the class Conv1D. Their outputs lie along axis 1, and each gets its own range.
    weights = [f"{path}.weight" for path, module in model.named_modules() if isinstance(module, Conv1D)]
    net.splice(ann.param(weights), ann.precision.Quantize(bits, "max", axis=1), ann.nn.MultiplicativeNoise(noise))
    return net


def perplexity(model, rows):
    torch.manual_seed(0)
    with torch.no_grad():
        losses = [model.eval()(batch, labels=batch, use_cache=False).loss * len(batch) for batch in rows.split(8)]
    return math.exp(sum(losses) / len(rows))


def fine_tune(model, rows, steps):
    torch.manual_seed(0)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 2e-4, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in trange(steps, leave=False, disable=None):
        batch = rows[torch.randint(len(rows), (4,))]
        optimizer.zero_grad()
        model.train()(batch, labels=batch, use_cache=False).loss.backward()
        optimizer.step()
        schedule.step()
    return model


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2, by its name or its folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to train and test on")
    parser.add_argument("--bits", type=int, default=4, help="the bits of each weight")
    parser.add_argument("--noise", type=float, default=0.1, help="its standard deviation, as a share of each weight")
    parser.add_argument("--steps", type=int, default=40)
    options = parser.parse_args(argv)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    text = options.text.read_text(encoding="utf-8") if options.text else "\n".join(dict.fromkeys(topics.values()))
    tokens = AutoTokenizer.from_pretrained(options.model)(" ".join(text.split()), verbose=False)["input_ids"]
    rows = torch.tensor(tokens, device=device).unfold(0, 64, 64)
    held_out = max(len(rows) // 10, 1)
    train, test = rows[:-held_out], rows[-held_out:][:: max(held_out // 32, 1)]
    model = AutoModelForCausalLM.from_pretrained(options.model).to(device)
    model.get_input_embeddings().requires_grad_(False)  # frozen: it stays digital, and is half of the weights

    def analog(model):
        return with_analog_weights(model, test[:1], options.bits, options.noise)

    tuned = fine_tune(copy.deepcopy(model), train, options.steps)
    results = {
        "digital": perplexity(model, test),
        "converted": perplexity(analog(model), test),
        "converted, then fine-tuned": perplexity(fine_tune(analog(model), train, options.steps), test),
        "fine-tuned digitally": perplexity(tuned, test),
        "fine-tuned digitally, then converted": perplexity(analog(tuned), test),
    }
    for label, value in results.items():
        print(f"{label:<38}perplexity {value:.1f}")
    return results


if __name__ == "__main__":
    main()
