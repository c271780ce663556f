"""A call's weights for each lane: up to date, and joined to the user's own by autograd."""

from __future__ import annotations

import collections
import functools
import itertools
import operator
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _torch
from ..devices import CPU
from ..follow import binary
from ..links import Route, place, streams
from ..links.flat_layout import Spec
from ..plan import Lane
from ..replicas.snapshot import ModuleSnapshot
from ..thresholds import UNPACED_BYTES
from .broadcast import PendingBroadcast, Timetable, WeightEvents
from .buckets import BucketCopy, aliases, owns_weights
from .mirror import Mirror
from .reducer import GradientGroup, Reducer, ReducerCall, Reduction

_NOTHING = Spec(torch.uint8, torch.Size([0]), (1,))


class Gradients(NamedTuple):
    """Where one call's gradients go. With `inboxes`, the lanes pack them in C++."""

    reducer: Reducer
    reductions: Sequence[tuple[Reduction, Tensor]] = ()
    inboxes: Sequence[Tensor] = ()
    tokens: Sequence[Tensor] = ()


class LaneWeights(NamedTuple):
    """One lane's weights in one call. The first lane has the user's own, so its buffers are the ones that last."""

    lane: Lane
    values: list[Tensor]  # in the order of `ModuleSnapshot.tensors`
    copies: Sequence[BucketCopy]
    gradients: Gradients
    exotic: dict[int, Tensor]  # what no bucket can hold, such as sparse tensors
    untracked: Sequence[int]  # values whose gradients are not needed
    arrivals: WeightEvents  # whoever reads or writes `values` other than through a replica waits for these first
    movable: Sequence[int]  # those of `untracked` that forward may move, which must not move the user's own

    @classmethod
    def ready(cls, lane: Lane, values: list[Tensor]) -> LaneWeights:
        """Of tensors that have arrived, and whose gradients have their way."""
        return cls(lane, values, (), Gradients(Reducer([])), {}, (), _no_arrivals(lane, len(values)), ())

    @property
    def reductions(self) -> Sequence[tuple[Reduction, Tensor]]:
        return self.gradients.reductions

    def packed(self, stream: streams.Stream) -> Sequence[int]:
        """The events that the lane's Packs in C++ record on this stream."""
        return self.gradients.reducer.events(self.lane.index, stream) if self.gradients.inboxes else ()

    def tensors(self) -> list[Tensor]:
        """New tensors over the lane's memory. While any of them lives, that memory is not overwritten."""
        values, lane, (_, reductions, inboxes, tokens) = self.values, self.lane, self.gradients
        if inboxes:
            events = self.packed(streams.of(lane.device))
            tensors: list[Tensor] = torch.ops.dpfast_tape.attach(values, owns_weights(lane), inboxes, tokens, events)
        else:
            tensors = list(values)
            for reduction, token in reductions:
                indices = reduction.group.indices
                attached = reduction.attach(token, lane, [values[index] for index in indices])
                for index, tensor in zip(indices, attached, strict=True):
                    tensors[index] = tensor
        shielded = self.movable if owns_weights(lane) else self.untracked
        for index, tensor in zip(shielded, aliases(map(values.__getitem__, shielded), lane), strict=True):
            tensors[index] = tensor
        for index, tensor in self.exotic.items():
            tensors[index] = tensor
        return tensors

    def storages(self) -> set[int]:
        return {_torch.storage_id(tensor) for tensor in self.values if tensor.layout is torch.strided}


class Weights:
    """What lasts between calls: the lanes' copies, and the grouping of gradients."""

    def __init__(self, zeros_for_unused: bool = False) -> None:
        self.mirror = Mirror()
        self._zeros_for_unused = zeros_for_unused
        self._pace = _Pace()
        self._calls = 0  # those that sent weights
        self._lanes = 1  # the most that a call has had
        self._forms: Any = None
        self._recurrent: set[int] = set()  # with cuDNN, `flatten_parameters()` moves an RNN's weights
        self._trained: set[int] = set()  # parameters that have needed a gradient at some time
        self._irregular: list[int] = []  # not dense, or not strided at all
        self._grouping: Any = None
        self._reducer = Reducer([])
        self._untracked: list[int] = []
        self._passes: set[int] | None = None

    def prepare(
        self,
        snapshot: ModuleSnapshot,
        lanes: Sequence[Lane],
        route: Route,
        on_finish: Callable[[float], None],
        opens: bool = True,
        attached: Container[int] | None = None,
    ) -> list[LaneWeights]:
        """Unless it `opens` them, a lane that is to run the user's Python must call `open` on its arrivals first.

        `attached` has the places of the only tensors whose gradients will come from the lanes, if that is known.
        The host's own work comes first, since both the pace and a fingerprint may make it wait.
        """
        tensors = snapshot.tensors
        wanted = snapshot.forms.needs_grad
        self._lanes = max(self._lanes, len(lanes))
        self._arrange(snapshot, wanted)
        exotic = [index for index in self._irregular if not _torch.is_strided(tensors[index])]
        gradients = Gradients(self._reducer)
        untracked: Sequence[int] = range(len(tensors))
        self._passes = set() if _torch.in_ddp() else None
        stream = streams.of(snapshot.home)
        if torch.is_grad_enabled():
            if attached is not None:
                wanted = list(map(operator.and_, wanted, map(attached.__contains__, itertools.count())))
            self._regroup(tensors, wanted, exotic)
            call = ReducerCall(snapshot.home, stream, route, on_finish, self._zeros_for_unused, self._passes)
            gradients, untracked = self._open(snapshot, call), self._untracked
        self._pace.keep(route, stream)
        arrivals: dict[int, WeightEvents] = {}
        if tensors and (remote := [lane for lane in lanes if not owns_weights(lane)]):
            with torch.no_grad():
                arrivals = self.mirror.update(self._dense(snapshot, exotic), remote, route)
            if len(remote) == len(lanes):  # the first lane is idle, so no replica waits for the user's tensors
                arrivals[0].wait_all()
        # A compiled function that is handed a module reads its weights unseen, and the first call may compile one.
        at_once = opens and (not self._calls or _torch.has_compiled())
        prepared, movable = [], list(self._recurrent.intersection(untracked)) if self._recurrent else []
        for lane in lanes:
            own = arrivals.get(lane.index) or _no_arrivals(lane, len(tensors))
            if opens and arrivals:
                own.open(at_once)
            copies, values = (
                ([], tensors) if owns_weights(lane) else (self.mirror.copies(lane), self.mirror.values(lane))
            )
            placed = {index: place(tensors[index], lane.device, route) for index in exotic}
            prepared.append(LaneWeights(lane, values, copies, gradients, placed, untracked, own, movable))
        self._calls += any(own.events for own in arrivals.values())
        return prepared

    def watch(self, outputs: Sequence[Tensor]) -> None:
        """Note which backward passes come through the last call's outputs. Any other is a reentrant checkpoint's."""
        if self._passes is not None:
            for node in {output.grad_fn for output in outputs} - {None}:
                node.register_prehook(functools.partial(_note_pass, self._passes))  # type: ignore[union-attr]

    def _dense(self, snapshot: ModuleSnapshot, exotic: list[int]) -> list[Tensor]:
        dense = list(snapshot.tensors)
        for index in self._irregular:
            dense[index] = self.mirror.specs[index].empty(snapshot.home)
            if index not in exotic:
                dense[index].copy_(snapshot.tensors[index])
        return dense

    def _open(self, snapshot: ModuleSnapshot, call: ReducerCall) -> Gradients:
        reductions = self._reducer.open(snapshot.tensors, call)
        if not packs_natively(snapshot):
            return Gradients(self._reducer, reductions)
        return Gradients(self._reducer, reductions, self._reducer.inboxes(reductions), [own for _, own in reductions])

    def _arrange(self, snapshot: ModuleSnapshot, wanted: list[bool]) -> None:
        """Weights that train share no bucket with frozen ones. Freezing them again, as a GAN does, moves nothing."""
        tensors, count = snapshot.tensors, snapshot.bounds.parameters
        forms = snapshot.forms.memory, count, self._lanes
        trained = set(itertools.compress(range(count), wanted))
        if forms != self._forms or not trained <= self._trained:
            self._trained = trained | self._trained if forms == self._forms else trained
            regular = [_torch.is_strided(t) and _torch.is_dense(t) and not _torch.is_lazy_value(t) for t in tensors]
            specs = [_spec(tensor, plain) for tensor, plain in zip(tensors, regular, strict=True)]
            self.mirror.arrange(specs, [index in self._trained for index in range(count)], self._lanes)
            self._irregular = [index for index, plain in enumerate(regular) if not plain]
            self._grouping = None
            rnns = [module for module in snapshot.modules if isinstance(module, nn.RNNBase)]
            recurrent = {id(weight) for rnn in rnns for weight in rnn.parameters()}
            self._recurrent = {index for index in range(count) if id(tensors[index]) in recurrent}
        self._forms = forms  # the very lists, which the next call need not compare

    def _regroup(self, tensors: list[Tensor], wanted: list[bool], exotic: list[int]) -> None:
        """A group is what needs gradients in one bucket. Autograd visits all its members if it reaches one.

        So some must stand alone: weights with hooks, which would be called with None, and tensors with a graph of
        their own, which an earlier backward may have freed.
        """
        alone = list(map(any, map(_torch.graph_and_hooks, tensors)))
        if (wanted, alone) == self._grouping:
            return
        specs = self.mirror.specs
        groups: dict[Any, list[int]] = collections.defaultdict(list)
        for bucket, indices in self.mirror.buckets:
            for index in indices:
                if wanted[index] and index not in exotic:
                    groups[index if alone[index] else (bucket, specs[index].dtype)].append(index)
        self._reducer = Reducer([GradientGroup(indices, specs) for indices in groups.values()])
        self._untracked = [index for index, needed in enumerate(wanted) if not needed]
        self._grouping = wanted, alone


class _Pace:
    """Keeps the host from uploading batch after batch while the devices are still busy with an early one.

    Each upload has a block of its own until its step has run. Nothing else grows with the host's lead.
    """

    def __init__(self) -> None:
        self._calls: collections.deque[tuple[streams.Event, int]] = collections.deque()

    def keep(self, route: Route, stream: streams.Stream) -> None:
        """After a call's uploads: wait for the call before last, if enough has been uploaded since to matter."""
        uploaded = route.sent_from(CPU)
        if stream is None or not uploaded:
            return
        self._calls.append((streams.mark(stream), max(uploaded, 4096)))
        finished = None
        while len(self._calls) > 1 and sum(nbytes for _, nbytes in self._calls) > UNPACED_BYTES:
            finished, _ = self._calls.popleft()  # marked as the last call began, or an earlier one
        if finished is not None and not finished.query():
            finished.synchronize()


def packs_natively(snapshot: ModuleSnapshot) -> bool:
    """Modes and subclasses would see the binary's ops, and compiled autograd cannot trace its nodes."""
    is_plain = not (snapshot.compiled or snapshot.has_subclasses or any(_torch.torch_modes()))
    return is_plain and snapshot.home.type == "cuda" and binary.is_ready()


def _no_arrivals(lane: Lane, count: int) -> WeightEvents:
    timetable = Timetable([-1] * count, [], [], set())
    return WeightEvents(lane.device, streams.of(lane.device), timetable, PendingBroadcast(()))


def _note_pass(passes: set[int], _: Any) -> None:
    passes.add(_torch.backward_id())


def _spec(tensor: Tensor, regular: bool) -> Spec:
    if not _torch.is_strided(tensor):
        return _NOTHING
    return Spec(tensor.dtype, tensor.shape, (tensor if regular else torch.empty(tensor.shape, device="meta")).stride())
