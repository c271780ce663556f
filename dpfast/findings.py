"""What a wrapper has noticed, kept once for each cause."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator

from . import forks
from .errors import warn


class Finding(str):
    """One sentence on what was seen, then one on what to do. As a string, it is both."""

    __slots__ = ("fix", "seen")
    seen: str
    fix: str

    def __new__(cls, seen: str, fix: str) -> Finding:
        finding = super().__new__(cls, f"{seen} {fix}")
        finding.seen, finding.fix = seen, fix
        return finding

    def __reduce__(self) -> tuple[type[Finding], tuple[str, str]]:
        return Finding, (self.seen, self.fix)


def listing(names: Iterable[object], limit: int = 4) -> str:
    """Names as a sentence has them: "a", "a and b", or "a, b, c and 17 more"."""
    words = [str(name) for name in names]
    if len(words) > limit:
        words[limit - 1 :] = [f"{len(words) - limit + 1} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


_announced: weakref.WeakValueDictionary[str, FindingLog] = weakref.WeakValueDictionary()
_writing = forks.lock()  # lanes and autograd's threads report too, and logs share `_announced`


class FindingLog:
    """One wrapper's findings, one for each cause. Iterating gives them in the order of their first report.

    A cause that many things may have, such as each layer's weight, is reported with their `names`. Those add up over
    the reports, and stand for `{names}` in `seen`.
    """

    def __init__(self, quiet: bool = False) -> None:
        self._by_cause: dict[str, Finding] = {}
        self._quiet = quiet
        self._names: dict[str, dict[str, None]] = {}
        self._warned: set[str] = set()

    def __iter__(self) -> Iterator[Finding]:
        with _writing:
            return iter(list(dict.fromkeys(self._by_cause.values())))

    def __contains__(self, cause: str) -> bool:
        return cause in self._by_cause

    def warnings(self) -> list[Finding]:
        """Those that were given to `warn`, also in a quiet log."""
        with _writing:
            return [finding for cause, finding in self._by_cause.items() if cause in self._warned]

    def note(self, cause: str, seen: str, fix: str, *, names: Iterable[object] = ()) -> None:
        """Keep a finding for `report()`."""
        with _writing:
            self._keep(cause, *self._merged(cause, seen, fix, names))

    def warn(self, cause: str, seen: str, fix: str, *, names: Iterable[object] = (), shared: bool = False) -> None:
        """Keep a finding, and warn if its cause or one of its names is new. No other wrapper repeats a `shared` one."""
        with _writing:
            finding, known = self._merged(cause, seen, fix, names)
            is_new = cause not in self._warned or len(known) > len(self._names[cause])
            # If warnings are errors, this raises before the cause is kept, and so raises again at the next call.
            if is_new and not self._quiet and not (shared and finding in _announced):
                warn(str(finding))
                if shared:
                    _announced[finding] = self
            self._warned.add(cause)
            self._keep(cause, finding, known)

    def forget(self, cause: str) -> None:
        """Drop a finding that no longer holds."""
        with _writing:
            self._by_cause.pop(cause, None)

    def _merged(self, cause: str, seen: str, fix: str, names: Iterable[object]) -> tuple[Finding, dict[str, None]]:
        known = self._names.get(cause, {}) | dict.fromkeys(map(str, names))
        return Finding(seen.replace("{names}", listing(known)) if known else seen, fix), known

    def _keep(self, cause: str, finding: Finding, names: dict[str, None]) -> None:
        self._by_cause[cause], self._names[cause] = finding, names
