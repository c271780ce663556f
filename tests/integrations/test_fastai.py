"""fastai casts each result back to its input's class, and hands on the input's `__dict__`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests import machine

# Importing fastai patches torch for good, so it gets a process of its own. There, its `parallel_ctx` wraps the model in
# `nn.DataParallel`, and the same script without that gives one device's results.
SCRIPT = """
import contextlib, sys
import torch
from fastai.distributed import *
from fastai.vision.all import *


class Outputs(Callback):
    def after_pred(self):
        classes.add(type(self.pred).__name__)


def train(task, parallel):
    torch.manual_seed(0)
    images = torch.randn(32, 3, 32, 32)
    model = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.Tanh(), nn.Conv2d(4, 128, 1))
    if task == "regression":
        targets, loss, metrics = torch.randn(32, 128, 32, 32), MSELossFlat(), [mae, rmse]
    else:
        targets, loss = torch.randint(128, (32, 32, 32)), CrossEntropyLossFlat(axis=1)
        metrics = [partial(accuracy, axis=1), foreground_acc]
    if task == "typed segmentation":
        images, targets, loss = TensorImage(images), TensorMask(targets), FocalLossFlat(axis=1)
    items = list(zip(images, targets))
    loaders = DataLoaders.from_dsets(items[:16], items[16:], bs=8, shuffle=False, num_workers=0, device="cuda")
    learn = Learner(loaders, model.cuda(), loss_func=loss, metrics=metrics, opt_func=SGD, cbs=Outputs())
    with learn.no_bar(), learn.no_logging(), learn.parallel_ctx() if parallel else contextlib.nullcontext():
        learn.fit(2, 0.1)
    history = torch.tensor([list(map(float, row)) for row in learn.recorder.values])
    learn.model = nn.DataParallel(model) if parallel else model
    with learn.no_bar():
        predictions = learn.get_preds(with_decoded=True, with_loss=True)
    tensors = [history, *predictions, *model.parameters()]
    return [torch.Tensor.as_subclass(tensor.detach().cpu(), torch.Tensor).clone() for tensor in tensors]


torch.backends.cudnn.allow_tf32 = False
results = {}
for task in ("segmentation", "regression", "typed segmentation"):
    classes = set()
    results[task] = train(task, True), train(task, False), sorted(classes)
torch.save(results, sys.argv[1])
"""


@pytest.mark.long
@pytest.mark.cuda
def test_a_learner_trains_and_predicts_as_on_one_device(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    gpus = ["tests.vgpu", "--devices", "4", "-m"] if machine.KIND == "virtual" else []
    words = [sys.executable, "-m", *gpus, "dpfast", "run", "train.py", "results.pt"]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    result = subprocess.run(words, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-5000:]
    for task, (actual, expected, classes) in torch.load(tmp_path / "results.pt").items():
        assert "ShardedTensor" in classes
        torch.testing.assert_close(actual, expected, msg=lambda text, task=task: f"{task}: {text}")
