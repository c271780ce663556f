"""One micro-batch: its first run, and a recomputation that gives the same activations or is refused."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ... import tree
from ...links import streams
from ...outputs import ShardOutput
from .activations import Activations, DivergedError
from .draws import Draws
from .past import Past
from .tensors import LaneTensors

_SAMPLE = 4096  # elements of each output
_MOST_ERROR = 0.01
_MOST_ERROR_OF_PLANS = 0.05  # under TF32, another order of sums moves a deep network's outputs by about 0.01

Forward = Callable[[list[Tensor], bool], ShardOutput]  # from the lane's tensors, and whether this is the first run


class MicroBatch:
    """Where anything leaves doubt that forward will do the same again, the outputs of the two runs are compared."""

    def __init__(self, forward: Forward, device: torch.device, tensors: LaneTensors, draws: Draws, past: Past) -> None:
        self._forward, self._device, self._tensors, self._draws = forward, device, tensors, draws
        self._context, self._stream = contextvars.copy_context(), streams.of(device)
        self._autocasts = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)) for kind in {"cpu", device.type}
        ]
        self._past = past

    def run(self) -> ShardOutput:
        self._buffers = self._tensors.buffers()
        with self._draws.recording():
            moment = self._past.before_shard()
            output = Activations(self._recompute).record(lambda: self._forward(self._tensors.current, True))
        self._moment, self._samples = moment(), _samples(output)
        return output

    def _recompute(self, activations: Activations) -> None:
        with self._as_before(), self._draws.replaying() as rewound:
            for keys in self._draws.choices():
                rewind = functools.partial(self._draws.rewind, keys, rewound)
                attempt = functools.partial(self._attempt, activations, rewind)
                if self._succeeds(attempt, exactly=self._draws.skips_device(keys)):
                    return self._draws.learn(keys)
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
        with self._past.revisiting(self._moment) as is_shared:
            in_doubt = is_shared or not self._draws.certain or bool(self._tensors.written)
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
        if not self._draws.certain:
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


def _samples(result: ShardOutput) -> list[Tensor]:
    leaves = (leaf for _, leaf in tree.leaves(result.output, tree.Path("output")))
    dense = (t for t in leaves if isinstance(t, Tensor) and t.requires_grad and t.layout is torch.strided)
    return [t.detach().reshape(-1)[:: t.numel() // _SAMPLE | 1].clone() for t in dense if not t.is_nested]
