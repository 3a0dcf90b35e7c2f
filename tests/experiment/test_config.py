import dataclasses
import tomllib
from pathlib import Path

import pytest
import tomli_w

import analognn as ann
from analognn.experiment import ExperimentError, chips, config
from analognn.experiment.names import HARDWARE
from analognn.experiment.sweep import grid

EXPERIMENTS = Path(__file__).parents[2] / "experiments"
SAMPLE = '# café\nseed = 3\n[data]\nname = "mnist"\n[training]\nlr = 0.5\n'


def resolve(text):
    return config.resolve(tomllib.loads(text))


def described(text):
    return chips.describe(resolve(text).hardware)


def test_the_defaults_are_digits_mlp_and_signal_chain():
    experiment = resolve("")
    assert (experiment.data.name, experiment.model.name) == ("digits", "mlp")
    assert chips.describe(experiment.hardware) == ann.hardware.SignalChain()


@pytest.mark.parametrize("name", HARDWARE[1:])
def test_a_resolved_experiment_lists_every_hardware_setting_and_reads_back(name):
    experiment = resolve(f'hardware.name = "{name}"')
    table = tomllib.loads(tomli_w.dumps(experiment.table()))
    settings = {field.name for field in dataclasses.fields(chips.describe(experiment.hardware))}
    assert set(table["hardware"]) == {"name", *settings}
    assert config.resolve(table) == experiment


def test_hardware_tables_become_descriptions():
    hardware = ann.hardware
    assert described('hardware.name = "reram"') == hardware.Crossbar(device=hardware.ReRAM())
    assert described('[hardware]\nname = "pcm"\nadc_bits = "off"') == hardware.Crossbar(adc_bits=None)
    quiet = described('[hardware]\nname = "reram"\ndevice.programming_noise = 0.5')
    assert quiet.device == hardware.ReRAM(programming_noise=0.5)
    assert described('[hardware]\nname = "pcm"\nideal = true\nadc_bits = 4') == hardware.Crossbar.ideal(adc_bits=4)
    assert described('[hardware]\nweight_noise = "laplace"\noutput_rounding = "off"') == hardware.SignalChain(
        weight_noise="laplace", output_rounding=None
    )


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[training]\nepoch = 3", r'"training.epoch" is unknown. Did you mean "training.epochs"'),
        ("[training]\nlearning_rate = 0.1", r'mean "training.lr"'),
        ("[trainig]\nepochs = 3", r'mean "training"'),
        ("epochs = 3", r'mean "training.epochs"'),
        ("[training]\nleakage = 0.1", r'mean "hardware.leakage"'),
        ("[hardware]\nprecison = 4", r'"hardware.precison".*mean "precision"'),
        ("[hardware]\nepochs = 4", r'"hardware.epochs".*mean "training.epochs"'),
        ("[model]\nseed = 4", r'"model.seed".*mean "seed"'),
        ("[grid]\nseed = [1]", "analognn sweep"),
        ("[training]\nepochs = 0", "training.epochs = 0: should be greater"),
        ("[training]\nmomentum = 1", r"training.momentum = 1: should be at least 0 and below 1\."),
        ("[data]\nsize = 0\nshift = -1", "data.size = 0: should be at least 1 and at most 4096.\ndata.shift = -1"),
        (f"seed = {2**63}", "seed = .*below"),
        ('[training]\nepochs = "3"', "training.epochs = '3'"),
        ("[training]\nlr = nan", "training.lr = nan"),
        ('[training]\noptimizer = "lion"', "training.optimizer = 'lion'.*'adamw'"),
        ("training = 3", "training = 3: should be a table"),
        ("[hardware]\nleakage = 1.5", r"leakage=1.5"),
        ('[hardware]\nname = "pcm"\nadc_bits = 0', r'adc_bits=0.*"off"'),
        ('[hardware]\nname = "pcn"', 'mean "pcm"'),
        ('[hardware]\nname = "digital"\nleakage = 0.1', "hardware.leakage has no effect"),
    ],
)
def test_a_wrong_key_or_value_is_named(text, words):
    with pytest.raises(ExperimentError, match=words):
        resolve(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_saved_on_windows_works(tmp_path, encoding):
    (tmp_path / "e.toml").write_bytes(SAMPLE.replace("\n", "\r\n").encode(encoding))
    assert config.read(tmp_path / "e.toml") == tomllib.loads(SAMPLE)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('data.dir = "C:\\data"', "line 1.*single quotes"),
        ('data.dir = "C:\\temp"', "data.dir.*single quotes"),
        ("\nhardware.adc_bits = None", 'line 2.*write "off"'),
        ("data = “mnist”", "straight quotes"),
        ("#" * 2**20 + "\n", "over 1 MiB"),
        ("\n", "is empty"),
        ("seed =\xa01", "no-break space"),
    ],
    ids=["escape", "tab", "none", "quotes", "size", "empty", "space"],
)
def test_bad_toml_is_explained(tmp_path, text, words):
    (tmp_path / "e.toml").write_text(text, encoding="utf-8")
    with pytest.raises(ExperimentError, match=words):
        config.read(tmp_path / "e.toml")


def test_paths_in_a_file_start_at_the_file_and_flags_at_the_current_folder(tmp_path, monkeypatch):
    (tmp_path / "study" / "sets" / "pets").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    table = config.anchor({"data": {"name": "sets\\pets", "dir": "cache"}}, Path("study"))
    assert table["data"] == {"name": str(tmp_path / "study/sets/pets"), "dir": str(tmp_path / "study/cache")}
    assert config.override(table, {"data.dir": "here"})[0]["data"]["dir"] == str(tmp_path / "here")


def test_other_hardware_keeps_the_settings_that_apply_to_it():
    table = {"hardware": {"name": "pcm", "adc_bits": 4, "device": {"programming_noise": 2}}}
    assert config.override(table, {"hardware.name": "pcm"}) == (table, [])
    assert config.override(table, {"hardware.name": "reram"}) == (
        {"hardware": {"name": "reram", "adc_bits": 4}},
        ["device"],
    )
    assert config.override(table, {"hardware.name": "digital"})[1] == ["adc_bits", "device"]


@pytest.mark.parametrize("path", sorted(EXPERIMENTS.glob("*.toml")), ids=lambda path: path.name)
def test_the_checked_in_files_are_valid(path):
    table = config.read(path)
    experiments = [trial.experiment for trial in grid.read(path).trials] if "grid" in table else [config.resolve(table)]
    assert {experiment.data.name for experiment in experiments} == {table["data"]["name"]}


def test_a_file_that_was_written_out_before_train_age_existed_keeps_its_recipe():
    table = config.resolve({"hardware": {"name": "pcm", "clip_sigma": 2.5}}).table()
    assert table["hardware"].pop("train_age") == 31_536_000
    assert config.resolve(table).table()["hardware"]["train_age"] == "off"


def test_a_pulsed_crossbar_gets_plain_sgd_and_refuses_what_its_pulses_cannot_express():
    experiment = resolve('[hardware]\nname = "pulsed"\nupdate = "TTv2"\ndevice.stuck = 0.1')
    device = ann.hardware.PulsedCrossbar().device.replace(stuck=0.1)
    assert chips.describe(experiment.hardware) == ann.hardware.PulsedCrossbar(device, ann.hardware.TTv2())
    assert (experiment.training.optimizer, experiment.training.momentum, experiment.evaluation.chips) == ("sgd", 0, 1)
    for line in 'optimizer = "adam"', "momentum = 0.9", "weight_decay = 0.1":
        with pytest.raises(ExperimentError, match=f"training.{line.split()[0]} = .*MixedPrecision"):
            resolve(f'hardware.name = "pulsed"\ntraining.{line}')
        resolve(f'hardware = {{name = "pulsed", update = "MixedPrecision"}}\ntraining.{line}')
    assert resolve('hardware.name = "pulsed"\ntraining.hardware_aware = false').training.optimizer == "adam"
