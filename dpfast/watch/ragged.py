"""Rows that a mask or a list of places picks, as a mixture of experts does. Each lane picks among its own."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..rules import Cut
from .tags import Batch, Numbers, Rows, Tag

Results = Callable[[int, Tensor], Tag]
_MASKS = 8  # that are remembered, to know an equal one again


class Picks:
    """Follows the ops that pick rows, and those that put them back."""

    def __init__(self, tag_of: Callable[[Tensor], Tag]) -> None:
        self._tag_of = tag_of
        self._masks: list[tuple[Tensor, Rows, Batch]] = []

    def follow(self, name: str, named: dict[str, Any]) -> Results | None:
        """None if it is no such op, or if it would mix rows."""
        source = named.get("self")
        if not isinstance(source, Tensor) or type(rows := self._tag_of(source)) is not Rows:
            return None
        if rows.numbers is not None:
            return self._columns(name, named, source, rows)
        if name == "nonzero":
            numbers = Numbers(rows.batch, source.shape[rows.cut.axis], rows.cut.axis if source.ndim > 1 else None)
            return _always(Rows(Cut(0), self._picked_by(source, rows), numbers))
        if name == "masked_select" and named["mask"].shape == source.shape and self._tag_of(named["mask"]) == rows:
            return _always(Rows(Cut(0), self._picked_by(named["mask"], rows)))
        if name == "masked_scatter" and named["mask"].shape == source.shape and self._tag_of(named["mask"]) == rows:
            picked = Rows(Cut(0), self._picked_by(named["mask"], rows))
            return _always(rows) if named["source"].ndim == 1 and self._tag_of(named["source"]) == picked else None
        if name in ("index_select", "index_add", "index_copy") and named["dim"] % source.ndim == rows.cut.axis:
            indices, values = [*[None] * rows.cut.axis, named["index"]], named.get("source")
        elif name in ("index", "index_put", "_index_put_impl"):
            indices, values = list(named["indices"]), named.get("values")
        else:
            return None
        if (found := self._indexed(source, rows, indices)) is None:
            return None
        picked, rank = found
        if values is None:
            return _always(picked)
        axis, tag = picked.cut.axis - rank + values.ndim, self._tag_of(values)
        fits = tag == dataclasses.replace(picked, cut=Cut(axis)) if tag else axis < 0 or values.shape[axis] == 1
        return _always(rows) if fits else None

    def _indexed(self, source: Tensor, rows: Rows, indices: list[Tensor | None]) -> tuple[Rows, int] | None:
        """What `source[indices]` is, and its rank."""
        used = {axis: index for axis, index in enumerate(indices) if index is not None}
        first, index = next(iter(used.items()))
        if index.dtype is torch.bool:
            tag = self._tag_of(index)
            if len(used) > 1 or type(tag) is not Rows or tag.batch is not rows.batch:
                return None
            if Cut(first + tag.cut.axis, tag.cut.outer) != rows.cut:
                return None
            return Rows(Cut(first), self._picked_by(index, tag)), source.ndim - index.ndim + 1
        places = self._tag_of(used[rows.cut.axis]) if rows.cut.axis in used else None
        if type(places) is not Rows or places.numbers != Numbers(rows.batch, source.shape[rows.cut.axis]):
            return None
        others = (self._tag_of(own) for axis, own in used.items() if axis != rows.cut.axis)
        if places.batch is rows.batch or any(own.ndim != 1 for own in used.values()):
            return None
        if any(tag != Rows(Cut(0), places.batch) for tag in others):
            return None
        is_adjacent = max(used) - first < len(used)
        return Rows(Cut(first if is_adjacent else 0), places.batch), source.ndim - len(used) + 1

    def _columns(self, name: str, named: dict[str, Any], table: Tensor, rows: Rows) -> Results | None:
        """Of the columns that `nonzero` gives, only one has the numbers of rows."""
        numbers = rows.numbers
        if numbers is None or numbers.column is None or name not in ("unbind", "select") or named["dim"] % 2 != 1:
            return None
        start = named.get("index", 0) % table.shape[1]
        own = numbers._replace(column=None)
        return lambda at, _: Rows(Cut(0), rows.batch, own if start + at == numbers.column else None)

    def _picked_by(self, mask: Tensor, rows: Rows) -> Batch:
        for known, tag, batch in self._masks:
            if tag == rows and known.dtype == mask.dtype and known.device == mask.device and torch.equal(known, mask):
                return batch
        batch = rows.batch.picked(int(mask.count_nonzero()), rows.cut == Cut(0))
        self._masks = [(mask.clone(), rows, batch), *self._masks[: _MASKS - 1]]
        return batch


def _always(tag: Tag) -> Results:
    return lambda *_: tag
