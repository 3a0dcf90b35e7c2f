"""`adapt`, judged by the error against the digital model on inputs that it never saw."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import analognn as ann
from analognn.graph import converted_layers
from analognn.hardware import PCM, Crossbar, MZIMesh, RingBank, SignalChain, calibrate, drift, program, read_ranges
from tests.graph.zoo import gpt2_model
from tests.hardware.test_late_layers import ONE, Experts, X

YEAR = 31_536_000
SIZES = torch.tensor([60.0] + [1.0] * 63)


def adapt(net, batches, **options):
    return ann.hardware.adapt(net, batches, progress=False, **options)


def inputs(count=256):
    """With a mean, and one channel far larger than the rest."""
    return 2 + SIZES * torch.randn(count, 64)


def mlp():
    torch.manual_seed(1)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 8)).eval()
    model[0].weight.data /= SIZES
    return model


def error(net, x):
    with torch.no_grad(), ann.noise_key(0):
        return float((net.eval()(x) - net.source(x)).norm() / net.source(x).norm())


def kept(report):
    return {row.remedy for row in report.remedies if row.kept}


@pytest.fixture
def net():
    adapt(net := ann.convert(mlp(), Crossbar(), inputs(2)), inputs().split(64))
    return net


def same_outputs(a, b):
    with torch.no_grad(), ann.noise_key(3):
        return torch.equal(a.eval()(x := inputs(8)), b.eval()(x))


@pytest.mark.parametrize(
    "chip", [Crossbar(), Crossbar(input_range="per_vector"), SignalChain(autorange=True), MZIMesh(size=8), RingBank()]
)
def test_it_halves_the_error_of_calibration_and_reports_it_truly(chip):
    net, batches, test = ann.convert(mlp(), chip, inputs(2)), inputs().split(64), inputs(1024)
    calibrate(net, batches)
    before = error(net, test)
    report = adapt(net, batches)
    assert error(net, test) < before / 2
    assert report.after == pytest.approx(error(net, test), rel=0.25) and report.before > 2 * report.after
    assert all(row.with_it < row.without for row in report.remedies if row.kept)
    assert report.analog_share == net.summary().analog_share and "with it" in repr(report)
    assert all(layer.module.hardware == chip for layer in converted_layers(net))


def test_a_perfect_chip_is_left_alone():
    net = ann.convert(mlp(), Crossbar.ideal(), x := inputs())
    keys = list(net.state_dict())
    assert not kept(adapt(net, x.split(64))) and list(net.state_dict()) == keys and torch.equal(net(x), net.source(x))


def test_the_model_the_flags_the_generator_the_seed_and_the_age_stay():
    model = nn.Sequential(nn.Linear(64, 16), nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 4))
    net, batches = ann.convert(model, Crossbar(), inputs(2)), inputs().split(64)
    program(net, 7)
    drift(net, 3600)
    state, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert kept(adapt(net, batches))
    assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert net.training and model[2].training and torch.equal(torch.get_rng_state(), generator)
    assert {layer.module.chip_instance for layer in converted_layers(net)} == {(7, 3600)}
    assert all(key.startswith("analog.") for key in net.state_dict().keys() - state.keys())


def test_a_second_call_replaces_the_first(net):
    fresh, batches = ann.convert(mlp(), Crossbar(), inputs(2)), torch.randn(256, 64).split(64)
    assert adapt(net, batches) == adapt(fresh, iter(batches))
    assert_close(net.state_dict(), fresh.state_dict(), rtol=0, atol=0)


def test_gains_make_up_for_drift_that_the_chip_does_not_compensate():
    net, test = ann.convert(mlp(), Crossbar(drift_compensation=False), inputs(2)), inputs(1024)
    drift(net, YEAR)
    assert {"output gains", "scaled channels"} <= kept(adapt(net, inputs().split(64)))
    gain = converted_layers(net)[0].module.digital_corrections.gain
    assert gain.median() == pytest.approx(2, rel=0.1) and error(net, test) < 0.2  # PCM keeps half after a year


def test_each_layer_s_outputs_get_the_digital_mean_and_deviation_even_from_single_samples():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 1)).eval()
    net = ann.convert(model, Crossbar(drift_compensation=False), x := torch.rand(48, 3, 12, 12))
    drift(net, YEAR)
    adapt(net, x.split(1))
    with torch.no_grad():
        (std, mean), (true_std, true_mean) = (torch.std_mean(one(x), (0, 2, 3)) for one in (net, model))
    assert_close(std, true_std, rtol=0.1, atol=0)
    assert ((mean - true_mean).abs() < 0.1 * true_std).all()


@pytest.mark.parametrize("input_range", ["static", "per_vector"])
def test_the_range_search_relieves_an_adc_that_saturates(input_range):
    model = nn.Sequential(nn.Linear(512, 16, bias=False))
    model[0].weight.data.sign_()
    net = ann.convert(model, Crossbar(input_range=input_range), x := torch.randn(512, 512).sign())
    calibrate(net, [x])
    assert error(net, x) > 0.6
    assert "searched ranges" in kept(adapt(net, x.split(128))) and error(net, torch.randn(256, 512).sign()) < 0.15


def test_patch_means_rescue_edge_filters_on_smooth_images():
    model = nn.Sequential(nn.Conv2d(3, 32, 9, bias=False))
    model[0].weight.data -= model[0].weight.data.mean((2, 3), keepdim=True)
    x = torch.randn(96, 3, 1, 1) + 0.1 * torch.randn(96, 3, 12, 12)
    net = ann.convert(model, Crossbar.ideal(device=PCM()), x)
    before, report = error(net, x[64:]), adapt(net, x[:64].split(16))
    assert "patch means" in kept(report) and error(net, x[64:]) < before / 4 and report.analog_share < 1


def test_what_was_measured_on_one_chip_is_used_as_it_ages_but_not_on_another_or_in_training():
    net, x = ann.convert(mlp(), Crossbar(drift_compensation=False, train_age=None), inputs(2)), inputs()
    drift(net, 86_400)
    adapt(net, x.split(64))
    drift(net, 90_000)
    assert error(net, x) < 0.2
    assert (net.train()(x) - net.source(x)).norm() < 0.3 * net.source(x).norm()  # gains of 1.5 would show
    program(net, 1)
    with pytest.warns(UserWarning, match="seed 0 at an age of 86400 s.*left out.*adapt again"):
        assert error(net, x) < 0.2
    error(net, x)  # only once


@pytest.mark.parametrize("chip", [Crossbar(drift_compensation=False), SignalChain()], ids=type)
def test_gains_that_were_measured_with_other_weights_are_left_out(chip):
    net, x = ann.convert(mlp(), chip, inputs(2)), inputs()
    for _ in range(2):  # each adapt warns anew
        if isinstance(chip, Crossbar):
            drift(net, YEAR)
        assert "output gains" in kept(adapt(net, x.split(64))) and "gains" in net.summary()
        net.source[2].weight.data.neg_()
        twin = copy.deepcopy(net)
        converted_layers(twin)[1].module.digital_corrections.forget_measured()
        with pytest.warns(UserWarning, match='gains of "2" before its weights'):
            assert same_outputs(net, twin)
        assert "gains" not in net.summary().splitlines()[4]


@pytest.mark.filterwarnings("ignore:adapt measured", "ignore:.*(first time|no input range)")
@pytest.mark.parametrize("change", ["new head", "lora"])
def test_a_layer_that_is_built_again_keeps_the_corrections_that_its_range_is_for(change):
    from peft import LoraConfig, inject_adapter_in_model
    from transformers.pytorch_utils import Conv1D

    model, x = nn.Sequential(Conv1D(24, 64) if change == "lora" else nn.Linear(64, 24)).eval(), 20 + inputs()
    adapt(net := ann.convert(model, Crossbar(), x), x.split(64))
    if change == "lora":
        inject_adapter_in_model(LoraConfig(target_modules=["0"], fan_in_fan_out=True), model)
        list(net.parameters())  # as an optimiser would, before the next call
    else:
        model[0] = nn.Linear(64, 5)
    assert error(net, x) < 0.1


@pytest.mark.parametrize(("shape", "key"), [((1, 10_000), "sound"), ((3, 8, 8), "logits")])
def test_a_last_axis_that_holds_no_classes_gets_no_softmax(shape, key):
    class Named(nn.Sequential):
        def forward(self, x):
            return {key: super().forward(x)}

    model, x = Named((nn.Conv1d, nn.Conv2d)[len(shape) - 2](shape[0], 4, 1)), 9 + torch.randn(4, *shape)
    report = adapt(ann.convert(model, Crossbar(), x), x.split(2))
    assert report.measure == "relative error" and report.after < report.before / 2


def test_the_plain_logits_of_a_language_model_are_known_by_its_vocabulary():
    model, ids = nn.Sequential(nn.Embedding(10_000, 4), nn.Linear(4, 10_000)), torch.randint(10_000, (2, 8))
    assert adapt(ann.convert(model, Crossbar(), ids), ids.split(1)).measure == "KL divergence"


def test_a_convolution_s_range_does_not_come_from_its_padding():
    class Masked(nn.Sequential):
        def forward(self, x, attention_mask):
            return super().forward(x).mT

    x, mask = 10 + torch.randn(16, 8, 50), (torch.arange(50) < 45).expand(16, 50)
    net = ann.convert(Masked(nn.Conv1d(8, 8, 1)), Crossbar.ideal(dac_bits=5), (x, mask))
    assert "centred channels" in kept(adapt(net, [(x, mask)])) and read_ranges(net)["0"] < 6


@pytest.mark.parametrize("cut", [1, 255])
def test_a_batch_of_one_beside_a_large_one_is_not_all_that_is_fitted_or_judged(cut):
    net = ann.convert(mlp(), Crossbar(), x := inputs())
    assert adapt(net, x.tensor_split([cut])).after == pytest.approx(error(net, inputs(1024)), rel=0.15)
    assert error(net, x) < 0.1


def test_a_history_does_not_take_its_trials_for_steps():
    net = ann.convert(mlp(), Crossbar(), x := inputs())
    with ann.analysis.History(net) as history:
        adapt(net, x.split(128))
        net(x)
    assert len(history.steps) == 1


def test_inside_evaluate_chips_it_lasts_for_one_row():
    net, x = ann.convert(mlp(), Crossbar(), inputs(2)), inputs()
    calibrate(net, [x])
    state, options = copy.deepcopy(net.state_dict()), {"chips": 2, "ages": [0, YEAR], "progress": False}
    plain = ann.hardware.evaluate_chips(net, lambda net: error(net, x), **options)
    rows = ann.hardware.evaluate_chips(
        net, lambda net: {"before": error(net, x), "after": adapt(net, x.split(64)).after}, **options
    )
    assert [row["before"] for row in rows] == [row["value"] for row in plain]
    assert rows[0]["after"] < rows[1]["after"] < rows[1]["before"] / 2
    assert_close(net.state_dict(), state, rtol=0, atol=0)


def test_it_is_saved_with_the_network_and_goes_with_a_checkpoint_that_lacks_it(net, tmp_path):
    from safetensors.torch import load_file, save_file

    save_file(net.state_dict(), tmp_path / "net")
    fresh = ann.convert(mlp(), Crossbar(), inputs(2))
    plain = copy.deepcopy(fresh.state_dict())
    assert not same_outputs(fresh, net)
    fresh.load_state_dict(load_file(tmp_path / "net"))
    assert all(same_outputs(one, net) for one in (fresh, copy.deepcopy(net), pickle.loads(pickle.dumps(net))))
    for state in plain, net.source.state_dict():
        (other := copy.deepcopy(net)).load_state_dict(state)
        assert list(other.state_dict()) == list(plain)


def test_it_outlasts_calibrate_a_new_recipe_and_a_partial_checkpoint(net):
    keys = set(net.state_dict())
    ann.hardware.configure(net, train_noise=0.01, train_age=None, clip_sigma=None, learn_range=False)
    calibrate(net, [x := inputs()])
    net.load_state_dict({k: v for k, v in net.state_dict().items() if "hardware.0" not in k}, strict=False)
    assert error(net, x) < 0.15 and set(net.state_dict()) == keys


def test_gains_that_were_measured_under_other_settings_are_taken_off():
    net, x = ann.convert(mlp(), Crossbar(drift_compensation=False), inputs(2)), inputs()
    drift(net, YEAR)
    adapt(net, x.split(64))
    with pytest.warns(UserWarning, match='configure has changed the chip of "2".*adapt again'):
        ann.hardware.configure(net, only="2", drift_compensation=True)
    assert error(net, x) < 0.25  # or that layer's drift would be made up for twice
    with pytest.warns(UserWarning, match='calibrate has changed the chip of "0"'):
        calibrate(net, [x], adc=True)


def test_a_user_s_chip_is_adapted_and_may_use_the_obvious_names():
    class Layer(ann.hardware.ChipLayer):
        def __init__(self, hardware, product):
            super().__init__(hardware, product)
            self.input_range, self.calibrating, self.adaptation = 8.0, False, nn.LayerNorm(1)

        def forward(self, x, matrix, bias, product):
            return product(x.clamp(-self.input_range, self.input_range), matrix, bias)

    class Chip:
        def build(self, product):
            return Layer(self, product)

    net, fresh = (ann.convert(mlp(), Chip(), x := inputs()) for _ in range(2))
    assert error(net, x) > 5 * adapt(net, x.split(64)).after
    fresh.load_state_dict(net.state_dict())
    assert same_outputs(fresh, net)


def test_training_goes_on_from_it(net, engine):
    net.engine, teacher, x = engine, mlp(), inputs(512)
    nn.init.normal_(teacher[2].weight, std=0.05)
    target, optimizer, losses = teacher(x).detach(), torch.optim.Adam(net.parameters(), 1e-3), []
    ranges = read_ranges(net)
    for _ in range(60):
        optimizer.zero_grad()
        (loss := F.mse_loss(net.train()(x), target)).backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 10 and read_ranges(net) == pytest.approx(ranges, abs=0.07)
    adapt(net, x.split(128))
    assert F.mse_loss(net.eval()(x), target) < losses[0] / 10


def test_it_can_be_called_in_inference_mode_and_training_follows():
    net = ann.convert(mlp(), Crossbar(), x := inputs())
    with torch.inference_mode():
        assert kept(adapt(net, x.split(64)))
    net.train()(x).sum().backward()
    assert net.source[0].weight.grad.any()


def test_a_metric_decides_in_place_of_the_divergence():
    net, x = ann.convert(mlp(), Crossbar(), inputs(2)), inputs()
    report = adapt(net, [x], metric=lambda net: -error(net, x))
    assert report.after == -error(net, x) > report.before / 2
    assert not kept(report := adapt(net, [x], metric=lambda net: 1.0)) and report.after == report.before == 1
    assert not any("digital_corrections" in key for key in net.state_dict()) and all(read_ranges(net).values())


def test_remedies_that_only_suit_the_fitted_batches_are_refused():
    net = ann.convert(mlp(), Crossbar.ideal(device=PCM()), inputs(2))
    report = adapt(net, [50 + torch.randn(64, 64), torch.randn(64, 64)])  # the second is held out
    assert "centred channels" not in kept(report) and report.after <= report.before


def test_one_batch_is_cut_in_two_and_one_sample_is_warned_of():
    net = ann.convert(mlp(), Crossbar(), x := inputs())
    assert adapt(net, [x]).after < 0.15
    with pytest.warns(UserWarning, match="one sample"):
        assert adapt(net, [x[None]]).after < 0.15


def test_a_first_axis_that_holds_no_samples_is_not_cut():
    class OnAGraph(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc, self.edges = nn.Linear(64, 8), torch.rand(32, 32)

        def forward(self, x):
            return self.edges @ self.fc(x)

    with pytest.warns(UserWarning, match="one sample"):
        assert kept(adapt(ann.convert(OnAGraph(), Crossbar(), x := inputs(32)), [x]))


def test_the_batches_that_it_holds_do_not_grow_with_their_number(monkeypatch):
    from analognn.hardware.deployment import passes

    copies, copy_of, most = [], passes.copy_of, []
    monkeypatch.setattr(passes, "copy_of", lambda *a: copies.append(weakref.ref(one := copy_of(*a))) or one)

    def stream():
        for count in range(200):
            if count in (99, 199):
                gc.collect()
                most.append(sum(one() is not None for one in copies))
            yield 1 + torch.randn(4, 4) + 99 * (count >= 100)

    net = ann.convert(nn.Sequential(nn.Linear(4, 2)), Crossbar(), torch.randn(2, 4))
    adapt(net, stream(), metric=lambda net: 0.0)
    assert most[0] == most[1] < 40 and read_ranges(net)["0"] > 100  # yet the last batches count


class Encoder(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=batch_first)

    def forward(self, x, src_key_padding_mask):
        return self.layer(x, src_key_padding_mask=src_key_padding_mask)


@pytest.mark.parametrize(("kind", "length"), [("batch first", 9), ("time first", 6), ("gpt2", 6)])  # a batch has 6
def test_what_stands_in_padded_positions_makes_no_difference(kind, length):
    model = (gpt2_model() if kind == "gpt2" else Encoder(kind == "batch first")).eval()
    real = torch.arange(length) < torch.randint(2, length + 1, (4, 6, 1))
    tokens, vectors, states = torch.randint(1, 19, real.shape), 1 + torch.randn(*real.shape, 16), []
    for filling in 0, 19:
        if kind == "gpt2":
            pairs = zip(tokens.where(real, filling), real.long(), strict=True)
            batches = [{"input_ids": ids, "attention_mask": mask} for ids, mask in pairs]
            net = ann.convert(model, Crossbar(), (), batches[0])
        else:
            xs = vectors.where(real[..., None], filling)
            batches = list(zip(xs if kind == "batch first" else xs.transpose(1, 2), ~real, strict=True))
            net = ann.convert(model, Crossbar(), batches[0])
        assert kept(adapt(net, batches))
        states.append(net.state_dict())
    assert_close(*states)


def test_a_language_model_is_judged_by_its_kl_divergence():
    model, ids = gpt2_model(n_embd=32).eval(), torch.randint(20, (96, 16))
    net = ann.convert(model, Crossbar(), ids[:1])
    report = adapt(net, [{"input_ids": part, "labels": part} for part in ids[:64].split(16)])
    with torch.no_grad():
        ours, theirs = (one(ids[64:]).logits.flatten(0, 1).log_softmax(1) for one in (net, model))
    expected = F.kl_div(ours, theirs, log_target=True, reduction="batchmean")
    assert report.measure == "KL divergence" and report.after == pytest.approx(expected, rel=0.25)


def test_a_recurrent_model():
    model, x = nn.LSTM(64, 32, batch_first=True), inputs(640).view(64, 10, 64)
    model.weight_ih_l0.data /= SIZES
    report = adapt(ann.convert(model, Crossbar(), x), x.split(16))
    assert report.after < report.before / 3


@pytest.mark.filterwarnings("ignore:.*ran for the first time")
def test_layers_that_a_late_batch_reaches_are_adapted_and_load_into_a_network_that_has_not_met_them():
    net, fresh = (ann.convert(Experts(), Crossbar(drift_compensation=False), ONE).eval() for _ in range(2))
    drift(net, YEAR)
    adapt(net, [ONE, ONE, *X.split(20)])
    assert [layer.module.digital_corrections is not None for layer in converted_layers(net)] == [True] * 4
    fresh.load_state_dict(net.state_dict())
    with torch.no_grad(), ann.noise_key(0):
        assert torch.equal(fresh(X), net(X))


def test_a_failure_leaves_the_earlier_corrections(net):
    state, calls = copy.deepcopy(net.state_dict()), iter(range(3))

    def interrupted(net):
        if next(calls) == 2:
            raise KeyboardInterrupt
        return 0.0

    with pytest.raises(KeyboardInterrupt):
        adapt(net, [3 * inputs()], metric=interrupted)
    assert_close(net.state_dict(), state, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("batches", "options", "kind", "words"),
    [
        (torch.ones(2, 64), {}, TypeError, r"Pass \[batch\]"),
        ([], {}, ValueError, "no batches"),
        ([(torch.ones(2, 64), torch.ones(2))], {}, TypeError, "leave them out: adapt"),
        ([torch.ones(2, 64)], {"metric": 0.9}, TypeError, "metric is 0.9"),
        ([torch.ones(2, 64)], {"metric": lambda net: {"a": 1}}, TypeError, "one number"),
    ],
)
def test_bad_arguments_are_named(batches, options, kind, words):
    with pytest.raises(kind, match=words):
        adapt(ann.convert(mlp(), Crossbar(), inputs(2)), batches, **options)


def test_an_output_that_cannot_be_compared_asks_for_a_metric():
    class Classes(nn.Sequential):
        def forward(self, x):
            return super().forward(x).argmax(1)

    with pytest.raises(ValueError, match="metric="):
        adapt(ann.convert(Classes(nn.Linear(64, 3)), Crossbar(), x := inputs()), x.split(64))
