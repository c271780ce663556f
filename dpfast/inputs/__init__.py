"""From a call's arguments to each shard's arguments."""

from .arguments import Arguments, Delivery, Leaf, Signature, numbers_of, signature_of, with_rnn_axes
from .batch import find_batch, row_costs
from .changes import CHANGES, Changes
from .shards import Given, Shard, items_of, on_device, scatter_arguments, scatter_leaves, to_device

__all__ = [
    "CHANGES",
    "Arguments",
    "Changes",
    "Delivery",
    "Given",
    "Leaf",
    "Shard",
    "Signature",
    "find_batch",
    "items_of",
    "numbers_of",
    "on_device",
    "row_costs",
    "scatter_arguments",
    "scatter_leaves",
    "signature_of",
    "to_device",
    "with_rnn_axes",
]
