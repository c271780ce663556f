"""Runs each op of one call, and of its backward, beside the shards. An op with no rule runs on one device."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _torch, rules
from ..lanes.randomness import separate_streams
from ..links import Route, streams
from ..rules import Cut, Pool
from . import norms
from .copies import Copies, sent
from .spread import Family, Lanes, Spread, blocks, dense_like, is_spread, laid_out
from .steps import Step, filled, frozen

aten = torch.ops.aten
_MAX_STEPS = 8192
_POOLING = {Pool.MAX: torch.maximum, Pool.MIN: torch.minimum}
_STORING = ("detach", "clone", "new_empty_strided")  # the ops with which autograd makes a `.grad`
Steps = dict[Hashable, Step]


class _NoViewError(Exception):
    """The strides of a part allow less than those of the whole."""


class Engine:
    """One call's. `steps` lasts between calls, and `joins` gets the names of the ops that had to join."""

    def __init__(self, lanes: Lanes, route: Route, steps: Steps, joins: dict[str, None]) -> None:
        self.lanes, self.route, self._steps, self._joins = lanes, route, steps, joins
        self.streams = streams.current([lanes.home, *lanes.devices])
        self.copies = Copies(lanes.devices, route)
        self.in_forward = True
        self.pools_batchnorm = 0  # above 0, BatchNorm sees all rows
        self.on_pooled: Callable[[Tensor, Pool], None] | None = None
        self._backward = -1
        self._has_own_streams = any(own and own != torch.cuda.default_stream(own.device) for own in self.streams)

    def note_join(self, op: str) -> None:
        self._joins[op] = None

    def cut_of(self, tensor: Tensor) -> Cut | None:
        return tensor.cut if is_spread(tensor) and tensor.run.lanes == self.lanes else None  # type: ignore[attr-defined]

    def dispatch(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if _torch.is_composite(op):
            return _torch.decompose(op, args, kwargs)
        if self.in_forward:
            with _torch.no_functions():
                return self._run(op, args, kwargs, spreads=True)
        backward = _torch.backward_id()
        if backward == -1:  # the user has kept this tensor, and may have changed the weights since
            self.copies.clear()
        elif backward != self._backward:
            self._backward = backward
            _torch.after_backward(self.copies.clear)
        name = rules.name_of(op)
        if backward != -1 and name in _STORING and _torch.is_accumulating():
            return op(args[0].gathered(None), *args[1:], **kwargs)
        # Autograd restores only the first device's stream, which it may have switched for good reason.
        others = self.streams[1:] if self._has_own_streams and backward != -1 else ()
        with streams.using(others) if others else contextlib.nullcontext(), _torch.no_functions():
            return self._run(op, args, kwargs, spreads=backward != -1 or name == "detach")

    def _run(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], spreads: bool) -> Any:
        if (rewrite := _REWRITES.get(op.overloadpacket)) and (result := rewrite(self, op, args, kwargs)) is not None:
            return result
        tensors: list[Tensor] = []
        key = op, self.lanes, frozen(args, self.cut_of, tensors), *kwargs, frozen(kwargs.values(), self.cut_of, tensors)
        if (step := self._steps.get(key)) is None:
            if len(self._steps) >= _MAX_STEPS:
                self._steps.clear()
            step = self._steps[key] = Step(op, args, kwargs, self.cut_of, self.lanes)
        targets: list[Any] = tensors[:1] if step.aliases else [tensors[at] for at in step.writes]
        is_free = spreads and step.calls and all(is_spread(own) and own.family.whole is None for own in targets)
        if is_free and (step.numbers is None or _counts_up(tensors[step.numbers])):
            with contextlib.suppress(_NoViewError):
                return self._beside_shards(op, step, tensors, targets)
        return self._at_home(op, step, args, kwargs, tensors, spreads)

    def _beside_shards(self, op: Any, step: Step, tensors: list[Tensor], targets: list[Spread]) -> Any:
        columns: list[Sequence[Any]] = [
            [tensor, *[None] * (len(step.calls) - 1)] if at in step.dropped else self.parts(tensor, cut, step.name)
            for at, (tensor, cut) in enumerate(zip(tensors, step.wanted, strict=True))
        ]
        if step.numbers is not None:
            columns[step.numbers] = [part - part.min() for part in columns[step.numbers]]
        for at in step.hidden:
            self.copies.forget(tensors[at])
        results = []
        # The other lanes' numbers follow from the first device's generator, which is all that a checkpoint restores.
        with separate_streams([self.lanes.home, *self.lanes.devices]) if step.is_random else contextlib.nullcontext():
            for (args, kwargs), parts in zip(step.calls, zip(*columns, strict=True), strict=True):
                given = iter(parts)
                own = filled(args, given)
                keywords = kwargs and dict(zip(kwargs, filled(kwargs.values(), given), strict=True))
                try:
                    results.append(op(*own, **keywords))
                except RuntimeError:
                    if step.aliases:
                        raise _NoViewError from None
                    raise
        for target in () if step.aliases else targets:
            target.family.is_written = True
        family = targets[0].family if step.aliases else None
        kept = {id(columns[at][0]): tensors[at] for at in step.writes}
        places = iter(range(1 << 30))

        def assembled(parts: Sequence[Any]) -> Any:
            if isinstance(parts[0], (list, tuple)):
                return type(parts[0])([assembled(own) for own in zip(*parts, strict=True)])
            at = next(places)
            if not isinstance(parts[0], Tensor):
                return parts[0]
            return kept[id(parts[0])] if id(parts[0]) in kept else self._assemble(step, at, parts, family)

        return assembled(results)

    def _assemble(self, step: Step, at: int, parts: Sequence[Tensor], family: Family | None) -> Tensor:
        sizes = self.lanes.sizes
        if (found := step.cuts.get(at)) is None:
            found = step.cuts[at] = step.result(at, parts[0].ndim)
        if found is Pool.MEAN or step.is_share:
            parts = [part * (size / sum(sizes)) for part, size in zip(parts, sizes, strict=True)]
        if isinstance(found, Pool) and found is not Pool.OWN:
            return self._pooled(parts, found)
        cut = found if isinstance(found, Cut) else None
        if cut is None and parts[0].is_cpu != (self.lanes.home.type == "cpu"):  # such as an attention's seed
            return Spread.of(self, parts, None, dense_like(parts, None, sizes)[0], device=parts[0].device)
        if at not in step.layouts or cut is None:
            step.layouts[at] = dense_like(parts, cut, sizes)
        layout, order = step.layouts[at]
        if family is None and cut is not None:
            is_plain = order == sorted(order)
            parts = [part.contiguous() if is_plain else laid_out(part, order) for part in parts]
        return Spread.of(self, parts, cut, layout, family)

    def _pooled(self, parts: Sequence[Tensor], pool: Pool) -> Tensor:
        first, *others = sent(parts, [self.lanes.home] * len(parts), self.route)
        if pool in _POOLING:
            total = functools.reduce(_POOLING[pool], others, first)
        else:
            wide = torch.promote_types(first.dtype, torch.float32) if first.is_floating_point() else first.dtype
            total = functools.reduce(Tensor.add_, others, first.to(wide, copy=0 in first.stride())).to(first.dtype)
        if self.on_pooled is not None:
            self.on_pooled(total, pool)
        return total

    def parts(self, tensor: Any, cut: Cut | None, op: str) -> Sequence[Tensor]:
        """An operand as each lane needs it: its rows, or with no `cut` all of it."""
        if is_spread(tensor):
            if tensor.family.whole is None and tensor.run.lanes == self.lanes and tensor.cut in (None, cut):
                return tensor.parts
            tensor = tensor.gathered(op)
            if cut is None:
                return sent([tensor] * len(self.lanes.devices), self.lanes.devices, self.route)
        if cut is None:
            return self.copies.of(tensor)
        pieces = sent(blocks(tensor, cut, self.lanes.sizes), self.lanes.devices, self.route)
        return pieces if cut.outer == 1 else [piece.flatten(cut.axis, cut.axis + 1) for piece in pieces]

    def _at_home(
        self, op: Any, step: Step, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[Any], spreads: bool
    ) -> Any:
        """What the op writes or views is joined for good. A result as long as the rows is cut again."""
        reshapes = torch.Tag.inplace_view in op.tags
        lasting = {id(tensors[at]) for at in (0,) * step.aliases + (*step.writes, *step.hidden)}
        lasting = set(map(id, tensors)) if op.namespace != "aten" or reshapes else lasting
        plain = list(tensors)
        for at in sorted(range(len(tensors)), key=lambda at: id(tensors[at]) not in lasting):
            if is_spread(tensor := tensors[at]):
                if step.name.startswith("new_"):  # it reads no values
                    plain[at] = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
                else:
                    plain[at] = (tensor.joined if id(tensor) in lasting else tensor.gathered)(step.name)
                    tensor.family.is_written |= at in step.writes
        for at in (*step.writes, *step.hidden):
            self.copies.forget(plain[at])
        given = iter(plain)
        own = filled(args, given)
        result = op(*own, **dict(zip(kwargs, filled(kwargs.values(), given), strict=True)))
        if reshapes and is_spread(args[0]):
            args[0].rebind(plain[0])
        kept = {id(plain[at]): tensors[at] for at in step.writes}
        lead = next((tensor for tensor in tensors if self.cut_of(tensor)), None)
        cuts = spreads and lead is not None and not (step.aliases or step.name.startswith("new_"))

        def returned(value: Any) -> Any:
            if isinstance(value, (list, tuple)):
                return type(value)(map(returned, value))
            if not isinstance(value, Tensor):
                return value
            return kept[id(value)] if id(value) in kept else self._cut_like(value, lead) if cuts else value

        return returned(result)

    def _cut_like(self, tensor: Tensor, lead: Any) -> Tensor:
        cut = lead.cut
        is_plain = tensor.device == self.lanes.home and _torch.is_strided(tensor) and not _torch.is_lazy_value(tensor)
        if not (is_plain and tensor.numel() and tensor.shape[: cut.axis + 1] == lead.shape[: cut.axis + 1]):
            return tensor
        parts = self.parts(tensor, cut, "")
        layout, order = dense_like([tensor], None, ())
        parts = [laid_out(part.clone() if part.device == tensor.device else part, order) for part in parts]
        return Spread.of(self, parts, cut, layout)


def _counts_up(index: Tensor) -> bool:
    return index.flatten().tolist() == list(range(index.numel()))


def _weighted_mean(engine: Engine, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """`nll_loss` averages over the targets that are not ignored."""
    if len(args) < 4 or args[3] != 1:
        return None
    total, weight = op(*args[:3], 2, *args[4:], **kwargs)
    mean = total / weight
    if engine.on_pooled is not None and not is_spread(mean):
        engine.on_pooled(mean, Pool.MEAN)
    return mean, weight


def _squeeze(engine: Engine, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A shard of one row must keep its axis."""
    asked = list(range(args[0].ndim)) if len(args) < 2 else args[1] if isinstance(args[1], list) else [args[1]]
    dims = [dim for dim in asked if args[0].shape[dim] == 1]
    return None if op is aten.squeeze.dims and dims == asked else aten.squeeze.dims(args[0], dims)


def _batch_norm(engine: Engine, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """By lane, as in `nn.DataParallel`, unless all rows are asked for or these are not the lanes' rows."""
    name, named = rules.name_of(op), rules.bind(op, args, kwargs)
    cut, lanes = engine.cut_of(named["input"]), engine.lanes
    if name in norms.BACKWARD:
        is_training = named.get("train", True) and not is_spread(named["save_mean"])
        return norms.backward(named) if is_training and (cut is None or cut.axis != 1) else None
    if not named["training"] or cut is None or cut.axis == 1:
        return None
    each = named["input"].numel() // named["input"].shape[1] // sum(lanes.sizes)
    by_lane = cut.axis == 0 and lanes.devices[0] == lanes.home and each * min(lanes.sizes) > 1
    return None if by_lane and not engine.pools_batchnorm else norms.forward(name, named)


_REWRITES: dict[Any, Callable[[Engine, Any, Sequence[Any], dict[str, Any]], Any]] = {
    aten.nll_loss_forward: _weighted_mean,
    aten.nll_loss2d_forward: _weighted_mean,
    aten.squeeze: _squeeze,
    **{getattr(aten, name): _batch_norm for name in (*norms.FORWARD, *norms.BACKWARD)},
}
