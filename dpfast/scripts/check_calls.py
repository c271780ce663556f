"""Chooses the calls of a script that `check` compares with one device, and keeps their grades.

A comparison costs several calls, so only the first few of each kind get one.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from .. import _torch, tree
from ..checking.grading import LEGACY, STOCK, Grade, Result, Subject, by_own_code, count_rows, grade
from ..checking.outcome import OUTPUT, Tolerance, on_cpu, wide
from ..checking.trial import FEW, Invocation
from ..checking.verdict import options_of
from ..devices import CPU
from ..errors import free_frames
from ..integrations import losses
from ..integrations.labelled import LaneModel
from ..links import Route, place
from ..options import Options
from ..wrapper import FastDataParallel, TorchDataParallel
from . import stand_in
from .check_loss import RecordedTensor, ScriptLoss, Source
from .program import say
from .usage import Usage, WrappedModule, is_observed, subscribe, unobserved, users_module

_EARLY_CHECKS = 3  # of one kind of call, in the step in which it first comes
_DEVICE_TYPES = ("cuda", "cpu")
_LANES = 4  # that share a device, where the wrapper has no two
_UNWEIGHED = "how the script's loss combines the GPUs' numbers: their mean or their sum had to be one device's"


@dataclasses.dataclass(eq=False)
class Verdict:
    """The checks of one kind of call. The worst of them counts."""

    entry: WrappedModule
    method: str
    training: bool
    has_gradients: bool
    step: int  # in which it first came
    checks: list[CheckedCall] = dataclasses.field(default_factory=list)
    inputs: list[Any] = dataclasses.field(default_factory=list)  # digests of those that were checked
    is_owed: bool = True  # a call has gone by unchecked, and it may have been the first on real data
    preview: Result | None = None  # of eval mode on a training batch: eval may be hours away

    @property
    def name(self) -> str:
        return f"{self.entry.cls}.{self.method}"

    @property
    def call(self) -> str:
        mode = "eval mode" if not self.training else "training mode" + " with no gradients" * (not self.has_gradients)
        return f"{self.name}, in {mode}"

    @property
    def worst(self) -> CheckedCall:
        """A call whose numbers went into no loss, such as a dummy one, gives way to those whose numbers did."""
        has_met_loss = any(own.has_met_loss for own in self.checks)
        counted = [own for own in self.checks if not (has_met_loss and own.awaits_loss)]
        worst = max(reversed(counted), key=lambda own: own.result.grade)
        is_open = worst.result.grade < Grade.WRONG and counted[-1].result.grade is Grade.unchecked
        return counted[-1] if is_open else worst  # a dummy batch must not pass for the real one


class Checker:
    """Calls are of one kind if they agree in their method, their modes and the arguments that are given.

    The first of a kind may be on a dummy batch. So until the next optimizer step, each other input is checked too.
    """

    def __init__(self, usage: Usage, allows_batchnorm: bool, undo: contextlib.ExitStack) -> None:
        self.step, self.allows_batchnorm = 0, allows_batchnorm
        self.idle_calls = 0  # since the last one that was checked
        self._kinds: dict[Any, Verdict] = {}
        self._usage, self._thread = usage, threading.local()  # its `call` is under way, with its check or None
        subscribe(stand_in.on_output, self._follow, undo)

    @property
    def verdicts(self) -> list[Verdict]:
        return [verdict for verdict in self._kinds.values() if verdict.checks]

    def __call__(
        self, model: FastDataParallel[Any], method: str, changes: Any, args: Any, kwargs: Any, own_code: Any = None
    ) -> None:
        entry, modes = self._usage.of(model), (users_module(model).training, torch.is_grad_enabled())
        kind = entry, method, modes, len(args), frozenset(kwargs)
        verdict = self._kinds.setdefault(kind, Verdict(entry, method, *modes, self.step))
        self._thread.call = id(model), verdict, None
        if not self._is_due(verdict, digest := _digest((args, kwargs))):
            self.idle_calls += 1
            return
        finish = losses.join_losses if isinstance(model.module, LaneModel) and method == "forward" else None
        call = Invocation(
            method, args, kwargs, finish, has_gradients=modes[1], excused=() if all(modes) else self._excused(verdict)
        )
        checked = CheckedCall(model, call, changes, own_code, self.allows_batchnorm)
        rows = count_rows(model.module, checked.options, call)
        say(f"dpfast: checking {verdict.call}" + f", on {rows} row{'s' * (rows > 1)}" * (rows > 0))
        checked.run()
        verdict.checks.append(checked)
        verdict.inputs.append(digest)
        self.idle_calls, verdict.is_owed, self._thread.call = 0, False, (id(model), verdict, checked)
        if checked.result.grade is Grade.CRASHES and (own_code or checked.result.fix != {}):
            # The real call would raise too, and the script would not reach its other wrappers.
            model._options = dataclasses.replace(model._current_options(), balance="chunk")
            model.device_ids = model.device_ids[:1]

    def close(self, was_stopped: bool) -> None:
        """If the script is stopped before its own eval call, a training batch stands in."""
        for verdict in self.verdicts if was_stopped else ():
            beside = self._beside(verdict)
            # A fault in training would mostly be found again. BatchNorm's does not reach eval mode.
            if verdict is beside[-1] and all(own.training and own.worst.result.grade < Grade.WRONG for own in beside):
                say(f"dpfast: checking {verdict.name}, in eval mode")
                verdict.preview = verdict.checks[-1].in_eval_mode(self._excused(verdict))

    def _beside(self, verdict: Verdict) -> list[Verdict]:
        return [own for own in self.verdicts if (own.entry, own.method) == (verdict.entry, verdict.method)]

    def _excused(self, verdict: Verdict) -> set[str]:
        """With no `backward()` to show it, the script is taken to weigh these outputs as it does in training."""
        return {name for own in self._beside(verdict) for name in own.worst.excused}

    def _is_due(self, verdict: Verdict, digest: Any) -> bool:
        if verdict.checks and (worst := verdict.worst).result.grade >= Grade.WRONG and not worst.awaits_loss:
            return False
        if digest in verdict.inputs:  # its first call may have been a dummy one, with no loss
            return verdict.worst.awaits_loss and verdict.step == self.step and len(verdict.inputs) < _EARLY_CHECKS
        if verdict.step != self.step:
            return verdict.is_owed
        verdict.is_owed = True
        return len(verdict.inputs) < _EARLY_CHECKS

    def _follow(self, model: FastDataParallel[Any], output: Any) -> Any:
        """The numbers of other calls are followed too while a loss is awaited, since it may add them up."""
        key, verdict, checked = vars(self._thread).get("call", (None, None, None))
        if key != id(model) or not is_observed() or not verdict.checks or not verdict.has_gradients:
            return output
        if checked is None and not any(own.step == self.step and own.worst.awaits_loss for own in self.verdicts):
            return output
        names, sources = (checked or verdict.checks[-1]).numbers, {}
        on_backward = checked and functools.partial(_check_loss, checked, model)
        for path, leaf in tree.leaves(tree.opened(output, "The output"), OUTPUT) if names else ():
            if path.text in names and type(leaf) is torch.Tensor and leaf.numel() <= FEW:
                value = leaf.detach().clone().requires_grad_(leaf.requires_grad)
                sources[id(leaf)] = RecordedTensor.of(leaf, Source(checked, path.text, value, on_backward))
        if not any(own.requires_grad for own in sources.values()):
            return output
        if checked is not None:
            checked.await_loss()
        return tree.map_leaves(output, lambda leaf: sources.get(id(leaf), leaf), "The output")


def _check_loss(checked: CheckedCall, _model: object, loss: ScriptLoss) -> None:
    """The wrapper lives as long as its recorded numbers: `data_parallel` drops each after one call."""
    if checked.awaits_loss:
        checked.check_loss(loss)


def _digest(arguments: Any) -> Any:
    """Equal for a batch that is given again, and hardly ever otherwise."""
    parts: list[Any] = []

    def note(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            parts.append((leaf.shape, leaf.detach().sum().item()))
        else:
            parts.append(leaf if type(leaf) in (bool, int, float, str, type(None)) else object())
        return leaf

    try:
        tree.map_leaves(arguments, note, "The input")
    except Exception:  # noqa: BLE001 - an input that cannot be read counts as a new one
        return object()
    return parts


class CheckedCall:
    """One call, graded as it is made, and again once the script's loss has used its numbers.

    It does not keep the wrapper alive. `own_code` is the forward of a subclass that splits by itself.
    """

    def __init__(
        self,
        model: FastDataParallel[Any],
        call: Invocation,
        changes: Mapping[str, Any],
        own_code: Callable[..., Any] | None,
        allows_batchnorm: bool,
    ) -> None:
        self.call, self._model, self._own_code = call, weakref.ref(model), own_code
        self.options, self._allows_batchnorm = _options(model, call.method, changes), allows_batchnorm
        self._gpus = len(model.device_ids)
        self._autocasts = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)) for kind in _DEVICE_TYPES
        ]
        # With options, the question is whether they mend the script; without, whether it is sound as it stands.
        is_stock = stand_in.DataParallel in type(model).__mro__ and not stand_in.in_force[-1].of(users_module(model))
        self.owner = type(model).__name__ if own_code and self.has_several else STOCK * is_stock
        self.result = Result(Grade.unchecked, [])
        self.numbers: set[str] = set()  # the outputs that may have one entry for each GPU
        self.excused: set[str] = set()  # and those that the script weighs, rightly, by more than a mean or a sum
        self.awaits_loss = self.has_met_loss = False

    @property
    def has_several(self) -> bool:
        return len(set(self.options.devices)) == len(self.options.devices) and self.options.home != CPU

    def run(self) -> None:
        result = self.result = self._graded(self.call)
        self.numbers = {
            name
            for name, one in result.one.items()
            if one.numel() == 1 or one.shape != result.split.get(name, one).shape
        }

    def await_loss(self) -> None:
        self.awaits_loss = True
        self.result.gaps.append(_UNWEIGHED)

    def check_loss(self, loss: ScriptLoss) -> None:
        """The script has called `backward()` on something that it has made of this call's numbers."""
        result, lanes = self.result, len(self.options.devices)
        got = {source.name: on_cpu(source.value) for source in loss.sources}
        try:
            weights = loss(result.one, True)
            wanted = _parts(weights, result.one)
        except Exception:  # noqa: BLE001 - such as an index of the second GPU's entry
            return
        split = result.split or got
        if loss.unpacks and any(split.get(name, own).shape != own.shape for name, own in got.items()):
            return
        try:
            parts = _parts(loss(split, False), split)
        except Exception:  # noqa: BLE001 - the trial below says what it is
            if not self.has_several:  # the script may take another branch where there are several GPUs
                return
            parts = {}
        if not any(wanted.values()):
            return
        ratios = {name: parts[name] / wanted[name] for name in parts.keys() & wanted.keys() if wanted[name]}
        counts = {lanes, max(self._gpus, 1), *(got[name].numel() for name in wanted)}
        if loss.divides_by(counts):  # a count of GPUs is 1 on one device
            loss.factors = {name: lanes for name, ratio in ratios.items() if ratio > lanes**0.5}
            ratios = {name: ratio / loss.factors.get(name, 1) for name, ratio in ratios.items()}
        limit = max(Tolerance([]).of(result.one[name].dtype) for name in wanted)
        self.awaits_loss, self.has_met_loss = False, True
        uses_more = result.grade is Grade.WRONG or len(got) > len(wanted)
        if result.grade <= Grade.BATCHNORM and ratios and all(abs(ratio - 1) <= limit for ratio in ratios.values()):
            result.gaps.remove(_UNWEIGHED)  # the gradients of their mean, or of their sum, have been compared
        else:
            loss.scale = 1 / max(float(own.abs().max()) for own in weights.values())
            with self._gradients_on_host():
                result = self.result = self._graded(self.call._replace(loss=loss))
            if result.grade is Grade.WRONG:
                result.lines[1:1] = [
                    _cause(name, ratio, lanes) for name, ratio in ratios.items() if abs(ratio - 1) > limit
                ]
        if uses_more and Grade.ok <= result.grade <= Grade.BATCHNORM:
            self.excused = set(wanted)

    def in_eval_mode(self, excused: set[str]) -> Result | None:
        """The same arguments. It sets the flags alone, since a module's own `train` may do what cannot be undone."""
        if (model := self._model()) is None:
            return None
        training = [module for module in model.modules() if module.training]
        try:
            for module in training:
                module.training = False
            return self._graded(self.call._replace(has_gradients=False, excused=excused))
        finally:
            for module in training:
                module.training = True

    @_torch.never_compiled
    def _graded(self, call: Invocation) -> Result:
        if (model := self._model()) is None:
            return self.result
        way: Any = LEGACY if self.owner else {}
        if self.owner and self.has_several and call.method == "forward":
            way = by_own_code(model, self._own_code or TorchDataParallel.forward)
        subject = Subject(model.module, self.options, way, self.owner, self._allows_batchnorm)
        try:
            with contextlib.ExitStack() as stack:
                stack.callback(torch.cuda.empty_cache)  # blocks of other sizes would split the script's memory
                stack.enter_context(unobserved())
                for kind, dtype, is_enabled in self._autocasts:
                    if is_enabled or torch.is_autocast_enabled(kind):
                        stack.enter_context(torch.autocast(kind, dtype, is_enabled))
                return grade(subject, call)
        except Exception as error:  # noqa: BLE001 - the real call shows whether the script is at fault
            free_frames(error)
            reason = f"Could not be checked: {type(error).__name__}: {error}"
        gc.collect()  # the real call needs the memory that the failed one held
        return Result(Grade.unchecked, [reason])

    @contextlib.contextmanager
    def _gradients_on_host(self) -> Iterator[None]:
        """The script's gradients wait on the host."""
        model = self._model()
        weights = [] if model is None else [own for own in model.parameters() if own.grad is not None and own.is_cuda]
        parked = [place(own.grad, CPU, Route()) for own in weights]  # type: ignore[arg-type]
        try:
            for own in weights:
                own.grad = None
            yield
        finally:
            for own, gradient in zip(weights, parked, strict=True):
                own.grad = place(gradient, own.device, Route())


def _parts(weights: Mapping[str, Tensor], values: Mapping[str, Tensor]) -> dict[str, float]:
    """What each output adds to the loss, to first order."""
    return {name: float((wide(own) * wide(values[name])).real.sum()) for name, own in weights.items()}


def _cause(name: str, ratio: float, lanes: int) -> str:
    seen = f"In the script's loss, {name} weighs {ratio:.3g} times what it does on one device"
    if abs(ratio / lanes - 1) < 0.02:
        return f"{seen}: forward returns a mean for each GPU, and the script adds those up. Take their mean()."
    if abs(ratio * lanes - 1) < 0.02:
        return f"{seen}: forward returns a sum for each GPU, and the script takes their mean. Take their sum()."
    return (
        f"The script does not combine the GPUs' entries of {name} into one device's number. The usual cause is a mean "
        "of means over unequal numbers of rows or tokens: return their sum and their count, and divide afterwards."
    )


def _options(model: FastDataParallel[Any], method: str, changes: Mapping[str, Any]) -> Options:
    cleared = {} if method == "forward" else dict.fromkeys(("in_dims", "out_dims", "cost"))
    options = dataclasses.replace(options_of(model), **{**cleared, **changes})
    if len(options.devices) > 1:
        return options
    weight = next(itertools.chain(model.module.parameters(), model.module.buffers()), None)
    home = options.home if options.devices else CPU if weight is None else weight.device
    balance = options.balance if options.balance in ("chunk", "even") else "even"
    return dataclasses.replace(options, devices=(home,) * _LANES, output_device=home, balance=balance)
