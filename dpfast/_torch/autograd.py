"""The autograd engine, and the modes that a thread is in."""

from __future__ import annotations

import atexit
import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .fallback import ONE_DEVICE, SLOWER, Feature, private

_C: Any = torch._C

FIRST, LAST = 2**63, 0  # the engine runs the ready node with the highest sequence number


@private(
    "torch._C._FunctionBase._set_sequence_nr",
    otherwise=lambda node, priority: None,
    without="gradients may leave their lanes later",
)
def set_priority(node: Any, priority: int) -> None:
    node._set_sequence_nr(priority)


def backward_id() -> int:
    """Tells apart the backward passes that run one node; -1 outside of any."""
    return _C._current_graph_task_id()


@private(
    "torch.nn.parallel.DistributedDataParallel._get_active_ddp_module",
    otherwise=lambda: torch.distributed.is_available() and torch.distributed.is_initialized(),
    without="every process with a process group is taken to use DistributedDataParallel",
)
def in_ddp() -> bool:
    return nn.parallel.DistributedDataParallel._get_active_ddp_module() is not None


@private(
    "torch._C._is_fwd_grad_enabled",
    otherwise=lambda: not torch.is_grad_enabled() and not torch.is_inference_mode_enabled(),
    without="calls under no_grad are treated as calls inside a checkpoint",
)
def in_function_forward() -> bool:
    """Whether a Function's forward is running, such as a reentrant checkpoint's: it turns off both kinds of AD."""
    return not _C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


@private(
    "torch._C._InferenceMode",
    otherwise=lambda enabled=True: torch.inference_mode(enabled),
    without="Ctrl-C may leave the thread in inference mode",
)
def inference_mode(enabled: bool = True) -> Any:
    """Torch's own starts and ends in Python. If Ctrl-C skips its end, the old mode comes back when it is freed."""
    return _C._InferenceMode(enabled)


def in_transform() -> bool:
    """Whether `torch.func` or forward-mode AD is active."""
    return _C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def saved_tensor_hooks() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    return _C._autograd._top_saved_tensors_default_hooks(True)


def is_checkpoint_hook(pack: Callable[..., Any]) -> bool:
    return getattr(pack, "__module__", None) == "torch.utils.checkpoint"


def is_checkpointing() -> bool:
    """Whether the code that runs now may be run again in backward, by the innermost checkpoint of either kind."""
    hooks = saved_tensor_hooks()
    return in_function_forward() or (hooks is not None and is_checkpoint_hook(hooks[0]))


def under_checkpoint() -> bool:
    """Whether a checkpoint's hooks are active, or lie under others that are."""
    with no_saved_tensor_hooks() as popped:
        return any(is_checkpoint_hook(pack) for pack, _ in popped)


@contextlib.contextmanager
def no_saved_tensor_hooks() -> Iterator[list[Any]]:
    popped = []
    try:
        while (hooks := saved_tensor_hooks()) is not None:
            _C._autograd._pop_saved_tensors_default_hooks()
            popped.append(hooks)
        yield popped
    finally:
        for hooks in reversed(popped):
            _C._autograd._push_saved_tensors_default_hooks(*hooks)


def torch_modes() -> tuple[list[Any], list[Any]]:
    """This thread's function modes and dispatch modes, outermost first."""
    return (
        [_C._get_function_stack_at(i) for i in range(_C._len_torch_function_stack())],
        [_C._get_dispatch_stack_at(i) for i in range(_C._len_torch_dispatch_stack())],
    )


@contextlib.contextmanager
def pushed_modes(functions: Sequence[Any], dispatches: Sequence[Any]) -> Iterator[None]:
    """Put another thread's modes on this one, without running their `__enter__` a second time."""
    # Ctrl-C may come after any push, so the stacks themselves say how much to pop.
    below, under = _C._len_torch_function_stack(), _C._len_torch_dispatch_stack()
    try:
        for mode in functions:
            _C._push_on_torch_function_stack(mode)
        for mode in dispatches:
            _C._push_on_torch_dispatch_stack(mode)
        yield
    finally:
        for mode in reversed(dispatches[: max(0, _C._len_torch_dispatch_stack() - under)]):
            _C._pop_torch_dispatch_stack(getattr(mode, "_mode_key", None))
        for _ in functions[: max(0, _C._len_torch_function_stack() - below)]:
            _C._pop_torch_function_stack()


@private("torch.autograd.profiler._is_profiler_enabled", otherwise=lambda: True, without=SLOWER)
def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


@private("torch._C._will_engine_execute_node", otherwise=lambda node: True, without="gradients may be summed later")
def will_run(node: Any) -> bool:
    """In a backward pass: whether it reaches `node`. Answering True when in doubt only delays a sum."""
    return _C._will_engine_execute_node(node)


@private(
    "torch._C._autograd._get_current_graph_task_keep_graph",
    otherwise=lambda: True,
    without="some memory is freed later than backward",
)
def keeps_graph() -> bool:
    """In a backward pass: whether it has `retain_graph=True`. Answering True when in doubt only holds memory longer."""
    return _C._autograd._get_current_graph_task_keep_graph()


@private(
    "torch.autograd.Variable._execution_engine.queue_callback",
    otherwise=lambda callback: None,
    without="some memory is freed later than backward",
)
def after_backward(callback: Callable[[], None]) -> None:
    """In a backward pass: call `callback` when it ends. Callers also cope with it being dropped, as after an error."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


@private(
    "torch.autograd.Variable._execution_engine.run_backward",
    otherwise=torch.autograd.backward,
    without="a script that ends right after backward may abort as it exits",
)
def _bare_backward(leaves: tuple[Tensor, ...], grads: tuple[Tensor, ...]) -> None:
    """Unlike the public one, it hands autograd's threads no Python object to drop after it has returned."""
    engine = torch.autograd.Variable._execution_engine
    engine.run_backward(leaves, grads, False, False, (), allow_unreachable=True, accumulate_grad=True)


def visit_autograd_threads(indices: Sequence[int]) -> None:
    """Return once each GPU's autograd thread has finished what it was doing, and has then run some Python."""
    with inference_mode(False):
        leaves = tuple(torch.empty(0, device=torch.device("cuda", index), requires_grad=True) for index in indices)
        for leaf in leaves:
            leaf.register_hook(lambda grad: None)
        _bare_backward(leaves, tuple(map(Tensor.detach, leaves)))


_awaited: set[int] = set()


def await_at_exit(indices: Iterable[int]) -> None:
    """Call it before a backward may run dpfast's nodes on these GPUs."""
    if new := set(indices) - _awaited:
        if not _awaited:
            atexit.register(_let_autograd_finish)
        _awaited.update(new)


def _let_autograd_finish() -> None:
    """Backward returns before autograd's threads have dropped their last Python objects, which needs the GIL.

    A thread that asks for it while Python shuts down aborts the process. The visit waits for all earlier work, and the
    pause lets the threads drop the visit's own objects.
    """
    with contextlib.suppress(RuntimeError):  # in a forked child, or after a CUDA error
        visit_autograd_threads(sorted(_awaited))
    time.sleep(0.05)


Feature(
    "thread_modes",
    "torch._C._current_graph_task_id",
    "torch._C._are_functorch_transforms_active",
    "torch.autograd.forward_ad._current_level",
    "torch.utils.checkpoint._checkpoint_hook",
    *(f"torch._C._autograd._{verb}_saved_tensors_default_hooks" for verb in ("top", "push", "pop")),
    *(
        f"torch._C.{name.format(kind)}"
        for kind in ("function", "dispatch")
        for name in ("_get_{}_stack_at", "_len_torch_{}_stack", "_push_on_torch_{}_stack", "_pop_torch_{}_stack")
    ),
    without=ONE_DEVICE,
    probe=lambda: (backward_id() + 1, in_transform(), torch_modes(), len(saved_tensor_hooks() or ())),
)
