"""What forward does to an argument's tensor itself, such as `x.unsqueeze_(1)` or `x.requires_grad_()`.

Forward has only a piece of the caller's tensor. The piece changes at once, and the caller's tensor after the call. A
piece that comes to need a gradient is tied to the caller's rows, so that backward reaches those as on one device.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _torch, forks
from ..links import Route, place
from ..links.transfer import materialized
from .arguments import Arguments, Delivery, Leaf

_FLAG: Any = Tensor.requires_grad
_SETTERS = (Tensor.requires_grad_, _FLAG.__set__)
_DETACHES = (Tensor.detach_, torch.detach_)
_RESHAPES = ("squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_", "swapdims_")
CHANGES = frozenset({*_SETTERS, *_DETACHES, *(getattr(Tensor, name) for name in _RESHAPES)})

# Each lane needs the caller's tensor to require a gradient for a moment. And torch can deadlock if two threads so much
# as ask one view whether it is a leaf.
_flagging = forks.lock()


class Changes:
    """Those of one run of forward. `values` has one for each leaf, with these `rows`, or with all."""

    def __init__(self, arguments: Arguments, values: Sequence[Any], rows: slice | None) -> None:
        pairs = zip(arguments.leaves, values, strict=True)
        self._leaves = {id(own): leaf for leaf, own in pairs if _stands_for(own, leaf.value)}
        self._rows, self._peer_access = rows, arguments.peer_access
        self._tied: dict[Leaf, bool] = {}  # whether each is tied still
        self._made: list[tuple[Leaf, Any, Sequence[Any], dict[str, Any], bool]] = []

    def intercept(self, values: Sequence[Any]) -> None:
        """From now on these pieces call `make` themselves, so that no other op pays for a mode."""
        for own in values:
            if type(own) is Tensor and id(own) in self._leaves:
                own.__class__, vars(own)["_changes"] = Piece, self

    def make(self, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call one of `CHANGES`, on any tensor."""
        piece, *rest = args
        if (leaf := self._leaves.get(id(piece))) is None:
            return method(*args, **kwargs)
        if method in _SETTERS or (method in _DETACHES and leaf in self._tied):
            with _torch.no_functions():
                self._flag(piece, leaf, method in _SETTERS and all((*rest, *kwargs.values())))
        else:
            method(*args, **kwargs)
        self._made.append((leaf, method, rest, kwargs, torch.is_grad_enabled()))
        return piece

    def repeat(self) -> None:
        """Make them to the caller's tensors."""
        for leaf, method, args, kwargs, grad in self._made:
            with torch.set_grad_enabled(grad):
                method(leaf.value, *args, **kwargs)

    def _flag(self, piece: Tensor, leaf: Leaf, is_on: bool) -> None:
        """A piece of a leaf is no leaf, so torch would refuse to set its flag, or to use it once it is detached."""
        if is_on and not piece.is_inference():
            if not self._tied.get(leaf, piece.requires_grad):
                with _flagging, torch.enable_grad():
                    self._tie(piece, leaf)
                self._tied[leaf] = True
        elif leaf in self._tied:
            with torch.enable_grad():
                _Tie.apply((piece,), None, torch.empty(0, device="cpu", requires_grad=True))
            self._tied[leaf] = False
        else:
            Tensor.requires_grad_(piece, is_on)

    def _tie(self, piece: Tensor, leaf: Leaf) -> None:
        source, is_whole = leaf.value, self._rows is None or leaf.delivery is Delivery.WHOLE
        known = (*_SETTERS, *_DETACHES) if source.is_leaf else _SETTERS
        is_as_given = all(method in known for own, method, *_ in self._made if own is leaf)
        if not (is_as_given and (is_whole or leaf.delivery in (Delivery.CUT, Delivery.HOST))):
            raise RuntimeError(f"forward asks for the gradient of {leaf.path}, whose rows cannot be traced back.")
        was_off = not source.requires_grad
        try:
            rows = source.requires_grad_()
            if self._rows is not None and not is_whole:
                start, stop = self._rows.start * leaf.per_row, self._rows.stop * leaf.per_row
                rows = source.narrow(leaf.axis, start, stop - start)
            _Tie.apply((piece,), Route(self._peer_access), rows)
        finally:
            if was_off:  # this try may yet be undone
                source.requires_grad_(False)


def _stands_for(piece: Any, source: Any) -> bool:
    """One GPU would get a copy of a batch that is on the CPU, so the caller may go on to use that with NumPy."""
    return isinstance(piece, Tensor) and piece is not source and piece.device.type == source.device.type


class _Tie(torch.autograd.Function):
    """Makes a piece, in place, a function of the rows that it is a copy of. With no `route`, no gradient passes."""

    @staticmethod
    def forward(ctx: Any, piece: tuple[Tensor], route: Route | None, rows: Tensor) -> Tensor:
        ctx.route, ctx.device = route, rows.device
        return piece[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return None, None, ctx.route and place(materialized(grad), ctx.device, ctx.route)


def _intercepted(method: Any) -> Callable[..., Any]:
    return lambda piece, /, *args, **kwargs: piece._changes.make(method, piece, *args, **kwargs)


class Piece(Tensor):
    """A lane's part of an argument that forward is known to change. Ops on it give plain tensors."""

    __torch_function__ = _torch.plain_functions()
    _changes: Any = None
    # The compiler can trace neither a tie nor this property.
    requires_grad = property(  # type: ignore[assignment]
        _torch.never_compiled(lambda piece: _FLAG.__get__(piece)), _torch.never_compiled(_intercepted(_FLAG.__set__))
    )
    requires_grad_ = _torch.never_compiled(_intercepted(Tensor.requires_grad_))


for _name in (*_RESHAPES, "detach_"):
    setattr(Piece, _name, _intercepted(getattr(Tensor, _name)))
