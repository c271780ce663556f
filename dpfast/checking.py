"""`dpfast.check`: the wrapper against the bare model on one input, and the option that would close a gap."""

from __future__ import annotations

import contextlib
import dataclasses
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from . import _torch, sharded, tree
from .findings import Finding, Findings
from .inputs import Arguments, Way, signature_of, to_device
from .links import Route, place
from .options import Options
from .pipeline import Pipeline
from .plan import Lane
from .replicas import Layout, Replica
from .tree import DEFAULT, Path
from .wrapper import FastDataParallel

# Of the largest value. Another cut changes the order of sums and the choice of kernels; a wrong row changes far more.
_TOLERANCES = {torch.float64: 1e-8, torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}
_TF32_TOLERANCE = 1e-2


@dataclasses.dataclass(frozen=True, repr=False)
class Check:
    ok: bool
    difference: float  # the largest, over outputs and gradients, as a share of that tensor's largest value
    findings: list[Finding]

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        verdict = "equal" if self.ok else "differ from"
        lines = [f"Outputs and gradients {verdict} one device's (largest relative difference {self.difference:.2g})."]
        return "\n".join([*lines, *(f"- {finding}" for finding in self.findings)])


@_torch.never_compiled
def check(model: nn.Module, /, *args: Any, **kwargs: Any) -> Check:
    """Run the bare module and the wrapper on these arguments, and compare their outputs and gradients.

    Both run on copies, so weights, buffers, gradients, inputs and random state stay as they were.
    """
    if not isinstance(model, FastDataParallel):
        raise TypeError(f"model must be a FastDataParallel, not a {type(model).__name__}. Wrap it first.")
    options = model._current_options()
    if len(options.devices) < 2:
        return Check(True, 0.0, model.report().findings)
    if options.balance in ("memory", "speed"):
        options = dataclasses.replace(options, balance=tuple(model.report().weights) or "even")
    trial = _Trial(model.module, dataclasses.replace(options, graphs=False), args, kwargs)
    notes = list(trial.calm())
    difference, seen = trial.compare()
    if seen is None:
        return Check(True, difference, notes)
    for changes, cause, fix in _remedies(trial):
        if trial.compare(**changes)[1] is None and trial.was_split:
            return Check(False, difference, [Finding(f"{seen} {cause}", fix), *notes])
    fix = "The module mixes rows, as attention or a mean over the batch does. Move that step out of the wrapper."
    if trial.is_random:
        fix = "It draws random numbers even in eval mode, and those differ between lanes. Check it without them."
    elif trial.has_batchnorm and not options.sync_batchnorm:
        fix = f"BatchNorm is one cause: pass sync_batchnorm=True and check again. Else: {fix}"
    return Check(False, difference, [Finding(seen, fix), *notes])


class _Trial:
    def __init__(self, module: nn.Module, options: Options, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.options, self._call = options, (args, kwargs)
        self._layout = Layout(module, options.home)
        self.signature = signature_of(module, "forward")
        self.arguments = Arguments(args, kwargs, self.signature, options, cut=False)
        self.has_batchnorm = any(isinstance(layer, _torch.BatchNorm) and layer.training for layer in module.modules())
        self.is_random = self.was_split = False
        self._expected = self._run(None)

    def calm(self) -> Iterator[Finding]:
        """Dropout draws other numbers in each lane, so turn it off on both sides."""
        if not self.is_random:
            return
        for layer, state in zip(self._layout.modules, self._layout.states, strict=True):
            if isinstance(layer, nn.RNNBase):
                state["dropout"] = 0.0  # cuDNN has no backward in eval mode
            elif isinstance(layer, (_torch.Dropout, nn.MultiheadAttention)):
                state["training"] = False
        self._expected = self._run(None)
        if self.is_random:
            for layer, state in zip(self._layout.modules, self._layout.states, strict=True):
                state["training"] &= isinstance(layer, (_torch.BatchNorm, nn.RNNBase))
            self._expected = self._run(None)
        yield Finding(
            "Dropout was turned off for this check.", "In training each lane draws its own masks, which is fine."
        )

    def compare(self, **changes: Any) -> tuple[float, str | None]:
        """The largest difference, and in words the first that is too large."""
        try:
            options = dataclasses.replace(self.options, **changes)
            actual = self._run(options)
        except (RuntimeError, ValueError, TypeError, IndexError, AssertionError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            return float("inf"), f"The wrapper raises {type(error).__name__}: {error}"
        # A gradient that is rounding noise in both, as a bias before BatchNorm has, is judged by the others' scale.
        floor = 1e-3 * max(
            (_largest(v) for k, v in self._expected.items() if k.startswith("The gradient")), default=0.0
        )
        largest, seen = 0.0, None
        for name, wanted in self._expected.items():
            got = actual.get(name)
            if got is None or got.shape != wanted.shape:
                found = "is missing" if got is None else f"has shape {list(got.shape)}"
                return float("inf"), seen or f"{name} {found}, but on one device it has shape {list(wanted.shape)}."
            same = (got == wanted) | (got.isnan() & wanted.isnan())
            gap = torch.where(same, 0, (_wide(got) - _wide(wanted)).abs().nan_to_num(float("inf")))
            scale = max(_largest(wanted), floor if name.startswith("The gradient") else 0.0, 1e-300)
            difference = float(gap.max()) / scale if gap.numel() else 0.0
            largest = max(largest, difference)
            if seen is None and difference > self._tolerance(wanted.dtype):
                seen = f"{name} differs from one device's by {difference:.2g} of its largest value."
        return largest, seen

    def _tolerance(self, dtype: torch.dtype) -> float:
        home = self.options.home
        if not (dtype.is_floating_point or dtype.is_complex):
            return 0.0
        dtypes = {dtype.to_real(), *(t.dtype for t in self._layout.tensors if t.dtype in _TOLERANCES)}
        if torch.is_autocast_enabled(home.type):
            dtypes.add(torch.get_autocast_dtype(home.type))
        tolerance = max(_TOLERANCES.get(own, 1e-1) for own in dtypes)
        tf32 = home.type == "cuda" and torch.float32 in dtypes and torch.backends.cudnn.enabled
        return max(tolerance, _TF32_TOLERANCE if tf32 else 0.0)

    def _run(self, options: Options | None) -> dict[str, Tensor]:
        """The outputs and gradients by name, on the CPU: of the wrapper with `options`, or of the bare module."""
        layout, home = self._layout, self.options.home
        with torch.inference_mode(False), torch.enable_grad(), self._random_state_kept(bare=options is None):
            tensors = [tensor.detach().clone().requires_grad_(tensor.requires_grad) for tensor in layout.tensors]
            replica = Replica(layout, tensors, Lane(0, home, slice(0, 0)))
            args, kwargs = tree.build(tree.mapped(tree.opened(self._call, "The input"), _detached), ())
            try:
                if options is None:
                    arguments = Arguments(args, kwargs, self.signature, self.options, cut=False)
                    with torch.cuda.device(home.index if home.type == "cuda" else -1):
                        output = replica.call("forward", *to_device(arguments, home, Route(self.options.peer_access)))
                else:
                    pipeline = Pipeline(options, Findings(quiet=True))
                    output = pipeline.run(replica.module, "forward", options, args, kwargs)
                    self.was_split = pipeline.last is not None and len(pipeline.last.plan.shards) > 1
                outputs = self._named_tensors(output, bare=options is None)
                return {name: _on_cpu(tensor) for name, tensor in (outputs | self._gradients(outputs, tensors)).items()}
            finally:
                replica.release()

    def _named_tensors(self, output: Any, bare: bool) -> dict[str, Tensor]:
        named = {}
        for path, leaf in tree.leaves(tree.opened(output, "The output"), Path("output")):
            tensor = leaf.data if isinstance(leaf, PackedSequence) else leaf
            if isinstance(tensor, Tensor):
                tensor = sharded.plain(tensor)
                wanted = None if bare else self._expected.get(path.text)
                if wanted is not None and wanted.ndim == 0 and tensor.ndim == 1:  # one number a lane
                    choices = (tensor.to(_wide(wanted).dtype).mean(), tensor.sum())
                    tensor = min(choices, key=lambda choice, wanted=wanted: abs(choice.item() - wanted.item()))  # type: ignore[misc]
                named[path.text] = tensor
        return named

    def _gradients(self, outputs: dict[str, Tensor], weights: list[Tensor]) -> dict[str, Tensor]:
        """Of a fixed random mix of all outputs, so that rows in the wrong order show."""
        generator = torch.Generator().manual_seed(0)
        ends = [output for output in outputs.values() if output.requires_grad]
        mixes = [torch.rand(end.shape, generator=generator, device="cpu").add(0.5).to(end) for end in ends]
        if ends:
            torch.autograd.backward(ends, mixes)  # not autograd.grad, which reentrant checkpoints refuse
        names = {id(tensor): name for name, tensor in self._layout.root.named_parameters()}
        pairs = zip(self._layout.tensors, weights, strict=True)
        return {
            f"The gradient of {names[id(own)]}": w.grad for own, w in pairs if w.grad is not None and id(own) in names
        }

    @contextlib.contextmanager
    def _random_state_kept(self, bare: bool) -> Iterator[None]:
        torch.cuda.init() if self.options.home.type == "cuda" else None
        gpus = {device.index for device in self.options.devices if device.type == "cuda"}
        generators = [torch.default_generator, *(torch.cuda.default_generators[index] for index in gpus)]
        states, python_state = [generator.get_state() for generator in generators], random.getstate()
        try:
            yield
        finally:
            if bare:
                self.is_random = any(not torch.equal(g.get_state(), s) for g, s in zip(generators, states, strict=True))
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)
            random.setstate(python_state)


def _remedies(trial: _Trial) -> Iterator[tuple[dict[str, Any], str, str]]:
    """Other options to try, each with the cause that it would prove and the words for it."""
    options = trial.options
    singles = list(_single_remedies(trial))
    if trial.has_batchnorm and not options.sync_batchnorm:
        synced = {"sync_batchnorm": True, "micro_batch": None}
        cause = "BatchNorm takes its statistics from each shard alone, as in nn.DataParallel."
        yield synced, cause, "Pass sync_batchnorm=True to use the whole batch."
        singles += [(c | synced, f"{why} {cause}", f"{fix[:-1]}, and sync_batchnorm=True.") for c, why, fix in singles]
    yield from singles


def _single_remedies(trial: _Trial) -> Iterator[tuple[dict[str, Any], str, str]]:
    options, arguments = trial.options, trial.arguments
    if options.scalars == "stack":
        yield (
            {"scalars": "row_mean"},
            "The lanes have unequal rows, so a mean of their means is biased.",
            'Pass scalars="row_mean".',
        )
    else:
        other = "sum" if options.scalars == "row_mean" else "row_mean"
        yield {"scalars": other}, "The lanes' numbers are combined in the wrong way.", f'Pass scalars="{other}".'
    tensors = [leaf for leaf in arguments.of(Way.WHOLE) if leaf.rule is DEFAULT and getattr(leaf.value, "ndim", 0)]
    axes = range(min(3, max((leaf.value.ndim for leaf in tensors), default=0)))
    for dim in sorted(axes, key=lambda axis: axis != options.dim):
        if dim != options.dim:
            yield {"dim": dim, "out_dims": None}, f"The batch is on axis {dim}.", f"Pass dim={dim}."
        for out in (axis for axis in range(3) if axis != dim or options.out_dims is not None):
            cause = f"The batch is on axis {dim} of the input and axis {out} of the output."
            yield {"dim": dim, "out_dims": out}, cause, f"Pass dim={dim}, out_dims={out}."
    given = {
        path.keys[0]: trial.signature.rule(options.in_dims, path.text, i)
        for i, (path, _) in enumerate(arguments.opened)
    }
    given = {key: rule for key, rule in given.items() if rule is not DEFAULT}
    if lists := {
        path.keys[0]: "items" for path, value in arguments.opened if isinstance(getattr(value, "source", 0), list)
    }:
        yield {"in_dims": given | lists}, "A list has one entry a sample.", f"Pass {Path('').entry(given | lists)}."
    for leaf in tensors[:16]:
        for rule in (None, *(axis for axis in range(min(leaf.value.ndim, 3)) if axis != options.dim)):
            cause = "is no batch, but it is cut" if rule is None else f"has its batch on axis {rule}"
            in_dims = given | leaf.path.nested(rule)
            yield {"in_dims": in_dims}, f"{leaf.path} {cause}.", f"Pass {Path('').entry(in_dims)}."
    if options.pad_value is None:
        yield {"pad_value": 0}, "The lanes' outputs have unequal lengths.", "Pass pad_value=0."


def _detached(value: Any) -> Any:
    if isinstance(value, PackedSequence):
        return PackedSequence(value.data.detach().clone(), *value[1:])
    return sharded.plain(value.detach()).clone() if isinstance(value, Tensor) else value


def _on_cpu(tensor: Tensor) -> Tensor:
    return place(tensor.detach(), torch.device("cpu"), Route()).to_dense()


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def _largest(tensor: Tensor) -> float:
    return float(_wide(tensor).abs().nan_to_num(0, 0).max()) if tensor.numel() else 0.0
