"""Other inputs, made from the rows of the user's own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .. import sharded, tree
from ..findings import FindingLog
from ..inputs import Arguments, Delivery, Leaf, Signature, find_batch, items_of
from ..options import Options
from .trial import Call

_TENSORS = (Delivery.CUT, Delivery.HOST)


def first_rows(call: Call, signature: Signature, options: Options, count: int) -> Call | None:
    """None if there are no more rows than `count`, or if it is in doubt which arguments are the batch."""
    arguments, rows = _read(call, signature, options)
    if rows <= count:
        return None
    lanes = len(options.devices)
    if count >= 2 * lanes:  # equal shards stay equal, and unequal ones unequal
        count -= count % lanes + (rows % lanes > 0)

    def first(leaf: Leaf) -> Any:
        if leaf.delivery is Delivery.ITEMS:
            return tree.build(items_of(leaf, slice(0, count)), ())
        return leaf.value.narrow(leaf.axis, 0, count * leaf.per_row) if leaf.delivery in _TENSORS else leaf.value

    return _changed(call, arguments, first)


def with_other_rows(call: Call, signature: Signature, options: Options) -> tuple[Call, int] | None:
    """The call with its first row in the place of every row, and the number of its rows."""
    arguments, rows = _read(call, signature, options)
    if rows < 2 or arguments.of(Delivery.ITEMS):
        return None

    def repeated(leaf: Leaf) -> Any:
        if leaf.delivery not in _TENSORS:
            return leaf.value
        return torch.cat([sharded.plain(leaf.value).narrow(leaf.axis, 0, leaf.per_row)] * rows, leaf.axis)

    return _changed(call, arguments, repeated), rows


def _read(call: Call, signature: Signature, options: Options) -> tuple[Any, int]:
    findings = FindingLog(quiet=True)
    try:
        arguments = Arguments(call.args, call.kwargs, signature, options)
        rows = find_batch(arguments, options) or 0
    except (ValueError, TypeError):
        return None, 0
    return arguments, 0 if findings.warnings() or arguments.of(Delivery.PACKED) or arguments.caches else rows


def _changed(call: Call, arguments: Arguments, change: Callable[[Leaf], Any]) -> Call:
    args, kwargs, _ = arguments.build([change(leaf) for leaf in arguments.leaves])
    return call._replace(args=args, kwargs=kwargs)
