"""Random numbers on a sharded tensor: no two rows get the same, and a checkpoint's recomputation repeats them."""

import gc
import weakref

import pytest
import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from dpfast.sharded import map_shards, placement
from tests.machine import lanes
from tests.sharded.making import HOME, compare, randn, shard

EVEN = (2, 2, 2, 2)  # equal shards of generators with one seed would draw equal numbers
LAYOUTS = {
    "usual": (HOME, lanes(4)),
    "no rows at home": (HOME, [lanes(4)[i] for i in (1, 2, 3, 1)]),
    "home last": (lanes(4)[3], lanes(4)),
    "output on the CPU": (torch.device("cpu"), lanes(4)),
}
layouts = pytest.mark.parametrize(("home", "devices"), LAYOUTS.values(), ids=LAYOUTS)


def noisy(x):
    return x * torch.rand_like(x)


def distinct(*tensors):
    values = torch.cat([tensor.cpu().flatten() for tensor in tensors])
    return len(values.unique()) == len(values)


@layouts
def test_every_shard_and_every_call_draws_its_own_and_a_seed_repeats_them(home, devices):
    out = shard(torch.ones(8, 5, dtype=torch.float64, device=home), EVEN, devices=devices)

    def draws(seed):
        torch.manual_seed(seed)
        return [map_shards(noisy, out), map_shards(noisy, out), torch.rand_like(out)]

    first = draws(1)
    assert placement(first[0]).sizes == EVEN
    assert distinct(*first, *draws(2))
    torch.testing.assert_close(draws(1), first, rtol=0, atol=0)


@pytest.mark.cuda
def test_seeding_the_output_device_alone_changes_every_shards_noise():
    out = shard(torch.ones(8, 5, dtype=torch.float64, device=HOME), EVEN)
    assert distinct(*((torch.cuda.manual_seed(seed), map_shards(noisy, out))[1] for seed in (1, 2)))


@pytest.mark.cuda
@pytest.mark.parametrize("seed", [torch.manual_seed, torch.cuda.manual_seed])
def test_a_function_that_seeds_draws_what_it_would_on_a_plain_tensor(seed):
    compare(lambda out: map_shards(lambda x: (seed(1), noisy(x))[1], out), randn(8, 5), sizes=EVEN)


@layouts
def test_a_function_that_draws_nothing_moves_no_generator(home, devices):
    out = shard(randn(8, 5, device=home), EVEN, devices=devices)
    before = torch.get_rng_state(), torch.cuda.get_rng_state_all()
    map_shards(torch.sin, out)
    torch.testing.assert_close((torch.get_rng_state(), torch.cuda.get_rng_state_all()), before)


def twice(x):
    return map_shards(noisy, map_shards(noisy, x * 1))


CHECKPOINTS = {
    "around": lambda x, **how: checkpoint(twice, x, **how),
    "nested": lambda x, **how: checkpoint(lambda x: checkpoint(twice, x, **how), x, **how),
    "inside": lambda x, **how: map_shards(lambda x: checkpoint(noisy, x, **how), x),
    "plain op after": lambda x, **how: checkpoint(lambda x: noisy(twice(x)), x, **how),
}


@layouts
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("run", CHECKPOINTS.values(), ids=CHECKPOINTS)
@pytest.mark.parametrize("joined", [False, True], ids=["still sharded", "joined before backward"])
def test_a_recomputation_draws_the_same_again(home, devices, reentrant, run, joined):
    x = randn(8, 5, device=home)
    out = shard(x, EVEN, devices=devices)
    result = run(out, use_reentrant=reentrant)
    map_shards(noisy, out)  # the generators move on
    if joined:
        out.roll(1, 0)
    result.sum().backward()
    torch.testing.assert_close(x.grad, (result / x).detach())
    assert distinct(x.grad)


def test_runs_from_one_seed_are_each_recomputed_where_they_ran():
    x, results = randn(8, 5), []
    for make in (shard, torch.clone, lambda x: shard(x, EVEN)):
        torch.manual_seed(1)
        results.append(checkpoint(twice, make(x), use_reentrant=True))
    for result in results:
        x.grad = None
        result.sum().backward()
        torch.testing.assert_close(x.grad, (result / x).detach())


def test_a_checkpoint_leaves_no_function_alive():
    def fn(x):
        return noisy(x)

    ref = weakref.ref(fn)
    checkpoint(map_shards, fn, shard(randn(8, 5)), use_reentrant=True).sum().backward()
    del fn
    gc.collect()
    assert ref() is None


DRAWS = {
    "dropout": lambda x: F.dropout(x) + F.alpha_dropout(x, training=True) + F.dropout1d(x[..., None])[..., 0],
    "dropout in place": lambda x: F.dropout(x * 1, inplace=True),
    "like": lambda x: x * torch.rand_like(x) + torch.randn_like(x) + torch.randint_like(x, 99),
    "in place": lambda x: x * torch.empty_like(x).normal_() + x.detach().clone().uniform_(),
    "into a view": lambda x: x[1:] * torch.zeros_like(x)[1:].exponential_(),
    "by the values": lambda x: x * torch.bernoulli(x.detach().sigmoid()) + torch.normal(x.detach(), 1.0),
    "multinomial": lambda x: x.gather(1, x.softmax(1).multinomial(2)),
    "gumbel": lambda x: F.gumbel_softmax(x, hard=True),
    "rrelu": lambda x: F.rrelu(x, training=True).sin(),  # if it came last, a recomputation would stop before its draw
    "attention": lambda x: F.scaled_dot_product_attention(*[x.view(8, 1, 3, 2)] * 3, dropout_p=0.5),
    "distribution": lambda x: torch.distributions.Gamma(x.exp(), 1.0).rsample(),
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_torchs_ops_draw_what_they_would_on_a_plain_tensor(draw):
    for run in (draw, lambda x: checkpoint(draw, x, use_reentrant=False)):
        compare(lambda x, run=run: (torch.manual_seed(1), run(x))[1], randn(8, 6), sizes=EVEN)
