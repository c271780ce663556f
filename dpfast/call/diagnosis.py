"""What has filled a GPU that ran out of memory, and the one option that helps most.

It all happens after the error, so a program that fits pays nothing. Weights, optimizers and joined outputs are found
among the live objects, and what else torch had allocated is taken for activations.
"""

from __future__ import annotations

import dataclasses
import gc
import re
import traceback
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch
from ..errors import annotate
from ..findings import listing
from ..optimizer_state import ShardedState
from ..sharded.store import NO_SHARDS, Store
from ..weights.mirror import all_mirrors
from .history import History

_OPENING = "dpfast: "
_UNITS = {"bytes": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}
_PLACES = {  # by the start of a module's name, the most telling first
    "the optimizer's step": ("torch.optim.", "dpfast.optimizer"),
    "forward": ("dpfast.call.pipeline", "dpfast.call.failures"),
    "backward": ("torch.autograd",),
}
_LOSS_COPIES = 3  # of an output: itself, what the loss makes of it, and a gradient
_WORTH = 0.1  # of what the process holds: advice that frees less is none
_SCRATCH = 1 / 3  # of the weights and gradients: workspaces and sums on their way take as much, whatever the rows
_CRAMPED = 0.75  # of the room that the wrapper's GPUs have on average


@dataclasses.dataclass
class _Card:
    """One GPU's bytes at the time of the error."""

    device: torch.device
    total: int
    wanted: int
    foreign: int  # outside torch's allocator
    weights: int = 0
    gradients: int = 0
    state: int = 0
    joined: int = 0
    activations: int = 0
    pooled: int = 0  # kept for the replays of CUDA graphs
    is_for_weights: bool = False  # whether `wanted` is for weights or their gradients
    is_spread: bool = False  # whether an optimizer's state is

    def __str__(self) -> str:
        parts = {
            "weights": self.weights,
            "gradients": self.gradients,
            "optimizer state": self.state,
            "a joined output": self.joined,
            "activations and other tensors": self.activations,
            "the pools of CUDA graphs": self.pooled,
            "another program or CUDA itself": self.foreign,
        }
        ranked = sorted(parts.items(), key=lambda part: -part[1])
        held = [f"{name} {_size(size)}" for name, size in ranked if size >= self.total / 200 or size == ranked[0][1]]
        more = f", and {_size(self.wanted)} more was needed" if self.wanted else ""
        return f"Of its {_size(self.total)}, it held {listing(held, len(held))}{more}."


def is_out_of_memory(error: BaseException) -> bool:
    """cuBLAS, cuDNN and the driver take memory outside torch's allocator, and fail with errors of their own."""
    texts = ("_ALLOC_FAILED", "ALLOCATION_FAILED", "CUDA error: out of memory")
    return isinstance(error, torch.OutOfMemoryError) or any(text in str(error) for text in texts)


def full_device(error: BaseException) -> torch.device | None:
    found = re.search(r"GPU (\d+)", str(error)) or re.search(r"on cuda:(\d+)", str(error))
    return torch.device("cuda", int(found[1])) if found else None


def diagnose(error: BaseException, wrappers: Iterable[Any]) -> None:
    """If `error` says that a GPU is out of memory, add to its message what filled that GPU, and what to do.

    `wrappers` is a list of the program's `FastDataParallel`s. An error from a wrapper's own call has this already.
    """
    histories: list[History] = [wrapper._history for wrapper in wrappers]
    devices = [device for history in histories for device in history.options.devices if device.type == "cuda"]
    told = "\n".join([str(error), *getattr(error, "__notes__", ())])
    if not (devices and is_out_of_memory(error)) or f"\n{_OPENING}" in told:
        return
    card = _measure(full_device(error) or min(devices, key=lambda device: _memory(device)[0]), str(error))
    users = [history for history in histories if card.device in history.options.devices] or histories
    modules = [str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_tb(error.__traceback__)]
    history, place = max(users, key=lambda own: own.calls), _place(modules)
    card.is_for_weights = not {"dpfast.weights.residence", "dpfast.weights.reducer"}.isdisjoint(modules)
    if place == "backward":  # a lane's gradients are on their way, and belong to no weight yet
        wanting = (own for own in _weights(_live(nn.Module)[0]) if own.requires_grad)
        trained = _bytes(wanting, history.options.home, set())
        coming = min(trained, card.activations)
        card.is_for_weights |= max(coming, card.wanted) < trained
        card.gradients, card.activations = card.gradients + coming, card.activations - coming
    if card.device == history.options.output_device and history.last and place != "the optimizer's step":
        gathered = min(history.last.gathered_bytes, card.activations)
        card.joined, card.activations = card.joined + gathered, card.activations - gathered
    annotate(error, f"{_OPENING}{card.device} ran out of memory in {place}. {card} {_suggest(card, history, place)}")


def optimizer_bytes(device: torch.device) -> int:
    """Of the state there that is not spread. It walks all objects."""
    states = (vars(optimizer).get("state", {}) for optimizer in _live(torch.optim.Optimizer)[0])
    whole = (state for state in states if not isinstance(state, ShardedState))
    return _bytes((value for state in whole for value in _state_values(state)), device, set())


def _place(modules: list[str]) -> str:
    """From the modules that the error has come through."""
    found = [place for place, starts in _PLACES.items() if any(module.startswith(starts) for module in modules)]
    if len(found) > 1 and "step" in found[0]:  # an optimizer has called a closure
        del found[0]
    return found[0] if found else "the loss, or other code outside the model"


def _measure(device: torch.device, message: str) -> _Card:
    """Torch's message has the figures of the very moment, before any frame has let go of its tensors."""
    free, total = _memory(device)
    wanted = _figure(r"Tried to allocate {}", message) or 0
    card = _Card(device, total, wanted, max(0, total - free - torch.cuda.memory_reserved(device)))
    seen: set[int] = set()
    objects = _live(nn.Module, torch.optim.Optimizer, Store)
    weights = _weights(objects[0])
    copies = (copy for mirror in all_mirrors() for bucket, _ in mirror.buckets for copy in bucket.copies.values())
    card.weights = _bytes([*weights, *(view for copy in copies for view in copy.views)], device, seen)
    card.gradients = _bytes((own.grad for own in weights if own.is_leaf), device, seen)
    states = [vars(optimizer).get("state", {}) for optimizer in objects[1]]
    card.state = _bytes((value for state in states for value in _state_values(state)), device, seen)
    card.is_spread = any(isinstance(state, ShardedState) for state in states)
    blocks = (store.memory for store in objects[2] if store is not NO_SHARDS)
    card.joined = sum({own.data_ptr(): own.nbytes() for own in blocks if own and own.device == device}.values())
    allocated = _figure(r"{} is allocated by PyTorch", message) or torch.cuda.memory_allocated(device)
    card.pooled = _figure(r"{} allocated in private pools", message) or 0
    card.activations = max(0, allocated - card.weights - card.gradients - card.state - card.joined - card.pooled)
    return card


def _suggest(card: _Card, history: History, place: str) -> str:
    options = history.options
    devices, is_step = set(options.devices), place == "the optimizer's step"
    may_spread = len(devices) > 1 and not card.is_spread
    spread = (
        "Spread the optimizer's state over the GPUs: give dpfast run --option shard_optimizer=True, "
        "or use dpfast.ShardedOptimizer."
    )
    if is_step and may_spread:
        return spread
    by_rows = 0 if is_step else card.activations + card.wanted * (not card.is_for_weights)
    by_rows += card.pooled * options.graphs
    if card.is_for_weights and by_rows < _SCRATCH * (card.weights + card.gradients):
        by_rows = 0
    rooms = [_memory(device)[0] + torch.cuda.memory_reserved(device) for device in devices]
    if by_rows and card.total - card.foreign < _CRAMPED * sum(rooms) / len(rooms):
        if options.balance == "memory":
            return "The next call gives this device fewer rows."
        balance = _pass("balance", "memory")
        return f"The other GPUs have more room, so give this one fewer rows: {balance}. Failing that, set micro_batch."
    of_loss = 0 if place == "forward" else min(by_rows, (_LOSS_COPIES - 1) * card.joined + card.wanted)
    fixes = [
        (card.state * may_spread * (1 - 1 / len(devices)), spread),
        (card.joined and card.joined + of_loss, _for_outputs(history)),
        (by_rows - (of_loss if card.joined else 0), _for_activations(history)),
    ]
    freed, fix = max(fixes, key=lambda entry: entry[0])
    if freed < _WORTH * (card.total - card.foreign):
        fix = "No option helps, since each GPU holds all weights and their gradients. Freeze layers, or use 16 bits."
    return f"{fix} The next call gives this device fewer rows." if options.balance == "memory" else fix


def _for_outputs(history: History) -> str:
    if history.options.outputs == "gathered":
        return f"Leave large outputs on their GPUs: {_pass('outputs', 'auto')}."
    joins = (finding for finding in history.findings if finding.seen.startswith("Large outputs were joined"))
    return next(joins, "Compute the loss inside forward, so that only its value leaves each GPU.")


def _for_activations(history: History) -> str:
    options = history.options
    if history.ran_once:
        reason = max(history.ran_once, key=history.ran_once.__getitem__)
        return f"Use a smaller batch. micro_batch cannot help, since forward has to run once: {reason}."
    shards = history.last.plan.shards if history.last else ()
    rows = max((shard.size for shard in shards), default=1) // 2
    if options.micro_batch == 1 or (options.micro_batch == "auto" and not rows):
        return "Running fewer rows at a time does not help. Use smaller inputs, autocast or a smaller batch."
    fix = f"Run fewer rows at a time: {_pass('micro_batch', rows if options.micro_batch == 'auto' else 'auto')}"
    if conflicts := [name for name in ("graphs", "sync_batchnorm", "whole_batch") if getattr(options, name)]:
        fix += f", in place of {listing(conflicts)}"
    normalises = any(isinstance(own, _torch.BatchNorm) and own.training for own in _live(nn.Module)[0])
    return f"{fix}.{' BatchNorm then takes its statistics from those rows.' * normalises}"


def _pass(name: str, value: str | int) -> str:
    keyword = f'{name}="{value}"' if isinstance(value, str) else f"{name}={value}"
    return f"give FastDataParallel {keyword}, or dpfast run --option {name}={value}"


def _live(*classes: type) -> list[list[Any]]:
    """`isinstance` would ask each proxy for its class, and so run its code."""
    found = [own for own in gc.get_objects() if issubclass(type(own), classes)]
    return [[own for own in found if issubclass(type(own), cls)] for cls in classes]


def _weights(modules: Iterable[nn.Module]) -> list[Tensor]:
    """With the buffers. A module may be half built, or keep its members in C++."""
    tables = (vars(module).get(name) for module in modules for name in (_torch.PARAMETERS, _torch.BUFFERS))
    return [own for table in tables if type(table) is dict for own in table.values() if isinstance(own, Tensor)]


def _state_values(state: Any) -> Iterator[Any]:
    """Reading a `ShardedState` as a mapping would join it."""
    if isinstance(state, ShardedState):
        entries = [shard.state for shards in state.shards.values() for shard in shards]
    else:
        entries = [entry for entry in state.values() if isinstance(entry, dict)] if isinstance(state, dict) else []
    return (value for entry in entries for value in entry.values())


def _bytes(values: Iterable[Any], device: torch.device, seen: set[int]) -> int:
    """Of the storages on `device` that are not yet in `seen`."""
    plain = (own for own in values if type(own) in (Tensor, nn.Parameter) and _torch.is_strided(own))
    storages = (own.untyped_storage() for own in plain if own.device == device)
    sizes = {own.data_ptr(): own.nbytes() for own in storages if own.data_ptr() not in seen}
    seen.update(sizes)
    return sum(sizes.values())


def _memory(device: torch.device) -> tuple[int, int]:
    """Free and total bytes."""
    try:
        return torch.cuda.mem_get_info(device)
    except RuntimeError:  # it is too full even for a context
        return 0, torch.cuda.get_device_properties(device).total_memory


def _figure(pattern: str, message: str) -> int | None:
    found = re.search(pattern.format(rf"([\d.]+) ({'|'.join(_UNITS)})"), message)
    return found and int(float(found[1]) * _UNITS[found[2]])


def _size(nbytes: int) -> str:
    return f"{nbytes / _UNITS['GiB']:.1f} GiB" if nbytes >= _UNITS["GiB"] else f"{nbytes / _UNITS['MiB']:.0f} MiB"
