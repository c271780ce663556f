"""Python objects that the lanes share: closures' keys, containers, aliases, and what a kept loss holds."""

import collections
import functools
import gc

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import dpfast
from dpfast.replicas.bindings import Binder
from tests.machine import lanes
from tests.oracle import EXACT, HOME, Function, assert_same_step, grads, linear, loss_of, mlp, randn, wrap
from tests.replicas.test_replicas import twins


def record(seen, layer, _, __, output):
    seen[layer].append(output)


def hooks_keyed_by_module(net, seen):
    layer = net[0]

    def counting(_, __, output):
        seen[layer] += [output]

    return {
        "subscript": lambda _, __, y: seen[layer].append(y),
        "augmented": counting,
        "setdefault": lambda _, __, y: seen.setdefault(layer, []).append(y),
        "membership": lambda _, __, y: seen[layer].append(y) if layer in net else None,
        "default": lambda _, __, y, own=layer: seen[own].append(y),
        "partial": functools.partial(record, seen, layer),
        "path": lambda _, __, y: seen[net[0]].append(y),
        "with a constant of it": lambda _, __, y: seen[layer].append(y * layer.out_features / 4),
        "with its weight": lambda _, __, y: seen[layer].append(y + 0 * layer.bias),
        "with a path to its weight": lambda _, __, y: seen[net[0]].append(y + 0 * net[0].bias),
        "through a helper": lambda m, x, y: record(seen, layer, m, x, y),
    }


@pytest.mark.parametrize("how", hooks_keyed_by_module([None], None))
def test_a_hook_files_its_results_under_the_users_module(how):
    net, seen, x = mlp(), collections.defaultdict(list), randn(7, 4)
    expected = net[0](x)
    net[0].register_forward_hook(hooks_keyed_by_module(net, seen)[how])
    wrap(net)(x)
    (key,) = seen
    assert key is net[0]
    assert_close(seen[key], [expected], **EXACT)


def test_ids_and_weights_as_keys_and_comparisons_with_the_hooks_module():
    net, seen = mlp(), collections.Counter()
    layer, weight = net[0], net[0].weight

    def count(*_):
        seen[id(layer)] += 1
        seen[weight] += 1

    layer.register_forward_hook(count)
    layer.register_forward_hook(lambda own, _, y: y * 0 if own is layer else None)
    assert_close(wrap(net)(randn(8, 4)), net[2].bias.expand(8, 4))
    assert (seen[id(layer)], seen[weight], len(seen)) == (1, 1, 2)


@pytest.mark.parametrize("key", [lambda net: net, lambda net: net.weight, id, lambda net: id(net.bias)])
def test_a_table_that_is_keyed_by_layers_or_weights_is_found(key):
    module, x = Function(lambda self, x: self.net(x) * self.gains.get(key(self.net), 1), net=linear()), randn(8, 4)
    module.gains = {key(module.net): 3}
    assert_close(wrap(module)(x), module.net(x) * 3, **EXACT)


def applied(layer, x):
    assert isinstance(layer, nn.Sequential)
    return sum(child(x) for child in layer) + layer(x) + layer[0](x) * len(layer)


def test_a_closure_that_passes_a_module_on_computes_with_the_lanes_copy():
    def make():
        net, adapter = mlp(), mlp()
        net[0].register_forward_hook(lambda _, __, y: applied(adapter, y))
        return Function(lambda self, x: self.net(x), net=net, adapter=adapter)

    assert_same_step(*twins(make), randn(7, 4))


def test_a_hook_that_comes_later_is_given_the_users_module():
    net, seen = mlp(), {}
    model = wrap(net)
    for _ in range(3):
        model(randn(8, 4))
    net[2].register_forward_hook(lambda own, _, y: seen.update({own: y}))
    output = model(randn(8, 4))
    assert_close(seen[net[2]], output, **EXACT)


@pytest.mark.parametrize("kind", [list, lambda slots: dict(enumerate(slots))])
@pytest.mark.parametrize("with_a_module", [False, True])
def test_each_lanes_slot_in_a_shared_container_lasts(kind, with_a_module):
    def forward(self, x):
        lane = dpfast.current_lane().index
        self.slots[lane] = x if self.slots[lane] is None else self.slots[lane] + x
        return self.slots[4](self.slots[lane]) if with_a_module else self.net(self.slots[lane])

    net, x = linear(), randn(8, 4)
    model = wrap(Function(forward, net=net, slots=kind([x[:2] * 0, None, None, None, net if with_a_module else None])))
    for step in (1, 2, 3):
        assert_close(model(x), net(x * step))


@pytest.mark.parametrize("balance", ["chunk", [0, 1, 1, 1]])
def test_counts_beside_a_tensor_add_up_over_the_lanes(balance):
    def forward(self, x):
        self.stats["rows"] += len(x)
        self.stats.pop("stale", None)
        return x * self.stats["scale"]

    module, x = Function(forward, stats={"rows": 0, "scale": randn(4), "stale": 1}), randn(7, 4)
    model = wrap(module, balance=balance)
    for _ in range(3):
        assert_close(model(x), x * module.stats["scale"])
    assert (module.stats["rows"], list(module.stats)) == (21, ["rows", "scale"])


def test_a_cache_that_each_lane_refills_keeps_the_first_lanes():
    def forward(self, x):
        if self.grids[0].shape != x.shape[1:]:
            self.grids[0] = torch.ones_like(x[0])
        return x + self.grids[0]

    model = wrap(Function(forward, grids=[randn(1)], net=None))
    for width in (2, 2, 3, 3):
        x = randn(8, width)
        assert_close(model(x), x + 1)


def test_a_list_that_an_idle_first_lane_does_not_pop():
    module = Function(lambda self, x: x + self.queue.pop(0), queue=[randn(()) for _ in range(3)])
    first, *others = module.queue
    x = randn(4)
    assert_close(wrap(module, 2, balance=[0, 1])(x), x + first)
    assert list(map(id, module.queue)) == list(map(id, others))


@pytest.mark.parametrize("balance", ["chunk", [0, 1, 1, 1]])
def test_aliases_stay_aliases(balance):
    def forward(self, x):
        assert self.step is self.same_step
        assert self.table is self.nested[0]
        assert self.scale is self.table["scale"] or x.device == HOME  # where lanes share the user's own table
        self.put(x)
        return self.step(self.table["input"])

    net, scale, x = linear(), randn(4), randn(8, 4)
    table, step = {"scale": scale, "input": randn(8, 4)}, net.forward
    module = Function(forward, put=lambda x: table.update(input=x), net=net, step=step, same_step=step, scale=scale)
    module.table, module.nested = table, [table]
    model = wrap(module, balance=balance)
    assert_close(model(x), net(x))


def test_a_large_container_is_read_once_and_what_it_gains_is_seen(monkeypatch):
    reads, bind = [], Binder.bind
    monkeypatch.setattr(Binder, "bind", lambda *args: reads.append(1) or bind(*args))
    module = Function(lambda self, x: x * self.merges[-1][1] * self.tables["scale"])
    module.merges = [(f"t{i}", i) for i in range(3000)]
    module.tables = {"words": {i: (i, i) for i in range(3000)}, "scale": 1}
    model, x = wrap(module), randn(8)
    model(x)
    reads.clear()
    module.merges.append(("new", 2))
    assert_close(model(x), x * 2)
    assert len(reads) < 20
    module.merges.append(("tensor", randn(1)))
    module.tables["scale"] = randn(1)
    assert_close(model(x), x * module.merges[-1][1] * module.tables["scale"])


class Recomputes(nn.Module):
    """Refers to its own submodule, through which a checkpoint calls it again in backward."""

    def __init__(self, width=4):
        super().__init__()
        self.net, self.head = mlp(width), mlp(width)
        self.steps = (self.net.forward, self.head.forward)

    def step(self, which, x):
        return self.steps[which](x)

    def forward(self, x):
        return [checkpoint(self.step, which, x, use_reentrant=False) for which in (0, 1)]


@pytest.mark.cuda
@pytest.mark.parametrize("options", [{}, {"outputs": "sharded"}, {"micro_batch": 1}])
def test_kept_losses_hold_no_copy_of_the_weights(options):
    model, total, sizes = wrap(Recomputes(64), 2, **options), 0, []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    gc.collect()
    gc.disable()
    try:
        for _ in range(6):
            loss = model(randn(4, 64))[0].mean()
            loss.backward()
            optimizer.step()
            total = total + loss
            sizes.append(torch.cuda.memory_allocated(lanes(2)[1]))
    finally:
        gc.enable()
    assert sizes[-1] - sizes[2] < 64 * 64 * 8


@pytest.mark.parametrize("outputs", ["gathered", "sharded"])
def test_replicas_last_until_each_outputs_last_backward(outputs):
    model, bare = twins(Recomputes, outputs=outputs)
    x = randn(7, 4)
    for net in (model, bare):
        first, second = map(loss_of, net(x))
        first.backward(retain_graph=True), first.backward(), second.backward()
    assert_close(grads(model), grads(bare), **EXACT)


def test_a_replica_that_is_used_after_its_call_says_so():
    kept = []
    module = Function(lambda self, x: kept.append((self, dpfast.current_lane())) or self.step(x), net=linear())
    module.step = module.net.forward
    wrap(module, 2)(randn(4, 4)).sum().backward()
    with pytest.raises(RuntimeError, match="after its call had ended, when its step"):
        kept[0][0](randn(2, 4))
