"""What happens when a torch release has dropped or changed a private API: its feature is turned off, with one warning.

The functions of this package call their APIs directly, since many run for each op or bucket. So each API is listed
under a feature, and the code that chooses that feature asks once whether it `works`.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

from .. import forks
from ..errors import warn

__all__ = ["FEATURES", "Feature", "can_split", "splitting"]

_F = TypeVar("_F", bound=Callable[..., Any])
_ADVICE = "Upgrade dpfast, or go back to an older torch."

FEATURES: list[Feature] = []
_warning = forks.lock()


class Need(NamedTuple):
    """Private APIs that one canary covers: the test `test_canary_<name>`, which fails if their meaning changes."""

    name: str
    apis: tuple[str, ...]  # dotted names, such as "torch._C._storage_Use_Count"
    probe: Callable[[], object] | None


class Feature:
    """Something that dpfast does with private APIs. `without` is a clause that says what users get in its place."""

    def __init__(self, name: str, *apis: str, without: str, probe: Callable[[], object] | None = None) -> None:
        self.name, self.without, self.warned = name, without, False
        self.needs: list[Need] = []
        if apis:
            self.need(name, *apis, probe=probe)
        FEATURES.append(self)

    def need(self, name: str, *apis: str, probe: Callable[[], object] | None = None) -> None:
        """`probe` returns whether the APIs behave, where a change would otherwise go unseen.

        It may run on any thread and in any mode, so it must not run a backward pass or start CUDA.
        """
        if torch.backends.cuda.is_built() or not any("._cuda_" in api for api in apis):
            self.needs.append(Need(name, apis, probe))

    def uses(self, *apis: str, probe: Callable[[], object] | None = None) -> Callable[[_F], _F]:
        """`need`, under the name of the function that it decorates. That function stays as it is."""

        def decorate(function: _F) -> _F:
            self.need(function.__name__.lstrip("_"), *apis, probe=probe)
            return function

        return decorate

    @property
    def apis(self) -> list[str]:
        return [api for need in self.needs for api in need.apis]

    @forks.cached_property
    def fault(self) -> str | None:
        """What is wrong with the APIs in this release, if anything. They are looked up when this is first asked."""
        for api in self.apis:
            try:
                pkgutil.resolve_name(api)
            except (AttributeError, ImportError):
                return f"has no {api}"
        return next((f"has changed {' or '.join(apis)}" for _, apis, probe in self.needs if _fails(probe)), None)

    def works(self) -> bool:
        """Ask just before the feature is needed: the first False comes with the warning."""
        if self.fault is None:
            return True
        with _warning:
            if not self.warned:
                warn(f"{self} Results are not affected. {_ADVICE}")
                self.warned = True
        return False

    def require(self, caller: str) -> None:
        """For a function that cannot do without the feature."""
        if self.fault is not None:
            raise RuntimeError(f"{caller} cannot run, since torch {torch.__version__} {self.fault}. {_ADVICE}")

    def __str__(self) -> str:
        return f"torch {torch.__version__} {self.fault}, so {self.without}."


def _fails(probe: Callable[[], object] | None) -> bool:
    try:
        return probe is not None and not probe()
    except Exception:  # noqa: BLE001 - a changed API may raise anything
        return True


splitting = Feature("splitting", without="FastDataParallel and ShardedOptimizer work on the first device only")
can_split = splitting.works
