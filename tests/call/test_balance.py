import copy
import gc
import time

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import dpfast
from dpfast import DpfastWarning
from tests import vgpu
from tests.oracle import HOME, Function, assert_same_step, grads, linear, mlp, pair, randn, wrap

MIB = 1 << 20


@pytest.mark.parametrize(
    ("balance", "rows"),
    [("chunk", [3, 3, 3, 0]), ("even", [3, 2, 2, 2]), ([1, 0, 4, 4], [1, 0, 4, 4]), ([0, 1, 1, 1], [0, 3, 3, 3])],
)
def test_fixed_shares(balance, rows):
    model, bare = pair(mlp(), balance=balance)
    assert_same_step(model, bare, randn(9, 4))
    assert model.report().rows == rows


def test_cost_cuts_by_tokens_and_respects_the_weights():
    module = Function(lambda self, x, lengths: self.net(x) * lengths[:, None], net=linear())
    x, lengths = randn(8, 4), torch.tensor([1, 1, 2, 1, 1, 12, 3, 3], device=HOME)
    for balance, rows in (("chunk", [5, 1, 2]), ([3, 1, 0], [6, 2, 0])):
        model, bare = pair(module, 3, cost=lambda x, lengths: lengths, balance=balance)
        assert_same_step(model, bare, x, lengths=lengths)
        assert model.report().rows == rows


@pytest.mark.parametrize("costs", [[1, 2], [1, -1, 1, 1], [1, float("nan"), 1, 1], None, torch.ones(4, 2)])
def test_a_bad_cost_is_named(costs):
    with pytest.raises((TypeError, ValueError), match="cost returned"):
        wrap(linear(), cost=lambda x: costs)(randn(4, 4))


def test_speed_finds_a_slow_lane_settles_and_follows_a_change(monkeypatch):
    """On a simulated clock, so that a busy machine cannot change the result."""
    clock, slowness = [0.0], [1, 2, 1]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def forward(_, x):
        noise = 1 + 0.04 * torch.rand(()).item()
        clock[0] += (3 + len(x) * slowness[dpfast.current_lane().index]) * noise
        return x

    model = dpfast.FastDataParallel(Function(forward), ["cpu"] * 3, balance="speed")

    def splits(steps):
        return [(model(torch.ones(100)), model.report().rows)[1] for _ in range(steps)]

    for _ in range(2):
        rows = splits(20)[-1]
        assert max(size * slow for size, slow in zip(rows, slowness, strict=True)) <= 1.1 * 40
        assert splits(30) == [rows] * 30
        slowness.append(slowness.pop(0))
    again = dpfast.FastDataParallel(model.module, ["cpu"] * 3, balance=model.report().weights)
    again(torch.ones(100))
    assert again.report().rows == rows


def test_speed_does_not_starve_a_lane_whose_time_is_not_its_rows(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def forward(_, x):
        clock[0] += 1 + dpfast.current_lane().index
        return x

    model = dpfast.FastDataParallel(Function(forward), ["cpu"] * 2, balance="speed")
    splits = [(model(torch.ones(60)), model.report().rows)[1] for _ in range(60)]
    assert splits[30:] == [[30, 30]] * 30


@pytest.mark.virtual
def test_speed_reads_events_without_blocking(monkeypatch):
    """A busy machine can only lengthen a time. So the events must span forward, and the lanes are then told less."""
    measure, milliseconds = torch.cuda.Event.elapsed_time, (1, 10)

    def elapsed_time(start, end):
        assert measure(start, end) >= milliseconds[end.device.index]
        return milliseconds[end.device.index]

    def forward(_, x):
        time.sleep(milliseconds[x.device.index] / 1000)
        return x + 1

    monkeypatch.setattr(torch.cuda.Event, "elapsed_time", elapsed_time)
    model, x = wrap(Function(forward), 2, balance="speed"), randn(40)
    for step in range(8):
        with vgpu.trace() as trace:
            output = model(x)
        assert step == 0 or trace.total("host_syncs") == 0  # the first call probes the links
        output.sum().item()
    first, second = model.report().rows
    assert first > second


def hungry(wasted=0):
    """Holds 2 MiB of activations for each row. Later lanes also take `wasted` bytes a row, until forward ends."""

    def forward(self, x):
        lane = dpfast.current_lane()
        _scratch = x.new_empty(len(x) * self.wasted * (lane.index if lane else 0), dtype=torch.uint8)
        return torch.stack([self.net(row).repeat(MIB // 32).tanh().sigmoid().mean() for row in x])

    return Function(forward, net=linear(), wasted=wasted)


def leave_free(*sizes):
    """Cap each device at what earlier tests still hold, plus its size."""
    gc.collect()
    torch.cuda.empty_cache()
    gaps = [torch.cuda.memory_stats(i).get("inactive_split_bytes.large_pool.current", 0) for i in range(8)]
    sizes = [*sizes, *[0] * (8 - len(sizes))]
    vgpu.set_memory([torch.cuda.memory_reserved(i) + max(sizes[i] - gaps[i], 0) for i in range(8)])


def fits(model, rows):
    try:
        model(torch.randn(rows, 4, dtype=torch.float64)).sum().backward()
    except torch.OutOfMemoryError:
        return False
    return True


@pytest.mark.virtual
def test_memory_trains_twice_the_batch_on_cards_that_are_partly_full():
    vgpu.enforce("cublas")
    module = hungry()
    bare = copy.deepcopy(module).cpu()
    stock = nn.DataParallel(module, [0, 1, 2])
    leave_free(300 * MIB, 160 * MIB, 80 * MIB, 2 * MIB)
    assert fits(stock, 72)
    most = 90
    assert not fits(stock, most)
    module.zero_grad()
    torch._C._cuda_clearCublasWorkspaces()
    gc.collect()  # the last error holds what the baseline had allocated
    model, x = wrap(module, balance="memory"), torch.randn(2 * most, 4, dtype=torch.float64)
    with pytest.warns(DpfastWarning, match="cuda:3 has too little free memory"):
        model(x).sum().backward()
    bare(x).sum().backward()
    assert_close(grads(model), grads(bare), check_device=False)
    assert fits(model, 2 * most)  # now with the bytes a row measured
    rows = model.report().rows
    assert rows[0] > rows[1] > rows[2] > rows[3] == 0
    assert fits(model, 2 * most)
    assert model.report().rows == rows


@pytest.mark.virtual
def test_memory_follows_another_program_and_recovers_from_running_out():
    module = hungry()
    leave_free(100 * MIB, 100 * MIB)
    model = wrap(module, 2, balance="memory")
    assert fits(model, 40)
    assert model.report().rows == [20, 20]
    leave_free(100 * MIB, 30 * MIB)
    assert fits(model, 40)
    assert model.report().rows[1] < 12

    leave_free(100 * MIB, 100 * MIB)
    module.wasted = 6 * MIB
    with pytest.raises(torch.OutOfMemoryError, match="The next call gives this device fewer rows"):
        model(torch.randn(28, 4, dtype=torch.float64))
    assert fits(model, 28)


@pytest.mark.virtual
def test_memory_leaves_out_a_card_with_no_room_for_cublas():
    vgpu.enforce("cublas")
    model = wrap(mlp(), 2, balance="memory")
    leave_free(100 * MIB, 16 * MIB)
    with pytest.warns(DpfastWarning, match="cuda:1 has too little free memory"):
        assert fits(model, 40)


@pytest.mark.virtual
def test_a_library_that_finds_no_memory_counts_as_running_out():
    def forward(self, x):
        if dpfast.current_lane().index == 1 and len(x) == 20:
            vgpu.set_memory([vgpu.GIB, torch.cuda.memory_reserved(1)])
        return self.net(x)

    vgpu.enforce("cublas")
    model = wrap(Function(forward, net=linear()), 2, balance="memory")
    leave_free(200 * MIB, 200 * MIB)
    with pytest.raises(RuntimeError, match=r"(?s)CUBLAS_STATUS_ALLOC_FAILED.*gives this device fewer rows"):
        model(randn(40, 4))
    leave_free(200 * MIB, 200 * MIB)
    assert fits(model, 40)
    assert model.report().rows[1] < 18
