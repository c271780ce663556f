"""The Hugging Face Trainer on every GPU, with the losses and gradients of one device."""

import tempfile
from collections.abc import Sequence

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

import dpfast


def make_trainer(folder: str, rows_per_device: int) -> Trainer:
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    config = BertConfig(**sizes, num_attention_heads=2, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    rows = [{"input_ids": ids, "labels": ids[0] % 2} for ids in torch.randint(50, (57, 10))]
    args = TrainingArguments(
        folder,
        per_device_train_batch_size=rows_per_device,
        per_device_eval_batch_size=rows_per_device,
        learning_rate=1e-3,
        num_train_epochs=2,
        report_to=[],
    )
    return Trainer(BertForSequenceClassification(config), args, train_dataset=rows, eval_dataset=rows)


def main(device_ids: Sequence[int | str] | None = None) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        trainer = make_trainer(folder, rows_per_device=4)  # with the bare model
        dpfast.integrations.use_in_trainer(trainer, device_ids=device_ids)
        losses = trainer.train().training_loss, trainer.evaluate()["eval_loss"]
    print(trainer.model_wrapped.report())
    return losses


if __name__ == "__main__":
    print("training loss {:.4f}, evaluation loss {:.4f}".format(*main()))
