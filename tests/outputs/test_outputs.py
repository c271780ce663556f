import pytest
import torch
from torch import distributions as D
from torch import nn
from torch.testing import assert_close

import dpfast
from tests import vgpu
from tests.machine import lanes
from tests.oracle import EXACT, HOME, Function, assert_same_step, grads, linear, mlp, pair, randn, why_once, wrap

DISTRIBUTIONS = {
    "normal": lambda y: D.Normal(y, 2.0),
    "categorical": lambda y: D.Categorical(logits=y),
    "independent": lambda y: D.Independent(D.Normal(y, y[0].new_ones(4)), 1),
    "multivariate": lambda y: D.MultivariateNormal(y, torch.eye(4).to(y) * 2),
    "beta": lambda y: D.Beta(y.exp(), 1.5),
    "transformed": lambda y: D.TransformedDistribution(D.Normal(y, 1.0), [D.ExpTransform()]),
    "mixture": lambda y: D.MixtureSameFamily(D.Categorical(logits=y), D.Normal(y, 1.0)),
}


@pytest.mark.parametrize("kind", DISTRIBUTIONS)
def test_a_distribution_covers_the_whole_batch(kind):
    model, bare = pair(Function(lambda self, x: DISTRIBUTIONS[kind](self.net(x)), net=linear()))
    x = randn(14, 4)
    got, wanted = model(x), bare(x)
    assert (type(got), got.batch_shape) == (type(wanted), wanted.batch_shape)
    value = wanted.sample()
    assert_close(got.log_prob(value), wanted.log_prob(value), **EXACT)
    got.log_prob(value).sum().backward()
    wanted.log_prob(value).sum().backward()
    assert_close(grads(model), grads(bare), **EXACT)


def test_other_objects_run_once_until_they_are_registered():
    class Box:
        def __init__(self, value):
            self.value = value

    model, x = wrap(Function(lambda _, x: Box(x * 2))), randn(8)
    assert_close(model(x).value, x * 2)
    assert why_once(model)
    torch.utils._pytree.register_pytree_node(Box, lambda box: ([box.value], None), lambda values, _: Box(*values))
    model = wrap(model.module)
    assert_close(model(x).value, x * 2)
    assert not why_once(model)


def test_python_values_are_one_devices_unless_forward_was_written_for_lanes():
    def forward(self, x):
        if self.asks:
            self.asks()
        return {"rows": len(x), "name": "net", "nothing": None, "labels": [str(v) for v in x.tolist()]}

    x = torch.arange(5)
    assert wrap(Function(forward, asks=None), 2)(x) == {"rows": 5, "name": "net", "nothing": None, "labels": [*"01234"]}
    module = Function(forward, asks=dpfast.current_lane)
    assert wrap(module, 2)(x) == {"rows": [3, 2], "name": ["net", "net"], "nothing": None, "labels": list("01234")}
    assert wrap(module, 2, scalars="sum", out_dims={"name": None})(x)["rows"] == 5
    assert wrap(module, 2, out_dims={"name": None})(x)["name"] == "net"


@pytest.mark.parametrize("spell", [lambda x: str(len(x)), lambda x: f"got {x.shape}", lambda x: f"{x.sum():.3f}"])
def test_text_that_is_made_from_the_batch(spell):
    x = randn(8, 2)
    assert wrap(Function(lambda _, x: spell(x)))(x) == spell(x)
    model = wrap(Function(lambda self, x: self.log.append(spell(x)), log=[]))
    model(x)
    assert model.log == [spell(x)]


@pytest.mark.parametrize("options", [{}, {"micro_batch": 3}, {"balance": [1, 5, 0, 2]}])
@pytest.mark.parametrize(("scalars", "reduce"), [("row_mean", torch.mean), ("sum", torch.sum)])
def test_a_models_own_loss_is_exact_for_uneven_shards(scalars, reduce, options):
    module = Function(lambda self, x: reduce(self.net(x).square()), net=mlp())
    assert_same_step(*pair(module, scalars=scalars, **options), randn(13, 4))


def test_scalars_stack_by_default_and_the_bias_is_reported():
    model, x = wrap(Function(lambda _, x: x.mean())), randn(13)
    assert_close(model(x), torch.stack([part.mean() for part in x.chunk(4)]))
    assert any('scalars="row_mean"' in finding for finding in model.report().findings)


@pytest.mark.parametrize("options", [{}, {"micro_batch": 1}])
def test_a_shared_argument_that_is_returned_comes_back_once(options):
    module = Function(lambda self, x, y, t: (self.net(x) + y * t, y, t), net=linear())
    assert_same_step(*pair(module, **options), randn(8, 4), randn(1, 4).requires_grad_(), randn(()))


def test_out_dims_follows_the_outputs_structure():
    module = Function(lambda self, x: {"steps": self.net(x).T, "rest": (x, self.net.bias * 2)}, net=linear())
    assert_same_step(*pair(module, out_dims={"steps": 1, "rest": (0, None)}), randn(7, 4))
    with pytest.raises(ValueError, match=r"out_dims has \(0,\) for output\['rest'\]"):
        wrap(module, out_dims={"steps": 1, "rest": (0,)})(randn(7, 4))


@pytest.mark.parametrize("shape", [(5, 7), (4, 7), (4, 2)])
def test_an_output_is_joined_on_the_axis_that_has_its_rows(shape):
    model, bare = pair(Function(lambda _, x: x.T), 2)
    assert_same_step(model, bare, randn(*shape))
    assert not why_once(model)


def test_with_legacy_a_wrong_output_axis_is_named():
    with pytest.raises(ValueError, match="out_dims=1"):
        wrap(Function(lambda _, x: x.T), 2, legacy=True)(randn(5, 7))


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_padding_fills_every_other_axis(dim):
    def forward(_, x):
        side = dpfast.current_lane().index + 1
        return x.view(-1, 1, 1, 1).expand(-1, side, 3 - side, 2).movedim(0, dim)

    x = randn(3).requires_grad_()
    output = wrap(Function(forward), 2, out_dims=dim, pad_value=-1)(x).movedim(dim, 0)
    expected = torch.full((3, 2, 2, 2), -1.0).to(x)
    expected[:2, :1], expected[2:, :, :1] = x[:2].view(-1, 1, 1, 1), x[2]
    assert_close(output, expected)
    assert torch.autograd.grad(output.sum(), x)[0].tolist() == [4, 4, 4]


@pytest.mark.parametrize("other", [None, (1, 2), {"b": 1}])
def test_lanes_that_return_other_structures_are_refused(other):
    model = wrap(Function(lambda _, x: other if dpfast.current_lane().index else {"a": x}), 2)
    with pytest.raises(ValueError, match="another form in different lanes"):
        model(randn(4))


def test_each_output_has_its_own_backward():
    model, bare = pair(Function(lambda self, x: (self.a(x).tanh(), self.b(x).tanh()), a=linear(), b=linear()))
    x = randn(8, 4)
    for net in (model, bare):
        for output in net(x):
            output.sum().backward()
    assert_close(grads(model), grads(bare), **EXACT)


def test_large_outputs_are_sharded_and_small_ones_are_not():
    model = wrap(Function(lambda _, x: (x, x[:, :2])))
    large, small = model(torch.ones(4, 1 << 18))
    assert (type(large), type(small)) == (dpfast.ShardedTensor, torch.Tensor)
    assert type(wrap(model.module, outputs="gathered")(torch.ones(4, 1 << 18))[0]) is torch.Tensor
    large.cumsum(0)
    assert any("cumsum" in finding and "map_shards" in finding for finding in model.report().findings)


@pytest.mark.virtual
def test_outputs_that_nobody_reads_never_move():
    def forward(self, x):
        logits = self.net(x).repeat(1, 50_000)
        return logits.mean(), logits

    model = wrap(Function(forward, net=linear()), scalars="row_mean")
    for _ in range(2):
        with vgpu.trace() as trace:
            model(randn(8, 4))[0].backward()
    assert trace.total("bytes") < 10_000


def test_a_sharded_output_never_aliases_a_weight():
    model = wrap(
        Function(lambda self, x: self.table[: dpfast.current_lane().size], table=nn.Parameter(randn(2, 3))),
        2,
        outputs="sharded",
    )
    with torch.no_grad():
        expected = model.module.table.repeat(2, 1)
        output = model(randn(4))
        model.module.table.zero_()
        model(randn(4))
    assert_close(output.full(), expected)


@pytest.mark.parametrize("outputs", ["gathered", "sharded"])
@pytest.mark.parametrize("target", [-1, lanes(6)[5]])
def test_output_device(target, outputs):
    model, bare = pair(mlp(), output_device=target, outputs=outputs)
    x = randn(7, 4)
    output = model(x)
    assert output.device == (torch.device("cpu") if target == -1 else target)
    output.square().sum().backward()
    bare(x).square().sum().backward()
    assert_close(output.to(HOME), bare(x), **EXACT)
    assert_close(grads(model), grads(bare), **EXACT)


def test_any_method_runs_across_the_lanes():
    class Net(nn.Linear):
        def count(self, lengths, *, start):
            steps = torch.arange(int(lengths.max()), device=lengths.device)
            return torch.where(steps < lengths[:, None], steps + start, -1)

    model, lengths = wrap(Net(1, 1).to(HOME), in_dims=(None,)), torch.tensor([1, 2, 5, 1, 3], device=HOME)
    assert_close(model.method("count", pad_value=-1)(lengths, start=7), model.count(lengths, start=7))
    assert model.report().rows == [2, 2, 1, 0]
    with pytest.raises(AttributeError, match="no method 'absent'"):
        model.method("absent")
    with pytest.raises(TypeError, match="no option 'graphs'"):
        model.method("count", graphs=True)
