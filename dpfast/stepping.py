"""One step of `ShardedOptimizer`: each slice's gradient goes to its owner, which steps and sends the result back.

An owner that is a wrapper's lane steps on the copy that it already has, which fingerprints check first.
The work goes in rounds, which bound the scratch memory. While one round steps, the next one's gradients arrive and the
last one's results leave, so both directions of the first GPU's link are busy.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _torch
from .links import Route, place
from .links.coalesce import PendingMove, start_move
from .links.flat_layout import runs
from .thresholds import COALESCED_BYTES
from .weights.holdings import borrow


@dataclasses.dataclass(slots=True)
class Slice:
    """A part of a parameter, and the device that steps it."""

    param: Tensor
    owner: torch.device
    label: Any  # the caller's
    home: Tensor
    grad: Tensor  # on the owner once its round has begun
    weights: Tensor | None = None  # on the owner, or None while they must still be sent


def run(slices: Sequence[Slice], round_bytes: int, step: Callable[[Sequence[Slice]], None], route: Route) -> None:
    """`step` updates the `weights` of a round's slices. No two slices may overlap."""
    _find_weights(slices, route)
    rounds = _rounds(slices, round_bytes)
    pending: collections.deque[PendingMove] = collections.deque()
    try:
        arriving = _fetch(rounds[0], pending, route)
        for work, following in zip(rounds, [*rounds[1:], []], strict=True):
            current, arriving = arriving, _fetch(following, pending, route)
            current.wait_for_results()
            step(work)
            pending.append(_send_back(work, route))
            while len(pending) > 3:  # all but the next round's arrivals, and this round's and the last's results
                pending.popleft().wait()
    finally:
        while pending:
            pending.popleft().wait()


def _find_weights(slices: Sequence[Slice], route: Route) -> None:
    """Slices with gaps are always copied: fused optimizers refuse them."""
    away = []
    for piece in slices:
        home = piece.home
        if _torch.is_dense(home) and not (home.is_conj() or home.is_neg()):
            if home.device == piece.owner:
                piece.weights = home.data
            else:
                away.append(piece)
    for piece, lent in zip(away, borrow([(p.param, p.home, p.owner) for p in away], route), strict=True):
        piece.weights = lent


def _rounds(slices: Sequence[Slice], limit: int) -> list[list[Slice]]:
    """No device gets more than `limit` bytes of weights in one round, or packs more small ones for the others."""
    by_owner: dict[torch.device, list[Slice]] = collections.defaultdict(list)
    for piece in slices:
        by_owner[piece.owner].append(piece)

    def cost(piece: Slice) -> int:
        return piece.home.nbytes * (len(by_owner) if piece.home.nbytes < COALESCED_BYTES else 1)

    rounds = itertools.zip_longest(*(runs(own, cost, limit) for own in by_owner.values()), fillvalue=())
    return [list(itertools.chain.from_iterable(work)) for work in rounds]


def _fetch(work: Sequence[Slice], pending: collections.deque[PendingMove], route: Route) -> PendingMove:
    """Start to send the owners what they lack."""
    wanted = []
    for piece in work:
        if piece.grad.is_sparse:
            piece.grad = place(piece.grad, piece.owner, route)
        elif piece.grad.device != piece.owner or not _torch.is_dense(piece.grad):
            wanted.append((piece, "grad", piece.grad))
        if piece.weights is None:
            wanted.append((piece, "weights", piece.home))
    arrived, transfer = start_move([source for *_, source in wanted], [piece.owner for piece, *_ in wanted], route)
    pending.append(transfer)
    for (piece, field, _), tensor in zip(wanted, arrived, strict=True):
        setattr(piece, field, tensor)
    return transfer


def _send_back(work: Sequence[Slice], route: Route) -> PendingMove:
    """Also where the owner is the parameter's own device, if the optimizer has rebound `.data`."""
    results: list[tuple[Any, Tensor]] = []
    for piece in work:
        weights: Any = piece.weights
        if weights.device != piece.home.device or not weights.is_set_to(piece.home):
            results.append((weights, piece.home))
        piece.weights, piece.grad = None, piece.home  # lets go of the owner's memory
    return start_move([weights for weights, _ in results], [home for _, home in results], route)[1]
