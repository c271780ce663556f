"""One call from arguments to output, and the state that lasts between calls."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from .. import forks
from ..findings import FindingLog
from ..inputs import Arguments, Delivery, find_batch, row_costs, signature_of, with_rnn_axes
from ..lanes import Modes
from ..options import Options
from ..plan import Plan, make_plan
from ..replicas import ModuleSnapshot, Snapshots
from ..runners import Runners
from ..tree import DEFAULT
from ..watch import Doubt, Proof, Proofs, Stop
from ..weights import Weights
from . import failures, process
from .balance import make_balance
from .failures import recovering
from .fitting import Fitter
from .history import CallRecord, History
from .replicated import Replicated
from .request import Request
from .unreplicated import RefusedError, Unreplicated

logger = logging.getLogger("dpfast")
RECURSION = "forward calls the FastDataParallel that is running it. Call self, or a submodule."
_under_way: contextvars.ContextVar[tuple[Pipeline, ...]] = contextvars.ContextVar("dpfast calls", default=())


class Pipeline:
    """Runs the calls of one wrapper, one at a time."""

    def __init__(self, options: Options, findings: FindingLog, history: History | None = None) -> None:
        self.options, self.findings = options, findings
        self.last: CallRecord | None = None
        self.runners = Runners(options, findings)
        self._objects = 0
        self._weights = Weights(zeros_for_unused=options.legacy)
        self._balance = make_balance(options, findings, self._weights)
        self._history = history or History(options, findings)
        self._proofs = Proofs()
        self._replicated = Replicated(self.runners, self._weights, self._balance, findings)
        self._unreplicated = Unreplicated(self._weights, self._proofs.image, findings, self._replicated.schedule)
        self._fitter = Fitter(findings)
        self._snapshots = Snapshots()
        self._one_call = forks.lock()
        self._awaits_recompute = False

    def run(
        self, module: nn.Module, method: str, changes: Mapping[str, Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """`changes` are the options that `method()` has replaced for this call."""
        outer = _under_way.get()
        if self in outer:
            raise RuntimeError(RECURSION)
        options = dataclasses.replace(self.options, **changes) if changes else self.options
        recovery = recovering(options, self._balance, self)
        with process.around_call(options.devices, self._objects), self._one_call, recovery:
            self._replicated.schedule.drain()
            try:
                _under_way.set((*outer, self))  # the lanes' threads inherit it
                return self._fitter.run(module, options, lambda own: self._run(module, method, own, args, kwargs))
            finally:
                _under_way.set(outer)

    def _run(
        self, module: nn.Module, method: str, options: Options, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        record = CallRecord(options.peer_access)
        with record.phase("plan"):
            options = with_rnn_axes(options, module, method, args[0] if args else kwargs.get("input"))
            snapshot = self._snapshot(module, options)
            request = self._request(snapshot, method, options, args, kwargs, is_turned=False)
        proof = None if options.legacy and not options.whole_batch else self._proof(request)
        output = self._on_replicas(request, proof, record)
        stop = None if proof is None else proof.stop
        if stop is not None and stop.other_axis and (other := self._turned(request, args, kwargs)):
            output = self._on_replicas(other, own := self._proof(other), record)
            # A loop over the rows may be just that. Then the other axis has features, which a layer mixes.
            if (
                own.stop is None
                or own.stop.cause is None
                or (stop.other_axis is Doubt.TIME and not own.stop.other_axis)
            ):
                request, proof = other, own
        if proof is None or (stop := proof.stop) is None:
            self._take_stock(request, record, None)
        else:
            output = self._once(request, proof, stop, record)
        return output

    def _snapshot(self, module: nn.Module, options: Options) -> ModuleSnapshot:
        """After a call with followers, the image shows whether the module must be walked again."""
        if known := self.runners.graphs and self.runners.graphs.snapshot(module):
            return known
        token = self._proofs.image.token(module) if self.last is not None and self.last.has_followed else None
        return self._snapshots.take(module, options.home, token)

    def _request(
        self,
        snapshot: ModuleSnapshot,
        method: str,
        options: Options,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        is_turned: bool,
    ) -> Request:
        arguments = Arguments(args, kwargs, signature_of(snapshot.root, method), options)
        rows = find_batch(arguments, options) or 0
        costs = row_costs(options, rows, args, kwargs)
        modes = Modes(options.devices)
        if not (modes.recomputing or self._awaits_recompute):  # a checkpoint must see the same cut twice
            self._balance.adapt(snapshot, rows)
        self._awaits_recompute = not modes.recomputing and (self._awaits_recompute or modes.checkpointed)
        # Given numbers but no tensor, nn.DataParallel runs every device, and people use that to draw samples.
        every_lane = bool(arguments.trees) and not arguments.leaves and (options.legacy or arguments.are_numbers)
        assert options.micro_batch != "auto"  # the fitter has made it a number
        plan = make_plan(options.devices, rows, self._balance.shares, costs, options.micro_batch, every_lane)
        return Request(snapshot, method, options, arguments, modes, plan, costs, is_turned)

    def _turned(self, request: Request, args: Sequence[Any], kwargs: dict[str, Any]) -> Request | None:
        """The same call, cut on the other of the first two axes, if the rows were cut by default and it can be."""
        arguments, options = request.arguments, request.options
        first = next(iter(arguments.of(Delivery.CUT)), None)
        is_open = first is not None and first.in_dim is DEFAULT and first.value.ndim > 1
        if is_open and options.dim in (0, 1) and not (arguments.has_items or arguments.caches):
            turned = dataclasses.replace(options, dim=1 - options.dim, cost=None)
            with contextlib.suppress(ValueError):  # the arguments agree on the user's axis alone
                return self._request(request.snapshot, request.method, turned, args, kwargs, is_turned=True)
        return None

    def _proof(self, request: Request) -> Proof:
        """With its `stop` set, if it is plain without a try that the call must run once."""
        snapshot, arguments = request.snapshot, request.arguments
        proof = self._proofs.find(request.kind, snapshot, arguments, request.plan, request.modes)
        if proof.watches or proof.stop or proof.is_exempt:
            return proof
        if request.options.whole_batch:
            proof.stop = Stop("whole_batch asks for it")
        elif arguments.trees and not arguments.leaves and not arguments.are_numbers:
            proof.stop = Stop("no argument has a tensor to cut")
        return proof

    def _on_replicas(self, request: Request, proof: Proof | None, record: CallRecord) -> Any:
        return self._replicated.run(request, proof, self._proofs.image, record)

    def _once(self, request: Request, proof: Proof, stop: Stop, record: CallRecord) -> Any:
        has_failed, record.has_failed = record.has_failed, False
        if proof.way is None:  # it may come back to replicas, after forward has written to the module itself
            _ = request.snapshot.states
        may_refuse = not has_failed and not request.options.whole_batch and len(request.plan.shards) > 1
        try:
            output = self._unreplicated.run(request, proof, stop, record, may_refuse)
        except RefusedError as refusal:
            error, proof.stop = refusal.__cause__, None
        else:
            failures.note_options_dropped(request.options, request.snapshot, stop.reason, self.findings)
            self._take_stock(request, record, stop.reason)
            return output
        assert error is not None
        if not may_refuse or request.is_turned or not _is_about_shards(error, stop):
            raise error from None
        # It fails on one device. If it works on replicas, it was written for them.
        proof.is_exempt, proof.layout = True, None
        try:
            with self._unreplicated.undone_on_error(request, keeps_errors=False) as journal:
                journal.save(request.snapshot.tensors[request.snapshot.bounds.parameters :])
                output = self._on_replicas(request, proof, record)
        except BaseException:
            proof.is_exempt = False
            proof.forget_paths()
            raise
        self._take_stock(request, record, None)
        return output

    def _take_stock(self, request: Request, record: CallRecord, ran_once: str | None) -> None:
        plan, snapshot, costs = request.plan, request.snapshot, request.costs
        if ran_once is None:
            is_first = self.last is None and not request.is_turned
            failures.note_idle_lanes(plan, request.options, self._balance.shares, self.findings, is_first)
            failures.note_turns(snapshot, request.modes, plan, self.findings)
            loads = [sum(costs[lane.rows]) if costs else lane.size for lane in plan.lanes]
            self._balance.observe(plan, loads, record.watches, record.gathered_bytes)
        self._objects = (len(plan.shards) + 1) * (8 * len(snapshot.modules) + 2 * len(snapshot.tensors))
        self.last = record
        if logger.isEnabledFor(logging.DEBUG):
            how = f"ran once, since {ran_once}" if ran_once else record.way
            logger.debug("%s.%s: rows %s, %s", type(snapshot.root).__name__, request.method, _rows_of(plan), how)
        self._history.add(record, snapshot.root, self.runners.graphs, ran_once, self._unreplicated.joins)


def _rows_of(plan: Plan) -> str:
    return ", ".join(f"{lane.size} on {lane.device}" for lane in plan.lanes)


def _is_about_shards(error: BaseException, stop: Stop) -> bool:
    """Whether the whole batch may have failed for its size or its place. An error about its values is the user's."""
    return "batch size" in stop.reason or bool(re.search(r"size|shape|dimension|device", str(error), re.IGNORECASE))
