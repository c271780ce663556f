"""Layers and products that treat each row alone. Their weights go to every shard, and the gradients are summed.

The weights are sent at each use. No copy is kept, so none can go stale.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ...thresholds import ALWAYS_SENT_BYTES
from ..table import Call, Site, named, require, rule
from ..tensor import ShardedTensor, placement


def _run(call: Call, site: Site, lead: Tensor, cut: Sequence[Tensor], width: int) -> list[Any]:
    """Cut some tensors, `lead` among them, and share the weights, which take vectors of `width` entries."""
    weights = [tensor for tensor in call.tensors if all(tensor is not other for other in cut)]
    # Where an operand's rows meet all of another's, as in `x @ x.T`, that one is no weight.
    require(sum(tensor is lead for tensor in call.tensors) == sum(tensor is lead for tensor in cut))
    require(all(not isinstance(weight, ShardedTensor) or weight._store.memory is not None for weight in weights))
    require(all(tensor.numel() for tensor in call.tensors))
    # Large weights are sent only if they are smaller than the rows that go in and come out.
    count = sum(weight.numel() for weight in weights)
    require(count * lead.itemsize <= ALWAYS_SENT_BYTES or lead.numel() // width >= min(width, count // width))
    back = site.dim - lead.ndim
    return call.each(site, lambda tensor: tensor.ndim + back if any(tensor is other for other in cut) else None)


def _layer(call: Call, mixed: int, width_axis: int = -1) -> Tensor:
    """A layer that mixes the last `mixed` axes of its input."""
    source = call.input
    site = call.site(source)
    require(site.dim < source.ndim - mixed)
    return site.assemble(_run(call, site, source, [source], source.shape[width_axis]), site.dim)


@rule(*named("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d"))
def convolution(call: Call) -> Tensor:
    require(call.input.ndim == call.get(1, "weight").ndim > 2)  # with one axis fewer, the first has the channels
    return _layer(call, call.input.ndim - 1, 1)


@rule(F.linear)
def linear(call: Call) -> Tensor:
    bias = call.get(2, "bias")
    require(call.input.shape[-1:] == call.get(1, "weight").shape[-1:] and (bias is None or bias.ndim < 2))
    return _layer(call, 1)


@rule(F.layer_norm, F.rms_norm)
def layer_norm(call: Call) -> Tensor:
    shape = call.get(1, "normalized_shape")
    require(isinstance(shape, (tuple, list)))
    return _layer(call, len(shape))


@rule(F.batch_norm)
def batch_norm(call: Call) -> Tensor:
    require(not call.get(5, "training"))
    return per_sample(call)


@rule(F.group_norm, F.instance_norm)
def norm_per_sample(call: Call) -> Tensor:
    require(call.func is F.group_norm or call.get(1, "running_mean") is None or not call.get(5, "use_input_stats"))
    require(math.prod(call.input.shape[2:]) > 1)  # torch may refuse a single value, which a shard of one row can be
    return per_sample(call)


@rule(torch.prelu, torch.stft)
def per_sample(call: Call) -> Tensor:
    require(call.input.ndim > 1)
    return _layer(call, call.input.ndim - 1)


@rule(torch.istft)
def istft(call: Call) -> Tensor:
    return _layer(call, 2)


@rule(F.grid_sample)
def grid_sample(call: Call) -> Tensor:
    source, grid = call.args
    site = call.site(source, grid)
    require(site.dim == 0 and source.shape[:1] == grid.shape[:1])
    return site.assemble(call.each(site, lambda _: 0), 0)


def _batched(call: Call, site: Site, lead: Tensor) -> list[Any]:
    """Stacks of matrices, with the rows on one of the axes that broadcast."""
    back = site.dim - lead.ndim
    sizes = {id(tensor): tensor.shape[back] for tensor in call.tensors if tensor.ndim >= -back}
    require(set(sizes.values()) <= {1, lead.shape[back]})
    return _run(call, site, lead, [t for t in call.tensors if sizes.get(id(t)) == lead.shape[back]], lead.shape[-1])


@rule(*named("matmul __matmul__ mm bmm mv"), torch.linalg.matmul)
def matmul(call: Call) -> Tensor:
    require(len(call.args) == len(call.tensors) == 2)
    left, right = call.args
    require(left.ndim and right.ndim and left.shape[-1] == right.shape[-min(2, right.ndim)])
    site = call.site(left, right)
    lead, other = (left, right) if placement(left) else (right, left)
    back, dim = site.dim - lead.ndim, site.dim + max(0, other.ndim - lead.ndim)
    if back < -2:
        require(call.op != "bmm" or len(left) == len(right))
        return site.assemble(_batched(call, site, lead), dim)
    require(lead.ndim > 1 and back == (-2 if lead is left else -1))  # the other axis is summed over
    results = _run(call, site, lead, [lead], left.shape[-1])
    return site.assemble(results, dim if lead is left else results[0].ndim - 1)


@rule(F.scaled_dot_product_attention)
def attention(call: Call) -> Tensor:
    query = call.get(0, "query")
    site = call.site(query)
    require(site.dim == 0 and query.ndim > 3 and not call.get(4, "dropout_p"))
    require(all(tensor.ndim <= query.ndim for tensor in call.tensors))
    return site.assemble(_batched(call, site, query), 0)
