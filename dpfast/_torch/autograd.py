"""The autograd engine: the order of its nodes, the pass that is running, saved-tensor hooks, and its threads."""

from __future__ import annotations

import atexit
import contextlib
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from .fallback import splitting

__all__ = [
    "ACCUMULATING", "FIRST", "LAST", "after_backward", "asked_edges", "await_at_exit", "backward_id",
    "ends_recomputation", "function_of", "in_ddp", "in_function_forward", "in_transform", "inference_mode",
    "is_accumulating", "is_checkpoint_hook", "is_checkpointing", "is_profiling", "keeps_graph", "next_accumulators",
    "no_saved_tensor_hooks", "priority", "saved_tensor_hooks", "set_priority", "stores_gradients", "under_checkpoint",
    "visit_autograd_threads", "will_run",
]  # fmt: skip

_C: Any = torch._C

FIRST, LAST = 2**63, 0  # the engine runs the ready node with the highest sequence number
ACCUMULATING = 2**64 - 1  # the priority that torch gives a node which stores a leaf's gradient

splitting.need(
    "autograd_state",
    "torch._C._current_graph_task_id",
    "torch._C._are_functorch_transforms_active",
    "torch.autograd.forward_ad._current_level",
    "torch.utils.checkpoint._checkpoint_hook",
    *(f"torch._C._autograd._{verb}_saved_tensors_default_hooks" for verb in ("top", "push", "pop")),
    probe=lambda: (backward_id() + 1, in_transform(), len(saved_tensor_hooks() or ())),
)


@splitting.uses("torch._C._FunctionBase._set_sequence_nr")
def set_priority(node: Any, priority: int) -> None:
    node._set_sequence_nr(priority)


@splitting.uses("torch._C._FunctionBase._sequence_nr")
def priority(node: Any) -> int:
    """Unless it was set, it grows with each node that a thread makes."""
    return node._sequence_nr()


def backward_id() -> int:
    """Tells apart the backward passes that run one node; -1 outside of any."""
    return _C._current_graph_task_id()


@splitting.uses("torch.nn.parallel.DistributedDataParallel._get_active_ddp_module")
def in_ddp() -> bool:
    return nn.parallel.DistributedDataParallel._get_active_ddp_module() is not None


@splitting.uses("torch._C._is_fwd_grad_enabled")
def in_function_forward() -> bool:
    """Whether a Function's forward is running, such as a reentrant checkpoint's: it turns off both kinds of AD."""
    return not _C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def inference_mode(enabled: bool = True) -> Any:
    """Torch's own starts and ends in Python. If Ctrl-C skips its end, the old mode comes back when it is freed."""
    return getattr(_C, "_InferenceMode", torch.inference_mode)(enabled)  # calls on one device need it too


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


def ends_recomputation(error: BaseException) -> bool:
    """Whether it is how a checkpoint leaves a forward that has saved all that backward needs."""
    return type(error).__module__ == "torch.utils.checkpoint" and type(error).__name__ == "_StopRecomputationError"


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


@splitting.uses("torch.autograd.profiler._is_profiler_enabled")
def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


@splitting.uses("torch._C._will_engine_execute_node")
def will_run(node: Any) -> bool:
    """In a backward pass: whether it reaches `node`."""
    return _C._will_engine_execute_node(node)


@splitting.uses("torch._C._autograd._get_current_graph_task_keep_graph")
def keeps_graph() -> bool:
    """In a backward pass: whether it has `retain_graph=True`."""
    return _C._autograd._get_current_graph_task_keep_graph()


@splitting.uses("torch.autograd.Variable._execution_engine.queue_callback")
def after_backward(callback: Callable[[], None]) -> None:
    """In a backward pass: call `callback` when it ends. Callers also cope with it being dropped, as after an error."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


@splitting.uses("torch.autograd._is_checkpoint_valid")
def stores_gradients() -> bool:
    """In a backward pass: whether it stores all gradients in `.grad`, and returns none."""
    return torch.autograd._is_checkpoint_valid()


@splitting.uses("torch.autograd.graph._engine_run_backward")
def asked_edges() -> set[tuple[Any, int]]:
    """The `inputs` of the passes that are running in any thread, as nodes and places. The engine does not tell them."""
    code = torch.autograd.graph._engine_run_backward.__code__
    frames = (frame for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top))
    inputs = [own for frame in frames if frame.f_code is code for own in frame.f_locals["args"][3]]
    return {(own.grad_fn, own.output_nr) if isinstance(own, Tensor) else own[:2] for own in inputs}


@splitting.uses("torch._C._functions.AccumulateGrad")
def next_accumulators() -> tuple[int, list[Any]] | None:
    """The running node's priority, and those of the nodes after it that store a leaf's gradient.

    None if no node is running, or if it or one after it is written in Python.
    """
    node = _C._current_autograd_node()
    if node is None or isinstance(node, BackwardCFunction):
        return None
    accumulators = []
    for own, _ in node.next_functions:
        if type(own) is _C._functions.AccumulateGrad:
            accumulators.append(own)
        elif isinstance(own, BackwardCFunction):
            return None
    return node._sequence_nr(), accumulators


@splitting.uses("torch._C._current_autograd_node")
def is_accumulating() -> bool:
    """In a backward pass: whether the engine is storing a leaf's `.grad`."""
    return type(_C._current_autograd_node()).__name__ == "AccumulateGrad"


def function_of(node: Any) -> Any:
    """The `autograd.Function` that a node in Python belongs to."""
    return node._forward_cls


@splitting.uses("torch.autograd.Variable._execution_engine.run_backward")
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
