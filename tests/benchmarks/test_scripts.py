"""The benchmarks at tiny sizes: their results, labels and checks. Nothing here asserts on a time."""

import argparse
import dataclasses
import functools
import importlib.machinery
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import threading

import pytest
import torch
from torch import nn

from benchmarks import compare, memory, overhead, run, targets, threads
from benchmarks.harness import mixing, peers, timing, worker, workloads
from benchmarks.harness.contest import TOLERANCE, Contest
from benchmarks.harness.ddp import RankError, Ranks
from benchmarks.harness.machine import ROOT, Machine
from benchmarks.harness.tables import Figure, markdown, verdicts
from benchmarks.measures import counts

pytestmark = [pytest.mark.slow, pytest.mark.without_rules]  # the benchmarks measure memory and count ops
CPU_LANES = [torch.device("cpu")] * 2


def test_peers_take_turns_and_the_warm_up_is_dropped():
    clock = iter(range(100))
    samples = timing.interleave({"a": lambda: next(clock), "b": lambda: next(clock)}, rounds=2, warmup=1)
    assert samples == {"a": [3, 4], "b": [2, 5]}


@pytest.mark.parametrize(
    ("kind", "gpus", "lanes", "label"),
    [("virtual", 8, 4, "4 virtual GPUs"), ("virtual", 1, 2, "2 lanes on 1 virtual GPU"), ("cpu", 0, 2, "2 CPU lanes")],
)
def test_labels_say_what_the_hardware_is(kind, gpus, lanes, label):
    machine = Machine(kind, gpus)
    assert machine.label(machine.lanes(lanes)) == label
    assert "no GPU speed" in machine.meaning


@pytest.mark.parametrize("name", workloads.WORKLOADS)
@pytest.mark.parametrize("training", [True, False])
def test_each_workload_stays_on_replicas_and_its_check_sees_rows_on_the_wrong_lane(name, training):
    try:
        workload = workloads.make(name, full=False)
    except ModuleNotFoundError as error:
        pytest.skip(str(error))
    swapped = dataclasses.replace(workload, x=workload.x.roll(len(workload.x) // 2, 0))
    ours = peers.make(peers.OURS, workload, CPU_LANES)
    right, wrong = ours.outcome(training), peers.make(peers.SHARDS, swapped, CPU_LANES).outcome(training)
    assert peers.detours(ours.model) == []
    assert peers.difference(wrong, right) > 10 * TOLERANCE


def test_lost_rows_and_nan_are_differences():
    right = peers.Outcome(torch.randn(4), torch.randn(9))
    assert peers.difference(right, right) == 0
    assert peers.difference(right._replace(losses=right.losses[:3]), right) == torch.inf
    assert peers.difference(right._replace(gradients=right.gradients * torch.nan), right) == torch.inf


def test_a_peer_with_wrong_gradients_is_the_one_that_disagrees():
    contest = Contest("gru", CPU_LANES, real=False)
    contest.peers[peers.OURS].trained[0].register_hook(lambda grad: 2 * grad)
    results = contest.run(training=True, rounds=1)
    assert {name: result.agrees for name, result in results.items()} == {peers.ONE_DEVICE: True, peers.OURS: False}


def test_ddp_agrees_on_gloo_and_a_failed_rank_is_an_error():
    ranks = Ranks(CPU_LANES)
    try:
        contest = Contest("gru", CPU_LANES, real=False, ranks=ranks)
        for training in (True, False):
            results = contest.run(training, rounds=2)
            assert results[peers.DDP].agrees
            assert len(results[peers.DDP].samples) == 2
        with pytest.raises(RankError, match="KeyError: 'no such workload'"):
            ranks.load("no such workload", full=False)
        with pytest.raises(RankError, match="died"):
            ranks.unload()
    finally:
        ranks.close()


@pytest.mark.virtual
def test_run_checks_labels_and_draws_each_case(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    path = tmp_path / "run.json"
    assert run.main(["--workloads", "gru", "--devices", "1", "8", "--rounds", "1", "--json", str(path)]) == 0
    figures = json.loads(path.read_text())
    assert figures["machine"]["kind"] == "virtual"
    assert [(case["hardware"], case["mode"]) for case in figures["cases"]] == [
        (hardware, mode) for hardware in ("2 lanes on 1 virtual GPU", "8 virtual GPUs") for mode in run.MODES
    ]
    for case in figures["cases"]:
        assert list(case["peers"]) == [peers.ONE_DEVICE, peers.THEIRS, peers.OURS, peers.GRAPHS]
        assert all(result["difference"] < 1e-4 and not result["warnings"] for result in case["peers"].values())
    assert [target["verdict"] for target in figures["targets"]] == [None, None]  # a virtual GPU meets no real target
    assert path.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
    output = capsys.readouterr().out
    assert "no GPU speed" in output
    assert "[4/4]" in output


@pytest.mark.virtual
def test_run_fails_when_a_result_differs(tmp_path, capsys, monkeypatch):
    def centred(full):  # it differs from the reference, which runs shard by shard
        class Centred(nn.Linear):
            def forward(self, x):
                return super().forward(x - x.mean(0))

        return workloads.Workload(Centred(4, 4), torch.randn(8, 4), torch.randint(4, (8,)))

    monkeypatch.setitem(workloads.WORKLOADS, "centred", centred)
    arguments = ["--workloads", "centred", "--devices", "2", "--modes", "inference", "--rounds", "1"]
    assert run.main([*arguments, "--json", str(tmp_path / "run.json")]) == 1
    output = capsys.readouterr().out
    assert "DIFFERS" in output
    assert "calls ran once" in output


@pytest.mark.virtual
def test_run_goes_on_after_a_case_that_fails(tmp_path, monkeypatch):
    misfit = workloads.Workload(nn.Linear(3, 4), torch.randn(8, 4), torch.randint(4, (8,)))
    monkeypatch.setitem(workloads.WORKLOADS, "misfit", lambda full: misfit)
    path = tmp_path / "run.json"
    arguments = ["--workloads", "misfit", "gru", "--devices", "2", "--modes", "inference", "--rounds", "1"]
    assert run.main([*arguments, "--json", str(path)]) == 1
    failed, timed = json.loads(path.read_text())["cases"]
    assert "shapes cannot be multiplied" in failed["failed"]
    assert timed["peers"][peers.OURS]["agrees"]


def test_run_says_what_its_budget_left_out(tmp_path):
    path = tmp_path / "run.json"
    assert run.main(["--workloads", "gru", "--devices", "1", "--budget", "0", "--json", str(path)]) == 1
    assert [case["skipped"] for case in json.loads(path.read_text())["cases"]] == ["out of time"] * 2


def test_run_skips_a_workload_whose_library_is_missing(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchvision.models", None)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    path = tmp_path / "run.json"
    arguments = ["--workloads", "resnet50", "gru", "--devices", "1", "--modes", "inference", "--rounds", "1"]
    assert run.main([*arguments, "--no-ddp", "--json", str(path)]) == 0
    skipped, timed = json.loads(path.read_text())["cases"]
    assert "torchvision" in skipped["skipped"]
    assert timed["peers"][peers.OURS]["agrees"]
    assert not path.with_suffix(".png").exists()


@pytest.mark.parametrize(
    ("ours", "verdict"),
    [([9, 10, 11], "met"), ([10.3] * 3, "within noise"), ([9, 12, 15], "within noise"), ([12, 12, 13], "MISSED")],
)
def test_a_target_is_missed_only_beyond_noise(ours, verdict):
    assert timing.verdict(ours, [10, 10, 10], least_speed=1) == verdict


def test_a_table_has_every_heading_and_each_verdict():
    assert markdown([{"a": 1234, "b": 0.5}, {"c": "x"}]).splitlines() == [
        "| a     | b    | c |",
        "| ----- | ---- | - |",
        "| 1,234 | 0.50 |   |",
        "|       |      | x |",
    ]
    text = verdicts([Figure("a", 1.0, "<", 1, ""), Figure("b", 1.0, "<=", 1, ""), Figure("c", 0, ">=", 1, "", False)])
    assert [line.split("|")[4].strip() for line in text.splitlines()[2:5]] == ["MISSED", "met", "(would miss)"]
    assert text.endswith("1 of 2 targets met.")


def test_calls_are_counted_in_every_thread():
    def make_step(calls):
        def step():
            thread = threading.Thread(target=lambda: [len("") + (lambda: 1)() for _ in range(calls)])
            thread.start()
            thread.join()

        return step

    few, many = (counts.python_calls(functools.partial(make_step, calls)) for calls in (0, 1000))
    assert many - few == pytest.approx(2000, abs=50)  # starting a thread takes more calls if it has to be waited for


@pytest.mark.virtual
def test_targets_prints_each_figure_beside_its_target(tmp_path, capsys):
    path = tmp_path / "targets.json"
    measures = ["inference", "small-tensors", "copies", "in-flight"]
    status = targets.main(["--only", *measures, "--models", "blocks", "--rounds", "1", "--json", str(path)])
    results = json.loads(path.read_text())
    figures = {(figure["measure"], figure["name"]): figure for figure in results["figures"]}
    assert results["hardware"] == "4 virtual GPUs"
    assert {measure for measure, _ in figures} == set(measures)
    assert status == int(any(figure["judged"] and not figure["met"] for figure in figures.values()))
    assert figures["copies", "copies a lane"]["detail"] == "nn.DataParallel 64"
    lines = capsys.readouterr().out.splitlines()
    for (_, name), figure in figures.items():
        assert any(name in line and f"{figure['relation']} {figure['target']:g}" in line for line in lines)


@pytest.mark.virtual
def test_memory_shows_the_pile_up_and_skips_a_missing_library(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "segmentation_models_pytorch.losses", None)
    wide = workloads.Workload(nn.Linear(2, 4096), torch.randn(256, 2), torch.randint(4096, (256,)))
    monkeypatch.setitem(memory.CASES, "Wide", memory.Case(lambda: wide, target=0.01))
    path = tmp_path / "memory.json"
    status = memory.main(["--only", "Wide", "Dice", "--json", str(path)])
    results = json.loads(path.read_text())
    row, dice = results["peaks"]
    assert row[peers.THEIRS][0] > 3 * row[peers.THEIRS][1] > 0
    assert "segmentation_models_pytorch" in dice["skipped"]
    assert [figure["value"] for figure in results["figures"]] == [max(row[peers.OURS]) / row[peers.THEIRS][0]]
    assert status == 1
    assert "MISSED" in capsys.readouterr().out


@pytest.mark.virtual
@pytest.mark.parametrize("name", mixing.MIXING)
def test_a_model_that_runs_once_is_spread_from_its_first_call(name):
    ours, one = worker.fullest(name)
    assert one / 4 < ours <= overhead.FULLEST * one


@pytest.mark.virtual
def test_overhead_times_steps_that_are_watched_and_steps_that_are_not(monkeypatch):
    monkeypatch.setitem(workloads.WORKLOADS, "tiny", functools.partial(workloads.deep_stack, blocks=1))

    def new(function, *arguments):
        return getattr(worker, function)(*arguments)

    options = argparse.Namespace(only=["steady", "watched"], rounds=3)
    try:
        steady, watched = overhead.host_times(new, lambda *_: 1000.0, "tiny", options)
        assert worker.watches("tiny") == 1 + 3
    finally:
        worker.wrapped.cache_clear()
    assert (steady.target, watched.target) == (overhead.STEADY, overhead.WATCHED)
    assert all(figure.value > 0 and "against 1000000.0 ms" in figure.detail for figure in (steady, watched))


@pytest.mark.skipif(bool(sysconfig.get_config_var("Py_GIL_DISABLED")), reason="this Python is free-threaded")
def test_threads_asks_for_a_free_threaded_python(capsys):
    with pytest.raises(SystemExit):
        threads.main([])
    assert "always has the GIL" in capsys.readouterr().err


@pytest.mark.virtual
def test_compare_agrees_and_shows_the_pile_up(capsys):
    pytest.importorskip("transformers")
    assert compare.main(["--steps", "2"]) == 0
    output = capsys.readouterr().out
    assert "On 4 virtual GPUs" in output
    assert "The results agree." in output
    rows = [line for line in output.splitlines() if line.startswith((peers.THEIRS, peers.OURS))]
    theirs, ours = ([int(peak) for peak in row.split("   ")[-1].split(" / ")] for row in rows)
    assert len(ours) == len(theirs) == 4
    assert 0 < min(ours) <= max(ours) < theirs[0] / 2


def test_compare_runs_as_a_script_on_cpu_lanes(tmp_path):
    pytest.importorskip("transformers")
    command = [sys.executable, str(ROOT / "benchmarks" / "compare.py"), "--steps", "2"]
    environment = os.environ | {"DPFAST_TEST_MACHINE": "cpu"}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for words in ("On 2 CPU lanes", "shard by shard", "The results agree."):
        assert words in result.stdout


@pytest.mark.parametrize(
    ("compiled", "found"), [(["site"], "site"), ([], "checkout"), (["site", "checkout"], "checkout")]
)
def test_the_copy_with_the_compiled_extension_is_imported(tmp_path, compiled, found):
    for place in ("site", "checkout"):
        (package := tmp_path / place / "dpfast").mkdir(parents=True)
        (package / "__init__.py").write_text(f"print({place!r})")
        if place in compiled:
            (package / f"_C{importlib.machinery.EXTENSION_SUFFIXES[0]}").touch()
    shutil.copytree(ROOT / "benchmarks", tmp_path / "checkout" / "benchmarks", ignore=shutil.ignore_patterns("results"))
    command = [sys.executable, "-S", "-c", "import benchmarks.harness.installed, dpfast"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    assert subprocess.check_output(command, cwd=tmp_path / "checkout", env=environment, text=True).strip() == found
