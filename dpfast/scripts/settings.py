"""A patch's options, checked without touching CUDA: the script may yet set CUDA_VISIBLE_DEVICES."""

from __future__ import annotations

import dataclasses
import difflib
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from .. import _torch
from ..devices import CPU
from ..options import Options

_SHARD = "shard_optimizer"  # the one option that is not the wrapper's
_NAMES = ("device_ids", _SHARD, *(field.name for field in dataclasses.fields(Options) if field.name != "devices"))


@dataclasses.dataclass(frozen=True)
class Settings:
    """`options` are for every wrapper, and those in `by_class` for the wrappers of a module class of that name."""

    options: Mapping[str, Any]
    by_class: Mapping[str, Mapping[str, Any]]
    checking: bool = False  # for the `check` command, which needs a wrapper even where there is nothing to split over

    def __post_init__(self) -> None:
        _check(self.options)
        if not isinstance(self.by_class, Mapping) or not all(
            isinstance(name, str) and isinstance(own, Mapping) for name, own in self.by_class.items()
        ):
            raise TypeError(f'by_class is {self.by_class!r}. Give options by class name, as {{"Net": {{"dim": 1}}}}.')
        for own in self.by_class.values():
            _check({**self.options, **own})

    @property
    def shards_any_optimizer(self) -> bool:
        return any(options.get(_SHARD) for options in (self.options, *self.by_class.values()))

    def shards_optimizer(self, module: nn.Module) -> bool:
        return self.by_class.get(class_name(module), {}).get(_SHARD, self.options.get(_SHARD, False))

    def of(self, module: Any) -> dict[str, Any]:
        """The keywords for its wrapper."""
        options = {**self.options, **self.by_class.get(class_name(module), {})}
        options.pop(_SHARD, None)
        parts = options.get("whole_batch")
        if isinstance(module, nn.Module) and isinstance(parts, (str, list, tuple, set)):
            options["whole_batch"] = [_part(module, part) for part in ([parts] if isinstance(parts, str) else parts)]
        return options


def class_name(module: Any) -> str:
    return type(_torch.uncompiled(module) if isinstance(module, nn.Module) else module).__name__


def _part(module: nn.Module, part: Any) -> Any:
    """A command line can only name a class. A submodule or a method of the same name comes first."""
    if not isinstance(part, str) or hasattr(module, part.partition(".")[0]):
        return part
    classes = (cls for inner in module.modules() for cls in type(inner).__mro__ if issubclass(cls, nn.Module))
    return next((cls for cls in classes if cls.__name__ == part.rpartition(".")[2]), part)


def _check(options: Mapping[str, Any]) -> None:
    for name in options:
        if name not in _NAMES:
            close = difflib.get_close_matches(name, _NAMES, 1)
            hint = f"Did you mean {close[0]}?" if close else f"The options are {', '.join(_NAMES)}."
            raise TypeError(f"There is no option {name!r}. {hint}")
    rest = dict(options)
    if not isinstance(shards := rest.pop(_SHARD, False), bool):
        raise TypeError(f"{_SHARD} must be True or False, not {shards!r}.")
    lanes, output = rest.pop("device_ids", None), rest.pop("output_device", None)
    if lanes is not None and not (isinstance(lanes, (list, tuple, range)) and lanes and all(map(_is_device, lanes))):
        raise ValueError(f'device_ids is {lanes!r}. Give a list of devices, such as [0, 1] or ["cpu", "cpu"].')
    if output is not None and not _is_device(output):
        raise ValueError(f'output_device is {output!r}. Use a GPU\'s index or "cpu".')
    Options((CPU,) * len(lanes or ()), CPU, **rest)


def _is_device(device: Any) -> bool:
    try:
        return device >= -1 if isinstance(device, int) else torch.device(device).type in ("cpu", "cuda")
    except (RuntimeError, TypeError):
        return False
