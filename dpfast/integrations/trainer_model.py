"""The model that the Trainer calls: it runs on the lanes, and returns the whole batch's loss."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from ..report import Report
from ..wrapper import TorchDataParallel
from .labelled import call_labelled, wrap_labelled


class TrainerModel(TorchDataParallel):
    """It is an `nn.DataParallel` because that is what accelerate knows how to unwrap."""

    def __init__(self, module: nn.Module, prepared: nn.Module, label_names: Collection[str], **options: Any) -> None:
        nn.Module.__init__(self)
        self.module = module
        # No child, or each weight would be in the state dict twice.
        vars(self)["_lanes"] = wrap_labelled(prepared, label_names, options)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return call_labelled(self._lanes, args, kwargs)

    def generate_on_lanes(self, *args: Any, **kwargs: Any) -> Any:
        """Rows that end early are filled as `generate` fills them."""
        configs = (kwargs.get("generation_config"), self.module.generation_config)
        names = ("pad_token_id", "eos_token_id")
        ids = (value for name in names for value in (kwargs.get(name), *(getattr(c, name, None) for c in configs)))
        filler = next((int(torch.as_tensor(value).flatten()[0]) for value in ids if value is not None), None)
        options = {"pad_value": filler, "outputs": "gathered", "in_dims": self._lanes._options.in_dims}
        return self._lanes.method("generate", **options)(*args, **kwargs)

    def report(self) -> Report:
        """What the calls did on each lane, and what could be better."""
        return self._lanes.report()

    def __getattr__(self, name: str) -> Any:
        if name == "module" or name.startswith("__"):
            return super().__getattr__(name)
        return getattr(self._lanes if name in ("device_ids", "output_device", "dim") else self.module, name)
