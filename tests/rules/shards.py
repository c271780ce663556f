"""Does what a layout says, in the plainest way, so that the result can be compared with the whole op's."""

import functools

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only, tree_structure, tree_unflatten

from dpfast import rules
from dpfast.rules import Cut, Pool
from dpfast.rules.table import entry_of

aten = torch.ops.aten


class Own(list):
    """The shards' results of `Pool.OWN`."""


def split(tensor, cut, sizes):
    shape = cut.outer, sum(sizes), tensor.shape[cut.axis] // (cut.outer * sum(sizes))
    blocks = tensor.unflatten(cut.axis, shape).split(sizes, cut.axis + 1)
    return [block.flatten(cut.axis, cut.axis + 2).clone(memory_format=torch.contiguous_format) for block in blocks]


def joined(parts, place, sizes):
    if place is Pool.OWN:
        return Own(parts)
    if place is Pool.MEAN:
        return sum(part * size for part, size in zip(parts, sizes, strict=True)) / sum(sizes)
    if isinstance(place, Pool):
        assert len({part.shape for part in parts}) == 1
        return functools.reduce({Pool.SUM: torch.add, Pool.MAX: torch.maximum, Pool.MIN: torch.minimum}[place], parts)
    each = parts[0].shape[place.axis] // (place.outer * sizes[0])
    blocks = [part.unflatten(place.axis, (place.outer, size, each)) for part, size in zip(parts, sizes, strict=True)]
    return torch.cat(blocks, place.axis + 1).flatten(place.axis, place.axis + 2)


def shard_calls(given, layout, sizes, own=lambda tensor: None):
    """Each shard's arguments, on copies. `given` has the whole's by name, and `own` the parts of what is `Own`."""
    columns = []
    for position, ((_, tensor), cut) in enumerate(zip(rules.operands(given), layout.operands, strict=True)):
        parts = own(tensor) or (split(tensor, cut, sizes) if cut else [tensor.clone() for _ in sizes])
        if tensor is layout.numbers:
            parts = [part - part.min() for part in parts]
        if position == layout.addend:
            parts[1:] = map(torch.zeros_like, parts[1:])
        columns.append(iter(parts))
    for size in sizes:
        operands = map(next, columns)
        named = tree_map_only(Tensor, lambda _, operands=operands: next(operands), given)

        def scale(number, size=size):
            return number if number == -1 else number * size // sum(sizes)

        for name, position in layout.scaled:
            if position is None:
                named[name] = scale(named[name])
            else:
                named[name] = [scale(n) if at == position else n for at, n in enumerate(named[name])]
        yield named


def on_shards(op, given, layout, sizes, own=lambda tensor: None, kernel=None):
    """The leaves of the joined result, where each has its rows, and their structure."""
    name, is_mean = rules.name_of(op), rules.bind(op, (), given).get("reduction") == 1
    by_weight = is_mean and name.startswith("nll") and name.endswith("forward")
    results = []
    for size, named in zip(sizes, shard_calls(given, layout, sizes, own), strict=True):
        # The table leaves `squeeze` and the losses' means to its callers.
        if name == "squeeze":
            dims, shape = named.get("dim", range(given["self"].ndim)), given["self"].shape
            result = named["self"].squeeze([d for d in ([dims] if isinstance(dims, int) else dims) if shape[d] == 1])
        else:
            result = (kernel or op)(**named | ({"reduction": 2} if by_weight else {}))
        results.append(result * size / sum(sizes) if is_mean and "backward" in name and "nll" not in name else result)
    leaves, places = [], []
    for position, parts in enumerate(zip(*map(tree_leaves, results), strict=True)):
        place = layout.result(position, parts[0].ndim) if isinstance(parts[0], Tensor) else None
        if place is None:
            assert len(set(parts)) == 1
        leaves.append(parts[0] if place is None else joined(parts, Pool.SUM if by_weight else place, sizes))
        places.append(place)
    if by_weight:
        leaves[0] = leaves[0] / leaves[1]
    return leaves, places, tree_structure(results[0])


def counts_up(layout):
    numbers = layout.numbers
    return numbers is None or numbers.flatten().tolist() == [n * layout.step for n in range(numbers.numel())]


def by_name(op, args, kwargs):
    """The arguments that were given, in the schema's order."""
    return {
        name: value
        for at, (name, value) in enumerate(rules.bind(op, args, kwargs).items())
        if at < len(args) or name in kwargs
    }


class Shards(TorchDispatchMode):
    """Runs each op on shards if it has a rule, and keeps the joined results. Rows and `Own` results are followed.

    Attributes:
        mixed: The ops that met rows and had no rule.
        tried: The table's entries that ran.
    """

    def __init__(self, sizes, kernels=None):
        super().__init__()
        self.sizes, self.kernels, self.mixed, self.tried, self.known = sizes, kernels or {}, [], set(), {}

    @staticmethod
    def key(tensor):
        """Autograd saves a result as another object."""
        return tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.shape, tensor.stride()

    def mark(self, tensor, what):
        self.known[self.key(tensor)] = what, tensor
        return tensor

    def lookup(self, kind, tensor):
        what, _ = self.known.get(self.key(tensor), (None, None))
        return what if isinstance(what, kind) else None

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, kernel = kwargs or {}, self.kernels.get(rules.name_of(op), op)
        named, given = rules.bind(op, args, kwargs), by_name(op, args, kwargs)
        cut_of, own = functools.partial(self.lookup, Cut), functools.partial(self.lookup, Own)
        layout = rules.find(op, named, cut_of, sum(self.sizes), addends=True)
        if layout is None or not counts_up(layout):
            tensors = [tensor for _, tensor in rules.operands(named)]
            assert op is aten.detach.default or not any(map(own, tensors)), f"{op} needs the shards' own results"
            self.mixed += [rules.name_of(op)] * (
                any(map(cut_of, tensors)) and not op.__name__.startswith(("new_", "device"))
            )
            return op(*args, **kwargs) if kernel is op else kernel(**given)
        self.tried.add(entry_of(op))
        leaves, places, structure = on_shards(op, given, layout, self.sizes, own, kernel)
        if op.is_view or torch.Tag.inplace_view in op.tags:
            views = tree_leaves(op(*args, **kwargs))
            assert [leaf.shape for leaf in leaves] == [view.shape for view in views]
            leaves = views
        elif "self" in rules.written(op):
            leaves = [args[0].copy_(leaves[0])]
        for position, (leaf, place) in enumerate(zip(leaves, places, strict=True)):
            if isinstance(leaf, Own):
                leaves[position] = self.mark(leaf[0].clone(), leaf)
            elif isinstance(place, Cut):
                self.mark(leaf, place)
        return tree_unflatten(leaves, structure)
