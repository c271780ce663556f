"""Figures against their targets, and Markdown tables."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Mapping, Sequence
from typing import Literal

_RELATIONS = {"<": operator.lt, "<=": operator.le, ">=": operator.ge}


@dataclasses.dataclass(frozen=True)
class Figure:
    """One result and its target."""

    name: str
    value: float
    relation: Literal["<", "<=", ">="]
    target: float
    detail: str  # the figures behind the ratio
    judged: bool = True  # False for another reading of the same target

    @property
    def met(self) -> bool:
        return bool(_RELATIONS[self.relation](self.value, self.target))

    def record(self) -> dict[str, object]:
        return dataclasses.asdict(self) | {"met": self.met}

    def row(self) -> dict[str, object]:
        verdict = (("MISSED", "met") if self.judged else ("(would miss)", "(would meet)"))[self.met]
        value = self.value if isinstance(self.value, int) else f"{self.value:.3f}"
        target = f"{self.relation} {self.target:,g}"
        return {"Figure": self.name, "Result": value, "Target": target, "Verdict": verdict, "From": self.detail}


def verdicts(figures: Sequence[Figure]) -> str:
    judged = [figure.met for figure in figures if figure.judged]
    return f"{markdown([figure.row() for figure in figures])}\n\n{sum(judged)} of {len(judged)} targets met.".lstrip()


def markdown(rows: Sequence[Mapping[str, object]]) -> str:
    """The keys are the headings. The columns are padded, so that the table also reads well in a terminal."""
    headings = list({heading: None for row in rows for heading in row})
    cells = [headings, *([cell(row.get(heading, "")) for heading in headings] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in cells) if rows else ""


def cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.2f}" if abs(value) < 10 else f"{value:.1f}" if abs(value) < 100 else f"{value:,.0f}"
    return f"{value:,}" if isinstance(value, int) else str(value)
