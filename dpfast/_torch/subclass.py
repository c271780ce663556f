"""What a wrapper subclass of `Tensor` needs."""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from .. import forks
from .autograd import backward_id, inference_mode
from .fallback import Feature
from .operators import cached_for_aten, decompose, is_composite, written_arguments

__all__ = [
    "AboveAutograd", "base_of", "dispatches_to_python", "exchange", "fill", "hollow", "in_function_backward",
    "is_batched", "is_held", "is_refusal", "is_view", "l1_loss_weight", "like_inference", "no_dispatch",
    "no_subclass_function", "no_transforms", "redispatch", "strided_alias", "subclassing", "watch_data_assignment",
]  # fmt: skip

_T = TypeVar("_T", bound=Tensor)
_R = TypeVar("_R")
_C: Any = torch._C
_libraries: list[torch.library.Library] = []  # a kernel lasts as long as its library
_registering = forks.lock()

_REFUSAL = (
    "This dpfast.ShardedTensor has its rows on several devices, so it has no address for C++ code to read. "
    'Pass tensor.full() instead, or build the wrapper with outputs="gathered".'
)

subclassing = Feature(
    "subclassing",
    "torch.Tensor._make_wrapper_subclass",
    "torch.Tensor._is_view",
    "torch.Tensor._use_count",
    "torch._C.DisableTorchFunctionSubclass",
    "torch._C._DisableFuncTorch",
    "torch._C._SetExcludeDispatchKeyGuard",
    "torch._C._autograd.CreationMeta",
    "torch._C._autograd._set_creation_meta",
    "torch._C._current_autograd_node",
    "torch._C._dispatch_has_computed_kernel_for_dispatch_key",
    "torch._C._dispatch_keys",
    "torch._C._set_storage_data_ptr_access_error_msg",
    "torch._C._set_throw_on_mutable_data_ptr",
    "torch._C._storage_address",
    "torch._C._swap_tensor_impl",
    without="large outputs are gathered on the output device, and a call that runs once stays on the first",
    probe=lambda: written_arguments(torch.ops.aten.add_.Tensor) == [(0, "self")],
)


def no_subclass_function() -> Any:
    return _C.DisableTorchFunctionSubclass()


def no_dispatch() -> Any:
    return _C._DisableTorchDispatch()


def no_transforms() -> Any:
    return _C._DisableFuncTorch()


def hollow(
    cls: type[_T],
    shape: Sequence[int],
    strides: Sequence[int],
    offset: int,
    dtype: torch.dtype,
    device: torch.device,
    nbytes: int,
    is_gradient: bool = False,
) -> _T:
    """A tensor with metadata and no memory. C++ that asks for its address gets an error."""
    if not subclassing.works():
        raise RuntimeError(str(subclassing))
    tensor = Tensor._make_wrapper_subclass(
        cls, shape, strides=strides, storage_offset=offset, dtype=dtype, device=device, storage_size=nbytes
    )
    if is_gradient or backward_id() != -1:
        # The engine reads a gradient's address to record its stream, so only the ways that kernels ask can be barred.
        _C._set_throw_on_mutable_data_ptr(tensor)
    else:
        _C._set_storage_data_ptr_access_error_msg(_C._storage_address(tensor), _REFUSAL)
    return tensor


def is_refusal(error: RuntimeError) -> bool:
    """Whether an error came of asking a hollow tensor for its address."""
    return any(words in str(error) for words in (_REFUSAL, "Cannot access data pointer", "not allocated yet"))


def fill(tensor: Tensor, storage: torch.UntypedStorage) -> None:
    """Give a hollow tensor its memory, unseen by autograd and by the version counter."""
    with like_inference(tensor), no_transforms(), no_subclass_function(), no_dispatch():
        values = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        values.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())  # type: ignore[call-overload]
        tensor.data = values  # `set_` would ask for the old address


@subclassing.uses("torch._has_compatible_shallow_copy_type")
def watch_data_assignment(notify: Callable[[Tensor], object]) -> None:
    """From now on, `plain.data = x` first calls `notify(x)` if `x` has `__torch_dispatch__`. Only one can watch.

    The setter tells no subclass of it, but checks its operands with an operator. The key is that of such tensors.
    """

    def check(tensor: Tensor, data: Tensor) -> bool:
        notify(data)
        return decompose(torch.ops.aten._has_compatible_shallow_copy_type.default, (tensor, data), {})

    with _registering:
        if not _libraries:
            _libraries.append(torch.library.Library("aten", "IMPL"))
            _libraries[0].impl("_has_compatible_shallow_copy_type", check, "PythonTLSSnapshot")


def dispatches_to_python(tensor: Tensor) -> bool:
    """Whether a tensor's operators go to `__torch_dispatch__`. That is settled when it is made."""
    return _C._dispatch_keys(tensor).has(_C.DispatchKey.Python)


# Whether it is a gradient of `is_grads_batched=True`. That has no address, so only torch's own ops can copy it.
is_batched: Callable[[Tensor], bool] = getattr(_C._functorch, "is_legacy_batchedtensor", lambda _: False)


def in_function_backward() -> bool:
    """Whether this thread is running the backward of an autograd Function that is written in Python."""
    return isinstance(_C._current_autograd_node(), torch.autograd.function.BackwardCFunction)


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that autograd takes this one for a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def is_held(tensor: Tensor) -> bool:
    """Whether anything in C++ refers to a tensor, as its views and a graph that leads to it do."""
    return tensor._use_count() > 1  # type: ignore[attr-defined]


def strided_alias(tensor: Tensor) -> Tensor:
    """A plain view that autograd finds in its base by strides, though the base is a subclass. Both must be filled."""
    with no_subclass_function(), no_dispatch():
        view = _StridedAlias.apply(tensor)
    if torch.is_grad_enabled() and not view.is_inference():
        # Torch bars writes to a Function's views since they skip its backward, and this one's does nothing.
        _C._autograd._set_creation_meta(view, _C._autograd.CreationMeta.DEFAULT)
    return view


class _StridedAlias(torch.autograd.Function):
    """Takes the view from the base, and sends its gradient through the tensor, whose hooks must see it."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        whole = torch.ops.aten._fw_primal(base_of(tensor), 0)  # other view ops on a subclass are noted for replay
        return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        return grad


def exchange(first: Tensor, second: Tensor) -> None:
    """Make each Python object stand for the other's tensor. `torch.utils.swap_tensors` refuses one that has views."""
    _C._swap_tensor_impl(first, second)
    if first._backward_hooks is not None:
        first._backward_hooks = None  # those so far stay with the old node, and later ones must go to the new


subclassing.need(
    "above_autograd",
    "torch._C._ForceDispatchKeyGuard",
    "torch._C._dispatch_tls_local_exclude_set",
    "torch._C._dispatch_tls_local_include_set",
    "torch._C._pop_torch_dispatch_stack",
    "torch._C._push_on_torch_dispatch_stack",
)


class AboveAutograd:
    """A dispatch mode that sees the operators of a torch function after autocast, but before autograd.

    The function runs with autograd's dispatch keys off, and each of its operators with them on again. It is no
    `TorchDispatchMode`, which keeps flags for the whole process, and which Ctrl-C can leave half entered.

    Args:
        handler: It gets each operator that has a subclass among its operands, the arguments, the keywords, and
            whether the operator is a step of a composite one. Autograd records what it does.
    """

    def __init__(self, handler: Callable[[Any, Any, Any, bool], Any], excluded: Any = None) -> None:
        self._handler, self._is_step = handler, excluded is not None
        self._excluded = _C._dispatch_tls_local_exclude_set() if excluded is None else excluded

    def call(self, function: Callable[..., _R], args: Sequence[Any], kwargs: dict[str, Any]) -> _R:
        with _C._ForceDispatchKeyGuard(_C._dispatch_tls_local_include_set(), self._excluded | _autograd_keys()):
            try:
                _C._push_on_torch_dispatch_stack(self)
                return function(*args, **kwargs)
            finally:
                _C._pop_torch_dispatch_stack(None)

    def __torch_dispatch__(self, op: Any, classes: Sequence[type], args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        (autocast, has_steps), kwargs = _dispatch_of(op), kwargs or {}
        excluded = self._excluded | autocast
        if classes and has_steps:
            return AboveAutograd(self._handler, excluded).call(decompose, (op, args, kwargs), {})
        with _C._ForceDispatchKeyGuard(_C._dispatch_tls_local_include_set(), excluded):
            return self._handler(op, args, kwargs, self._is_step) if classes else op(*args, **kwargs)


def _key_set(names: Sequence[str]) -> Any:
    sets = (_C.DispatchKeySet(getattr(_C.DispatchKey, name)) for name in names)
    return functools.reduce(operator.or_, sets, _C.DispatchKeySet(_C.DispatchKey.Undefined))


@functools.cache
def _autograd_keys() -> Any:
    return _key_set(["AutogradFunctionality", "AutogradOther", "AutogradNestedTensor", "ADInplaceOrView"])


@cached_for_aten
def _dispatch_of(op: Any) -> tuple[Any, bool]:
    """The keys under which autocast has dealt with an operator, and whether to follow the steps that it is made of."""
    keys = [name for name in ("AutocastCPU", "AutocastCUDA") if op.has_kernel_for_dispatch_key(name)]
    is_fused = op.has_kernel_for_dispatch_key(_C.DispatchKey.CUDA)
    return _key_set(keys), op.namespace == "aten" and is_composite(op) and not op.is_view and not is_fused


def _call_clone(function: Any, classes: Sequence[type], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    scope = function.__globals__ | dict.fromkeys(("has_torch_function", "has_torch_function_unary"), lambda _: False)
    return types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__)(*args, **kwargs)


# Calls a Python function of torch's, less its check for `__torch_function__`. What it calls is still checked.
redispatch = getattr(torch.overrides, "redispatch_function", _call_clone)


def l1_loss_weight() -> Tensor | None:
    """From `__torch_function__`: the `weight` that `F.l1_loss` was given, and does not pass on."""
    frame: types.FrameType | None = sys._getframe()
    while frame and (frame.f_code.co_name != "l1_loss" or frame.f_globals is not vars(torch.nn.functional)):
        frame = frame.f_back
    return frame.f_locals["weight"] if frame else None


def like_inference(tensor: Tensor) -> contextlib.AbstractContextManager[None]:
    """Make new tensors inference tensors if and only if `tensor` is one, as a view of it would be."""
    wanted = tensor.is_inference()
    return contextlib.nullcontext() if wanted == torch.is_inference_mode_enabled() else _inference_mode(wanted)


@contextlib.contextmanager
def _inference_mode(enabled: bool) -> Iterator[None]:
    with inference_mode(enabled), torch.no_grad():
        yield
