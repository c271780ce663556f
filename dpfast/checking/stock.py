"""What `nn.DataParallel` gets wrong, although dpfast's defaults get it right."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import nn

from .. import tree
from ..findings import Finding
from ..inputs import Arguments, Delivery, Leaf, find_batch, signature_of, with_rnn_axes
from ..options import Options
from ..plan import chunk_sizes
from ..tree import DEFAULT, Node
from .trial import Call, Trial

_FIX = "dpfast gets this right with no option: use FastDataParallel, or python -m dpfast run."


def stock_faults(module: nn.Module, options: Options, call: Call) -> Iterator[Finding]:
    """An argument that `in_dims` names is left out: its owner has moved on from `nn.DataParallel`."""
    own = with_rnn_axes(options, module, call.method, call.args[0] if call.args else call.kwargs.get("input"))
    try:
        arguments = Arguments(call.args, call.kwargs, signature_of(module, call.method), own)
        rows = find_batch(arguments, own) or 0
    except (ValueError, TypeError):
        return  # the wrapper raises it too, and the trial reports that
    roots = {path.keys[0]: value for path, value in arguments.opened}
    for leaf in arguments.leaves if rows > 1 else ():
        if leaf.rule is DEFAULT or own.in_dims is not options.in_dims:
            words = _fault(leaf, _closed(roots[leaf.path.keys[0]], leaf.path.keys[1:]), rows, options)
            if words:
                yield Finding(f"nn.DataParallel {words}", _FIX)


def lost_writes(trial: Trial) -> list[Finding]:
    """dpfast keeps what all lanes assign alike, such as a count of steps, and `legacy` shows whether that matters."""
    faults = trial.faults(trial.run({"legacy": True})) if trial.expected.scratch or trial.expected.state else []
    return [Finding(f"nn.DataParallel loses what forward assigns. {fault.words}", _FIX) for fault in faults[:1]]


def _fault(leaf: Leaf, container: Any, rows: int, options: Options) -> str | None:
    if container is not None:
        return f"does not open a {type(container).__name__}, so each GPU gets all of it, unmoved."
    if leaf.delivery is Delivery.PACKED:
        return f"cuts the packed {leaf.path} along time, not by sequence."
    if leaf.delivery is Delivery.WHOLE and leaf.size == 1:
        return f"can give the one row of {leaf.path} to one GPU only, and drops the other GPUs' rows of the batch."
    if leaf.delivery is Delivery.WHOLE and getattr(leaf.value, "ndim", None) == 0:
        return f"refuses {leaf.path}, which has no axis to cut."
    if leaf.delivery is Delivery.CUT and leaf.axis != options.dim % leaf.value.ndim:
        return f"cuts {leaf.path} on axis {options.dim}, but the RNN has its batch on axis {leaf.axis}."
    lanes = len(options.devices)
    if leaf.delivery is Delivery.CUT and chunk_sizes(leaf.size, lanes)[0] != chunk_sizes(rows, lanes)[0] * leaf.per_row:
        return f"cuts the {leaf.size} entries of {leaf.path} at other places than the {rows} rows that they belong to."
    return None


def _closed(value: Any, keys: tuple[Any, ...]) -> Any:
    """The first container on the way to a leaf that is no tuple, list or dict, which are all that it opens."""
    while type(value) is Node:
        if not isinstance(value.source, (tuple, list, dict)) or value.kind is tree.Kind.CUSTOM:
            return value.source
        if not keys:
            break
        value, keys = value.children[list(value.keys).index(keys[0])], keys[1:]
    return None
