"""`nn.DataParallel` as a way to split a trial's call, and the arguments that it cuts wrongly."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from .. import _torch, tree
from ..inputs import Arguments, Delivery, Leaf, find_batch, signature_of, with_rnn_axes
from ..options import Options
from ..plan import chunk_sizes
from ..tree import DEFAULT, Node
from ..wrapper import FastDataParallel
from .trial import Invocation, Split

LEGACY = {"legacy": True}  # it stands in for torch's own code where there are no two GPUs


def by_own_code(model: FastDataParallel[Any], forward: Callable[..., Any]) -> Split:
    """`forward` is that of `nn.DataParallel`, or of a subclass. It needs several GPUs."""

    def split(module: nn.Module, args: Any, kwargs: Any) -> Any:
        twin = object.__new__(type(model))
        vars(twin).update(vars(model) | {_torch.CHILDREN: vars(model)[_torch.CHILDREN] | {"module": module}})
        with _modes_in_threads(module):
            return forward(twin, *args, **kwargs)

    return split


@contextlib.contextmanager
def _modes_in_threads(module: nn.Module) -> Iterator[None]:
    """torch's threads would not know the modes by which a trial holds random numbers constant."""
    modes, caller = _torch.torch_modes(), threading.get_ident()
    stacks: dict[int, list[contextlib.ExitStack]] = {}

    def enter(*_: Any) -> None:
        own = stacks.setdefault(threading.get_ident(), [])
        own.append(contextlib.ExitStack())
        if len(own) == 1 and threading.get_ident() != caller:
            own[0].enter_context(_torch.pushed_modes(*modes))

    def leave(*_: Any) -> None:
        stacks[threading.get_ident()].pop().close()

    with contextlib.ExitStack() as hooks:
        if any(modes) and not isinstance(module, _torch.ScriptModule):
            hooks.enter_context(module.register_forward_pre_hook(enter, prepend=True))
            hooks.enter_context(module.register_forward_hook(leave, always_call=True))
        yield


def wrong_cuts(module: nn.Module, options: Options, call: Invocation) -> Iterator[str]:
    """dpfast cuts these rightly even with `legacy=True`, and torch's own errors do not name them."""
    own = with_rnn_axes(options, module, call.method, call.args[0] if call.args else call.kwargs.get("input"))
    try:
        arguments = Arguments(call.args, call.kwargs, signature_of(module, call.method), own)
        rows = find_batch(arguments, own) or 0
    except (ValueError, TypeError):
        return  # the wrapper raises it too, and the trial reports that
    roots = {path.keys[0]: value for path, value in arguments.opened}
    for leaf in arguments.leaves if rows > 1 else ():
        if leaf.in_dim is DEFAULT or own.in_dims is not options.in_dims:
            words = _fault(leaf, _closed(roots[leaf.path.keys[0]], leaf.path.keys[1:]), rows, options)
            if words:
                yield f"nn.DataParallel {words}"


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
