"""A call's arguments by name, each with its entry of `in_dims`, and with a slot for each leaf that must be moved."""

from __future__ import annotations

import dataclasses
import enum
import inspect
import types
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .. import _torch, tree
from ..datatypes import datatype_of
from ..links import transfer
from ..options import Options
from ..tree import DEFAULT, Kind, Node, Path, Slot


@dataclasses.dataclass(frozen=True)
class Signature:
    """The names by which a method takes its arguments."""

    positional: tuple[str, ...] = ()
    keywords: frozenset[str] | None = None  # None if it takes any

    def path(self, position: int) -> Path:
        name = self.positional[position] if position < len(self.positional) else None
        return Path(f"args[{position}]", (position,)) if name is None else Path(name, (name,))

    def rule(self, in_dims: Any, name: str, position: int | None) -> Any:
        """The entry for an argument, whether it is passed by position or by name."""
        if position is None and name in self.positional:
            position = self.positional.index(name)
        if isinstance(in_dims, Mapping):
            return in_dims.get(name, in_dims.get(position, DEFAULT))
        if isinstance(in_dims, (tuple, list)):
            return in_dims[position] if position is not None and position < len(in_dims) else DEFAULT
        return DEFAULT if in_dims is None else in_dims

    def check(self, in_dims: Any, method: str) -> None:
        if isinstance(in_dims, Mapping) and self.keywords is not None:
            for name in in_dims:
                if isinstance(name, str) and name not in self.keywords:
                    known = ", ".join(sorted(self.keywords))
                    raise ValueError(f"in_dims names {name!r}, but {method} has no such argument. It takes: {known}.")


_methods: weakref.WeakKeyDictionary[types.FunctionType, Signature] = weakref.WeakKeyDictionary()


def signature_of(module: nn.Module, method: str) -> Signature:
    bound = getattr(_torch.uncompiled(module), method, None)
    function = getattr(bound, "__func__", None)
    if type(function) is not types.FunctionType:
        return _read(bound, 0)
    return _methods.get(function) or _methods.setdefault(function, _read(function, 1))


def _read(function: Any, bound: int) -> Signature:
    try:
        parameters = list(inspect.signature(function).parameters.values())[bound:]
    except (TypeError, ValueError):
        schema = getattr(function, "schema", None)  # TorchScript
        return Signature(tuple(argument.name for argument in schema.arguments[1:]) if schema else ())
    positional = tuple(p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    return Signature(positional, None if takes_any else frozenset(p.name for p in parameters))


def with_rnn_axes(options: Options, module: nn.Module, method: str, first: Any) -> Options:
    """A bare RNN says where its batch is: `batch_first` for the sequence, and always axis 1 for the hidden state."""
    rnn = _torch.uncompiled(module)
    if not isinstance(rnn, nn.RNNBase) or type(rnn).forward.__module__ != nn.RNN.__module__ or method != "forward":
        return options
    axis = 0 if rnn.batch_first else 1
    in_dims, out_dims = (None, None) if getattr(first, "ndim", 3) == 2 else (axis, 1), (axis, 1)
    return dataclasses.replace(
        options,
        in_dims=in_dims if options.in_dims is None else options.in_dims,
        out_dims=out_dims if options.out_dims is None else options.out_dims,
    )


_CACHED: Any = object()  # the rule inside a key-value cache, whose tensors have the batch first or not at all
_CONSTANTS = tree.ATOMS | {torch.device}


class Delivery(enum.Enum):
    """How a leaf reaches the shards."""

    CUT = enum.auto()
    CHUNK = enum.auto()  # cut by its own size, as nn.DataParallel does
    WHOLE = enum.auto()
    PER_LANE = enum.auto()
    HOST = enum.auto()
    HOST_WHOLE = enum.auto()
    ITEMS = enum.auto()
    PACKED = enum.auto()
    DEVICE = enum.auto()


@dataclasses.dataclass(eq=False, slots=True)
class Leaf:
    """One value that must be cut or moved. It has `size` entries on `axis`, `per_row` of them for each row."""

    path: Path
    value: Any
    in_dim: Any
    delivery: Delivery
    size: int = 0
    axis: int = 0
    per_row: int = 1


class Arguments:
    """One call's arguments. Without `cut`, they are read for a single device, which gets all of each."""

    def __init__(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], signature: Signature, options: Options, cut: bool = True
    ) -> None:
        self.leaves: list[Leaf] = []
        self.caches: list[Node] = []
        self.passed: list[tuple[Path, Any]] = []  # what each lane gets whole although nobody asked for that
        self._dim, self.keywords, self._cut = options.dim, list(kwargs), cut
        self.peer_access = options.peer_access
        self._slotted: dict[int, Node] = {}
        self._seen: dict[tuple[int, int], Any] = {}
        paths = [*map(signature.path, range(len(args))), *(Path(name, (name,)) for name in kwargs)]
        values = [*args, *kwargs.values()]
        self.opened = [(path, tree.opened(value, path.text)) for path, value in zip(paths, values, strict=True)]
        self.trees = [
            self._read(value, path, signature.rule(options.in_dims, path.text, i if i < len(args) else None))
            for i, (path, value) in enumerate(self.opened)
        ]
        # Of the tensors that have attributes or a class, by their place in `leaves`. nn.DataParallel drops both.
        self.attributes = {
            at: own
            for at, leaf in enumerate(() if options.legacy else self.leaves)
            if (own := set_on(leaf.value)) or _torch.users_class(leaf.value)
        }

    def of(self, *deliveries: Delivery) -> list[Leaf]:
        return [leaf for leaf in self.leaves if leaf.delivery in deliveries]

    @property
    def has_items(self) -> bool:
        return any(leaf.delivery is Delivery.ITEMS for leaf in self.leaves)

    @property
    def are_numbers(self) -> bool:
        """Whether there are only numbers, shapes, devices and lone strings: nothing that could be a batch."""
        nodes = [node for _, value in self.opened for node in tree.nodes(value)]
        for node in nodes:
            if node.kind is Kind.SEQUENCE and (type(node.source) is not tuple or str in map(type, node.children)):
                return False
        values = (leaf for _, value in self.opened for _, leaf in tree.leaves(value, Path("")))
        return _CONSTANTS.issuperset(map(type, values))

    def cached_leaves(self) -> set[int]:
        """The places in `leaves` of those inside key-value caches."""
        return {at for at, leaf in enumerate(self.leaves) if leaf.in_dim is _CACHED}

    def build(
        self, values: Sequence[Any], built: dict[Node, Any] | None = None
    ) -> tuple[list[Any], dict[str, Any], list[Any]]:
        """From one value for each leaf: the arguments, the keywords, and the key-value caches among them."""
        built = {} if built is None else built
        for at, attributes in self.attributes.items():
            if values[at] is not (source := self.leaves[at].value):
                vars(values[at]).update(attributes)
                values[at].__class__ = _torch.users_class(source) or type(values[at])
        members = [tree.build(member, values, built) for member in self.trees]
        count = len(members) - len(self.keywords)
        keywords = dict(zip(self.keywords, members[count:], strict=True))
        return members[:count], keywords, [built[cache] for cache in self.caches]

    def _read(self, value: Any, path: Path, rule: Any) -> Any:
        if type(value) in tree.ATOMS:
            return value
        key = id(value), id(rule)  # one tensor passed twice stays one tensor: attention tests `query is key`
        if key not in self._seen:
            read = self._read_node if type(value) is Node else self._read_leaf
            self._seen[key] = read(value, path, rule)
        return self._seen[key]

    def _read_node(self, node: Node, path: Path, rule: Any) -> Any:
        if rule == "items" and node.kind is Kind.SEQUENCE:
            return self._add(Leaf(path, node, rule, Delivery.ITEMS, len(node.children)))
        if node.kind is Kind.CUSTOM and rule is not None:
            return self._read_custom(node, path, rule)
        if node.kind is Kind.CACHE and rule is not _CACHED:
            self.caches.append(self._read_node(node, path, _CACHED))
            return self.caches[-1]
        rules = tree.rules_below(rule, node, path, "in_dims")
        children = node.children
        if not tree.ATOMS.issuperset(map(type, children)):
            members = zip(children, node.keys, rules, strict=True)
            children = [self._read(child, node.path(path, key), below) for child, key, below in members]
            if node.kind is Kind.SEQUENCE and all(map(_goes_whole, node.children)):
                self._pass(node.source, path, rule)  # such as a list of graphs
        read = node.holding(children)
        if rule is _CACHED or any(type(child) is Slot or id(child) in self._slotted for child in children):
            self._slotted[id(read)] = read
            return read
        if rule == "host" and node.kind is Kind.SEQUENCE:
            return self._add(Leaf(path, node, rule, Delivery.ITEMS, len(children)))
        self._pass(node.source, path, rule)
        # As in nn.DataParallel, each lane may pop from a list or dict of its own, and all may fill an empty one.
        return read if children and type(node.source) in (list, dict) else node.source

    def _read_custom(self, node: Node, path: Path, rule: Any) -> Any:
        if not self._cut or _goes_whole(node):
            self._pass(node.source, path, rule)
            return self._read_node(node, path, None)
        datatype = datatype_of(node.source)
        assert datatype is not None
        return self._add(Leaf(path, node, rule, Delivery.ITEMS, datatype.rows(node.source)))

    def _read_leaf(self, value: Any, path: Path, rule: Any) -> Any:
        if isinstance(rule, (Mapping, tuple, list)):
            raise ValueError(f"in_dims has {rule!r} for {path}, which is one {type(value).__name__}. Give one entry.")
        if isinstance(value, Tensor):
            return self._add(self._tensor_leaf(value, path, rule))
        if isinstance(value, PackedSequence):
            return self._add(
                Leaf(path, value, rule, Delivery.WHOLE if rule is None else Delivery.PACKED, transfer.count(value))
            )
        if rule is _CACHED and isinstance(value, torch.device):
            return self._add(Leaf(path, value, rule, Delivery.DEVICE))
        if rule in ("items", "host") and hasattr(value, "__getitem__") and hasattr(value, "__len__"):
            return self._add(Leaf(path, value, rule, Delivery.ITEMS, len(value)))  # such as a NumPy array
        return self._pass(value, path, rule)

    def _tensor_leaf(self, tensor: Tensor, path: Path, rule: Any) -> Leaf:
        if rule is None or not self._cut or tensor.ndim < (2 if rule is _CACHED else 1):
            return Leaf(path, tensor, rule, Delivery.HOST_WHOLE if rule == "host" else Delivery.WHOLE)
        if not _torch.is_strided(tensor) and rule is DEFAULT:
            return Leaf(path, tensor, rule, Delivery.WHOLE)
        if not _torch.is_strided(tensor):
            raise TypeError(
                f"{path} is a sparse, nested or quantized tensor, which cannot be cut into rows. Make it dense, "
                f"or pass {path.entry(None)} if every device needs all of it."
            )
        if rule in ("items", _CACHED) or (rule in ("host", DEFAULT) and tensor.ndim == 1):
            axis = 0
        else:
            axis = self._dim if rule in (DEFAULT, "host") else rule
        if not -tensor.ndim <= axis < tensor.ndim:
            raise ValueError(
                f"{path} has shape {list(tensor.shape)}, with no axis {axis} to cut. Give its batch axis, as in "
                f'{path.entry(0)}. None sends all of it to each device, and "host" cuts it and leaves it on the CPU.'
            )
        return Leaf(
            path,
            tensor,
            rule,
            Delivery.HOST if rule == "host" else Delivery.CUT,
            tensor.shape[axis],
            axis % tensor.ndim,
        )

    def _add(self, leaf: Leaf) -> Slot:
        self.leaves.append(leaf)
        return Slot(len(self.leaves) - 1)

    def _pass(self, value: Any, path: Path, rule: Any) -> Any:
        if rule is DEFAULT:
            self.passed.append((path, value))
        return value


def numbers_of(arguments: Arguments) -> tuple[int, list[Any], list[Any]]:
    """A hash of the arguments' shapes, the objects among them, which all lanes share, and their constants."""
    shapes = (leaf.value.shape for leaf in arguments.leaves if isinstance(leaf.value, Tensor))
    attributes = [(at, *own.items()) for at, own in arguments.attributes.items()]
    values = list(_unslotted([*arguments.trees, *attributes], set()))
    constants = [value for value in values if type(value) in _CONSTANTS]
    return hash((*shapes,)), [value for value in values if type(value) not in _CONSTANTS], constants


def _unslotted(members: Sequence[Any], seen: set[int]) -> Iterator[Any]:
    for member in members:
        if type(member) in (Node, tuple):
            children = member.children if type(member) is Node else member
            yield len(children)
            if id(member) not in seen:
                seen.add(id(member))
                yield from _unslotted([*children, *_settings(member)] if type(member) is Node else member, seen)
        elif type(member) is not Slot:
            yield member


def _settings(node: Node) -> list[tuple[str, Any]]:
    """A private object is left out: a tokenizer's batch has one, and no call with an object is taken on trust."""
    return [(name, own) for name, own in node.extras().items() if type(own) in tree.ATOMS or str(name)[:1] != "_"]


def set_on(value: Any) -> dict[str, Any]:
    """A tensor's attributes, less dpfast's own, and the compiler's marks, which tell of the whole batch's sizes."""
    if not (isinstance(value, Tensor) and value.__dict__):
        return {}
    cls, members = type(value), value.__dict__.items()
    is_ours = cls.__module__.startswith("dpfast.")
    if _torch.overrides_dispatch(cls) and not is_ours:
        return {}  # they hold its values, as a jagged tensor's do, and each piece has its own
    return {
        name: own
        for name, own in members
        if (not is_ours or hasattr(Tensor, name) or not hasattr(cls, name)) and not name.startswith("_dynamo")
    }


def _goes_whole(value: Any) -> bool:
    """Whether it is of a registered class that has no way to be cut."""
    return type(value) is Node and value.kind is Kind.CUSTOM and not getattr(datatype_of(value.source), "cut", None)
