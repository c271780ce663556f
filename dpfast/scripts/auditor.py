"""Chooses the calls of a script that `check` compares with one device, and keeps the verdicts."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from .. import tree
from ..checking import Check, check_call
from ..checking.samples import first_rows
from ..checking.trial import Call
from ..inputs import signature_of
from ..integrations import losses
from ..integrations.labelled import LaneModel
from ..wrapper import FastDataParallel
from . import stand_in
from .roster import Entry, Roster
from .subclasses import check_own_code
from .watching import say, users_module

ROWS = 16
_LANES = 4
_EARLY_CHECKS = 3  # of one kind of call, in the step in which it first comes


@dataclasses.dataclass(eq=False)
class Verdict:
    """Of one kind of call: `check` is the result, or the reason that there is none."""

    entry: Entry
    method: str
    training: bool
    step: int  # in which it first came
    check: Check | str = ""
    inputs: list[Any] = dataclasses.field(default_factory=list)  # digests of those that were checked
    is_owed: bool = True  # a call has gone by unchecked, and it may have been the first on real data

    @property
    def call(self) -> str:
        return f"{self.entry.cls}.{self.method}, in {'training' if self.training else 'eval'} mode"

    @property
    def is_wrong(self) -> bool:
        return isinstance(self.check, Check) and not self.check.ok


class Auditor:
    """Calls are of one kind if they agree in their method, their mode and the arguments that are given.

    The first of a kind may be on a dummy batch. So until the next optimizer step, each other input is checked too.
    """

    def __init__(self, roster: Roster) -> None:
        self.step = 0
        self.idle_calls = 0  # since the last one that was checked
        self.shares_a_device = False
        self.previews: dict[tuple[Entry, str], Verdict] = {}  # of eval mode on a training batch: eval may be hours away
        self._kinds: dict[Any, Verdict] = {}
        self._roster, self._checking = roster, threading.local()

    @property
    def verdicts(self) -> list[Verdict]:
        return [verdict for verdict in self._kinds.values() if verdict.inputs]

    def __call__(
        self, model: FastDataParallel[Any], method: str, changes: Any, args: Any, kwargs: Any, own_code: Any = None
    ) -> None:
        if vars(self._checking):  # a wrapper inside the one that is being checked
            return
        entry, training = self._roster.of(model), users_module(model).training
        kind = entry, method, training, len(args), frozenset(kwargs)
        verdict = self._kinds.setdefault(kind, Verdict(entry, method, training, self.step))
        if not self._is_due(verdict, digest := _digest((args, kwargs))):
            self.idle_calls += 1
            return
        say(f"dpfast: checking {verdict.call}")
        finish = losses.settled if isinstance(model.module, LaneModel) and method == "forward" else None
        call = Call(method, args, kwargs, finish)
        verdict.check = self._check(model, call, changes, own_code)
        verdict.inputs.append(digest)
        self.idle_calls, verdict.is_owed = 0, False
        if not training:
            self.previews.pop((entry, method), None)
        elif self._needs_preview(verdict):
            preview = self.previews.setdefault((entry, method), Verdict(entry, method, False, self.step))
            if not preview.is_wrong:
                with _in_eval_mode(model):
                    preview.check = self._check(model, call, changes, own_code)
        if verdict.is_wrong and len(model.device_ids) > 1:
            # The split might raise, and the script would not reach its other wrappers.
            model._options = dataclasses.replace(model._current_options(), balance="chunk")
            model.device_ids = model.device_ids[:1]

    def _is_due(self, verdict: Verdict, digest: Any) -> bool:
        if verdict.is_wrong or digest in verdict.inputs:
            return False
        if verdict.step != self.step:
            return verdict.is_owed
        verdict.is_owed = True
        return len(verdict.inputs) < _EARLY_CHECKS

    def _needs_preview(self, verdict: Verdict) -> bool:
        """A fault in training would mostly be found again, at the same cost. BatchNorm's does not reach eval mode."""
        if isinstance(check := verdict.check, Check) and not check.ok and "sync_batchnorm" not in check.options:
            return False
        return all(own.training for own in self.verdicts if (own.entry, own.method) == (verdict.entry, verdict.method))

    def _check(
        self, model: FastDataParallel[Any], call: Call, changes: Any, own_code: Callable[..., Any] | None
    ) -> Check | str:
        # With options, the question is whether they mend the script; without, whether it is sound as it stands.
        stock = stand_in.DataParallel in type(model).__mro__ and not stand_in.in_force[-1].of(users_module(model))
        how = {"method": call.method, "changes": changes, "stock": stock, "finish": call.finish}
        self._checking.now = True
        try:
            has_several = len(set(model._current_options().devices)) > 1
            self.shares_a_device |= not has_several and torch.cuda.device_count() < 2
            rows: int | None = ROWS
            if "_batch_rows" in call.kwargs:
                call, rows = _first_labelled_rows(model, call), None
            check = check_call(model, call.args, call.kwargs, rows=rows, lanes=_LANES, **how)
            if own_code is None:
                return check
            check = dataclasses.replace(check, options={})  # they do not reach that code
            return check_own_code(model, own_code, call, check) if has_several else check
        except Exception as error:  # noqa: BLE001 - the real call, which comes next, shows whether the script is at fault
            return f"Could not be checked: {type(error).__name__}: {error}"
        finally:
            del self._checking.now


def _first_labelled_rows(model: FastDataParallel[Any], call: Call) -> Call:
    """A trainer tells the lanes the size of the batch, which must shrink with it."""
    options = model._current_options()
    call = first_rows(call, signature_of(model.module, call.method), options, ROWS) or call
    labels = call.kwargs["labels"]
    return call._replace(kwargs={**call.kwargs, "_batch_rows": labels.shape[options.dim if labels.ndim > 1 else 0]})


def _digest(arguments: Any) -> Any:
    """Equal for a batch that is given again, and hardly ever otherwise."""
    parts = []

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


@contextlib.contextmanager
def _in_eval_mode(model: nn.Module) -> Iterator[None]:
    """By the flags alone, since a module's own `train` may do what cannot be undone, such as merging weights."""
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True
