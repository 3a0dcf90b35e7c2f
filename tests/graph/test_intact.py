"""The model keeps its own weights and methods: in another thread, inside a call, and after any interruption."""

import copy
import pickle
import sys
import threading

import pytest
import torch
from torch import nn

import analognn as ann
from analognn._torch_private import mode_stacks
from analognn.kernels.rng.keys import scope_position
from tests.graph.helpers import Model

X = torch.linspace(-1, 2, 12).reshape(3, 4)
CLASSES = nn.Linear, nn.Sequential, nn.LSTM, nn.BatchNorm1d, nn.Tanh


class Pause(nn.Module):
    """Spliced in, it lets a test act in the middle of a call."""

    action = staticmethod(lambda: None)

    def forward(self, x):
        Pause.action()
        return x


def nothing(*_):
    pass


def noisy_network(own_code, engine):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.LSTM(4, 2)).eval()
    net = ann.convert(model, ann.hardware.SignalChain(), X, only="0")
    net.engine = engine
    net.splice(ann.param("*weight*"), ann.nn.GaussianNoise(0.5))
    if own_code:
        model[2].register_forward_hook(nothing)
    return net


def facts(model):
    """Everything by which one could tell that the model had been touched."""
    modules = list(model.modules())
    attributes = [sorted(vars(module)) for module in modules]
    methods = [module.forward.__func__ for module in modules]
    held = [id(tensor) for tensor in (*model.parameters(), *model.buffers(), model[0].weight, *model[3]._flat_weights)]
    return attributes, methods, held, {key: value.tolist() for key, value in model.state_dict().items()}


@pytest.mark.parametrize("own_code", [False, True])
def test_another_thread_sees_the_plain_model_in_the_middle_of_a_call(own_code, engine, monkeypatch):
    net = noisy_network(own_code, engine)
    model, seen = net.source, []
    net.splice(ann.on_chip("0", "inputs"), Pause())
    expected = [(facts(model), model(X)[0].tolist(), model(X)[0].tolist())]

    def look():
        seen.append((facts(model), model(X)[0].tolist(), pickle.loads(pickle.dumps(model))(X)[0].tolist()))

    def from_another_thread():
        thread = threading.Thread(target=look)
        thread.start()
        thread.join()

    monkeypatch.setattr(Pause, "action", from_another_thread)
    net(X)
    assert seen == expected


def test_a_state_dict_or_a_copy_made_inside_a_call_has_the_trained_weights(engine):
    saved = []

    def forward(self, x):
        saved[:] = copy.deepcopy(self.state_dict()), copy.deepcopy(self.fc).state_dict(prefix="fc.")
        return self.fc(x)

    net = ann.record(model := Model(forward, fc=nn.Linear(4, 4)), X)
    net.engine = engine
    net.splice(ann.param("*"), ann.nn.GaussianNoise(0.5))
    assert not torch.allclose(net(X), model.fc(X))
    torch.testing.assert_close(saved, [model.state_dict()] * 2, rtol=0, atol=0)


def interrupted(call, at):
    """Run `call` with Ctrl-C at the `at`-th place where Python handles signals. False if it ended before that."""
    count = 0

    def profile(frame, event, argument):
        nonlocal count
        count += (is_place := event in ("call", "c_return"))
        if is_place and count == at:
            raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        call()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return count >= at


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(("own_code", "records"), [(False, False), (True, False), (False, True)])
def test_ctrl_c_at_any_moment_leaves_the_model_and_the_network_as_they_were(own_code, records, engine):
    net = noisy_network(own_code, engine)
    model, classes = net.source, [dict(vars(cls)) for cls in CLASSES]
    with ann.noise_key(1):
        expected, digital, before = net(X)[0], model(X)[0], facts(model)

        def call():
            if records:
                net.reset_recordings()
            net(X)

        at, stride = 1, 401 if records else 53
        while interrupted(call, at):
            assert facts(model) == before and mode_stacks() == ([], []) and torch.is_grad_enabled(), at
            assert scope_position() is None, at
            assert not ann.graph.is_recording() and torch.equal(model(X)[0], digital), at
            assert torch.equal(net(X)[0], expected), at
            assert [dict(vars(cls)) for cls in CLASSES] == classes, at
            at += stride
    assert at > 20 * stride


def test_recording_between_a_forward_and_its_backward_pass_spoils_nothing():
    def forward(self, x):
        with torch.no_grad():
            self.fc.weight.mul_(0.5)
        return self.norm(self.fc(x))

    twin = copy.deepcopy(model := Model(forward, fc=nn.Linear(4, 4), norm=nn.BatchNorm1d(4)))
    inputs = [X.clone().requires_grad_() for _ in range(2)]
    losses = [one(x).sin().sum() for one, x in zip((model, twin), inputs, strict=True)]
    ann.record(model, X)
    sum(losses).backward()
    torch.testing.assert_close((inputs[0].grad, model.state_dict()), (inputs[1].grad, twin.state_dict()))
