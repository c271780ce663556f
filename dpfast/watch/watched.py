"""What the watch has seen of one forward so far. Its parts, which see frames, functions and ops, all report here."""

from __future__ import annotations

import sys
import types
from collections.abc import Hashable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from .. import _torch
from ..devices import CPU
from ..pystate.trace import is_platform
from ..rules import Cut, Pool
from .agreement import generator_of, is_recomputed_alone
from .count import Counts
from .journal import Journal
from .stop import Abort, Doubt, Stop, user_line
from .tags import Batch, Own, Rows, Tags, storage_of


class Progress:
    """The place of the module that a `Subtree` is running, or None. All its replicas share it."""

    at: int | None = None


class Subtree(nn.Module):
    """Submodules that a call which runs once would give to replicas. They lose nothing inline, so any doubt stops.

    They are neighbours in an `nn.Sequential`, or else one module whose `__call__` is under way.
    """

    def __init__(self, modules: Sequence[nn.Module], are_neighbours: bool) -> None:
        super().__init__()
        self.members, self.are_neighbours, self.progress = nn.ModuleList(modules), are_neighbours, Progress()

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self.are_neighbours:
            return self.members[0].forward(*args, **kwargs)
        (value,) = args
        for at, member in enumerate(self.members):
            self.progress.at = at
            value = member(value)
        self.progress.at = None
        return value


class Watched:
    """One forward under the watch. `state` has the lane's weights, buffers and tensor attributes."""

    def __init__(
        self, batch: Batch, state: Sequence[Tensor], parameters: int, journal: Journal, device: torch.device
    ) -> None:
        self.batch, self.journal, self._device = batch, journal, device
        self.tags, self.counts = Tags(), Counts(self.doubt)
        self.base: types.FrameType | None = None  # the frame that calls forward
        self.site: Hashable = None  # the torch call under way
        self.depth = 0  # how many of the watch's handlers are running
        self.idle_tracer: Any = None  # the trace function, if it pays to turn it off while a handler runs
        self.paused = 0  # how many functions are running whose results are known without following them
        self.stopped: Stop | None = None
        self.doubted: Stop | None = None
        self.is_exempt = False  # forward was written for replicas
        self.is_subtree = False
        self.is_exact = False  # BatchNorm must see all rows, since these are not the rows that the user meant
        self.is_alone = len(set(batch.sizes)) == 1  # this shard is the whole batch
        self.has_items = False
        self.has_entries = False  # an argument has one for each lane
        self.has_kernels = False  # something other than an op has written a tensor
        self.has_scripts = False  # rows have gone into an op that no Python call has asked for
        self.needs_python = ""  # what forward does that a lane could not repeat from its ops
        self.is_distorted = False  # forward does not do under a mode what it does without
        self.reads_state = False  # forward reads a tensor on the host, so it may take another path in any call
        self.draws: list[str | None] = []  # of the torch call under way: the kind of device, or None if by row
        self.states: dict[str, Tensor] = {}  # of the generators, before its first draw for the whole batch
        self._seeds = {generator_of(kind, device).initial_seed() for kind in ("cpu", device.type)}
        self.has_restored = False  # a Function's backward has put the generators back, so its draws are forward's
        self.reads: list[Pool] = []  # how to pool the truths that the torch call under way has read
        self.written: set[int] = set()  # places in `state`
        self.rebound: set[int] = set()  # those given other memory
        self.arguments: set[int] = set()  # the ids of the arguments' storages
        self.cached: set[int] = set()  # and of those in its key-value caches
        self.entries: set[int] = set()  # and of those that a table holds for this lane's device alone
        self.pieces: dict[int, Tensor] = {}  # the tensors that stand for the caller's, by their ids
        self.foreign_blanks: set[int] = set()  # memory that C++ has asked for
        self.applied: dict[Any, dict[int, Any]] = {}  # by an autograd Function's node, the forms of its results
        self.places = {id(tensor): at for at, tensor in enumerate(state)}
        self._storages: dict[int, list[int]] = {}
        for at, tensor in enumerate(state):
            self._storages.setdefault(id(storage_of(tensor)), []).append(at)
            self.tags.memory(tensor).is_measure = at < parameters or isinstance(tensor, nn.Parameter)

    @property
    def is_following(self) -> bool:
        return not (self.paused or self.is_exempt)

    def stop(self, reason: str, other_axis: Doubt | None = None) -> NoReturn:
        self.stopped = self.stopped or Stop(reason + user_line(self.base), self.site, other_axis)
        raise Abort

    def require_running(self) -> None:
        """TorchScript and a bare `except` swallow the first Abort."""
        if self.stopped is not None and sys.exc_info()[0] is None:
            raise Abort

    def doubt(self, reason: str) -> None:
        """Stop when forward ends, unless it has kernels of its own: those take the batch size as a plain number."""
        if self.is_following and self.doubted is None:
            self.doubted = Stop(reason + user_line(self.base))

    def beyond_ops(self, deed: str) -> None:
        if self.is_subtree:
            self.stop(f"forward {deed}")
        self.needs_python = self.needs_python or f"forward {deed}{user_line(self.base)}"

    def exempt(self) -> None:
        if self.is_subtree:
            self.stop("forward was written for replicas")
        self.is_exempt = True

    def read(self, pool: Pool) -> None:
        """A truth about the lane's rows goes to the host."""
        if self.site is None:
            self.stop("compiled code reads a statistic of the batch on the host")
        self.reads.append(pool)

    def use(self, tensor: Tensor, is_read: bool) -> None:
        """If no op has written a tensor that is read, a kernel has. C++ shows no sizes, so its length must tell."""
        if self.entries and id(storage_of(tensor)) in self.entries:
            self.exempt()
        memory = self.tags.memory(tensor)
        if memory.is_blank and is_read:
            self.has_kernels = True
            if id(memory) in self.foreign_blanks and self.tags.of(tensor) is None and not self.is_alone:
                has_rows = tensor.ndim and self.batch.rows and len(tensor) % self.batch.rows == 0
                self.tags.mark(tensor, Rows(Cut(0), self.batch) if has_rows else Own())
        memory.is_blank = False

    def has(self, tensor: Tensor) -> bool:
        """Whether it is the lane's own: new, an argument, or the module's."""
        key = id(storage_of(tensor))
        return key in self._storages or key in self.arguments or self.journal.is_new(tensor)

    def note_function(self, tensor: Tensor) -> None:
        """Keep what a probe needs, if one of the user's autograd Functions has made this tensor."""
        try:
            node = tensor.grad_fn
        except RuntimeError:  # a view that was made and written to with gradients off
            return
        if isinstance(node, BackwardCFunction) and not is_platform(_torch.function_of(node).__module__):
            self.applied.setdefault(node, {})[tensor.output_nr] = (
                tensor.shape,
                tensor.dtype,
                tensor.device,
                self.tags.of(tensor),
            )

    def draw(self, named: dict[str, Any], given: Sequence[tuple[str, Tensor]], has_rows: bool) -> None:
        """A draw that no row goes into serves the whole batch, so every lane must repeat it."""
        is_shared = not (has_rows or self.has_items or self.is_alone)
        if is_shared and (self.site is None or named.get("generator") is not None or is_recomputed_alone()):
            self.stop("one random draw serves the whole batch")
        device = named.get("device") or (given[0][1].device if given else CPU)
        # Lanes that start from one seed draw the same numbers, and any generator but a default one may be such.
        is_seeded = generator_of(device.type, self._device).initial_seed() not in self._seeds
        if has_rows and (is_seeded or named.get("generator") is not None):
            self.stop("the rows' random numbers come from a generator that the lanes would each repeat")
        if is_shared == (device.type == "cuda"):
            self.beyond_ops("draws random numbers for the whole batch" if is_shared else "draws on the CPU")
        self.draws.append(device.type if is_shared else None)
        if is_shared and device.type not in self.states:
            self.states[device.type] = generator_of(device.type, self._device).get_state()

    def write(self, tensor: Tensor, has_rows: bool) -> None:
        """An op is about to write to a tensor that is older than the call."""
        key = id(storage_of(tensor))
        if not self.is_exempt:
            if key in self.arguments:
                self.stop("forward writes to an argument")
            if has_rows:
                self.stop("forward writes what it has computed from the rows to its state")
            if key not in self._storages and not self.paused:
                self.stop("forward writes to a tensor that all lanes would share")
        self.note_write(tensor)

    def note_write(self, tensor: Tensor | None) -> None:
        if tensor is not None:
            self.written.update(self._storages.get(id(storage_of(tensor)), ()))
