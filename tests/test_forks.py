"""A forked child never waits for a thread that only its parent has."""

import contextlib
import gc
import itertools
import os
import signal
import sys
import threading

import pytest
import torch
from torch import nn

import dpfast
from dpfast import forks

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork"),
    pytest.mark.filterwarnings("ignore:.*fork.*"),
]


def fork():
    """A child that hangs is ended by an alarm."""
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(20)
    return child


def exit_code(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def holds_in_child(function):
    if not (child := fork()):
        try:
            os._exit(not function())
        finally:
            os._exit(2)
    return exit_code(child) == 0


@contextlib.contextmanager
def stopped_in_a_thread(function):
    """`function` is given what it must call at the place where it is to stop."""
    arrived, go = threading.Event(), threading.Event()
    thread = threading.Thread(target=function, args=(lambda: (arrived.set(), go.wait()),))
    thread.start()
    try:
        assert arrived.wait(20)
        yield
    finally:
        go.set()
        thread.join()


def test_another_threads_lock_is_free_in_the_child_and_ones_own_is_still_held():
    theirs, own, event = forks.lock(), forks.lock(), forks.event()

    def hold(stop):
        with theirs:
            stop()

    with stopped_in_a_thread(hold), own:
        assert holds_in_child(lambda: theirs.acquire(blocking=False) and own.release() is None and event.wait())
        assert not theirs.acquire(blocking=False)
        assert not event.is_set()


def test_a_child_computes_a_property_that_another_thread_was_computing():
    class Lazy:
        def __init__(self, compute):
            self.compute = compute

        value = forks.cached_property(lambda self: self.compute())

    with stopped_in_a_thread(lambda stop: Lazy(stop).value):
        assert holds_in_child(lambda: Lazy(lambda: 7).value == 7)


def test_nothing_is_kept_of_a_lock_that_is_gone():
    gc.collect()
    before = len(forks._actions)
    locks = [forks.lock() for _ in range(10)]
    assert len(forks._actions) == before + 10
    del locks
    assert len(forks._actions) == before


class Stopping(nn.Linear):
    def forward(self, x, mixes):
        y = super().forward(x)
        y = y - y.mean(0) if mixes else y
        self.stop()
        return y


@pytest.mark.parametrize("mixes", [False, True], ids=["replicas", "once"])
@pytest.mark.parametrize("earlier_calls", [0, 2])
def test_a_child_calls_a_wrapper_that_another_thread_was_calling(mixes, earlier_calls):
    module, x, parent = Stopping(2, 2), torch.randn(4, 2), os.getpid()
    model, module.stop = dpfast.FastDataParallel(module, ["cpu"] * 2), lambda: None
    for _ in range(earlier_calls):
        model(x, mixes)

    def call(stop):
        module.stop = lambda: os.getpid() == parent and stop()
        model(x, mixes)

    with stopped_in_a_thread(call):
        assert holds_in_child(lambda: torch.allclose(model(x, mixes), module(x, mixes)))


class Forking(nn.Module):
    def __init__(self, lane, children):
        super().__init__()
        self.norm, self.lane, self.fork = nn.BatchNorm1d(2), lane, lambda: children.append(fork())

    def forward(self, x):
        if dpfast.current_lane().index == self.lane:
            self.fork()
        return self.norm(x)


@pytest.mark.parametrize("lane", [0, 1])
def test_a_child_of_forward_that_goes_on_with_the_call_does_not_wait_for_the_other_lanes(lane):
    children, parent = [], os.getpid()
    model = dpfast.FastDataParallel(Forking(lane, children), ["cpu"] * 2, sync_batchnorm=True)
    try:
        model(torch.randn(4, 2))
    finally:
        if os.getpid() != parent:
            os._exit(0)
    assert exit_code(*children) == 0


@pytest.mark.parametrize("method", ["set", "wait"])
@pytest.mark.parametrize("point", range(8))
def test_an_event_survives_ctrl_c_at_any_call(method, point):
    def interrupt(*_):
        if next(steps) == point:
            raise KeyboardInterrupt

    event, steps = forks.event(), itertools.count()
    (waiter := threading.Thread(target=event.wait, daemon=True)).start()
    with contextlib.suppress(KeyboardInterrupt):
        try:
            sys.setprofile(interrupt)
            event.set() if method == "set" else event.wait(0.001)
        finally:
            sys.setprofile(None)
    event.set()
    waiter.join(30)
    assert not waiter.is_alive()
