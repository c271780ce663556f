"""What keeps a library from silently getting a wrapper wrong. Nothing here imports a library or changes one.

A library learns about a model by reading its attributes, so the wrapper answers by who asks. The Trainer is refused.
A diffusers pipeline saves only the components whose class it knows, so it is told the class of the wrapped module.
"""

from __future__ import annotations

import re
import sys
import traceback
from collections.abc import Iterable
from typing import Any

from torch import nn

from .. import _torch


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


def show_origin(wrapper: nn.Module) -> None:
    """A pipeline's index names each component's library by its `__module__`, which cannot be a property."""
    if hasattr(cls := _bare_class(wrapper), "save_pretrained"):
        vars(wrapper)["__module__"] = cls.__module__


def _bare_class(wrapper: nn.Module) -> type:
    return type(_torch.uncompiled(vars(wrapper)[_torch.CHILDREN]["module"]))


def _class_for_caller(wrapper: nn.Module) -> type:
    if "opacus" in sys.modules and sys._getframe(1).f_globals.get("__name__") == "torch.nn.utils.stateless":
        _refuse_opacus()
    can_be_saved = "diffusers" in sys.modules and "__module__" in vars(wrapper)
    if can_be_saved and str(sys._getframe(1).f_globals.get("__name__")).startswith("diffusers.pipelines."):
        return _bare_class(wrapper)
    return type(wrapper)


# The wrapper's `__class__`, which `isinstance` asks too. It can be assigned to, as any object's can.
class_for_caller: Any = property(_class_for_caller, vars(object)["__class__"].__set__)


def _refuse_opacus() -> None:
    """Raise if opacus is about to get torch's own refusal, which says neither who asked nor what to do."""
    callers = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(sys._getframe()))
    if any(name.startswith("opacus.") for name in callers):
        raise RuntimeError(
            'With grad_sample_mode="ew", opacus calls its module through the stateless API of torch, which refuses any '
            'nn.DataParallel. Wrap the model that opacus returns, or pass grad_sample_mode="hooks".'
        )


def refuse_trainer() -> None:
    """Raise if a Trainer's constructor is looking at a wrapper: it would drop every column and save the wrong keys."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__") == "transformers.trainer" and frame.f_code.co_name == "__init__":
            raise TypeError(
                "The Trainer's model is a FastDataParallel, whose inputs, losses and checkpoints it would get wrong. "
                "Give it the bare model, then call dpfast.integrations.use_in_trainer(trainer)."
            )
