"""A call that runs once, in the first way that works."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from .. import _torch, once
from ..errors import free_frames
from ..findings import FindingLog
from ..inputs import Delivery, numbers_of
from ..lanes import LaneThreads
from ..lanes.randomness import RandomState
from ..once.engine import Steps
from ..once.losses import Scalings
from ..once.outputs import Results
from ..outputs.tensors import noting_joins
from ..plan import Lane
from ..pystate.image import Image
from ..replicas.hooks import all_in_lane
from ..thresholds import SHARDED_FROM
from ..watch import Journal, Proof, Stop
from ..weights import Weights
from .diagnosis import is_out_of_memory
from .history import CallRecord, Stopwatch
from .request import Request
from .subtrees import CleanSubtrees


class RefusedError(Exception):
    """No way of running once has worked, and none has left a trace."""


class Unreplicated:
    """Runs one wrapper's calls once. `joins` has the ops that have needed all rows on one device."""

    def __init__(self, weights: Weights, image: Image, findings: FindingLog, threads: LaneThreads) -> None:
        self._weights, self._image, self._findings = weights, image, findings
        self._subtrees = CleanSubtrees(threads, findings)
        self._steps: Steps = {}
        self._scalings: weakref.WeakKeyDictionary[Proof, Scalings] = weakref.WeakKeyDictionary()
        self.joins: dict[str, None] = {}

    def run(self, request: Request, proof: Proof, stop: Stop, record: CallRecord, may_refuse: bool) -> Any:
        """With `may_refuse`, replicas may yet serve a forward that fails on one device."""
        if proof.way is not None:
            return self._run(request, proof, stop, proof.way, None, record)
        first: Exception | None = None
        written = list(request.snapshot.tensors[request.snapshot.bounds.parameters :])
        for way in once.WAYS:
            is_last = way == once.WAYS[-1]
            try:
                with self.undone_on_error(request, keeps_errors=is_last and not may_refuse) as journal:
                    # Some code fails under any mode, so the last way has none, and saves what the others have written.
                    journal.save(written if is_last and may_refuse else ())
                    try:
                        output = self._run(request, proof, stop, way, None if is_last else journal, record)
                    finally:
                        written += journal.tensors
            except Exception as error:
                if (is_out_of_memory(error) and first is None) or _torch.ends_recomputation(error):
                    raise
                free_frames(error)
                # The last way has the arguments where the caller left them, which may be its only fault.
                first = first if is_last or is_out_of_memory(error) else error
                if way == once.WAYS[0]:
                    failure = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]:.200}"
            else:
                proof.way = way
                if way != once.WAYS[0]:
                    seen = f"forward runs on {request.options.home} alone, since on spread tensors it raises {failure}"
                    self._findings.note("one device", f"{seen.rstrip('.')}.", "To use all devices, avoid that call.")
                self._note_classes(request)
                return output
        assert first is not None
        raise RefusedError from first

    def _note_classes(self, request: Request) -> None:
        for leaf in request.arguments.of(Delivery.CUT) if len(request.plan.lanes) > 1 else ():
            if cls := _torch.users_class(leaf.value):
                seen = f"{leaf.path} is a {cls.__name__}, so a call that runs once has all of it on one device."
                self._findings.note("subclass", seen, "To spread its rows, pass it with .as_subclass(torch.Tensor).")

    @contextlib.contextmanager
    def undone_on_error(self, request: Request, keeps_errors: bool) -> Iterator[Journal]:
        image, journal, objects = self._image, Journal(), numbers_of(request.arguments)[1]
        image.token(request.snapshot.root)
        image.include([*objects, *(cache.source for cache in request.arguments.caches)], "an argument")
        image.open()
        random = RandomState(request.options.devices, image.generators)
        try:
            yield journal
        except Exception as error:
            if not (keeps_errors or _torch.ends_recomputation(error)):
                image.undo(image.writes())
                journal.undo()
                random.restore()
            raise
        finally:
            image.close(forget=bool(objects or request.arguments.caches))

    def _run(
        self, request: Request, proof: Proof, stop: Stop, way: int, journal: Journal | None, record: CallRecord
    ) -> Any:
        snapshot, plan, route = request.snapshot, request.plan, record.route
        results = Results(request.joining, route, noting_joins(self._findings, SHARDED_FROM // 4))
        lanes = plan.lanes if way == once.WAYS[0] and len(plan.lanes) > 1 else ()
        choices = self._subtrees.choices(request, proof, self._image) if lanes else None
        record.has_followed, record.obstacle = False, None
        call = once.OnceCall(
            snapshot, request.method, request.arguments, plan, request.options, route, self._steps, self.joins,
            results, self._scalings.setdefault(proof, Scalings()), request.is_turned, stop.cause, choices,
            functools.partial(self._subtrees.offer, request, record),
        )  # fmt: skip
        with route.during_call():
            with record.phase("weights"), torch.set_grad_enabled(request.modes.grad and choices is not None):
                # A group of gradients is packed in C++ only if all of them come, so those of inline ops stay out.
                prepare = functools.partial(self._weights.prepare, attached=choices.attached if choices else None)
                weights = prepare(snapshot, lanes, route, record.gradients_arrived) if lanes else []
            watches = [Stopwatch(lane) for lane in plan.lanes]
            with record.phase("forward"), request.modes.around_lanes(), contextlib.ExitStack() as stack:
                for watch in watches:
                    stack.enter_context(watch)
                stack.enter_context(all_in_lane(snapshot, Lane(0, request.options.home, slice(0, plan.rows))))
                output = once.run(call, way, weights, journal)
        record.close(plan, watches, results.gathered_bytes)
        self._weights.watch(results.tensors)
        if stop.cause is not None and not call.has_recurred and not request.modes.checkpointed:
            proof.stop = None  # it was a set-up, or a branch that is seldom taken
        return output
