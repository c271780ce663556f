"""The size of a call's batch, and a smaller call for when that does not fit."""

from __future__ import annotations

from typing import Any

from torch import nn

from .. import tree
from ..inputs import Arguments, Delivery, Leaf, find_batch, items_of, signature_of, with_rnn_axes
from ..options import Options
from .trial import Call


def rows_of(module: nn.Module, options: Options, call: Call) -> int:
    return _read(module, options, call)[1]


def halved(module: nn.Module, options: Options, call: Call) -> Call | None:
    """The first half of the rows. None if the lanes would not all get some, or the arguments cannot be shortened."""
    (arguments, rows), lanes = _read(module, options, call), len(options.devices)
    count = rows // 2 // lanes * lanes + (rows % lanes > 0)  # equal shards stay equal, and unequal ones unequal
    if count < lanes or arguments.caches or arguments.of(Delivery.PACKED, Delivery.CHUNK):
        return None

    def first(leaf: Leaf) -> Any:
        if leaf.delivery is Delivery.ITEMS:
            return tree.build(items_of(leaf, slice(0, count)), ())
        is_cut = leaf.delivery in (Delivery.CUT, Delivery.HOST)
        return leaf.value.narrow(leaf.axis, 0, count * leaf.per_row) if is_cut else leaf.value

    args, kwargs, _ = arguments.build([first(leaf) for leaf in arguments.leaves])
    return call._replace(args=args, kwargs=kwargs)


def _read(module: nn.Module, options: Options, call: Call) -> tuple[Any, int]:
    options = with_rnn_axes(options, module, call.method, call.args[0] if call.args else call.kwargs.get("input"))
    try:
        arguments = Arguments(call.args, call.kwargs, signature_of(module, call.method), options)
        return arguments, find_batch(arguments, options) or 0
    except (ValueError, TypeError):
        return None, 0
