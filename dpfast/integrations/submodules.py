"""Code that runs once, on the whole batch, while the networks that it calls run on the lanes.

Losses that couple rows, metrics, logging and optimizer calls then need no joining rule. Large outputs stay on the
lanes as they do in any loop, and so does the work of their loss. Each network has a wrapper of its own, so one that
mixes rows runs once, and the others keep their replicas.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from .. import _torch, tree
from ..inputs import signature_of
from ..replicas.snapshot import HOOKS
from ..wrapper import FastDataParallel
from .labelled import call_labelled, labels_among, wrap_labelled
from .redirect import Redirect, redirected


class SplitSubmodules:
    """The forward of `root`, and its children that have weights, each with a wrapper of its own."""

    def __init__(self, root: nn.Module, options: Mapping[str, Any]) -> None:
        self.wrappers: dict[tuple[str, bool], FastDataParallel[Any]] = {}  # by name, and whether it is plain
        self._root, self._options = root, dict(options)
        parts = self._options.pop("whole_batch", ())
        parts = nn.Module if parts is True else parts or ()
        self._whole = (parts,) if isinstance(parts, (str, type)) else tuple(parts)

    def splitting(self, rows: int | None) -> contextlib.AbstractContextManager[None]:
        """Within it, calls that have `rows` rows, or a multiple of that, are split. With None, all calls are."""
        modules = [("", self._root), *_children(self._root, "")]
        return redirected(
            [
                Redirect(module, "forward", functools.partial(self._call, name, module, rows))
                for name, module in {id(module): (name, module) for name, module in modules}.values()
                if _can_split(module)
            ]
        )

    def _call(self, name: str, module: nn.Module, rows: int | None, /, *args: Any, **kwargs: Any) -> Any:
        options = self._options_for(name, module)
        if options.get("in_dims") is None and not _has_rows((args, kwargs), options.get("dim", 0), rows):
            return module.forward(*args, **kwargs)
        # The user's `scalars` does not apply to a loss from labels, and a bare RNN shows the wrapper its axes.
        is_plain = isinstance(module, nn.RNNBase) or ("scalars" in options and not labels_among(kwargs))
        wrapper = self.wrappers.get((name, is_plain))
        if wrapper is None or (wrapper.module if is_plain else wrapper.module.model) is not module:
            wrapper = FastDataParallel(module, **options) if is_plain else wrap_labelled(module, (), options)
            self.wrappers[name, is_plain] = wrapper
        return call_labelled(wrapper, args, kwargs)

    def _options_for(self, name: str, module: nn.Module) -> dict[str, Any]:
        """Those entries of `whole_batch` and `in_dims` that name something of this module."""
        prefix = f"{name}." if name else ""
        dotted = (f"{part}.forward" if part == name else part for part in self._whole if isinstance(part, str))
        names = [part.removeprefix(prefix) for part in dotted if part.startswith(prefix)]
        classes = [cls for cls in self._whole if isinstance(cls, type) and _holds(module, cls)]
        options = {**self._options, "whole_batch": (*names, *classes)}
        if isinstance(module, tuple(classes)):
            options["whole_batch"] = True
        if options["whole_batch"]:
            options |= {"micro_batch": None, "graphs": False}
        if isinstance(in_dims := options.get("in_dims"), Mapping):
            known = signature_of(module, "forward").keywords
            own = {key: rule for key, rule in in_dims.items() if known is None or key in known or isinstance(key, int)}
            options["in_dims"] = own or None
        return options


def rows_of(batch: Any, dim: int) -> int | None:
    """The size of the first tensor that has this axis."""
    return next(_sizes(batch, dim), None)


def _can_split(module: nn.Module) -> bool:
    metric = getattr(sys.modules.get("torchmetrics"), "Metric", ())
    return not (
        isinstance(module, (metric, nn.DataParallel, _torch.ScriptModule))
        or next(module.parameters(), None) is None
        or any(vars(module)[hooks] for hooks in HOOKS)  # they have run already, and would again in each lane
    )


def _has_rows(arguments: Any, dim: int, rows: int | None) -> bool:
    return any(rows is None or (rows and size and not size % rows) for size in _sizes(arguments, dim))


def _sizes(value: Any, dim: int) -> Iterator[int]:
    for _, leaf in tree.leaves(tree.opened(value, "The input"), tree.Path("")):
        if isinstance(leaf, Tensor) and -leaf.ndim <= dim < leaf.ndim:
            yield leaf.shape[dim]


def _children(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if type(child).forward is nn.Module.forward:  # a list or a dict of modules
            yield from _children(child, f"{prefix}{name}.")
        else:
            yield prefix + name, child


def _holds(module: nn.Module, cls: type) -> bool:
    return any(isinstance(member, cls) for member in module.modules())
