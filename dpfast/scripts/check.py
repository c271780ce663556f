"""`dpfast check`: does splitting the batch change a script's results?

The script runs its first steps in a sandbox, and each wrapper is compared with one device on its real input. The script
is stopped once there is no more to learn. The verdicts are printed with what they do not cover, and set the exit code.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import os
import sys
import tempfile
import textwrap
import traceback
import warnings
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .. import _torch
from ..checking.grading import Grade, Result
from ..errors import DpfastWarning
from ..follow import binary
from ..thresholds import MIB
from .check_calls import Checker, Verdict
from .options import format_options
from .program import Program, UsageError, say
from .rebinding import replace
from .sandbox.overlay import Overlay, locate
from .sandbox.redirects import redirect
from .sandbox.supervisor import UNCHECKED, Sandbox
from .sandbox.writers import Writers
from .usage import Usage, observe_calls, unused_options

_SOUND, _DIFFERS = 0, 1  # exit codes, beside UNCHECKED
_LIBRARIES = ("site-packages", "dist-packages")
_FEWEST_STEPS, _MOST_STEPS = 3, 10  # the script gets more than the fewest only while a wrapper waits for its first call
_IDLE_CALLS = 32  # in a row, once training has begun: a long step, or a whole validation
_FIRST_CALL = "first call"


class _Stop(BaseException):
    """Ends a script that is checked in the caller's own process, also through its `except Exception`."""


def check_here(program: Program, allowed: Collection[str]) -> int:
    """Without a supervisor: only Python's own writes are redirected, and the script is stopped by an exception."""
    statuses = []

    def leave(status: int) -> NoReturn:
        statuses.append(status)
        raise _Stop

    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as own, contextlib.suppress(_Stop):
        check(program, allowed, own, Sandbox(Overlay(folder), leave))
    return statuses[0]


def check(program: Program, allowed: Collection[str], undo: contextlib.ExitStack, sandbox: Sandbox) -> NoReturn:
    """`allowed` has the words of `--allow`."""
    monitor, process = _Monitor(sandbox, allowed, undo), os.getpid()
    _pretend_several_gpus(undo)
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
            ending = f"The script gave up, with {'exit code ' * isinstance(stop.code, int)}{stop.code!r}."
    except BaseException as error:  # noqa: BLE001 - the verdicts so far are still worth showing
        monitor.usage.diagnose(error)
        say(traceback.format_exc().rstrip())
        ending, failed = "The script failed with the error above.", True
    if os.getpid() != process:  # a child that the script has forked
        say()
        os._exit(failed)
    monitor.finish(ending, was_stopped=False, failed=failed)


class _Monitor:
    """Follows the script, and stops it once there is no more to learn."""

    def __init__(self, sandbox: Sandbox, allowed: Collection[str], undo: contextlib.ExitStack) -> None:
        self._sandbox, self.usage = sandbox, Usage(undo)
        self._checker = Checker(self.usage, "batchnorm" in allowed, undo)
        self._notes: dict[str, None] = {}
        self._save_folders: set[str] = set()
        self._steps_told = 0
        redirect(sandbox.overlay, undo)
        Writers(sandbox.overlay, undo, lambda: bool(self._checker.verdicts), self._withheld)
        observe_calls(self._before_call, undo)
        undo.enter_context(register_optimizer_step_pre_hook(_torch.never_compiled(self._before_step)))

    def finish(self, ending: str, was_stopped: bool = True, failed: bool = False) -> NoReturn:
        self._checker.close(was_stopped)
        status, lines = _conclude(self._checker, self.usage, [*self._notes, ending], was_stopped, failed)
        for folder in self._save_folders:  # the real run might resume from half a checkpoint
            self._sandbox.overlay.take_back(folder, since=_FIRST_CALL)
        say(*lines)
        self._sandbox.leave(status)

    def _has_met_all(self) -> bool:
        return bool(self._checker.verdicts) and not any(entry.is_waiting for entry in self.usage.entries)

    def _before_call(self, *call: Any, **how: Any) -> None:
        self._sandbox.overlay.mark(_FIRST_CALL)
        self._checker(*call, **how)
        if self.usage.steps and self._checker.idle_calls >= _IDLE_CALLS and self._has_met_all():
            self.finish(f"The script was stopped after {_IDLE_CALLS} calls that brought nothing new.")

    def _before_step(self, *_: Any) -> None:
        self._checker.step += 1
        if (steps := self.usage.steps) > self._steps_told:
            self._steps_told = steps
            say(f"dpfast: the script is at its optimizer step {steps}")
        if steps >= (_FEWEST_STEPS if self._has_met_all() else _MOST_STEPS):
            self.finish(f"The script was stopped at its optimizer step {steps}.")

    def _withheld(self, path: str) -> None:
        """A script that saves after many calls and no step has no optimizer of torch's, or does not train."""
        self._notes[f"The script did not write {path}."] = None
        self._save_folders.add(os.path.dirname(locate(path)))
        is_failing = sys.exc_info()[1] is not None  # the save may be in a `finally` block
        if not self.usage.steps and self._checker.idle_calls >= _FEWEST_STEPS and not is_failing:
            self.finish("The script was stopped at that save.")


class _Several(int):
    """The true count of GPUs, but for the test by which scripts decide to wrap: `device_count() > 1`."""

    def __gt__(self, other: Any) -> bool:
        return (other == 1 and _is_written_test()) or int(self) > other

    def __ge__(self, other: Any) -> bool:
        return (other == 2 and _is_written_test()) or int(self) >= other

    def __lt__(self, other: Any) -> bool:
        return not self >= other

    def __le__(self, other: Any) -> bool:
        return not self > other


def _is_written_test() -> bool:
    """Whether the script compares with an operator. `max(1, count)` compares too, and must not choose a count of 0."""
    frame: Any = sys._getframe()
    while frame.f_globals is globals():
        frame = frame.f_back
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] == "COMPARE_OP"


def _pretend_several_gpus(undo: contextlib.ExitStack) -> None:
    """Makes the script wrap its model even where there is only one GPU, or none."""
    count = torch.cuda.device_count

    @functools.wraps(count)
    def device_count() -> int:
        caller, gpus = sys._getframe(1), count()
        package = caller.f_globals.get("__name__", "").partition(".")[0]
        is_library = package in ("torch", "dpfast") or any(part in caller.f_code.co_filename for part in _LIBRARIES)
        return gpus if is_library or gpus > 1 else _Several(gpus)

    replace(torch.cuda, "device_count", device_count, undo)


class _Row(NamedTuple):
    """One verdict, as it is printed."""

    title: str
    verdict: Verdict
    result: Result

    @property
    def keeps_own_code(self) -> bool:
        """Whether `run` would leave the split to a subclass, which no option reaches."""
        return bool(self.verdict.entry.own_code)


def _conclude(
    checker: Checker, usage: Usage, story: Sequence[str], was_stopped: bool, failed: bool
) -> tuple[int, list[str]]:
    """The exit code, and the lines to print. `story` says how the script ended.

    Had it run to its end, nothing that it never did would matter.
    """
    rows = [_Row(own.call, own, own.worst.result) for own in checker.verdicts]
    rows += [
        _Row(f"{own.name}, in eval mode, on a training batch", own, own.preview)
        for own in checker.verdicts
        if own.preview and own.preview.grade >= Grade.WRONG
    ]
    bearable = Grade.BATCHNORM if checker.allows_batchnorm else Grade.ok
    is_partial = was_stopped and any(entry.is_waiting for entry in usage.entries)
    status, last = _status(rows, bearable, failed, is_partial, has_wrappers=bool(usage.entries))
    gaps = [f"- {gap}" for gap in _gaps(checker, usage, rows, was_stopped)]
    unused = unused_options({entry.cls for entry in usage.entries})
    texts = [_text(row, bearable) for row in rows]
    return status, ["", *texts, *unused, *story, *(["Not covered:", *gaps] if gaps else []), last]


def _text(row: _Row, bearable: Grade) -> str:
    text = "\n".join([*row.result.lines, *(_fix(row) if row.result.grade > bearable else ())])
    under = row.verdict.worst.owner or "dpfast run"
    return f"{row.result.grade.name}: {row.title}, under {under}\n{textwrap.indent(text, '  ')}"


def _fix(row: _Row) -> Iterator[str]:
    if (options := row.result.fix) is None:
        yield "dpfast run does not mend this, with any option that check has tried and that fits."
        return
    command = f"dpfast run {format_options(options)}".strip()
    condition = f", with nn.DataParallel in place of {row.verdict.entry.own_code}" * row.keeps_own_code
    yield f"{command} mends this{condition}."
    before, after = (f"{peak / MIB:.{int(peak < 10 * MIB)}f}" for peak in row.result.peaks)
    if row.verdict.worst.has_several:
        against = f", against {before} now" * (row.result.grade is not Grade.CRASHES)
        yield f"In this call the fullest GPU then peaks at {after} MiB{against}."


def _gaps(checker: Checker, usage: Usage, rows: Sequence[_Row], was_stopped: bool) -> Iterator[str]:
    shares_a_device = torch.cuda.device_count() < 2 or not all(row.verdict.worst.has_several for row in rows)
    for entry in usage.entries:
        if was_stopped and entry.is_waiting and not entry.trained_steps:
            yield f"{entry.cls}: The wrapper that {entry.line} made had not been called yet."
        elif fault := entry.fault():
            yield f"{entry.cls}: {fault}"
        elif entry.own_code and shares_a_device:
            yield f"{entry.cls}: The code of {entry.own_code} needs several GPUs, so a plain split stood in for it."
    yield from (f"{row.title}: {gap}." for row in rows for gap in row.result.gaps)
    for verdict in checker.verdicts:
        if verdict.preview and verdict.preview.grade is Grade.unchecked:
            reason = verdict.preview.lines[0].splitlines()[0]
            yield f"{verdict.name}, in eval mode, which a training batch does not suit. {reason}"
        elif verdict.preview:
            yield f"{verdict.name}, in eval mode, on the script's own input for that. A training batch stood in for it."
    if rows:
        if shares_a_device:
            yield "Several GPUs: the lanes shared one device, so a tensor that forward pins to one would not show."
        yield "Other batches, such as a short one at the end of an epoch."
    if was_stopped:
        yield "What the script does later, such as making another wrapper."


def _status(
    rows: Sequence[_Row], bearable: Grade, failed: bool, is_partial: bool, has_wrappers: bool
) -> tuple[int, str]:
    if wrong := [row for row in rows if row.result.grade > bearable]:
        seen = {
            Grade.BATCHNORM: "A split changes only BatchNorm in this script, which --allow batchnorm accepts.",
            Grade.WRONG: "A split changes this script's results.",
            Grade.CRASHES: "A split makes this script crash.",
        }[max(row.result.grade for row in wrong)]
        by_class = len({row.verdict.entry.cls for row in rows}) > 1
        return UNCHECKED if failed else _DIFFERS, seen + _advice(wrong, by_class)
    if not rows:
        hint = "" if has_wrappers or failed else " The script may need a flag to use one."
        return UNCHECKED, f"Nothing was checked: no nn.DataParallel was called.{hint}"
    if failed or is_partial or any(row.result.grade is Grade.unchecked for row in rows):
        return UNCHECKED, "The check is incomplete."
    but = ", but for BatchNorm" * any(row.result.grade is Grade.BATCHNORM for row in rows)
    return _SOUND, f"A split does not change this script's results{but}."


def _advice(wrong: Sequence[_Row], by_class: bool) -> str:
    if any(row.result.fix is None or row.keeps_own_code for row in wrong):
        return ""
    options = {
        f"{row.verdict.entry.cls}." * by_class + name: value
        for row in wrong
        for name, value in (row.result.fix or {}).items()
    }
    return f" To get one device's results, use: dpfast run {format_options(options)}".rstrip()
