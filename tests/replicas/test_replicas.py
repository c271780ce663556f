"""Modules that a plain copy of their attributes does not serve."""

import copy
import functools
import gc
import types

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import dpfast
from tests.machine import lanes
from tests.oracle import EXACT, HOME, Function, assert_same_step, linear, mlp, pair, randn, why_once, wrap

TORCHSCRIPT = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")


def twins(make, count=4, **options):
    """For modules that `deepcopy` would leave pointing at the original."""
    module, bare = make(), make()
    bare.load_state_dict(module.state_dict())
    return wrap(module, count, **options), bare


def test_a_replica_lists_its_own_weights():
    def forward(self, x):
        assert next(self.parameters()).device == x.device
        return self.net(x) + sum(parameter.square().sum() for parameter in self.parameters())

    assert_same_step(*pair(Function(forward, net=mlp())), randn(7, 4))


class Stored(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.net = linear()
        self.step = {
            "method": self.fast_step,
            "partial": functools.partial(self.fast_step, gain=2),
            "partial of self": functools.partial(Stored.fast_step, self),
            "child's method": self.net.forward,
            "closure": lambda x: self.net(x),
            "default": lambda x, net=self.net: net(x),
            "table": {"steps": [self.fast_step]},
            "list of children": [self.net],
        }[how]

    def fast_step(self, x, gain=1):
        return self.net(x) * gain

    def forward(self, x):
        step = self.step["steps"] if isinstance(self.step, dict) else self.step
        return step[0](x) if isinstance(step, list) else step(x)


@pytest.mark.parametrize(
    "how", ["method", "partial", "partial of self", "child's method", "closure", "default", "table", "list of children"]
)
def test_stored_callables_use_the_lanes_weights(how):
    assert_same_step(*twins(lambda: Stored(how)), randn(7, 4))


@pytest.mark.cuda
def test_stored_methods_hold_no_memory_without_the_collector():
    model, sizes = wrap(Stored("method")), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    gc.collect()
    gc.disable()
    try:
        for _ in range(8):
            model(randn(8, 4)).sum().backward()
            optimizer.step()
            sizes.append(torch.cuda.memory_allocated(lanes(2)[1]))
    finally:
        gc.enable()
    assert sizes[-1] <= sizes[2]


def test_plain_tensor_and_device_attributes_follow_the_lane():
    def forward(self, x):
        return self.net(x) * self.scale + self.shifts[1] + self.named["a"][0] + torch.ones(4, device=self.device)

    module = Function(forward, net=linear(), scale=randn(4).requires_grad_(), shifts=[None, randn(4)], device=HOME)
    module.named = {"a": (randn(4),)}
    model, bare = pair(module)
    for _ in range(2):
        assert_same_step(model, bare, randn(7, 4))
        assert_close(module.scale.grad, bare.scale.grad, **EXACT)
        for net in (module, bare):
            net.shifts[1].data.add_(1)
            net.named["a"] = (torch.ones(1).to(net.scale),)


def test_an_attribute_whose_graph_is_gone_does_no_harm():
    model, bare = pair(Function(lambda self, x: self.net(x), net=linear()))
    for net in (model.module, bare):
        net.last = net(randn(2, 4)).tanh()
        net.last.sum().backward()
    assert_same_step(model, bare, randn(7, 4))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "norm",
    [
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        nn.utils.parametrizations.weight_norm,
        nn.utils.parametrizations.spectral_norm,
    ],
)
def test_reparametrised_layers(norm):
    model, bare = twins(lambda: nn.Sequential(norm(linear())))
    for _ in range(3):
        assert_same_step(model, bare, randn(7, 4))


def test_a_closure_hands_back_what_it_assigns():
    module = Function(lambda self, x: self.net(x), net=linear(), latest=None)
    module.net.register_forward_hook(lambda _, __, y: setattr(module, "latest", len(y)))
    wrap(module)(randn(7, 4))
    assert module.latest == 7
    wrap(module, legacy=True)(randn(7, 4))
    assert module.latest == 1  # the last lane's


@pytest.mark.parametrize(("legacy", "lengths"), [(False, [8] * 2), (True, [2] * 8)])
def test_appends_to_a_shared_list_all_arrive(legacy, lengths):
    module = Function(lambda self, x: self.log.append(x) or x, log=[randn(1)])
    model = wrap(module, legacy=legacy)
    for _ in range(2):
        model(randn(8))
    assert [len(entry) for entry in module.log[1:]] == lengths


class Extractor(nn.Module):
    """Hooks hand an activation to a later step, each in one of the usual ways."""

    def __init__(self, how):
        super().__init__()
        self.net, self.how = mlp(), how
        self.helper, self.features, self.latest = types.SimpleNamespace(), {}, None
        features = self.features
        self.net[0].register_forward_hook(
            {
                "helper": lambda _, __, y: setattr(self.helper, "y", y),
                "dict": lambda _, __, y: self.features.update(y=y),
                "captured dict": lambda _, __, y: features.update(y=y),
                "attribute": lambda _, __, y: setattr(self, "latest", y),
                "method": self.keep,
            }[how]
        )

    def keep(self, _, __, y):
        self.latest = y

    def forward(self, x):
        output = self.net(x)
        if "dict" in self.how:
            return output + self.features["y"], self.features
        return output + (self.helper.y if self.how == "helper" else self.latest)


@pytest.mark.parametrize("how", ["helper", "dict", "captured dict", "attribute", "method"])
def test_an_activation_stored_by_a_hook_reaches_its_own_lane(how):
    model, bare = twins(lambda: Extractor(how))
    for _ in range(2):
        model.module(randn(8, 4))  # leaves an old activation on the first device
        for _ in range(2):
            assert_same_step(model, bare, randn(8, 4))


@pytest.mark.virtual
@pytest.mark.parametrize(
    "hidden", [lambda net: types.SimpleNamespace(net=net), lambda net: types.SimpleNamespace(net=linear())]
)
def test_what_no_binding_reaches_runs_once_or_is_named(hidden):
    module = Function(lambda self, x: self.helper.net(x), net=linear())
    module.helper = hidden(module.net)
    model, x = wrap(module), randn(8, 4)
    assert_close(model(x), module(x), **EXACT)
    assert why_once(model)
    with pytest.raises(RuntimeError, match=r"(?s)same device.*lane 1.*such as helper"):
        wrap(module, legacy=True)(x)


def test_hooks_learn_their_lane_and_rows():
    model, bare = pair(mlp(), 3)
    activations, gradients = torch.zeros(7, 4).double(), torch.zeros(7, 4).double()
    seen = []

    def keep(store, tensor):
        lane = dpfast.current_lane()
        seen.append((lane.index, lane.device))
        store[lane.rows] += tensor.detach().cpu()

    model.module[1].register_forward_hook(lambda _, __, output: keep(activations, output))
    model.module[1].register_full_backward_hook(lambda _, __, grads: keep(gradients, grads[0]))
    x = randn(7, 4)
    model(x).square().sum().backward()
    hidden = bare[:2](x)
    assert_close(activations, hidden.cpu())
    assert_close(gradients, torch.autograd.grad(bare[2](hidden).square().sum(), hidden)[0].cpu())
    assert sorted(seen, key=lambda entry: entry[0]) == [entry for entry in enumerate(lanes(3)) for _ in range(2)]
    assert dpfast.current_lane() is None


def test_a_backward_hook_sees_all_rows_once():
    model, bare = pair(mlp(), 3)
    x, seen = randn(7, 4), []
    for net in (model.module, bare):
        net[1].register_full_backward_hook(lambda _, __, grads: seen.append((grads[0], dpfast.current_lane())))
    hooks = dict(model.module[1]._backward_hooks)
    assert_same_step(model, bare, x)
    (got, lane), (wanted, _) = seen
    assert_close(got, wanted, **EXACT)
    assert lane.rows == slice(0, 7)
    assert model.module[1]._backward_hooks == hooks


def test_a_hook_added_in_forward_lasts_as_on_one_device():
    def forward(self, x):
        self.net.register_forward_hook(lambda _, __, output: output + 1)
        return self.net(x)

    model, bare = pair(Function(forward, net=linear()))
    for _ in range(2):
        assert_same_step(model, bare, randn(8, 4))
    model, x = wrap(Function(forward, net=linear()), legacy=True), randn(8, 4)
    for _ in range(2):
        assert_close(model(x), model.module.net(x) + 1)  # in no other lane, and in no later call


class Scaled(nn.Parameter):
    def __new__(cls, data, scale):
        parameter = super().__new__(cls, data)
        parameter.scale = scale
        return parameter

    def effective(self):
        return self * self.scale


def test_a_parameter_subclass_keeps_its_state():
    scale = randn(4)
    assert_same_step(
        *twins(lambda: Function(lambda self, x: x * self.w.effective(), w=Scaled(randn(4), scale))), randn(7, 4)
    )


def test_a_tensor_that_hides_its_data_is_refused_by_name():
    from torch.testing._internal.two_tensor import TwoTensor

    with pytest.raises(TypeError, match="w is a TwoTensor"):
        wrap(Function(None, w=nn.Parameter(TwoTensor(randn(2), randn(2)))))(randn(4))


def test_a_lazy_module_is_refused_until_it_has_run():
    model, x = wrap(nn.Sequential(nn.LazyLinear(2, device=HOME, dtype=torch.float64))), randn(8, 4)
    with pytest.raises(RuntimeError, match=r"0\.weight belongs to a lazy module"):
        model(x)
    assert_close(model.module(x), model(x))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(4, 2, batch_first=True)

    def forward(self, x):
        return self.gru(x)[0]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "kind", [*(pytest.param(kind, marks=TORCHSCRIPT) for kind in ("scripted", "scripted child", "traced", "gru")), "fx"]
)
def test_scripted_and_traced_modules(kind):
    bare = Recurrent().to(HOME, torch.float64) if kind == "gru" else mlp()
    x = randn(5, 7, 4)
    module = copy.deepcopy(bare)
    if kind == "scripted child":
        module[0] = torch.jit.script(module[0])
    elif kind == "fx":
        module = torch.fx.symbolic_trace(module)
    else:
        module = torch.jit.trace(module, x) if kind == "traced" else torch.jit.script(module)
    model = wrap(module)
    for _ in range(3):
        assert_same_step(model, bare, x)


def test_a_sparse_buffer():
    module = Function(lambda self, x: self.net(x) @ self.graph.to_dense(), net=linear())
    module.register_buffer("graph", randn(4, 4).relu().cpu().to_sparse().to(HOME))
    model = wrap(module)
    x = randn(7, 4)
    assert_close(model(x), module(x), **EXACT)


def test_a_classs_own_replication_hook_is_honoured():
    class Marked(nn.Linear):
        gain = 1

        def _replicate_for_data_parallel(self):
            replica = super()._replicate_for_data_parallel()
            replica.gain = 2
            return replica

        def forward(self, x):
            return super().forward(x) * self.gain

    module, x = Marked(4, 4).to(HOME, torch.float64), randn(8, 4)
    assert_close(wrap(module)(x), module(x) * 2)


@pytest.mark.parametrize("base", [nn.Linear, nn.GRU])
@pytest.mark.parametrize("options", [{}, {"legacy": True}, {"micro_batch": 1}])
def test_only_the_users_own_module_is_finalized(base, options):
    freed = []

    class Owner(base):
        def forward(self, x):
            assert type(self) is Owner
            return super().forward(x) if base is nn.Linear else super().forward(x[None])[0][0]

        def __del__(self):
            freed.append(id(self))

    net = Owner(4, 4, device=HOME, dtype=torch.float64)
    model, key = wrap(net, **options), id(net)
    for _ in range(4):
        model(randn(8, 4)).sum().backward()
    assert not why_once(model)
    gc.collect()
    assert not freed
    del model, net
    gc.collect()
    assert freed == [key]


def test_a_module_that_removes_its_hooks_when_it_is_freed():
    class Skipping(nn.Module):
        """As fastai's U-Net does."""

        def __init__(self):
            super().__init__()
            self.down, self.up, self.kept = linear(), linear(), {}
            self.handle = self.down.register_forward_hook(lambda _, x, y, kept=self.kept: kept.update(skip=y))

        def forward(self, x):
            return self.up(self.down(x).tanh()) + self.kept["skip"]

        def __del__(self):
            self.handle.remove()

    model, bare = twins(Skipping)
    for _ in range(3):
        assert_same_step(model, bare, randn(8, 4))
