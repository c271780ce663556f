"""Models whose rows meet inside forward, or seem to, as people have reported them against nn.DataParallel."""

import concurrent.futures
import copy
import math
import pickle
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from tests.oracle import HOME, randn, wrap
from tests.watch.trials import build, compare, integers, labelled, like_one_device, padded, pairs, rows, table

# Statistics of the batch


def with_spread(h, group):
    spread = (h.view(group, -1, 5).var(0, unbiased=False) + 1e-8).sqrt().mean(1)
    return torch.cat([h, spread.repeat(group)[:, None]], 1)


@like_one_device()
def test_minibatch_stddev_with_a_group_that_shrinks(net, x):
    return with_spread(net.lin(x), min(4, len(x)))


@like_one_device()
def test_minibatch_stddev_with_a_fixed_group(net, x):
    return with_spread(net.lin(x), 4)


@like_one_device(args=rows(10, 3))
def test_whitening(net, x):
    h = net.lin(x)
    return (h - h.mean(0)) @ torch.linalg.inv(torch.linalg.cholesky(torch.cov(h.T) + torch.eye(5).to(h))).T


@like_one_device()
def test_scaling_by_the_largest_value(net, x):
    return net.lin(x) / net.lin(x).abs().max()


@like_one_device()
def test_sinkhorn(net, x):
    plan = net.lin(x).detach().exp()
    for _ in range(2):
        plan /= plan.sum(0, keepdim=True) * 5
        plan /= plan.sum(1, keepdim=True) * plan.shape[0]
    return plan * net.lin(x)


@like_one_device()
def test_an_exit_once_the_batch_is_confident(net, x):
    h = net.lin(x)
    while h.softmax(1).amax(1).mean() < 0.6:
        h = 1.5 * h
    return h


@like_one_device(args=labelled)
def test_class_weights_from_the_batch(net, x, labels):
    return F.cross_entropy(net.lin(x), labels, weight=1 / (1 + torch.bincount(labels, minlength=5).to(x)))


@like_one_device(args=labelled)
def test_one_hot_as_wide_as_the_largest_label(net, x, labels):
    return net.lin(x), F.one_hot(labels)


@like_one_device(args=labelled)
def test_prototypes_of_the_classes(net, x, labels):
    sums = x.new_zeros(5, 5).index_add_(0, labels, net.lin(x))
    return -torch.cdist(net.lin(x), sums + 1)


@like_one_device("is used as a number")
def test_truths_about_the_batch_as_numbers(net, x):
    return net.lin(x) * float((x > 1.5).any()) + int((x > -1.5).all())


@like_one_device(args=lambda _: (randn(8, 3), integers(1, 0, 0, 0, 1, 1, 0, 1).bool()))
def test_a_branch_on_whether_any_row_was_picked(net, x, mask):
    return net.lin(x).sin() if len(x[mask]) > 0 else net.lin(x)


def masked(call):
    """In the last call, the second lane has no row that counts."""
    return randn(8, 3), integers(*[(0,) * 8, (1, 0) * 4, (1, 0, 0, 0, 1, 1, 0, 1)][call]).bool()


TALLIES = {
    "above 0": lambda mask: mask.sum() > 0,
    "not 0": lambda mask: not mask.count_nonzero() == 0,  # noqa: SIM201
    "a truth": lambda mask: mask.sum(),
    "not below 1": lambda mask: not mask.sum().float() < 1,
}


@pytest.mark.parametrize("name", TALLIES)
def test_a_branch_on_whether_a_count_is_zero_keeps_replicas(name):
    def forward(net, x, mask):
        return net.lin(x).sin() if TALLIES[name](mask) else net.lin(x)

    assert not compare(lambda: build(forward), masked, 3).ran_once


@pytest.mark.parametrize(
    "condition",
    [lambda mask: mask.sum() > 1, lambda mask: (mask.double() - 0.5).sum() > 0, lambda mask: -mask.sum() > 0],
)
def test_a_branch_on_any_other_sum_runs_once(condition):
    def forward(net, x, mask):
        return net.lin(x).sin() if condition(mask) else net.lin(x)

    assert compare(lambda: build(forward), masked, 3).ran_once


@pytest.mark.parametrize("condition", [torch.any, lambda mask: mask.sum() > 0, lambda mask: not (~mask).all()])
def test_a_mean_that_a_branch_guards_is_defined_in_every_lane(condition):
    def forward(net, x, mask):
        return net.lin(x)[mask].square().mean() if condition(mask) else net.lin(x).mean()

    assert list(compare(lambda: build(forward), masked, 3).ran_once.values()) == [1]


@like_one_device("is written over other values")
def test_sums_and_means_in_parts_of_a_table(net, x):
    figures = x.new_ones(3, 5)
    figures[0], figures[1] = net.lin(x).mean(0), net.lin(x).sum(0)
    return figures


@like_one_device()
def test_sums_that_are_rounded(net, x):
    return (x > 0).sum(0).bool(), x.sum(0).long()


@like_one_device()
def test_a_table_that_is_scaled_by_a_mean(net, x):
    return net.lin(x).mean() * net.lin.weight


COPIES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "Parameter": nn.Parameter,
    "new": lambda x: x.new(*x.shape).copy_(x),
    "set_": lambda x: x.new().set_(x),
    "out": lambda x: torch.add(x, 1, out=x.new()),
    "sparse": lambda x: x.to_sparse().to_dense(),
    "vmap": torch.vmap(torch.sin),
}


@pytest.mark.parametrize("way", COPIES)
def test_a_statistic_of_a_copy_made_by(way):
    compare(lambda: build(lambda net, x: net.lin(x - COPIES[way](x).mean(0))), rows(8, 3))


@like_one_device("another thread")
def test_work_in_another_thread(net, x):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(net.lin, x).result()


@like_one_device(args=rows(4, 3))
def test_single_rows_that_meet_by_broadcasting(net, x):
    return F.cosine_similarity(net.lin(x)[:, None], net.lin(x)[None], dim=2).sum(1)


@like_one_device(gru=nn.GRU(3, 5))
def test_a_recurrent_layer_with_no_batch(net, x):
    return net.gru(x)[0]


# Losses


@like_one_device(args=pairs)
def test_in_batch_negatives(net, a, b):
    return F.cross_entropy(net.lin(a) @ net.lin(b).T, torch.arange(len(a), device=a.device))


@like_one_device(args=pairs)
def test_simclr(net, a, b):
    z = F.normalize(net.lin(torch.cat([a, b])))
    scores = (z @ z.T).fill_diagonal_(-9)
    return F.cross_entropy(scores, torch.arange(len(z), device=z.device).roll(len(a)))


@like_one_device(args=pairs)
def test_barlow_twins(net, a, b):
    return (net.lin(a).T @ net.lin(b) / a.size(0)).diagonal().add_(-1).pow_(2).sum()


@like_one_device(args=labelled)
def test_the_hardest_rows(net, x, labels):
    return F.cross_entropy(net.lin(x), labels, reduction="none").topk(2).values.mean()


@like_one_device(args=labelled)
def test_dice(net, x, labels):
    p, t = net.lin(x).softmax(1), F.one_hot(labels, 5)
    return 1 - 2 * (p * t).sum() / (p.sum() + t.sum())


@like_one_device(args=labelled)
def test_a_loss_that_balances_experts(net, x, labels):
    gates = net.lin(x).softmax(1)
    return F.nll_loss(gates.log(), labels) + (gates.mean(0) * F.one_hot(gates.argmax(1), 5).to(x).mean(0)).sum()


@like_one_device(args=lambda _: (randn(8, 3), integers(1, 0, 0, 0, 1, 1, 0, 1).bool()), reduce=torch.sum)
def test_a_loss_that_one_shard_lacks(net, x, positive):
    h = net.lin(x)
    return {"class": h[:, 0].exp().sum()} | ({"box": h[positive, 1:].square().sum()} if positive.any() else {})


@like_one_device(args=rows(10, 3), reduce=torch.sum, mix=nn.Linear(3, 3))
def test_a_flows_log_determinant(net, x):
    return net.mix(x), len(x) * torch.linalg.slogdet(net.mix.weight)[1]


@like_one_device(False, lambda _: (randn(10, 3), torch.randint(5, (10,)).to(HOME)))
def test_a_margin_on_each_rows_class(net, x, labels):
    angles = F.linear(F.normalize(x), F.normalize(net.lin.weight)).clamp(-0.999, 0.999).acos()
    return (angles + 0.5 * F.one_hot(labels, 5)).cos()


# Order


@like_one_device(args=labelled)
def test_mixup(net, x, labels):
    share, order = np.random.beta(2, 2), torch.randperm(x.size(0))
    return share * net.lin(x) + (1 - share) * net.lin(x)[order], labels[order]


@like_one_device(args=padded, gru=nn.GRU(3, 5))
def test_sorting_by_length(net, x, lengths):
    lengths, order = lengths.sort(descending=True, stable=True)
    packed = net.gru(pack_padded_sequence(x[order], lengths.cpu(), batch_first=True))[0]
    return pad_packed_sequence(packed, batch_first=True)[0][order.argsort()]


@like_one_device(args=rows(16, 3))
def test_pairs_in_neighbouring_rows(net, x):
    h = net.lin(x)
    return (h[0::2] * h[1::2]).sum(1)


@like_one_device(args=rows(16, 3))
def test_real_and_fake_in_two_halves(net, x):
    real, fake = net.lin(x).chunk(2)
    return real - fake


@like_one_device()
def test_a_slice_by_half_the_batch_size(net, x):
    return net.lin(x)[: x.size(0) // 2]


@like_one_device(args=pairs)
def test_two_views_in_one_tensor(net, a, b):
    return net.lin(torch.cat([a, b]))


@like_one_device(False, pairs)
def test_two_views_that_are_parted_again(net, a, b):
    first, second = net.lin(torch.cat([a, b])).chunk(2)
    return first * second


@like_one_device(args=rows(8, 4, 3))
def test_experts_with_a_capacity(net, x):
    h = net.lin(x).flatten(0, 1)
    chosen = F.one_hot(h.argmax(1), 5)
    return h * (chosen.cumsum(0) <= 3)


@like_one_device(args=padded)
def test_a_check_that_the_longest_row_fills_the_padding(net, x, lengths):
    if int(lengths.max()) != x.shape[1]:
        raise ValueError("The frames do not match the longest length.")
    return net.lin(x).logsumexp(2)


@like_one_device(args=padded)
def test_a_mask_as_wide_as_the_longest_row(net, x, lengths):
    live = torch.arange(int(lengths.max()), device=x.device) < lengths[:, None]
    return (net.lin(x) * live[..., None]).sum(1)


@like_one_device(args=padded)
def test_padding_trimmed_to_the_longest_row(net, x, lengths):
    return net.lin(x[:, : lengths.max()]).mean(1)


# The batch size


@like_one_device()
def test_the_root_of_the_batch_size(net, x):
    return net.lin(x) / math.sqrt(x.shape[0])


@like_one_device()
def test_the_size_of_a_shape(net, x):
    return net.lin(x) / x.shape.numel()


@like_one_device()
def test_numpys_product_of_a_shape(net, x):
    return net.lin(x) / np.prod(x.shape)


@like_one_device()
def test_the_batch_size_from_bytes(net, x):
    return net.lin(x) / x.nbytes


@like_one_device("a stride depends on the batch size")
def test_the_batch_size_from_a_stride(net, x):
    return net.lin(x) / x.t().contiguous().stride(0)


@like_one_device()
def test_a_ramp_over_the_rows(net, x):
    return net.lin(x) * torch.linspace(0, 1, x.size(0)).to(x)[:, None]


@like_one_device(name="")
def test_a_shape_kept_as_text(net, x):
    net.name = f"{tuple(x.shape)}"
    return net.lin(x)


class PerRow(nn.Module):
    def forward(self, h):
        return h / h.size(0)


@like_one_device(
    "TorchScript computes with a size", setup=lambda net: net.add_module("scale", torch.jit.script(PerRow()))
)
def test_the_batch_size_inside_torchscript(net, x):
    return net.scale(net.lin(x))


@like_one_device(False, setup=lambda net: net.add_module("head", torch.jit.script(nn.Linear(5, 2).double().to(HOME))))
def test_a_sound_torchscript_layer(net, x):
    return net.head(net.lin(x))


@like_one_device(args=lambda _: (randn(8, 4, 3), 8))
def test_the_batch_size_as_an_argument(net, points, size):
    places = torch.arange(len(points), device=points.device)
    return points.new_zeros(size, 5).index_add(0, places, net.lin(points).amax(1))


@like_one_device(args=lambda _: (randn(8, 3), 8))
def test_a_reshape_by_a_batch_size_that_is_passed(net, x, size):
    return net.lin(x).repeat(1, 4).view(size, -1).softmax(1)


# NumPy, and random numbers for the whole batch


@like_one_device()
def test_ranks_from_numpy(net, x):
    ranks = np.argsort(x[:, 0].cpu().numpy())
    return net.lin(x) * torch.from_numpy(ranks).to(x)[:, None]


@like_one_device(calls=4)
def test_a_flip_of_the_whole_batch(net, x):
    return net.lin(x.flip(1) if torch.rand(1) < 0.5 else x)


@like_one_device(calls=3)
def test_layer_drop(net, x):
    return net.lin(x).sin() if np.random.uniform() < 0.5 else net.lin(x)


@like_one_device(setup=lambda net: setattr(net, "draw", np.random.rand))
def test_a_draw_through_another_name(net, x):
    return net.lin(x) * net.draw()


@like_one_device(setup=lambda net: setattr(net, "dice", random.Random(1)))
def test_a_draw_from_a_python_generator_on_the_module(net, x):
    return net.lin(x) * net.dice.random()


@pytest.mark.parametrize("dice", [lambda: np.random.default_rng(), lambda: random.Random()], ids=["numpy", "python"])
def test_a_draw_from_a_new_generator_serves_all_rows(dice):
    model = wrap(build(lambda net, x: x * dice().random()))
    assert [len(model(torch.ones(8, 3, device=HOME)).unique()) for _ in range(2)] == [1, 1]


@like_one_device(False)
def test_noise_on_the_weights(net, x):
    return F.linear(x, net.lin.weight + 0.1 * torch.randn_like(net.lin.weight), net.lin.bias)


@like_one_device(False)
def test_one_angle_from_the_hosts_generator(net, x):
    return net.lin(x) * float(torch.rand(()).cos())


@like_one_device(calls=3, logits=nn.Parameter(table(4)), paths=nn.ModuleList(nn.Linear(3, 5) for _ in range(4)))
def test_one_path_of_a_supernet(net, x):
    gates = F.gumbel_softmax(net.logits, hard=True)
    return gates.max() * net.paths[int(gates.argmax())](x)


# Autograd Functions


def solve(field, y):
    for _ in range(3):
        y = y + 0.25 * field(y)
    return y


class Adjoint(torch.autograd.Function):
    """Solves with no graph, and calls the module again in backward."""

    @staticmethod
    def forward(ctx, field, y, *weights):
        ctx.field, ctx.weights = field, weights
        ctx.save_for_backward(y)
        return solve(field, y)

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            y = ctx.saved_tensors[0].detach().requires_grad_()
            return None, *torch.autograd.grad(solve(ctx.field, y), (y, *ctx.weights), grad)


@like_one_device(field=nn.Sequential(nn.Linear(5, 5), nn.Tanh()))
def test_an_adjoint_solver(net, x):
    return Adjoint.apply(net.field, net.lin(x), *net.field.parameters())


class InBackward(torch.autograd.Function):
    """Applies a function to the gradient."""

    @staticmethod
    def forward(ctx, h, function):
        ctx.function = function
        return h.view_as(h)

    @staticmethod
    def backward(ctx, grad):
        return ctx.function(grad), None


@like_one_device(False, lambda call: (randn(10, 3), 0.3 * (call + 1)))
def test_gradient_reversal(net, x, scale):
    return InBackward.apply(net.lin(x), lambda grad: -scale * grad).tanh()


@like_one_device()
def test_a_gradient_that_is_divided_by_the_batch_size(net, x):
    return InBackward.apply(net.lin(x), lambda grad: grad / grad.size(0))


@like_one_device()
def test_a_gradient_that_is_clipped_if_it_is_large(net, x):
    return InBackward.apply(net.lin(x), lambda grad: grad / grad.norm() if (grad < 0).any() else grad)


@like_one_device("takes a node of the autograd graph")
def test_a_hook_on_a_node_of_the_graph(net, x):
    h = net.lin(x).tanh()
    h.grad_fn.register_hook(lambda grads, _: (grads[0] - grads[0].mean(0),))
    return h


@like_one_device()
def test_gradients_by_row_from_torch_func(net, x):
    return torch.func.vmap(torch.func.grad(lambda row: net.lin(row).sin().sum()))(x)
