"""Is it working? `report()` and the doctor."""

import gc
import pickle
import weakref

import pytest
import torch
from torch import nn

import dpfast
from dpfast import DpfastWarning
from dpfast.checking import doctor
from dpfast.report import describe
from tests import vgpu
from tests.machine import lanes
from tests.oracle import HOME, Function, mlp, randn, wrap


def test_before_the_first_call():
    report = wrap(mlp()).report()
    assert report.rows == []
    assert "No call has gone through" in str(report)


def test_table_and_bars():
    model = wrap(mlp(norm=True), 3, balance=[2, 4, 0])
    model(randn(6, 4)).sum().backward()
    report = model.report()
    assert (report.rows, report.devices, report.backend) == ([2, 4, 0], lanes(3), dpfast.backend())
    assert report.weights == pytest.approx([1 / 3, 2 / 3, 0])
    assert [seconds > 0 for seconds in report.seconds] == [True, True, False]
    assert list(report.phases) == ["plan", "scatter", "weights", "forward", "gather", "loss and backward"]
    assert str(report).splitlines()[2].split()[:3] == ["1", str(lanes(3)[1]), "4"]
    assert "- BatchNorm takes its statistics from as few as 2" in str(report)
    assert 'transparent 50%)">2</td>' in report._repr_html_()


@pytest.mark.virtual
def test_bytes_and_peaks_are_the_devices_own():
    model = wrap(mlp(64))
    for _ in range(2):
        torch.optim.SGD(model.parameters()).step()
        with vgpu.trace() as trace:
            model(randn(8, 64)).sum().backward()
    report = model.report()
    assert report.sent_bytes == [trace.total(f"bytes {i}>") for i in range(4)]
    assert report.received_bytes == [trace.total("bytes", f">{i}") - trace.total(f"bytes host>{i}") for i in range(4)]
    assert report.peak_bytes == trace.peak_bytes[:4]
    assert report.route == "peer"


@pytest.mark.virtual
def test_a_pile_up_is_reported_with_its_remedy():
    model = wrap(Function(lambda _, x: x.repeat(1, 1 << 18)), outputs="gathered")
    with vgpu.trace():
        model(randn(8, 2))
    assert any("cuda:0 peaks" in finding and 'outputs="sharded"' in finding.fix for finding in model.report().findings)


@pytest.mark.virtual
@pytest.mark.parametrize(
    ("weights", "loss", "named"),
    [(2, lambda out: out.roll(1, 0).sum(), "joined there"), (1 << 20, torch.sum, "ShardedOptimizer")],
)
def test_a_pile_up_names_only_a_cause_that_explains_it(weights, loss, named):
    table = nn.Parameter(randn(weights).detach())
    model = wrap(Function(lambda self, x: (x * self.table[:2]).repeat(1, max(1, (1 << 19) // weights)), table=table))
    optimizer = torch.optim.SGD([table])
    optimizer.state[table] = {name: torch.zeros_like(table) for name in "abcd"}
    with vgpu.trace():
        loss(model(randn(8, 2))).backward()
    (finding,) = (finding for finding in model.report().findings if "cuda:0 peaks" in finding)
    assert [word for word in ("joined there", "ShardedOptimizer", "balance") if word in finding.fix] == [named]
    del optimizer


def test_idle_lanes_warn_at_the_first_call_and_are_reported_if_they_are_typical():
    with pytest.warns(DpfastWarning, match="idle: the batch has 1 on axis 0"):
        wrap(mlp(), 2)(randn(1, 4))
    for batches, fix in (([8, 8, 1], None), ([9, 9, 8], 'balance="even"'), ([4, *[3] * 4], "larger batch")):
        model = wrap(mlp())
        for rows in batches:
            model(randn(rows, 4))
        assert [fix in finding for finding in model.report().findings if "idle" in finding] == [True] * bool(fix)


def test_it_describes_the_training_calls_after_a_short_batch_and_validation():
    model = wrap(mlp(norm=True), 2)
    for rows in (12, 12, 12, 10, 4):
        model(randn(rows, 4)).sum().backward()
    model.eval()
    with torch.no_grad():
        for rows in (32, 32, 5):
            model(randn(rows, 4))
    report = pickle.loads(pickle.dumps(model.report()))
    assert (report.calls, report.row_range, report.rows) == (8, (4, 32), [3, 2])
    assert (report.typical.rows, report.typical.calls) == ([6, 6], 3)
    assert "loss and backward" in report.typical.phases.keys() - report.phases.keys()
    assert str(report).splitlines()[1].split()[2] == "6"
    assert "8 calls of 4 to 32 rows; the table has the median of 3 with 12 rows" in str(report)
    assert report.brief().startswith(f"8 calls of 4 to 32 rows, typically cut as 6 on {HOME}, 6 on")
    assert "as few as 6 of the 12 rows" in report.brief()


def test_the_history_is_bounded_and_does_not_keep_the_model():
    module = mlp()
    model = wrap(module, 2, cost=lambda x, module=module: [1] * len(x))
    with torch.no_grad():
        for _ in range(20):
            model(randn(4, 4))
    history, weight = model._history, weakref.ref(next(module.parameters()))
    del model, module
    gc.collect()
    assert weight() is None
    assert (describe(history).calls, describe(history).typical.calls) == (20, 16)


@pytest.mark.cuda
def test_it_counts_the_replayed_calls_and_gives_the_reasons_for_the_others():
    model = wrap(mlp(), 2, graphs=True)
    for _ in range(5):
        model(randn(4, 4)).sum().backward()
    report = model.report()
    assert 0 < report.replayed == 5 - sum(report.not_replayed.values()) < 5
    for text in (str(report), report.brief(), report._repr_html_()):
        assert f"graphs: {report.replayed} of 5 calls replayed" in text
    assert all(f"{count} ran eagerly because {why}" in str(report) for why, count in report.not_replayed.items())


def test_ranges_in_the_profiler():
    model = wrap(mlp())
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(randn(8, 4))
    assert {event.name for event in profile.events()} >= {
        "dpfast scatter",
        "dpfast weights",
        "dpfast lane 0",
        "dpfast gather",
    }


@pytest.mark.cuda
def test_the_doctor_lists_devices_links_and_kernels():
    lines, faults = zip(*doctor.examine(), strict=True)
    count = torch.cuda.device_count()
    assert not any(faults)
    assert sum("GiB free" in line for line in lines) == count
    assert sum(" -> " in line for line in lines) == count * (count - 1)
    assert any(line.startswith(f"kernels: {dpfast.backend()}") for line in lines)
    assert lines[-2].startswith("followers: ready") == (count > 1)
    assert lines[-1].startswith(f"trial on {HOME}")
