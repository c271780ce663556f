import copy
import gc
import io
import pickle

import pytest
import torch
from torch import nn, optim
from torch.optim.optimizer import register_optimizer_step_post_hook

import dpfast
from dpfast import optimizer as sharding
from dpfast.links import probe
from dpfast.optimizer import ShardedOptimizer
from dpfast.optimizer_state import ShardedState, StateShard
from tests import oracle, vgpu
from tests.machine import lanes

HOME = lanes(1)[0]
MIB = 1 << 20


def parameters(dtype=torch.float64, device=HOME):
    """Tensors that are cut and tensors that stay whole, in every layout."""
    generator = torch.Generator().manual_seed(1)
    shapes = [(37, 50), (8, 6, 3, 3), (1, 700), (40, 20), (5,), (), (0, 3)]
    tensors = [torch.randn(shape, generator=generator, dtype=dtype).to(device) for shape in shapes]
    tensors[1] = tensors[1].contiguous(memory_format=torch.channels_last)
    tensors[3] = tensors[3].t()
    return [nn.Parameter(tensor) for tensor in tensors]


def train(optimizer, steps, after=lambda: None):
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for step in steps:
        optimizer.zero_grad()
        used = [param for i, param in enumerate(params) if (step + i) % 5 or step == 0]  # others keep grad=None
        sum((param * (step + 1)).abs().add(1).sin().sum().cpu() for param in used if param.requires_grad).backward()
        optimizer.step()
        after()
    return params


def reloaded(state):
    file = io.BytesIO()
    torch.save(state, file)
    assert b"dpfast" not in file.getvalue()
    file.seek(0)
    return torch.load(file)


def assert_same(sharded, plain):
    actual, expected = sharded.state_dict(), plain.state_dict()
    assert actual["param_groups"] == expected["param_groups"]
    torch.testing.assert_close(actual["state"], expected["state"], check_device=False, check_stride=False)
    torch.testing.assert_close(*([group["params"] for group in each.param_groups] for each in (sharded, plain)))


def pair(cls, devices=None, make=parameters, **options):
    return ShardedOptimizer(make(), cls, devices=devices or lanes(4), **options), cls(make(), **options)


MAIN = [(optim.SGD, {"momentum": 0.9, "weight_decay": 0.01}), (optim.Adam, {"amsgrad": True}), (optim.AdamW, {})]


@pytest.mark.parametrize(("cls", "options"), MAIN)
@pytest.mark.parametrize("kind", [{}, {"foreach": False}, {"fused": True}], ids=["default", "loop", "fused"])
def test_twenty_steps_equal_the_plain_optimizers_across_saves(cls, options, kind):
    options = options | kind | {"lr": 0.01}
    optimizer, plain = pair(cls, **options)
    params = train(optimizer, range(5))
    # Onto another number of devices, into the plain optimizer, and back.
    for start, devices in [(5, lanes(3)), (10, None), (15, lanes(2))]:
        state = reloaded(optimizer.state_dict())
        optimizer = cls(params, lr=1.0) if devices is None else ShardedOptimizer(params, cls, devices=devices, lr=1.0)
        optimizer.load_state_dict(state)
        train(optimizer, range(start, start + 5))
    train(plain, range(20))
    assert_same(optimizer, plain)


@pytest.mark.parametrize("cls", [cls for cls in sharding.ELEMENTWISE if cls is not optim.SparseAdam])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_every_known_optimizer(cls, dtype):
    sharded, plain = pair(cls, make=lambda: parameters(dtype), lr=0.01, maximize=True)
    assert_same(sharded, plain)
    for optimizer in (sharded, plain):
        train(optimizer, range(2))
        optimizer.load_state_dict(optimizer.state_dict())
        train(optimizer, range(2, 4))
    assert_same(sharded, plain)


@pytest.mark.parametrize(
    ("home", "devices"),
    [(HOME, ["cpu", "cpu"]), ("cpu", lanes(2)), (HOME, [lanes(2)[1], "cpu", str(lanes(2)[1])]), (HOME, [HOME])],
)
def test_any_mix_of_devices_in_many_rounds(home, devices, monkeypatch, backend):
    monkeypatch.setattr(sharding, "ROUND_BYTES", 2048)
    sharded, plain = pair(optim.AdamW, devices, lambda: parameters(device=home))
    for optimizer in (sharded, plain):
        train(optimizer, range(3))
    assert_same(sharded, plain)


def test_the_default_is_every_gpu_or_the_cpu():
    count = torch.cuda.device_count()
    assert ShardedOptimizer(parameters(), optim.Adam).devices == tuple(lanes(count or 1))


@pytest.mark.parametrize(
    ("cls", "options"), [(optim.SparseAdam, {}), (optim.Adagrad, {}), (optim.SGD, {"momentum": 0.9})]
)
@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_sparse_gradients(cls, options):
    def make():
        return [nn.Parameter(torch.arange(1200.0, dtype=torch.float64).view(100, 12))]

    sharded, plain = pair(cls, ["cpu"] * 3, make, lr=0.1, **options)
    for optimizer in (sharded, plain):
        (table,) = optimizer.param_groups[0]["params"]
        for rows in ([1, 99, 1], [50], [99, 0]):
            optimizer.zero_grad()
            nn.functional.embedding(torch.tensor(rows), table, sparse=True).sin().sum().backward()
            optimizer.step()
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    torch.testing.assert_close(sharded.param_groups[0]["params"], plain.param_groups[0]["params"])


def test_groups_names_schedulers_and_clipping():
    optimizers = pair(optim.AdamW, make=lambda: [(f"w{i}", p) for i, p in enumerate(parameters()[:3])], lr=0.1)
    for optimizer in optimizers:
        train(optimizer, range(2))
        optimizer.add_param_group({"params": [("late", parameters()[3])], "weight_decay": 0.5})
        scheduler = optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.3], total_steps=8)
        params = [param for group in optimizer.param_groups for param in group["params"]]
        optimizer.register_step_pre_hook(lambda *_, params=params: (nn.utils.clip_grad_norm_(params, 0.1), None)[1])
        train(optimizer, range(2, 8), after=scheduler.step)
        optimizer.load_state_dict(optimizer.state_dict())
    assert_same(*optimizers)


@pytest.mark.parametrize("options", [{"foreach": False}, pytest.param({"capturable": True}, marks=pytest.mark.cuda)])
def test_a_tensor_learning_rate(options):
    device = HOME if "capturable" in options else "cpu"
    sharded = ShardedOptimizer(
        parameters(), optim.Adam, devices=lanes(3), lr=torch.tensor(0.1, device=device), **options
    )
    plain = optim.Adam(parameters(), lr=torch.tensor(0.1, device=device), **options)
    for optimizer in (sharded, plain):
        train(optimizer, range(4), after=optim.lr_scheduler.ExponentialLR(optimizer, 0.5).step)
    assert_same(sharded, plain)


@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler(fused):
    optimizers = pair(optim.Adam, make=lambda: parameters(torch.float32)[:5], fused=fused)
    for optimizer in optimizers:
        scaler, params = torch.amp.GradScaler(HOME.type), optimizer.param_groups[0]["params"]
        for factor in (1.0, float("inf"), 2.0):
            optimizer.zero_grad()
            scaler.scale(sum(param.square().sum() for param in params) * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 2.0**15
    assert_same(*optimizers)


def test_a_closure_runs_once_with_gradients_and_each_hook_fires_once():
    optimizer, calls = ShardedOptimizer(params := parameters(), optim.SGD, devices=lanes(2), lr=1), []

    def closure():
        calls.append("closure")
        params[0].sum().backward()
        return 7

    optimizer.register_state_dict_post_hook(lambda _, state: state | {"extra": 1})
    optimizer.register_load_state_dict_pre_hook(lambda _, state: calls.append(state["extra"]))
    with register_optimizer_step_post_hook(lambda used, *_: calls.append(used)), torch.no_grad():
        assert optimizer.step(closure) == 7
    optimizer.load_state_dict(optimizer.state_dict())
    assert calls == ["closure", optimizer, 1]
    torch.testing.assert_close(params[0], parameters()[0] - 1)


def test_changes_between_steps_are_seen_and_a_step_is_seen_by_autograd():
    optimizers = pair(optim.Adam, lanes(3)[1:], lr=0.1)
    for optimizer in optimizers:
        params = train(optimizer, range(2))
        params[0].data.mul_(3)
        params[2].data = params[2].data.flip(1)
        params[3].requires_grad_(False)
        del optimizer.state[params[1]]
        stale = params[0].square().sum()
        train(optimizer, range(2, 4))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            stale.backward()
    assert_same(*optimizers)


SHARING = {
    "all of it": lambda base: [base, base],
    "some rows": lambda base: [base[:30], base[10:]],
    "inside another": lambda base: [base[20:22], base, base[30:]],
    "transposed": lambda base: [base[1:].t(), base],
    "columns": lambda base: [base[:, :30], base[:, 20:]],
    "none of it": lambda base: [base[:20], base[20:]],
}


@pytest.mark.parametrize("views", SHARING)
@pytest.mark.parametrize("foreach", [False, True])
def test_parameters_that_share_memory_get_the_plain_result(views, foreach):
    def make():
        base, other, *_ = parameters()
        return [*map(nn.Parameter, SHARING[views](base.data)), other]

    optimizers = pair(optim.AdamW, make=make, lr=0.1, weight_decay=0.5, foreach=foreach)
    for optimizer in optimizers:
        train(optimizer, range(3))
        optimizer.load_state_dict(optimizer.state_dict())
        train(optimizer, [3, 4, 0])
    assert_same(*optimizers)
    params = optimizers[0].param_groups[0]["params"]
    assert [optimizers[0].state.is_joined(params[i]) for i in (0, -1)] == [views != "none of it", False]


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_that_is_listed_twice_is_stepped_twice():
    optimizers = pair(optim.Adam, make=lambda: parameters()[:1] * 2, lr=0.1, foreach=False)
    for optimizer in optimizers:
        train(optimizer, range(3))
    assert_same(*optimizers)


@pytest.mark.parametrize("name", ["optimizer\n_Shard", "optimizer_state\nShard", "optimizer_state\nShardedState"])
def test_the_classes_that_older_pickles_name_are_found(name):
    assert pickle.loads(f"cdpfast.{name}\n.".encode()) in (StateShard, ShardedState)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda optimizer: pickle.loads(pickle.dumps(optimizer))])
def test_a_copy_carries_on_alone(clone):
    sharded, plain = pair(optim.Adam)
    train(sharded, range(2))
    twin = clone(sharded)
    for optimizer, steps in ((twin, range(2, 4)), (sharded, range(2, 4)), (plain, range(4))):
        train(optimizer, steps)
    assert_same(twin, plain)
    assert_same(sharded, plain)


class Lion(optim.Optimizer):
    """Written as third parties do: it rebinds `.data`, and counts steps in the group."""

    elementwise = True

    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr, "count": 0})

    def step(self):
        for group in self.param_groups:
            group["count"] += 1
            for param in (param for param in group["params"] if param.grad is not None):
                average = self.state[param].setdefault("average", torch.zeros_like(param))
                param.data = param.data - group["lr"] / group["count"] * average.lerp(param.grad, 0.1).sign()
                average.lerp_(param.grad, 0.01)


def test_a_users_class_that_says_it_is_elementwise():
    optimizers = pair(Lion)
    for optimizer in optimizers:
        train(optimizer, range(4))
    assert_same(*optimizers)


@pytest.mark.parametrize(
    "cls",
    [optim.LBFGS, optim.Adafactor, *filter(None, [getattr(optim, "Muon", None)]), type("Lamb", (optim.Adam,), {})],
)
def test_other_optimizers_are_refused_by_name(cls):
    with pytest.raises(ValueError, match=f"optimizer_class is {cls.__name__}, which is not known"):
        ShardedOptimizer(parameters(), cls)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"optimizer_class": "adam"}, TypeError, "optimizer_class must be a class"),
        ({"devices": []}, ValueError, "devices is empty"),
        ({"devices": [99]}, ValueError, "devices has 99"),
        ({"peer_access": "no"}, TypeError, "peer_access must be True or False"),
        ({"lr": -1}, ValueError, "Invalid learning rate"),
        ({"momentum": 0.9}, TypeError, "momentum"),
        ({"differentiable": True}, ValueError, "differentiable is True"),
        ({"params": []}, ValueError, "empty parameter list"),
        ({"params": [torch.eye(2).to_sparse()]}, TypeError, "cannot be cut"),
    ],
)
def test_bad_arguments(arguments, error, words):
    with pytest.raises(error, match=words):
        ShardedOptimizer(**{"params": parameters(), "optimizer_class": optim.Adam} | arguments)


def test_state_that_does_not_fit_is_refused():
    sharded, _ = pair(optim.Adam)
    params = train(sharded, range(1))
    before = sharded.state_dict()
    other = optim.Adam(parameters()[::-1], lr=5)
    train(other, range(1))
    with pytest.raises(ValueError, match=r"'exp_avg' of shape \[0, 3\] for a parameter of shape \[37, 50\]"):
        sharded.load_state_dict(other.state_dict())
    torch.testing.assert_close(sharded.state_dict()["state"], before["state"])
    params[0].data = torch.zeros(40, 50).to(params[0])
    with pytest.raises(RuntimeError, match=r"changed from \[37, 50\] to \[40, 50\]"):
        train(sharded, range(1))


@pytest.mark.virtual
@pytest.mark.parametrize("peer_access", ["off", "corrupt"])
@pytest.mark.filterwarnings("ignore:Peer access")
def test_without_working_peer_links(peer_access):
    vgpu.set_peer_access(peer_access)
    probe.cache_clear()
    try:
        optimizers = pair(optim.Adam, fused=True)
        for optimizer in optimizers:
            train(optimizer, range(2))
            optimizer.load_state_dict(optimizer.state_dict())
            train(optimizer, range(2))
        assert_same(*optimizers)
    finally:
        probe.cache_clear()


@pytest.mark.virtual
@pytest.mark.parametrize("told", ["optimizer", "wrapper"])
def test_with_peer_access_off_no_link_is_probed_or_used(told):
    model, bare = oracle.pair(oracle.mlp(64), peer_access=told != "wrapper")
    sharded = ShardedOptimizer(model.parameters(), optim.Adam, devices=lanes(4), peer_access=told != "optimizer")
    x = oracle.randn(8, 64)
    for net, optimizer in ((bare, optim.Adam(bare.parameters())), (model, sharded)):
        net(x).sin().sum().backward()
        probes = probe.cache_info()
        with vgpu.trace() as trace:
            optimizer.step()
            optimizer.state[next(net.parameters())]["exp_avg"].zero_()
            optimizer.step()
    assert probe.cache_info() == probes
    assert [trace.total(f"bytes {link}") for link in ("0>1", "1>0")] == [0, 0]
    assert trace.total("bytes host>1") > 0
    torch.testing.assert_close(model.module.state_dict(), bare.state_dict())


@pytest.mark.virtual
def test_state_is_even_and_never_piles_up(monkeypatch):
    monkeypatch.setattr(sharding, "ROUND_BYTES", MIB // 4)
    gc.collect()
    base = [torch.cuda.memory_allocated(device) for device in lanes(4)]
    frozen = nn.Parameter(torch.zeros(2 * MIB, device=HOME), requires_grad=False)
    params = [nn.Parameter(torch.zeros(shape, device=HOME)) for shape in [(1536, 1024), *[(MIB // 32,)] * 16]]
    for param in params:
        param.grad = torch.ones_like(param)
    base[0] += 3 * 8 * MIB  # frozen weights, trained weights and gradients
    optimizer = ShardedOptimizer([frozen, *params], optim.AdamW, devices=lanes(4))
    optimizer.step()
    with vgpu.trace() as step:
        optimizer.step()
    with vgpu.trace() as saving:
        optimizer.load_state_dict(optimizer.state_dict())
    assert [torch.cuda.memory_allocated(d) - b for d, b in zip(lanes(4), base, strict=True)] == [4 * MIB] * 4
    for trace in (step, saving):
        assert max(peak - b for peak, b in zip(trace.peak_bytes, base, strict=False)) <= 6 * MIB  # 10 in one round
    assert (step.total("bytes"), step.total("host_syncs")) == (
        3 * 6 * MIB,
        0,
    )  # weights and gradients out, weights back
    del optimizer
    assert [torch.cuda.memory_allocated(device) for device in lanes(4)] == base


@pytest.mark.virtual
@pytest.mark.parametrize("meddling", [None, "data", "waiting graph", "lane"])
@pytest.mark.parametrize("peer_access", ["on", "off"])
@pytest.mark.filterwarnings("ignore:The lanes write different")
def test_owners_step_on_their_lanes_copies_unless_those_are_stale_or_in_use(meddling, peer_access, request):
    vgpu.set_peer_access(peer_access)
    probe.cache_clear()
    request.addfinalizer(probe.cache_clear)

    def forward(self, x):
        if meddling == "lane" and dpfast.current_lane() is not None and dpfast.current_lane().index == 2:
            self.spare.data.zero_()
        return self.net(x)

    model, bare = oracle.pair(oracle.Function(forward, net=oracle.mlp(64), spare=nn.Parameter(oracle.randn(256, 64))))
    sharded = ShardedOptimizer(model.parameters(), optim.AdamW, devices=lanes(4), weight_decay=0.5)
    x = oracle.randn(8, 64)
    for net, optimizer in ((bare, optim.AdamW(bare.parameters(), weight_decay=0.5)), (model, sharded)):
        for _ in range(2):
            optimizer.zero_grad()
            (net(x).sin().sum() + next(net.parameters()).sum()).backward()
            waiting = net(x) if meddling == "waiting graph" else None
            for param in net.parameters() if meddling == "data" else ():
                param.data.mul_(0.5)
            with vgpu.trace() as trace:
                optimizer.step()
            del waiting
    torch.testing.assert_close(model.module.state_dict(), bare.state_dict())
    away = sum(shard.nbytes for shards in sharded.state.shards.values() for shard in shards if shard.owner)
    assert trace.total("host_syncs") == (peer_access == "off" and meddling != "waiting graph")
    if meddling is None:  # the gradients alone
        assert trace.total("bytes 0>") == pytest.approx(away, abs=1024)


@pytest.mark.virtual
@pytest.mark.parametrize("cls", [optim.SGD, optim.AdamW])
def test_fused_optimizers_never_get_a_slice_with_gaps(cls):
    vgpu.enforce("fused")
    optimizers = pair(cls, make=lambda: [nn.Parameter(torch.ones(2, 4096, device=HOME))], lr=0.1, fused=True)
    for optimizer in optimizers:
        train(optimizer, range(2))
    assert_same(*optimizers)
    assert {shard.window[0] for shards in optimizers[0].state.shards.values() for shard in shards} == {1}
