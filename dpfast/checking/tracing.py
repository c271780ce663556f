"""What each submodule was given and what it returned, in each shard."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch import nn

from .. import _torch
from ..plan import active_lane
from .values import recorded


class Visit(NamedTuple):
    """One call of a submodule in one shard, `recorded`."""

    rows: int
    inputs: Any
    output: Any


class Trace:
    """`visits` has the calls by the submodule's name, in the order in which they first ended, and then by shard."""

    def __init__(self) -> None:
        self.visits: dict[str, dict[tuple[int, int], list[Visit]]] = {}

    def calls(self, name: str) -> list[list[Visit]]:
        """For each call of a submodule, its visits in the order of the shards."""
        shards = [own for _, own in sorted(self.visits.get(name, {}).items())]
        return [[own[i] for own in shards if i < len(own)] for i in range(max(map(len, shards), default=0))]

    @contextlib.contextmanager
    def recording(self, modules: Iterable[tuple[str, nn.Module]]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for name, module in modules:
                if not isinstance(module, _torch.ScriptModule):
                    recorder = _Recorder(self, name)
                    stack.enter_context(module.register_forward_pre_hook(recorder.before, with_kwargs=True))
                    stack.enter_context(module.register_forward_hook(recorder.after))
            yield


class _Recorder:
    """The hooks of one submodule. Inputs are read beforehand, since it may write to them."""

    def __init__(self, trace: Trace, name: str) -> None:
        self._trace, self._name = trace, name
        self._open: dict[tuple[int, int], list[Any]] = {}

    def before(self, _: nn.Module, args: Any, kwargs: Any = None) -> None:
        if _torch.backward_id() == -1:  # a checkpoint calls it again in backward
            self._open.setdefault(_shard()[0], []).append(_read((args, kwargs)))

    def after(self, _: nn.Module, __: Any, output: Any) -> None:
        key, rows = _shard()
        if _torch.backward_id() == -1 and self._open.get(key):
            visit = Visit(rows, self._open[key].pop(), _read(output))
            self._trace.visits.setdefault(self._name, {}).setdefault(key, []).append(visit)


def _shard() -> tuple[tuple[int, int], int]:
    lane = active_lane()
    return ((0, 0), 0) if lane is None else ((lane.index, lane.rows.start), lane.size)


def _read(value: Any) -> Any:
    """None for what cannot be read, such as a nest that contains itself, or a tensor inside `vmap`."""
    try:
        return recorded(value)
    except (ValueError, RuntimeError):
        return None
