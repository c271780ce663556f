"""What a call that has run once gives back: its output, and what forward has left in arguments and on the module."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .. import _torch, sharded, tree
from ..devices import CPU
from ..links import Route, place
from ..links.transfer import gather_many
from ..options import Options
from ..outputs import SHARDED_FROM
from ..tree import DEFAULT, Node, Path
from .losses import Losses
from .spread import Unwrap, is_spread


class Results:
    """Turns one call's spread tensors into plain ones, or into `ShardedTensor`s if they are large."""

    def __init__(self, options: Options, route: Route, on_join: Callable[[str, int], None]) -> None:
        self._options, self._route, self._on_join = options, route, on_join
        self._done: dict[int, tuple[Any, Any]] = {}
        self.tensors: list[Tensor] = []
        self.gathered_bytes = 0

    def output(self, value: Any, losses: Losses | None, lanes: int) -> Any:
        """With no `losses`, no tensor had rows to cut, and each 0-dim one is the only lane's."""
        rule = DEFAULT if self._options.out_dims is None else self._options.out_dims

        def leaf(own: Any, rule: Any) -> Any:
            if isinstance(own, PackedSequence):
                return PackedSequence(leaf(own.data, None), own.batch_sizes, *(leaf(order, None) for order in own[2:]))
            if not isinstance(own, Tensor):
                return own
            if not is_spread(own) and self._options.scalars == "stack" and (rule is DEFAULT or type(rule) is int):
                own = losses.by_lane(own, lanes) if losses else own
            if id(own) not in self._done:
                self._done[id(own)] = own, self._placed(own)
                self.tensors.append(self._done[id(own)][1])
            return self._done[id(own)][1]

        return _mapped(tree.opened(value, "The output"), leaf, rule, Path("output"), {})

    def kept(self, value: Any) -> Any:
        """For the user to keep. One that needs a gradient stays as it is, since a copy would not lie in the graph."""
        if not is_spread(value) or value.requires_grad:
            return value
        return value.full() if value.nbytes < SHARDED_FROM else value

    def settle(self, root: nn.Module) -> None:
        """A buffer may be saved or moved by any code, so it is always plain."""
        for module in root.modules():
            state = vars(module)
            for members in (state, state[_torch.BUFFERS], state[_torch.PARAMETERS]):
                for name, value in list(members.items()) if type(members) is dict else ():
                    if is_spread(value) and members is state[_torch.PARAMETERS]:
                        members[name] = nn.Parameter(value.full().detach(), value.requires_grad)
                    elif is_spread(value):
                        members[name] = self.kept(value) if members is state else value.full()

    def _placed(self, tensor: Any) -> Tensor:
        options, device = self._options, self._options.output_device
        if is_spread(tensor) and tensor.family.whole is None and tensor.cut and tensor.cut.outer == 1:
            parts = Unwrap.apply(tensor.run, tensor.cut, tensor)
            is_large = tensor.nbytes >= SHARDED_FROM and device.type == tensor.device.type
            if options.outputs == "sharded" or (options.outputs == "auto" and is_large):
                return sharded.wrap(parts, tensor.cut.axis, device, self._route, self._on_join)
            self.gathered_bytes += tensor.nbytes
            return gather_many([parts], [tensor.cut.axis], device, self._route)[0]
        tensor = tensor.full() if is_spread(tensor) else tensor
        return tensor if tensor.device in (device, CPU) else place(tensor, device, self._route)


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
