"""Compares the wrapper with the bare module, and says what differs."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn

from .. import _torch
from ..devices import CPU
from ..findings import Finding
from ..inputs import signature_of, with_rnn_axes
from ..options import Options
from ..wrapper import FastDataParallel
from .causes import explain
from .outcome import Outcome
from .precision import finer_trials
from .samples import first_rows
from .stock import lost_writes, stock_faults
from .trial import Call, Trial

_CALMED = Finding(
    "Dropout was turned off for this check, and other random draws were held constant.",
    "In training each lane draws its own numbers, which is fine.",
)
_EVALUATED = Finding(
    "This check ran in eval mode, since the module draws random numbers that could not be held constant.",
    "So what it does in training only was not compared.",
)


@dataclasses.dataclass(frozen=True, repr=False)
class Check:
    """The verdict. If it is not `ok`, the first of its `findings` says why."""

    ok: bool
    difference: float  # the largest, as a share of that tensor's largest value, or for state, of its update
    findings: list[Finding]
    options: dict[str, Any] = dataclasses.field(default_factory=dict)  # those that close the gap, as keywords

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"options": {}} | state)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        verdict = "Outputs, gradients and state equal" if self.ok else "The results differ from"
        lines = [f"{verdict} one device's (largest relative difference {self.difference:.2g})."]
        return "\n".join([*lines, *(f"- {finding}" for finding in self.findings)])


def check(model: nn.Module, /, *args: Any, **kwargs: Any) -> Check:
    """Run the bare module and the wrapper on these arguments, and compare their outputs, gradients and state.

    Both run on copies, so weights, buffers, gradients, inputs and random state stay as they were.
    """
    return check_call(model, args, kwargs)


@_torch.never_compiled
def check_call(
    model: nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    *,
    method: str = "forward",
    rows: int | None = None,
    lanes: int | None = None,
    stock: bool = False,
    changes: Mapping[str, Any] | None = None,
    finish: Callable[[Any], Any] | None = None,
) -> Check:
    """`check`, for a tool that meets a wrapper in someone's script.

    Args:
        rows: Use only the batch's first rows, where it is clear which those are.
        lanes: If the wrapper has fewer than two devices, use this many lanes on the device of its module.
        stock: Also fail if `nn.DataParallel` would cut these arguments wrongly, where dpfast does not.
        changes: The options that the wrapper's `method` has replaced.
        finish: Applied to the wrapper's output, where its caller would do so before using it.
    """
    if not isinstance(model, FastDataParallel):
        raise TypeError(f"model must be a FastDataParallel, not a {type(model).__name__}. Wrap it first.")
    module, options, call = (
        model.module,
        _options(model, method, changes or {}, lanes),
        Call(method, args, kwargs, finish),
    )
    if len(options.devices) < 2:
        return Check(True, 0.0, model.report().findings)
    trial = _trial(module, options, call, rows)
    outcome = trial.run({})
    notes = [_CALMED] if trial.draws else []
    if trial.draws and trial.faults(outcome) and not trial.is_repeatable:
        calm = Trial(module, options.home, options, trial.call, evaluate=True)
        if calm.is_repeatable:
            trial, outcome, notes = calm, calm.run({}), [_EVALUATED]
    wrong = list(dict.fromkeys(stock_faults(module, options, call))) if stock else []
    with contextlib.ExitStack() as stack:
        if trial.faults(outcome):
            trial, outcome = _with_less_rounding(trial, outcome, stack)
        difference = max((own.size for own in trial.differences(outcome)), default=0.0)
        if trial.faults(outcome):
            finding, mends = explain(trial, outcome)
            faults = [finding]
        else:
            faults, mends, notes = [], {}, notes + outcome.warnings
        if stock and not faults and not wrong:
            wrong = lost_writes(trial)
    return Check(not faults and not wrong, math.inf if wrong else difference, faults + wrong + notes, mends)


def _with_less_rounding(trial: Trial, outcome: Outcome, stack: contextlib.ExitStack) -> tuple[Trial, Outcome]:
    """The most precise trial that can run, which lasts as long as `stack`, and the wrapper's outcome in it."""
    may_be_rounding = all(math.isfinite(fault.size) for fault in trial.faults(outcome))
    for making in finer_trials(trial):
        # Forward may fail in any way on a dtype that it was not written for.
        with contextlib.suppress(Exception), contextlib.ExitStack() as attempt:
            finer = attempt.enter_context(making)
            again = finer.run({})
            if (again.error is None) == (outcome.error is None) and (may_be_rounding or finer.faults(again)):
                stack.push(attempt.pop_all())
                return finer, again
    return trial, outcome


def _options(model: FastDataParallel[Any], method: str, changes: Mapping[str, Any], lanes: int | None) -> Options:
    cleared = {} if method == "forward" else dict.fromkeys(("in_dims", "out_dims", "cost"))
    options = dataclasses.replace(model._current_options(), **{**cleared, **changes, "graphs": False})
    if len(options.devices) < 2 and lanes:
        weight = next(itertools.chain(model.module.parameters(), model.module.buffers()), None)
        home = options.home if options.devices else CPU if weight is None else weight.device
        balance = options.balance if options.balance in ("chunk", "even") else "even"
        return dataclasses.replace(options, devices=(home,) * lanes, output_device=home, balance=balance)
    if options.balance in ("memory", "speed"):
        return dataclasses.replace(options, balance=tuple(model.report().weights) or "even")
    return options


def _trial(module: nn.Module, options: Options, call: Call, rows: int | None) -> Trial:
    if rows is not None:
        axes = with_rnn_axes(options, module, call.method, call.args[0] if call.args else call.kwargs.get("input"))
        if shorter := first_rows(call, signature_of(module, call.method), axes, rows):
            with contextlib.suppress(RuntimeError, ValueError, IndexError, AssertionError):  # it may need them all
                return Trial(module, options.home, options, shorter)
    return Trial(module, options.home, options, call)
