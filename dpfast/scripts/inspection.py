"""One call of a script under `check`: graded as it is made, and again once the script's loss has used its numbers."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from ..checking.grading import STOCK, Grade, Result, Subject, grade
from ..checking.outcome import Tolerance, on_cpu, wide
from ..checking.stock import LEGACY, by_own_code
from ..checking.trial import Invocation
from ..checking.verdict import options_of
from ..devices import CPU
from ..errors import free_frames
from ..links import Route, place
from ..options import Options
from ..wrapper import FastDataParallel, TorchDataParallel
from . import stand_in
from .losses import Loss
from .watching import unobserved, users_module

_KINDS = ("cuda", "cpu")
_LANES = 4  # that share a device, where the wrapper has no two
_UNWEIGHED = "how the script's loss combines the GPUs' numbers: their mean or their sum had to be one device's"


class Inspection:
    """It does not keep the wrapper alive. `own_code` is the forward of a subclass that splits by itself."""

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
        self._autocasts = [(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)) for kind in _KINDS]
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

    def weigh(self, loss: Loss) -> None:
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
        if loss.divides_by(
            {lanes, max(self._gpus, 1), *(got[name].numel() for name in wanted)}
        ):  # that count is 1 on one device
            loss.factors = {name: lanes for name, ratio in ratios.items() if ratio > lanes**0.5}
            ratios = {name: ratio / loss.factors.get(name, 1) for name, ratio in ratios.items()}
        limit = max(Tolerance([]).of(result.one[name].dtype) for name in wanted)
        self.awaits_loss, self.has_met_loss = False, True
        uses_more = result.grade is Grade.WRONG or len(got) > len(wanted)
        if result.grade <= Grade.BATCHNORM and ratios and all(abs(ratio - 1) <= limit for ratio in ratios.values()):
            result.gaps.remove(_UNWEIGHED)  # the gradients of their mean, or of their sum, have been compared
        else:
            loss.scale = 1 / max(float(own.abs().max()) for own in weights.values())
            with self._room():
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
    def _room(self) -> Iterator[None]:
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
