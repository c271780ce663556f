"""The tensor subclass, and the two autograd Functions that turn shards into it and back.

Each Function is the other's backward. Every op on the shards passes through both, so the gradient is sharded too, and
the subclass is a true node of the graph: hooks, `retain_grad` and `autograd.grad` see all that flows through it.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from .. import _torch
from ..links import Route, streams
from ..links.transfer import Split, gather_many, scatter_many
from .checkpoints import open_gate, save_gate
from .geometry import Placement, StridedView, dense, resized
from .store import NO_SHARDS, Origin, Store, compact, conformed, conforms, gathered_order, regrouped

_real_dict = vars(Tensor)["__dict__"]


class ShardedTensor(Tensor):
    """A tensor on the output device whose rows are still on the devices that computed them.

    Row-wise ops and the standard losses run where the rows are. Any other op joins the shards, once.
    """

    # `protocols.py` adds `__torch_function__` and `__torch_dispatch__`, which are built on this module.
    # These defaults describe a plain tensor that other code has cast to this class: it has its memory already.
    _store: Store = NO_SHARDS
    _filled = True
    _viewed = False
    _shown: dict[str, Any] | None = None

    @property
    def shards(self) -> tuple[Tensor, ...]:
        """The rows as plain tensors, each on its device: differentiable, and for reading only. One, once joined."""
        return (self.full(),) if placement(self) is None else unwrap(self)

    def full(self) -> Tensor:
        """The values as a plain, differentiable tensor. Like `reshape`, it may share memory with this one."""
        values = plain(self)
        # Autograd would follow a view of this class wrongly after a `t_`, which on a plain tensor we cannot see.
        if values.grad_fn is None:
            return values.detach()
        return values.clone() if _torch.is_view(values) else values

    # What follows goes round the dispatcher. As methods, they also work where `__torch_function__` is off.

    def tolist(self) -> Any:
        return plain(self, "tolist").tolist()

    def numpy(self, *, force: bool = False) -> Any:
        values = plain(self, "numpy") if self.is_cuda else alias(self, "numpy")  # on the CPU, arrays share memory
        return _keeping_grad_flag(self, values).numpy(force=force)

    def as_subclass(self, cls: Any) -> Any:
        return stand_in(self, "as_subclass").as_subclass(cls)

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return plain(self, "print").__repr__(**options)

    def __format__(self, format_spec: str) -> str:
        return format(plain(self, "print"), format_spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _as_leaf(self, "save").__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if not self.is_leaf:
            with _torch.no_subclass_function():
                return super().__deepcopy__(memo)  # raises torch's own error
        result = copy.deepcopy(_as_leaf(self, "deepcopy"), memo)
        result.grad = copy.deepcopy(self.grad, memo)
        return result

    # Libraries such as fastai hand one tensor's `__dict__` to another, and must carry off or replace nothing that says
    # where its values are. `__slots__` would forbid assigning to `__class__`. So once `_shown` is a dict, that is the
    # instance's `__dict__`, and holds each name that the class does not have.

    @property
    def __dict__(self) -> dict[str, Any]:
        return _real_dict.__get__(self) if self._shown is None else self._shown

    @__dict__.setter
    def __dict__(self, attributes: dict[str, Any]) -> None:
        if self._shown is None:
            _real_dict.__set__(self, attributes)
        else:
            self._shown = attributes

    def __getstate__(self) -> dict[str, Any] | None:
        return vars(self) or None  # Python's own reads the real dict

    def __getattr__(self, name: str) -> Any:
        if self._shown and name in self._shown:
            return self._shown[name]
        return super().__getattribute__(name)  # raises Python's own error, or a property's

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "__class__" and value is not ShardedTensor and _torch.dispatches_to_python(self):
            _become_plain(self)
        if self._shown is None or hasattr(type(self), name):
            super().__setattr__(name, value)
        else:
            self._shown[name] = value

    def __delattr__(self, name: str) -> None:
        if self._shown and name in self._shown:
            del self._shown[name]
        else:
            super().__delattr__(name)


def wrap(
    shards: Sequence[Tensor],
    dim: int,
    device: torch.device,
    route: Route,
    on_join: Callable[[str, int], None] | None = None,
) -> Tensor:
    """The concatenation of `shards` along `dim`, as a tensor on `device`, without moving them. Differentiable.

    Nobody may write to the shards afterwards. `on_join(op, nbytes)` hears of each join, a derived tensor's too.
    """
    dim %= shards[0].ndim
    if not _torch.subclassing.works():
        return gather_many([shards], [dim], device, route)[0]
    _torch.watch_data_assignment(settle)
    dtype = shards[0].dtype
    for shard in shards:
        dtype = torch.promote_types(dtype, shard.dtype)
    order = gathered_order(shards)
    shards = [shard.to(dtype) for shard in shards]
    shards = [shard if conforms(shard, order) else conformed(shard, order) for shard in shards]
    return assemble(shards, dim, Origin(device, route, on_join, _placement_of(shards, dim)[0]), order)


def assemble(shards: Sequence[Tensor], dim: int, origin: Origin, order: Sequence[int] | None = None) -> ShardedTensor:
    """Wrap shards that agree in dtype and on the other axes. `order` defaults to that of the largest in memory."""
    if order is None:
        largest = max(shards, key=Tensor.numel)
        natural = largest.is_contiguous() or not _torch.is_dense(largest)
        order = range(largest.ndim) if natural else layout_of(largest).order
    if _torch.in_transform() or (torch.is_grad_enabled() and any(shard.requires_grad for shard in shards)):
        return _Wrap.apply(dim, origin, order, *shards)
    return _build(shards, *_placement_of(shards, dim), origin, order)


def placement(tensor: Tensor) -> Placement | None:
    """Where a tensor's rows are. None for a plain or joined tensor, and for a view that mixes the rows."""
    if not isinstance(tensor, ShardedTensor) or tensor._store is NO_SHARDS:
        return None
    with _torch.no_subclass_function():
        tensor._store.note_checkpoint()
        return tensor._store.place(layout_of(tensor))


def unwrap(tensor: Tensor) -> tuple[Tensor, ...]:
    """The shards of a tensor that has a placement, differentiably. They share its memory: clone before writing."""
    assert isinstance(tensor, ShardedTensor)
    with _torch.no_subclass_function():
        if tensor.requires_grad and torch.is_grad_enabled():
            return _Unwrap.apply(tensor)
        return tuple(map(Tensor.detach, tensor._store.shards(layout_of(tensor))))


def plain(tensor: Tensor, op: str = "full") -> Tensor:
    """A plain, differentiable tensor with the same values. A small view is copied, and its base stays sharded."""
    return _plain(tensor, op) if isinstance(tensor, ShardedTensor) else tensor


@streams.recovering
def _plain(tensor: ShardedTensor, op: str) -> Tensor:
    with _torch.no_subclass_function():
        values = None if tensor._filled else tensor._store.copy(layout_of(tensor), op)
        return alias(tensor, op) if values is None else _Copy.apply(tensor, (values,))


def settle(tensor: Tensor) -> bool:
    """Join an output that a module keeps, after which it serves as a plain tensor. False for any other tensor."""
    if not isinstance(tensor, ShardedTensor):
        return False
    with _torch.no_subclass_function():
        fill(tensor, "keeping it on the module")
    return True


@streams.recovering
def alias(tensor: ShardedTensor, op: str) -> Tensor:
    """A plain view of a tensor, after joining it."""
    with _torch.no_subclass_function():
        fill(tensor, op)
        with _torch.no_dispatch():
            return torch.ops.aten.alias.default(tensor)


@streams.recovering
def lasting_alias(tensor: ShardedTensor, op: str) -> Tensor:
    """An `alias` for the user to keep. We cannot see a `t_` on it, so autograd must follow it as a plain tensor's."""
    with _torch.no_subclass_function():
        base = _torch.base_of(tensor)
        # Strides cannot describe these views of a plain tensor either.
        recast = (tensor.dtype, tensor.is_conj(), tensor.is_neg()) != (base.dtype, base.is_conj(), base.is_neg())
        if recast or tensor.is_inference() or _torch.in_transform() or unpack_dual(tensor).tangent is not None:
            return alias(tensor, op)
        fill(tensor, op)
        if isinstance(base, ShardedTensor):
            fill(base, op)
        return _torch.strided_alias(tensor)


def stand_in(tensor: ShardedTensor, op: str) -> Tensor:
    """A `lasting_alias` with the tensor's attributes, for another subclass, which may hand those on."""
    other = lasting_alias(tensor, op)
    other.__dict__ = vars(tensor)
    return other


def _become_plain(tensor: ShardedTensor) -> None:
    """Make the object stand for a plain alias of its tensor, whose operators only this class could serve."""
    with _torch.like_inference(tensor), torch.enable_grad():
        other = stand_in(tensor, "assigning to __class__")
    if tensor.is_leaf:
        grad, attributes = tensor.grad, vars(other)
        other = _keeping_grad_flag(tensor, other.detach())
        other.grad, other.__dict__ = grad, attributes
    private, shown = _real_dict.__get__(tensor), vars(other)
    with _torch.no_subclass_function():
        _torch.exchange(tensor, other)
    _real_dict.__set__(tensor, shown)
    other.__dict__, other.__class__ = private, ShardedTensor


def fill(tensor: ShardedTensor, op: str) -> ShardedTensor:
    """Join, and give this tensor the joined memory. Its other views get it when they are next used."""
    with tensor._store.lock:
        memory = tensor._store.join(op)
        if not tensor._filled:
            _torch.fill(tensor, memory)
            tensor._filled = True
    return tensor


def view_of(store: Store, layout: StridedView, is_gradient: bool = False) -> ShardedTensor:
    nbytes = store.layout.numel * store.dtype.itemsize
    tensor = _torch.hollow(ShardedTensor, *layout, store.dtype, store.origin.device, nbytes, is_gradient)
    _real_dict.__set__(tensor, {"_store": store, "_filled": False, "_shown": {}})
    return tensor


def twin(view: Tensor, store: Store) -> ShardedTensor:
    """A plain view of a joined tensor, as one of this class."""
    other = view.as_subclass(ShardedTensor)
    _real_dict.__set__(other, {"_store": store, "_shown": {}})
    return other


def layout_of(tensor: Tensor) -> StridedView:
    return StridedView(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


def spread(
    operands: Sequence[tuple[Tensor, int | None]], where: Placement, route: Route, op: str
) -> list[Sequence[Tensor]]:
    """For each tensor, a piece beside each shard: its rows on the given axis, or all of it for None."""
    wanted = [None if dim is None else where.on(dim, tensor.shape[dim]) for tensor, dim in operands]
    # Sharded ones come first, since joining another may join them too.
    pieces: dict[int, Sequence[Tensor]] = {
        i: _recut(tensor, old, new, route)
        for i, ((tensor, _), new) in enumerate(zip(operands, wanted, strict=True))
        if new and (old := placement(tensor)) and old.dim == new.dim
    }
    cuts: dict[int, Split] = {}
    copies: dict[int, dict[torch.device, Tensor]] = {}
    for i, ((tensor, _), new) in enumerate(zip(operands, wanted, strict=True)):
        if i not in pieces:
            values = compact(plain(tensor, op))
            if new and values.shape[new.dim] > 1:
                cuts[i] = Split(values, new.dim, new.sizes)
                continue
            copies[i] = {} if new else {values.device: values}  # rows may become a shard, so they are copied
            if others := [device for device in dict.fromkeys(where.devices) if device not in copies[i]]:
                cuts[i] = Split(values, None, (), others)
    pieces.update(zip(cuts, scatter_many(list(cuts.values()), where.devices, route) if cuts else (), strict=True))
    for i, by_device in copies.items():
        by_device.update((piece.device, piece) for piece in pieces.get(i, ()))
        pieces[i] = [by_device[device] for device in where.devices]
    for i, ((tensor, _), new) in enumerate(zip(operands, wanted, strict=True)):
        if i in copies or 0 in tensor.stride():
            whole = tensor.shape
            shapes = [resized(whole, new.dim, size) for size in new.sizes] if new else [whole] * len(where.sizes)
            pieces[i] = [p if p.shape == shape else p.expand(shape) for p, shape in zip(pieces[i], shapes, strict=True)]
    return [pieces[i] for i in range(len(operands))]


def _recut(tensor: Tensor, old: Placement, new: Placement, route: Route) -> Sequence[Tensor]:
    """A tensor's shards with other cuts or devices. Only the rows that change their device travel."""
    if old == new:
        return unwrap(tensor)
    return [
        own[0] if len(own) == 1 and own[0].device == device else gather_many([own], [new.dim], device, route)[0]
        for own, device in zip(regrouped(unwrap(tensor), new.dim, new.sizes), new.devices, strict=True)
    ]


def _placement_of(shards: Sequence[Tensor], dim: int) -> tuple[Placement, list[int]]:
    kept = [i for i, shard in enumerate(shards) if shard.shape[dim]] or [0]
    sizes, devices = zip(*[(shards[i].shape[dim], shards[i].device) for i in kept], strict=True)
    return Placement(dim, sizes, devices), kept


def _build(
    shards: Sequence[Tensor], where: Placement, kept: Sequence[int], origin: Origin, order: Sequence[int]
) -> ShardedTensor:
    layout = dense(resized(shards[kept[0]].shape, where.dim, sum(where.sizes)), order)
    with _torch.no_subclass_function():
        return view_of(
            Store([shards[i].detach().resolve_conj().resolve_neg() for i in kept], where, layout, origin), layout
        )


def _keeping_grad_flag(tensor: Tensor, values: Tensor) -> Tensor:
    return values if values.requires_grad == tensor.requires_grad else values.detach().requires_grad_()


def _as_leaf(tensor: ShardedTensor, op: str) -> Tensor:
    leaf = _keeping_grad_flag(tensor, plain(tensor, op).detach())
    vars(leaf).update(vars(tensor))
    return leaf


class _Wrap(torch.autograd.Function):
    """Shards in, one sharded tensor out."""

    @staticmethod
    def forward(ctx: Any, dim: int, origin: Origin, order: Sequence[int], *shards: Tensor) -> ShardedTensor:
        ctx.set_materialize_grads(False)
        ctx.where, ctx.kept = _placement_of(shards, dim)
        ctx.origin, ctx.forms = origin, [(shard.shape, shard.device) for shard in shards]
        ctx.streams = streams.current([origin.device, *ctx.where.devices])  # the engine restores only one
        save_gate(ctx)
        return _build(shards, ctx.where, ctx.kept, origin, order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if grad is None:
            return (None,) * (3 + len(ctx.forms))
        with streams.using(ctx.streams):
            open_gate(ctx)
            with _torch.no_subclass_function():
                grad = grad if grad.layout == torch.strided else grad.to_dense()
                (pieces,) = spread([(grad, ctx.where.dim)], ctx.where, ctx.origin.route, "backward")
                found = dict(zip(ctx.kept, pieces, strict=True))
                return None, None, None, *or_zeros([found.get(i) for i in range(len(ctx.forms))], ctx.forms)


class _Unwrap(torch.autograd.Function):
    """A sharded tensor in, its shards out."""

    @staticmethod
    def forward(ctx: Any, tensor: ShardedTensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        store, layout = tensor._store, layout_of(tensor)
        shards = tuple(map(Tensor.detach, store.shards(layout)))
        ctx.where, ctx.origin = store.find(layout), store.origin
        ctx.forms = [(shard.shape, shard.device) for shard in shards]
        ctx.streams = streams.current([store.origin.device, *ctx.where.devices])
        return shards

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Tensor | None:
        if all(grad is None for grad in grads):
            return None
        with streams.using(ctx.streams):
            parts, dim, origin = or_zeros(grads, ctx.forms), ctx.where.dim, ctx.origin
            if any(map(_torch.is_batched, parts)):
                return gather_many([parts], [dim], origin.device, origin.route)[0]
            return assemble(parts, dim, origin)


def or_zeros(grads: Sequence[Tensor | None], forms: Sequence[tuple[torch.Size, torch.device]]) -> list[Tensor]:
    dtype = next(grad.dtype for grad in grads if grad is not None)
    return [
        torch.zeros((), dtype=dtype, device=device).expand(shape) if grad is None else grad.to_dense()
        for grad, (shape, device) in zip(grads, forms, strict=True)
    ]


class _Copy(torch.autograd.Function):
    """Gives a copy of a view's values the view's place in the graph."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, values: tuple[Tensor]) -> Tensor:
        return values[0].clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad, None
