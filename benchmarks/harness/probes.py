"""The only private parts of dpfast that the benchmarks use, besides the names in timeline/scopes.py."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from dpfast.lanes import parallel_apply
from dpfast.links import Route, transfer
from dpfast.links.issue import _pinned

_ROUTE = Route()


def new_threads() -> contextlib.AbstractContextManager[Any]:
    """Wrappers made in this block share no thread with older ones, so a profile hook for new threads reaches all."""
    return mock.patch.object(parallel_apply, "_pools", weakref.WeakValueDictionary())


def forget_rings() -> None:
    """Let go of the pinned memory that a process keeps for GPUs without peer access. No wrapper may be in use."""
    _pinned.cache_clear()


def watches(model: Any) -> int:
    """How many of a wrapper's calls have run to their end under the watch."""
    return sum(proof.watches for proof in model._pipeline._proofs._by_kind.values())


def scatter(tensors: Sequence[Tensor], devices: Sequence[torch.device], sizes: Sequence[int]) -> object:
    """As a wrapper scatters its arguments. The public function takes one tensor."""
    return transfer.scatter_many([transfer.Split(tensor, 0, sizes) for tensor in tensors], devices, _ROUTE)


def gather(groups: Sequence[Sequence[Tensor]], device: torch.device) -> object:
    return transfer.gather_many(groups, [0] * len(groups), device, _ROUTE)
