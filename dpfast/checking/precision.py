"""The same trial with less rounding, to tell a wrong split from a module that magnifies its last bits.

A GPU picks its kernels by the batch size, so a shard's sums round otherwise than the whole batch's. That flips some
ReLUs, and under TF32 a sound ResNet's gradients then differ by a tenth or more. In float64 only a real fault remains.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode

from .. import sharded, tree
from ..replicas import ModuleSnapshot
from .copies import ModuleCopy
from .trial import Trial

_WIDER = {
    **dict.fromkeys((torch.float16, torch.bfloat16, torch.float32), torch.float64),
    torch.complex64: torch.complex128,
}


def finer_trials(trial: Trial) -> Iterator[contextlib.AbstractContextManager[Trial]]:
    """The best first. Entering one raises if the bare module cannot run that way, or has no room to."""
    if any(tensor.dtype in _WIDER for tensor in (*trial.snapshot.tensors, *trial.expected.outputs.values())):
        yield _in_float64(trial, contextlib.nullcontext())
        yield _in_float64(trial, _WideCasts())
        if trial.options.home.type == "cuda":
            yield _without_tf32(trial)


@contextlib.contextmanager
def _in_float64(trial: Trial, casts: contextlib.AbstractContextManager[Any]) -> Iterator[Trial]:
    default = torch.get_default_dtype()
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        ModuleCopy(trial.snapshot, trial.manner.owns_process) as copy,
    ):
        _widen_weights(copy.module, trial.snapshot)
        args, kwargs = tree.map_leaves((trial.call.args, dict(trial.call.kwargs)), _widened, "The input")
        try:
            torch.set_default_dtype(torch.float64)
            with casts:
                # Steps that name float32 themselves still round as it does.
                call = trial.call._replace(args=args, kwargs=kwargs)
                yield Trial(copy.module, trial.options, call, trial.manner._replace(rounding=torch.float32))
        finally:
            torch.set_default_dtype(default)


def _widen_weights(module: nn.Module, original: ModuleSnapshot) -> None:
    users = set(map(id, original.tensors))
    for tensor in ModuleSnapshot(module, original.home).tensors:
        if id(tensor) not in users and tensor.dtype in _WIDER:
            tensor.data = tensor.data.to(_WIDER[tensor.dtype])


def _widened(value: Any) -> Any:
    if isinstance(value, PackedSequence):
        return PackedSequence(*map(_widened, value))
    if not isinstance(value, Tensor) or value.dtype not in _WIDER:
        return value
    return sharded.plain(value.detach()).to(_WIDER[value.dtype]).requires_grad_(value.requires_grad)


class _WideCasts(TorchFunctionMode):
    """For a forward that casts, as with `x.float()`. It comes second, since under a mode the lanes take turns."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func in (Tensor.float, Tensor.half, Tensor.bfloat16):
            func = Tensor.double
        elif func in (Tensor.to, Tensor.type):
            args, kwargs = list(map(_wider, args)), {name: _wider(value) for name, value in (kwargs or {}).items()}
        return func(*args, **kwargs or {})


def _wider(value: Any) -> Any:
    return _WIDER.get(value, value) if isinstance(value, torch.dtype) else value


@contextlib.contextmanager
def _without_tf32(trial: Trial) -> Iterator[Trial]:
    """Torch has two sets of switches, and refuses to read the older once the newer disagrees with it."""
    cudnn: Any = torch.backends.cudnn
    with contextlib.ExitStack() as undo:

        def switch(owner: Any, name: str, value: Any) -> None:
            if getattr(owner, name) != value:
                undo.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)

        try:
            switch(cudnn, "allow_tf32", False)
        except RuntimeError:
            switch(cudnn.conv, "fp32_precision", "ieee")
            switch(cudnn.rnn, "fp32_precision", "ieee")
        try:
            if (precision := torch.get_float32_matmul_precision()) != "highest":
                undo.callback(torch.set_float32_matmul_precision, precision)
                torch.set_float32_matmul_precision("highest")
        except RuntimeError:
            switch(torch.backends.cuda.matmul, "fp32_precision", "ieee")
        yield trial.varied()
