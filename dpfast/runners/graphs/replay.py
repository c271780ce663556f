"""Launches a capture's graphs, and joins their results to autograd and to the exchange."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _torch, kernels
from ...errors import free_frames
from ...links import streams
from ...pystate.guards import Guards, Refusal, refusal_for
from ...weights import LaneWeights
from ...weights.buckets import owns_weights
from .capture import Capture
from .recorder import queue_on
from .segments import INPUTS, GroupGradients

SECOND_DERIVATIVE = Refusal("it is differentiated with create_graph=True, which cannot go through a replay")


class Player:
    """Replays one capture, for one call at a time. `refuse` is told why later calls must not."""

    def __init__(self, capture: Capture, guarded: Sequence[int], refuse: Callable[[Refusal], None]) -> None:
        self.capture, self.refuse = capture, refuse
        self._guarded, self._queue = guarded, queue_on(capture.device)
        self._stream: streams.Stream = None
        self._claim = torch.empty(1, device="cpu")
        self._unclaimed = _torch.storage_users(self._claim.untyped_storage())
        self._foreign = Guards()  # the ops have shown these tensors, which the walk may not have reached
        self._has_foreign = bool(capture.foreign)
        for tensor in capture.foreign:
            self._foreign.tensor("", tensor)

    @property
    def is_ready(self) -> bool:
        """False while a backward is still to come, which needs the activations of the last replay."""
        is_free = _torch.storage_users(self._claim.untyped_storage()) <= self._unclaimed
        return is_free and (not self._has_foreign or self._foreign.change() is None)

    def forward(self, weights: LaneWeights, inputs: list[Tensor]) -> Sequence[Tensor]:
        """The outputs, in tensors that the next replay leaves alone."""
        capture, arrivals = self.capture, weights.arrivals
        if (stream := streams.of(capture.device)) is not self._stream:
            streams.follow(stream, self._stream)
            self._stream = stream
        with torch.no_grad(), self._queue.lock:
            self._queue.enter()
            kernels.copy(capture.inputs, inputs)
            for graph, positions in capture.segments:
                if positions and arrivals.pending:
                    arrivals.wait_for(max(positions, key=arrivals.slot_of))
                graph.replay()
            outputs = [torch.empty_like(output) for output in capture.outputs]
            kernels.copy(outputs, capture.outputs)
        if not capture.ends:
            return outputs
        # Autograd queues the sums in the order of these edges, and the caller may start one before the next is queued.
        groups = sorted(capture.reached - {INPUTS}, reverse=True)
        edges = [*map(inputs.__getitem__, capture.wanted), *(weights.reductions[group][1] for group in groups)]
        return _Replay.apply(self, weights, groups, outputs, *edges)

    def backward(self, grads: Sequence[Tensor | None], deposit: Callable[[GroupGradients], None]) -> None:
        used = tuple(index for index in self.capture.ends if grads[index] is not None)
        if not used:
            return
        capture, dense = self.capture, [grads[index].to_dense() for index in used]  # type: ignore[union-attr]
        try:
            backward = capture.backward(used, self.refuse)
        except Exception as error:
            backward, refusal = None, refusal_for(error)
            self.refuse(refusal)
            if not capture.can_run_eagerly:
                raise RuntimeError(f"This backward cannot be replayed, because {refusal.reason}. {_AFTER}") from error
            free_frames(error)
        if backward is None:
            for result in capture.run_backward(used, dense):
                deposit(result)
            return
        kernels.copy(backward.seeds, dense)
        with self._queue.lock:
            self._queue.enter()
            for graph, results in backward.segments:
                graph.replay()
                for result in results:
                    deposit(result)

    def tokens(self, weights: LaneWeights) -> list[Tensor]:
        """What a replay saves for backward. Autograd drops it afterwards, which frees the capture and the weights.

        The user's own weights are among it, so that autograd notices an optimizer step that comes too early.
        """
        own = map(weights.values.__getitem__, self._guarded)
        return [self._claim.data, *(copy.flat.data for copy in weights.copies), *own]

    def __del__(self) -> None:
        """A replay may still be running, on a stream of which the allocator knows nothing."""
        try:  # noqa: SIM105 - at exit, even `contextlib` may be gone
            streams.block_on(self._stream)
        except Exception:  # noqa: BLE001 - at exit, or in a forked child
            pass


_AFTER = "Later calls run eagerly; to avoid this error, pass graphs=False."


class _Replay(torch.autograd.Function):
    """The node of a replayed forward. Its edges lead to the inputs, and then to the gradient `groups`."""

    @staticmethod
    def forward(
        ctx: Any, player: Player, weights: LaneWeights, groups: list[int], outputs: list[Tensor], *_: Tensor
    ) -> Any:
        ctx.set_materialize_grads(False)
        ctx.player, ctx.lane = player, weights.lane
        ctx.reductions = {group: weights.reductions[group][0] for group in groups}
        for reduction, token in map(weights.reductions.__getitem__, groups):
            reduction.expect(ctx, token)  # so that several calls before one backward add up on the lane
        ctx.save_for_backward(*player.tokens(weights))
        if owns_weights(weights.lane):  # `p.data = ...` before backward must not free what the graphs read
            ctx.memory = list(map(Tensor.untyped_storage, weights.values))
        pairs = zip(outputs, player.capture.outputs, strict=True)
        ctx.mark_non_differentiable(*(output for output, static in pairs if not static.requires_grad))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        if torch.is_grad_enabled():
            ctx.player.refuse(SECOND_DERIVATIVE)
            raise RuntimeError(f"create_graph=True cannot go through a replayed CUDA graph. {_AFTER}")
        _ = ctx.saved_tensors
        inputs: list[Tensor | None] = [None] * len(ctx.player.capture.wanted)
        ends = dict(zip(ctx.reductions, ctx.next_functions[len(inputs) :], strict=True))

        def deposit(result: GroupGradients) -> None:
            if result.group == INPUTS:
                inputs[:] = [tensor if tensor is None else tensor.clone() for tensor in result.tensors]
            elif _torch.will_run(ends[result.group][0]):
                reduction = ctx.reductions[result.group]
                result.fit = result.fit or reduction.group.fits(result.tensors)
                reduction.deposit(ctx.lane, result.tensors, fit=result.fit)

        ctx.player.backward(grads, deposit)
        return *[None] * 4, *inputs, *[None] * len(ends)
