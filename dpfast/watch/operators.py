"""Follows the rows through each ATen op, and stops before the first one that replicas would get wrong.

The table of rules serves most ops. Rows that a mask or a list of places picks, as in a mixture of experts, are a batch
of their own, since each lane picks another number of them.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from .. import _torch, rules
from ..inputs import CHANGES
from ..rules import Cut, Pool
from .sizes import view_of_one_row
from .stop import Doubt
from .tags import Batch, Entry, Numbers, Own, Partial, Rows, Tag, Tags, Tainted, combined, storage_of
from .watched import Watched

Results = Callable[[int, Tensor], Tag]
_INDEXING = ("index", "index_put", "_index_put_impl")
_MASKS = 8  # that are remembered, to know an equal one again


class Picks:
    """Follows the ops that pick rows, and those that put them back."""

    def __init__(self, tags: Tags) -> None:
        self._tag_of, self._recipe_of = tags.of, tags.recipe
        self._masks: list[tuple[Tensor, tuple[Rows, int], Batch]] = []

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
        elif name in _INDEXING:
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
        key = rows, self._recipe_of(mask)
        for known, own, batch in self._masks:
            if own == key and known.dtype == mask.dtype and torch.equal(known, mask):
                return batch
        batch = rows.batch.picked(int(mask.count_nonzero()), rows.cut == Cut(0))
        self._masks = [(mask.clone(), key, batch), *self._masks[: _MASKS - 1]]
        return batch


def _always(tag: Tag) -> Results:
    return lambda *_: tag


_COPIES = ("_to_copy", "clone", "_unsafe_view", "repeat")
_VIEWS = ("view", "_unsafe_view", "_reshape_alias")
_ON_BOXES = ("roi_", "nms")  # ops of detection libraries, whose boxes name their image or suppress each other
_TAKES_ENTRY = ("select", "squeeze", "_local_scalar_dense")
# The comparisons of a tally that ask whether any row counts, or whether none does.
_ANY_OR_NONE = {
    **dict.fromkeys((("gt", 0), ("ne", 0), ("ge", 1)), Pool.MAX),
    **dict.fromkeys((("eq", 0), ("le", 0), ("lt", 1)), Pool.MIN),
}
_Operands = list[tuple[str, Tensor]]


class Operators:
    """The part of the watch that stands below autograd."""

    def __init__(self, watched: Watched) -> None:
        self._watched, self._tags = watched, watched.tags
        self._picks = Picks(watched.tags)
        self.mode = _torch.operator_mode(self._handle)

    def _handle(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        watched = self._watched
        watched.require_running()
        if _torch.is_composite(op):
            with _torch.pushed_modes((), [self.mode]):
                return _torch.decompose(op, args, kwargs)
        watched.depth += 1
        try:
            with _torch.no_functions():
                return self._run(op, args, kwargs)
        finally:
            watched.depth -= 1

    def _run(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        watched, tags = self._watched, self._tags
        name, named = rules.name_of(op), rules.bind(op, args, kwargs)
        given, written = rules.operands(named), rules.written(op)
        if watched.is_subtree and name != "lift_fresh" and not all(watched.has(tensor) for _, tensor in given):
            watched.stop("forward uses a tensor that all lanes would share")
        if not (op.is_view or name.endswith("_like") or name.startswith("new_")):
            for role, tensor in given:
                watched.use(tensor, is_read=role not in written)
        known = [tags.of(tensor) for _, tensor in given] if watched.is_following else []
        watched.has_scripts |= watched.site is None and any(known)
        if watched.site is None and watched.depth == 1 and not watched.paused:
            watched.beyond_ops("has an autograd Function, or calls compiled code")
            for _, tensor in given if watched.base is not None else ():  # in forward, and not in a probe
                watched.note_function(tensor)
        if torch.Tag.nondeterministic_seeded in op.tags and watched.is_following and _draws(named):
            watched.draw(named, given, any(known))
        for role, tensor in given if written else ():
            if role in written and id(storage_of(tensor)) in watched.cached:
                watched.beyond_ops("writes to a cache in place")
            if role in written and not watched.journal.is_new(tensor) and torch.Tag.inplace_view not in op.tags:
                watched.write(tensor, any(known))
            elif role in written and id(tensor) in watched.places and tensor.requires_grad:
                watched.stop("forward changes a weight's shape or memory in place")  # the lane has only an alias
            elif role in written and id(tensor) in watched.pieces and torch.Tag.inplace_view in op.tags:
                site: Any = watched.site
                if watched.is_following and not (site and site[0] in CHANGES):
                    watched.stop("forward changes an argument's shape or memory in place")
        hidden = rules.hidden_writes(op, named)
        if written or hidden:
            watched.journal.save(tensor for role, tensor in given if role in written or role in hidden)
        for role in hidden:
            watched.note_write(named[role])
        results: Results | None = None
        if op.namespace != "aten" and any(known):
            if Rows in map(type, known) and any(part in name for part in _ON_BOXES):
                watched.stop(f"{name} mixes rows")
            with _torch.pushed_modes((), [self.mode]):
                result = _torch.run_kernel(op, given[0][1].device, args, kwargs)
            results = self._foreign(name, given, known)
        else:
            results = self._judge(op, name, named, given, known) if any(known) else None
            result = op(*args, **kwargs)
        listed = [own for part in _listed(result) for own in _listed(part)]
        listed = listed if result is not None else [tensor for role, tensor in given if role in written]
        made = [own for own in listed if isinstance(own, Tensor)]
        watched.journal.after(op, made)
        is_measure = any(tags.memory(tensor).is_measure for _, tensor in given)
        constants = [repr(own) for own in named.values() if isinstance(own, (int, float, torch.dtype))]
        recipe = hash((op, *constants, *(tags.recipe(tensor) for _, tensor in given)))
        for at, tensor in enumerate(listed):
            if isinstance(tensor, Tensor):
                if results is not None:
                    tags.mark(tensor, results(at, tensor), is_view=op.is_view)
                elif op is torch.ops.aten.lift_fresh.default and watched.has_items:
                    tags.mark(tensor, Own())  # it may be made from the lane's items
                if not op.is_view:
                    memory = tags.memory(tensor)
                    if torch.Tag.inplace_view not in op.tags:
                        memory.recipe = hash((recipe, at))
                    memory.is_measure |= is_measure or (
                        results is not None and self._sums_fractions(tensor, given, known)
                    )
                    memory.is_blank = "empty" in name and tensor.numel() > 0 and not watched.paused
                    if memory.is_blank and watched.depth == 1:
                        watched.foreign_blanks.add(id(memory))
        return result

    def _sums_fractions(self, result: Tensor, given: _Operands, known: list[Tag]) -> bool:
        """To divide by such a sum, as a relative error does, takes no mean. The host waits."""
        if type(tag := self._tags.of(result)) is not Partial or tag.pool is not Pool.SUM:
            return False
        rows = (own for (_, own), tag in zip(given, known, strict=True) if type(tag) is Rows)
        return any(own.is_complex() or (own.is_floating_point() and own.frac().any()) for own in rows)

    def _judge(self, op: Any, name: str, named: dict[str, Any], given: _Operands, known: list[Tag]) -> Results | None:
        """Stop, or say what the results will be."""
        kinds = set(map(type, known))
        if name.startswith("new_") and name != "new_empty_strided":  # it reads no values, and its sizes show any rows
            return (lambda *_: Own()) if Own in kinds else None
        if Tainted in kinds:
            self._stop(next(tag.reason for tag in known if type(tag) is Tainted))
        if Entry in kinds:
            return self._entry(name, kinds)
        if Own in kinds:
            return self._own(name, named, known)
        if name in ("equal", "allclose") and Partial not in kinds:
            self._watched.read(Pool.MIN)
            return None
        if Rows not in kinds:
            return self._partial(op, name, named, given, known)
        if Partial in kinds:
            self._stop(f"{name} meets the rows with a statistic of the batch")
        picked = self._picks.follow(name, named)
        if (
            picked and self._watched.is_subtree
        ):  # a lane that gets none of them may raise, in a call that is not watched
            self._stop(f"{name} picks rows")
        return picked or self._rows(op, name, named, given, known)

    def _rows(self, op: Any, name: str, named: dict[str, Any], given: _Operands, known: list[Any]) -> Results:
        by_id = {id(tensor): tag for (_, tensor), tag in zip(given, known, strict=True) if tag}
        lead: Rows = next(iter(by_id.values()))
        batch = lead.batch
        if name == "_local_scalar_dense":
            self._stop("a row's value is read on the host")
        pools = self._watched.is_exact or (self._watched.is_subtree and lead.cut.axis != 0)  # as it does inline
        if "batch_norm" in name and named.get("training") and pools and lead.cut.axis != 1:
            self._stop("BatchNorm mixes rows")
        if any(tag.batch is not batch for tag in by_id.values()):
            self._stop(f"{name} meets rows with other rows")
        if batch.rows == 1 and name in _VIEWS and "size" in named and not lead.numbers:
            cut = view_of_one_row(given[0][1].shape, lead, named["size"]) or self._stop(f"{name} mixes rows")
            return lambda *_: Rows(cut, batch)
        # To the rules, an index that counts the rows has no cut, as on one device.
        cuts = {key: tag.cut for key, tag in by_id.items() if not (tag.numbers and name in _INDEXING)}
        layout = rules.find(op, named, lambda own: cuts.get(id(own)), batch.rows or 1) if cuts else None
        if layout is None:
            is_loop = name in ("select", "unbind") and named["dim"] % given[0][1].ndim == lead.cut.axis
            self._watched.stop(f"{name} mixes rows", Doubt.LOOP if is_loop else None)
        keeps_numbers = op.is_view or name in _COPIES
        for (role, tensor), tag, wanted in zip(given, known, layout.operands, strict=True):
            if tensor is layout.numbers:
                is_right = tag and tag.cut == wanted and tag.numbers and tag.numbers.batch is batch
            elif tag:
                is_right = tag.cut == wanted and (keeps_numbers or not tag.numbers)
            else:
                is_right = wanted is None or (name == "copy" and role == "self") or _is_uniform(tensor, wanted.axis)
            if not is_right:
                other = "a table" if not tag else "their numbers" if tag.numbers else "other rows"
                self._stop(f"{name} meets rows with {other}")
        numbers = lead.numbers if keeps_numbers else None
        is_tally = name == "count_nonzero" or (name == "sum" and given[0][1].dtype is torch.bool)
        if numbers and numbers.column is not None and name not in ("detach", "_to_copy", "clone"):
            self._stop(f"{name} meets rows with their numbers")

        def result(at: int, tensor: Tensor) -> Tag:
            found = layout.result(at, tensor.ndim)
            if isinstance(found, Cut):
                return Rows(found, batch, numbers)
            return None if found is Pool.OWN else Partial(found, tensor.ndim == 0, is_tally=is_tally)

        return result

    def _partial(self, op: Any, name: str, named: dict[str, Any], given: _Operands, known: list[Any]) -> Results | None:
        if known[0] and known[0].is_tally and len(given) == 1 and not rules.written(op):
            site: Any = self._watched.site
            if name == "_local_scalar_dense" and site is not None and site[0] is Tensor.__bool__:
                self._watched.read(Pool.MAX)
                return None
            other = named.get("other")
            if (type(other) is int or other == 0) and (pool := _ANY_OR_NONE.get((name, other))):  # a path shows those
                return _always(Partial(pool, known[0].is_loss))
        if name == "_local_scalar_dense":
            if given[0][1].dtype is not torch.bool or known[0].pool not in (Pool.MAX, Pool.MIN):
                self._stop("a statistic of the batch is read on the host")
            self._watched.read(known[0].pool)
            return None
        if name.endswith("_like"):
            return None
        operands = [(tensor, tag) for (_, tensor), tag in zip(given, known, strict=True)]
        tag = combined(name, op.is_view, named, operands, lambda own: not self._tags.memory(own).is_measure)
        if tag is None:
            self._stop(f"{name} computes with a statistic of the batch")
        if "self" in rules.written(op):
            target, old = operands[0]
            is_part = (storage := storage_of(target)) is not None and storage.nbytes() > target.nbytes
            if (is_part and target.ndim and not tag.is_loss) or (name == "copy" and old and old.pool is not tag.pool):
                self._stop("a statistic of the batch is written over other values")
        return lambda _, tensor: tag if tensor.ndim else dataclasses.replace(tag, is_loss=True)

    def _own(self, name: str, named: dict[str, Any], known: list[Tag]) -> Results:
        """The user has cut these by item, and they have no axis to follow. Stacked in order, they get one."""
        batch = self._watched.batch
        if name == "stack" and known == [Own(item) for item in range(batch.rows)]:
            return lambda _, tensor: Rows(Cut(named["dim"] % tensor.ndim), batch)
        items = {tag for tag in known if tag}
        tag = items.pop() if len(items) == 1 else Own()
        return lambda *_: tag

    def _entry(self, name: str, kinds: set[type]) -> Results | None:
        """Forward was written for replicas if it takes the entry out. If it meets the rows as it is, it is a table."""
        if name in _TAKES_ENTRY or Partial in kinds:
            self._watched.exempt()
            return None
        if name == "unbind":
            self._stop("forward loops over a table that has as many entries as there are lanes")
        if Rows in kinds or Own in kinds:
            self._stop(f"{name} meets rows with a table that has as many entries as there are lanes")
        return lambda *_: Entry()

    def _foreign(self, name: str, given: _Operands, known: list[Tag]) -> Results:
        """Another library's op has been followed inside, but its kernel may have written results unseen."""
        lead, tag = next((tensor, tag) for (_, tensor), tag in zip(given, known, strict=True) if tag)

        def result(_: int, tensor: Tensor) -> Tag:
            if (own := self._tags.of(tensor)) is not None or storage_of(tensor) is None:
                return own
            if any(type(own) is Own for own in known):
                return Own()
            if type(tag) is Rows and tensor.shape[: tag.cut.axis + 1] == lead.shape[: tag.cut.axis + 1]:
                return Rows(tag.cut, tag.batch)
            return Tainted(f"{name} is an op of another library, and its result has no axis for the rows")

        return result

    def _stop(self, reason: str) -> NoReturn:
        self._watched.stop(reason)


def _listed(result: Any) -> Sequence[Any]:
    return result if isinstance(result, (list, tuple)) else (result,)


def _draws(named: dict[str, Any]) -> bool:
    """Whether an op that can draw random numbers does so in this call."""
    return named.get("train", named.get("training", True)) is not False and named.get("dropout_p", 1) != 0


def _is_uniform(tensor: Tensor, axis: int) -> bool:
    """torch's own C++ makes zeros as long as the rows, whose length the watch never sees. The host waits."""
    if tensor.stride(axis) == 0 or tensor.shape[axis] < 2:
        return True
    return bool((tensor == tensor.narrow(axis, 0, 1)).all())
