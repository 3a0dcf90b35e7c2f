from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import analognn as ann
from analognn.kernels import observe, use_backend
from tests.graph.random_dags import Oracle, case, gradients, loss_of

pytestmark = pytest.mark.filterwarnings("ignore:detach.. leaves these trainable parameters")
seeds = st.integers(0, 10**6)
both_ways = pytest.mark.parametrize("own_code", [False, True], ids=["replayed", "own code"])


def step(module, inputs, engine=None):
    if engine:
        module.engine = engine
    with ann.noise_key(3):
        result = module(inputs[0], other=inputs[1])
    return result, gradients(loss_of(result), [*inputs, *module.parameters()])


def expected(net, edits, inputs):
    draws = {}
    with observe(lambda effect, x, y, operands: draws.update({effect: (y - x).detach()})):
        step(net, inputs, "stepwise")
    # Noise that was never drawn lies on a gradient that nothing reads.
    draws = {module: draws.get(module, 0.0) for edit in edits for module in edit.modules}
    return Oracle(net.source, edits, draws).step(*inputs)


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=1e-9, atol=1e-9)


@both_ways
@settings(max_examples=30)
@given(seeds)
def test_an_unedited_network_equals_its_source(own_code, seed):
    net, _, inputs = case(seed, 0, own_code)
    for engine in "static", "stepwise":
        assert_same(step(net, inputs, engine), step(net.source, inputs))


@both_ways
@settings(max_examples=150)
@given(seeds)
def test_both_engines_equal_the_same_edits_made_by_hand(own_code, seed):
    with use_backend("torch"):
        net, edits, inputs = case(seed, 8, own_code)
        wanted = expected(net, edits, inputs)
        for engine in "static", "stepwise":
            assert_same(step(net, inputs, engine), wanted)


@pytest.mark.parametrize("seed", range(6))
def test_the_numba_back_end_equals_the_torch_one(seed):
    net, edits, inputs = case(seed, 8)
    with use_backend("torch"):
        wanted = expected(net, edits, inputs)
    with use_backend("numba"):
        for engine in "static", "stepwise":
            torch.testing.assert_close(step(net, inputs, engine), wanted, rtol=1e-5, atol=1e-5)
        assert "numba" in str(net.schedule)


@pytest.mark.parametrize("action", ["splice", "grad", "detach", "rule", "route"])
def test_the_comparison_fails_when_an_edit_is_skipped(action):
    outcomes = Counter()
    with use_backend("torch"):
        for seed in range(30):
            net, edits, inputs = case(seed, 1, actions=[action])
            if edits:
                try:
                    assert_same(step(net, inputs), Oracle(net.source, [], {}).step(*inputs))
                    outcomes["missed"] += 1
                except (AssertionError, TypeError):  # the second is for a tensor against None
                    outcomes["caught"] += 1
    # Some edits fall on a branch that leads to no result, or clamp what is small already.
    assert outcomes["caught"] >= max(3, outcomes["missed"] / 3)
