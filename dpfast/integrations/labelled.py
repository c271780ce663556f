"""A model whose losses come back as one device's, and not once for each lane."""

from __future__ import annotations

import dataclasses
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


@dataclasses.dataclass
class _Filled:
    """An output, and what the model has put into the dict of features that it was given."""

    output: Any
    features: dict[Any, Any]


class LaneModel(nn.Module):
    """On replicas, each loss in its output becomes what the whole batch's loss is made of."""

    def __init__(self, model: nn.Module, label_names: Collection[str]) -> None:
        super().__init__()
        self.model, self.label_names = model, frozenset(label_names)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        lane = active_lane()
        if lane is None or once.running() is not None:
            return self._filling(*args, **kwargs)
        exact = Exact()
        kwargs |= {name: losses.Labels.of(kwargs[name], exact) for name in labels_among(kwargs, self.label_names)}
        if kwargs.get(_ITEMS) is not None:
            kwargs[_ITEMS] = losses.Items.of(torch.as_tensor(kwargs[_ITEMS], device=lane.device), exact)
        with exact.checking():
            return losses.split_losses(self._filling(*args, **kwargs), lane.size, exact)

    def _filling(self, /, *args: Any, **kwargs: Any) -> Any:
        """sentence-transformers' models add to their argument. As outputs, those entries keep the call on replicas."""
        if not args or type(given := args[0]) is not dict:
            return self.model(*args, **kwargs)
        features = dict(given)
        output = self.model(features, *args[1:], **kwargs)
        for key in given.keys() - features.keys():
            del given[key]  # for the watch to see
        added = {key: value for key, value in features.items() if key not in given or given[key] is not value}
        return _Filled(output, added) if added else output

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        return self.model.generate(*args, **kwargs)  # type: ignore[operator]


def labels_among(kwargs: Mapping[str, Any], names: Collection[str] = ()) -> list[str]:
    return [name for name, value in kwargs.items() if type(value) is Tensor and (name in names or "label" in name)]


def wrap_labelled(model: nn.Module, label_names: Collection[str], options: Mapping[str, Any]) -> FastDataParallel[Any]:
    """Call the result with `call_labelled`."""
    parts = options.get("whole_batch", ())
    if isinstance(parts, (list, tuple, str)):
        parts = [_below(model, part) for part in ([parts] if isinstance(parts, str) else parts)]
    own = {**options, "scalars": "row_mean", "whole_batch": parts, "in_dims": _both_ways(model, options.get("in_dims"))}
    return FastDataParallel(LaneModel(model, label_names), **own)


def call_labelled(wrapper: FastDataParallel[Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    output = losses.join_losses(wrapper(*args, **kwargs))
    if type(output) is _Filled:
        args[0].update(output.features)
        return output.output
    return output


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
