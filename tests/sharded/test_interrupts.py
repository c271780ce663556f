"""Ctrl-C at any point of an op on the shards leaves the thread, and the tensor, as they were."""

import itertools
import sys

import pytest
import torch

import dpfast
from dpfast import sharded
from dpfast.links import Route
from tests.machine import lanes
from tests.sharded.making import HOME, randn

OPS = {
    "a gather": lambda x, y: x.sum(),
    "a composite": lambda x, y: torch.inner(x, y),
    "a write": lambda x, y: x.add_(y),
    "a join": lambda x, y: x.full(),
    "a copy to the host": lambda x, y: x.cpu(),
    "the user's function": lambda x, y: dpfast.map_shards(torch.add, x, y),
}


def interrupted(call, point):
    """Python takes a signal when it enters a function. Returns whether `call` entered so many of ours."""
    entries = itertools.count()

    def trace(frame, *_):
        if frame.f_globals.get("__name__", "").startswith("dpfast") and next(entries) == point:
            raise KeyboardInterrupt

    outer = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(outer)
    return False


def surroundings():
    keys = str(torch._C._dispatch_tls_local_exclude_set())
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch._C._len_torch_dispatch_stack(), keys
    return torch.cuda.current_device(), list(map(torch.cuda.current_stream, lanes(3))), modes


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # one in a generator that is closing
@pytest.mark.parametrize("name", OPS)
@pytest.mark.long
def test_ctrl_c(name):
    pieces, y = [randn(2, 3, device=device, grad=False) for device in lanes(3)[1:]], randn(4, 3, grad=False)
    before, x = surroundings(), torch.cat([piece.to(HOME) for piece in pieces])
    for point in itertools.count(0, 3):
        out = sharded.wrap(pieces, 0, HOME, Route(peer_access=False))
        if not interrupted(lambda out=out: OPS[name](out, y), point):
            break
        assert surroundings() == before
        assert any(torch.equal(out, whole) for whole in (x, x + y))
    assert point > 20
