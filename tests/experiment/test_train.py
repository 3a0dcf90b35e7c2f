import json
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import analognn as ann
from analognn.cli import main
from analognn.experiment import ExperimentError, evaluate, load_data, load_run
from analognn.experiment.names import HARDWARE

TINY = """
analysis = false
[data]
train_images = 96
test_images = 50
[model]
hidden = [16]
[hardware]
[training]
epochs = 2
"""


def tiny(**tables):
    text = TINY
    for table, lines in tables.items():
        text = text.replace(f"[{table}]", f"[{table}]\n{lines}")
    return text


def test_train_needs_no_flags_and_ends_with_the_accuracy(study):
    result = study("train", "--epochs", 4)
    folder = Path("runs/digits-mlp-signal-chain")
    metrics = study.metrics(folder)
    assert result.status == 0 and result.err == ""
    assert 0.8 < metrics["test_accuracy"] <= 1 and metrics["test_images"] == 359
    assert result.out.splitlines()[-1] == f"Test accuracy: {metrics['test_accuracy']:.2%}"
    events = EventAccumulator(str(folder)).Reload()
    logged = {event.step: event.value for event in events.Scalars("test/accuracy")}
    assert logged == pytest.approx({row["epoch"]: row["test_accuracy"] for row in metrics["history"]})
    assert torch.__version__.startswith(json.loads((folder / "versions.json").read_text())["torch"])


def test_mnist_reaches_97_percent_with_the_noise_on(tmp_path, data_dir):
    assert (
        main(["train", "--data", "mnist", "--data-dir", str(data_dir), "--epochs", "10", "--out", str(tmp_path)]) == 0
    )
    assert json.loads((tmp_path / "metrics.json").read_text())["test_accuracy"] >= 0.97
    net, (x, _) = load_run(tmp_path), load_data("mnist", data_dir).test[:128]
    assert not torch.equal(net(x), net(x))


@pytest.mark.parametrize("hardware", [name for name in HARDWARE if name != "isaac"])  # its 120 products take minutes
def test_each_hardware_learns_and_loads_in_one_call(study, hardware):
    lr = 0.5 if hardware == "pulsed" else 0.01  # of SGD, and of Adam
    lines = f"analysis = false\nmodel.hidden = [32]\ntraining.lr = {lr}"
    metrics = study.finish(lines, "--hardware", hardware, "--epochs", 3)
    assert metrics["hardware"] == hardware and metrics["test_accuracy"] > 0.75
    state = torch.get_rng_state()
    net = load_run("run")
    assert torch.equal(state, torch.get_rng_state()) and not net.training
    assert isinstance(net, ann.Network) == (hardware != "digital")
    torch.testing.assert_close(net.state_dict(), study.weights(), rtol=0, atol=0)
    assert evaluate(net, load_data().test, 32) == pytest.approx(metrics["test_accuracy"], abs=0.05)


@pytest.mark.parametrize(
    ("table", "line"),
    [
        ("data", 'pixels = "signed"'),
        ("data", "shift = 1"),
        ("data", "flip = true"),
        ("model", 'activation = "relu"'),
        ("hardware", "precision = 4"),
        ("hardware", 'only = ["fc1"]'),
        ("hardware", 'skip = ["fc1"]'),
        ("training", "batch_size = 16"),
        ("training", 'optimizer = "sgd"'),
        ("training", "lr = 0.01"),
        ("training", "momentum = 0.5"),
        ("training", "weight_decay = 0.1"),
        ("training", 'schedule = "constant"'),
        ("training", "hardware_aware = false"),
    ],
)
def test_each_setting_changes_the_result(study, table, line):
    assert study.finish(TINY, out="a")["test_loss"] != study.finish(tiny(**{table: line}), out="b")["test_loss"]


def test_adamw_differs_from_adam_in_its_decay(study):
    losses = [
        study.finish(tiny(training=f'weight_decay = 0.1\noptimizer = "{name}"'), out=name) for name in ("adam", "adamw")
    ]
    assert losses[0]["test_loss"] != losses[1]["test_loss"]


def test_weight_decay_leaves_the_input_ranges_alone(study):
    text = """
        analysis = false
        data = {train_images = 224, test_images = 20}
        model.hidden = [8]
        hardware = {name = "pcm", ideal = true, dac_bits = 8}
        [training]
        epochs = 1
        batch_size = 2
        optimizer = "adamw"
        lr = 0.001
        weight_decay = 100.0
        schedule = "constant"
    """
    study.finish(text)
    # The last 12 steps come after the warm-up. Decay would take a tenth at each, and the optimiser moves it by 0.001.
    limit, estimate = (study.weights()[f"analog.hardware.fc1.range.{name}"] for name in ("limit", "estimate"))
    assert abs(limit - estimate) < 0.05 < estimate / 10


def test_age_changes_the_test_but_not_the_training(study):
    new = study.finish(tiny(hardware='name = "pcm"'), out="new")
    old = study.finish(tiny(hardware='name = "pcm"\nage = 3e7'), out="old")
    assert old["test_loss"] != new["test_loss"]
    assert torch.equal(study.weights("new")["fc1.weight"], study.weights("old")["fc1.weight"])
    study.train(tiny(hardware="age = 10")).refused("hardware.age = 10")
    study.train(tiny(hardware='name = "reram"\nage = 12345')).refused("hardware.age = 12345")


@pytest.mark.parametrize("hardware", ['name = "pcm"', "autorange = true", 'name = "mzi"'])
def test_a_digitally_trained_network_is_tested_on_the_hardware(study, hardware):
    digital = study.finish(TINY, "--hardware", "digital", out="digital")
    moved = study.finish(tiny(hardware=hardware, training="hardware_aware = false"))
    assert torch.equal(study.weights()["fc1.weight"], study.weights("digital")["fc1.weight"])
    assert moved["digital_accuracy"] == digital["test_accuracy"]
    assert moved["test_loss"] != digital["test_loss"]
    assert moved["test_loss"] == pytest.approx(digital["test_loss"], abs=0.1)


def test_the_seed_decides_the_run_and_the_saved_experiment_repeats_it(study):
    study.finish("seed = 1" + TINY, "--seed", 5, "--epochs", 1, out="a")
    saved = tomllib.loads(Path("a/experiment.toml").read_text())
    assert (saved["seed"], saved["training"]["epochs"], saved["hardware"]["leakage"]) == (5, 1, 0.5)
    assert study("train", "a/experiment.toml", "--out", "b").status == 0
    assert study("train", "a/experiment.toml", "--out", "c", "--seed", 6).status == 0
    assert study.same_weights("a", "b") and not study.same_weights("a", "c")


def test_settings_that_a_flag_leaves_behind_are_mentioned(study):
    assert (
        "do not apply to digital: leakage" in study.train(tiny(hardware="leakage = 0.1"), "--hardware", "digital").out
    )


def test_a_users_model_trains_and_loads_only_when_trusted(study):
    study.finish(TINY.replace("hidden = [16]", 'name = "nets:small"\nwidth = 7'))
    with pytest.raises(ExperimentError, match=r"nets:small.*trust_model=True"):
        load_run("run")
    assert load_run("run", trust_model=True).source[1].out_features == 7


@pytest.mark.parametrize("model", ["cnn", "cnn9", "resnet18"])
def test_convolutional_models_train(study, model):
    metrics = study.finish(
        "analysis = false\ndata.train_images = 9\ndata.test_images = 3\ntraining.batch_size = 8",
        "--model",
        model,
        "--epochs",
        1,
    )
    assert (metrics["history"][0]["train_images"], metrics["test_images"]) == (9, 3)


@pytest.mark.parametrize(
    ("toml", "flags", "words"),
    [
        ("", ["--hardware", "pmc"], 'mean "pcm"'),
        ("", ["--model", "cnn8"], 'mean "cnn'),
        ("", ["--data", "minst"], 'mean "mnist"'),
        ("", ["--data", "mnist"], "data/MNIST/raw"),
        ("", ["--epochs", "0"], "--epochs"),
        ("", ["--seed", "x"], "--seed"),
        ("", ["--sed", "1"], "--seed"),
        ("[hardware]\nleakage = 1", [], "leakage=1"),
        ('hardware.only = ["fc9"]', [], "fc9"),
        ('training.device = "cuda:99"', [], "no CUDA device 99"),
        ("data.size = 8", [], "size=8"),
        ("model.inputs = 3", ["--model", "nets:fixed"], "fails on a batch of shape (32, 1, 8, 8)"),
        ("model.outputs = 3", ["--model", "nets:fixed"], "must return scores of shape (32, 10)"),
    ],
)
def test_bad_input_ends_with_one_message_and_writes_no_run(study, toml, flags, words):
    study.train(toml or "seed = 0", *flags).refused(words)
    assert not Path("run").exists()


def test_bad_paths_end_with_one_message(study):
    study("train", "absent.toml").refused("absent.toml")
    study.train(TINY, out="nets.py").refused("nets.py", "--out")
    study("serve", "nets:absent", "--name", "chip").refused("nets:absent")
    study("serve", "nets:text", "--name", "chip", "--listen", "nonsense").refused("nonsense")


def test_help_and_bad_flags_do_not_import_torch(tmp_path):
    script = """
import sys
from analognn.cli import main
lines = "--help", "--version", "train --help", "train --hardware x", "sweep s.toml"
assert [main(line.split()) for line in lines] == [0, 0, 0, 2, 2] and "torch" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
