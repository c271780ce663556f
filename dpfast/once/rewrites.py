"""Ops that have no rule, or not the one that is wanted, but run beside the shards when written in terms of others.

BatchNorm is the largest: it runs by lane, as in `nn.DataParallel`, unless it must see all rows. A rewrite that gives
None leaves its op as it is.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from .. import rules
from ..links import place
from ..rules import Cut, Pool
from .exchange import Copies
from .losses import Losses
from .spread import Dispatcher, Lanes, Unwrap, Wrap, is_spread


class Norms:
    """One call's. Its methods give None where the op is to run as it is."""

    def __init__(self) -> None:
        self.pools = 0  # above 0, BatchNorm sees all rows
        self._pooled: set[int] = set()  # the ids of those layers' state, since a checkpoint runs them again later
        self._differentiated: dict[str, Any] | None = None

    @property
    def may_pool(self) -> bool:
        return bool(self.pools or self._pooled)

    def forward(self, op: Any, args: Sequence[Any], cut: Cut | None, lanes: Lanes, can_keep_own: bool) -> Any:
        x, weight, _, running_mean, _, is_training = args[:6]
        if not is_training or cut is None or cut.axis == 1:
            return None
        if self.pools:
            self._pooled.update(id(own) for own in (weight, running_mean) if own is not None)
        is_named = self.pools or (self._pooled and not self._pooled.isdisjoint((id(weight), id(running_mean))))
        has_rows = cut.axis == 0 and not x.form.guess and lanes.devices[0] == lanes.home
        if has_rows and can_keep_own and not is_named and x.numel() // x.shape[1] * min(lanes.sizes) > sum(lanes.sizes):
            return None
        return _pooled_forward(rules.name_of(op), rules.bind(op, args, {}))

    def backward(self, named: dict[str, Any], cut: Cut | None) -> Any:
        self._differentiated = None
        if not named.get("train", True) or (cut is not None and cut.axis == 1):
            return None
        if not is_spread(named["save_mean"]):
            return _pooled_backward(named)
        self._differentiated = named if torch.is_grad_enabled() else None
        return None

    def differentiable(self, grads: Sequence[Tensor | None], _: Any) -> tuple[Tensor | None, ...] | None:
        """A hook for BatchNorm's node. Torch's second derivative would take the statistics for the whole batch's."""
        if (named := self._differentiated) is None:
            return None
        self._differentiated = None
        given, weight = named["input"], named["weight"]
        run, cut, lanes = given.run, given.cut, []
        for part, grad in zip(Unwrap.apply(run, cut, given), Unwrap.apply(run, cut, _grad_of(named)), strict=True):
            x, axes, _, _ = _prepared(part)
            variance, mean = torch.var_mean(x, axes, correction=0)
            own = None if weight is None else place(weight, part.device, run.route)
            lanes.append(_norm_gradients(part, grad, own, mean, (variance + _eps_of(named)).rsqrt()))
        inputs, *others = zip(*lanes, strict=True)
        totals = (sum(place(term, given.device, run.route) for term in terms) for terms in others)
        found: tuple[Any, ...] = Wrap.apply(run, cut, *inputs), *totals
        return tuple(None if old is None else new for old, new in zip(grads, found, strict=False))


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _pooled_forward(name: str, named: dict[str, Any]) -> tuple[Tensor, ...]:
    given = named["input"]
    x, axes, shape, count = _prepared(given)
    mean = x.mean(axes)
    centred = x - mean.view(shape)
    variance = centred.square().mean(axes)
    scale = (variance + _eps_of(named)).rsqrt()
    momentum = named.get("momentum", named.get("exponential_average_factor"))
    for role, value in (("running_mean", mean), ("running_var", variance * (count / max(count - 1, 1)))):
        if named[role] is not None:
            given.run.copies.forget(named[role])
            named[role].lerp_(value.to(named[role].dtype), momentum)
    centred.mul_((scale if named["weight"] is None else scale * named["weight"]).view(shape))
    if named["bias"] is not None:
        centred.add_(named["bias"].view(shape))
    reserve = (mean.new_empty(0, dtype=torch.uint8),) if name == "cudnn_batch_norm" else ()
    return centred.to(given.dtype), mean, scale, *reserve


def _pooled_backward(named: dict[str, Any]) -> tuple[Tensor | None, ...]:
    scale: Any = named.get("save_invstd", named.get("save_var"))
    grads = _norm_gradients(named["input"], _grad_of(named), named["weight"], named["save_mean"], scale)
    wanted = named.get("output_mask", [True] * 3)
    return tuple(own if is_wanted else None for own, is_wanted in zip(grads, wanted, strict=True))


def _norm_gradients(
    given: Tensor, grad: Tensor, weight: Tensor | None, mean: Tensor, scale: Tensor
) -> tuple[Tensor, ...]:
    """Of the input, the weight and the bias."""
    x, axes, shape, count = _prepared(given)
    grad, normal = grad.to(x.dtype), (x - mean.view(shape)) * scale.view(shape)
    bias_grad, weight_grad = grad.sum(axes), (grad * normal).sum(axes)
    centred = (normal * (weight_grad / -count).view(shape)).sub_((bias_grad / count).view(shape)).add_(grad)
    input_grad = centred * (scale if weight is None else scale * weight).view(shape)
    dtype = x.dtype if weight is None else weight.dtype
    return input_grad.to(given.dtype), weight_grad.to(dtype), bias_grad.to(dtype)


def _prepared(x: Tensor) -> tuple[Tensor, list[int], list[int], int]:
    """In float32 or wider, with the axes to pool, the shape of a statistic, and how many values go into it."""
    return _widened(x), [0, *range(2, x.ndim)], [1, -1, *[1] * (x.ndim - 2)], x.numel() // x.shape[1]


def _grad_of(named: dict[str, Any]) -> Any:
    return named.get("grad_out", named.get("grad_output"))


def _eps_of(named: dict[str, Any]) -> Any:
    return named.get("eps", named.get("epsilon"))


aten = torch.ops.aten


class Rewriter(Dispatcher, Protocol):
    """What a rewrite needs of the engine."""

    copies: Copies
    losses: Losses | None
    norms: Norms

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
    x = _widened(given)
    mean = x.mean(axes, keepdim=True)
    variance = (x - mean).square_().sum(axes, keepdim=named["keepdim"]) / freedom
    result = (variance.sqrt() if name.startswith("std") else variance).to(given.dtype)
    return (result, mean.reshape(result.shape).to(given.dtype)) if name.endswith("mean") else result


def _length(engine: Rewriter, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The Euclidean norm."""
    named = rules.bind(op, args, kwargs)
    if named["ord"] != 2 or named["dtype"] is not None or (axes := _rows_pooled(engine, named)) is None:
        return None
    return _widened(named["self"]).square().sum(axes, keepdim=named["keepdim"]).sqrt().to(named["self"].dtype)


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
