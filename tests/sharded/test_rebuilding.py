"""Code that rebuilds a tensor by its class, by its `__dict__`, by copy or by pickle gets the plain tensor's values."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dpfast.sharded import ShardedTensor, placement
from tests.oracle import Function, wrap
from tests.sharded.making import compare, randn, shard, weighted_sum


class Tagged(Tensor):
    pass


def relabelled(tensor, cls):
    tensor.__class__ = cls
    return tensor


CASTS = {
    "as_subclass": lambda t, cls: t.as_subclass(cls),
    "unbound as_subclass": lambda t, cls: Tensor.as_subclass(t, cls),
    "constructor": lambda t, cls: cls(t),
    "_make_subclass": lambda t, cls: Tensor._make_subclass(cls, t),
    "__class__": relabelled,
}
HANDOVERS = {
    "none": lambda to, source: None,
    "shared": lambda to, source: setattr(to, "__dict__", source.__dict__),
    "copied": lambda to, source: setattr(to, "__dict__", copy.copy(source.__dict__)),
    "deep": lambda to, source: setattr(to, "__dict__", copy.deepcopy(source.__dict__)),
    "updated": lambda to, source: (vars(to).clear(), vars(to).update(vars(source))),
    "by name": lambda to, source: [setattr(to, *item) for item in vars(source).items()],
    "pickled": lambda to, source: vars(to).update(pickle.loads(pickle.dumps(torch._utils._get_obj_state(source)))),
}
RESULTS = [
    lambda out: out.mean(),
    lambda out: out.sum(0),
    lambda out: out.cpu() * 2,
    lambda out: out.sin(),
    lambda out: out[2:].T,
    lambda out: out.roll(1, 0),
]


@pytest.mark.parametrize("cast", CASTS.values(), ids=CASTS)
@pytest.mark.parametrize("hand_over", HANDOVERS.values(), ids=HANDOVERS)
def test_a_result_that_is_cast_back_keeps_its_values_and_gradients(cast, hand_over):
    for make in RESULTS:

        def fn(out, make=make):
            out.note = "kept"
            result = cast(make(out), type(out))
            hand_over(result, out)
            assert vars(result) == ({} if hand_over is HANDOVERS["none"] else {"note": "kept"})
            return torch.cat([result.flatten().to(out.device), out.flatten()])

        compare(fn, randn(8, 3))


@pytest.mark.parametrize("hand_over", list(HANDOVERS.values())[1:], ids=list(HANDOVERS)[1:])
def test_an_output_keeps_its_shards_when_it_is_handed_anothers_attributes(hand_over):
    x = randn(8, 3)
    for source in (randn(2), shard(randn(8, 3))):
        out, source.note = shard(x), "kept"
        hand_over(out, source)
        assert (out.note, vars(out), placement(out).sizes) == ("kept", {"note": "kept"}, (3, 1, 4))
        assert torch.equal(out, x)


def test_attributes_act_as_on_a_plain_tensor():
    out, other = shard(randn(8, 3)), randn(2)
    assert vars(out) == {}
    other.__dict__ = out.__dict__
    out.a, other.b = 1, 2
    assert (other.a, out.b, "b" in dir(out)) == (1, 2, True)
    del out.a
    assert not hasattr(out, "a")
    assert not hasattr(other, "a")
    with pytest.raises(AttributeError):
        del out.a
    out.itself, ref = out, weakref.ref(out)
    del out, other
    gc.collect()
    assert ref() is None


USES = {
    "rule": lambda t, out: F.cross_entropy(t, out.softmax(1)),
    "weight": lambda t, out: F.linear(out, t),
    "operand": lambda t, out: torch.cat([out, t]) * t[0, 0],
    "views": lambda t, out: t[1:].t_().unsqueeze_(0) * 2,
    "write": lambda t, out: (t[2:].mul_(out[2:]), t)[1],
    "written from": lambda t, out: out.add_(t),
    "parameter": lambda t, out: nn.Parameter(t) * out,
    "another class": lambda t, out: t.as_subclass(Tagged) * out,
    "copies": lambda t, out: copy.copy(t) + copy.deepcopy(t.detach()) + pickle.loads(pickle.dumps(t)) + out,
    "reads": lambda t, out: out.new_tensor(t.tolist()) * len(repr(t.detach())) * t[1, 1].item() * out,
    "input": lambda t, out: wrap(Function(lambda _, x: x.sin()))(t) * out,
    "gradient": lambda t, out: torch.autograd.grad(out.sin(), out, t, create_graph=True)[0],
}


@pytest.mark.parametrize("cast", ["as_subclass", "__class__"])
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_plain_tensor_of_this_class_acts_as_itself(cast, use):
    compare(lambda out, y: use(CASTS[cast](y * 1, type(out)), out), randn(8, 3), randn(8, 3))


def test_the_class_builds_what_tensor_would():
    built = ShardedTensor([1.0, 2.0])
    assert (built.tolist(), placement(built), [part.tolist() for part in built.shards]) == ([1, 2], None, [[1, 2]])
    sparse = Tensor._make_subclass(ShardedTensor, torch.eye(2).to_sparse())
    assert torch.equal((sparse * 2).to_dense(), 2 * torch.eye(2))


@pytest.mark.parametrize("cls", [Tensor, Tagged])
@pytest.mark.parametrize("make", [lambda out: out, lambda out: out[2:].T, Tensor.detach], ids=["whole", "view", "leaf"])
def test_an_output_can_be_given_another_class(cls, make):
    def fn(out):
        other = make(out)
        other.note = "kept"
        with torch.no_grad():
            other.__class__ = cls
        assert (type(other), vars(other)) == (cls, {"note": "kept"})
        other.mul_(2)
        return (other.sum() * out).as_subclass(Tensor)

    compare(fn, randn(8, 3))


def test_swapping_with_a_parameter():
    x, parameter = randn(8, 3, grad=False), nn.Parameter(randn(2))
    out, before = shard(x).requires_grad_(), parameter.clone()
    torch.utils.swap_tensors(parameter, out)
    weighted_sum(parameter).backward()
    assert (type(out), parameter.grad.shape) == (nn.Parameter, x.shape)
    assert torch.equal(parameter, x)
    assert torch.equal(out, before)


def test_a_users_operator_is_not_kept_alive():
    def double(x):
        return x * 2

    with torch.library._scoped_library("dpfast_passing", "DEF") as library:
        library.define("double(Tensor x) -> Tensor")
        library.impl("double", double, "CompositeExplicitAutograd")
        x, op = randn(8, 3, grad=False), torch.ops.dpfast_passing.double.default
        assert torch.equal(op(shard(x)), x * 2)
    ref = weakref.ref(op)
    del op, library
    gc.collect()
    assert ref() is None
