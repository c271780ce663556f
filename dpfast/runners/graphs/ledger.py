"""Counts the calls that were replayed and those that were not, and keeps captures from costing more than they save."""

from __future__ import annotations

import collections

from ...findings import FindingLog, listing
from ...pystate.guards import Refusal

# In replays: about so many save the time that a capture takes. Eager calls earn a little too, so no loss is final.
_CAPTURE_COST, _MAX_CREDIT, _EAGER_CREDIT = 24, 240, 0.1


class Ledger:
    """One wrapper's."""

    def __init__(self, findings: FindingLog) -> None:
        self.calls = self.replayed = 0
        self.eager: collections.Counter[str] = collections.Counter()  # calls, by the reason
        self._findings = findings
        self._excused: set[str] = set()
        self._credit: float = _MAX_CREDIT

    @property
    def can_capture(self) -> bool:
        return self._credit >= _CAPTURE_COST

    def captured(self) -> None:
        self._credit -= _CAPTURE_COST

    def replay(self) -> None:
        self.calls += 1
        self.replayed += 1
        self._credit = min(_MAX_CREDIT, self._credit + 1)

    def defer(self, reason: str) -> None:
        """An eager call that is part of the normal way to a capture."""
        self.calls += 1
        self.eager[reason] += 1
        self._credit = min(_MAX_CREDIT, self._credit + _EAGER_CREDIT)

    def excuses(self, name: str) -> bool:
        """Whether this is the first write to `name` that has been seen. It may be a lane that fills a cache."""
        is_first = name not in self._excused
        self._excused.add(name)
        return is_first

    def differ(self, ops: list[str]) -> None:
        """Forward has asked whether it is being captured, and has then taken another way."""
        seen = f"With graphs=True, the module runs ops that an eager call does not: {listing(ops)}."
        fix = "So a replay may be slower, and round or draw differently. Time the step without the option too."
        self._findings.warn("graphs: other ops", seen, fix)

    def refuse(self, refusal: Refusal) -> None:
        self.defer(refusal.reason)
        seen = f"graphs=True is set, but the module runs eagerly because {refusal.reason}."
        self._findings.warn(f"graphs: {refusal.cause}", seen, f"Results are the same. {refusal.fix}")
