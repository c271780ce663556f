"""What a rule is asked, and what it answers.

[Note: Own results]
A backward op that takes what forward saved as `Pool.OWN` must run on shards if forward did, and only then. So its rule
follows one operand alone, which is cut exactly if forward ran on shards.
"""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor


class Cut(NamedTuple):
    """The axis is `outer` blocks, each with all the rows in order: 1 for `view(B * T)`, and T for `view(T * B)`.

    A row takes the same whole number of entries in each block.
    """

    axis: int
    outer: int = 1


class Pool(enum.Enum):
    """How the shards' results make the whole batch's, if they have no rows."""

    SUM = "sum"
    MEAN = "mean"  # weighted by the shards' rows
    MAX = "max"
    MIN = "min"
    OWN = "own"  # each shard keeps its own and gets it back as an operand, as with BatchNorm's saved statistics


Place = Cut | int | None  # a bare axis has the lead's `outer`


@dataclasses.dataclass(eq=False, slots=True)
class Layout:
    """How one call of an op runs shard by shard. It holds no tensor but `numbers`.

    Attributes:
        operands: The cut that each operand must have, or None if each shard takes it whole.
        results: Those of the results. The last stands for all further ones, and a negative axis counts from the end.
        scaled: The arguments that are in proportion to the rows, each as its name and, in a list, its position.
        numbers: An index that must count up from 0 by `step`, and that each shard counts from 0 again.
        addend: The position of an operand that is part of a sum: one shard takes it, and the others zeros like it.
        is_exact: False if the shards' results differ from the whole batch's unless the caller corrects them.
    """

    operands: list[Cut | None]
    results: tuple[Cut | Pool, ...]
    scaled: tuple[tuple[str, int | None], ...] = ()
    numbers: Tensor | None = None
    step: int = 1
    addend: int | None = None
    is_exact: bool = True

    def arguments(self, given: Mapping[str, Any], size: int, rows: int) -> dict[str, Any]:
        """The arguments by name for a shard that has `size` of the `rows`. The tensors are still the whole batch's."""
        own: Any = dict(given)
        for name, at in self.scaled:
            if name in own:
                if at is not None:
                    own[name] = list(own[name])
                holder, key = (own, name) if at is None else (own[name], at)
                holder[key] = holder[key] if holder[key] == -1 else holder[key] * size // rows
        return own

    def result(self, position: int, rank: int) -> Cut | Pool:
        """Of the tensor at `position` among the results, with lists laid flat, which has `rank` axes."""
        found = self.results[min(position, len(self.results) - 1)]
        if isinstance(found, Pool):
            return found
        # Kernels return a number or an empty vector in place of a result that was not asked for.
        return Cut(found.axis % rank, found.outer) if -rank <= found.axis < rank else Pool.OWN


class Call(NamedTuple):
    """An op's arguments, and the operand whose rows are followed: `lead`, which is called `role`."""

    name: str
    args: Mapping[str, Any]
    operands: Sequence[tuple[str, Tensor]]
    position: int  # of the lead among the operands
    role: str
    lead: Tensor
    axis: int
    outer: int
    rows: int
    cut_of: Callable[[Tensor], Cut | None]

    @property
    def length(self) -> int:
        """The entries on the axis of the rows."""
        return self.lead.shape[self.axis]

    @property
    def back(self) -> int:
        """The axis of the rows, counted from the end."""
        return self.axis - self.lead.ndim

    def layout(
        self,
        places: dict[str, Any] | Iterable[Place],
        *results: Cut | Pool | int,
        scaled: Iterable[tuple[str, int | None]] = (),
        **details: Any,
    ) -> Layout:
        """Put an answer together. Any axis may count from the end.

        Args:
            places: One for each operand, or those of the operands that have rows, by name.
            scaled: It may also name arguments that this op lacks, or that are None.
        """
        if isinstance(places, dict):
            places = [places.get(name) for name, _ in self.operands]
        cuts = [self._cut(tensor, place) for place, (_, tensor) in zip(places, self.operands, strict=True)]
        found = tuple([Cut(result, self.outer) if isinstance(result, int) else result for result in results])
        return Layout(cuts, found, tuple([entry for entry in scaled if self.args.get(entry[0]) is not None]), **details)

    def all_on(self, axis: int, *results: Cut | Pool | int, **details: Any) -> Layout:
        """All operands have as many entries as the lead on this axis, which holds their rows."""
        require(all(tensor.shape[axis] == self.length for _, tensor in self.operands))
        return self.layout([axis] * len(self.operands), *results, **details)

    def beside(self, tensor: Tensor, back: int) -> int | None:
        """The axis `back` of an operand that is broadcast, or None if it is repeated for all rows."""
        axis = tensor.ndim + back
        if (
            axis < 0
            or is_placeholder(tensor)
            or (tensor.shape[axis] == 1 and self.cut_of(tensor) != (axis, self.outer))
        ):
            return None
        require(tensor.shape[axis] == self.length)  # one row would broadcast, where the whole batch does not
        return axis

    def _cut(self, tensor: Tensor, place: Place) -> Cut | None:
        if is_placeholder(tensor):
            return self.cut_of(tensor)
        return Cut(place + tensor.ndim * (place < 0), self.outer) if isinstance(place, int) else place


Rule = Callable[[Call], Layout]


class MixesRows(Exception):
    """The rule does not cover this call."""


def require(condition: object) -> None:
    if not condition:
        raise MixesRows


def counts_up(numbers: Tensor, step: int) -> bool:
    """Whether `Layout.numbers` is what the rule takes it for. The host waits to see that."""
    return numbers.flatten().tolist() == list(range(0, step * numbers.numel(), step))


def is_placeholder(tensor: Tensor) -> bool:
    """An empty vector stands for a tensor that a kernel does not need, and `cat` skips it."""
    return tensor.shape == (0,)


def axis_of(dim: int, rank: int) -> int:
    require(-rank <= dim < rank)
    return dim % rank


def axes_of(dims: int | Sequence[int] | None, rank: int) -> set[int]:
    """Of a `dim` argument for which none at all means all."""
    return {axis_of(dim, rank) for dim in ([dims] if isinstance(dims, int) else dims or range(rank))}
