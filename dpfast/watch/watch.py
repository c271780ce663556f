"""One forward under the watch, from the tags of its arguments to what is added to the proof."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .. import _torch, tree
from ..inputs import Arguments, Delivery, Leaf, Shard
from ..lanes.randomness import RandomState
from ..outputs import Join, OutputLayout
from ..plan import Plan, chunk_sizes
from ..pystate import trace
from ..pystate.image import Image
from ..replicas import ModuleSnapshot, Replica
from ..rules import Cut, Pool
from .agreement import Agreement
from .count import Count
from .frames import Frames
from .functions import EndOfProbe, Functions
from .journal import Journal
from .operators import Operators
from .path import Trail
from .proof import Proof
from .stop import Abort, Stop, Unproven
from .tags import Batch, Entry, Own, Partial, Rows, Tainted, storage_of
from .vetted import computes_with_sizes, mark_packed
from .watched import Subtree, Watched


class Watch:
    """Serves the first shard of one call."""

    def __init__(
        self,
        snapshot: ModuleSnapshot,
        replica: Replica,
        plan: Plan,
        image: Image,
        journal: Journal,
        agreement: Agreement,
        trail: Trail,
        loosen: Callable[[], None],
        pools_batchnorm: bool,
    ) -> None:
        self._snapshot, self._replica, self._plan, self._image = snapshot, replica, plan, image
        batch = Batch((*dict.fromkeys(shard.size for shard in plan.shards), plan.rows))
        self.seen = Watched(batch, replica.tensors, snapshot.bounds.parameters, journal, replica.lane.device)
        self.seen.is_subtree = type(snapshot.root) is Subtree
        self.functions = Functions(self.seen, image, agreement, trail, pools_batchnorm)
        self._operators = Operators(self.seen)
        self._frames = Frames(self.seen, image, loosen)
        self.has_probed = False

    def mark(self, arguments: Arguments, shard: Shard, proof: Proof) -> None:
        seen, cached = self.seen, arguments.cached_leaves()
        self.functions.proof = proof
        for at, (leaf, value) in enumerate(zip(arguments.leaves, shard.values, strict=True)):
            for tensor in _tensors(value):
                seen.tags.set_apart(tensor)
                if at in cached:  # the joiner brings a cache up to date
                    seen.journal.made(tensor)
                    seen.cached.add(id(storage_of(tensor)))
                else:
                    seen.arguments.add(id(storage_of(tensor)))
            if isinstance(value, Tensor) and value is not leaf.value and at not in cached:
                seen.pieces[id(value)] = value
            if not seen.is_alone:
                self._mark(leaf, value)
        for table in self._image.by_device:  # as captum's hooks have, which were written for replicas
            first, *others = map(_tensors, table.values())
            if not all(len(first) == len(other) and all(map(_is_copy, first, other)) for other in others):
                seen.entries.update(id(storage_of(own)) for own in _tensors(table.get(self._replica.lane.device)))

    def _mark(self, leaf: Leaf, value: Any) -> None:
        seen, lanes = self.seen, len(self._plan.sizes)
        if leaf.delivery is Delivery.PER_LANE or (leaf.delivery is Delivery.CHUNK and leaf.size == lanes):
            seen.tags.mark(value, Entry())
            seen.has_entries = True
        elif leaf.delivery is Delivery.CHUNK:
            sizes = dict.fromkeys(size for size in chunk_sizes(leaf.size, lanes) if size)
            seen.tags.mark(value, Rows(Cut(leaf.axis), Batch((*sizes, leaf.size))))
        elif leaf.delivery in (Delivery.CUT, Delivery.HOST):
            seen.tags.mark(value, Rows(Cut(leaf.axis), seen.batch))
        elif leaf.delivery is Delivery.PACKED:
            mark_packed(value, seen.batch, seen.tags)
        elif leaf.delivery is Delivery.ITEMS:
            seen.has_items = True
            items = enumerate(value) if isinstance(value, (list, tuple)) else [(None, value)]
            for item, member in items:
                for tensor in _tensors(member):
                    seen.tags.mark(tensor, Own(item))

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self.seen.base, before = sys._getframe(), self._forms()
        try:
            with self._observing():
                output = function(*args, **kwargs)
        finally:
            self.seen.base = None
        if self.seen.has_scripts and not self.seen.is_exempt and any(map(computes_with_sizes, self._image.scripts)):
            raise Stop("TorchScript computes with a size, which may be the batch's")
        if not self.seen.is_exempt and (name := self._image.untracked_write()):
            raise Stop(f"forward writes to {name}, which is too large to compare in each call")
        if self.functions.changed - self._image.changed():  # it has put shared state back, which other lanes would see
            self.functions.has_switched = True
        proof = None if self.seen.is_exempt or self.seen.is_subtree else self.functions.proof
        if proof is not None and not proof.changes_arguments and self._forms() != before:
            if any(map(_torch.users_class, self.seen.pieces.values())):  # a piece has no room for a second class
                raise Stop("forward changes an argument of a subclass in place")
            proof.changes_arguments = True
            raise Unproven
        return output

    def _forms(self) -> list[Any]:
        pieces = self.seen.pieces.values()
        return [
            (own.requires_grad, own.is_leaf, _torch.is_strided(own) and (own.shape, own.stride())) for own in pieces
        ]

    @contextlib.contextmanager
    def _observing(self) -> Iterator[None]:
        """Whatever forward has made of an Abort, the first cause is what counts."""
        seen = self.seen
        try:
            with (
                trace.paused(),  # its callbacks and finalizers would be taken for forward's own code
                _torch.pushed_modes([self.functions.mode], [self._operators.mode]),
                self._frames.following(),
            ):
                yield
        except (Abort, Exception) as error:
            if isinstance(error, IndexError) and seen.has_entries:
                seen.stopped = seen.stopped or Stop(
                    "forward takes several entries of a table that has one for each lane"
                )
            if seen.stopped is None and self.functions.overruled is None:
                raise
        if self.functions.overruled is not None:
            raise self.functions.overruled
        if seen.stopped is not None:
            raise seen.stopped
        if seen.doubted and not (seen.is_exempt or seen.has_kernels or seen.has_items):
            raise seen.doubted

    def probe(self) -> None:
        """Follow the backward of each of the user's autograd Functions. That spoils them, so the call starts again."""
        seen, self.functions.is_probing = self.seen, True
        while seen.applied:
            node, forms = seen.applied.popitem()
            self.has_probed = True
            count = len(inspect.signature(_torch.function_of(node).backward).parameters) - 1
            gradients: list[Tensor | None] = [None] * max(count, max(forms) + 1)
            for at, (shape, dtype, device, tag) in forms.items():
                gradient = gradients[at] = torch.ones(shape, dtype=dtype, device=device)
                seen.journal.made(gradient)
                seen.tags.memory(gradient).is_measure = True
                # Of a result that is the same in all lanes, each has only its own rows' term of the gradient.
                term = Partial(Pool.SUM, False) if self._sees_all_rows() else None
                seen.tags.mark(gradient, None if type(tag) is Partial else tag or term)
            random = RandomState(others=self._image.generators)
            with self._observing(), contextlib.suppress(EndOfProbe), torch.no_grad():
                try:
                    results = node.apply(*gradients)
                except Exception:  # noqa: BLE001 - it is left to the real backward pass, unless the probe is at fault
                    if len(forms) < len(gradients):
                        seen.stop(f"{type(node).__name__} cannot be followed, since one of its results is not used")
                    continue
                with _torch.no_functions():
                    self._require_terms(node, results if isinstance(results, tuple) else (results,))
            if self._image.mentions("random") and random.moved() & {"python", "numpy", *self._image.generators}:
                raise Stop(f"{type(node).__name__} draws random numbers on the host, once for the whole batch")

    def _sees_all_rows(self) -> bool:
        """Whether a tensor with no tag is known to be the same in all lanes."""
        return not (self.seen.has_kernels or self.seen.has_items or self.seen.is_alone)

    def _require_terms(self, node: Any, results: Sequence[Any]) -> None:
        """Autograd adds up what the lanes' backward gives, unless that has rows."""
        for result, is_needed in zip(results, node.needs_input_grad, strict=False):
            if is_needed and isinstance(result, Tensor):
                self.seen.use(result, is_read=True)
                tag = self.seen.tags.of(result)
                if type(tag) is Partial and not (tag.pool is Pool.SUM and tag.is_exact):
                    self.seen.stop(f"{type(node).__name__} takes a statistic of the batch")
                if tag is None and self._sees_all_rows() and result.to_dense().any():
                    self.seen.stop(f"{type(node).__name__} gives a gradient that every lane would add again")

    def fault_in(self, value: Any, is_shared: bool) -> str | None:
        """Why a value that this lane has left behind cannot be kept. One that `is_shared` is kept just as it is."""
        replica, tags = self._replica, self.seen.tags
        for own in self._image.inside(value):
            if self.seen.counts.shows_in(own):
                return "the batch size"
            if hasattr(type(own), "__next__") and not self._image.knows(own):
                return "an iterator"
            if type(own) is int and replica.is_copy(own):
                return "the id of a submodule or a weight"
            if issubclass(type(own), Tensor):
                if self.seen.is_subtree and id(storage_of(own)) in self.seen.arguments:
                    return "an argument"
                if tags.of(own) is not None:
                    return "what it has computed from the rows"
                if issubclass(type(own), nn.Parameter) and not self._is_old(own):
                    return "a new parameter"
                if is_shared and replica.is_copy(id(own)):
                    return "a weight"
            elif issubclass(type(own), nn.Module) and not self._image.knows(own):
                return "a new layer" if replica.original_of(own) is own else "a submodule"
        return None

    def _is_old(self, tensor: Tensor) -> bool:
        return id(tensor) in self.seen.places or not self.seen.journal.is_new(tensor)

    def layout(self, output: Any) -> OutputLayout:
        """How to join each leaf of the opened output."""
        layout, shows_in = OutputLayout(is_complete=not self.seen.has_items), self.seen.counts.shows_in
        for node in tree.nodes(output):
            for name, own in node.extras().items():
                if self._hides_rows(own) or any(map(shows_in, self._image.inside(own))):
                    raise Stop(f"the attribute {name} of the {type(node.source).__name__} that it returns has rows")
        for path, leaf in tree.leaves(output, tree.Path("output")):
            if isinstance(leaf, Tensor):
                self.seen.use(leaf, is_read=True)
                self.seen.note_function(leaf)
                self._require_only_values(leaf, path)
                join = layout.joins[path.keys] = self._join_of(leaf)
                if isinstance(join, Cut) and self._has_own_rows(leaf):
                    layout.joins[path.keys] = Cut(join.axis)
                    layout.blocks[path.keys] = {leaf.shape[join.axis] // self.seen.batch.rows: join.outer}
                if layout.joins[path.keys] is Join.LANES and type(tag := self.seen.tags.of(leaf)) is Partial:
                    layout.losses[path.keys] = tag.pool
            elif type(leaf) is Count and leaf.grows_as(1):
                layout.joins[path.keys] = Join.SUM
            elif not isinstance(leaf, PackedSequence) and any(map(shows_in, self._image.inside(leaf))):
                layout.joins[path.keys] = "it depends on the batch size"
            elif layout.is_complete and not isinstance(leaf, PackedSequence) and self._hides_rows(leaf):
                layout.joins[path.keys] = "it holds what each lane has its own of"
            else:
                layout.joins[path.keys] = Join.FIRST if layout.is_complete else Join.LANES
        return layout

    def _require_only_values(self, tensor: Tensor, path: tree.Path) -> None:
        """The caller gets a copy of the rows."""
        has_rows = type(self.seen.tags.of(tensor)) is Rows or (self.seen.is_alone and tensor.ndim)
        if has_rows and self.seen.journal.is_new(tensor):
            if tensor.requires_grad and tensor.is_leaf:
                raise Stop(f"{path} is a leaf, by which the caller may differentiate")
            if type(tensor) is Tensor and vars(tensor):
                raise Stop(f"{path} has attributes")

    def _hides_rows(self, value: Any) -> bool:
        """As a closure, a set or a view of a dict may. No walk can see into an iterator."""
        return any(
            hasattr(type(own), "__next__")
            or (isinstance(own, Tensor) and self.seen.tags.of(own) is not None)
            or (isinstance(own, nn.Module) and self._replica.is_copy(id(own)))
            for own in self._image.inside(value)
        )

    def _has_own_rows(self, tensor: Tensor) -> bool:
        """The call's, and not another argument's or those that a mask has picked."""
        tag = self.seen.tags.of(tensor)
        return type(tag) is Rows and tag.batch is self.seen.batch and tag.batch.rows > 0

    def _join_of(self, tensor: Tensor) -> Cut | Join | str:
        tag = self.seen.tags.of(tensor)
        if type(tag) is Rows:
            is_plain = tag.batch.is_ordered and not tag.numbers
            return tag.cut if is_plain else "its rows are numbered or ordered within each lane"
        if type(tag) is Partial:
            if tag.is_exact and tag.is_loss and tag.pool not in (Pool.MAX, Pool.MIN):
                return Join.LANES
            return Join.SUM if tag.is_exact and tag.pool is Pool.SUM else "it is a statistic of the batch"
        if type(tag) is Tainted:
            return tag.reason
        return Join.FIRST if tag is None and tensor.ndim and not self.seen.has_items else Join.LANES

    def record(self, proof: Proof, layout: OutputLayout | None) -> None:
        seen, tensors = self.seen, self._snapshot.tensors
        meetings = {} if seen.is_exempt else {site: how for site, how in self.functions.meetings.items() if how}
        if seen.is_subtree and (seen.is_distorted or seen.has_kernels):
            raise Stop("forward runs code that the watch cannot follow")
        if seen.is_subtree and (seen.rebound or any(at < self._snapshot.bounds.parameters for at in seen.written)):
            raise Stop("forward writes to a weight")
        if meetings and seen.is_distorted:
            raise Stop("compiled code has a branch that depends on the batch, or one random draw for all of it")
        if "cuda" in meetings.values() and len({_kind_of(lane.device) for lane in self._plan.lanes}) > 1:
            raise Stop("one random draw serves the whole batch, and GPUs of different kinds would not repeat it")
        if layout is not None and proof.layout is not None:
            if any(proof.layout.joins.get(keys, join) != join for keys, join in layout.joins.items()):
                proof.forget_paths()
            else:
                layout.joins |= proof.layout.joins
                for keys, known in proof.layout.blocks.items():
                    layout.blocks[keys] = known | layout.blocks.get(keys, {})
                layout.losses = proof.layout.losses | layout.losses
        proof.watches += 1
        proof.layout, proof.is_exempt = layout, seen.is_exempt
        proof.weighs_size |= seen.counts.has_met_number
        proof.is_distorted |= seen.is_distorted
        if seen.has_kernels:
            seen.beyond_ops("has kernels of its own")
        if proof.changes_arguments:
            seen.beyond_ops("changes an argument in place")
        proof.needs_python = proof.needs_python or seen.needs_python
        proof.steps |= self.functions.steps
        proof.meetings |= meetings
        draws = any(isinstance(how, str) for how in meetings.values())  # forward may branch on what it has drawn
        proof.is_restless |= draws or (seen.reads_state and not seen.has_items)
        proof.written.update(id(tensors[at]) for at in seen.written)
        proof.rebound.update(id(tensors[at]) for at in seen.rebound)

    def close(self) -> bool:
        """Whether the run must be thrown away, although it has shown that replicas are right."""
        self.seen.tags.clear()
        self.seen.applied.clear()
        return self.seen.counts.close() or self.has_probed or self.seen.is_distorted

    def release(self) -> None:
        """The modes lead back to their owners, so without this only the collector would free them."""
        self.functions.mode = self._operators.mode = None  # type: ignore[assignment]
        self.seen.pieces.clear()
        self.seen.counts.close()


def _is_copy(first: Tensor, other: Tensor) -> bool:
    return not first.requires_grad and _torch.is_strided(first) and torch.equal(first.cpu(), other.cpu())


def _kind_of(device: torch.device) -> Any:
    """How a GPU's kernels deal random numbers to their threads follows from this."""
    properties = torch.cuda.get_device_properties(device)
    return properties.multi_processor_count, properties.max_threads_per_multi_processor


def _tensors(value: Any) -> list[Tensor]:
    leaves = (leaf for _, leaf in tree.leaves(tree.opened(value, "The input"), tree.Path("")))
    listed = (own for leaf in leaves for own in (leaf if isinstance(leaf, PackedSequence) else [leaf]))
    return [own for own in listed if isinstance(own, Tensor)]
