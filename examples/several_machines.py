"""A contrastive loss over the rows of every machine. Start one process on each, with all its GPUs:

    torchrun --nnodes 2 --nproc-per-node 1 --node-rank RANK --master-addr FIRST_MACHINE examples/several_machines.py

To try it on one machine: torchrun --standalone --nproc-per-node 2 examples/several_machines.py
"""

import os
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F

import dpfast
from dpfast.distributed import all_gather


def make_encoder() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 8))


def load_pairs(rank: int) -> Tensor:
    """Two views of each sample. The ranks have different numbers of samples."""
    generator = torch.Generator().manual_seed(rank)
    return torch.randn(5 + 3 * rank, 1, 16, generator=generator) + torch.randn(5 + 3 * rank, 2, 16, generator=generator)


def contrastive_loss(embeddings: Tensor) -> Tensor:
    first, second = F.normalize(embeddings, dim=2).unbind(1)
    return F.cross_entropy(first @ second.T / 0.2, torch.arange(len(first), device=first.device))


def main(device_ids: Sequence[int | str] | None = None, steps: int = 5) -> list[float]:
    lanes = dpfast.FastDataParallel(make_encoder(), device_ids)
    model = nn.parallel.DistributedDataParallel(lanes.to(lanes.src_device_obj))  # with no device_ids of its own
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    pairs = load_pairs(dist.get_rank())

    losses = []
    for _ in range(steps):
        loss = contrastive_loss(all_gather(model(pairs)))  # the same on every rank
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    # NCCL refuses two processes on one GPU.
    dist.init_process_group("nccl" if torch.cuda.is_available() and os.environ["LOCAL_WORLD_SIZE"] == "1" else "gloo")
    print(f"rank {dist.get_rank()}: losses {main()}")
    dist.destroy_process_group()
