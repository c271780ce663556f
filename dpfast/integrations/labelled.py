"""A model whose losses come back as one device's, and not once for each lane."""

from __future__ import annotations

import operator
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .. import once
from ..inputs import signature_of
from ..plan import active_lane
from ..watch.exact import Exact
from ..wrapper import FastDataParallel
from . import losses

_ITEMS = "num_items_in_batch"


class LaneModel(nn.Module):
    """On replicas, each loss in its output becomes what the whole batch's loss is made of."""

    def __init__(self, model: nn.Module, label_names: Collection[str]) -> None:
        super().__init__()
        self.model, self.label_names = model, frozenset(label_names)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        lane = active_lane()
        if lane is None or once.running() is not None:
            return self.model(*args, **kwargs)
        exact = Exact()
        kwargs |= {name: losses.Labels.of(kwargs[name], exact) for name in labels_among(kwargs, self.label_names)}
        if kwargs.get(_ITEMS) is not None:
            kwargs[_ITEMS] = losses.Items.of(torch.as_tensor(kwargs[_ITEMS], device=lane.device), exact)
        with exact.checking():
            return losses.itemised(self.model(*args, **kwargs), lane.size, exact)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        return self.model.generate(*args, **kwargs)  # type: ignore[operator]


def labels_among(kwargs: Mapping[str, Any], names: Collection[str] = ()) -> list[str]:
    return [name for name, value in kwargs.items() if type(value) is Tensor and (name in names or "label" in name)]


def wrap_labelled(model: nn.Module, label_names: Collection[str], options: Mapping[str, Any]) -> FastDataParallel[Any]:
    """Pass the result's output to `losses.settled`."""
    parts = options.get("whole_batch", ())
    if isinstance(parts, (list, tuple, str)):
        parts = [_below(model, part) for part in ([parts] if isinstance(parts, str) else parts)]
    own = {**options, "scalars": "row_mean", "whole_batch": parts, "in_dims": _both_ways(model, options.get("in_dims"))}
    return FastDataParallel(LaneModel(model, label_names), **own)


def _below(model: nn.Module, part: Any) -> Any:
    """A name may start from the user's model, or from the `LaneModel`, as the names in reports do."""
    try:
        operator.attrgetter(part)(model)
    except (AttributeError, TypeError):
        return part
    return f"model.{part}"


def _both_ways(model: nn.Module, in_dims: Any) -> Any:
    """Each entry by name and by position, since a `LaneModel` does not show its model's signature."""
    if not isinstance(in_dims, (Mapping, tuple, list)):
        return in_dims
    rules = dict(in_dims if isinstance(in_dims, Mapping) else enumerate(in_dims))
    for position, name in enumerate(signature_of(model, "forward").positional):
        if name in rules or position in rules:
            rules[name] = rules[position] = rules.get(name, rules.get(position))
    return rules
