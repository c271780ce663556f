"""Every private torch API that dpfast uses, so that a torch upgrade has one file to check."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import operator
import os
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils import _pytree

_F = TypeVar("_F", bound=Callable[..., Any])
_T = TypeVar("_T", bound=Tensor)
_C: Any = torch._C

# ---- Streams: the public forms parse their device argument, which costs more than the call itself ----


def current_stream(index: int) -> torch.cuda.Stream:
    return _stream(*_C._cuda_getCurrentStream(index))


@functools.lru_cache(maxsize=1024)
def _stream(stream_id: int, device_index: int, device_type: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(stream_id=stream_id, device_index=device_index, device_type=device_type)


def set_stream(stream: torch.cuda.Stream) -> None:
    """Make `stream` current on its device, and that device current."""
    _C._cuda_setStream(stream.stream_id, stream.device_index, stream.device_type)


def current_device() -> int:
    return _C._cuda_getDevice()


def restore_device(index: int) -> None:
    """As `torch.cuda.set_device`, but never creates a context on a GPU that nobody has used."""
    _C._cuda_maybeExchangeDevice(index)


def launch_on(index: int, function: Callable[..., None], arguments: tuple[object, ...], max_blocks: int) -> None:
    """Call `function(*arguments, stream, max_blocks)` with device `index` current, and its current stream's handle."""
    previous = _C._cuda_exchangeDevice(index)
    try:
        function(*arguments, _C._cuda_getCurrentRawStream(index), max_blocks)
    finally:
        _C._cuda_maybeExchangeDevice(previous)  # unlike cudaSetDevice, this makes no context on an idle GPU


def leave_pool(index: int, pool: Any) -> None:
    """End a failed capture's use of its memory pool. Until then, the allocator gives no cached block back."""
    with contextlib.suppress(RuntimeError):  # newer releases have done it already
        _C._cuda_endAllocateToPool(index, pool)
        _C._cuda_releasePool(index, pool)


# ---- Tensors ----

version = operator.attrgetter("_version")
graph_and_hooks = operator.attrgetter("grad_fn", "_backward_hooks", "_post_accumulate_grad_hooks")


def unflatten(flat: Tensor, templates: list[Tensor]) -> Sequence[Tensor]:
    return _C._nn.unflatten_dense_tensors(flat, templates)


def storage_users(storage: torch.UntypedStorage) -> int:
    return _C._storage_Use_Count(storage._cdata)


def storage_id(tensor: Tensor) -> int:
    return _C._storage_id(tensor)


def borrowed(tensor: Tensor) -> Tensor:
    """A tensor over the same memory that neither keeps it alive nor counts as its user."""
    storage = tensor.untyped_storage()
    alias = _C._construct_storage_from_data_pointer(storage.data_ptr(), tensor.device, storage.nbytes())
    return tensor.new_empty(0).set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())


def is_strided(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_quantized and not tensor.is_nested


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill one run of memory, in any order of the axes."""
    if tensor.is_contiguous():
        return True
    run = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size != 1 and stride != run:
            return False
        run *= size
    return True


def is_lazy_value(tensor: Tensor) -> bool:
    """Whether the bytes in memory are not the values: a pending conjugate or negation, or zeros with no memory."""
    return tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor()


def overrides_dispatch(cls: type[Tensor]) -> bool:
    return cls.__torch_dispatch__ is not Tensor.__torch_dispatch__


# ---- Autograd ----

FIRST, LAST = 2**63, 0  # the engine runs the ready node with the highest sequence number


def set_priority(node: Any, priority: int) -> None:
    node._set_sequence_nr(priority)


def backward_id() -> int:
    """Tells apart the backward passes that run one node; -1 outside of any."""
    return _C._current_graph_task_id()


def in_reentrant_backward() -> bool:
    """From a Function's backward: whether another Function's backward started this pass."""
    frame: types.FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == "_engine_run_backward" and _inside_function(frame):
            return True
        frame = frame.f_back
    return False


def _inside_function(frame: types.FrameType | None) -> bool:
    while frame is not None and frame.f_globals.get("__name__") != "torch.autograd.function":
        frame = frame.f_back
    return frame is not None


def in_ddp() -> bool:
    return nn.parallel.DistributedDataParallel._get_active_ddp_module() is not None


def in_function_forward() -> bool:
    """Whether a Function's forward is running, such as a reentrant checkpoint's: it turns off both kinds of AD."""
    return not _C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def in_transform() -> bool:
    """Whether `torch.func` or forward-mode AD is active."""
    return _C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def saved_tensor_hooks() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    return _C._autograd._top_saved_tensors_default_hooks(True)


def is_checkpoint_hook(pack: Callable[..., Any]) -> bool:
    return getattr(pack, "__module__", None) == "torch.utils.checkpoint"


@contextlib.contextmanager
def no_saved_tensor_hooks() -> Iterator[None]:
    popped = []
    try:
        while (hooks := saved_tensor_hooks()) is not None:
            _C._autograd._pop_saved_tensors_default_hooks()
            popped.append(hooks)
        yield
    finally:
        for hooks in reversed(popped):
            _C._autograd._push_saved_tensors_default_hooks(*hooks)


# ---- Modes ----


def torch_modes() -> tuple[list[Any], list[Any]]:
    """This thread's function modes and dispatch modes, outermost first."""
    return (
        [_C._get_function_stack_at(i) for i in range(_C._len_torch_function_stack())],
        [_C._get_dispatch_stack_at(i) for i in range(_C._len_torch_dispatch_stack())],
    )


@contextlib.contextmanager
def pushed_modes(functions: Sequence[Any], dispatches: Sequence[Any]) -> Iterator[None]:
    """Put another thread's modes on this one, without running their `__enter__` a second time."""
    with contextlib.ExitStack() as stack:
        for mode in functions:
            _C._push_on_torch_function_stack(mode)
            stack.callback(_C._pop_torch_function_stack)
        for mode in dispatches:
            _C._push_on_torch_dispatch_stack(mode)
            stack.callback(_C._pop_torch_dispatch_stack, getattr(mode, "_mode_key", None))
        yield


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


@functools.cache
def load_linalg() -> None:
    """Load the library that torch would load at the first `linalg` call: that loader fails in two threads at once."""
    path = os.path.join(os.path.dirname(torch.__file__), "lib", "libtorch_cuda_linalg.so")
    with contextlib.suppress(OSError):  # absent where it is linked in, as on Windows
        torch.ops.load_library(path)


# ---- torch.compile ----


_frames = _C._dynamo.eval_frame  # usable without importing the compiler, which takes seconds
_outer_compiler: contextvars.ContextVar[Any] = contextvars.ContextVar("dpfast compiler", default=None)


def never_compiled(function: _F) -> _F:
    """`torch.compiler.disable`, which also remembers the compiler that it has turned off."""

    def call(*args: Any, **kwargs: Any) -> Any:
        compiler = _frames.set_eval_frame(None)
        token = _outer_compiler.set(compiler)
        try:
            return function(*args, **kwargs)
        finally:
            _outer_compiler.reset(token)
            _frames.set_eval_frame(compiler)

    call._torchdynamo_disable = True  # type: ignore[attr-defined]
    skip = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, _frames._FrameAction.DEFAULT)
    _frames.set_code_exec_strategy(call.__code__, skip)
    return functools.wraps(function)(call)  # type: ignore[return-value]


def under_compiler() -> bool:
    """In a `never_compiled` function: whether its caller runs under `torch.compile`."""
    return bool(_outer_compiler.get())


def call_as_caller_would(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """In a `never_compiled` function: call `function`, compiled if the caller is."""
    if not (compiler := _outer_compiler.get()):
        return function(*args, **kwargs)
    previous = _frames.set_eval_frame(compiler)
    try:
        return _entry(function, args, kwargs)
    finally:
        _frames.set_eval_frame(previous)


def _entry(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Dynamo starts in no frame of torch's own, such as `nn.Sequential.forward`."""
    return function(*args, **kwargs)


def is_compiled(function: object) -> bool:
    marks = function.__dict__ if isinstance(function, types.FunctionType) else {}
    return "_torchdynamo_orig_callable" in marks and "_torchdynamo_disable" not in marks


def uncompiled(module: nn.Module) -> nn.Module:
    return vars(module)[CHILDREN].get("_orig_mod", module) if "dynamo_ctx" in vars(module) else module


def compile_budget(devices: int) -> contextlib.AbstractContextManager[Any]:
    """Dynamo compiles once for each device, and stops at a limit that was chosen for one."""
    config: Any = torch._dynamo.config
    return config.patch(
        recompile_limit=config.recompile_limit * devices,
        accumulated_recompile_limit=config.accumulated_recompile_limit * devices,
    )


# ---- Modules ----

PARAMETERS, BUFFERS, CHILDREN = "_parameters", "_buffers", "_modules"
FORWARD_HOOKS, FORWARD_PRE_HOOKS = "_forward_hooks", "_forward_pre_hooks"
BACKWARD_HOOKS, BACKWARD_PRE_HOOKS = "_backward_hooks", "_backward_pre_hooks"
MODULE_FIELD_ORDER = tuple(vars(nn.Module()))
MODULE_FIELDS = frozenset(MODULE_FIELD_ORDER)
RNN_CACHES = frozenset({"_flat_weights", "_flat_weight_refs"})
Dropout = nn.modules.dropout._DropoutNd
BatchNorm = nn.modules.batchnorm._BatchNorm


def has_global_hooks() -> bool:
    return bool(nn.modules.module._has_any_global_hook())


def replicates_itself(cls: type[nn.Module]) -> bool:
    """Whether a class customises its copies for `nn.DataParallel`, beyond what a copy of its attributes gives."""
    known = (nn.Module, nn.RNNBase, torch.fx.GraphModule)
    return all(cls._replicate_for_data_parallel is not base._replicate_for_data_parallel for base in known)


def self_made_replica(module: nn.Module) -> nn.Module:
    return module._replicate_for_data_parallel()


def plain_replica(module: nn.Module) -> nn.Module:
    return nn.Module._replicate_for_data_parallel(module)


def script_members(module: Any) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """A TorchScript module's parameters, buffers and children, which live in C++."""
    return dict(module._parameters.items()), dict(module._buffers.items()), dict(module._modules.items())


def script_replica(module: Any, members: dict[str, Any]) -> nn.Module:
    replica = module._replicate_for_data_parallel()
    for name, member in members.items():
        setattr(replica, name, member)
    if hasattr(replica, "_flat_weights_names"):  # an RNN lists its weights a second time
        replica._flat_weights = [members[name] for name in replica._flat_weights_names]
    return replica


# ---- Pytrees ----


def pytree_node(cls: type) -> Any:
    """The registered `flatten_fn` and `unflatten_fn` of a class, or None."""
    return _pytree.SUPPORTED_NODES.get(cls)


# ---- Distributions ----

BATCH_SHAPE = "_batch_shape"
_EVENT_AXES = {"_unbroadcasted_scale_tril": 2, "_unbroadcasted_cov_factor": 2, "_unbroadcasted_cov_diag": 1}


def distribution_fields(distribution: torch.distributions.Distribution) -> dict[str, Any]:
    """Its attributes, with every parameter broadcast over the batch."""
    fields = dict(vars(distribution))
    for name, axes in _EVENT_AXES.items():
        if name in fields:
            fields[name] = fields[name].expand(*distribution.batch_shape, *fields[name].shape[-axes:])
    return fields


# ---- Tensor subclasses ----

_COMPOSITE = _C.DispatchKey.CompositeImplicitAutograd
_REFUSAL = (
    "This dpfast.ShardedTensor has its rows on several devices, so it has no address for C++ code to read. "
    'Pass tensor.full() instead, or build the wrapper with outputs="gathered".'
)

no_subclass_function = _C.DisableTorchFunctionSubclass
Operator = torch._ops.OpOverload
no_dispatch = _C._DisableTorchDispatch
no_transforms = _C._DisableFuncTorch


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
    tensor = Tensor._make_wrapper_subclass(
        cls, shape, strides=strides, storage_offset=offset, dtype=dtype, device=device, storage_size=nbytes
    )
    if is_gradient or _C._current_graph_task_id() != -1:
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


def shares_storage(first: Tensor, second: Tensor) -> bool:
    return first.layout == torch.strided and _C._is_alias_of(first, second)


def is_autocasting() -> bool:
    return _C._is_any_autocast_enabled()


@functools.cache
def is_composite(op: Any) -> bool:
    """Whether an operator is written in terms of others. Only inference mode lets these reach a subclass."""
    return op.has_kernel_for_dispatch_key(_COMPOSITE) and not op.has_kernel_for_dispatch_key(_C.DispatchKey.CPU)


def decompose(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return op._op_dk(_COMPOSITE, *args, **kwargs)


def written_arguments(op: Any) -> list[tuple[int, str]]:
    arguments = enumerate(op._schema.arguments)
    return [(i, argument.name) for i, argument in arguments if argument.alias_info and argument.alias_info.is_write]


@functools.cache
def without_overrides(function: Any) -> Callable[..., Any]:
    """A Python function of torch's, less its check for `__torch_function__`. What it calls is still checked."""
    scope = function.__globals__ | dict.fromkeys(("has_torch_function", "has_torch_function_unary"), lambda _: False)
    return types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__)


def dropped_arguments(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """What a Python function of torch's was given but did not pass to `__torch_function__`: l1_loss's weight."""
    code = function.__code__
    missing = [name for name in code.co_varnames[len(args) : code.co_argcount] if name not in kwargs]
    frame: types.FrameType | None = sys._getframe() if missing else None
    while frame is not None:
        if frame.f_code.co_name == code.co_name and frame.f_globals is function.__globals__:
            return {name: frame.f_locals[name] for name in missing}
        frame = frame.f_back
    return {}


@contextlib.contextmanager
def like_inference(tensor: Tensor) -> Iterator[None]:
    """Make new tensors inference tensors if and only if `tensor` is one, as a view of it would be."""
    if tensor.is_inference() == torch.is_inference_mode_enabled():
        yield
    else:
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            yield
