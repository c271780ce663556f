"""What is worked out once for an op with given shapes and cuts: the rule, and each lane's arguments."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _torch, rules
from ..rules import Cut, Pool
from .spread import Lanes, Strides

CutOf = Callable[[Tensor], Cut | None]
_HOLE = torch.empty(0, device="cpu")
_UNSPREAD = ("_conj", "_neg_view")  # their results are flags on a tensor, which the whole would lack


def frozen(values: Iterable[Any], cut_of: CutOf, tensors: list[Tensor]) -> tuple[Hashable, ...]:
    """Arguments as a key for the cache of steps. Their tensors are appended to `tensors`."""
    key: list[Hashable] = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
            strides = (value.stride(), value.storage_offset()) if _torch.is_strided(value) else None
            key.append(strides and (value.shape, strides, value.dtype, cut_of(value)))
        elif isinstance(value, (list, tuple)):
            key.append(frozen(value, cut_of, tensors))
        else:
            key.append((value if type(value).__hash__ else id(value), type(value)))  # 1 and 1.0 give other dtypes
    return tuple(key)


def filled(values: Iterable[Any], tensors: Iterator[Tensor]) -> list[Any]:
    """The same arguments, with other tensors."""
    return [
        next(tensors)
        if isinstance(value, Tensor)
        else filled(value, tensors)
        if type(value) in (list, tuple)
        else value
        for value in values
    ]


class Step:
    """It holds no tensor. `calls` is empty if the op must run on one device."""

    def __init__(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], cut_of: CutOf, lanes: Lanes) -> None:
        named = rules.bind(op, args, kwargs)
        given = dict([*zip(named, args, strict=False), *kwargs.items()])
        operands = rules.operands(given)
        self.name = rules.name_of(op)
        self.writes = [at for at, (role, _) in enumerate(operands) if role in rules.written(op)]
        self.hidden = [at for at, (role, _) in enumerate(operands) if role in rules.hidden_writes(op, named)]
        self.aliases = op.is_view or self.name == "_unsafe_view"
        self.is_random = torch.Tag.nondeterministic_seeded in op.tags
        self.calls: list[tuple[list[Any], dict[str, Any]]] = []
        self.layouts: dict[int, tuple[Strides, Sequence[int]]] = {}
        self.cuts: dict[int, Cut | Pool] = {}
        if not _can_spread(op, self.name, named, lanes):
            return
        if (layout := rules.find(op, named, cut_of, sum(lanes.sizes))) is None:
            return
        roles = [role for role, _ in rules.operands(named)]
        self.wanted = [cut for name in given for role, cut in zip(roles, layout.operands, strict=True) if role == name]
        if any(not self.wanted[at] or cut_of(operands[at][1]) != self.wanted[at] for at in self.writes):
            return  # rows are written to a plain tensor
        self.numbers = next((at for at, (_, tensor) in enumerate(operands) if tensor is layout.numbers), None)
        self.result = dataclasses.replace(layout, numbers=None).result
        # A shard's mean counts for its share of the rows.
        self.is_share = "backward" in self.name and named.get("reduction") == 1 and "nll" not in self.name
        # Training reads no running statistics, so only the first lane, whose updates last, is given them.
        is_training = "batch_norm" in self.name and named.get("training", named.get("train", "cudnn" in self.name))
        self.dropped = [at for at, (role, _) in enumerate(operands) if is_training and role.startswith("running_")]
        for size, device in zip(lanes.sizes, lanes.devices, strict=True):
            own = _scaled(given, layout.scaled, size, sum(lanes.sizes)) | (
                {"device": device} if given.get("device") else {}
            )
            values = filled(own.values(), iter([_HOLE] * len(operands)))
            self.calls.append((values[: len(args)], dict(zip(kwargs, values[len(args) :], strict=True))))
        if self.aliases:
            source = args[0]
            memory = torch.empty(1 << 56, dtype=source.dtype, device="meta")
            views = op(memory.as_strided(source.shape, source.stride(), source.storage_offset()), *args[1:], **kwargs)
            for at, view in enumerate(views if isinstance(views, (list, tuple)) else [views]):
                self.layouts[at] = Strides(view.shape, view.stride(), view.storage_offset()), ()
                if view.dtype != source.dtype:
                    self.calls = []


def _can_spread(op: Any, name: str, named: dict[str, Any], lanes: Lanes) -> bool:
    if name in _UNSPREAD or torch.Tag.inplace_view in op.tags or named.get("generator") is not None:
        return False
    device = named.get("device")
    if device is not None and (device.type != lanes.home.type or device.index not in (None, lanes.home.index)):
        return False
    return all(_torch.is_strided(tensor) for _, tensor in rules.operands(named))


def _scaled(given: dict[str, Any], scaled: Iterable[tuple[str, int | None]], size: int, rows: int) -> dict[str, Any]:
    own = {name: list(value) if isinstance(value, (list, tuple)) else value for name, value in given.items()}
    for name, at in scaled:
        if name in own:
            holder, key = (own, name) if at is None else (own[name], at)
            holder[key] = holder[key] if holder[key] == -1 else holder[key] * size // rows
    return own
