"""An output that another was computed from gets that one's gradient too, as on one device."""

import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from dpfast.once import subtrees
from tests.oracle import EXACT, Function, assert_same_step, grads, linear, loss_of, mlp, pair, randn, why_once, wrap

WAYS = {
    "gathered": {},
    "sharded": {"outputs": "sharded"},
    "once": {"whole_batch": True},
    "once, sharded": {"whole_batch": True, "outputs": "sharded"},
}


def layered(net, x):
    first = net.a(x).tanh()
    second = net.b(first).tanh()
    return first, second, net.c(second) + first


def build(forward=layered):
    return Function(forward, a=linear(), b=linear(), c=linear())


def compare(use, net=None, rows=7, calls=4, **options):
    """`use(outputs, x, module)` runs backward, and returns what it has seen. Later calls have followers."""
    model, bare = pair(net or build(), **options)
    for _ in range(calls):
        x, seen = randn(rows, 4).requires_grad_(), []
        for module in (model, bare):
            module.zero_grad()
            seen.append([use(module(x), x, module), grads(module)])
        assert_close(*seen, **EXACT)
    return why_once(model)


def retained(outputs, x, module):
    for output in outputs:
        output.retain_grad()
    loss_of(outputs).backward()
    return [output.grad for output in outputs]


def hooked(hook):
    def use(outputs, x, module):
        seen = []
        for output in outputs[:-1]:
            output.register_hook(lambda grad: seen.append(grad.clone()))
            output.register_hook(hook)
        loss_of(outputs[-1]).backward()
        return seen

    return use


def twice(outputs, x, module):
    outputs[0].retain_grad()
    loss_of(outputs[2]).backward(retain_graph=True)
    loss_of(outputs[1]).backward()
    return outputs[0].grad


def path_length(outputs, x, module):
    (slope,) = torch.autograd.grad(loss_of(outputs[2]), outputs[0], create_graph=True)
    slope.square().sum().backward()
    return slope


def named_in_backward(outputs, x, module):
    loss_of(outputs[2]).backward(inputs=[outputs[0], *module.parameters()])
    return outputs[0].grad


def batched(outputs, x, module):
    seeds = torch.arange(2.0 * outputs[2].numel()).view(2, *outputs[2].shape).to(x)
    return torch.autograd.grad(outputs[2], outputs[0], seeds, is_grads_batched=True)


def written_afterwards(outputs, x, module):
    outputs[0].retain_grad()
    loss_of(outputs[2].mul_(2)).backward()
    return outputs[0].grad


USES = {
    "nothing": lambda outputs, x, module: loss_of(outputs[2]).backward(),
    "retain_grad": retained,
    "a hook that looks": hooked(lambda grad: None),
    "a hook that clips": hooked(lambda grad: grad.clamp(-0.1, 0.1)),
    "a hook that writes": hooked(lambda grad: grad.mul_(-2)),
    "two passes": twice,
    "grad": lambda outputs, x, module: torch.autograd.grad(loss_of(outputs[2]), outputs[:2]),
    "grad, with all else": lambda outputs, x, module: torch.autograd.grad(
        loss_of(outputs), [x, *outputs, *module.parameters()]
    ),
    "a penalty on grad": path_length,
    "backward's inputs": named_in_backward,
    "batched": batched,
    "a write afterwards": written_afterwards,
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("use", USES)
def test_an_output_gets_the_gradient_of_those_computed_from_it(use, way):
    assert bool(compare(USES[use], rows=8, **WAYS[way])) == way.startswith("once")


@pytest.mark.filterwarnings("ignore:.*idle")
@pytest.mark.parametrize("rows", [1, 3])
def test_with_idle_lanes(rows):
    compare(retained, rows=rows, calls=2)


def without_rows(net, x):
    scaled = net.a.weight.exp()
    return scaled, scaled.sum(0), x @ scaled


def time_major(net, x):
    steps = torch.stack([net.a(x), net.b(x)])
    flat = steps.flatten(0, 1)
    return steps, flat, net.c(flat)


def pooled(net, x):
    total = net.a(x).sum(0)
    return total, 2 * total


def checkpointed(net, x):
    first = net.a(x)
    return first, checkpoint(lambda own: net.b(own).tanh(), first, use_reentrant=False)


def mixing(net, x):
    first = net.a(x)
    mean = first.mean(0).exp()
    second = net.b(first - mean)
    return first, mean, second, second @ second.T


def halves(net, x):
    left, right = net.a(x).chunk(2, 1)
    return x, left, right, left.tanh()


@pytest.mark.parametrize("way", ["gathered", "sharded"])
@pytest.mark.parametrize("forward", [without_rows, time_major, pooled, checkpointed, mixing, halves])
def test_each_kind_of_join(forward, way):
    def use(outputs, x, module):
        return retained([output for output in outputs if output is not x], x, module)

    def doubled(net, x):
        return forward(net, x * 2)

    assert bool(compare(use, build(doubled), **WAYS[way])) == (forward is mixing)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("scalars", ["row_mean", "stack"])
def test_the_logits_of_a_loss(way, scalars):
    def forward(net, x):
        logits = net.a(x)
        loss = logits.square().mean()
        return {"loss": 3 * loss, "part": loss, "logits": logits}

    def use(outputs, x, module):
        outputs["logits"].retain_grad()
        outputs["part"].retain_grad()
        outputs["loss"].mean().backward()
        return outputs["logits"].grad, outputs["part"].grad.sum()

    compare(use, build(forward), rows=8, scalars=scalars, **WAYS[way])


def test_a_hook_outlives_its_output():
    model, bare = pair(build())
    x, seen = randn(8, 4), []
    for module in (model, bare):
        first, _, last = module(x)
        first.register_hook(seen.append)
        del first
        last.sum().backward()
    assert_close(*seen, **EXACT)


@pytest.mark.parametrize("way", WAYS)
def test_a_kept_loss_keeps_no_other_output(way):
    first, second, last = wrap(build(), **WAYS[way])(randn(8, 4))
    loss, alive = last.sum(), [weakref.ref(own) for own in (first, second, last)]
    del first, second, last
    assert [ref() for ref in alive] == [None] * 3
    loss.backward()


@pytest.mark.parametrize("way", WAYS)
def test_unrelated_outputs_keep_their_own_graphs(way):
    left, right = wrap(build(lambda net, x: (net.a(x).tanh(), net.b(x).tanh())), **WAYS[way])(randn(8, 4))
    assert torch.autograd.grad(right.sum(), left, allow_unused=True, retain_graph=True) == (None,)
    left.sum().backward()
    right.sum().backward()


def test_a_failed_pass_leaves_the_next_right():
    def use(outputs, x, module):
        handle = outputs[0].register_hook(lambda grad: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            torch.autograd.grad(loss_of(outputs[2]), x, retain_graph=True)
        handle.remove()
        loss_of(outputs).backward()

    compare(use, calls=2)


def test_backward_hooks_are_never_run_twice():
    net, seen = build(), []
    net.b.register_full_backward_hook(lambda *_: seen.append(None))
    first, _, last = wrap(net)(randn(8, 4))
    torch.autograd.grad(last.sum(), first, retain_graph=True)
    assert len(seen) == 1
    first.retain_grad()
    with pytest.raises(RuntimeError, match="would run the module's backward hooks twice"):
        last.sum().backward()


@pytest.mark.cuda
@pytest.mark.parametrize("calls", [1, 3])
def test_graphs_say_that_they_cannot(calls):
    model, bare = pair(build(), graphs=True)
    for _ in range(calls):
        assert_same_step(model, bare, randn(8, 4))
    assert model.report().replayed == (calls == 3)
    with pytest.raises(RuntimeError, match="without graphs=True"):
        retained(model(randn(8, 4)), None, model)


@pytest.mark.parametrize("options", [{"micro_batch": 1}, {"sync_batchnorm": True}], ids=str)
def test_with_other_runners(options):
    net = build()
    net.b = mlp(norm="sync_batchnorm" in options)
    assert not compare(retained, net, rows=8, calls=2, **options)


def test_passing_an_output_to_another_wrapper_does_not_ask_for_its_gradient():
    def forward(net, x):
        hidden = net.a(x)
        return hidden, net.b(hidden)

    net, x, seen = build(forward), randn(8, 4).requires_grad_(), []
    net.b.register_full_backward_hook(lambda *_: None)
    others = pair(Function(lambda _, y, table: y @ table.T), whole_batch=True, in_dims={"table": None})
    for module, other in zip(pair(net), others, strict=True):
        hidden, y = module(x)
        other(y, table=hidden).sum().backward()
        seen.append(grads(module))
    assert_close(*seen, **EXACT)


def test_inside_a_call_that_runs_once(monkeypatch):
    def forward(net, x):
        outputs = net.inner(x - x.mean(0))
        (slope,) = torch.autograd.grad(loss_of(outputs), outputs[0], create_graph=True)
        return (slope,)

    monkeypatch.setattr(subtrees, "LEAST_WEIGHTS", 2)
    assert compare(retained, Function(forward, inner=build()), rows=8)


@settings(max_examples=20)
@given(
    st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9), st.booleans(), st.booleans()), min_size=2, max_size=6),
    st.sampled_from(list(WAYS)),
    st.integers(1, 4),
)
def test_any_graph_of_outputs(steps, way, count):
    def forward(net, x):
        values = [net.a(x)]
        for left, right, *_ in steps:
            values.append(net.b(values[left % len(values)]).tanh() * values[right % len(values)])
        return values[:0:-1]

    def use(outputs, x, module):
        for output, (*_, is_hooked, _) in zip(outputs, steps, strict=True):
            output.retain_grad()
            if is_hooked:
                output.register_hook(torch.tanh)
        loss_of([outputs[0], *(output for output, step in zip(outputs, steps, strict=True) if step[3])]).backward()
        return [output.grad for output in outputs]

    compare(use, build(forward), calls=2, count=count, **WAYS[way])
