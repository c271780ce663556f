"""The user's module as it is at this call. Its tensors and attributes are read anew each time, so none can go stale.

Only `graphs=True` uses a snapshot again, having checked that nothing has changed. So a call must not alter one.
"""

from __future__ import annotations

import collections
import itertools
import operator
import weakref
from collections.abc import Container, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _torch, forks, sharded, tree
from .._torch import BUFFERS, CHILDREN, FORWARD_HOOKS, FORWARD_PRE_HOOKS, PARAMETERS
from .bindings import Binder, Inert
from .forms import PLAIN_TENSORS, TensorForms
from .swaps import Binding

HOOKS = (FORWARD_PRE_HOOKS, FORWARD_HOOKS, _torch.BACKWARD_PRE_HOOKS, _torch.BACKWARD_HOOKS)
_chain = itertools.chain.from_iterable
_hooks_of = operator.itemgetter(*HOOKS)
_device_of = operator.attrgetter("device")

Address = tuple[int, str]  # a module's index, and the name of its member that is or holds a tensor


class Traits(NamedTuple):
    """What sets a class of module apart from those that a copy of the attributes replicates."""

    scripted: bool
    replicates_itself: bool
    compiled: bool


_traits: weakref.WeakKeyDictionary[type, Traits] = weakref.WeakKeyDictionary()  # a parametrized class holds its module


def traits(cls: type[nn.Module]) -> Traits:
    if (found := _traits.get(cls)) is None:
        scripted = issubclass(cls, _torch.ScriptModule)
        compiled = not scripted and _torch.is_compiled(cls.forward)
        found = _traits[cls] = Traits(scripted, _torch.replicates_itself(cls), compiled)
    return found


class Bounds(NamedTuple):
    """Where each kind ends in `ModuleSnapshot.tensors`."""

    parameters: int
    buffers: int
    attributes: int


class Outline(NamedTuple):
    """Where a snapshot has found things. It holds the modules' own dicts, so no tensor that the user has dropped."""

    modules: list[nn.Module]
    ids: list[int]
    classes: list[type]  # no image shows a change to these
    parameters: list[Iterable[Tensor | None]]  # live views
    buffers: list[Iterable[Tensor | None]]
    attributes: list[tuple[int, str]]  # those that a lane may need its own version of
    form: tuple[int, ...]


class ModuleSnapshot:
    """A snapshot of every module's attributes, and the tensors that each lane needs.

    `tensors` has the parameters, then the buffers, then plain tensor attributes.
    """

    def __init__(
        self,
        root: nn.Module,
        home: torch.device,
        inert: Inert | None = None,
        outline: Outline | None = None,
        forms: TensorForms | None = None,
    ) -> None:
        """`inert` is `binder.inert` of the last snapshot of this module, and `forms` are that one's.

        With its `outline`, the caller vouches that no module has changed since. The `states` are then copied
        only when they are first read, which a call with followers never does.
        """
        self.root, self.home = root, home
        self.token: int | None = None  # of the module's image, if it was read with this snapshot
        self.special: list[int] = []  # modules that a copy of their attributes does not replicate
        self.hooked: list[int] = []
        self.compiled = _torch.under_compiler()
        if outline is None or list(map(type, outline.modules)) != outline.classes:
            self.modules: list[nn.Module] = []
            self.states = []
            parameters, buffers = _distinct(*self._walk())
            self.ids = list(map(id, self.modules))
            attributes = list(self._attributes())
        else:
            self.modules, self.ids, self.form = outline.modules, outline.ids, outline.form
            parameters, buffers = _distinct(list(_chain(outline.parameters)), list(_chain(outline.buffers)))
            attributes = [(index, name, vars(self.modules[index]).get(name)) for index, name in outline.attributes]
        self._found = attributes
        self.tensors: list[Tensor] = [*parameters.values(), *buffers.values()]
        self.on_host: dict[int, Tensor] = {}  # 0-dim buffers, which ops on any device take. The lanes share them
        if set(map(_device_of, self.tensors)) - {home}:
            self.on_host = {key: own for key, own in buffers.items() if own.is_cpu and not own.ndim}
            buffers = {key: own for key, own in buffers.items() if key not in self.on_host}
            self.tensors = [*parameters.values(), *buffers.values()]
            self._check_devices()
        self.binder = Binder(self.ids, [*parameters, *buffers], home, inert or {})
        self._holders: list[Address] = []  # of `binder.tensors`, as far as attributes hold them
        self.bindings = list(self._bind_attributes(attributes))
        self.dressed = list(self._bind_tensor_states())
        self.bounds = Bounds(len(parameters), len(self.tensors), len(self.tensors) + len(self.binder.tensors))
        self.tensors += self.binder.tensors
        self.forms = forms if forms is not None and forms.describe(self.tensors) else TensorForms(self.tensors)
        self.has_subclasses = self.forms.has_subclasses
        self.compiled |= self.binder.compiled

    def outline(self) -> Outline | None:
        """None for a module with hooks or special parts, or with more children in one place than an image reads."""
        if self.special or self.hooked or self.compiled or max(len(own[CHILDREN]) for own in self.states) > 1024:
            return None
        parameters, buffers = (
            [own.values() for module in self.modules if (own := vars(module)[kind])] for kind in (PARAMETERS, BUFFERS)
        )
        attributes = [(index, name) for index, name, value in self._found if type(value) not in self.binder.ignored]
        classes = list(map(type, self.modules))
        return Outline(self.modules, self.ids, classes, parameters, buffers, attributes, self.form)

    @forks.cached_property
    def states(self) -> list[dict[str, Any]]:
        """A copy of each module's attributes."""
        copies = [vars(module).copy() for module in self.modules]
        for state in copies:
            state.update({kind: state[kind].copy() for kind in (PARAMETERS, BUFFERS, CHILDREN)})
        return copies

    def _walk(self) -> tuple[list[Any], list[Any]]:
        """Depth first, which is near the order of use, so that a bucket's gradients are ready together."""
        stack: list[Any] = [self.root]
        seen, plain = {id(None)}, set()
        parameters: list[Any] = []
        buffers: list[Any] = []
        while stack:
            module = stack.pop()
            if id(module) in seen:
                continue
            seen.add(id(module))
            index = len(self.modules)
            self.modules.append(module)
            state = module.__dict__.copy()
            if type(module) not in plain:
                kind = traits(module.__class__)
                if not any(kind):
                    plain.add(type(module))
                self.compiled |= kind.compiled
                if kind.replicates_itself:
                    self.special.append(index)
                if kind.scripted:
                    state[PARAMETERS], state[BUFFERS], state[CHILDREN] = _torch.script_members(module)
            own = state[PARAMETERS] = state[PARAMETERS].copy()
            if own:
                parameters += own.values()
            own = state[BUFFERS] = state[BUFFERS].copy()
            if own:
                buffers += own.values()
            own = state[CHILDREN] = state[CHILDREN].copy()
            if own:
                stack += reversed(own.values())
            if any(_hooks_of(state)):
                self.hooked.append(index)
                state.update({name: state[name].copy() for name in HOOKS})
            self.states.append(state)
        return parameters, buffers

    def _bind_attributes(self, attributes: list[tuple[int, str, Any]]) -> Iterator[tuple[int, str, Binding]]:
        binder = self.binder
        # Callables come last, since they may capture a container that another attribute holds.
        for index, name, value in sorted(attributes, key=lambda found: callable(found[2])):
            if binding := (binder.bind_own if name in _torch.RNN_CACHES else binder.bind)(value):
                self._holders += [(index, name)] * (len(binder.tensors) - len(self._holders))
                yield index, name, binding
        for index in self.hooked:
            for name in (FORWARD_PRE_HOOKS, FORWARD_HOOKS):
                if binding := binder.bind_own(self.states[index][name]):
                    yield index, name, binding

    def _attributes(self) -> Iterator[tuple[int, str, Any]]:
        """The attributes that are neither torch's own fields nor constants."""
        atoms, count, last = tree.ATOMS, len(_torch.MODULE_FIELD_ORDER), _torch.MODULE_FIELD_ORDER[-1]
        scripted = {index for index in self.special if isinstance(self.modules[index], _torch.ScriptModule)}
        for index, state in enumerate(self.states):
            # torch's fields come first as a rule. Skipping them at once takes a quarter off a snapshot's time.
            names = list(state)
            own = names[count:] if names[count - 1 : count] == [last] else sorted(state.keys() - _torch.MODULE_FIELDS)
            for name in () if index in scripted else own:
                cls = type(value := state[name])
                if cls not in atoms and not (cls is tuple and len(value) < 8 and atoms.issuperset(map(type, value))):
                    yield index, name, value

    def _bind_tensor_states(self) -> Iterator[tuple[Tensor, dict[str, Binding]]]:
        """Weights that are more than their values: a subclass, or one that carries attributes."""
        for tensor in self.tensors:
            if type(tensor) not in PLAIN_TENSORS:
                if sharded.settle(tensor):
                    continue
                self._check_type(tensor)
            elif not tensor.__dict__:
                continue
            elif tree.ATOMS.issuperset(map(type, tensor.__dict__.values())):
                yield tensor, {}
                continue
            bindings = ((name, self.binder.bind(value)) for name, value in vars(tensor).items())
            yield tensor, {name: binding for name, binding in bindings if binding}

    def _check_type(self, tensor: Tensor) -> None:
        if nn.parameter.is_lazy(tensor):
            raise RuntimeError(
                f"{self.name_of(tensor)} belongs to a lazy module and has no shape yet. "
                "Call the bare module once, as in model.module(x), before the first parallel call."
            )
        if _torch.overrides_dispatch(type(tensor)):
            raise TypeError(
                f"{self.name_of(tensor)} is a {type(tensor).__name__}, which keeps its data where dpfast cannot copy "
                "it. Convert it to a plain tensor, or use DistributedDataParallel."
            )

    def _check_devices(self) -> None:
        if (stray := next((tensor for tensor in self.tensors if tensor.device != self.home), None)) is not None:
            raise RuntimeError(
                f"module must have its parameters and buffers on device {self.home} (device_ids[0]) but found one of "
                f'them on device: {stray.device} ({self.name_of(stray)}). Call model.to("{self.home}").'
            )

    def name_of(self, tensor: Tensor) -> str:
        named = [*self.root.named_parameters(), *self.root.named_buffers()]
        return next((name for name, other in named if other is tensor), "a tensor attribute")

    def attribute(self, index: int, name: str) -> str:
        """The dotted name of an attribute of `modules[index]`."""
        return f"{self.names[index]}.{name}" if self.names[index] else name

    def is_captured(self, index: int, name: str) -> bool:
        """Whether a closure may assign this attribute, which in `nn.DataParallel` reaches the user's own module."""
        named = name in self.binder.captured.get(self.ids[index], ())
        return named and not any(name in self.states[index][kind] for kind in (PARAMETERS, BUFFERS, CHILDREN))

    @forks.cached_property
    def form(self) -> tuple[int, ...]:
        """Changes when modules, weights or hooks come or go, with a module's class, and with `train()` and `eval()`."""
        training = sum(getattr(module, "training", True) for module in self.modules)  # a frozen one has no flag
        return hash((*self.ids, *map(type, self.modules))), self.bounds.buffers, len(self.hooked), training

    @forks.cached_property
    def names(self) -> list[str]:
        """The dotted name of each module."""
        by_id = {id(module): name for name, module in self.root.named_modules()}
        return [by_id.get(key, "") for key in self.ids]

    @forks.cached_property
    def addresses(self) -> list[tuple[Address, int]]:
        """Where each of `tensors` is, with its id. An address outlasts `to()` and an assignment, and an id does not."""
        found = [((index, name), id(value)) for index, name, value in self._found if isinstance(value, Tensor)]
        for index, state in enumerate(self.states):
            members = (*state[PARAMETERS].items(), *state[BUFFERS].items())
            found += [((index, name), id(value)) for name, value in members if value is not None]
        holders = itertools.chain(self._holders, itertools.repeat((-1, "")))  # a hook or a weight holds the rest
        return [*found, *zip(holders, map(id, self.binder.tensors), strict=False)]

    def overlaps(self, ids: Container[int]) -> bool:
        """Whether a tensor with one of these ids shares bytes with another. Their copies on a lane share none."""
        by_storage = collections.defaultdict(list)
        for tensor in filter(_torch.is_strided, self.tensors):
            by_storage[_torch.storage_id(tensor)].append(tensor)
        for sharers in by_storage.values():
            spans = {id(own): _span(own) for own in sharers if own.numel()} if len(sharers) > 1 else {}
            for key, (start, stop) in spans.items():
                if key in ids and sum(start < end and begin < stop for begin, end in spans.values()) > 1:
                    return True
        return False

    @property
    def backward_hooks(self) -> list[Any]:
        names = (_torch.BACKWARD_PRE_HOOKS, _torch.BACKWARD_HOOKS)
        return [hook for index in self.hooked for name in names for hook in self.states[index][name].values()]

    @property
    def has_forward_hooks(self) -> bool:
        """Whether any may pass values through an object that the lanes share."""
        hooks = (hook for index in self.hooked for hook in self.states[index][FORWARD_HOOKS].values())
        return not all(map(_shares_nothing, hooks))


class Snapshots:
    """Takes one module's snapshots from call to call, and keeps what makes the next one quicker."""

    def __init__(self) -> None:
        self._inert: Inert = {}
        self._outline: Outline | None = None
        self._token: int | None = None
        self._forms: TensorForms | None = None

    def take(self, root: nn.Module, home: torch.device, token: int | None) -> ModuleSnapshot:
        """`token` is that of the module's image, if it has just been read. While it stays, the module is not walked."""
        is_same = self._outline is not None and self._outline.modules[0] is root and token == self._token
        outline = self._outline if is_same else None
        snapshot = ModuleSnapshot(root, home, self._inert, outline, self._forms)
        self._inert, self._forms, self._token, snapshot.token = snapshot.binder.inert, snapshot.forms, token, token
        if outline is None or outline.modules is not snapshot.modules:
            self._outline = None if token is None else snapshot.outline()
        return snapshot


def _distinct(parameters: list[Any], buffers: list[Any]) -> tuple[dict[int, Tensor], dict[int, Tensor]]:
    """By their ids. A tensor that is both counts as a parameter."""
    first, second = (dict(zip(map(id, own), own, strict=True)) for own in (parameters, buffers))
    first.pop(id(None), None)
    for key in (second.keys() & first.keys()) | {id(None)}:
        second.pop(key, None)
    return first, second


def _span(tensor: Tensor) -> tuple[int, int]:
    """Where its bytes start and stop in its storage."""
    start, last = int(tensor.storage_offset()), sum(map(operator.mul, (n - 1 for n in tensor.shape), tensor.stride()))
    return start * tensor.itemsize, (start + last + 1) * tensor.itemsize


def _shares_nothing(hook: object) -> bool:
    is_known = getattr(hook, "__name__", "") in ("make_inputs_require_grads", "output_capturing_hook")
    return is_known and (getattr(hook, "__module__", None) or "").startswith("transformers.")
