import dataclasses

import pytest
import torch
from torch import nn
from torch.nn.utils import rnn

from dpfast.checking.grading import wrong_cuts
from dpfast.checking.trial import Invocation
from dpfast.options import Options
from tests.oracle import HOME, Function


@dataclasses.dataclass
class Sample:
    x: torch.Tensor


@pytest.mark.parametrize(
    ("module", "args", "words"),
    [
        (Function(lambda _, x, y: x + y), (torch.randn(40, 4), torch.randn(1, 4)), "the one row of args[1]"),
        (nn.GRU(4, 2), (torch.randn(5, 40, 4),), "the RNN has its batch on axis 1"),
        (nn.GRU(4, 2), (rnn.pack_sequence(torch.randn(8, 3, 4)),), "along time"),
        (Function(lambda _, sample: sample.x), (Sample(torch.randn(40, 4)),), "does not open a Sample"),
        (Function(lambda _, x, mask: x), (torch.randn(10, 3, 4), torch.randn(20, 3, 3)), "at other places"),
    ],
)
def test_cuts_that_only_nn_data_parallel_gets_wrong(module, args, words):
    (seen,) = wrong_cuts(module, Options((HOME,) * 4, HOME), Invocation("forward", args, {}))
    assert words in seen
