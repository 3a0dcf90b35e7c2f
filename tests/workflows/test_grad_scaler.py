"""Under a `GradScaler`, every gradient is what it would be without one."""

import pytest
import torch
from torch import nn

import analognn as ann

X = torch.randn(16, 8, generator=torch.Generator().manual_seed(1))


def converter():
    return ann.precision.Quantize(8, bound=0.01)


def on_chip(site):
    def edit(model):
        net = ann.convert(model, ann.hardware.Crossbar(), X)
        ann.hardware.calibrate(net, [2 * X])  # so that nothing clips, and a range's gradient is its decay
        return net, site and net.splice(site, converter())

    return edit


def recorded(change):
    return lambda model: (net := ann.record(model, X), change(net))


EDITS = {
    "activation": recorded(lambda net: net.splice(ann.grad(ann.after("0")), converter())),
    "parameter": recorded(lambda net: net.splice(ann.grad(ann.param("0.weight")), ann.nn.GaussianNoise(0.01))),
    "route": recorded(lambda net: net.route(ann.after("1"), ann.after("0"), converter())),
    "rule": recorded(lambda net: net.set_backward("1", lambda grad, call: 0.01 * grad.sign())),
    "forward rule": recorded(lambda net: net.set_backward("1", ann.nn.ForwardRule())),
    "identity rule": recorded(lambda net: net.set_backward("1", ann.nn.IdentityRule())),
    "surrogate rule": recorded(lambda net: net.set_backward("1", ann.nn.SurrogateRule(nn.Sigmoid()))),
    "feedback": recorded(lambda net: net.set_backward("2", ann.nn.FeedbackAlignment())),
    "range": on_chip(None),
    "sums": on_chip(ann.grad(ann.on_chip("0", "sums"))),
}


def build(edit, engine="static", own_code=False):
    torch.manual_seed(0)
    net, _ = EDITS[edit](nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4)))
    net.engine = engine
    if own_code:
        net.source.register_forward_hook(lambda *_: None)
    return net


def gradients(net, scaler, factor=1.0):
    optimizer = torch.optim.SGD(net.parameters(), 0.0)
    optimizer.zero_grad()
    with ann.noise_key(1):
        scaler.scale(factor * net(X).square().mean()).backward()
    scaler.step(optimizer)
    scaler.update()
    return [parameter.grad for parameter in net.parameters()]


@pytest.mark.parametrize("own_code", [False, True])
@pytest.mark.parametrize("edit", EDITS)
def test_gradients_do_not_depend_on_the_scale(edit, engine, own_code):
    scaled, plain = build(edit, engine, own_code), build(edit, engine, own_code)
    growing, none = torch.amp.GradScaler("cpu", growth_interval=1), torch.amp.GradScaler("cpu", enabled=False)
    for _ in range(2):
        torch.testing.assert_close(gradients(scaled, growing), gradients(plain, none), rtol=1e-5, atol=1e-9)


@pytest.mark.parametrize("edit", ["activation", "rule"])
def test_a_converter_does_not_hide_an_overflow_from_the_scaler(edit):
    net, scaler = build(edit), torch.amp.GradScaler("cpu")
    net.source[2].requires_grad_(False)
    gradients(net, scaler, 1e38)
    assert scaler.get_scale() == 2**15


def test_a_backward_pass_that_fails_leaves_no_scale_behind():
    net, none = build("activation"), torch.amp.GradScaler("cpu", enabled=False)
    expected = gradients(net, none)
    with net.source[0].weight.register_hook(lambda grad: 1 / 0), pytest.raises(ZeroDivisionError):
        gradients(net, torch.amp.GradScaler("cpu"))
    torch.testing.assert_close(gradients(net, none), expected)


def test_in_float16_a_splice_sees_the_true_gradient_and_a_rule_is_warned_of():
    found = []
    for scale in 2.0**8, 2.0**12:
        with torch.autocast("cpu", torch.float16):
            found.append(gradients(build("activation"), torch.amp.GradScaler("cpu", scale))[0])
    torch.testing.assert_close(*found, rtol=0.02, atol=1e-4)
    with torch.autocast("cpu", torch.float16), pytest.warns(UserWarning, match="GradScaler.*is_linear"):
        gradients(build("rule"), torch.amp.GradScaler("cpu", 256.0))


def test_a_subclass_with_a_scale_of_its_own_is_seen_too():
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

    net, plain = build("activation"), build("activation")
    ShardedGradScaler("cpu", init_scale=1024.0).scale(net(X).square().mean()).backward()
    plain(X).square().mean().backward()
    torch.testing.assert_close(net.source[0].weight.grad / 1024, plain.source[0].weight.grad)
