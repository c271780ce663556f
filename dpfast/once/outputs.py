"""What a call that has run once gives back: its output, and what forward has left in arguments and on the module.

Each has the form that replicas would give it. So rows are gathered or stay as a `ShardedTensor`, and a loss that
averages or sums over rows comes back once for each lane.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .. import _torch, rules, sharded, tree
from ..devices import CPU
from ..links import Route, place
from ..links.transfer import gather_many
from ..options import Options
from ..rules import Pool
from ..thresholds import SHARDED_FROM
from ..tree import DEFAULT, Node, Path
from ..watch import tags
from ..watch.tags import Partial, Tags
from .spread import Spread, Unwrap, is_spread

_chain = itertools.chain.from_iterable
_values_of = operator.methodcaller("values")
_children_of, _tensors_of = operator.itemgetter(_torch.CHILDREN), operator.itemgetter(_torch.BUFFERS, _torch.PARAMETERS)
_MEAN = Partial(Pool.MEAN, is_loss=True)
_STATISTIC = Partial(Pool.OWN, is_loss=False, is_exact=False)


class Losses:
    """Follows pooled results through the plain ops that make a loss of them."""

    def __init__(self) -> None:
        self._tags = Tags()
        self.has_any = False
        self.paused = 0  # above 0, a loss is meant for the whole batch

    def pooled(self, tensor: Tensor, pool: Pool) -> None:
        if not self.paused:
            self.has_any = True
            self._tags.mark(tensor, Partial(pool, tensor.ndim == 0))

    def follow(self, op: Any, named: dict[str, Any], result: Any) -> None:
        operands: list[Any] = [(tensor, self._tags.of(tensor)) for _, tensor in rules.operands(named)]
        if not isinstance(result, Tensor) or not any(tag for _, tag in operands):
            return
        name = rules.name_of(op)
        if name in ("add", "sub") and any(tag == _MEAN for _, tag in operands):
            # A term that is a function of the whole batch is the same in each lane's entry, as a weight penalty is.
            operands = [(tensor, None if tag == _STATISTIC else tag) for tensor, tag in operands]
        tag = tags.combined(name, op.is_view, named, operands, lambda count: not count.requires_grad)
        # A sum that is scaled may be a mean by now. As one number, both its mean and its sum are right.
        if tag is None or self.paused or (tag.pool is Pool.SUM and name in ("mul", "div")):
            tag = _STATISTIC
        is_loss = tag.is_exact and (tag.is_loss or not result.ndim)
        self._tags.mark(result, Partial(tag.pool, is_loss, tag.is_exact), is_view=op.is_view)

    def clear(self) -> None:
        self._tags.clear()

    def by_lane(self, tensor: Tensor, lanes: int) -> Tensor:
        """With the mean of the entries, or for a sum their sum, equal to one device's value."""
        tag = self._tags.of(tensor)
        if type(tag) is not Partial or not tag.is_loss or tag.pool not in (Pool.SUM, Pool.MEAN):
            return tensor
        entries = tensor.expand(lanes, *tensor.shape)
        if tag.pool is Pool.SUM and (tensor.is_floating_point() or tensor.is_complex()):
            entries = entries / lanes
        elif tag.pool is Pool.SUM:
            entries = entries // lanes
            entries[0] += tensor % lanes
        return entries.flatten(0, min(tensor.ndim, 1)).contiguous()


class Results:
    """Turns one call's spread tensors into plain ones, or into `ShardedTensor`s if they are large."""

    def __init__(self, options: Options, route: Route, on_join: Callable[[str, int], None]) -> None:
        self._options, self._route, self._on_join = options, route, on_join
        self._done: dict[int, tuple[Any, Any]] = {}
        self.tensors: list[Tensor] = []
        self.gathered_bytes = 0

    def output(self, value: Any, losses: Losses | None, lanes: int) -> Any:
        """With no `losses`, no tensor had rows to cut, and a 0-dim one stays one number."""
        rule = DEFAULT if self._options.out_dims is None else self._options.out_dims
        leaf = functools.partial(self._leaf, losses, lanes)
        return with_leaves(tree.opened(value, "The output"), leaf, rule)

    def _leaf(self, losses: Losses | None, lanes: int, own: Any, rule: Any) -> Any:
        if isinstance(own, PackedSequence):
            data, *orders = (self._leaf(None, lanes, member, None) for member in (own.data, *own[2:]))
            return PackedSequence(data, own.batch_sizes, *orders)
        if not isinstance(own, Tensor):
            return own
        is_stacked = self._options.scalars == "stack" and (rule is DEFAULT or type(rule) is int)
        if losses and is_stacked and not is_spread(own):
            own = losses.by_lane(own, lanes)
        if id(own) not in self._done:
            self._done[id(own)] = own, self._placed(own)
            self.tensors.append(self._done[id(own)][1])
        return self._done[id(own)][1]

    def written(self, value: Any, argument: Tensor) -> Tensor:
        """What to copy into an argument that forward has written to. A sharded one gets its rows where they are."""
        if _has_shards(value) and sharded.placement(argument):
            parts = Unwrap.apply(value.run, value.cut, value)
            return sharded.wrap(parts, value.cut.axis, argument.device, self._route, self._on_join)
        return value.full() if is_spread(value) else value

    def kept(self, value: Any) -> Any:
        """For the user to keep. One that needs a gradient stays as it is, since a copy would not lie in the graph."""
        if not is_spread(value) or value.requires_grad:
            return value
        return value.full() if value.nbytes < SHARDED_FROM else value

    def settle(self, modules: Sequence[nn.Module]) -> None:
        """With the modules that the call began with. Any code may save or move a buffer, so that is made plain."""
        states = list(map(vars, modules))
        if not {id(None), *map(id, modules)}.issuperset(map(id, _members(map(_children_of, states)))):
            states = list(map(vars, modules[0].modules()))  # forward has added some
        if Spread in set(map(type, _members((*states, *_chain(map(_tensors_of, states)))))):
            for state in states:
                for members in (state, *_tensors_of(state)):
                    if type(members) is dict:
                        self._settle(members, state)

    def _settle(self, members: dict[str, Any], state: dict[str, Any]) -> None:
        for name, value in list(members.items()):
            if is_spread(value) and members is state[_torch.PARAMETERS]:
                members[name] = nn.Parameter(value.full().detach(), value.requires_grad)
            elif is_spread(value):
                members[name] = self.kept(value) if members is state else value.full()

    def _placed(self, tensor: Any) -> Tensor:
        options, device = self._options, self._options.output_device
        if _has_shards(tensor):
            parts = Unwrap.apply(tensor.run, tensor.cut, tensor)
            is_large = tensor.nbytes >= SHARDED_FROM and device.type == tensor.device.type
            if options.outputs == "sharded" or (options.outputs == "auto" and is_large):
                return sharded.wrap(parts, tensor.cut.axis, device, self._route, self._on_join)
            self.gathered_bytes += tensor.nbytes
            return gather_many([parts], [tensor.cut.axis], device, self._route)[0]
        tensor = tensor.full() if is_spread(tensor) else tensor
        return tensor if tensor.device in (device, CPU) else place(tensor, device, self._route)


def _members(tables: Iterable[Any]) -> Iterator[Any]:
    """Each call reads hundreds of tables, so that takes no Python."""
    return _chain(map(_values_of, filter(None, tables)))


def _has_shards(value: Any) -> bool:
    return is_spread(value) and value.is_its_parts


def with_leaves(opened: Any, leaf: Callable[[Any, Any], Any], rule: Any = DEFAULT) -> Any:
    """An output with `leaf` of each leaf and its entry of `out_dims`."""
    return _mapped(opened, leaf, rule, Path("output"), {})


def _mapped(node: Any, leaf: Callable[[Any, Any], Any], rule: Any, path: Path, done: dict[int, Any]) -> Any:
    """A container is made anew only if one of its members is, and a key-value cache never."""
    if type(node) is not Node:
        return leaf(node, rule)
    if node.kind is tree.Kind.CACHE:
        return node.source
    if id(node) not in done:
        below = tree.rules_below(None if node.kind is tree.Kind.DISTRIBUTION else rule, node, path, "out_dims")
        members = zip(node.keys, node.children, below, strict=True)
        new = [_mapped(child, leaf, own, node.path(path, key), done) for key, child, own in members]
        old = (child.source if type(child) is Node else child for child in node.children)
        is_same = all(one is other for one, other in zip(new, old, strict=True))
        done[id(node)] = node.source if is_same else node.rebuild(new)
    return done[id(node)]
