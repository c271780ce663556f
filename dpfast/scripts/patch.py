"""Puts dpfast under torch's names for `DataParallel`, and takes it out again."""

from __future__ import annotations

import contextlib
import copyreg
import functools
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import torch

from .. import forks
from ..integrations.trainer import TRAINERS, patched_constructor
from ..wrapper import FastDataParallel, TorchDataParallel
from . import stand_in
from .options import Settings
from .rebinding import ImportHook, is_ours, rebind, replace
from .shard_optimizer import OptimizerSharding

_PAIRS = ((TorchDataParallel, stand_in.DataParallel), (torch.nn.parallel.data_parallel, stand_in.data_parallel))
_changing = forks.lock()
_undo, _undo_sharding = contextlib.ExitStack(), contextlib.ExitStack()


class Patch:
    """A patch that is in force from its making until `undo()`, or the end of its `with` block."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        with _changing:
            stand_in.in_force.append(settings)
            try:
                if len(stand_in.in_force) == 1:
                    _install()
                _shard_optimizers()
            except BaseException:
                self.undo()
                raise

    def undo(self) -> None:
        """Wrappers and trainers that were made under the patch go on using dpfast."""
        with _changing:
            stand_in.in_force[:] = [settings for settings in stand_in.in_force if settings is not self._settings]
            _shard_optimizers()
            if not stand_in.in_force:
                _undo.close()

    def __enter__(self) -> Patch:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def patch(*, by_class: Mapping[str, Mapping[str, Any]] | None = None, **options: Any) -> Patch:
    """From now on `nn.DataParallel` and `data_parallel` are dpfast's, however they are imported.

    `options` are `FastDataParallel`'s, and hold wherever the caller gives no other value. `by_class` has further ones
    for modules of one class, as in `{"Encoder": {"dim": 1}}`. A later patch replaces the options until it is undone.

    One more option, `shard_optimizer=True`, spreads the state of the program's own torch optimizers over the devices.
    """
    return Patch(Settings(options, {} if by_class is None else by_class))


def _install() -> None:
    rebind(_PAIRS, _undo)
    # A wrapper from before the patch has a class that pickle can no longer find by its name.
    copyreg.pickle(TorchDataParallel, stand_in.reduced)
    _undo.callback(copyreg.dispatch_table.pop, TorchDataParallel, None)  # type: ignore[attr-defined]
    for subclass in TorchDataParallel.__subclasses__():  # these stay so: with no patch, the stand-in acts as torch's
        if not is_ours(subclass.__module__) and not issubclass(subclass, FastDataParallel):
            bases = subclass.__bases__
            subclass.__bases__ = tuple(stand_in.DataParallel if base is TorchDataParallel else base for base in bases)
    for module, (name, adapt) in TRAINERS.items():
        _undo.callback(ImportHook(module, functools.partial(_patch_trainer, name, adapt)).cancel)


def _shard_optimizers() -> None:
    """As the patch that counts now says."""
    _undo_sharding.close()
    if stand_in.in_force and stand_in.in_force[-1].shards_any_optimizer:
        OptimizerSharding(stand_in.in_force[-1], _undo_sharding)


def _patch_trainer(name: str, adapt: Callable[..., None], module: ModuleType) -> None:
    if (cls := getattr(module, name, None)) is not None:
        replace(cls, "__init__", patched_constructor(cls.__init__, _options_of, adapt), _undo)


def _options_of(model: Any) -> dict[str, Any]:
    settings = stand_in.in_force[-1]
    options = settings.of(model)
    if settings.checking and torch.cuda.device_count() < 2:
        options.setdefault("device_ids", None)
    return options
