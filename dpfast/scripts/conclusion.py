"""What `check` prints at its end, and its exit status."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence

from ..checking import Check
from . import typed
from .auditor import ROWS, Auditor, Verdict
from .roster import Roster
from .supervisor import UNCHECKED
from .watching import unused_options

SOUND, DIFFERS = 0, 1


def conclude(
    auditor: Auditor, roster: Roster, story: Sequence[str], was_stopped: bool, failed: bool
) -> tuple[int, list[str]]:
    """`story` says how the script ended. Had it run to its end, nothing that it never did would matter."""
    verdicts = auditor.verdicts
    previews = list(auditor.previews.values()) if was_stopped else []
    causes = [_cause(verdict) for verdict in verdicts if verdict.is_wrong]
    verdicts += [preview for preview in previews if preview.is_wrong and _cause(preview) not in causes]
    is_partial = was_stopped and any(entry.is_waiting for entry in roster.entries)
    status, last = _status(verdicts, failed, is_partial, has_wrappers=bool(roster.entries))
    gaps = [f"- {gap}" for gap in _gaps(auditor, roster, previews, was_stopped)]
    unused = unused_options({entry.cls for entry in roster.entries})
    return status, ["", *map(_text, verdicts), *unused, *story, *["Not covered:"][: len(gaps)], *gaps, last]


def _cause(verdict: Verdict) -> object:
    check = verdict.check
    return verdict.entry, (check.options or check.findings[0].seen) if isinstance(check, Check) else check


def _text(verdict: Verdict) -> str:
    word = "unchecked" if isinstance(verdict.check, str) else "WRONG" if verdict.is_wrong else "ok"
    batch = "" if verdict.inputs else ", on a training batch"
    return f"{word}: {verdict.call}{batch}\n{textwrap.indent(str(verdict.check), '  ')}"


def _gaps(auditor: Auditor, roster: Roster, previews: list[Verdict], was_stopped: bool) -> Iterator[str]:
    for entry in roster.entries:
        if was_stopped and entry.is_waiting and not entry.trained_steps:
            yield f"{entry.cls}: The wrapper that {entry.line} made had not been called yet."
        elif fault := entry.fault():
            yield f"{entry.cls}: {fault}"
        elif entry.own_code and auditor.shares_a_device:
            yield f"{entry.cls}: The code of {entry.own_code} needs several GPUs, so a plain split stood in for it."
    for preview in previews:
        if isinstance(preview.check, str):
            yield f"{preview.call}, which a training batch does not suit. {preview.check.splitlines()[0]}"
        else:
            yield f"{preview.call}, on the script's own input for that. A training batch stood in for it."
    if auditor.verdicts:
        if auditor.shares_a_device:
            yield "Several GPUs: the lanes shared one device, so a tensor that forward pins to one would not show."
        yield f"The rows of a batch after its first {ROWS}, other batches, and the script's own loss."
    if was_stopped:
        yield "What the script does later, such as making another wrapper."


def _status(verdicts: list[Verdict], failed: bool, is_partial: bool, has_wrappers: bool) -> tuple[int, str]:
    wrong = [(v.entry.cls, v.check) for v in verdicts if isinstance(v.check, Check) and not v.check.ok]
    if wrong:
        several = len({verdict.entry.cls for verdict in verdicts}) > 1
        mends = {(f"{cls}." if several else "") + k: v for cls, check in wrong for k, v in check.options.items()}
        advice = f" Check it again, and then run it, with: {typed.write(mends)}" if mends else ""
        return UNCHECKED if failed else DIFFERS, f"A split changes this script's results.{advice}"
    if not verdicts:
        hint = "" if has_wrappers or failed else " The script may need a flag to use one."
        return UNCHECKED, f"Nothing was checked: no nn.DataParallel was called.{hint}"
    if failed or is_partial or any(isinstance(verdict.check, str) for verdict in verdicts):
        return UNCHECKED, "The check is incomplete."
    return SOUND, "A split does not change this script's results."
