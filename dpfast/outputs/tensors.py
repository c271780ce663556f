"""Joins the tensors of an output, in the way that the watch has found or the user has named.

Each gets a slot. Plain ones are gathered together in the end, and large ones stay on the lanes.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .. import _torch, sharded
from ..devices import CPU
from ..findings import FindingLog
from ..links import Route, place, transfer
from ..links.transfer import gather_many, materialized, other_axes
from ..options import Options
from ..plan import Lane
from ..rules import Cut, Pool
from ..thresholds import SHARDED_FROM
from ..tree import DEFAULT, Kind, Node, Path, Slot, build
from .lineage import JoinedOutput, linked


class Join(enum.Enum):
    """For a leaf that has no rows."""

    FIRST = enum.auto()  # it is the same in every lane
    SUM = enum.auto()
    LANES = enum.auto()  # as nn.DataParallel joins it: a loss, for one


class CannotJoinError(ValueError):
    """No join of the lanes' values gives one device's."""


@dataclasses.dataclass
class OutputLayout:
    """`joins` goes by the keys of a leaf's path. A string says why there is no way."""

    is_complete: bool  # or else the user has cut by item, and a leaf may be unknown
    joins: dict[tuple[Any, ...], Cut | Join | str] = dataclasses.field(default_factory=dict)
    losses: dict[tuple[Any, ...], Pool] = dataclasses.field(default_factory=dict)  # those with an entry for each shard
    # `Cut.outer` may vary with a length, so it goes by the number of entries that a row has on its axis.
    blocks: dict[tuple[Any, ...], dict[int, int]] = dataclasses.field(default_factory=dict)

    def outer(self, path: Path, cut: Cut, entries: int) -> int:
        """For a leaf in which each row has this many entries. Lengths that were not watched follow those that were."""
        known = self.blocks.get(path.keys)
        if known is None or entries in known or not entries:
            return known[entries] if known and entries else cut.outer
        several = {count: outer for count, outer in known.items() if count > 1}
        if several and all(outer == 1 for outer in several.values()):
            return 1
        if several and all(outer == count for count, outer in several.items()):
            return entries
        raise CannotJoinError(f"{path} cannot be joined, since its length has not been seen before")

    def of(self, path: Path) -> Cut | Join:
        join = self.joins.get(path.keys, "it has not been seen before" if self.is_complete else Join.LANES)
        if isinstance(join, str):
            raise CannotJoinError(f"{path} cannot be joined, since {join}")
        return join


@dataclasses.dataclass(slots=True)
class ShardOutput:
    """What one run of forward gave."""

    lane: Lane
    output: Any  # opened in the lane, before another lane can refill a container that they share
    caches: list[Any]
    shared: Collection[int]  # ids of the arguments that every lane got whole
    borrowed: Callable[[], Collection[int]]  # storages that change after the call: weights and buffers
    hidden: Mapping[int, Collection[int]] | None = None  # under `graphs`: what each tensor was computed from, by ids


class _Job(NamedTuple):
    """One concatenation that `gather` will make."""

    pieces: Sequence[Tensor]
    dim: int
    device: torch.device
    finish: Callable[[Tensor], Tensor] | None


class TensorJoiner:
    """Joins each tensor of one call's output, from its pieces in the lanes."""

    def __init__(
        self,
        results: Sequence[ShardOutput],
        options: Options,
        route: Route,
        findings: FindingLog,
        layout: OutputLayout | None,
        links: bool = False,
    ) -> None:
        self.layout, self._links = layout, links
        self.results, self.options, self.route, self.findings = results, options, route, findings
        self.rows = [result.lane.size for result in results]
        self.joined: list[Tensor] = []
        self.gathered_bytes = 0
        self._values: list[Any] = []
        self._jobs: dict[int, _Job] = {}
        self._copies: dict[int, tuple[list[Tensor], Path, Any]] = {}

    def gather(self) -> list[Tensor]:
        """The value of each slot."""
        values = self._values
        for device in {job.device for job in self._jobs.values()}:
            jobs = {i: job for i, job in self._jobs.items() if job.device == device}
            joined = gather_many(
                [job.pieces for job in jobs.values()], [job.dim for job in jobs.values()], device, self.route
            )
            for (i, job), tensor in zip(jobs.items(), joined, strict=True):
                values[i] = tensor if job.finish is None else job.finish(tensor)
                self.gathered_bytes += tensor.nbytes
        self.joined += values
        if len(self._copies) < 2:
            return values
        bare = [ShardOutput(result.lane, None, [], (), tuple) for result in self.results]
        fresh = functools.partial(TensorJoiner, bare, self.options, self.route, self.findings, self.layout)
        copies = [
            JoinedOutput(values[i], pieces, functools.partial(_join_gradients, fresh, path, rule, values[i].shape))
            for i, (pieces, path, rule) in self._copies.items()
        ]
        new = linked(copies, hidden=self.results[0].hidden)
        return [new.get(id(value), value) for value in values]

    def join_packed(self, pieces: Sequence[PackedSequence], inputs: Sequence[PackedSequence]) -> PackedSequence:
        packed = transfer.join_packed(pieces, inputs, self.options.output_device, self.route)
        self.joined.append(packed.data)
        return packed

    def join(self, pieces: list[Tensor], path: Path, rule: Any, owner: Node | None) -> Any:
        if isinstance(rule, (Mapping, tuple, list)):
            raise ValueError(f"out_dims has {rule!r} for {path}, which is one tensor. Give one axis.")
        first = pieces[0]
        if all(id(piece) in result.shared for piece, result in zip(pieces, self.results, strict=True)):
            return self.moved(first)
        if owner is not None and first.ndim < (2 if owner.kind is Kind.CACHE else 1):
            return self.moved(first)
        if any(piece.ndim != first.ndim for piece in pieces):
            raise mismatch(path, [list(piece.shape) for piece in pieces])
        slot = self._join(list(map(_torch.without_class, pieces)), path, rule, owner)
        if self._links and owner is None and first.grad_fn is not None and type(slot) is Slot:
            self._copies[slot.index] = pieces, path, rule
        return slot

    def join_gradients(self, grads: list[Tensor], path: Path, rule: Any) -> Any:
        """The gradient of a joined tensor, from those of its pieces."""
        self.options = dataclasses.replace(self.options, pad_value=0)
        join, scalars = self.join_of(path, rule, None), None if grads[0].ndim else self.options.scalars
        if join is not Join.FIRST and (rule == "sum" or join is Join.SUM or scalars == "sum"):
            return self.moved(grads[0])
        if join is Join.FIRST or scalars == "row_mean":
            return self._sum(grads, path, self._destination(grads[0]))
        return self._join(grads, path, rule, None)

    def _join(self, pieces: list[Tensor], path: Path, rule: Any, owner: Node | None) -> Any:
        first, join = pieces[0], self.join_of(path, rule, owner)
        if join is Join.FIRST:
            return self.moved(first)
        if len({piece.device for piece in pieces}) > 1:
            self._check_devices(pieces, path)
        device = self._destination(first)
        if rule == "sum" or join is Join.SUM:
            return self._sum(pieces, path, device)
        if first.ndim == 0:
            return self._join_scalars(pieces, path, device)
        dim = join.axis if isinstance(join, Cut) else self.axis(first.shape, path, rule)
        outer = 1
        if isinstance(join, Cut) and self.layout is not None:
            outer = self.layout.outer(path, join, first.shape[dim] // max(self.rows[0], 1))
        if outer > 1:
            blocks = [materialized(piece).unflatten(dim, (outer, -1)) for piece in pieces]
            return self._later(blocks, dim + 1, device, lambda whole: whole.flatten(dim, dim + 1))
        if first.layout != torch.strided:
            return torch.cat([place(piece, device, self.route) for piece in pieces], dim)
        pieces = [materialized(piece) for piece in pieces]
        if len({other_axes(piece, dim) for piece in pieces}) > 1:
            if self.options.pad_value is None:
                raise ValueError(
                    f"{path} has shapes {[list(piece.shape) for piece in pieces]} in the lanes, which differ beyond "
                    f"axis {dim}. {other_axis(pieces, self.rows, path, dim)}To pad them to the longest, "
                    "pass pad_value=0."
                )
            joined = transfer.join_padded(pieces, dim, self.options.pad_value, device, self.route)
        elif self._stays_sharded(pieces, owner):
            shards = [
                piece.clone() if _is_borrowed(piece, result) else piece
                for piece, result in zip(pieces, self.results, strict=True)
            ]
            joined = sharded.wrap(shards, dim, device, self.route, noting_joins(self.findings, SHARDED_FROM // 4))
        else:
            return self._later(pieces, dim, device)
        return self._slot(joined)

    def axis(self, shape: Sequence[int], path: Path, rule: Any) -> int:
        """The axis that `rule` means for a piece of this shape."""
        ndim = len(shape)
        dim = 0 if rule == "items" or (rule is DEFAULT and ndim == 1) else self.options.dim if rule is DEFAULT else rule
        if not -ndim <= dim < ndim:
            raise ValueError(
                f"{path} has shape {list(shape)}, with no axis {dim} to join on. "
                f"Give its batch axis, as in {path.entry(0, 'out_dims')}."
            )
        return dim % ndim

    def join_of(self, path: Path, rule: Any, owner: Node | None) -> Cut | Join:
        """What the watch has found, unless the user, or the class of what holds it, says how to join this leaf."""
        return Join.LANES if self.layout is None or rule is not DEFAULT or owner else self.layout.of(path)

    def _sum(self, pieces: list[Tensor], path: Path, device: torch.device) -> Any:
        require_one_shape(pieces, path)
        if pieces[0].layout != torch.strided:
            return self._slot(functools.reduce(torch.add, (place(piece, device, self.route) for piece in pieces)))
        return self._later(
            [materialized(piece).unsqueeze(0) for piece in pieces], 0, device, lambda terms: terms.sum(0)
        )

    def _stays_sharded(self, pieces: list[Tensor], owner: Node | None) -> bool:
        if self.options.outputs == "gathered" or len({piece.dtype for piece in pieces}) > 1:
            return False
        if _torch.is_batched(pieces[0]) or (owner is not None and owner.kind is Kind.DISTRIBUTION):
            return False
        if pieces[0].device != self.results[0].lane.device:
            return False
        if self.options.outputs == "sharded":
            return True
        return (
            self.options.output_device.type == pieces[0].device.type and sum(p.nbytes for p in pieces) >= SHARDED_FROM
        )

    def _join_scalars(self, pieces: list[Tensor], path: Path, device: torch.device) -> Slot:
        dtype, how = pieces[0].dtype, self.options.scalars
        if how == "stack":
            if len(set(self.rows)) > 1 and dtype.is_floating_point:
                seen = f"{path} is one number a lane, from {self.rows} rows, so the mean of that vector is biased."
                self.findings.note(f"mean of {path}", seen, 'Pass scalars="row_mean" for a mean, or "sum" for a sum.')
            return self._later([piece.unsqueeze(0) for piece in pieces], 0, device)
        if how == "sum":
            return self._sum(pieces, path, device)
        wide = torch.promote_types(dtype, torch.float32)
        terms = [
            piece.to(wide).unsqueeze(0) * weight for piece, weight in zip(pieces, self.scalar_weights(), strict=True)
        ]
        return self._later(terms, 0, device, lambda vector: vector.sum().to(dtype if dtype.is_floating_point else wide))

    def scalar_weights(self) -> list[float]:
        rows = self.rows
        if self.options.scalars == "sum":
            return [1] * len(rows)
        return [size / sum(rows) if sum(rows) else 1 / len(rows) for size in rows]

    def moved(self, value: Any) -> Any:
        """One lane's value, on the output device."""
        if isinstance(value, PackedSequence):
            return self.join_packed([value], ())
        if not isinstance(value, Tensor):
            return value
        if value.layout != torch.strided:
            return place(value, self._destination(value), self.route)
        if value.ndim:
            return self._later([materialized(value)], 0, self._destination(value))
        return self._later([value.unsqueeze(0)], 0, self._destination(value), torch.squeeze)

    def _destination(self, piece: Tensor) -> torch.device:
        """What forward put on the CPU, such as the lengths of unpacked sequences, stays there."""
        return CPU if piece.device == CPU != self.options.home else self.options.output_device

    def _later(
        self, pieces: list[Tensor], dim: int, device: torch.device, finish: Callable[[Tensor], Tensor] | None = None
    ) -> Slot:
        self._jobs[len(self._values)] = _Job(pieces, dim, device, finish)
        return self._slot(None)

    def _slot(self, value: Tensor | None) -> Slot:
        self._values.append(value)
        return Slot(len(self._values) - 1)

    def _check_devices(self, pieces: list[Tensor], path: Path) -> None:
        for piece, result in zip(pieces, self.results, strict=True):
            if piece.device != result.lane.device:
                raise RuntimeError(
                    f"{path} of lane {result.lane.index} is on {piece.device}, not on its own {result.lane.device}: it "
                    "is likely another lane's, read from an object that the lanes share. Keep it in a local variable."
                )


def _join_gradients(
    fresh: Callable[[], TensorJoiner], path: Path, rule: Any, shape: torch.Size, grads: list[Tensor]
) -> Tensor:
    joiner = fresh()
    slot = joiner.join_gradients([materialized(grad) for grad in grads], path, rule)
    return build(slot, joiner.gather()).reshape(shape)


def _is_borrowed(piece: Tensor, result: ShardOutput) -> bool:
    """To list a model's storages takes long. Beyond the first lane, a weight is an alias, and so shares its storage."""
    users, alone = (_torch.storage_users(own.untyped_storage()) for own in (piece, torch.empty(0, device=CPU)))
    return (users > alone or not result.lane.index) and _torch.storage_id(piece) in result.borrowed()


def other_axis(pieces: Sequence[Tensor], rows: list[int], path: Path, dim: int) -> str:
    """The advice to join on an axis that does have the lanes' rows, if there is one."""
    for axis in range(pieces[0].ndim):
        if axis != dim and [piece.shape[axis] for piece in pieces] == rows:
            return f"If its batch is on axis {axis}, pass {path.entry(axis, 'out_dims')}. "
    return ""


def require_one_shape(terms: Sequence[Any], path: Path) -> None:
    if len({term.shape for term in terms}) > 1:
        raise ValueError(
            f'out_dims has "sum" for {path}, but its shapes in the lanes differ: {[list(t.shape) for t in terms]}. '
            "Give it one shape, as minlength does for bincount, or name its batch axis."
        )


def mismatch(path: Path, forms: Sequence[Any]) -> ValueError:
    return ValueError(
        f"{path} has another form in different lanes: {list(forms)}. Return the same structure from each. For a "
        f"list with one entry a sample, pass {path.entry('items', 'out_dims')}; for the first lane's value alone, "
        f"{path.entry(None, 'out_dims')}."
    )


def noting_joins(findings: FindingLog, from_bytes: int) -> Callable[[str, int], None]:
    def note(op: str, nbytes: int) -> None:
        if nbytes >= from_bytes:
            findings.note(
                "join",
                "Large outputs were joined on the output device, since {names} needed them whole.",
                "If an op works row by row, run it through dpfast.map_shards, or move it into forward.",
                names=[op],
            )

    return note
