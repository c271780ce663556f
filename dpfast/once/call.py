"""One call that runs once: its arguments, the modes that forward runs under, and what reaches the caller."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import math
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch, plan, rules, tree
from .._torch.calls import call_without_modes
from ..inputs import CHANGES, Arguments, Changes, Delivery, Given, Leaf, on_device, scatter_leaves
from ..links import Route, streams
from ..options import Options
from ..plan import Lane, Plan
from ..replicas import ModuleSnapshot
from ..rules import Cut
from ..sharded import ShardedTensor
from ..watch import Journal
from ..watch.guard import eagerly
from ..watch.journal import SET_DATA
from ..watch.path import Step, site_of, without_line
from ..weights import LaneWeights
from .engine import Engine, Steps
from .losses import Losses, Scalings
from .outputs import Results
from .parts import Method, find_parts, marking
from .spread import Lanes, Spread, Wrap, first_spread, is_spread
from .subtrees import Choices, Subtrees

# The ways to run once, each tried if the one before it raises. The last is the bare module's own call.
SPREAD, AT_HOME, AS_GIVEN = WAYS = range(3)

_CAST = torch.ops.aten._to_copy.default
_BATCH_NORMS = (torch.batch_norm, nn.functional.batch_norm)

_running: contextvars.ContextVar[nn.Module | None] = contextvars.ContextVar("dpfast runs once", default=None)


def running() -> nn.Module | None:
    """The module whose forward is running once, in this context."""
    return _running.get()


@dataclasses.dataclass
class OuterCall:
    """What a subtree on replicas needs of the call around it."""

    engine: Engine
    journal: Journal | None
    marked: set[int]  # the ids of the modules whose methods are wrapped
    steps: list[set[Step]] = dataclasses.field(default_factory=list)  # of each subtree that has run


@dataclasses.dataclass
class OnceCall:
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
    scalings: Scalings
    is_exact: bool  # the cut is not the one that the user meant, so BatchNorm must not show it
    cause: Hashable  # the torch call that made replicas wrong
    choices: Choices | None  # None if all is to run inline
    offer: Callable[..., Any]  # takes an `OuterCall`, and is then an `Offer`
    has_recurred: bool = False


def run(call: OnceCall, way: int, weights: Sequence[LaneWeights], journal: Journal | None) -> Any:
    """`journal` is given while this way may yet fail."""
    options, lanes = call.options, call.plan.lanes
    engine = losses = None
    if way == SPREAD and len(lanes) > 1 and call.plan.rows:
        engine = _engine(call, weights)
        losses = engine.losses
    # Under `no_grad`, forward may turn gradients on. So they are on for what leads into it and out of it.
    with_graph = functools.partial(torch.set_grad_enabled, not torch.is_inference_mode_enabled())
    with with_graph():
        values = _values(call, way, engine)
    changes = Changes(call.arguments, values, None)
    before = [(_version(value), _layout(value)) for value in values]
    nodes = (node for argument in call.arguments.trees for node in tree.nodes(argument))
    given = Given(call.arguments, values, tracked=True, kept=nodes if way == AS_GIVEN else call.arguments.caches)
    root = call.snapshot.root
    modes = _Modes(call, engine, losses, journal, changes)
    token = _running.set(root)
    try:
        with contextlib.ExitStack() as stack:
            stack.enter_context(plan.inside(Lane(0, options.home, slice(0, call.plan.rows))))
            stack.enter_context(torch.cuda.device(options.home.index if options.home.type == "cuda" else -1))
            marked = _encoders(call.snapshot) if engine or journal else []
            stack.enter_context(marking(marked, _torch.no_functions))
            if engine and losses:
                marked += stack.enter_context(_whole_parts(call, engine, losses))
                stack.enter_context(losses.following(call.snapshot.modules, [given.args, given.kwargs]))
            if engine and call.choices:
                stack.enter_context(modes.offering(OuterCall(engine, journal, {id(part.module) for part in marked})))
            if engine or journal:
                stack.enter_context(eagerly())
            output = modes.run(root if call.method == "forward" else getattr(root, call.method), given)
    finally:
        _running.reset(token)
        if engine is not None:
            engine.losses = None
            if not torch.is_grad_enabled():
                engine.copies.clear()
    if journal is not None:
        _require_writable(call.arguments.leaves, values)
    with with_graph():
        output = call.results.output(output, losses, len(lanes), modes.has_hooks)
    if losses is not None:
        losses.clear()
    _write_back(call, values, before, given)
    changes.repeat()
    call.results.settle(call.snapshot.modules)
    return output


def _is_among(site: Any, steps: set[Step]) -> bool:
    """Whether a subtree makes this torch call. In torch's own layers, its sites lack the user's line."""
    return site is not None and any(step[1] in (site, without_line(site)) for step in steps)


def _engine(call: OnceCall, weights: Sequence[LaneWeights]) -> Engine:
    options, lanes = call.options, call.plan.lanes
    unit = math.gcd(*(lane.size for lane in lanes))
    shares = Lanes(tuple(lane.device for lane in lanes), tuple(lane.size // unit for lane in lanes), options.home)
    engine = Engine(shares, call.route, call.steps, call.joins, Losses(call.scalings))
    engine.norms.pools = int(options.sync_batchnorm or call.is_exact)
    engine.sums.may_wait = not call.snapshot.backward_hooks
    with torch.set_grad_enabled(torch.is_grad_enabled() and call.choices is not None):
        are_plain = not (call.snapshot.has_subclasses or weights[0].exotic)
        engine.copies.lend(call.snapshot.tensors, weights, are_plain)
    return engine


class _Modes:
    """They see the writes to plain tensors, whose copies on the lanes are then stale, and the making of a loss."""

    def __init__(
        self, call: OnceCall, engine: Engine | None, losses: Losses | None, journal: Journal | None, changes: Changes
    ) -> None:
        self._call, self._engine, self._losses, self._journal = call, engine, losses, journal
        self._changes = changes
        self.has_hooks = bool(call.snapshot.backward_hooks)  # whether the user's code may run in backward
        self._base: Any = None
        self._mode: Any = None
        self._stacks: tuple[list[Any], list[Any]] = [], []

    def run(self, function: Callable[..., Any], given: Given) -> Any:
        if self._engine is None and self._journal is None:
            self._call.has_recurred = True
            return _torch.call_as_caller_would(function, given.args, given.kwargs)
        self._base, self._mode = sys._getframe(), _torch.operator_mode(self._operator)
        self._stacks = [_torch.FunctionMode(self._function)], [self._mode]
        try:
            with _torch.pushed_modes(*self._stacks):
                return function(*given.args, **given.kwargs)
        finally:
            self._base = self._mode = None
            self._stacks = [], []

    @contextlib.contextmanager
    def offering(self, around: OuterCall) -> Iterator[None]:
        """Around `run`: its clean subtrees run on replicas, under neither mode."""
        call, choices, engine = self._call, self._call.choices, around.engine
        assert choices is not None
        offer = functools.partial(call_without_modes, call.offer, around)
        with Subtrees(choices, call.snapshot, self._may_offer, offer).offering():
            yield
        engine.copies.update_saved()
        choices.is_on &= bool(around.steps)
        choices.attached = engine.copies.attached.union(choices.attached or ())
        call.has_recurred = call.has_recurred or any(_is_among(call.cause, steps) for steps in around.steps)

    def _may_offer(self) -> bool:
        """Not in another thread, under the user's own modes or streams, or in code that backward may run again."""
        engine: Any = self._engine
        if _torch.torch_modes() != self._stacks or not torch.overrides.has_torch_function((None,)):
            return False
        if _torch.saved_tensor_hooks() or _torch.in_function_forward() or _torch.backward_id() != -1:
            return False
        has_streams = streams.current([engine.lanes.home, *engine.lanes.devices]) == engine.streams
        return has_streams and not (_torch.in_transform() or _torch.is_recording())

    def _function(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        call = self._call
        if not call.has_recurred and call.cause and func == call.cause[0]:  # type: ignore[index]
            call.has_recurred = site_of(func, args, kwargs, self._base) == call.cause
        if func == SET_DATA:
            if self._journal is not None:
                self._journal.rebinding(args[0])
            if self._engine is not None:
                self._engine.copies.forget(args[0])
            return func(args[0], args[1].full() if is_spread(args[1]) else args[1])
        result = self._changes.make(func, *args, **kwargs) if func in CHANGES else func(*args, **kwargs)
        self.has_hooks = self.has_hooks or func is Tensor.register_hook or func is Tensor.retain_grad
        if self._engine is None or self._losses is None:
            return result
        if func in _BATCH_NORMS and type(result) is Spread and (node := result.grad_fn) is not None:
            node.register_hook(self._engine.norms.differentiable)
        elif func is Tensor.register_hook:  # it may read any gradient
            self._engine.sums.may_wait = False
            if call.choices is not None:
                call.choices.is_on = False
        return self._losses.called(func, args, kwargs, result, self._base)

    def _operator(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if _torch.is_composite(op) and not any(map(_answers_for_itself, args)):
            with _torch.pushed_modes((), [self._mode]):
                return _torch.decompose(op, args, kwargs)
        if (journal := self._journal) is None:
            return self._run(op, args, kwargs)
        with _torch.no_functions():
            named = rules.bind(op, args, kwargs)
            names = (*rules.written(op), *rules.hidden_writes(op, named))
            journal.save(own for role, own in rules.operands(named) if role in names and type(own) is not Spread)
            result = self._run(op, args, kwargs)
            listed = result if isinstance(result, (list, tuple)) else [result]
            journal.after(op, (own for own in listed if isinstance(own, Tensor)))
        return result

    def _run(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        engine, losses = self._engine, self._losses
        if engine is not None and first_spread(args, kwargs) is not None:
            return engine.dispatch(op, args, kwargs)
        with _torch.no_functions():
            if engine is None or losses is None:
                return op(*args, **kwargs)
            if rules.written(op) == ("self",) and type(args[0]) is Tensor and not losses.has_any:  # in short
                engine.copies.forget(args[0])
                return op(*args, **kwargs)
            if (cut := engine.spread_again(op, args)) is not None:
                return engine.dispatch(op, cut, kwargs)
            named = rules.bind(op, args, kwargs)
            if names := (*rules.written(op), *rules.hidden_writes(op, named)):
                for _, tensor in rules.operands({name: named[name] for name in names}):
                    engine.copies.forget(tensor)
            result = op(*args, **kwargs)
            if op is _CAST:
                engine.copies.cast(args[0], result)
            if losses.has_any:
                losses.follow(op, named, result)
            return result


def _answers_for_itself(value: Any) -> bool:
    """The steps of `is_contiguous` on a jagged tensor would ask that very op again."""
    cls = type(value)
    return cls is not Spread and cls is not ShardedTensor and issubclass(cls, Tensor) and _torch.overrides_dispatch(cls)


def _whole_parts(call: OnceCall, engine: Engine, losses: Losses) -> contextlib.AbstractContextManager[Sequence[Method]]:
    """In what `whole_batch` names, BatchNorm and losses see all rows too. A wrapper inside the module has its own."""

    @contextlib.contextmanager
    def whole() -> Iterator[None]:
        engine.norms.pools += 1
        losses.paused += 1
        try:
            yield
        finally:
            engine.norms.pools -= 1
            losses.paused -= 1

    parts = [
        part
        for module in map(call.snapshot.modules.__getitem__, call.snapshot.special)
        if type(inner := vars(module).get("_options")) is Options
        for part in find_parts(module.module, inner.whole_batch)  # type: ignore[arg-type]
    ]
    if "forward" in call.options.whole_batch:
        engine.norms.pools += 1  # for good, since a checkpoint may run a layer again
        losses.paused += 1
    else:
        parts += find_parts(call.snapshot.root, call.options.whole_batch)
    return marking(parts, whole)


def _encoders(snapshot: ModuleSnapshot) -> list[Method]:
    """A function mode keeps torch's encoder from its path for inference, which gives other values in the padding."""
    encoders = (own for own in snapshot.modules if isinstance(own, nn.TransformerEncoder) and not own.training)
    return [Method(own, "forward", "") for own in encoders]


def _values(call: OnceCall, way: int, engine: Engine | None) -> list[Any]:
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


def _whole(leaf: Leaf, call: OnceCall) -> Any:
    value = on_device(leaf, call.options.home, call.route)
    is_inner = isinstance(value, Tensor) and value.grad_fn is not None and torch.is_grad_enabled()
    if is_inner and _torch.is_strided(value):  # the code that made it knows nothing of a spread gradient
        value.register_hook(_plain_gradient)
    return value


def _source(leaf: Leaf) -> Any:
    return leaf.value.source if type(leaf.value) is tree.Node else leaf.value


def _plain_gradient(grad: Any) -> Any:
    return grad.full() if is_spread(grad) else None


def _require_writable(leaves: Sequence[Leaf], values: Sequence[Any]) -> None:
    """An argument is cut into memory of its own, and only its values can be written back."""
    plain = [leaf for leaf in leaves if type(leaf.value) is Tensor and _torch.is_strided(leaf.value)]
    for leaf, value in zip(leaves, values, strict=True):
        if not is_spread(value) or value is leaf.value:
            continue
        if value.form is not value.family.form or value.shape != leaf.value.shape:
            raise RuntimeError(f"forward reshapes {leaf.path} in place.")
        for other in plain if value.family.is_written and leaf in plain else ():
            if other is not leaf and _overlap(leaf.value, other.value):
                raise RuntimeError(f"forward writes to {leaf.path}, which shares memory with {other.path}.")


def _overlap(first: Tensor, second: Tensor) -> bool:
    if first.untyped_storage() is not second.untyped_storage() or not second.numel():
        return False
    return first.dtype != second.dtype or bool(torch.isin(_places(first), _places(second)).any())


def _places(tensor: Tensor) -> Tensor:
    """Where each element lies in the storage."""
    places = torch.tensor(tensor.storage_offset(), device="cpu")
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        places = places[..., None] + torch.arange(size, device="cpu") * stride
    return places


def _write_back(call: OnceCall, values: list[Any], before: list[tuple[int, Any]], given: Given) -> None:
    """What forward has written to its arguments reaches the caller's."""
    originals = {}
    for leaf, value, (version, layout) in zip(call.arguments.leaves, values, before, strict=True):
        originals[id(value)] = _source(leaf)
        if isinstance(value, Tensor) and value is not leaf.value and _version(value) != version:
            as_given = value if _layout(value) == layout else value.as_strided(*layout)  # as after `unsqueeze_`
            leaf.value.copy_(call.results.written(as_given, leaf.value))
    given.write_back(lambda value: originals[id(value)] if id(value) in originals else call.results.kept(value))


def _layout(value: Any) -> Any:
    return (value.shape, value.stride()) if isinstance(value, Tensor) and _torch.is_strided(value) else None


def _version(value: Any) -> int:
    if is_spread(value):
        return int(value.family.is_written)
    return _torch.versions([value])[0] if isinstance(value, Tensor) else 0
