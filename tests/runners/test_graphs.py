"""Capturing and replaying. What a replay must notice in Python is in test_graphs_state.py."""

import contextlib
import cProfile
import gc
import itertools
import sys
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import dpfast
from dpfast import _torch
from dpfast.links import streams
from dpfast.runners.graphs import cache, recorder, segments
from tests import machine, vgpu
from tests.oracle import EXACT, HOME, Function, assert_same_step, grads, linear, mlp, pair, randn, wrap
from tests.replays import assert_trains_alike, one_warning, replays, strict

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def _as_real_gpus():
    strict("cublas", "dead graphs")


def settled(module, count=2, rows=6):
    """The wrapper after its first replay, and a bare copy."""
    model, bare = pair(module, count, graphs=True)
    for _ in range(3):
        assert_same_step(model, bare, randn(rows, 4))
    assert replays(model) == 1
    return model, bare


def assert_replays(model, bare, rows=6):
    before = replays(model)
    assert_same_step(model, bare, randn(rows, 4))
    assert replays(model) == before + 1


def assert_process_is_sound():
    """Neither a stream, nor the generator, nor the allocator is still capturing, and no mode is left on."""
    assert torch.cuda.current_stream(HOME) == torch.cuda.default_stream(HOME)
    assert torch.rand(2, device=HOME).shape == (2,)
    assert (gc.isenabled(), sys.getprofile(), _torch.torch_modes()) == (True, None, ([], []))
    assert (torch.is_grad_enabled(), torch.is_autocast_cache_enabled()) == (True, True)
    torch.cuda.empty_cache()
    reserved = torch.cuda.memory_reserved(HOME)
    torch.empty(40 << 20, dtype=torch.uint8, device=HOME)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved(HOME) <= reserved


@pytest.mark.parametrize("calls", [1, 2])
def test_replayed_training_equals_eager_training(calls):
    model, twin = pair(nn.Sequential(mlp(norm=True), nn.Dropout(0.3), linear()), 3, graphs=True)
    eager = wrap(twin, 3)
    optimizers = [torch.optim.Adam(net.parameters(), lr=0.01, eps=1e-3) for net in (model, eager)]
    for step in range(5):
        batches, results = [randn(11, 4).requires_grad_() for _ in range(calls)], []
        for net, optimizer in zip((model, eager), optimizers, strict=True):
            torch.manual_seed(step)
            optimizer.zero_grad()
            outputs = [net(x) for x in batches]
            slopes = torch.autograd.grad(sum(outputs).sum(), batches, retain_graph=True)
            sum(output.sin().sum() for output in outputs).backward()
            optimizer.step()
            results.append((outputs, slopes, grads(net), net.state_dict()))
        assert_close(*results, **EXACT)
    assert replays(model) == 5 * calls - 2


@pytest.mark.virtual
def test_a_small_step_is_two_replays_a_lane():
    model, _ = settled(nn.Sequential(*(mlp() for _ in range(3))), 4, 8)
    with vgpu.trace() as trace:
        model(randn(8, 4)).sum().backward()
    assert trace.total("replays") == 8


@pytest.mark.virtual
def test_a_large_step_is_cut_so_that_the_exchange_overlaps_it():
    module = nn.Sequential(*(nn.Sequential(nn.Linear(1024, 1024), nn.Dropout(0.1)) for _ in range(6))).to(HOME)

    def loss_of(model, step):
        with vgpu.trace() as forward:
            loss = model(torch.randn(4, 1024)).square().sum()
        if replays(model):
            assert 2 < forward.total("replays", f" {machine.lanes(2)[1].index}") <= 6
        return loss

    assert_trains_alike(module, loss_of)


@pytest.mark.virtual
def test_two_replays_before_one_backward_send_their_gradients_once():
    model, sent = wrap(linear(64, 64), 2, graphs=True), []
    for calls in (1, 1, 1, 2):
        loss = sum(model(randn(2, 64)).sum() for _ in range(calls))
        with vgpu.trace() as trace:
            loss.backward()
        sent.append(trace.total("bytes 1>0"))
    assert replays(model) == 3
    assert sent[3] == sent[2] > 0


def test_backward_gives_up_each_group_before_its_next_segment(monkeypatch):
    """The segments share memory, so a deposit that came late would take another gradient's bytes."""
    monkeypatch.setattr(segments, "SEGMENT_BYTES", 1)
    module = nn.Sequential(*(linear() for _ in range(4)))
    model, bare = pair(module, 2, graphs=True)
    for parameter in module.parameters():  # each is then a group of its own
        parameter.register_hook(lambda grad: grad)
    with vgpu.trace() if machine.KIND == "virtual" else contextlib.nullcontext() as trace:
        for _ in range(3):
            assert_same_step(model, bare, randn(6, 4))
    assert replays(model) == 1
    assert trace is None or trace.total("replays", " 0") > 3


def test_an_unused_output_leaves_its_head_without_a_gradient():
    module = Function(lambda self, x, t: (self.a(x), self.b(x), x > 0, t), a=linear(), b=linear(), idle=linear())
    model, bare = pair(module, 2, graphs=True)
    for head in (0, 0, 0, 1, 1, 0):
        x, t = randn(8, 4), randn(())
        for net in (model, bare):
            net.zero_grad()
            net(x, t)[head].square().sum().backward()
        assert_close(grads(model), grads(bare), **EXACT)
    assert_same_step(model, bare, x, t)
    assert replays(model) == 5


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, contextlib.nullcontext])
def test_earlier_outputs_survive_later_replays(mode):
    module = Function(lambda self, x, t: (self.net(x), t), net=mlp())
    model, bare = pair(module, 2, graphs=True, in_dims=(0, None))
    batches = [(randn(6, 4), randn(3)) for _ in range(5)]
    with mode():
        outputs = [model(*batch) for batch in batches]
    assert_close(outputs, [bare(*batch) for batch in batches], **EXACT)
    assert replays(model) == 3


def test_a_step_before_backward_is_noticed():
    model, _ = settled(mlp())
    loss = model(randn(6, 4)).sum()
    torch.optim.SGD(model.parameters(), lr=0.1, foreach=False).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_caller_may_change_streams():
    model, bare = settled(mlp())
    side = torch.cuda.Stream(HOME)
    side.wait_stream(torch.cuda.current_stream(HOME))
    with torch.cuda.stream(side):
        assert_replays(model, bare)
    torch.cuda.current_stream(HOME).wait_stream(side)
    assert_replays(model, bare)


def test_a_module_with_a_stream_of_its_own_is_replayed_uncut(monkeypatch):
    monkeypatch.setattr(segments, "SEGMENT_BYTES", 1)

    def forward(self, x):
        own, side = torch.cuda.current_stream(), self.streams[x.device.index]
        side.wait_stream(own)
        with torch.cuda.stream(side), torch.no_grad():
            scale = x.cos()
        y = self.net(x)
        own.wait_stream(side)
        return y * scale

    streams = {device.index: torch.cuda.Stream(device) for device in machine.lanes(2)}
    module = Function(forward, net=mlp(), streams=streams)
    model = wrap(module, 2, graphs=True)
    for _ in range(3):
        x = randn(6, 4)
        assert_close(model(x), module.net(x) * x.cos(), **EXACT)
    assert replays(model) == 1


def test_attention_with_dropout_has_both_passes_captured():
    strict("attention")
    module = nn.TransformerEncoderLayer(16, 2, 16, dropout=0.2, batch_first=True, device=HOME)
    assert_trains_alike(module, lambda model, _: model(torch.randn(4, 8, 16))[..., 0].square().mean())


@pytest.mark.filterwarnings("ignore:RNN module weights")
@pytest.mark.parametrize("autocast", [False, True])
def test_a_gru_with_dropout_is_replayed(autocast):
    strict("cudnn")

    def loss_of(model, _):
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            return model(torch.randn(4, 3, 4))[0].float().square().sum()

    assert_trains_alike(nn.GRU(4, 4, 2, batch_first=True, dropout=0.3, device=HOME), loss_of)


@pytest.mark.filterwarnings("ignore:RNN module weights")
def test_a_graph_outlives_the_dropout_state_that_cudnn_replaces():
    strict("cudnn")
    gru = nn.GRU(4, 4, 2, batch_first=True, dropout=0.3, device=HOME)
    model, x = wrap(gru, 1, graphs=True), torch.randn(4, 3, 4, device=HOME)
    with torch.no_grad():
        outputs = [model(x)[0] for _ in range(3)]
        torch.manual_seed(1)
        gru(x)
        bystanders = [torch.zeros(size, device=HOME) for size in [1, 128, 4096] * 20]
        outputs.append(model(x)[0])
    assert replays(model) == 2
    assert not any(map(torch.any, bystanders))
    assert not torch.equal(outputs[2], outputs[3])


def test_each_lane_draws_other_numbers_at_each_replay():
    model = wrap(Function(lambda self, x: torch.rand_like(x)), 2, graphs=True)
    rows = torch.cat([model(randn(2, 4)) for _ in range(5)])
    assert replays(model) == 3
    assert len(set(rows[:, 0].tolist())) == 10


def test_captures_are_bounded_in_number_and_in_age(monkeypatch):
    monkeypatch.setattr(cache, "MAX_CAPTURES", 2)
    monkeypatch.setattr(cache, "MAX_IDLE_CALLS", 5)
    model, bare = pair(mlp(), 1, graphs=True)
    sizes = []
    with torch.no_grad():
        for rows in (2, 4, 6, 8, 8, 8):
            for _ in range(3):
                assert_same_step(model, bare, randn(rows, 4))
            torch.cuda.empty_cache()
            sizes.append(torch.cuda.memory_reserved(HOME))
    assert sizes[0] == sizes[5] < sizes[1] == sizes[2] == sizes[3]


@pytest.mark.virtual
def test_captures_make_room_for_a_call_that_needs_their_memory():
    model = wrap(Function(lambda self, x: x + x.new_ones(5 << 20)[0]), 1, graphs=True)  # 40 MiB
    for _ in range(3):
        model(randn(2, 4))
    torch.cuda.empty_cache()
    vgpu.set_memory([torch.cuda.memory_reserved(HOME) + (20 << 20)])
    for _ in range(3):
        assert_close(model(torch.zeros(3, 4, dtype=torch.float64)).sum().item(), 12.0)
    assert replays(model) == 2


def test_shapes_that_keep_changing_run_eagerly_with_one_warning():
    model = wrap(linear(), 1, graphs=True)
    with one_warning("the form of its arguments changes too often"), torch.no_grad():
        for rows in range(1, 20):
            model(randn(rows, 4))
    assert replays(model) == 0


def test_captures_that_do_not_pay_are_given_up_with_one_warning():
    model = wrap(nn.Tanh(), 1, graphs=True)
    with one_warning("changes too often"):
        for rows in range(1, 14):
            for _ in range(3):
                model(randn(rows, 4))
    assert 8 <= replays(model) <= 11


def test_the_report_says_why_calls_were_not_replayed():
    model, _ = settled(mlp())
    model(randn(8, 4))
    report = model.report()
    assert "1 of 4 calls replayed" in repr(report)
    assert report.not_replayed == {
        "it was watched before a capture": 2,
        "its arguments had a new form": 1,
    }


@pytest.mark.parametrize(
    "forward",
    [lambda self, x: self.net(x) + 1 if (x > 0).any() else x, lambda self, x: self.net(x) * torch.rand(()) ** 0],
)
def test_lanes_that_must_agree_run_eagerly_and_each_call_is_counted(forward):
    model, bare = pair(Function(forward, net=linear()), 2, graphs=True)
    with one_warning("its lanes must agree"):
        for step in range(4):
            x = -randn(6, 4).abs()
            x[step + 2] = 1
            assert_same_step(model, bare, x)
    report = model.report()
    assert (report.replayed, sum(report.not_replayed.values()), report.ran_once) == (0, 4, {})


def test_a_forward_that_mixes_rows_does_without_graphs_and_says_so():
    model, bare = pair(Function(lambda self, x: self.net(x - x.mean(0)), net=linear()), 2, graphs=True)
    for _ in range(4):
        assert_same_step(model, bare, randn(6, 4))
    assert replays(model) == 0
    assert "did without graphs" in repr(model.report())


def reentrant(self, x):
    return checkpoint(self.net, x + self.net[0].bias, use_reentrant=True, preserve_rng_state=False)


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (
            lambda self, x: self.net(x) * (self.net[0].bias.sum().item() * 0 + 1),
            "capturing it failed at test_graphs.py",
        ),
        (lambda self, x: self.net(x) + 0 * len(x[x > 0]), "capturing it failed"),
        (lambda self, x: self.net(x) + torch.ones(4).to(x.device), "capturing it failed"),
        (lambda self, x: (self.net(x), torch.ones(len(x))), "neither a plain GPU tensor nor a constant"),
        (lambda self, x: self.net(x) + self.table((x[:, 0] > 0).long()), "sparse"),
        (lambda self, x: checkpoint(self.net, x, use_reentrant=False), "sets a random generator's state"),
        (reentrant, "capturing it failed"),
    ],
)
def test_what_cannot_be_captured_runs_eagerly_and_harms_no_other_graph(forward, reason):
    other = settled(mlp(), 1)
    table = nn.Embedding(2, 4, sparse=True, dtype=torch.float64, device=HOME)
    model, twin = pair(Function(forward, net=mlp(norm=True), table=table), 2, graphs=True)
    eager = wrap(twin, 2)
    with one_warning(reason):
        for _ in range(4):
            x = randn(6, 4)
            for net in (model, eager):
                output = net(x)
                (output[0] if type(output) is tuple else output).sin().sum().backward()
    assert_close((model.state_dict(), grads(model)), (eager.state_dict(), grads(eager)), **EXACT)
    assert_process_is_sound()
    assert_replays(*other)


def test_a_checkpoint_that_leaves_the_generators_alone_is_replayed():
    options = {"use_reentrant": False, "preserve_rng_state": False}
    assert_replays(*settled(Function(lambda self, x: checkpoint(self.net, x, **options), net=mlp())))


def test_ctrl_c_during_a_capture_harms_nothing():
    """It strikes as a function of the capture is entered, ever later."""
    other, x = settled(mlp(), 1), randn(6, 4)
    struck = 0
    for place in (3**power for power in itertools.count()):
        model, bare = pair(mlp(), 1, graphs=True)
        for _ in range(2):
            assert_same_step(model, bare, x)
        countdown = itertools.count(place, -1)

        def interrupt(frame, *_, countdown=countdown):
            is_ours = "graphs" in frame.f_code.co_filename and "__torch_dispatch__" not in frame.f_code.co_name
            if is_ours and torch.cuda.is_current_stream_capturing() and not next(countdown):
                raise KeyboardInterrupt

        sys.settrace(interrupt)
        try:
            model(x)
            break
        except KeyboardInterrupt:
            struck += 1
        finally:
            sys.settrace(None)
        assert_process_is_sound()
        assert_replays(*other)
        assert_replays(model, bare)
    assert struck > 4


def test_deleting_a_wrapper_frees_its_memory_and_harms_no_other_graph():
    first = settled(mlp())
    gc.collect()
    torch.cuda.empty_cache()
    reserved = torch.cuda.memory_reserved(HOME)
    second = settled(mlp())
    third = settled(mlp())
    gone = weakref.ref(second[0].module)
    del second
    torch.cuda.empty_cache()
    assert gone() is None
    assert_replays(*first)
    assert_replays(*third)
    del third
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved(HOME) <= reserved


def test_a_dead_graph_is_not_collected_during_a_capture():
    def forward(self, x):
        litter = [[] for _ in range(5000 * torch.cuda.is_current_stream_capturing())]
        return self.net(x) + 0 * len(litter)

    model, bare = pair(Function(forward, net=mlp()), 1, graphs=True)
    for _ in range(2):
        assert_same_step(model, bare, randn(6, 4))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        torch.zeros(1, device=HOME)
    torch.cuda.synchronize(HOME)  # older releases write the generator's tensors on that capture's own stream
    held = [graph]
    del graph

    def drop(frame, *_):
        if held and frame.f_code is forward.__code__ and torch.cuda.is_current_stream_capturing():
            cycle = [held.pop()]  # young, so the next collection of any kind would free it
            cycle.append(cycle)

    thresholds = gc.get_threshold()
    gc.set_threshold(1)
    sys.settrace(drop)
    try:
        assert_replays(model, bare)
    finally:
        sys.settrace(None)
        gc.set_threshold(*thresholds)
    assert not held


def test_threads_may_call_at_once():
    for _ in range(2):
        model, bare = pair(mlp(), 2, graphs=True)
        batches, results = [randn(6, 4) for _ in range(3)], {}

        def work(index, model=model, batches=batches, results=results):
            for step in range(4):
                results[index, step] = torch.autograd.grad(model(batches[index]).sum(), model.module[0].weight)

        threads = [threading.Thread(target=work, args=(index,)) for index in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        expected = [torch.autograd.grad(bare(x).sum(), bare[0].weight) for x in batches]
        assert_close(results, {(i, step): expected[i] for i in range(3) for step in range(4)}, **EXACT)
        assert replays(model) == 10


def test_replays_on_two_streams_do_not_share_a_workspace_at_once():
    pairs = [settled(mlp()), settled(mlp())]
    x, outputs = randn(6, 4), []
    sides = [[torch.cuda.Stream(device) for device in machine.lanes(2)] for _ in pairs]
    for stream in itertools.chain(*sides):
        stream.wait_stream(torch.cuda.current_stream(stream.device))
    for (model, _), own in zip(pairs, sides, strict=True):
        with streams.using(own):
            outputs.append(model(x))
    for output, own in zip(outputs, sides, strict=True):
        with streams.using(own):
            output.sum().backward()
    for stream in itertools.chain(*sides):
        stream.synchronize()
    assert_close(outputs, [bare(x) for _, bare in pairs], **EXACT)
    assert [replays(model) for model, _ in pairs] == [2, 2]


def test_a_replay_waits_for_the_warm_up_of_another_thread():
    (model, bare), x, outputs = settled(mlp()), randn(6, 4), []
    thread = threading.Thread(target=lambda: outputs.append(model(x)))
    with recorder.capture_stream(HOME):
        thread.start()
        x @ x.T
        thread.join(0.5)
    thread.join()
    assert_close(outputs, [bare(x)], **EXACT)
    assert replays(model) == 2


def test_a_profiler_goes_on_after_a_capture():
    with cProfile.Profile() as profile:
        settled(mlp())
        dpfast.current_lane()
    assert any("current_lane" in str(entry.code) for entry in profile.getstats())


def test_a_second_derivative_runs_eagerly_if_the_first_steps_show_it():
    model, bare = pair(mlp(), 2, graphs=True)
    x = randn(6, 4).requires_grad_()
    with one_warning("create_graph=True"):
        for _ in range(4):
            assert_close(*(torch.autograd.grad(net(x).sum(), x, create_graph=True) for net in (model, bare)), **EXACT)


def test_a_second_derivative_of_a_replay_is_refused_once():
    model, bare = pair(mlp(), 2, graphs=True)
    x = randn(6, 4).requires_grad_()
    for _ in range(2):
        assert_same_step(model, bare, x)
    with pytest.raises(RuntimeError, match="graphs=False"):
        torch.autograd.grad(model(x).sum(), x, create_graph=True)
    with one_warning("create_graph=True"):
        assert_close(*(torch.autograd.grad(net(x).sum(), x, create_graph=True) for net in (model, bare)), **EXACT)


def test_canary_auditing():
    seen = []

    def around(operator, arguments, run):
        seen.append((operator.name, operator.computes, sorted(operator.written.intersection(arguments))))
        return run()

    x = torch.ones(2)
    with _torch.each_op(around):
        torch.add(x, 1, out=x.view(2))
    assert seen == [("view", False, []), ("add", True, ["out"])]
    assert x.tolist() == [2, 2]
    assert _torch.storage_address(x) == _torch.storage_address(x[1:]) != _torch.storage_address(x.clone())
    flags = _torch.backend_flags()
    before = {name: getter() for name, getter in flags.items()}
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.FLASH_ATTENTION):
        assert flags["math_sdp_enabled"]() != before["math_sdp_enabled"]
    assert before == {name: getter() for name, getter in flags.items()}


@pytest.mark.virtual
def test_dropping_a_capture_waits_for_its_last_replay():
    model, _ = settled(linear())
    with vgpu.trace() as trace:
        del model
        gc.collect()
    assert trace.total("host_syncs") >= 2
