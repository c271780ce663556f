"""No false alarms: sound models stay on replicas, raise no warning, and pass `check`.

Each lane's rows, or the batch's, equal another of the model's sizes: channels, classes, heads, tokens or pixels.
"""

import functools

import pytest
import timm
import torch
import transformers as hf
from torch import nn
from torch.nn.utils import parametrizations, rnn
from torchvision import models
from torchvision.models import convnext, efficientnet, regnet, segmentation

import dpfast
from tests.integrations.models import VOCABULARY, bert, gpt2, llama, t5, tokens
from tests.oracle import HOME, wrap

CLASSES = {"num_classes": 2}
TEXT = {"vocab_size": VOCABULARY, "pad_token_id": 0}
SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


def images(side, name="x"):
    return lambda rows: {name: torch.randn(rows, 3, side, side)}


def text(length, *more):
    names = ("input_ids", *more)
    return lambda rows: {"attention_mask": torch.ones(rows, length), **{name: tokens(rows, length) for name in names}}


def convolutions(norm):
    layers = [norm(nn.Conv2d(3, 3, 1)) for _ in range(20)]
    return nn.Sequential(*(part for layer in layers for part in (layer, nn.Tanh())), nn.Flatten())


def small_regnet():
    return regnet.RegNet(regnet.BlockParams([1], [8], [8], [1.0], [2], 0.25), stem_width=8, **CLASSES)


class Features(nn.Conv2d):
    def forward(self, x):
        return {"out": super().forward(x)}


class Translator(nn.Transformer):
    """Batch first outside, and sequence first inside."""

    def forward(self, x):
        return super().forward(*[x.transpose(0, 1)] * 2).transpose(0, 1)


class Packed(nn.LSTM):
    def forward(self, x, lengths):
        packed = rnn.pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
        output, (hidden, _) = super().forward(packed)
        padded, _ = rnn.pad_packed_sequence(output, batch_first=True, total_length=x.shape[1])
        return {"states": padded, "loss": hidden[-1].square().mean()}


class Remembering(nn.Linear):
    """It counts its calls, and caches a table."""

    calls, table = 0, None

    def forward(self, x):
        self.calls += 1
        if self.table is None:
            self.table = torch.arange(2.0, device=x.device)
        return {"loss": (super().forward(x) * self.calls + self.table).square().mean()}


def sequences(rows):
    return {"x": torch.randn(rows, 4, 2), "lengths": 1 + torch.arange(rows) % 4}


def mixtral():
    return llama(hf.MixtralConfig, num_local_experts=2, experts_implementation="eager")


def from_timm(name, **options):
    return functools.partial(timm.create_model, name, **CLASSES, **options)


TORCHVISION = {
    "shufflenet": (lambda: models.ShuffleNetV2([1, 1, 1], [4, 8, 8, 8, 8], **CLASSES), images(64)),
    "densenet": (lambda: models.DenseNet(2, (1, 1), 4, drop_rate=0.1, **CLASSES), images(16)),
    "mobilenet": (lambda: models.MobileNetV2(2, 0.1, [[1, 8, 1, 1], [2, 8, 1, 2]]), images(8)),
    "efficientnet": (
        lambda: models.EfficientNet([efficientnet.MBConvConfig(1, 3, 1, 8, 8, 2)], 0.2, **CLASSES),
        images(8),
    ),
    "regnet": (small_regnet, images(8)),
    "convnext": (lambda: models.ConvNeXt([convnext.CNBlockConfig(8, None, 2)], 0.5, 1.0, **CLASSES), images(8)),
    "vit": (lambda: models.VisionTransformer(8, 8, 1, 2, 8, 8, 0.1, 0.1, **CLASSES), images(8)),
    "swin": (lambda: models.SwinTransformer([2, 2], 8, [2], [2], [2, 2], **CLASSES), images(8)),
    "fcn": (lambda: segmentation.FCN(Features(3, 8, 1), segmentation.fcn.FCNHead(8, 2)), images(8)),
}
TIMM = {
    "resnet": (from_timm("test_resnet"), images(33)),
    "nfnet": (from_timm("test_nfnet"), images(32)),
    "efficientnet": (from_timm("test_efficientnet_gn", drop_path_rate=0.2), images(32)),
    "convnext": (from_timm("test_convnext"), images(32)),
    "vit": (from_timm("test_vit", img_size=16, depth=1, drop_path_rate=0.2), images(16)),
    "deit": (from_timm("deit_tiny_distilled_patch16_224", img_size=16, embed_dim=6, depth=1), images(16)),
    "beit": (from_timm("beit_base_patch16_224", img_size=16, embed_dim=8, depth=1, num_heads=2), images(16)),
    "mixer": (lambda: timm.models.MlpMixer(2, 32, embed_dim=8, num_blocks=1), images(32)),
}
PIXELS = {"image_size": 8, "patch_size": 4}
TRANSFORMERS = {
    "gpt2": (lambda: gpt2(dropout=0.1), text(2)),
    "gpt2 with its loss": (gpt2, text(8, "labels")),
    "llama": (llama, text(8)),
    "mixtral": (mixtral, text(4, "labels")),
    "bert": (bert, text(2)),
    "bert with attentions": (lambda: bert(hf.BertModel, output_attentions=True, output_hidden_states=True), text(2)),
    "bert for questions": (lambda: bert(hf.BertForQuestionAnswering), text(8)),
    "t5": (t5, text(2, "decoder_input_ids")),
    "roberta": (lambda: hf.RobertaModel(hf.RobertaConfig(**SIZES, **TEXT)), text(8)),
    "albert": (lambda: hf.AlbertModel(hf.AlbertConfig(**SIZES, **TEXT, embedding_size=2)), text(2)),
    "electra": (lambda: hf.ElectraForPreTraining(hf.ElectraConfig(**SIZES, **TEXT, embedding_size=4)), text(2)),
    "deberta": (lambda: hf.DebertaV2Model(hf.DebertaV2Config(**SIZES, **TEXT, relative_attention=True)), text(2)),
    "vit": (lambda: hf.ViTForImageClassification(hf.ViTConfig(**SIZES, **PIXELS)), images(8, "pixel_values")),
    "clip": (lambda: hf.CLIPVisionModel(hf.CLIPVisionConfig(**SIZES, **PIXELS)), images(8, "pixel_values")),
}
TORCH = {
    "spectral norm": (lambda: convolutions(nn.utils.spectral_norm), images(2, "input")),
    "parametrized spectral norm": (lambda: convolutions(parametrizations.spectral_norm), images(2, "input")),
    "weight norm": (lambda: convolutions(nn.utils.weight_norm), images(2, "input")),
    "parametrized weight norm": (lambda: convolutions(parametrizations.weight_norm), images(2, "input")),
    "packed lstm": (lambda: Packed(2, 2, bidirectional=True), sequences),
    "counter and cache": (lambda: Remembering(2, 2), lambda rows: {"x": torch.randn(rows, 2)}),
    "transformer": (lambda: Translator(8, 2, 1, 1, 8), lambda rows: {"x": torch.randn(rows, 2, 8)}),
}
GROUPS = {"torchvision": TORCHVISION, "timm": TIMM, "transformers": TRANSFORMERS, "torch": TORCH}
MODELS = {f"{group} {name}": model for group, members in GROUPS.items() for name, model in members.items()}


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated", "ignore:enable_nested_tensor")
@pytest.mark.parametrize("name", MODELS)
def test_no_false_alarm(name):
    make, batch = MODELS[name]
    module = make().to(HOME).train()
    model = wrap(module)
    for rows in (8, 7, 4):  # a lane has 2, then 2 or 1, then 1
        output = model(**batch(rows))
        assert not isinstance(output, dict) or "loss" not in output or output["loss"].shape == (4,)
    # transformers adds its hooks in the first call that asks for attentions, and they must reach the user's module.
    assert sum(model.report().ran_once.values()) == ("with attentions" in name), model.report()
    normalises = any(isinstance(layer, nn.BatchNorm2d) for layer in module.modules())
    result = dpfast.check(wrap(module, sync_batchnorm=normalises), **batch(8))
    assert result.ok, result
    assert all("Dropout was turned off" in finding for finding in result.findings)
