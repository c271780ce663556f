"""A call's weights for each lane: up to date, and joined to the user's own by autograd.

Keeps the host from uploading batch after batch while the devices are still busy with an early one.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch
from ..devices import CPU
from ..links import Route, place, streams
from ..links.flat_layout import Spec
from ..plan import Lane
from ..replicas.snapshot import ModuleSnapshot
from ..thresholds import UNPACED_BYTES
from .broadcast import WeightEvents
from .buckets import BucketCopy, aliases, owns_weights
from .mirror import Mirror
from .reducer import GradientGroup, ReducerCall, Reduction


class Pace:
    """Each upload has a block of its own until its step has run. Nothing else grows with the host's lead."""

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


_form_of = operator.attrgetter("dtype", "shape", "layout")
_needs_grad = operator.attrgetter("requires_grad")
_NOTHING = Spec(torch.uint8, torch.Size([0]), (1,))


@dataclasses.dataclass(frozen=True)
class LaneWeights:
    """One lane's weights in one call. The first lane has the user's own, so its buffers are the ones that last."""

    lane: Lane
    values: list[Tensor]  # in the order of `ModuleSnapshot.tensors`
    copies: Sequence[BucketCopy]
    reductions: Sequence[tuple[Reduction, Tensor]]
    exotic: dict[int, Tensor]  # what no bucket can hold, such as sparse tensors
    untracked: Sequence[int]  # values whose gradients are not needed
    arrivals: WeightEvents  # whoever reads or writes `values` other than through a replica waits for these first
    movable: Sequence[int] = ()  # those of `untracked` that forward may move, which must not move the user's own

    def tensors(self) -> list[Tensor]:
        """New tensors over the lane's memory. While any of them lives, that memory is not overwritten."""
        values = self.values
        tensors = list(values)
        shielded = self.movable if owns_weights(self.lane) else self.untracked
        for index, tensor in zip(shielded, aliases(map(values.__getitem__, shielded), self.lane), strict=True):
            tensors[index] = tensor
        for reduction, token in self.reductions:
            indices = reduction.group.indices
            attached = reduction.attach(token, self.lane, [values[index] for index in indices])
            for index, tensor in zip(indices, attached, strict=True):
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
        self._pace = Pace()
        self._calls = 0  # those that sent weights
        self._lanes = 1  # the most that a call has had
        self._forks = False  # whether forward has read a weight on a stream of its own
        self._forms: Any = None
        self._recurrent: set[int] = set()  # with cuDNN, `flatten_parameters()` moves an RNN's weights
        self._trained: set[int] = set()  # parameters that have needed a gradient at some time
        self._irregular: list[int] = []  # not dense, or not strided at all
        self._grouping: Any = None
        self._groups: list[GradientGroup] = []
        self._untracked: list[int] = []
        self._passes: set[int] | None = None

    def prepare(
        self, snapshot: ModuleSnapshot, lanes: Sequence[Lane], route: Route, on_finish: Callable[[float], None]
    ) -> list[LaneWeights]:
        """The host's own work comes first, since both the pace and a fingerprint may make it wait."""
        tensors = snapshot.tensors
        wanted = list(map(_needs_grad, tensors))
        self._lanes = max(self._lanes, len(lanes))
        self._arrange(snapshot, wanted)
        exotic = [index for index in self._irregular if not _torch.is_strided(tensors[index])]
        reductions: list[tuple[Reduction, Tensor]] = []
        untracked: Sequence[int] = range(len(tensors))
        self._passes = set() if _torch.in_ddp() else None
        stream = streams.of(snapshot.home)
        if torch.is_grad_enabled():
            self._regroup(tensors, wanted, exotic)
            call = ReducerCall(
                len(lanes), snapshot.home, stream, route, on_finish, self._zeros_for_unused, self._passes
            )
            reductions, untracked = self._open(tensors, call), self._untracked
        self._pace.keep(route, stream)
        arrivals: dict[int, WeightEvents] = {}
        if tensors and (remote := [lane for lane in lanes if not owns_weights(lane)]):
            with torch.no_grad():
                arrivals = self.mirror.update(self._dense(snapshot, exotic), remote, route)
            if len(remote) == len(lanes):  # the first lane is idle, so no replica waits for the user's tensors
                arrivals[0].wait_all()
        prepared, movable = [], list(self._recurrent.intersection(untracked)) if self._recurrent else []
        for lane in lanes:
            own = arrivals.get(lane.index) or WeightEvents(lane.device, len(tensors))
            self._choose_waits(own)
            copies, values = (
                ([], tensors) if owns_weights(lane) else (self.mirror.copies(lane), self.mirror.values(lane))
            )
            placed = {index: place(tensors[index], lane.device, route) for index in exotic}
            prepared.append(LaneWeights(lane, values, copies, reductions, placed, untracked, own, movable))
        self._calls += any(own.events for own in arrivals.values())
        return prepared

    def watch(self, outputs: Sequence[Tensor]) -> None:
        """Note which backward passes come through the last call's outputs. Any other is a reentrant checkpoint's."""
        if self._passes is not None:
            for node in {output.grad_fn for output in outputs} - {None}:
                node.register_prehook(functools.partial(_note_pass, self._passes))  # type: ignore[union-attr]

    def _choose_waits(self, arrivals: WeightEvents) -> None:
        """A compiled function that is handed a module reads its weights unseen, and the first call may compile one."""
        if not self._calls or self._forks or _torch.has_compiled():
            arrivals.wait_all()
        elif self._calls == 1:
            arrivals.rehearse(functools.partial(setattr, self, "_forks", True))

    def _dense(self, snapshot: ModuleSnapshot, exotic: list[int]) -> list[Tensor]:
        dense = list(snapshot.tensors)
        for index in self._irregular:
            dense[index] = self.mirror.specs[index].empty(snapshot.home)
            if index not in exotic:
                dense[index].copy_(snapshot.tensors[index])
        return dense

    def _open(self, tensors: list[Tensor], call: ReducerCall) -> list[tuple[Reduction, Tensor]]:
        opened = [group.open([tensors[index] for index in group.indices], call) for group in self._groups]
        if self._zeros_for_unused and opened:  # a backward that reaches one weight then reaches them all
            joint = torch.cat([token for _, token in opened])
            return [(reduction, joint) for reduction, _ in opened]
        return opened

    def _arrange(self, snapshot: ModuleSnapshot, wanted: list[bool]) -> None:
        """Weights that train share no bucket with frozen ones. Freezing them again, as a GAN does, moves nothing."""
        tensors, count = snapshot.tensors, snapshot.bounds.parameters
        try:
            strides = list(map(Tensor.stride, tensors))
        except RuntimeError:  # compressed sparse layouts have none
            strides = [tensor.stride() if _torch.is_strided(tensor) else () for tensor in tensors]
        conjugates = any(map(Tensor.is_conj, tensors)) and list(map(Tensor.is_conj, tensors))
        forms = list(map(_form_of, tensors)), strides, count, conjugates, self._lanes
        trained = set(itertools.compress(range(count), wanted))
        if forms != self._forms or not trained <= self._trained:
            self._trained = trained | self._trained if forms == self._forms else trained
            regular = [_torch.is_strided(t) and _torch.is_dense(t) and not _torch.is_lazy_value(t) for t in tensors]
            specs = [_spec(tensor, plain) for tensor, plain in zip(tensors, regular, strict=True)]
            self.mirror.arrange(specs, [index in self._trained for index in range(count)], self._lanes)
            self._irregular = [index for index, plain in enumerate(regular) if not plain]
            self._forms, self._grouping = forms, None
            rnns = [module for module in snapshot.modules if isinstance(module, nn.RNNBase)]
            recurrent = {id(weight) for rnn in rnns for weight in rnn.parameters()}
            self._recurrent = {index for index in range(count) if id(tensors[index]) in recurrent}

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
        self._groups = [GradientGroup(indices, specs) for indices in groups.values()]
        self._untracked = [index for index, needed in enumerate(wanted) if not needed]
        self._grouping = wanted, alone


def _note_pass(passes: set[int], _: Any) -> None:
    passes.add(_torch.backward_id())


def _spec(tensor: Tensor, regular: bool) -> Spec:
    if not _torch.is_strided(tensor):
        return _NOTHING
    return Spec(tensor.dtype, tensor.shape, (tensor if regular else torch.empty(tensor.shape, device="meta")).stride())
