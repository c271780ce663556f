"""Which arguments are the batch, and what each row costs.

An argument of another length gets a cut that is only a first try, which the watch then proves or stops.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from .. import tree
from ..findings import listing
from ..options import Options
from ..plan import chunk_sizes
from ..tree import DEFAULT
from .arguments import Arguments, Delivery, Leaf

_TENSORS = (Delivery.CUT, Delivery.HOST)


def fit_sizes(batch: Leaf, others: list[Leaf], arguments: Arguments, options: Options) -> int:
    """The batch's rows. `others` have another size than `batch`, which is the first argument that has rows.

    Each is cut at a multiple of the rows, or else on its own as in `nn.DataParallel`, or else not at all.
    """
    lanes = len(options.devices)
    sized = arguments.of(*_TENSORS, Delivery.ITEMS, Delivery.PACKED)
    least = min(sized, key=lambda leaf: leaf.size)
    # A few entries beside many are more likely a table than the rows, unless the user says otherwise.
    counts = least.size > lanes or least.in_dim is not DEFAULT
    rows = least.size if counts and all(_per_row(leaf, least.size) for leaf in sized) else batch.size
    as_chunks = options.balance == "chunk" and options.cost is None and options.micro_batch is None
    for leaf in sized:
        leaf.per_row = _per_row(leaf, rows) or 1
    for leaf in others:
        if _per_row(leaf, rows):
            continue
        is_chunk = as_chunks and batch.delivery is leaf.delivery is Delivery.CUT
        if is_chunk and _parts(leaf.size, lanes) == _parts(rows, lanes):
            leaf.delivery = Delivery.CHUNK
        elif leaf.delivery is Delivery.CUT and leaf.in_dim is DEFAULT and not options.legacy:
            leaf.delivery = Delivery.WHOLE
        else:
            unequal = [own for own in others if own.size == leaf.size]
            paths = [own.path for own in unequal]
            raise ValueError(
                f"{batch.path} has {batch.size} rows but {listing(paths)} {'has' if len(paths) == 1 else 'have'} "
                f"{leaf.size}, so they cannot be cut at the same rows. If every device needs all of "
                f"{listing(paths)}, pass {tree.entries(paths, None)}."
            )
    return rows


def _per_row(leaf: Leaf, rows: int) -> int:
    """Its entries for each of `rows`, or 0 if that is no whole number."""
    if leaf.size == rows:
        return 1
    return leaf.size // rows if rows and leaf.size % rows == 0 and leaf.delivery in _TENSORS else 0


def _parts(size: int, lanes: int) -> int:
    return lanes - chunk_sizes(size, lanes).count(0)


def find_batch(arguments: Arguments, options: Options) -> int | None:
    """The batch's rows, or None if nothing is cut. Each leaf of another size gets its way."""
    for leaf in arguments.of(Delivery.CUT):
        if leaf.path.keys[-1] == "num_items_in_batch" and leaf.value.shape[1:] == (1,):
            leaf.delivery = Delivery.PER_LANE  # the Hugging Face Trainer sends one row for each GPU
    sized = arguments.of(Delivery.CUT, Delivery.HOST, Delivery.ITEMS, Delivery.PACKED)
    if not sized:
        return None
    rows = sized[0].size
    return _rows_among(sized, arguments, options) if any(leaf.size != rows for leaf in sized) else rows


def _rows_among(sized: list[Leaf], arguments: Arguments, options: Options) -> int:
    column = (len(options.devices), 1)
    columns = {leaf for leaf in arguments.of(Delivery.CUT) if leaf.in_dim is DEFAULT and leaf.value.shape == column}
    batch = max(
        sized, key=lambda leaf: (leaf.size != 1 or leaf.delivery is Delivery.ITEMS, leaf.size > 0, leaf not in columns)
    )
    others = []
    for leaf in sized:
        if leaf.size == batch.size:
            continue
        if leaf in columns and leaf.axis == 0:
            leaf.delivery = Delivery.PER_LANE
        elif leaf.size <= 1 and leaf.delivery in (Delivery.CUT, Delivery.HOST):
            leaf.delivery = Delivery.WHOLE if leaf.delivery is Delivery.CUT else Delivery.HOST_WHOLE
        else:
            others.append(leaf)
    return fit_sizes(batch, others, arguments, options) if others else batch.size


def row_costs(options: Options, rows: int, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[float] | None:
    if options.cost is None or not rows:
        return None
    result = options.cost(*args, **kwargs)
    try:
        costs = [float(cost) for cost in (result.tolist() if hasattr(result, "tolist") else result)]
    except (TypeError, ValueError):
        raise TypeError(f"cost returned {result!r:.80}. It must return one number for each row.") from None
    if len(costs) != rows:
        raise ValueError(f"cost returned {len(costs)} numbers for {rows} rows. It must return one for each row.")
    if not all(cost >= 0 for cost in costs) or not math.isfinite(sum(costs)):
        raise ValueError("cost returned a negative, infinite or NaN value. Each must be finite, and 0 or more.")
    return costs
