"""Sharded outputs and the sharded optimizer behind the real wrapper."""

import copy

import pytest
import torch
from torch import distributed, nn
from torch.nn import functional as F

import dpfast
from dpfast.sharded import placement
from tests import vgpu
from tests.machine import lanes
from tests.sharded.making import HOME, compare, randn


def wrapped(module, count=4, **options):
    return dpfast.FastDataParallel(copy.deepcopy(module), lanes(count), **{"outputs": "sharded"} | options)


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def tiny_gpt2():
    pytest.importorskip("transformers")
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=3000, n_layer=1, n_embd=4, n_head=2, n_positions=16, use_cache=False)
    return GPT2LMHeadModel(config).double().eval().to(HOME)


def test_a_language_model_trains_as_on_one_device():
    bare = tiny_gpt2()
    model = wrapped(bare)
    optimizers = [
        torch.optim.AdamW(bare.parameters(), lr=0.01, fused=True),
        dpfast.ShardedOptimizer(model.parameters(), torch.optim.AdamW, devices=lanes(4), lr=0.01, fused=True),
    ]
    for rows in (7, 9, 2, 1, 7):
        tokens = torch.randint(3000, (rows, 6), device=HOME)
        for each, optimizer in zip((bare, model), optimizers, strict=True):
            optimizer.zero_grad()
            logits = each(input_ids=tokens).logits
            F.cross_entropy(logits[:, :-1].reshape(-1, 3000), tokens[:, 1:].reshape(-1)).backward()
            optimizer.step()
        assert rows == 1 or placement(logits) is not None
    torch.testing.assert_close(list(model.parameters()), list(bare.parameters()), rtol=0, atol=1e-8)


@pytest.mark.virtual
def test_logits_that_nobody_reads_never_move():
    model, tokens = wrapped(tiny_gpt2()), torch.randint(3000, (16, 16), device=HOME)
    model(input_ids=tokens, labels=tokens)
    with vgpu.trace() as trace:
        output = model(input_ids=tokens, labels=tokens)
        output.loss.mean().backward()
    assert trace.total("bytes") < output.logits.nbytes / 10


@pytest.mark.virtual
def test_a_discriminator_takes_a_generators_images_in_place():
    networks = [
        nn.Sequential(nn.Linear(4, 3), nn.Unflatten(1, (3, 1, 1)), nn.Upsample(64), nn.Tanh()),
        nn.Sequential(nn.LeakyReLU(inplace=True), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 1)),
    ]
    bare = [network.double().to(HOME) for network in networks]
    fast, noise = [wrapped(network) for network in bare], randn(7, 4, grad=False)
    fast[1](fast[0](noise))
    for generator, discriminator in (bare, fast):
        with vgpu.trace() as trace:
            images = generator(noise)
            F.softplus(discriminator(images * 2)).mean().backward()
    assert trace.total("bytes") < images.nbytes / 100
    torch.testing.assert_close(list(map(gradients, fast)), list(map(gradients, bare)))


def test_a_loss_may_be_given_a_wrapped_network_to_call():
    bare, x, y = nn.Linear(3, 2).double().to(HOME), randn(8, 3), randn(8, 3)

    def loss(out):
        network = wrapped(bare) if placement(out) else bare
        return F.triplet_margin_with_distance_loss(out, y, -y, distance_function=lambda a, b: network(a - b).sum(1))

    compare(loss, x)


def test_ddp_finds_its_way_through_a_sharded_output(tmp_path):
    bare, x = nn.Linear(3, 5).double(), randn(7, 3, device="cpu")
    inner = dpfast.FastDataParallel(copy.deepcopy(bare), ["cpu"] * 2, outputs="sharded")
    distributed.init_process_group(
        "gloo", store=distributed.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1
    )
    try:
        output = (model := nn.parallel.DistributedDataParallel(inner, find_unused_parameters=True))(x)
        assert placement(output).sizes == (4, 3)
        output.square().mean().backward()
        everyone = [torch.empty(7, dtype=x.dtype)]
        distributed.all_gather(everyone, output.detach()[:, 0].contiguous())
    finally:
        distributed.destroy_process_group()
    bare(x).square().mean().backward()
    torch.testing.assert_close((gradients(model), everyone[0]), (gradients(bare), bare(x)[:, 0]))


@pytest.mark.virtual
@pytest.mark.without_rules("cublas")  # as in the benchmark
def test_the_benchmarks_segmentation_row_meets_its_targets():
    from benchmarks import memory

    memory.peak_row("Segmentation", figures := [])
    assert [figure.met for figure in figures] == [True] * 3, figures
