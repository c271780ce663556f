"""One call that runs once: its arguments, the modes that forward runs under, and what reaches the caller."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch, plan, rules, tree
from ..inputs import Arguments, Delivery, Given, Leaf, on_device, scatter_leaves
from ..links import Route
from ..options import Options
from ..plan import Lane, Plan
from ..replicas import LaneWeights, ModuleSnapshot
from ..rules import Cut
from ..sharded import ShardedTensor
from ..watch import Journal
from ..watch.guard import eagerly
from ..watch.journal import SET_DATA
from ..watch.path import site_of
from .engine import Engine, Steps
from .losses import Losses
from .outputs import Results
from .parts import find_parts, marking
from .spread import Lanes, Spread, Wrap, is_spread

# The ways to run once, each tried if the one before it raises. The last is the bare module's own call.
SPREAD, AT_HOME, AS_GIVEN = WAYS = range(3)

_running: contextvars.ContextVar[nn.Module | None] = contextvars.ContextVar("dpfast runs once", default=None)


def running() -> nn.Module | None:
    """The module whose forward is running once, in this context."""
    return _running.get()


@dataclasses.dataclass
class Call:
    """What is to run, and what the run has shown."""

    snapshot: ModuleSnapshot
    method: str
    arguments: Arguments
    plan: Plan
    options: Options
    route: Route
    steps: Steps
    joins: dict[str, None]
    results: Results
    is_exact: bool  # the cut is not the one that the user meant, so BatchNorm must not show it
    cause: Hashable  # the torch call that made replicas wrong
    has_recurred: bool = False


def run(call: Call, way: int, weights: Sequence[LaneWeights], journal: Journal | None) -> Any:
    """`journal` is given while this way may yet fail."""
    options, lanes = call.options, call.plan.lanes
    engine = losses = None
    if way == SPREAD and len(lanes) > 1 and call.plan.rows:
        spread = Lanes(tuple(lane.device for lane in lanes), tuple(lane.size for lane in lanes), options.home)
        engine = Engine(spread, call.route, call.steps, call.joins)
        losses = Losses()
        engine.on_pooled, engine.pools_batchnorm = losses.pooled, int(options.sync_batchnorm or call.is_exact)
        _lend(engine, call.snapshot, weights)
    values = _values(call, way, engine)
    versions = list(map(_version, values))
    given = Given(call.arguments, values, tracked=True, own_caches=True)
    root = call.snapshot.root
    modes = _Modes(call, engine, losses, journal)
    token = _running.set(root)
    try:
        with contextlib.ExitStack() as stack:
            stack.enter_context(plan.inside(Lane(0, options.home, slice(0, call.plan.rows))))
            stack.enter_context(torch.cuda.device(options.home.index if options.home.type == "cuda" else -1))
            if engine and losses and options.whole_batch:
                stack.enter_context(_whole_parts(call, engine, losses))
            if engine or journal:
                stack.enter_context(eagerly())
            output = modes.run(root if call.method == "forward" else getattr(root, call.method), given)
    finally:
        _running.reset(token)
        if engine is not None:
            engine.in_forward, engine.on_pooled = False, None
            if not torch.is_grad_enabled():
                engine.copies.clear()
    output = call.results.output(output, losses, len(lanes))
    _write_back(call, values, versions, given)
    call.results.settle(root)
    return output


class _Modes:
    """They see the writes to plain tensors, whose copies on the lanes are then stale, and the making of a loss."""

    def __init__(self, call: Call, engine: Engine | None, losses: Losses | None, journal: Journal | None) -> None:
        self._call, self._engine, self._losses, self._journal = call, engine, losses, journal
        self._base: Any = None
        self._mode = _torch.operator_mode(self._operator)

    def run(self, function: Callable[..., Any], given: Given) -> Any:
        if self._engine is None and self._journal is None:
            self._call.has_recurred = True
            return _torch.call_as_caller_would(function, given.args, given.kwargs)
        self._base = sys._getframe()
        try:
            with _torch.pushed_modes([_torch.FunctionMode(self._function)], [self._mode]):
                return function(*given.args, **given.kwargs)
        finally:
            self._base = self._mode = None

    def _function(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        call = self._call
        if not call.has_recurred and call.cause and func == call.cause[0]:  # type: ignore[index]
            call.has_recurred = site_of(func, args, kwargs, self._base) == call.cause
        if func == SET_DATA:
            if self._journal is not None:
                self._journal.rebinding(args[0])
            return func(args[0], args[1].full() if is_spread(args[1]) else args[1])
        return func(*args, **kwargs)

    def _operator(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if _torch.is_composite(op):
            with _torch.pushed_modes((), [self._mode]):
                return _torch.decompose(op, args, kwargs)
        named = rules.bind(op, args, kwargs)
        operands, written = rules.operands(named), rules.written(op)
        journal, engine, losses = self._journal, self._engine, self._losses
        with _torch.no_functions():
            if journal is not None:
                names = (*written, *rules.hidden_writes(op, named))
                journal.save(tensor for role, tensor in operands if role in names and type(tensor) is not Spread)
            has_rows = any(type(tensor) is Spread for _, tensor in operands)
            if engine is not None and not has_rows:
                for role, tensor in operands if written or "batch_norm" in op.__name__ else ():
                    if role in written or role.startswith("running_"):
                        engine.copies.forget(tensor)
            result = engine.dispatch(op, args, kwargs) if engine and has_rows else op(*args, **kwargs)
            if losses is not None and losses.has_any and not has_rows:
                losses.follow(op, named, result)
            if journal is not None:
                listed = result if isinstance(result, (list, tuple)) else [result]
                journal.after(op, (own for own in listed if isinstance(own, Tensor)))
        return result


@contextlib.contextmanager
def _whole_parts(call: Call, engine: Engine, losses: Losses) -> Iterator[None]:
    """In what `whole_batch` names, BatchNorm and losses see all rows too."""

    def change(step: int) -> None:
        engine.pools_batchnorm += step
        losses.paused += step

    if "forward" in call.options.whole_batch:
        change(1)
        yield
    else:
        with marking(find_parts(call.snapshot.root, call.options.whole_batch), change):
            yield


def _lend(engine: Engine, snapshot: ModuleSnapshot, weights: Sequence[LaneWeights]) -> None:
    for own in weights:
        own.arrivals.wait_all()
    with torch.no_grad():
        for tensor, *copies in zip(snapshot.tensors, *(own.tensors() for own in weights), strict=True):
            if type(tensor) is not Spread and tensor.is_cuda:
                engine.copies.lend(tensor, copies)


def _values(call: Call, way: int, engine: Engine | None) -> list[Any]:
    """One for each leaf of the arguments. Rows go straight to their lanes, and the rest to the first device."""
    leaves, cached = call.arguments.leaves, call.arguments.cached_leaves()
    if way == AS_GIVEN:
        return [_source(leaf) for leaf in leaves]
    cut = [leaf for at, leaf in enumerate(leaves) if engine and leaf.delivery is Delivery.CUT and at not in cached]
    cut = [
        leaf for leaf in cut if leaf.value.numel() and type(leaf.value) in (Tensor, nn.Parameter, ShardedTensor, Spread)
    ]
    columns = dict(
        zip(cut, scatter_leaves(cut, dataclasses.replace(call.plan, shards=call.plan.lanes), call.route), strict=True)
    )
    return [
        Wrap.apply(engine, Cut(leaf.axis), *columns[leaf]) if leaf in columns else _whole(leaf, call) for leaf in leaves
    ]


def _whole(leaf: Leaf, call: Call) -> Any:
    value = on_device(leaf, call.options.home, call.route)
    is_inner = isinstance(value, Tensor) and value.grad_fn is not None and torch.is_grad_enabled()
    if is_inner and _torch.is_strided(value):  # the code that made it knows nothing of a spread gradient
        value.register_hook(_plain_gradient)
    return value


def _source(leaf: Leaf) -> Any:
    return leaf.value.source if type(leaf.value) is tree.Node else leaf.value


def _plain_gradient(grad: Any) -> Any:
    return grad.full() if is_spread(grad) else None


def _write_back(call: Call, values: list[Any], versions: list[int], given: Given) -> None:
    """What forward has written to its arguments reaches the caller's."""
    originals = {}
    for leaf, value, version in zip(call.arguments.leaves, values, versions, strict=True):
        originals[id(value)] = _source(leaf)
        if isinstance(value, Tensor) and value is not leaf.value and _version(value) != version:
            leaf.value.copy_(value.full() if is_spread(value) else value)
    given.write_back(lambda value: originals[id(value)] if id(value) in originals else call.results.kept(value))


def _version(value: Any) -> int:
    if is_spread(value):
        return int(value.family.is_written)
    return _torch.versions([value])[0] if isinstance(value, Tensor) else 0
