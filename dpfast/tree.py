"""Nested arguments and outputs of any class, taken apart and put together again with their types kept."""

from __future__ import annotations

import collections
import dataclasses
import enum
import functools
import inspect
import itertools
import types
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.nn.utils.rnn import PackedSequence

from . import _torch, finalizers
from .datatypes import datatype_of

_slots_by_class: weakref.WeakKeyDictionary[type, list[str]] = weakref.WeakKeyDictionary()


def attributes_of(value: Any) -> dict[str, Any]:
    found = getattr(value, "__dict__", {})
    if not hasattr(type(value), "__slots__"):
        return found
    return {**found, **{name: getattr(value, name) for name in _slots(value.__class__) if hasattr(value, name)}}


def _slots(cls: type) -> list[str]:
    if cls not in _slots_by_class:
        _slots_by_class[cls] = [name for name, _ in inspect.getmembers(cls, inspect.ismemberdescriptor)]
    return _slots_by_class[cls]


def mapping_like(template: Any, keys: list[Any], values: list[Any]) -> Any:
    if type(template) is dict:
        return dict(zip(keys, values, strict=True))
    mapping = finalizers.copied(template)
    attributes = getattr(mapping, "__dict__", {})
    if getattr(template, "__dict__", None) is template:  # the attribute-dict idiom, which `copy` undoes
        mapping.__dict__ = mapping
    mapping.clear()
    for key, value in zip(keys, values, strict=True):
        if key in attributes and attributes[key] is template.get(key):
            attributes[key] = value
        mapping[key] = value
    return _with_new_members(mapping, map(template.get, keys), values)


def sequence_like(template: Any, values: list[Any]) -> Any:
    """It calls no constructor that is written in Python, since that may take other arguments."""
    if isinstance(template, tuple):
        makers: Any = (base.__new__ for base in type(template).__mro__)
        sequence = finalizers.disarmed(next(filter(inspect.isbuiltin, makers))(type(template), values))
        getattr(sequence, "__dict__", {}).update(getattr(template, "__dict__", {}))
    else:
        sequence = finalizers.copied(template)
        list.__setitem__(sequence if isinstance(sequence, list) else sequence.data, slice(None), values)
    return _with_new_members(sequence, template, values)


def _with_new_members(container: Any, old: Iterable[Any], new: Iterable[Any]) -> Any:
    """An attribute that was one of the members stays that member."""
    if (attributes := getattr(container, "__dict__", None)) and attributes is not container:
        pairs = {id(was): now for was, now in zip(old, new, strict=False) if type(was) not in ATOMS}
        attributes.update({name: pairs[id(own)] for name, own in attributes.items() if id(own) in pairs})
    return container


def _constructed_like(template: Any, keys: list[Any], values: list[Any]) -> Any:
    """Only its constructor knows where such a mapping keeps its members."""
    mapping = type(template)(dict(zip(keys, values, strict=True)))
    for name, own in attributes_of(template).items():
        if type(own) in ATOMS or not hasattr(mapping, name):
            object.__setattr__(mapping, name, own)
    return finalizers.disarmed(mapping)


def object_like(template: Any, names: list[str], values: list[Any]) -> Any:
    instance = finalizers.copied(template)
    for name, value in zip(names, values, strict=True):
        object.__setattr__(instance, name, value)  # it may be frozen
    return instance


MAX_DEPTH = 32
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.Size})
DEFAULT: Any = object()  # `in_dims` or `out_dims` has no entry


class Path(NamedTuple):
    """Where a leaf stands: as the user would write it, and as the keys that lead to it."""

    text: str
    keys: tuple[Any, ...] = ()

    def __str__(self) -> str:
        return self.text

    def nested(self, rule: Any) -> Any:
        for key in reversed(self.keys):
            rule = {key: rule}
        return rule

    def entry(self, rule: Any, option: str = "in_dims") -> str:
        """The option that gives this leaf `rule`, ready to paste."""
        return f"{option}={self.nested(rule)!r}".replace("'", '"')


def combined(rules: Iterable[tuple[Path, Any]], base: Any = None) -> Any:
    """One value for `in_dims` or `out_dims` that gives each path its rule, and keeps the rest of a mapping `base`."""

    def merged(old: Any, new: Any) -> Any:
        if not (isinstance(old, Mapping) and isinstance(new, Mapping)):
            return new
        return {**old, **{key: merged(old.get(key), rule) for key, rule in new.items()}}

    return functools.reduce(merged, (path.nested(rule) for path, rule in rules), base)


def entries(paths: Iterable[Path], rule: Any, option: str = "in_dims") -> str:
    """The option that gives each of these leaves `rule`, ready to paste."""
    return Path("").entry(combined((path, rule) for path in paths), option)


class Kind(enum.Enum):
    """What sort of container a Node stands for."""

    SEQUENCE = enum.auto()  # its children go by position
    MAPPING = enum.auto()
    RECORD = enum.auto()  # a named tuple or a dataclass
    CACHE = enum.auto()  # a transformers key-value cache, or one of its layers
    DISTRIBUTION = enum.auto()
    OBJECT = enum.auto()  # of a registered class, cut and joined member by member
    CUSTOM = enum.auto()  # of a registered class with functions for that; its members are only moved


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    """A container as it was when `opened`. Each child is a Node or a leaf."""

    source: Any
    kind: Kind
    keys: Sequence[Any]
    children: list[Any]
    rebuild: Callable[[list[Any]], Any]

    def path(self, parent: Path, key: Any) -> Path:
        step = f"[{key!r}]" if self.kind in (Kind.SEQUENCE, Kind.MAPPING) else f".{key}"
        return Path(parent.text + step, (*parent.keys, key))

    def extras(self) -> dict[str, Any]:
        """The attributes of a container that is opened by its items, less those that are its items."""
        source = self.source
        if type(source) in (list, tuple, dict) or not isinstance(source, (Mapping, Sequence)):
            return {}
        named = attributes_of(source)
        items = set(map(id, source.values() if isinstance(source, Mapping) else source)) if named else ()
        return {name: own for name, own in named.items() if type(own) in ATOMS or not _holds(own, items)}

    def holding(self, children: list[Any]) -> Node:
        return Node(self.source, self.kind, self.keys, children, self.rebuild)


@dataclasses.dataclass(frozen=True, slots=True)
class Slot:
    """A leaf that `build` takes from a list of values."""

    index: int


def opened(value: Any, name: str) -> Any:
    """`value` with each container replaced by a Node. A container that is reached twice gives one Node."""
    return _opened(value, name, {}, 0)


def _opened(value: Any, name: str, seen: dict[int, Node | None], depth: int) -> Any:
    if type(value) in ATOMS or isinstance(value, Tensor):
        return value
    if id(value) in seen:
        if seen[id(value)] is None:
            raise ValueError(f"{name} contains itself, so it cannot be split or joined. Remove the reference.")
        return seen[id(value)]
    node = node_of(value)
    if node is None:
        return value
    if depth == MAX_DEPTH:
        raise ValueError(f"{name} is nested more than {MAX_DEPTH} levels deep. Flatten it.")
    seen[id(value)] = None
    node.children = [_opened(child, name, seen, depth + 1) for child in node.children]
    seen[id(value)] = node
    return node


def build(tree: Any, values: Sequence[Any], built: dict[Node, Any] | None = None) -> Any:
    """The containers again, with each Slot filled from `values`."""
    if type(tree) is Slot:
        return values[tree.index]
    if type(tree) is not Node:
        return tree
    built = {} if built is None else built
    if tree not in built:
        built[tree] = tree.rebuild([build(child, values, built) for child in tree.children])
    return built[tree]


def leaves(tree: Any, path: Path, seen: set[Node] | None = None) -> Iterator[tuple[Path, Any]]:
    if type(tree) is not Node:
        yield path, tree
    elif tree not in (seen := set() if seen is None else seen):
        seen.add(tree)
        for key, child in zip(tree.keys, tree.children, strict=True):
            yield from leaves(child, tree.path(path, key), seen)


def nodes(tree: Any, seen: set[Node] | None = None) -> Iterator[Node]:
    if type(tree) is Node and tree not in (seen := set() if seen is None else seen):
        seen.add(tree)
        yield tree
        for child in tree.children:
            yield from nodes(child, seen)


def mapped(tree: Any, function: Callable[[Any], Any], done: dict[int, Any] | None = None) -> Any:
    """The same tree, with `function` of each leaf. A leaf that stands twice is mapped once."""
    done = {} if done is None else done
    if id(tree) not in done:
        if type(tree) is Node:
            done[id(tree)] = tree.holding([mapped(child, function, done) for child in tree.children])
        else:
            done[id(tree)] = function(tree)
    return done[id(tree)]


def map_leaves(value: Any, function: Callable[[Any], Any], name: str = "The value") -> Any:
    """`value` in new containers, with `function` of each leaf. It may be `opened` already; `name` is for errors."""
    return build(mapped(value if type(value) is Node else opened(value, name), function), ())


def rules_below(rule: Any, node: Node, path: Path, option: str) -> list[Any]:
    """One rule for each child. A rule that is no container holds for all that is below it."""
    if isinstance(rule, Mapping):
        if node.kind is not Kind.SEQUENCE or all(key in node.keys for key in rule):
            return [rule.get(key, DEFAULT) for key in node.keys]  # a spare key may come and go, as a loss does
    elif not isinstance(rule, (tuple, list)):
        return [rule] * len(node.keys)
    elif len(rule) == len(node.keys):
        return list(rule)
    raise ValueError(
        f"{option} has {rule!r} for {path}, which is a {type(node.source).__name__} of {len(node.keys)}. "
        "Give one entry for each of its members, or one for all."
    )


def _holds(table: Any, items: Container[int]) -> bool:
    """Whether it is one of a container's items, or the table in which that keeps them."""
    members = table.values() if type(table) is dict else table if type(table) is list else ()
    return id(table) in items or (bool(members) and all(id(own) in items for own in members))


def hidden_tensors(value: Any) -> list[Tensor]:
    """The tensors among the attributes of an object that cannot be opened, and in the lists and dicts among those."""
    if isinstance(value, (torch.nn.Module, type, types.ModuleType)):
        return []
    found = []
    for field in attributes_of(value).values():
        if type(field) not in ATOMS:
            members = field.values() if type(field) is dict else field if type(field) in (list, tuple) else [field]
            found += [member for member in itertools.islice(members, 8) if isinstance(member, Tensor)]
    return found


def is_array(value: Any) -> bool:
    """Whether it is a NumPy array with an axis, or acts as one."""
    return not isinstance(value, Tensor) and hasattr(value, "__array__") and getattr(value, "ndim", 0) > 0


def node_of(value: Any) -> Node | None:
    """A container with its own members as children, or None for a leaf."""
    cls = type(value)
    if cls is list or cls is tuple:
        return Node(value, Kind.SEQUENCE, range(len(value)), list(value), cls)
    datatype = datatype_of(value)
    if datatype is None:
        return _container(value)
    kind = Kind.OBJECT if datatype.by_members else Kind.CUSTOM
    if datatype.members and datatype.like:
        return _keyed(value, kind, datatype.members(value), datatype.like)
    node = _container(value) or _keyed(value, kind, attributes_of(value), object_like)
    return node if datatype.by_members else dataclasses.replace(node, kind=kind)


def _container(value: Any) -> Node | None:
    cls = type(value)
    if any(base.__module__ == "transformers.cache_utils" for base in cls.__mro__):
        return _keyed(value, Kind.CACHE, _cache_members(value), object_like)
    if isinstance(value, (PackedSequence, type, torch.nn.Module)):
        return None
    if isinstance(value, (dict, collections.UserDict)):
        return _keyed(value, Kind.MAPPING, value, mapping_like)
    if isinstance(value, tuple) and hasattr(cls, "_fields"):
        return Node(value, Kind.RECORD, cls._fields, list(value), functools.partial(sequence_like, value))
    if isinstance(value, Distribution):
        return _keyed(value, Kind.DISTRIBUTION, _torch.distribution_fields(value), object_like)
    if dataclasses.is_dataclass(value):
        fields = {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if hasattr(value, f.name)}
        return _keyed(value, Kind.RECORD, getattr(value, "__dict__", {}) | fields, object_like)
    if isinstance(value, types.SimpleNamespace):
        return _keyed(value, Kind.RECORD, vars(value), object_like)
    if (registered := _torch.pytree_node(cls)) is not None:
        children, context = registered.flatten_fn(value)
        children = list(children)
        return Node(
            value, Kind.SEQUENCE, range(len(children)), children, lambda new: registered.unflatten_fn(new, context)
        )
    if isinstance(value, Mapping):
        return _keyed(value, Kind.MAPPING, value, _constructed_like)
    if isinstance(value, (list, tuple, collections.UserList)):
        children = list(tuple.__iter__(value) if isinstance(value, tuple) else iter(value))
        return Node(value, Kind.SEQUENCE, range(len(children)), children, functools.partial(sequence_like, value))
    return None


def _cache_members(cache: Any) -> dict[str, Any]:
    """In some 4.x releases of transformers a cache is a module, with buffers and with other caches as its children."""
    skipped = _torch.MODULE_FIELDS - {_torch.BUFFERS, _torch.CHILDREN} if isinstance(cache, torch.nn.Module) else ()
    return {name: member for name, member in vars(cache).items() if name not in skipped}


def _keyed(value: Any, kind: Kind, members: Mapping[Any, Any], like: Callable[..., Any]) -> Node:
    keys = list(members.keys())
    return Node(value, kind, keys, [members[key] for key in keys], functools.partial(like, value, keys))
