"""Puts each output in the graph of those that forward has computed from it, as `features` is in that of `logits`.

The joined outputs are copies, so the gradient of `logits` passes `features` by, inside the lanes. That is all that the
weights need. So a link costs no work in backward unless somebody wants the gradient of `features`. Then it runs the
steps between the two, and hands the result to `features`, which takes it off again before the rest goes to the lanes.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from .. import _torch
from ..sharded.tensor import ShardedTensor, or_zeros

MOST_OUTPUTS = 128  # that need a gradient. The links can grow with the square of their number
_WANTED = "One output of FastDataParallel was computed from another, whose gradient is wanted too."


class JoinedOutput(NamedTuple):
    """An output, and the tensors of forward's that it was made of."""

    tensor: Tensor
    pieces: Sequence[Tensor]
    join: Callable[[list[Tensor]], Tensor]  # makes its gradient of theirs. It is kept, so it must hold no tensor


def ancestors(tensors: Sequence[Tensor]) -> list[list[int]]:
    """For each tensor, the places of the others that it was computed from."""
    marks = {
        (tensor.grad_fn, tensor.output_nr): 1 << at
        for at, tensor in enumerate(tensors)
        if tensor.grad_fn is not None and _torch.priority(tensor.grad_fn) < _torch.FIRST  # or else it is a weight
    }
    if len(marks) < 2:
        return [[] for _ in tensors]
    stack: list[Any] = [node for node, _ in marks]
    oldest = min(map(_torch.priority, stack))
    below: dict[Any, int] = {}
    while stack:
        if (node := stack.pop()) not in below:
            edges = [edge for edge in node.next_functions if edge[0] and _torch.priority(edge[0]) >= oldest]
            if unseen := [own for own, _ in edges if own not in below]:
                stack += node, *unseen
            else:
                below[node] = functools.reduce(int.__or__, (marks.get(edge, 0) | below[edge[0]] for edge in edges), 0)
    masks = (below.get(tensor.grad_fn, 0) for tensor in tensors)
    return [[at for at in range(mask.bit_length()) if mask >> at & 1] for mask in masks]


def linked(
    copies: Sequence[JoinedOutput], has_hooks: bool = False, hidden: Mapping[int, Collection[int]] | None = None
) -> dict[int, Tensor]:
    """What to return in place of some of the copies, by their ids.

    `has_hooks` says that the user's own code may run between two of them in backward. A replayed CUDA graph has no
    steps to see or to run, so `hidden` has the ancestors of each first piece, by ids.
    """
    copies = [copy for copy in copies if copy.tensor.grad_fn is not None and _is_dense(copy.tensor)]
    if not 1 < len(copies) <= MOST_OUTPUTS or _torch.in_transform():
        return {}
    firsts = [copy.pieces[0] for copy in copies]
    if hidden is None:
        found = ancestors(firsts)
    else:
        found = [[at for at, own in enumerate(firsts) if id(own) in hidden.get(id(first), ())] for first in firsts]
    tensors = [copy.tensor for copy in copies]
    sources: dict[int, _Source] = {}
    for at in sorted(range(len(copies)), key=lambda at: len(found[at])):  # each comes after its ancestors
        if missed := [own for own in found[at] if tensors[own] is not copies[own].pieces[0]]:
            sources.update((own, _Source(tensors[own], copies[own])) for own in missed if own not in sources)
            given = [sources[own] for own in missed], has_hooks, hidden is not None
            tensors[at] = _Link.apply(given, tensors[at], *map(tensors.__getitem__, missed))
            vars(tensors[at]).update(vars(copies[at].tensor))
    return {id(copy.tensor): new for copy, new in zip(copies, tensors, strict=True) if new is not copy.tensor}


def _is_users(hook: Any) -> bool:
    """A later call that runs once puts a hook of its own on its arguments."""
    return not str(getattr(hook, "__module__", "")).startswith("dpfast.")


def _is_dense(tensor: Tensor) -> bool:
    return type(tensor) is ShardedTensor or (type(tensor) is Tensor and _torch.is_strided(tensor))


class _Source:
    """An output that others were computed from. It holds no tensor, so that a kept loss keeps no logits."""

    def __init__(self, tensor: Tensor, copy: JoinedOutput) -> None:
        self.edge, self._tensor, self._join = _edge(tensor), weakref.ref(tensor), copy.join
        self.pieces = [_edge(piece) for piece in copy.pieces]
        self._forms = [(piece.shape, piece.device) for piece in copy.pieces]
        handle = tensor.register_hook(print)  # makes the table of hooks, which outlives the tensor
        self._hooks = handle.hooks_dict_ref
        handle.remove()

    def is_wanted(self, asked: set[tuple[Any, int]]) -> bool:
        tensor, hooks = self._tensor(), (self._hooks() or {}).values()
        is_observed = any(map(_is_users, hooks)) or (tensor is not None and tensor.retains_grad)
        return self.edge[:2] in asked or (is_observed and _torch.will_run(self.edge.node))

    def lend(self, grads: Sequence[Tensor | None]) -> Tensor | None:
        """The output's gradient, from those of its pieces."""
        if all(grad is None for grad in grads):
            return None
        loan = _LentGradient(self._join(or_zeros(grads, self._forms)), self.edge.output_nr)
        _torch.after_backward(self.edge.node.register_prehook(loan.take_back).remove)
        return loan.lent


class _LentGradient:
    """A gradient that is shown to an output, and that the lanes get by their own way."""

    def __init__(self, grad: Tensor, at: int) -> None:
        self._grad, self._at, self._pass = grad, at, _torch.backward_id()
        self.lent: Any = grad.clone()  # a hook may write to it
        self._version = _torch.versions([self.lent])

    def take_back(self, grads: tuple[Any, ...]) -> Any:
        if self._pass != _torch.backward_id():  # an earlier pass has failed, and so has not ended the loan
            return None
        total = grads[self._at]
        is_all = total is self.lent and _torch.versions([total]) == self._version
        rest = None if is_all or total is None else total - self._grad
        self._grad = self.lent = None  # type: ignore[assignment]
        return *grads[: self._at], rest, *grads[self._at + 1 :]


def _edge(tensor: Tensor) -> GradientEdge:
    return GradientEdge(tensor.grad_fn, tensor.output_nr)  # type: ignore[arg-type]


class _Link(torch.autograd.Function):
    """An output as it is, with an edge to each of its sources."""

    @staticmethod
    def forward(ctx: Any, given: tuple[list[_Source], bool, bool], tensor: Tensor, *sources: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.sources, ctx.has_hooks, ctx.is_hidden = given
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        asked = set() if _torch.stores_gradients() else _torch.asked_edges()
        wanted = [source for source in ctx.sources if source.is_wanted(asked)]
        if grad is None or not wanted:
            return None, grad, *[None] * len(ctx.sources)
        start = GradientEdge(*ctx.next_functions[0])
        if ctx.is_hidden:
            raise RuntimeError(f"{_WANTED} CUDA graphs do not keep it. Make the wrapper without graphs=True.")
        if ctx.has_hooks and _torch.will_run(start.node):
            raise RuntimeError(
                f"{_WANTED} That would run the module's backward hooks twice. Hook that tensor inside forward, or ask "
                "torch.autograd.grad for the outputs' gradients alone."
            )
        ends = [edge for source in wanted for edge in source.pieces if edge.node is not None]
        grads = torch.autograd.grad([start], ends, [grad], True, torch.is_grad_enabled(), allow_unused=True)
        found = dict(zip(ends, grads, strict=True))
        lent = {source: source.lend([found.get(edge) for edge in source.pieces]) for source in wanted}
        return None, grad, *map(lent.get, ctx.sources)
