"""Follows the few numbers that a wrapper returns into the script's own loss, so that it can be computed from others.

A loss that forward returns is one number on one device, and one for each GPU under a split. Only the script's next
lines decide whether that matters: `.mean()` and `.sum()` differ by the number of GPUs.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from ..call.diagnosis import is_out_of_memory
from ..checking.trial import FEW
from ..links import Route, place

_MAX_DEPTH = 100  # a running total is dropped before it overflows the stack


@dataclasses.dataclass(frozen=True, eq=False)
class Source:
    """An output, with the value that the script got. `call` stands for the call that returned it."""

    call: object
    name: str
    value: Tensor
    on_backward: Callable[[ScriptLoss], None] | None  # None for a call that is not being checked
    depth: int = 0


@dataclasses.dataclass(frozen=True, eq=False)
class _Op:
    """A torch function, with a `Source` or a `_Step` for each recorded argument. `index` picks one of its results."""

    function: Callable[..., Any]
    arguments: Any
    index: int | None
    depth: int


class RecordedTensor(Tensor):
    """Acts as `plain` does, and knows how it was computed."""

    plain: Tensor
    origin: Source | _Op

    @staticmethod
    def of(plain: Tensor, origin: Source | _Op) -> Tensor:
        with _torch.no_functions(), torch.enable_grad():
            tensor = plain.as_subclass(RecordedTensor)
            tensor.plain, tensor.origin = plain, origin
        return tensor

    @classmethod
    @_torch.never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        arguments = tuple(args), kwargs or {}
        followed = [leaf for leaf in _leaves(arguments) if type(leaf) is RecordedTensor]
        plain = _mapped(lambda own: own.plain if type(own) is RecordedTensor else own, arguments)
        if not followed:  # it is in a container of another class
            with _torch.no_functions():
                return func(*args, **kwargs or {})
        if func in (Tensor.backward, torch.autograd.backward):
            try:
                func(*plain[0], **plain[1])
            except RuntimeError as error:  # the split may be to blame, as for a backward from several losses
                if not is_out_of_memory(error):
                    _report(func, *arguments)
                raise
            return _report(func, *arguments)
        depth = 1 + max(own.origin.depth for own in followed)
        is_small = all(leaf.numel() <= FEW for leaf in _leaves(plain) if isinstance(leaf, Tensor))
        # An autograd Function gives its own node to the very object that its forward returns.
        goes_on = is_small and depth <= _MAX_DEPTH and not _torch.in_function_forward()
        recorded = _mapped(_recorded, arguments) if goes_on else None
        result = func(*plain[0], **plain[1])

        def follow(own: Any, index: int | None) -> Any:
            if recorded is None or type(own) is not Tensor or own.numel() > FEW:
                return own
            step = _Op(func, recorded, index, depth)
            if type(args[0] if args else None) is RecordedTensor and own is args[0].plain:  # it works in place
                args[0].origin = step
                return args[0]
            return RecordedTensor.of(own, step)

        return tuple(map(follow, result, range(len(result)))) if type(result) is tuple else follow(result, None)


class ScriptLoss:
    """One `backward()` of the script, as a function of what one call has returned."""

    def __init__(self, ends: Sequence[tuple[Source | _Op, Any]], call: object) -> None:
        self._ends, self._call = ends, call
        self.sources = [own for own in _nodes(ends) if isinstance(own, Source) and own.call is call]
        self.factors: dict[str, float] = {}  # by output: what the script's own count of GPUs changes on one device
        self.scale = 1.0  # takes out a GradScaler's, which would overflow

    @property
    def unpacks(self) -> bool:
        """Whether Python has taken entries one by one. It has then taken as many as the script happened to get."""
        return any(isinstance(own, _Op) and own.index is not None for own in _nodes(self._ends))

    def divides_by(self, counts: Collection[int]) -> bool:
        steps = (own for own in _nodes(self._ends) if isinstance(own, _Op))
        numbers = (
            leaf if "div" in name else 1 / leaf
            for step in steps
            if "div" in (name := step.function.__name__) or "mul" in name
            for leaf in _leaves(step.arguments)
            if isinstance(leaf, (int, float)) and leaf
        )
        return any(abs(number - count) < 1e-9 for number in numbers for count in counts)

    def __call__(self, outputs: Mapping[str, Tensor], is_one_device: bool) -> dict[str, Tensor]:
        """The loss's gradient for each of these outputs that it depends on."""
        try:
            return self._gradients(outputs, is_one_device, 0)
        except (IndexError, TypeError):  # as `losses[0]` raises for one number
            return self._gradients(outputs, is_one_device, 1)

    @torch.enable_grad()
    def _gradients(self, outputs: Mapping[str, Tensor], is_one_device: bool, ndim: int) -> dict[str, Tensor]:
        leaves: dict[str, Tensor] = {}
        known: dict[Any, Any] = {}

        def value(node: Any) -> Any:
            if not isinstance(node, (Source, _Op)):
                return node.clone() if isinstance(node, Tensor) else node
            if node not in known:
                known[node] = source(node) if isinstance(node, Source) else step(node)
            return known[node].clone()  # the next step may write to it

        def source(node: Source) -> Tensor:
            if node.call is self._call:
                own = place(outputs[node.name].detach(), node.value.device, Route()).clone()
                own = leaves[node.name] = own.requires_grad_(node.value.requires_grad)
            else:
                own = node.value.detach()
                own = own.flatten()[0] if is_one_device else own
            return own.view(1) if own.ndim < ndim else own

        def step(node: _Op) -> Tensor:
            args, kwargs = _mapped(value, node.arguments)
            result = node.function(*args, **kwargs)
            if node.index is None:
                return result
            return result[node.index] if node.index < len(result) else torch.zeros_like(result[0])  # `sum(losses)`

        total = sum(_weighted(value(end), value(gradient), is_one_device) for end, gradient in self._ends)
        names = [name for name, own in leaves.items() if own.requires_grad]
        if not names or not isinstance(total, Tensor) or not total.requires_grad:
            return {}
        found = torch.autograd.grad(total, [leaves[name] for name in names], allow_unused=True)
        factors = self.factors if is_one_device else {}
        return {
            name: place(own * (factors.get(name, 1) * self.scale), outputs[name].device, Route())
            for name, own in zip(names, found, strict=True)
            if own is not None
        }


def _weighted(end: Tensor, gradient: Tensor | None, is_one_device: bool) -> Tensor:
    """`backward(torch.ones(n_gpus))` gives one device one entry."""
    if gradient is None:
        if end.numel() != 1:
            raise RuntimeError("the script calls backward() on one loss for each GPU. Take their mean() first")
        return end.sum()
    return (end * (gradient.mean() if is_one_device and gradient.numel() > end.numel() else gradient)).sum()


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Torch functions take plain containers only."""
    if type(value) is dict:
        return {key: _mapped(function, own) for key, own in value.items()}
    return type(value)(_mapped(function, own) for own in value) if type(value) in (list, tuple) else function(value)


def _leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    _mapped(found.append, value)
    return found


def _recorded(leaf: Any) -> Any:
    if type(leaf) is RecordedTensor:
        return leaf.origin
    return leaf.detach().clone() if isinstance(leaf, Tensor) else leaf


def _nodes(value: Any, seen: set[Any] | None = None) -> Iterator[Source | _Op]:
    seen = set() if seen is None else seen
    for leaf in _leaves(value):
        if isinstance(leaf, (Source, _Op)) and leaf not in seen:
            seen.add(leaf)
            yield leaf
            yield from _nodes(leaf.arguments, seen) if isinstance(leaf, _Op) else ()


def _report(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Both functions hand their other arguments on as keywords."""
    tensors = _leaves(args[0])
    gradients = kwargs.get("gradient" if func is Tensor.backward else "grad_tensors")
    gradients = gradients if isinstance(gradients, (list, tuple)) else [gradients] * len(tensors)
    ends = [
        (own.origin, _recorded(grad))
        for own, grad in zip(tensors, gradients, strict=True)
        if type(own) is RecordedTensor
    ]
    calls = {own.call: own.on_backward for own in _nodes(ends) if isinstance(own, Source) and own.on_backward}
    for call, on_backward in calls.items():
        on_backward(ScriptLoss(ends, call))
