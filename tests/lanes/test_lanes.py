import contextvars
import gc
import inspect
import itertools
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import dpfast
from dpfast.call.balance import BySpeed
from dpfast.lanes import FREE_THREADED
from tests import machine, vgpu
from tests.machine import lanes
from tests.oracle import EXACT, HOME, Function, assert_same_step, linear, mlp, pair, randn, wrap


def workers():
    return [thread for thread in threading.enumerate() if thread.name.startswith("dpfast")]


def allocated():
    return [torch.cuda.memory_allocated(device) for device in lanes(4) if device.type == "cuda"]


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_lanes_take_on_the_callers_modes(dtype):
    variable = contextvars.ContextVar("variable")

    def forward(self, x):
        assert dpfast.current_lane()
        return self.net(x).dtype, torch.is_grad_enabled(), torch.is_inference_mode_enabled(), variable.get()

    model, x = wrap(Function(forward, net=linear().float())), torch.randn(8, 4)
    variable.set("set")
    with torch.autocast(HOME.type, dtype), torch.inference_mode():
        assert model(x) == ([dtype] * 4, [False] * 4, [True] * 4, ["set"] * 4)
    assert model(x) == ([torch.float32] * 4, [True] * 4, [False] * 4, ["set"] * 4)


@pytest.mark.virtual
def test_threads_last_and_run_at_the_same_time():
    barrier = threading.Barrier(4, timeout=30)

    def forward(_, x):
        barrier.wait()
        return threading.current_thread().ident, torch.cuda.current_device()

    model = wrap(Function(forward))
    threads, devices = model(randn(4))
    assert (len(set(threads)), devices) == (4, [0, 1, 2, 3])
    assert model(randn(4))[0] == threads


@pytest.mark.parametrize("devices", [[HOME] * 3, ["cpu"] * 3])
def test_lanes_on_one_device_take_turns_so_a_seed_repeats(devices):
    module = nn.Sequential(linear(), nn.Dropout()).to(devices[0])
    model, x = dpfast.FastDataParallel(module, devices), randn(9, 4).to(devices[0])
    torch.manual_seed(1)
    output = model(x)
    torch.manual_seed(1)
    assert_close(output, torch.cat([module(part) for part in x.chunk(3)]), **EXACT)


@pytest.mark.parametrize("options", [{}, {"sync_batchnorm": True}])
def test_torch_modes_and_saved_tensor_hooks_see_every_lane(options):
    model, bare = pair(mlp(norm=bool(options)), **options)
    x, flops, saved = randn(8, 4), [], []
    for net in (model, bare):
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            net(x)
        flops.append(counter.get_total_flops())
    assert flops[0] == flops[1] > 0
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.device) or t.detach(), lambda t: t):
        assert_same_step(model, bare, x)
    assert set(saved) >= set(lanes(4))


class Faulty(nn.Module):
    def __init__(self, error):
        super().__init__()
        self.net, self.error, self.failing = linear(64, 64), error, None

    def forward(self, x):
        hidden = self.net(x).tanh()
        if dpfast.current_lane() and dpfast.current_lane().index == self.failing:
            raise self.error()
        return hidden


class Odd(Exception):
    def __init__(self):
        super().__init__(1, 2)


@pytest.mark.parametrize("error", [ValueError, Odd, lambda: KeyError("key"), StopIteration])
@pytest.mark.parametrize("lane", [0, 2])
def test_an_error_keeps_its_type_names_its_lane_and_holds_nothing(error, lane, no_collector):
    model, bare = pair(Faulty(error))
    x = randn(8, 64)
    assert_same_step(model, bare, x)
    before = allocated()
    model.module.failing = lane
    with pytest.raises(type(error())) as caught:
        model(x)
    assert f"lane {lane} on {lanes(4)[lane]}" in " ".join([str(caught.value), *getattr(caught.value, "__notes__", [])])
    assert allocated() == before
    model.module.failing = None
    assert_same_step(model, bare, x)


def test_a_failed_lane_leaves_no_state_on_its_thread():
    def hooks_on():
        with torch.autograd.graph.saved_tensors_hooks(torch.zeros_like, lambda tensor: tensor):
            yield

    def forward(self, x):
        if self.failing:
            suspended = hooks_on()
            next(suspended)
            raise ValueError("failing")
        return self.net(x)

    model, bare = pair(Function(forward, net=mlp(), failing=False))
    model.module.failing = True
    with pytest.raises(ValueError, match="failing"):
        model(randn(8, 4))
    model.module.failing = False
    assert_same_step(model, bare, randn(8, 4))


@pytest.mark.virtual
def test_out_of_memory_names_the_options_and_the_next_call_works():
    model, bare = pair(Function(lambda self, x: self.net(x).repeat(1, 100_000).tanh().mean(1), net=linear()))
    torch.cuda.empty_cache()
    vgpu.set_memory([1 << 30, 1 << 30, torch.cuda.memory_reserved(2) + (32 << 20), *[1 << 30] * 5])
    with pytest.raises(torch.OutOfMemoryError, match=r'(?s)lane 2 on cuda:2.*balance="memory".*micro_batch'):
        model(randn(32, 4))
    assert_same_step(model, bare, randn(4, 4))


@pytest.mark.without_rules("cublas")
def test_deleting_the_wrapper_frees_its_threads_and_memory(no_collector):
    module = mlp(64)
    module(randn(2, 64)).sum().backward()
    before = allocated(), workers()
    model = wrap(module)
    model(randn(8, 64)).sum().backward()
    model.report()
    reference = weakref.ref(model)
    del model
    assert reference() is None
    assert (allocated(), workers()) == before


def test_calls_from_several_threads():
    model, bare = pair(mlp())
    batches = [randn(4 + i % 5, 4) for i in range(24)]

    def step(net, x):
        return torch.autograd.grad(net(x).square().sum(), list(net.parameters()))

    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda x: step(model, x), batches))
    assert_close(results, [step(bare, x) for x in batches], **EXACT)


def test_a_wrapper_inside_a_wrapper():
    inner, bare = pair(mlp(), 2)
    for outer in (wrap(inner), wrap(nn.Sequential(inner))):
        x = randn(9, 4)
        outer.zero_grad(), bare.zero_grad()
        assert_close(outer(x), bare(x), **EXACT)
        outer(x).sum().backward(), bare(x).sum().backward()
        assert_close(*([p.grad for p in net.parameters()] for net in (outer, bare)), **EXACT)


@pytest.mark.parametrize("options", [{}, {"micro_batch": 1}])
def test_forward_may_call_another_wrapper_but_not_its_own(options):
    other, bare = pair(mlp(), 2, balance=[1, 1], **options)
    model, x = wrap(Function(lambda _, x: other(x.repeat(2, 1))[: len(x)].to(x.device)), 2, **options), randn(4, 4)
    model(x).square().sum().backward(), bare(x).square().sum().backward()
    assert_close(other.module[0].weight.grad, bare[0].weight.grad, **EXACT)
    model.module.function = lambda _, x: model(x)
    with pytest.raises(RuntimeError, match="calls the FastDataParallel that is running it"):
        model(x)


class Features(torch.utils.data.Dataset):
    def __init__(self, model):
        self.model = model

    def __len__(self):
        return 2

    def __getitem__(self, index):
        with torch.no_grad():
            return self.model(torch.full((4, 4), float(index), dtype=torch.float64)).cpu()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_forked_data_loader_workers():
    def load(model):
        return list(
            torch.utils.data.DataLoader(
                Features(model), None, num_workers=1, multiprocessing_context="fork", timeout=60
            )
        )

    on_cpu = dpfast.FastDataParallel(mlp(norm=True).cpu(), ["cpu", "cpu"], sync_batchnorm=True)  # this one has threads
    expected = [Features(on_cpu)[index] for index in range(2)]
    assert_close(load(on_cpu), expected)
    if HOME.type == "cuda":
        model = wrap(mlp())
        model(randn(8, 4))
        with pytest.raises(RuntimeError, match="forked subprocess"):
            load(model)
        assert len(model(randn(8, 4))) == 8


@pytest.mark.parametrize("options", [{}, {"sync_batchnorm": True}])
@pytest.mark.parametrize("lane", [0, 3])
def test_ctrl_c_leaves_the_wrapper_usable(options, lane):
    def forward(self, x):
        if self.interrupt and dpfast.current_lane().index == lane:
            signal.raise_signal(signal.SIGINT)
            time.sleep(0.3)
        return self.net(x)

    model, bare = pair(Function(forward, net=mlp(norm=bool(options)), interrupt=False), **options)
    model.module.interrupt = True
    with pytest.raises(KeyboardInterrupt):
        model(randn(8, 4))
    model.module.interrupt = False
    assert_same_step(model, bare, randn(8, 4))


@pytest.mark.parametrize("options", [{}, {"peer_access": False, "sync_batchnorm": True}])
@pytest.mark.long
def test_ctrl_c_at_any_function_call(options):
    model, bare = pair(mlp(norm=bool(options)), 3, **options)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    x, package = randn(6, 4), os.path.dirname(dpfast.__file__)

    def interrupt(frame, *_):
        if frame.f_code.co_filename.startswith(package) and not frame.f_code.co_flags & inspect.CO_GENERATOR:
            calls.append(frame.f_code.co_name)
            if len(calls) > moment:
                raise KeyboardInterrupt

    for moment in itertools.count(0, 3):  # noqa: B007
        assert_same_step(model, bare, x)
        optimizer.step()
        bare.load_state_dict(model.module.state_dict())
        calls = []
        sys.settrace(interrupt)
        try:
            model(x)
            break
        except KeyboardInterrupt:
            assert torch.is_grad_enabled()
            assert HOME.type == "cpu" or torch.cuda.current_stream() == torch.cuda.default_stream(HOME)
        finally:
            sys.settrace(None)
    assert len(calls) > 200


SCRIPT = """
from tests.machine import lanes
import signal, sys, torch, dpfast

class Net(torch.nn.Module):
    def forward(self, x):
        if len(set(lanes(2))) > 1 and sys.platform == "linux":
            assert "libtorch_cuda_linalg" in open("/proc/self/maps").read(), "the lanes would race to load it"
        inverse = torch.linalg.inv(x)
        if interrupt and dpfast.current_lane().index == 1:
            signal.raise_signal(signal.SIGINT)
            for _ in range(2000):
                x @ x
        return inverse

model, x, interrupt = dpfast.FastDataParallel(Net(), lanes(2)), torch.eye(2).expand(4, 2, 2) * 2, False
print(model(x).sum().item())
interrupt = True
model(x)
"""


def test_a_fresh_process_inverts_in_forward_and_exits_on_ctrl_c():
    environment = os.environ | {"DPFAST_TEST_MACHINE": machine.KIND}
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=120, env=environment)
    assert done.stdout == "4.0\n", done.stderr
    assert done.stderr.endswith("KeyboardInterrupt\n")
    assert done.returncode != -signal.SIGABRT


@pytest.mark.long
def test_two_thousand_steps_stay_flat(no_collector, monkeypatch):
    # The lanes are timed, but their shares stay: each new cut has a plan and a proof, whose number the clock would set.
    monkeypatch.setattr(BySpeed, "QUICK_GAIN", 1)
    monkeypatch.setattr(BySpeed, "SETTLED_GAIN", 1)
    module = Function(lambda self, x, y: (self.step(x) + y, x.mean()), net=mlp(norm=True))
    module.step = module.net.forward
    model = wrap(module, 2, balance="speed", peer_access=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

    def run(steps):
        for step in range(steps):
            optimizer.zero_grad()
            rows = 60 + step % 50
            output, _ = model(torch.randn(rows, 4, dtype=torch.float64), randn(rows, 1))
            output.square().mean().backward()
            optimizer.step()
        pinned = vgpu.pinned_bytes() if machine.KIND == "virtual" else 0
        garbage = gc.collect()  # must find nothing; it also empties Python's free lists, which count as blocks
        held = allocated(), threading.active_count(), pinned
        gc.collect()  # in torch 2.11, reading the statistics makes cycles
        return *held, sys.getallocatedblocks(), garbage

    early, late = run(1000), run(2000)  # free-threaded Python's own count settles only after some 900 steps
    assert late[1] == early[1]
    assert all(now <= then + 4096 for now, then in zip(late[0], early[0], strict=True))
    assert late[2] <= early[2] + (64 << 10)
    assert late[3] - early[3] < 1000  # less than one object in two steps
    assert late[4] <= (300 if FREE_THREADED else 0)  # there, the last call's objects may still await their threads
