"""The class and the function that take torch's names under a patch."""

from __future__ import annotations

import abc
import copyreg
import functools
import inspect
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from .. import _torch
from ..devices import DeviceLike
from ..integrations import guard
from ..options import Options
from ..wrapper import FastDataParallel, TorchDataParallel, call_on
from .options import Settings, class_name
from .program import UsageError

T = TypeVar("T", bound=nn.Module)

in_force: list[Settings] = []  # one for each patch that is not undone; the last counts
on_made: list[Callable[..., None]] = []  # told of each wrapper that is made
on_own_code: list[Callable[..., None]] = []  # told of each call that a subclass splits by code of its own
on_output: list[Callable[[Any, Any], Any]] = []  # given each wrapper and its output, which they may replace
_thread = threading.local()  # its `has_told` says whether observers know of the call that is under way


class DataParallel(FastDataParallel[T], metaclass=abc.ABCMeta):
    """`FastDataParallel` with the patch's options, where the caller gives none.

    An instance with no options is torch's own: one from a pickle, or of a subclass and made with no patch in force. It
    gets its options when it is first called under a patch.
    """

    __module__ = TorchDataParallel.__module__  # so a whole-model pickle also opens where dpfast is not installed

    def __init__(
        self,
        module: T,
        device_ids: Sequence[DeviceLike] | None = None,
        output_device: DeviceLike | None = None,
        dim: int | None = None,
        **options: Any,
    ) -> None:
        if in_force:
            try:
                super().__init__(module, **_keywords(module, device_ids, output_device, dim) | options)
            except ValueError as error:
                if str(error).partition(" ")[0] in in_force[-1].of(module):  # each error begins with its option
                    raise UsageError(f"For {class_name(module)}, the option {error}") from None
                raise
            for observe in on_made:
                observe(self)
        else:
            TorchDataParallel.__init__(self, module, device_ids, output_device, dim or 0, **options)  # type: ignore[arg-type]

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if on_own_code and inspect.isfunction(vars(cls).get("forward")):
            cls.forward = _observed(cls.forward)  # type: ignore[method-assign]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._is_torchs():
            if not in_force:
                return TorchDataParallel.forward(self, *args, **kwargs)
            self._adopt()
        if on_own_code:
            self._announce(args, kwargs)
        output = super().forward(*args, **kwargs)
        return _hand_over(self, output) if on_output else output

    @_torch.never_compiled
    def _announce(self, args: Any, kwargs: Any) -> None:
        if self._replaced_steps():
            _tell(self, TorchDataParallel.forward, args, kwargs)
        _thread.has_told = True

    def _current_options(self) -> Options:
        if self._is_torchs():
            self._adopt()
        return super()._current_options()

    def _is_torchs(self) -> bool:
        return "_options" not in vars(self)

    def _adopt(self) -> None:
        state = vars(self)
        keywords = _keywords(self.module, self.device_ids or None, state.get("output_device"), state.get("dim") or None)
        own = vars(FastDataParallel(self.module, **keywords))
        state.update({name: value for name, value in own.items() if name not in _torch.MODULE_FIELDS})

    def __getstate__(self) -> dict[str, Any]:
        return nn.Module.__getstate__(self) if self._is_torchs() else super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_options" in state:
            super().__setstate__(state)
        else:
            nn.Module.__setstate__(self, state)
            guard.show_origin(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle finds a class by its name, and after the patch this one's is torch's again."""
        if type(self) is DataParallel and not in_force:
            return reduced(self, TorchDataParallel if self._is_torchs() else FastDataParallel)
        return super().__reduce_ex__(protocol)

    @classmethod
    def __subclasshook__(cls, other: type) -> Any:
        """Whatever was an `nn.DataParallel` before the patch still is one."""
        return TorchDataParallel in other.__mro__ if cls is DataParallel else NotImplemented


def _observed(forward: Callable[..., Any]) -> Any:
    """Only when a subclass's forward has returned is it known that it left nothing to its base class."""

    @functools.wraps(forward)
    def observed(self: DataParallel[Any], *args: Any, **kwargs: Any) -> Any:
        _thread.has_told = False
        output = forward(self, *args, **kwargs)
        if not _thread.has_told and not self._is_torchs():
            _tell(self, forward, args, kwargs)
            output = _hand_over(self, output)
        _thread.has_told = True
        return output

    return _torch.never_compiled(observed)


def _tell(model: DataParallel[Any], code: Callable[..., Any], args: Any, kwargs: Any) -> None:
    for observe in on_own_code:
        observe(model, "forward", {}, args, kwargs, own_code=code)


@_torch.never_compiled
def _hand_over(model: DataParallel[Any], output: Any) -> Any:
    for replace in on_output:
        output = replace(model, output)
    return output


def reduced(wrapper: nn.Module, cls: type = DataParallel) -> tuple[Any, ...]:
    """What pickle and copy need to make `wrapper` again, as a `cls`."""
    return copyreg._reconstructor, (cls, object, None), wrapper.__getstate__()  # type: ignore[attr-defined]


def data_parallel(
    module: nn.Module,
    inputs: Any,
    device_ids: Sequence[DeviceLike] | None = None,
    output_device: DeviceLike | None = None,
    dim: int | None = None,
    module_kwargs: Mapping[str, Any] | None = None,
) -> Any:
    """`torch.nn.parallel.data_parallel`, with the patch's options."""
    return call_on(DataParallel(module, device_ids, output_device, dim), inputs, module_kwargs)


def _keywords(module: nn.Module, device_ids: Any, output_device: Any, dim: int | None) -> dict[str, Any]:
    settings = in_force[-1] if in_force else Settings({}, {})
    count = torch.cuda.device_count()
    if device_ids is not None and not count:
        device_ids = list(device_ids) or None  # range(device_count()), which torch ignores with no GPU
    elif device_ids is not None and settings.checking:  # a script for eight GPUs is checked on those that there are
        device_ids = [lane for lane in device_ids if not isinstance(lane, int) or lane < count] or None
        output_device = None if isinstance(output_device, int) and output_device >= count else output_device
    given = {"device_ids": device_ids, "output_device": output_device, "dim": dim}
    return settings.of(module) | {name: value for name, value in given.items() if value is not None}
