"""The wrapper's options, checked once."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import torch
from torch import nn

_BALANCES = ("chunk", "even", "memory", "speed")


@dataclasses.dataclass(frozen=True)
class Options:
    """`FastDataParallel`'s arguments. Pickles name these fields, so a new one needs a default."""

    devices: tuple[torch.device, ...]
    output_device: torch.device
    dim: int = 0
    balance: str | tuple[float, ...] = "chunk"
    cost: Callable[..., Any] | None = None
    in_dims: Any = None
    out_dims: Any = None
    pad_value: float | None = None
    outputs: Literal["auto", "gathered", "sharded"] = "auto"
    scalars: Literal["stack", "row_mean", "sum"] = "stack"
    micro_batch: int | Literal["auto"] | None = None
    sync_batchnorm: bool = False
    graphs: bool = False
    peer_access: bool = True
    whole_batch: tuple[str | type[nn.Module], ...] = ()
    legacy: bool = False

    def __post_init__(self) -> None:
        if len({device.type for device in self.devices}) > 1:
            raise ValueError("device_ids mixes GPUs and the CPU. Use only one kind.")
        if not _is_int(self.dim):
            raise TypeError(f"dim must be an integer, not {self.dim!r}.")
        if isinstance(self.balance, str):
            _check_choice("balance", self.balance, _BALANCES, ", or a list with one weight for each device")
        else:
            object.__setattr__(self, "balance", _weights(self.balance, len(self.devices)))
        if self.cost is not None and not callable(self.cost):
            raise TypeError(f"cost must be a function that takes forward's arguments, not {self.cost!r}.")
        _check_rule("in_dims", self.in_dims, ("items", "host"))
        _check_rule("out_dims", self.out_dims, ("items", "sum"))
        if self.pad_value is not None and not isinstance(self.pad_value, numbers.Real):
            raise TypeError(f"pad_value must be a number or None, not {self.pad_value!r}.")
        _check_choice("outputs", self.outputs, ("auto", "gathered", "sharded"))
        _check_choice("scalars", self.scalars, ("stack", "row_mean", "sum"))
        rows: Any = self.micro_batch
        if not (rows is None or (isinstance(rows, str) and rows == "auto") or (_is_int(rows) and rows > 0)):
            raise ValueError(f'micro_batch must be a number of rows, 1 or more, or "auto" or None, not {rows!r}.')
        object.__setattr__(self, "whole_batch", _parts(self.whole_batch))
        for name in ("sync_batchnorm", "graphs", "peer_access", "legacy"):
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, not {getattr(self, name)!r}.")
        for first, second, reason in _CONFLICTS:
            if getattr(self, first) and getattr(self, second):
                raise ValueError(f"{first} and {second} cannot be used together: {reason}. Drop one of them.")

    @property
    def home(self) -> torch.device:
        """The device of the user's own weights."""
        return self.devices[0]


_CONFLICTS = (
    ("sync_batchnorm", "micro_batch", "whole-batch statistics need all rows at once"),
    ("sync_batchnorm", "graphs", "a replayed lane cannot wait for the others"),
    ("micro_batch", "graphs", "a captured graph keeps the activations that micro-batches drop"),
    ("whole_batch", "micro_batch", "what it names needs all rows at once"),
    ("whole_batch", "graphs", "a replayed lane cannot wait for the others"),
)


def _is_int(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _check_choice(name: str, value: object, choices: tuple[str, ...], more: str = "") -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is {value!r}. Use one of {', '.join(map(repr, choices))}{more}.")


def _weights(balance: Any, lanes: int) -> tuple[float, ...]:
    try:
        if isinstance(balance, Mapping) or not isinstance(balance, Iterable):
            raise TypeError
        weights = tuple(float(weight) for weight in balance)
    except (TypeError, ValueError):
        raise TypeError(f"balance is {balance!r}. Use one of {_BALANCES}, or a list of numbers.") from None
    if not all(0 <= weight < math.inf for weight in weights) or not 0 < sum(weights) < math.inf:
        raise ValueError(f"balance is {list(weights)}. Weights must be finite, 0 or more, and not all 0.")
    if lanes and len(weights) != lanes:
        raise ValueError(f"balance has {len(weights)} weights for {lanes} devices. Give one for each device.")
    return weights


def _parts(given: Any) -> tuple[str | type[nn.Module], ...]:
    if isinstance(given, bool):
        return ("forward",) * given
    parts = tuple(given) if isinstance(given, (tuple, list, set, frozenset)) else () if given is None else (given,)
    for part in parts:
        if not (isinstance(part, str) or (isinstance(part, type) and issubclass(part, nn.Module))):
            seen = f"an instance of {type(part).__name__}" if isinstance(part, nn.Module) else repr(part)
            raise TypeError(
                f"whole_batch has {seen}. Pass True, or dotted names of submodules or methods, or module classes."
            )
    return parts


def _check_rule(name: str, rule: Any, words: tuple[str, ...]) -> None:
    if isinstance(rule, (Mapping, tuple, list)):
        for member in rule.values() if isinstance(rule, Mapping) else rule:
            _check_rule(name, member, words)
    elif not (rule is None or _is_int(rule) or (isinstance(rule, str) and rule in words)):
        raise ValueError(f"{name} has {rule!r}. Each entry is an axis, None, or {' or '.join(map(repr, words))}.")
