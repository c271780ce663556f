"""What the first lane has written to its replica becomes the module's, as the one run on one device would have."""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _torch, tree
from ..links import Route, move, place
from .replica import DELETED, Replica, member_of, set_member
from .snapshot import ModuleSnapshot
from .swaps import entries, like

_CONTAINERS = (list, tuple, dict)
Assignment = tuple[int, str, Any]  # a module's index in the snapshot, a name, and the value or `DELETED`


def keep_assignments(snapshot: ModuleSnapshot, replica: Replica, found: Sequence[Assignment], route: Route) -> None:
    def kept(value: Any) -> Any:
        if (original := replica.original_of(value)) is not value or value is DELETED:
            return original
        if isinstance(value, Tensor) and value.device == replica.lane.device:
            with torch.inference_mode(False):  # it outlasts the call, and the next one may train
                return value.clone() if value.is_inference() else place(value, snapshot.home, route)
        if type(value) in _CONTAINERS:
            members = {key: kept(member) for key, member in entries(value).items()}
            return value if all(map(operator.is_, members.values(), entries(value).values())) else like(value, members)
        return snapshot.home if isinstance(value, torch.device) and value == replica.lane.device else value

    for index, name, value in found:
        set_member(vars(snapshot.modules[index]), replica.state(index), name, kept(value))


def agreed(found: Sequence[Assignment], replicas: Sequence[Replica], route: Route) -> list[Assignment]:
    """With no proof: the assignments of those modules in which every lane has assigned the same. The host waits."""

    def agree(first: Any, other: Any, replica: Replica) -> bool:
        if type(first) is not type(other):
            return False
        if replicas[0].original_of(first) is replica.original_of(other):
            return True
        if type(first) is Tensor and _torch.is_strided(first):
            return not first.requires_grad and torch.equal(first, place(other, first.device, route))
        if type(first) in _CONTAINERS:
            own, theirs = entries(first), entries(other)
            return own.keys() == theirs.keys() and all(agree(own[key], theirs[key], replica) for key in own)
        if type(first).__bases__ == (object,) and type(first).__new__ is object.__new__ and hasattr(first, "__dict__"):
            return agree(vars(first), vars(other), replica)  # a helper that is nothing but its attributes
        return isinstance(first, torch.device) or (type(first) in tree.ATOMS and first == other)

    apart = {
        index
        for index, name, value in found
        if not all(agree(value, member_of(other.state(index), name), other) for other in replicas[1:])
    }
    return [one for one in found if one[0] not in apart]


def keep_tensors(snapshot: ModuleSnapshot, tensors: Sequence[Tensor], places: Collection[int], route: Route) -> None:
    """From a lane on other memory than the module's, unseen by autograd: in place, unless the form has changed."""
    pairs = [(snapshot.tensors[at], tensors[at].data) for at in places if _torch.is_strided(tensors[at])]
    fits = [_torch.is_dense(own) and (own.shape, own.dtype) == (new.shape, new.dtype) for own, new in pairs]
    ends: list[Any] = [own.data if fit else own.device for (own, _), fit in zip(pairs, fits, strict=True)]
    moved = move([new.resolve_conj() for _, new in pairs], ends, route) if pairs else []
    for (own, _), fit, result in zip(pairs, fits, moved, strict=True):
        if not fit:
            own.data = result


def keep_memory(snapshot: ModuleSnapshot, replica: Replica, places: Collection[int], route: Route) -> None:
    """After `weight.data = new` on a lane's alias. Backward still reads the old memory, as on one device."""
    for at in places:
        own, new = snapshot.tensors[at], replica.tensors[at].data
        if replica.tensors[at] is not own:
            own.data = move([new], [own.device], route)[0] if replica.lane.index else new
