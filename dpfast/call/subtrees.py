"""Runs submodules on replicas, inside a call that runs once, if a watch of their own finds them clean.

Their rows come from the parts of spread tensors and go back as such, with no copy. Their weights are those that the
call has on the lanes already, so each is sent once, and its gradient is summed with the others of its bucket.
"""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch, once, plan, tree
from ..findings import FindingLog
from ..inputs import Arguments, Delivery, Shard, numbers_of, scatter_leaves
from ..inputs.arguments import Signature
from ..lanes import LaneThreads, Modes
from ..links import Route
from ..once.engine import Engine
from ..once.exchange import Copies, Loan
from ..once.outputs import with_leaves
from ..once.spread import Spread, Unwrap, Wrap, is_spread
from ..once.subtrees import Choices, Inline
from ..options import Options
from ..outputs import Join, ShardOutput, TensorJoiner, ancestors
from ..plan import Lane
from ..pystate.image import Image
from ..replicas import ModuleSnapshot, Snapshots
from ..rules import Cut
from ..runners import Runners
from ..watch import Guard, Proof, Proofs, Stop, Subtree
from ..weights import LaneWeights
from .balance import Balance
from .history import CallRecord
from .replicated import Replicated
from .request import Request

_CONTAINERS = (tree.Kind.SEQUENCE, tree.Kind.MAPPING, tree.Kind.RECORD)
_OUTPUT = tree.Path("output")


class _Known:
    """What lasts of one subtree."""

    def __init__(self, root: Subtree) -> None:
        self.root, self.proofs, self.snapshots = root, Proofs(), Snapshots()


class CleanSubtrees:
    """One wrapper's."""

    def __init__(self, threads: LaneThreads, findings: FindingLog) -> None:
        self._threads, self._findings = threads, findings
        self._choices: weakref.WeakKeyDictionary[Proof, Choices] = weakref.WeakKeyDictionary()
        self._known: dict[Hashable, _Known] = {}  # those that have run on replicas
        self._modules: list[int] = []

    def choices(self, request: Request, proof: Proof, image: Image) -> Choices | None:
        """None if all of this call is to run inline."""
        snapshot, options, modes = request.snapshot, request.options, request.modes
        # A hook in backward may read any gradient, and those from replicas come last.
        if snapshot.backward_hooks or image.mentions("register_hook") or _torch.in_ddp():
            return None
        if modes.observed or modes.checkpointed or options.legacy:
            return None
        if options.home.type != "cuda" or request.plan.lanes[0].index:  # NumPy may write to a CPU's weights unseen
            return None
        if snapshot.ids != self._modules:
            self._modules, self._known = snapshot.ids, {}
        if proof not in self._choices:
            self._choices[proof] = Choices.of(snapshot)
        return self._choices[proof] if self._choices[proof].is_on else None

    def offer(
        self,
        outer: Request,
        outer_record: CallRecord,
        around: once.OuterCall,
        modules: Sequence[nn.Module],
        are_neighbours: bool,
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> Any:
        """The output, or `Inline`."""
        options = _default_options(outer.options.devices, outer.options.peer_access)
        if (arguments := _arguments(args, kwargs, options, outer.plan.rows, around.engine)) is None:
            return Inline(False)
        key = are_neighbours, *map(id, modules)
        known = self._known.get(key) or _Known(Subtree(modules, are_neighbours))
        try:
            snapshot = known.snapshots.take(known.root, options.home, known.proofs.image.token(known.root))
        except (RuntimeError, TypeError):  # forward has given it weights that cannot be copied
            return Inline(True)
        if odd := around.marked.intersection(snapshot.ids).union(snapshot.ids[at] for at in snapshot.hooked):
            return Inline(True, next(at for at, own in enumerate(modules) if odd.intersection(map(id, own.modules()))))
        if snapshot.special or snapshot.compiled:
            return Inline(True)
        cut = dataclasses.replace(outer.plan, shards=outer.plan.lanes)
        is_exact = around.engine.norms.may_pool  # so the watch stops at BatchNorm, as it does for a turned call
        request = Request(snapshot, "forward", options, arguments, Modes(options.devices), cut, None, is_exact)
        orders = (_order(leaf.value) for leaf in arguments.leaves)
        proof = known.proofs.find((is_exact, *orders), snapshot, arguments, cut, request.modes)
        if around.journal is not None:
            around.journal.save(snapshot.tensors[snapshot.bounds.parameters :])
        record = CallRecord(options.peer_access)
        record.route, known.root.progress.at = outer_record.route, None
        replicas = _SubtreeCall(options, around.engine, self._threads, self._findings)
        with plan.inside(None):  # type: ignore[arg-type]
            output = replicas.run(request, proof, known.proofs.image, record)
        if proof.stop is not None:
            return Inline(True, known.root.progress.at)
        self._known[key] = known
        around.steps.append(proof.steps)
        outer_record.has_followed |= record.has_followed
        outer_record.obstacle = outer_record.obstacle or record.obstacle
        return output


@functools.lru_cache(16)
def _default_options(devices: tuple[torch.device, ...], peer_access: bool) -> Options:
    return Options(devices, devices[0], peer_access=peer_access)


def _arguments(
    args: Sequence[Any], kwargs: dict[str, Any], options: Options, rows: int, engine: Engine
) -> Arguments | None:
    """None unless they are constants and tensors, of which some have their rows on the lanes."""
    try:
        arguments = Arguments(args, kwargs, Signature(), options)
    except (ValueError, TypeError):
        return None
    if not all(_has_plain_containers(opened) for _, opened in arguments.opened):
        return None
    for leaf in arguments.leaves:
        value = leaf.value
        if type(value) not in (Spread, Tensor, nn.Parameter) or vars(value) or value.device != options.home:
            return None
        if is_spread(value):
            if not value.is_its_parts or value.run is not engine or value.form.guess:
                return None
            leaf.axis = value.cut.axis
            leaf.size = value.shape[leaf.axis]
            leaf.per_row, rest = divmod(leaf.size, rows)
            if rest or not value.numel():
                return None
        elif not _torch.is_strided(value) or engine.copies.is_lent(value):  # a weight would be sent a second time
            return None
        elif leaf.size != rows:  # either is only a first try, which the watch then proves or stops
            leaf.delivery = Delivery.WHOLE
    has_rows = any(is_spread(leaf.value) for leaf in arguments.leaves)
    return arguments if has_rows and not numbers_of(arguments)[1] else None


def _has_plain_containers(opened: Any) -> bool:
    """A key-value cache, a distribution and a registered class are each cut and joined in a way of their own."""
    return all(node.kind in _CONTAINERS for node in tree.nodes(opened))


def _order(tensor: Tensor) -> Hashable:
    """It decides whether `reshape` and `contiguous` give a view."""
    return _torch.is_dense(tensor), *sorted(range(tensor.ndim), key=tensor.stride().__getitem__)


class _LentWeights:
    """Stands for `Weights`, with the copies that the call around it has."""

    def __init__(self, copies: Copies) -> None:
        self._copies = copies
        self.loan: Loan | None = None

    def prepare(self, snapshot: ModuleSnapshot, lanes: Sequence[Lane], *_: Any) -> list[LaneWeights]:
        self.loan = self._copies.for_autograd(snapshot.tensors)
        if self.loan is None:
            raise Stop("a weight is sparse")
        return list(map(LaneWeights.ready, lanes, self.loan.lanes))

    def watch(self, outputs: Sequence[Tensor]) -> None:
        pass


class _SubtreeCall(Replicated):
    """One call on replicas, whose rows are on the lanes before it and after it."""

    def __init__(self, options: Options, engine: Engine, threads: LaneThreads, findings: FindingLog) -> None:
        weights: Any = _LentWeights(engine.copies)
        super().__init__(Runners(options, findings), weights, Balance(options, findings, weights), findings)
        self.schedule, self._engine, self._lent = threads, engine, weights
        self._given: list[tuple[Tensor, Hashable]] = []  # the first lane's arguments, and how they were

    def _try(self, request: Request, guard: Guard, record: CallRecord) -> Any:
        assert guard.proof is not None
        snapshot, copies, written = request.snapshot, self._engine.copies, guard.proof.written
        try:
            output = super()._try(request, guard, record)
        except BaseException:
            guard.proof.settled.clear()  # the output has not been checked yet
            raise
        finally:
            if (loan := self._lent.loan) and written:  # each lane has written to its own
                copies.forget_storages(loan.storages[snapshot.bounds.parameters :])
        if loan and request.modes.grad:
            copies.note_saved(loan, written)
        return output

    def _scatter(self, request: Request, guard: Guard, route: Route) -> list[Shard]:
        leaves = request.arguments.leaves
        plain = [leaf for leaf in leaves if not is_spread(leaf.value)]
        sent = iter(scatter_leaves(plain, request.plan, route) if plain else ())
        columns = [self._parts(leaf.value) if is_spread(leaf.value) else next(sent) for leaf in leaves]
        self._given = [(column[0], _state(column[0])) for column in columns]
        return [Shard(lane, [column[at] for column in columns]) for at, lane in enumerate(request.plan.lanes)]

    def _parts(self, tensor: Any) -> Sequence[Tensor]:
        tensor.share()
        return Unwrap.apply(self._engine, tensor.cut, tensor)

    def _join(
        self, request: Request, guard: Guard, results: list[ShardOutput], record: CallRecord
    ) -> tuple[Any, TensorJoiner]:
        layout = guard.proof.layout  # type: ignore[union-attr]
        assert layout is not None
        columns = list(zip(*(tree.leaves(result.output, _OUTPUT) for result in results), strict=True))
        joined: dict[int, Any] = {}
        if guard.can_undo:  # or else the same call has passed before
            self._require_separate([column[0][1] for column in columns], results[0])
        for column in columns:
            (path, first), join = column[0], layout.of(column[0][0])
            if type(first) in tree.ATOMS and join is Join.FIRST:
                continue
            if type(first) is not Tensor or not isinstance(join, Cut) or path.keys not in layout.blocks:
                raise Stop(f"{path} has not the batch's rows")
            each, pieces = first.shape[join.axis] // results[0].lane.size, [piece for _, piece in column]
            wanted = ((each * result.lane.size, result.lane.device) for result in results)
            is_even = [(piece.shape[join.axis], piece.device) for piece in pieces] == list(wanted)
            if not is_even or layout.outer(path, join, each) > 1 or not first.numel():
                raise Stop(f"{path} is not its lanes' parts, end to end")
            if id(first) not in joined:
                joined[id(first)] = Wrap.apply(self._engine, Cut(join.axis), *pieces)
                joined[id(first)].share()
        output = with_leaves(results[0].output, lambda leaf, _: joined.get(id(leaf), leaf))
        return output, TensorJoiner(results, request.options, record.route, self._findings, layout)

    def _require_separate(self, leaves: Sequence[Any], result: ShardOutput) -> None:
        """Only values cross between the lanes' tensors and the spread ones: no aliasing, attribute or flag does."""
        tensors = {id(leaf): leaf for leaf in leaves if isinstance(leaf, Tensor)}.values()
        if any(_state(tensor) != before for tensor, before in self._given):
            raise Stop("forward changes an argument")
        if not _has_plain_containers(result.output):
            raise Stop("an output is more than a container")
        if any(vars(own) or not _torch.is_strided(own) or _torch.is_lazy_value(own) for own in tensors):
            raise Stop("an output is more than its values")
        if any(own.requires_grad and (own.is_leaf or not torch.is_grad_enabled()) for own in tensors):
            raise Stop("forward turns gradients on")
        if any(ancestors(list(tensors))):
            raise Stop("an output was computed from another")
        older = {*result.borrowed(), *(_torch.storage_id(tensor) for tensor, _ in self._given)}
        if len(set(map(_torch.storage_id, tensors)) - older) < len(tensors):
            raise Stop("an output is a view of another tensor")


def _state(tensor: Tensor) -> Hashable:
    return tensor.shape, tensor.stride(), tensor.requires_grad, *vars(tensor)
