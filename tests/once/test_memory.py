"""Right does not mean one GPU, from the first call on."""

import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests import vgpu
from tests.machine import lanes
from tests.oracle import HOME, wrap
from tests.watch.trials import build

pytestmark = [pytest.mark.virtual, pytest.mark.without_rules("cublas")]  # its workspaces would dwarf these models
ROWS, WIDTH = 512, 32
BLOCKS = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(10))
EXPERT = nn.Sequential(nn.Linear(WIDTH, 8 * WIDTH), nn.GELU(), nn.Linear(8 * WIDTH, WIDTH))


def stack(each=None, once=None):
    """A forward with a function of the module and the rows in each block, or in the third."""

    def forward(net, x):
        for at, block in enumerate(net.blocks):
            x = block(x)
            x = each(net, x) if each else once(net, x) if at == 2 else x
            x = x.sin().tanh()
        return x[..., 0]

    return forward


def minibatch_stddev(net, h):
    return h * (1 + h.view(4, -1, WIDTH).std(0).mean())


def codebook(net, h):
    chosen = F.one_hot(torch.cdist(h.detach(), net.codes).argmin(1), len(net.codes)).to(h)
    net.codes.lerp_(chosen.T @ h.detach() / (1 + chosen.sum(0))[:, None], 0.1)
    return h + (chosen @ net.codes - h).detach()


def kept(net, h):
    net.found["features"] = h
    return h


def through_numpy(net, h):
    return torch.from_numpy(h.detach().cpu().numpy()).to(h)


def experts(net, h):
    """All but three rows are picked."""
    picked = torch.ones(len(h), dtype=torch.bool, device=h.device).cumsum(0).gt(3).nonzero()[:, 0]
    return h.index_add(0, picked, net.expert(h[picked])) - h.mean(0)


FORWARDS = {
    "an expert": stack(once=experts),
    "a mean and a deviation in every block": stack(each=lambda net, h: (h - h.mean(0)) / h.std(0)),
    "minibatch stddev in every block": stack(each=minibatch_stddev),
    "a codebook": stack(once=codebook),
    "an activation that is kept": stack(once=kept),
    "a shuffle": stack(once=lambda net, h: h[torch.randperm(len(h))]),
    "a view that joins the rows": stack(once=lambda net, h: h[::2].repeat(2, 1)),
    "NumPy": stack(once=through_numpy),
    "a time-major GRU": lambda net, x: net.gru(x)[0][-1, :, 0],
}


def peak(make_model, x):
    """The most that two steps add to any GPU."""
    gc.collect()
    before = [torch.cuda.memory_allocated(device) for device in lanes(4)]
    with vgpu.trace() as trace:
        model = make_model()
        for _ in range(2):
            model(x).sum().backward()
    return max(most - then for most, then in zip(trace.peak_bytes, before, strict=False))


def model_of(forward):
    return build(forward, blocks=BLOCKS, expert=EXPERT, codes=torch.randn(4, WIDTH), found={}, gru=nn.GRU(WIDTH, WIDTH))


@pytest.fixture(scope="module")
def x():
    return torch.randn(4 * ROWS, WIDTH, dtype=torch.float64, device=HOME)


@pytest.mark.parametrize("name", FORWARDS)
def test_the_fullest_gpu_holds_little_over_half_of_what_one_device_does(name, x):
    forward, x = FORWARDS[name], x.view(8, -1, WIDTH) if "GRU" in name else x
    assert peak(lambda: wrap(model_of(forward)), x) <= 0.6 * peak(lambda: model_of(forward), x)


@pytest.mark.parametrize("forward", [stack(once=lambda net, h: h), stack(once=codebook)], ids=["replicas", "once"])
def test_a_batch_that_fits_only_when_split_fits_in_the_first_call(forward, x):
    x = x.repeat(8, 1)
    gc.collect()
    torch.cuda.empty_cache()
    vgpu.set_memory([torch.cuda.memory_reserved(device) + (64 << 20) for device in range(torch.cuda.device_count())])
    with pytest.raises(torch.OutOfMemoryError):
        model_of(forward)(x).sum().backward()
    gc.collect()
    torch.cuda.empty_cache()
    model = wrap(model_of(forward))
    model(x).sum().backward()
    assert model.module.blocks[0].weight.grad.isfinite().all()
