import copy
import json
import pickle

import diffusers
import pytest
import torch
import transformers
from torch.testing import assert_close

import dpfast
from tests import machine

LANES = machine.lanes(4)


def small_pipeline():
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [4]}
    unet = diffusers.UNet2DModel(4, **blocks, layers_per_block=1, norm_num_groups=2, attention_head_dim=2)
    return diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler(10)).to(LANES[0])


def images(pipeline):
    return pipeline(6, torch.Generator().manual_seed(0), num_inference_steps=2, output_type="np").images


def wrap(module):
    return dpfast.FastDataParallel(module, LANES)


def patched(module):
    with dpfast.patch():
        return torch.nn.DataParallel(module, LANES)


@pytest.mark.without_rules("tf32")
def test_pipeline_with_a_wrapped_unet_samples_and_saves_whole(tmp_path):
    pipeline = small_pipeline()
    wanted = images(pipeline)
    pipeline.unet = wrapper = wrap(pipeline.unet)
    assert_close(images(pipeline), wanted)
    assert wrapper.report().rows == [2, 2, 2, 0]
    assert wrapper.report().ran_once == {}

    pipeline.save_pretrained(tmp_path)
    assert pipeline.unet is wrapper
    loaded = diffusers.DiffusionPipeline.from_pretrained(tmp_path, local_files_only=True).to(LANES[0])
    assert type(loaded.unet) is diffusers.UNet2DModel
    assert_close(images(loaded), wanted)


def loaded_under_a_patch(module):
    stored = pickle.dumps(torch.nn.DataParallel(module))
    with dpfast.patch():
        return pickle.loads(stored)


WAYS = {
    "patched": patched,
    "torch's, loaded under a patch": loaded_under_a_patch,
    "compiled inside": lambda module: wrap(torch.compile(module)),
    "compiled outside": lambda module: torch.compile(wrap(module)),
    "pickled": lambda module: pickle.loads(pickle.dumps(wrap(module))),
    "copied": lambda module: copy.deepcopy(wrap(module)),
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_components_of_both_libraries_are_saved_as_the_bare_ones_are(tmp_path, way):
    class Pipeline(diffusers.DiffusionPipeline):
        def __init__(self, unet, text_encoder):
            self.register_modules(unet=unet, text_encoder=text_encoder)

    def files(folder):
        return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    config = transformers.BertConfig(vocab_size=8, hidden_size=4, num_hidden_layers=1, num_attention_heads=1)
    parts = small_pipeline().unet, transformers.BertModel(config)
    Pipeline(*parts).save_pretrained(tmp_path / "bare")
    Pipeline(*map(way, parts)).save_pretrained(tmp_path / "wrapped")
    assert files(tmp_path / "wrapped") == files(tmp_path / "bare")
    assert json.loads((tmp_path / "wrapped/model_index.json").read_text())["unet"] == ["diffusers", "UNet2DModel"]


def test_only_a_pipeline_is_told_the_modules_class():
    class Special(dpfast.FastDataParallel):
        pass

    wrapper = wrap(small_pipeline().unet)
    assert wrapper.__class__ is dpfast.FastDataParallel
    assert not isinstance(wrapper, diffusers.ModelMixin)
    wrapper.__class__ = Special
    assert type(wrapper) is Special
