"""A model trains on each backend, Triton's interpreter included, as it does on one device."""

import copy

import torch
from torch import nn
from torch.nn.utils import rnn

import dpfast
from tests import machine


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(3, 4, batch_first=True), nn.Linear(4, 2)
        self.head.bias.requires_grad_(False)  # a weight that never changes is fingerprinted

    def forward(self, sequences, offsets):
        return self.head(self.gru(sequences)[1][0]) + offsets


def test_training_equals_one_device(device):
    lanes = machine.lanes(3)
    bare = Tagger().double().to(lanes[0])
    models = bare, dpfast.FastDataParallel(copy.deepcopy(bare), lanes)
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in models]
    for _ in range(3):
        padded, offsets = (torch.randn(shape, dtype=torch.float64, device=lanes[0]) for shape in [(5, 4, 3), (2, 5)])
        sequences = rnn.pack_padded_sequence(padded, [2, 4, 1, 3, 4], batch_first=True, enforce_sorted=False)
        for model, optimizer in zip(models, optimizers, strict=True):
            optimizer.zero_grad()
            model(sequences, offsets.t()).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(models[1].module.state_dict(), bare.state_dict(), rtol=1e-10, atol=1e-10)
