"""LoRA with peft. The frozen weights go to each GPU once; after that only the adapters cross links."""

from collections.abc import Sequence

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM

import dpfast


def make_model() -> torch.nn.Module:
    sizes = {"vocab_size": 500, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
    llama = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=4))
    return get_peft_model(llama, LoraConfig(task_type="CAUSAL_LM", r=4, target_modules=["q_proj", "v_proj"]))


def main(device_ids: Sequence[int | str] | None = None, steps: int = 4) -> tuple[list[float], list[int]]:
    torch.manual_seed(0)
    # Every row has as many tokens, so the lanes' losses are weighted by rows.
    model = dpfast.FastDataParallel(make_model(), device_ids, scalars="row_mean", outputs="sharded")
    model.to(model.src_device_obj)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-2)
    ids = torch.randint(500, (10, 12))

    losses, sent = [], []
    for _ in range(steps):
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss  # nobody reads the logits, so they stay put
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        sent.append(sum(model.report().sent_bytes))
    return losses, sent


if __name__ == "__main__":
    for loss, nbytes in zip(*main(), strict=True):
        print(f"loss {loss:.4f}, {nbytes / 1024:.0f} KiB sent by the GPUs")
