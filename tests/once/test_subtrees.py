"""In a call that runs once, large clean submodules run on replicas, and no result shows it."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import dpfast
from dpfast._torch import calls
from dpfast.once import subtrees
from tests import vgpu
from tests.oracle import EXACT, Function, assert_same_step, between_gpus, grads, loss_of, randn, wrap
from tests.watch.trials import Box, build, compare, offers, rows, table

pytestmark = pytest.mark.cuda


@pytest.fixture
def ran():
    """The number of parameters in each subtree that has run on replicas. Even a single layer is offered."""
    with offers() as found:
        yield found


def centred(h):
    return h - h.mean(0)


def plain(own, h):
    return own.lin(h).tanh()


def child(forward=plain, **attributes):
    """With three parameters, where its `lin` has two."""
    return Function(forward, lin=nn.Linear(5, 5), gain=nn.Parameter(table(5)), **attributes)


def around(net, x):
    return centred(net.child(centred(net.lin(x))))


def twins(forward=around, **state):
    return wrap(build(forward, **state)), build(forward, **state)


def test_only_large_modules_are_offered_and_neighbours_together(ran, monkeypatch):
    monkeypatch.setattr(subtrees, "LEAST_WEIGHTS", 6)
    layers = [*(child() for _ in range(3)), child(lambda own, h: centred(own.lin(h))), child(), child()]
    report = compare(lambda: build(around, child=nn.Sequential(*layers)), rows(8, 3), calls=4)
    assert ran == [9, 6] * 4
    assert (report.joined, sum(report.ran_once.values())) == ([], 4)
    assert report.followed or dpfast.follow.binary.lack()


@pytest.mark.parametrize("options", [{"balance": [3, 1, 2, 1]}, {"balance": [0, 1, 1, 1]}, {"peer_access": False}])
def test_uneven_shards(ran, options):
    sizes = [7, 12, 3, 1, 7]
    compare(lambda: build(around, child=child()), lambda call: (randn(sizes[call], 3),), len(sizes), **options)
    assert (3 in ran) == (options.get("balance", [1])[0] > 0)


def counting(own, h):
    own.steps += 1
    own.log.append("call")
    own.code.mul_(0.9)
    return own.lin(h) + own.code + own.steps


def keeping(own, h, kept=None):
    own.last = h if kept is None else kept
    return own.lin(h)


def clamping(own, h):
    with torch.no_grad():
        own.gain.clamp_(-0.1, 0.1)
    return own.lin(h) * own.gain


def marking(own, h):
    h.is_seen = True
    return own.lin(h)


def differentiating(own, h):
    with torch.enable_grad():
        return own.lin(h)


STATE = {"steps": 0, "log": []}
CLEAN = {
    "a plain one": (plain, lambda net, h: net.child(h)),
    "called twice": (counting, lambda net, h: net.child(centred(net.child(h))) + net.child.code),
    "a weight is used outside too": (
        lambda own, h: own.lin(h),
        lambda net, h: net.child(h @ net.child.lin.weight) + net.child.lin.bias,
    ),
    "a weight is written first": (
        lambda own, h: own.lin(h),
        lambda net, h: [net.child.lin.bias.data.add_(h.detach().std(0)), net.child(h)][1],
    ),
    "other weights are put in": (
        lambda own, h: own.lin(h) * own.gain,
        lambda net, h: torch.func.functional_call(net.child, {"gain": h.sum(0)}, h),
    ),
    "it is frozen first": (lambda own, h: own.lin(h), lambda net, h: net.child.requires_grad_(False)(h)),
    "no gradients": (lambda own, h: own.lin(h), lambda net, h: torch.no_grad()(net.child)(h) * h),
    "tables, statistics and numbers": (
        lambda own, h, mean, *, more: {"a": (own.lin(h) * mean + more["ones"], None), "b": h * more["scale"]},
        lambda net, h: net.child(h, h.mean(0), more={"ones": torch.ones(8, 1).cumsum(0).to(h), "scale": 3}),
    ),
    "folded rows": (lambda own, h: own.lin(h), lambda net, h: net.child(h[:, None].repeat(1, 3, 1).flatten(0, 1))),
    "rows second": (lambda own, h: own.lin(h.T).T, lambda net, h: net.child(h.T)),
    "one output twice": (lambda own, h: [own.lin(h)] * 2, lambda net, h: [(out := net.child(h))[0].relu_(), out[1]]),
    "its output is written": (lambda own, h: own.lin(h), lambda net, h: net.child(h).add_(h).relu_()),
    "a branch on all rows": (lambda own, h: own.lin(h) if (h > 0.9).any() else -h, lambda net, h: net.child(h)),
    "a copy of it": (
        lambda own, h: own.lin(h) + own.steps,
        lambda net, h: [setattr(other := copy.copy(net.child), "steps", 4), other(h) + net.child(h)][1],
    ),
}
INLINE = {
    "it mixes rows": (lambda own, h: centred(own.lin(h)), lambda net, h: net.child(h)),
    "it has a loss": (lambda own, h: (own.lin(h), h.sum(0)), lambda net, h: net.child(h)),
    "it reads the size": (lambda own, h: own.lin(h) / len(h), lambda net, h: net.child(h)),
    "it returns the size": (lambda own, h: (own.lin(h), len(h)), lambda net, h: net.child(h)),
    "it is given the size": (lambda own, h, n: h.repeat(1, 4).view(n, -1), lambda net, h: net.child(h, 8)),
    "it writes its argument": (lambda own, h: own.lin(h.relu_()), lambda net, h: net.child(h) + h),
    "it reshapes its argument": (lambda own, h: own.lin(h.unsqueeze_(1)), lambda net, h: net.child(h) + h),
    "it marks its argument": (marking, lambda net, h: net.child(h) * h.is_seen),
    "it returns a view": (lambda own, h: h[:, 1:], lambda net, h: [net.child(h).mul_(2), h][1]),
    "its outputs overlap": (
        lambda own, h: (out := own.lin(h), out[:, 1:]),
        lambda net, h: [(out := net.child(h))[1].mul_(2), out[0]],
    ),
    "it returns a distribution": (
        lambda own, h: torch.distributions.Normal(own.lin(h), h.exp(), validate_args=False),
        lambda net, h: net.child(h).entropy(),
    ),
    "it marks its output": (
        lambda own, h: [setattr(out := own.lin(h), "scale", 2), out][1],
        lambda net, h: (out := net.child(h)) * out.scale,
    ),
    "its output has the rows in blocks": (
        lambda own, h: own.lin(h).repeat(2, 1),
        lambda net, h: net.child(h),
    ),
    "it is given a weight": (lambda own, h, bias: own.lin(h) + bias, lambda net, h: net.child(h, net.lin.bias)),
    "it keeps rows": (keeping, lambda net, h: net.child(h)),
    "it keeps an argument": (keeping, lambda net, h: [net.child(h, mean := h.detach().mean(0)), mean.add_(1)][0]),
    "it reads what no op has written": (
        lambda own, h: torch.where(h.isfinite(), h, torch.empty_like(h)),
        lambda net, h: net.child(h),
    ),
    "its BatchNorm has the rows last": (
        lambda own, h: F.batch_norm(h.T[None], None, None, training=True),
        lambda net, h: net.child(h),
    ),
    "it writes a weight": (clamping, lambda net, h: net.child(h)),
    "it picks rows": (lambda own, h: h.masked_scatter(h > 0, h[h > 0].sin()), lambda net, h: net.child(h)),
    "it asks for its lane": (
        lambda own, h: own.lin(h) + getattr(dpfast.current_lane(), "index", 0),
        lambda net, h: net.child(h),
    ),
    "it reads rows from its state": (
        lambda own, h: own.lin(h) + own.box.rows.sum(0).to(h.device),
        lambda net, h: [setattr(net.child.box, "rows", h), net.child(h)][1],
    ),
    "it turns gradients on": (differentiating, lambda net, h: torch.no_grad()(net.child)(h)),
    "it has a checkpoint": (lambda own, h: checkpoint(own.lin, h, use_reentrant=False), lambda net, h: net.child(h)),
    "it is in a checkpoint": (plain, lambda net, h: checkpoint(net.child, h, use_reentrant=False)),
    "it is in a reentrant one": (plain, lambda net, h: checkpoint(net.child, h, use_reentrant=True)),
}


@pytest.mark.parametrize("case", [*CLEAN, *INLINE])
def test_a_child_gives_one_devices_result(ran, case):
    forward, call = (CLEAN | INLINE)[case]

    def make():
        own = child(forward, box=Box(), **copy.deepcopy(STATE))
        own.register_buffer("code", table(5))
        return build(lambda net, x: call(net, centred(net.lin(x))), child=own)

    compare(make, rows(8, 3), calls=4)
    assert ran.count(3) >= 4 if case in CLEAN else 3 not in ran


def test_a_child_with_a_sparse_tensor_stays_inline(ran):
    def forward(net, x):
        h = centred(net.lin(x))
        return net.child(h) + net.child.pattern.to_dense()[0]

    def make():
        own = child()
        own.register_buffer("pattern", torch.eye(5).to_sparse())
        return build(forward, child=own)

    model, bare = wrap(make()), make()
    for _ in range(2):
        assert_same_step(model, bare, randn(8, 3))
    assert 3 not in ran


def test_a_child_that_starts_to_mix_rows_goes_back_inline(ran):
    def forward(own, h):
        own.steps += 1
        return own.lin(h).flip(0) if own.steps > 3 else own.lin(h)

    compare(lambda: build(around, child=child(forward, steps=0)), rows(8, 3), calls=5)
    assert ran == [2, 3] * 3 + [2, 2] * 2


def test_a_class_with_a_call_of_its_own_runs_that_once(ran):
    class Doubling(nn.Linear):
        def __call__(self, h):
            return 2 * super().__call__(h)

    compare(lambda: build(around, child=Doubling(5, 5)), rows(8, 3))
    assert ran == [2] * 4


@pytest.mark.parametrize("name", ["child", "child.lin"])
def test_a_hook_and_a_print_see_the_whole_batch_once(ran, capsys, name):
    shapes, net = [], build(around, child=child(), talker=child(lambda own, h: print(len(h)) or own.lin(h)))
    net.get_submodule(name).register_forward_hook(lambda _, args, output: shapes.append(output.shape[0]))
    net.function = lambda net, x: net.talker(around(net, x))
    model = wrap(net)
    for x in randn(2, 8, 3):
        model(x)
    assert (shapes, capsys.readouterr().out.split()) == ([8, 8], ["8", "8"])


def normalised(own, h):
    """`own.shards` is the number of pieces that get their own statistics. The first one's are kept."""
    if not (own.shards and own.training):
        return own.norm(own.lin(h))
    first, *others = own.lin(h).chunk(own.shards)
    others = (F.batch_norm(x, None, None, own.norm.weight, own.norm.bias, True) for x in others)
    return torch.cat([own.norm(first), *others])


@pytest.mark.parametrize(
    ("options", "size", "shards"),
    [({}, 16, 4), ({}, 4, 0), ({"sync_batchnorm": True}, 16, 0)]
    + [({"whole_batch": name}, 16, 0) for name in (True, "child", "child.norm")],
)
def test_batchnorm_sees_the_rows_that_it_sees_inline(ran, options, size, shards):
    def forward(net, x):
        h = net.child.train()(centred(net.lin(x)))
        return net.child(h) + net.child.eval()(h)

    model, bare = (build(forward, child=child(normalised, norm=nn.BatchNorm1d(5), shards=own)) for own in (0, shards))
    model = wrap(model, **options)
    for x in randn(3, size, 3):
        assert_same_step(model, bare, x)
        assert_close(model.module.state_dict(), bare.state_dict(), **EXACT)
    assert ran.count(5) == 9 if shards else ran.count(5) <= 3


def test_a_seed_gives_the_same_dropout_in_the_first_call_and_in_later_ones(ran):
    model = wrap(build(around, child=child(lambda own, h: F.dropout(own.lin(h).repeat(1, 16) * 0 + 1))))
    x, masks = randn(8, 3), []
    for _ in range(4):
        torch.manual_seed(0)
        masks.append(model(x))
    assert all(torch.equal(mask, masks[0]) for mask in masks)
    assert len(torch.cat([masks[0], model(x)]).unique(dim=0)) == 16
    assert ran.count(3) == 5


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_with_no_gradients(ran, mode):
    model, bare = twins(child=child())
    for x in randn(4, 8, 3):
        with mode():
            assert_close(model(x), bare(x), **EXACT)
    assert ran.count(3) == 4


def test_autocast_around_a_child(ran):
    def forward(net, x):
        with torch.autocast("cuda", torch.bfloat16):
            return around(net, x).float()

    model, bare = (own.float() for own in twins(forward, child=child()))
    for x in randn(3, 8, 3).float():
        outputs = [own(x) for own in (model, bare)]
        loss_of(outputs).backward()
        assert_close(*outputs, rtol=0, atol=4 * torch.finfo(torch.bfloat16).eps)
    assert_close(grads(model), grads(bare), rtol=0, atol=16 * torch.finfo(torch.bfloat16).eps)
    assert ran.count(3) == 3


def test_double_backward_and_two_calls_before_one(ran):
    results, batches = [], randn(2, 8, 3)
    for model in twins(child=child()):
        inputs = [x.clone().requires_grad_() for x in batches]
        slopes = torch.autograd.grad(loss_of(list(map(model, inputs))), inputs, create_graph=True)
        loss_of(slopes).backward()
        results.append((slopes, [x.grad for x in inputs], grads(model)))
    assert_close(*results, **EXACT)
    assert ran.count(3) == 2


def test_a_gradient_penalty_inside_forward(ran):
    def forward(net, x, call):
        output = around(net, x := x.clone().requires_grad_())
        return torch.autograd.grad(output.sin().sum(), x, create_graph=True)[0] if call % 2 else output

    compare(lambda: build(forward, child=child()), lambda call: (randn(8, 3), call), calls=4)
    assert ran.count(3) == 4


def test_a_hook_in_backward_finds_the_gradients_of_later_layers(ran):
    def forward(net, x):
        h = around(net, x)
        h.register_hook(lambda _: net.found.append(net.head.bias.grad.clone()))
        return net.head(h)

    compare(lambda: build(forward, child=child(), head=nn.Linear(5, 2), found=[]), rows(8, 3))


@pytest.mark.parametrize("write", [lambda own: own.data.mul_(0.5), lambda own: setattr(own, "data", own.data / 2)])
def test_backward_sees_a_later_write_to_a_weight_as_on_one_device(ran, write):
    def forward(net, x):
        h = around(net, x)
        write(net.child.gain)
        write(net.child.lin.weight)
        return h

    compare(lambda: build(forward, child=child(lambda own, h: own.lin(h * own.gain))), rows(8, 3), calls=4)
    assert ran.count(3) == 4


@pytest.mark.parametrize("target", [0, 1], ids=["input", "output"])
def test_a_write_to_what_a_child_has_saved_is_refused_as_on_one_device(ran, target):
    def forward(net, x):
        tensors = (h := centred(net.lin(x))), net.child(h)
        tensors[target][:, 1:].mul_(2)
        return tensors[1]

    for model in twins(forward, child=child()):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            model(randn(8, 3)).sum().backward()
    assert 3 in ran


def test_a_childs_writes_are_undone_when_the_call_must_start_again(ran):
    def forward(net, x):
        h = around(net, x)
        if type(h) is not torch.Tensor:
            raise TypeError("This needs a plain tensor.")
        return h

    own = child(counting, **STATE)
    own.register_buffer("code", table(5))
    model, bare = twins(forward, child=own)
    assert_same_step(model, bare, randn(8, 3))
    assert_close(model.child.code, bare.child.code, **EXACT)
    assert (model.child.steps, model.child.log) == (1, ["call"])
    assert 3 in ran


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
@pytest.mark.parametrize("at", [0, 3])
def test_an_error_in_a_child_reaches_the_caller_and_the_next_call_is_right(ran, error, at):
    def forward(own, h):
        if own.fails:
            raise error
        return own.lin(h)

    model, bare = twins(child=child(forward, fails=False))
    for x in randn(at, 8, 3):
        assert_same_step(model, bare, x)
    model.child.fails = True
    with pytest.raises(error):
        model(randn(8, 3))
    model.child.fails = False
    assert not any(calls.REPLACEMENT in vars(module) for module in model.modules())
    assert dpfast._torch.torch_modes() == ([], [])
    assert_same_step(model, bare, randn(8, 3))


@pytest.mark.virtual
@pytest.mark.without_rules("cublas")
def test_rows_stay_on_the_lanes_and_no_weight_is_sent_or_kept_twice(monkeypatch):
    figures = []
    for least in (1000, 1):
        monkeypatch.setattr(subtrees, "LEAST_WEIGHTS", least)
        model = wrap(build(around, child=nn.Sequential(nn.Linear(5, 256), nn.Linear(256, 256), nn.Linear(256, 5))))
        optimizer, x = torch.optim.SGD(model.parameters(), 0.01), randn(2048, 3)
        for _ in range(4):
            with vgpu.trace() as trace:
                model(x).sum().backward()
            optimizer.step()
        gc.collect()
        figures.append((between_gpus(trace), torch.cuda.memory_allocated(1)))
        del model, optimizer
    assert all(new <= 1.02 * old for old, new in zip(*figures, strict=True)), figures


@pytest.mark.virtual
@pytest.mark.without_rules("cublas")
def test_a_loss_that_is_kept_holds_no_weights_on_the_lanes(ran):
    def forward(net, x):
        net.mean.lerp_(x.mean(0), 0.5)
        return net.child(x)

    gc.collect()
    before = torch.cuda.memory_allocated(1)
    model = wrap(build(forward, child=nn.Linear(3, 4096), mean=table(3)))
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.01), []
    for x in randn(4, 4, 3):
        losses.append(model(x).sum())
        losses[-1].backward()
        optimizer.step()
    assert torch.cuda.memory_allocated(1) - before < 1.5 * sum(weight.nbytes for weight in model.parameters())
    assert ran == [2] * 4


@pytest.mark.without_rules("cublas")
def test_a_call_leaves_nothing_for_the_collector(ran):
    kept = []

    def forward(net, x):
        h = net.child(centred(net.lin(x)))
        kept.extend(map(weakref.ref, (h, *getattr(h, "parts", ()))))
        return centred(h)

    model = wrap(build(forward, child=child()))
    for x in randn(3, 8, 3):
        model(x).sum().backward()
    gc.disable()
    try:
        sizes = []
        for _ in range(3):
            del kept[:]
            model(randn(8, 3)).sum().backward()
            assert [ref() for ref in kept] == [None] * 5
            sizes.append([torch.cuda.memory_allocated(device) for device in model.device_ids])
        assert sizes[0] == sizes[-1]
    finally:
        gc.enable()


def test_canary_call_replacement():
    layer, x = nn.Linear(1, 1), torch.ones(1)
    layer.register_forward_hook(lambda *_: "hooked")
    vars(layer)[calls.REPLACEMENT] = lambda *args: "replaced"
    assert (layer(x), calls.call_unreplaced(layer, (x,), {}), copy.copy(layer)(x)) == ("replaced", "hooked", "hooked")
