import csv
import json
import os
import signal
import socket
import statistics
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

from analognn.experiment import storage
from analognn.experiment.sweep import heatmap, pools
from analognn.experiment.sweep.heatmap import Cell

# Four steps an epoch, eight a trial.
BASE = """
data = {train_images = 128}
model.name = "nets:small"
hardware.name = "digital"
training.epochs = 2
"""
SWEEP = BASE + "seeds = [0, 1]\n[grid]\ntraining.lr = [0.01, 0.03]\n"


def sweep(study, toml, *flags):
    Path("s.toml").write_text(toml)
    return study("sweep", "s.toml", "--out", "out", *flags)


def rows(name="results.csv"):
    with Path("out", name).open(newline="") as file:
        return list(csv.DictReader(file))


def assert_trials_equal_single_runs(study):
    assert [row["status"] for row in rows()] == ["finished"] * 4
    for number, row in enumerate(rows()):
        toml = f"analysis = false\n{BASE}training.lr = {row['training.lr']}"
        single = study.finish(toml, "--seed", row["seed"], out=f"single{number}")
        assert float(row["test_accuracy"]) == single["test_accuracy"]
        assert study.same_weights(f"single{number}", Path("out", row["folder"]))


def trials_started():
    return len(Path("built.log").read_text().splitlines())


@pytest.fixture
def pretend(monkeypatch):
    """Trials that end at once, with an accuracy that tells them apart."""
    started = []

    def local(work, *_):
        for index, job in enumerate(work):
            started.append(experiment := job["experiment"])
            accuracy = experiment["training"]["lr"] + experiment["seed"] / 10
            yield index, {"metrics": {"finished": True, "test_accuracy": accuracy, "test_loss": 1.0}}

    monkeypatch.setattr(pools, "local", local)
    return started


def test_a_sweep_killed_with_sigkill_goes_on_where_it_was(study):
    Path("s.toml").write_text(SWEEP)
    process = study.spawn("analognn", "sweep", "s.toml", "--out", "out", "--jobs", 1, HOLD_AT_STEP="14")
    study.held()
    study.wait_for(lambda: rows()[0]["status"] == "finished")
    process.send_signal(signal.SIGKILL)
    assert process.wait() == -signal.SIGKILL
    assert [row["status"] for row in rows()] == ["finished", "pending", "pending", "pending"]
    with storage.claim(Path("out", rows()[1]["folder"])):  # free, so the trial's process has gone with its parent
        pass

    result = sweep(study, SWEEP)
    assert result.status == 0 and "Already finished: 1" in result.out
    assert trials_started() == 2 + 3
    assert Path("out", rows()[1]["folder"], "versions.from-epoch-2.json").exists()
    assert_trials_equal_single_runs(study)


def test_a_failed_trial_is_recorded_and_the_rest_go_on(study):
    toml = BASE + '[grid]\nmodel.fault = ["crash", "raise", "none"]'
    sweep(study, toml, "--jobs", 1, "--threads", 2).refused("2 of 3 trials failed", status=1)
    crash, raised, fine = rows()
    assert (crash["status"], raised["status"], fine["status"]) == ("failed", "failed", "finished")
    assert "status 7" in crash["error"] and raised["error"] == "KeyError: 'no such part'"
    assert "nets.py" in Path("out", raised["folder"], "error.txt").read_text()
    assert [row["mean"] for row in rows("summary.csv")] == ["", "", fine["test_accuracy"]]
    assert int(Path("built.log").read_text().split()[1]) == min(2, os.cpu_count())


def test_a_dask_cluster_finishes_after_losing_a_worker(study):
    loopback = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
    study.spawn("dask", "scheduler", *loopback, "--port", 0, "--scheduler-file", "cluster.json")
    study.wait_for(lambda: Path("cluster.json").exists() and Path("cluster.json").read_text().endswith("}"))
    address = json.loads(Path("cluster.json").read_text())["address"]
    options = (*loopback, "--no-nanny", "--nthreads", 1, "--local-directory", Path.cwd())
    workers = [study.spawn("dask", "worker", address, *options, HOLD_AT_STEP="6") for _ in range(2)]
    study.wait_for(lambda: Path("children.log").read_text().count("Registered to") == 2)

    def lose_the_busy_worker():
        _, parent = study.held()
        next(worker for worker in workers if worker.pid == parent).send_signal(signal.SIGKILL)

    with ThreadPoolExecutor(1) as pool:
        loss = pool.submit(lose_the_busy_worker)
        result = sweep(study, SWEEP, "--scheduler", address)
        loss.result()
    assert result.status == 0 and "Dask workers: 2" in result.out
    assert sorted(worker.poll() or 0 for worker in workers) == [-signal.SIGKILL, 0]
    assert len(list(Path("out").glob("trials/*/versions.from-epoch-2.json"))) == 1
    assert_trials_equal_single_runs(study)


def test_trials_on_one_dask_worker_spread_over_its_gpus(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,GPU-ab/c,7")
    monkeypatch.setattr(pools.torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    together = threading.Barrier(6, timeout=60)

    def run(worker, job):
        if job["waits"]:
            together.wait()
        return worker.environment["CUDA_VISIBLE_DEVICES"]

    def trial(device, waits=True):
        return pools.run_once({"experiment": {"training": {"device": device}}, "waits": waits}, 1)

    monkeypatch.setattr(pools.Worker, "run", run)
    with ThreadPoolExecutor(6) as pool:
        assert sorted(pool.map(trial, ["auto", "cuda"] * 3)) == ["4", "4", "7", "7", "GPU-ab/c", "GPU-ab/c"]
    assert [trial(device, waits=False) for device in ("auto", "cuda:1")] == ["4", "4,GPU-ab/c,7"]


def test_a_trial_finds_nothing_on_standard_input(study):
    """On Windows, loading a library hangs while a thread is reading standard input."""
    Path("reader.py").write_text("import sys\ndef model():\n    raise KeyError(f'read {sys.stdin.read()!r}')")
    sweep(study, BASE.replace("nets:small", "reader:model") + "[grid]\ntraining.lr = [0.1]")
    assert rows()[0]["error"] == """KeyError: "read ''\""""


def test_a_table_that_is_open_in_excel_does_not_stop_a_sweep(study, pretend, monkeypatch):
    sweep(study, SWEEP)
    replace, locked = Path.replace, {"results.csv", "summary.csv", "summary.newer.csv"}
    Path("out/summary.newer.csv").touch()

    def as_on_windows(path, target):
        if target.name in locked:
            raise PermissionError(13, "Access is denied")
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", as_on_windows)
    result = sweep(study, larger := SWEEP.replace("0.03]", "0.03, 0.05]"))
    assert result.status == 0 and result.out.count("see results.newer.csv") == 1
    assert [len(rows(name)) for name in ("results.csv", "results.newer.csv", "summary.newer2.csv")] == [4, 6, 3]
    locked.clear()
    sweep(study, larger)
    assert len(rows()) == 6 and not list(Path("out").glob("*.newer*"))


def test_a_scheduler_that_is_not_there_is_named(study, monkeypatch):
    monkeypatch.setattr(pools, "CONNECT_SECONDS", 0.2)
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))  # held, but not listening
        address = f"tcp://127.0.0.1:{ours.getsockname()[1]}"
        sweep(study, SWEEP, "--scheduler", address).refused(address)
    sweep(study, SWEEP, "--scheduler", address, "--jobs", 2).refused("--jobs 2")
    monkeypatch.setitem(sys.modules, "distributed", None)
    sweep(study, SWEEP, "--scheduler", address).refused(".[dask]")


def test_results_hold_each_trial_the_spread_hparams_and_a_picture(study, pretend):
    assert "6.0 ± 7.1" in sweep(study, SWEEP).out
    assert {(row["training.lr"], row["seed"]): float(row["test_accuracy"]) for row in rows()} == pytest.approx(
        {("0.01", "0"): 0.01, ("0.03", "0"): 0.03, ("0.01", "1"): 0.11, ("0.03", "1"): 0.13}
    )
    summary = rows("summary.csv")[1]
    assert (float(summary["mean"]), float(summary["std"])) == pytest.approx((0.08, statistics.stdev([0.03, 0.13])))
    events = EventAccumulator(f"out/hparams/{Path(rows()[3]['folder']).name}").Reload()
    content = events.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    logged = metadata.parse_session_start_info_plugin_data(content).hparams
    assert {key: value.number_value for key, value in logged.items()} == {"training.lr": 0.03, "seed": 1}
    assert events.Scalars("test_accuracy")[0].value == pytest.approx(0.13)
    with Image.open("out/heatmap.png") as picture:
        assert picture.width >= 600


def test_only_new_or_changed_trials_run_again(study, pretend):
    for toml, new in [
        (SWEEP, 4),
        (SWEEP, 0),
        (SWEEP.replace("0.03]", "0.03, 0.05]"), 2),
        (SWEEP + "training.batch_size = [32, 64]", 4),
        (SWEEP.replace("epochs = 2", "epochs = 3"), 4),
    ]:
        pretend.clear()
        assert sweep(study, toml).status == 0
        assert len(pretend) == new
    assert len(rows()) == 4


def test_a_sweep_from_before_recipes_keeps_its_trials_and_its_recipe(study, pretend):
    """The digests are those that format 1 gave these trials."""
    toml = 'data.train_images = 128\ntraining.epochs = 2\n[grid]\nhardware = ["signal-chain", "pcm", "digital"]'
    for digest in "1cabcb9bb0cb", "4f7696428449", "a26f4100b378":
        (folder := Path("out/trials", f"old_{digest}")).mkdir(parents=True)
        storage.write_json(folder / "metrics.json", {"finished": True, "test_accuracy": 0.5, "test_loss": 1.0})
    assert "fixed recipe" in sweep(study, toml).out and not pretend
    sweep(study, "seeds = [0, 1]\n" + toml)
    assert [job["training"]["recipe"] for job in pretend] == ["fixed"] * 3
    pretend.clear()
    sweep(study, 'training.recipe = "auto"\n' + toml)
    assert [job["hardware"]["name"] for job in pretend] == ["signal-chain", "pcm"]


def test_users_text_stays_text(study, pretend):
    assert (
        sweep(
            study,
            BASE
            + r"""[grid]
model.tag = ['=1+1', '../../up', '$\bad{$', 'a,"b"', -1]""",
        ).status
        == 0
    )
    assert [row["model.tag"] for row in rows()] == ["'=1+1", "../../up", r"$\bad{$", 'a,"b"', "-1"]
    assert len(list(Path("out/trials").glob("*/metrics.json"))) == 5


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ("", "no [grid]"),
        ("[grid]\ntraining.lr = 0.1", "must be a list"),
        ("[grid]\ntraining.lr = []", "must be a list"),
        ("seeds = 3\n[grid]", "seeds = 3 must be a list"),
        ("seed = 1\nseeds = [3]\n[grid]", "seeds twice"),
        ("[grid]\ntraining.lr = [0.1, -1]", "training.lr = -1"),
        ("[grid]\ntraining.epoch = [1]", 'mean "training.epochs"'),
        ("sedes = [1]\n[grid]", 'mean "seed'),
        ("[grid]\ntraining.lr = [1, 1.0]", "are the same"),
        (f"seeds = {list(range(101))}\n[grid]\nmodel.width = {list(range(100))}", "10,100 trials"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_sweep_is_refused_before_any_trial(study, lines, words):
    sweep(study, BASE + lines).refused(words)
    assert not Path("out").exists()


@given(st.integers(1, 64), st.integers(0, 4), st.integers(1, 100), st.data())
def test_the_cores_are_never_oversubscribed(cores, gpus, trials, data):
    limit = data.draw(st.integers(1, cores))
    for jobs, threads in [(None, None), (limit, None), (None, limit)]:
        processes, each = pools.share(cores, gpus, trials, jobs, threads)
        assert 1 <= processes * each <= cores and processes <= trials
    assert pools.share(cores, 0, trials, None, None)[0] == min(cores, trials)


def test_a_containers_quota_limits_the_cores(tmp_path, monkeypatch):
    (tmp_path / "cpu.max").write_text("100000 100000")
    monkeypatch.setattr(pools, "_CPU_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr("torch.get_num_threads", lambda: 64)
    assert pools.usable_cores() == 1


def test_a_heat_map_puts_each_mean_in_its_row_column_and_panel():
    axes = {"fixed": ["0"], "a": ["1", "2"], "b": ["1", "2", "3"], "c": ["1", "2"]}
    cells = {("0", a, b, c): Cell(int(a + b + c) / 1000, 0.01, 2, 2) for a in "12" for b in "123" for c in "12"}
    cells["0", "1", "1", "2"] = Cell(0.112, None, 1, 2)
    (figure,) = heatmap.figures(axes, cells)
    panel = figure.axes[1]
    assert (panel.get_ylabel(), panel.get_xlabel(), panel.get_title()) == ("a", "b", "c = 2")
    assert panel.images[0].get_array().flatten().tolist() == pytest.approx([11.2, 12.2, 13.2, 21.2, 22.2, 23.2])
    texts = {text.get_position(): text.get_text() for text in panel.texts}
    assert (texts[0, 0], texts[2, 1]) == ("11.2\n(1 of 2)", "23.2\n± 1.0")
