"""One lane's captured forward for one cache key, and its backward passes.

There is one backward for each set of outputs that a loss uses, and each state that backward finds. A program may set a
flag around `backward()`, so the state that held for forward says nothing of it.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _torch, kernels, tree
from ...outputs import ancestors
from ...pystate import Guards, Reach, Refusal, Trace
from ...pystate.guards import is_constant, writing
from ...pystate.trace import can_trace
from ...replicas import Replica, ReplicaKeeper
from ...weights import LaneWeights
from ..eager import Task
from .audit import Audit
from .key import tensors_of
from .recorder import Recorder, capture_stream
from .segments import INPUTS, Cutter, FirstReads, GroupGradients, Taps

_MAX_BACKWARDS = 4  # for one set of outputs
_TOO_OFTEN = Refusal(
    "what its backward reads changes too often for a capture to pay",
    "Keep a value that changes in a buffer, and write it in place.",
)

Used = tuple[int, ...]  # the outputs that get gradients


@dataclasses.dataclass
class Backward:
    """One captured pass. `seeds` take the gradients of the outputs. Without `guards`, it serves one replay only."""

    seeds: list[Tensor]
    segments: list[tuple[torch.cuda.CUDAGraph, list[GroupGradients]]]
    guards: Guards | None = None


class _WarmUp(NamedTuple):
    reached: set[int]  # the gradient groups in use
    forked: bool  # whether ops run on other streams
    runs_python: bool  # whether backward runs the user's code; if not, it reads only torch's settings
    ops: collections.Counter[str]  # of forward


class Capture:
    """The graphs, the tensors at whose addresses they work, and the autograd graph that was built while capturing.

    That graph's saved tensors are the ones that a replay fills. It runs eagerly only as a last resort, which attention
    with dropout rules out: that saves other things in a capture than outside one.

    `values` are the lane's arguments, opened. `used` are the outputs that the loss is expected to use, if known.
    """

    outputs: list[Tensor]
    tree: Any  # the output, opened, with a slot for each of those
    ends: list[int]  # the outputs that need gradients
    ancestors: list[list[int]]  # for each output, those that it was computed from
    echoes: list[tuple[int, int]]  # each output that is an input, and that input

    def __init__(self, task: Task, weights: LaneWeights, values: Any, used: Collection[int], trace: Trace) -> None:
        self.device, self._lane, self._trace = weights.lane.device, weights.lane, trace
        self._groups = [reduction.group.indices for reduction, _ in weights.reductions]
        self._copies = weights.copies  # held, so that the lane comes back to these addresses
        self._recorder = Recorder(self.device)
        self._backwards: dict[Used, list[Backward]] = collections.defaultdict(list)
        self._replicas: list[Replica] = []
        self._keeper = ReplicaKeeper({0: self._replicas})
        given = tensors_of(values)
        self.wanted = [i for i, tensor in enumerate(given) if tensor.requires_grad and torch.is_grad_enabled()]
        with torch.inference_mode(False), torch.no_grad():
            self.inputs = [torch.empty_like(tensor) for tensor in given]
            kernels.copy(self.inputs, given)
            tensors = [_torch.borrowed(value) for value in weights.values]
        travelling = _travelling(weights, alone=len(task.plan.lanes) == 1)
        self._sizes = [sum(map(travelling.__getitem__, group)) for group in self._groups]
        weights.arrivals.wait_all()
        with capture_stream(self.device):
            warm_up = self._warm_up(task, tensors, values)
            self.reached = warm_up.reached
            self._snapshot, self._runs_python = task.snapshot, warm_up.runs_python
            self._lanes = 0 if warm_up.forked else len(task.plan.lanes)  # a graph cannot end before its forks rejoin
            self._audit = Audit(self.device, [*tensors, *self.inputs], torch.is_grad_enabled())
            self._taps = Taps(self.device, torch.is_grad_enabled())
            self.segments = self._capture_forward(task, tensors, values, travelling)
            self.extra_ops = sorted(self._audit.ops - warm_up.ops)  # those that forward runs only in a capture
            if ends := tuple(index for index in self.ends if index in used or not used):
                self._backwards[ends].append(self._record_backward(ends, trace.refusing()))

    @property
    def foreign(self) -> list[Tensor]:
        return list(self._audit.foreign.values())

    @property
    def can_run_eagerly(self) -> bool:
        return not self._audit.drops_attention

    def hold_in(self, state: Guards) -> None:
        """The backward that came with forward was captured in this state, which still holds."""
        for passes in self._backwards.values():
            passes[0].guards = state if self._runs_python else _settings()

    def backward(self, used: Used, refuse: Callable[[Refusal], None]) -> Backward:
        """The pass for the present state, which is captured if there is none. `refuse` hears what bars later calls."""
        passes = self._backwards[used]
        for backward in reversed(passes):
            if backward.guards is not None and backward.guards.change() is None:
                return backward
        with capture_stream(self.device):
            if self._runs_python:
                backward = self._trace_backward(used, refuse)
            else:
                backward = self._record_backward(used, _without_autotuning())
                backward.guards = _settings()
        passes.append(backward)
        if len(passes) > _MAX_BACKWARDS:
            refuse(_TOO_OFTEN)
        return backward

    def run_backward(self, used: Used, grads: Sequence[Tensor]) -> list[GroupGradients]:
        """Op by op, on the activations of the last replay."""
        with capture_stream(self.device):
            return self._taps.gradients([self.outputs[index] for index in used], grads)

    def _trace_backward(self, used: Used, refuse: Callable[[Refusal], None]) -> Backward:
        """Capturing runs the code once, so one replay is right whatever that code does."""
        trace = self._trace
        if not can_trace():
            return self._record_backward(used, _without_autotuning())
        reach, known = Reach(self._snapshot, trace), trace.size
        objections: list[Refusal] = []
        backward = self._record_backward(used, _following(trace, objections))
        if name := reach.guards.change():
            objections.append(writing(name))
        if refusal := next(iter(objections), reach.refusal):
            refuse(refusal)
        elif trace.size == known:  # else, what the new code reads and writes has not been compared
            backward.guards = reach.guards
        return backward

    def _record_backward(self, used: Used, context: contextlib.AbstractContextManager[object]) -> Backward:
        """Inside `capture_stream`: capture the pass from these outputs, with `context` around its code."""
        ends = [self.outputs[index] for index in used]
        seeds = [torch.empty_like(end) for end in ends]
        total = sum(size for group, size in enumerate(self._sizes) if group in self.reached)
        with self._recorder.recording() as graphs, self._audit.following(), context:
            cutter = Cutter(self._recorder, self._audit, total, self._lanes)
            self._taps.differentiate(ends, [_torch.borrowed(seed) for seed in seeds], cutter)
        return Backward(seeds, list(zip(graphs, cutter.notes, strict=True)))

    def _warm_up(self, task: Task, weights: list[Tensor], values: Any) -> _WarmUp:
        """Let libraries set themselves up, leaving no trace."""
        # Rewinding the generator itself, not this twin, would make cuDNN reseed its RNN dropout with a host sync.
        generator = torch.cuda.default_generators[self.device.index].graphsafe_get_state()
        offset, count = generator.get_offset(), task.snapshot.bounds.parameters
        # The audit undoes what ops write. The buffers are copies, in case a kernel that is no op writes to them.
        tensors = [*weights[:count], *(buffer.clone() for buffer in weights[count:])]
        audit = Audit(self.device, [*tensors, *self.inputs], torch.is_grad_enabled())
        taps = Taps(self.device, torch.is_grad_enabled())
        try:
            with audit.undone(), audit.following():
                with self._trace.refusing():
                    self._forward(task, tensors, values, taps, None)
                ops, runs = audit.ops.copy(), self._trace.own_runs
                if ends := [self.outputs[index] for index in self.ends]:
                    with self._trace.refusing():
                        taps.differentiate(ends, [torch.ones_like(end) for end in ends], None)
        finally:
            generator.set_offset(offset)
            self.outputs, self.tree = [], None
            while self._replicas:
                self._replicas.pop().release()
        # In another state, the user's code may give gradients to weights that got none now.
        runs_python = self._trace.own_runs != runs
        return _WarmUp(taps.visited if runs_python else taps.reached or set(), audit.forked, runs_python, ops)

    def _capture_forward(
        self, task: Task, weights: list[Tensor], values: Any, travelling: Sequence[int]
    ) -> list[tuple[torch.cuda.CUDAGraph, list[int]]]:
        """The segments, each with the positions of the weights that it is first to read."""
        with self._recorder.recording() as graphs, self._audit.following(), self._trace.refusing():
            cutter = Cutter(self._recorder, self._audit, sum(travelling), self._lanes)
            with contextlib.closing(FirstReads(cutter, travelling)) as reads:
                self._forward(task, weights, values, self._taps, reads)
        return list(zip(graphs, cutter.notes, strict=True))

    def _forward(self, task: Task, weights: list[Tensor], values: Any, taps: Taps, reads: FirstReads | None) -> None:
        """Run forward on the static inputs, and keep its output."""
        tensors, inputs = [weight.data for weight in weights], [static.data for static in self.inputs]
        taps.attach(INPUTS, inputs, self.wanted)
        for group, indices in enumerate(self._groups):
            taps.attach(group, tensors, indices)
        statics = dict(zip(map(id, tensors_of(values)), inputs, strict=True))
        args, kwargs, _ = task.arguments.build(tree.map_leaves(values, lambda leaf: statics.get(id(leaf), leaf)))
        self._replicas.append(Replica(task.snapshot, tensors, self._lane, True, reads))
        output = tree.opened(self._replicas[-1].call(task.method, args, kwargs), "The output")
        returned = tensors_of(output)
        self.outputs, self.ancestors = list(map(_torch.without_class, returned)), ancestors(returned)
        slots = {id(tensor): tree.Slot(index) for index, tensor in enumerate(returned)}
        self.tree = tree.mapped(output, lambda leaf: self._slot(leaf, slots))
        self.ends = [index for index, tensor in enumerate(self.outputs) if tensor.requires_grad]
        self.echoes = [(slots[id(tensor)].index, index) for index, tensor in enumerate(inputs) if id(tensor) in slots]

    def _slot(self, leaf: Any, slots: dict[int, tree.Slot]) -> Any:
        if (type(leaf) is Tensor or _torch.users_class(leaf)) and leaf.device == self.device:
            return slots[id(leaf)]
        if not is_constant(leaf):
            raise Refusal(f"it returns a {type(leaf).__name__} that is neither a plain GPU tensor nor a constant")
        return leaf


def _travelling(weights: LaneWeights, alone: bool) -> Sequence[int]:
    """The bytes of each weight that later calls are likely to send: one that is trained, or is on its way now."""
    arrivals = weights.arrivals
    trained = {index for reduction, _ in weights.reductions for index in reduction.group.indices}
    return [
        value.nbytes if not alone and (index in trained or (arrivals.pending and arrivals.slot_of(index) >= 0)) else 0
        for index, value in enumerate(weights.values)
    ]


def _settings() -> Guards:
    guards = Guards()
    guards.settings()
    return guards


@contextlib.contextmanager
def _following(trace: Trace, objections: list[Refusal]) -> Iterator[None]:
    with _without_autotuning(), trace.following() as found:
        yield
    objections += found


@contextlib.contextmanager
def _without_autotuning() -> Iterator[None]:
    """cuDNN keeps its plans by thread, and cannot time new ones inside a capture."""
    tunes = torch.backends.cudnn.benchmark
    try:
        torch.backends.cudnn.benchmark = False
        yield
    finally:
        torch.backends.cudnn.benchmark = tunes
