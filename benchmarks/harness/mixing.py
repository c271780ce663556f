"""Models that replicas would get wrong, so that their calls run once. Activations take most of their memory."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.harness.workloads import Workload

ROWS, SIDE, WIDTH, CLASSES = 32, 32, 16, 8
DECAY = 0.99


class Codebook(nn.Module):
    """Replaces each pixel by its nearest code. The codes follow the batch by a moving average, as in VQ-VAE."""

    counts: Tensor
    sums: Tensor

    def __init__(self, codes: int, width: int) -> None:
        super().__init__()
        self.register_buffer("counts", torch.ones(codes))
        self.register_buffer("sums", torch.randn(codes, width))

    def forward(self, x: Tensor) -> Tensor:
        pixels = x.permute(0, 2, 3, 1)
        with torch.no_grad():
            flat, codes = pixels.reshape(-1, x.shape[1]), self.sums / self.counts[:, None]
            nearest = (codes.square().sum(1) - 2 * flat @ codes.T).argmin(1)
            if self.training:
                chosen = F.one_hot(nearest, len(codes)).to(flat.dtype)
                self.counts.lerp_(chosen.sum(0).float(), 1 - DECAY)
                self.sums.lerp_((chosen.T @ flat).float(), 1 - DECAY)
        quantized = F.embedding(nearest, codes).view(pixels.shape).permute(0, 3, 1, 2).to(x.dtype)
        return x + (quantized - x).detach()


def with_codebook(resnet: Any, codes: int) -> nn.Module:
    """After its last block."""
    resnet.layer4.append(Codebook(codes, resnet.fc.in_features))
    return resnet


class _Centre(nn.Module):
    """Takes away the batch's mean."""

    def forward(self, x: Tensor) -> Tensor:
        return x - x.mean(0)


class _TimeMajor(nn.Module):
    """Its input has the time first, which is torch's default."""

    def __init__(self) -> None:
        super().__init__()
        self.gru, self.head = nn.GRU(4, 2 * WIDTH, 2), nn.Linear(2 * WIDTH, CLASSES)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.gru(x)[0][-1])


class _Kept:
    """A forward hook that keeps its layer's last output."""

    def __call__(self, module: nn.Module, args: Any, output: Tensor) -> None:
        self.output = output


def _convolutions() -> Workload:
    blocks = [nn.Sequential(nn.Conv2d(WIDTH if at else 3, WIDTH, 3, padding=1), nn.ReLU()) for at in range(6)]
    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(WIDTH, CLASSES))
    model = nn.Sequential(nn.Sequential(*blocks), head)
    return Workload(model, torch.randn(ROWS, 3, SIDE, SIDE), torch.randint(CLASSES, (ROWS,)))


def _blocks(workload: Workload) -> Any:
    return workload.model.get_submodule("0")


def statistics() -> Workload:
    for block in _blocks(workload := _convolutions()):
        block.insert(1, _Centre())
    return workload


def codebook() -> Workload:
    _blocks(workload := _convolutions()).insert(3, Codebook(32, WIDTH))
    return workload


def hook() -> Workload:
    _blocks(workload := _convolutions())[3].register_forward_hook(_Kept())
    return workload


def time_major() -> Workload:
    return Workload(_TimeMajor(), torch.randn(24, 8 * ROWS, 4), torch.randint(CLASSES, (8 * ROWS,)))


MIXING = {
    "a batch statistic in every block": statistics,
    "a codebook": codebook,
    "a hook that keeps an activation": hook,
    "a time-major GRU": time_major,
}
