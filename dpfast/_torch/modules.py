"""What an `nn.Module` keeps in its private fields."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from .fallback import splitting

__all__ = [
    "BACKWARD_HOOKS", "BACKWARD_PRE_HOOKS", "BUFFERS", "CHILDREN", "FORWARD_HOOKS", "FORWARD_PRE_HOOKS", "IS_REPLICA",
    "MODULE_FIELDS", "MODULE_FIELD_ORDER", "PARAMETERS", "RNN_CACHES", "BatchNorm", "Dropout", "ScriptModule",
    "has_global_hooks", "plain_replica", "replicates_itself", "script_members", "script_replica", "self_made_replica",
]  # fmt: skip

PARAMETERS, BUFFERS, CHILDREN = "_parameters", "_buffers", "_modules"
FORWARD_HOOKS, FORWARD_PRE_HOOKS = "_forward_hooks", "_forward_pre_hooks"
BACKWARD_HOOKS, BACKWARD_PRE_HOOKS = "_backward_hooks", "_backward_pre_hooks"
IS_REPLICA = "_is_replica"
MODULE_FIELD_ORDER = tuple(vars(nn.Module()))
MODULE_FIELDS = frozenset(MODULE_FIELD_ORDER)
RNN_CACHES = frozenset({"_flat_weights", "_flat_weight_refs"})
Dropout: Any = nn.Dropout.__base__
BatchNorm: Any = nn.BatchNorm1d.__base__
ScriptModule: Any = getattr(torch.jit, "ScriptModule", ())  # torch is removing TorchScript, piece by piece

splitting.need(
    "module_fields",
    "torch.nn.Module._replicate_for_data_parallel",
    probe=lambda: MODULE_FIELDS.issuperset(
        (PARAMETERS, BUFFERS, CHILDREN, FORWARD_HOOKS, FORWARD_PRE_HOOKS, BACKWARD_HOOKS, BACKWARD_PRE_HOOKS)
    ),
)


@splitting.uses("torch.nn.modules.module._has_any_global_hook")
def has_global_hooks() -> bool:
    return bool(nn.modules.module._has_any_global_hook())


def replicates_itself(cls: type[nn.Module]) -> bool:
    """Whether a class customises its copies for `nn.DataParallel`, beyond what a copy of its attributes gives."""
    known = (nn.Module, nn.RNNBase, torch.fx.GraphModule)
    return all(cls._replicate_for_data_parallel is not base._replicate_for_data_parallel for base in known)


def self_made_replica(module: nn.Module) -> nn.Module:
    return module._replicate_for_data_parallel()


def plain_replica(module: nn.Module) -> nn.Module:
    return nn.Module._replicate_for_data_parallel(module)


def script_members(module: Any) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """A TorchScript module's parameters, buffers and children, which live in C++."""
    return dict(module._parameters.items()), dict(module._buffers.items()), dict(module._modules.items())


def script_replica(module: Any, members: dict[str, Any]) -> nn.Module:
    replica = module._replicate_for_data_parallel()
    for name, member in members.items():
        if isinstance(member, nn.Module):
            replica._modules[name] = member  # `setattr` would hide it from Python, and so from a copy of this copy
        else:
            setattr(replica, name, member)
    if hasattr(replica, "_flat_weights_names"):  # an RNN lists its weights a second time
        replica._flat_weights = [members[name] for name in replica._flat_weights_names]
    return replica
