"""The model that the Trainer calls: it runs on the lanes, and returns the whole batch's loss."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .. import tree
from ..errors import warn
from ..lanes.randomness import RandomState
from ..plan import active_lane
from ..report import Report
from ..wrapper import TorchDataParallel
from . import losses
from .labelled import call_labelled, wrap_labelled
from .submodules import SplitSubmodules, rows_of

_SAME, _SAME_IN_HALF_PRECISION = 1e-4, 2e-2  # of the loss
_FORWARD_ONLY = ("in_dims", "out_dims", "cost")


class TrainerModel(TorchDataParallel):
    """It is an `nn.DataParallel` because that is what accelerate knows how to unwrap.

    A loss that couples rows, as CLIP's does, cannot be made from the lanes' losses. So the first loss that does not
    come from the labels alone is tried on a few rows, and if need be only the submodules are split from then on.
    """

    def __init__(self, module: nn.Module, prepared: nn.Module, label_names: Collection[str], **options: Any) -> None:
        nn.Module.__init__(self)
        self.module = module
        inner = {name: value for name, value in options.items() if name not in _FORWARD_ONLY}
        vars(self).update(  # no children, or each weight would be in the state dict twice
            _lanes=wrap_labelled(prepared, label_names, options), _parts=SplitSubmodules(module, inner)
        )
        self._is_tried = self._in_parts = False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._in_parts:
            return self._by_parts(*args, **kwargs)
        if self._is_tried or (rows_of((args, kwargs), self.dim) or 0) < 2:
            return self._by_lanes(*args, **kwargs)
        with losses.doubts() as doubts:
            try:
                output = call_labelled(self._lanes, args, kwargs)
            except (RuntimeError, ValueError) as error:  # such as scores of each row against its shard's rows
                if isinstance(error, torch.OutOfMemoryError) or not self._try_parts(args, kwargs, self._by_lanes):
                    raise
                return self._by_parts(*args, **kwargs)
        if doubts or not losses.is_from_labels(output):
            if self._try_parts(args, kwargs, None if doubts else self._by_lanes):
                del output
                return self._by_parts(*args, **kwargs)
            for doubt in dict.fromkeys(doubts):
                warn(doubt)
        self._is_tried = losses.loss_of(output := losses.settled(output)) is not None
        return output

    def generate_on_lanes(self, *args: Any, **kwargs: Any) -> Any:
        """Rows that end early are filled as `generate` fills them."""
        configs = (kwargs.get("generation_config"), self.module.generation_config)
        names = ("pad_token_id", "eos_token_id")
        ids = (value for name in names for value in (kwargs.get(name), *(getattr(c, name, None) for c in configs)))
        filler = next((int(torch.as_tensor(value).flatten()[0]) for value in ids if value is not None), None)
        options = {"pad_value": filler, "outputs": "gathered", "in_dims": self._lanes._options.in_dims}
        return self._lanes.method("generate", **options)(*args, **kwargs)

    def report(self) -> Report:
        """What the calls did on each lane, and what could be better. With split submodules, that of the largest."""
        wrappers = self._parts.wrappers.values() if self._in_parts else [self._lanes]
        return max(wrappers, key=lambda wrapper: sum(weight.numel() for weight in wrapper.parameters())).report()

    def __getattr__(self, name: str) -> Any:
        if name == "module" or name.startswith("__"):
            return super().__getattr__(name)
        return getattr(self._lanes if name in ("device_ids", "output_device", "dim") else self.module, name)

    def _by_lanes(self, *args: Any, **kwargs: Any) -> Any:
        return losses.settled(call_labelled(self._lanes, args, kwargs))

    def _by_parts(self, *args: Any, **kwargs: Any) -> Any:
        with self._parts.splitting(rows_of((args, kwargs), self.dim)):
            return self.module(*args, **kwargs)

    def _try_parts(self, args: tuple[Any, ...], kwargs: Mapping[str, Any], usual: Callable[..., Any] | None) -> bool:
        """Turn to split submodules if they give one device's loss and `usual` does not. Warn if neither does."""
        lanes = len(self.device_ids)
        if lanes < 2 or active_lane() is not None:
            return False
        rows, home = rows_of((args, kwargs), self.dim), self._lanes.src_device_obj
        few = tree.map_leaves((args, kwargs), lambda leaf: _first_rows(leaf, self.dim, rows, 2 * lanes - 1, home))
        with _undisturbed(self.module, self._lanes._options.devices):
            wanted = _loss(self.module, *few)
            if wanted is None:
                return False
            gaps = [_gap(_loss(usual, *few), wanted) if usual else float("inf")]
            if gaps[0] > _SAME:
                gaps.append(_gap(_loss(self._by_parts, *few), wanted))
        # Rounding alone moves a loss in half precision, so there the parts must be clearly nearer.
        self._in_parts = len(gaps) > 1 and bool(self._parts.wrappers) and gaps[1] <= _SAME_IN_HALF_PRECISION
        self._in_parts &= gaps[-1] <= _SAME or gaps[0] > _SAME_IN_HALF_PRECISION
        if not self._in_parts:
            self._parts.wrappers.clear()
            if _SAME_IN_HALF_PRECISION < gaps[0] < float("inf"):
                warn(
                    f"The model's loss couples the rows of a batch: on a few of them it is {gaps[0]:.0%} off one "
                    "device's. Compute it from the model's outputs in compute_loss_func, which sees the whole batch."
                )
        return self._in_parts


@contextlib.contextmanager
def _undisturbed(model: nn.Module, devices: Collection[torch.device]) -> Iterator[None]:
    """No dropout, no running statistics, and no trace in the generators."""
    modes, state = {module: module.training for module in model.modules()}, RandomState(devices)
    try:
        model.eval()
        with torch.no_grad(), losses.doubts():
            yield
    finally:
        state.restore()
        for module, training in modes.items():
            module.training = training


def _first_rows(leaf: Any, dim: int, rows: int | None, count: int, device: torch.device) -> Any:
    if not isinstance(leaf, Tensor):
        return leaf
    axis = dim if leaf.ndim > 1 else 0
    is_batch = leaf.ndim > 0 and leaf.shape[axis] == rows
    return (leaf.narrow(axis, 0, min(count, rows or 0)) if is_batch else leaf).to(device)


def _loss(model: Callable[..., Any], args: Any, kwargs: Any) -> float | None:
    try:
        loss = losses.loss_of(model(*args, **kwargs))
    except (RuntimeError, ValueError, IndexError):  # the real call reports it, if it is no fault of these few rows
        return None
    return None if loss is None else float(loss)


def _gap(loss: float | None, wanted: float) -> float:
    return float("inf") if loss is None else abs(loss - wanted) / max(abs(wanted), 1e-30)
