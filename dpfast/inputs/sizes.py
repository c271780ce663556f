"""Arguments whose length is not the batch's. Their cut is a first try, which the watch then proves or stops."""

from __future__ import annotations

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
    counts = least.size > lanes or least.rule is not DEFAULT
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
        elif leaf.delivery is Delivery.CUT and leaf.rule is DEFAULT and not options.legacy:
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
