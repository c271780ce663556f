"""A user's own row-wise function, run where the rows are.

Each shard's random numbers follow from the output device's generator alone. That is the one which a plain tensor would
draw from, and so the one which a checkpoint restores before it recomputes.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _torch, forks, tree
from ..lanes.randomness import separate_streams
from ..links import streams
from ..rules import Cut, MixesRows
from .execution import Site, site_of
from .geometry import Placement
from .tensor import plain

_MOST_REMEMBERED = 1024
_runs: dict[Hashable, _Runs] = {}
_remembering = forks.lock()


@_torch.never_compiled
@streams.recovering
def map_shards(fn: Callable[..., Any], *args: Any) -> Any:
    """`fn(*args)`, run on each shard of the first sharded argument. With none, it is simply called.

    `fn` must treat rows independently and leave its arguments unchanged. A tensor with as many rows on the sharded
    axis is cut to match, and any other goes whole to each shard. `fn` returns a tensor that keeps its rows, or a
    tuple, list or dict of them, and so does this. Each shard draws random numbers of its own. If `fn` seeds
    the GPUs, they would not, so it then runs again on the joined tensors.
    """
    given = tree.opened(args, "map_shards' args")
    tensors = [leaf for leaf in _leaves(given) if isinstance(leaf, Tensor)]
    with _as_first_run(fn, tensors, site_of(tensors, "map_shards")) as site:
        return fn(*args) if site is None else _map(fn, given, tensors, site)


def _map(fn: Any, given: Any, tensors: Sequence[Tensor], site: Site) -> Any:
    with _torch.no_subclass_function():
        rows, cut = (sum(site.where.sizes),), site.cut
        try:
            parts = site.split([(t, cut if t.shape[cut.axis : cut.axis + 1] == rows else None) for t in tensors])
        except MixesRows:
            seen = ", ".join(f"{str(tensor.layout).removeprefix('torch.')} on {tensor.device}" for tensor in tensors)
            raise ValueError(
                f"map_shards got tensors that are {seen}. Pass dense tensors on {site.origin.device}."
            ) from None
    with _own_draws(site) as was_seeded:
        results = [_run(fn, given, tensors, *share) for share in zip(parts, site.where.devices, strict=True)]
        are_alike = was_seeded()
    if are_alike:
        joined = [plain(tensor, "map_shards of a function that seeds") for tensor in tensors]
        return fn(*_rebuilt(given, tensors, joined))
    columns = list(zip(*map(_leaves, results), strict=True))
    return _rebuilt(results[0], [column[0] for column in columns], [_assemble(site, column) for column in columns])


def _run(fn: Any, given: Any, tensors: Sequence[Tensor], pieces: Sequence[Tensor], device: torch.device) -> Any:
    pieces = [piece.clone() if piece is tensor else piece for piece, tensor in zip(pieces, tensors, strict=True)]
    before = _torch.versions(pieces)
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        result = fn(*_rebuilt(given, tensors, pieces))
    if before != _torch.versions(pieces):
        raise RuntimeError("map_shards' fn wrote to an argument in place. Use the out-of-place op, or clone it first.")
    return tree.opened(result, "the result of map_shards' fn")


def _leaves(opened: Any) -> list[Any]:
    return [leaf for _, leaf in tree.leaves(opened, tree.Path(""))]


def _rebuilt(opened: Any, old: Sequence[Any], new: Sequence[Any]) -> Any:
    replacements = dict(zip(map(id, old), new, strict=True))
    return tree.map_leaves(opened, lambda leaf: replacements.get(id(leaf), leaf))


def _assemble(site: Site, results: Sequence[Any]) -> Tensor | None:
    if all(result is None for result in results):
        return None
    for result in results:
        if not isinstance(result, Tensor) or result.layout != torch.strided:
            raise TypeError(f"map_shards' fn returned a {type(result).__name__}. It must return dense tensors.")
    shards = [plain(result, "map_shards") for result in results]
    with _torch.no_subclass_function():
        return site.assemble(shards, Cut(_axis(site, shards)))


def _axis(site: Site, results: Sequence[Tensor]) -> int:
    """The axis of the results that holds the rows, or a whole multiple of them, as after `flatten`."""
    first, sizes = results[0], site.where.sizes
    alike = all(result.ndim == first.ndim and result.dtype == first.dtype for result in results)
    for exact in (True, False) if alike else ():
        for axis in sorted(range(first.ndim), key=lambda axis: axis != site.cut.axis):
            scale = 1 if exact else first.shape[axis] // sizes[0]
            expected = [(*first.shape[:axis], scale * size, *first.shape[axis + 1 :]) for size in sizes]
            if [result.shape for result in results] == expected and (exact or axis == site.cut.axis):
                return axis
    raise ValueError(
        f"map_shards' fn returned shapes {[list(result.shape) for result in results]} for shards of {list(sizes)} "
        "rows. It must keep the rows, in one dtype: return a value for each row, and reduce the result afterwards."
    )


@dataclasses.dataclass
class _Runs:
    """Where a function has drawn from one state of the generator. That is one site, unless the user seeds anew."""

    sites: dict[Placement | None, Site | None]
    recomputed: bool = False


@contextlib.contextmanager
def _own_draws(site: Site) -> Iterator[Callable[[], bool]]:
    """Let each shard draw numbers of its own. It gives a function that tells whether seeding has undone that."""
    home, gpus = site.origin.device, [device for device in site.where.devices if device.type == "cuda"]
    leading = _following_cpu(gpus[0]) if gpus and home.type != "cuda" else contextlib.nullcontext()
    with leading, separate_streams([home, *gpus]) as was_seeded:
        yield was_seeded


@contextlib.contextmanager
def _as_first_run(fn: Callable[..., Any], tensors: Sequence[Tensor], site: Site | None) -> Iterator[Site | None]:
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
        _remember(key, site and site._replace(origin=site.origin._replace(on_join=None)))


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
