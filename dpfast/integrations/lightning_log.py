"""`self.log` inside a LightningModule's `forward`, which runs in the lanes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..plan import active_lane

_REDUCTIONS: dict[Any, Callable[[Tensor], Tensor]] = {"sum": torch.sum, "max": torch.amax, "min": torch.amin}


class LaneLog:
    """Stands in for `module.log` during a step. What the lanes log is logged once at its end, for all their rows."""

    def __init__(self, module: Any) -> None:
        self._module, self._log, self._own = module, module.log, vars(module).get("log")
        self._entries: dict[str, list[tuple[int, Any, tuple[Any, ...], dict[str, Any]]]] = {}

    def __call__(self, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        lane = active_lane()
        if lane is None:
            self._log(name, value, *args, **kwargs)
        elif isinstance(value, nn.Module):
            raise TypeError(f"forward logs the metric {name!r}, of which each lane has a copy. Log it in the step.")
        else:
            self._entries.setdefault(name, []).append((lane.size, value, args, kwargs))

    def __enter__(self) -> None:
        vars(self._module)["log"] = self

    def __exit__(self, error: object, *_: object) -> None:
        del vars(self._module)["log"]
        if self._own is not None:
            vars(self._module)["log"] = self._own
        if error is None:
            for name, entries in self._entries.items():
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
