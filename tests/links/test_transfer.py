import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import dpfast
from dpfast import links
from dpfast.links import streams
from dpfast.links.flat_layout import runs
from dpfast.links.transfer import Split, gather_many, scatter_many
from tests import vgpu
from tests.machine import lanes
from tests.oracle import HOME, assert_same_step, between_gpus, mlp, pair, randn

DTYPES = [torch.bool, torch.uint8, torch.int16, torch.int64, torch.bfloat16, torch.float32, torch.complex128]


@st.composite
def cuts(draw):
    sizes = draw(st.lists(st.integers(0, 4), min_size=1, max_size=4))
    shape = draw(st.lists(st.integers(0, 3), max_size=3))
    dim = draw(st.integers(0, len(shape)))
    shape.insert(dim, sum(sizes))
    order, step = draw(st.permutations(range(len(shape)))), draw(st.integers(1, 2))
    base = (torch.rand([shape[axis] * step for axis in order]) * 100).to(draw(st.sampled_from(DTYPES)))
    base = base.to(draw(st.sampled_from([torch.device("cpu"), *lanes(2)])))
    tensor = base[(slice(None, None, step),) * len(shape)].permute([order.index(axis) for axis in range(len(shape))])
    return tensor, dim - draw(st.sampled_from([0, len(shape)])), sizes


@settings(max_examples=80)
@given(cuts(), st.sampled_from(["cpu", *lanes(3)]))
def test_scatter_is_split_and_gather_is_cat(backend, cut, target):
    tensor, dim, sizes = cut
    pieces = dpfast.scatter(tensor, lanes(len(sizes)), sizes, dim)
    assert [piece.device for piece in pieces] == lanes(len(sizes))
    assert_close(pieces, tensor.split(sizes, dim), check_device=False, rtol=0, atol=0)
    assert_close(dpfast.gather(pieces, target, dim), tensor.to(target), rtol=0, atol=0)


@settings(max_examples=40)
@given(st.lists(cuts(), min_size=2, max_size=5), st.booleans())
def test_many_tensors_travel_together(backend, many, peer_access):
    route = links.Route(peer_access)
    given_cuts = [Split(tensor, dim % tensor.ndim, sizes, lanes(len(sizes))) for tensor, dim, sizes in many]
    joined = gather_many(scatter_many(given_cuts, (), route), [cut.dim for cut in given_cuts], HOME, route)
    assert_close(joined, [cut.tensor for cut in given_cuts], check_device=False, rtol=0, atol=0)


@pytest.mark.parametrize("source", ["cpu", HOME])
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("side", [4, 200])
def test_channels_last_survives(source, dim, side):
    images = torch.randn(5, 6, side, side).to(source, memory_format=torch.channels_last)
    pieces = dpfast.scatter(images, lanes(2), dim=dim)
    joined = dpfast.gather(pieces, source, dim)
    assert all(tensor.is_contiguous(memory_format=torch.channels_last) for tensor in (*pieces, joined))
    assert torch.equal(joined, images)


@pytest.mark.parametrize("source", ["cpu", HOME])
def test_both_are_twice_differentiable(source):
    def through(x):
        pieces = dpfast.scatter(x, lanes(4), [2, 0, 1, 1], dim=1)
        return dpfast.gather([piece ** (i + 2) for i, piece in enumerate(pieces[:3])], lanes(2)[1], dim=1)

    x = torch.randn(2, 4, dtype=torch.float64, device=source, requires_grad=True)
    assert torch.autograd.gradcheck(through, x)
    assert torch.autograd.gradgradcheck(through, x)


def test_runs_fill_up_to_a_limit_that_may_grow():
    sizes = [1, 2, 9, 0, 2, 2, 1]
    assert list(runs(sizes, int, 4)) == [[1, 2], [9], [0, 2, 2], [1]]
    assert list(runs(sizes, int, 1, lambda size: 2 * size)) == [[1], [2], [9], [0, 2, 2, 1]]
    assert list(runs([], int, 4)) == []


def test_conjugates_scalars_and_mixed_dtypes():
    z = torch.randn(4, 2, dtype=torch.complex64, device=HOME).conj()
    assert_close(dpfast.gather(dpfast.scatter(z, lanes(2)), HOME), z)
    mixed = [torch.tensor(1, device=HOME), torch.tensor(2.5, device=lanes(2)[1])]
    assert_close(dpfast.gather(mixed, "cpu"), torch.tensor([1, 2.5]))


def test_pieces_are_independent_of_each_other_and_of_the_source():
    sources = [torch.ones(4), torch.ones(4)]
    first, second = scatter_many([Split(source, 0, [2, 2]) for source in sources], lanes(2), links.Route())
    saving = first[1] * torch.ones_like(first[1], requires_grad=True)
    second[1].zero_()
    first[0].zero_()
    saving.sum().backward()  # a shared version counter would raise here
    assert first[1].tolist() == [1, 1]
    assert sources[0].tolist() == [1] * 4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: dpfast.scatter(x, lanes(2), [1, 2]), "sizes is .* 4 rows"),
        (lambda x: dpfast.scatter(x, lanes(2), [5, -1]), "sizes is"),
        (lambda x: dpfast.scatter(x, lanes(2), [2.0, 2.0]), "sizes must"),
        (lambda x: dpfast.scatter(x, []), "devices is empty"),
        (lambda x: dpfast.scatter(x, [0, 99]), "devices has"),
        (lambda x: dpfast.scatter(x, lanes(2), dim=2), "dim is 2"),
        (lambda x: dpfast.scatter([x], lanes(2)), "tensor must be a tensor"),
        (lambda x: dpfast.scatter(x.to_sparse(), lanes(2)), "tensor is sparse"),
        (lambda x: dpfast.gather([], "cpu"), "at least one"),
        (lambda x: dpfast.gather([x, x.T], "cpu"), r"tensors\[1\] has shape"),
        (lambda x: dpfast.gather([x], "nowhere"), "device has 'nowhere'"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        call(torch.ones(4, 3))


def round_trip_on_own_streams(source):
    """The caller overwrites or frees each tensor as soon as its own stream may."""
    with streams.using([torch.cuda.Stream(device) for device in set(lanes(3))]):
        for value in (1.0, 2.0):
            x = torch.full((6, 70_000), value, device=source, pin_memory=source == "cpu").requires_grad_()
            pieces = dpfast.scatter(x, lanes(3))
            x.data.zero_()
            doubled = [piece * 2 for piece in pieces]
            joined = dpfast.gather(doubled, HOME)
            del pieces
            joined.square().sum().backward()
            assert joined.unique().tolist() == [2 * value]
            assert x.grad.unique().tolist() == [8 * value]
        for device in set(lanes(3)):
            torch.cuda.synchronize(device)


@pytest.mark.cuda
@pytest.mark.parametrize("source", ["cpu", HOME])
def test_copies_are_ordered_with_the_callers_streams(source):
    round_trip_on_own_streams(source)


@pytest.mark.virtual
@pytest.mark.parametrize("removed", ["wait_event", "record_stream"])
def test_the_race_checker_sees_a_missing_wait_or_record_stream(monkeypatch, removed):
    def reuse_an_upload():
        for _ in range(3):
            dpfast.scatter(torch.ones(2, 70_000), lanes(2))[1].sum()

    reuse_an_upload()
    monkeypatch.setattr(torch.cuda.Stream if removed == "wait_event" else torch.Tensor, removed, lambda *_: None)
    with vgpu.trace(expect_races=True) as trace:
        reuse_an_upload()
        torch.cuda.synchronize(0), torch.cuda.synchronize(1)
    assert trace.races


@pytest.mark.virtual
@pytest.mark.parametrize("source", ["cpu", HOME])
@pytest.mark.parametrize("peer_access", [True, False])
def test_small_tensors_take_one_copy_a_lane_and_never_block(source, peer_access):
    route, many = links.Route(peer_access), [Split(torch.randn(8, 3, device=source), 0, [2] * 4) for _ in range(64)]
    for _ in range(2):  # the first round probes the links
        with vgpu.trace() as out:
            pieces = scatter_many(many, lanes(4), route)
        with vgpu.trace() as back:
            gather_many(pieces, [0] * 64, HOME, route)
    hops = 1 if peer_access else 2
    assert out.total("copies") == (4 if source == "cpu" else 3 * hops)
    assert back.total("copies") == 3 * hops
    assert out.total("kernels") + back.total("kernels") <= 20
    assert [trace.total(name) for trace in (out, back) for name in ("host_syncs", "pageable_copies")] == [0] * 4
    assert bool(between_gpus(back)) == peer_access


@pytest.mark.virtual
@pytest.mark.parametrize("state", ["off", "corrupt"])
def test_absent_or_corrupting_peer_access_is_avoided(state, recwarn):
    vgpu.set_peer_access(state)
    links.probe.cache_clear()
    try:
        model, bare = pair(mlp(), 3)
        assert_same_step(model, bare, randn(7, 4))
        with vgpu.trace() as trace:
            assert_same_step(model, bare, randn(7, 4))
        assert between_gpus(trace) == 0
        assert model.report().route == "host"
        assert any("corrupts data" in str(warning.message) for warning in recwarn) == (state == "corrupt")
    finally:
        links.probe.cache_clear()


@pytest.mark.virtual
def test_a_ninth_peer_is_reached_through_the_host(tmp_path):
    script = tmp_path / "ten.py"
    script.write_text(
        "import torch, dpfast\n"
        "x = torch.arange(10.0, device=0)\n"
        "assert torch.equal(dpfast.gather(dpfast.scatter(x, range(10)), 0), x)\n"
        "assert dpfast.links.probe(x.device, torch.device(9)) == 'absent'\n"
    )
    subprocess.run([sys.executable, "-m", "tests.vgpu", "--devices", "10", script], check=True)
