"""Backward hooks run on autograd's threads, which know no lane. torch takes them from the module during forward."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from .. import _torch, plan
from ..plan import Lane
from .snapshot import ModuleSnapshot

Hook = Callable[..., Any]


def in_lane(hooks: Mapping[int, Hook], lane: Lane) -> collections.OrderedDict[int, Hook]:
    def bound(hook: Hook) -> Hook:
        @functools.wraps(hook, updated=())
        def run(*args: Any) -> Any:
            with plan.inside(lane):
                return hook(*args)

        return run

    return collections.OrderedDict((key, bound(hook)) for key, hook in hooks.items())


@contextlib.contextmanager
def all_in_lane(snapshot: ModuleSnapshot, lane: Lane) -> Iterator[None]:
    """Around a forward on the user's own module."""
    names = (_torch.BACKWARD_PRE_HOOKS, _torch.BACKWARD_HOOKS)
    tables = [(vars(snapshot.modules[at])[name], snapshot.states[at][name]) for at in snapshot.hooked for name in names]
    try:
        for table, hooks in tables:
            table.update(in_lane(hooks, lane))
        yield
    finally:
        for table, hooks in tables:
            table.update((key, hook) for key, hook in hooks.items() if key in table)
