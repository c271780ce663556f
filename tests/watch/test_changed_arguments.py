"""What forward reads from an argument's tensor besides its values, what it does to that tensor, and its own graph."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.oracle import EXACT, HOME, grads, randn, why_once, wrap
from tests.watch.trials import build, table

WAYS = {"on replicas": {}, "in micro-batches": {"micro_batch": 1}, "once": {"whole_batch": True}}


def steps(forward, options, make=lambda _: randn(8, 3), mode=torch.enable_grad, calls=4):
    """Assert that outputs, gradients and the caller's tensor are one device's. It says why any call ran once."""
    records = []
    for is_wrapped in (False, True):
        net = build(forward)  # it seeds the generators
        model, record = wrap(net, **options) if is_wrapped else net, []
        for call in range(calls):
            x = make(call)
            with mode():
                y = model(x)
            slope = None
            if y.requires_grad:
                loss = (y * table(*y.shape).to(y)).sum()
                if x.requires_grad:
                    (slope,) = torch.autograd.grad(loss, x, retain_graph=True, allow_unused=True)
                loss.backward()
            grad = x.grad.clone() if x.is_leaf and x.grad is not None else None
            record.append([y, y.requires_grad, x.clone(), x.stride(), x.requires_grad, grad, slope, dict(vars(x))])
        records.append([record, grads(net)])
    assert_close(*records[::-1], **EXACT)
    return why_once(model)


def marked(call):
    x = randn(8, 3)
    if call:
        x.scale, x.notes = 1.0 + call // 2, []
    return x


@pytest.mark.parametrize("way", WAYS)
def test_forward_reads_an_attribute(way):
    def forward(net, x):
        getattr(x, "notes", []).append(1)
        return net.lin(x) * getattr(x, "scale", 0.5)

    assert bool(steps(forward, WAYS[way], marked)) == (way == "once")


def test_an_attribute_with_an_entry_for_each_row():
    def make(call):
        x = randn(8, 3)
        x.weights = randn(8, 1)
        return x

    steps(lambda net, x: net.lin(x) * getattr(x, "weights", 1), {}, make)


def test_an_attribute_of_a_sharded_argument():
    x = wrap(nn.Identity(), outputs="sharded")(randn(8, 3))
    x.scale, model = 3, wrap(build(lambda net, x: x * vars(x)["scale"] * len(vars(x))))
    assert_close(model(x), x * 3)
    assert not why_once(model)


@pytest.mark.parametrize("device", ["cpu", HOME])
def test_the_pieces_of_a_jagged_tensor_keep_their_own_values(device):
    def forward(net, x):
        seen.append(x.values().device == net.lin.weight.device and len(x.offsets()) == x.size(0) + 1)
        return net.lin(x.to_padded_tensor(0.0, (x.size(0), 3, 3)))

    x = torch.nested.nested_tensor([randn(1 + row % 3, 3).to(device) for row in range(8)], layout=torch.jagged)
    bare, model, seen = build(forward), wrap(build(forward)), []
    for net, given in ((bare, x.to(HOME)), (model, x)):
        net(given).square().sum().backward()
    assert_close(grads(model.module), grads(bare), **EXACT)
    assert set(seen) == {True}


def test_forward_sets_and_deletes_attributes():
    def forward(net, x):
        x.total = x.sum(1) * vars(x).pop("scale", 1)
        return net.lin(x)

    assert "changes the Tensor that it is given" in steps(forward, {}, marked)


def force(net, x):
    energy = net.lin(x).tanh()
    return energy[:, :3] + torch.autograd.grad(energy.sum(), x, create_graph=True)[0]


def by_method(net, x):
    return force(net, x.requires_grad_())


def by_assignment(net, x):
    x.requires_grad = True
    return force(net, x)


def after_a_use(net, x):
    before = net.lin(x)[:, :3]
    return before * force(net, x if x.requires_grad else x.requires_grad_())


def for_a_while(net, x):
    y = by_method(net, x)
    return y * net.lin(x.requires_grad_(False))[:, :3]


def twice(net, x):
    return for_a_while(net, x) * by_method(net, x)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("forward", [by_method, by_assignment, after_a_use, for_a_while, twice])
def test_forward_asks_for_an_arguments_gradient(forward, way):
    assert bool(steps(forward, WAYS[way], lambda call: randn(8 + call // 3, 3))) == (way == "once")


@pytest.mark.parametrize("way", ["on replicas", "once"])
def test_the_same_points_in_each_call(way):
    points = []

    def make(call):
        points.extend([] if call else [randn(8, 3)])
        return points[-1]

    assert bool(steps(by_assignment, WAYS[way], make)) == (way == "once")


@pytest.mark.long
def test_a_compiled_forward_asks_for_an_arguments_gradient():
    net, ours, theirs = (
        build(lambda net, x: net.lin(x.requires_grad_()).sin()),
        table(8, 3).to(HOME),
        table(8, 3).to(HOME),
    )
    (model := wrap(torch.compile(net, backend="eager")))(ours).sum().backward()
    net(theirs).sum().backward()
    assert_close(ours.grad, theirs.grad, **EXACT)
    assert not why_once(model)


CHANGES = {
    "unsqueeze_": lambda net, x: net.lin(x.unsqueeze_(1)),
    "t_": lambda net, x: net.lin(x.t_().T),
    "detach_": lambda net, x: net.lin(x.detach_()),
}


@pytest.mark.parametrize("way", ["on replicas", "once"])
@pytest.mark.parametrize("has_graph", [False, True])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_in_place_reaches_the_callers_tensor(name, has_graph, way):
    records, net = [], build(CHANGES[name])
    for model in (net, wrapped := wrap(net, **WAYS[way])):
        source = table(8, 3).to(HOME).requires_grad_(has_graph)
        for _ in range(4):
            y = model(x := source * 2)
            y.square().sum().backward()
        records.append([y, x, x.stride(), x.requires_grad, source.grad])
    assert_close(*records, **EXACT)
    assert bool(wrapped.report().ran_once) == (way == "once")


@pytest.mark.parametrize("device", ["cpu", HOME])
def test_a_write_to_a_square_argument_that_is_transposed_in_place(device):
    net = build(lambda net, x: net.lin(x.t_().mul_(table(8, 1).to(x)).T[:, :3]))
    ours, theirs = table(8, 8).to(device), table(8, 8).to(HOME)
    assert_close(wrap(net)(ours), net(theirs), **EXACT)
    assert_close(ours.to(HOME), theirs if ours.device == theirs.device else theirs.T, **EXACT)


@pytest.mark.parametrize(
    "forward",
    [
        lambda net, x: net.lin(torch.detach_(x)),
        lambda net, x: by_method(net, x.detach_()),
        lambda net, x: net.lin(x.unsqueeze_(1).detach_().requires_grad_()),
    ],
)
def test_changes_that_no_lane_can_pass_on(forward):
    net, source = build(forward), randn(8, 3).requires_grad_()
    ours, theirs = source * 2, source * 2
    for model, x in ((wrap(net), ours), (net, theirs)):
        model(x).sum().backward()
    assert source.grad is None
    assert_close(*([x, x.requires_grad, x.grad] for x in (ours, theirs)), **EXACT)


@pytest.mark.cuda
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("forward", [by_method, by_assignment, *CHANGES.values()])
def test_a_batch_on_the_cpu_stays_as_it_is(forward, way):
    bare, model = build(forward), wrap(build(forward), **WAYS[way])
    for _ in range(4):
        x = table(8, 3)
        outputs = [bare(x.to(HOME)), model(x)]
        sum(own.square().sum() for own in outputs).backward()
        assert_close([outputs[1], grads(model.module), x], [outputs[0], grads(bare), table(8, 3)], **EXACT)
        assert not x.requires_grad
    assert bool(model.report().ran_once) == (way == "once")


def test_a_try_that_is_undone_changes_no_argument():
    def forward(net, x):
        was_on = x.requires_grad
        return net.lin(x.requires_grad_() - x.mean(0)) * (1 + was_on)

    assert steps(forward, {})


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("inner", [by_method, lambda net, x: net.lin(x)[:, :3]])
@pytest.mark.parametrize("has_grad", [False, True])
def test_a_graph_that_forward_makes_under_no_grad(inner, has_grad, way):
    def forward(net, x):
        constant = net.lin(x)[:, :3]
        with torch.enable_grad():
            return inner(net, x) * constant

    reasons = steps(forward, WAYS[way], lambda _: randn(8, 3).requires_grad_(has_grad), torch.no_grad)
    assert bool(reasons) == (way == "once")
