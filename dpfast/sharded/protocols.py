"""A torch function on a sharded tensor. Torch runs it, and `operators.py` sees each operator that it comes to.

This module deals with what no operator shows: a tensor's address, another subclass, and a change of shape in place.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from ..links import streams
from ..rules import MixesRows, require
from .execution import Operation
from .geometry import Placement
from .operators import caller, dispatch, record, replace_sharded, sharded_in
from .overrides import FUNCTIONS
from .store import NO_SHARDS, Origin
from .tensor import ShardedTensor, assemble, fill, layout_of, placement, spread, stand_in, view_of


def _getters(names: str) -> set[Any]:
    return {getattr(Tensor, name).__get__ for name in names.split()}


# The commonest calls that read no values. Others are right too, by the longer way.
_METADATA = _getters("shape dtype device ndim requires_grad grad_fn is_cuda is_leaf layout") | {
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.stride, Tensor.is_floating_point, Tensor.__len__, Tensor.__hash__)
}
# These run the user's hooks and recomputations, which must see `__torch_function__` as the forward pass did.
_ENGINE = {Tensor.backward, torch.autograd.backward, torch.autograd.grad}
_OWN_METHODS = {Tensor.tolist, Tensor.numpy, Tensor.__repr__, Tensor.__format__, Tensor.__reduce_ex__}
_ADDRESS_NAMES = """data_ptr const_data_ptr untyped_storage storage share_memory_ is_shared apply_ map_ map2_
    __dlpack__ __array__"""
_ADDRESSES = {getattr(Tensor, name) for name in _ADDRESS_NAMES.split() if hasattr(Tensor, name)} | {
    *(Tensor.data.__set__, Tensor.__cuda_array_interface__.__get__)  # type: ignore[attr-defined]
}
# The modules of torch's own functions. Other code, or a callback, may do anything, such as start a backward pass.
_TORCHS_OWN = ("torch._C", "torch._tensor", "torch._ops.aten", "torch.functional", "torch.nn.functional")
_VIEWS = {Tensor.view, Tensor.reshape, Tensor.contiguous, Tensor.transpose, Tensor.float}  # the commonest before a loss
_BASIC_INDICES = {int, slice, type(None), type(...)}


def _out_of_place(names: str) -> dict[Any, Any]:
    """The view for each spelling of these in-place view ops."""
    found: dict[Any, Any] = {}
    for name in names.split():
        written = getattr(torch.ops.aten, f"{name}_")
        operators = written, *(getattr(written, overload) for overload in written.overloads())
        functions = (getattr(space, f"{name}_") for space in (torch, Tensor) if hasattr(space, f"{name}_"))
        found |= dict.fromkeys(operators, getattr(torch.ops.aten, name))
        found |= dict.fromkeys(functions, getattr(Tensor, name))
    return found


_OUT_OF_PLACE = _out_of_place("t transpose swapaxes swapdims squeeze unsqueeze as_strided detach")


def function(_: type, func: Any, classes: Sequence[type], args: Any = (), kwargs: Any = None) -> Any:
    kwargs = kwargs or {}
    if func in _METADATA:
        with _torch.no_subclass_function():
            return func(*args, **kwargs)
    return (_engine if func in _ENGINE else _function)(func, classes, args, kwargs)


@streams.recovering
def _engine(func: Any, classes: Sequence[type], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    for seed in sharded_in([kwargs.get(name) for name in ("gradient", "grad_tensors", "grad_outputs")], {}):
        with seed._store.lock, _torch.no_subclass_function(), _torch.like_inference(seed), _torch.no_dispatch():
            if not seed._filled:  # a tensor from the forward pass is about to serve as a gradient
                seed.data = view_of(seed._store, layout_of(seed), is_gradient=True)
    return _torch.redispatch(func, classes, args, kwargs)


@_torch.never_compiled
@streams.recovering
def _function(func: Any, classes: Sequence[type], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    op = _name(func)
    if func in _OWN_METHODS:
        return getattr(args[0], func.__name__)(*args[1:], **kwargs)
    if func is torch.nn.functional.l1_loss and "weight" not in kwargs:
        kwargs = kwargs | {"weight": _torch.l1_loss_weight()}
    ours = sharded_in(args, kwargs)
    # A plain tensor whose `__class__` was assigned sends us no operators, so its views could not be of this class.
    if relabelled := [t for t in ours if t._store is NO_SHARDS and not _torch.dispatches_to_python(t)]:
        for tensor in relabelled:
            tensor.__class__ = Tensor  # type: ignore[assignment]
        return func(*args, **kwargs)
    if ours and set(classes) - {ShardedTensor, Tensor}:
        args, kwargs = replace_sharded((args, kwargs), lambda tensor: stand_in(tensor, op))
        return func(*args, **kwargs)  # another subclass has its own rules, and knows only plain tensors
    with _torch.no_subclass_function():
        for tensor in ours:
            tensor._store.note_checkpoint()
            if func in _ADDRESSES or tensor._store.memory is not None:
                fill(tensor, op)
        outer, caller.op = caller.op, op
        try:
            if func in _OUT_OF_PLACE or (func in FUNCTIONS and _may_override(ours)):
                with contextlib.suppress(MixesRows):
                    return FUNCTIONS.get(func, _reshape_in_place)(Operation(func, args, kwargs, op))
            return _natively(func, args, kwargs, ours, op)
        finally:
            caller.op = outer


def _may_override(ours: Sequence[ShardedTensor]) -> bool:
    if _torch.in_transform():
        return False
    # Autocast goes by the kind of device, and would treat shards on a GPU unlike an output on the CPU.
    kinds = {device.type for tensor in ours for device in (tensor.device, *tensor._store.placement.devices)}
    return len(kinds) == 1 or not any(map(torch.is_autocast_enabled, kinds))


def _natively(func: Any, args: Any, kwargs: Any, ours: Sequence[ShardedTensor], op: str) -> Any:
    """Let torch run the call. Where `record` cannot see its operators, autograd deals with whole tensors."""
    try:
        if _is_followed(func, args, kwargs) and not all(tensor._filled for tensor in ours):
            result = _torch.AboveAutograd(record).call(func, args, kwargs)
        else:
            result = func(*args, **kwargs)
    except RuntimeError as error:
        # A few of torch's own functions read an argument's memory directly, as tensor_split does its indices.
        if all(tensor._filled for tensor in ours) or not _torch.is_refusal(error):
            raise
        for tensor in ours:
            fill(tensor, op)
        result = func(*args, **kwargs)
    if isinstance(result, ShardedTensor) and result.requires_grad and all(result is not t for t in ours):
        where = placement(result)
        if where is not None and result.numel() < result._store.layout.numel and result.grad_fn is not None:
            result.grad_fn.register_prehook(functools.partial(_shard_gradient, where, result._store.origin))
    return result


def _is_followed(func: Any, args: Any, kwargs: Any) -> bool:
    """Whether `record` is to see a function's operators. It would only pass on those of a view."""
    if func in _VIEWS or (func is Tensor.__getitem__ and _is_basic(args[1])):
        return False
    module = getattr(func, "__module__", None) or "torch"
    is_torchs = (module == "torch" or module.startswith(_TORCHS_OWN)) and not any(map(callable, kwargs.values()))
    return is_torchs and func.__name__ not in ("__get__", "__set__") and not _torch.in_transform()


def _is_basic(index: Any) -> bool:
    return _BASIC_INDICES.issuperset(map(type, index if type(index) is tuple else [index]))


def _shard_gradient(where: Placement, origin: Origin, grads: tuple[Tensor | None, ...]) -> tuple[Tensor] | None:
    """Scatter a slice's gradient while it is small: its node pads it to the full size of what was sliced."""
    grad = grads[0]
    if len(grads) > 1 or type(grad) is not Tensor or grad.layout != torch.strided or _torch.in_transform():
        return None
    (pieces,) = spread([(grad, where.dim)], where, origin.route, "backward")
    return (assemble(pieces, where.dim, origin),)


def _reshape_in_place(operation: Operation) -> Tensor:
    """An op such as `squeeze_` or `t_` makes a new view, and the user's object is made to stand for that.

    Autograd finds a plain view in its base by their strides. For a subclass it repeats the ops that made the view, and
    misses those that later changed the view or the base in place. So neither is ever changed.
    """
    func, args, kwargs, op, _ = operation
    require(args and isinstance(args[0], ShardedTensor))
    tensor: Any = args[0]
    detaches, base, viewed = op.startswith("detach"), _torch.base_of(tensor), tensor._viewed
    # A new view would be no leaf, and transforms and Functions hold on to the tensor itself.
    leaf = tensor.is_leaf and tensor.requires_grad and (base is tensor or not base.requires_grad) and not detaches
    if leaf or _torch.in_transform() or _torch.in_function_forward():
        # So torch must change this very tensor, which is safe unless autograd has views to repeat.
        require(base is not tensor or (viewed and _torch.is_held(tensor)))
        require(not torch.is_grad_enabled() if leaf else tensor.grad_fn is not None and not detaches)
        what = "is a leaf requiring a gradient" if leaf else "was passed to an autograd Function or a transform"
        raise RuntimeError(
            f"{op} cannot change a dpfast.ShardedTensor that {what}, and is a view or may still have one: "
            "autograd would misplace the gradient. Start from tensor.full(), or use the op without the underscore."
        )
    if base is tensor:
        require(not detaches)
        require(not tensor.retains_grad or viewed)
    if tensor.retains_grad:
        raise RuntimeError(
            f"{op} cannot change a dpfast.ShardedTensor that retains its gradient and is a view or has one. "
            "Call retain_grad() afterwards, or use the op without the underscore."
        )
    with _torch.like_inference(tensor), torch.enable_grad():
        view = _OUT_OF_PLACE[func](*args, **kwargs)
    _torch.exchange(tensor, view)
    tensor._filled, view._filled = view._filled, tensor._filled
    return tensor


def _name(func: Any) -> str:
    name = getattr(func, "__name__", str(func))
    if name in ("__get__", "__set__"):
        return getattr(func.__self__, "__name__", name)
    return name.strip("_") if name.startswith("__") else name


ShardedTensor.__torch_function__ = classmethod(function)  # type: ignore[assignment]
ShardedTensor.__torch_dispatch__ = classmethod(dispatch)  # type: ignore[assignment]
