"""`dpfast.check`: compares the wrapper with the bare module, and says what differs."""

from __future__ import annotations

import dataclasses
from typing import Any

from torch import nn

from .. import _torch
from ..findings import Finding
from ..options import Options
from ..wrapper import FastDataParallel
from .comparison import Comparison, compare, find_fix
from .trial import Invocation, Setup, Trial

_CALMED = Finding(
    "Dropout was turned off for this check, and other random draws were held constant.",
    "In training each lane draws its own numbers, which is fine.",
)
_EVALUATED = Finding(
    "This check ran in eval mode, since the module draws random numbers that could not be held constant.",
    "So what it does in training only was not compared.",
)
UNREPEATABLE = Finding(
    "Two runs on one device differ too, so the cause is not known.",
    "The module draws random numbers that check cannot hold constant, or keeps state outside itself. "
    "Check it without those.",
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


@_torch.never_compiled
def check(model: nn.Module, /, *args: Any, **kwargs: Any) -> Check:
    """Run the bare module and the wrapper on these arguments, and compare their outputs, gradients and state.

    Both run on copies, so weights, buffers, gradients, inputs and random state stay as they were.
    """
    if not isinstance(model, FastDataParallel):
        raise TypeError(f"model must be a FastDataParallel, not a {type(model).__name__}. Wrap it first.")
    if len((options := options_of(model)).devices) < 2:
        return Check(True, 0.0, model.report().findings)
    found = compare(Trial(model.module, options, Invocation("forward", args, kwargs), Setup()), {})
    if not found.faults:
        return Check(True, found.size, notes_on(found) + found.outcome.warnings)
    seen = found.faults[0].words
    if not found.is_repeatable:
        return Check(False, found.size, [Finding(f"{seen} {UNREPEATABLE.seen}", UNREPEATABLE.fix)])
    if (fix := find_fix(found.trial, {})) is None:
        return Check(False, found.size, [Finding(str(seen), "No option closes the gap."), *notes_on(found)])
    causes = [f"Replicas differ because {reason}." for reason in fix.outcome.ran_once if "whole_batch" not in reason]
    causes += ["BatchNorm takes its statistics from each lane's rows."] * ("sync_batchnorm" in fix.options)
    keywords = ", ".join(f"{name}={value!r}".replace("'", '"') for name, value in fix.options.items())
    finding = Finding(" ".join([str(seen), *causes]), f"Pass {keywords}.")
    return Check(False, found.size, [finding, *notes_on(found)], fix.options)


def options_of(model: FastDataParallel[Any]) -> Options:
    """With the cut that its last call had, and no graphs."""
    options = dataclasses.replace(model._current_options(), graphs=False)
    if options.balance in ("memory", "speed"):
        return dataclasses.replace(options, balance=tuple(model.report().weights) or "even")
    return options


def notes_on(found: Comparison) -> list[Finding]:
    return [_EVALUATED] if found.trial.setup.evaluates else [_CALMED] * found.trial.draws
