"""The ops that only a GPU picks give one device's results, on replicas and in a call that runs once."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from tests import vgpu
from tests.oracle import HOME, Function, grads, loss_of, pair, why_once, wrap
from tests.vgpu.ops.picked import picked

pytestmark = [pytest.mark.cuda, pytest.mark.without_rules("cudnn")]


@pytest.fixture(autouse=True)
def kernels(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)
    with picked() if vgpu.installed() else contextlib.nullcontext():
        yield


def centred(x):
    return x - x.mean(0)


both_ways = pytest.mark.parametrize("first", [torch.clone, centred], ids=["on replicas", "once"])


def assert_one_devices(module, shapes, first=centred, dtype=torch.float32, **options):
    model, bare = pair(module.to(HOME, dtype), **options)
    tolerance = 1e-4 if dtype is torch.float32 else 5e-2
    for shape in shapes:
        x, found = torch.randn(shape, device=HOME, dtype=dtype), []
        for net in (model, bare):
            net.zero_grad()
            loss_of(output := net(x)).backward()
            found.append((output, grads(net), list(net.buffers())))
        assert_close(*found, rtol=tolerance, atol=tolerance)
    assert bool(why_once(model)) == (first is centred)


@pytest.mark.virtual
def test_torch_picks_them():
    x = torch.randn(2, 2, 8, 8, device=HOME, requires_grad=True)
    rnn = nn.LSTM(8, 8, 2, bidirectional=True)
    outputs = (
        nn.BatchNorm2d(2).to(HOME)(x),
        F.scaled_dot_product_attention(*[x.half()] * 3),
        copy.deepcopy(rnn).to(HOME)(x[0])[0],
    )
    for output, name in zip(outputs, ("CudnnBatchNorm", "FlashAttention", "CudnnRnn"), strict=True):
        assert name in output.grad_fn.name()
    wanted = rnn(x[0].cpu())[0]
    assert_close(*[(own.cpu(), torch.autograd.grad(own.sin().sum(), x)) for own in (outputs[2], wanted)])


@both_ways
@pytest.mark.parametrize("training", [True, False])
def test_batch_norm(first, training):
    module = Function(lambda self, x: self.norm(first(x)), norm=nn.BatchNorm2d(2)).train(training)
    assert_one_devices(module, [(8, 2, 3, 3)] * 3, first, sync_batchnorm=training)


@both_ways
@pytest.mark.parametrize("mask", ["none, with flash attention", "causal", "learnt", "of each row"])
def test_attention_over_lengths_that_need_padding(first, mask):
    def forward(self, x):
        heads, length = self.net(first(x)).unflatten(2, (2, 8)).transpose(1, 2), x.shape[1]
        masks = {
            "causal": torch.ones(length, length, dtype=torch.bool, device=x.device).tril(),
            "learnt": self.bias[:, :length, :length],
            "of each row": x[:, None, None, :, 0],
        }
        return F.scaled_dot_product_attention(heads, heads, heads, masks.get(mask))

    module = Function(forward, net=nn.Linear(16, 16), bias=nn.Parameter(torch.randn(2, 8, 8)))
    dtype = torch.float16 if "flash" in mask else torch.float32
    assert_one_devices(module, [(4, length, 16) for length in (8, 5, 7)], first, dtype)


def test_attentions_backward_has_forwards_dropout_under_hooks_that_keep_what_is_saved():
    def forward(_, x):
        keys = centred(x.detach())
        with torch.autograd.graph.saved_tensors_hooks(lambda own: own.detach(), lambda own: own):
            return F.scaled_dot_product_attention(keys, keys, x, dropout_p=0.5)

    x = torch.randn(8, 1, 4, 8, device=HOME, requires_grad=True)
    output = wrap(Function(forward))(x)
    output.sum().backward()
    assert_close((x.grad * x).sum((1, 2, 3)), output.sum((1, 2, 3)), rtol=1e-4, atol=1e-4)  # it is linear in the values


@both_ways
@pytest.mark.parametrize("flattens", [False, True])
def test_an_rnn_of_several_layers(first, flattens):
    def forward(self, x):
        if flattens:
            self.rnn.flatten_parameters()
        return self.rnn(first(x))[0]

    assert_one_devices(Function(forward, rnn=nn.LSTM(4, 4, 2, batch_first=True)), [(8, 3, 4)] * 3, first)


def test_an_rnn_whose_output_is_read_row_by_row():
    def forward(self, x):
        return torch.stack([row[-1] for row in self.rnn(centred(x))[0]])

    assert_one_devices(Function(forward, rnn=nn.GRU(4, 4, batch_first=True)), [(8, 3, 4)] * 2)


@both_ways
def test_an_rnns_dropout_differs_from_lane_to_lane(first):
    rnn = nn.GRU(4, 16, 2, dropout=0.5, batch_first=True)
    model = wrap(Function(lambda self, x: self.rnn(first(x))[0], rnn=rnn).to(HOME))
    for _ in range(2):
        output = model(torch.ones(8, 3, 4, device=HOME))
        output.sum().backward()
        assert len(output.flatten(1).unique(dim=0)) == 8
    assert bool(why_once(model)) == (first is centred)
