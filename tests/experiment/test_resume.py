import errno
import itertools
import os
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from analognn.experiment import ExperimentError, evaluate, load_data, load_run, storage
from analognn.experiment.names import HARDWARE

FIXTURE = Path(__file__).parent / "format1.pt"
# Four steps an epoch.
RUN = """
analysis = false
data = {train_images = 128, test_images = 40, shift = 1}
model.name = "nets:small"
training.epochs = 3
"""
DIGITAL = RUN + 'hardware.name = "digital"\n'


class Killed(BaseException):
    pass


def interrupt(*_):
    raise KeyboardInterrupt


@contextmanager
def at_step(step, action):
    count = itertools.count(1)
    with register_optimizer_step_post_hook(lambda optimizer, *_: action(optimizer) if next(count) == step else None):
        yield


def stop_in_epoch_3(study, toml):
    with at_step(10, interrupt):
        result = study.train(toml)
    assert result.status == 130
    return result


def without_times(metrics):
    return [{key: value for key, value in row.items() if key != "seconds"} for row in metrics["history"]]


def test_a_run_killed_with_sigkill_resumes_to_the_same_weights(study):
    unbroken = study.finish(RUN, out="unbroken")
    process = study.spawn("analognn", "train", "e.toml", "--out", "run", HOLD_AT_STEP="6")
    study.held()
    process.send_signal(signal.SIGKILL)
    assert process.wait() == -signal.SIGKILL
    assert study.metrics()["epochs"] == 1 and "test_accuracy" not in study.metrics()
    assert "Resuming after epoch 1" in study("train", "--resume", "--out", "run").out
    assert study.same_weights("run", "unbroken")
    assert without_times(study.metrics()) == without_times(unbroken)


@pytest.mark.parametrize(
    "lines",
    [
        *(f'hardware.name = "{name}"' for name in HARDWARE if name != "isaac"),  # "prime" has its parts, and is faster
        "hardware.autorange = true",
        'hardware = {name = "pulsed", update = {kind = "AGAD", granularity = 100}, age = 60}',
        'hardware.name = "pcm"\nhardware.age = 3600\ntraining.optimizer = "sgd"',
        'hardware.name = "pcm"\ntraining.hardware_aware = false',
    ],
)
def test_ctrl_c_keeps_the_checkpoint_and_every_hardware_resumes_exactly(study, lines):
    unbroken = study.finish(RUN + lines, out="unbroken")
    message = stop_in_epoch_3(study, RUN + lines).err
    assert "checkpoint.pt" in message and "analognn train --resume --out run" in message
    assert without_times(study.finish(RUN + lines, "--resume")) == without_times(unbroken)
    assert study.same_weights("run", "unbroken")


def test_a_kill_between_any_two_writes_is_survived(study, monkeypatch):
    unbroken, replace = study.finish(DIGITAL, out="unbroken"), Path.replace
    for moment in itertools.count():
        renames = itertools.count()

        def dying(path, target, renames=renames, moment=moment):
            if next(renames) == moment:
                raise Killed
            return replace(path, target)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", dying)
            try:
                study.train(DIGITAL, out=f"run{moment}")
                break
            except Killed:
                pass
        assert without_times(study.finish(DIGITAL, "--resume", out=f"run{moment}")) == without_times(unbroken)
        assert study.same_weights(f"run{moment}", "unbroken")
    assert moment > 10


def test_a_finished_run_is_never_overwritten(study):
    study.finish(DIGITAL)
    before = {path: path.read_bytes() for path in Path("run").iterdir()}
    study.train(DIGITAL).refused("finished run", "--out")
    study.train(DIGITAL, "--resume", "--epochs", 9).refused("training.epochs = 3, not 9")
    again = study.train(DIGITAL, "--resume")
    assert again.status == 0 and "already finished" in again.out and "Test accuracy" in again.out
    assert before == {path: path.read_bytes() for path in Path("run").iterdir()}


def test_an_unfinished_run_needs_resume_and_its_own_settings_and_data(study, monkeypatch):
    stop_in_epoch_3(study, DIGITAL)
    study.train(DIGITAL).refused("unfinished run", "--resume")
    study.train(DIGITAL, "--resume", "--seed", 1).refused("seed = 0, not 1")
    edited = Path("run/experiment.toml").read_text()
    Path("run/experiment.toml").write_text(edited.replace("lr = 0.002", "lr = 0.1"))
    study("train", "--resume", "--out", "run").refused("training.lr = 0.002, not 0.1")
    Path("run/experiment.toml").write_text(edited)
    other = load_data()
    other.train.labels.copy_(other.train.labels.roll(1))
    monkeypatch.setattr("analognn.experiment.data.load._digits", lambda: other)
    study.train(DIGITAL, "--resume").refused("The data is not what this run began with")


def test_without_out_each_run_gets_a_new_folder_and_resume_finds_its_own(study):
    Path("e.toml").write_text(DIGITAL)
    with at_step(6, interrupt):
        study("train", "e.toml")
    assert "runs/digits-nets_small-digital-2" in study("train", "e.toml", "--seed", 1).out
    assert "after epoch 1 in runs/digits-nets_small-digital\n" in study("train", "e.toml", "--resume").out


def test_two_processes_never_write_one_folder(study, monkeypatch):
    monkeypatch.setattr(storage, "LOCK_WAIT_SECONDS", 0)
    with storage.claim(Path("run")):
        study.train(DIGITAL, "--resume").refused("Another process")


def flip_a_weight(content):
    start = content.index(torch.load("run/checkpoint.pt")["network"]["1.weight"].numpy().tobytes())
    return content[:start] + bytes([content[start] ^ 1]) + content[start + 1 :]


@pytest.mark.parametrize("damage", [lambda content: content[:-100], lambda _: b"", flip_a_weight])
def test_a_damaged_checkpoint_is_named_and_the_one_before_takes_over(study, damage):
    study.finish(DIGITAL, out="unbroken")
    stop_in_epoch_3(study, DIGITAL)
    path = Path("run/checkpoint.pt")
    path.write_bytes(damage(path.read_bytes()))
    study.train(DIGITAL, "--resume").refused("checkpoint.pt is damaged", "checkpoint.previous.pt")
    path.unlink()
    assert "after epoch 1" in study.train(DIGITAL, "--resume").out
    assert study.same_weights("run", "unbroken")


def test_a_newer_checkpoint_is_left_alone(study):
    stop_in_epoch_3(study, DIGITAL)
    torch.save({"format": 2}, "run/checkpoint.pt")
    study.train(DIGITAL, "--resume").refused("format 2", "Upgrade")
    assert torch.load("run/checkpoint.pt") == {"format": 2}


@pytest.mark.parametrize("content", [{"format": 1, "experiment": Path()}, {"format": 1}, {"fc.weight": 1}, [1]])
def test_only_checkpoints_of_plain_values_load(tmp_path, content):
    with pytest.raises(ExperimentError, match="holds no checkpoint"):
        load_run(tmp_path)
    torch.save(content, tmp_path / "checkpoint.pt")
    with pytest.raises(ExperimentError, match="damaged"):
        load_run(tmp_path)


@pytest.mark.parametrize("writer", ["os.fsync", "tensorboard.summary.writer.record_writer.RecordWriter.write"])
def test_a_full_disk_keeps_the_last_checkpoint(study, monkeypatch, writer):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    study.finish(DIGITAL, out="unbroken")
    with monkeypatch.context() as patch, at_step(6, lambda _: patch.setattr(writer, full)):
        study.train(DIGITAL).refused("No space left", "last good checkpoint", status=1)
    assert not list(Path("run").glob("*.partial"))
    assert "after epoch 1" in study.train(DIGITAL, "--resume").out
    assert study.same_weights("run", "unbroken")


@pytest.mark.parametrize("step", [6, 8], ids=["within an epoch", "at its last step"])
def test_nan_stops_the_run_and_is_never_saved(study, step):
    with at_step(step, lambda optimizer: optimizer.param_groups[0]["params"][0].data.fill_(torch.nan)):
        study.train(RUN).refused("Epoch 2", "NaN", "last good checkpoint", status=1)
    assert study.metrics()["epochs"] == 1
    assert all(value.isfinite().all() for value in study.weights().values())


def test_a_checkpoint_of_format_1_still_opens_and_resumes(study):
    """The file holds 2 of 3 epochs. Never write it again: it stands for the runs that users have kept."""
    assert evaluate(load_run(FIXTURE), load_data().test) > 0.8
    Path("run").mkdir()
    shutil.copy(FIXTURE, "run/checkpoint.pt")
    result = study("train", "--resume", "--out", "run")
    assert "Resuming after epoch 2" in result.out and study.metrics()["test_accuracy"] > 0.8
