"""A split against one device, with chance and rounding ruled out, and the options that close a gap.

A GPU picks its kernels by the batch size, so a shard's sums round otherwise than the whole batch's. That flips some
ReLUs, and under TF32 a sound ResNet's gradients then differ by a tenth or more. So a trial that shows a difference is
repeated with less rounding. In float64 only a real fault remains.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode

from .. import sharded, tree
from ..call.diagnosis import is_out_of_memory
from ..errors import free_frames
from ..replicas import ModuleSnapshot
from .copies import ModuleCopy
from .outcome import Difference, Outcome
from .trial import ONCE, Trial, Way

_WIDER = {
    **dict.fromkeys((torch.float16, torch.bfloat16, torch.float32), torch.float64),
    torch.complex64: torch.complex128,
}


class Comparison(NamedTuple):
    """`trial` and `outcome` are in the module's own precision, and `differences` in the finest that was needed."""

    trial: Trial
    outcome: Outcome
    differences: list[Difference]
    is_repeatable: bool = True  # or else two runs on one device differ too

    @property
    def faults(self) -> list[Difference]:
        return [difference for difference in self.differences if difference.words]

    @property
    def size(self) -> float:
        return max((difference.size for difference in self.differences), default=0.0)


class Fix(NamedTuple):
    """Options that were run, and gave one device's results."""

    options: dict[str, Any]
    outcome: Outcome


def compare(trial: Trial, way: Way) -> Comparison:
    return judge(trial, way, trial.run(way))


def judge(trial: Trial, way: Way, outcome: Outcome) -> Comparison:
    """Finds out which differences of `outcome`, which is that of `way`, are neither chance nor rounding."""
    if _is_chance(trial, way, outcome):
        calm = trial.varied(evaluates=True) if trial.draws else None
        if calm is None or _is_chance(calm, way, again := calm.run(way)):
            return Comparison(trial, outcome, trial.differences(outcome), is_repeatable=False)
        trial, outcome = calm, again
    return _unrounded(trial, way, outcome)


def find_fix(trial: Trial, tried: Way) -> Fix | None:
    """The least that makes dpfast right on this call, and fits. `tried` is known not to."""
    for changes in _candidates(trial):
        own = vars(trial.options)
        options = {name: value for name, value in changes.items() if value != own[name]}
        try:
            if options != tried and not (found := _unrounded(trial, options, trial.run(options))).faults:
                return Fix(options, found.outcome)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            free_frames(error)
    return None


def _is_chance(trial: Trial, way: Way, outcome: Outcome) -> bool:
    return bool(trial.faults(outcome)) and outcome.error is None and not trial.is_repeatable(way, outcome)


def _candidates(trial: Trial) -> Iterator[Mapping[str, Any]]:
    least: dict[str, Any] = {"legacy": False}
    if trial.has_batchnorm and not trial.options.whole_batch:
        least |= {"sync_batchnorm": True, "micro_batch": None}
    yield least
    if trial.options.scalars == "stack" and any(not own.ndim for own in trial.expected.numbers.values()):
        yield least | {"scalars": "row_mean"}
    yield {"legacy": False, **ONCE}


def _unrounded(trial: Trial, way: Way, outcome: Outcome) -> Comparison:
    """An error, a wrong shape or an overflow is no rounding, even if float64 does not have it."""
    found = Comparison(trial, outcome, trial.differences(outcome))
    for making in _finer_trials(trial) if found.faults and math.isfinite(found.size) else ():
        # Forward may fail in any way on a dtype that it was not written for.
        with contextlib.suppress(Exception), making as finer:
            if (again := finer.run(way)).error is None:
                return found._replace(differences=finer.differences(again))
    return found


def _finer_trials(trial: Trial) -> Iterator[contextlib.AbstractContextManager[Trial]]:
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
        ModuleCopy(trial.snapshot, trial.setup.owns_process) as copy,
    ):
        _widen_weights(copy.module, trial.snapshot)
        args, kwargs = tree.map_leaves((trial.call.args, dict(trial.call.kwargs)), _widened, "The input")
        try:
            torch.set_default_dtype(torch.float64)
            with casts:
                # Steps that name float32 themselves still round as it does.
                call = trial.call._replace(args=args, kwargs=kwargs)
                yield Trial(copy.module, trial.options, call, trial.setup._replace(rounding=torch.float32))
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
