"""The sum of the lanes' flat gradients, on side streams, into the first device's."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _torch, forks
from ..links import Route, collectives, issue, streams
from ..links.builder import Builder
from ..links.schedule import Schedule


class Term(NamedTuple):
    """One lane's gradients, in memory that nothing else uses. `stream` owns it, and has filled it at `ready`."""

    flat: Tensor
    stream: streams.Stream
    ready: streams.Event


class _Loan:
    """Memory that the sums of one backward pass are using. Its owners wait for them only when that ends.

    `record_stream` would keep each block from the next step for as long as the host is ahead of the devices.
    """

    terms: Sequence[Term] = ()  # on the class, since Ctrl-C may cut `__init__` short

    def __init__(self, work: streams.Stream) -> None:
        self._work = work  # every step of a sum comes before one on this stream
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
    loan.terms = [*loan.terms, *terms]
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
