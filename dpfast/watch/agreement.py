"""What all shards of a call must have in common: the answer to `if mask.any()`, and a draw for the whole batch.

No shard waits for another. The first one goes ahead, and the others take over what it has found.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from .. import _torch, forks
from ..rules import Pool
from .stop import Stop, Unproven

Meeting = Pool | str  # at a torch call: how to pool the truth that it gives, or the kind of device on which it draws

_drawing = forks.lock()  # all lanes share the CPU's generator


class Agreement:
    """One call's. Each shard counts its own questions and draws."""

    def __init__(self) -> None:
        self._answers: list[bool] = []
        self._states: dict[int, Tensor] = {}
        self._lock = forks.lock()
        self._is_overruled = False
        self.has_forced = False  # some shard has taken a branch that its own rows would not have

    def restart(self) -> None:
        """Before each try."""
        self._is_overruled = self.has_forced = False

    def answer(self, number: int, own: bool, pool: Pool) -> bool:
        """The first shard's answer stands until another's overrules it. The call then starts again with that one."""
        with self._lock:
            if self._is_overruled:  # this shard may be on the path that was given up
                raise Unproven(watch=False)
            if number == len(self._answers):
                self._answers.append(own)
            elif own != self._answers[number] and own == (pool is Pool.MAX):
                self._answers[number:], self._is_overruled = [own], True
                raise Unproven(watch=False)
            answer = self._answers[number]
            self.has_forced |= answer != own
        if answer != own and is_recomputed_alone():
            raise Stop("a branch inside a checkpoint depends on the batch")  # and would go another way in backward
        return answer

    def lead(self, number: int, state: Tensor) -> None:
        """The first shard has made a draw from this state of its generator."""
        self._states[number] = state

    @contextlib.contextmanager
    def repeating(self, number: int, generator: torch.Generator) -> Iterator[None]:
        """Around another shard's draw."""
        if number not in self._states:
            raise Unproven
        with _drawing:
            own = generator.get_state()
            try:
                generator.set_state(self._states[number])
                yield
            finally:
                generator.set_state(own)


def is_recomputed_alone() -> bool:
    """Whether backward may run this code again with no agreement, as a checkpoint does and a micro-batch does not."""
    hooks = _torch.saved_tensor_hooks()
    is_agreed = hooks is not None and hasattr(hooks[0], "keeps_agreement") and not _torch.in_function_forward()
    return _torch.is_checkpointing() and not is_agreed


def generator_of(kind: str, device: torch.device) -> torch.Generator:
    """The default one that a lane on `device` uses for a draw on this kind of device."""
    return torch.cuda.default_generators[device.index] if kind == device.type == "cuda" else torch.default_generator
