"""A call on replicas: scatter, weights, forward, gather. It is tried anew until it is proven, or must run once."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch

from .. import _torch, plan
from ..errors import free_frames
from ..findings import FindingLog
from ..inputs import Delivery, Leaf, Shard, scatter_arguments
from ..lanes import Failure, Job, LaneThreads, Modes
from ..lanes.randomness import separate_streams
from ..links import Route
from ..outputs import CannotJoinError, OutputJoiner, ShardOutput, TensorJoiner
from ..plan import Lane
from ..pystate.image import Image
from ..replicas import ReplicaKeeper, state
from ..runners import EagerRunner, Runners, Task
from ..watch import Agreement, Guard, Proof, Stop, Unproven
from ..watch.guard import Level
from ..weights import LaneWeights, Weights
from . import failures
from .balance import Balance
from .diagnosis import is_out_of_memory
from .fitting import gauged
from .history import CallRecord, Stopwatch, profiled
from .request import Request

_MAX_TRIES = 8  # in one call
_UNTIMED: Any = contextlib.nullcontext()


class Replicated:
    """Runs one wrapper's calls on replicas."""

    def __init__(self, runners: Runners, weights: Weights, balance: Balance, findings: FindingLog) -> None:
        self._runners, self._weights, self._balance, self._findings = runners, weights, balance, findings
        self.schedule = LaneThreads()

    def run(self, request: Request, proof: Proof | None, image: Image, record: CallRecord) -> Any:
        """The output, unless `proof.stop` is set afterwards. A try that ends early leaves no trace."""
        after: Unproven | None = None
        agreement = Agreement()
        for _ in range(_MAX_TRIES):
            if proof is not None and proof.stop is not None:
                return None
            agreement.restart()
            call = request.snapshot, request.arguments, request.plan, request.options
            guard = Guard(proof, image, agreement, *call, request.is_turned, after)
            try:
                with record.route.during_call():
                    return (self._try_with_graph if guard.keeps_graph else self._try)(request, guard, record)
            except Exception as error:
                is_verdict = isinstance(error, (Stop, Unproven))
                if (
                    proof is None
                    or not guard.can_undo
                    or is_out_of_memory(error)
                    or _torch.ends_recomputation(error)
                    or (guard.is_exempt and not is_verdict)
                ):
                    raise
                if isinstance(error, Unproven) or not (is_verdict or guard.has_watched):
                    after = Unproven(error.watch, error.is_proven) if isinstance(error, Unproven) else Unproven()
                else:
                    proof.stop, record.has_failed = _stop_for(error), not is_verdict
                free_frames(error)
                if is_verdict:  # the watch holds it in a cycle, and its frames lead to this call's arguments and output
                    error.__traceback__ = error.__context__ = None
            finally:
                guard.undo()
        assert proof is not None
        proof.stop = proof.stop or Stop("forward takes another path each time that it runs")
        return None

    def _try_with_graph(self, request: Request, guard: Guard, record: CallRecord) -> Any:
        """Under `no_grad`, for a forward that turns gradients on. The guard turns them off again as forward starts."""
        with torch.enable_grad():
            return self._try(dataclasses.replace(request, modes=Modes(request.options.devices)), guard, record)

    def _try(self, request: Request, guard: Guard, record: CallRecord) -> Any:
        snapshot, arguments, plan, route = request.snapshot, request.arguments, request.plan, record.route
        task = gauged(Task(snapshot, request.method, arguments, plan, route, guard))
        runner = self._runners.choose(task, request.modes, request.options)
        with record.phase("scatter"):
            shards = self._scatter(request, guard, route)
        with record.phase("weights"):
            weights = self._weights.prepare(
                snapshot, plan.lanes, route, record.gradients_arrived, runner.opens_arrivals
            )
        with record.phase("forward"):
            keeper = ReplicaKeeper(runner.replicas) if snapshot.binder.cyclic else None
            jobs = LaneJobs(runner, self._balance, weights, shards)
            with runner.serving(weights):
                results = self._run_lanes(request, runner, jobs)
        with record.phase("gather"):
            guard.require_defined_losses(result.output for result in results)
            keep = self._writes(request, guard, runner, weights, record)
            output, tensors = self._join(request, guard, results, record)
        guard.commit()
        keep()
        runner.finish()
        record.has_followed, record.obstacle = runner.has_followed, runner.obstacle
        record.was_watched = guard.has_watched
        self._weights.watch(tensors.joined)
        record.close(plan, jobs.watches, tensors.gathered_bytes)
        if keeper is not None:
            keeper.attach(tensors.joined)
        else:
            for replicas in runner.replicas.values():  # micro-batches hold these lists until backward
                replicas.clear()
        return output

    def _scatter(self, request: Request, guard: Guard, route: Route) -> list[Shard]:
        """A try that may be undone needs copies, since a kernel with raw pointers can write to its rows unseen."""
        options, proof = request.options, guard.proof
        is_known = guard.level is Level.NONE and not (guard.is_exempt or options.graphs or options.micro_batch)
        may_view = is_known and proof is not None and not proof.needs_python
        return scatter_arguments(request.arguments, request.plan, route, may_view)

    def _run_lanes(self, request: Request, runner: EagerRunner, jobs: LaneJobs) -> list[ShardOutput]:
        options, modes, plan = request.options, request.modes, request.plan
        budget = _torch.compile_budget(len(plan.lanes)) if request.snapshot.compiled else contextlib.nullcontext()
        with modes.around_lanes(), separate_streams(() if options.legacy else options.devices) as was_seeded, budget:
            for watch in jobs.followers:
                watch.__enter__()
            outcome = self.schedule.run(jobs.jobs, modes, runner.in_turn, runner.barrier)
            for watch in jobs.followers:
                watch.__exit__()
            guard = runner.task.guard
            if guard.can_undo and not guard.is_exempt and len(plan.shards) > 1 and was_seeded():
                raise Stop("forward seeds a generator")  # in a branch that makes no torch call, and so no new path
        if isinstance(outcome, Failure):
            if not isinstance(outcome.error, (Stop, Unproven)):
                failures.explain_failure(outcome, request.snapshot, request.arguments, plan, options)
            raise outcome.error
        pairs = zip(plan.lanes, outcome, strict=True)
        return [result for lane, results in pairs for result in results or runner.followed(lane)]

    def _join(
        self, request: Request, guard: Guard, results: list[ShardOutput], record: CallRecord
    ) -> tuple[Any, TensorJoiner]:
        arguments = request.arguments
        layout = None if guard.proof is None or len(results) < 2 else guard.proof.layout
        packed = [leaf.value for leaf in arguments.of(Delivery.PACKED)]
        results[0].borrowed = functools.partial(_with_arguments, results[0].borrowed, arguments.of(Delivery.CUT))
        tensors = TensorJoiner(results, request.joining, record.route, self._findings, layout, not guard.is_exempt)
        joiner = OutputJoiner(tensors, packed, arguments.has_items, len(results) == 1 and not guard.is_exempt)
        return joiner.join([cache.source for cache in arguments.caches]), tensors

    def _writes(
        self, request: Request, guard: Guard, runner: EagerRunner, weights: Sequence[LaneWeights], record: CallRecord
    ) -> functools.partial[None]:
        """What brings the first lane's writes to the module. It is called once nothing can stop the try any more."""
        ran = [own[0] for own in runner.replicas.values() if own]  # a replayed graph has no replica
        found = list(ran[0].writes(ran[0].touched())) if ran and guard.proof else []
        if found and (guard.is_exempt or request.arguments.has_items):
            agreed = state.agreed(found, ran, record.route)
            if len(agreed) < len(found) and not guard.is_exempt and guard.can_undo:
                raise Stop("the lanes assign different values to the module's attributes")
            found = agreed
        return functools.partial(_keep, request, guard, runner, weights, found, record)


def _stop_for(error: Exception) -> Stop:
    """With no traceback, since a proof lasts."""
    if isinstance(error, Stop):
        return Stop(error.reason, error.cause, error.other_axis)
    if isinstance(error, CannotJoinError):
        return Stop(str(error))
    return Stop(f"on replicas it raises {type(error).__name__}{failures.line_of(error)}")


def _with_arguments(borrowed: Callable[[], Collection[int]], cut: Iterable[Leaf]) -> set[int]:
    """The first shard's rows may be a view of the caller's tensor, which an output must not keep."""
    plain = (leaf.value for leaf in cut if type(leaf.value) is torch.Tensor and _torch.is_strided(leaf.value))
    return {*borrowed(), *map(_torch.storage_id, plain)}


def _keep(
    request: Request,
    guard: Guard,
    runner: EagerRunner,
    weights: Sequence[LaneWeights],
    found: Sequence[state.Assignment],
    record: CallRecord,
) -> None:
    snapshot, proof, route = request.snapshot, guard.proof, record.route
    first = next(iter(runner.replicas[weights[0].lane.index]), None)
    if guard.is_exempt:
        for replicas in runner.replicas.values():
            for replica in replicas:
                replica.hand_back()
    if first is not None and found:
        state.keep_assignments(snapshot, first, found, route)
    if first is not None and proof is not None and proof.rebound:
        state.keep_memory(snapshot, first, _places(request, proof.rebound), route)
    if weights[0].lane.index:  # the first lane is idle, so another's writes must be brought back
        places = set() if proof is None else _places(request, proof.written - proof.rebound)
        if guard.is_exempt:
            places.update(range(snapshot.bounds.parameters, len(snapshot.tensors)))
        weights[0].arrivals.wait_all()
        state.keep_tensors(snapshot, weights[0].values if first is None else first.tensors, sorted(places), route)


def _places(request: Request, ids: set[int]) -> set[int]:
    return {at for at, tensor in enumerate(request.snapshot.tensors) if id(tensor) in ids}


class LaneJobs:
    """One job and one stopwatch for each lane that runs. The caller times the `followers`, which run no Python."""

    def __init__(
        self, runner: EagerRunner, balance: Balance, weights: Sequence[LaneWeights], shards: Sequence[Shard]
    ) -> None:
        self.watches = [Stopwatch(own.lane, own.arrivals.stream) for own in weights]
        self.jobs: list[Job] = []
        self.followers: list[Stopwatch] = []
        by_lane: dict[int, list[Shard]] = {own.lane.index: [] for own in weights}
        for shard in shards:
            by_lane[shard.lane.index].append(shard)
        for seat, (own, watch) in enumerate(zip(weights, self.watches, strict=True)):
            mine, timed = by_lane[own.lane.index], watch
            if (follow := runner.follower(own, mine[0])) is not None:
                self.followers.append(watch)
                follow, timed = functools.partial(_follow, follow, runner, balance, own.lane, seat), _UNTIMED
            self.jobs.append(Job(own.lane, functools.partial(_run, runner, balance, own, mine, timed, seat), follow))


def _follow(follow: Callable[[], bool], runner: EagerRunner, balance: Balance, lane: Lane, seat: int) -> bool:
    is_over = True
    try:
        with balance.measuring(lane):
            is_over = follow()
    finally:
        if is_over:
            runner.task.guard.pass_turn(seat)
    return is_over


def _run(
    runner: EagerRunner, balance: Balance, weights: LaneWeights, shards: list[Shard], watch: Stopwatch, seat: int
) -> list[ShardOutput]:
    lane = weights.lane
    with contextlib.nullcontext() if runner.barrier else runner.task.guard.turn(seat):  # a barrier has its own turns
        if not seat and runner.opens_arrivals:
            weights.arrivals.broadcast.start()
        with plan.inside(lane), profiled(f"dpfast lane {lane.index}"), balance.measuring(lane), watch:
            return runner.run(weights, shards)
