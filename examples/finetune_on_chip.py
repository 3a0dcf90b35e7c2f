"""Adapt a pretrained language model to a crossbar, and then fine-tune it there with Hugging Face's Trainer.

    pip install transformers accelerate peft
    python examples/finetune_on_chip.py
    python examples/finetune_on_chip.py --lora

A digital copy gets the same fine-tuning. The gap between the two perplexities shows whether the network has learned to
bear the chip, or has only learned the text. The model and the text are those of deploy_language_model.py.
docs/pretrained.md has the results.
"""

import argparse
import copy
import statistics
import tempfile

import torch
from deploy_language_model import add_arguments, head_of, load, perplexity
from peft import LoraConfig, get_peft_model
from transformers import Trainer, TrainingArguments
from transformers.pytorch_utils import Conv1D

import analognn as ann


def with_lora(model):
    """Add the adapters before `convert`. They start at zero, so the model computes what it did."""
    is_transposed = any(isinstance(module, Conv1D) for module in model.modules())  # as in GPT-2
    return get_peft_model(
        model, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", fan_in_fan_out=is_transposed)
    )


def fine_tune(model, rows, options):
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=options.steps,
            learning_rate=options.lr or (1e-3 if options.lora else 1e-4),
            per_device_train_batch_size=2,
            use_cpu=not rows.is_cuda,
            save_strategy="no",
            report_to=[],
        )
        Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in rows.cpu()]).train()
    return model


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_arguments(parser)
    parser.add_argument("--lora", action="store_true", help="freeze the chip's weights, and train digital adapters")
    parser.add_argument("--steps", type=int, default=40, help="steps of fine-tuning")
    parser.add_argument("--lr", type=float, help="the learning rate; by default 1e-4, or 1e-3 with --lora")
    options = parser.parse_args(argv)
    torch.manual_seed(0)
    model, train, test = load(options)
    model.get_input_embeddings().requires_grad_(False)  # it stays digital, and is half of a small model
    model = with_lora(model) if options.lora else model
    twin, batches = copy.deepcopy(model), train[:16].split(2)

    skip = [head_of(model), "*.lora_*"] if options.lora else head_of(model)
    net = ann.convert(model, ann.hardware.Crossbar(input_range=options.input_range), test[:1], skip=skip)

    ann.hardware.adapt(net, batches)
    results = {"as pretrained": (perplexity(twin, test), perplexity(net, test))}

    # The default training noise prepares for a year of drift, and would drown the gradients of so few steps.
    ann.hardware.configure(net, train_noise=0.01, train_age=None)
    fine_tune(net, train, options)

    def readapted(net):
        """New weights are written to the devices with new errors, so each chip is measured again."""
        ann.hardware.adapt(net, batches)
        return perplexity(net, test)

    rows = ann.hardware.evaluate_chips(net, readapted, chips=options.chips, progress=False)
    values = [row["value"] for row in rows]
    results["fine-tuned"] = perplexity(fine_tune(twin, train, options), test), statistics.mean(values)

    print(f"\nPerplexity on {test.numel():,} tokens. Fine-tuned, on each chip: {', '.join(f'{v:.2f}' for v in values)}")
    for label, (digital, analog) in results.items():
        print(f"{label:<14} digital {digital:.2f}   on the chip {analog:.2f}   gap {analog - digital:.2f}")
    print(f"Analog multiply-accumulates: {net.summary().analog_share:.1%}")
    return results


if __name__ == "__main__":
    main()
