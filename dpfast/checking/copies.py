"""A copy of the user's module for one run, and what that run has changed in it."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch, tree
from ..lanes.randomness import RandomState
from ..links import Route, place
from ..plan import Lane
from ..pystate import Image
from ..pystate.places import copied, go_back
from ..pystate.walk import ObjectKind, Walk
from ..replicas import ModuleSnapshot, Replica
from .outcome import on_cpu


class ModuleCopy:
    """A context manager, inside which `module` has weights of its own.

    It shares the user's containers, helper objects and generators, since closures may hold them too. So the tensors in
    the containers are swapped for its own, and at the end all gets back what it held.

    With `borrows` it takes no room on a GPU: the parameters share the user's memory, and their values wait on the host.
    """

    def __init__(self, snapshot: ModuleSnapshot, borrows: bool = False) -> None:
        lent = (own for own in snapshot.tensors if borrows and type(own) is nn.Parameter and own.is_cuda)
        self._lent = {id(own): (own, on_cpu(own)) for own in lent if _torch.is_strided(own)}
        device, tensors, self._originals = snapshot.home, [], {}
        for original in snapshot.tensors:
            is_lent = id(original) in self._lent
            tensors.append(
                (original.data if is_lent else _copied(original, device)).requires_grad_(original.requires_grad)
            )
            self._originals[id(tensors[-1])] = self._lent[id(original)][1] if is_lent else original
        self._replica = Replica(snapshot, tensors, Lane(0, device, slice(0, 0)))
        self.module = self._replica.module
        self._modules = dict(self.module.named_modules())

    def __enter__(self) -> ModuleCopy:
        shared = _Containers(value for module in self._modules.values() for _, value in _attributes(module)).found
        image = self._image = Image()
        image.token(self.module)
        image.enter_forwards(self._modules.values())
        image.open()
        self._random = RandomState(others=image.generators)
        self._shared = [(container, copied(container)) for container in shared]  # the image leaves out large ones
        go_back([(container, self._with_own_tensors(container)) for container in shared])
        for module in self._modules.values():
            vars(module).update({name: self._own(value) for name, value in _attributes(module) if type(value) is tuple})
        self._before = dict(self._members())
        self._contents = {name: _all_contents(value) for name, value in self._before.items()}
        return self

    def __exit__(self, *_: object) -> None:
        self._random.restore(self._image.generators)
        self._image.undo(self._image.writes())
        self._image.close(forget=True)
        go_back(self._shared)
        self._replica.release()
        for original, values in self._lent.values():
            original.data.copy_(values)

    def _with_own_tensors(self, container: Any) -> Any:
        members = copied(container)
        if type(members) is dict:
            return {self._own(key): self._own(value) for key, value in members.items()}
        return list(map(self._own, members))

    def _own(self, value: Any) -> Any:
        if type(value) is tuple and any(isinstance(member, Tensor) for member in value):
            return tuple(map(self._own, value))
        return self._replica.copy_of(value) if isinstance(value, Tensor) else value

    def call(self, method: str, args: Any, kwargs: dict[str, Any]) -> Any:
        return self._replica.call(method, args, kwargs)

    @contextlib.contextmanager
    def sparing_others(self, ends: Iterable[Tensor]) -> Iterator[None]:
        """Around a backward pass, which also reaches weights that are no part of the copy, such as an argument's."""
        kept = [(leaf, leaf.grad) for leaf in _leaves_behind(ends) if id(leaf) not in self._originals]
        try:
            for leaf, _ in kept:
                leaf.grad = None
            yield
        finally:
            for leaf, gradient in kept:
                leaf.grad = gradient

    def take_gradients(self) -> dict[str, Tensor]:
        weights = ((name, own) for name, own in self._before.items() if id(own) in self._originals and own.is_leaf)
        found = {}
        for name, own in weights:
            if own.grad is not None:
                found[name], own.grad = on_cpu(own.grad), None
        return found

    def changes(self) -> tuple[dict[str, Tensor], dict[str, Tensor], set[str]]:
        """The tensors that have other values now, their earlier values, and the members that may be scratch.

        Scratch is what forward assigned or filled, other than weights, saved buffers and losses: a count, a cached
        table, the last attention map. Whether that matters shows only in a second call.
        """
        now, earlier, scratch = {}, {}, set()
        saved = self.module.state_dict(keep_vars=True).keys()
        for name, value in self._members():
            before = self._before.get(name)
            if value is not before:
                is_loss = isinstance(value, Tensor) and value.requires_grad and value.numel() == 1 and name[-1] != "]"
                if not is_loss and name not in saved:
                    scratch.add(name)
            elif not _are_same(_all_contents(value), self._contents.get(name, [])):
                scratch.add(name)
            original = self._originals.get(id(before))
            if isinstance(value, Tensor) and not (original is not None and _are_equal(value, original)):
                if original is not None:
                    now[name], earlier[name] = on_cpu(value), on_cpu(original)
                elif value is not before and name not in scratch:
                    now[name] = on_cpu(value)
        return now, earlier, scratch

    def _members(self) -> Iterator[tuple[str, Any]]:
        for prefix, module in self._modules.items():
            own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
            for name, value in (*own, *_attributes(module)):
                name = f"{prefix}.{name}" if prefix else name
                yield name, value
                if isinstance(value, (list, tuple, dict)):
                    members = enumerate(value.values() if isinstance(value, dict) else value)
                    yield from ((f"{name}[{i}]", member) for i, member in members if isinstance(member, Tensor))


def _leaves_behind(ends: Iterable[Tensor]) -> Iterator[Tensor]:
    waiting: list[Any] = [torch.autograd.graph.get_gradient_edge(end).node for end in ends if end.requires_grad]
    seen = {None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += (following for following, _ in node.next_functions)
            if node.name().endswith("::AccumulateGrad"):
                yield node.variable


def _attributes(module: nn.Module) -> list[tuple[str, Any]]:
    fields = _torch.MODULE_FIELDS | _torch.RNN_CACHES
    return [(name, value) for name, value in vars(module).items() if name not in fields]


class _Containers(Walk):
    """The dicts, lists, sets and deques among some values, and in those, at any depth."""

    def __init__(self, values: Iterable[Any]) -> None:
        super().__init__()
        self.found: list[Any] = []
        self._follow_all(values, "", 0)
        self._drain()

    def _visit(self, value: Any, kind: ObjectKind, name: str, level: int) -> None:
        if kind.is_container:
            self.found += [value] * (kind.base is dict or kind.is_mutable_sequence)
            super()._visit(value, kind, "", level)

    def _instance(self, value: Any, kind: ObjectKind, attributes: dict[str, Any] | None, name: str, level: int) -> None:
        """A container may repeat its entries as attributes."""
        self._follow(attributes or None, name, level)


def _all_contents(value: Any) -> list[Any]:
    if type(value) in tree.ATOMS or isinstance(value, Tensor):
        return []
    copies = map(copied, _Containers([value]).found)
    return [member for own in copies for member in ([*own, *own.values()] if type(own) is dict else own)]


def _are_same(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _are_equal(tensor: Tensor, original: Tensor) -> bool:
    if tensor.device != original.device or not _torch.is_strided(tensor):
        tensor, original = on_cpu(tensor), on_cpu(original)
    return tensor.dtype == original.dtype and torch.equal(tensor, original)


def _copied(tensor: Tensor, device: torch.device) -> Tensor:
    plain = tensor.detach()
    return plain.clone() if plain.device == device else place(plain, device, Route())
