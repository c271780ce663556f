"""A torchvision segmentation model, with the loss outside it. The logits and their gradient stay on the lanes."""

from collections.abc import Sequence

import torch
from torch import nn
from torchvision.models.segmentation import lraspp_mobilenet_v3_large

import dpfast

CLASSES, VOID = 150, 255


def make_task() -> tuple[nn.Module, torch.Tensor, torch.Tensor]:
    torch.manual_seed(0)
    network = lraspp_mobilenet_v3_large(weights_backbone=None, num_classes=CLASSES)
    images, masks = torch.randn(7, 3, 32, 32), torch.randint(CLASSES, (7, 32, 32))
    masks[:2, :20] = VOID
    return network, images, masks


def main(device_ids: Sequence[int | str] | None = None, steps: int = 3) -> tuple[list[float], dpfast.Report]:
    network, images, masks = make_task()
    # A lane's one or two images are too few for BatchNorm, so it takes the statistics of the whole batch.
    model = dpfast.FastDataParallel(network, device_ids, sync_batchnorm=True)
    model.to(model.src_device_obj)
    criterion = nn.CrossEntropyLoss(ignore_index=VOID)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    losses = []
    for _ in range(steps):
        logits = model(images)["out"]
        loss = criterion(logits, masks.to(logits.device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, model.report()


if __name__ == "__main__":
    print(*main(), sep="\n")
