"""Real models train to nn.DataParallel's numbers."""

import copy

import pytest
import torch
import torchvision
import transformers
from torch import nn
from torch.testing import assert_close
from torchvision.models.video import resnet as video

from dpfast import kernels
from tests import machine
from tests.oracle import EXACT, HOME, Function, grads, loss_of, stock, tensors, wrap


def resnet18(width=4):
    """torchvision's ResNet-18, layer for layer, with fewer channels."""
    net = torchvision.models.ResNet.__new__(torchvision.models.ResNet)
    nn.Module.__init__(net)
    net._norm_layer, net.inplanes, net.dilation, net.groups, net.base_width = nn.BatchNorm2d, width, 1, 1, 64
    net.conv1, net.bn1 = nn.Conv2d(3, width, 7, 2, 3, bias=False), nn.BatchNorm2d(width)
    net.relu, net.maxpool = nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
    for stage in range(4):
        layer = net._make_layer(torchvision.models.resnet.BasicBlock, width + stage, 2, 2 if stage else 1)
        setattr(net, f"layer{stage + 1}", layer)
    net.avgpool, net.fc = nn.AdaptiveAvgPool2d(1), nn.Linear(width + 3, 5)
    return net


def resnet3d():
    def forward(self, clips):
        features = self.body(clips).mean((2, 3, 4))
        return self.head(features), features

    stem = nn.Conv3d(3, 4, 3, 2, 1), nn.BatchNorm3d(4), nn.ReLU()
    blocks = [video.BasicBlock(4, 4, video.Conv3DSimple) for _ in range(2)]
    return Function(forward, body=nn.Sequential(*stem, *blocks), head=nn.Linear(4, 5))


def gpt2():
    config = transformers.GPT2Config(
        vocab_size=50, n_positions=8, n_embd=8, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0, use_cache=False,
        attn_pdrop=0, embd_pdrop=0, resid_pdrop=0,
    )  # fmt: skip
    return Function(lambda self, tokens: self.net(tokens).logits, net=transformers.GPT2LMHeadModel(config))


# The model, its input for a number of rows, its calls a step, and its batch axis.
MODELS = {
    "resnet18": (resnet18, lambda rows: torch.randn(rows, 3, 72, 72), 1, 0),
    "gpt2": (gpt2, lambda rows: torch.randint(50, (rows, 6)), 1, 0),
    "resnet3d": (resnet3d, lambda rows: torch.randn(rows, 3, 4, 6, 6), 2, 0),
    "gru": (lambda: nn.GRU(3, 4, num_layers=2), lambda rows: torch.randn(5, rows, 3), 1, 1),
}


def train_beside_stock(name, count, steps, dtype, tolerance, **options):
    make, batch, calls, dim = MODELS[name]
    module = make().to(HOME, dtype)
    models = stock(copy.deepcopy(module), count, dim), wrap(module, count, dim=dim, **options)
    optimizers = [torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9) for model in models]
    for step in range(steps):
        inputs = [batch(count * (2 + step % 2) - 1) for _ in range(calls)]
        inputs = [x.to(HOME if step % 3 else "cpu", dtype if x.is_floating_point() else None) for x in inputs]
        states = []
        for model, optimizer in zip(models, optimizers, strict=True):
            optimizer.zero_grad()
            outputs = [model(x) for x in inputs]
            (loss_of(outputs) / sum(output.numel() for output in tensors(outputs))).backward()
            optimizer.step()
            states.append((tensors(outputs), grads(model), model.state_dict()))
        assert_close(states[1], states[0], **tolerance)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("count", "peer_access", "fused", "outputs"),
    [
        (2, False, False, "gathered"),
        (3, True, False, "sharded"),
        (4, False, True, "sharded"),
        (8, True, True, "gathered"),
    ],
)
@pytest.mark.long
def test_twenty_steps_in_float64(name, count, peer_access, fused, outputs):
    with kernels.use(kernels.backend() if fused else "torch"):
        train_beside_stock(name, count, 20, torch.float64, EXACT, peer_access=peer_access, outputs=outputs)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("peer_access", [True, False])
def test_one_step_in_float32(name, peer_access, backend):
    with torch.backends.cudnn.flags(enabled=machine.KIND == "real", deterministic=True, allow_tf32=False):
        train_beside_stock(name, 4, 1, torch.float32, {}, peer_access=peer_access)
