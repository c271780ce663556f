"""Copies that are checked against their originals, and shipments that start from whoever has the bytes."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dpfast.links import Route, issue, streams
from dpfast.links.flat_layout import Tiling, byte_spec
from dpfast.links.verify import CopySet, can_repair, find_stale, repair
from dpfast.weights.broadcast import Held, Shipment, plan_broadcast
from tests import vgpu
from tests.machine import lanes

SIZES = st.lists(st.integers(0, 5000), min_size=1, max_size=5)


def random_bytes(size, device):
    return torch.randint(256, (size,), dtype=torch.uint8).to(device)


@st.composite
def ranges_in(draw, size):
    start = draw(st.integers(0, size))
    return start, draw(st.integers(start, size))


@settings(max_examples=40)
@given(SIZES, st.lists(st.sampled_from(lanes(4)), min_size=1, max_size=3), st.booleans(), st.data())
def test_only_the_ranges_are_compared_and_repaired(backend, sizes, holders, peer_access, data):
    route, originals = Route(peer_access), [random_bytes(size, lanes(1)[0]) for size in sizes]
    ranges = tuple(data.draw(ranges_in(size)) for size in sizes)
    sets, wrong, repaired = [], [], []
    for holder in holders:
        copies, flips = [own.to(holder, copy=True) for own in originals], [data.draw(ranges_in(n)) for n in sizes]
        for own, (start, stop) in zip(copies, flips, strict=True):
            own[start:stop].bitwise_not_()
        sets.append(CopySet(originals, copies, ranges))
        wrong.append(
            [i for i, (a, b) in enumerate(zip(flips, ranges, strict=True)) if max(a[0], b[0]) < min(a[1], b[1])]
        )
        repaired.append([own.to("cpu", copy=True) for own in copies])
        for own, original, (start, stop) in zip(repaired[-1], originals, ranges, strict=True):
            own[start:stop] = original[start:stop]
    assert find_stale(sets, route) == wrong
    if can_repair(sets, route):
        repair(sets, route)
        for original in originals:
            original.zero_()
        torch.testing.assert_close([copy_set.copies for copy_set in sets], repaired, check_device=False)


@pytest.mark.virtual
@settings(max_examples=60)
@given(SIZES.filter(any), st.integers(2, 4), st.booleans(), st.booleans(), st.data())
def test_a_shipment_is_complete_and_no_lane_receives_what_it_holds(backend, sizes, count, is_loose, peer_access, data):
    route, devices, tiling = Route(peer_access), lanes(count), Tiling(list(map(byte_spec, sizes)))
    members = sorted(data.draw(st.sets(st.sampled_from([i for i, size in enumerate(sizes) if size]), min_size=1)))
    held = [Held(m, *data.draw(ranges_in(sizes[m])), data.draw(st.integers(1, count - 1))) for m in members]
    originals = [random_bytes(size, devices[0]) for size in sizes]
    buffers, copies = [originals[member] for member in members], []
    for device in devices[1:]:
        flat = random_bytes(tiling.nbytes, device)
        copies.append([own.clone() if is_loose else own for own in tiling.views(flat)])
        buffers += copies[-1] if is_loose else [flat]
    for member, start, stop, lane in held:
        copies[lane - 1][member][start:stop] = originals[member][start:stop]
    shipment = Shipment(tiling, is_loose, tuple(members), tuple(range(1, count)), tuple(held))
    events = [streams.mark(streams.side(device, "in")) for device in devices]
    schedule = plan_broadcast(route, tuple(devices), (shipment,))
    with vgpu.trace() as trace:
        issue(schedule, buffers, route, events)
    for device, event in zip(devices, events, strict=True):
        streams.wait(streams.of(device), event)
    for lane, own in enumerate(copies, 1):
        assert all(torch.equal(own[member].cpu(), originals[member].cpu()) for member in members)
        lacking = sum(sizes[part.member] - (part.stop - part.start) * (part.lane == lane) for part in held)
        assert lacking <= trace.total("bytes", f">{lane}") <= lacking + 256 * (len(members) - 1) + 16
