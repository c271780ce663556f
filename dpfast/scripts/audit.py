"""`dpfast check`: the first steps of a script, on an overlay of its files, with each wrapper checked on its input."""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
import traceback
import warnings
from collections.abc import Collection
from typing import Any, NoReturn

from torch.optim.optimizer import register_optimizer_step_pre_hook

from .. import _torch
from ..errors import DpfastWarning
from ..follow import binary
from .auditor import Auditor
from .conclusion import conclude
from .overlay import Overlay
from .program import Program, UsageError
from .redirects import locate, redirect
from .rehearsal import pretend_several_gpus
from .roster import Roster
from .supervisor import UNCHECKED, Sandbox
from .watching import say, watch
from .writers import Writers

_FEWEST_STEPS, _MOST_STEPS = 3, 10  # the script gets more than the fewest only while a wrapper waits for its first call
_IDLE_CALLS = 32  # in a row, once training has begun: a long step, or a whole validation
_FIRST_CALL = "first call"


class _Stop(BaseException):
    """Ends a script that is checked in the caller's own process, also through its `except Exception`."""


def audit_here(program: Program, allowed: Collection[str]) -> int:
    """Without a supervisor: only Python's own writes are redirected, and the script is stopped by an exception."""
    statuses = []

    def leave(status: int) -> NoReturn:
        statuses.append(status)
        raise _Stop

    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as own, contextlib.suppress(_Stop):
        audit(program, allowed, own, Sandbox(Overlay(folder), leave))
    return statuses[0]


def audit(program: Program, allowed: Collection[str], undo: contextlib.ExitStack, sandbox: Sandbox) -> NoReturn:
    """`allowed` has the words of `--allow`."""
    pilot, process = _Pilot(sandbox, allowed, undo), os.getpid()
    pretend_several_gpus(undo)
    undo.enter_context(binary.no_building())
    undo.enter_context(warnings.catch_warnings())
    warnings.simplefilter("ignore", DpfastWarning)  # the verdicts say it
    ending, failed = "The script ran to its end.", False
    try:
        program.run(undo)
    except _Stop:
        raise
    except UsageError as error:
        say(f"dpfast check: {error}")
        sandbox.leave(UNCHECKED)
    except SystemExit as stop:
        if failed := stop.code not in (None, 0):
            ending = f"The script gave up, with {stop.code!r}."
    except BaseException as error:  # noqa: BLE001 - the verdicts so far are still worth showing
        pilot.roster.diagnose(error)
        say(traceback.format_exc().rstrip())
        ending, failed = "The script failed with the error above.", True
    if os.getpid() != process:  # a child that the script has forked
        say()
        os._exit(failed)
    pilot.finish(ending, was_stopped=False, failed=failed)


class _Pilot:
    """Follows the script, and stops it once there is no more to learn."""

    def __init__(self, sandbox: Sandbox, allowed: Collection[str], undo: contextlib.ExitStack) -> None:
        self._sandbox, self.roster = sandbox, Roster(undo)
        self._auditor = Auditor(self.roster, "batchnorm" in allowed, undo)
        self._notes: dict[str, None] = {}
        self._save_folders: set[str] = set()
        self._steps_told = 0
        redirect(sandbox.overlay, undo)
        Writers(sandbox.overlay, undo, lambda: bool(self._auditor.verdicts), self._withheld)
        watch(self._before_call, undo)
        undo.enter_context(register_optimizer_step_pre_hook(_torch.never_compiled(self._before_step)))

    def finish(self, ending: str, was_stopped: bool = True, failed: bool = False) -> NoReturn:
        self._auditor.close(was_stopped)
        status, lines = conclude(self._auditor, self.roster, [*self._notes, ending], was_stopped, failed)
        for folder in self._save_folders:  # the real run might resume from half a checkpoint
            self._sandbox.overlay.take_back(folder, since=_FIRST_CALL)
        say(*lines)
        self._sandbox.leave(status)

    def _has_met_all(self) -> bool:
        return bool(self._auditor.verdicts) and not any(entry.is_waiting for entry in self.roster.entries)

    def _before_call(self, *call: Any, **how: Any) -> None:
        self._sandbox.overlay.mark(_FIRST_CALL)
        self._auditor(*call, **how)
        if self.roster.steps and self._auditor.idle_calls >= _IDLE_CALLS and self._has_met_all():
            self.finish(f"The script was stopped after {_IDLE_CALLS} calls that brought nothing new.")

    def _before_step(self, *_: Any) -> None:
        self._auditor.step += 1
        if (steps := self.roster.steps) > self._steps_told:
            self._steps_told = steps
            say(f"dpfast: the script is at its optimizer step {steps}")
        if steps >= (_FEWEST_STEPS if self._has_met_all() else _MOST_STEPS):
            self.finish(f"The script was stopped at its optimizer step {steps}.")

    def _withheld(self, path: str) -> None:
        """A script that saves after many calls and no step has no optimizer of torch's, or does not train."""
        self._notes[f"The script did not write {path}."] = None
        self._save_folders.add(os.path.dirname(locate(path)))
        is_failing = sys.exc_info()[1] is not None  # the save may be in a `finally` block
        if not self.roster.steps and self._auditor.idle_calls >= _FEWEST_STEPS and not is_failing:
            self.finish("The script was stopped at that save.")
