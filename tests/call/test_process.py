"""What a call does to the whole process, with the GIL and without."""

import contextlib
import gc
import inspect
import itertools
import os
import subprocess
import sys
import threading
import time
import weakref

import pytest
import torch

from dpfast import _torch, current_lane
from dpfast.lanes import FREE_THREADED
from dpfast.links import Route
from dpfast.pystate.trace import paused
from tests import machine
from tests.oracle import Function, assert_same_step, linear, mlp, pair, randn, wrap

free_threaded = pytest.mark.skipif(not FREE_THREADED, reason="needs free-threaded Python")


@pytest.fixture
def thresholds():
    before = gc.get_threshold()
    yield before
    gc.set_threshold(*before)


def seen_in_second_call(action=lambda: None):
    """The first threshold in forward. A wrapper's first call does not know yet how many objects it makes."""
    model = wrap(Function(lambda self, x: gc.get_threshold()[0], net=mlp()), 2)
    model(randn(2, 4))
    model.module.function = lambda self, x: action() or gc.get_threshold()[0]
    return model(randn(2, 4))


def test_the_threshold_is_raised_during_a_call_only(thresholds):
    assert seen_in_second_call() > thresholds[0]
    assert gc.get_threshold() == thresholds
    with pytest.raises(ZeroDivisionError):
        seen_in_second_call(lambda: 1 / 0)
    assert gc.get_threshold() == thresholds


def test_ctrl_c_as_a_call_ends_leaves_the_threshold_raised_only_until_the_next(thresholds):
    def interrupt(frame, *_):
        if frame.f_code.co_name == "allow" and not frame.f_locals["objects"]:
            raise KeyboardInterrupt

    model, x = wrap(mlp()), randn(8, 4)
    model(x)
    sys.settrace(interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            model(x)
    finally:
        sys.settrace(None)
    gc.collect()
    model(x)
    assert gc.get_threshold() == thresholds


@pytest.mark.parametrize("young", [0, 1, 50_000])
def test_a_threshold_that_is_set_during_a_call_stays(young, thresholds):
    seen_in_second_call(lambda: gc.set_threshold(young))
    assert gc.get_threshold()[0] == young


def test_the_collector_is_left_alone_when_it_is_off_or_the_switch_is(thresholds, monkeypatch):
    gc.set_threshold(0)
    assert seen_in_second_call() == 0
    gc.set_threshold(*thresholds)
    monkeypatch.setenv("DPFAST_TUNE_GC", "0")
    assert seen_in_second_call() == thresholds[0]


def test_what_the_lanes_made_is_free_when_a_call_returns():
    def forward(self, x):
        made[current_lane().index] = weakref.ref(y := self.net(x))
        return y

    made = [None] * 4
    model = wrap(Function(forward, net=linear()))
    for _ in range(20):
        with torch.no_grad():
            model(randn(8, 4))
        assert not any(reference() is not None for reference in made)


@pytest.mark.skipif(FREE_THREADED, reason="an object is freed only when its thread next runs")
@pytest.mark.parametrize("mixes", [False, True])
def test_each_calls_argument_and_output_are_freed_without_the_collector(mixes):
    model = wrap(Function(lambda self, x: self.net(x - x.mean(0) if mixes else x), net=linear()))
    with paused():
        for _ in range(2):
            output = model(x := randn(8, 4))
            storages = [weakref.ref(tensor.untyped_storage()) for tensor in (x, output)]
            del x, output
            assert [storage() for storage in storages] == [None, None]


class Tagged(torch.Tensor):
    pass


def test_code_that_torch_refuses_under_a_mode_gives_one_devices_result():
    model, bare = pair(
        Function(lambda self, x: Tagged(self.net(x) - x.mean(0)).as_subclass(torch.Tensor), net=linear())
    )
    for _ in range(3):
        assert_same_step(model, bare, randn(8, 4))


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # one in a finalizer
@pytest.mark.parametrize("mixes", [False, True])
def test_ctrl_c_anywhere_in_a_first_call_leaves_no_mode_and_the_next_is_right(mixes):
    def interrupted_at(point):
        def interrupt(frame, event, _):
            if event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR and next(entries) == point:
                raise KeyboardInterrupt

        model, bare = pair(Function(lambda self, x: self.net(x - x.mean(0) if mixes else x), net=linear()), 2)
        entries, x, trace = itertools.count(), randn(4, 4), sys.gettrace()
        with contextlib.suppress(KeyboardInterrupt):
            try:
                sys.setprofile(interrupt)
                model(x)
            finally:
                sys.setprofile(None)
        assert (sys.gettrace(), _torch.torch_modes(), torch.is_grad_enabled()) == (trace, ([], []), True)
        assert_same_step(model, bare, x)
        return next(entries)

    interrupted_at(-1)  # which makes what later calls reuse
    for point in range(0, total := interrupted_at(-1), total // 60):
        interrupted_at(point)


def test_activations_are_freed_when_their_graph_is_dropped():
    def forward(self, x):
        hidden = self.net(x).tanh()
        made[current_lane().index] = weakref.ref(hidden.untyped_storage())
        return hidden * 2

    made = [None] * 4
    model = wrap(Function(forward, net=linear()))
    output = model(randn(8, 4))
    assert all(reference() is not None for reference in made)
    del output
    deadline = time.monotonic() + 30
    while any(reference() is not None for reference in made):
        assert FREE_THREADED, "with the GIL, they are freed at once"
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.cuda
@pytest.mark.without_rules("cublas")
@pytest.mark.parametrize("outputs", ["gathered", "sharded"])
def test_backward_leaves_only_the_weights_on_the_lanes(outputs):
    def allocated():
        return sum(torch.cuda.memory_allocated(device) for device in set(machine.lanes(3)))

    model, x = wrap(mlp(256), 3, outputs=outputs), randn(96, 256)
    model(x).square().mean().backward()  # which makes cuBLAS workspaces
    model = wrap(model.module, 3, outputs=outputs)
    with torch.no_grad():
        model(x)
    gc.collect()
    before = allocated()
    for _ in range(4):
        model(x).square().mean().backward()
        assert allocated() - before < x.nbytes // 3  # one lane's output


def test_the_threads_do_not_keep_the_wrapper_that_started_them():
    first, second = wrap(mlp()), wrap(mlp())
    for model in (first, second):
        model(randn(8, 4))
    pipeline = weakref.ref(first._pipeline)
    del first
    assert pipeline() is None


def test_a_call_adds_up_its_uploads_while_the_backward_of_another_thread_counts():
    class Slow(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            backward.start()
            backward.join(0.1)
            return True

    route = Route()
    backward = threading.Thread(target=route.count, args=({("cuda:1", "cuda:0"): 5},))
    route.count({(Slow("cpu"), "cuda:0"): 3})
    assert route.sent_from("cpu") == 3
    backward.join()
    assert route.traffic.total() == 8


def test_many_threads_share_many_wrappers(thresholds):
    modules = [mlp() for _ in range(2)]
    models, failures = [wrap(module, 3) for module in modules], []

    def work(seat):
        for step in range(15):
            x, at = randn(3 + step % 4, 4), (seat + step) % 2
            own, bare = (
                torch.autograd.grad(net(x).square().sum(), list(net.parameters())) for net in (models[at], modules[at])
            )
            failures.extend(step for a, b in zip(own, bare, strict=True) if not torch.allclose(a, b))

    threads = [threading.Thread(target=work, args=(seat,)) for seat in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert failures == []
    assert gc.get_threshold() == thresholds


def run(script, **variables):
    environment = os.environ | {"DPFAST_TEST_MACHINE": machine.KIND} | variables
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=200, env=environment)
    assert done.returncode == 0, done.stderr
    return done.stdout


EXIT = """
from tests.machine import lanes
import atexit, gc, threading, torch

def state():
    return atexit._ncallbacks(), gc.get_threshold(), threading.active_count(), torch.cuda.is_initialized()

before = state()
import dpfast
assert state() == before
visit = dpfast._torch.visit_autograd_threads
{use}.sum().backward()
dpfast._torch.autograd.visit_autograd_threads = lambda indices: visit(indices) or print(indices)
"""


@pytest.mark.long
@pytest.mark.cuda
@pytest.mark.parametrize(
    "use",
    [
        "dpfast.FastDataParallel(torch.nn.Linear(2, 2).to(lanes(1)[0]), lanes(2))(torch.ones(2, 2))",
        "dpfast.scatter(torch.ones(2, requires_grad=True), lanes(2))[1]",
    ],
    ids=["wrapper", "scatter"],
)
def test_the_import_changes_nothing_and_the_exit_waits_for_autograd(use):
    assert run(EXIT.format(use=use)) == f"{sorted({device.index for device in machine.lanes(2)})}\n"


DOCTOR = """
import tests.machine
from dpfast.checking.doctor import examine
print(*(line for line, _ in examine()), sep="\\n")
"""


@free_threaded
@pytest.mark.parametrize(("setting", "answer"), [("", "the GIL is off"), ("1", "the GIL is on, because PYTHON_GIL=1")])
def test_the_gil_stays_off_and_the_doctor_says_so(setting, answer):
    assert f"free-threaded Python: {answer}" in run(DOCTOR, PYTHON_GIL=setting)
