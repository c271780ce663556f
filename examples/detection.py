"""A torchvision detector, which takes a list of images of any size and a list of targets."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torchvision.models.detection import RetinaNet
from torchvision.models.detection.anchor_utils import AnchorGenerator

import dpfast


def make_task() -> tuple[nn.Module, list[Tensor], list[dict[str, Tensor]]]:
    torch.manual_seed(0)
    backbone = nn.Sequential(nn.Conv2d(3, 16, 4, stride=4), nn.ReLU(), nn.Conv2d(16, 16, 2, stride=2))
    backbone.out_channels = 16  # type: ignore[assignment]
    anchors = AnchorGenerator(sizes=((16, 24),), aspect_ratios=((1.0,),))
    # Without fixed_size, an image is padded to the largest in its own lane, which changes its anchors.
    detector = RetinaNet(backbone, 3, anchor_generator=anchors, fixed_size=(64, 64), score_thresh=0.0)
    images = [torch.rand(3, 48 + 4 * i, 64 - 2 * i) for i in range(7)]
    corners = [torch.rand(1 + i % 3, 2) * 24 for i in range(7)]
    targets = [{"boxes": torch.cat([xy, xy + 18], 1), "labels": torch.randint(3, (len(xy),))} for xy in corners]
    return detector, images, targets


def main(device_ids: Sequence[int | str] | None = None, steps: int = 3) -> tuple[list[float], list[dict[str, Tensor]]]:
    detector, images, targets = make_task()
    # "items" cuts the lists, not the tensors in them. RetinaNet's losses are means over images.
    model = dpfast.FastDataParallel(detector, device_ids, in_dims="items", scalars="row_mean")
    model.to(model.src_device_obj)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    losses = []
    for _ in range(steps):
        parts = model(images, targets)
        loss = parts["classification"] + parts["bbox_regression"]
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    model.eval()
    with torch.no_grad():
        return losses, model(images)  # one dict for each image, in order


if __name__ == "__main__":
    history, detections = main()
    print("losses", history)
    print("best boxes", *(found["boxes"][0] for found in detections), sep="\n")
