"""Fine-tune the pretrained distilgpt2 in a plain loop, then generate, on every GPU."""

from collections.abc import Sequence

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import dpfast

NAME = "distilbert/distilgpt2"
TEXTS = [
    "A lane is one device with its own replica.",
    "The batch is cut into shards.",
    "Weights stay on the lanes between calls.",
    "Gradients come back bucket by bucket.",
    "The logits never move.",
]
PROMPTS = ["A lane is", "The batch is cut", "Weights"]


def main(device_ids: Sequence[int | str] | None = None, steps: int = 10) -> tuple[list[float], list[str]]:
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    tokenizer.pad_token = tokenizer.eos_token
    gpt2 = AutoModelForCausalLM.from_pretrained(NAME, use_kernels=False)  # dropout is off until .train()
    model = dpfast.FastDataParallel(gpt2, device_ids, scalars="sum")
    model.to(model.src_device_obj)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    # Each lane divides by the whole batch's tokens, so the sum of the lanes' losses is the batch's mean.
    tokens = int((labels[:, 1:] != -100).sum())
    losses = []
    for _ in range(steps):
        loss = model(**batch, labels=labels, num_items_in_batch=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    prompts = tokenizer(PROMPTS, padding=True, padding_side="left", return_tensors="pt")
    generate = model.method("generate", pad_value=tokenizer.pad_token_id)  # lanes may stop at different lengths
    stop = tokenizer.convert_tokens_to_ids(".")
    ids = generate(**prompts, do_sample=False, max_new_tokens=8, eos_token_id=stop, pad_token_id=tokenizer.pad_token_id)
    return losses, tokenizer.batch_decode(ids, skip_special_tokens=True)


if __name__ == "__main__":
    print(*main(), sep="\n")
