"""Gradients on their way from the lanes to the user's weights, group by group, while backward is still running.

    weights -> Finish -> Start -> one Pack for each lane and call -> that lane's weights

In backward, a Pack runs on its lane's thread as soon as its gradients exist, and puts them in one flat tensor. Start
runs once they all have, and begins the sum on side streams. Its output is on the CPU, so it takes the thread that
called backward, which is idle. Finish runs last of all, so that the first device waits for the sum only when it has
nothing else to do. The edges only order the nodes: the data goes through the Reduction, or autograd would make one
stream wait for every gradient of every lane.

Where the followers' binary is loaded, the Packs are those of `follow/packs.h`, and the lanes' threads need no GIL.
"""

from __future__ import annotations

import collections
import operator
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import TensorWeakRef

from .. import _torch, forks, kernels
from ..links import Route, place, streams
from ..links.flat_layout import Spec, Tiling
from ..links.transfer import Split, scatter_many
from ..plan import Lane
from ..thresholds import LARGE_BYTES
from .buckets import aliases
from .sums import Term, start_sum

_strides = operator.attrgetter("strides")


class GradientGroup:
    """Members of one bucket whose gradients travel together."""

    def __init__(self, indices: list[int], specs: Sequence[Spec]) -> None:
        self.indices, self.specs = indices, [specs[index] for index in indices]
        self.dtype, self.everyone = self.specs[0].dtype, tuple(range(len(indices)))
        self.travels_as_is = len(indices) == 1 and self.specs[0].nbytes >= LARGE_BYTES
        self._tiling = Tiling(self.specs)
        self._part = self.everyone, self._tiling  # the last members asked for: a weight that is unused mostly stays so
        self.last: Callable[[], Tensor | None] = lambda: None  # the token of the last call's reduction
        self.sources: dict[int, tuple[int, streams.Stream, streams.Event]] = {}  # a lane and its stream, by an event

    def tiling(self, members: tuple[int, ...]) -> Tiling:
        if len(members) == len(self.specs):
            return self._tiling
        if (part := self._part)[0] != members:
            part = self._part = members, Tiling([self.specs[member] for member in members])
        return part[1]

    def fits(self, grads: Sequence[Any], members: tuple[int, ...] | None = None) -> bool:
        """The usual case: each member's gradient is there, and lies as its weight does."""
        strides = list(map(_strides, self.specs if members is None else self.tiling(members).specs))
        try:  # a Python loop over the gradients of eight lanes would cost a tenth of the step
            if set(map(type, grads)) != {Tensor} or list(map(Tensor.stride, grads)) != strides:
                return False
            return (
                all(map(Tensor.data_ptr, grads))
                and not any(map(Tensor.is_neg, grads))
                and not any(map(Tensor.is_conj, grads))
            )
        except RuntimeError:  # a sparse gradient has no address
            return False

    @forks.cached_property
    def handle(self) -> Tensor:
        """Its twin in C++."""
        size = self.dtype.itemsize
        length = (self.specs[0].nbytes if self.travels_as_is else self._tiling.nbytes) // size
        flat = torch.empty(length, dtype=self.dtype, device="meta")
        places = zip(self.specs, self._tiling.offsets, strict=True)
        forms = [flat.as_strided(spec.shape, spec.strides, offset // size) for spec, offset in places]
        return torch.ops.dpfast_tape.group(self.indices, forms, length, self.travels_as_is)  # type: ignore[no-any-return]


class ReducerCall(NamedTuple):
    """What the reductions of one call share."""

    home: torch.device
    stream: streams.Stream
    route: Route
    on_finish: Callable[[float], None]
    zeros_for_unused: bool
    passes: set[int] | None  # under DistributedDataParallel: the backward passes that came through the call's outputs


class Reducer:
    """One partition of the weights that need gradients. It lasts from call to call."""

    def __init__(self, groups: list[GradientGroup]) -> None:
        self._groups = groups
        self._events: dict[tuple[int, streams.Stream], list[int]] = {}

    def open(self, tensors: Sequence[Tensor], call: ReducerCall) -> list[tuple[Reduction, Tensor]]:
        """For each group: the reduction that serves this call, and the token that each lane's Pack hangs on.

        A call joins an earlier one that still awaits its backward, so that their gradients add up on the lanes.
        """
        reductions = [Reduction(group, call) for group in self._groups]
        ends = [_Finish.apply(own, *map(tensors.__getitem__, own.group.indices)) for own in reductions]
        # A backward that reaches one weight then reaches them all.
        joint = torch.cat(ends) if call.zeros_for_unused and ends else None
        opened = []
        for at, (reduction, end) in enumerate(zip(reductions, ends, strict=True)):
            earlier, finish = reduction.group.last(), end.grad_fn
            start: Any = None if earlier is None else earlier.grad_fn
            if start is None or start.finish.next_functions != finish.next_functions or not start.reduction.admit(call):
                earlier = _Start.apply(reduction, finish, end if joint is None else joint)
                start, reduction.group.last = earlier.grad_fn, TensorWeakRef(earlier)
                # The sums queue up on side streams, so of those that are ready the last layers' must go first.
                _torch.set_priority(start, _torch.FIRST + at)
            _torch.set_priority(finish, _torch.LAST)
            opened.append((start.reduction, earlier))
        return opened  # type: ignore[return-value]

    def inboxes(self, reductions: Sequence[tuple[Reduction, Tensor]]) -> list[Tensor]:
        """Where the Packs in C++ leave what they have, for each reduction."""
        if lacking := [reduction for reduction, _ in reductions if reduction.inbox is None]:
            made = torch.ops.dpfast_tape.inboxes([reduction.group.handle for reduction in lacking])
            for reduction, inbox in zip(lacking, made, strict=True):
                reduction.inbox = inbox
        return [reduction.inbox for reduction, _ in reductions]  # type: ignore[misc]

    def events(self, lane: int, stream: streams.Stream) -> list[int]:
        """CUDA's handles of the events that the lane's Packs in C++ record. A later call may record them anew."""
        if (handles := self._events.get((lane, stream))) is None:
            handles = []
            for group in self._groups:
                event: Any = streams.mark(stream)
                group.sources[event.cuda_event] = lane, stream, event
                handles.append(event.cuda_event)
            self._events[lane, stream] = handles
        return handles


class _Pass:
    """What one backward pass has brought so far. Reentrant checkpoints make many, each with a few gradients."""

    def __init__(self) -> None:
        self.terms: dict[tuple[tuple[int, ...], int, int], Term] = {}  # by members, lane and stream
        self.loose: list[tuple[int, int, Tensor, streams.Stream]] = []  # sparse, or to be differentiated again
        self.sums: list[tuple[tuple[int, ...], Tensor, streams.Event]] = []


class Reduction:
    """One group's gradients, for the calls that one backward pass may cover."""

    def __init__(self, group: GradientGroup, call: ReducerCall) -> None:
        self.group, self._call = group, call
        self.inbox: Tensor | None = None
        self._passes: dict[int, _Pass] = {}
        self._has_run = False

    def admit(self, call: ReducerCall) -> bool:
        """Serve a further call too, if no backward has begun."""
        if self._has_run or call.stream is not self._call.stream or (call.passes, self._call.passes) != (None, None):
            return False
        self._call = call
        return True

    def attach(self, token: Tensor, lane: Lane, weights: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """The lane's weights, as tensors whose gradients come here."""
        handed: dict[int, Tensor] | None = {} if self.group.travels_as_is else None
        edge = token if handed is None else _Claim.apply(self, lane, handed, token)
        attached = _Pack.apply(self, lane, weights, handed, edge)
        node: Any = attached[0].grad_fn
        self.expect(node, token)
        _torch.set_priority(node, _torch.FIRST)
        if handed is not None:
            _torch.set_priority(edge.grad_fn, _torch.FIRST)
        return attached

    def expect(self, node: Any, token: Tensor) -> None:
        """`node` will make a deposit. A later call can join this reduction for as long as the node lives."""
        vars(node).setdefault("tokens", []).append(token)

    def deposit(self, lane: Lane, grads: Sequence[Tensor | None], *, borrowed: bool = True, fit: bool = False) -> None:
        """Take a lane's gradients, on its current stream. Unless they are `borrowed`, their memory may be kept.

        `fit` says that the caller has asked `group.fits` about these very tensors before.
        """
        self._take(lane.index, streams.of(lane.device), grads, borrowed, fit)

    @streams.recovering  # the calling thread runs it, so Ctrl-C may strike while a side stream is current
    def start(self) -> None:
        """Once every Pack of this pass has run. Lanes that used different weights are summed apart."""
        this, call = self._pass(), self._call
        if self.inbox is not None:
            self._collect(this)
        chains: dict[tuple[int, ...], list[Term]] = collections.defaultdict(list)
        for key in sorted(this.terms, key=lambda key: (key[0], -key[1])):
            chains[key[0]].append(this.terms.pop(key))
        for members, terms in chains.items():
            total = start_sum(terms, call.stream, call.home, call.route, stay_wide=len(chains) > 1)
            this.sums.append((members, *total))

    def finish(self) -> list[Tensor | None]:
        group, call = self.group, self._call
        grads: list[Any] = [None] * len(group.specs)
        this = self._passes.pop(_torch.backward_id(), None) or _Pass()
        terms: list[tuple[int, Tensor]] = []
        for members, total, ready in this.sums:
            streams.wait(call.stream, ready)
            terms += zip(members, group.tiling(members).views(total), strict=True)
        terms += self._fetch(sorted(this.loose, key=lambda entry: entry[:2]))
        wide = torch.promote_types(group.dtype, torch.float32)
        for member, term in terms:  # dense terms come first: torch adds sparse to dense, not dense to sparse
            grads[member] = term if grads[member] is None else grads[member].to(wide) + term.to(wide)
        if call.zeros_for_unused:
            pairs = zip(grads, group.specs, strict=True)
            grads = [spec.empty(call.home).zero_() if grad is None else grad for grad, spec in pairs]
        if terms:
            call.on_finish(time.perf_counter())
        return grads  # autograd casts each to its weight's dtype

    def _pass(self) -> _Pass:
        key, passes = _torch.backward_id(), self._call.passes
        if passes and key not in passes:
            raise RuntimeError(
                "A reentrant checkpoint inside FastDataParallel gives its gradients in parts, and "
                "DistributedDataParallel would average the first part only. Pass use_reentrant=False."
            )
        self._has_run = True
        return self._passes.get(key) or self._passes.setdefault(key, _Pass())

    def _collect(self, this: _Pass) -> None:
        group, count = self.group, len(self.group.specs)
        events, flats, others, grads = torch.ops.dpfast_tape.collect(self.inbox)
        for (lane, stream, ready), flat in zip(map(group.sources.__getitem__, events), flats, strict=True):
            if (key := (group.everyone, lane, id(stream))) in this.terms:
                with streams.using([stream]):
                    _add(this.terms, key, flat, stream)
            else:
                this.terms[key] = Term(flat, stream, ready)
        for at, (lane, stream, _) in enumerate(map(group.sources.__getitem__, others)):
            with streams.using([stream]):
                self._take(lane, stream, grads[at * count : (at + 1) * count], borrowed=True, fit=False)

    def _take(
        self, lane: int, stream: streams.Stream, grads: Sequence[Tensor | None], borrowed: bool, fit: bool
    ) -> None:
        """It takes no lock: one lane's deposits of one pass come from one thread."""
        this, members, dense = self._pass(), self.group.everyone, grads
        if torch.is_grad_enabled() or not (fit or self.group.fits(grads)):
            members, dense = self._sort(lane, grads, this, stream)
        if members:
            _add(this.terms, (members, lane, id(stream)), self._flatten(members, dense, borrowed), stream)  # type: ignore[arg-type]

    def _sort(
        self, lane: int, grads: Sequence[Tensor | None], this: _Pass, stream: streams.Stream
    ) -> tuple[tuple[int, ...], list[Tensor]]:
        """The members whose gradients can be packed, and those in the weights' layout. The others go one by one."""
        given = tuple(member for member, grad in enumerate(grads) if grad is not None)
        there: list[Any] = list(map(grads.__getitem__, given))
        if not given or (not torch.is_grad_enabled() and self.group.fits(there, given)):
            return given, there
        members, dense = [], []
        for member, (grad, spec) in enumerate(zip(grads, self.group.specs, strict=True)):
            if grad is None:
                continue
            if torch.is_grad_enabled() or grad.layout is not torch.strided or _torch.is_batched(grad):
                this.loose.append((lane, member, grad, stream))
            else:
                members.append(member)
                dense.append(_laid_out(grad, spec))
        return tuple(members), dense

    def _flatten(self, members: tuple[int, ...], grads: Sequence[Tensor], borrowed: bool) -> Tensor:
        if self.group.travels_as_is:
            flat = grads[0].as_strided((grads[0].numel(),), (1,)).data
            return flat.clone() if borrowed else flat
        tiling, dtype = self.group.tiling(members), self.group.dtype
        flat = torch.empty(tiling.nbytes // dtype.itemsize, dtype=dtype, device=grads[0].device)
        kernels.pack(flat, grads, tiling.offsets)
        return flat

    def _fetch(self, loose: list[tuple[int, int, Tensor, streams.Stream]]) -> list[tuple[int, Tensor]]:
        if not loose:
            return []
        home, route = self._call.home, self._call.route
        dense = [(member, grad) for _, member, grad, _ in loose if grad.layout is torch.strided]
        sparse = [(member, grad) for _, member, grad, _ in loose if grad.layout is not torch.strided]
        with streams.using({stream for *_, stream in loose}):
            cuts = [Split(grad.clone() if _torch.is_lazy_value(grad) else grad, None) for _, grad in dense]
            moved = scatter_many(cuts, [home], route)
            terms = [(member, piece) for (member, _), (piece,) in zip(dense, moved, strict=True)]
            return terms + [(member, place(grad, home, route)) for member, grad in sparse]


def _add(terms: dict[Any, Term], key: Any, flat: Tensor, stream: streams.Stream) -> None:
    """On `stream`, which is current."""
    if (earlier := terms.get(key)) is not None:
        kernels.sum_into(earlier.flat, [earlier.flat, flat])
    terms[key] = Term(flat if earlier is None else earlier.flat, stream, streams.mark(stream))


def _is_plain(grad: Tensor) -> bool:
    is_dense = type(grad) is Tensor and grad.layout is torch.strided
    return is_dense and not (_torch.is_lazy_value(grad) or _torch.is_batched(grad))


def _laid_out(grad: Tensor, spec: Spec) -> Tensor:
    """The gradient with its bytes in the order of the weight's."""
    if _is_plain(grad) and spec.lies_like(spec._replace(strides=grad.stride())):
        return grad
    return spec.empty(grad.device).copy_(grad)


def _is_shared(tensor: Tensor) -> bool:
    """Whether another tensor lives in its storage, or the storage holds more than this one."""
    fresh = torch.empty(0, device="cpu")
    storage, alone = tensor.untyped_storage(), _torch.storage_users(fresh.untyped_storage())
    return storage.nbytes() != tensor.nbytes or _torch.storage_users(storage) > alone


class _Finish(torch.autograd.Function):
    """Hands the sums to autograd."""

    @staticmethod
    def forward(ctx: Any, reduction: Reduction, *weights: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.reduction = reduction
        return torch.empty(0, device=weights[0].device)  # a node runs on the thread of its output's device

    @staticmethod
    def backward(ctx: Any, _: None) -> Any:
        return None, *ctx.reduction.finish()


class _Start(torch.autograd.Function):
    """Begins the sum."""

    @staticmethod
    def forward(ctx: Any, reduction: Reduction, finish: Any, _: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.reduction, ctx.finish = reduction, finish
        return torch.empty(0, device="cpu")

    @staticmethod
    def backward(ctx: Any, _: None) -> Any:
        ctx.reduction.start()
        return None, None, None


class _Pack(torch.autograd.Function):
    """Deposits a lane's gradients, or hands a large one on to a `_Claim`."""

    @staticmethod
    def forward(ctx: Any, reduction: Reduction, lane: Lane, weights: Sequence[Tensor], handed: Any, _: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.reduction, ctx.lane, ctx.handed = reduction, lane, handed
        return aliases(weights, lane)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        if ctx.handed is not None and not torch.is_grad_enabled() and _is_plain(grads[0]):
            ctx.handed[_torch.backward_id()] = grads[0].data
        else:
            ctx.reduction.deposit(ctx.lane, grads)
        return (None,) * 5


class _Claim(torch.autograd.Function):
    """Runs once autograd has let go of the gradient, when it shows whether anything else, such as a hook, holds it."""

    @staticmethod
    def forward(ctx: Any, reduction: Reduction, lane: Lane, handed: dict[int, Tensor], _: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.reduction, ctx.lane, ctx.handed = reduction, lane, handed
        return torch.empty(0, device=lane.device)

    @staticmethod
    def backward(ctx: Any, _: None) -> Any:
        if (grad := ctx.handed.pop(_torch.backward_id(), None)) is not None:
            ctx.reduction.deposit(ctx.lane, [grad], borrowed=_is_shared(grad))
        return (None,) * 4
