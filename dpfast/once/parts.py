"""The submodules and methods that `whole_batch` names."""

from __future__ import annotations

import contextlib
import difflib
import functools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import nn

from .. import _torch


class Method(NamedTuple):
    """A method of one of the user's modules in which BatchNorm and losses see all rows."""

    module: nn.Module
    method: str
    name: str


def find_parts(root: nn.Module, entries: Sequence[str | type[nn.Module]]) -> list[Method]:
    """Raises for an entry that names nothing."""
    parts: list[Method] = []
    for entry in entries:
        if isinstance(entry, str):
            parts += _named(root, entry)
            continue
        names = [name for name, module in root.named_modules() if isinstance(module, entry)]
        if not names:
            raise ValueError(f"whole_batch has the class {entry.__name__}, but the module holds none. Remove it.")
        parts += (part for name in names for part in _named(root, name or "forward"))
    return list({(id(part.module), part.method): part for part in parts}.values())


@contextlib.contextmanager
def marking(
    parts: Sequence[Method], around: Callable[[], contextlib.AbstractContextManager[Any]]
) -> Iterator[Sequence[Method]]:
    """Within it, each part runs inside a new `around()`."""

    def marked(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with around():
            return method(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        for module, method, _ in parts:
            state, own = vars(module), getattr(module, method)
            if method in state:
                stack.callback(state.__setitem__, method, state[method])
            else:
                stack.callback(state.pop, method, None)
            state[method] = functools.update_wrapper(functools.partial(marked, own), own, updated=())
        yield parts


def _named(root: nn.Module, name: str) -> Iterator[Method]:
    owner = found = root
    for word in name.split("."):
        owner, found = found, getattr(found, word, None)  # type: ignore[assignment]
        if not isinstance(owner, nn.Module) or not callable(found):
            raise ValueError(f"whole_batch has {name!r}, which is no submodule or method. {_guess(root, name)}")
        if isinstance(owner, _torch.ScriptModule) and isinstance(found, nn.Module):
            raise ValueError(
                f"whole_batch has {name!r}, which is inside TorchScript and cannot be reached. Name the whole scripted "
                "module, or wrap the unscripted one."
            )
    if isinstance(found, nn.Module):
        yield from _submodule(found, name)
    else:
        bound = getattr(found, "__self__", owner)  # a wrapper such as peft's hands out its model's methods
        yield Method(bound if isinstance(bound, nn.Module) and word not in vars(owner) else owner, word, name)


def _submodule(module: nn.Module, name: str) -> Iterator[Method]:
    yield Method(module, "forward", name)
    if not isinstance(module, _torch.ScriptModule):
        yield from (Method(module, method, f"{name}.{method}") for method in _methods(module))
        if isinstance(module, (nn.ModuleList, nn.ModuleDict, nn.Sequential)):  # whose members are called one by one
            for word, child in module.named_children():
                yield from _submodule(child, f"{name}.{word}")


def _methods(module: nn.Module) -> list[str]:
    """Those that its class adds to `nn.Module`'s."""
    members = {name: member for base in reversed(type(module).__mro__) for name, member in vars(base).items()}
    functions = (name for name, member in members.items() if isinstance(member, types.FunctionType))
    return [name for name in functions if not name.startswith("__") and not hasattr(nn.Module, name)]


def _guess(root: nn.Module, name: str) -> str:
    known = [own for own, _ in root.named_modules() if own] + ["forward", *_methods(root)]
    close = difflib.get_close_matches(name, known, 1) or [own for own in known if own.endswith(f".{name}")]
    return f"Did you mean {close[0]!r}?" if close else "Use the names that model.named_modules() gives."
