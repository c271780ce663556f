"""Generated programs of views, in-place ops and joins give the values and gradients that plain tensors give."""

import contextlib

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dpfast import sharded
from dpfast.sharded import geometry
from tests.machine import lanes
from tests.sharded.making import HOME, randn, shard, weighted_sum


def axis(x, k):
    return k % x.ndim


def window(x, k):
    start = k // 4 % x.shape[axis(x, k)]
    return (slice(None),) * axis(x, k) + (slice(start, None, 1 + k // 16 % 2),)


def ramp(x):
    return torch.linspace(-1, 1, x.numel(), dtype=x.dtype).view(x.shape).to(x.device)


VIEWS = {
    "slice": lambda x, y, k: x[window(x, k)],
    "select": lambda x, y, k: x.select(axis(x, k), k // 4 % x.shape[axis(x, k)]),
    "transpose": lambda x, y, k: x.transpose(axis(x, k), axis(x, k // 4)),
    "unsqueeze": lambda x, y, k: x.unsqueeze(axis(x, k)),
    "squeeze": lambda x, y, k: x.squeeze(),
    "view": lambda x, y, k: x.view(-1, x.shape[-1]),
    "diagonal": lambda x, y, k: x.diagonal(),
    "chunk": lambda x, y, k: x.chunk(2, axis(x, k))[k // 4 % 2],
    "unfold": lambda x, y, k: x.unfold(axis(x, k), 2, 2),
    "reshape": lambda x, y, k: x.flatten(axis(x, k) // 2, axis(x, k)),
    "contiguous": lambda x, y, k: x.contiguous(),
}
PURE = {
    "scale": lambda x, y, k: x * 1.5 - 1,
    "sin": lambda x, y, k: x.sin(),
    "add": lambda x, y, k: x + y,
    "product": lambda x, y, k: x * y,
    "plain operand": lambda x, y, k: ramp(x) * x,
    "where": lambda x, y, k: torch.where(x > 0.1, x, -2 * x),
    "clone": lambda x, y, k: x.clone(),
    "sum": lambda x, y, k: x.sum(axis(x, k), keepdim=k > 15),
    "mean": lambda x, y, k: x - x.mean(axis(x, k), keepdim=True),
    "softmax": lambda x, y, k: x.softmax(axis(x, k)) + 0,
    "cumsum": lambda x, y, k: x.cumsum(axis(x, k)),
    "cat": lambda x, y, k: torch.cat([x, y], axis(x, k)),
    "stack": lambda x, y, k: torch.stack([x, y], axis(x, k)),
    "expand": lambda x, y, k: x.expand(2, *x.shape) * 2,
    "roll": lambda x, y, k: x.roll(1, axis(x, k)),
    "detach": lambda x, y, k: x.detach() + x,
}
WRITES = {
    "mul_": lambda x, y, k: x.mul_(0.5),
    "add_": lambda x, y, k: x.add_(y.clone()),
    "setitem": lambda x, y, k: (x.__setitem__(window(x, k), 0.25), x)[1],
    "copy_": lambda x, y, k: x.copy_(y * 2),
    "masked_fill_": lambda x, y, k: x.masked_fill_(ramp(x) > 0, 2),
    "behind autograd": lambda x, y, k: (x.data.add_(1), x)[1],
    "unsqueeze_": lambda x, y, k: x.unsqueeze_(0),
}
OPS = VIEWS | PURE | WRITES
STEPS = st.lists(
    st.tuples(st.sampled_from(sorted(OPS)), st.integers(0, 7), st.integers(0, 7), st.integers(0, 31)), max_size=9
)


def run(start, steps):
    """Returns every value made, and the steps that torch allowed."""
    values, allowed = [start], []
    for step in steps:
        name, i, j, k = step
        x, y = values[-1 - i % len(values)], values[-1 - j % len(values)]
        # Ops that save their inputs get copies, or a later write would make the plain backward fail.
        saves = name in ("sin", "product")
        with contextlib.suppress(RuntimeError, IndexError, ZeroDivisionError):
            values.append(OPS[name](x.clone() if saves else x, y.clone() if saves else y, k))
            allowed.append(step)
    return values, allowed


@settings(max_examples=300)
@given(
    steps=STEPS,
    sizes=st.lists(st.integers(0, 3), min_size=1, max_size=4).filter(any),
    dim=st.integers(0, 2),
    mode=st.sampled_from([torch.enable_grad] * 3 + [torch.no_grad, torch.inference_mode]),
    shared=st.booleans(),
)
def test_chains_equal_those_on_a_plain_tensor(steps, sizes, dim, mode, shared):
    x = randn(*geometry.resized((2, 3, 4), dim, sum(sizes)))
    devices = [lanes(4)[-1 - i // (1 + shared)] for i in range(len(sizes))]
    with mode():
        expected, steps = run(x.clone(), steps)
        actual, allowed = run(shard(x, sizes, dim, devices=devices), steps)
        assert allowed == steps
        try:
            wanted = torch.autograd.grad(sum(map(weighted_sum, expected)), x) if torch.is_grad_enabled() else None
        except RuntimeError:  # torch refuses to use a chunk whose base was written to
            wanted = None
        if wanted is not None:
            torch.testing.assert_close(torch.autograd.grad(sum(map(weighted_sum, actual)), x), wanted)
        torch.testing.assert_close([sharded.plain(value) for value in actual], expected)


@settings(max_examples=400)
@given(
    sizes=st.lists(st.integers(1, 3), min_size=1, max_size=4),
    dim=st.integers(0, 2),
    order=st.permutations(range(3)),
    axes=st.lists(st.tuples(st.integers(1, 4), st.sampled_from([0, 1, 2, 3, 4, 6, 8, 12, 24])), min_size=1, max_size=3),
    offset=st.integers(0, 30),
)
def test_any_strided_window_is_found_in_the_shards_or_declined(sizes, dim, order, axes, offset):
    base = geometry.dense(geometry.resized((2, 3, 4), dim, sum(sizes)), order)
    view = geometry.StridedView(*zip(*axes, strict=True), offset)
    if offset + sum((size - 1) * stride for size, stride in axes) >= base.numel:
        return
    memory = torch.arange(base.numel)
    shards = [piece.permute(order).flatten().clone() for piece in memory.as_strided(*base).split(sizes, dim)]
    found = geometry.locate(base, geometry.Placement(dim, tuple(sizes), (HOME,) * len(sizes)), view)
    if found is not None:
        parts = [shards[i].as_strided(*layout) for i, layout in found.layouts]
        assert torch.equal(torch.cat(parts, found.placement.dim), memory.as_strided(*view))
