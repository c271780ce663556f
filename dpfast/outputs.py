"""From each shard's output to the output of the whole batch."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from . import _torch, ragged, sharded, tree
from .devices import CPU
from .findings import Findings
from .links import Route, place
from .options import Options
from .plan import Lane
from .transfer import gather_many, materialized, other_axes
from .tree import DEFAULT, Kind, Node, Path, Slot

SHARDED_FROM = 4 << 20  # bytes; below this, one copy costs less than running later ops shard by shard


@dataclasses.dataclass(slots=True)
class Result:
    """What one run of forward gave."""

    lane: Lane
    output: Any  # opened in the lane, before another lane can refill a container that they share
    caches: list[Any]
    shared: Collection[int]  # ids of the arguments that every lane got whole
    borrowed: Callable[[], Collection[int]]  # storages that change after the call: weights and buffers


@dataclasses.dataclass
class Joiner:
    """Walks the shards' outputs together. Plain tensors get a slot, and are gathered at once in the end."""

    results: Sequence[Result]
    options: Options
    route: Route
    findings: Findings
    packed_inputs: Sequence[PackedSequence] = ()
    has_items: bool = False
    gathered_bytes: int = 0
    tensors: list[Tensor] = dataclasses.field(default_factory=list)  # every joined tensor
    _jobs: list[tuple[Sequence[Tensor], int, torch.device, Callable[[Tensor], Tensor] | None]] = dataclasses.field(
        default_factory=list
    )
    _seen: dict[tuple[int, ...], Any] = dataclasses.field(default_factory=dict)

    def join(self, caches: Sequence[Any] = ()) -> Any:
        """The joined output. The caller's key-value `caches` are updated in place, as the bare model does."""
        for i, cache in enumerate(caches):
            node = self._join([result.caches[i] for result in self.results], Path("the cache"), DEFAULT)
            node.rebuild = _updating(cache, node.rebuild)
            self._seen[i,] = node
        rule = DEFAULT if self.options.out_dims is None else self.options.out_dims
        output = self._join([result.output for result in self.results], Path("output"), rule)
        values: list[Any] = [None] * len(self._jobs)
        for device in {job[2] for job in self._jobs}:
            jobs = {i: job for i, job in enumerate(self._jobs) if job[2] == device}
            joined = gather_many(
                [job[0] for job in jobs.values()], [job[1] for job in jobs.values()], device, self.route
            )
            for (i, (*_, finish)), tensor in zip(jobs.items(), joined, strict=True):
                values[i] = tensor if finish is None else finish(tensor)
                self.gathered_bytes += tensor.nbytes
        self.tensors += values
        built: dict[Node, Any] = {}
        for i in range(len(caches)):
            tree.build(self._seen[i,], values, built)
        return tree.build(output, values, built)

    @property
    def _rows(self) -> list[int]:
        return [result.lane.size for result in self.results]

    def _join(self, values: list[Any], path: Path, rule: Any, owner: Node | None = None) -> Any:
        """`owner` is the cache or distribution that these values are attributes of."""
        if rule is None:
            return tree.mapped(values[0], self._moved)
        if type(values[0]) in tree.ATOMS:
            return self._join_others(values, path, owner)
        key = (id(rule), *map(id, values))
        if key not in self._seen:
            kinds = {type(value.source if type(value) is Node else value) for value in values}
            if all(isinstance(value, Tensor) for value in values):
                self._seen[key] = self._join_tensors(values, path, rule, owner)
            elif len(kinds) > 1:
                raise self._mismatch(path, sorted(kind.__name__ for kind in kinds))
            elif type(values[0]) is Node:
                self._seen[key] = self._join_nodes(values, path, rule, owner)
            elif isinstance(values[0], PackedSequence):
                self._seen[key] = ragged.join_packed(values, self.packed_inputs, self.options.output_device, self.route)
                self.tensors.append(self._seen[key].data)
            else:
                return self._join_others(values, path, owner)
        return self._seen[key]

    def _join_nodes(self, nodes: list[Node], path: Path, rule: Any, owner: Node | None) -> Node:
        first = nodes[0]
        if first.kind is Kind.SEQUENCE and (
            rule == "items" or (rule is DEFAULT and not owner and self._are_items(nodes))
        ):
            return first.holding([tree.mapped(child, self._moved) for node in nodes for child in node.children])
        if any(set(node.keys) != set(first.keys) for node in nodes):
            raise self._mismatch(
                path, [list(node.keys) if first.kind is not Kind.SEQUENCE else len(node.keys) for node in nodes]
            )
        if first.kind in (Kind.CACHE, Kind.DISTRIBUTION):
            owner, rule = first, 0 if first.kind is Kind.CACHE else rule
        members = [dict(zip(node.keys, node.children, strict=True)) for node in nodes]
        children = []
        for key, below in zip(first.keys, tree.rules_below(rule, first, path, "out_dims"), strict=True):
            values = [member[key] for member in members]
            if first.kind is Kind.DISTRIBUTION and key == _torch.BATCH_SHAPE:
                children.append(self._batch_shape(values, path, self.options.dim if below is DEFAULT else below))
            else:
                children.append(self._join(values, first.path(path, key), below, owner))
        return first.holding(children)

    def _are_items(self, nodes: list[Node]) -> bool:
        """A list with one entry a row, unless it may as well be a fixed list of batched tensors."""
        if type(nodes[0].source) is not list or [len(node.children) for node in nodes] != self._rows:
            return False
        leaves = (leaf for _, leaf in tree.leaves(nodes[0], Path("")))
        return self.has_items or len(set(self._rows)) > 1 or not any(isinstance(leaf, Tensor) for leaf in leaves)

    def _join_others(self, values: list[Any], path: Path, owner: Node | None) -> Any:
        first = values[0]
        if any(type(value) is Node or isinstance(value, Tensor) for value in values):
            raise self._mismatch(path, [type(getattr(value, "source", value)).__name__ for value in values])
        if any(tensor.ndim for tensor in tree.hidden_tensors(first)):
            raise TypeError(
                f"{path} is a {type(first).__name__} that holds tensors, and dpfast cannot see how to join it. Return "
                "the tensors, make it a dataclass, or register it with torch.utils._pytree.register_pytree_node."
            )
        if owner is not None:
            return self.options.output_device if isinstance(first, torch.device) else first
        if all(value is None for value in values):
            return None
        if self.options.scalars != "stack" and all(_is_number(value) for value in values):
            return sum(value * weight for value, weight in zip(values, self._scalar_weights(), strict=True))
        return values

    def _join_tensors(self, pieces: list[Tensor], path: Path, rule: Any, owner: Node | None) -> Any:
        if isinstance(rule, (Mapping, tuple, list)):
            raise ValueError(f"out_dims has {rule!r} for {path}, which is one tensor. Give one axis.")
        first = pieces[0]
        if all(id(piece) in result.shared for piece, result in zip(pieces, self.results, strict=True)):
            return self._moved(first)
        if owner is not None and first.ndim < (2 if owner.kind is Kind.CACHE else 1):
            return self._moved(first)
        if any(piece.ndim != first.ndim for piece in pieces):
            raise self._mismatch(path, [list(piece.shape) for piece in pieces])
        if len({piece.device for piece in pieces}) > 1:
            self._check_devices(pieces, path)
        device = self._destination(first)
        if first.ndim == 0:
            return self._join_scalars(pieces, path, device)
        dim = self._axis(pieces, path, rule)
        if first.layout != torch.strided:
            return torch.cat([place(piece, device, self.route) for piece in pieces], dim)
        pieces = [materialized(piece) for piece in pieces]
        if len({other_axes(piece, dim) for piece in pieces}) > 1:
            if self.options.pad_value is None:
                raise ValueError(
                    f"{path} has shapes {[list(piece.shape) for piece in pieces]} in the lanes, which differ beyond "
                    f"axis {dim}. {self._other_axis(pieces, path, dim)}To pad them to the longest, pass pad_value=0."
                )
            joined = ragged.join_padded(pieces, dim, self.options.pad_value, device, self.route)
        elif self._stays_sharded(pieces, owner):
            shards = [
                piece.clone() if _torch.storage_id(piece) in result.borrowed() else piece
                for piece, result in zip(pieces, self.results, strict=True)
            ]
            joined = sharded.wrap(shards, dim, device, self.route, _noting_joins(self.findings))
        else:
            return self._later(pieces, dim, device)
        self.tensors.append(joined)
        return joined

    def _axis(self, pieces: list[Tensor], path: Path, rule: Any) -> int:
        ndim = pieces[0].ndim
        dim = 0 if rule == "items" or (rule is DEFAULT and ndim == 1) else self.options.dim if rule is DEFAULT else rule
        if not -ndim <= dim < ndim:
            raise ValueError(
                f"{path} has shape {list(pieces[0].shape)}, with no axis {dim} to join on. "
                f"Give its batch axis, as in {path.entry(0, 'out_dims')}."
            )
        dim %= ndim
        sizes = [piece.shape[dim] for piece in pieces]
        if rule is DEFAULT and sizes != self._rows and len(set(sizes)) == 1 and min(self._rows) > 1:
            alike = len({piece.shape for piece in pieces}) == 1
            if alike and (fix := self._other_axis(pieces, path, dim)):
                seen = (
                    f"{path} is joined on axis {dim}, where each lane has {sizes[0]} entries for {self._rows[0]} rows."
                )
                self.findings.warn(f"axis of {path}", seen, f"{fix}If not, pass {path.entry(dim, 'out_dims')}.")
        return dim

    def _other_axis(self, pieces: list[Tensor], path: Path, dim: int) -> str:
        for axis in range(pieces[0].ndim):
            if axis != dim and [piece.shape[axis] for piece in pieces] == self._rows:
                return f"If its batch is on axis {axis}, pass {path.entry(axis, 'out_dims')}. "
        return ""

    def _stays_sharded(self, pieces: list[Tensor], owner: Node | None) -> bool:
        if self.options.outputs == "gathered" or len({piece.dtype for piece in pieces}) > 1:
            return False
        if owner is not None and owner.kind is Kind.DISTRIBUTION:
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
            if len(set(self._rows)) > 1 and dtype.is_floating_point:
                seen = f"{path} is one number a lane, from {self._rows} rows, so the mean of that vector is biased."
                self.findings.note(f"mean of {path}", seen, 'Pass scalars="row_mean" for a mean, or "sum" for a sum.')
            return self._later([piece.unsqueeze(0) for piece in pieces], 0, device)
        if how == "sum":
            return self._later([piece.unsqueeze(0) for piece in pieces], 0, device, torch.sum)
        wide = torch.promote_types(dtype, torch.float32)
        terms = [
            piece.to(wide).unsqueeze(0) * weight for piece, weight in zip(pieces, self._scalar_weights(), strict=True)
        ]
        return self._later(terms, 0, device, lambda vector: vector.sum().to(dtype if dtype.is_floating_point else wide))

    def _scalar_weights(self) -> list[float]:
        rows = self._rows
        if self.options.scalars == "sum":
            return [1] * len(rows)
        return [size / sum(rows) if sum(rows) else 1 / len(rows) for size in rows]

    def _batch_shape(self, shapes: list[torch.Size], path: Path, dim: Any) -> torch.Size:
        if not isinstance(dim, int) or not 0 <= dim < len(shapes[0]):
            raise ValueError(
                f"{path} is a distribution with batch shape {list(shapes[0])}, which has no axis {dim} to join on. "
                f"Pass {path.entry(None, 'out_dims')} if it is the same in every lane."
            )
        return torch.Size([*shapes[0][:dim], sum(shape[dim] for shape in shapes), *shapes[0][dim + 1 :]])

    def _moved(self, value: Any) -> Any:
        """One lane's value, on the output device."""
        if isinstance(value, PackedSequence):
            return ragged.join_packed([value], (), self.options.output_device, self.route)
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
        self._jobs.append((pieces, dim, device, finish))
        return Slot(len(self._jobs) - 1)

    def _check_devices(self, pieces: list[Tensor], path: Path) -> None:
        for piece, result in zip(pieces, self.results, strict=True):
            if piece.device != result.lane.device:
                raise RuntimeError(
                    f"{path} of lane {result.lane.index} is on {piece.device}, not on its own {result.lane.device}: it "
                    "is likely another lane's, read from an object that the lanes share. Keep it in a local variable."
                )

    def _mismatch(self, path: Path, forms: Sequence[Any]) -> ValueError:
        return ValueError(
            f"{path} has another form in different lanes: {list(forms)}. Return the same structure from each. For a "
            f"list with one entry a sample, pass {path.entry('items', 'out_dims')}; for the first lane's value alone, "
            f"{path.entry(None, 'out_dims')}."
        )


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Number) and not isinstance(value, bool)


def _updating(cache: Any, rebuild: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    def update(children: list[Any]) -> Any:
        vars(cache).update(vars(rebuild(children)))
        return cache

    return update


def _noting_joins(findings: Findings) -> Callable[[str, int], None]:
    def note(op: str, nbytes: int) -> None:
        if nbytes >= SHARDED_FROM // 4:
            findings.note(
                f"join by {op}",
                f"{op} needs a whole output, so {nbytes / 2**20:.1f} MiB were joined on the output device.",
                "If it works row by row, run it through dpfast.map_shards, or move it into forward.",
            )

    return note
