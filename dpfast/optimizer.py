"""An optimizer whose state is spread over the devices.

Its `param_groups` hold the user's own parameters, which is where schedulers, clipping and `GradScaler` look. Each
slice of a parameter has an owner, which keeps its state and runs the plain optimizer on it; see `stepping.py`.
A parameter that cannot be stepped in slices gets the plain optimizer's very step, on its own device.
"""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, optim

from . import _torch, stepping
from . import devices as _devices
from .devices import CPU, DeviceLike
from .links import Route, move, place, streams
from .optimizer_state import ShardedState, StateShard, Values, is_shared, one_at_a_time
from .sharded import plain
from .thresholds import LEAST_PART_BYTES, ROUND_BYTES

ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam, optim.SparseAdam),
    *(optim.Adagrad, optim.Adadelta, optim.RMSprop, optim.Rprop, optim.ASGD),
)
_HOOKED = optim.Optimizer.profile_hook_step(len).__code__  # of the wrapper with which torch runs the step hooks
_PREPARED = object()  # a key that carries the loaded state through torch, which leaves unknown keys alone
_Shard = StateShard  # its name in stored pickles


class ShardedOptimizer(optim.Optimizer):
    """`optimizer_class(params, **defaults)`, with its state spread evenly over `devices` (by default, every GPU).

    The class must update each element on its own, as SGD and Adam do. Torch's own are known. A class of yours says so
    with the attribute `elementwise = True`. With `peer_access=False`, here or on the parameters' wrapper, everything
    goes through host memory.
    """

    def __init__(
        self,
        params: Iterable[Any],
        optimizer_class: type[optim.Optimizer],
        *,
        devices: Sequence[DeviceLike] | None = None,
        peer_access: bool = True,
        **defaults: Any,
    ) -> None:
        _check_class(optimizer_class)
        if not isinstance(peer_access, bool):
            raise TypeError(f"peer_access must be True or False, not {peer_access!r}.")
        self.devices = (_devices.visible() or (CPU,)) if devices is None else _devices.parse_all(devices, "devices")
        self.optimizer_class, self._options, self._route = optimizer_class, defaults, Route(peer_access)
        self._plain = optimizer_class([torch.zeros(1, device=CPU)], **defaults)
        self._starts_with_state = bool(self._plain.state)  # Adagrad makes its state in the constructor
        super().__init__(params, self._plain.defaults)
        self._take_over_state()
        if self._starts_with_state:
            self._spread_all(self._params())

    def __getstate__(self) -> dict[str, Any]:
        ours = ("devices", "optimizer_class", "_options", "_route", "_plain", "_starts_with_state")
        return super().__getstate__() | {name: getattr(self, name) for name in ours}

    def __setstate__(self, state: dict[str, Any]) -> None:
        entries = state.get("state")
        if isinstance(entries, dict) and _PREPARED in entries:
            state = state | {"state": entries[_PREPARED]}
        elif isinstance(entries, dict) and (stored := [param for param in entries if _has_shards(entries[param])]):
            state = state | {"state": ShardedState(state["devices"], state["_route"], {})}
            for param in stored:
                state["state"].adopt(param, entries[param]["shards"])
        super().__setstate__(state)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            _check_group(self.param_groups[-1])
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise

    @_torch.never_compiled
    @streams.recovering
    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad(), one_at_a_time:
            self._step()
        return loss

    @streams.recovering
    def state_dict(self) -> dict[str, Any]:
        """The plain optimizer's, copied to the CPU: on one GPU it would be the very pile-up that this class avoids."""
        try:
            with self.register_state_dict_pre_hook(_ask_for_copies):  # after the user's hooks
                return super().state_dict()
        finally:
            if self.state.__class__ is ShardedState:
                self.state.is_saving = False

    @streams.recovering
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load what this class or the plain optimizer saved, from any number of devices."""
        with self.register_load_state_dict_pre_hook(ShardedOptimizer._prepare):  # type: ignore[arg-type]
            super().load_state_dict(state_dict)
        self._spread_all([param for param in self._params() if param in self.state])

    def _params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def _take_over_state(self) -> ShardedState | None:
        """`state` may be assigned. While something else holds that dict it must stay in use, and nothing is spread."""
        if not isinstance(self.state, ShardedState):
            if is_shared(vars(self), "state") or not _torch.can_split():
                return None
            self.state = ShardedState(self.devices, self._route, self.state)  # type: ignore[assignment]
        return self.state  # type: ignore[return-value]

    def _step(self) -> None:
        active = [(i, p) for i, group in enumerate(self.param_groups) for p in group["params"] if p.grad is not None]
        params, options = [param for _, param in active], [_options_of(group) for group in self.param_groups]
        if (state := self._take_over_state()) is None:
            self._step_whole(options, active)
            return
        state.reconcile()
        whole = _sharing_memory(params).union(filter(state.must_stay, params))
        sliced = [(group, param) for group, param in active if param not in whole]
        self._spread(state, [param for _, param in sliced])
        if whole:
            self._step_whole(options, [(group, param) for group, param in active if param in whole])
        if sliced:
            route = state.route_for(params)
            torch.autograd.graph.increment_version([param for _, param in sliced])  # our copies write by address
            slices = [piece for pair in sliced for piece in _slices(state, *pair)]
            state.stepping = [state.shards[param] for _, param in sliced]
            step = functools.partial(self._step_round, options, route)
            stepping.run(slices, _round_bytes(len(state.devices)), step, route)
            state.stepping = []

    def _spread_all(self, params: Sequence[Tensor]) -> None:
        """Frozen parameters are dealt apart, or they would take some device's share of the work."""
        if (state := self._take_over_state()) is not None:
            with torch.no_grad():
                for trains in (True, False):
                    self._spread(state, [p for p in params if p.requires_grad == trains and not state.must_stay(p)])

    def _spread(self, state: ShardedState, params: Sequence[Tensor]) -> None:
        """Send their state to its owners. A parameter gets those with its first state, so frozen ones seldom do."""
        places: dict[Tensor, Any] = {}
        for param in params:
            if not state.has_owners(param):
                places[param] = None
            elif state.is_joined(param):
                places[param] = state.shards[param]
        if new := [param for param, shards in places.items() if shards is None]:
            places.update(zip(new, _deal(new, state.loads()), strict=True))
        for param, shards in places.items():
            state.spread(param, shards, self._first_state if self._starts_with_state else None)

    def _first_state(self, weights: Tensor) -> Values:
        return self.optimizer_class([weights], **self._options).state[weights]

    def _step_whole(self, options: Sequence[dict[str, Any]], active: Sequence[tuple[int, Tensor]]) -> None:
        work = [(group, param, self.state.setdefault(param, {})) for group, param in active]
        self._step_plain(options, self._route, work)

    def _step_round(self, options: Sequence[dict[str, Any]], route: Route, work: Sequence[stepping.Slice]) -> None:
        for piece in work:
            piece.weights.grad = piece.grad  # type: ignore[union-attr]
        self._step_plain(options, route, [(p.label[0], p.weights, p.label[1].state) for p in work])  # type: ignore[misc]
        for piece in work:
            piece.weights.grad = None  # type: ignore[union-attr]

    def _step_plain(
        self, options: Sequence[dict[str, Any]], route: Route, work: Sequence[tuple[int, Tensor, Values]]
    ) -> None:
        """Each of `work` is a group's index, weights that have a gradient, and their state."""
        groups: dict[tuple[int, torch.device], dict[str, Any]] = {}
        states: collections.defaultdict[Any, Values] = collections.defaultdict(dict)
        for group, weights, values in work:
            device, own = weights.device, options[group]
            if (group, device) not in groups:
                groups[group, device] = {name: _option_on(value, device, route) for name, value in own.items()}
            groups[group, device].setdefault("params", []).append(weights)
            if values:  # a first state is made aside, since the optimizer would trip over half of one
                states[weights] = values
                if own.get("fused") or own.get("capturable"):
                    _bring_counters(values, device, route)
        try:
            self._plain.param_groups, self._plain.state = list(groups.values()), states
            _unhooked_step(self._plain)
        finally:
            self._plain.param_groups, self._plain.state = [], collections.defaultdict(dict)
        for _, weights, values in work:
            values.update(states[weights])
        for (group, _), used in groups.items():  # some optimizers count their steps in the group
            self.param_groups[group].update(
                {name: value for name, value in used.items() if type(value) in (int, float)}
            )

    def _prepare(self, given: dict[str, Any]) -> dict[str, Any]:
        """After the user's hooks, keep the state from torch, which would put it all on the parameters' device."""
        if _PREPARED in given["state"] or not _torch.can_split():  # the first, if Ctrl-C has left this hook in place
            return given
        groups, unused = [dict(group) for group in given["param_groups"]], dict(given["state"])
        state = ShardedState(self.devices, self._route, {})
        for saved, group in zip(groups, self.param_groups, strict=False):  # torch compares the lengths next
            pairs = zip(saved["params"], group["params"], strict=False)
            own = {param: _checked_state(unused.pop(key), param) for key, param in pairs if key in unused}
            # The plain optimizer's own loading casts the state, and brings an older torch's checkpoint up to date.
            stand_ins = [torch.empty(0, dtype=param.dtype, device=CPU) for param in own]
            options = _options_of(saved) | {"params": list(range(len(own)))}
            try:
                self._plain.param_groups = [{"params": stand_ins}]
                self._plain.load_state_dict({"state": dict(enumerate(own.values())), "param_groups": [options]})
                saved.update(_options_of(self._plain.param_groups[0]))
                for param, stand_in in zip(own, stand_ins, strict=True):
                    state.load(param, self._plain.state[stand_in])
            finally:
                self._plain.param_groups, self._plain.state = [], collections.defaultdict(dict)
        state.update(unused)
        return given | {"state": {_PREPARED: state}, "param_groups": groups}


def _has_shards(entry: Any) -> bool:
    """As in the pickles of the first format."""
    return isinstance(entry, dict) and any(isinstance(shard, StateShard) for shard in entry.get("shards", ()))


def _ask_for_copies(optimizer: optim.Optimizer) -> None:
    if isinstance(optimizer.state, ShardedState):
        optimizer.state.is_saving = True


def _slices(state: ShardedState, group: int, param: Tensor) -> Iterator[stepping.Slice]:
    grad = plain(param.grad)  # type: ignore[arg-type]
    for shard in state.shards[param]:
        yield stepping.Slice(param, state.devices[shard.owner], (group, shard), shard.of(param), shard.of(grad))


def _option_on(value: Any, owner: torch.device, route: Route) -> Any:
    if isinstance(value, tuple):
        return tuple(_option_on(item, owner, route) for item in value)
    is_elsewhere = isinstance(value, Tensor) and value.is_cuda and value.device != owner
    return move([value], [owner], route)[0] if is_elsewhere else value


def _bring_counters(values: Values, device: torch.device, route: Route) -> None:
    """Fused and capturable optimizers count on the device, but loading leaves the counters on the CPU."""
    for name, value in values.items():
        if isinstance(value, Tensor) and not value.ndim and value.device != device:
            values[name] = place(value, device, route)


def _check_class(cls: Any) -> None:
    if not (isinstance(cls, type) and issubclass(cls, optim.Optimizer)):
        raise TypeError(f"optimizer_class must be a class, such as torch.optim.AdamW, not a {type(cls).__name__}.")
    if cls not in ELEMENTWISE and getattr(cls, "elementwise", False) is not True:
        raise ValueError(
            f"optimizer_class is {cls.__name__}, which is not known to update each element on its own, so slices of a "
            f"parameter may not get the update that the whole would. Use {cls.__name__} unsharded, or one of "
            f"{', '.join(known.__name__ for known in ELEMENTWISE)}. If it is your class and is elementwise, give it "
            "the attribute `elementwise = True`."
        )


def _check_group(group: dict[str, Any]) -> None:
    if group.get("differentiable"):
        raise ValueError("differentiable is True, but a sharded step is not recorded. Use the plain optimizer.")
    for param in group["params"]:
        if param.layout != torch.strided or _torch.overrides_dispatch(type(param)):
            raise TypeError(
                f"params has a {type(param).__name__} with layout {param.layout}, which cannot be cut into slices. "
                "Give it to a plain optimizer."
            )


def _checked_state(state: dict[str, Any], param: Tensor) -> dict[str, Any]:
    for name, value in state.items():
        if isinstance(value, Tensor) and value.numel() != 1 and value.shape != param.shape:
            raise ValueError(
                f"state_dict has {name!r} of shape {list(value.shape)} for a parameter of shape {list(param.shape)}. "
                "Load the state that was saved for this model, with its parameters in the same order."
            )
    return state


def _round_bytes(devices: int) -> int:
    """Small rounds keep a PCIe link busy. But each costs the host a step on every device, which counts with many."""
    return ROUND_BYTES * min(4, max(1, devices // 4) ** 2)


def _sharing_memory(params: Sequence[Tensor]) -> set[Tensor]:
    """Those that may overlap another, or themselves. Stepped apart, one update would overwrite the other."""
    spans, found = [], set()
    for param in params:
        if extent := param.nbytes:
            if not param.is_contiguous():
                steps = zip(param.shape, param.stride(), strict=True)
                extent = (1 + sum((size - 1) * stride for size, stride in steps)) * param.itemsize
                if extent < param.nbytes or 0 in param.stride():
                    found.add(param)
            spans.append((param.data_ptr(), extent, param))
    reach, farthest = 0, None
    for start, extent, param in sorted(spans, key=operator.itemgetter(0)):  # the devices share one address space
        if farthest is not None and start < reach:
            found.update((param, farthest))
        if start + extent > reach:
            reach, farthest = start + extent, param
    return found


def _deal(params: Sequence[Tensor], loads: list[int]) -> list[list[StateShard]]:
    """Cut the weights, in their order, into equal parts that each fill a round, and give each to the least loaded.

    A parameter is cut only where a part ends, along the outermost axis in memory that is long enough.
    """
    total = sum(param.nbytes for param in params)
    parts = len(loads) * max(1, -(-total // (len(loads) * _round_bytes(len(loads)))))
    part = max(LEAST_PART_BYTES, -(-total // parts))
    dealt, owner, room = [], 0, 0
    for param in params:
        enough = -(-param.nbytes * 8 // part)  # rows, for cuts to fall within an eighth of a part of their place
        dim = max(range(param.ndim), key=lambda axis: (min(param.shape[axis], enough), param.stride(axis)), default=0)
        rows = param.shape[dim] if param.ndim and param.nbytes else 1
        row_bytes, start, shards = param.nbytes // rows, 0, []
        while start < rows:
            if room < row_bytes:
                owner, room = loads.index(min(loads)), part
            count = max(1, min(rows - start, room // max(1, row_bytes)))
            shards.append(
                StateShard(owner, param.shape, count * row_bytes, None if count == rows else (dim, start, count))
            )
            loads[owner] += count * row_bytes
            room, start = room - count * row_bytes, start + count
        dealt.append(shards)
    return dealt


def _options_of(group: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in group.items() if name not in ("params", "param_names")}


def _unhooked_step(optimizer: optim.Optimizer) -> None:
    """Global step hooks have already fired for the user's step, and should not again for each round of it."""
    step: Any = type(optimizer).step
    while getattr(step, "__code__", None) is _HOOKED:
        step = step.__wrapped__
    step(optimizer)
