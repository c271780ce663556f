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

from .. import _torch, sharded, tree
from ..devices import CPU
from ..links import Route, place
from ..links.transfer import gather_many
from ..options import Options
from ..outputs import JoinedOutput, linked
from ..thresholds import SHARDED_FROM
from ..tree import DEFAULT, Node, Path
from .losses import Losses
from .marks import unmarked
from .spread import Spread, Unwrap, is_spread

_chain = itertools.chain.from_iterable
_values_of = operator.methodcaller("values")
_children_of, _tensors_of = operator.itemgetter(_torch.CHILDREN), operator.itemgetter(_torch.BUFFERS, _torch.PARAMETERS)


class Results:
    """Turns one call's spread tensors into plain ones, or into `ShardedTensor`s if they are large."""

    def __init__(self, options: Options, route: Route, on_join: Callable[[str, int], None]) -> None:
        self._options, self._route, self._on_join = options, route, on_join
        self._done: dict[int, tuple[Any, Any]] = {}
        self.tensors: list[Tensor] = []
        self.gathered_bytes = 0

    def output(self, value: Any, losses: Losses | None, lanes: int, has_hooks: bool) -> Any:
        """With no `losses`, no tensor had rows to cut, and a 0-dim one stays one number."""
        rule = DEFAULT if self._options.out_dims is None else self._options.out_dims
        leaf = functools.partial(self._leaf, losses, lanes)
        output = with_leaves(tree.opened(value, "The output"), leaf, rule)
        join = functools.partial(_placed_gradient, self._options, self._route, self._on_join)
        if new := linked([JoinedOutput(placed, [own], join) for own, placed in self._done.values()], has_hooks):
            return with_leaves(tree.opened(output, "The output"), lambda own, _: new.get(id(own), own))
        return output

    def _leaf(self, losses: Losses | None, lanes: int, own: Any, rule: Any) -> Any:
        if isinstance(own, PackedSequence):
            data, *orders = (self._leaf(None, lanes, member, None) for member in (own.data, *own[2:]))
            return PackedSequence(data, own.batch_sizes, *orders)
        if not isinstance(own, Tensor):
            return unmarked(own)
        is_stacked = self._options.scalars == "stack" and (rule is DEFAULT or type(rule) is int)
        if losses and is_stacked and not is_spread(own):
            own = losses.by_lane(own, lanes)
        if id(own) not in self._done:
            self._done[id(own)] = own, (placed := self.placed(own))
            self.tensors.append(placed)
            if placed is not own:
                vars(placed).update({name: self.kept(value) for name, value in vars(own).items()})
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

    def placed(self, tensor: Any) -> Tensor:
        options, device = self._options, self._options.output_device
        if is_spread(tensor) and tensor.requires_grad and tensor.is_leaf:  # a copy would not lie in the graph
            return tensor  # type: ignore[no-any-return]
        if _has_shards(tensor):
            parts = Unwrap.apply(tensor.run, tensor.cut, tensor)
            is_large = tensor.nbytes >= SHARDED_FROM and device.type == tensor.device.type
            if options.outputs == "sharded" or (options.outputs == "auto" and is_large):
                return sharded.wrap(parts, tensor.cut.axis, device, self._route, self._on_join)
            self.gathered_bytes += tensor.nbytes
            return gather_many([parts], [tensor.cut.axis], device, self._route)[0]
        tensor = tensor.full() if is_spread(tensor) else tensor
        return tensor if tensor.device in (device, CPU) else place(tensor, device, self._route)


def _placed_gradient(options: Options, route: Route, on_join: Callable[[str, int], None], grads: list[Tensor]) -> Any:
    return Results(options, route, on_join).placed(grads[0])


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
