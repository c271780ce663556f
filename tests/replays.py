"""What the tests of `graphs=True` share."""

import contextlib
import copy
import pkgutil
import warnings

import pytest
import torch
from torch.testing import assert_close

from dpfast import DpfastWarning, current_lane
from dpfast.pystate import trace
from tests import machine, vgpu
from tests.oracle import Function, wrap

EAGER_CALLS = 2  # before the first replay
# These stand for kernels that are written in C++ on a GPU, and so run no Python there.
trace.ASIDES.update(f"tests.vgpu.ops.{module.name}" for module in pkgutil.iter_modules([f"{vgpu.__path__[0]}/ops"]))


def strict(*rules):
    if machine.KIND == "virtual":
        vgpu.enforce(*rules)


class OnReplicas(Function):
    """It asks for its lane, and so keeps replicas where the watch would have it run once."""

    def forward(self, *args):
        current_lane()
        return self.function(self, *args)


def replays(model):
    return model.report().replayed


@contextlib.contextmanager
def one_warning(text):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    ours = [str(w.message) for w in caught if w.category is DpfastWarning and "graphs=True" in str(w.message)]
    assert len(ours) == 1, ours
    assert text in ours[0], ours


def assert_trains_alike(module, loss_of, steps=4, lanes=2, **tolerances):
    """With graphs, every step from the third is replayed, and ends at the eager wrapper's weights."""
    states = []
    for graphs in (True, False):
        model = wrap(copy.deepcopy(module), lanes, graphs=graphs)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        torch.manual_seed(1)
        for step in range(steps):
            optimizer.zero_grad()
            loss_of(model, step).backward()
            optimizer.step()
        assert replays(model) == (steps - EAGER_CALLS) * graphs, model.report()
        states.append(model.module.state_dict())
    assert_close(*states, **tolerances)
    with pytest.raises(AssertionError):
        assert_close(states[0], module.state_dict(), **tolerances)
