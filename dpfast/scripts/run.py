"""`dpfast run`: the script, a status line once it is under way, and at its end a few lines on what each wrapper did."""

from __future__ import annotations

import contextlib
import os
import sys
import textwrap
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from .. import _torch
from ..report import describe
from ..thresholds import MIB
from ..wrapper import FastDataParallel
from .program import Program, UsageError, on_sigterm, say
from .usage import Usage, WrappedModule, observe_calls, unused_options

_MOST_SHOWN = 8
_STATUS_STEPS, _STATUS_CALLS = 3, 8  # the status line comes after so many steps, or calls of one wrapper


def run(program: Program, undo: contextlib.ExitStack) -> int:
    """The script's exceptions pass through, so Python ends as it would have: with its code, or by its signal."""
    usage, process = Usage(undo), os.getpid()
    unsaid = {"status", "summary"}

    def is_due(what: str) -> bool:
        """Once, and not in a child that the script has forked."""
        due = what in unsaid and os.getpid() == process
        unsaid.discard(what)
        return due

    def status(is_time: bool) -> None:
        if is_time and "status" in unsaid and not _is_capturing() and is_due("status"):
            shown = "; ".join(map(_status, usage.entries[-_MOST_SHOWN:]))
            say(f"dpfast status: {shown or 'no nn.DataParallel has been made so far, so nothing is split'}")

    def before_call(model: FastDataParallel[Any], *_: Any, own_code: Any = None) -> None:
        status("status" in unsaid and usage.of(model).calls > _STATUS_CALLS)

    def summary() -> None:
        if is_due("summary"):
            say(*(f"dpfast: {line}" for line in _lines(usage.entries)))

    observe_calls(before_call, undo)
    after_step = _torch.never_compiled(lambda *_: status(usage.steps >= _STATUS_STEPS))
    undo.enter_context(register_optimizer_step_post_hook(after_step))
    with contextlib.ExitStack() as until_summary:
        on_sigterm(summary, until_summary)
        try:
            program.run(undo)
        except Exception as error:
            usage.diagnose(error)
            raise
        finally:
            if not isinstance(sys.exc_info()[1], UsageError):
                summary()
    return 0


def _is_capturing() -> bool:
    """A report waits for the devices, which would spoil the script's own capture of a CUDA graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _status(entry: WrappedModule) -> str:
    wrapper = f"{entry.cls}'s wrapper, made at {entry.line},"
    if entry.fault():
        word = "is bypassed" if entry.trained_steps else "has not been called yet"
        return f"{wrapper} {'was dropped' if entry.was_dropped and not entry.calls else word}"
    if entry.history is None:
        return f"{entry.cls} is split by {entry.own_code or 'the wrapper around it'}"
    report = describe(entry.history)
    if not report.rows:
        return f"{entry.cls} is not split"
    rows = ", ".join(f"{rows} on {device}" for rows, device in zip(report.rows, report.devices, strict=True))
    peaks = ", ".join(f"{peak / MIB:.0f}" for peak in report.peak_bytes)
    cut = f"{entry.cls} has its rows cut as {rows}" + (f" (peak MiB: {peaks})" if any(report.peak_bytes) else "")
    return f"{cut}, and has run once because {next(iter(report.ran_once))}" if report.ran_once else cut


def _lines(entries: list[WrappedModule]) -> list[str]:
    told = [entry for entry in entries if entry.calls or not entry.is_inner]
    faulty, sound = [entry for entry in told if entry.fault()], [entry for entry in told if not entry.fault()]
    shown = {*faulty[-_MOST_SHOWN:], *sound[-_MOST_SHOWN:]}
    lines = [_summary(entry) for entry in told if entry in shown]
    if not told:
        lines.append("The script called no nn.DataParallel, so dpfast did nothing.")
    elif len(told) > len(shown):
        lines.append(f"{len(told) - len(shown)} earlier wrappers are not shown.")
    return lines + unused_options({entry.cls for entry in entries})


def _summary(entry: WrappedModule) -> str:
    label = entry.cls if entry.wrappers < 2 else f"{entry.cls}, in the last of its {entry.wrappers} wrappers"
    has_failed = entry.history and not entry.history.calls and len(entry.history.options.devices) > 1
    report = "No call has returned." if has_failed else entry.history and describe(entry.history).brief()
    parts = [entry.fault(), report]
    if entry.own_code:
        parts.append(f"{entry.own_code}, made at {entry.line}, splits its calls by its own code, and not by dpfast's.")
    text = "\n".join(part for part in parts if isinstance(part, str))
    return f"{label}: {textwrap.indent(text, '  ').lstrip()}"
