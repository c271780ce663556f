"""What capturing a CUDA graph needs: a view of each op as it runs, the flags that choose among kernels, and pools."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from .fallback import Feature
from .modes import operator_mode

__all__ = ["Operator", "auditing", "backend_flags", "each_op", "leave_pool", "storage_address"]

_C: Any = torch._C

# A release that lacks one of these getters lacks its flag too.
_FLAGS = (
    "blas_preferred_backend cublas_allow_bf16_reduced_precision_reduction cublas_allow_fp16_accumulation "
    "cublas_allow_fp16_reduced_precision_reduction cublaslt_prefer_grouped_gemm cudnn_benchmark cudnn_depthwise_kernel "
    "cudnn_deterministic cudnn_enabled cudnn_sdp_enabled default_device deterministic_algorithms fa3_sdp_enabled "
    "deterministic_algorithms_warn_only deterministic_fill_uninitialized_memory flash_sdp_enabled math_sdp_enabled "
    "linalg_preferred_backend math_sdp_allow_fp16_bf16_reduction mem_efficient_sdp_enabled overrideable_sdp_enabled "
    "sdp_priority_order sm_carveout_experimental"
)
# cuDNN's and torch's own kernels write to these, although their schemas do not say so.
_UNDECLARED_WRITES = frozenset({"dropout_state", "running_mean", "running_var"})

auditing = Feature(
    "auditing",
    "torch._C._get_sdp_priority_order",
    "torch._C._get_flash_sdp_enabled",
    without="graphs=True runs the module eagerly",
)


class Operator(NamedTuple):
    """What an op's schema says."""

    name: str
    parameters: tuple[str, ...]
    written: frozenset[str]
    computes: bool  # False for views and allocations, which launch nothing


@functools.cache
def _operator(op: Any) -> Operator:
    schema = op._schema
    declared = {argument.name for argument in schema.arguments if argument.alias_info and argument.alias_info.is_write}
    parameters = tuple(argument.name for argument in schema.arguments)
    name = schema.name.removeprefix("aten::")
    computes = not (op.is_view or "empty" in name or name in ("set_", "_unsafe_view"))
    return Operator(name, parameters, _UNDECLARED_WRITES.union(declared), computes)


Around = Callable[[Operator, dict[str, Any], Callable[[], Any]], Any]


def each_op(around: Around) -> contextlib.AbstractContextManager[Any]:
    """In place of each op of this thread, call `around` with it, its arguments by name, and a function that runs it."""

    def handle(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        operator = _operator(op)
        arguments = dict(zip(operator.parameters, args, strict=False), **kwargs)
        return around(operator, arguments, functools.partial(op, *args, **kwargs))

    return operator_mode(handle)  # type: ignore[no-any-return]


def storage_address(tensor: torch.Tensor) -> int:
    """Fixed from the storage's birth. Its Python object is made at first use, and may get the id of a freed one."""
    return tensor.untyped_storage()._cdata


@functools.cache
def backend_flags() -> dict[str, Callable[[], Any]]:
    """A getter for each global setting that changes which kernels an op launches."""
    getters = {name: getattr(_C, f"_get_{name}") for name in _FLAGS.split() if hasattr(_C, f"_get_{name}")}
    matmul: Any = torch.backends.cuda.matmul
    cudnn: Any = torch.backends.cudnn
    if hasattr(cudnn, "conv"):  # from torch 2.9, where `allow_tf32` raises once these have been set
        getters["fp32_precision"] = lambda: (matmul.fp32_precision, cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision)
    else:
        getters["allow_tf32"] = lambda: (matmul.allow_tf32, cudnn.allow_tf32)
    return getters | {
        "default_dtype": torch.get_default_dtype,
        "mha_fastpath": torch.backends.mha.get_fastpath_enabled,
        "anomaly_detection": torch.is_anomaly_enabled,
    }


@auditing.uses("torch._C._cuda_endAllocateToPool", "torch._C._cuda_releasePool")
def leave_pool(index: int, pool: Any) -> None:
    """End a failed capture's use of its memory pool. Until then, the allocator gives no cached block back."""
    with contextlib.suppress(RuntimeError):  # newer releases have done it already
        _C._cuda_endAllocateToPool(index, pool)
        _C._cuda_releasePool(index, pool)
