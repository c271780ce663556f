"""`micro_batch="auto"`: as many rows at once as fit, which is all of them if they do.

A forward that runs out of memory can be undone and tried again, but a backward cannot. So as each shard's forward ends,
with its activations still there, the room that is left must cover an estimate of what the loss and backward will add.
A call is measured like that only if its shapes are new, or the allocator's figures have moved since they last fitted.

The result must not depend on the free memory, so a loss still comes back with one entry for each lane.
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import math
from collections.abc import Callable, Collection, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch, devices, tree
from ..devices import MemoryStats
from ..errors import free_frames
from ..findings import FindingLog
from ..inputs import Shard
from ..lanes.randomness import RandomState
from ..links import Route, place
from ..options import Options
from ..outputs import Join, ShardOutput
from ..plan import Lane, Plan
from ..pystate.image import go_back
from ..replicas import Replica
from ..rules import Pool
from ..runners import Task
from ..thresholds import BUCKET_BYTES, MIB
from ..watch import Journal
from .diagnosis import is_out_of_memory

_MAX_FITS = 256
_USABLE = 0.95  # of the memory that the process can have: the allocator loses some between its blocks
_DRIFT = 0.02  # of that memory: a rise in what is allocated between calls that is no news
_LEAST = 1 / 8  # of the room, which activations may take however large the estimate for gradients is
_COPIES = 3  # of the largest activation, that a step of backward adds, and of the output, that a loss adds
_WORKSPACE = 36 * MIB  # what cuBLAS takes for a thread
_MEAN = 1  # as ATen numbers the reductions
_MAX_STEPS = 8  # of scaling and casting, between a likelihood and the loss

_current: contextvars.ContextVar[_Try | None] = contextvars.ContextVar("dpfast try", default=None)


class _RefitError(torch.OutOfMemoryError):
    """Ends a try that has the wrong number of rows. The pipeline undoes it, as it does any that lacks memory."""


@dataclasses.dataclass
class _Fit:
    """How many rows of some shapes fit, and how full each device was then."""

    sizes: tuple[int, ...]  # of all axes of the arguments
    rows: int | None
    elements: float  # of the arguments, that a lane had room for at once
    levels: dict[torch.device, MemoryStats]
    capacities: dict[torch.device, float]

    def holds(self, levels: dict[torch.device, MemoryStats]) -> bool:
        """Another program can take only memory that the allocator has given back."""
        return all(
            (then := self.levels.get(device)) is not None
            and now.allocated <= then.allocated + _DRIFT * self.capacities[device]
            and now.reserved >= then.reserved
            for device, now in levels.items()
        )


class Fitter:
    """Runs each call of one wrapper with a number for `micro_batch`, or with none."""

    def __init__(self, findings: FindingLog) -> None:
        self._findings = findings
        self.fits: dict[tuple[Hashable, tuple[int, ...]], _Fit] = {}  # by the mode of a call and its sizes
        self._rows: int | None = None  # of the last call

    def run(self, module: nn.Module, options: Options, call: Callable[[Options], Any]) -> Any:
        if options.micro_batch != "auto":
            return call(options)
        attempt = _Try(self, id(module), self._rows, None)
        while True:
            token = _current.set(attempt if options.home.type == "cuda" else None)
            try:
                return self._finish(attempt, options, call(dataclasses.replace(options, micro_batch=attempt.rows)))
            except Exception as error:
                if not is_out_of_memory(error) or (following := attempt.following()) is None:
                    raise
                free_frames(error)
            finally:
                _current.reset(token)
                attempt.close()
            if attempt.has_run:  # or else smaller blocks would be cut from its larger ones
                torch.cuda.empty_cache()
            attempt = following

    def _finish(self, attempt: _Try, options: Options, output: Any) -> Any:
        task, self._rows = attempt.task, attempt.rows
        if task is None or (task.guard.proof and task.guard.proof.stop):
            return output
        if attempt.is_measured:
            self.fits.pop(attempt.key, None)
            self.fits[attempt.key] = attempt.fit()
            if len(self.fits) > _MAX_FITS:
                del self.fits[next(iter(self.fits))]
        if len(task.plan.shards) == len(task.plan.lanes):
            return output
        seen = f'micro_batch="auto" has had a lane run its {max(task.plan.sizes)} rows {attempt.rows} at a time.'
        self._findings.note("fitted", seen, "That costs a second forward. With more memory it would not.")
        if any(isinstance(module, _torch.BatchNorm) and module.training for module in task.snapshot.modules):
            fix = "So results depend on the free memory. To fix them, give micro_batch a number."
            self._findings.warn("fitted norms", f"{seen} BatchNorm takes its statistics from those.", fix)
        return attempt.losses.by_lane(output, task, options.dim, self._findings)


def gauged(task: Task) -> Task:
    """Before a try on replicas has done anything: the task, which measures its shards if that is called for."""
    attempt = _current.get()
    return task if attempt is None or attempt.root != id(task.snapshot.root) else attempt.begin(task)


@dataclasses.dataclass(frozen=True)
class _MeasuredTask(Task):
    attempt: Any = None

    def run_on(self, replica: Replica, shard: Shard, borrowed: Callable[[], Collection[int]]) -> ShardOutput:
        return self.attempt.around(shard.lane, lambda: Task.run_on(self, replica, shard, borrowed))


class _Try:
    """One call with `rows` at a time. `before` is the try at the same call that came before it."""

    def __init__(self, fitter: Fitter, root: int, rows: int | None, before: _Try | None) -> None:
        self._fitter: Any = fitter
        self.root, self.rows = root, rows
        self.task: Task | None = None
        self.has_run = False
        self.is_chosen = before is not None  # or else `rows` is just what the last call had
        self.is_measured: bool = before is not None and before.is_measured
        self.losses = LaneLosses()
        self._limit: float = before._limit if before else math.inf  # the most rows that may yet fit
        self._allowed: list[float] = []  # the rows for which each shard had room
        self._next: tuple[int | None, ...] = ()
        self._undo = contextlib.ExitStack()
        self._capacities: dict[torch.device, float] = {}

    def begin(self, task: Task) -> Task:
        self._levels = {lane.device: MemoryStats.of(lane.device) for lane in task.plan.lanes}
        self._most = max(task.plan.sizes)
        shapes = [leaf.value.shape for leaf in task.arguments.leaves if isinstance(leaf.value, Tensor)]
        self._row = max(sum(map(math.prod, shapes)) / max(task.plan.rows, 1), 1)  # its elements
        mode = task.method, torch.is_grad_enabled(), task.snapshot.root.training, torch.is_autocast_enabled()
        self.key = (mode, *map(len, shapes)), (*task.plan.sizes, *(size for shape in shapes for size in shape))
        if not self.is_chosen:
            self.is_chosen, rows = True, self._recall()
            if rows != self.rows:
                self._next = (rows,)
                raise _RefitError
        if self.is_measured:
            self._prepare(task, is_first=self.task is None)
        self.task, self.has_run = task, True
        if not (self.is_measured or self.rows):
            return task
        return _MeasuredTask(
            **{field.name: getattr(task, field.name) for field in dataclasses.fields(task)}, attempt=self
        )

    def _recall(self) -> int | None:
        """The rows to start with."""
        fits, (mode, sizes) = self._fitter.fits, self.key
        own = fits.get(self.key)
        if own and (own.holds(self._levels) or _torch.backward_id() >= 0):  # a checkpoint needs the same cut twice
            return own.rows
        alike = [fit for (other, _), fit in fits.items() if other == mode]
        if any(not fit.rows and all(map(int.__ge__, fit.sizes, sizes)) and fit.holds(self._levels) for fit in alike):
            return None
        self.is_measured = True
        last = next((fit for fit in reversed(alike) if fit.rows), None)
        return own.rows if own else self._evenly(last.elements / self._row) if last else None

    def _prepare(self, task: Task, is_first: bool) -> None:
        """Note what is allocated, and keep what the guard would not put back."""
        segments = _segments()
        self._blocks = _blocks(segments)
        pooled = [own for own in segments if any(own["segment_pool_id"]) and not own["active_size"]]
        self._stranded = [(own["device"], own["total_size"]) for own in pooled]  # kept for some CUDA graph
        self._allowed.clear()
        trained = [own.nbytes for own in task.snapshot.tensors if own.requires_grad and _torch.is_strided(own)]
        self._gradients, self._largest = sum(trained), max(trained, default=0)
        if is_first:
            self._undo.callback(RandomState(self._levels, task.generators).restore)
        if not task.guard.can_undo:
            snapshot, proof, journal = task.snapshot, task.guard.proof, Journal()
            written = [own for own in snapshot.tensors if proof and id(own) in proof.written]
            if task.guard.is_exempt:
                given = (leaf.value for leaf in task.arguments.leaves if isinstance(leaf.value, Tensor))
                written += [*snapshot.tensors[snapshot.bounds.parameters :], *given]
                task.guard.image.token(snapshot.root)
                self._undo.callback(go_back, task.guard.image.moment())
            plain = (own for own in written if type(own) in (Tensor, nn.Parameter) and _torch.is_strided(own))
            journal.save(filter(_torch.is_dense, plain), on_host=task.guard.is_exempt)
            self._undo.callback(journal.undo)

    def around(self, lane: Lane, run: Callable[[], ShardOutput]) -> ShardOutput:
        """One shard's forward, or its recomputation once this try is over."""
        if self.task is None:
            return run()
        before = MemoryStats.of(lane.device) if self.is_measured else None
        try:
            result = run()
        except Exception as error:
            if before and is_out_of_memory(error) and lane.size > 1:
                self._shrink(lane.size - 1, lane.size / 2)
            raise
        if self.rows:
            self.losses.note(self.task, result)
        if before and lane.size:
            leaves = (leaf for _, leaf in tree.leaves(result.output, tree.Path("output")))
            allowed = self._room_for(lane, before, [leaf for leaf in leaves if isinstance(leaf, Tensor)])
            self._allowed.append(allowed)
            if allowed < lane.size > 1:
                self._shrink(lane.size - 1, allowed)
                raise _RefitError
        return result

    def _room_for(self, lane: Lane, before: MemoryStats, outputs: list[Tensor]) -> float:
        """As a shard's forward ends: how many rows its device has room for, backward included."""
        assert self.task is not None
        device, plan, now = lane.device, self.task.plan, MemoryStats.of(lane.device)
        capacity = _USABLE * devices.capacity(device)
        capacity -= sum(size for index, size in self._stranded if index == device.index)
        self._capacities[device] = capacity
        kept, room = max(now.allocated - before.allocated, 1), max(capacity - before.allocated - now.scraps, 0)
        passing = now.peak - now.allocated if now.peak > before.peak else 0
        if not any(tensor.requires_grad for tensor in outputs):  # there is no backward, and forward has fitted
            return max(lane.size, lane.size * room / (kept + passing) if passing else 0)
        nbytes = sum(tensor.nbytes for tensor in outputs if tensor.ndim and _torch.is_strided(tensor))
        fixed = _COPIES * nbytes * plan.sizes[lane.index] / lane.size
        if self._gradients:  # the lane's own, those on their way, and on the first device their sums
            fixed += self._gradients + min(self._gradients, 2 * max(self._largest, BUCKET_BYTES))
            fixed += self._gradients * (device == self.task.snapshot.home and len(plan.lanes) > 1)
            fixed += min(_WORKSPACE, capacity / 16)
        budget = max(room - fixed, _LEAST * room) / sum(other.device == device for other in plan.lanes)
        largest = kept
        if kept + _COPIES * largest > budget or self.rows:
            blocks = _blocks(_segments()) - self._blocks
            new = (size for index, _, size in blocks if index == device.index and size <= kept)
            largest = max(new, default=kept // 4)
        return lane.size * budget / (kept + max(passing, _COPIES * largest))

    def _shrink(self, limit: int, allowed: float) -> None:
        self._limit = min(self._limit, limit)
        rows = self._evenly(min(self._limit, allowed)) or limit
        self._next = (min(rows, limit, *filter(None, self._next)),)

    def _evenly(self, allowed: float) -> int | None:
        """The fewest rows that need no more micro-batches than `allowed` would. None if that is one."""
        return None if allowed >= self._most else math.ceil(self._most / math.ceil(self._most / max(int(allowed), 1)))

    def following(self) -> _Try | None:
        """After a lack of memory: undo this try and give the next, if fewer rows may help."""
        if not self._next:
            return None
        self._undo.close()
        return _Try(self._fitter, self.root, self._next[0], self)

    def fit(self) -> _Fit:
        """What the next such call starts with: after a blind halving, there may be room for more rows."""
        allowed = min(self._limit, max(min(self._allowed, default=0), self.rows or self._most))
        rows = self._evenly(allowed)
        after = {device: MemoryStats.of(device) for device in self._levels}
        levels = {device: level._replace(allocated=self._levels[device].allocated) for device, level in after.items()}
        is_tried = rows == self.rows and self._capacities.keys() == levels.keys()
        return _Fit(self.key[1], rows, allowed * self._row, levels if is_tried else {}, self._capacities)

    def close(self) -> None:
        """Micro-batches keep this object until backward."""
        self.task = self._fitter = None
        self._undo.pop_all()
        self._blocks = set()


def _segments() -> list[dict[str, Any]]:
    """Only torch's own allocator lists them."""
    return torch.cuda.memory_snapshot() if torch.cuda.get_allocator_backend() == "native" else []


def _blocks(segments: list[dict[str, Any]]) -> set[tuple[int, int, int]]:
    """The device, address and size of each allocation."""
    return {
        (segment["device"], block["address"], block["size"])
        for segment in segments
        for block in segment["blocks"]
        if block["state"] == "active_allocated"
    }


class LaneLosses:
    """One call's outputs that have an entry for each micro-batch."""

    def __init__(self) -> None:
        self._pools: dict[tuple[Any, ...], Pool | Join | None] = {}  # by the keys of their paths
        self._counts: dict[tuple[tuple[Any, ...], int], Tensor | None] = {}  # and by a shard's first row

    def note(self, task: Task, result: ShardOutput) -> None:
        """In a lane, as a shard's forward ends."""
        layout = task.guard.proof.layout if task.guard.proof else None
        for path, leaf in tree.leaves(result.output, tree.Path("output")):
            pool = layout.losses.get(path.keys) if layout else None
            if isinstance(leaf, Tensor) and (pool or not leaf.ndim):
                is_constant = layout is not None and layout.is_complete and pool is None  # such as a temperature
                self._pools[path.keys] = Join.FIRST if is_constant else pool
                self._counts[path.keys, result.lane.rows.start] = _targets(leaf) if pool is Pool.MEAN else None

    def by_lane(self, output: Any, task: Task, dim: int, findings: FindingLog) -> Any:
        """The joined output, with each lane's entries made one."""
        opened, folded = tree.opened(output, "The output") if self._pools else None, {}
        for path, leaf in tree.leaves(opened, tree.Path("output")):
            if path.keys in self._pools and isinstance(leaf, Tensor) and leaf.ndim:
                if (pool := self._pools[path.keys]) is Join.FIRST:
                    folded[id(leaf)] = leaf[: len(task.plan.lanes)]
                elif pool in (Pool.SUM, Pool.MEAN):
                    entries = leaf.chunk(len(task.plan.shards), axis := dim if leaf.ndim > 1 else 0)
                    weights = self._weights(path, task.plan, leaf.device, task.route) if pool is Pool.MEAN else None
                    folded[id(leaf)] = torch.cat(_folded(entries, weights, task.plan), axis)
                else:
                    seen = f"{path} has an entry for each micro-batch, as it is not known to be a mean or a sum."
                    findings.warn(f"entries of {path}", seen, 'Pass scalars="row_mean" or scalars="sum".')
        return tree.map_leaves(opened, lambda leaf: folded.get(id(leaf), leaf)) if folded else output

    def _weights(self, path: tree.Path, plan: Plan, device: torch.device, route: Route) -> list[Any]:
        counts = [count for shard in plan.shards if (count := self._counts[path.keys, shard.rows.start]) is not None]
        if len(counts) < len(plan.shards):
            return [shard.size for shard in plan.shards]
        return [place(count.to(torch.promote_types(count.dtype, torch.float32)), device, route) for count in counts]


def _folded(entries: tuple[Tensor, ...], weights: list[Any] | None, plan: Plan) -> list[Tensor]:
    """With no `weights`, they are summed. A mean over no targets is NaN, and counts for nothing."""
    totals = []
    for lane in plan.lanes:
        own = [at for at, shard in enumerate(plan.shards) if shard.index == lane.index]
        terms = [entries[at] for at in own]
        if weights is not None:
            total = sum(weights[at] for at in own)
            shares = [weights[at] / total for at in own]
            terms = [
                (term.masked_fill(share == 0, 0) if isinstance(share, Tensor) else term) * share
                for term, share in zip(terms, shares, strict=True)
            ]
        totals.append(torch.stack(terms).sum(0))
    return totals


def _targets(loss: Tensor) -> Tensor | None:
    """What a cross-entropy has divided by, if the loss is just one of those. Autograd has kept that number."""
    node: Any = loss.grad_fn
    for _ in range(_MAX_STEPS):
        if node is not None and node.name().startswith("NllLoss"):
            return node._saved_total_weight.detach() if node._saved_reduction == _MEAN else None
        earlier = [own for own, _ in node.next_functions if own is not None] if node else []
        node = earlier[0] if len(earlier) == 1 else None
    return None
