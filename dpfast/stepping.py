"""One step of `ShardedOptimizer`: each slice's gradient goes to its owner, which steps and sends the result back.

An owner that is a wrapper's lane steps on the copy that it already has, which fingerprints check first.
The work goes in rounds, which bound the scratch memory. While one round steps, the next one's gradients arrive and the
last one's results leave, so both directions of the first GPU's link are busy.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from . import _torch
from .errors import free_frames
from .links import Route, place, streams
from .links.coalesce import Underway, start_move
from .thresholds import COALESCED_BYTES
from .weights.holdings import borrow

_F = TypeVar("_F", bound=Callable[..., Any])


@dataclasses.dataclass(slots=True)
class Slice:
    """A part of a parameter, and the device that steps it."""

    param: Tensor
    owner: torch.device
    label: Any  # the caller's
    home: Tensor
    grad: Tensor  # on the owner once its round has begun
    weights: Tensor | None = None  # on the owner, or None while they must still be sent


def recovering(function: _F) -> _F:
    """However `function` is cut short, no copy is left unawaited, and the caller has its device, streams and modes."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() and _torch.can_split() else 0)
        own, grad = list(map(_torch.current_stream, gpus)), torch.is_grad_enabled()
        device = _torch.current_device() if gpus else -1
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            if gpus:  # one that has no memory in use took no part, and must not get a context now
                streams.recover([stream for stream in own if torch.cuda.memory_reserved(stream.device)], device)
            if isinstance(error, torch.OutOfMemoryError) or not isinstance(error, Exception):
                free_frames(error)  # they hold scratch memory, and may hold an `inference_mode` that was never left
            torch.set_grad_enabled(grad)
            raise

    return call  # type: ignore[return-value]


def run(slices: Sequence[Slice], round_bytes: int, step: Callable[[Sequence[Slice]], None], route: Route) -> None:
    """`step` updates the `weights` of a round's slices. No two slices may overlap."""
    _find_weights(slices, route)
    rounds = _rounds(slices, round_bytes)
    underway: collections.deque[Underway] = collections.deque()
    try:
        arriving = _fetch(rounds[0], underway, route)
        for work, following in zip(rounds, [*rounds[1:], []], strict=True):
            current, arriving = arriving, _fetch(following, underway, route)
            current.arrive()
            step(work)
            underway.append(_send_back(work, route))
            while len(underway) > 3:  # all but the next round's arrivals, and this round's and the last's results
                underway.popleft().finish()
    finally:
        while underway:
            underway.popleft().finish()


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
    owners = len({piece.owner for piece in slices})
    rounds: dict[int, list[Slice]] = collections.defaultdict(list)
    filled: dict[torch.device, tuple[int, int]] = {}
    for piece in slices:
        index, size = filled.get(piece.owner, (0, 0))
        nbytes = piece.home.nbytes * (owners if piece.home.nbytes < COALESCED_BYTES else 1)
        if size and size + nbytes > limit:
            index, size = index + 1, 0
        filled[piece.owner] = index, size + nbytes
        rounds[index].append(piece)
    return [rounds[index] for index in range(len(rounds))]


def _fetch(work: Sequence[Slice], underway: collections.deque[Underway], route: Route) -> Underway:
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
    underway.append(transfer)
    for (piece, field, _), tensor in zip(wanted, arrived, strict=True):
        setattr(piece, field, tensor)
    return transfer


def _send_back(work: Sequence[Slice], route: Route) -> Underway:
    """Also where the owner is the parameter's own device, if the optimizer has rebound `.data`."""
    results: list[tuple[Any, Tensor]] = []
    for piece in work:
        weights: Any = piece.weights
        if weights.device != piece.home.device or not weights.is_set_to(piece.home):
            results.append((weights, piece.home))
        piece.weights, piece.grad = None, piece.home  # lets go of the owner's memory
    return start_move([weights for weights, _ in results], [home for _, home in results], route)[1]
