"""Runs a lane's shards one after another, and each again in backward: to the same activations, or to an error."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ... import _torch, plan, tree
from ...inputs import Shard
from ...lanes import Modes
from ...links import streams
from ...outputs import ShardOutput
from ...replicas import Replica
from ...watch import Journal, Unproven
from ...weights import LaneWeights
from ..eager import EagerRunner, Task
from .activations import Activations, DivergedError
from .saved import SavedPythonState, SavedRandomState, SavedTensors

_SAMPLE = 4096  # elements of each output
_MOST_ERROR = 0.01
_MOST_ERROR_OF_PLANS = 0.05  # under TF32, another order of sums moves a deep network's outputs by about 0.01

Forward = Callable[[list[Tensor], bool], ShardOutput]  # from the lane's tensors, and whether this is the first run


class MicroBatchRunner(EagerRunner):
    """Gives each shard a replica of its own. `learnt` has the modes of earlier calls, and the generators they used."""

    def __init__(self, task: Task, modes: Modes, learnt: set[Hashable]) -> None:
        super().__init__(task, modes)
        self._learnt = learnt
        self._python = SavedPythonState(task) if modes.grad else None
        self._mode = task.method, task.snapshot.root.training
        self._has_rnn = bool(task.snapshot.special) or any(isinstance(m, nn.RNNBase) for m in task.snapshot.modules)

    def run(self, weights: LaneWeights, shards: Sequence[Shard]) -> list[ShardOutput]:
        weights.arrivals.wait_all()
        task, device, tensors = self.task, weights.lane.device, weights.tensors()
        kept, borrowed = self.replicas[weights.lane.index], functools.cache(weights.storages)
        forward = functools.partial(_run_on_copies, task, self.in_turn, kept, borrowed)
        written, journal, outputs = self._written(), Journal(), []
        own = SavedTensors(task.snapshot, tensors, written) if self._python else None
        for shard in shards:
            journal.undo()  # one device would write once, so each shard starts from the same values
            journal.save((tensors[index] for index in written if shard is not shards[-1]), on_host=False)
            if self._python and own:
                random = SavedRandomState(
                    device, task.generators, self._learnt, self._mode not in self._learnt, self._has_rnn
                )
                outputs.append(MicroBatch(functools.partial(forward, shard), device, own, random, self._python).run())
            else:
                outputs.append(forward(shard, tensors, True))
            if shard is shards[0] and task.guard.has_watched and not set(self._written()) <= set(written):
                raise Unproven(watch=False, is_proven=True)  # the old values have not been kept
        if own:
            own.close()
        return outputs

    def finish(self) -> None:
        if self._python:
            self._python.close()
            self._learnt.add(self._mode)

    def _written(self) -> list[int]:
        """The positions of the tensors that forward is known to write. BatchNorm's are meant to move for each shard."""
        snapshot, guard = self.task.snapshot, self.task.guard
        if guard.is_exempt or guard.proof is None or not (ids := guard.proof.written | guard.proof.rebound):
            return []
        norms = (module for module in snapshot.modules if isinstance(module, _torch.BatchNorm))
        ids -= {id(buffer) for norm in norms for buffer in norm.buffers(recurse=False)}
        return [index for index, tensor in enumerate(snapshot.tensors) if id(tensor) in ids]


class MicroBatch:
    """Where anything leaves doubt that forward will do the same again, the outputs of the two runs are compared."""

    def __init__(
        self,
        forward: Forward,
        device: torch.device,
        tensors: SavedTensors,
        random: SavedRandomState,
        python: SavedPythonState,
    ) -> None:
        self._forward, self._device, self._tensors, self._random = forward, device, tensors, random
        self._context, self._stream = contextvars.copy_context(), streams.of(device)
        self._autocasts = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)) for kind in {"cpu", device.type}
        ]
        self._python = python

    def run(self) -> ShardOutput:
        self._buffers = self._tensors.buffers()
        with self._random.recording():
            moment = self._python.before_shard()
            output = Activations(self._recompute).record(lambda: self._forward(self._tensors.current, True))
        self._moment, self._samples = moment(), _samples(output)
        return output

    def _recompute(self, activations: Activations) -> None:
        with self._as_before(), self._random.replaying() as rewound:
            for keys in self._random.choices():
                rewind = functools.partial(self._random.rewind, keys, rewound)
                attempt = functools.partial(self._attempt, activations, rewind)
                if self._succeeds(attempt, exactly=self._random.skips_device(keys)):
                    return self._random.learn(keys)
        raise RuntimeError(
            "micro_batch ran forward again for backward, and it did not do the same as the first time. "
            f"{self._suspect()} Without micro_batch, forward runs only once."
        )

    def _succeeds(self, attempt: Callable[[], list[Tensor] | None], exactly: bool) -> bool:
        samples = attempt()
        if not samples:
            return samples is not None
        if self._agree(samples, self._samples, 0 if exactly else None):
            return True
        # With `benchmark`, each thread times cuDNN's plans for itself, and the first run was on another thread. Such
        # a gap is the same in one more attempt, while a gap that comes from random numbers is not.
        tunes = self._stream is not None and torch.backends.cudnn.benchmark
        if exactly or not tunes or self._tensors.written:
            return False
        return self._agree(samples, self._samples, _MOST_ERROR_OF_PLANS) and self._agree(attempt(), samples)

    def _attempt(self, activations: Activations, rewind: Callable[[], None]) -> list[Tensor] | None:
        """Samples of the outputs, where they are needed. None if forward has taken another path."""
        rewind()
        forward = functools.partial(self._context.copy().run, self._forward, self._tensors.again(self._buffers), False)
        with self._python.rewound(self._moment) as is_shared:
            in_doubt = is_shared or not self._random.certain or bool(self._tensors.written)
            try:
                output = activations.refill(forward, to_the_end=in_doubt)
            except DivergedError:
                return None
        return _samples(output) if in_doubt and output is not None else []

    def _agree(self, samples: list[Tensor] | None, earlier: list[Tensor], limit: float | None = None) -> bool:
        """The default `limit` is for kernels that add in no fixed order, and differ a little from run to run."""
        if samples is None or [sample.shape for sample in samples] != [sample.shape for sample in earlier]:
            return False
        lowered = [dtype for _, dtype, enabled in self._autocasts if enabled]
        for new, old in zip(samples, earlier, strict=True):
            eps = max(torch.finfo(dtype).eps for dtype in (old.dtype, *lowered))
            new, old = (t.cpu().to(torch.promote_types(t.dtype, torch.float64)).nan_to_num(0, 0, 0) for t in (new, old))
            if (new - old).norm() > (min(math.sqrt(eps), _MOST_ERROR) if limit is None else limit) * old.norm():
                return False
        return True

    def _suspect(self) -> str:
        if self._tensors.written:
            return "It writes to a parameter, so later micro-batches change what earlier ones saw. Make that a buffer."
        if not self._random.certain:
            return (
                "It may draw from a global random generator that another lane or thread used meanwhile. From now on "
                "the lanes take turns; give any other thread a generator of its own, or draw on the lane's device."
            )
        return "It may read state that cannot be put back, such as an iterator. Pass its value as an argument."

    @contextlib.contextmanager
    def _as_before(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self._stream is not None:
                stack.enter_context(torch.cuda.device(self._device))
            stack.enter_context(streams.using([self._stream]))
            stack.enter_context(torch.enable_grad())
            for kind, dtype, enabled in self._autocasts:
                stack.enter_context(torch.autocast(kind, dtype, enabled))
            yield


def _run_on_copies(
    task: Task,
    in_turn: bool,
    kept: list[Replica],
    borrowed: Callable[[], set[int]],
    shard: Shard,
    tensors: list[Tensor],
    is_first_run: bool,
) -> ShardOutput:
    """Forward may write to its inputs, and must find them unchanged when it runs again."""
    copies = tree.map_leaves(shard.values, _cloned, "The input")
    replica = Replica(task.snapshot, tensors, shard.lane, in_turn)
    try:
        with plan.inside(shard.lane):
            return task.run_on(replica, Shard(shard.lane, copies), borrowed)
    finally:
        kept.append(replica) if is_first_run else replica.release()


def _cloned(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


def _samples(result: ShardOutput) -> list[Tensor]:
    leaves = (leaf for _, leaf in tree.leaves(result.output, tree.Path("output")))
    dense = (_torch.without_class(t) for t in leaves if isinstance(t, Tensor) and _torch.is_strided(t))
    return [t.detach().reshape(-1)[:: t.numel() // _SAMPLE | 1].clone() for t in dense if t.requires_grad]
