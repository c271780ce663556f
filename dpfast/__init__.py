"""A fast drop-in replacement for `torch.nn.DataParallel`."""

from .errors import DpfastWarning
from .kernels import backend
from .optimizer import ShardedOptimizer
from .plan import Lane, current_lane
from .report import Report
from .sharded import ShardedTensor, map_shards
from .transfer import gather, scatter
from .wrapper import FastDataParallel, data_parallel
