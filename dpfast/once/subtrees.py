"""An op that runs once costs the host several times what it costs on replicas, and most of a model needs no such care.

So while forward runs once, each call of a large submodule is offered to replicas, and neighbours in an `nn.Sequential`
are offered together. What they refuse runs inline, and its own submodules are offered in turn. The first call of a kind
makes the same choices as the later ones, so a seed gives the same random numbers in all.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import nn

from .. import _torch
from .._torch.calls import REPLACEMENT, call_unreplaced
from ..replicas import ModuleSnapshot
from ..replicas.snapshot import HOOKS

LEAST_WEIGHTS = 12  # parameters. With fewer, the fixed cost of a call on replicas is more than what it saves

_hooks_of = operator.itemgetter(*HOOKS)


class Inline(NamedTuple):
    """The answer to an offer that replicas refuse. They have left no trace."""

    is_lasting: bool  # or else it is only for these arguments, or for the modes that are on now
    culprit: int | None = None  # its place among the modules, if that is known


# Takes modules, whether they are neighbours or the one whose `__call__` is under way, and the arguments.
Offer = Callable[[Sequence[nn.Module], bool, Sequence[Any], dict[str, Any]], Any]


@dataclasses.dataclass
class Choices:
    """What is offered in one kind of call. Modules go by their ids."""

    weights: dict[int, int]  # how many parameters each has
    large: list[int]  # those that have enough, by their place in the snapshot
    is_on: bool
    attached: set[int] | None = None  # the tensors that replicas have used, by their place. None before the first call
    refused: set[int] = dataclasses.field(default_factory=set)
    gaps: set[tuple[int, int]] = dataclasses.field(default_factory=set)  # a Sequential, and where a new offer starts

    @staticmethod
    def of(snapshot: ModuleSnapshot) -> Choices:
        weights = {id(module): sum(1 for _ in module.parameters()) for module in snapshot.modules}
        large = [at for at, count in enumerate(weights.values()) if count >= LEAST_WEIGHTS]
        return Choices(weights, large, bool(large))


class _Replacement(functools.partial[Any]):
    """Takes one module's calls. A deep copy of the module's attributes gets None in its place."""

    def __reduce__(self) -> Any:
        return type(None), ()


class Subtrees:
    """Takes the calls of one forward's large submodules."""

    def __init__(self, choices: Choices, snapshot: ModuleSnapshot, may_offer: Callable[[], bool], offer: Offer) -> None:
        self._choices, self._may_offer, self._replicas = choices, may_offer, offer
        self._replacements = [
            (vars(module), _Replacement(self._call, module))
            for module in map(snapshot.modules.__getitem__, choices.large)
            if (_is_sequence(module) or not (module is snapshot.root or id(module) in choices.refused))
            and REPLACEMENT not in vars(module)
        ]

    @contextlib.contextmanager
    def offering(self) -> Iterator[None]:
        try:
            self._install()
            yield
        finally:
            try:
                self._remove()
            finally:
                self._remove()  # Ctrl-C may have cut the first short
                self._replacements = []

    def _offer(self, *offered: Any) -> Any:
        """Meanwhile every module is itself again, which is what the lanes must copy."""
        if not self._may_offer():
            return Inline(False)
        try:
            self._remove()
            return self._replicas(*offered)
        finally:
            self._install()

    def _install(self) -> None:
        for state, replacement in self._replacements:
            state.setdefault(REPLACEMENT, replacement)

    def _remove(self) -> None:
        for state, replacement in self._replacements:
            if state.get(REPLACEMENT) is replacement:
                del state[REPLACEMENT]

    def _call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        choices = self._choices
        if not (choices.is_on and self._replacements) or any(_hooks_of(vars(module))) or _torch.has_global_hooks():
            return call_unreplaced(module, args, kwargs)
        if _is_sequence(module) and len(args) == 1 and not kwargs:
            return self._sequence(module, args[0])
        if id(module) not in choices.refused:
            if type(result := self._offer([module], False, args, kwargs)) is not Inline:
                return result
            choices.refused.update([id(module)] * result.is_lasting)
        return call_unreplaced(module, args, kwargs)

    def _sequence(self, module: Any, value: Any) -> Any:
        choices, members, start = self._choices, list(module), 0
        totals = [0, *itertools.accumulate(choices.weights.get(id(member), 0) for member in members)]
        while start < len(members):
            stop = next((at for at in range(start + 1, len(members)) if (id(module), at) in choices.gaps), len(members))
            is_offered = choices.is_on and stop - start > 1 and totals[stop] - totals[start] >= LEAST_WEIGHTS
            result = self._offer(members[start:stop], True, [value], {}) if is_offered else Inline(False)
            if type(result) is not Inline:
                value, start = result, stop
            elif not result.is_lasting:
                value, start = members[start](value), start + 1
            elif result.culprit is None:
                choices.gaps.add((id(module), (start + stop) // 2))
            else:
                choices.gaps.update((id(module), start + result.culprit + step) for step in (0, 1))
        return value


def _is_sequence(module: nn.Module) -> bool:
    return type(module).forward is nn.Sequential.forward and "forward" not in vars(module)
