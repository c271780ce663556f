"""`python -m dpfast run`: the script, and then a few lines on what each wrapper did."""

from __future__ import annotations

import contextlib
import os
import sys
import textwrap
from typing import Any

from ..report import describe
from ..wrapper import FastDataParallel
from .program import NoProgramError, Program
from .settings import class_name
from .watching import say, unused_options, users_module, watch

_MOST_SHOWN = 8


def run(program: Program, undo: contextlib.ExitStack) -> int:
    """The script's exceptions pass through, so Python ends as it would have: with its code, or by its signal."""
    # Never the wrapper itself: the script may free one model to make room for the next.
    histories: dict[tuple[str, int], tuple[Any, int]] = {}

    def note(model: FastDataParallel[Any], *_: Any) -> None:
        module = users_module(model)
        key = class_name(module), id(module)
        last, wrappers = histories.get(key, (None, 0))  # `data_parallel` makes a wrapper for each call
        histories[key] = model._history, wrappers + (model._history is not last)

    watch(note, undo)
    process = os.getpid()
    try:
        program.run(undo)
    finally:
        # Not in a child that the script has forked.
        if os.getpid() == process and not isinstance(sys.exc_info()[1], NoProgramError):
            say(*(f"dpfast: {line}" for line in _lines(histories)))
    return 0


def _lines(histories: dict[tuple[str, int], tuple[Any, int]]) -> list[str]:
    shown = list(histories.items())[-_MOST_SHOWN:]
    lines = []
    for (name, _), (history, wrappers) in shown:
        label = name if wrappers == 1 else f"{name}, in the last of its {wrappers} wrappers"
        lines.append(f"{label}: {textwrap.indent(describe(history).brief(), '  ').lstrip()}")
    if not histories:
        lines.append("The script called no nn.DataParallel, so dpfast did nothing.")
    elif len(histories) > len(shown):
        lines.append(f"{len(histories) - len(shown)} earlier wrappers are not shown.")
    return lines + unused_options({name for name, _ in histories})
