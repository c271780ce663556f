"""A tensor of the whole batch's shape whose rows lie on the lanes. Autograd sits above it, and sees one device."""

from __future__ import annotations

import copy
import dataclasses
import enum
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .. import _torch
from ..links import Route, move, place, streams
from ..links.transfer import gather_many
from ..rules import Cut, Pool
from ..sharded.geometry import StridedView, dense
from ..sharded.store import conformed, conforms
from ..sharded.tensor import or_zeros


class Lanes(NamedTuple):
    """Each part's device and share of the rows, and the device that the whole seems to be on.

    The shares are in lowest terms, so that four equal lanes can cut any axis whose length is a multiple of four.
    """

    devices: tuple[torch.device, ...]
    sizes: tuple[int, ...]
    home: torch.device


class Guess(enum.IntEnum):
    """What lies on the axis of a plain tensor that was cut to share the work. Its shares may be its own."""

    NONE = 0  # it was not: each lane has its rows of the batch
    PICKED = 1  # rows that a mask has picked, from any lane
    ANY = 2


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Form:
    """All that is known of a spread tensor but its values. `form_of` makes each one once, so it hashes quickly."""

    layout: StridedView
    dtype: torch.dtype
    device: torch.device
    lanes: Lanes
    place: Cut | Pool | None  # `Pool.OWN`, a `Pool.SUM` that is yet to be taken, or None if it has no parts
    guess: Guess = Guess.NONE

    def lies_on(self, lanes: Lanes) -> bool:
        """Whether a call with these lanes can use its parts where they are."""
        return self.lanes == lanes or (bool(self.guess) and self.lanes._replace(sizes=lanes.sizes) == lanes)


form_of = functools.lru_cache(4096)(Form)


class Dispatcher(Protocol):
    """What a tensor needs of the call that made it."""

    lanes: Lanes
    route: Route
    streams: list[streams.Stream]

    def dispatch(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any: ...

    def note_join(self, op: str) -> None: ...

    def parts(self, tensor: Tensor, cut: Cut | None, op: str) -> Sequence[Tensor]: ...

    def take_sums(self) -> None: ...

    def note_backward(self) -> None: ...


class Family:
    """A tensor and its views. If one of them must be joined for good, they all become views of `whole`."""

    __slots__ = ("__weakref__", "form", "is_written", "parts", "shared", "start", "whole")

    def __init__(self, parts: Sequence[Tensor], form: Form) -> None:
        self.parts, self.form = parts, form
        self.whole: Tensor | None = None
        self.start = 0  # where the family begins in the memory of `whole`
        self.is_written = False
        self.shared: Sequence[Tensor] = ()  # parts that a graph on the lanes may have saved

    def note_write(self) -> None:
        """Ops on parts run below the version counters, which are how autograd learns that what it saved is gone."""
        self.is_written = True
        if self.shared:
            torch.autograd.graph.increment_version(self.shared)


class Spread(Tensor):
    """Its `form` says how the `parts` make the whole."""

    __slots__ = ("family", "form", "parts", "run")
    __torch_function__ = _torch.plain_functions()
    family: Family
    form: Form
    parts: Sequence[Tensor]
    run: Dispatcher

    @staticmethod
    def of(run: Dispatcher, parts: Sequence[Tensor], form: Form, family: Family | None = None) -> Spread:
        tensor = _torch.hollow(Spread, *form.layout, form.dtype, form.device, 1 << 60)
        tensor.run, tensor.parts, tensor.form, tensor.family = run, parts, form, family or Family(parts, form)
        return tensor

    @property
    def cut(self) -> Cut | None:
        return self.form.place if type(self.form.place) is Cut else None

    @property
    def is_its_parts(self) -> bool:
        """Whether those, end to end and in the call's shares, are all of it."""
        is_cut = self.family.whole is None and (cut := self.cut) is not None and cut.outer == 1
        return is_cut and self.form.lanes == self.run.lanes

    def share(self) -> None:
        """Ordinary autograd on the lanes has its parts too."""
        if torch.is_grad_enabled() and not self.parts[0].is_inference():
            self.family.shared = [*self.family.shared, *self.parts]

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if (first := first_spread(args, kwargs)) is None:  # a plain tensor that was cast to this class
            with _torch.no_dispatch():
                return op(*args, **kwargs)
        return first.run.dispatch(op, args, kwargs)

    def gathered(self, op: str | None) -> Tensor:
        """The values on one device, for reading only. `op` is what needs them, if it counts as a join."""
        if self.family.whole is not None or self.form.place is Pool.SUM:
            return self.joined(op)
        strides = torch.empty_like(torch.empty_strided(self.shape, self.stride(), device="meta")).stride()
        return _collect(self.run, self.parts, self.form, StridedView(self.shape, strides), op)

    def joined(self, op: str | None) -> Tensor:
        """A plain view of the family's memory on one device, which from now on is all that it has."""
        family = self.family
        if family.whole is None and family.form.place is Pool.SUM:
            self.run.take_sums()
        if family.whole is None:
            with _torch.like_inference(self):
                family.whole = _collect(self.run, family.parts, family.form, family.form.layout, op)
            family.parts = family.shared = ()
        self.parts = ()
        shape, strides, offset = self.form.layout
        return family.whole.as_strided(shape, strides, family.start + offset)

    def full(self) -> Tensor:
        """The values as a plain, differentiable tensor."""
        return _Gather.apply(self)

    # What follows goes round the dispatcher.

    def tolist(self) -> Any:
        return self.full().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.full().numpy(force=force)

    def data_ptr(self) -> int:
        return self.joined("data_ptr").data_ptr()

    def as_subclass(self, cls: Any) -> Any:
        return self.full().as_subclass(cls)

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return self.full().__repr__(**options)

    def __format__(self, format_spec: str) -> str:
        return format(self.full(), format_spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.full().detach().requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        values = self.full()
        return copy.deepcopy(values.detach().requires_grad_(self.requires_grad) if self.is_leaf else values, memo)

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self.full().__dlpack__(*args, **kwargs)

    @property
    def data(self) -> Tensor:  # type: ignore[override]
        self.family.shared = ()  # autograd must not notice a write to this
        return Tensor.data.__get__(self)  # type: ignore[attr-defined]

    @data.setter
    def data(self, values: Tensor) -> None:
        if (values.dtype, values.device) != (self.dtype, self.device):
            raise TypeError("The .data of a tensor that is spread over the lanes must keep its dtype and device.")
        self.rebind(values.joined("data") if is_spread(values) else values.detach())  # type: ignore[attr-defined]

    def rebind(self, other: Any) -> None:
        """Leave the family, and stand for another tensor, spread or plain."""
        if is_spread(other):
            self.run, self.parts, self.form, self.family = other.run, other.parts, other.form, other.family
        else:
            layout = StridedView(other.shape, other.stride(), int(other.storage_offset()))
            self.parts, self.form = (), form_of(layout, self.dtype, self.device, self.form.lanes, None)
            self.family = Family((), self.form)
            self.family.whole = other
        with _torch.no_dispatch(), torch.no_grad():
            self.as_strided_(*self.form.layout)


def is_spread(value: Any) -> bool:
    return type(value) is Spread and hasattr(value, "run")


def first_spread(args: Sequence[Any], kwargs: dict[str, Any] | None = None) -> Spread | None:
    for value in args:
        cls = type(value)
        if cls is Spread and hasattr(value, "run"):
            return value
        if (cls is list or cls is tuple) and (found := first_spread(value)) is not None:
            return found
    return first_spread(list(kwargs.values())) if kwargs else None


def blocks(tensor: Tensor, cut: Cut, sizes: Sequence[int]) -> Sequence[Tensor]:
    """Each lane's rows of a whole tensor, as views. With an outer axis, they have that as an axis of their own."""
    each = tensor.shape[cut.axis] // (cut.outer * sum(sizes))
    if cut.outer == 1:
        return tensor.split([each * size for size in sizes], cut.axis)
    return tensor.unflatten(cut.axis, (cut.outer, -1)).split([each * size for size in sizes], cut.axis + 1)


def _collect(run: Dispatcher, parts: Sequence[Tensor], form: Form, layout: StridedView, op: str | None) -> Tensor:
    cut = form.place
    if type(cut) is not Cut and parts[0].numel():
        raise RuntimeError(f"{op or 'A copy'} needs one tensor where each lane has its own, as BatchNorm's statistics.")
    if op is not None:
        run.note_join(op)
    with _torch.no_functions(), _torch.no_dispatch(), torch.no_grad():
        whole = torch.empty_strided(layout.shape, layout.strides, dtype=form.dtype, device=form.device)
        if type(cut) is Cut:
            parts = parts if cut.outer == 1 else [part.unflatten(cut.axis, (cut.outer, -1)) for part in parts]
            move(parts, blocks(whole, cut, form.lanes.sizes), run.route)
    return whole


def dense_like(parts: Sequence[Tensor], cut: Cut | None, sizes: Sequence[int]) -> tuple[StridedView, list[int]]:
    """The layout of the whole, with its axes in the order that the largest part has them in memory; and that order."""
    at = max(range(len(parts)), key=sizes.__getitem__) if cut else 0
    shape, part = list(parts[at].shape), parts[at]
    if cut is not None:
        shape[cut.axis] = shape[cut.axis] // sizes[at] * sum(sizes)
    order = list(range(part.ndim) if part.is_contiguous() else part.dim_order())
    if cut is not None and part.shape[cut.axis] == 1 and not part.is_contiguous() and cut.axis == 0:
        order = [0, *(axis for axis in order if axis)]
    return dense(shape, order), order


def laid_out(part: Tensor, order: list[int]) -> Tensor:
    """A view must be as legal for each part as for the whole."""
    is_usual = part.is_contiguous() and order == sorted(order)
    return part if is_usual or conforms(part, order) else conformed(part, order)


class _Gather(torch.autograd.Function):
    """A copy on one device."""

    @staticmethod
    def forward(ctx: Any, tensor: Spread) -> Tensor:
        ctx.set_materialize_grads(False)
        values = tensor.gathered(None)
        return values if tensor.family.whole is None else values.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad


def _wrapped(run: Dispatcher, cut: Cut, *parts: Tensor) -> Spread:
    layout, order = dense_like(parts, cut, run.lanes.sizes)
    form = form_of(layout, parts[0].dtype, run.lanes.home, run.lanes, cut)
    return Spread.of(run, [laid_out(part.detach(), order) for part in parts], form)


class Wrap(torch.autograd.Function):
    """Parts in, one tensor out."""

    @staticmethod
    def forward(ctx: Any, run: Dispatcher, cut: Cut, *parts: Tensor) -> Spread:
        ctx.set_materialize_grads(False)
        ctx.run, ctx.cut = run, cut
        return _wrapped(run, cut, *parts)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        ctx.run.note_backward()  # between subtrees, a pass may have no op of the call's own
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        with streams.using(ctx.run.streams):  # the engine restores only one
            if _torch.is_batched(grad):
                pieces = blocks(grad, ctx.cut, ctx.run.lanes.sizes)
                return None, None, *map(place, pieces, ctx.run.lanes.devices, itertools.repeat(ctx.run.route))
            if torch.is_grad_enabled() and grad.requires_grad:
                return None, None, *Unwrap.apply(ctx.run, ctx.cut, grad)
            return None, None, *ctx.run.parts(grad.to_dense(), ctx.cut, "backward")


class Unwrap(torch.autograd.Function):
    """One tensor in, its parts out."""

    @staticmethod
    def forward(ctx: Any, run: Dispatcher, cut: Cut, tensor: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        parts = tuple(part.detach() for part in run.parts(tensor, cut, "backward"))
        ctx.run, ctx.cut, ctx.forms = run, cut, [(part.shape, part.device) for part in parts]
        return parts

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> Any:
        if all(grad is None for grad in given):
            return None, None, None
        with streams.using(ctx.run.streams):
            grads = or_zeros(given, ctx.forms)
            if any(map(_torch.is_batched, grads)):
                return None, None, gather_many([grads], [ctx.cut.axis], ctx.run.lanes.home, ctx.run.route)[0]
            join = Wrap.apply if torch.is_grad_enabled() else _wrapped
            return None, None, join(ctx.run, ctx.cut, *grads)
