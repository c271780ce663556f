"""The simulator against sums done on paper, and its recordings against what the code did."""

import collections
import dataclasses
import functools
import itertools
import json
import pickle
import types

import pytest
import torch
from torch import nn

import dpfast
from benchmarks.harness.mixing import Codebook
from benchmarks.timeline import __main__ as command
from benchmarks.timeline import cases, ddp, goals, hosts, machines, parsing, recorder, steps, store
from benchmarks.timeline.entries import HOST, MAIN, Effort, Entry, Recording, Stream, Work
from benchmarks.timeline.hosts import HOSTS, Host
from benchmarks.timeline.replay import Replay
from benchmarks.timeline.workloads import WARM_UP, WORKLOADS, Workload
from tests.vgpu.recording import Line

MIB = 1 << 20
MACHINE = machines.MACHINES["4xA100-PCIe"]
KERNEL = Entry("kernel", MAIN, Stream(0, 0), work=Work(10**9))
COPY = Entry("copy", MAIN, Stream(0, 1), source=0, target=1, nbytes=24 * 10**6)
KERNEL_SECONDS = machines.KERNEL_LATENCY + 1e9 / (MACHINE.memory * machines.MEMORY_EFFICIENCY)
COPY_SECONDS = machines.COPY_LATENCY + 1e-3


def seconds(step, host="infinite"):
    return pytest.approx(Replay(step, MACHINE, HOSTS[host]).seconds)


def follow(stream, leader, event):
    return [Entry("record", MAIN, leader, event=event), Entry("wait", MAIN, stream, event=event)]


def lines(*calls):
    """Each call is its CPU seconds, its kind and its fields."""
    return [Line(0, 0, 0, kind, tuple(map(str, fields)), spent) for spent, kind, *fields in calls]


def test_a_copy_overlaps_a_kernel_unless_events_order_them():
    assert seconds([KERNEL, COPY]) == COPY_SECONDS
    ordered = [KERNEL, *follow(COPY.stream, KERNEL.stream, 1), COPY, *follow(KERNEL.stream, COPY.stream, 2)]
    assert seconds(ordered) == KERNEL_SECONDS + COPY_SECONDS


def test_kernels_on_one_device_share_it():
    assert seconds([KERNEL, Entry("kernel", MAIN, Stream(0, 1), work=KERNEL.work)]) == 2 * KERNEL_SECONDS


def test_a_wait_for_the_step_before_counts():
    wait, record = Entry("wait", MAIN, KERNEL.stream, event=2, lag=1), Entry("record", MAIN, COPY.stream, event=2)
    step = [wait, KERNEL, *follow(COPY.stream, KERNEL.stream, 1), COPY, record]
    assert seconds(step) == KERNEL_SECONDS + COPY_SECONDS
    assert seconds(step[1:]) == COPY_SECONDS


@pytest.mark.parametrize("lag", [1, 2])
def test_an_event_of_an_earlier_step_is_traced_to_its_twin(lag):
    taken = [lines((0, "begin"), (0, "wait", number - lag), (0, "record", number)) for number in range(10, 14)]
    assert steps.earlier_events(taken) == {10 - lag: (10, lag)}


@pytest.mark.parametrize(("python", "host", "expected"), [(True, "real", 3), (True, "no-gil", 1), (False, "real", 1)])
def test_only_python_takes_turns_with_the_gil(python, host, expected):
    busy = functools.partial(Entry, "host", python=python, effort=Effort(measured=1.0))
    lanes = [busy(f"lane {lane}", Stream(lane, lane)) for lane in range(3)]
    step = [Entry("fork", MAIN, KERNEL.stream), *lanes, Entry("join", MAIN, KERNEL.stream), KERNEL]
    assert Replay(step, MACHINE, HOSTS[host]).seconds == pytest.approx(expected, abs=1e-3)


def test_a_lane_that_waits_for_another_does_not_overlap_it():
    first, second = (Entry("host", name, KERNEL.stream, effort=Effort(measured=1.0)) for name in (MAIN, "lane 1"))
    signal, wait = Entry("signal", MAIN, KERNEL.stream, event=7), Entry("await", "lane 1", KERNEL.stream, event=7)
    fork, join = (Entry(kind, MAIN, KERNEL.stream) for kind in ("fork", "join"))
    for waits in (0, 1):
        step = [fork, first, signal, *[wait] * waits, second, join, KERNEL]
        assert Replay(step, MACHINE, HOSTS["no-gil"]).seconds == pytest.approx(1 + waits, abs=1e-3)


def test_python_is_measured_and_torchs_own_backward_is_not():
    node = (1, "call", f"{steps.NEXT_NODE}: MmBackward0", 0), (8, "node", "MmBackward0", 0), (8, "call", "aten::mm", 0)
    optimizer = (8, "join"), (0, "scope", "torch.optim", ""), (4, "call", "aten::add_", 0)
    entries = parsing.parse(lines((0, "scope", "model", ""), (2, "call", "aten::mm", 0), *node, *optimizer), {})
    assert [(x.tag, x.effort.measured) for x in entries if x.effort.measured] == [("model", 3), ("torch.optim", 4)]


def test_times_are_scaled_by_the_slowness_of_their_moment():
    call = 12, "call", "aten::t", 0
    recorded = lines(call, (5, "slowness", 1), call, (5, "slowness", 2), call, (5, "slowness", 4), call, call)
    assert [line.spent for line in steps.at_reference_speed(recorded)] == [12, 8, 4, 3, 3]


def test_each_stretch_takes_its_median_time_and_keeps_the_shares_of_its_scopes():
    def step(first, second):
        return lines((9, "begin"), (first, "call", "aten::t", 0), (second, "call", "aten::mm", 0))

    marked = step(10, 50)
    marked[1:1] = lines((0, "scope", "plan", "python"), (30, "scope", "model", ""))
    retimed = steps.retimed(marked, [step(4, 70), step(90, 3), step(1, 2)])
    assert [line.spent for line in retimed] == [0, 0, 3, 1, 3]
    assert {entry.tag: entry.effort.measured for entry in parsing.parse(retimed, {})} == {"plan": 3, "model": 4}


def test_a_visit_from_the_model_costs_what_it_adds_to_the_same_calls_without_one():
    timed = lines((0, "call", "aten::t", 0), (5, "call", "aten::t", 0), (7, "call", "aten::t", 0))
    visit = lines((10, "scope", "replicas", "python"), (90, "scope", "model", ""))
    marked = [*lines((0, "scope", "model", "")), *timed[:2], *visit, timed[2]]
    entries = parsing.parse(steps.retimed(marked, [timed]), {})
    totals = [sum(entry.effort.measured for entry in entries if entry.tag == tag) for tag in ("replicas", "model")]
    assert totals == pytest.approx([2, 10])


def test_native_calls_need_no_gil_and_a_replay_is_one_launch():
    kernel = "kernel", "aten::relu", 8, 8, 0, "[]"
    native = [(0, "scope", "links", "python"), (2, "scope", "links", "native"), (3, *kernel), (0, "scope", "model", "")]
    replay = [(0, "replay", 2), (0, "call", "aten::relu", 0), (0, *kernel), (0, *kernel), (0, "replayed")]
    costs = [Host().cost(entry)[:2] for entry in parsing.parse(lines(*native, *replay), {})]
    graph = hosts.LAUNCH[0], pytest.approx(hosts.LAUNCH[1] + 2 * hosts.GRAPH_NODE[1])
    assert costs == [(2, 0), (0, 3 + hosts.LAUNCH[1]), graph, (0, 0), (0, 0)]


def test_ddp_reduces_every_gradient_in_its_default_buckets():
    one = [Entry("grad", MAIN, KERNEL.stream, nbytes=size * MIB) for size in (2, 20, 20, 4)]
    rings = [entry.nbytes for entry in ddp.one_rank(one, 4) if entry.kind == "ring"]
    assert rings == [size * MIB * 2 * 3 // 4 for size in (2, 40, 4)]


def convolutions():
    return nn.Sequential(nn.Conv2d(3, 8, 16, 16), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(1568, 2))


def recorded(contestant, dry_bytes=8 << 10):
    recording = recorder.record(Workload(convolutions, 1), contestant, 3, dry_bytes=dry_bytes)
    assert not [text for text in recording.warnings if "ran once" in text]
    return recording.step


@pytest.mark.virtual
@pytest.mark.parametrize("contestant", ["one", "dp", "dpfast", "sharded", "graphs", "no_extension"])
def test_a_dry_recording_has_the_work_of_a_real_one(contestant):
    def work(step):
        moves = (entry for entry in step if entry.kind in ("kernel", "copy", "ring", "replay"))
        return collections.Counter((x.stream.device, x.name, x.work, x.nbytes, x.source, x.target) for x in moves)

    dry = recorded(contestant)
    assert work(dry) == work(recorded(contestant, dry_bytes=0))
    forward = [entry for entry in dry if entry.name == "aten::convolution"]
    assert sorted(entry.stream.device for entry in forward) == ([0] if contestant == "one" else [0, 1, 2])
    assert {entry.work.flops for entry in forward} == {2 * 8 * 14 * 14 * 3 * 16 * 16}
    assert {entry.free for entry in forward} == {contestant == "graphs"}
    # Once the process has had a wrapper, dpfast's hooks run in every step, with or without one.
    measured = {x.tag for x in dry if x.effort.measured} - {"_torch.compiler", "_torch.stream_uses", "weights.mirror"}
    assert measured >= {"model", "torch.optim"}
    assert (measured == {"model", "torch.optim"}) == (contestant == "one")
    assert any(entry.effort.native_calls for entry in dry) == (contestant not in ("one", "no_extension"))
    if contestant in ("dpfast", "no_extension"):
        exchange = [entry for entry in dry if entry.kind == "copy" and entry.tag.startswith("weights")]
        assert {entry.python for entry in exchange} == {contestant == "no_extension"}
    assert 0 < Replay(dry, MACHINE, Host()).seconds < 1


@pytest.mark.virtual
def test_the_usual_loop_waits_for_the_batch_and_the_loss_and_clips():
    step = recorder.record(Workload(convolutions, 1), "dp", 2, "usual", dry_bytes=8 << 10).step
    assert [entry.kind for entry in step if entry.tag == "model"].count("sync") == 3
    assert {entry.target for entry in step if entry.kind == "copy" and entry.source == HOST} == {0}
    assert "aten::_foreach_norm" in {entry.name for entry in step}


@pytest.mark.virtual
def test_padded_batches_have_a_new_length_at_each_step():
    masks = []

    def model(x, attention_mask):
        masks.append(attention_mask)
        return types.SimpleNamespace(logits=x)

    step = dataclasses.replace(WORKLOADS["bert-padded"], training=False).stepper(model, None, 1)
    for _ in range(64):
        step()
    assert sorted(mask.shape for mask in masks) == [(16, length) for length in range(65, 129)]
    assert masks[WARM_UP].shape[1] == 96
    assert all(mask[0].all() and not mask[-1].all() for mask in masks)


@pytest.mark.virtual
def test_a_call_that_runs_once_pays_for_the_calls_of_every_lane():
    def model():
        return convolutions().insert(1, Codebook(4, 8))

    recording = recorder.record(Workload(model, 1, runs_once=True), "dpfast", 3, dry_bytes=8 << 10)
    if not recorder.sees_dispatch():
        assert torch.__version__ < "2.14"
        assert "this time is too short" in recording.warnings[-1]
        return
    assert recording.warnings == []
    for name in ("aten::convolution", "aten::convolution_backward"):
        own = [entry for entry in recording.step if entry.name == name]
        assert [entry.stream.device for entry in own] == [0, 1, 2]
        assert all(entry.python and entry.effort.calls and entry.tag.startswith("once") for entry in own)
        assert sum(entry.effort.measured for entry in own) > 0


@pytest.mark.virtual
def test_a_wait_that_depends_on_a_query_is_recorded():
    class Paced(nn.Linear):
        def forward(self, x):
            scores = super().forward(x[:, 0, 0, :2])
            (event := torch.cuda.Event()).record()
            if not event.query():
                event.synchronize()
            return scores

    step = recorder.record(Workload(lambda: Paced(2, 2), 1), "one", 1).step
    assert [entry.kind for entry in step].count("sync") == 1


@pytest.mark.virtual
def test_an_older_wrapper_does_not_hide_the_lanes_own_work():
    older = dpfast.FastDataParallel(nn.Linear(2, 2).cuda(), [0, 1, 2])
    older(torch.ones(3, 2))
    assert {entry.thread for entry in recorded("dpfast") if entry.effort.measured} >= {MAIN, "lane 1", "lane 2"}


def test_the_command_reuses_recordings_and_judges_their_medians(tmp_path, capsys):
    for contestant, counts in {"one": (1, 1, 1), "dp": (3, 3, 3), "dpfast": (7, 1, 2)}.items():
        for loop, (number, kernels) in itertools.product(cases.LOOPS, enumerate(counts)):
            step = [dataclasses.replace(KERNEL, name="work")] * kernels * (1 + (loop == "usual"))
            recording = Recording(step, [kernels * MIB] * 2, MIB, [])
            key = store.Key.of("gpt2", contestant, machines.MACHINES["2x4090"], loop, number)
            key.path(tmp_path).write_bytes(pickle.dumps(recording))
    case = ["--machines=2x4090", "--workloads=gpt2", f"--keep={tmp_path}", "--contestants", "ddp", "dp", "dpfast"]
    assert command.main(["steps", *case, "--json", str(tmp_path / "rows.json"), "--traces", str(tmp_path)]) == 0
    ahead, usual = json.loads((tmp_path / "rows.json").read_text())
    assert [ahead[key] for key in ("machine", "workload", "loop")] == ["2x4090", "gpt2", "ahead"]
    unit = 1e3 * machines.MACHINES["2x4090"].cost(KERNEL)[0]
    times = [ahead["ddp"], ahead["dp"], ahead["dpfast"], *ahead["range"]["dpfast"], usual["dpfast"]]
    assert times == pytest.approx([unit * kernels for kernels in (1, 3, 2, 1, 7, 4)])
    output = capsys.readouterr().out
    for words in (f"{2 * unit:.2f} ({unit:.2f}-{7 * unit:.2f})", "1.03, missed", "1.15, missed"):
        assert words in output
    verdicts = [line.split("|")[2].strip() for line in output.splitlines() if "dpfast over" in line]
    assert verdicts == ["MISSED in 2 of 2", "met in all 2"]
    events = json.loads((tmp_path / "2x4090.gpt2.usual.dpfast.json").read_text())
    assert {"main", "GPU 0 stream 0"} == {event["args"]["name"] for event in events if event["ph"] == "M"}
    assert command.main(["steps", *case, "--strict"]) == 1
    for table, words in {"memory": "pinned MiB", "hosts": "dpfast, no-gil host", "explain": "GPU 0 stream 0"}.items():
        capsys.readouterr()
        assert command.main([table, *case]) == 0
        assert words in capsys.readouterr().out


def test_the_better_of_the_default_and_graphs_counts_only_over_all_21_cases():
    rows = [
        {"machine": machine, "workload": workload, "loop": "ahead", "peak_bytes": {}, "ddp": 1, "dpfast": 2}
        | {"graphs": 1 if workload == "lora" else 2}
        for machine, workload in itertools.product(machines.MACHINES, cases.WORKLOADS)
    ]
    rows[-len(cases.WORKLOADS)]["dpfast"] = 0.9
    *_, count = goals.figures(rows)
    assert (count.value, count.met, count.name[-5:]) == (4, False, "of 21")
    assert count.name not in {figure.name for figure in goals.figures(rows[:-3])}
