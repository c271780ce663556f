"""The table of rules, and what a rule is given.

A rule takes a `Call` and returns the op's result, or raises `DeclinedError`, and the op then joins. Its key is either
a public function, such as `torch.softmax`, or an ATen operator:
- a function's rule runs above autograd, so its backward runs on the shards by itself;
- an operator's rule runs below, and serves the ops that autograd and torch's C++ call.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..links.transfer import gather_many
from .checkpoints import recomputed_first
from .geometry import Placement
from .store import Origin
from .tensor import ShardedTensor, assemble, placement, spread

Rule = Callable[["Call"], Any]
RULES: dict[Any, Rule] = {}
_NAMESPACES = (torch, Tensor, torch.nn.functional, torch.special)


class DeclinedError(Exception):
    """A rule does not cover this call."""


def rule(*keys: Any) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(keys, function))
        return function

    return register


def named(names: str) -> list[Any]:
    """Every spelling of each name: `torch.relu`, `Tensor.relu` and `F.relu`."""
    return [getattr(space, name) for name in names.split() for space in _NAMESPACES if hasattr(space, name)]


def require(condition: object) -> None:
    if not condition:
        raise DeclinedError


def tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from tensors_in(value)


def replace_tensors(value: Any, replace: Callable[[Tensor], Any]) -> Any:
    if isinstance(value, Tensor):
        return replace(value)
    if isinstance(value, (list, tuple)) and type(value) is not torch.Size:
        items = [replace_tensors(item, replace) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if type(value) is dict:
        return {key: replace_tensors(item, replace) for key, item in value.items()}
    return value


@dataclasses.dataclass(frozen=True)
class Site:
    """The shards that an op runs beside: those of its leading operand."""

    where: Placement
    origin: Origin
    op: str

    @property
    def dim(self) -> int:
        return self.where.dim

    def split(self, operands: Sequence[tuple[Tensor | None, int | None]]) -> list[tuple[Any, ...]]:
        """For each shard, a piece of each operand: its rows on the given axis, or all of it for None."""
        moved = {(id(tensor), dim): (tensor, dim) for tensor, dim in operands if self._must_move(tensor)}
        pieces = dict(zip(moved, spread(list(moved.values()), self.where, self.origin.route, self.op), strict=True))  # type: ignore[arg-type]
        count = len(self.where.sizes)
        return list(zip(*(pieces.get((id(tensor), dim), [tensor] * count) for tensor, dim in operands), strict=True))

    def _must_move(self, tensor: Tensor | None) -> bool:
        if tensor is None or (tensor.ndim == 0 and tensor.device.type == "cpu" and type(tensor) is not ShardedTensor):
            return False
        # An operand on the wrong device is left for torch to refuse, as it would beside a plain tensor.
        require(tensor.device == self.origin.device and tensor.layout == torch.strided)
        require(not tensor.is_quantized and not tensor.is_nested)
        return True

    def assemble(self, results: Sequence[Any], dim: int, order: Sequence[int] | None = None) -> Any:
        """One sharded tensor from each shard's result, or a tuple of them from tuples."""
        if isinstance(results[0], tuple):
            return type(results[0])([self.assemble(parts, dim, order) for parts in zip(*results, strict=True)])
        require(isinstance(results[0], Tensor))
        return assemble(results, dim, self.origin, order)

    def gather(self, partials: Sequence[Tensor], dim: int) -> Tensor:
        """Concatenate small results of the shards on the output device."""
        (gathered,) = gather_many([partials], [dim], self.origin.device, self.origin.route)
        return recomputed_first(gathered, self.where.devices)


@dataclasses.dataclass(frozen=True)
class Call:
    """One op with its arguments. `op` is the name that the user knows it by."""

    func: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    op: str

    def get(self, position: int | None, name: str, default: Any = None) -> Any:
        if position is not None and position < len(self.args):
            return self.args[position]
        return self.kwargs.get(name, default)

    @property
    def input(self) -> Tensor:
        first = self.get(0, "input")
        require(isinstance(first, Tensor))
        return first

    @property
    def tensors(self) -> list[Tensor]:
        return list(tensors_in((*self.args, *self.kwargs.values())))

    def site(self, *candidates: Tensor) -> Site:
        """`site_of` the candidates, or else the call is declined."""
        if (found := site_of(candidates, self.op)) is None:
            raise DeclinedError
        return found

    def each(self, site: Site, axis: Callable[[Tensor], int | None]) -> list[Any]:
        """Make this call beside each shard, with every tensor in it cut on `axis(tensor)`."""
        return [self.on(pieces) for pieces in site.split([(tensor, axis(tensor)) for tensor in self.tensors])]

    def on(self, tensors: Iterable[Tensor]) -> Any:
        """Make this call with other tensors in the places of its own."""
        given = iter(tensors)
        args, kwargs = replace_tensors((self.args, self.kwargs), lambda _: next(given))
        return self.func(*args, **kwargs)


def site_of(candidates: Iterable[Tensor], op: str) -> Site | None:
    """The site of the first candidate that is still sharded."""
    for tensor in candidates:
        if isinstance(tensor, ShardedTensor) and (where := placement(tensor)) is not None:
            return Site(where, tensor._store.origin, op)
    return None


def axis_of(dim: Any, ndim: int) -> int:
    require(type(dim) is int)
    return axes(dim, ndim)[0]


def axes(dim: Any, ndim: int) -> list[int]:
    """A `dim` argument as axes counted from 0. None and the empty list stand for them all."""
    listed = list(dim) if isinstance(dim, (list, tuple)) else [] if dim is None else [dim]
    require(all(type(axis) is int and -ndim <= axis < ndim for axis in listed))
    found = [axis % ndim for axis in listed]
    require(len(set(found)) == len(found))
    return found or list(range(ndim))
