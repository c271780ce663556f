"""The grade that `dpfast check` gives one call of a script, and the options with which `dpfast run` mends it.

What is graded is the script as it stands, so the split is `nn.DataParallel`'s own wherever that can run.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import gc
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from .. import _torch, finalizers, tree
from ..call.diagnosis import is_out_of_memory
from ..errors import free_frames
from ..inputs import Arguments, Delivery, Leaf, find_batch, items_of, signature_of, with_rnn_axes
from ..options import Options
from ..plan import chunk_sizes
from ..tree import DEFAULT, Node
from ..wrapper import FastDataParallel
from .comparison import Comparison, Fix, compare, find_fix, judge
from .trial import Invocation, Setup, Split, Trial, Way
from .verdict import UNREPEATABLE, notes_on

STOCK = "nn.DataParallel"
LEGACY = {"legacy": True}  # it stands in for torch's own code where there are no two GPUs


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
    fix: dict[str, Any] | None = None  # the options with which `run` gives one device's results
    peaks: tuple[int, int] = (0, 0)  # of the fullest GPU: as it is, and with the fix
    # The small outputs by name, with BatchNorm's gap taken out: one device's, and the split's unless it raises.
    one: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    split: dict[str, Tensor] = dataclasses.field(default_factory=dict)


def grade(subject: Subject, call: Invocation) -> Result:
    """What does not fit is tried with dpfast's sharded outputs in place of gathered ones, then on fewer rows."""
    rows, gaps = count_rows(subject.module, subject.options, call), {}
    while True:
        trial = None
        try:
            trial = Trial(subject.module, subject.options, call, Setup(owns_process=True))
            result = _grade(subject, trial)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            free_frames(error)
            if trial is not None and subject.owner == STOCK and subject.way is not LEGACY:
                subject = dataclasses.replace(subject, way=LEGACY)
                gaps["code"] = "torch's own code, which had no room: legacy=True stood in for it"
            elif (shorter := _halved(subject.module, subject.options, call)) is not None:
                call, fewer = shorter, count_rows(subject.module, subject.options, shorter)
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
        first = judge(trial, way, outcome)
    rest = compare(trial.varied(freezes_batchnorm=True), way) if first.faults and trial.has_batchnorm else first
    cuts = list(dict.fromkeys(wrong_cuts(subject.module, options, call))) if subject.owner == STOCK else []
    if not rest.is_repeatable:
        return Result(Grade.unchecked, [f"{rest.faults[0].words} {UNREPEATABLE}"])
    if first.outcome.error is not None:
        result = Result(Grade.CRASHES, [first.outcome.error, *cuts])
    elif rest.faults or (cuts and way is LEGACY):
        result = Result(Grade.WRONG, [*(str(fault.words) for fault in rest.faults[:1]), *cuts])
    elif first.faults:
        result = Result(Grade.BATCHNORM, [_batchnorm_gap(first, count_rows(subject.module, options, call))])
    else:
        what = "Outputs, gradients and state" if call.has_gradients else "Outputs and state"
        result = Result(Grade.ok, [f"{what} equal one device's (largest relative difference {first.size:.2g})."])
    if subject.is_subclass and _has_another_form(rest) and not compare(rest.trial, LEGACY).faults:
        seen = f"{subject.owner} returns its results in another form than the module does. {rest.faults[0].words}"
        return Result(Grade.unchecked, [seen])
    result.one, result.split = rest.trial.expected.numbers, rest.outcome.numbers
    if rest.trial.setup.evaluates:
        result.gaps.append("what it does in training only, since its random numbers could not be held constant")
    elif result.grade is Grade.ok:
        result.lines += [note.seen for note in notes_on(rest)]
    if result.grade > (Grade.BATCHNORM if subject.allows_batchnorm else Grade.ok):
        keeps_batchnorm = subject.allows_batchnorm and (result.grade is Grade.WRONG or rest.faults)
        _add_fix(result, first, find_fix(rest.trial if keeps_batchnorm else first.trial, way))
    return result


def _add_fix(result: Result, found: Comparison, fix: Fix | None) -> None:
    if fix is not None:
        result.fix, result.peaks = fix.options, (found.outcome.peak_bytes, fix.outcome.peak_bytes)
        result.lines += [f"The cause: {reason}." for reason in fix.outcome.ran_once if "whole_batch" not in reason]


def _has_another_form(found: Comparison) -> bool:
    return any(fault.kind == "output" and fault.size == float("inf") for fault in found.faults[:1])


def _batchnorm_gap(found: Comparison, rows: int) -> str:
    share, most = -(-rows // len(found.trial.options.devices)), found.trial.options.micro_batch
    share = min(share, most) if isinstance(most, int) else share
    gap = max((own.size for own in found.differences if own.kind == "output"), default=0.0)
    effect = f"The outputs differ by {gap:.2g} of their largest value." if gap else found.faults[0].words
    return f"Only BatchNorm differs, as under DDP: it takes its statistics from {share} of the {rows} rows. {effect}"


def by_own_code(model: FastDataParallel[Any], forward: Callable[..., Any]) -> Split:
    """`forward` is that of `nn.DataParallel`, or of a subclass. It needs several GPUs."""

    def split(module: nn.Module, args: Any, kwargs: Any) -> Any:
        twin = finalizers.disarmed(object.__new__(type(model)))
        vars(twin).update(vars(model) | {_torch.CHILDREN: vars(model)[_torch.CHILDREN] | {"module": module}})
        with _modes_in_threads(module):
            return forward(twin, *args, **kwargs)

    return split


@contextlib.contextmanager
def _modes_in_threads(module: nn.Module) -> Iterator[None]:
    """torch's threads would not know the modes by which a trial holds random numbers constant."""
    modes, caller = _torch.torch_modes(), threading.get_ident()
    stacks: dict[int, list[contextlib.ExitStack]] = {}

    def enter(*_: Any) -> None:
        own = stacks.setdefault(threading.get_ident(), [])
        own.append(contextlib.ExitStack())
        if len(own) == 1 and threading.get_ident() != caller:
            own[0].enter_context(_torch.pushed_modes(*modes))

    def leave(*_: Any) -> None:
        stacks[threading.get_ident()].pop().close()

    with contextlib.ExitStack() as hooks:
        if any(modes) and not isinstance(module, _torch.ScriptModule):
            hooks.enter_context(module.register_forward_pre_hook(enter, prepend=True))
            hooks.enter_context(module.register_forward_hook(leave, always_call=True))
        yield


def wrong_cuts(module: nn.Module, options: Options, call: Invocation) -> Iterator[str]:
    """What `nn.DataParallel` cuts wrongly. Its errors do not name that, and `legacy=True` does not repeat it."""
    arguments, rows, has_rnn_axes = _read(module, options, call)
    if rows < 2:
        return
    roots = {path.keys[0]: value for path, value in arguments.opened}
    for leaf in arguments.leaves:
        if leaf.in_dim is DEFAULT or has_rnn_axes:
            words = _fault(leaf, _closed(roots[leaf.path.keys[0]], leaf.path.keys[1:]), rows, options)
            if words:
                yield f"nn.DataParallel {words}"


def _fault(leaf: Leaf, container: Any, rows: int, options: Options) -> str | None:
    if container is not None:
        return f"does not open a {type(container).__name__}, so each GPU gets all of it, unmoved."
    if leaf.delivery is Delivery.PACKED:
        return f"cuts the packed {leaf.path} along time, not by sequence."
    if leaf.delivery is Delivery.WHOLE and leaf.size == 1:
        return f"can give the one row of {leaf.path} to one GPU only, and drops the other GPUs' rows of the batch."
    if leaf.delivery is Delivery.WHOLE and getattr(leaf.value, "ndim", None) == 0:
        return f"refuses {leaf.path}, which has no axis to cut."
    if leaf.delivery is Delivery.CUT and leaf.axis != options.dim % leaf.value.ndim:
        return f"cuts {leaf.path} on axis {options.dim}, but the RNN has its batch on axis {leaf.axis}."
    lanes = len(options.devices)
    if leaf.delivery is Delivery.CUT and chunk_sizes(leaf.size, lanes)[0] != chunk_sizes(rows, lanes)[0] * leaf.per_row:
        return f"cuts the {leaf.size} entries of {leaf.path} at other places than the {rows} rows that they belong to."
    return None


def _closed(value: Any, keys: tuple[Any, ...]) -> Any:
    """The first container on the way to a leaf that is no tuple, list or dict, which are all that it opens."""
    while type(value) is Node:
        if not isinstance(value.source, (tuple, list, dict)) or value.kind is tree.Kind.CUSTOM:
            return value.source
        if not keys:
            break
        value, keys = value.children[list(value.keys).index(keys[0])], keys[1:]
    return None


def count_rows(module: nn.Module, options: Options, call: Invocation) -> int:
    return _read(module, options, call)[1]


def _halved(module: nn.Module, options: Options, call: Invocation) -> Invocation | None:
    """The first half of the rows. None if the lanes would not all get some, or the arguments cannot be shortened."""
    (arguments, rows, _), lanes = _read(module, options, call), len(options.devices)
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


def _read(module: nn.Module, options: Options, call: Invocation) -> tuple[Any, int, bool]:
    """The arguments, their rows, and whether an RNN has chosen their axes."""
    own = with_rnn_axes(options, module, call.method, call.args[0] if call.args else call.kwargs.get("input"))
    try:
        arguments = Arguments(call.args, call.kwargs, signature_of(module, call.method), own)
        return arguments, find_batch(arguments, own) or 0, own.in_dims is not options.in_dims
    except (ValueError, TypeError):  # the wrapper raises it too, and the trial reports that
        return None, 0, False
