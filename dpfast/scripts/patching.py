"""Puts dpfast under torch's names for `DataParallel`, and takes it out again."""

from __future__ import annotations

import contextlib
import copyreg
import functools
import importlib
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch

from .. import forks
from ..integrations.imports import ImportWatch
from ..wrapper import FastDataParallel, TorchDataParallel
from . import stand_in
from .rebinding import is_ours, rebind
from .settings import Settings
from .spreading import Spreader

_PAIRS = ((TorchDataParallel, stand_in.DataParallel), (torch.nn.parallel.data_parallel, stand_in.data_parallel))
# A library's module, and the module of `integrations` whose `take_over` acts on it.
_GLUE = {"transformers.trainer": "trainer", "trl.trainer.sft_trainer": "trl", "trl.trainer.dpo_trainer": "trl"}
_changing = forks.lock()
_undo, _undo_spreading = contextlib.ExitStack(), contextlib.ExitStack()


class Patch:
    """A patch that is in force from its making until `undo()`, or the end of its `with` block."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        with _changing:
            stand_in.in_force.append(settings)
            try:
                if len(stand_in.in_force) == 1:
                    _install()
                _spread_optimizers()
            except BaseException:
                self.undo()
                raise

    def undo(self) -> None:
        """Wrappers and trainers that were made under the patch go on using dpfast."""
        with _changing:
            stand_in.in_force[:] = [settings for settings in stand_in.in_force if settings is not self._settings]
            _spread_optimizers()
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
    for name, glue in _GLUE.items():
        _undo.callback(ImportWatch(name, functools.partial(_take_over, glue)).cancel)


def _spread_optimizers() -> None:
    """As the patch that counts now says."""
    _undo_spreading.close()
    if stand_in.in_force and stand_in.in_force[-1].shards_any_optimizer:
        Spreader(stand_in.in_force[-1], _undo_spreading)


def _take_over(glue: str, library: ModuleType) -> None:
    module = importlib.import_module(f"..integrations.{glue}", __package__)
    for cls, constructor in module.take_over(library, _options_of).items():
        _undo.callback(setattr, cls, "__init__", cls.__init__)
        cls.__init__ = constructor


def _options_of(model: Any) -> dict[str, Any]:
    settings = stand_in.in_force[-1]
    options = settings.of(model)
    if settings.checking and torch.cuda.device_count() < 2:
        options.setdefault("device_ids", None)
    return options
