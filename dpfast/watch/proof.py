"""What is known about each kind of call."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from typing import Any

from torch import Tensor

from .. import _torch
from ..inputs import Arguments
from ..lanes import Modes
from ..outputs import OutputLayout
from ..plan import Plan
from ..pystate.image import Image
from ..replicas import ModuleSnapshot
from ..replicas.forms import TensorForms
from ..replicas.snapshot import HOOKS, Address
from .agreement import Meeting
from .path import Step
from .stop import Stop

SHARED_MEMORY = "forward writes to memory that two of the module's tensors share"
_MAX_KINDS = 512
_MAX_SETTLED = 4096


@dataclasses.dataclass(eq=False)
class Proof:
    """One kind of call: a method, its modes, the module's form, the cut, and the form of the arguments."""

    stop: Stop | None = None  # why its calls run once
    way: int | None = None  # and which way of running once has worked
    watches: int = 0  # that have found nothing
    is_exempt: bool = False  # forward was written for replicas
    is_distorted: bool = False  # so its path cannot be checked
    weighs_size: bool = False  # it compares the batch size with a number, and no path shows that
    is_restless: bool = False  # it may take another path with the same numbers and answers, so all are checked
    changes_arguments: bool = False  # as `x.requires_grad_()` does, so the lanes' pieces must intercept that
    keeps_graph: bool = False  # it turns gradients on under `no_grad`, so the work around it must have them on
    switches: bool = False  # it changes shared state or torch's switches for a while, so Python lanes take turns
    steps: set[Step] = dataclasses.field(default_factory=set)
    meetings: dict[Hashable, Meeting] = dataclasses.field(default_factory=dict)  # where the shards must agree
    layout: OutputLayout | None = None
    writes: set[Hashable] = dataclasses.field(default_factory=set)  # the forms of its writes to Python's state
    assigning: set[int] = dataclasses.field(default_factory=set)  # the modules in which it assigns, by their index
    written: set[int] = dataclasses.field(default_factory=set)  # the ids of the module's tensors that it writes
    rebound: set[int] = dataclasses.field(default_factory=set)  # and of those that it gives other memory
    flags: set[int] = dataclasses.field(default_factory=set)  # hashes of the switches with which it has been watched
    settled: set[int] = dataclasses.field(default_factory=set)  # each `Escort.course` whose path needs no check
    needs_python: str = ""  # why each lane must run forward's Python, and none may follow the first
    paths: set[int] = dataclasses.field(default_factory=set)  # hashes of the ops on which a follower has matched Python
    misses: int = 0  # calls in a row in which the followers have failed
    rest: int = 0  # calls that are to do without them
    _addresses: tuple[frozenset[Address], ...] = (frozenset(), frozenset())  # of `written` and `rebound`
    written_places: list[int] = dataclasses.field(default_factory=list)  # of `written`, among the snapshot's tensors
    written_bytes: int = 0
    _forms: TensorForms | None = None  # of the module's tensors in the last call

    def note_addresses(self, snapshot: ModuleSnapshot) -> None:
        """After a watch, which has given ids."""
        self._addresses = tuple(
            known.union(address for address, key in snapshot.addresses if key in ids) if ids else known
            for known, ids in zip(self._addresses, (self.written, self.rebound), strict=True)
        )
        self._locate(snapshot)

    def refresh_ids(self, snapshot: ModuleSnapshot) -> None:
        """Before each call. `to()`, `load_state_dict(assign=True)` and forward itself may have replaced tensors."""
        if not any(self._addresses) or self._forms is snapshot.forms:
            return
        if self._forms is None or self._forms.ids != snapshot.forms.ids:
            self.written, self.rebound = (
                {key for address, key in snapshot.addresses if address in known} for known in self._addresses
            )
            if not (self.stop or self.is_exempt) and snapshot.overlaps(self.written):
                self.stop = Stop(SHARED_MEMORY)
        self._locate(snapshot)

    def _locate(self, snapshot: ModuleSnapshot) -> None:
        self._forms = snapshot.forms
        self.written_places = [at for at, key in enumerate(snapshot.forms.ids) if key in self.written]
        self.written_bytes = sum(
            own.numel() * own.itemsize for own in map(snapshot.tensors.__getitem__, self.written_places)
        )

    def settle(self, numbers: int) -> None:
        if len(self.settled) >= _MAX_SETTLED:
            self.settled.clear()
        self.settled.add(numbers)

    def forget_paths(self) -> None:
        self.watches, self.layout = 0, None
        self.steps.clear()
        self.meetings.clear()
        self.settled.clear()


class Proofs:
    """One wrapper's proofs, and the image of its module."""

    def __init__(self) -> None:
        self.image = Image()
        self._by_kind: dict[Hashable, Proof] = {}

    def find(self, call: Hashable, snapshot: ModuleSnapshot, arguments: Arguments, plan: Plan, modes: Modes) -> Proof:
        """`call` has the method and its options."""
        hooks = (hook for at in snapshot.hooked for name in HOOKS for hook in snapshot.states[at][name].values())
        leaves = (
            (leaf.path.keys, leaf.delivery, leaf.axis, leaf.per_row, _form(leaf.value)) for leaf in arguments.leaves
        )
        kind = (
            call,
            (modes.grad, modes.inference, modes.autocasts, _torch.has_global_hooks()),
            (snapshot.form, snapshot.compiled, *(id(getattr(hook, "__code__", type(hook))) for hook in hooks)),
            plan.sizes,
            *leaves,
            *(value if type(value) is bool else id(type(value)) for value in arguments.trees),
            *arguments.keywords,
        )
        known = self._by_kind.pop(kind, None)  # the kinds stand in the order of their last use
        proof = self._by_kind[kind] = known or Proof()
        if len(self._by_kind) > _MAX_KINDS:
            del self._by_kind[next(iter(self._by_kind))]
        proof.refresh_ids(snapshot)
        return proof


def _form(value: Any) -> Hashable:
    if not isinstance(value, Tensor):
        return None
    ones = () if value.is_nested else (size == 1 for size in value.shape)  # `squeeze` and views treat those apart
    is_contiguous = type(value) is Tensor and _torch.is_strided(value) and value.is_contiguous()  # or `reshape` copies
    return _torch.users_class(value), value.dtype, value.requires_grad, value.layout, is_contiguous, *ones
