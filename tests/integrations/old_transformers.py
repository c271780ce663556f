"""A script for `python -m dpfast run`, under a 4.x release of transformers. It asserts one device's results."""

import copy
import sys
import tempfile

# Their present releases need a later transformers, and this one would import them.
sys.modules.update(dict.fromkeys(("datasets", "peft", "timm", "torchvision", "sklearn")))

import torch  # noqa: E402
import transformers as hf  # noqa: E402
from torch.testing import assert_close  # noqa: E402

import dpfast  # noqa: E402
from dpfast.integrations import use_in_trainer  # noqa: E402
from tests.integrations import models  # noqa: E402

GPUS = torch.cuda.device_count()


def trainer_of(model, data, folder, lanes, **changes):
    args = models.training_arguments(hf.TrainingArguments, folder, lanes, **changes)
    return hf.Trainer(copy.deepcopy(model), args, train_dataset=data, eval_dataset=data)


def results(trainer):
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return losses, trainer.evaluate()["eval_loss"], trainer.model.state_dict()


def check_trainer(model, data, folder, lanes=None, **changes):
    """Without `lanes`, the patch finds the GPUs."""
    wanted = results(trainer_of(model, data, folder, None, **changes))
    if lanes is None:
        many = trainer_of(model, data, folder, range(GPUS), **changes)
    else:
        sizes = dict.fromkeys(("per_device_train_batch_size", "per_device_eval_batch_size"), 12 // len(lanes))
        many = trainer_of(model, data, folder, None, **sizes, **changes)
        use_in_trainer(many, device_ids=lanes)
    assert_close(results(many), wanted, rtol=1e-4, atol=1e-4, check_device=False)
    assert many.model_wrapped.report().rows[1]
    assert many.model.device.index == (lanes or [0])[0]


@torch.no_grad()
def check_cache(bare, make, **inputs):
    model = dpfast.FastDataParallel(copy.deepcopy(bare.cuda().eval()))
    ours, theirs = make(), make()
    name = "decoder_input_ids" if inputs else "input_ids"
    for length in (3, 1, 1):
        inputs[name] = models.tokens(7, length).cuda()
        actual, expected = model(**inputs, past_key_values=ours), bare(**inputs, past_key_values=theirs)
        assert_close(actual.logits, expected.logits)
        assert ours is None or actual.past_key_values is ours or isinstance(ours, tuple)
        ours, theirs = actual.past_key_values, expected.past_key_values
        assert type(ours) is type(theirs)
    if isinstance(ours, hf.StaticCache):
        assert_close((ours.key_cache, ours.value_cache), (theirs.key_cache, theirs.value_cache))
    else:
        assert_close(*([cache[layer] for layer in range(len(cache))] for cache in (ours, theirs)))


torch.manual_seed(0)
with tempfile.TemporaryDirectory() as temporary:
    check_trainer(models.llama(), models.rows(31, models.token_labels), temporary, gradient_accumulation_steps=3)
    check_trainer(models.gpt2(), models.rows(19, models.token_labels), temporary)
    check_trainer(models.bert(), models.rows(19, models.class_label), temporary, lanes=list(range(GPUS))[:0:-1])
llama = models.llama()
check_cache(llama, lambda: None)
check_cache(llama, hf.DynamicCache)
check_cache(llama, lambda: hf.StaticCache(llama.config, max_batch_size=7, max_cache_len=8, device="cuda"))
check_cache(
    models.t5(),
    lambda: hf.EncoderDecoderCache(hf.DynamicCache(), hf.DynamicCache()),
    input_ids=models.tokens(7, 4).cuda(),
)
print(f"transformers {hf.__version__} gives one device's results")
