"""The examples that deploy pretrained models, on tiny ones in a folder, and `adapt` on a real one."""

import importlib
from argparse import Namespace
from pathlib import Path

import pytest
import torch

import analognn as ann
from tests.graph.zoo import gpt2_model

pytestmark = pytest.mark.filterwarnings("ignore", "error::UserWarning:analognn")


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module


@pytest.fixture
def tiny(tmp_path):
    """The options that name a random language model and a text that it can learn."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate("abcde")}, "a"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    gpt2_model(n_positions=128, n_layer=1).save_pretrained(tmp_path)
    (tmp_path / "text").write_text("a b c d e " * 260)
    return ["--model", str(tmp_path), "--text", str(tmp_path / "text"), "--chips", "1"]


def test_noise_moves_the_perplexity_and_fine_tuning_lowers_it(example, tiny):
    results = example("finetune_gpt2").main([*tiny[:4], "--steps", "30"])
    assert results["converted"] != results["digital"]
    assert results["converted, then fine-tuned"] < results["converted"]


def test_a_language_model_is_deployed_from_a_folder(example, tiny):
    results = example("deploy_language_model").main([*tiny, "--head-on-chip", "--ages", "3600"])
    assert results["digital"] != results[3600]["adapt"] == pytest.approx(results["digital"], rel=0.1)


@pytest.mark.parametrize("method", [[], ["--lora"]])
def test_the_trainer_goes_on_from_adapt(example, tiny, method):
    results = example("finetune_on_chip").main([*tiny, *method, "--lr", "0.03", "--steps", "20"])
    digital, analog = results["fine-tuned"]
    assert analog < 0.6 * results["as pretrained"][1] and analog == pytest.approx(digital, rel=0.3)


def test_lora_trains_beside_a_chip_that_keeps_its_weights_and_age(example):
    module, ids = example("finetune_on_chip"), torch.randint(1, 20, (8, 12))
    net = ann.convert(module.with_lora(gpt2_model(n_layer=1)), ann.hardware.Crossbar(), ids, skip="*.lora_*")
    ann.hardware.drift(net, 3600)
    ann.hardware.adapt(net, ids.split(4), progress=False)
    before = {name: value.clone() for name, value in net.state_dict().items()}
    module.fine_tune(net, ids, Namespace(steps=3, lr=0.01, lora=True))
    net.eval()(ids)
    changed = {name for name, value in net.state_dict().items() if not torch.equal(value, before[name])}
    assert {"lora" in name or name.endswith("range.limit") for name in changed} == {True} and len(changed) >= 8


def test_an_image_model_is_deployed_from_a_folder(example, tmp_path):
    import timm

    timm.models.save_for_hf(timm.create_model("test_resnet"), tmp_path, safe_serialization=True)
    sizes = ["--size", "32", "--probe-images", "600", "--test-images", "200", "--chips", "1", "--ages", "0"]
    (row,) = example("deploy_resnet").main(["--model", str(tmp_path), "--data", "digits", *sizes])
    assert row["adapt"] > max(row["calibrate"] - 0.03, 0.2)


def test_distilgpt2_keeps_its_perplexity(example):
    module = example("deploy_language_model")
    try:
        model, train, test = module.load(Namespace(model="distilbert/distilgpt2", text=None, test_rows=4))
    except OSError:
        pytest.skip("distilgpt2 cannot be downloaded")
    batches, digital, before = train[:2].split(1), module.perplexity(model, test), model.eval()(test[:1]).logits
    net = ann.convert(model, ann.hardware.Crossbar(), test[:1], skip="lm_head")
    with pytest.warns(UserWarning, match="far from the digital model: the KL divergence.*adapt"):
        ann.hardware.calibrate(net, batches)
    assert module.perplexity(net, test) > 1.35 * digital
    ann.hardware.adapt(net, batches, progress=False)
    assert module.perplexity(net, test) < 1.2 * digital and torch.equal(model(test[:1]).logits, before)
