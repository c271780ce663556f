"""A Lightning strategy. Each step runs once, on the whole batch, and the networks that it calls run on the lanes."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .. import devices, once, watch
from ..errors import warn
from ..once.spread import is_spread
from ..plan import active_lane
from ..report import Report
from ..wrapper import FastDataParallel
from .guard import require_members
from .submodules import SplitSubmodules, rows_of

_REDUCTIONS: dict[Any, Callable[[Tensor], Tensor]] = {"sum": torch.sum, "max": torch.amax, "min": torch.amin}


class LightningStrategy:
    """`Trainer(strategy=LightningStrategy(**options))` uses the Trainer's `devices`, in one process.

    `options` are `FastDataParallel`'s. The data loader's batch is the whole batch. The instance is also a
    `ParallelStrategy` of `lightning.pytorch`, or of `pytorch_lightning` if the program has imported only that.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        is_old = "pytorch_lightning" in sys.modules and "lightning.pytorch" not in sys.modules
        package = "pytorch_lightning" if is_old else "lightning.pytorch"
        return super().__new__(_with_base(cls, package))  # type: ignore[arg-type]

    def __init__(self, **options: Any) -> None:
        if "output_device" in options:
            raise TypeError("LightningStrategy keeps outputs with the module, on the first device. Drop output_device.")
        general = {name: value for name, value in options.items() if name not in ("in_dims", "whole_batch")}
        FastDataParallel(nn.Identity(), **general)  # refuses a bad option now
        lanes = options.pop("device_ids", None)
        super().__init__(parallel_devices=lanes and list(devices.parse_all(lanes, "device_ids")))  # type: ignore[call-arg]
        require_members(self, ("_layer_sync",), "lightning")
        self._options = options
        self._parts: SplitSubmodules | None = None
        self._log: _LaneLog | None = None
        self._reports: dict[str, Report] = {}
        self._rows: int | None = None
        self._is_splitting = self._has_warned = False

    # One process, whatever a cluster's variables say: nothing to reduce, wait for or send.
    global_rank = local_rank = node_rank = 0
    world_size = 1
    distributed_sampler_kwargs = None

    def reduce(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        return tensor

    def all_gather(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        return tensor

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return obj

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        pass

    @property
    def root_device(self: Any) -> torch.device:
        return self.parallel_devices[0]

    def model_to_device(self: Any) -> None:
        self.model.to(self.root_device)

    def setup(self: Any, trainer: Any) -> None:
        super().setup(trainer)  # type: ignore[misc]
        synced = {} if self._layer_sync is None else {"sync_batchnorm": True}  # Trainer(sync_batchnorm=True)
        options = self._options | synced | {"device_ids": self.parallel_devices}
        self._parts = SplitSubmodules(self.lightning_module, options)
        self._log = _LaneLog(self.lightning_module)

    def teardown(self) -> None:
        self._reports, self._parts, self._log = self.report(), None, None  # the lanes' copies go with the wrappers
        super().teardown()  # type: ignore[misc]

    def report(self) -> dict[str, Report]:
        """For this or the last run, the report of each submodule that was split, and of `forward` if that was."""
        if self._parts is None:
            return self._reports
        return {name or "forward": wrapper.report() for (name, _), wrapper in self._parts.wrappers.items()}

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step("training_step", args, kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step("validation_step", args, kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step("test_step", args, kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step("predict_step", args, kwargs)

    def backward(self, *args: Any, **kwargs: Any) -> Any:
        with self._splitting():  # a checkpoint around a submodule calls it again
            return super().backward(*args, **kwargs)  # type: ignore[misc]

    def _step(self: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._rows = rows_of((args, kwargs), self._options.get("dim", 0))
        with self._splitting(), self._log:
            output = getattr(super(), name)(*args, **kwargs)
        if not (self._parts.wrappers or self._has_warned) and len(self.parallel_devices) > 1:
            self._has_warned = True
            warn(
                f"{name} ran on one device: it called neither the module nor a direct submodule with the batch's rows "
                "on axis 0. Call self(x) or self.network(x), or pass dim= or in_dims= to LightningStrategy."
            )
        return output

    @contextlib.contextmanager
    def _splitting(self) -> Iterator[None]:
        if self._is_splitting or self._parts is None:  # manual_backward, inside a step
            yield
            return
        self._is_splitting = True
        try:
            with self._parts.splitting(self._rows):
                yield
        finally:
            self._is_splitting = False


@functools.cache
def _with_base(cls: type, package: str) -> type:
    """Lightning is published twice, and each Trainer takes only its own package's strategies."""
    base = importlib.import_module(f"{package}.strategies").ParallelStrategy
    return cls if issubclass(cls, base) else type(cls.__name__, (cls, base), {"__module__": cls.__module__})


class _LaneLog:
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
