"""How each leaf of an output is joined, as the watch has found."""

from __future__ import annotations

import dataclasses
import enum
from typing import Any

from ..rules import Cut, Pool
from ..tree import Path


class Join(enum.Enum):
    """For a leaf that has no rows."""

    FIRST = enum.auto()  # it is the same in every lane
    SUM = enum.auto()
    LANES = enum.auto()  # as nn.DataParallel joins it: a loss, for one


class CannotJoinError(ValueError):
    """No join of the lanes' values gives one device's."""


@dataclasses.dataclass
class Layout:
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
