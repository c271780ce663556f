"""What `check` prints at its end, and its exit status."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from ..checking.grading import Grade, Result
from ..thresholds import MIB
from . import typed
from .auditor import Auditor, Verdict
from .roster import Roster
from .supervisor import UNCHECKED
from .watching import unused_options

SOUND, DIFFERS = 0, 1


class _Row(NamedTuple):
    """One verdict, as it is printed."""

    title: str
    verdict: Verdict
    result: Result

    @property
    def keeps_own_code(self) -> bool:
        """Whether `run` would leave the split to a subclass, which no option reaches."""
        return bool(self.verdict.entry.own_code)


def conclude(
    auditor: Auditor, roster: Roster, story: Sequence[str], was_stopped: bool, failed: bool
) -> tuple[int, list[str]]:
    """`story` says how the script ended. Had it run to its end, nothing that it never did would matter."""
    rows = [_Row(own.call, own, own.worst.result) for own in auditor.verdicts]
    rows += [
        _Row(f"{own.name}, in eval mode, on a training batch", own, own.preview)
        for own in auditor.verdicts
        if own.preview and own.preview.grade >= Grade.WRONG
    ]
    bearable = Grade.BATCHNORM if auditor.allows_batchnorm else Grade.ok
    is_partial = was_stopped and any(entry.is_waiting for entry in roster.entries)
    status, last = _status(rows, bearable, failed, is_partial, has_wrappers=bool(roster.entries))
    gaps = [f"- {gap}" for gap in _gaps(auditor, roster, rows, was_stopped)]
    unused = unused_options({entry.cls for entry in roster.entries})
    texts = [_text(row, bearable) for row in rows]
    return status, ["", *texts, *unused, *story, *["Not covered:"][: len(gaps)], *gaps, last]


def _text(row: _Row, bearable: Grade) -> str:
    lines = [*row.result.lines, *(_mend(row) if row.result.grade > bearable else ())]
    under = row.verdict.worst.owner or "dpfast run"
    return f"{row.result.grade.name}: {row.title}, under {under}\n{textwrap.indent(chr(10).join(lines), '  ')}"


def _mend(row: _Row) -> Iterator[str]:
    if (options := row.result.mend) is None:
        yield "dpfast run does not mend this, with any option that check has tried and that fits."
        return
    command = f"dpfast run {typed.write(options)}".strip()
    condition = f", with nn.DataParallel in place of {row.verdict.entry.own_code}" * row.keeps_own_code
    yield f"{command} mends this{condition}."
    before, after = (f"{peak / MIB:.{int(peak < 10 * MIB)}f}" for peak in row.result.peaks)
    if row.verdict.worst.has_several:
        against = f", against {before} now" * (row.result.grade is not Grade.CRASHES)
        yield f"In this call the fullest GPU then peaks at {after} MiB{against}."


def _gaps(auditor: Auditor, roster: Roster, rows: Sequence[_Row], was_stopped: bool) -> Iterator[str]:
    shares_a_device = torch.cuda.device_count() < 2 or not all(row.verdict.worst.has_several for row in rows)
    for entry in roster.entries:
        if was_stopped and entry.is_waiting and not entry.trained_steps:
            yield f"{entry.cls}: The wrapper that {entry.line} made had not been called yet."
        elif fault := entry.fault():
            yield f"{entry.cls}: {fault}"
        elif entry.own_code and shares_a_device:
            yield f"{entry.cls}: The code of {entry.own_code} needs several GPUs, so a plain split stood in for it."
    yield from (f"{row.title}: {gap}." for row in rows for gap in row.result.gaps)
    for verdict in auditor.verdicts:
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
        return UNCHECKED if failed else DIFFERS, seen + _advice(wrong, len({row.verdict.entry.cls for row in rows}) > 1)
    if not rows:
        hint = "" if has_wrappers or failed else " The script may need a flag to use one."
        return UNCHECKED, f"Nothing was checked: no nn.DataParallel was called.{hint}"
    if failed or is_partial or any(row.result.grade is Grade.unchecked for row in rows):
        return UNCHECKED, "The check is incomplete."
    but = ", but for BatchNorm" * any(row.result.grade is Grade.BATCHNORM for row in rows)
    return SOUND, f"A split does not change this script's results{but}."


def _advice(wrong: Sequence[_Row], by_class: bool) -> str:
    if any(row.result.mend is None or row.keeps_own_code for row in wrong):
        return ""
    options = {
        f"{row.verdict.entry.cls}." * by_class + name: value
        for row in wrong
        for name, value in (row.result.mend or {}).items()
    }
    return f" To get one device's results, use: dpfast run {typed.write(options)}".rstrip()
