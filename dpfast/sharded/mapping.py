"""A user's own row-wise function, run where the rows are."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _torch, tree
from .draws import as_first_run, own_draws
from .interrupts import interruptible
from .table import DeclinedError, Site, site_of
from .tensor import plain


@_torch.never_compiled
@interruptible
def map_shards(fn: Callable[..., Any], *args: Any) -> Any:
    """`fn(*args)`, run on each shard of the first sharded argument. With none, it is simply called.

    `fn` must treat rows independently and leave its arguments unchanged. A tensor with as many rows on the sharded
    axis is cut to match, and any other goes whole to each shard. `fn` returns a tensor that keeps its rows, or a
    tuple, list or dict of them, and so does this. Each shard draws random numbers of its own. If `fn` seeds
    the GPUs, they would not, so it then runs again on the joined tensors.
    """
    given = tree.opened(args, "map_shards' args")
    tensors = [leaf for leaf in _leaves(given) if isinstance(leaf, Tensor)]
    with as_first_run(fn, tensors, site_of(tensors, "map_shards")) as site:
        return fn(*args) if site is None else _map(fn, given, tensors, site)


def _map(fn: Any, given: Any, tensors: Sequence[Tensor], site: Site) -> Any:
    with _torch.no_subclass_function():
        rows = (sum(site.where.sizes),)
        try:
            parts = site.split([(t, site.dim if t.shape[site.dim : site.dim + 1] == rows else None) for t in tensors])
        except DeclinedError:
            seen = ", ".join(f"{str(tensor.layout).removeprefix('torch.')} on {tensor.device}" for tensor in tensors)
            raise ValueError(
                f"map_shards got tensors that are {seen}. Pass dense tensors on {site.origin.device}."
            ) from None
    with own_draws(site) as was_seeded:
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
        return site.assemble(shards, _axis(site, shards))


def _axis(site: Site, results: Sequence[Tensor]) -> int:
    """The axis of the results that holds the rows, or a whole multiple of them, as after `flatten`."""
    first, sizes = results[0], site.where.sizes
    alike = all(result.ndim == first.ndim and result.dtype == first.dtype for result in results)
    for exact in (True, False) if alike else ():
        for axis in sorted(range(first.ndim), key=lambda axis: axis != site.dim):
            scale = 1 if exact else first.shape[axis] // sizes[0]
            expected = [(*first.shape[:axis], scale * size, *first.shape[axis + 1 :]) for size in sizes]
            if [result.shape for result in results] == expected and (exact or axis == site.dim):
                return axis
    raise ValueError(
        f"map_shards' fn returned shapes {[list(result.shape) for result in results]} for shards of {list(sizes)} "
        "rows. It must keep the rows, in one dtype: return a value for each row, and reduce the result afterwards."
    )
