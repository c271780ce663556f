"""The node of the autograd graph that is running, and the pass that it belongs to."""

from __future__ import annotations

from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from .fallback import SLOWER, private

_C: Any = torch._C

ACCUMULATING = 2**64 - 1  # the priority that torch gives a node which stores a leaf's gradient


@private("torch._C._functions.AccumulateGrad", otherwise=lambda: None, without=SLOWER)
def next_accumulators() -> tuple[int, list[Any]] | None:
    """The running node's priority, and those of the nodes after it that store a leaf's gradient.

    None if no node is running, or if it or one after it is written in Python.
    """
    node = _C._current_autograd_node()
    if node is None or isinstance(node, BackwardCFunction):
        return None
    accumulators = []
    for own, _ in node.next_functions:
        if type(own) is _C._functions.AccumulateGrad:
            accumulators.append(own)
        elif isinstance(own, BackwardCFunction):
            return None
    return node._sequence_nr(), accumulators


@private("torch.autograd._is_checkpoint_valid", otherwise=lambda: False, without=SLOWER)
def stores_gradients() -> bool:
    """In a backward pass: whether it stores all gradients in `.grad`, and returns none."""
    return torch.autograd._is_checkpoint_valid()
