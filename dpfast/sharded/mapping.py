"""A user's own row-wise function, run where the rows are."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch import never_compiled, version
from . import _torch
from .table import Call, DeclinedError, Site, replace_tensors
from .tensor import placement


@never_compiled
def map_shards(fn: Callable[..., Any], *args: Any) -> Any:
    """`fn(*args)`, run on each shard of the first sharded argument. With none, it is simply called.

    `fn` must treat rows independently and leave its arguments unchanged. A tensor with as many rows on the sharded
    axis is cut to match, and any other goes whole to each shard. `fn` returns a tensor that keeps its rows, or a
    tuple, list or dict of them, and so does this.
    """
    call = Call(fn, args, {}, "map_shards")
    tensors = call.tensors
    if all(placement(tensor) is None for tensor in tensors):
        return fn(*args)
    with _torch.no_subclass_function():
        site = call.site(*tensors)
        rows = (sum(site.where.sizes),)
        try:
            parts = site.split([(t, site.dim if t.shape[site.dim : site.dim + 1] == rows else None) for t in tensors])
        except DeclinedError:
            seen = ", ".join(f"{str(tensor.layout).removeprefix('torch.')} on {tensor.device}" for tensor in tensors)
            raise ValueError(
                f"map_shards got tensors that are {seen}. Pass dense tensors on {site.origin.device}."
            ) from None
    results = [_run(fn, args, tensors, *share) for share in zip(parts, site.where.devices, strict=True)]
    return _assemble(site, results)


def _run(fn: Any, args: Any, tensors: Sequence[Tensor], pieces: Sequence[Tensor], device: torch.device) -> Any:
    found = dict(zip(map(id, tensors), pieces, strict=True))
    watched = [piece for piece in pieces if not piece.is_inference()]
    before = [version(piece) for piece in watched]
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        result = fn(*replace_tensors(args, lambda tensor: found[id(tensor)]))
    if before != [version(piece) for piece in watched]:
        raise RuntimeError("map_shards' fn wrote to an argument in place. Use the out-of-place op, or clone it first.")
    # A result must not share memory with an argument: a CPU scalar is passed as it is, and may be written to later.
    return replace_tensors(result, lambda t: t.clone() if any(_torch.shares_storage(t, p) for p in pieces) else t)


def _assemble(site: Site, results: Sequence[Any]) -> Any:
    first = results[0]
    if isinstance(first, dict):
        return {key: _assemble(site, [result[key] for result in results]) for key in first}
    if isinstance(first, (tuple, list)):
        items = [_assemble(site, parts) for parts in zip(*results, strict=True)]
        return type(first)(*items) if hasattr(first, "_fields") else type(first)(items)
    if not isinstance(first, Tensor) or first.layout != torch.strided:
        raise TypeError(f"map_shards' fn returned a {type(first).__name__}. It must return dense tensors.")
    with _torch.no_subclass_function():
        return site.assemble([result.resolve_conj().resolve_neg() for result in results], _axis(site, results))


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
