"""One try at a call on replicas. Unless it is known to be right, its first shard runs first, and can be undone."""

from __future__ import annotations

import contextlib
import enum
import sys
import time
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

import torch

from .. import _torch, forks, tree
from ..inputs import Arguments, Changes, Given, Shard, numbers_of
from ..lanes.barrier import Abandoned
from ..lanes.randomness import RandomState, is_generator
from ..options import Options
from ..plan import Plan
from ..pystate.image import Image, Write, flags_of
from ..replicas import ModuleSnapshot, Replica
from .agreement import Agreement
from .journal import Journal
from .path import Escort, Step, Trail
from .proof import SHARED_MEMORY, Proof
from .stop import Abort, Stop, Unproven
from .watch import Watch

_PATIENCE = 0.5  # seconds that the lanes of a forward which was written for replicas wait for the first
_FLAG_WATCHES = 8  # of a kind whose flags keep changing
_COMPILED_WATCHES = 3  # of a kind whose path cannot be checked

_eager: set[object] = set()
_stance, _stance_lock = contextlib.ExitStack(), forks.lock()


class Level(enum.IntEnum):
    """How much of a try is observed."""

    NONE = enum.auto()  # the same call has been seen before
    STATE = enum.auto()  # it has just been watched, so its writes need only be kept from the other lanes
    PATH = enum.auto()  # some number has changed, so it must keep to a known path and to known writes
    WATCH = enum.auto()


class Guard:
    """`after` is what has ended the last try at this call. With no `proof`, nothing is observed."""

    def __init__(
        self,
        proof: Proof | None,
        image: Image,
        agreement: Agreement,
        snapshot: ModuleSnapshot,
        arguments: Arguments,
        plan: Plan,
        options: Options,
        is_exact: bool,
        after: Unproven | None,
    ) -> None:
        self.proof, self._image, self._agreement = proof, image, agreement
        self._snapshot, self._arguments, self._plan = snapshot, arguments, plan
        self._options, self._is_exact = options, is_exact
        self.on_start: Callable[[], None] | None = None  # called once, just before the first shard's forward
        self._journal = Journal()
        self._watch: Watch | None = None
        self._redo: Callable[[], Any] | None = None
        self._changes: Changes | None = None  # the first shard's
        self.keeps_graph = proof is not None and proof.keeps_graph
        self._deadline: float | None = None
        self._is_open = self._is_strict = self._has_failed = self._has_begun = False
        self._objects: list[Any] = []
        self._numbers = 0
        self._settled: Container[int] = ()
        self._after, self._is_armed = after, False
        self.level = Level.NONE
        self._ended: list[Any] = []
        if not options.graphs:  # a replay has guards of its own, and need not pay for these
            self.arm()

    def arm(self) -> None:
        """Choose the level, and keep what undoing needs. It does nothing a second time, or after `stand_down`."""
        proof, image, was_armed, self._is_armed = self.proof, self._image, self._is_armed, True
        if not (was_armed or proof is None or proof.is_exempt):
            self.level = self._choose(proof, self._after)
        if self.level > Level.NONE and not was_armed:
            self._ended = [forks.event() for _ in self._plan.lanes]
            image.include(self._objects, "an argument")
            image.open(is_current=True)
            self._is_open = True
            generators = [*image.generators, *filter(is_generator, self._objects)]
            self._random = RandomState(self._options.devices, generators)

    def _choose(self, proof: Proof, after: Unproven | None) -> Level:
        shapes, self._objects, constants = numbers_of(self._arguments)
        token, self._snapshot.token = self._snapshot.token, None  # it holds for the first try
        tensors = self._snapshot.forms.key
        settings = hash((repr(constants), self._image.token(self._snapshot.root) if token is None else token))
        self._numbers = hash((shapes, settings, tensors))
        self._settled = () if proof.is_restless or proof.switches or self._objects else proof.settled
        if not after and self._numbers in self._settled and not proof.meetings:
            return Level.NONE
        # A switch may change what forward does to the rows with no change to its path, as a weight that leaves 0 does.
        self._flags = hash((tensors, self._image.flags, flags_of(constants))), hash((settings, shapes))
        if not proof.watches or (after and after.watch):
            return Level.WATCH
        if not after and self._flags[proof.weighs_size] not in proof.flags and len(proof.flags) < 2 * _FLAG_WATCHES:
            return Level.WATCH
        if proof.is_distorted and not after and proof.watches < _COMPILED_WATCHES and not proof.is_restless:
            return Level.WATCH
        return Level.STATE if proof.is_distorted or (after and after.is_proven) else Level.PATH

    @property
    def image(self) -> Image:
        return self._image

    @property
    def is_exempt(self) -> bool:
        return self.proof is None or self.proof.is_exempt or bool(self._watch and self._watch.seen.is_exempt)

    @property
    def can_undo(self) -> bool:
        return self._is_open

    @property
    def has_watched(self) -> bool:
        """Whether this try, or the one before it, has been under the watch."""
        return self.level in (Level.WATCH, Level.STATE)

    @property
    def assigning(self) -> Any:
        """The modules in which to look for assignments, by their index."""
        if self.proof is None:
            return ()
        is_sure = self.level is Level.NONE and not self.proof.is_exempt
        return self.proof.assigning if is_sure else range(len(self._snapshot.modules))

    def stand_down(self) -> bool:
        """For a replay, whose own guards show that the call repeats one that was observed. False if it cannot."""
        proof = self.proof
        self._is_armed = proof is None or proof.is_exempt or (proof.watches > 0 and not (self._after or proof.meetings))
        return self._is_armed

    @contextlib.contextmanager
    def turn(self, seat: int) -> Iterator[None]:
        """Around a lane's work. It waits for the first lane, or for all before it if they write to shared state."""
        if not self._ended:
            yield
            return
        try:
            if seat:
                self._await(0)
                for earlier in range(1, seat) if self._is_strict or self.is_exempt else ():
                    self._await(earlier)
            yield
        except BaseException:
            self._has_failed = True
            raise
        finally:
            self._ended[seat].set()

    def pass_turn(self, seat: int) -> None:
        """For a lane that has done without Python."""
        if self._ended:
            self._ended[seat].set()

    def _await(self, seat: int) -> None:
        while not self._ended[seat].wait(0.02):
            if self._deadline is None and self.is_exempt:
                self._deadline = time.monotonic() + _PATIENCE
            if self._deadline is not None and time.monotonic() > self._deadline:
                return
        if self._has_failed:
            raise Abandoned

    def _loosen(self) -> None:
        """The first lane is waiting, perhaps for another."""
        self._deadline = self._deadline or time.monotonic() + (0 if self.is_exempt else _PATIENCE)

    def run(self, replica: Replica, shard: Shard, arguments: Arguments, method: str, meets: bool) -> list[Any]:
        """One shard's output and its key-value caches, opened. `meets` says that the lanes cannot run in order."""
        is_first = not self._has_begun and shard.lane == self._plan.shards[0]
        if self.is_exempt:
            replica.mark_as_replica()
        if is_first:
            self._has_begun = True
            replica.watch(self.assigning)
        if self.proof is not None and self.proof.changes_arguments and not self.is_exempt:
            changes = Changes(arguments, shard.values, shard.lane.rows)
            changes.intercept(shard.values)
            if is_first:
                self._changes = changes
        given = Given(arguments, shard.values, tracked=is_first and self.level > Level.STATE)
        if not self.keeps_graph:
            return self._run(replica, shard, method, given, meets, is_first)
        with torch.no_grad():  # as the caller has it
            return self._run(replica, shard, method, given, meets, is_first)

    def _run(self, replica: Replica, shard: Shard, method: str, given: Given, meets: bool, is_first: bool) -> list[Any]:
        if is_first and self._is_open:
            return self._run_first(replica, shard, method, given, meets)
        is_strict = self._is_strict and self._is_open
        try:
            return _opened(self._escorted(replica, method, given, self._escort(replica, None, None)), given)
        finally:
            if is_strict and self._is_open:
                self._image.undo(self._image.writes())

    def _run_first(self, replica: Replica, shard: Shard, method: str, given: Given, meets: bool) -> list[Any]:
        proof = self.proof
        assert proof is not None
        course = None
        if self.level is Level.WATCH:
            output, writes = self._watched(proof, replica, shard, method, given)
            if proof.is_exempt:
                return output
        else:
            self._journal.save(map(replica.tensors.__getitem__, proof.written_places), False)
            escort = self._escort(
                replica, self._trail(replica, shard) if self.level is Level.PATH else None, self._journal
            )
            output = _opened(self._escorted(replica, method, given, escort), given)
            writes = self._image.writes()
            left = [*writes, *_assignments(replica, self._snapshot)]
            is_known = proof.writes.issuperset(write.form for write in left)
            if escort is not None and escort.trail is not None:
                is_known &= proof.steps >= self._ends(escort.trail, output, left)
                course = escort.course
            if not is_known or self._other_effect(replica, given):
                raise Unproven
        if len(self._plan.shards) > 1 and (writes or proof.switches):
            if meets or self._deadline is not None:
                raise Stop("forward writes to state that the lanes share, and they cannot take turns")
            self._is_strict, self._redo = True, self._image.undo(writes)
        elif not writes and (course is not None or not proof.meetings):
            proof.settle(self._numbers if course is None else course)
        return output

    def _watched(
        self, proof: Proof, replica: Replica, shard: Shard, method: str, given: Given
    ) -> tuple[list[Any], list[Write]]:
        snapshot, options, image = self._snapshot, self._options, self._image
        pools = options.sync_batchnorm and len(self._plan.lanes) > 1
        trail = self._trail(replica, shard)
        watch = Watch(snapshot, replica, self._plan, image, self._journal, self._agreement, trail, self._loosen, pools)
        self._watch = watch
        watch.seen.is_exact = self._is_exact
        if len(self._plan.shards) > 1 and not self._arguments.leaves:
            watch.seen.exempt()  # it is given only numbers
        watch.mark(self._arguments, shard, proof)
        with eagerly():
            output = _opened(watch.run(replica.function(method), given.args, given.kwargs), given)
            writes, layout = image.writes(), None
            if not watch.seen.is_exempt:
                assigned = _assignments(replica, snapshot, thorough=True)
                self._judge(watch, replica, given, writes, assigned)
                layout, ends = watch.layout(output[0]), self._ends(trail, output, [*writes, *assigned])
                watch.probe()
                if watch.has_probed and (late := {w.form for w in image.writes()} - {w.form for w in writes}):
                    raise Stop(f"the backward of an autograd Function writes to {late.pop()[0]}")
                watch.functions.steps |= ends
                proof.flags.update(self._flags)
                proof.switches |= watch.functions.has_switched
                proof.writes.update(write.form for write in (*writes, *assigned))
                proof.assigning.update(write.place for write in assigned)
        watch.record(proof, layout)
        proof.note_addresses(snapshot)
        if proof.written and not proof.is_exempt and snapshot.overlaps(proof.written):
            raise Stop(SHARED_MEMORY)
        if watch.close():
            raise Unproven(watch=False, is_proven=True)
        return output, writes

    def _trail(self, replica: Replica, shard: Shard) -> Trail:
        """A buffer is known by its place, as an argument is: a write that moves on to another takes a new path."""
        return Trail((*shard.values, *replica.tensors[self._snapshot.bounds.parameters :]))

    def _ends(self, trail: Trail, output: list[Any], writes: list[Write]) -> set[Step]:
        returned = tree.leaves(output[0], tree.Path(""))
        kept = ((write.name, own) for write in writes for own in self._image.inside(write.value))
        return trail.ends((*((path.keys, leaf) for path, leaf in returned), *kept))

    def _judge(self, watch: Watch, replica: Replica, given: Given, writes: list[Write], assigned: list[Write]) -> None:
        for write, is_shared in (*((own, True) for own in writes), *((own, False) for own in assigned)):
            if fault := watch.fault_in(write.value, is_shared):
                raise Stop(f"forward leaves {fault} in {write.name}")
        if reason := self._other_effect(replica, given):
            raise Stop(reason)
        if self._snapshot.backward_hooks and (torch.is_grad_enabled() or self.keeps_graph):
            raise Stop("a module has a backward hook")
        for own, tensor in zip(replica.tensors, self._snapshot.tensors, strict=True):
            for name, value in vars(own).items():
                is_new = name not in vars(tensor) or (type(value) in tree.ATOMS and value is not vars(tensor)[name])
                if is_new or watch.fault_in(value, False):
                    raise Stop("forward sets an attribute of a weight")
        if replica.has_set_up():
            raise Stop("forward adds a hook, or changes a layer's class")
        if reason := self._image.objection(writes, assigned, bool(self._snapshot.hooked)):
            raise Stop(reason)

    def _other_effect(self, replica: Replica, given: Given) -> str | None:
        if changed := given.changed(caches=False):
            return f"forward changes the {type(changed[0].source).__name__} that it is given"
        if replica.has_changed_containers():
            return "forward changes a container that holds weights or submodules"
        if self._image.mentions("random") or self._image.generators:
            drawn = self._random.moved() & {"python", "numpy", *self._image.generators}
            # The watch sees the draws from torch's generators as ops.
            if not (self._arguments.has_items or all(isinstance(key, torch.Generator) for key in drawn)):
                return "forward draws random numbers on the host, once for the whole batch"
        return None

    def _escort(self, replica: Replica, trail: Trail | None, journal: Journal | None) -> Escort | None:
        """The first shard of a try that can be undone has a `journal`, and a `trail` if its path is checked."""
        proof, device = self.proof, replica.lane.device
        if proof is None or not (trail or proof.meetings or (journal and proof.rebound)):
            return None
        return Escort(
            proof.steps, trail, proof.meetings, self._agreement, device, journal, self._numbers, self._settled
        )

    def _escorted(self, replica: Replica, method: str, given: Given, escort: Escort | None) -> Any:
        if self.on_start is not None and replica.lane == self._plan.lanes[0]:
            self.on_start()
        if escort is None:
            return replica.call(method, given.args, given.kwargs)
        function, output = replica.function(method), None
        escort.base, escort.leads = sys._getframe(), replica.lane == self._plan.shards[0]
        try:
            with _torch.pushed_modes([_torch.FunctionMode(escort.handle)], ()):
                output = function(*given.args, **given.kwargs)
        except (Abort, Exception):
            if escort.ended is None:
                raise
        finally:
            escort.base = None
        if escort.ended is not None:
            raise escort.ended
        return output

    def require_defined_losses(self, outputs: Iterable[Any]) -> None:
        """With each shard's opened output. `if mask.any()` guards a mean on one device, but not in an emptier shard."""
        if self._agreement.has_forced and self._is_open and self.proof and (layout := self.proof.layout):
            leaves = (pair for output in outputs for pair in tree.leaves(output, tree.Path("output")))
            if any(path.keys in layout.losses and not leaf.isfinite().all() for path, leaf in leaves):
                raise Stop("a branch guards a mean, and some lane has no rows for that")

    def commit(self) -> None:
        """Every lane has run: the first one's writes to shared state last, and its changes to the arguments."""
        if self._redo is not None:
            self._redo()
        self._close()
        if self._changes is not None and not self.is_exempt:
            self._changes.repeat()

    def undo(self) -> None:
        """Leave no trace of this try. It may be called at any point, and does nothing after `commit`."""
        self._has_failed = True
        for event in self._ended:
            event.set()
        if self._is_open:
            try:
                self._image.undo(self._image.writes())
                self._journal.undo()
                self._random.restore()
            finally:
                self._close()

    def _close(self) -> None:
        if self._is_open:
            self._is_open = False
            self._image.close(forget=bool(self._objects))
            self._journal.clear()
        if self._watch is not None:
            self._watch.release()
        self._watch = self._redo = None
        self._objects = []


def _opened(output: Any, given: Given) -> list[Any]:
    return tree.opened([output, *given.caches], "The output").children


def _assignments(replica: Replica, snapshot: ModuleSnapshot, thorough: bool = False) -> list[Write]:
    found = replica.writes(range(len(snapshot.modules)) if thorough else replica.touched())
    return [Write(index, f"self.{snapshot.attribute(index, name)}", value) for index, name, value in found]


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """The compiler's stance is the process's, so the first thread in sets it, and the last one out restores it."""
    key = object()
    try:
        with _stance_lock:
            if not _eager and "torch._dynamo" in sys.modules:  # asking for the stance would import the compiler
                _stance.enter_context(torch.compiler.set_stance("force_eager"))
            _eager.add(key)
        yield
    finally:
        with _stance_lock:
            _eager.discard(key)
            if not _eager:
                _stance.close()
