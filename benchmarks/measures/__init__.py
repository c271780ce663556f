"""The definition of each target on virtual GPUs. `targets.py` prints them.

Unless a measure says otherwise, the batch and the labels start on GPU 0, the loss is cross-entropy outside the model,
and a training step is zero_grad, forward, loss, backward and an SGD step. Times are medians of interleaved rounds after
a warm-up, with the cycle collector on. Counts are those of one step after the same warm-up.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from benchmarks.harness.tables import Figure

from .bounds import in_flight, pinned
from .clock import inference, replay, scaling, small_tensors, step
from .counts import busiest, calls, copies, growth, syncs, traffic
from .settings import Settings

_CLOCK = step, inference, replay, small_tensors, scaling
MEASURES: dict[str, Callable[[Settings], Iterator[Figure]]] = {
    measure.__name__.replace("_", "-"): measure
    for measure in (*_CLOCK, calls, growth, busiest, traffic, copies, syncs, pinned, in_flight)
}
