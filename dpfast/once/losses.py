"""A loss that averages or sums over rows comes back once for each lane, however the call has run."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .. import rules
from ..rules import Pool
from ..watch import tags
from ..watch.tags import Partial, Tags

_MEAN = Partial(Pool.MEAN, is_loss=True)
_STATISTIC = Partial(Pool.OWN, is_loss=False, is_exact=False)


class Losses:
    """Follows pooled results through the plain ops that make a loss of them."""

    def __init__(self) -> None:
        self._tags = Tags()
        self.has_any = False
        self.paused = 0  # above 0, a loss is meant for the whole batch

    def pooled(self, tensor: Tensor, pool: Pool) -> None:
        if not self.paused:
            self.has_any = True
            self._tags.mark(tensor, Partial(pool, tensor.ndim == 0))

    def follow(self, op: Any, named: dict[str, Any], result: Any) -> None:
        operands: list[Any] = [(tensor, self._tags.of(tensor)) for _, tensor in rules.operands(named)]
        if not isinstance(result, Tensor) or not any(tag for _, tag in operands):
            return
        name = rules.name_of(op)
        if name in ("add", "sub") and any(tag == _MEAN for _, tag in operands):
            # A term that is a function of the whole batch is the same in each lane's entry, as a weight penalty is.
            operands = [(tensor, None if tag == _STATISTIC else tag) for tensor, tag in operands]
        tag = tags.combined(name, op.is_view, named, operands, lambda count: not count.requires_grad)
        # A sum that is scaled may be a mean by now. As one number, both its mean and its sum are right.
        if tag is None or self.paused or (tag.pool is Pool.SUM and name in ("mul", "div")):
            tag = _STATISTIC
        is_loss = tag.is_exact and (tag.is_loss or not result.ndim)
        self._tags.mark(result, Partial(tag.pool, is_loss, tag.is_exact), is_view=op.is_view)

    def clear(self) -> None:
        self._tags.clear()

    def by_lane(self, tensor: Tensor, lanes: int) -> Tensor:
        """With the mean of the entries, or for a sum their sum, equal to one device's value."""
        tag = self._tags.of(tensor)
        if type(tag) is not Partial or not tag.is_loss or tag.pool not in (Pool.SUM, Pool.MEAN):
            return tensor
        entries = tensor.expand(lanes, *tensor.shape)
        if tag.pool is Pool.SUM and (tensor.is_floating_point() or tensor.is_complex()):
            entries = entries / lanes
        elif tag.pool is Pool.SUM:
            entries = entries // lanes
            entries[0] += tensor % lanes
        return entries.flatten(0, min(tensor.ndim, 1)).contiguous()
