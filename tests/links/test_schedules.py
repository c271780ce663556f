"""Schedules, issued by the extension and run through torch, against plain copies and sums."""

import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dpfast import kernels
from dpfast.links import Route, collectives, issue, streams
from dpfast.links.builder import Builder
from dpfast.links.schedule import Wait
from tests import vgpu
from tests.machine import lanes

CHAINS = st.lists(st.sampled_from(lanes(4)), min_size=2, max_size=5)
CHUNKS = st.sampled_from([256, 1024, 1 << 20])


def plan_broadcast(devices, sizes, in_one_piece, chunk, route):
    """The schedule, its buffers, and for each device the tensors that hold the pieces."""
    builder, buffers, sides, held = Builder(route.is_direct, chunk), [], [], []
    offsets = [sum(size + -size % 16 for size in sizes[:i]) for i in range(len(sizes) + 1)]

    def new(device, nbytes):
        buffers.append(torch.randint(256, (nbytes,), dtype=torch.uint8, device=device))
        return builder.buffer(device, nbytes)

    for device, flat in zip(devices, [False, *in_one_piece], strict=False):
        if flat:
            sides.append([(0, new(device, offsets[-1]))])
            held.append([buffers[-1][at : at + size] for at, size in zip(offsets, sizes, strict=False)])
        else:
            sides.append([(at, new(device, size)) for at, size in zip(offsets, sizes, strict=False)])
            held.append(buffers[-len(sizes) :])
    collectives.broadcast(builder, sides[0], sides[1:])
    builder.give_back(span for side in sides for _, span in side)
    return builder.build(), buffers, held


def plan_sum(terms, out, chunk, route):
    builder = Builder(route.is_direct, chunk)
    buffers = terms if out is terms[-1] else [*terms, out]
    spans = [builder.buffer(buffer.device, buffer.nbytes) for buffer in buffers]
    collectives.reduce(builder, spans[: len(terms)], terms[0].dtype, spans[-1], out.dtype)
    builder.give_back(spans)
    return builder.build(), buffers


@settings(max_examples=40)
@given(
    CHAINS,
    st.lists(st.integers(0, 3000), min_size=1, max_size=5).filter(any),
    st.lists(st.booleans(), min_size=4, max_size=4),
    CHUNKS,
    st.booleans(),
)
def test_a_broadcast_reaches_every_device(backend, devices, sizes, in_one_piece, chunk, peer_access):
    route = Route(peer_access)
    schedule, buffers, (source, *targets) = plan_broadcast(devices, sizes, in_one_piece, chunk, route)
    for _ in range(2):  # the second reuses the rings and events
        expected = [piece.random_(256).clone() for piece in source]
        issue(schedule, buffers, route)
        for piece in source:
            piece.zero_()
    for target in targets:
        torch.testing.assert_close(target, expected, check_device=False, rtol=0, atol=0)


@settings(max_examples=40)
@given(
    CHAINS,
    st.integers(1, 1500),
    st.sampled_from([torch.bfloat16, torch.float16, torch.float32, torch.float64]),
    st.sampled_from(["in place", "apart", "wide"]),
    CHUNKS,
    st.booleans(),
)
def test_a_sum_is_taken_in_order_and_rounded_once(backend, devices, count, dtype, where, chunk, peer_access):
    route, wide = Route(peer_access), torch.promote_types(dtype, torch.float32)
    terms = [torch.randn(count).to(device, dtype) for device in devices]
    before = [term.to("cpu", copy=True) for term in terms]
    apart = torch.empty(count, dtype=wide if where == "wide" else dtype, device=lanes(1)[0])
    out = terms[-1] if where == "in place" else apart
    issue(*plan_sum(terms, out, chunk, route), route)
    assert torch.equal(out.cpu(), sum(term.to(wide) for term in before).to(out.dtype))
    assert all(torch.equal(term.cpu(), old) for term, old in zip(terms, before, strict=True) if term is not out)


@pytest.mark.virtual
@pytest.mark.parametrize("peer_access", [True, False])
@pytest.mark.parametrize("pattern", ["broadcast", "sum"])
def test_every_wait_of_a_schedule_is_needed(backend, pattern, peer_access):
    """Each is taken out in turn, with work before and after on every stream that owns a buffer."""
    route, devices = Route(peer_access), lanes(3)
    if pattern == "sum":
        terms = [torch.ones(384, device=device) for device in devices]
        schedule, buffers = plan_sum(terms, terms[-1], 256, route)
    else:
        schedule, buffers, _ = plan_broadcast(devices, [100, 1000, 300], [True, False], 256, route)
    rings = issue(schedule, buffers, route)

    def touch():
        for buffer in buffers:
            buffer.zero_()
        for (ring, size), memory in zip(schedule.rings, rings, strict=True):
            with streams.using([streams.side(ring.device, "out" if ring.pinned else "in")]):
                memory[:size].copy_(torch.zeros(size, dtype=torch.uint8, device=ring.device), non_blocking=True)

    def races(steps):
        with vgpu.trace(expect_races=True) as trace:
            touch()
            issue(dataclasses.replace(schedule, steps=steps), buffers, route)
            touch()
            for device in devices:
                torch.cuda.synchronize(device)
        return trace.races

    assert not races(schedule.steps)
    waits = [i for i, (_, action) in enumerate(schedule.steps) if isinstance(action, Wait)]
    needless = [i for i in waits if not races(schedule.steps[:i] + schedule.steps[i + 1 :])]
    assert len(waits) > 10
    assert not needless


@pytest.mark.virtual
def test_the_extension_refuses_tables_of_the_wrong_length_and_keeps_the_current_device():
    route, terms = Route(), [torch.ones(8, device=device) for device in lanes(2)]
    schedule, buffers = plan_sum(terms, terms[-1], 256, route)
    with torch.cuda.device(3):
        with pytest.raises(ValueError, match="one entry for each buffer"):
            issue(schedule, buffers[:1], route)
        issue(schedule, buffers, route)
        assert torch.cuda.current_device() == 3
    assert terms[-1].tolist() == [2] * 8


@pytest.mark.virtual
def test_refresh_copies_the_pieces_whose_hashes_differ_and_no_others():
    """More pieces than one launch holds, and empty ones among them."""
    sources = [torch.full((i % 7 * 100,), i, device=0) for i in range(150)]
    targets = [torch.full_like(source, -1, device=1) for source in sources]
    assert Route().is_direct(targets[0].device, sources[0].device)
    hashes = torch.arange(150, device=1)
    torch.cuda.synchronize(0)
    kernels.refresh(targets, sources, hashes, hashes * (hashes % 3 == 0))
    assert all((target == (-1 if i % 3 == 0 else i)).all() for i, target in enumerate(targets))
