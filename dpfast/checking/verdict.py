"""Compares, and explains a difference by the first remedy that removes it."""

from __future__ import annotations

import dataclasses
from typing import Any

from torch import nn

from .. import _torch
from ..findings import Finding
from ..wrapper import FastDataParallel
from .remedies import remedies
from .trial import Trial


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
    trial = Trial(model.module, dataclasses.replace(options, graphs=False), args, kwargs)
    notes = list(trial.calm())
    difference, seen = trial.compare()
    if seen is None:
        return Check(True, difference, notes)
    for changes, cause, fix in remedies(trial):
        if trial.compare(**changes)[1] is None and trial.was_split:
            return Check(False, difference, [Finding(f"{seen} {cause}", fix), *notes])
    fix = "The module mixes rows, as attention or a mean over the batch does. Move that step out of the wrapper."
    if trial.is_random:
        fix = "It draws random numbers even in eval mode, and those differ between lanes. Check it without them."
    elif trial.has_batchnorm and not options.sync_batchnorm:
        fix = f"BatchNorm is one cause: pass sync_batchnorm=True and check again. Else: {fix}"
    return Check(False, difference, [Finding(seen, fix), *notes])
