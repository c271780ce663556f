"""The outputs of diffusers' autoencoders are joined with their types kept."""

import diffusers
import pytest
import torch
from torch.testing import assert_close

from tests.oracle import EXACT, HOME, assert_same_step, grads, pair, randn


def vae():
    module = diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=2, latent_channels=2)
    return module.to(HOME).double()


@pytest.mark.parametrize("outputs", ["gathered", "sharded"])
def test_the_latent_distribution_covers_the_whole_batch(outputs):
    (model, bare), x = pair(vae(), outputs=outputs), randn(7, 3, 4, 4)
    results = []
    for net, encode in ((model, model.method("encode")), (bare, bare.encode)):
        output = encode(x)
        latents = output.latent_dist
        sample = latents.sample(torch.Generator().manual_seed(0))
        (sample.square().sum() + latents.kl().sum()).backward()
        results.append(((type(output), type(latents), latents.deterministic), (sample, latents.mode(), grads(net))))
    assert results[0][0] == results[1][0]
    assert_close(results[0][1], results[1][1], **EXACT)


def test_decoding():
    model, bare = pair(vae())
    assert type(assert_same_step(model, bare, randn(7, 3, 4, 4))).__name__ == "DecoderOutput"
    latents = randn(5, 2, 4, 4)
    assert_close(model.method("decode")(latents, return_dict=False), bare.decode(latents, return_dict=False), **EXACT)
    assert model.report().ran_once == {}
