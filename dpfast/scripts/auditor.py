"""Chooses the calls of a script that `check` compares with one device, and keeps the verdicts."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
from typing import Any

import torch

from .. import tree
from ..checking.grading import Grade, Result, rows_of
from ..checking.outcome import OUTPUT
from ..checking.trial import FEW, Invocation
from ..integrations import losses
from ..integrations.labelled import LaneModel
from ..wrapper import FastDataParallel
from . import stand_in
from .inspection import Inspection
from .losses import Followed, Loss, Source
from .roster import Entry, Roster
from .watching import is_observed, say, users_module

_EARLY_CHECKS = 3  # of one kind of call, in the step in which it first comes


@dataclasses.dataclass(eq=False)
class Verdict:
    """Of one kind of call."""

    entry: Entry
    method: str
    training: bool
    has_gradients: bool
    step: int  # in which it first came
    inspections: list[Inspection] = dataclasses.field(default_factory=list)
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
    def worst(self) -> Inspection:
        """A call whose numbers went into no loss, such as a dummy one, gives way to those whose numbers did."""
        has_met_loss = any(own.has_met_loss for own in self.inspections)
        counted = [own for own in self.inspections if not (has_met_loss and own.awaits_loss)]
        worst = max(reversed(counted), key=lambda own: own.result.grade)
        is_open = worst.result.grade < Grade.WRONG and counted[-1].result.grade is Grade.unchecked
        return counted[-1] if is_open else worst  # a dummy batch must not pass for the real one


class Auditor:
    """Calls are of one kind if they agree in their method, their modes and the arguments that are given.

    The first of a kind may be on a dummy batch. So until the next optimizer step, each other input is checked too.
    """

    def __init__(self, roster: Roster, allows_batchnorm: bool, undo: contextlib.ExitStack) -> None:
        self.step, self.allows_batchnorm = 0, allows_batchnorm
        self.idle_calls = 0  # since the last one that was checked
        self._kinds: dict[Any, Verdict] = {}
        self._roster, self._thread = roster, threading.local()  # its `call` is under way, with its inspection or None
        stand_in.on_output.append(self._follow)
        undo.callback(stand_in.on_output.remove, self._follow)

    @property
    def verdicts(self) -> list[Verdict]:
        return [verdict for verdict in self._kinds.values() if verdict.inspections]

    def __call__(
        self, model: FastDataParallel[Any], method: str, changes: Any, args: Any, kwargs: Any, own_code: Any = None
    ) -> None:
        entry, modes = self._roster.of(model), (users_module(model).training, torch.is_grad_enabled())
        kind = entry, method, modes, len(args), frozenset(kwargs)
        verdict = self._kinds.setdefault(kind, Verdict(entry, method, *modes, self.step))
        self._thread.call = id(model), verdict, None
        if not self._is_due(verdict, digest := _digest((args, kwargs))):
            self.idle_calls += 1
            return
        finish = losses.settled if isinstance(model.module, LaneModel) and method == "forward" else None
        call = Invocation(
            method, args, kwargs, finish, has_gradients=modes[1], excused=() if all(modes) else self._excused(verdict)
        )
        inspection = Inspection(model, call, changes, own_code, self.allows_batchnorm)
        rows = rows_of(model.module, inspection.options, call)
        say(f"dpfast: checking {verdict.call}" + f", on {rows} row{'s' * (rows > 1)}" * (rows > 0))
        inspection.run()
        verdict.inspections.append(inspection)
        verdict.inputs.append(digest)
        self.idle_calls, verdict.is_owed, self._thread.call = 0, False, (id(model), verdict, inspection)
        if inspection.result.grade is Grade.CRASHES and (own_code or inspection.result.mend != {}):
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
                verdict.preview = verdict.inspections[-1].in_eval_mode(self._excused(verdict))

    def _beside(self, verdict: Verdict) -> list[Verdict]:
        return [own for own in self.verdicts if (own.entry, own.method) == (verdict.entry, verdict.method)]

    def _excused(self, verdict: Verdict) -> set[str]:
        """With no `backward()` to show it, the script is taken to weigh these outputs as it does in training."""
        return {name for own in self._beside(verdict) for name in own.worst.excused}

    def _is_due(self, verdict: Verdict, digest: Any) -> bool:
        if verdict.inspections and (worst := verdict.worst).result.grade >= Grade.WRONG and not worst.awaits_loss:
            return False
        if digest in verdict.inputs:  # its first call may have been a dummy one, with no loss
            return verdict.worst.awaits_loss and verdict.step == self.step and len(verdict.inputs) < _EARLY_CHECKS
        if verdict.step != self.step:
            return verdict.is_owed
        verdict.is_owed = True
        return len(verdict.inputs) < _EARLY_CHECKS

    def _follow(self, model: FastDataParallel[Any], output: Any) -> Any:
        """The numbers of other calls are followed too while a loss is awaited, since it may add them up."""
        key, verdict, inspection = vars(self._thread).get("call", (None, None, None))
        if key != id(model) or not is_observed() or not verdict.inspections or not verdict.has_gradients:
            return output
        if inspection is None and not any(own.step == self.step and own.worst.awaits_loss for own in self.verdicts):
            return output
        names, sources = (inspection or verdict.inspections[-1]).numbers, {}
        on_backward = inspection and functools.partial(_weigh, inspection, model)
        for path, leaf in tree.leaves(tree.opened(output, "The output"), OUTPUT) if names else ():
            if path.text in names and type(leaf) is torch.Tensor and leaf.numel() <= FEW:
                value = leaf.detach().clone().requires_grad_(leaf.requires_grad)
                sources[id(leaf)] = Followed.of(leaf, Source(inspection, path.text, value, on_backward))
        if not any(own.requires_grad for own in sources.values()):
            return output
        if inspection is not None:
            inspection.await_loss()
        return tree.map_leaves(output, lambda leaf: sources.get(id(leaf), leaf), "The output")


def _weigh(inspection: Inspection, _model: object, loss: Loss) -> None:
    """The wrapper lives as long as its followed numbers: `data_parallel` drops each after one call."""
    if inspection.awaits_loss:
        inspection.weigh(loss)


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
