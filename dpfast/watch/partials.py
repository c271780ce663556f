"""What can be done to a sum, a mean or an extreme over one lane's rows, so that pooling still gives one device's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..rules import Pool
from .tags import Partial

_LINEAR = (Pool.SUM, Pool.MEAN)
_OPPOSITE = {Pool.MAX: Pool.MIN, Pool.MIN: Pool.MAX}
_COPIES = frozenset({"clone", "_to_copy", "_unsafe_view", "copy", "repeat"})
_REDUCTIONS = {
    **dict.fromkeys(("sum", "mean"), _LINEAR),
    **dict.fromkeys(("any", "amax", "max", "_is_any_true"), (Pool.MAX,)),
    **dict.fromkeys(("all", "amin", "min", "_is_all_true"), (Pool.MIN,)),
}
_RISING = frozenset({"gt", "ge", "greater", "greater_equal"})
_FALLING = frozenset({"lt", "le", "less", "less_equal", "neg", "logical_not", "bitwise_not"})
_FLOORS = frozenset({"clamp", "clamp_min", "maximum"})
_JOINING = {"logical_or": Pool.MAX, "bitwise_or": Pool.MAX, "logical_and": Pool.MIN, "bitwise_and": Pool.MIN}


def combined(
    name: str,
    is_view: bool,
    named: dict[str, Any],
    operands: Sequence[tuple[Tensor, Partial | None]],
    is_count: Callable[[Tensor], bool],
) -> Partial | None:
    """The result of an op whose operands are partial or the same in all lanes. None if no pooling would give it.

    `is_count` tells whether a sum may stand for a number of rows, as that of a mask does.
    """
    tags = [tag for _, tag in operands if tag is not None]
    first, pools = tags[0], {tag.pool for tag in tags}
    is_loss = all(tag.is_loss for tag in tags)
    if name == "_to_copy" and first.pool in _LINEAR and _rounds(operands[0][0].dtype, named["dtype"]):
        return None
    if is_view or name in _COPIES:
        return tags[-1]
    most = max(tensor.numel() for tensor, tag in operands if tag is not None)
    is_loss &= all(tensor.numel() <= most for tensor, _ in operands)  # times a table, it is a table
    if name == "div" and len(operands) == 2 and operands[1][1] is not None:
        (_, total), (count, _) = operands
        is_ratio = total and total.is_exact and pools == {Pool.SUM} and count.numel() == 1 and is_count(count)
        return Partial(Pool.MEAN, is_loss) if is_ratio and not named.get("rounding_mode") else None
    counts = pools == {Pool.SUM} and len(tags) == 1 and is_count(next(own for own, tag in operands if tag))
    if counts and (name in _FLOORS or (name == "add" and not _adds_nothing(named, operands))):
        return Partial(Pool.SUM, is_loss, is_exact=False)
    if not all(tag.is_exact for tag in tags):
        return None
    if name in ("stack", "cat") and is_loss:
        return Partial(first.pool if len(pools) == 1 else Pool.OWN, True)
    if len(pools) > 1:
        return None
    if name in _REDUCTIONS:
        return Partial(first.pool, is_loss) if first.pool in _REDUCTIONS[name] and len(operands) == 1 else None
    if name in ("isnan", "isinf") and first.pool in _LINEAR:
        return Partial(Pool.MAX, is_loss)
    if first.pool in _LINEAR:
        return Partial(first.pool, is_loss) if _is_linear(name, named, operands, first.pool) else None
    if name in _JOINING:
        return first if _JOINING[name] is first.pool or len(tags) == 1 else None
    if operands[0][1] is None or len(tags) > 1 or first.pool is Pool.OWN:
        return None
    return first if name in _RISING else Partial(_OPPOSITE[first.pool], is_loss) if name in _FALLING else None


def _rounds(source: torch.dtype, target: torch.dtype | None) -> bool:
    return target is not None and not torch.can_cast(source, target)


def _is_linear(name: str, named: dict[str, Any], operands: Sequence[tuple[Tensor, Any]], pool: Pool) -> bool:
    if name in ("add", "sub", "rsub"):
        return pool is Pool.MEAN or _adds_nothing(named, operands)
    if name == "mul":
        return sum(tag is not None for _, tag in operands) == 1
    return name == "neg" or (name == "div" and not named.get("rounding_mode"))


def _adds_nothing(named: dict[str, Any], operands: Sequence[tuple[Tensor, Any]]) -> bool:
    """Each lane would add the same term to its sum, which only zero can bear."""
    other = named.get("other", 0)
    terms = (tensor for tensor, tag in operands if tag is None)
    return (isinstance(other, Tensor) or other == 0) and not any(own.requires_grad or own.any() for own in terms)
