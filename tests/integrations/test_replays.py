"""Real architectures replay from their third step, and train as they do eagerly."""

import pytest
import torch

from tests.oracle import HOME, Function
from tests.replays import assert_trains_alike, one_warning, strict

pytestmark = [pytest.mark.cuda, pytest.mark.parametrize("autocast", [False, True])]
SIZES = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def language_model(name):
    transformers = pytest.importorskip("transformers")
    if name == "bert":
        return transformers.BertForSequenceClassification(transformers.BertConfig(**SIZES, intermediate_size=16))
    if name == "llama":
        return transformers.LlamaForCausalLM(
            transformers.LlamaConfig(**SIZES, intermediate_size=16, attention_dropout=0.1)
        )
    gpt2 = transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES, bos_token_id=0, eos_token_id=0))
    if name == "gpt2":
        return gpt2
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, lora_dropout=0.1, target_modules=["c_attn"], fan_in_fan_out=True)
    return peft.get_peft_model(gpt2, config)


@pytest.mark.parametrize("name", ["bert", "gpt2", "llama", "lora"])
def test_language_models_with_masks_and_dropout(name, autocast):
    strict("cublas", "attention")

    def loss_of(model, step):
        tokens, mask = torch.randint(32, (4, 8)), torch.ones(4, 8, dtype=torch.long)
        mask[::2, 3 + step :] = 0
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            labels = tokens[:, 0] % 2 if name == "bert" else tokens
            return model(input_ids=tokens, attention_mask=mask, labels=labels).loss.mean()

    assert_trains_alike(language_model(name).to(HOME).train(), loss_of)


def test_the_mask_that_transformers_builds_only_in_a_capture_is_reported(autocast):
    def loss_of(model, _):
        tokens = torch.randint(32, (4, 8))
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            return model(input_ids=tokens, attention_mask=torch.ones_like(tokens), labels=tokens[:, 0] % 2).loss.mean()

    with one_warning("ops that an eager call does not"):
        assert_trains_alike(language_model("bert").to(HOME).eval(), loss_of)


def test_einops_with_its_cached_recipes(autocast):
    einops = pytest.importorskip("einops")

    def loss_of(model, step):
        globals()["_"] = step  # einops has this name, and looks at `sys.modules`, but reads no variable here
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            return model(torch.randn(4, 3, 4)).float().square().mean()

    net = torch.nn.Linear(12, 2, device=HOME)
    module = Function(lambda self, x: self.net(einops.rearrange(x, "b h w -> b (w h)")), net=net)
    assert_trains_alike(module, loss_of)


@pytest.mark.parametrize(
    ("name", "options"),
    [("test_resnet", {}), ("test_vit", {"img_size": 32, "depth": 2, "attn_drop_rate": 0.1})],
)
def test_image_models(name, options, autocast):
    strict("cublas", "attention")
    module = pytest.importorskip("timm").create_model(name, num_classes=2, drop_path_rate=0.1, **options)

    def loss_of(model, _):
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            return torch.nn.functional.cross_entropy(model(torch.randn(4, 3, 32, 32)), torch.arange(4, device=HOME) % 2)

    assert_trains_alike(module.to(HOME), loss_of)
