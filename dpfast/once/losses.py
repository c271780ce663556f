"""Whether a number that forward returns is a mean over the rows or a sum. Either comes back once for each lane.

The loop's `losses.sum() / n_gpus` is right only if a mean's entries are each the whole value, and its `losses.sum()`
only if a sum's are each a share. The ops tell the two apart until Python scales one: in `total / 8`, the 8 may be the
batch size or a constant. So in the first call of a kind, forward gets the batch size as an `int` that marks what is
computed from it. Where that leaves a doubt, the loss is one number, whose mean and sum are both right.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import sys
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch, rules
from ..rules import Cut, Pool
from ..watch import tags
from ..watch.frames import Shadows, len_marker
from ..watch.path import is_ours, site_of
from ..watch.tags import Batch, Partial, Rows, Tags
from .marks import Marks, users_globals
from .spread import Guess, Spread


class _Scaled(Partial):
    """A sum times a number that may hold the batch size."""


_MEAN = Partial(Pool.MEAN, is_loss=True)
_STATISTIC = Partial(Pool.OWN, is_loss=False, is_exact=False)
_PICKED = Batch((0,))
_SIGNS = {
    **dict.fromkeys(("mul", "mul_", "multiply", "__mul__", "__rmul__", "__imul__"), 1),
    **dict.fromkeys(("div", "div_", "divide", "true_divide", "__truediv__", "__itruediv__", "__idiv__"), -1),
}
_CALLER = 3  # frames between `Losses.called` and the code that has called torch
_RESCALED = {(Pool.SUM, -1): Pool.MEAN, (Pool.MEAN, 1): Pool.SUM}


@dataclasses.dataclass
class Scalings:
    """What the batch size has been seen to do in one kind of call."""

    powers: dict[Hashable, int] = dataclasses.field(default_factory=dict)  # in the factor of each call that scales
    unknown: set[Hashable] = dataclasses.field(default_factory=lambda: {None})  # calls whose factor is yet to be seen
    doubted: set[Pool] = dataclasses.field(default_factory=set)  # the rows are scaled before they are pooled


class Losses:
    """Follows one call's pooled results through the plain ops that make a loss of them."""

    def __init__(self, scalings: Scalings) -> None:
        self._tags, self._scalings = Tags(), scalings
        self._turns: collections.Counter[Hashable] = collections.Counter()
        self._marks: Marks | None = None
        self.has_any = False
        self.paused = 0  # above 0, a loss is meant for the whole batch

    @contextlib.contextmanager
    def following(self, modules: Sequence[nn.Module], arguments: Sequence[Any]) -> Iterator[None]:
        """Around forward."""
        if self.paused or not self._scalings.unknown:
            yield
            return
        marks, shadows, outer, spaces = Marks(), Shadows(), len_marker.get(), users_globals(modules)
        try:
            self._marks = marks
            len_marker.set(functools.partial(self._marked_length, marks))
            for space in spaces:
                shadows.add(space, "len")
            yield
            self._scalings.unknown.discard(None)
        finally:
            self._marks = None
            len_marker.set(outer)
            shadows.remove()
            marks.close([*arguments, *map(vars, modules), *spaces])

    def pooled(self, tensor: Tensor, pool: Pool) -> None:
        if not self.paused:
            self.has_any = True
            self._tags.mark(tensor, Partial(pool, tensor.ndim == 0))

    def picked(self, tensor: Tensor) -> None:
        """It is plain, and its first axis has the rows that a mask has picked."""
        self.has_any = True
        self._tags.mark(tensor, Rows(Cut(0), _PICKED))

    def called(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any, base: Any) -> Any:
        """Takes each torch call of forward, and gives the result that forward is to see."""
        name = getattr(func, "__name__", "")
        if (self._marks is None and name not in _SIGNS and "reduction" not in kwargs) or self.paused:
            return result
        with _torch.no_functions():
            averages = kwargs.get("reduction") in ("mean", "batchmean") and kwargs.get("size_average") is not False
            if averages and type(result) is Tensor and not result.ndim:
                if type(self._tags.of(result)) is not Partial:  # torch has divided by the size itself
                    self.pooled(result, Pool.MEAN)
            elif name in _SIGNS and len(args) == 2 and self._is_scaling(name, args, result):
                self._scale(site_of(func, (), {}, base), _SIGNS[name], args, result)
            elif self._marks is not None and args and not is_ours(sys._getframe(_CALLER)):
                name = func.__self__.__name__ if name == "__get__" else name
                return self._marked(self._marks, name, args, kwargs, result)
        return result

    def _is_scaling(self, name: str, args: Sequence[Any], result: Any) -> bool:
        """Of a loss, by a number. It notes rows that are scaled in its place, as in `(losses / len(x)).sum()`."""
        first, factor = args if isinstance(args[0], Tensor) else args[::-1]
        if isinstance(factor, Tensor):
            is_share = _SIGNS[name] < 0 and self.has_any and type(factor) is Tensor and self._pool(factor) is Pool.SUM
            power = int(is_share)
        elif type(result) is Tensor and self.has_any and self._pool(result) in (Pool.SUM, Pool.MEAN):
            return True
        else:
            power = self._marks.power_of(factor) if self._marks else 0
        if power and type(first) is Spread:
            self._scalings.doubted.add(Pool.SUM if power * _SIGNS[name] < 0 else Pool.MEAN)
        return False

    def _scale(self, site: Hashable, sign: int, args: Sequence[Any], result: Tensor) -> None:
        known, key = self._scalings, (site, self._turns[site])
        self._turns[site] += 1
        if self._marks is not None:
            known.powers[key] = sign * sum(map(self._marks.power_of, args))
            known.unknown.discard(key)
        if key not in known.powers:
            known.unknown.add(key)
        elif power := known.powers[key]:
            tag: Any = self._tags.of(result)
            pool = _RESCALED.get((tag.pool, power))
            self._tags.mark(result, Partial(pool, tag.is_loss) if pool and tag.is_exact else _STATISTIC)

    def _marked(self, marks: Marks, name: str, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Any:
        """A size that follows the rows, or a count of them that Python reads."""
        if name in ("item", "__float__") and type(args[0]) is Tensor and not args[0].requires_grad:
            is_count = type(self._tags.of(args[0])) is Partial and self._pool(args[0]) is Pool.SUM
            return (marks.exact if name == "__float__" else marks.make)(result, 1) if is_count else result
        if name not in ("shape", "size", "numel") or (axis := self._axis(args[0])) is None:
            return result
        if type(result) is torch.Size:
            return torch.Size([marks.make(size, int(at == axis)) for at, size in enumerate(result)])
        dim = (*args[1:], *kwargs.values(), axis)[0]
        return marks.make(result, int(type(dim) is int and dim % args[0].ndim == axis))

    def _marked_length(self, marks: Marks, tensor: Tensor, length: int) -> Any:
        with _torch.no_functions():
            return marks.make(length, int(self._axis(tensor) == 0))

    def _axis(self, tensor: Any) -> int | None:
        cut = self.picked_cut(tensor) if type(tensor) is Tensor else None
        if type(tensor) is Spread and hasattr(tensor, "run") and tensor.form.guess is not Guess.ANY:
            cut = tensor.cut
        return None if cut is None else cut.axis

    def picked_cut(self, tensor: Tensor) -> Cut | None:
        return tag.cut if type(tag := self._tags.of(tensor)) is Rows else None

    def _pool(self, tensor: Tensor) -> Pool | None:
        return getattr(self._tags.of(tensor), "pool", None)

    def follow(self, op: Any, named: dict[str, Any], result: Any) -> None:
        """Takes each op on plain tensors."""
        operands: list[Any] = [(tensor, self._tags.of(tensor)) for _, tensor in rules.operands(named)]
        if not isinstance(result, Tensor) or not any(tag for _, tag in operands):
            return
        name, kinds = rules.name_of(op), {type(tag) for _, tag in operands}
        if name in ("add", "sub") and any(tag == _MEAN for _, tag in operands):
            # A term that is a function of the whole batch is the same in each lane's entry, as a weight penalty is.
            operands = [(own, None if tag == _STATISTIC or type(tag) is _Scaled else tag) for own, tag in operands]
            kinds.discard(_Scaled)
        if kinds <= {Partial, _Scaled, type(None)}:
            tag: Any = tags.combined(name, op.is_view, named, operands, lambda count: not count.requires_grad)
        else:
            tag = self._of_picked(op, named, operands, result) if kinds <= {Rows, type(None)} else None
        if tag is None or self.paused:
            tag = _STATISTIC
        if type(tag) is not Rows:
            is_scaled = tag.pool is Pool.SUM and (name in ("mul", "div") or _Scaled in kinds)
            is_loss = tag.is_exact and (tag.is_loss or not result.ndim)
            tag = (_Scaled if is_scaled else Partial)(tag.pool, is_loss, tag.is_exact)
        self._tags.mark(result, tag, is_view=op.is_view)

    def _of_picked(self, op: Any, named: dict[str, Any], operands: list[Any], result: Tensor) -> Rows | Partial | None:
        lead, (axis, outer) = next((own, tag.cut) for own, tag in operands if tag)
        layout = rules.find(op, named, self.picked_cut, max(lead.shape[axis] // outer, 1))
        if layout is None or not layout.is_exact:
            return None
        place = layout.result(0, result.ndim)
        return Rows(place, _PICKED) if isinstance(place, Cut) else Partial(place, False)

    def clear(self) -> None:
        self._tags.clear()

    def by_lane(self, tensor: Tensor, lanes: int) -> Tensor:
        """With the mean of the entries, or for a sum their sum, equal to one device's value."""
        tag = self._tags.of(tensor)
        known = {Pool.SUM, Pool.MEAN} - self._scalings.doubted
        if type(tag) is not Partial or not tag.is_loss or tag.pool not in known:
            return tensor
        entries = tensor.expand(lanes, *tensor.shape)
        if tag.pool is Pool.SUM and (tensor.is_floating_point() or tensor.is_complex()):
            entries = entries / lanes
        elif tag.pool is Pool.SUM:
            entries = entries // lanes
            entries[0] += tensor % lanes
        return entries.flatten(0, min(tensor.ndim, 1)).contiguous()
