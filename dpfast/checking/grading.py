"""How a script's call fares under a split, and what `dpfast run` does about it.

The size of a call's batch, and a smaller call for when that does not fit.
"""

from __future__ import annotations

import dataclasses
import enum
import gc
from typing import Any

from torch import Tensor, nn

from .. import tree
from ..call.diagnosis import is_out_of_memory
from ..errors import free_frames
from ..inputs import Arguments, Delivery, Leaf, find_batch, items_of, signature_of, with_rnn_axes
from ..options import Options
from .comparison import Comparison, Remedy, compare, find_mend, settle
from .stock import LEGACY, wrong_cuts
from .trial import Invocation, Manner, Trial, Way
from .verdict import UNREPEATABLE, notes_on


def rows_of(module: nn.Module, options: Options, call: Invocation) -> int:
    return _read(module, options, call)[1]


def halved(module: nn.Module, options: Options, call: Invocation) -> Invocation | None:
    """The first half of the rows. None if the lanes would not all get some, or the arguments cannot be shortened."""
    (arguments, rows), lanes = _read(module, options, call), len(options.devices)
    count = rows // 2 // lanes * lanes + (rows % lanes > 0)  # equal shards stay equal, and unequal ones unequal
    if count < lanes or arguments.caches or arguments.of(Delivery.PACKED, Delivery.CHUNK):
        return None

    def first(leaf: Leaf) -> Any:
        if leaf.delivery is Delivery.ITEMS:
            return tree.build(items_of(leaf, slice(0, count)), ())
        is_cut = leaf.delivery in (Delivery.CUT, Delivery.HOST)
        return leaf.value.narrow(leaf.axis, 0, count * leaf.per_row) if is_cut else leaf.value

    args, kwargs, _ = arguments.build([first(leaf) for leaf in arguments.leaves])
    return call._replace(args=args, kwargs=kwargs)


def _read(module: nn.Module, options: Options, call: Invocation) -> tuple[Any, int]:
    options = with_rnn_axes(options, module, call.method, call.args[0] if call.args else call.kwargs.get("input"))
    try:
        arguments = Arguments(call.args, call.kwargs, signature_of(module, call.method), options)
        return arguments, find_batch(arguments, options) or 0
    except (ValueError, TypeError):
        return None, 0


STOCK = "nn.DataParallel"


class Grade(enum.IntEnum):
    """The higher, the worse. The names are what the command prints."""

    unchecked = enum.auto()
    ok = enum.auto()
    BATCHNORM = enum.auto()
    WRONG = enum.auto()
    CRASHES = enum.auto()


@dataclasses.dataclass(frozen=True)
class Subject:
    """What is compared with one device. `owner` names the class whose own code splits, if it is not dpfast's."""

    module: nn.Module
    options: Options
    way: Way
    owner: str = ""
    allows_batchnorm: bool = False

    @property
    def is_subclass(self) -> bool:
        return self.owner not in ("", STOCK)


@dataclasses.dataclass
class Result:
    """One call's grade, with the sentences that explain it and those on what it leaves out."""

    grade: Grade
    lines: list[str]
    gaps: list[str] = dataclasses.field(default_factory=list)
    mend: dict[str, Any] | None = None  # the options with which `run` gives one device's results
    peaks: tuple[int, int] = (0, 0)  # of the fullest GPU: as it is, and with the mend
    # The small outputs by name, with BatchNorm's gap taken out: one device's, and the split's unless it raises.
    one: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    split: dict[str, Tensor] = dataclasses.field(default_factory=dict)


def grade(subject: Subject, call: Invocation) -> Result:
    """What does not fit is tried with dpfast's sharded outputs in place of gathered ones, then on fewer rows."""
    rows, gaps = rows_of(subject.module, subject.options, call), {}
    while True:
        trial = None
        try:
            trial = Trial(subject.module, subject.options, call, Manner(owns_process=True))
            result = _grade(subject, trial)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            free_frames(error)
            if trial is not None and subject.owner == STOCK and subject.way is not LEGACY:
                subject = dataclasses.replace(subject, way=LEGACY)
                gaps["code"] = "torch's own code, which had no room: legacy=True stood in for it"
            elif (shorter := halved(subject.module, subject.options, call)) is not None:
                call, fewer = shorter, rows_of(subject.module, subject.options, shorter)
                gaps["rows"] = f"the rows after the first {fewer} of {rows}, which had no room"
            else:
                raise
        else:
            result.gaps += gaps.values()
            return result
        gc.collect()


def _grade(subject: Subject, trial: Trial) -> Result:
    call, way, options = trial.call, subject.way, subject.options
    outcome = trial.run(way)
    first = Comparison(trial, outcome, trial.differences(outcome))
    may_pool = options.sync_batchnorm or options.whole_batch or subject.is_subclass
    if not trial.has_batchnorm or may_pool:  # or else it is no news that they differ
        first = settle(trial, way, outcome)
    rest = compare(trial.varied(freezes_batchnorm=True), way) if first.faults and trial.has_batchnorm else first
    cuts = list(dict.fromkeys(wrong_cuts(subject.module, options, call))) if subject.owner == STOCK else []
    if not rest.is_repeatable:
        return Result(Grade.unchecked, [f"{rest.faults[0].words} {UNREPEATABLE}"])
    if first.outcome.error is not None:
        result = Result(Grade.CRASHES, [first.outcome.error, *cuts])
    elif rest.faults or (cuts and way is LEGACY):
        result = Result(Grade.WRONG, [*(str(fault.words) for fault in rest.faults[:1]), *cuts])
    elif first.faults:
        result = Result(Grade.BATCHNORM, [_batchnorm_gap(first, rows_of(subject.module, options, call))])
    else:
        what = "Outputs, gradients and state" if call.has_gradients else "Outputs and state"
        result = Result(Grade.ok, [f"{what} equal one device's (largest relative difference {first.size:.2g})."])
    if subject.is_subclass and _has_another_form(rest) and not compare(rest.trial, LEGACY).faults:
        seen = f"{subject.owner} returns its results in another form than the module does. {rest.faults[0].words}"
        return Result(Grade.unchecked, [seen])
    result.one, result.split = rest.trial.expected.numbers, rest.outcome.numbers
    if rest.trial.manner.evaluates:
        result.gaps.append("what it does in training only, since its random numbers could not be held constant")
    elif result.grade is Grade.ok:
        result.lines += [note.seen for note in notes_on(rest)]
    if result.grade > (Grade.BATCHNORM if subject.allows_batchnorm else Grade.ok):
        keeps_batchnorm = subject.allows_batchnorm and (result.grade is Grade.WRONG or rest.faults)
        _add_mend(result, first, find_mend(rest.trial if keeps_batchnorm else first.trial, way))
    return result


def _add_mend(result: Result, found: Comparison, mend: Remedy | None) -> None:
    if mend is not None:
        result.mend, result.peaks = mend.options, (found.outcome.peak_bytes, mend.outcome.peak_bytes)
        result.lines += [f"The cause: {reason}." for reason in mend.outcome.ran_once if "whole_batch" not in reason]


def _has_another_form(found: Comparison) -> bool:
    return any(fault.kind == "output" and fault.size == float("inf") for fault in found.faults[:1])


def _batchnorm_gap(found: Comparison, rows: int) -> str:
    share, most = -(-rows // len(found.trial.options.devices)), found.trial.options.micro_batch
    share = min(share, most) if isinstance(most, int) else share
    gap = max((own.size for own in found.differences if own.kind == "output"), default=0.0)
    effect = f"The outputs differ by {gap:.2g} of their largest value." if gap else found.faults[0].words
    return f"Only BatchNorm differs, as under DDP: it takes its statistics from {share} of the {rows} rows. {effect}"
