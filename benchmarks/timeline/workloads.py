"""The full-size models, and one step of each. Virtual GPUs record these steps, and real ones run them."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import dpfast

from ..harness.mixing import with_codebook

WARM_UP = 4  # steps, in which graphs are captured
IMAGE = 3, 224, 224


@dataclasses.dataclass(frozen=True)
class Workload:
    """A model, and the loop that runs it. The batch starts in pinned memory, as a DataLoader leaves it."""

    model: Callable[[], nn.Module]
    rows: int  # on each device
    tokens: int = 0  # in each row; 0 means images
    predicts_tokens: bool = False
    training: bool = True
    autocast: bool = True
    loss_inside: bool = False
    passes: int = 1  # calls of the model in a step
    reads_loss: bool = False  # the host waits for each step
    optimizer: Any = torch.optim.AdamW
    padded: bool = False  # each step has another length, and an attention mask
    runs_once: bool = False  # replicas would get it wrong

    def stepper(self, model: nn.Module, optimizer: Any, devices: int, loop: str = "ahead") -> Callable[[], None]:
        """Padded lengths take each value in the upper half of `tokens`. The step after the warm-up has their mean."""
        half = self.tokens // 2
        turns = range(-WARM_UP, half - WARM_UP)
        lengths = [half + 1 + (half // 2 - 1 + 23 * turn) % half for turn in turns] if self.padded else [self.tokens]
        batches = itertools.cycle([self._batch(self.rows * devices, length) for length in lengths])
        return lambda: self._step(model, optimizer, loop == "usual", *next(batches))

    def _batch(self, rows: int, tokens: int) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        x = torch.randint(1, 64, (rows, tokens)).pin_memory() if tokens else torch.empty(rows, *IMAGE, pin_memory=True)
        y = torch.randint(2, (x.numel() if self.predicts_tokens else rows,)).pin_memory()
        if not self.padded:
            return x, y, {}
        ends = tokens - torch.arange(rows) % self.rows * tokens // (2 * self.rows)  # every shard has the same padding
        return x, y, {"attention_mask": (torch.arange(tokens) < ends[:, None]).long().pin_memory()}

    def _step(self, model: nn.Module, optimizer: Any, is_usual: bool, x: Tensor, y: Tensor, masks: Any) -> None:
        """In the loop `ahead`, a wrapper takes the batch from the host, and nothing makes the host wait."""

        def moved(tensor: Tensor, is_argument: bool = True) -> Tensor:
            if is_usual:
                return tensor.to("cuda:0")
            return tensor if is_argument and isinstance(model, nn.DataParallel) else tensor.cuda(non_blocking=True)

        given, labels = moved(x), moved(y, is_argument=False)
        masks = {name: moved(mask) for name, mask in masks.items()}
        with torch.set_grad_enabled(self.training), torch.autocast("cuda", torch.bfloat16, self.autocast):
            if self.loss_inside:
                loss = model(given, labels=given).loss.mean()
            else:
                output = model(given, **masks)
                scores = output.logits.flatten(0, -2) if self.tokens else output
                if not self.training:
                    scores.argmax(1).cpu()
                    return
                for _ in range(self.passes - 1):
                    scores = scores + model(given).logits
                loss = nn.functional.cross_entropy(scores, labels)
        loss.backward()
        if is_usual:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if self.reads_loss or is_usual:
            loss.item()

    def prepare(self, contestant: str, devices: Sequence[int]) -> tuple[nn.Module, torch.optim.Optimizer]:
        """The model on the first device, wrapped as `contestant` wraps it, and its optimizer."""
        torch.manual_seed(0)
        with torch.device("cuda", devices[0]):
            model = self.model().train(self.training)
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        if contestant == "dp":
            model = nn.DataParallel(model, devices)
        elif contestant != "one":
            model = dpfast.FastDataParallel(model, devices, graphs=contestant == "graphs")
        if contestant == "sharded":
            return model, dpfast.ShardedOptimizer(weights, self.optimizer, devices=devices)
        return model, self.optimizer(weights)


def resnet50() -> nn.Module:
    from torchvision import models

    return models.resnet50()


def bert(dtype: torch.dtype = torch.float32, **options: Any) -> nn.Module:
    from transformers import BertConfig, BertForSequenceClassification

    return BertForSequenceClassification(BertConfig(**options)).to(dtype)


def gpt2(**options: Any) -> nn.Module:
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(GPT2Config(use_cache=False, **options))


def lora(**options: Any) -> nn.Module:
    from peft import LoraConfig, get_peft_model

    return get_peft_model(gpt2(**options), LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True))


_plain_gpt2 = functools.partial(
    gpt2,
    attn_implementation="eager",
    activation_function="gelu_pytorch_tanh",
    resid_pdrop=0,
    embd_pdrop=0,
    attn_pdrop=0,
)
WORKLOADS = {
    "resnet50": Workload(resnet50, 64),
    "bert-16x128": Workload(bert, 16, 128),
    "bert-32x512": Workload(bert, 32, 512),
    "gpt2": Workload(gpt2, 8, 1024, predicts_tokens=True),
    "lora": Workload(functools.partial(lora, n_layer=24, n_embd=1024, n_head=16), 4, 512, predicts_tokens=True),
    "infer-resnet50": Workload(resnet50, 64, training=False),
    "infer-bert": Workload(bert, 16, 128, training=False),
    "bert-padded": Workload(bert, 16, 128, padded=True),
    "resnet50-codebook": Workload(lambda: with_codebook(resnet50(), 512), 64, runs_once=True),
    "bert-bf16-weights": Workload(functools.partial(bert, torch.bfloat16), 16, 128, autocast=False),
    # Those that have published times.
    "timm": Workload(resnet50, 512, reads_loss=True, optimizer=torch.optim.SGD),
    "nanogpt-fp32": Workload(_plain_gpt2, 16, 1024, predicts_tokens=True, autocast=False, reads_loss=True),
    "nanogpt-bf16": Workload(_plain_gpt2, 16, 1024, predicts_tokens=True, reads_loss=True),
    "sbert": Workload(bert, 32, 32, passes=2, reads_loss=True),
    "run_clm": Workload(
        functools.partial(gpt2, attn_implementation="eager"), 4, 1024, autocast=False, loss_inside=True, reads_loss=True
    ),
}
