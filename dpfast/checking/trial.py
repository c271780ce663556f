"""The bare module and the wrapper, run on copies of the weights and the input."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .. import _torch, forks, sharded, tree
from .._torch.noise import constant_noise
from ..call.pipeline import Pipeline
from ..devices import CPU
from ..errors import DpfastWarning
from ..findings import FindingLog
from ..inputs import Arguments, signature_of, to_device
from ..lanes.randomness import RandomState
from ..links import Route, place
from ..options import Options
from ..replicas import ModuleSnapshot
from ..tree import Path
from .copies import ModuleCopy
from .outcome import Difference, Outcome, differences
from .tracing import Visit
from .values import Tolerance, named_outputs, on_cpu

Traced = Literal["nothing", "root", "all"]
_AGAIN = Path("In a second call, output")


class Call(NamedTuple):
    """A method of the module and its arguments. `finish` makes the wrapper's output comparable with the module's."""

    method: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    finish: Callable[[Any], Any] | None = None


class Trial:
    """Runs one call again and again. With `options` on other devices than the module's, the copies move there."""

    def __init__(
        self,
        module: nn.Module,
        home: torch.device,
        options: Options,
        call: Call,
        evaluate: bool = False,
        tolerance: Tolerance | None = None,
    ) -> None:
        """`evaluate` puts all but BatchNorm in eval mode."""
        self.module, self.options, self.call, self._evaluate = module, options, call, evaluate
        self.snapshot = ModuleSnapshot(module, home)
        self.signature = signature_of(module, call.method)
        self.arguments = Arguments(call.args, call.kwargs, self.signature, options, cut=False)
        self.tolerance = tolerance or Tolerance.of_weights(self.snapshot.tensors, home)
        self.has_batchnorm = any(isinstance(layer, _torch.BatchNorm) and layer.training for layer in module.modules())
        members = [value for _, value in self.arguments.passed] + [
            v for m in module.modules() for v in vars(m).values()
        ]
        self.draws = any(isinstance(value, torch.Generator) for value in members)
        self._twice = False
        with self._random_state_kept() as state:
            self.expected = self._run(None)
            is_outdated = not self.draws and state.has_moved()
        self.draws |= is_outdated
        self._twice = bool(self.expected.scratch)
        if is_outdated or self._twice:
            self.expected = self.run_bare()

    def like(self, module: nn.Module, call: Call, rounding: torch.dtype | None = None) -> Trial:
        """This trial of another module and call. `rounding` is the dtype that sets its limits, if its own do not."""
        tolerance = None if rounding is None else Tolerance([rounding])
        return Trial(module, self.snapshot.home, self.options, call, self._evaluate, tolerance)

    def run_bare(self, traced: Traced = "nothing", call: Call | None = None, rows: int | None = None) -> Outcome:
        """With `rows`, only that many of each output's first rows count."""
        with self._random_state_kept():
            return self._run(None, traced, call, rows)

    def run(self, changes: Mapping[str, Any], traced: Traced = "nothing") -> Outcome:
        """The wrapper, with `changes` to its options."""
        with self._random_state_kept():
            return self._run(dataclasses.replace(self.options, **changes), traced)

    def differences(self, outcome: Outcome) -> list[Difference]:
        return list(differences(outcome, self.expected, self.tolerance))

    def faults(self, outcome: Outcome) -> list[Difference]:
        return [difference for difference in self.differences(outcome) if difference.words]

    @forks.cached_property
    def bare_calls(self) -> list[list[Visit]]:
        """The bare module's own inputs and output, at each call."""
        return self.run_bare("root").trace.calls("")

    @forks.cached_property
    def is_repeatable(self) -> bool:
        """Whether the bare module gives the same again, from other random numbers."""
        with self._random_state_kept():
            return not any(self.faults(self._run(None)) for _ in range(3 if self.draws else 1))

    @forks.cached_property
    def on_cpu(self) -> Trial | None:
        """The same on CPU lanes, where an index out of range ends no CUDA context. None if it cannot run there."""
        if self.options.home == CPU:
            return self
        options = dataclasses.replace(self.options, devices=(CPU,) * len(self.options.devices), output_device=CPU)
        try:
            return Trial(self.module, self.snapshot.home, options, self.call, self._evaluate, self.tolerance)
        except Exception:  # noqa: BLE001 - forward may name a GPU, or use a kernel that the CPU lacks
            return None

    def _run(
        self, options: Options | None, traced: Traced = "nothing", call: Call | None = None, rows: int | None = None
    ) -> Outcome:
        outcome, findings = Outcome(), FindingLog(quiet=True)
        pipeline = None if options is None else Pipeline(options, findings)
        with self._settings(), ModuleCopy(self.snapshot, self.options.home) as copy:
            self._prepare(copy.module)
            watched = {"nothing": [], "root": [("", copy.module)], "all": copy.module.named_modules()}[traced]
            forward = functools.partial(self._forward, copy, pipeline, call or self.call)
            try:
                with outcome.trace.recording(watched):
                    self._step(copy, forward, outcome, None if pipeline is None else self.expected.outputs, rows)
            except Exception as error:
                if pipeline is None or isinstance(error, torch.OutOfMemoryError):
                    raise
                outcome.error = f"The wrapper raises {type(error).__name__}: {str(error).rstrip('.')}."
        findings.forget("idle")
        outcome.warnings = findings.warnings()
        outcome.loses_state = "lost state" in findings or "split state" in findings
        if pipeline is not None and pipeline.last is not None:
            outcome.was_split = sum(shard.size > 0 for shard in pipeline.last.plan.shards) > 1
        return outcome

    def _step(
        self,
        copy: ModuleCopy,
        forward: Callable[[], Any],
        outcome: Outcome,
        expected: Mapping[str, Tensor] | None,
        rows: int | None,
    ) -> None:
        outputs = named_outputs(forward(), expected)
        if rows is not None:
            outputs = {name: tensor[:rows] for name, tensor in outputs.items() if tensor.ndim}
        outcome.outputs = {name: on_cpu(tensor) for name, tensor in outputs.items()}
        outcome.state, outcome.earlier, outcome.scratch = copy.changes()
        if ends := [tensor for _, tensor in sorted(outputs.items()) if tensor.requires_grad]:
            # A fixed random mix of all outputs, so that rows in the wrong order show.
            generator = torch.Generator().manual_seed(0)
            mixes = [torch.rand(end.shape, generator=generator, device=CPU).add(0.5).to(end.dtype) for end in ends]
            mixes = [place(mix, end.device, Route()) for mix, end in zip(mixes, ends, strict=True)]
            with self._noise():
                torch.autograd.backward(ends, mixes)  # not autograd.grad, which reentrant checkpoints refuse
        outcome.gradients = copy.gradients()
        if self._twice and rows is None:
            again = named_outputs(forward(), expected, _AGAIN)
            outcome.outputs |= {name: on_cpu(tensor) for name, tensor in again.items()}

    def _forward(self, copy: ModuleCopy, pipeline: Pipeline | None, call: Call) -> Any:
        home = self.options.home
        copied = functools.partial(_copied, device=None if home == self.snapshot.home else home)
        args, kwargs = tree.map_leaves((call.args, dict(call.kwargs)), copied, "The input")
        with self._noise():
            if pipeline is not None:
                output = pipeline.run(copy.module, call.method, {}, args, kwargs)
                return output if call.finish is None else call.finish(output)
            arguments = Arguments(args, kwargs, self.signature, self.options, cut=False)
            with torch.cuda.device(home.index if home.type == "cuda" else -1):
                return copy.call(call.method, *to_device(arguments, home, Route(self.options.peer_access)))

    def _prepare(self, module: nn.Module) -> None:
        for layer in module.modules():
            if isinstance(layer, nn.RNNBase):  # cuDNN has no backward in eval mode, and keeps its own dropout state
                layer.training, layer.dropout = True, 0.0
            elif isinstance(layer, _torch.Dropout) or (self._evaluate and not isinstance(layer, _torch.BatchNorm)):
                layer.training = layer.training and not self.draws

    def _noise(self) -> contextlib.AbstractContextManager[Any]:
        return constant_noise() if self.draws else contextlib.nullcontext()

    @contextlib.contextmanager
    def _settings(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore", DpfastWarning)  # of a wrapper inside the module
            if self.snapshot.compiled:  # each run has new modules, and would compile anew
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            if self.options.home != self.snapshot.home and torch.is_autocast_enabled("cuda"):
                stack.enter_context(torch.autocast("cpu", torch.get_autocast_dtype("cuda")))
            yield

    @contextlib.contextmanager
    def _random_state_kept(self) -> Iterator[RandomState]:
        state = RandomState((self.snapshot.home, *self.options.devices))
        try:
            yield state
        finally:
            state.restore()


def _copied(value: Any, device: torch.device | None) -> Any:
    if isinstance(value, PackedSequence):
        return PackedSequence(*(_copied(member, device) for member in value))
    if isinstance(value, torch.Generator):
        return value.clone_state()
    if not isinstance(value, Tensor):
        return value.copy() if type(value).__module__ == "numpy" and tree.is_array(value) else value
    tensor = sharded.plain(value.detach())
    tensor = tensor.clone() if device in (None, tensor.device) else place(tensor, device, Route())
    return tensor.requires_grad_().clone() if value.requires_grad else tensor
