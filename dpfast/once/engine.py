"""Runs each op of one call, and of its backward, beside the shards. An op with no rule runs on one device."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _torch, rules
from ..lanes.randomness import separate_streams
from ..links import Route, streams
from ..plan import apportion
from ..rules import Cut, Pool
from ..sharded.operators import replace_tensors, tensors_in
from ..thresholds import POOLED_BYTES, RECUT_BYTES
from .exchange import Copies, Sums, pooled, sent
from .losses import Losses
from .rewrites import REWRITES, Norms
from .spread import Guess, Lanes, Spread, blocks, dense_like, form_of, is_spread, laid_out
from .steps import Step, frozen

aten = torch.ops.aten
_MAX_LANES = 64  # ways to cut a batch whose steps are kept
_MAX_STEPS = 8192  # for each of those
_DETACH = aten.detach.default
_STORING = (_DETACH, aten.clone.default, aten.new_empty_strided.default)  # how autograd makes a `.grad`
# Layers, and the position of the operand whose first axis they treat entry by entry.
_LAYERS = {aten.convolution.default: 0, aten.addmm.default: 1, aten.mm.default: 0}
Steps = dict[Lanes, dict[Hashable, Step]]


class _NoViewError(Exception):
    """The strides of a part allow less than those of the whole."""


class Engine:
    """One call's. `steps` lasts between calls, and `joins` gets the names of the ops that had to join."""

    def __init__(self, lanes: Lanes, route: Route, steps: Steps, joins: dict[str, None], losses: Losses) -> None:
        if len(steps) >= _MAX_LANES and lanes not in steps:
            del steps[next(iter(steps))]
        self.lanes, self.route, self._steps, self._joins = lanes, route, steps.setdefault(lanes, {}), joins
        self.streams = streams.current([lanes.home, *lanes.devices])
        self.copies, self.sums, self.norms = Copies(lanes.devices, route), Sums(lanes, route), Norms()
        self.losses: Losses | None = losses  # until forward ends
        self._backward = -1
        self._has_own_streams = any(own and own != torch.cuda.default_stream(own.device) for own in self.streams)

    def note_join(self, op: str) -> None:
        self._joins[op] = None

    def take_sums(self) -> None:
        with streams.using(self.streams[1:] if self._has_own_streams else ()):
            self.sums.take()

    def cut_of(self, tensor: Any) -> Cut | None:
        return tensor.cut if is_spread(tensor) and tensor.form.lies_on(self.lanes) else None

    def dispatch(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        # Autograd detaches each result that it saves, and each gradient that it stores.
        if op is _DETACH and (self.losses is not None or not _torch.is_accumulating()):
            return Spread.of(args[0].run, args[0].parts, args[0].form, args[0].family)
        if op is not _DETACH and _torch.is_composite(op):
            return _torch.decompose(op, args, kwargs)
        with _torch.no_functions():
            if self.losses is not None:
                if (own := self.streams[0]) and _torch.raw_stream(own.device_index) != own.cuda_stream:
                    self.sums.may_wait = False  # autograd orders only the sums that each node takes on its own stream
                return self._run(op, args, kwargs, True)
            backward = _torch.backward_id()
            if backward == -1:  # the user has kept this tensor, and may have changed the weights since
                self.copies.clear()
                return self._run(op, args, kwargs, False)
            if backward != self._backward:
                self.note_backward()
            if not self._has_own_streams:
                return self._in_backward(op, args, kwargs)
            # Autograd restores only the first device's stream, which it may have switched for good reason.
            with streams.using(self.streams[1:]):
                return self._in_backward(op, args, kwargs)

    def _in_backward(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if op in _STORING and _torch.is_accumulating():
            values = args[0].gathered(None)
            return values if op is _DETACH else op(values, *args[1:], **kwargs)
        if torch.is_grad_enabled() or not _torch.in_function_backward():  # the former is a checkpoint's forward
            return self._run(op, args, kwargs, True)
        # No mode sees the user's own backward write to a weight through `.data`, before this op or after it.
        plain = [own for own in tensors_in((*args, *kwargs.values())) if not is_spread(own)]
        for tensor in plain:
            self.copies.forget(tensor)
        result = self._run(op, args, kwargs, True)
        for tensor in plain:
            self.copies.forget(tensor)
        return result

    def can_keep_own(self) -> bool:
        """Whether a result may be each lane's own. A hook that offloads saved tensors would bring back one for all."""
        return self.losses is None or _torch.saved_tensor_hooks() is None or _torch.is_checkpointing()

    def note_backward(self) -> None:
        """The lanes' weights are let go as the pass ends, unless it lies within another or within forward."""
        if (backward := _torch.backward_id()) in (-1, self._backward) or self.losses is not None:
            return
        is_outermost, self._backward = self._backward == -1, backward

        def end() -> None:
            self.sums.finish()
            if is_outermost:
                self._backward = -1
                self.copies.clear()

        _torch.after_backward(end)

    def spread_again(self, op: Any, args: Sequence[Any]) -> Sequence[Any] | None:
        """A layer's arguments with its input cut, if that is plain and large, as after a join or a visit to NumPy."""
        if (at := _LAYERS.get(op)) is None or not self._can_cut(tensor := args[at]):
            return None
        if tensor.nbytes < RECUT_BYTES or self.copies.is_lent(tensor):
            return None
        lanes = self.lanes
        if len(tensor) % sum(lanes.sizes):  # as an expert's rows are. Each new number of them needs new steps
            lanes = lanes._replace(sizes=apportion(len(tensor), lanes.sizes))
            if min(lanes.sizes) < 2 or tensor.nbytes < RECUT_BYTES * len(lanes.sizes):
                return None
        if _torch.is_checkpointing():  # no mode would see this op when it runs again
            return None
        if _torch.backward_id() != -1:  # it may be a lane's own, in the graph of a subtree
            return None
        guess = Guess.PICKED if self.losses and self.losses.picked_cut(tensor) == Cut(0) else Guess.ANY
        return [*args[:at], self._cut(tensor, Cut(0), lanes, guess), *args[at + 1 :]]

    def _run(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], spreads: bool) -> Any:
        if (rewrite := REWRITES.get(op)) and (result := rewrite(self, op, args, kwargs)) is not None:
            return result
        key: list[Hashable] = [op, *kwargs]
        tensors: list[Any] = []
        frozen((*args, *kwargs.values()) if kwargs else args, key, tensors)
        if (step := self._steps.get(known := tuple(key))) is None:
            if len(self._steps) >= _MAX_STEPS:
                self._steps.clear()
            step = self._steps[known] = Step(op, args, kwargs, self.lanes)
        if spreads and self._is_free(step, tensors):
            waits = step.has_sums and self.losses is None and self.sums.put_off()
            if step.aliases and step.has_rows and tensors[0].family.whole is not None:
                # A join must not change how later ops run, or a checkpoint would draw other random numbers.
                views = [Spread.of(self, (), form, tensors[0].family) for form in step.views]
                return views if step.gives_list else views[0]
            if waits or step.has_rows or not step.has_sums:
                try:
                    return self._beside_shards(step, tensors, waits)
                except _NoViewError:
                    step.columns = []
        return self._at_home(op, step, args, kwargs, tensors, spreads)

    def _is_free(self, step: Step, tensors: list[Any]) -> bool:
        if not step.columns or (step.has_own and not self.can_keep_own()):
            return False
        for at in step.intact:
            if tensors[at].family.whole is not None:
                return False
        return step.numbers is None or rules.counts_up(tensors[step.numbers], step.counts_by)

    def _beside_shards(self, step: Step, tensors: list[Any], waits: bool) -> Any:
        parts: list[Sequence[Any]] = []
        for tensor, (cut, fits, is_dropped) in zip(tensors, step.operands, strict=True):
            if fits and tensor.family.whole is None:
                parts.append(tensor.parts)
            elif is_dropped:
                parts.append([tensor, *[None] * (len(self.lanes.sizes) - 1)])
            else:
                parts.append(self.parts(tensor, cut, step.name, step.lanes))
        if step.numbers is not None:
            parts[step.numbers] = [part - part.min() for part in parts[step.numbers]]
        if step.addend is not None:
            first, *others = parts[step.addend]
            parts[step.addend] = [first, *map(torch.zeros_like, others)]
        for at in step.hidden:
            self.copies.forget(tensors[at])
        try:
            if step.is_random:
                # The other lanes' numbers follow from the first device's generator, which is all that a checkpoint
                # restores.
                with separate_streams([self.lanes.home, *self.lanes.devices]):
                    results = step.run(parts)
            else:
                results = step.run(parts)
        except RuntimeError:
            if step.aliases:
                raise _NoViewError from None
            raise
        if step.aliases:
            family = tensors[0].family
            if not step.gives_list:
                return Spread.of(self, results, step.views[0], family)
            pieces = zip(step.views, zip(*results, strict=True), strict=True)
            return [Spread.of(self, own, form, family) for form, own in pieces]
        if type(results[0]) is Tensor and step.writes == [0] and results[0] is parts[0][0]:
            tensors[0].family.note_write()
            return tensors[0]
        kept = {}
        for at in step.writes:
            tensors[at].family.note_write()
            kept[id(parts[at][0])] = tensors[at]
        return self._assembled(step, results, itertools.count(), kept, waits)

    def _assembled(
        self, step: Step, parts: Sequence[Any], places: Iterator[int], kept: dict[int, Tensor], waits: bool
    ) -> Any:
        """An op's result from the lanes'. `kept` has the operands that it has written, by their first part."""
        first = parts[0]
        if type(first) is tuple or type(first) is list:
            return type(first)([self._assembled(step, own, places, kept, waits) for own in zip(*parts, strict=True)])
        at = next(places)
        if not isinstance(first, Tensor):
            return first
        if kept and id(first) in kept:
            return kept[id(first)]
        form, order = step.result(at, parts)
        place, sizes = form.place, step.lanes.sizes
        if place is Pool.OWN:
            return Spread.of(self, parts, form)
        if place is Pool.MEAN or step.is_share:
            parts = [part * (size / sum(sizes)) for part, size in zip(parts, sizes, strict=True)]
        if type(place) is Cut or (waits and place is Pool.SUM and 0 < first.nbytes < POOLED_BYTES):
            dense = list(map(Tensor.contiguous, parts)) if order is None else [laid_out(own, order) for own in parts]
            result = Spread.of(self, dense, form)
            if place is Pool.SUM:
                self.sums.add(result.family)
            return result
        assert isinstance(place, Pool)
        total = pooled(parts, place, self.lanes.home, self.route)
        if self.losses is not None and step.guess is not Guess.ANY:
            self.losses.pooled(total, place)
        return total

    def parts(self, tensor: Any, cut: Cut | None, op: str, lanes: Lanes | None = None) -> Sequence[Tensor]:
        """An operand as each lane needs it: its rows, or with no `cut` all of it."""
        lanes = lanes or self.lanes
        if is_spread(tensor):
            if cut and tensor.family.whole is None and tensor.cut == cut and tensor.form.lanes == lanes:
                return tensor.parts
            tensor = tensor.gathered(op)
            if cut is None:
                return sent([tensor] * len(self.lanes.devices), self.lanes.devices, self.route)
        if cut is None:
            return self.copies.of(tensor)
        pieces = sent(blocks(tensor, cut, lanes.sizes), self.lanes.devices, self.route)
        if _torch.is_dense(tensor):  # the rows that stay are a view, and cuDNN's RNNs take no gaps
            pieces = [piece if _torch.is_dense(piece) else piece.clone() for piece in pieces]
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
        own = rules.filled(args, given)
        result = step.op(*own, **dict(zip(kwargs, rules.filled(kwargs.values(), given), strict=True)))
        for at in step.writes:
            if is_spread(tensors[at]) and (reshapes or tensors[at].shape != plain[at].shape):  # an `out` may be resized
                tensors[at].rebind(plain[at])
        kept = {id(plain[at]): tensors[at] for at in step.writes}
        lead = next((tensor for tensor in tensors if self.cut_of(tensor)), None)
        cuts = spreads and lead is not None and not (step.aliases or step.name.startswith("new_"))
        cuts &= not (step.columns and step.has_own)  # see [Note: Own results]
        if self.losses is not None and lead is not None and _picks_rows(step.name, args):
            self.losses.picked(result)
        lead = lead if cuts else None
        return replace_tensors(result, lambda own: kept[id(own)] if id(own) in kept else self._like(own, lead))

    def _like(self, tensor: Tensor, lead: Any) -> Tensor:
        if lead is None:
            return tensor
        cut = lead.cut
        is_alike = self._can_cut(tensor) and tensor.shape[: cut.axis + 1] == lead.shape[: cut.axis + 1]
        return self._cut(tensor, cut, lead.form.lanes, lead.form.guess) if is_alike else tensor

    def _can_cut(self, tensor: Tensor) -> bool:
        is_plain = type(tensor) is Tensor and _torch.is_strided(tensor) and not _torch.is_lazy_value(tensor)
        return is_plain and tensor.device == self.lanes.home and tensor.numel() > 0

    def _cut(self, tensor: Tensor, cut: Cut, lanes: Lanes, guess: Guess) -> Tensor:
        layout, order = dense_like([tensor], None, ())
        parts = self.parts(tensor, cut, "", lanes)
        parts = [laid_out(part.clone() if part.device == tensor.device else part, order) for part in parts]
        return Spread.of(self, parts, form_of(layout, tensor.dtype, tensor.device, lanes, cut, guess))


def _picks_rows(name: str, args: Sequence[Any]) -> bool:
    """As `x[mask]` does, if the mask has the rows."""
    masks = args[1] if name == "index" else args[1:] if name == "masked_select" else ()
    return len(masks) == 1 and is_spread(masks[0]) and masks[0].dtype is torch.bool and not masks[0].form.guess
