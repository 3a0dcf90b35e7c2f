"""A model that cannot be built or cannot take a batch gets one message, and no traceback."""

from pathlib import Path

import pytest


def experiment(model, batch_size=16, test_images=32):
    data = f"analysis = false\n[data]\ntrain_images = 33\ntest_images = {test_images}\n"
    return f'{data}[hardware]\nname = "digital"\n[training]\nepochs = 1\nbatch_size = {batch_size}\n[model]\n{model}\n'


@pytest.mark.parametrize(
    ("toml", "words"),
    [
        (
            experiment('name = "nets:small"\nfault = "raise"'),
            ["cannot be built", "no such part", "KeyError in nets.py"],
        ),
        (experiment('name = "nets:small"\nwidth = -1'), ["cannot be built", "negative dimension"]),
        (experiment('name = "nets:fixed"\ninputs = 5'), ["fails on a batch of shape", "cannot be multiplied"]),
        (experiment('name = "nets:Faulty"\nfault = "always"'), ["too small", "AssertionError in nets.py, line"]),
        (experiment('name = "nets:small"', batch_size=1), ["in training", "(1, 1, 8, 8)", "training.batch_size = 1"]),
        (experiment('name = "nets:Faulty"\nfault = "squeeze"', test_images=33), ["in evaluation", "batch of one"]),
    ],
    ids=["raises", "bad option", "wrong shape", "asserts", "batch of one", "last batch of one"],
)
def test_a_model_that_does_not_suit_is_refused_before_anything_is_written(study, toml, words):
    result = study.train(toml)
    result.refused(*words)
    assert len(result.err.splitlines()) == 1 and not Path("run").exists()


def test_a_model_that_raises_while_it_trains_gets_one_message(study):
    result = study.train(experiment('name = "nets:Faulty"\nfault = "training"'))
    result.refused("fails in training", "(16, 1, 8, 8) or (17, 1, 8, 8)", "no such row", "IndexError in nets.py")


def test_a_module_that_raises_as_it_is_imported_gets_one_message(study):
    Path("broken.py").write_text("\nsize = 1 / 0\n")
    study.train(experiment('name = "broken:net"')).refused(
        "cannot be imported", "ZeroDivisionError in broken.py, line 2"
    )


def test_trying_a_single_image_leaves_the_run_as_it_was(study):
    for test_images in 32, 33:
        study.finish(experiment('name = "nets:small"', test_images=test_images), out=f"run{test_images}")
    assert study.same_weights("run32", "run33")


def test_a_sweep_names_the_batch_size_that_fails(study):
    Path("s.toml").write_text(experiment('name = "nets:small"') + "[grid]\ntraining.batch_size = [1, 16]")
    result = study("sweep", "s.toml", "--out", "out", "--jobs", 1)
    result.refused("1 of 2 trials failed", status=1)
    assert "training.batch_size = 1 makes a batch of one" in result.out and "Traceback" not in result.out
