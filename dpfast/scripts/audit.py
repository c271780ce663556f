"""`python -m dpfast check`: the script up to its first optimizer step, with each wrapper checked on its real input."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import shlex
import sys
import tempfile
import textwrap
import traceback
import warnings
import weakref
from typing import Any, NoReturn

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..checking import Check, check_call
from ..errors import DpfastWarning
from ..integrations import losses
from ..integrations.labelled import LaneModel
from ..wrapper import FastDataParallel
from . import stand_in
from .overlay import Overlay
from .program import NoProgramError, Program
from .redirects import redirect
from .rehearsal import pretend_several_gpus
from .settings import class_name
from .supervisor import UNCHECKED, Sandbox
from .watching import say, unused_options, users_module, watch
from .writers import Writers

SOUND, DIFFERS = 0, 1
_LANES, _ROWS = 4, 16


@dataclasses.dataclass(frozen=True)
class _Verdict:
    """Of one kind of call: `check` is the result, or the reason that there is none."""

    cls: str
    call: str
    check: Check | str


class _Auditor:
    """Checks the first call of each kind: by method, mode, and the arguments that are given."""

    def __init__(self) -> None:
        self.verdicts: list[_Verdict] = []
        self._seen: weakref.WeakKeyDictionary[nn.Module, set[Any]] = weakref.WeakKeyDictionary()

    def __call__(self, model: FastDataParallel[Any], method: str, changes: Any, args: Any, kwargs: Any) -> None:
        module = users_module(model)
        kinds, kind = self._seen.setdefault(module, set()), (method, module.training, len(args), frozenset(kwargs))
        if kind in kinds:
            return
        kinds.add(kind)
        # With options, the question is whether they mend the script; without, whether it is sound as it stands.
        stock = isinstance(model, stand_in.DataParallel) and not stand_in.in_force[-1].of(module)
        finish = losses.settled if isinstance(model.module, LaneModel) and method == "forward" else None
        check: Check | str
        try:
            how = {"method": method, "changes": changes, "stock": stock, "finish": finish}
            check = check_call(model, args, kwargs, rows=_ROWS, lanes=_LANES, **how)
        except Exception as error:  # noqa: BLE001 - the real call, which comes next, shows whether the script is at fault
            check = f"Could not be checked: {type(error).__name__}: {error}"
        mode = "training" if module.training else "eval"
        self.verdicts.append(_Verdict(class_name(module), f"{method}, in {mode} mode", check))
        if isinstance(check, Check) and not check.ok and len(model.device_ids) > 1:
            # The split might raise, and the script would not reach its other wrappers.
            model._options = dataclasses.replace(model._current_options(), balance="chunk")
            model.device_ids = model.device_ids[:1]


class _Stop(BaseException):
    """Ends a script that is checked in the caller's own process, also through its `except Exception`."""


def audit_here(program: Program) -> int:
    """Without a supervisor: only Python's own writes are redirected, and the script is stopped by an exception."""
    statuses = []

    def leave(status: int) -> NoReturn:
        statuses.append(status)
        raise _Stop

    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as own, contextlib.suppress(_Stop):
        audit(program, own, Sandbox(Overlay(folder), leave))
    return statuses[0]


def audit(program: Program, undo: contextlib.ExitStack, sandbox: Sandbox) -> NoReturn:
    auditor, process = _Auditor(), os.getpid()
    notes: dict[str, None] = {}

    def finish(ending: str, failed: bool = False) -> NoReturn:
        verdicts = auditor.verdicts
        status, conclusion = _conclusion(verdicts, failed)
        unused = unused_options({verdict.cls for verdict in verdicts})
        say("", *map(_text, verdicts), *notes, *unused, ending, conclusion)
        sandbox.leave(status)

    def withheld(path: str) -> None:
        notes[f"The script did not write {path}."] = None
        if auditor.verdicts and sys.exc_info()[1] is None:  # a save in `finally` may be on the way out of a failure
            finish("The script was stopped at its first torch.save.")

    def before_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        closure = kwargs.get("closure", args[-1] if len(args) > 1 else None)
        if callable(closure):  # Lightning and L-BFGS call the model in there
            with torch.enable_grad():
                closure()
        finish("The script was stopped at its first optimizer step, before any weight had changed.")

    redirect(sandbox.overlay, undo)
    Writers(sandbox.overlay, undo, lambda: bool(auditor.verdicts), withheld)
    pretend_several_gpus(undo)
    watch(auditor, undo)
    undo.enter_context(register_optimizer_step_pre_hook(before_step))
    undo.enter_context(warnings.catch_warnings())
    warnings.simplefilter("ignore", DpfastWarning)  # the verdicts say it
    ending, failed = "The script ran to its end.", False
    try:
        program.run(undo)
    except _Stop:
        raise
    except NoProgramError as error:
        say(f"dpfast check: {error}")
        sandbox.leave(UNCHECKED)
    except SystemExit as stop:
        if failed := stop.code not in (None, 0):
            ending = f"The script gave up, with {stop.code!r}."
    except BaseException:  # noqa: BLE001 - the verdicts so far are still worth showing
        say(traceback.format_exc().rstrip())
        ending, failed = "The script failed with the error above.", True
    if os.getpid() != process:  # a child that the script has forked
        say()
        os._exit(failed)
    finish(ending, failed)


def _text(verdict: _Verdict) -> str:
    check = verdict.check
    word = "unchecked" if isinstance(check, str) else "ok" if check.ok else "WRONG"
    return f"{word}: {verdict.cls}.{verdict.call}\n{textwrap.indent(str(check), '  ')}"


def _conclusion(verdicts: list[_Verdict], failed: bool) -> tuple[int, str]:
    wrong = [(v.cls, v.check) for v in verdicts if isinstance(v.check, Check) and not v.check.ok]
    if wrong:
        several = len({verdict.cls for verdict in verdicts}) > 1
        mends = {(f"{cls}." if several else "") + k: v for cls, check in wrong for k, v in check.options.items()}
        flags = " ".join(f"--option {shlex.quote(f'{name}={_literal(value)}')}" for name, value in mends.items())
        advice = f" Check it again, and then run it, with: {flags}" if flags else ""
        return UNCHECKED if failed else DIFFERS, f"A split changes this script's results.{advice}"
    if not verdicts:
        return UNCHECKED, "Nothing was checked: no nn.DataParallel was called. The script may need a flag to use one."
    if failed or any(isinstance(verdict.check, str) for verdict in verdicts):
        return UNCHECKED, "The check is incomplete."
    return SOUND, "A split does not change this script's results."


def _literal(value: Any) -> str:
    return repr(value).replace("'", '"')
