"""A lane waits for a weight where it first needs it. The race checker fails a test in which that comes too late."""

import contextlib

import pytest
import torch
from torch import nn

from dpfast.weights import buckets
from tests import vgpu
from tests.watch.trials import build, compare, offers, rows, table

pytestmark = pytest.mark.virtual


def written(net, h):
    with torch.no_grad():
        net.last.weight.clamp_(-0.2, 0.2)
    return net.last(h)


def on_another_stream(net, h):
    side, main = torch.cuda.Stream(), torch.cuda.current_stream()
    side.wait_stream(main)
    with torch.cuda.stream(side), torch.no_grad():
        net.last.bias.mul_(0.5)
    main.wait_stream(side)
    return h


USES = {
    "as it is": lambda net, h: h * net.last.bias,
    "a view": lambda net, h: h @ net.last.weight.T,
    "a cast": lambda net, h: h.float() * net.last.bias.float(),
    "written": written,
    "written through data": lambda net, h: h + net.last.bias.data.mul_(0.5),
    "written with the rows": lambda net, h: h + net.mean.lerp_(h.detach().mean(0), 0.5),
    "written on another stream": on_another_stream,
    "running statistics": lambda net, h: net.norm(h),
    "in a subtree": lambda net, h: net.last(h),
}


@pytest.mark.parametrize("use", USES)
def test_a_late_weight_is_used_only_once_it_has_arrived(use, monkeypatch):
    def forward(net, x):
        h = net.lin(x)
        return USES[use](net, h - h.mean(0)).detach() * h

    def make():
        return build(forward, norm=nn.BatchNorm1d(5), mean=table(5), last=nn.Linear(5, 5))

    def change(net, call):
        with torch.no_grad():
            for tensor in (*net.parameters(), net.mean):
                tensor.add_(0.01)

    monkeypatch.setattr(buckets, "BUCKET_BYTES", 1)
    with vgpu.trace() as trace, offers() if use == "in a subtree" else contextlib.nullcontext():
        compare(make, rows(8, 3), calls=4, before=change, sync_batchnorm=True)
    assert trace.races == []
