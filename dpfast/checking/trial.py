"""One call as one device makes it and as a split does, on copies of the weights and the input."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import os
import re
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .. import _torch, sharded, tree
from ..call.diagnosis import is_out_of_memory
from ..call.failures import line_of
from ..call.history import History
from ..call.pipeline import Pipeline
from ..devices import CPU
from ..errors import INTERNAL, DpfastWarning, free_frames
from ..findings import FindingLog
from ..inputs import Arguments, signature_of, to_device
from ..lanes.randomness import RandomState
from ..links import Route, place
from ..options import Options
from ..replicas import ModuleSnapshot
from ..tree import Path
from .copies import ModuleCopy
from .outcome import OUTPUT, Difference, Outcome, Tolerance, differences, named_outputs, on_cpu

FEW = 256  # the most numbers in an output that may have one entry for each lane
ONCE = {"whole_batch": True, "micro_batch": None}
_AGAIN = "In a second call, "

Split = Callable[[nn.Module, Any, Any], Any]  # calls a module on arguments and keywords, on several devices
Way = Mapping[str, Any] | Split  # or dpfast's own split, with these changes to the options
# From the outputs by name, and whether they are one device's: the gradient of the caller's loss for some of them.
Loss = Callable[[Mapping[str, Tensor], bool], Mapping[str, Tensor]]


class Invocation(NamedTuple):
    """A method of the module and its arguments."""

    method: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    finish: Callable[[Any], Any] | None = None  # makes the wrapper's output comparable with the module's
    has_gradients: bool = True
    loss: Loss | None = None
    excused: Collection[str] = ()  # outputs whose entries mean nothing until the caller has combined them


class Setup(NamedTuple):
    """How a trial treats the module."""

    owns_process: bool = False  # so it may borrow the weights' memory, and reset the allocator's peaks
    evaluates: bool = False  # all but BatchNorm is in eval mode
    freezes_batchnorm: bool = False
    is_spread: bool = False  # one GPU has no room for the batch, so running once is the reference
    rounding: torch.dtype | None = None  # sets the limits, if the module's own dtypes do not


class Trial:
    """Runs one call again and again. `expected` is one device's outcome."""

    def __init__(self, module: nn.Module, options: Options, call: Invocation, setup: Setup) -> None:
        self.module, self.options, self.call, self.setup = module, options, call, setup
        self.snapshot = ModuleSnapshot(module, options.home)
        self.tolerance = (
            Tolerance([setup.rounding]) if setup.rounding else Tolerance.of_weights(self.snapshot.tensors, options.home)
        )
        self.has_batchnorm = not setup.freezes_batchnorm and any(map(_pools_rows, module.modules()))
        members = [*call.args, *call.kwargs.values(), *(v for m in module.modules() for v in vars(m).values())]
        self.draws = any(isinstance(value, torch.Generator) for value in members) or any(
            isinstance(layer, _torch.Dropout) and layer.training and layer.p for layer in module.modules()
        )
        self._twice = False
        try:
            self._find_expected()
        except Exception as error:
            if not is_out_of_memory(error) or self.setup.is_spread or len(set(options.devices)) < 2:
                raise
            free_frames(error)
        else:
            return
        gc.collect()
        self.setup = setup._replace(is_spread=True)
        self._find_expected()

    def varied(self, **setup: Any) -> Trial:
        return Trial(self.module, self.options, self.call, self.setup._replace(**setup))

    def run(self, way: Way) -> Outcome:
        with self._random_state_kept():
            return self._run(way)

    def differences(self, outcome: Outcome) -> list[Difference]:
        if outcome.differences is None:
            outcome.differences = list(differences(outcome, self.expected, self.tolerance))
        return outcome.differences

    def faults(self, outcome: Outcome) -> list[Difference]:
        return [difference for difference in self.differences(outcome) if difference.words]

    def is_repeatable(self, way: Way, outcome: Outcome) -> bool:
        """Whether one device gives the same again, from other random numbers. `outcome` is that of `way`.

        A split by other code is tried again too, since its threads may escape what holds the numbers constant.
        """
        with self._random_state_kept():
            if any(self.faults(self._run(None)) for _ in range(3 if self.draws else 1)):
                return False
            if isinstance(way, Mapping) or not self.draws:
                return True
            return not any(
                own.words for own in differences(self._run(way), outcome, self.tolerance) if own.kind == "output"
            )

    def _find_expected(self) -> None:
        """Only a first run shows whether the module draws random numbers, and whether it keeps scratch."""
        with self._random_state_kept() as state:
            self.expected = self._run(None)
            is_outdated = not self.draws and state.has_moved()
        self.draws |= is_outdated
        self._twice = bool(self.expected.scratch)
        if is_outdated or self._twice:
            with self._random_state_kept():
                self.expected = self._run(None)

    def _run(self, way: Way | None) -> Outcome:
        """With no `way`, as one device."""
        outcome, findings = Outcome(), FindingLog(quiet=True)
        history = History(self.options, findings)
        split = self._split(ONCE if way is None and self.setup.is_spread else way, history)
        with self._settings(outcome), ModuleCopy(self.snapshot, self.setup.owns_process) as copy:
            self._prepare(copy.module)
            try:
                self._step(copy, functools.partial(self._forward, copy, split), outcome, way is None)
            except Exception as error:
                if way is None or is_out_of_memory(error):
                    raise
                outcome.error = _words(error)
                free_frames(error)
        findings.forget("idle")
        outcome.warnings, outcome.ran_once = findings.warnings(), list(history.ran_once)
        return outcome

    def _split(self, way: Way | None, history: History) -> Split | None:
        if not isinstance(way, Mapping):
            return way
        pipeline, call = Pipeline(dataclasses.replace(self.options, **way), history.findings, history), self.call

        def split(module: nn.Module, args: Any, kwargs: Any) -> Any:
            output = pipeline.run(module, call.method, {}, args, kwargs)
            return output if call.finish is None else call.finish(output)

        return split

    def _step(self, copy: ModuleCopy, forward: Callable[[], Any], outcome: Outcome, is_one_device: bool) -> None:
        expected, output = None if is_one_device else self.expected.outputs, forward()
        returned = named_outputs(output, None)
        outcome.numbers = {name: on_cpu(tensor) for name, tensor in returned.items() if tensor.numel() <= FEW}
        weights = self.call.loss(returned, is_one_device) if self.call.loss else {}
        skipped = {f"{prefix}{name}" for name in (*weights, *self.call.excused) for prefix in ("", _AGAIN)}
        outputs = {name: own for name, own in named_outputs(output, expected).items() if name not in skipped}
        outcome.outputs = {name: on_cpu(tensor) for name, tensor in outputs.items()}
        outcome.state, outcome.earlier, outcome.scratch = copy.changes()
        ends = [tensor for _, tensor in sorted(outputs.items()) if tensor.requires_grad]
        # Not autograd.grad, which reentrant checkpoints refuse.
        with self._noise(), copy.sparing_others([*returned.values()]):
            if weights:
                torch.autograd.backward([returned[name] for name in weights], list(weights.values()), bool(ends))
                outcome.loss_gradients = copy.take_gradients()
            if ends:
                torch.autograd.backward(ends, _mixes(ends))
                outcome.gradients = copy.take_gradients()
        del output, returned, outputs, ends
        if self._twice:
            again = named_outputs(forward(), expected, Path(_AGAIN + OUTPUT.text))
            outcome.outputs |= {name: on_cpu(tensor) for name, tensor in again.items() if name not in skipped}

    def _forward(self, copy: ModuleCopy, split: Split | None) -> Any:
        home, call = self.options.home, self.call
        args, kwargs = tree.map_leaves((call.args, dict(call.kwargs)), _copied, "The input")
        with self._noise():
            if split is not None:
                return split(copy.module, args, kwargs)
            arguments = Arguments(args, kwargs, signature_of(self.module, call.method), self.options, cut=False)
            with torch.cuda.device(home.index if home.type == "cuda" else -1):
                return copy.call(call.method, *to_device(arguments, home, Route(self.options.peer_access)))

    def _prepare(self, module: nn.Module) -> None:
        for layer in module.modules():
            if isinstance(layer, nn.RNNBase):  # cuDNN has no backward in eval mode, and keeps its own dropout state
                layer.training, layer.dropout = True, 0.0
            elif isinstance(layer, _torch.BatchNorm):
                if self.setup.freezes_batchnorm:
                    _freeze(layer, self.options.home)
            elif isinstance(layer, _torch.Dropout) or self.setup.evaluates:
                layer.training = layer.training and not self.draws

    def _noise(self) -> contextlib.AbstractContextManager[Any]:
        return _torch.constant_noise() if self.draws else contextlib.nullcontext()

    @contextlib.contextmanager
    def _settings(self, outcome: Outcome) -> Iterator[None]:
        gpus = [device for device in self.options.devices if device.type == "cuda" and self.setup.owns_process]
        for device in gpus:
            torch.cuda.reset_peak_memory_stats(device)
        with contextlib.ExitStack() as stack:
            stack.callback(torch.clear_autocast_cache)  # or the caller's autocast would keep the copy's weights
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(self.call.has_gradients))
            stack.enter_context(warnings.catch_warnings())
            # In a script, the real call gives the module's own warnings. Ours are of a wrapper inside the module.
            warnings.simplefilter("ignore", Warning if self.setup.owns_process else DpfastWarning)
            if self.snapshot.compiled:  # each run has new modules, and would compile anew
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            yield
        outcome.peak_bytes = max(map(torch.cuda.max_memory_allocated, gpus), default=0)

    @contextlib.contextmanager
    def _random_state_kept(self) -> Iterator[RandomState]:
        state = RandomState(self.options.devices)
        try:
            yield state
        finally:
            state.restore()


def _pools_rows(layer: nn.Module) -> bool:
    return isinstance(layer, _torch.BatchNorm) and (layer.training or layer.running_mean is None)


def _freeze(layer: Any, home: torch.device) -> None:
    layer.training = False
    if layer.running_mean is None:
        zeros = torch.zeros(layer.num_features, device=home, dtype=getattr(layer.weight, "dtype", None))
        layer.running_mean, layer.running_var = zeros, zeros + 1


def _mixes(ends: Sequence[Tensor]) -> list[Tensor]:
    """Fixed random gradients for the outputs. If two splits agree on those, they agree on any loss's."""
    generator = torch.Generator().manual_seed(0)
    mixes = (torch.rand(end.shape, generator=generator, device=CPU).add(0.5).to(end.dtype) for end in ends)
    return [place(mix, end.device, Route()) for mix, end in zip(mixes, ends, strict=True)]


def _words(error: Exception) -> str:
    """`nn.DataParallel` raises a new error, whose text has the traceback of the first."""
    lines = str(error).strip().splitlines() or [""]
    name = f"{type(error).__name__}: "
    if "Original Traceback (most recent call last):" not in lines:
        return f"It raises {type(error).__name__}{line_of(error)}: {' '.join(lines).rstrip('.')}."
    frames = (re.match(r' *File "(.*)", line (\d+)', line) for line in lines)
    own = [f" at {os.path.basename(at[1])}:{at[2]}" for at in frames if at and not at[1].startswith(INTERNAL)]
    last = next((line for line in reversed(lines) if name in line), lines[-1])
    return f"It raises {type(error).__name__}{own[-1] if own else ''}: {last.rpartition(name)[2].rstrip('.')}."


def _copied(value: Any) -> Any:
    if isinstance(value, PackedSequence):
        return PackedSequence(*map(_copied, value))
    if isinstance(value, torch.Generator):
        return value.clone_state()
    if not isinstance(value, Tensor):
        return value.copy() if type(value).__module__ == "numpy" and tree.is_array(value) else value
    tensor = sharded.plain(value.detach()).clone()
    return tensor.requires_grad_().clone() if value.requires_grad else tensor
