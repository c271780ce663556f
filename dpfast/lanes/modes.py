"""The caller's thread-local state, and what a lane takes on of it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch

from .. import _torch
from ..links import streams


class Modes:
    """Read on the caller's thread, at the start of a call."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        if _torch.in_transform():
            raise RuntimeError(
                "FastDataParallel cannot run under torch.func transforms or forward-mode AD, which do not cross "
                "threads. Apply them to model.module, or inside its forward."
            )
        self.grad, self.inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        kinds = [kind for kind in ("cuda", "cpu") if torch.is_autocast_enabled(kind)]
        self.autocasts = tuple((kind, torch.get_autocast_dtype(kind)) for kind in kinds)
        self._autocast_cache = torch.is_autocast_cache_enabled()
        self._devices, self._streams = devices, streams.current(devices)
        self._torch_modes = _torch.torch_modes()
        hooks = _torch.saved_tensor_hooks()
        self._in_checkpoint = hooks is not None and _torch.is_checkpoint_hook(hooks[0])
        self._hooks = None if self._in_checkpoint else hooks
        self.recomputing = _torch.backward_id() != -1
        self.checkpointed = (
            self.recomputing or _torch.in_function_forward() or bool(hooks and _torch.under_checkpoint())
        )

    @property
    def observed(self) -> bool:
        """Whether the user's code sees each op or saved tensor. Such code is seldom thread-safe."""
        return self._hooks is not None or any(self._torch_modes)

    @contextlib.contextmanager
    def on_worker(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.inference:
                stack.enter_context(torch.inference_mode())
            torch.set_grad_enabled(self.grad)
            if self.recomputing:  # autograd's thread is waiting for this lane, and cannot serve a backward inside it
                stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            for kind, dtype in self.autocasts:
                stack.enter_context(torch.autocast(kind, dtype, cache_enabled=self._autocast_cache))
            stack.enter_context(streams.using(self._streams))
            if self._hooks is not None:
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(*self._hooks))
            if any(self._torch_modes):
                stack.enter_context(_torch.pushed_modes(*self._torch_modes))
            yield

    @contextlib.contextmanager
    def around_lanes(self) -> Iterator[None]:
        """Make a call inside a checkpoint repeatable.

        A checkpoint pairs saved tensors by their order, and recomputes in whichever thread asks first, so the lanes
        must save theirs as usual. It also restores only the generators of the CPU and of its inputs' devices.
        """
        with contextlib.ExitStack() as stack:
            if self._in_checkpoint:
                stack.enter_context(_torch.no_saved_tensor_hooks())
            if self.recomputing:
                stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            if self.checkpointed:
                stack.enter_context(_seeded_from_cpu(self._devices))
            yield


@contextlib.contextmanager
def _seeded_from_cpu(devices: Sequence[torch.device]) -> Iterator[None]:
    """The first GPU's seed counts too: it stays as it is until the recomputation, while its offset may move."""
    indices = [device.index for device in devices if device.type == "cuda"]
    generators = [torch.cuda.default_generators[index] for index in sorted(set(indices))]
    apart = torch.cuda.default_generators[indices[0]].initial_seed() - torch.initial_seed() if indices else 0
    seed = (_draw(torch.default_generator.clone_state()) + apart) % 2**63
    states = [generator.get_state() for generator in generators]
    for position, generator in enumerate(generators):
        generator.manual_seed(seed + position)
    try:
        yield
    finally:
        if any(generator.get_offset() for generator in generators):
            _draw(torch.default_generator)  # so that the next call gets other numbers
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


def _draw(generator: torch.Generator) -> int:
    return int(torch.randint(2**62, (), generator=generator, device="cpu"))
