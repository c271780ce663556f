"""Checks a subclass of `nn.DataParallel` that splits by its own code, which may well mend what a plain split breaks."""

from __future__ import annotations

import dataclasses
import math
import types
from collections.abc import Callable
from typing import Any

from torch import nn

from .. import _torch
from ..checking import Check
from ..checking.copies import ModuleCopy
from ..checking.trial import Call, Trial
from ..findings import Finding
from ..wrapper import FastDataParallel


class _OwnTrial(Trial):
    """The subclass's code takes the pipeline's place."""

    split: Callable[..., Any]

    def _forward(self, copy: ModuleCopy, pipeline: Any, call: Call) -> Any:
        return super()._forward(copy, pipeline and types.SimpleNamespace(run=self.split), call)


def check_own_code(model: FastDataParallel[Any], code: Callable[..., Any], call: Call, plain: Check) -> Check:
    """`code` is the forward that does the split, and `plain` the verdict on a plain one. It needs several GPUs."""

    def split(module: nn.Module, _method: str, _changes: Any, args: Any, kwargs: Any) -> Any:
        twin = object.__new__(type(model))
        vars(twin).update(vars(model) | {_torch.CHILDREN: vars(model)[_torch.CHILDREN] | {"module": module}})
        return code(twin, *args, **kwargs)

    options = dataclasses.replace(model._current_options(), graphs=False)
    trial = _OwnTrial(model.module, options.home, options, call)
    trial.split = split
    outcome = trial.run({})
    size = max((difference.size for difference in trial.differences(outcome)), default=0.0)
    if not (faults := trial.faults(outcome)):
        return Check(True, size, [])
    if not plain.ok or trial.draws:  # its threads draw random numbers that a trial cannot hold constant
        return plain
    name = type(model).__name__
    if faults[0].kind == "output" and math.isinf(faults[0].size):
        raise ValueError(f"{name} returns its results in another form than the module does. {faults[0].words}")
    return Check(
        False, size, [Finding(str(faults[0].words), f"With nn.DataParallel in place of {name}, run is right.")]
    )
