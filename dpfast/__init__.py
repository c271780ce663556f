"""A fast drop-in replacement for `torch.nn.DataParallel`."""

from . import distributed, integrations
from .call.diagnosis import diagnose
from .checking import Check, check
from .datatypes import register_type
from .errors import DpfastWarning
from .findings import Finding
from .kernels import backend
from .links.transfer import gather, scatter
from .optimizer import ShardedOptimizer
from .plan import Lane, current_lane
from .report import Report
from .scripts.patch import patch
from .sharded import ShardedTensor, map_shards
from .wrapper import FastDataParallel, data_parallel

__version__ = "0.2.0"

__all__ = [
    "Check",
    "DpfastWarning",
    "FastDataParallel",
    "Finding",
    "Lane",
    "Report",
    "ShardedOptimizer",
    "ShardedTensor",
    "backend",
    "check",
    "current_lane",
    "data_parallel",
    "diagnose",
    "distributed",
    "gather",
    "integrations",
    "map_shards",
    "patch",
    "register_type",
    "scatter",
]
