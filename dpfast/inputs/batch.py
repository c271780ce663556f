"""Which arguments are the batch, and what each row costs."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ..options import Options
from ..tree import DEFAULT
from .arguments import Arguments, Delivery, Leaf
from .sizes import fit_sizes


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
    columns = {leaf for leaf in arguments.of(Delivery.CUT) if leaf.rule is DEFAULT and leaf.value.shape == column}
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
