"""In-place ops: those on values stay on the shards, and those on shapes keep every view's gradient right."""

import functools

import pytest
import torch

from dpfast import sharded
from dpfast.links import Route
from tests.machine import lanes
from tests.sharded.making import HOME, compare, randn, shard, uneven, weighted_sum

WRITES = [
    "x /= 3",
    "x *= y",
    "x += y[0]; x.relu_()",
    "x.mul_(x.clone()).clamp_(-1, 1).sigmoid_()",
    "x[:, 1:] += y[:, 1:]",
    "x[2:7] = y[:5]",
    "x[3] = 0",
    "x[:, 0] = x[:, 2]",
    "x[1:] = x[:-1] * 2",
    "x[y > 0] = -1",
    "x[y[:, 0] > 0] = 2.5",
    "x.masked_fill_(y[0] > 0, 4).T[1].zero_()",
    "view = x[:, ::2]; x.exp_(); x = view",
    "z = y * 1; both = torch.cat([x, z, x]); x.zero_(); z.zero_(); x = both",
]


def running(program):
    def run(x, y=None):
        scope = {"torch": torch, "x": x, "y": y}
        exec(program, scope)
        return scope["x"]

    return run


@pytest.mark.parametrize("program", WRITES)
def test_a_write_stays_on_the_shards(program):
    assert compare(running(program), randn(8, 3), randn(8, 3)) == []


@pytest.mark.parametrize(("shape", "dim"), [((16, 3), 0), ((2, 8, 3), 1)])
def test_a_plain_operand_of_a_write_gets_a_plain_gradient(shape, dim):
    y = randn(16, 3)
    weighted_sum(shard(randn(*shape), uneven(shape[dim]), dim).view(16, 3).add_(y)).backward()
    assert type(y.grad) is torch.Tensor


def test_a_write_spares_what_the_model_saved():
    pieces = [randn(2, 3, device=device) for device in lanes(2)]
    out = sharded.wrap([piece.exp() for piece in pieces], 0, HOME, Route())
    out.mul_(2).sum().backward()
    torch.testing.assert_close([piece.grad for piece in pieces], [2 * piece.exp() for piece in pieces])


def test_a_write_that_fails_on_a_later_shard_changes_nothing():
    out, divisors = shard(torch.full((8,), 6), (4, 4), devices=["cpu"] * 2), torch.tensor([2] * 7 + [0])
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        out.floor_divide_(divisors)
    assert out.tolist() == [6] * 8


def test_many_small_writes_end_in_a_join():
    out = shard(randn(8, 100, grad=False), joins=(joins := []))
    for column in range(100):
        out[:, column] = column
    assert len(joins) == 1
    assert out.tolist() == [list(range(100))] * 8


@pytest.mark.parametrize("program", ["z = x * 1j; z.imag.mul_(2); x = z.abs()", "z = x * 1j; x = z.imag; z += 1j"])
def test_complex_numbers_and_their_parts_share_a_write(program):
    compare(running(program), randn(8, 3))


RESHAPES = ["t_()", "transpose_(0, 1)", "swapaxes_(0, 1)", "unsqueeze_(0)", "unsqueeze_(1).squeeze_()"]
USES = [
    "view = x[1:5]; view.{}; view[0] = 0",
    "view = x[1:5]; view.{}; x = view",
    "view = x[1:5]; x.{}; view[0] = 0",
    "view = x[1:5]; x.{}; x.mul_(2); x = view",
    "x.register_hook(lambda g: g * 2); x.{}; x.register_hook(lambda g: g * 3)",
    "x = getattr(x, 'full', x.clone)(); x.{}; x[0] = 0",
    "x = x.detach()[1:5]; x.{}; x[0] = y[0, 0]",
]


@pytest.mark.parametrize("before", ["", "x.data_ptr(); "], ids=["sharded", "joined"])
@pytest.mark.parametrize("use", USES)
def test_reshaping_in_place(use, before):
    for reshape in RESHAPES:
        compare(running(before + use.format(reshape)), randn(8, 4), randn(8, 4))


def test_squeezing_in_place_needs_no_join_and_may_be_followed_by_detaching():
    out = shard(x := randn(8, 1, 3))
    assert out.squeeze_(1) is out
    assert out.detach_() is out
    assert (out.requires_grad, sharded.placement(out).sizes) == (False, (3, 1, 4))
    assert torch.equal(out, x[:, 0])


def test_reshaping_a_tensor_that_retains_its_gradient():
    out = shard(randn(8, 3))
    out.retain_grad()
    out.t_().sum().backward()
    assert out.grad.tolist() == [[1] * 3] * 8  # as in torch, it keeps the shape that it had
    view = out[1:]
    view.retain_grad()
    with pytest.raises(RuntimeError, match=r"Call retain_grad\(\) afterwards"):
        view.t_()


class Tagged(torch.Tensor):
    """A user's subclass."""


CAST_USES = [
    "x = cast(x); x.{}",
    "view = cast(x); view.{}; view[0] = 0; x = x.sum() * view",
    "view = cast(x); view.{}; x.mul_(y); x = view",
    "view = cast(x); x.{}; x[0] = 0; x = view",
    "view = cast(x)[1:]; view.{}; view[0] = 0; x = x.sum() * view",
    "view = cast(x[1:]); view.{}; view[0] = 0; x = x.sum() * view",
    "x = x.T[1:]; x.register_hook(lambda g: g * 2); x = cast(x); x.{}",
    "view = cast(x)\nwith torch.no_grad(): view.{}\nx = view",
    "x = cast(x.detach()); x.{}; x[0] = y[0]",
]
CASTS = {
    "to a subclass": lambda x: x.as_subclass(Tagged),
    "to Tensor": lambda x: x.as_subclass(torch.Tensor),
    "by the constructor, once joined": lambda x: (x.data_ptr(), torch.Tensor(x))[1],
    "beside a subclass": lambda x: x.view_as(torch.empty(x.shape).as_subclass(Tagged)),
}


@pytest.mark.parametrize("cast", CASTS.values(), ids=CASTS)
@pytest.mark.parametrize("use", CAST_USES)
def test_reshaping_what_was_cast_to_another_class(use, cast):
    def run(x, y, reshape):
        names = {"torch": torch, "cast": cast, "x": x, "y": y}
        exec(use.format(reshape), names)
        return names["x"].clone().as_subclass(torch.Tensor)

    for reshape in RESHAPES:  # on a square, so that a misplaced gradient has the right shape
        compare(functools.partial(run, reshape=reshape), *(randn(8, 8, dtype=torch.float32) for _ in range(2)))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_a_cast_shares_memory_in_each_mode(mode):
    x = randn(8, 4)
    out = shard(x)
    with mode():
        out.as_subclass(Tagged).mul_(2)
    assert torch.equal(out, 2 * x)


def test_a_cast_of_a_complex_tensors_part():
    compare(
        lambda x: (x * 1j).imag.as_subclass(torch.Tensor) + (x * 1j).conj().as_subclass(torch.Tensor).imag * 3,
        randn(8, 4),
    )


@pytest.mark.parametrize("joined", [False, True])
@pytest.mark.parametrize("reshape", RESHAPES)
def test_reshaping_a_leaf_is_refused_while_it_has_a_view(reshape, joined):
    x = randn(8, 8, grad=False)
    leaves = [x.clone().requires_grad_(), shard(x).requires_grad_()]
    if joined:
        leaves[1].data_ptr()
    view = leaves[1][1:5]
    with torch.no_grad(), pytest.raises(RuntimeError, match=r"leaf requiring a gradient.*tensor\.full\(\)"):
        eval(f"leaf.{reshape}", {"leaf": leaves[1]})
    assert torch.equal(leaves[1], x)
    del view
    for leaf in leaves:
        with pytest.raises(RuntimeError, match="a leaf Variable that requires grad"):
            eval(f"leaf.{reshape}", {"leaf": leaf})
        with torch.no_grad():
            eval(f"leaf.{reshape}", {"leaf": leaf})
        weighted_sum(leaf[..., 1:5]).backward()
    torch.testing.assert_close(sharded.plain(leaves[1].grad), leaves[0].grad)


def test_reshaping_a_leaf_that_is_a_view_is_refused():
    leaf = shard(randn(8, 8, grad=False))[1:].requires_grad_()
    with torch.no_grad(), pytest.raises(RuntimeError, match="leaf requiring a gradient"):
        leaf.t_()
    with pytest.raises(RuntimeError, match="a leaf Variable that requires grad"):
        leaf.t_()
    leaf.sum().backward()
    assert leaf.grad.tolist() == [[1] * 8] * 7


class Transposes(torch.autograd.Function):
    """Transposes its input in place."""

    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.t_()

    @staticmethod
    def backward(ctx, grad):
        return grad.t()


def test_a_function_may_reshape_its_input_unless_that_has_a_view():
    compare(Transposes.apply, randn(8, 8))
    out = shard(randn(8, 8))
    view = out[1:5]
    for tensor in (out, view):
        with pytest.raises(RuntimeError, match=r"autograd Function.*tensor\.full\(\)"):
            Transposes.apply(tensor)


@pytest.mark.parametrize("device", [HOME, "cpu"], ids=["home", "cpu"])
@pytest.mark.parametrize("written", ["sharded", "plain"])
def test_a_foreach_write_to_what_was_saved_is_noticed(device, written):
    out, other = shard(randn(8, 3, device=device)), randn(8, 3, device=device) * 1
    target, operand = (out, other) if written == "sharded" else (other, out)
    loss = target.sin().sum()
    torch._foreach_add_([target], [operand])
    assert target._version == 1
    if written == "plain":  # the shards that autograd has saved stay as they were
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
