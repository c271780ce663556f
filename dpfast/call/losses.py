"""Under `micro_batch="auto"` a loss keeps one entry for each lane, so a script's own mean or sum ignores the memory."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import tree
from ..findings import FindingLog
from ..links import Route, place
from ..outputs import Join, ShardOutput
from ..plan import Plan
from ..rules import Pool
from ..runners import Task

_MEAN = 1  # as ATen numbers the reductions
_MAX_STEPS = 8  # of scaling and casting, between a likelihood and the loss


class Losses:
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
