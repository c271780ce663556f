"""What a wrapper's calls did over a whole run, in bounded memory and with no wait for a device."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from .. import _torch, forks
from ..findings import FindingLog
from ..options import Options
from ..plan import Plan
from .record import CallRecord, Stopwatch

_KEPT = 16  # calls of each kind
_BACKWARD_COST = 2  # in forward passes


class Figures(NamedTuple):
    """One call's. `phases` and `traffic` go on changing until its backward has ended."""

    plan: Plan
    watches: Sequence[Stopwatch]
    phases: Mapping[str, float]
    traffic: Mapping[tuple[torch.device, torch.device], int]
    gathered_bytes: int


@dataclasses.dataclass
class Kind:
    """Calls that agree in whether they record gradients, and within a factor of 2 in their rows."""

    recent: collections.deque[Figures] = dataclasses.field(default_factory=lambda: collections.deque(maxlen=_KEPT))
    calls: int = 0
    work: int = 0
    normalises: bool = False  # BatchNorm takes statistics from the rows


class History:
    """It holds no module and no tensor, so it may outlive its wrapper."""

    def __init__(self, options: Options, findings: FindingLog) -> None:
        self.findings = findings
        self._lock = forks.lock()
        self.restart(options)

    def restart(self, options: Options) -> None:
        """Forget the calls so far, since other options are now in force."""
        with self._lock:
            self.options = dataclasses.replace(options, cost=None)  # a function may lead to the module
            self.last: Figures | None = None
            self.calls = self.replayed = self.followed = 0
            self.not_followed: dict[str, int] = {}
            self.row_range = (0, 0)
            self.not_replayed: dict[str, int] = {}
            self.ran_once: dict[str, int] = {}
            self.joined: Collection[str] = ()
            self._kinds: dict[tuple[bool, int], Kind] = collections.defaultdict(Kind)

    def add(
        self, record: CallRecord, module: nn.Module, graphs: Any, ran_once: str | None, joined: Collection[str]
    ) -> None:
        """Note a call that has just ended. `graphs` is what counts the replayed calls, or None.

        `ran_once` is the reason if it did, and `joined` has the ops that such calls, or their backward, have joined.
        """
        rows, trains = record.plan.rows, torch.is_grad_enabled()
        with self._lock:
            self.last = Figures(record.plan, record.watches, record.phases, record.route.traffic, record.gathered_bytes)
            low, high = self.row_range if self.calls else (rows, rows)
            self.calls, self.row_range = self.calls + 1, (min(low, rows), max(high, rows))
            self.joined = joined
            if ran_once is not None:
                self.ran_once[ran_once] = self.ran_once.get(ran_once, 0) + 1
            self.followed += record.has_followed
            if record.obstacle:
                self.not_followed[record.obstacle] = self.not_followed.get(record.obstacle, 0) + 1
            if graphs is not None:
                self.replayed, self.not_replayed = graphs.replayed, dict(graphs.eager)
            kind = self._kinds[trains, rows.bit_length()]
            kind.recent.append(self.last)
            kind.calls += 1
            kind.work += rows * (1 + trains * _BACKWARD_COST)
            if kind.calls.bit_count() == 1:  # ever more rarely, since it walks the module
                kind.normalises = any(isinstance(m, _torch.BatchNorm) and m.training for m in module.modules())

    def typical(self) -> tuple[Kind, list[Figures]]:
        """The kind of call that did the most work, and those of its recent calls that have its commonest split."""
        with self._lock:
            kind = max(self._kinds.values(), key=lambda kind: kind.work)
            splits = collections.Counter(call.plan.sizes for call in reversed(kind.recent))
            usual = max(splits, key=lambda sizes: (splits[sizes], sum(sizes)))
            return kind, [call for call in kind.recent if call.plan.sizes == usual]
