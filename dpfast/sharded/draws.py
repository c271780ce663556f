"""Random numbers in a user's function that runs on shards.

Each shard's follow from the output device's generator alone. That is the one which a plain tensor would draw from,
and so the one which a checkpoint restores before it recomputes.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _torch, forks
from ..lanes.randomness import separate_streams
from .geometry import Placement
from .table import Site

_MOST_REMEMBERED = 1024
_runs: dict[Hashable, _Runs] = {}
_remembering = forks.lock()


@dataclasses.dataclass
class _Runs:
    """Where a function has drawn from one state of the generator. That is one site, unless the user seeds anew."""

    sites: dict[Placement | None, Site | None]
    recomputed: bool = False


@contextlib.contextmanager
def own_draws(site: Site) -> Iterator[Callable[[], bool]]:
    """Let each shard draw numbers of its own. It gives a function that tells whether seeding has undone that."""
    home, gpus = site.origin.device, [device for device in site.where.devices if device.type == "cuda"]
    leading = _following_cpu(gpus[0]) if gpus and home.type != "cuda" else contextlib.nullcontext()
    with leading, separate_streams([home, *gpus]) as was_seeded:
        yield was_seeded


@contextlib.contextmanager
def as_first_run(fn: Callable[..., Any], tensors: Sequence[Tensor], site: Site | None) -> Iterator[Site | None]:
    """Where to run `fn`, whose tensors are at `site` now: in a recomputation, wherever it drew the first time.

    Other cuts would draw other numbers. The tensors may have been joined since, which a reentrant checkpoint does not
    notice. Its recomputation is known by the generator, which it has put back.
    """
    in_backward = _torch.backward_id() != -1
    if not in_backward and not _torch.in_function_forward() and _torch.saved_tensor_hooks() is None:
        yield site
        return
    key = _situation(fn, tensors)
    if in_backward:
        yield _recall(key, site)
        return
    yield site
    if key != _situation(fn, tensors):
        _remember(key, site and dataclasses.replace(site, origin=site.origin._replace(on_join=None)))


def _remember(key: Hashable, site: Site | None) -> None:
    with _remembering:
        runs = _runs.pop(key, None)
        _runs[key] = runs = _Runs({}) if runs is None or runs.recomputed else runs
        runs.sites[None if site is None else site.where] = site
        if len(_runs) > _MOST_REMEMBERED:
            del _runs[next(iter(_runs))]


def _recall(key: Hashable, site: Site | None) -> Site | None:
    with _remembering:
        if (runs := _runs.get(key)) is None:
            return site
        runs.recomputed = True
        return next(iter(runs.sites.values())) if len(runs.sites) == 1 else site


def _situation(fn: Callable[..., Any], tensors: Sequence[Tensor]) -> Hashable:
    forms = [(tensor.shape, tensor.device, _digest(tensor.device)) for tensor in tensors if not tensor.is_nested]
    return getattr(fn, "__qualname__", type(fn).__qualname__), *forms


@contextlib.contextmanager
def _following_cpu(device: torch.device) -> Iterator[None]:
    """Seed a GPU from the CPU's generator, and move that on if the GPU draws."""
    generator = torch.cuda.default_generators[device.index].graphsafe_get_state()  # see `separate_streams`
    state = generator.get_state()
    try:
        generator.manual_seed(_digest(torch.device("cpu")))
        yield
    finally:
        drawn = generator.get_offset()
        generator.set_state(state)
        if drawn:
            torch.rand((), device="cpu")


def _digest(device: torch.device) -> int:
    state = torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()
    return int.from_bytes(hashlib.blake2b(bytes(state.tolist()), digest_size=7).digest(), "little")
