"""Pulses under the training loops that people write."""

import copy
import pickle
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.optim import SGD, Adam, AdamW, lr_scheduler
from torch.utils.checkpoint import checkpoint

import analognn as ann
from analognn.hardware import (
    AGAD,
    ConstantStep,
    MixedPrecision,
    PulsedCrossbar,
    SoftBounds,
    TikiTaka,
    TTv2,
    count_pulses,
)
from tests.hardware.pulsed.rig import Rig, same_state

STEP = 2**-8
COUNTING = PulsedCrossbar.ideal(device=ConstantStep.ideal(step=STEP, bound=8.0))
MIXED = PulsedCrossbar.ideal(device=ConstantStep.ideal(step=1e-4, bound=8.0), update=MixedPrecision())
HIDDEN = PulsedCrossbar(SoftBounds.reram(step=0.02, write_noise=2.0), AGAD(granularity=50, chopping=0.5), rows=5)
ONE = torch.ones(1, 1)


def counter(lr=STEP, **options):
    """With `ONE` as its input, a gradient of -n moves its weight up by exactly n pulses."""
    return Rig(COUNTING, [[0.0]], lr, **options)


def pulses(rig):
    return rig.weight.item() / STEP


def test_a_scheduler_sets_the_rate_of_the_pulses():
    rig = counter(lr=8 * STEP)
    scheduler = lr_scheduler.StepLR(rig.optimizer, 1, 0.5)
    for _ in range(3):
        rig.step(ONE, -ONE)
        scheduler.step()
    assert pulses(rig) == 8 + 4 + 2
    assert counter(maximize=True).step(ONE, 3 * ONE).item() == 3 * STEP


@pytest.mark.parametrize("set_to_none", [True, False])
def test_the_pulses_are_those_of_what_grad_holds(set_to_none, engine):
    rig, x = counter(), ONE.clone().requires_grad_()
    rig.net.engine = engine
    rig.net(x).backward(-16 * ONE)
    rig.optimizer.zero_grad(set_to_none)
    torch.autograd.grad(rig.net(x), [x, rig.weight], -8 * ONE)
    ann.explain(rig.net, torch.sum, x)
    buffer = ONE.clone()
    for size in 1, 2:
        rig.net(buffer.fill_(size)).backward(-ONE)
    rig.net(x).backward(-8 * ONE, inputs=[x])
    rig.optimizer.step()
    assert pulses(rig) == 3
    rig.optimizer.step()
    assert pulses(rig) == count_pulses(rig.net)[0]["pulses"] == 6
    rig.optimizer.zero_grad(set_to_none)
    rig.optimizer.step()
    assert pulses(rig) == 6


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_sends_each_sample_once(reentrant):
    rig, x = counter(), ONE.clone().requires_grad_()
    (checkpoint(rig.net, x, use_reentrant=reentrant) + 2 * rig.net(x)).backward(-ONE)
    rig.optimizer.step()
    assert pulses(rig) == 3


def test_a_grad_scaler_and_autocast_change_no_pulse():
    rig, scaler = counter(), torch.amp.GradScaler("cpu", 1024.0)
    for factor in 3, float("inf"), 2:
        rig.optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            y = rig.net(ONE)
        assert y.dtype == torch.bfloat16
        scaler.scale(-factor * y.float().sum()).backward()
        scaler.step(rig.optimizer)
        scaler.update()
    assert pulses(rig) == 5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_the_devices_keep_steps_that_the_models_type_cannot(dtype):
    rig = Rig(COUNTING, [[4.0]], STEP)
    rig.net.to(dtype)
    for _ in range(8):
        rig.optimizer.zero_grad()
        rig.net(ONE.to(dtype)).backward(-ONE.to(dtype))
        rig.optimizer.step()
    assert rig.weight.item() == 4 + 8 * STEP and rig["weights"].dtype == torch.float32


def test_a_closure_is_pulsed_and_checked():
    rig = counter()

    def closure(clip=None):
        rig.optimizer.zero_grad()
        rig.net(ONE).backward(-3 * ONE)
        return nn.utils.clip_grad_norm_(rig.weight, clip or 10)

    assert rig.optimizer.step(closure) == 3 and pulses(rig) == count_pulses(rig.net)[0]["pulses"] == 3
    with pytest.raises(ann.GraphError, match="gradient clipping"):
        rig.optimizer.step(closure=lambda: closure(1))
    assert pulses(rig) == 3


def test_a_hand_written_update_is_pulsed_by_step_and_warned_of_without():
    rig = counter()
    rig.net(ONE).backward(-3 * ONE)
    rig.weight.data -= 2 * STEP * rig.weight.grad
    for _ in range(2):
        ann.hardware.step(rig.net)
    assert pulses(rig) == count_pulses(rig.net)[0]["pulses"] == 6
    with pytest.warns(UserWarning, match=r"no pulses.*ann\.hardware\.step"):
        for _ in range(2):
            rig.net(ONE).backward(-ONE)
            rig.weight.data -= STEP * rig.weight.grad


def test_a_hand_written_update_that_is_not_sgd_is_refused_and_taken_back():
    rig = Rig(COUNTING, start := torch.randn(3, 3))
    rig.net(torch.randn(2, 3)).square().sum().backward()
    rig.weight.data -= 0.1 * rig.weight.grad.sign()
    with pytest.raises(ann.GraphError, match="hand-written"):
        ann.hardware.step(rig.net)
    assert torch.equal(rig.weight, start)


def test_weights_that_are_rewritten_at_every_step_are_warned_of():
    rig = Rig(PulsedCrossbar(update=TikiTaka()), [[0.5]])
    with pytest.warns(UserWarning, match="hand-written weight decay"):
        for _ in range(10):
            rig.step(ONE, 0.01 * ONE)
            rig.weight.data *= 0.99


def test_the_digital_model_is_trained_as_ever():
    rig = counter()
    rig.step(ONE, -ONE)
    rig.net(ONE).backward(-ONE)
    for optimizer in rig.optimizer, Adam(rig.model.parameters(), lr=0.25):
        optimizer.zero_grad()
        rig.model(ONE).backward(-0.3 * ONE)
        optimizer.step()
    assert rig.weight.item() == pytest.approx(1.3 * STEP + 0.25) and count_pulses(rig.net)[0]["pulses"] == 1


def mlp():
    return nn.Sequential(nn.Linear(8, 6), nn.Tanh(), nn.Linear(6, 3))


def train(net, optimizer, steps, after_backward=lambda net: None):
    for step in steps:
        optimizer.zero_grad()
        net(ann.kernels.normal((12, 8), step)).sub(0.5).square().mean().backward()
        after_backward(net)
        optimizer.step()
    return net


def add_penalty(net):
    (1e-4 * net[0].weight.square().sum()).backward()


@pytest.mark.parametrize(
    ("optimizer", "after_backward", "words"),
    [
        (lambda p: Adam(p), None, "the optimiser Adam"),
        (lambda p: SGD(p, 0.1, momentum=0.9), None, "momentum=0.9"),
        (lambda p: SGD(p, 0.1, weight_decay=1e-4), None, "weight_decay=0.0001"),
        (lambda p: lr_scheduler.OneCycleLR(SGD(p, 0.1), 0.1, 10).optimizer, None, "cycle_momentum=False"),
        (None, lambda net: nn.utils.clip_grad_norm_(net.parameters(), 0.1), "clip_grad_norm_"),
        (None, lambda net: nn.utils.clip_grad_value_(net.parameters(), 0.05), "clip_grad_value_"),
        (None, lambda net: net[2].weight.grad.data.clamp_(-0.05, 0.05), "gradient clipping"),
        (None, add_penalty, "penalty in the loss"),
    ],
)
def test_what_pulses_cannot_express_is_refused_by_name_before_anything_changes(optimizer, after_backward, words):
    net = ann.convert(model := mlp(), COUNTING, torch.ones(1, 8))
    before, optimizer = copy.deepcopy(model), (optimizer or SGD)(net.parameters())
    with pytest.raises(ann.GraphError, match=f"{words}.*MixedPrecision"):
        train(net, optimizer, [0], after_backward or (lambda net: None))
    assert same_state(model, before)


def test_digital_parameters_may_have_any_optimiser_and_frozen_layers_get_no_pulses():
    net = ann.convert(model := mlp(), COUNTING, torch.ones(1, 8))
    model[2].weight.requires_grad_(False)
    before, biases = copy.deepcopy(model), AdamW([model[0].bias, model[2].bias])
    train(net, SGD([model[0].weight], lr=0.5), range(2), lambda net: biases.step())
    assert [row["pulses"] > 0 for row in count_pulses(net)] == [True, False]
    assert torch.equal(model[2].weight, before[2].weight) and not torch.equal(model[2].bias, before[2].bias)


@pytest.mark.parametrize("optimizer", [lambda p: AdamW(p, 0.01, weight_decay=1), lambda p: SGD(p, 0.1, momentum=0.9)])
def test_mixed_precision_follows_any_optimiser_to_within_a_step(optimizer):
    digital = copy.deepcopy(model := mlp())
    for net in digital, ann.convert(model, MIXED, torch.ones(1, 8)):
        train(net, optimizer(net.parameters()), range(5), lambda net: nn.utils.clip_grad_norm_(net.parameters(), 0.1))
    assert 1e-5 < (model[0].weight - digital[0].weight).abs().max() < 2e-4


def test_mixed_precision_pulses_only_the_end_of_a_line_search():
    rig = Rig(MIXED, [[0.0]])
    optimizer = torch.optim.LBFGS([rig.weight], line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        (loss := (rig.net(ONE) - 0.30005).square().sum()).backward()
        return loss

    optimizer.step(closure)
    assert rig.weight.item() == pytest.approx(0.3, abs=3e-5) and count_pulses(rig.net)[0]["pulses"] == 3000


@pytest.mark.parametrize("chip", [COUNTING, MIXED])
def test_a_gradient_that_is_not_finite_sends_nothing(chip):
    rig = Rig(chip, [[0.5]])
    with pytest.raises(ann.GraphError, match="NaN or infinite"):
        rig.step(ONE, float("inf") * ONE)
    assert rig.weight.item() == 0.5 and rig.step(ONE, STEP * ONE).isfinite()


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3, 8) / 4)

    def forward(self, x):
        return nn.functional.linear(x, self.weight) @ self.weight


def pruned():
    prune.random_unstructured((model := mlp())[0], "weight", 0.5)
    return model


@pytest.mark.parametrize("chip", [COUNTING, MIXED])
@pytest.mark.parametrize(("build", "words"), [(Tied, "share one weight"), (pruned, "computed from other parameters")])
def test_a_weight_that_is_not_one_array_is_refused(build, words, chip):
    net = ann.convert(build(), chip, torch.ones(1, 8))
    with pytest.raises(ann.GraphError, match=words):
        train(net, SGD(net.parameters()), [0])


def test_replicas_are_refused(monkeypatch):
    from analognn.graph.model import sharding

    rig, group = counter(), type("Group", (), {"size": lambda self: 2})()
    monkeypatch.setattr(sharding, "active_ddp", lambda: sharding.Replicas(group, tuple))
    with pytest.raises(ann.GraphError, match="DDP"):
        rig.net(ONE)
    with torch.no_grad():
        assert rig.net(ONE) == 0


def fresh(chip=HIDDEN, seed=0):
    torch.manual_seed(seed)
    return ann.convert(mlp(), chip, torch.ones(1, 8))


def go_on(net, steps, seed):
    torch.manual_seed(seed)
    return train(net, SGD(net.parameters(), lr=0.5), steps)


@pytest.mark.parametrize("way", ["state_dict", "save", "pickle", "copy", "look"])
@pytest.mark.parametrize("chip", [HIDDEN, HIDDEN.replace(update=MixedPrecision())], ids=["AGAD", "mixed"])
def test_a_run_resumes_bit_for_bit(way, chip, tmp_path):
    expected, net = go_on(go_on(fresh(chip), range(3), 1), range(3, 6), 2), go_on(fresh(chip), range(3), 1)
    if way == "state_dict":
        state, net = net.state_dict(), go_on(fresh(chip, 9), range(2), 3)
        net.load_state_dict(state)
    elif way == "save":
        ann.save(net, tmp_path)
        net = ann.load(tmp_path, mlp(), torch.ones(1, 8))
    elif way == "look":
        metric = lambda net: net(torch.ones(2, 8)).sum()  # noqa: E731
        ann.hardware.evaluate_chips(net, metric, chips=2, ages=[0, 100], progress=False)
        ann.analysis.sensitivity(net, metric, by="effect")
        ann.analysis.diagnose(net, torch.sum, torch.ones(2, 8))
        ann.hardware.configure(net, out_noise=0.5)
        ann.hardware.configure(net, out_noise=chip.out_noise)
    else:
        net = pickle.loads(pickle.dumps(net)) if way == "pickle" else copy.deepcopy(net)
    found, wanted = go_on(net, range(3, 6), 2).state_dict(), expected.state_dict()
    assert [key for key in wanted if not torch.equal(found[key], wanted[key]) and "fingerprint" not in key] == []
    assert all(row["pulses"] for row in count_pulses(net))


def test_pulses_follow_the_noise_key_and_differ_from_step_to_step():
    def changes(key, seed):
        torch.manual_seed(seed)
        rig = Rig(COUNTING, torch.zeros(20, 20), STEP / 4)
        with ann.noise_key(key):
            first, second = (rig.step(torch.ones(1, 20), torch.ones(1, 20)) for _ in range(2))
        return torch.stack([first, second - first])

    assert torch.equal(found := changes(1, 0), changes(1, 5))
    assert not torch.equal(found, changes(2, 0)) and not torch.equal(*found)


def test_a_run_repeats_at_any_thread_count():
    def run(threads):
        torch.set_num_threads(threads)
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(784, 256), nn.Sigmoid(), nn.Linear(256, 10))
        net = ann.convert(model, PulsedCrossbar(update=TTv2()), torch.ones(1, 784))
        optimizer = SGD(net.parameters(), lr=0.5)
        for _ in range(5):
            optimizer.zero_grad()
            nn.functional.cross_entropy(net(torch.rand(10, 784)), torch.arange(10)).backward()
            optimizer.step()
        return net

    threads = torch.get_num_threads()
    try:
        assert same_state(run(1), run(3))
    finally:
        torch.set_num_threads(threads)


def test_another_seed_or_device_is_written_afresh_and_a_checkpoint_of_other_tiles_is_refused():
    net = go_on(fresh(), range(2), 1)
    state, other = copy.deepcopy(net.state_dict()), fresh(HIDDEN.replace(rows=None))
    ann.hardware.configure(net, device=ConstantStep.ideal(step=0.01, bound=0.2))
    assert go_on(net, [0], 1)[0].weight.abs().max().item() == pytest.approx(0.2)
    with pytest.raises((ValueError, RuntimeError), match="same layers, rows and cols"):
        other.load_state_dict(state)
        go_on(other, [0], 1)


@pytest.mark.parametrize("update", ["PulsedSGD", "MixedPrecision", "TikiTaka", "TTv2", "AGAD"])
def test_each_update_trains_at_its_defaults(update):
    data = ann.experiment.load_data("digits")
    model = ann.experiment.build_model("mlp", data.shape, hidden=[32])
    net = ann.convert(model, PulsedCrossbar(update=getattr(ann.hardware, update)()), data.example)
    ann.experiment.fit(net, data, 20 if update == "AGAD" else 8, lr=0.5, batch_size=64, progress=False)
    assert ann.experiment.evaluate(net, data.test) > 0.8


@pytest.mark.parametrize("chip", [COUNTING, COUNTING.replace(update=MixedPrecision())], ids=["SGD", "mixed"])
@pytest.mark.parametrize("way", ["assigned", "by hand", "in backward"])
def test_a_gradient_that_does_not_wait_in_grad_is_pulsed_too(way, chip, engine):
    rig = Rig(chip, [[0.0]], STEP)
    rig.net.engine = engine
    if way == "in backward":
        rig.weight.register_post_accumulate_grad_hook(lambda _: rig.optimizer.step() or rig.optimizer.zero_grad())
    for _ in range(2):
        if way == "in backward":
            rig.net(ONE).backward(-3 * ONE)
            continue
        (grad,) = torch.autograd.grad(rig.net(ONE), rig.weight, -3 * ONE)
        if way == "assigned":
            rig.weight.grad = grad
            rig.optimizer.step()
        else:
            rig.weight.data -= STEP * grad
            ann.hardware.step(rig.net)
    assert pulses(rig) == count_pulses(rig.net)[0]["pulses"] == 6


def test_half_precision_hides_neither_clipping_nor_lost_changes():
    rig, x = Rig(COUNTING, torch.zeros(4, 4), STEP), torch.randn(64, 1, 4).bfloat16()
    rig.net.bfloat16()
    for factor in 1.0, 0.95:
        rig.optimizer.zero_grad()
        for one in x:
            rig.net(one).backward(one)
        rig.weight.grad *= factor
        with pytest.raises(ann.GraphError, match="clipping") if factor < 1 else nullcontext():
            rig.optimizer.step()
    ann.hardware.configure(rig.net, update=MixedPrecision())
    with pytest.raises(ann.GraphError, match="Keep the model in float32"):
        rig.optimizer.step()


def test_a_weight_that_no_optimiser_holds_does_not_keep_its_samples():
    net = ann.convert(model := mlp(), COUNTING, torch.ones(1, 8))
    train(net, SGD(model[2].parameters(), lr=0.1), range(12))
    assert [len(layer.module.stepping.ledger.entries) for layer in ann.graph.converted_layers(net)] == [0, 1]
    with pytest.raises(ann.GraphError, match="never cleared"):
        SGD(model[0].parameters()).step()
    assert count_pulses(train(net, SGD(net.parameters(), lr=0.5), [0]))[0]["pulses"]


class Either(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)

    def forward(self, x):
        return self.first(x) if x.sum() > 0 else self.second(x)


@pytest.mark.parametrize("chip", [COUNTING, MIXED], ids=["SGD", "mixed"])
def test_a_penalty_does_not_move_an_idle_layer_digitally(chip):
    net = ann.convert(model := Either(), chip, -ONE)
    (net(ONE) + model.second.weight.square()).sum().backward()
    with pytest.raises(ann.GraphError, match=r'"second".*penalty') if chip is COUNTING else nullcontext():
        SGD(net.parameters(), lr=0.1).step()
        assert all(row["pulses"] for row in count_pulses(net))


@pytest.mark.parametrize("chip", [COUNTING, MIXED], ids=["SGD", "mixed"])
def test_a_second_conversion_takes_the_weights_over(chip):
    rig = Rig(chip, [[0.0]], STEP)
    old, _ = rig.net, rig.step(ONE, -ONE)
    before, rig.net = count_pulses(old), ann.convert(rig.model, chip, ONE)
    assert rig.step(ONE, -2 * ONE).item() == pytest.approx(3 * STEP, abs=2e-4) and count_pulses(old) == before


def test_adapt_leaves_the_devices_their_weights():
    net, x = go_on(fresh(PulsedCrossbar()), range(2), 1), torch.randn(256, 8) * torch.logspace(-2, 2, 8)
    ann.hardware.adapt(net, x.split(64), progress=False)
    assert torch.equal(ann.explain(net.eval(), None, x).value(ann.on_chip("0", "weights")), net[0].weight)
    assert count_pulses(go_on(net.train(), [2], 2))[0]["steps"] == 3
