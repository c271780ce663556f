"""What a micro-batch's first run found, and its recomputation must find again: tensors, Python's state, generators."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _torch, forks, kernels
from ...inputs import numbers_of
from ...lanes.randomness import RandomState
from ...pystate import Image
from ...pystate.places import Moment, go_back
from ...replicas import ModuleSnapshot
from ..eager import Task

_SMALL = 1 << 16  # elements. A smaller buffer is copied without asking whether it has changed
_HOST_MOVES = "host moves"

# The host's generators belong to the whole process. Only a forward that may draw from them takes turns on this.
_host_lock = forks.lock()
_locks: weakref.WeakKeyDictionary[Image, Any] = weakref.WeakKeyDictionary()  # one for each wrapper


class SavedTensors:
    """One lane's weights and buffers, as each of its micro-batches found them.

    Writes are found by fingerprint, because those through `.data`, and BatchNorm's, change no version.
    """

    def __init__(self, snapshot: ModuleSnapshot, tensors: list[Tensor], written: Sequence[int]) -> None:
        """Weights that forward is known to have `written` count as buffers."""
        self.current = tensors
        strided = [i for i, tensor in enumerate(tensors) if tensor.layout is torch.strided]
        self._buffers = [i for i in strided if i >= snapshot.bounds[0] and not tensors[i].requires_grad]
        self._buffers = sorted({*self._buffers, *written})
        self._weights = sorted(set(strided).difference(self._buffers))
        self._large = [i for i in self._buffers if tensors[i].numel() > _SMALL]
        self._kept: dict[int, tuple[int, Tensor]] = {}
        self._hashes = [self._fingerprint(self._weights)]
        self._versions: list[int] = []

    def buffers(self) -> dict[int, Tensor]:
        """Before a micro-batch: copies of the buffers, by position. Large ones are shared until they change."""
        for index, value in zip(self._large, self._fingerprint(self._large).tolist(), strict=True):
            if index not in self._kept or self._kept[index][0] != value:
                self._kept[index] = value, self.current[index].detach().clone()
        return {i: self._kept[i][1] if i in self._kept else self.current[i].detach().clone() for i in self._buffers}

    def close(self) -> None:
        """After the last micro-batch."""
        self._hashes.append(self._fingerprint(self._weights))
        self._versions = self._read_versions()

    @forks.cached_property
    def written(self) -> list[int]:
        """The other weights that forward has written to. They are too large to copy beforehand."""
        before, after = torch.stack(self._hashes).tolist()
        return [index for index, old, new in zip(self._weights, before, after, strict=True) if old != new]

    def again(self, buffers: dict[int, Tensor]) -> list[Tensor]:
        """The tensors for a recomputation, which may write to them."""
        if self._read_versions() != self._versions:
            raise RuntimeError(
                "A weight was modified by an inplace operation between forward and backward, so micro_batch cannot "
                "recompute the same activations. Step the optimizer after backward."
            )
        tensors = list(self.current)
        for index, buffer in buffers.items():
            tensors[index] = buffer.clone().requires_grad_(tensors[index].requires_grad)
        for index in self.written:
            tensors[index] = tensors[index].detach().clone().requires_grad_(tensors[index].requires_grad)
        return tensors

    def _read_versions(self) -> list[int]:
        return _torch.versions([self.current[index] for index in self._weights])

    def _fingerprint(self, indices: Sequence[int]) -> Tensor:
        tensors = (self.current[index].detach() for index in indices)
        return kernels.fingerprint([tensor if _torch.is_dense(tensor) else tensor.contiguous() for tensor in tensors])


class SavedPythonState:
    """Python's state as the shards of one call found it. A recomputation reads that, and its own writes are lost.

    With a proof all shards start from one state, and without one each goes on from the last.
    """

    def __init__(self, task: Task) -> None:
        self._guard, self._image = task.guard, task.guard.image
        self._lock = _locks.setdefault(self._image, forks.lock())
        self._start: Moment | None = None
        self._objects: list[Any] = []
        if not task.guard.can_undo:
            if task.guard.is_exempt:
                self._update_image(task)
            self._start = self._image.moment()

    def _update_image(self, task: Task) -> None:
        """No guard has brought the image up to date, and under `legacy` no watch has shown it any code."""
        snapshot, image = task.snapshot, self._image
        image.token(snapshot.root)
        if task.guard.proof is None:
            image.enter_forwards(snapshot.modules)
        self._objects = numbers_of(task.arguments)[1]
        image.include(self._objects, "an argument")

    def before_shard(self) -> Callable[[], Moment]:
        """Call the result after the shard: the watch may take in further places while it runs."""
        if self._guard.is_exempt and self._start is not None:
            moment = self._image.moment()
            return lambda: moment
        return self._at_start

    def _at_start(self) -> Moment:
        if self._start is None:
            self._start = self._image.moment(at_open=True)
        return self._start

    def close(self) -> None:
        """After the call."""
        self._start = None
        if self._objects:
            self._objects = []
            self._image.close(forget=True)

    @contextlib.contextmanager
    def rewound(self, moment: Moment) -> Iterator[bool]:
        """Around a recomputation. It says whether other lanes may have written to the state while the shard ran.

        The state is the user's own, so recomputations take turns unless it is as it was, and forward only reads it.
        """
        proof, is_exempt = self._guard.proof, self._guard.is_exempt
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._lock)
            later = go_back(moment)
            if later or is_exempt or (proof is not None and proof.writes):
                stack.callback(go_back, later)
                stack.callback(go_back, moment)
            else:
                stack.close()
            yield is_exempt and bool(later)


class SavedRandomState:
    """The random numbers of one micro-batch, and which generators to rewind for it.

    A generator that moved while forward ran may have been moved by another thread, such as a data loader's. Rewinding
    it would give that thread the same numbers twice. So where there are other threads, a generator is rewound only once
    a recomputation has failed without it. `learnt` keeps the keys of those between a wrapper's calls.
    """

    def __init__(
        self, device: torch.device, generators: Iterable[Any], learnt: set[Hashable], is_new: bool, reseed: bool
    ) -> None:
        """`is_new` says that forward has not been watched yet in this mode.

        `reseed` is for cuDNN's RNN dropout, which follows the GPU's generator only after that has been restored.
        """
        self._is_new = is_new
        self._device, self._generators, self._learnt, self._reseed = device, list(generators), learnt, reseed

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        alone = bool(self._generators) or _HOST_MOVES in self._learnt or self._is_new
        with _host_lock if alone else contextlib.nullcontext():
            self._before = RandomState([self._device], self._generators)
            if self._reseed and self._device.type == "cuda":
                self._before.restore([self._device])
            yield
            self._moved = self._before.moved()
        if self._moved & RandomState.HOST:
            self._learnt.add(_HOST_MOVES)
        if not _has_other_threads():
            self.learn(self._moved)
        self.certain = (alone or not self._moved & RandomState.HOST) and self._known() == self._moved

    def choices(self) -> list[set[Hashable]]:
        """The sets of generators that may have to be rewound, the least harmful first."""
        known = self._known()
        sets = [known, known | self._moved & {self._device}, self._moved]
        return [keys for i, keys in enumerate(sets) if keys not in sets[:i]]

    def skips_device(self, keys: set[Hashable]) -> bool:
        return self._device in self._moved - keys

    def learn(self, keys: set[Hashable]) -> None:
        self._learnt.update(keys.difference(self._generators))

    @contextlib.contextmanager
    def replaying(self) -> Iterator[set[Hashable]]:
        """Around all attempts. They pass this set to `rewind`, and whatever they rewind is put back."""
        # A shard that repeats the first one's draw borrows the host's generator, though it leaves it where it was.
        alone = self._moved - {self._device} or _HOST_MOVES in self._learnt
        with _host_lock if alone else contextlib.nullcontext():
            now, rewound = self._before.now(), set[Hashable]()
            try:
                yield rewound
            finally:
                now.restore(rewound)

    def rewind(self, keys: set[Hashable], rewound: set[Hashable]) -> None:
        rewound.update(keys)
        self._before.restore(keys)

    def _known(self) -> set[Hashable]:
        return {key for key in self._moved if key in self._learnt or key in self._generators}


def _has_other_threads() -> bool:
    """Autograd's threads appear as dummies once they have run Python."""
    names = (thread.name for thread in threading.enumerate())
    return sum(not name.startswith(("dpfast ", "Dummy-")) for name in names) > 1
