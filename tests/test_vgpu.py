"""The virtual GPUs are a measuring instrument: each of their checks can fail, and only when it should."""

import copy
import ctypes
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from torch import nn

from dpfast import kernels
from tests import vgpu
from tests.vgpu import recording

pytestmark = pytest.mark.virtual
ROOT = Path(__file__).parents[1]


# ---- Races and counters ----


@pytest.mark.parametrize("waits", [True, False])
@pytest.mark.parametrize("read", [torch.neg, lambda x: kernels.fingerprint([x])], ids=["aten", "our kernel"])
def test_a_missing_wait_is_a_race(waits, read):
    side = torch.cuda.Stream()
    with vgpu.trace(expect_races=True) as trace:
        x = torch.ones(8, device="cuda")
        if waits:
            side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            read(x)
        torch.cuda.synchronize()
    assert bool(trace.races) != waits


@pytest.mark.parametrize("records", [True, False])
def test_a_missing_record_stream_is_a_race(records):
    side = torch.cuda.Stream()
    with vgpu.trace(expect_races=True) as trace:
        x = torch.ones(vgpu.MIB, device="cuda")
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x.sum()
        if records:
            x.record_stream(side)
        del x
        torch.zeros(vgpu.MIB, device="cuda")
        torch.cuda.synchronize()
    assert bool(trace.races) != records


def test_traces_nest_and_can_be_read_midway():
    with vgpu.trace() as outer:
        before = torch.cuda.memory_allocated(1)
        torch.zeros(4 * vgpu.MIB, dtype=torch.uint8, device=1)
        with vgpu.trace() as inner:
            torch.zeros(512, dtype=torch.uint8, device=1).to(2)
            assert inner.update().total("bytes") == 512
            torch.zeros(512, dtype=torch.uint8, device=1)
    assert (inner.total("kernels"), outer.total("kernels")) == (2, 3)
    assert inner.counters["bytes 1>2"] == outer.counters["bytes 1>2"] == 512
    assert inner.peak_bytes[1] - before == 512
    assert outer.peak_bytes[1] - before >= 4 * vgpu.MIB


def test_races_stop_at_the_trace_that_expects_them():
    with vgpu.trace() as outer, vgpu.trace(expect_races=True) as middle, vgpu.trace() as inner:
        x = torch.ones(8, device="cuda")
        with torch.cuda.stream(torch.cuda.Stream()):
            x.neg_()
        torch.cuda.synchronize()
    assert inner.races
    assert middle.races == inner.races
    assert not outer.races


@pytest.mark.parametrize(
    ("mode", "reported", "arrives"), [("on", True, True), ("off", False, True), ("corrupt", True, False)]
)
def test_peer_access_modes(mode, reported, arrives):
    vgpu.set_peer_access(mode)
    target = torch.zeros(4, device=1).copy_(torch.ones(4, device=0))
    assert torch.cuda.can_device_access_peer(0, 1) == reported
    assert target.tolist() == [float(arrives)] * 4


def test_memory_caps_apply_until_reset():
    vgpu.set_memory([16 * vgpu.GIB, vgpu.MIB])
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(vgpu.GIB, dtype=torch.uint8, device=1)
    vgpu.reset()
    assert torch.cuda.mem_get_info(1)[1] == 16 * vgpu.GIB


def test_pinned_bytes_follow_allocations():
    host = torch.empty(12345, dtype=torch.uint8)
    before = vgpu.pinned_bytes()
    torch.cuda.cudart().cudaHostRegister(host.data_ptr(), host.nbytes, 0)
    assert vgpu.pinned_bytes() == before + 12345
    torch.cuda.cudart().cudaHostUnregister(host.data_ptr())
    assert vgpu.pinned_bytes() == before


@pytest.mark.parametrize("ahead", [True, False])
def test_with_the_host_ahead_work_finishes_only_at_a_wait(ahead):
    vgpu.set_host_ahead(ahead)
    torch.ones(4, device=1)
    event = torch.cuda.current_stream(1).record_event()
    assert any(event.query() for _ in range(1000)) != ahead
    event.synchronize()
    assert event.query()


def test_the_runtime_refuses_bad_handles_and_ranges():
    cuda, event, stream = ctypes.CDLL(None), ctypes.c_void_p(), torch.cuda.Stream(1)
    x, y = torch.ones(4, device=1), torch.ones(4, device=2)
    handle, source, target = map(ctypes.c_void_p, (stream.cuda_stream, x.data_ptr(), y.data_ptr()))
    torch.cuda.synchronize(1)
    torch.cuda.synchronize(2)
    cuda.cudaEventCreateWithFlags(ctypes.byref(event), 0)
    statuses = [
        cuda.cudaEventRecord(event, None),
        cuda.cudaEventRecord(event, handle),  # the event is of device 0
        cuda.cudaEventDestroy(event),
        cuda.cudaStreamWaitEvent(handle, event, 0),
        cuda.cudaMemcpyPeerAsync(target, 2, source, 1, ctypes.c_size_t(vgpu.GIB), handle),
        cuda.cudaMemcpyPeerAsync(target, 1, source, 2, ctypes.c_size_t(16), handle),
    ]
    cuda.cudaGetLastError()
    assert statuses == [0, 400, 0, 400, 1, 1]


@pytest.mark.parametrize(("mode", "staged"), [("on", 0), ("off", 1)])
def test_a_copy_without_peer_access_is_counted(mode, staged):
    vgpu.set_peer_access(mode)
    with vgpu.trace() as trace:
        torch.ones(4, device=1).to(2)
    assert trace.total("staged_copies") == staged


# ---- Recordings ----


def test_a_dry_recording_has_the_lines_of_a_real_one():
    model, x = nn.Sequential(nn.Linear(32, 32), nn.ReLU()).to(1), torch.randn(32, 32, device=1)

    def step():
        model.zero_grad()
        with recording.record() as lines, torch.autograd.set_multithreading_enabled(False):
            recording.note("mine", 3)
            model(x).to(2).sum().backward()
        return [(line.kind, *line.fields[:3]) for line in lines if line.kind in ("mine", "kernel", "copy", "node")]

    real = step()
    with recording.dry(1024):
        assert step() == real
        assert torch.ones(8, device=1).sum().item() == 8
    assert {("mine", "3"), ("copy", "1", "2", "4096"), ("kernel", "aten::addmm", "8320", "4096")} <= set(real)


# ---- Ops ----


@pytest.mark.parametrize(
    "optimizer",
    [torch.optim.SGD, lambda p, lr: torch.optim.SGD(p, lr, momentum=0.9), torch.optim.SparseAdam, torch.optim.Adagrad],
)
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_sparse_gradients_train_as_on_the_cpu(optimizer):
    on_cpu = nn.Embedding(10, 3, sparse=True)
    on_gpu = copy.deepcopy(on_cpu).to(1)
    for model in (on_cpu, on_gpu):
        step = optimizer(model.parameters(), lr=0.1)
        for _ in range(2):
            step.zero_grad()
            for index in ([1, 4, 4], [4, 7]):
                model(torch.tensor(index, device=model.weight.device)).square().sum().backward()
            step.step()
    assert on_gpu.weight.grad.is_sparse
    torch.testing.assert_close(on_gpu.weight.cpu(), on_cpu.weight)


@pytest.mark.parametrize(
    "op",
    [
        lambda s, d: (s + s).coalesce(),
        lambda s, d: s.clone().add_(s, alpha=2),
        lambda s, d: s.clone().mul_(3).div_(2),
        lambda s, d: s * s,
        lambda s, d: d + s,
        lambda s, d: d.sparse_mask(s.coalesce()),
        lambda s, d: d.relu().to_sparse(),
        lambda s, d: torch.sparse.mm(s, d),
        lambda s, d: torch.sparse.sum(s, 0),
        lambda s, d: torch.cat([s, s]),
    ],
)
def test_sparse_ops_equal_the_cpus(op):
    sparse = torch.sparse_coo_tensor([[0, 2, 2], [1, 0, 0]], [1.0, 2.0, 3.0], (3, 3), check_invariants=True)
    dense = torch.randn(3, 3)
    expected, actual = op(sparse, dense), op(sparse.to(1).to(2), dense.to(2))
    assert (actual.device.index, actual.layout) == (2, expected.layout)
    torch.testing.assert_close(actual.to_dense().cpu(), expected.to_dense())


def test_torchvision_ops_need_no_call():
    from torchvision import ops

    boxes, scores = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 5], [6, 6, 8, 8]]), torch.tensor([0.5, 0.9, 0.1])
    image = torch.randn(1, 2, 8, 8)
    assert ops.nms(boxes.to(1), scores.to(1), 0.5).tolist() == [1, 2]
    torch.testing.assert_close(ops.roi_align(image.to(1), [boxes.to(1)], 2).cpu(), ops.roi_align(image, [boxes], 2))


def test_aot_eager_compiles_forward_and_backward():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.GELU()).to(1)
    x = torch.randn(6, 4, device=1)
    gradients = []
    for run in (model, torch.compile(model, backend="aot_eager", fullgraph=True)):
        torch.manual_seed(1)
        gradients.append(torch.autograd.grad(run(x).square().sum(), model[0].weight))
    torch.testing.assert_close(*gradients)


# ---- Graphs ----


def capture(function, pool=None, mode="thread_local", stream=None):
    graph, stream = torch.cuda.CUDAGraph(), stream or torch.cuda.Stream(1)
    with torch.cuda.stream(stream):
        graph.capture_begin(pool or torch.cuda.graph_pool_handle(), capture_error_mode=mode)
        try:
            result = function()
        finally:
            graph.capture_end()
    torch.cuda.current_stream(1).wait_stream(stream)  # torch 2.11 writes the generator's seed as a capture begins
    return graph, result


def test_replayed_training_equals_eager_training():
    layers = nn.Embedding(9, 4), nn.Conv1d(3, 3, 1), nn.BatchNorm1d(3), nn.Dropout(), nn.MaxPool1d(2), nn.GRU(2, 2)
    graphed = nn.Sequential(*layers).to(1)
    eager = copy.deepcopy(graphed)
    tokens, pool, stream = (
        torch.empty(5, 3, dtype=torch.int64, device=1),
        torch.cuda.graph_pool_handle(),
        torch.cuda.Stream(1),
    )
    with torch.cuda.stream(stream):  # cuBLAS cannot start in a capture
        square = torch.ones(2, 2, device=1, requires_grad=True)
        (square @ square).sum().backward()
    forward, loss = capture(lambda: graphed(tokens)[0].square().mean() / 3, pool, stream=stream)
    backward, gradients = capture(lambda: torch.autograd.grad(loss, list(graphed.parameters())), pool, stream=stream)
    torch.testing.assert_close(graphed.state_dict(), eager.state_dict(), rtol=0, atol=0)

    for step in range(3):
        tokens.copy_(torch.randint(9, (5, 3)))
        torch.manual_seed(step)
        with vgpu.trace() as trace:
            forward.replay()
            backward.replay()
        torch.manual_seed(step)
        expected = eager(tokens)[0].square().mean() / 3
        torch.testing.assert_close(loss, expected, rtol=0, atol=0)
        torch.testing.assert_close(gradients, torch.autograd.grad(expected, list(eager.parameters())), rtol=0, atol=0)
        torch.testing.assert_close(graphed.state_dict(), eager.state_dict(), rtol=0, atol=0)
        assert trace.counters["replays 1"] == 2
        assert trace.total("kernels") <= 6  # torch fills in the seed and the offset before a replay


def test_each_replay_draws_fresh_numbers():
    graph, noise = capture(lambda: torch.rand(8, device=1))
    draws = set()
    for _ in range(3):
        graph.replay()
        draws.add(tuple(noise.tolist()))
    assert len(draws) == 3


def test_our_kernels_and_copies_wait_for_the_replay():
    x, total, host = torch.ones(4, device=1), torch.zeros(4, device=1), torch.zeros(4).pin_memory()
    kernels.fingerprint([x])

    def work():
        kernels.sum_into(total, [total, x])
        host.copy_(total, non_blocking=True)
        return kernels.fingerprint([total])

    graph, hashes = capture(work)
    assert total.tolist() == host.tolist() == [0] * 4
    graph.replay()
    graph.replay()
    assert total.tolist() == host.tolist() == [2] * 4
    assert hashes.tolist() == kernels.fingerprint([host]).tolist()


def test_a_replay_goes_through_the_race_checker():
    x = torch.ones(4, device=1)
    graph, _ = capture(x.neg)
    with vgpu.trace(expect_races=True) as trace:
        x.zero_()
        with torch.cuda.stream(torch.cuda.Stream(1)):
            graph.replay()
        torch.cuda.synchronize(1)
    assert any("aten::neg" in race for race in trace.races)


def test_a_capture_may_fork_and_other_threads_may_go_on():
    x, side, elsewhere = torch.ones(4, device=1), torch.cuda.Stream(1), []

    def work():
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x.add_(1)
        torch.cuda.current_stream().wait_stream(side)
        thread = threading.Thread(target=lambda: elsewhere.append(torch.ones(3, device=2).sum().item()))
        thread.start()
        thread.join()

    graph, _ = capture(work)
    assert (x.tolist(), elsewhere) == ([1] * 4, [3])
    graph.replay()
    assert x.tolist() == [2] * 4


@pytest.mark.parametrize("waits", [True, False])
def test_the_branches_of_a_graph_can_race(waits):
    x, side = torch.ones(4, device=1), torch.cuda.Stream(1)

    def work():
        side.wait_stream(torch.cuda.current_stream())
        x.add_(1)
        if waits:
            side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x.neg_()
        torch.cuda.current_stream().wait_stream(side)

    graph, _ = capture(work)
    with vgpu.trace(expect_races=True) as trace:
        graph.replay()
    assert bool(trace.races) != waits


@pytest.mark.parametrize(("reads", "races"), [(0, False), (1, True)])
def test_external_events_order_a_replay_with_other_streams(reads, races):
    xs, side = [torch.ones(4, device=1) for _ in range(2)], torch.cuda.Stream(1)
    filled, halfway = torch.cuda.Event(external=True), torch.cuda.Event(external=True)
    filled.record(side)
    graph, _ = capture(lambda: (filled.wait(), xs[0].add_(1), halfway.record(), xs[1].add_(1)))
    torch.cuda.synchronize(1)
    with vgpu.trace(expect_races=True) as trace:
        with torch.cuda.stream(side):
            xs[0].fill_(5)
            filled.record()
        graph.replay()
        with torch.cuda.stream(side):
            halfway.wait()
            xs[reads].neg_()
        torch.cuda.synchronize(1)
    assert bool(trace.races) == races
    assert xs[0].abs().tolist() == [6] * 4


@pytest.mark.parametrize("dry", [0, 1024])
def test_a_recorded_replay_has_the_kernels_of_an_eager_run_and_none_of_its_calls(dry):
    x = torch.ones(32, 32, device=1)
    with recording.dry(dry):
        with recording.record() as eager:
            (x @ x).sum().neg()
        graph, _ = capture(lambda: (x @ x).sum().neg())
        with recording.record() as lines:
            graph.replay()
    replayed = [(line.kind, *line.fields[:3]) for line in lines]
    kernels = [(line.kind, *line.fields[:3]) for line in eager if line.kind == "kernel"]
    assert replayed[-5:] == [("replay", "3"), *kernels, ("replayed",)]


def test_what_cuda_refuses_in_a_capture_is_refused():
    # In a process of its own: torch 2.11's generators do not recover from a capture that failed.
    result = run_vgpu("--devices", "10", "-m", "tests.vgpu.refusals")
    assert result.returncode == 0, result.stderr
    *cases, values, peers = result.stdout.splitlines()
    assert [case.split()[0] for case in cases] == ["captured"] * 2 + ["refused"] * 14, result.stdout
    assert peers == "peer 9: CUDA error: peer mapping resources exhausted"
    assert values == str([1.0] * 4)


# ---- The command ----


def run_vgpu(*arguments):
    return subprocess.run([sys.executable, "-m", "tests.vgpu", *arguments], cwd=ROOT, capture_output=True, text=True)


def test_the_command_passes_its_options_on_and_fails_on_a_race(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, torch, dpfast.kernels\n"
        "print(sys.argv[1:], torch.cuda.device_count(), torch.cuda.mem_get_info()[1],\n"
        "      torch.cuda.can_device_access_peer(0, 1), dpfast.kernels.backend())\n"
        "x = torch.ones(4, device='cuda')\n"
        "with torch.cuda.stream(torch.cuda.Stream()):\n"
        "    x.neg_()\n"
    )
    result = run_vgpu("--devices", "3", "--memory", "64MiB", "--no-peer-access", str(script), "--devices", "x")
    assert result.stdout == f"['--devices', 'x'] 3 {64 * vgpu.MIB} False cuda\n"
    assert result.returncode == 1
    assert "race: aten::neg_" in result.stderr
