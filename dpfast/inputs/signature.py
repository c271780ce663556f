"""The names of a method's arguments, and the entry of `in_dims` that belongs to each."""

from __future__ import annotations

import dataclasses
import inspect
import types
import weakref
from collections.abc import Mapping
from typing import Any

from torch import nn

from .. import _torch
from ..options import Options
from ..tree import DEFAULT, Path


@dataclasses.dataclass(frozen=True)
class Signature:
    """The names by which a method takes its arguments."""

    positional: tuple[str, ...] = ()
    keywords: frozenset[str] | None = None  # None if it takes any

    def path(self, position: int) -> Path:
        name = self.positional[position] if position < len(self.positional) else None
        return Path(f"args[{position}]", (position,)) if name is None else Path(name, (name,))

    def rule(self, in_dims: Any, name: str, position: int | None) -> Any:
        """The entry for an argument, whether it is passed by position or by name."""
        if position is None and name in self.positional:
            position = self.positional.index(name)
        if isinstance(in_dims, Mapping):
            return in_dims.get(name, in_dims.get(position, DEFAULT))
        if isinstance(in_dims, (tuple, list)):
            return in_dims[position] if position is not None and position < len(in_dims) else DEFAULT
        return DEFAULT if in_dims is None else in_dims

    def check(self, in_dims: Any, method: str) -> None:
        if isinstance(in_dims, Mapping) and self.keywords is not None:
            for name in in_dims:
                if isinstance(name, str) and name not in self.keywords:
                    known = ", ".join(sorted(self.keywords))
                    raise ValueError(f"in_dims names {name!r}, but {method} has no such argument. It takes: {known}.")


_methods: weakref.WeakKeyDictionary[types.FunctionType, Signature] = weakref.WeakKeyDictionary()


def signature_of(module: nn.Module, method: str) -> Signature:
    bound = getattr(_torch.uncompiled(module), method, None)
    function = getattr(bound, "__func__", None)
    if type(function) is not types.FunctionType:
        return _read(bound, 0)
    return _methods.get(function) or _methods.setdefault(function, _read(function, 1))


def _read(function: Any, bound: int) -> Signature:
    try:
        parameters = list(inspect.signature(function).parameters.values())[bound:]
    except (TypeError, ValueError):
        schema = getattr(function, "schema", None)  # TorchScript
        return Signature(tuple(argument.name for argument in schema.arguments[1:]) if schema else ())
    positional = tuple(p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    return Signature(positional, None if takes_any else frozenset(p.name for p in parameters))


def with_rnn_axes(options: Options, module: nn.Module, method: str, first: Any) -> Options:
    """A bare RNN says where its batch is: `batch_first` for the sequence, and always axis 1 for the hidden state."""
    rnn = _torch.uncompiled(module)
    if not isinstance(rnn, nn.RNNBase) or type(rnn).forward.__module__ != nn.RNN.__module__ or method != "forward":
        return options
    axis = 0 if rnn.batch_first else 1
    in_dims, out_dims = (None, None) if getattr(first, "ndim", 3) == 2 else (axis, 1), (axis, 1)
    return dataclasses.replace(
        options,
        in_dims=in_dims if options.in_dims is None else options.in_dims,
        out_dims=out_dims if options.out_dims is None else options.out_dims,
    )
