"""What happens when a torch release has dropped or changed a private API: a fallback, and one warning."""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.torch_version import TorchVersion

from .. import forks
from ..errors import warn

_F = TypeVar("_F", bound=Callable[..., Any])

FEATURES: list[Feature] = []
_warning = forks.lock()


class Feature:
    """Something that dpfast does with private APIs. They are looked up when it is first needed.

    Args:
        name: The canary, which tests that the APIs still mean what they did, is called `test_canary_<name>`.
        apis: Their dotted names, such as `"torch._C._storage_Use_Count"`.
        without: What users get without them, as a clause.
        probe: Returns whether they behave, where a change would otherwise go unseen. It may run on any thread and
            in any mode, so it must not run a backward pass or start CUDA.
        since: The first release that has them. On older ones the fallback is the normal way, and nothing warns.
    """

    def __init__(
        self, name: str, *apis: str, without: str, probe: Callable[[], object] | None = None, since: str = "0"
    ) -> None:
        self.name, self.apis, self.without, self._probe = name, apis, without, probe
        self.expected = TorchVersion(torch.__version__) >= since
        self.warned = False
        FEATURES.append(self)

    @forks.cached_property
    def fault(self) -> str | None:
        """What is wrong with the APIs in this release, if anything."""
        for api in self.apis:
            try:
                pkgutil.resolve_name(api)
            except (AttributeError, ImportError):
                return f"has no {api}"
        try:
            sound = self._probe is None or self._probe()
        except Exception:  # noqa: BLE001 - a changed API may raise anything
            sound = False
        return None if sound else self.changed

    @property
    def changed(self) -> str:
        return f"has changed {' or '.join(self.apis)}"

    def works(self) -> bool:
        """Ask just before the feature is needed: the first False comes with the warning."""
        if self.fault is None:
            return True
        with _warning:
            if self.expected and not self.warned:
                warn(f"{self} Results are not affected. Upgrade dpfast, or go back to an older torch.")
                self.warned = True
        return False

    def __str__(self) -> str:
        return f"torch {torch.__version__} {self.fault}, so {self.without}."


def private(*apis: str, otherwise: Callable[..., Any], **details: Any) -> Callable[[_F], _F]:
    """Make one function a `Feature`: `otherwise` runs in its place if an API is missing, or refuses its arguments."""

    def decorate(function: _F) -> _F:
        feature = Feature(function.__name__.lstrip("_"), *apis, **details)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if feature.fault is None:
                try:
                    return function(*args, **kwargs)
                except (AttributeError, TypeError):
                    result = otherwise(*args, **kwargs)  # this raises too if the fault is the caller's
                    feature.fault = feature.changed
            else:
                result = otherwise(*args, **kwargs)
            feature.works()
            return result

        return call  # type: ignore[return-value]

    return decorate


SLOWER = "each call takes a little more host time"
ONE_DEVICE = "FastDataParallel runs the module on its first device only"


def can_split() -> bool:
    """Whether the private APIs that no split can do without are all there."""
    return all(feature.works() for feature in FEATURES if feature.without is ONE_DEVICE)
