"""What crosses the links in a call that runs once, other than rows.

Outwards, a plain tensor that meets rows is needed on every lane: the module's are there already, and others are sent
once. Homewards, the lanes' terms of a sum are pooled: the small gradients of a backward pass wait, and travel together.
"""

from __future__ import annotations

import collections
import functools
import itertools
import operator
import weakref
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _torch, kernels
from ..links import Route, move, place
from ..links.transfer import Split, materialized, scatter_many
from ..rules import Pool
from ..sharded.store import compact
from ..thresholds import ONE_BY_ONE_BYTES, POOL_BUCKET_BYTES
from ..weights import LaneWeights
from .spread import Family, Lanes, Spread

_CAST = "cast"
_needs_grad = operator.attrgetter("requires_grad")


class Loan(NamedTuple):
    """Tensors whose copies ordinary autograd on the lanes uses. A later write takes its storage out of `unwritten`."""

    tensors: Sequence[Tensor]
    lanes: list[list[Tensor]]
    places: list[int]  # among the lent tensors, or -1
    storages: list[Any]
    unwritten: set[Any]


class Copies:
    """The lanes' copies of one call's plain tensors, for as long as their memory lives and is not written."""

    def __init__(self, devices: Sequence[torch.device], route: Route) -> None:
        self._devices, self._route = devices, route
        self._sent: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()
        self._saved: list[tuple[Loan, Collection[int]]] = []
        self.attached: set[int] = set()  # the places of the lent tensors that autograd on the lanes has used
        self.lend([], [], True)

    def lend(self, tensors: Sequence[Tensor], weights: Sequence[LaneWeights], are_plain: bool) -> None:
        """Serve these tensors and their views from the lanes' copies. `are_plain` if none is sparse or a subclass."""
        self._tensors, self._lanes = tensors, [own.tensors() for own in weights]
        self._arrivals = [own.arrivals for own in weights]
        self._are_plain, self._storages = are_plain, _storages(tensors, are_plain)
        self._versions = _torch.versions(tensors)
        self._places = dict(zip(map(id, tensors), itertools.count()))
        self._lent = dict(zip(self._storages, itertools.count()))  # those not yet written, each with a tensor's place
        self._lent.pop(None, None)
        self._are_apart = len(self._lent) == len(tensors)

    def _await(self, places: Sequence[int]) -> None:
        """Before a lane reads these, or the first one writes to them. The later weights are still on their way."""
        for arrivals in self._arrivals if places else ():
            arrivals.wait_for(max(places, key=arrivals.slots.__getitem__))

    def _places_in(self, storage: Any) -> list[int]:
        if self._are_apart:
            return [self._lent[storage]]
        return list(itertools.compress(itertools.count(), map(operator.is_, self._storages, itertools.repeat(storage))))

    def cast(self, source: Tensor, result: Tensor) -> None:
        """Each lane casts its own copy of a weight, as autocast has just done on the first device."""
        is_plain = type(result) is Tensor and result.device == source.device and _torch.is_strided(result)
        if is_plain and self.is_lent(source):
            lanes = self.of(source)
            copies = [None if own.device == result.device else own.to(result.dtype, copy=True) for own in lanes]
            self._sent[result.untyped_storage()] = {_CAST: (_version(result), _Base.of(result), copies)}

    def is_lent(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._lent

    def for_autograd(self, tensors: Sequence[Tensor]) -> Loan | None:
        """Each lane's copies, whose gradients find their way home. None if a tensor is sparse.

        What forward has written or made since the call began is sent now.
        """
        places = list(map(self._places.get, map(id, tensors), itertools.repeat(-1)))
        storages = _storages(tensors, self._are_plain and -1 not in places)
        if None in (unwritten := set(storages)):
            return None
        self._await(places)
        columns: list[list[Any]] = [*self._lanes, self._versions, self._storages]
        *lanes, versions, lent = (list(map(own.__getitem__, places)) for own in columns)
        now, then = [storages, _torch.versions(tensors)], [lent, versions]
        if torch.is_grad_enabled():
            now.append(list(map(_needs_grad, tensors)))
            then.append(list(map(_needs_grad, lanes[-1])))
        if now != then or -1 in places or not self._lent.keys() >= unwritten:
            pairs = enumerate(zip(zip(*now, strict=True), zip(*then, strict=True), strict=True))
            stale = [at for at, (new, old) in pairs if new != old or places[at] < 0 or new[0] not in self._lent]
            splits = [Split(materialized(tensors[at]), None) for at in stale]
            for at, others in zip(stale, scatter_many(splits, self._devices[1:], self._route), strict=True):
                for lane, copy in zip(lanes, (tensors[at], *others), strict=True):
                    lane[at] = copy
        return Loan(tensors, lanes, places, storages, unwritten)

    def of(self, tensor: Tensor) -> Sequence[Tensor]:
        if tensor.is_cpu:
            return [tensor] * len(self._devices)
        storage, version = tensor.untyped_storage(), _version(tensor)
        at = self._places.get(id(tensor)) if storage in self._lent else None
        if at is not None and self._storages[at] is storage and self._versions[at] == version:
            self._await([at])
            return [lane[at] for lane in self._lanes]
        if _torch.is_lazy_value(tensor):
            return sent([tensor.clone()] * len(self._devices), self._devices, self._route)
        known = self._sent.setdefault(storage, {})
        key = tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype
        if (found := known.get(key)) is None or found[0] != version:
            bases = self._bases(storage) if storage in self._lent else []
            bases += [known[_CAST][1:]] if _CAST in known and known[_CAST][0] == version else []
            views = (_views(tensor, *base) for base in bases)
            copies = next(filter(None, views), ()) or sent([tensor] * len(self._devices), self._devices, self._route)
            # An entry must not keep its own key alive.
            found = known[key] = version, [None if copy.device == tensor.device else copy for copy in copies]
        return [tensor if copy is None else copy for copy in found[1]]

    def _bases(self, storage: Any) -> list[tuple[_Base, Sequence[Tensor]]]:
        """The lent tensors in this storage, with their copies."""
        places = [at for at in self._places_in(storage) if self._versions[at] == _version(self._tensors[at])]
        self._await(places)
        return [(_Base.of(self._tensors[at]), [lane[at] for lane in self._lanes]) for at in places]

    def forget(self, tensor: Tensor) -> None:
        """It is about to be written, perhaps through `.data`, which no version counter shows."""
        if _torch.is_strided(tensor):
            if (storage := tensor.untyped_storage()) in self._lent:
                self._await(self._places_in(storage))
            self.forget_storages([storage])

    def forget_storages(self, storages: Sequence[Any]) -> None:
        for storage in self._lent.keys() & storages:
            del self._lent[storage]
        for storage in set(self._sent).intersection(storages) if len(storages) > 1 else storages:
            self._sent.pop(storage, None)
        for loan, _ in self._saved:
            loan.unwritten.difference_update(storages)

    def note_saved(self, loan: Loan, ignored: Collection[int]) -> None:
        """Autograd may have saved these copies. `ignored` has the ids of the tensors that no backward reads."""
        self._saved.append((loan, ignored))
        self.attached.update(loan.places)

    def update_saved(self) -> None:
        """As forward ends. On one device, backward sees what has been written to a saved tensor through `.data`."""
        while self._saved:
            (tensors, lanes, _, storages, unwritten), ignored = self._saved.pop()
            for at, storage in () if unwritten.issuperset(storages) else enumerate(storages):
                if storage not in unwritten and id(tensors[at]) not in ignored:
                    self._update(tensors[at], storage, [lane[at] for lane in lanes])

    def _update(self, tensor: Tensor, storage: Any, copies: Sequence[Tensor]) -> None:
        for copy in copies:
            values = place(tensor.data, copy.device, self._route)
            if tensor.untyped_storage() is not storage:
                copy.data = values
            elif copy.untyped_storage() is not storage:
                copy.data.copy_(values)

    def clear(self) -> None:
        if self._tensors:
            self.lend([], [], True)
        self._sent.clear()
        self._saved.clear()


def _storages(tensors: Sequence[Tensor], are_plain: bool) -> list[Any]:
    """None for a tensor that cannot be copied as bytes. A call has hundreds, so the usual case takes no loop."""
    if are_plain:
        return list(map(Tensor.untyped_storage, tensors))
    return [own.untyped_storage() if type(own) is not Spread and _torch.is_strided(own) else None for own in tensors]


class _Base(NamedTuple):
    """Where a tensor lies in its storage, which this does not keep alive. It has no `strides` if it has gaps."""

    dtype: torch.dtype
    start: int
    elements: int
    strides: tuple[int, ...] | None

    @staticmethod
    def of(tensor: Tensor) -> _Base:
        strides = tensor.stride() if _torch.is_dense(tensor) else None
        return _Base(tensor.dtype, int(tensor.storage_offset()), tensor.numel(), strides)


def _views(view: Tensor, base: _Base, copies: Sequence[Tensor | None]) -> list[Tensor] | None:
    """The same view of each copy of `base`, if it lies within that. None stands for `base` itself."""
    shape, strides, start = view.shape, view.stride(), view.storage_offset() - base.start
    last = start + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if view.dtype != base.dtype or not 0 <= start <= last < base.elements:
        return None
    if any(own is not None and own.stride() != base.strides for own in copies):
        return None
    return [view if own is None else own.as_strided(shape, strides, own.storage_offset() + start) for own in copies]


def sent(tensors: Sequence[Tensor], devices: Sequence[torch.device], route: Route) -> list[Tensor]:
    """Each tensor on its device. An expanded one, such as the gradient of a sum, travels small."""
    away = [at for at, tensor in enumerate(tensors) if tensor.device != devices[at]]
    with torch.no_grad():
        arrived = move([compact(tensors[at]) for at in away], [devices[at] for at in away], route) if away else []
    results = list(tensors)
    for at, tensor in zip(away, arrived, strict=True):
        results[at] = tensor if tensor.shape == tensors[at].shape else tensor.expand(tensors[at].shape)
    return results


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else _torch.version(tensor)


_EXTREMES = {Pool.MAX: torch.maximum, Pool.MIN: torch.minimum}
_PATIENCE = 128  # nodes of the graph that may run before a weight gets its gradient


def pooled(parts: Sequence[Tensor], pool: Pool, home: torch.device, route: Route) -> Tensor:
    """It may overwrite the first part."""
    if parts[0].nbytes < ONE_BY_ONE_BYTES:
        terms = iter(sent(parts, [home] * len(parts), route))
    else:
        terms = (sent([part], [home], route)[0] for part in parts)
    first = next(terms)
    if pool in _EXTREMES:
        return functools.reduce(_EXTREMES[pool], terms, first)
    wide = torch.promote_types(first.dtype, torch.float32) if first.is_floating_point() else first.dtype
    return functools.reduce(Tensor.add_, terms, first.to(wide, copy=0 in first.stride())).to(first.dtype)


class Sums:
    """The sums of one call's backward that are yet to be taken. When any op needs one, all are.

    Autograd stores a weight's gradient as soon as it can, so the nodes that do so are moved back in its order.
    """

    def __init__(self, lanes: Lanes, route: Route) -> None:
        self._lanes, self._route = lanes, route
        self._waiting: list[weakref.ref[Family]] = []
        self._bytes = 0
        self._delayed: list[Any] = []
        self.may_wait = True  # not if the user's code runs in backward, since it may read any gradient

    def put_off(self) -> bool:
        """Whether the op under way may give sums that are not yet taken. Only torch's own nodes should meet those."""
        if not self.may_wait or torch.is_grad_enabled() or _torch.saved_tensor_hooks() is not None:
            return False  # a checkpoint may be running forward again
        if (found := _torch.next_accumulators()) is None or not _torch.stores_gradients():
            return False
        priority, nodes = found
        for node in nodes:
            _torch.set_priority(node, max(priority - _PATIENCE, _torch.LAST))
        self._delayed += nodes
        return True

    def add(self, family: Family) -> None:
        self._waiting.append(weakref.ref(family))
        self._bytes += family.parts[0].nbytes
        if self._bytes > POOL_BUCKET_BYTES:  # many may have been added into others since
            self._bytes = sum(own.parts[0].nbytes for own in self._families())
            if self._bytes > POOL_BUCKET_BYTES // 2:
                self.take()

    def take(self) -> None:
        groups = collections.defaultdict(list)
        for family in self._families():
            groups[family.form.dtype].append(family)
        self._waiting, self._bytes = [], 0
        with _torch.no_functions(), _torch.no_dispatch(), torch.no_grad():
            for dtype, families in groups.items():
                # Kernels are quickest on tensors that start at a multiple of 16 bytes.
                lengths = (own.parts[0].nbytes + -own.parts[0].nbytes % 16 for own in families)
                *offsets, end = itertools.accumulate(lengths, initial=0)
                flats = [torch.zeros(end, dtype=torch.uint8, device=device) for device in self._lanes.devices]
                for flat, parts in zip(flats, zip(*(own.parts for own in families), strict=True), strict=True):
                    kernels.pack(flat, parts, offsets)
                total = pooled([flat.view(dtype) for flat in flats], Pool.SUM, self._lanes.home, self._route)
                for family, offset in zip(families, offsets, strict=True):
                    family.whole, family.start, family.parts = total, offset // dtype.itemsize, ()

    def finish(self) -> None:
        """At the end of a pass. A weight's node may serve later graphs too."""
        while self._delayed:
            _torch.set_priority(self._delayed.pop(), _torch.ACCUMULATING)

    def _families(self) -> list[Family]:
        return [family for ref in self._waiting if (family := ref()) is not None]
