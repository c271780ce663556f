"""What a capture takes for granted about Python's state, laid out so that checking it all is a few loops in C.

What cannot be guarded, or what a replay would skip, is a `Refusal`: the reason why a call runs eagerly.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import itertools
import operator
import os
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch, tree
from ..errors import INTERNAL
from .places import MAX_MEMBERS

_REMOVE = "Remove that cause, or drop the option."
_CONSTANTS = (torch.device, torch.layout, torch.memory_format, enum.Enum, range, type(...))
_call: Any = getattr(operator, "call", lambda getter: getter())  # Python 3.10 has none
_spec_of = operator.attrgetter("dtype", "shape", "requires_grad")


class Refusal(Exception):
    """`reason` ends the sentence "The module runs eagerly because". Each `cause` gives one warning."""

    def __init__(self, reason: str, fix: str = _REMOVE, cause: str | None = None) -> None:
        super().__init__(reason)
        self.reason, self.fix, self.cause = reason, fix, cause or reason


def writing(name: str) -> Refusal:
    fix = "Keep such state in a buffer and write it in place, or return it."
    return Refusal(f"it changes {name}, which a replay would not do again", fix, name)


def refusal_for(error: Exception) -> Refusal:
    """A new object, since the frames of one that was raised hold the failed capture's memory."""
    if isinstance(error, Refusal):
        return Refusal(error.reason, error.fix, error.cause)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not _is_internal(frame.filename)]
    place = f" at {os.path.basename(frames[-1].filename)}:{frames[-1].lineno}" if frames else ""
    text = str(error).partition("\n")[0]
    fix = "A capture cannot wait for the GPU, as .item() and nonzero() do, or copy from the CPU. Avoid those."
    if isinstance(error, torch.OutOfMemoryError):
        text, fix = "out of memory", "A capture keeps all its activations until backward ends. Use a smaller batch."
    return Refusal(f"capturing it failed{place} ({type(error).__name__}: {text})", fix, "capture")


def _is_internal(path: str) -> bool:
    return path.startswith(INTERNAL) or path.endswith("contextlib.py")


def is_constant(value: Any) -> bool:
    """Whether a value is immutable, and its `repr` says all about it. Equality would take 1, 1.0 and True for one."""
    if type(value) is tuple:
        return all(map(is_constant, value))
    return type(value) in tree.ATOMS or issubclass(type(value), _CONSTANTS)


def is_plain(tensor: Tensor) -> bool:
    return not (nn.parameter.is_lazy(tensor) or _torch.overrides_dispatch(type(tensor))) and _torch.is_strided(tensor)


@dataclasses.dataclass
class _Column:
    """Guards of one kind: what to read, the values that it gave, and a name for each value."""

    sources: list[Any] = dataclasses.field(default_factory=list)
    values: list[Any] = dataclasses.field(default_factory=list)
    names: list[str] = dataclasses.field(default_factory=list)

    def add(self, source: Any, values: Collection[Any], names: list[str]) -> None:
        self.sources.append(source)
        self.values += values
        self.names += names

    def unequal(self, now: Iterator[Any]) -> Iterator[str]:
        if (values := list(now)) != self.values:
            yield from itertools.compress(self.names, map(operator.ne, values, self.values))

    def replaced(self, now: Iterator[Any]) -> Iterator[str]:
        values = list(now)
        if any(map(operator.is_not, values, self.values)):
            for index in itertools.compress(itertools.count(), map(operator.is_not, values, self.values)):
                new, old = values[index], self.values[index]
                if not (type(new) is type(old) and is_constant(new) and is_constant(old) and repr(new) == repr(old)):
                    yield self.names[index]


class Guards:
    """Objects are compared by identity, or by value if they are constants. They are kept, so no other gets their id."""

    def __init__(self) -> None:
        self.count = 0
        self._empty, self._sizes, self._names, self._members = _Column(), _Column(), _Column(), _Column()
        self._objects: dict[Callable[..., Any], _Column] = {}
        self._values: dict[Callable[[Any], Any], _Column] = {}

    def size(self, container: Collection[Any], name: str) -> None:
        (self._sizes if len(container) else self._empty).add(container, [len(container)], [name])

    def members(self, view: Collection[Any], names: list[str]) -> None:
        """All that iterating over `view` gives. Its size needs a guard too."""
        if names:
            self.count += len(names)
            (self._names if _are_keys_of_text(view) else self._members).add(view, view, names)

    def found(self, name: str, get: Callable[..., Any], *arguments: Any) -> Any:
        """Guard and return the object that `get(*arguments)` gives."""
        value = get(*arguments)
        self.count += 1
        self._objects.setdefault(get, _Column()).add(arguments, [value], [name])
        return value

    def value(self, name: str, read: Callable[[Any], Any], subject: Any) -> None:
        """Guard `read(subject)`, by equality."""
        self._values.setdefault(read, _Column()).add(subject, [read(subject)], [name])

    def tensor(self, name: str, tensor: Tensor) -> None:
        """A graph sees a GPU tensor's values at its address. Those of a CPU tensor end up in kernel arguments."""
        if is_plain(tensor):
            self.value(name, _spec_of, tensor)
            self.value(name, Tensor.stride, tensor)
            self.value(f"{name}.data", Tensor.data_ptr, tensor)
            if tensor.is_complex():
                self.value(name, Tensor.is_conj, tensor)
            if tensor.is_cpu and tensor.numel() <= MAX_MEMBERS:
                self.value(name, Tensor.tolist, tensor)

    def settings(self, getters: Iterable[Callable[[], Any]] = ()) -> None:
        """Those of torch that choose among kernels, and those that `getters` give."""
        for name, getter in _torch.backend_flags().items():
            self.value(f"torch's setting {name}", _call, getter)
        for getter in getters:
            with contextlib.suppress(TypeError, RuntimeError):  # one that takes arguments tells of those
                if is_constant(getter()):
                    self.value(f"the result of torch's {getter.__name__}()", _call, getter)

    def change(self) -> str | None:
        """The name of something that has changed, if anything has."""
        try:
            return next(self._changes(), None)
        except (RuntimeError, ValueError, AttributeError, TypeError):  # such as a dict that another thread resizes
            return "an object that it reads"

    def _changes(self) -> Iterator[str]:
        chain = itertools.chain.from_iterable
        yield from itertools.compress(self._empty.names, self._empty.sources)
        yield from self._sizes.unequal(map(len, self._sizes.sources))
        yield from self._names.unequal(chain(self._names.sources))
        yield from self._members.replaced(chain(self._members.sources))
        for get, column in self._objects.items():
            yield from column.replaced(itertools.starmap(get, column.sources))
        for read, column in self._values.items():
            yield from column.unequal(map(read, column.sources))


def _are_keys_of_text(view: Collection[Any]) -> bool:
    """Those may be compared as whole lists, which is several times faster."""
    return isinstance(view, type({}.keys())) and set(map(type, view)) <= {str}
