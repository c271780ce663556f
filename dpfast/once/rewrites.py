"""Ops that run beside the shards only when they are written in terms of others. None leaves an op as it is."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from .. import rules
from ..rules import Cut, Pool
from . import norms
from .copies import Copies
from .losses import Losses
from .spread import Dispatcher, is_spread

aten = torch.ops.aten


class Rewriter(Dispatcher, Protocol):
    """What a rewrite needs of the engine."""

    copies: Copies
    losses: Losses | None
    norms: norms.Norms

    def cut_of(self, tensor: Any) -> Cut | None: ...

    def can_keep_own(self) -> bool: ...


def _weighted_mean(engine: Rewriter, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """`nll_loss` averages over the targets that are not ignored."""
    if len(args) < 4 or args[3] != 1:
        return None
    total, weight = op(*args[:3], 2, *args[4:], **kwargs)
    mean = total / weight
    if engine.losses is not None and not is_spread(mean):
        engine.losses.pooled(mean, Pool.MEAN)
    return mean, weight


def _squeeze(engine: Rewriter, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A shard of one row must keep its axis."""
    if not args[0].ndim:
        return None
    asked = list(range(args[0].ndim)) if len(args) < 2 else args[1] if isinstance(args[1], list) else [args[1]]
    dims = [dim for dim in asked if args[0].shape[dim] == 1]
    return None if op is aten.squeeze.dims and dims == asked else aten.squeeze.dims(args[0], dims)


def _reshape_in_place(engine: Rewriter, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The tensor becomes a view of what it was."""
    args[0].rebind(getattr(aten, rules.name_of(op))(*args, **kwargs))
    return args[0]


def _add_to_table(engine: Rewriter, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A plain table that is smaller than the rows gets the sum of what the lanes would add to it."""
    name, named = rules.name_of(op), rules.bind(op, args, kwargs)
    table, *others = (own for _, own in rules.operands(named))
    if is_spread(table) or not named.get("accumulate", True) or table.layout != torch.strided:
        return None
    if table.nbytes * len(engine.lanes.sizes) > sum(own.nbytes for own in others):
        return None
    total = aten.index_put(*args[:3], True) if "index_put" in name else getattr(aten, name)(*args, **kwargs)
    engine.copies.forget(table)
    return table.copy_(total)


def _rows_pooled(engine: Rewriter, named: dict[str, Any]) -> list[int] | None:
    """The axes of a reduction of real numbers, if the rows lie on one of them."""
    x, cut = named["self"], engine.cut_of(named["self"])
    dims = named["dim"] or range(x.ndim)
    if cut is None or not x.is_floating_point() or not all(-x.ndim <= dim < x.ndim for dim in dims):
        return None
    return list(dims) if cut.axis in (dim % x.ndim for dim in dims) else None


def _variance(engine: Rewriter, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    name, named = rules.name_of(op), rules.bind(op, args, kwargs)
    if (axes := _rows_pooled(engine, named)) is None:
        return None
    given, correction = named["self"], 1 if named["correction"] is None else named["correction"]
    if (freedom := math.prod(given.shape[axis] for axis in axes) - correction) <= 0:
        return None
    x = norms.widened(given)
    mean = x.mean(axes, keepdim=True)
    variance = (x - mean).square_().sum(axes, keepdim=named["keepdim"]) / freedom
    result = (variance.sqrt() if name.startswith("std") else variance).to(given.dtype)
    return (result, mean.reshape(result.shape).to(given.dtype)) if name.endswith("mean") else result


def _length(engine: Rewriter, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The Euclidean norm."""
    named = rules.bind(op, args, kwargs)
    if named["ord"] != 2 or named["dtype"] is not None or (axes := _rows_pooled(engine, named)) is None:
        return None
    return norms.widened(named["self"]).square().sum(axes, keepdim=named["keepdim"]).sqrt().to(named["self"].dtype)


def _batch_norm(engine: Rewriter, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return engine.norms.forward(op, args, engine.cut_of(args[0]), engine.lanes, engine.can_keep_own())


def _batch_norm_backward(engine: Rewriter, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    named = rules.bind(op, args, kwargs)
    return engine.norms.backward(named, engine.cut_of(named["input"]))


def _each(names: str, rewrite: Callable[..., Any]) -> dict[Any, Callable[..., Any]]:
    """Each is `name.overload`, or a name for its default overload."""
    pairs = (f"{name}.default".split(".")[:2] for name in names.split())
    return {getattr(getattr(aten, name), overload): rewrite for name, overload in pairs}


REWRITES: dict[Any, Callable[[Rewriter, Any, Sequence[Any], dict[str, Any]], Any]] = {
    **_each("nll_loss_forward nll_loss2d_forward", _weighted_mean),
    **_each("squeeze squeeze.dim squeeze.dims", _squeeze),
    **_each("squeeze_ squeeze_.dim squeeze_.dims unsqueeze_ transpose_ t_ as_strided_", _reshape_in_place),
    **_each("index_add_ scatter_add_ index_put_ _index_put_impl_", _add_to_table),
    **_each("var.correction std.correction var_mean.correction std_mean.correction", _variance),
    **_each("linalg_vector_norm", _length),
    **_each("native_batch_norm cudnn_batch_norm", _batch_norm),
    **_each("native_batch_norm_backward cudnn_batch_norm_backward", _batch_norm_backward),
}
