"""The models and their batches: full size for real GPUs, and narrow, with the same layers, for other machines.

Weights are random, so that nothing is downloaded. Dropout is off or `FAINT`, so every peer must give the same result.
"""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# A rate that drops nothing, but still takes the paths of dropout: its kernels, its seeds and cuDNN's own random state.
FAINT = 1e-9


@dataclasses.dataclass(frozen=True)
class Workload:
    """A model and its batch, with the loss outside the model. Everything is on the CPU."""

    model: nn.Module
    x: Tensor
    y: Tensor
    scores: Callable[[Any], Tensor] = lambda output: output  # from the model's output, with the classes on axis 1
    criterion: Callable[[Tensor, Tensor], Tensor] = F.cross_entropy
    optimizer: Any = torch.optim.SGD
    learning_rate: float = 1e-3
    calls: int = 1  # of the model, before each backward


def resnet50(full: bool) -> Workload:
    from torchvision.models import resnet

    class Narrow(resnet.ResNet):
        """The same layers, a sixty-fourth as wide."""

        def __init__(self) -> None:
            super().__init__(resnet.Bottleneck, [3, 4, 6, 3], num_classes=1)
            self.conv1, self.bn1, self.fc = nn.Conv2d(3, 4, 7, 2, 3, bias=False), nn.BatchNorm2d(4), nn.Linear(32, 10)

        def _make_layer(self, block: Any, planes: int, *args: Any, **kwargs: Any) -> nn.Module:
            if planes == 64:
                self.inplanes = 4
            return super()._make_layer(block, planes // 64, *args, **kwargs)

    model = _damped(resnet.resnet50() if full else Narrow())
    rows, side = (64, 224) if full else (32, 16)
    return Workload(model, torch.randn(rows, 3, side, side), torch.randint(10, (rows,)))


def resnet18(rows: int, side: int) -> Workload:
    from torchvision import models

    return Workload(models.resnet18(), torch.randn(rows, 3, side, side), torch.randint(1000, (rows,)))


def segmentation(full: bool) -> Workload:
    """FCN on ResNet-50, or torchvision's LR-ASPP on a narrow MobileNetV3."""
    from torchvision import models

    if full:
        rows, side, classes = 16, 192, 150
        model = _damped(models.segmentation.fcn_resnet50(weights_backbone=None, num_classes=classes))
    else:
        rows, side, classes = 16, 32, 21
        features = models.mobilenet_v3_small(width_mult=0.25).features
        backbone = models._utils.IntermediateLayerGetter(features, {"2": "low", "8": "high"})
        model = models.segmentation.LRASPP(backbone, features[2].out_channels, features[8].out_channels, classes, 8)
    x, y = torch.randn(rows, 3, side, side), torch.randint(classes, (rows, side, side))
    return Workload(_without_dropout(model), x, y, operator.itemgetter("out"))


def language_model(rows: int, tokens: int, layers: int, width: int, vocabulary: int, dropout: float = 0.0) -> Workload:
    """GPT-2, with its logits scored outside the model."""
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_layer": layers, "n_embd": width, "n_head": max(width // 64, 2), "vocab_size": vocabulary}
    rest = {"n_positions": tokens, "use_cache": False, "bos_token_id": 0, "eos_token_id": 0}
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    model = GPT2LMHeadModel(GPT2Config.from_dict(sizes | rest | rates))
    text = torch.randint(vocabulary, (rows, tokens + 1))
    return Workload(model, text[:, :-1].clone(), text[:, 1:].flatten(), lambda output: output.logits.flatten(0, 1))


def gpt2(full: bool) -> Workload:
    return language_model(16, 256, 12, 768, 50257, FAINT) if full else language_model(16, 8, 12, 8, 64, FAINT)


def with_lora(workload: Workload, rank: int) -> Workload:
    from peft import LoraConfig, get_peft_model

    # Both factors are random, as they are after some training. At peft's default, half of the gradients are zero.
    config = LoraConfig(r=rank, target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False)
    model: Any = workload.model
    return dataclasses.replace(workload, model=get_peft_model(model, config))


def lora(full: bool) -> Workload:
    return with_lora(gpt2(full), rank=8 if full else 2)


def bert(full: bool) -> Workload:
    from transformers import BertConfig, BertForSequenceClassification

    narrow = {"vocab_size": 64, "hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 16}
    # At the default scale of its weights, a narrow BERT gives every row nearly the same scores.
    sizes = {} if full else narrow | {"max_position_embeddings": 8, "initializer_range": 0.2}
    rates = dict.fromkeys(("hidden_dropout_prob", "attention_probs_dropout_prob"), FAINT)
    model = BertForSequenceClassification(BertConfig.from_dict(sizes | rates))
    rows, tokens = (32, 128) if full else (16, 8)
    return Workload(
        model, torch.randint(1, 64, (rows, tokens)), torch.randint(2, (rows,)), operator.attrgetter("logits")
    )


class _Recurrent(nn.Module):
    """Classifies a sequence by its last state."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gru, self.head = nn.GRU(width, width, 2, batch_first=True, dropout=FAINT), nn.Linear(width, 8)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.gru(x)[0][:, -1])


def gru(full: bool) -> Workload:
    rows, steps, width = (256, 128, 1024) if full else (16, 8, 8)
    return Workload(_Recurrent(width), torch.randn(rows, steps, width), torch.randint(8, (rows,)))


def deep_stack(full: bool, blocks: int = 100) -> Workload:
    """Layers so small that the host's time is all there is, on any machine."""
    rows, width = (256, 64) if full else (16, 8)

    def block() -> nn.Module:
        # Near the identity. From the default start, the stack forgets its input, and wrong rows would pass any check.
        linear, norm = nn.Linear(width, width), nn.LayerNorm(width)
        with torch.no_grad():
            linear.weight.mul_(0.05).add_(torch.eye(width))
            linear.bias.mul_(0.05)
            norm.bias.fill_(2.0)
        return nn.Sequential(linear, norm, nn.ReLU())

    model = nn.Sequential(*(block() for _ in range(blocks)))
    return Workload(model, torch.randn(rows, width), torch.randint(width, (rows,)))


def encoder() -> Workload:
    """A narrow transformer that needs no library but torch. With one head, inference takes no fused path."""
    layers = [nn.TransformerEncoderLayer(8, 1, 16, dropout=0.0, batch_first=True) for _ in range(12)]
    return Workload(nn.Sequential(*layers, nn.Flatten()), torch.randn(16, 4, 8), torch.randint(32, (16,)))


def linear_layers(layers: int = 16, width: int = 1024) -> Workload:
    """Weights are nearly all of its memory: 64 MiB by default."""
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))
    return Workload(model, torch.randn(16, width), torch.randint(width, (16,)))


def segmenter(classes: int) -> nn.Module:
    hidden = nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 16, 3, padding=1), nn.ReLU()
    return nn.Sequential(*hidden, nn.Conv2d(16, classes, 1))


DEEP_STACK = "deep-stack"
WORKLOADS: dict[str, Callable[[bool], Workload]] = {
    DEEP_STACK: deep_stack,
    "resnet50": resnet50,
    "bert": bert,
    "gpt2": gpt2,
    "segmentation": segmentation,
    "gru": gru,
    "lora": lora,
}


def make(name: str, full: bool) -> Workload:
    """The same weights and batch in every process."""
    torch.manual_seed(0)
    return WORKLOADS[name](full)


def _damped(model: nn.Module) -> nn.Module:
    """Weaken the residual branches: at its default start, a ResNet-50 blows rounding errors up past any tolerance."""
    for name, weight in model.named_parameters():
        if name.endswith("bn3.weight"):
            nn.init.constant_(weight, 0.1)
    return model


def _without_dropout(model: nn.Module) -> nn.Module:
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    return model
