import diffusers
import pytest
import torch
from torch.testing import assert_close

import dpfast
from tests import machine

LANES = machine.lanes(4)


def images(pipeline):
    return pipeline(6, torch.Generator().manual_seed(0), num_inference_steps=2, output_type="np").images


@pytest.mark.without_rules("tf32")
def test_pipeline_with_a_wrapped_unet_samples_and_saves_whole(tmp_path):
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [4]}
    unet = diffusers.UNet2DModel(4, **blocks, layers_per_block=1, norm_num_groups=2, attention_head_dim=2)
    pipeline = diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler(10)).to(LANES[0])
    wanted = images(pipeline)
    pipeline.unet = wrapper = dpfast.FastDataParallel(unet, LANES)
    assert_close(images(pipeline), wanted)
    assert wrapper.report().rows == [2, 2, 2, 0]
    assert wrapper.report().ran_once == {}

    pipeline.save_pretrained(tmp_path)
    assert pipeline.unet is wrapper
    loaded = diffusers.DiffusionPipeline.from_pretrained(tmp_path, local_files_only=True).to(LANES[0])
    assert type(loaded.unet) is diffusers.UNet2DModel
    assert_close(images(loaded), wanted)
