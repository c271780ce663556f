"""Detectors. tests/integrations/test_examples.py trains RetinaNet and a segmentation model."""

import copy

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_map
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import MultiScaleRoIAlign

from dpfast import FastDataParallel
from examples import detection
from tests import machine

LANES = machine.lanes(3)


@pytest.mark.without_rules("tf32")
def test_mask_rcnn_trains_and_detects_in_order():
    retinanet, images, targets = detection.make_task()
    for image, target in zip(images, targets, strict=True):
        target["masks"] = (torch.rand(len(target["boxes"]), *image.shape[1:]) > 0.5).byte()
        target["labels"] = target["labels"] + 1
    pools = {f"{head}_roi_pool": MultiScaleRoIAlign(["0"], 2, 1) for head in ("box", "mask")}
    counts = {"rpn_post_nms_top_n_train": 4, "rpn_post_nms_top_n_test": 4, "box_detections_per_img": 3}
    anchors = AnchorGenerator(((16, 24),), ((1.0,),))
    bare = MaskRCNN(retinanet.backbone, 4, rpn_anchor_generator=anchors, fixed_size=(64, 64), **pools, **counts)
    model = FastDataParallel(copy.deepcopy(bare.to(LANES[0])), LANES, in_dims="items")

    losses = model(images, targets)  # boxes are sampled at random, so there is nothing to compare with
    sum(losses.values()).mean().backward()
    assert [loss.shape for loss in losses.values()] == [(len(LANES),)] * 5
    assert all(p.grad.isfinite().all() and p.grad.any() for p in model.parameters())

    with torch.no_grad():
        actual, expected = model.eval()(images), bare.eval()([image.to(LANES[0]) for image in images])
    assert [found["masks"].shape for found in actual] == [(3, 1, *image.shape[1:]) for image in images]
    assert_close(actual, expected)
    assert model.report().ran_once == {}


def test_retinanet_needs_no_option():
    bare, images, targets = detection.make_task()
    model = FastDataParallel(copy.deepcopy(bare.to(LANES[0])), LANES)
    images, targets = tree_map(lambda tensor: tensor.to(LANES[0]), (images, targets))
    actual, expected = model(images, targets), bare(images, targets)
    assert_close({name: loss.mean() for name, loss in actual.items()}, expected)
