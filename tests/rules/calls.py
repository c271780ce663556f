"""Calls that torch's samples lack, and calls with axes that can be cut into several blocks of rows."""

import math

import torch
from torch.nn import functional as F

aten = torch.ops.aten
attend = aten._scaled_dot_product_flash_attention_for_cpu


def x(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def plain(*shape):
    return torch.rand(shape, dtype=torch.float64) + 0.1


def places(high, *shape):
    return torch.randint(high, shape)


def mask(*shape):
    return torch.rand(shape) < 0.5


def put(target, where, value):
    target = target.clone()
    target[where] = value
    return target


def for_each(function, *choices):
    return [lambda choice=choice: function(choice) for choice in choices]


torch.manual_seed(0)  # the indices are the same whichever module imports this one first
ALL, ROWS = slice(None), torch.arange(6)
INDICES = [
    (places(6, 4),),
    (ALL, places(4, 6, 4)),
    (ROWS, places(4, 6)),
    (ROWS, ALL, places(6, 6)),
    (ALL, places(4, 6), ROWS),
    (ROWS[:, None], torch.stack([torch.randperm(4)[:2] for _ in range(6)])),
    (ROWS, ALL, ROWS),
    (places(6, 4, 1), ALL, places(6, 6)),
    (ALL, torch.tensor([True, False, True, True])),
    (mask(6, 4),),
    (ALL, mask(4, 6)),
    (mask(6), ALL, places(6, 1)),
]

ELEMENTS = [
    lambda: x(6, 4) * x(4) + x(6, 1),
    lambda: F.logsigmoid(x(6)) + F.prelu(x(4, 6), x(6)),
    lambda: (places(9, 6, 4) << places(3, 4), places(9, 6) >> 1),
    lambda: (places(9, 6).__ilshift__(1), places(9, 6).__irshift__(places(3, 6))),
    lambda: (aten.lift_fresh_copy(plain(6)), aten._neg_view(plain(6)), aten.copy(plain(6, 4), plain(4))),
    lambda: aten.native_dropout(x(6, 4), 0.5, True),
    lambda: (torch.rand_like(plain(6)), plain(6).random_(5), torch.poisson(plain(6))),
    lambda: torch.binomial(plain(6) + 3, plain(6) / 2),
    lambda: torch.distributions.Gamma(x(6, 4).exp(), 1.0).rsample(),
    lambda: torch.distributions.Dirichlet(x(6, 4).exp()).rsample(),
    lambda: (torch.isin(places(9, 6, 4), places(9, 4)), torch.isin(places(3, 6), 1)),
    lambda: torch.bucketize(plain(6, 4), plain(4).sort().values),
    lambda: torch.fake_quantize_per_tensor_affine(x(6, 4).float(), 0.1, 0, -8, 7),
    lambda: torch.fake_quantize_per_tensor_affine(x(6, 4).float(), torch.tensor([0.1]), torch.zeros(1).int(), -8, 7),
    lambda: torch.fake_quantize_per_channel_affine(x(6, 4).float(), torch.rand(4), torch.zeros(4).int(), 1, -8, 7),
]
AXES = [
    *for_each(lambda dims: (x(6, 4, 6).sum(dims), x(6, 4, 6).mean(dims, keepdim=True)), 0, (0, 2), -2),
    *for_each(lambda dims: (mask(6, 4).any(dims), mask(6, 4).all(dims)), 0, ()),
    *for_each(lambda order: torch.linalg.vector_norm(x(6, 4), order), 0, 1, 2, math.inf, -math.inf),
    lambda: (x(6, 4).max(0), x(6, 4).min(), x(6, 4).var(0)),
    lambda: (aten._is_all_true(ROWS < 5), aten._is_any_true(ROWS == 5)),
    lambda: (torch.histc(plain(6, 4), 5, 0, 1), torch.histc(plain(6, 4), 5)),
    lambda: (x(6, 4).softmax(1), x(6, 4).roll(1, 0), x(6, 4).roll(1), x(6, 4).flip(1), torch.fft.rfft(x(6, 4))),
    lambda: (torch.linalg.cross(x(6, 4, 3), x(1, 4, 3)), x(6, 4).renorm(2, 0, 1.0)),
    lambda: (x(6, 4, 4).tril(), F.pixel_unshuffle(F.pixel_shuffle(x(6, 4, 2, 2), 2), 2)),
    lambda: F.pad(x(6, 4, 6), (1, -1, 0, 0, 0, 2)),
    *for_each(lambda shape: torch.searchsorted(plain(*shape).sort().values, plain(6, 4)), (6,), (6, 6)),
]
VIEWS = [
    lambda: x(6, 4, 6).transpose(0, 1).permute(2, 0, 1).unsqueeze(1).expand(2, -1, 3, 4, -1)[1].squeeze(),
    *for_each(lambda shape: x(6, 4).view(shape), (-1,), (2, 3, 4), (6, 2, -1), (3, 8), (1, 6, 1, 4)),
    *for_each(lambda dtype: plain(6, 4).view(dtype), torch.int64, torch.int32),
    lambda: x(6, 4, 1, 1).as_strided((6, 4, 1, 1), (4, 1, 4, 4)),
    lambda: x(6, 8).as_strided((6, 3, 4), (8, 2, 1)),
    lambda: (x(6, 4).repeat(2, 2, 1), x(6, 4).repeat_interleave(2, 0), torch.stack([x(6, 4), x(6, 4)], 1)),
    *for_each(lambda dim: torch.cat([x(6, 4), x(0), x(6, 4)], dim), 0, 1),
    *for_each(lambda part: aten.slice(x(12, 4), 0, *part), (0, 6), (4, 8), (6, 2**63 - 1), (-4, None), (0, 12, 2)),
    lambda: (x(12, 4).chunk(2), x(12, 4).split([4, 8]), x(12, 4).split(8), x(6, 4).unsafe_split_with_sizes([2, 2], 1)),
    lambda: (x(6, 4, 6).select_scatter(x(6, 6), 1, 2), x(6, 4).unfold(1, 2, 1)),
    lambda: (x(4, 6, 4).diagonal(1, 0, 2), x(6, 4).diag_embed(0, 0, 2), x(4, 6, 4).diagonal_scatter(x(6, 4), 0, 0, 2)),
    lambda: (x(6, 4).new_full((6, 2, 3), 7), x(6, 4).new_empty_strided((6, 4), (1, 6))),
]
INDEXING = [
    *for_each(lambda where: x(6, 4, 6)[where], *INDICES),
    *for_each(lambda where: put(x(6, 4, 6), where, 2.0), *INDICES),
    *for_each(lambda where: put(x(6, 4, 6), where, x(*plain(6, 4, 6)[where].shape)), *INDICES[2:7], *INDICES[8:]),
    lambda: put(x(6, 4, 6), mask(6, 4), x(6)),
    lambda: aten._index_put_impl_(plain(6, 4), [places(6, 6)], plain(6, 4), True),
    lambda: aten._unsafe_index(x(6, 4), [None, places(4, 6)]),
    lambda: aten._unsafe_index_put(plain(6, 4), [places(6, 6)], plain(4), True),
    *for_each(lambda scale: F.embedding(places(4, 6, 4), x(4, 6), 1, scale_grad_by_freq=scale), False, True),
    lambda: (x(6, 4).take(places(9, 6, 4)), x(6, 4).gather(0, places(6, 6, 4)), x(6, 4).gather(1, places(4, 4, 6))),
    lambda: (x(6, 4).scatter(0, places(6, 6, 4), 1.0), x(6, 4).index_copy(0, torch.randperm(6), x(6, 4))),
    lambda: (x(6, 4).index_select(0, places(6, 6)), x(4, 6).index_add(1, places(6, 6), x(4, 6), alpha=2)),
]
PRODUCTS = [
    lambda: (F.linear(x(6, 4), x(6, 4), x(6)), x(6) @ x(6), torch.baddbmm(x(6, 1, 1), x(6, 4, 6), x(6, 6, 4), beta=2)),
    lambda: aten._addmm_activation(plain(4), plain(6, 6) - 0.6, plain(6, 4)),
    lambda: aten._int_mm(places(9, 6, 4).char(), places(9, 4, 6).char()),
    lambda: F.bilinear(x(6, 4), x(6, 6), x(4, 4, 6)),
    lambda: (torch.cdist(x(4, 6, 4), x(4, 4), 3), aten._euclidean_dist(x(6, 4), x(4, 4))),
    lambda: (torch.linalg.inv(x(6, 4, 4)), torch.linalg.solve_triangular(x(4, 4), x(6, 4, 6), upper=True)),
    *for_each(lambda shape: torch.linalg.solve(x(6, 4, 4), x(*shape)), (4,), (6, 4), (4, 4), (6, 4, 6)),
    lambda: torch.linalg.solve(x(4, 4), x(6, 4, 6)),
]
LAYERS = [
    *for_each(lambda groups: F.conv1d(x(4, 12, 4), x(12, 12 // groups, 2), x(12), groups=groups), 1, 6),
    lambda: F.conv_transpose1d(x(4, 12, 4), x(12, 3, 2), groups=6),
    lambda: (F.layer_norm(x(6, 4, 4), (4,), x(4), x(4)), F.group_norm(x(6, 4, 4), 2, x(4), x(4))),
    lambda: F.instance_norm(x(6, 2, 4), weight=x(2), bias=x(2)),
    lambda: F.instance_norm(x(6, 2, 4), plain(2), plain(2), x(2), x(2), use_input_stats=False),
    lambda: F.batch_norm(x(6, 4, 4), plain(4), plain(4), x(4), x(4)),
    lambda: aten._native_batch_norm_legit_no_training(plain(6, 4), None, None, plain(4), plain(4), 0.1, 1e-5),
    lambda: (F.max_pool2d(x(6, 4, 4, 4), 2), F.interpolate(x(6, 4, 4, 4), 3, mode="bicubic", antialias=True)),
    lambda: F.grid_sample(x(6, 4, 4, 4), F.affine_grid(x(6, 2, 3), [6, 4, 2, 4], True), align_corners=True),
    lambda: F.fold(F.unfold(x(6, 4, 4, 4), 2), (4, 4), 2),
    lambda: attend(x(6, 4, 4, 4), x(6, 4, 6, 4), x(6, 4, 6, 4), attn_mask=plain(6, 1, 4, 6)),
    lambda: attend(x(6, 4, 4, 4), x(6, 4, 4, 4), x(6, 4, 4, 4), is_causal=True),
]
LOSSES = [
    call
    for loss in (
        lambda how: F.mse_loss(x(6, 4), x(6, 4), reduction=how),
        lambda how: F.binary_cross_entropy(x(6, 4).sigmoid(), plain(6, 4) / 2, plain(4), reduction=how),
        lambda how: F.nll_loss(x(6, 4), places(4, 6), plain(4), ignore_index=1, reduction=how),
        lambda how: F.nll_loss(x(6, 4, 6), places(4, 6, 6), reduction=how),
        lambda how: F.multi_margin_loss(x(6, 4), places(4, 6), reduction=how),
    )
    for call in for_each(loss, "none", "mean", "sum")
]
CALLS = [*ELEMENTS, *AXES, *VIEWS, *INDEXING, *PRODUCTS, *LAYERS, *LOSSES]
