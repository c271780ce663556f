"""`self.log` inside a LightningModule's `forward`, which runs in the lanes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .. import once, watch
from ..once.spread import is_spread
from ..plan import active_lane

_REDUCTIONS: dict[Any, Callable[[Tensor], Tensor]] = {"sum": torch.sum, "max": torch.amax, "min": torch.amin}


class LaneLog:
    """Stands in for `module.log` during each step. A forward that logs runs once, and so logs one device's values.

    Where it keeps its replicas all the same, what they log is pooled, and logged at the end of the step.
    """

    def __init__(self, module: Any) -> None:
        self._module = module
        self._entries: dict[str, list[tuple[int, Any, tuple[Any, ...], dict[str, Any]]]] = {}

    def __call__(self, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        lane = active_lane()
        if lane is None or once.running() is not None:
            self._log(name, value.full() if is_spread(value) else value, *args, **kwargs)
            return
        watch.require_whole_batch("forward calls self.log")
        if isinstance(value, nn.Module):
            raise TypeError(f"forward logs the metric {name!r}, of which each lane has a copy. Log it in the step.")
        self._entries.setdefault(name, []).append((lane.size, value, args, kwargs))

    def __enter__(self) -> None:
        self._log, self._own = self._module.log, vars(self._module).get("log")
        vars(self._module)["log"] = self

    def __exit__(self, error: object, *_: object) -> None:
        del vars(self._module)["log"]
        if self._own is not None:
            vars(self._module)["log"] = self._own
        logged, self._entries = self._entries, {}
        if error is None:
            for name, entries in logged.items():
                self._log_once(name, *zip(*entries, strict=True))

    def _log_once(self, name: str, rows: Any, values: Any, args: Any, kwargs: Any) -> None:
        numbers = torch.stack([torch.as_tensor(v).detach().to(self._module.device).float().squeeze() for v in values])
        how = kwargs[0].get("reduce_fx", "mean")
        if reduce := _REDUCTIONS.get(getattr(how, "__name__", how)):
            total = reduce(numbers)
        else:
            total = (numbers * numbers.new_tensor(rows)).sum() / sum(rows)
        sizes = [own["batch_size"] for own in kwargs if own.get("batch_size")]
        self._log(name, total, *args[0], **kwargs[0] | ({"batch_size": sum(sizes)} if sizes else {}))
