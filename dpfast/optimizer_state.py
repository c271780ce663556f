"""The state of a `ShardedOptimizer`: spread over its owners, and yet the plain optimizer's to whoever looks.

Asking for a parameter's state joins it, into a real dict of real tensors beside the parameter. So every read and write
works, in place too. It goes back to the owners once nothing else refers to it, and until then is stepped where it is.

Each change of place is built aside and takes effect in one assignment, so that an error or Ctrl-C loses nothing.
"""

from __future__ import annotations

import collections
import copy
import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _torch, forks
from .devices import CPU
from .links import Route, move, place, streams
from .weights.holdings import forbids_peers

Values = dict[str, Any]  # the plain optimizer's state for one tensor
_LOADED = -1  # the owner of state that is still on the host
_RECENT = 8  # older ones that were still in use go back at the next step
_CONSTANTS = (bool, int, float, complex, str, type(None))

one_at_a_time = forks.lock()  # a thread that only reads the state still moves it, which must not happen in a step


@dataclasses.dataclass
class StateShard:
    """A slice of one parameter, and the plain optimizer's state for it."""

    owner: int  # an index into `devices`
    shape: torch.Size  # the parameter's
    nbytes: int
    window: tuple[int, int, int] | None = None  # the arguments of `narrow`, or None for the whole
    state: Values = dataclasses.field(default_factory=dict)

    def of(self, tensor: Tensor) -> Tensor:
        """Call it with gradients off."""
        if self.window is None:
            return tensor
        return tensor.narrow_copy(*self.window) if tensor.is_sparse else tensor.narrow(*self.window)

    def is_per_element(self, value: Any) -> bool:
        shape = list(self.shape)
        if self.window is not None:
            shape[self.window[0]] = self.window[2]
        return _is_per_element(value, shape)


Shard = StateShard  # its name in stored pickles


class ShardedState(MutableMapping[Any, Any]):
    """Acts as the plain optimizer's `defaultdict(dict)`."""

    def __init__(self, devices: Sequence[torch.device], route: Route, entries: Mapping[Any, Any]) -> None:
        self.devices, self._route = devices, route
        self.shards: dict[Tensor, list[StateShard]] = {}  # those of a joined parameter are empty, and keep its places
        self.stepping: list[list[StateShard]] = []  # set for the time of a step, and so still set after one that failed
        self.is_saving = False
        self._entries: dict[Any, Any] = dict(entries)  # None where the shards have the state
        self._recent: list[Tensor] = []  # the last few that were joined

    def __getitem__(self, key: Any) -> Any:
        if self._entries.setdefault(key, {}) is None:
            self._join(key)
        return self._entries[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._entries[key] = {} if value is None else value
        self._empty_shards(key)

    def __delitem__(self, key: Any) -> None:
        del self._entries[key]
        self.shards.pop(key, None)
        self._recent = [param for param in self._recent if param is not key]

    def __contains__(self, key: Any) -> bool:
        return key in self._entries and (self._entries[key] is not None or bool(_common_names(self.shards[key])))

    def __iter__(self) -> Iterator[Any]:
        return iter([key for key in self._entries if key in self])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return f"<the state of {len(self)} parameters, spread over {', '.join(map(str, self.devices))}>"

    # The inherited forms of the next three expect a KeyError for a missing key.
    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def pop(self, key: Any, *default: Any) -> Any:  # type: ignore[override]
        return super().pop(key) if key in self else {}.pop(key, *default)

    def clear(self) -> None:
        self._entries, self.shards, self._recent = {}, {}, []

    def copy(self) -> collections.defaultdict[Any, Any]:
        return collections.defaultdict(dict, self)

    __copy__ = copy

    def items(self) -> Any:
        """Once after `is_saving` is set, these are copies on the CPU: that is how torch's `state_dict` reads them."""
        is_saving, self.is_saving = self.is_saving, False
        return self._saved() if is_saving else super().items()

    def route_for(self, params: Sequence[Tensor]) -> Route:
        """A wrapper with `peer_access=False` has its reason in the machine, so that holds here from then on."""
        self._route.peer_access = self._route.peer_access and not forbids_peers(params)
        return self._route

    def adopt(self, param: Tensor, shards: list[StateShard]) -> None:
        self.shards[param] = shards
        self._entries[param] = None

    def load(self, param: Tensor, values: Values) -> None:
        """`values` are on the CPU, and stay there until they are `spread`."""
        self.adopt(param, [StateShard(_LOADED, param.shape, 0, None, values)])

    def loads(self) -> list[int]:
        """The bytes of weights that each device owns."""
        loads = [0] * len(self.devices)
        for shards in self.shards.values():
            for shard in shards:
                loads[shard.owner] += shard.nbytes
        return loads

    def has_owners(self, param: Tensor) -> bool:
        """Whether it has been dealt, in the shape that it has now."""
        if param not in self._entries or param not in self.shards:
            return False
        first = self.shards[param][0]
        if first.shape != param.shape and self._entries[param] is None and first.state:
            raise RuntimeError(
                f"A parameter's shape changed from {list(first.shape)} to {list(param.shape)}, so its optimizer state "
                "no longer fits. Resize the tensors in `optimizer.state[parameter]` too, or delete that entry."
            )
        return first.shape == param.shape and first.owner != _LOADED

    def is_joined(self, param: Tensor) -> bool:
        return self._entries.get(param) is not None

    def must_stay(self, param: Tensor) -> bool:
        """Whether its state is joined, and is in use elsewhere or cannot be cut."""
        if not self.is_joined(param):
            return False
        if is_shared(self._entries, param) or not isinstance(values := self._entries[param], dict):
            return True
        return not all(_is_free(values, name, param.shape) for name in values)

    def spread(
        self, param: Tensor, places: Sequence[StateShard], start: Callable[[Tensor], Values] | None = None
    ) -> None:
        """Cut the state as `places` are. If there is none, `start` makes it for a slice. Call it with gradients off."""
        values, route = self._entries.get(param, {}), self.route_for([param])
        if values is None:  # loaded, or else empty
            values = self.shards[param][0].state
        shards = [dataclasses.replace(shard, state={}) for shard in places]
        for shard in shards:
            owner = self.devices[shard.owner]
            if start is not None and not values:
                shard.state = start(torch.empty_like(shard.of(param), device=owner))
            for name, value in values.items():
                if not _is_per_element(value, param.shape):
                    shard.state[name] = _copy_for(owner, name, value, param, route)
                elif value.is_sparse:
                    shard.state[name] = place(shard.of(value).clone(), owner, route)
                else:
                    part = torch.empty_like(shard.of(param), dtype=value.dtype, device=owner)
                    shard.state[name] = move([shard.of(value)], [part], route)[0]
        self.adopt(param, shards)

    def reconcile(self) -> None:
        """A step that failed may have reached only some slices of a parameter, which must have one state again.

        They keep the entries that all of them have, and count on from the first one's step.
        """
        for first, *others in self.stepping:
            names = _common_names([first, *others])
            for shard in (first, *others):
                shard.state = {name: shard.state[name] for name in names}
            for name, value in first.state.items():
                for shard in () if first.is_per_element(value) else others:
                    own = shard.state[name]
                    shard.state[name] = _on_cpu(value).to(own.device) if isinstance(own, Tensor) else _on_cpu(value)
        self.stepping = []

    @streams.recovering
    def _join(self, param: Tensor) -> None:
        with _torch.inference_mode(False), torch.no_grad(), one_at_a_time:
            if self.is_joined(param):  # by another thread
                return
            for other in filter(self._can_go_back, self._recent):  # or a loop over all would fill their device
                self.spread(other, self.shards[other])
            self[param] = self._merged(param, param.device)
            self._recent = [*self._recent[-_RECENT:], param]

    def _can_go_back(self, param: Tensor) -> bool:
        """Not if the user has moved it, as to the CPU, to make room."""
        if not self.is_joined(param) or self.must_stay(param) or not self.has_owners(param):
            return False
        return all(v.device == param.device for v in self._entries[param].values() if _is_per_element(v, param.shape))

    def _empty_shards(self, key: Any) -> None:
        if key in self.shards:
            self.shards[key] = [dataclasses.replace(shard, state={}) for shard in self.shards[key]]

    def _merged(self, param: Tensor, device: torch.device) -> Values:
        shards, route = self.shards[param], self.route_for([param])
        merged, first = {}, shards[0]
        like = param if param.shape == first.shape else torch.empty(first.shape, device="meta")
        for name in _common_names(shards):
            value, parts = first.state[name], [shard.state[name] for shard in shards]
            if not first.is_per_element(value):
                merged[name] = _copy_for(device, name, value, param, route)
            elif value.is_sparse:
                axis = first.window[0] if first.window else 0
                merged[name] = torch.cat([place(part, device, route) for part in parts], axis)
            else:
                merged[name] = torch.empty_like(like, dtype=value.dtype, device=device, requires_grad=False)
                move(parts, [shard.of(merged[name]) for shard in shards], route)
        return merged

    def _saved(self) -> list[tuple[Any, Any]]:
        with torch.no_grad(), one_at_a_time:
            return [(key, _on_cpu(self[key]) if self.is_joined(key) else self._merged(key, CPU)) for key in self]


def is_shared(holder: dict[Any, Any], key: Any) -> bool:
    """Whether anything but `holder` refers to its value."""
    alone = {key: object()}  # what the count includes varies with the release of Python
    return sys.getrefcount(holder[key]) > sys.getrefcount(alone[key])


def _common_names(shards: Sequence[StateShard]) -> list[str]:
    """They differ only after a step that failed."""
    return [name for name in shards[0].state if all(name in shard.state for shard in shards)]


def _is_free(values: Values, name: str, shape: torch.Size) -> bool:
    """Whether copies can take the value's place without anyone noticing."""
    if type(values[name]) is not Tensor:
        return isinstance(values[name], _CONSTANTS)
    if is_shared(values, name):
        return False
    value, alone = values[name], torch.empty(1, device=CPU)
    if value.numel() != 1 and value.shape != shape:
        return False
    if not _torch.is_strided(value):
        return value.is_sparse
    unshared = _torch.storage_users(alone.untyped_storage())
    return _torch.storage_users(value.untyped_storage()) <= unshared  # or else it has a view


def _is_per_element(value: Any, shape: Sequence[int]) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0 and list(value.shape) == list(shape)


def _copy_for(device: torch.device, name: str, value: Any, param: Tensor, route: Route) -> Any:
    """Counters that are on the CPU stay there. Of a 0-dim parameter, only the name tells a counter from a moment."""
    if not isinstance(value, Tensor):
        return copy.deepcopy(value)
    stays = value.is_cpu and not value.ndim and (name == "step" or param.ndim > 0)
    placed = value if stays else place(value, device, route)
    return placed.clone() if placed is value else placed


def _on_cpu(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _on_cpu(item) for name, item in value.items()}
    return value.detach().to(CPU, copy=True) if isinstance(value, Tensor) else copy.deepcopy(value)
