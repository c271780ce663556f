"""trl's trainers under a patch, against the same trainer on one device."""

import contextlib
import copy

import datasets
import peft
import pytest
import torch
import trl
from torch.testing import assert_close

import dpfast
from tests import machine
from tests.integrations import models

LANES = machine.lanes(4)
LORA = {"peft_config": peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False)}


def build(kind, config, model, columns, folder, lanes, extra=None, **settings):
    data = datasets.Dataset.from_dict(columns)
    args = models.training_arguments(config, folder, lanes, **{"bf16": False} | settings)
    torch.manual_seed(0)
    with dpfast.patch(device_ids=lanes) if lanes else contextlib.nullcontext():
        given = {"train_dataset": data, "eval_dataset": data, "processing_class": models.tokenizer()}
        return getattr(trl, kind)(copy.deepcopy(model), args=args, **given, **copy.deepcopy(extra or {}))


def compare(kind, config, columns, folder, model=None, devices=LANES, runs_once=False, **settings):
    model, results = model or models.llama(), []
    for lanes in (None, devices):
        trainer = build(kind, config, model, columns, folder, lanes, **settings)
        trainer.train()
        trainer.evaluate()
        results.append((models.logged(trainer), trainer.model.state_dict()))
    assert_close(results[1], results[0], rtol=1e-4, atol=1e-5)
    report = trainer.model_wrapped.report()
    assert all(report.rows)
    assert bool(report.ran_once) == runs_once, report
    return trainer


@pytest.mark.parametrize(
    "settings",
    [
        {"gradient_accumulation_steps": 2},
        pytest.param({"label_smoothing_factor": 0.1}, marks=pytest.mark.long),
        pytest.param({"extra": LORA}, marks=pytest.mark.long),
    ],
    ids=["accumulated", "through the logits", "lora"],
)
def test_sft(tmp_path, settings):
    compare("SFTTrainer", trl.SFTConfig, {"text": models.texts(19)}, tmp_path, **settings)


@pytest.mark.long
def test_sft_with_a_routers_balancing_loss(tmp_path):
    settings = {"use_cpu": True, "gradient_checkpointing": False}  # the virtual GPUs cannot count integers with histc
    columns = {"text": models.texts(19)}
    compare("SFTTrainer", trl.SFTConfig, columns, tmp_path, models.mixtral(), ["cpu"] * 3, runs_once=True, **settings)


def preferences():
    return {"prompt": models.texts(19), "chosen": models.texts(20)[1:], "rejected": models.texts(22)[3:]}


def test_dpo_splits_the_reference_too(tmp_path):
    trainer = compare("DPOTrainer", trl.DPOConfig, preferences(), tmp_path, extra={"ref_model": models.llama()})
    assert all(trainer.ref_model.report().rows)


@pytest.mark.long
def test_dpo_with_lora(tmp_path):
    compare("DPOTrainer", trl.DPOConfig, preferences(), tmp_path, extra=LORA)


def test_dpo_in_mixed_precision(tmp_path):
    model, extra, columns = models.llama(), {"ref_model": models.llama()}, preferences()
    settings = {"bf16": True, "use_cpu": True}  # on a GPU the fused head needs a kernel that the virtual ones lack
    one, many = (
        build("DPOTrainer", trl.DPOConfig, model, columns, tmp_path, lanes, extra, **settings).train().training_loss
        for lanes in (None, ["cpu"] * 3)
    )
    assert many == pytest.approx(one, rel=torch.finfo(torch.bfloat16).eps)


@pytest.mark.virtual
def test_refusal_is_back_after_the_patch(tmp_path):
    build("SFTTrainer", trl.SFTConfig, models.llama(), {"text": models.texts(2)}, tmp_path, LANES)
    with pytest.raises(ValueError, match="does not support"):
        build("SFTTrainer", trl.SFTConfig, models.llama(), {"text": models.texts(2)}, tmp_path, [])
