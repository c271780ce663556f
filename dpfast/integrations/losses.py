"""The whole batch's loss, from a model that computes its own in each lane.

The watch shows whether a loss is a sum or a mean over rows, and runs the call once if it is neither. But most losses
are means over the labels that are not ignored, of which each lane has another number. So the labels are followed to
the loss functions that they reach, which costs nothing in the model's other ops. Each lane hands back totals and
counts, and the division is done once, for the whole batch.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from .. import _torch, sharded, tree
from ..sharded import means
from ..watch.exact import Exact

_LOSSES = (*means.BY_CLASS, *means.BY_ELEMENT, F.ctc_loss)
_PRODUCTS = ("mul", "rmul", "imul")
_DIVISIONS = ("div", "truediv", "idiv", "itruediv")
_SIGNS = {"add": (1, 1), "radd": (1, 1), "iadd": (1, 1), "sub": (1, -1), "isub": (1, -1), "rsub": (-1, 1)}
_KEEPS = (
    "to",
    "float",
    "double",
    "half",
    "bfloat16",
    "type_as",
    "clone",
    "cpu",
    "cuda",
    "mean",
    "sum",
    "detach",
    "data",
)


class _Count(NamedTuple):
    """What a total is divided by: `max(labels, least) + extra`, of which only `labels` adds up over the lanes."""

    labels: Tensor
    least: float = 0.0
    extra: float = 0.0


@dataclasses.dataclass(frozen=True, eq=False)
class _Term:
    """One reduction in one lane: `value` is `total` over `count`, or just `total` if there is no count."""

    value: Tensor
    total: Tensor
    count: _Count | None

    def detached(self) -> _Term:
        return _Term(self.value.detach(), self.total.detach(), self.count)


@dataclasses.dataclass
class _LossParts:
    """Stands for a loss in an output. The entries of each tensor add up to the whole batch's value."""

    totals: tuple[Tensor, ...]
    counts: tuple[_Count | None, ...]


class _Tracked(Tensor):
    exact: Exact
    guarded: _Count | None = None  # for a count of labels that has been kept from zero

    @classmethod
    def of(cls, tensor: Tensor, exact: Exact) -> Any:
        with _torch.no_subclass_function():
            followed = tensor.as_subclass(cls)
        followed.exact = exact
        return followed

    @classmethod
    @_torch.never_compiled
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.l1_loss and "weight" not in kwargs:
            kwargs = kwargs | {"weight": _torch.l1_loss_weight()}
        name = getattr(func, "__name__", "").strip("_")
        operands = [tensor for value in (*args, *kwargs.values()) for tensor in _tensors(value)]
        kinds = set(map(type, operands))
        exact = next((operand.exact for operand in operands if isinstance(operand, _Tracked)), None)
        with _torch.no_subclass_function():
            if exact is None or func in torch.overrides.get_default_nowrap_functions():
                return func(*args, **kwargs)
            if name in _DIVISIONS and not kwargs and _is_quotient(*args):
                return _quotient(exact, func.__name__ in ("div_", "__idiv__", "__itruediv__"), *args)
            if func in _LOSSES and _is_mean(kwargs) and _Loss not in kinds:
                return _mean(exact, func, args, kwargs)
            for operand in operands:
                if type(operand) is _Loss:
                    operand.check()
            if args and (guarded := _guarded(exact, name, func, args, kwargs)) is not None:
                return guarded
            result = func(*args, **kwargs)
            if _Loss in kinds:
                name = func.__self__.__name__ if name == "get" else name  # type: ignore[attr-defined]
                return _combined(exact, name, result, args, kwargs)
            if any(type(operand) not in (Labels, Items) and operand.is_floating_point() for operand in operands):
                return result  # activations, such as the embeddings of labels that feed a decoder
            kind = Labels if Labels in kinds else Items
            if type(result) is tuple and len(_tensors(result)) == len(result):
                return tuple(kind.of(piece, exact) for piece in result)
            if not isinstance(result, Tensor):
                return result
            followed = result if type(result) is kind else kind.of(result, exact)
            followed.guarded = None
            return followed


class Labels(_Tracked):
    """Labels, and what is computed from them without the model's weights."""


class Items(_Tracked):
    """`num_items_in_batch`, which counts the labels of all lanes. What is divided by it is added up."""


class _Loss(_Tracked):
    """A number that is linear in some terms. To the watch each term is a mean over rows, and so must the rest be."""

    slopes: dict[_Term, Any] = {}
    had_grad = False

    def set_slopes(self, slopes: dict[_Term, Any]) -> None:
        self.slopes, self.had_grad = slopes, self.requires_grad

    def check(self) -> None:
        """The gradient of what an autograd Function returns does not pass through the terms."""
        with _torch.no_subclass_function():
            if self.requires_grad and not self.had_grad:
                self.exact.refuse("an autograd Function computes a mean over the labels")


def split_losses(output: Any, rows: int, exact: Exact) -> Any:
    """In a lane: `output` with plain tensors, and with totals and counts in place of each loss that has terms."""

    def change(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        slopes = {}
        if type(value) is _Loss:
            value.check()
            slopes = value.slopes
        exact.settle(value, has_counts=bool(slopes))
        with _torch.no_subclass_function():
            plain = value.as_subclass(Tensor) if isinstance(value, _Tracked) else value
        return _parts(exact, plain, slopes, rows) if slopes else plain

    return _replaced(tree.opened(output, "The output"), change, {})


def join_losses(output: Any) -> Any:
    """After the gather: `output` with the losses of the whole batch in place of their parts."""

    def change(value: Any) -> Any:
        if type(value) is not _LossParts:
            return value
        pairs = zip(value.totals, value.counts, strict=True)
        terms = (_added(total) if count is None else _added(total) / _divisor(count) for total, count in pairs)
        return functools.reduce(torch.add, terms)

    return _replaced(tree.opened(output, "The output"), change, {})


def _added(entries: Tensor) -> Tensor:
    return sharded.plain(entries).sum()


def _divisor(count: _Count) -> Tensor:
    labels = _added(count.labels)
    labels = labels.clamp(min=count.least) if count.least else labels
    return labels + count.extra if count.extra else labels


def _replaced(node: Any, change: Callable[[Any], Any], done: dict[int, Any]) -> Any:
    """A container is made anew only if one of its members is, so a caller's key-value cache stays its own."""
    if id(node) not in done:
        if type(node) is not tree.Node or type(node.source) is _LossParts:
            done[id(node)] = change(node.source if type(node) is tree.Node else node)
        else:
            new = [_replaced(child, change, done) for child in node.children]
            old = (child.source if type(child) is tree.Node else child for child in node.children)
            is_same = all(one is other for one, other in zip(new, old, strict=True))
            done[id(node)] = node.source if is_same else node.rebuild(new)
    return done[id(node)]


def _parts(exact: Exact, loss: Tensor, slopes: dict[_Term, Any], rows: int) -> _LossParts:
    with _torch.no_subclass_function(), exact.unfollowed():
        rest = _wide(loss) - sum(slope * _wide(term.value) for term, slope in slopes.items())
        totals = [rest * rows, *(slope * term.total for term, slope in slopes.items())]
        counts = [_Count(rest.new_full((), rows)), *(term.count for term in slopes)]
        parts = _LossParts(
            tuple(total.reshape(1) for total in totals),
            tuple(count and count._replace(labels=count.labels.reshape(1)) for count in counts),
        )
    for vector in (*parts.totals, *(count.labels for count in parts.counts if count)):
        exact.mark_as_sum(vector)
    return parts


def _is_mean(kwargs: dict[str, Any]) -> bool:
    """The deprecated `size_average` and `reduce` overrule `reduction`. Those calls are left to the watch."""
    is_current = kwargs.get("size_average") is None and kwargs.get("reduce") is None
    return is_current and kwargs["reduction"] in ("mean", "batchmean")


def _mean(exact: Exact, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    # These two divide by the sum of their weights in Python, where the watch would take that for a statistic.
    is_weighted = func in (F.mse_loss, F.l1_loss) and kwargs.get("weight") is not None
    with exact.counting():
        value = func(*args, **kwargs | {"reduction": "sum"} if is_weighted else kwargs)
    if is_weighted and not exact.is_sum(value):
        exact.refuse("a weighted error is no sum over the rows")
    with exact.unfollowed():
        count, wide = means.denominator(func, args, kwargs), means.wide(value.dtype)
        count = count.to(wide) if isinstance(count, Tensor) else value.new_full((), count, dtype=wide)
        value = (value / torch.where(count != 0, count, 1)).to(value.dtype) if is_weighted else value
        value = torch.where(count != 0, value, 0)  # the mean of a shard whose labels are all ignored is NaN
        term = _Term(value, _wide(value) * count, _Count(count))
    return _loss(exact, term)


def _guarded(exact: Exact, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
    """The result, if the call is like `mask.sum().clamp(min=1)` or `mask.sum() + 1e-8`, or a cast of such a count."""
    first, *numbers = *args, *kwargs.values()
    if type(first) is not Labels or first.ndim:
        return None
    is_floor = name in ("clamp", "clamp_min", "clip") and "max" not in kwargs
    is_cast = name in _KEEPS and first.guarded is not None
    is_guard = (is_floor or name in ("add", "radd")) and not func.__name__.removesuffix("__").endswith("_")
    if not (is_cast or (is_guard and [*map(type, numbers)] in ([int], [float]) and exact.is_sum(first))):
        return None
    with exact.unfollowed():
        result = Labels.of(func(*args, **kwargs), exact)
        if not is_cast:
            result.guarded = _Count(first.clone(), **{"least" if is_floor else "extra": numbers[0]})
        elif result.is_floating_point() or result.dtype == first.dtype:
            result.guarded = first.guarded
    exact.spoil(result)  # it is fit only for `_quotient`
    return result


def _is_quotient(total: Any, count: Any = None, *others: Any) -> bool:
    """As in `(losses * mask).sum() / mask.sum()`, or `losses.sum() / num_items_in_batch`."""
    if type(total) is not Tensor or type(count) not in (Labels, Items) or total.ndim or count.ndim:
        return False
    return total.is_floating_point()


def _quotient(exact: Exact, in_place: bool, total: Tensor, count: _Tracked) -> Tensor:
    if not (exact.is_sum(total) and (type(count) is Items or count.guarded or exact.is_sum(count))):
        exact.refuse("a number that is no sum over the rows is divided by a count, or by a number from the labels")
    with exact.unfollowed():
        if type(count) is Items:
            term = _Term(value := total / count, _wide(value), None)
        else:
            own, wide = count.guarded or _Count(count), _wide(total)
            own = own._replace(labels=own.labels.to(wide.dtype, copy=True))
            term = _Term(total / torch.where(count != 0, count, 1), wide, own)
        if in_place:
            total.copy_(term.value)
    if in_place:
        exact.spoil(total)
    return _loss(exact, term)


def _loss(exact: Exact, term: _Term) -> Tensor:
    with exact.unfollowed():
        loss = _Loss.of(term.value.clone(), exact)  # `loss += x` must spare the term
    loss.set_slopes({term: 1})
    exact.mark_as_mean(loss)
    return loss


def _combined(exact: Exact, name: str, result: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """An op on a loss. In-place ops return their first operand, so its slopes are replaced, never edited."""
    has_numbers = name == "setitem" or any(tensor.is_floating_point() for tensor in _tensors(result))
    if not has_numbers or name.startswith("new_") or name.endswith("_like"):  # these take only its dtype and device
        return result
    first, second = (*args, None)[:2]
    left, right = (operand.slopes if type(operand) is _Loss else {} for operand in (first, second))
    slopes: dict[_Term, Any] | None = None
    with exact.unfollowed():
        if not isinstance(result, Tensor) or result.ndim:
            pass
        elif name in _KEEPS:
            slopes = left
        elif name in _SIGNS and not kwargs:
            signs = _SIGNS[name]
            slopes = {term: signs[0] * left.get(term, 0) + signs[1] * right.get(term, 0) for term in left | right}
        elif name == "neg":
            slopes = {term: -slope for term, slope in left.items()}
        elif name in _PRODUCTS and not (left and right) and (left or result is not first):
            slopes = {term: slope * (second if left else first) for term, slope in (left or right).items()}
        elif name in _DIVISIONS and not right:
            slopes = {term: slope / second for term, slope in left.items()}
        if slopes and not result.requires_grad:
            slopes = {term.detached(): _detached(slope) for term, slope in slopes.items()}
    if slopes is None:
        exact.refuse(f"{name} computes with a mean over the labels")
    elif type(result) is not _Loss:
        plain, result = result, _Loss.of(result.clone(), exact)
        if plain is first:
            exact.spoil(args[0])
    if type(result) is _Loss:
        result.set_slopes(slopes or {})
    return result


def _detached(slope: Any) -> Any:
    return slope.detach() if isinstance(slope, Tensor) else slope


def _tensors(value: Any) -> list[Tensor]:
    return [member for member in (value if type(value) in (list, tuple) else [value]) if isinstance(member, Tensor)]


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(means.wide(tensor.dtype), copy=True)
