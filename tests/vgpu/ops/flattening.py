"""With cuDNN, `flatten_parameters()` moves an RNN's weights into one new block at each call."""

import torch


def flatten(weights, *_):
    block = torch.cat([weight.reshape(-1) for weight in weights])
    for weight, part in zip(weights, block.split([weight.numel() for weight in weights]), strict=True):
        weight.set_(part.view_as(weight))
    return block


def flatten_parameters(rnn):
    weights = rnn._flat_weights
    if len(weights) == len(rnn._flat_weights_names) and all(w is not None and w.is_cuda for w in weights):
        with torch.no_grad():
            flatten(weights)
