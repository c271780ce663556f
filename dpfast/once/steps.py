"""What is worked out once for an op with given shapes and cuts: the rule, and each lane's arguments."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _torch, rules
from ..rules import Cut, Layout, Pool, filled
from ..sharded.geometry import StridedView
from ..sharded.store import compact
from .spread import Form, Guess, Lanes, Spread, dense_like, form_of, is_spread

_HOLE = torch.empty(0, device="cpu")
_UNSPREAD = ("_conj", "_neg_view")  # their results are flags on a tensor, which the whole would lack
_COPIES = ("alias", "clone")
_WIDE = (torch.float32, torch.float64)
_NUMBERS = frozenset({int, float, bool, type(None)})


def frozen(values: Iterable[Any], key: list[Any], tensors: list[Any]) -> None:
    """Append arguments to a key for the cache of steps, and their tensors to `tensors`."""
    for value in values:
        cls = type(value)
        if cls in _NUMBERS:
            key += value, cls  # 1 and 1.0 give other dtypes
        elif cls is Spread and hasattr(value, "run"):
            tensors.append(value)
            key.append(value.form)
        elif cls is list and value and type(value[0]) is int:
            key.append(tuple(value))
        elif isinstance(value, Tensor):
            tensors.append(value)
            key += (cls, value.shape, value.stride(), value.dtype) if _torch.is_strided(value) else (Tensor,)
        elif isinstance(value, (list, tuple)):
            key += list, len(value)
            frozen(value, key, tensors)
        else:
            key += value if cls.__hash__ is not None else id(value), cls


class Step:
    """It holds no tensor. `columns` has each argument's value in each lane, and is empty if the op needs one device."""

    def __init__(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], lanes: Lanes) -> None:
        named = rules.bind(op, args, kwargs)
        given = dict([*zip(named, args, strict=False), *kwargs.items()])
        operands = rules.operands(given)
        self.name, self._usual = rules.name_of(op), lanes
        is_padded = "efficient_attention" in self.name and "attn_bias" in named
        self.op = functools.partial(_with_padded_mask, op, list(named).index("attn_bias")) if is_padded else op
        self.writes = [at for at, (role, _) in enumerate(operands) if role in rules.written(op)]
        self.hidden = [at for at, (role, _) in enumerate(operands) if role in rules.hidden_writes(op, named)]
        self.aliases = op.is_view or self.name == "_unsafe_view"
        self.is_random = rules.is_random(op, named)
        self.columns: list[Sequence[Any]] = []
        forms: list[Any] = [tensor.form if is_spread(tensor) else None for _, tensor in operands]  # type: ignore[attr-defined]
        placed = [form for form in forms if form and form.place not in (None, Pool.SUM) and form.lies_on(lanes)]
        self.lanes = lanes = _lanes_of(placed, lanes)
        places = [form.place if form and form.lanes == lanes else None for form in forms]
        cuts = {id(own): place for (_, own), place in zip(operands, places, strict=True) if type(place) is Cut}
        self.guess = min((form.guess for form in placed if form.lanes == lanes), default=Guess.NONE)
        if self.name in _UNSPREAD or torch.Tag.inplace_view in op.tags:
            return
        layout = _with_rows(op, named, cuts, lanes) if cuts else _without_rows(op, self.name, named, places)
        if layout is None:
            return
        roles = [role for role, _ in rules.operands(named)]
        wanted = [cut for name in given for role, cut in zip(roles, layout.operands, strict=True) if role == name]
        if any(not wanted[at] or places[at] != wanted[at] for at in self.writes):
            return  # rows are written to a plain tensor
        # Those that must not have been joined, and those whose parts serve as they are unless they have been.
        self.intact = self.writes if cuts else range(len(operands))
        fits = [not cuts or place in (Pool.OWN, cut or Pool.OWN) for place, cut in zip(places, wanted, strict=True)]
        # Training reads no running statistics, so only the first lane, whose updates last, is given them.
        is_training = "batch_norm" in self.name and named.get("training", named.get("train", "cudnn" in self.name))
        dropped = [bool(is_training) and role.startswith("running_") for role, _ in operands]
        self.operands = list(zip(wanted, fits, dropped, strict=True))
        self.numbers = next((at for at, (_, tensor) in enumerate(operands) if tensor is layout.numbers), None)
        self.has_rows, self.has_sums = bool(cuts), Pool.SUM in layout.results
        self.has_own = self.has_rows and Pool.OWN in layout.results
        self.addend, self.counts_by = layout.addend, layout.step
        self._layout = dataclasses.replace(layout, numbers=None)
        self._results: dict[Hashable, tuple[Form, list[int] | None]] = {}
        # A shard's mean counts for its share of the rows.
        self.is_share = "backward" in self.name and named.get("reduction") == 1 and "nll" not in self.name
        if self.aliases:
            memory = torch.empty(1 << 56, dtype=args[0].dtype, device="meta")
            views = op(memory.as_strided(*forms[0].layout), *args[1:], **kwargs)
            self.gives_list, self.views = isinstance(views, list), list[Form]()
            for at, view in enumerate(views if self.gives_list else [views]):
                if view.dtype != memory.dtype:
                    return
                strides, place = (
                    StridedView(view.shape, view.stride(), view.storage_offset()),
                    layout.result(at, view.ndim),
                )
                self.views.append(form_of(strides, view.dtype, forms[0].device, lanes, place, self.guess))
        self._lay_out(self.op, given, len(args), layout)

    def _lay_out(self, op: Any, given: dict[str, Any], positional: int, layout: Layout) -> None:
        lanes, calls = self.lanes, []
        for size, device in zip(lanes.sizes, lanes.devices, strict=True):
            own = layout.arguments(given, size, sum(lanes.sizes))
            if given.get("device") is not None:
                own["device"] = device
            calls.append(filled(own.values(), itertools.repeat(_HOLE)))
        self.columns = list(zip(*calls, strict=True))
        names = list(given)[positional:]
        self._function: Callable[..., Any] = functools.partial(_with_keywords, op, names) if names else op
        self._slots: list[tuple[int, int | slice]] = []  # where the operands go: one, or several in a list
        start = 0
        for position, value in enumerate(given.values()):
            if count := len(rules.operands({"": value})):
                self._slots.append((position, start if isinstance(value, Tensor) else slice(start, start + count)))
                start += count

    def run(self, parts: Sequence[Sequence[Any]]) -> list[Any]:
        """Each lane's result, from each operand's parts."""
        columns = self.columns.copy()
        for position, at in self._slots:
            if isinstance(at, int):
                columns[position] = parts[at]
            else:
                columns[position] = [filled(columns[position][0], iter(own)) for own in zip(*parts[at], strict=True)]
        return list(map(self._function, *columns))

    def result(self, at: int, parts: Sequence[Tensor]) -> tuple[Form, list[int] | None]:
        """A result's form, and the order of its axes in memory unless that is the usual one."""
        first = parts[0]
        key = at, first.shape, first.dtype  # a mask's values decide the shape, and the default dtype may change
        if (known := self._results.get(key)) is None:
            place = self._layout.result(at, first.ndim)
            lanes = self._usual if place is Pool.SUM else self.lanes  # so that any two can be added
            layout, order = dense_like(parts, place if type(place) is Cut else None, lanes.sizes)
            device = lanes.home if first.device.type == lanes.home.type else first.device  # as an attention's seed
            form = form_of(layout, first.dtype, device, lanes, place, self.guess)
            known = self._results[key] = form, None if order == sorted(order) else order
        return known


def _lanes_of(forms: Sequence[Form], usual: Lanes) -> Lanes:
    """An op runs in the call's shares, unless all its operands were cut in others, or forward's own results were."""
    own = [form.lanes for form in forms if form.place is Pool.OWN] or [form.lanes for form in forms]
    return usual if usual in own or not own else own[0]


def _with_rows(op: Any, named: dict[str, Any], cuts: dict[int, Any], lanes: Lanes) -> Layout | None:
    device, home = named.get("device"), lanes.home
    if device is not None and (device.type != home.type or device.index not in (None, home.index)):
        return None
    if named.get("generator") is not None or not all(_is_plain(own) for _, own in rules.operands(named)):
        return None
    # Rows are added into a table by lane only if the lanes' tables would travel less than the rows.
    first, *others = (own.nbytes for _, own in rules.operands(named))
    addends = not rules.written(op) and first * len(lanes.sizes) <= sum(others)
    return rules.find(op, named, lambda tensor: cuts.get(id(tensor)), sum(lanes.sizes), addends=addends)


def _is_plain(tensor: Tensor) -> bool:
    """A subclass with ops of its own, such as a quantized weight, cannot be copied as bytes."""
    return _torch.is_strided(tensor) and (is_spread(tensor) or not _torch.overrides_dispatch(type(tensor)))


def _without_rows(op: Any, name: str, named: dict[str, Any], places: list[Any]) -> Layout | None:
    """What each lane has of its own can be copied, and sums can be viewed, cast and added before they are taken."""
    if places == [Pool.OWN] and name in _COPIES:
        return Layout([None], (Pool.OWN,))
    if set(places) != {Pool.SUM} or rules.written(op):
        return None
    is_cast = name == "_to_copy" and named["device"] in (None, named["self"].device) and named["dtype"] in _WIDE
    is_linear = op.is_view or is_cast or (name == "add" and len(places) == 2)
    return Layout([None] * len(places), (Pool.SUM,)) if is_linear else None


def _with_padded_mask(op: Any, at: int, *args: Any, **kwargs: Any) -> Any:
    """The kernel needs each row of a mask at a multiple of 16 bytes. Torch has padded them, but a copy has no gaps."""
    if (mask := args[at]) is not None and any(stride * mask.itemsize % 16 for stride in mask.stride()[:-1]):
        length = mask.shape[-1]
        padded = torch.constant_pad_nd(compact(mask), [0, -length % 8]).contiguous()
        args = (*args[:at], padded[..., :length].expand(mask.shape), *args[at + 1 :])
    return op(*args, **kwargs)


def _with_keywords(op: Any, names: Sequence[str], *values: Any) -> Any:
    return op(*values[: -len(names)], **dict(zip(names, values[-len(names) :], strict=True)))
