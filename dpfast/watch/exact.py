"""For callers that take one loss for the whole batch, as a trainer does, in place of one for each lane.

The wrapper lets any mean over rows out, since the user averages those. Here the lanes' values must give one device's:
sums are added, means are weighted by rows, and a mean that counts anything but rows makes the call run once, unless
the caller hands its total and its count back itself.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from .. import _torch, rules
from ..rules import Pool
from .frames import _local
from .tags import Own, Partial, Rows, Tag, Tainted
from .watched import Watched

_SCALINGS = frozenset(
    {"mul", "multiply", "rmul", "imul", "div", "divide", "true_divide", "truediv", "idiv", "itruediv"}
)
_LINEAR = (Pool.SUM, Pool.MEAN)


class Exact:
    """Serves one forward in one lane. It does nothing unless that forward is under the watch."""

    def __init__(self) -> None:
        watched: Watched | None = getattr(_local, "watched", None)
        self._watched = None if watched is None or watched.is_alone else watched
        self._mode: Any = None
        self._is_counting = False

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        """Around the user's forward, and the settling of its outputs. A recomputation comes too late to be checked."""
        if self._watched is None:
            yield
            return
        self._mode = _torch.operator_mode(self._operator)
        try:
            with _torch.pushed_modes((), [self._mode]):
                yield
        finally:
            self._watched = self._mode = None

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        """Around a mean whose count the caller knows."""
        self._is_counting = True
        try:
            yield
        finally:
            self._is_counting = False

    @contextlib.contextmanager
    def unfollowed(self) -> Iterator[None]:
        """Around the caller's own arithmetic on totals and counts."""
        if self._watched is not None:
            self._watched.paused += 1
        try:
            yield
        finally:
            if self._watched is not None:
                self._watched.paused -= 1

    def is_sum(self, tensor: Tensor) -> bool:
        """False if the watch knows that the lanes' values do not add up to one device's."""
        tag = self._tag(tensor)
        return not self._is_on or type(tag) is Own or (type(tag) is Partial and tag.pool is Pool.SUM and tag.is_exact)

    def refuse(self, reason: str) -> None:
        """The call must run once."""
        if self._watched is not None and self._is_on:
            self._watched.stop(reason)

    def mark_as_mean(self, tensor: Tensor) -> None:
        self._mark(tensor, Partial(Pool.MEAN, is_loss=True))

    def mark_as_sum(self, tensor: Tensor) -> None:
        """As an output it is then added up, since only a loss comes back once for each lane."""
        self._mark(tensor, Partial(Pool.SUM, is_loss=False))

    def spoil(self, tensor: Tensor) -> None:
        """One of the caller's means or counts has gone into a tensor that the caller cannot follow."""
        self._mark(
            tensor, Tainted("a mean over the labels, or their count, is used in a way that the trainer cannot follow")
        )

    def settle(self, output: Tensor, has_counts: bool) -> None:
        """Say how to join an output, or refuse it. With `has_counts`, the caller's own means are part of it."""
        if self._watched is None or not self._is_on:
            return
        tag, has_kernels = self._tag(output), self._watched.has_kernels
        if type(tag) is not Partial:
            if has_kernels and not output.ndim and not self._watched.has_items:
                self.refuse("a kernel computes a single number, which may be a sum or a mean")
        elif tag.pool is Pool.SUM and tag.is_exact and not has_counts:
            if self._watched.doubted is not None:  # which the watch lets pass where there are kernels
                self.refuse("a sum over the rows may have been divided by the batch size")
            self.mark_as_sum(output)
        elif tag.pool is not Pool.MEAN or output.ndim:
            self.refuse("an output is a statistic of the batch")

    @property
    def _is_on(self) -> bool:
        return self._watched is not None and self._watched.is_following

    def _tag(self, tensor: Tensor) -> Tag:
        with _torch.no_functions():
            return None if self._watched is None else self._watched.tags.of(tensor)

    def _mark(self, tensor: Tensor, tag: Tag) -> None:
        if self._watched is not None and self._is_on:
            with _torch.no_functions():
                self._watched.tags.mark(tensor, tag, is_view=True)

    def _operator(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if _torch.is_composite(op):
            with _torch.pushed_modes((), [self._mode]):
                return _torch.decompose(op, args, kwargs)
        with _torch.no_functions():
            if self._is_counting or not self._is_on:
                return op(*args, **kwargs)
            named = rules.bind(op, args, kwargs)
            given = [self._tag(tensor) for _, tensor in rules.operands(named)]
            result = op(*args, **kwargs)
            first = result[0] if isinstance(result, (list, tuple)) and result else result
        if isinstance(first, Tensor) and type(made := self._tag(first)) is Partial and made.pool in _LINEAR:
            self._judge(rules.name_of(op), "ignore_index" in named, given, made.pool)
        return result

    def _judge(self, name: str, ignores: bool, given: list[Tag], pool: Pool) -> None:
        assert self._watched is not None
        if any(type(tag) is Rows and tag.batch.source is not None for tag in given):
            self.refuse(f"{name} reduces rows that a mask has picked")
        has_sums = any(type(tag) is Partial and tag.pool is Pool.SUM for tag in given)
        if pool is Pool.MEAN and (ignores or has_sums):
            self.refuse(f"{name} averages by a count that does not come from the labels")
        # TorchScript and torch's own functions divide by sizes that the watch never sees, unless a `reduction` tells.
        site: Any = self._watched.site
        is_known = site is not None and (
            site[0].__name__.strip("_") in _SCALINGS or "mean" in site or "batchmean" in site
        )
        if has_sums and name in _SCALINGS and not is_known:
            self.refuse("a loss is divided by what may be the batch size")
