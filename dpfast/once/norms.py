"""BatchNorm by lane, as in `nn.DataParallel`, or over all rows in ops that run beside the shards."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import rules
from ..links import place
from ..rules import Cut
from .spread import Lanes, Unwrap, Wrap, is_spread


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
        has_rows = cut.axis == 0 and not x.form.is_guess and lanes.devices[0] == lanes.home
        if has_rows and can_keep_own and not is_named and x.numel() // x.shape[1] * min(lanes.sizes) > sum(lanes.sizes):
            return None
        return _forward(rules.name_of(op), rules.bind(op, args, {}))

    def backward(self, named: dict[str, Any], cut: Cut | None) -> Any:
        self._differentiated = None
        if not named.get("train", True) or (cut is not None and cut.axis == 1):
            return None
        if not is_spread(named["save_mean"]):
            return _backward(named)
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
            lanes.append(_gradients(part, grad, own, mean, (variance + _eps_of(named)).rsqrt()))
        inputs, *others = zip(*lanes, strict=True)
        totals = (sum(place(term, given.device, run.route) for term in terms) for terms in others)
        found: tuple[Any, ...] = Wrap.apply(run, cut, *inputs), *totals
        return tuple(None if old is None else new for old, new in zip(grads, found, strict=False))


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _forward(name: str, named: dict[str, Any]) -> tuple[Tensor, ...]:
    given = named["input"]
    x, axes, shape, count = _prepared(given)
    mean = x.mean(axes)
    centred = x - mean.view(shape)
    variance = centred.square().mean(axes)
    scale = (variance + _eps_of(named)).rsqrt()
    momentum = named.get("momentum", named.get("exponential_average_factor"))
    for role, value in (("running_mean", mean), ("running_var", variance * (count / max(count - 1, 1)))):
        if named[role] is not None:
            named[role].lerp_(value.to(named[role].dtype), momentum)
            given.run.copies.forget(named[role])
    centred.mul_((scale if named["weight"] is None else scale * named["weight"]).view(shape))
    if named["bias"] is not None:
        centred.add_(named["bias"].view(shape))
    reserve = (mean.new_empty(0, dtype=torch.uint8),) if name == "cudnn_batch_norm" else ()
    return centred.to(given.dtype), mean, scale, *reserve


def _backward(named: dict[str, Any]) -> tuple[Tensor | None, ...]:
    scale: Any = named.get("save_invstd", named.get("save_var"))
    grads = _gradients(named["input"], _grad_of(named), named["weight"], named["save_mean"], scale)
    wanted = named.get("output_mask", [True] * 3)
    return tuple(own if is_wanted else None for own, is_wanted in zip(grads, wanted, strict=True))


def _gradients(given: Tensor, grad: Tensor, weight: Tensor | None, mean: Tensor, scale: Tensor) -> tuple[Tensor, ...]:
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
    return widened(x), [0, *range(2, x.ndim)], [1, -1, *[1] * (x.ndim - 2)], x.numel() // x.shape[1]


def _grad_of(named: dict[str, Any]) -> Any:
    return named.get("grad_out", named.get("grad_output"))


def _eps_of(named: dict[str, Any]) -> Any:
    return named.get("eps", named.get("epsilon"))
