"""What keeps a library from silently getting a wrapper wrong. Nothing here imports a library."""

from __future__ import annotations

import functools
import inspect
import re
import sys
from collections.abc import Iterable
from typing import Any

from .imports import ImportWatch


class UnknownReleaseError(RuntimeError):
    """A library lacks a private member that dpfast would replace."""


def require_members(owner: Any, names: Iterable[str], library: str, lowest: str = "0") -> None:
    """Call this before replacing a library's private members: setting a renamed one does nothing, silently.

    `lowest` is the first release that has them all.
    """
    if missing := [name for name in names if not hasattr(owner, name)]:
        label = getattr(owner, "__name__", type(owner).__name__)
        version = getattr(sys.modules.get(library), "__version__", "(unknown version)")
        later, earlier = f"Install {library} {lowest} or later.", f"Upgrade dpfast, or install an earlier {library}."
        raise UnknownReleaseError(
            f"{label} has no {' and no '.join(missing)} in {library} {version}, so dpfast cannot work in it. "
            f"{later if is_before(library, lowest) else earlier}"
        )


def is_before(library: str, release: str) -> bool:
    """Whether the loaded library is older than `release`, which is a major and a minor number."""
    version = getattr(sys.modules.get(library), "__version__", release)
    own, other = ([int(number) for number in re.findall(r"\d+", text)[:2]] for text in (version, release))
    return own < other


def meet_libraries() -> None:
    """Called for each new wrapper."""
    if "diffusers" in sys.modules:
        _meet_diffusers()


@functools.cache
def _meet_diffusers() -> None:
    from .pipelines import save_wrapped_components

    ImportWatch("diffusers.pipelines.pipeline_utils", save_wrapped_components)


def refuse_trainer() -> None:
    """Raise if a Trainer's constructor is looking at a wrapper: it would drop every column and save the wrong keys."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__") == "transformers.trainer" and frame.f_code.co_name == "__init__":
            raise TypeError(
                "The Trainer's model is a FastDataParallel, whose inputs, losses and checkpoints it would get wrong. "
                "Give it the bare model, then call dpfast.integrations.use_in_trainer(trainer)."
            )
        frame = frame.f_back
