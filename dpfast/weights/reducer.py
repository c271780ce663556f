"""Gradients on their way from the lanes to the user's weights, bucket by bucket, while backward is still running.

    weights -> Finish -> one Pack for each lane and call -> that lane's weights

In backward, a Pack runs on its lane's thread as soon as its gradients exist, and puts them in one flat tensor. The last
one starts the sum on side streams. Finish runs last of all, so that the first device waits for the sum only when it
has nothing else to do. The edges only order the nodes: the data goes through the Reduction, or autograd would make one
stream wait for every gradient of every lane.

The sum of the lanes' flat gradients, on side streams, into the first device's.
"""

from __future__ import annotations

import collections
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _torch, forks, kernels
from ..links import Route, collectives, issue, place, streams
from ..links.builder import Builder
from ..links.flat_layout import Spec, Tiling
from ..links.schedule import Schedule
from ..links.transfer import Cut, scatter_many
from ..plan import Lane
from ..thresholds import LARGE_BYTES
from .buckets import aliases


class Term(NamedTuple):
    """One lane's gradients, in memory that nothing else uses. `stream` owns it, and has filled it at `ready`."""

    flat: Tensor
    stream: streams.Stream
    ready: streams.Event


class _Loan:
    """Memory that the sums of one backward pass are using. Its owners wait for them only when that ends.

    `record_stream` would keep each block from the next step for as long as the host is ahead of the devices.
    """

    def __init__(self, work: streams.Stream) -> None:
        self._work = work  # every step of a sum comes before one on this stream
        self.terms: list[Term] = []
        self.scratch: list[Tensor] = []

    def settle(self) -> None:
        if self.terms:
            done = streams.mark(self._work)
            for owner in {id(term.stream): term.stream for term in self.terms}.values():
                streams.wait(owner, done)
        self.terms, self.scratch = [], []

    __del__ = settle  # a backward that fails drops its callbacks


_loans: weakref.WeakValueDictionary[tuple[int, torch.device], _Loan] = weakref.WeakValueDictionary()
_lending = forks.lock()


def _loan_for(device: torch.device) -> _Loan:
    key = _torch.backward_id(), device
    with _lending:
        if (loan := _loans.get(key)) is None:
            loan = _loans[key] = _Loan(streams.side(device, "work"))
            _torch.after_backward(loan.settle)
    return loan


def start_sum(
    terms: Sequence[Term], home: streams.Stream, device: torch.device, route: Route, *, stay_wide: bool
) -> tuple[Tensor, streams.Event]:
    """In a backward pass: add the terms in order. After the event, the total belongs to `home`, a stream of `device`.

    With `stay_wide`, a sum of 16-bit terms is left in float32, for the caller to add to others.
    """
    last = terms[-1]
    dtype = last.flat.dtype
    out_dtype = torch.promote_types(dtype, torch.float32) if stay_wide and len(terms) > 1 else dtype
    in_place = last.flat.device == device and last.stream is home and out_dtype is dtype
    if in_place and len(terms) == 1:
        return last.flat, None
    devices = tuple(term.flat.device for term in terms)
    if not in_place:
        with streams.using([home]):
            terms = [
                *terms,
                Term(torch.empty_like(last.flat, dtype=out_dtype, device=device), home, streams.mark(home)),
            ]
    schedule = _plan(route, devices, None if in_place else device, last.flat.nbytes, dtype, out_dtype)
    loan = _loan_for(device)
    loan.terms += terms
    loan.scratch = issue(schedule, [term.flat for term in terms], route, [term.ready for term in terms])
    return terms[-1].flat, streams.mark(streams.side(device, "work"))


def _plan_sum(
    route: Route,
    devices: Sequence[torch.device],
    apart: torch.device | None,
    nbytes: int,
    dtype: torch.dtype,
    out_dtype: torch.dtype,
) -> tuple[Builder, Schedule]:
    """The buffers are the terms, and then the total if it lies `apart`. Each comes with its event."""
    builder = collectives.start([*devices, apart] if apart else devices, route)
    terms = [builder.buffer(device, nbytes, after_event=True) for device in devices]
    out = builder.buffer(apart, nbytes // dtype.itemsize * out_dtype.itemsize, after_event=True) if apart else terms[-1]
    collectives.reduce(builder, terms, dtype.to_real(), out, out_dtype.to_real())
    builder.give_back([out], "work")
    return builder, builder.build()


_plan = collectives.Planned(_plan_sum, capacity=512)  # one for each size of bucket


class GradientGroup:
    """Members of one bucket whose gradients travel together."""

    def __init__(self, indices: list[int], specs: Sequence[Spec]) -> None:
        self.indices, self.specs = indices, [specs[index] for index in indices]
        self.dtype, self.everyone = self.specs[0].dtype, tuple(range(len(indices)))
        self._strides = [spec.strides for spec in self.specs]
        self.travels_as_is = len(indices) == 1 and self.specs[0].nbytes >= LARGE_BYTES
        self._tiling = Tiling(self.specs)
        self._open: Callable[[], Tensor | None] = lambda: None

    def tiling(self, members: tuple[int, ...]) -> Tiling:
        return self._tiling if len(members) == len(self.specs) else Tiling([self.specs[member] for member in members])

    def fits(self, grads: Sequence[Any]) -> bool:
        """The usual case: every gradient is there, and lies as its weight does."""
        try:  # a Python loop over the gradients of eight lanes would cost a tenth of the step
            if set(map(type, grads)) != {Tensor} or list(map(Tensor.stride, grads)) != self._strides:
                return False
            return (
                all(map(Tensor.data_ptr, grads))
                and not any(map(Tensor.is_neg, grads))
                and not any(map(Tensor.is_conj, grads))
            )
        except RuntimeError:  # a sparse gradient has no address
            return False

    def open(self, weights: Sequence[Tensor], call: ReducerCall) -> tuple[Reduction, Tensor]:
        """The reduction for a call, and the token that each lane's Pack hangs on.

        A call joins an earlier one that still awaits its backward, so that their gradients add up on the lanes.
        """
        reduction = Reduction(self, call)
        token = _Finish.apply(reduction, *weights)
        earlier = self._open()
        if earlier is not None and earlier.grad_fn.next_functions == token.grad_fn.next_functions:  # type: ignore[union-attr]
            other: Reduction = earlier.grad_fn.reduction  # type: ignore[union-attr]
            if other.admit(call):
                return other, earlier
        _torch.set_priority(token.grad_fn, _torch.LAST)
        self._open = weakref.ref(token)
        return reduction, token


class ReducerCall(NamedTuple):
    """What the reductions of one call share."""

    lanes: int
    home: torch.device
    stream: streams.Stream
    route: Route
    on_finish: Callable[[float], None]
    zeros_for_unused: bool
    passes: set[int] | None  # under DistributedDataParallel: the backward passes that came through the call's outputs


class _Pass:
    """What one backward pass has brought so far. Reentrant checkpoints make many, each with a few gradients."""

    def __init__(self, awaited: int) -> None:
        self.awaited = awaited
        self.terms: dict[tuple[tuple[int, ...], int, int], Term] = {}  # by members, lane and stream
        self.loose: list[tuple[int, int, Tensor, streams.Stream]] = []  # sparse, or to be differentiated again
        self.sums: list[tuple[tuple[int, ...], Tensor, streams.Event]] = []


class Reduction:
    """One group's gradients, for the calls that one backward pass may cover."""

    def __init__(self, group: GradientGroup, call: ReducerCall) -> None:
        self.group, self._call = group, call
        self._packs: list[weakref.ref[Any]] = []
        self._passes: dict[int, _Pass] = {}
        self._is_shared = self._has_run = False
        self._lock = forks.lock()

    def admit(self, call: ReducerCall) -> bool:
        """Serve a further call too, if no backward has begun."""
        with self._lock:
            if (
                self._has_run
                or call.stream is not self._call.stream
                or (call.passes, self._call.passes) != (None, None)
            ):
                return False
            self._call, self._is_shared = call, True
            self._packs = [pack for pack in self._packs if pack() is not None]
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
        """`node` will make one deposit. A later call can join this reduction for as long as the node lives."""
        vars(node).setdefault("tokens", []).append(token)
        self._packs.append(weakref.ref(node))

    def deposit(self, lane: Lane, grads: Sequence[Tensor | None], *, borrowed: bool = True, fit: bool = False) -> None:
        """Take a lane's gradients, on its current stream. Unless they are `borrowed`, their memory may be kept.

        `fit` says that the caller has asked `group.fits` about these very tensors before.
        """
        this, group, stream = self._pass(), self.group, streams.of(lane.device)
        members, dense = group.everyone, grads
        if torch.is_grad_enabled() or not (fit or group.fits(grads)):
            members, dense = self._sort(lane, grads, this, stream)
        if members:
            flat = self._flatten(members, dense, borrowed)  # type: ignore[arg-type]
        with self._lock:
            if members:
                key = members, lane.index, id(stream)
                if (earlier := this.terms.get(key)) is not None:
                    kernels.sum_into(earlier.flat, [earlier.flat, flat])
                this.terms[key] = Term(flat if earlier is None else earlier.flat, stream, streams.mark(stream))
            this.awaited -= 1
            if not this.awaited:
                self._reduce(this)

    def finish(self) -> list[Tensor | None]:
        group, call = self.group, self._call
        grads: list[Any] = [None] * len(group.specs)
        with self._lock:
            this = self._passes.pop(_torch.backward_id(), None) or _Pass(0)
            self._reduce(this)  # if some lane had no gradients in this pass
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
        if (this := self._passes.get(key)) is not None:
            return this
        with self._lock:
            if key not in self._passes:
                # Only how early the sum starts rests on this count: Finish adds whatever is left.
                packs = filter(None, (pack() for pack in self._packs))
                self._passes[key] = _Pass(sum(map(_torch.will_run, packs)) if self._is_shared else self._call.lanes)
                self._has_run = True
            return self._passes[key]

    def _sort(
        self, lane: Lane, grads: Sequence[Tensor | None], this: _Pass, stream: streams.Stream
    ) -> tuple[tuple[int, ...], list[Tensor]]:
        """The members whose gradients can be packed, and those in the weights' layout. The others go one by one."""
        members, dense = [], []
        for member, (grad, spec) in enumerate(zip(grads, self.group.specs, strict=True)):
            if grad is None:
                continue
            if torch.is_grad_enabled() or grad.layout is not torch.strided:
                this.loose.append((lane.index, member, grad, stream))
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

    def _reduce(self, this: _Pass) -> None:
        """Lanes that used different weights are summed apart, and meet on the first device."""
        chains: dict[tuple[int, ...], list[Term]] = collections.defaultdict(list)
        for key in sorted(this.terms, key=lambda key: (key[0], -key[1])):
            chains[key[0]].append(this.terms.pop(key))
        call = self._call
        for members, terms in chains.items():
            total = start_sum(terms, call.stream, call.home, call.route, stay_wide=len(chains) > 1)
            this.sums.append((members, *total))

    def _fetch(self, loose: list[tuple[int, int, Tensor, streams.Stream]]) -> list[tuple[int, Tensor]]:
        if not loose:
            return []
        home, route = self._call.home, self._call.route
        dense = [(member, grad) for _, member, grad, _ in loose if grad.layout is torch.strided]
        sparse = [(member, grad) for _, member, grad, _ in loose if grad.layout is not torch.strided]
        with streams.using({stream for *_, stream in loose}):
            cuts = [Cut(grad.clone() if _torch.is_lazy_value(grad) else grad, None) for _, grad in dense]
            moved = scatter_many(cuts, [home], route)
            terms = [(member, piece) for (member, _), (piece,) in zip(dense, moved, strict=True)]
            return terms + [(member, place(grad, home, route)) for member, grad in sparse]


def _is_plain(grad: Tensor) -> bool:
    return type(grad) is Tensor and grad.layout is torch.strided and not _torch.is_lazy_value(grad)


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
