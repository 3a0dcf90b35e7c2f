import copy
import math
import pickle
import tomllib
import warnings
from pathlib import Path

import pytest
import tomli_w
import torch
from torch import nn
from torch.nn import functional as F

import analognn as ann
from analognn.experiment import ExperimentError, build_model, config, evaluate, fit, load_data, load_run
from analognn.experiment.recipe.choice import SETTINGS
from analognn.hardware import Crossbar, SignalChain
from tests.experiment.test_resume import RUN, stop_in_epoch_3
from tests.experiment.test_train import tiny


@pytest.fixture(scope="module")
def data():
    return load_data()


def mlp(data, seed=0):
    torch.manual_seed(seed)
    return build_model("mlp", data.shape, hidden=[64])


def resolve(text):
    return config.resolve(tomllib.loads(text))


def chosen(text):
    return {name: value for name, value in vars(resolve(text).recipe()).items() if value != SETTINGS[name]}


def test_a_soft_clamp_keeps_its_values_and_has_the_stated_slope():
    x = torch.tensor([-7.0, 0.0, 1.0, 2.0, 4.0, math.inf], requires_grad=True)
    y = ann.nn.Clamp(0, 2, soft_gradient=True)(x)
    y.sum().backward()
    assert torch.equal(y, x.clamp(0, 2))
    torch.testing.assert_close(x.grad, 1 / (1 + ((x.detach() - 1) / 1.5) ** 2))
    with pytest.raises(ValueError, match="finite bounds"):
        ann.nn.Clamp(0, math.inf, soft_gradient=True)


def test_soft_clamps_change_only_the_backward_pass_and_only_for_a_while():
    model, x = nn.Linear(4, 3, bias=False), torch.ones(2, 4)
    nn.init.constant_(model.weight, 0.75)
    net = ann.convert(model, SignalChain(leakage=0), x)

    def step():
        return (y := net(x)), torch.autograd.grad(y.sum(), model.weight)[0]

    before = step()
    with ann.hardware.soft_clamps(net):
        soft = step()
    assert torch.equal(soft[0], before[0]) and not before[1].any() and not step()[1].any()
    torch.testing.assert_close(soft[1], torch.full((3, 4), 2 / (1 + (3 / 1.5) ** 2)))


@pytest.mark.parametrize(
    ("chip", "size", "warns"),
    [
        (SignalChain(precision=4), 0.1, True),
        (SignalChain(precision=4), 0.5, False),
        (SignalChain(precision=4, autorange=True), 0.1, False),
        (SignalChain(precision=4, rounding="stochastic"), 0.1, False),
        (SignalChain(precision=4, weight_normalization="l2_max"), 0.1, False),
        (SignalChain(precision=4, weight_normalization="l1"), 0.5, True),
        (SignalChain.ideal(), 0.001, False),
        (Crossbar(), 0.001, False),
    ],
)
def test_convert_warns_when_most_weights_round_to_zero(chip, size, warns):
    model = nn.Sequential(nn.Linear(64, 8))
    nn.init.uniform_(model[0].weight, -size, size)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ann.convert(model, chip, torch.ones(2, 64))
    assert [('100% in "0"' in str(one.message), one.filename) for one in caught] == [(True, __file__)] * warns


def test_weights_that_were_pruned_are_not_counted_as_lost():
    model = nn.Linear(64, 64)
    nn.init.eye_(model.weight)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert ann.convert(model, SignalChain(precision=4), torch.ones(2, 64)).source is model


@pytest.mark.parametrize("leakage", [0, 0.25])
def test_fit_leaves_chance_on_a_coarse_chain_and_keeps_the_chip(data, leakage):
    chip, accuracies = SignalChain(precision=4, leakage=leakage), {}
    for recipe in "auto", "fixed":
        with pytest.warns(UserWarning, match="round to zero"):
            net = ann.convert(mlp(data), chip, data.example)
        fit(net, data, 4, batch_size=32, recipe=recipe, progress=False)
        assert all(layer.hardware == chip for layer in ann.graph.converted_layers(net))
        assert not any(getattr(module, "soft_gradient", False) for module in net.modules())
        accuracies[recipe] = evaluate(ann.convert(net.source, chip, data.example), data.test)
    assert accuracies["auto"] > max(0.6, accuracies["fixed"] + 0.1)


def test_fit_says_what_it_chose(data, capsys):
    fit(ann.convert(mlp(data), SignalChain(), data.example), data, 1, warmup=0.5)
    printed = capsys.readouterr().err
    assert "logit_scale = 3.0: the chip bounds" in printed and "warmup = 0.5: as given" in printed


def test_a_network_that_works_is_not_widened(data):
    model = mlp(data)
    fit(model, data, 10, progress=False)
    before = copy.deepcopy(model.state_dict())
    fit(ann.convert(model, SignalChain(precision=64), data.example), data, 1, lr=0, initial_rms=1, progress=False)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_fit_follows_every_setting_as_a_plain_loop_does(data):
    model, reference = mlp(data), mlp(data)
    settings = {"digital_epochs": 1, "lr_factor": 3, "warmup": 0.5, "logit_scale": 2, "distillation": 0.25}
    torch.manual_seed(1)
    fit(model, data, 3, lr=0.02, batch_size=400, distillation_temperature=4, progress=False, **settings)

    torch.manual_seed(1)
    optimizer, step = torch.optim.Adam(reference.parameters()), 0
    for epoch in range(3):
        if epoch == 1:
            teacher = copy.deepcopy(reference)
        for x, y in data.train.batches(400, shuffle=True):
            rate = 0.02 * (1 + math.cos(math.pi * step / 12)) / 2
            if epoch:
                rate *= 3 * min((step - 3) / 4, 1)
                logits, targets = 2 * reference(x), (teacher(x).detach() / 4).softmax(1)
                divergence = F.kl_div((logits / 4).log_softmax(1), targets, reduction="batchmean")
                loss = 0.75 * F.cross_entropy(logits, y) + 0.25 * 16 * divergence
            else:
                loss = F.cross_entropy(reference(x), y)
            optimizer.param_groups[0]["lr"], step = rate, step + 1
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), atol=1e-4, rtol=0)


def test_digital_epochs_pass_the_chip_by_and_end_with_its_ranges_set(data):
    model, plain = mlp(data), mlp(data)
    net = ann.convert(model, Crossbar(clip_sigma=1.0), data.example)
    losses = []
    for trained, settings in (plain, {}), (net, {"digital_epochs": 2}):
        torch.manual_seed(1)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*clip")
            losses.append(fit(trained, data, 3, progress=False, **settings))
    assert losses[0][:2] == losses[1][:2] and losses[0][2] != losses[1][2]
    assert all(layer.has_range for layer in ann.graph.converted_layers(net))


@pytest.fixture(scope="module")
def trained(data):
    fit(model := mlp(data, 5), data, 8, progress=False)
    return model


@pytest.mark.parametrize("form", ["model", "network", "dict", "file", "wrapped", "safetensors"])
def test_fit_starts_from_weights_in_the_forms_that_people_keep(data, trained, form, tmp_path):
    from safetensors.torch import save_file

    state = trained.state_dict()
    torch.save(state, tmp_path / "file")
    torch.save({"epoch": 3, "state_dict": {f"module._orig_mod.{k}": v for k, v in state.items()}}, tmp_path / "wrapped")
    save_file(state, tmp_path / "w.safetensors")
    network = ann.convert(trained, SignalChain(), data.example)
    forms = {"model": trained, "network": network, "dict": state, "safetensors": tmp_path / "w.safetensors"}
    net = ann.convert(mlp(data), Crossbar(), data.example)
    fit(net, data, 1, lr=0, start_from=forms.get(form, tmp_path / form), progress=False)
    torch.testing.assert_close(net.source.state_dict(), state, rtol=0, atol=0)
    assert evaluate(net, data.test) > 0.8


def test_a_start_that_does_not_fit_is_named_and_changes_nothing(data, trained, tmp_path):
    model, state = mlp(data), trained.state_dict()
    before = copy.deepcopy(model.state_dict())
    (tmp_path / "whole").write_bytes(pickle.dumps(trained, 2))
    torch.save([1], tmp_path / "list")
    for start, words in [
        (state | {"fc2.weight": torch.zeros(3, 64)}, r'\(3, 64\) for "fc2.weight"'),
        ({key: state[key] for key in list(state)[:-1]}, 'lacks "fc2.bias"'),
        (state | {"fc3.weight": torch.zeros(1)}, 'has "fc3.weight"'),
        (tmp_path / "whole", "whole model"),
        (tmp_path / "list", "holds a list"),
        (tmp_path / "absent", "does not exist"),
        (tmp_path, "holds no checkpoint"),
    ]:
        with pytest.raises(ExperimentError, match=words):
            fit(model, data, 1, start_from=start)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"distilation": 0.5}, "distillation"),
        ({"distillation": 2}, "at most 1"),
        ({"digital_epochs": 3}, "none of the 3 epochs"),
        ({"recipe": "best"}, "fixed"),
    ],
)
def test_fit_refuses_bad_settings(data, settings, words):
    with pytest.raises(ExperimentError, match=words):
        fit(mlp(data), data, 3, **settings)


def test_distillation_from_untrained_weights_warns(data):
    with pytest.warns(UserWarning, match="at chance"):
        fit(mlp(data), data, 1, distillation=0.5, progress=False)


@pytest.mark.parametrize(
    "text",
    [
        'hardware.name = "digital"',
        'hardware.name = "mzi"',
        "hardware.ideal = true",
        "training.hardware_aware = false",
        'training.recipe = "fixed"',
    ],
)
def test_nothing_is_chosen_where_nothing_calls_for_it(text):
    assert chosen(text) == {}


def test_a_crossbar_starts_digitally_unless_that_would_harm_or_surprise(data, trained, capsys):
    pcm = 'hardware.name = "pcm"\n'
    assert [chosen(f"{pcm}training.epochs = {n}").get("digital_epochs") for n in (1, 2, 5, 50)] == [None, 1, 3, 3]
    for line in "hardware.clip_sigma = 2", "hardware.ideal = true", 'training.start_from = "x"':
        assert chosen(pcm + line) == {}

    def starts_digitally(net):
        fit(net, data, 2)
        return "digital_epochs = 1" in capsys.readouterr().err

    spliced = ann.convert(mlp(data), Crossbar(), data.example)
    spliced.set_backward("fc2", ann.nn.FeedbackAlignment())
    assert starts_digitally(ann.convert(mlp(data), Crossbar(), data.example))
    assert not starts_digitally(ann.convert(copy.deepcopy(trained), Crossbar(), data.example))
    assert not starts_digitally(spliced)
    assert not starts_digitally(nn.Sequential(ann.convert(mlp(data), Crossbar(), data.example)))


def test_fit_keeps_the_chip_and_the_ranges_that_the_user_has_set(data):
    net = ann.convert(mlp(data), Crossbar(learn_range=False), data.example)
    ann.hardware.program(net, 7)
    fit(net, data, 2, progress=False)
    assert net.state_dict()["analog.hardware.fc1.seed"] == 7
    net = ann.convert(mlp(data), Crossbar(learn_range=False), data.example)
    ann.hardware.calibrate(net, [8 * data.example])
    fit(net, data, 2, progress=False)
    assert net.state_dict()["analog.hardware.fc1.range.limit"] == 8
    fit(net, data, 2, digital_epochs=1, progress=False)
    assert net.state_dict()["analog.hardware.fc1.range.limit"] == 1


def test_a_run_trains_on_the_chip_with_ranges_of_its_own_finding(study):
    study.finish(tiny(hardware='name = "pcm"'))
    assert study.weights()["analog.hardware.fc1.range.steps"] == 3  # calibration would have ended the warm-up


def test_a_frozen_layer_that_keeps_the_network_at_chance_is_named(data):
    model = mlp(data)
    model.fc1.requires_grad_(False)
    with pytest.warns(UserWarning, match='"fc1" are below initial_rms'):
        fit(ann.convert(model, SignalChain(precision=4, leakage=0), data.example), data, 1, progress=False)


def test_flags_make_a_written_out_experiment_choose_again():
    def flagged(text, flags):
        return config.resolve(config.override(resolve(text).table(), flags)[0]).training

    pcm, chain = 'hardware.name = "pcm"\n', 'hardware.name = "signal-chain"\n'
    for own in "", "training.warmup = 0.5", "training.lr = 0.01":
        assert flagged(chain + own, {"hardware.name": "pcm"}) == resolve(pcm + own).training
        assert flagged(pcm + own, {"hardware.name": "signal-chain"}) == resolve(chain + own).training
    assert flagged(pcm, {"training.epochs": 2}).digital_epochs == 1


def test_an_edited_experiment_is_told_what_would_suit_it_now(study):
    table = resolve(tiny()).table()
    table["hardware"]["precision"] = 2
    with pytest.warns(UserWarning, match="round to zero"):
        assert "initial_rms = 0.03125: as given, in place of 0.25" in study.train(tomli_w.dumps(table)).out


def test_distillation_from_chosen_digital_epochs_resumes_from_its_file(study):
    text = tiny(hardware='name = "pcm"', training="distillation = 0.5\nlr = 0.05").replace("96", "500")
    assert study.finish(text) == study.finish(text, "--resume")
    assert "not tested again" in study.train(text + "[evaluation]\nchips = 2", "--resume").out


def test_what_is_given_wins_over_what_is_chosen():
    assert chosen("hardware.precision = 4")["lr_factor"] > chosen("")["lr_factor"] > 1
    assert "lr_factor" not in chosen("training.lr = 0.002") | chosen('training.optimizer = "sgd"')
    assert "logit_scale" not in chosen("training.logit_scale = 1")


def test_the_folder_states_the_recipe_and_the_spread_over_chips(study):
    result = study.train(tiny(hardware="precision = 4", training="warmup = 0.5") + "[evaluation]\nchips = 3")
    metrics, saved = study.metrics(), tomllib.loads(Path("run/experiment.toml").read_text())["training"]
    assert result.err == "" and metrics["recipe"]["warmup"] == {"value": 0.5, "reason": "as given, in place of 0.2"}
    assert {name: entry["value"] for name, entry in metrics["recipe"].items()}.items() <= saved.items()
    assert "round to zero" in metrics["recipe"]["initial_rms"]["reason"] and "initial_rms = 0.125" in result.out
    (row,) = metrics["chips"]
    values = torch.tensor(row["accuracies"])
    assert row["age"] is None and len(values) == 3
    figures = [row[key] for key in ("mean", "std", "min", "max")]
    assert figures == pytest.approx([float(x) for x in (values.mean(), values.std(), *values.aminmax())], abs=1e-6)
    study("report", "run")
    page = Path("run/report.html").read_text()
    assert all(f"{figure:.2%}" in page and f"{figure:.2%}" in result.out for figure in figures)
    assert "round to zero" in page


@pytest.mark.parametrize(
    ("lines", "ages"),
    [
        ('name = "pcm"\nage = 60', [0, 60, 86_400, 31_536_000]),
        ('name = "reram"', [1, 86_400, 172_800]),
        ('name = "pcm"\nideal = true', [None]),
        ('name = "digital"', []),
    ],
)
def test_the_rows_over_chips_are_those_of_evaluate_chips(study, data, lines, ages):
    rows = study.finish(tiny(hardware=lines) + "[evaluation]\nchips = 2", "--seed", 7)["chips"]
    assert [row["age"] for row in rows] == ages
    net, images = load_run("run"), data.test.subset(50)
    for row in rows:
        moments = None if row["age"] is None else [row["age"]]
        again = ann.hardware.evaluate_chips(
            net, lambda net: evaluate(net, images, 32), chips=[7, 8], ages=moments, progress=False
        )
        assert row["accuracies"] == [one["value"] for one in again]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("evaluation.ages = [60]", "nothing ages"),
        ('hardware.name = "reram"\nevaluation.ages = [60]', "evaluation.ages has 60"),
        ("evaluation.chips = -1", "evaluation.chips"),
        ("training.distillation = 0.5", "start_from or digital_epochs"),
        ("training = {epochs = 2, digital_epochs = 2}", "none of the 2 epochs"),
        ("training.warmup = 5", "at most 1"),
        ('training.start_from = "absent.pt"', "does not exist"),
        ("hardware.logit_scale = 2", "training.logit_scale"),
    ],
)
def test_a_bad_recipe_is_refused_before_anything_is_written(study, text, words):
    study.train(text).refused(words)
    assert not Path("run").exists()


@pytest.mark.parametrize("lines", ["training.digital_epochs = 1", "training.digital_epochs = 2", ""])
def test_a_distilled_run_resumes_exactly_even_if_its_start_is_gone(study, lines):
    study.finish(RUN.replace("128", "1000"), "--hardware", "digital", "--epochs", 8, out="start")
    text = f'{RUN}hardware.name = "pcm"\ntraining.start_from = "start"\ntraining.distillation = 0.5\n{lines}'
    assert study.finish(text, out="unbroken")["history"][0]["train_accuracy"] > 0.4
    stop_in_epoch_3(study, text)
    Path("start").rename("gone")
    study.finish(text, "--resume")
    assert study.same_weights("run", "unbroken")


@pytest.mark.parametrize("hardware", ["signal-chain", "pcm"])
def test_a_run_from_before_recipes_goes_on_with_its_own(study, hardware):
    text = f'{RUN}hardware.name = "{hardware}"\n'
    study.finish(text + 'training.recipe = "fixed"', out="unbroken")
    stop_in_epoch_3(study, text + 'training.recipe = "fixed"')
    saved = torch.load("run/checkpoint.pt")
    del saved["teacher"], saved["experiment"]["evaluation"]
    saved["experiment"]["hardware"].pop("train_age", None)
    for key in "recipe", *SETTINGS:
        del saved["experiment"]["training"][key]
    torch.save(saved, "run/checkpoint.pt")
    Path("run/experiment.toml").write_text(tomli_w.dumps(saved["experiment"]))
    study.train(text + 'training.recipe = "auto"', "--resume").refused("its own settings")
    study.finish(text, "--resume")
    assert study.same_weights("run", "unbroken")
