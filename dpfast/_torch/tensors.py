"""Tensors, their storages, and the containers that hold them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .fallback import splitting

__all__ = [
    "BATCH_SHAPE", "borrowed", "copy_each", "cutter", "distribution_fields", "graph_and_hooks", "is_dense",
    "is_lazy_value", "is_strided", "no_view_tracking", "overrides_dispatch", "pytree_node", "storage_id",
    "storage_users", "tensor_check", "unflatten", "users_class", "version", "versions", "without_class",
]  # fmt: skip

_C: Any = torch._C
_handle = operator.attrgetter("_cdata")

version = operator.attrgetter("_version")
graph_and_hooks = operator.attrgetter("grad_fn", "_backward_hooks", "_post_accumulate_grad_hooks")

splitting.need(
    "tensor_fields",
    *(f"torch.Tensor.{name}" for name in ("_version", "_backward_hooks", "_post_accumulate_grad_hooks")),
    "torch._C.DisableTorchFunctionSubclass",  # weights may be of a subclass
)


def versions(tensors: Sequence[Tensor]) -> list[int]:
    """Each tensor's version counter, or 0 for an inference tensor, which has none."""
    try:
        return list(map(version, tensors))
    except RuntimeError:
        return [0 if tensor.is_inference() else version(tensor) for tensor in tensors]


@splitting.uses("torch._C._dynamo.guards.TensorGuards")
def tensor_check(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Of strided tensors, which it does not hold: whether its arguments are like them in all but their memory.

    That is their class, dtype, device, shape, strides, `requires_grad` and lazy bits. It also fails in other modes.
    """
    return _C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check  # type: ignore[no-any-return]


@splitting.uses("torch._C._nn.unflatten_dense_tensors")
def unflatten(flat: Tensor, templates: list[Tensor]) -> Sequence[Tensor]:
    return _C._nn.unflatten_dense_tensors(flat, templates)


def cutter(pieces: Sequence[tuple[Sequence[int], int]]) -> Callable[[Tensor], list[Tensor]]:
    """A function that makes contiguous views of a flat tensor in one call. Each has a shape and a start, in order."""
    templates, places, end = [], [], 0
    for shape, start in pieces:
        if start > end:
            templates.append(torch.empty(start - end, device="meta"))
        places.append(len(templates))
        templates.append(torch.empty(shape, device="meta"))
        end = start + templates[-1].numel()
    return lambda flat: list(map(_C._nn.unflatten_dense_tensors(flat, templates).__getitem__, places))


@splitting.uses("torch._C._AutoDispatchBelowADInplaceOrView")
def no_view_tracking() -> Any:
    """Inside, a view op gives what its `.data` would: no view to autograd, with a version counter of its own."""
    return _C._AutoDispatchBelowADInplaceOrView()


def _views_are_counted() -> bool:
    with torch.inference_mode(False), _C.DisableTorchFunction(), _C._DisableTorchDispatch(), _C._DisableFuncTorch():
        tensors = [torch.empty(1, device="cpu")]
        storage = tensors[0].untyped_storage()
        before = _C._storage_Use_Count(storage._cdata)
        tensors.append(tensors[0].data)
        return _C._storage_Use_Count(storage._cdata) > before


@splitting.uses(
    "torch._C._storage_Use_Count",
    "torch.UntypedStorage._cdata",
    "torch._C._DisableFuncTorch",
    "torch._C._DisableTorchDispatch",
    probe=_views_are_counted,
)
def storage_users(*storages: torch.UntypedStorage) -> int:
    """Only compare it with an earlier answer: if it is greater, someone else may be using the memory."""
    return sum(map(_C._storage_Use_Count, map(_handle, storages)))


def storage_id(tensor: Tensor) -> int:
    return id(tensor.untyped_storage())  # torch keeps one Python object for as long as the storage lives


@splitting.uses("torch._C._construct_storage_from_data_pointer")
def borrowed(tensor: Tensor) -> Tensor:
    """A tensor over the same memory that neither keeps it alive nor counts as its user."""
    storage = tensor.untyped_storage()
    alias = _C._construct_storage_from_data_pointer(storage.data_ptr(), tensor.device, storage.nbytes())
    return tensor.new_empty(0).set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())


def is_strided(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_quantized and not tensor.is_nested


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill one run of memory, in any order of the axes."""
    return tensor.is_contiguous() or torch.ops.aten.is_non_overlapping_and_dense.default(tensor)


@splitting.uses("torch.Tensor._is_zerotensor")
def is_lazy_value(tensor: Tensor) -> bool:
    """Whether the bytes in memory are not the values: a pending conjugate or negation, or zeros with no memory."""
    return tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor()


def overrides_dispatch(cls: type[Tensor]) -> bool:
    return cls.__torch_dispatch__ is not Tensor.__torch_dispatch__


def users_class(value: Any) -> type[Tensor] | None:
    """A tensor's class, if that is a program's or a library's, and adds only Python to plain memory."""
    cls = type(value)
    if cls is Tensor or not issubclass(cls, Tensor) or cls.__module__.partition(".")[0] in ("torch", "dpfast"):
        return None
    return None if overrides_dispatch(cls) else cls


def without_class(tensor: Tensor) -> Tensor:
    """A differentiable alias on which no code of its `users_class` runs."""
    if users_class(tensor) is None or not is_strided(tensor):
        return tensor
    with _C.DisableTorchFunctionSubclass():
        return Tensor.as_subclass(tensor, Tensor)


@splitting.uses("torch.utils._pytree.SUPPORTED_NODES")
def pytree_node(cls: type) -> Any:
    """The registered `flatten_fn` and `unflatten_fn` of a class, or None."""
    return torch.utils._pytree.SUPPORTED_NODES.get(cls) if splitting.fault is None else None


BATCH_SHAPE = "_batch_shape"
_EVENT_AXES = {"_unbroadcasted_scale_tril": 2, "_unbroadcasted_cov_factor": 2, "_unbroadcasted_cov_diag": 1}


def distribution_fields(distribution: torch.distributions.Distribution) -> dict[str, Any]:
    """Its attributes, with every parameter broadcast over the batch."""
    fields = dict(vars(distribution))
    for name, axes in _EVENT_AXES.items():
        if name in fields:
            fields[name] = fields[name].expand(*distribution.batch_shape, *fields[name].shape[-axes:])
    return fields


@splitting.uses("torch._foreach_copy_")
def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """`target.copy_(source)` for each pair, in one launch where torch can."""
    torch._foreach_copy_(list(targets), list(sources))
