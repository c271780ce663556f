"""One lane's copy of the module's Python objects: how it is made, what forward writes to it, and when it is freed."""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch, forks
from .._torch import BUFFERS, CHILDREN, FORWARD_HOOKS, FORWARD_PRE_HOOKS, PARAMETERS
from ..finalizers import copied, disarmed
from ..plan import Lane
from .gates import Awaitable, await_weights
from .hooks import in_lane
from .snapshot import HOOKS, ModuleSnapshot, traits
from .swaps import Swap

KINDS = (PARAMETERS, BUFFERS, CHILDREN)
DELETED: Any = object()  # the value of a member that is not there


def members_of(state: dict[str, Any]) -> dict[str, Any]:
    """A module's attributes with its weights and children. Through `dict`, since this must wait for no weight."""
    return {name: value for kind in KINDS for name, value in dict.items(state[kind])} | state


def member_of(state: dict[str, Any], name: str) -> Any:
    place = state if name in state else next((state[kind] for kind in KINDS if name in state[kind]), {})
    return dict.get(place, name, DELETED)


def set_member(state: dict[str, Any], model: dict[str, Any], name: str, value: Any) -> None:
    """Put `value` in a module's `state`, as the kind of member that `name` is in the state `model`."""
    place = next((state[kind] for kind in KINDS if name in model[kind]), state)
    for members in (state, *(state[kind] for kind in KINDS)):
        if name in members and (members is not place or value is DELETED):
            del members[name]
    if value is not DELETED:
        place[name] = value


_TORCHS = (_torch.MODULE_FIELDS - {"training"}) | _torch.RNN_CACHES | {_torch.IS_REPLICA}


class Replica:
    """`module` has the user's classes and attributes, with `tensors` in place of `snapshot.tensors`.

    `arrivals` is given while some of those tensors are still on their way to the lane.
    """

    def __init__(
        self,
        snapshot: ModuleSnapshot,
        tensors: Sequence[Tensor],
        lane: Lane,
        in_turn: bool = False,
        arrivals: Awaitable | None = None,
    ) -> None:
        self._snapshot, self.tensors, self.lane = snapshot, tensors, lane
        swap = self._swap = Swap(lane.device, lane.device == snapshot.home, in_turn)
        self._watched: list[tuple[int, Collection[Any], list[Any]]] = []
        swap.update(zip(map(id, snapshot.tensors), tensors, strict=True))
        swap.update(snapshot.on_host)
        self._modules: list[Any] = [disarmed(object.__new__(type(module))) for module in snapshot.modules]
        for index in snapshot.special:
            if not traits(type(snapshot.modules[index])).scripted:  # type: ignore[arg-type]
                self._modules[index] = copied(snapshot.modules[index], _torch.self_made_replica)
        swap.update(zip(snapshot.ids, self._modules, strict=True))
        self._dress_tensors()
        self._states = self._fill_modules()
        if arrivals is not None:
            await_weights(snapshot, self._states, arrivals)
        for index, name, binding in snapshot.bindings:
            if self._states[index].get(name) is snapshot.states[index][name] or name in _torch.MODULE_FIELDS:
                self._states[index][name] = binding(swap)
        for index in snapshot.hooked:
            for name in (_torch.BACKWARD_PRE_HOOKS, _torch.BACKWARD_HOOKS):
                self._states[index][name] = in_lane(snapshot.states[index][name], lane)
        self._start = {(index, name): self._states[index].get(name) for index, name, _ in snapshot.bindings}
        self.module: nn.Module = swap[snapshot.ids[0]]

    def _dress_tensors(self) -> None:
        snapshot, swap = self._snapshot, self._swap
        if not snapshot.compiled:  # the compiler takes a Parameter for a leaf that stays where it is
            self._set_class(Tensor, nn.Parameter)
        for original, bindings in snapshot.dressed:
            own = swap[id(original)]
            if own is not original:
                if type(original) not in (Tensor, nn.Parameter):
                    own = swap[id(original)] = own.as_subclass(type(original))
                vars(own).update(vars(original))
                vars(own).update((name, binding(swap)) for name, binding in bindings.items())

    def _set_class(self, old: type[Tensor], new: type[Tensor]) -> None:
        """Of the tensors that stand for parameters. Forward may branch on `isinstance(self.scale, nn.Parameter)`."""
        for own, original in zip(self.tensors, self._snapshot.tensors, strict=True):
            if type(own) is old and type(original) is nn.Parameter and own is not original:
                own.__class__ = new

    def _fill_modules(self) -> list[dict[str, Any]]:
        snapshot, swap = self._snapshot, self._swap
        bases = snapshot.states
        if snapshot.special:
            bases = list(bases)
            for index in snapshot.special:
                self._script(index)
                members = {name: bases[index][name] for name in (PARAMETERS, BUFFERS, CHILDREN)}
                bases[index] = (vars(self._modules[index]) or bases[index]) | members
        states = []
        set_attribute, hooks = object.__setattr__, collections.OrderedDict
        # This runs for each module in each lane. Spelt out, it takes a third less time than loops over the five names.
        for module, base in zip(self._modules, bases, strict=True):
            state = base.copy()
            parameters = state[PARAMETERS] = {}
            for name, value in base[PARAMETERS].items():
                parameters[name] = swap[id(value)]
            buffers = state[BUFFERS] = {}
            for name, value in base[BUFFERS].items():
                buffers[name] = swap[id(value)]
            children = state[CHILDREN] = {}
            for name, value in base[CHILDREN].items():
                children[name] = swap[id(value)]
            # Hooks that forward adds must not fire in other lanes.
            state[FORWARD_HOOKS] = own.copy() if (own := base[FORWARD_HOOKS]) else hooks()
            state[FORWARD_PRE_HOOKS] = own.copy() if (own := base[FORWARD_PRE_HOOKS]) else hooks()
            set_attribute(module, "__dict__", state)
            states.append(state)
        return states

    def _script(self, index: int) -> None:
        """TorchScript keeps its members in C++, so each module is made after its children."""
        snapshot, swap = self._snapshot, self._swap
        module, state = snapshot.modules[index], snapshot.states[index]
        if isinstance(module, _torch.ScriptModule) and swap[id(module)] is self._modules[index]:
            for child in state[CHILDREN].values():
                self._script(snapshot.ids.index(id(child)))
            members = state[PARAMETERS] | state[BUFFERS] | state[CHILDREN]
            swap[id(module)] = _torch.script_replica(module, {name: swap[id(value)] for name, value in members.items()})

    def function(self, method: str) -> Callable[..., Any]:
        return self.module if method == "forward" else getattr(self.module, method)

    def call(self, method: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return _torch.call_as_caller_would(self.function(method), args, kwargs)

    def state(self, index: int) -> dict[str, Any]:
        """The attributes of this lane's copy of `snapshot.modules[index]`."""
        return self._states[index]

    def copy_of(self, value: Any) -> Any:
        """This lane's version of one of the user's modules or tensors. Anything else comes back as it is."""
        return self._swap.get(id(value), value)

    def original_of(self, value: Any) -> Any:
        """The reverse of `copy_of`."""
        return self._originals.get(id(value), value)

    def is_copy(self, key: int) -> bool:
        """Whether this is the id of an object that stands in for one of the user's."""
        return key in self._originals and id(self._originals[key]) != key

    @forks.cached_property
    def _originals(self) -> dict[int, Any]:
        snapshot, swap = self._snapshot, self._swap
        known = (*snapshot.modules, *snapshot.tensors, *snapshot.binder.originals.values())
        return {id(swap[id(original)]): original for original in known if id(original) in swap}

    def has_written(self, index: int, name: str) -> bool:
        """Whether forward has assigned or deleted this member of `snapshot.modules[index]`."""
        base = self._snapshot.states[index]
        before = base[name] if name in base else self.copy_of(member_of(base, name))
        return member_of(self._states[index], name) is not self._start.get((index, name), before)

    def writes(self, indices: Iterable[int]) -> Iterator[tuple[int, str, Any]]:
        """What forward has assigned in these modules: the module's index, the name, and the value or `DELETED`."""
        for index in indices:
            if index not in self._snapshot.special:
                now, before = members_of(self._states[index]), members_of(self._snapshot.states[index])
                for name in before | now:
                    value = now.get(name, DELETED)
                    if name not in _TORCHS and value is not before.get(name, DELETED) and self.has_written(index, name):
                        yield index, name, value

    def watch(self, indices: Sequence[int]) -> None:
        """Before forward: prepare `touched` for these modules."""
        watched = [(index, self._states[index]) for index in indices]
        watched += [(index, state[kind]) for index, state in watched for kind in KINDS]
        # Through `dict`, since this must wait for no weight.
        self._watched = [(index, now := dict.values(members), list(now)) for index, members in watched]

    def touched(self) -> list[int]:
        """The watched modules in which a member has been assigned. It is far quicker than `writes`."""
        found = (
            index
            for index, now, before in self._watched
            if len(now) != len(before) or any(map(operator.is_not, now, before))
        )
        return sorted(set(found))

    def has_set_up(self) -> bool:
        """Whether forward has added a hook, or changed a module's class. Neither reaches the user's module."""
        if list(map(type, self._modules)) != list(map(type, self._snapshot.modules)):
            return True
        pairs = zip(self._states, self._snapshot.states, strict=True)
        return any(now[name].keys() - old[name].keys() for now, old in pairs for name in HOOKS if now[name])

    def has_changed_containers(self) -> bool:
        return any(container.has_changed() for container in self._swap.containers)

    def mark_as_replica(self) -> None:
        """As `nn.DataParallel` does, so that torch warns of a `zero_grad` that can have no effect."""
        self._set_class(nn.Parameter, Tensor)
        for state in self._states:
            state[_torch.IS_REPLICA] = True

    def hand_back(self) -> None:
        """Pass on the writes that reach the user's module in `nn.DataParallel`: through containers and closures."""
        snapshot = self._snapshot
        for container in self._swap.containers:
            container.hand_back(self.original_of)
        if captured := snapshot.binder.captured:
            for index, name, value in self.writes(i for i, key in enumerate(snapshot.ids) if key in captured):
                if snapshot.is_captured(index, name):
                    state = vars(snapshot.modules[index])
                    set_member(state, state, name, self.original_of(value))

    def release(self) -> None:
        """Break the cycles that bound methods make, which would hold the weights until the collector runs."""
        for index, name in self._start:
            state = self._states[index]
            if name in _torch.MODULE_FIELDS:
                state[name] = collections.OrderedDict({-1: _Released("hooks")})
            elif name in state and not isinstance(state[name], (Tensor, torch.device)):
                state[name] = _Released(name)
        self._swap.clear()
        self._swap.containers.clear()


class Original(Replica):
    """The user's own module in the place of a replica, for a forward that is known to assign nothing.

    Should it do so after all, the module's image shows that.
    """

    def __init__(self, snapshot: ModuleSnapshot, lane: Lane) -> None:
        self.module, self.tensors, self.lane = snapshot.root, snapshot.tensors, lane
        self._snapshot, self._watched, self._swap = snapshot, [], Swap(lane.device, True, False)

    def watch(self, indices: Sequence[int]) -> None:
        pass


class _Released:
    """Takes the place of an attribute that led back to a replica."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __call__(self, *_: Any, **__: Any) -> Any:
        raise RuntimeError(
            f"A lane's copy of the module was used after its call had ended, when its {self._name} had been freed. "
            "Keep the call's output until the last backward, and pass retain_graph=True to each one before that."
        )

    __getitem__ = __iter__ = __len__ = __call__

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self()


class ReplicaKeeper:
    """Releases replicas when it is dropped."""

    def __init__(self, replicas: dict[int, list[Replica]]) -> None:
        self._replicas = replicas

    def attach(self, outputs: Sequence[Tensor]) -> None:
        """Each output holds the keeper until its graph is freed. A loss that is kept after that holds no weights."""
        for output in outputs:
            if output.grad_fn is not None:
                output.grad_fn.register_prehook(functools.partial(_let_go, [self]))

    def __del__(self) -> None:
        for replicas in self._replicas.values():
            while replicas:
                replicas.pop().release()


def _let_go(held: list[ReplicaKeeper], _: Any) -> None:
    if not _torch.keeps_graph():
        _torch.after_backward(held.clear)
