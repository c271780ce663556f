"""A split against one device, with chance and rounding ruled out; and the options that close a gap."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ..call.diagnosis import is_out_of_memory
from ..errors import free_frames
from .outcome import Difference, Outcome
from .precision import finer_trials
from .trial import ONCE, Trial, Way


class Comparison(NamedTuple):
    """`trial` and `outcome` are in the module's own precision, and `differences` in the finest that was needed."""

    trial: Trial
    outcome: Outcome
    differences: list[Difference]
    is_repeatable: bool = True  # or else two runs on one device differ too

    @property
    def faults(self) -> list[Difference]:
        return [difference for difference in self.differences if difference.words]

    @property
    def size(self) -> float:
        return max((difference.size for difference in self.differences), default=0.0)


class Mend(NamedTuple):
    """Options that were run, and gave one device's results."""

    options: dict[str, Any]
    outcome: Outcome


def compare(trial: Trial, way: Way) -> Comparison:
    return settle(trial, way, trial.run(way))


def settle(trial: Trial, way: Way, outcome: Outcome) -> Comparison:
    """`outcome` is that of `way`."""
    if _is_chance(trial, way, outcome):
        calm = trial.varied(evaluates=True) if trial.draws else None
        if calm is None or _is_chance(calm, way, again := calm.run(way)):
            return Comparison(trial, outcome, trial.differences(outcome), is_repeatable=False)
        trial, outcome = calm, again
    return _unrounded(trial, way, outcome)


def find_mend(trial: Trial, tried: Way) -> Mend | None:
    """The least that makes dpfast right on this call, and fits. `tried` is known not to."""
    for changes in _candidates(trial):
        own = vars(trial.options)
        options = {name: value for name, value in changes.items() if value != own[name]}
        try:
            if options != tried and not (found := _unrounded(trial, options, trial.run(options))).faults:
                return Mend(options, found.outcome)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            free_frames(error)
    return None


def _is_chance(trial: Trial, way: Way, outcome: Outcome) -> bool:
    return bool(trial.faults(outcome)) and outcome.error is None and not trial.is_repeatable(way, outcome)


def _candidates(trial: Trial) -> Iterator[Mapping[str, Any]]:
    least: dict[str, Any] = {"legacy": False}
    if trial.has_batchnorm and not trial.options.whole_batch:
        least |= {"sync_batchnorm": True, "micro_batch": None}
    yield least
    if trial.options.scalars == "stack" and any(not own.ndim for own in trial.expected.numbers.values()):
        yield least | {"scalars": "row_mean"}
    yield {"legacy": False, **ONCE}


def _unrounded(trial: Trial, way: Way, outcome: Outcome) -> Comparison:
    """An error, a wrong shape or an overflow is no rounding, even if float64 does not have it."""
    found = Comparison(trial, outcome, trial.differences(outcome))
    for making in finer_trials(trial) if found.faults and math.isfinite(found.size) else ():
        # Forward may fail in any way on a dtype that it was not written for.
        with contextlib.suppress(Exception), making as finer:
            if (again := finer.run(way)).error is None:
                return found._replace(differences=finer.differences(again))
    return found
