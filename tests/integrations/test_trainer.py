"""Each test runs the Trainer twice: on four lanes, and on one device with a batch four times as large."""

import contextlib
import copy
import functools
import math
import subprocess
import sys

import peft
import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import dpfast
from dpfast.__main__ import main
from dpfast.integrations import use_in_trainer
from tests import (
    machine,
    replays,  # noqa: F401 - it keeps the virtual GPUs' kernels, which are Python, out of a trace
    vgpu,
)
from tests.integrations import models
from tests.integrations.models import class_label, token_labels

LANES = machine.lanes(4)


class Steps(hf.TrainerCallback):
    def __init__(self):
        self.gradients = []

    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        grads = {name: p.grad for name, p in model.named_parameters()}
        self.gradients.append({name: grad if grad is None else grad.cpu().clone() for name, grad in grads.items()})


@pytest.fixture
def make(tmp_path):
    def make(model, data, lanes=LANES, options=None, kind=hf.Trainer, extra=None, batch=12, **arguments):
        """`lanes=None` gives the plain Trainer on one device."""
        sizes = dict.fromkeys(("per_device_train_batch_size", "per_device_eval_batch_size"), batch // len(lanes or [0]))
        settings = hf.Seq2SeqTrainingArguments if kind is hf.Seq2SeqTrainer else hf.TrainingArguments
        args = models.training_arguments(
            settings, tmp_path, lanes, train_sampling_strategy="sequential", **sizes, **arguments
        )
        trainer = kind(copy.deepcopy(model), args, train_dataset=data, eval_dataset=data, **extra or {})
        trainer.add_callback(steps := Steps())
        trainer.gradients = steps.gradients
        if lanes is not None:
            use_in_trainer(trainer, device_ids=lanes, **options or {})
        return trainer

    return make


@pytest.fixture
def compare(make):
    def compare(model, data, lanes=LANES, runs_once=False, **arguments):
        results = []
        for devices in (None, lanes):
            trainer = make(model, data, devices, **arguments)
            trainer.train()
            results.append((losses(trainer), trainer.gradients, trainer.evaluate()["eval_loss"]))
        assert len(trainer.gradients) == math.ceil(len(data) / 12 / trainer.args.gradient_accumulation_steps)
        assert_close(results[1], results[0], rtol=1e-4, atol=1e-5)
        report = trainer.model_wrapped.report()
        assert bool(report.ran_once) == runs_once, report
        assert not any("alone" in finding for finding in report.findings), report
        return trainer

    return compare


def losses(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


MAIN = {
    "causal": (models.gpt2, token_labels),
    "classifier": (models.bert, class_label),
    "t5": (models.t5, token_labels),
}
each_main_model = pytest.mark.parametrize(("model", "labels"), MAIN.values(), ids=MAIN)


@each_main_model
@pytest.mark.parametrize(("last", "shards"), [(9, [3, 3, 3, 0]), (2, [1, 1, 0, 0]), (1, [1, 0, 0, 0])])
def test_short_last_batch(compare, model, labels, last, shards):
    trainer = compare(model(), models.rows(12 + last, labels))
    assert trainer.model_wrapped.report().rows == shards


@each_main_model
@pytest.mark.parametrize(
    "arguments",
    [
        {"options": {"balance": [6, 1, 3, 2]}},
        {"options": {"micro_batch": 2}},
        {"gradient_accumulation_steps": 2},
        {"gradient_accumulation_steps": 2, "average_tokens_across_devices": False},
        {"label_smoothing_factor": 0.1, "options": {"outputs": "sharded"}},
        {"activation_checkpointing": True},
        {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": True}},
    ],
    ids=["uneven", "micro_batch", "accumulated", "unaveraged", "smoothed", "checkpointed", "reentrant"],
)
def test_settings(compare, model, labels, arguments):
    data = models.rows(19, labels)
    if model is models.t5 and "label_smoothing_factor" in arguments:  # the Trainer then keeps the labels from it
        data = [row | {"decoder_input_ids": models.tokens(models.LENGTH)} for row in data]
    compare(model(), data, **arguments)


def span(row):
    """Some answers lie outside the text, and are ignored."""
    return {"start_positions": torch.tensor(row % 8), "end_positions": torch.tensor(row * 3 % 11)}


HEADS = {
    "tokens": (lambda: models.bert(hf.BertForTokenClassification), functools.partial(token_labels, classes=2)),
    "spans": (lambda: models.bert(hf.BertForQuestionAnswering), span),
    "two means": (
        lambda: models.bert(hf.BertForPreTraining),
        lambda row: token_labels(row) | {"next_sentence_label": torch.tensor(row % 2)},
    ),
    "regression": (lambda: models.bert(num_labels=1), lambda row: {"labels": torch.randn(())}),
    "multi-label": (lambda: models.bert(num_labels=3), lambda row: {"labels": torch.rand(3).round()}),
    "tuples": (lambda: models.bert(return_dict=False), class_label),
    "llama": (models.llama, token_labels),
}


@pytest.mark.parametrize(("model", "labels"), HEADS.values(), ids=HEADS)
def test_other_heads(compare, model, labels):
    compare(model(), models.rows(19, labels))


class Tagger(nn.Module):
    def __init__(self, criterion):
        super().__init__()
        self.scores, self.criterion = nn.Embedding(models.VOCABULARY, 3), criterion

    def forward(self, input_ids, labels, **kwargs):
        logits = self.scores(input_ids).flatten(0, 1)
        return {"loss": self.criterion(logits, labels.flatten(), **kwargs), "echo": labels.clamp(min=0)}


def masked_mean(logits, labels, **_):
    mask = (labels != -100).float()
    return (F.cross_entropy(logits, labels, reduction="none") * mask).sum() / mask.sum()


def mixture(logits, labels, **_):
    loss = 0.5 * F.cross_entropy(logits, labels, label_smoothing=0.2)
    loss += logits.square().mean()
    loss -= F.mse_loss(logits[labels > 0, 0], labels[labels > 0].float()) / 4
    loss = loss + loss.new_zeros(()) + torch.zeros_like(loss)
    return 1 - (-loss).to(logits.device) + F.nll_loss(logits, labels).detach() * 0.01


def summed(logits, labels, **_):
    return F.nll_loss(logits, labels, reduction="sum") * 0.01 + logits.square().sum() / 50


def by_rows(logits, labels, **_):
    return F.cross_entropy(logits, labels, reduction="sum") / len(logits)


def by_items_with_a_penalty(logits, labels, num_items_in_batch):
    loss = F.cross_entropy(logits, labels, reduction="sum")
    loss /= num_items_in_batch
    return loss + logits.logsumexp(1).square().mean()


def by_hand(logits, labels, num_items_in_batch):
    return (logits.square() * (labels != -100)[:, None]).sum() / num_items_in_batch.item()


def times_reciprocal(logits, labels, num_items_in_batch):
    return (1 / num_items_in_batch.float()) * F.cross_entropy(logits, labels, reduction="sum")


def by_python_number(logits, labels, num_items_in_batch):
    return F.cross_entropy(logits, labels, reduction="sum") / float(num_items_in_batch.cpu())


def ctc(logits, labels, **_):
    targets = labels.view(-1, models.LENGTH)[:, :2].clamp(min=1)
    scores = logits.view(-1, models.LENGTH, 3).log_softmax(2).transpose(0, 1).cpu()
    lengths = [models.LENGTH] * len(targets), [2] * len(targets)
    return sum(F.ctc_loss(scores, targets.cpu(), *lengths, reduction=how) for how in ("sum", "mean")).to(logits.device)


def weighted(logits, labels, **_):
    return F.cross_entropy(logits, labels, logits.new_tensor([1, 5, 0.1]))


def weighted_errors(logits, labels, **_):
    targets, weight = labels.clamp(min=0).float(), (labels != -100) + 0.5
    return F.l1_loss(logits[:, 0], targets, weight=weight) + F.mse_loss(logits[:, 1], targets, weight=weight)


def root(logits, labels, **_):
    return F.cross_entropy(logits, labels).sqrt() / 2


def rounded(logits, labels, num_items_in_batch):
    return logits.square().sum() / int(num_items_in_batch)


def spread(logits, labels, **_):
    return F.cross_entropy(logits, labels) + logits.view(-1, 3 * models.LENGTH).mean(0).square().sum()


def faint(logits, labels, **_):
    """The coupled term is all but absent from the loss, though not from the gradients."""
    coupled = logits.view(-1, 3 * models.LENGTH).var(0).sum()
    return F.cross_entropy(logits, labels) + coupled - coupled.detach()


def own_targets(logits, labels, **_):
    targets = logits.argmax(1)
    return F.cross_entropy(logits, labels) + F.cross_entropy(logits, targets, ignore_index=0)


def own_mask(logits, labels, **_):
    return F.cross_entropy(logits, labels) + logits[logits > 0].mean()


def floored_count(logits, labels, **_):
    total, count = F.cross_entropy(logits, labels, reduction="sum"), (labels != -100).sum()
    return total / count.clamp(min=1) + total / count.clamp_min(30).float() + total / (count + 0.5)


def distilled(logits, labels, **_):
    return F.kl_div(logits.log_softmax(1), logits.detach().flip(1).softmax(1), reduction="batchmean")


def stacked(logits, labels, **_):
    return torch.stack([F.cross_entropy(logits * scale, labels) for scale in (1, 2)]).mean()


def in_place(logits, labels, **_):
    loss = logits.square().mean()
    loss.add_(F.cross_entropy(logits, labels))
    return loss


def mean_and_sum(logits, labels, **_):
    return F.cross_entropy(logits, labels) + logits.square().sum() / 50


def mean_by_items(logits, labels, num_items_in_batch):
    return logits.square().mean() / num_items_in_batch + logits.new_tensor(5.0) / num_items_in_batch


def recomputed(logits, labels, **_):
    loss = functools.partial(F.cross_entropy, target=labels)
    return checkpoint(loss, logits, use_reentrant=True) if logits.requires_grad else loss(logits)


def tagged_rows():
    return models.rows(19, functools.partial(token_labels, classes=3))


@pytest.mark.parametrize(
    "criterion",
    [
        *(weighted, weighted_errors, masked_mean, mixture, summed, by_rows, floored_count, distilled),
        *(by_items_with_a_penalty, by_hand, times_reciprocal, by_python_number, rounded),
    ],
)
def test_own_losses_keep_their_replicas(compare, criterion):
    compare(Tagger(criterion), tagged_rows(), options={"outputs": "sharded" if criterion is mixture else "auto"})


@pytest.mark.parametrize(
    "criterion",
    [root, spread, faint, own_targets, own_mask, stacked, in_place, mean_and_sum, mean_by_items, recomputed, ctc],
)
def test_loss_that_the_lanes_cannot_make_runs_once(compare, criterion):
    compare(Tagger(criterion), tagged_rows(), runs_once=True)


class Centred(nn.Module):
    """It mixes rows only in training, and only from its second call on."""

    calls = 0

    def forward(self, x):
        self.calls += 1
        return x - x.mean(0) if self.training and self.calls > 1 else x


def test_submodule_that_mixes_rows(compare):
    model = Tagger(weighted)
    model.scores = nn.Sequential(model.scores, Centred())
    trainer = compare(model, models.rows(31, functools.partial(token_labels, classes=3)), runs_once=True)
    assert trainer.model.scores[1].calls == 6  # three batches to train and three to evaluate, and no trial


@pytest.mark.parametrize("criterion", [weighted, masked_mean, by_items_with_a_penalty])
def test_model_that_asks_for_its_lane(compare, criterion):
    model = Tagger(criterion)
    model.scores.register_forward_hook(lambda *_: dpfast.current_lane() and None)
    compare(model, tagged_rows())


def test_whole_batch(compare):
    model = Tagger(weighted)
    model.scores = nn.Sequential(model.scores, nn.BatchNorm1d(models.LENGTH))
    compare(model, tagged_rows(), runs_once=True, options={"whole_batch": True})


@pytest.mark.parametrize("count", [19, 7], ids=["even first", "uneven first"])
def test_clip_with_its_own_loss(compare, count):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = sizes | {"vocab_size": models.VOCABULARY, "bos_token_id": 1, "eos_token_id": 2}
    config = hf.CLIPConfig(text_config=text, vision_config=sizes | {"image_size": 4, "patch_size": 2}, projection_dim=4)
    data = models.rows(count, lambda _: {"pixel_values": torch.randn(3, 4, 4).double()})
    extra = {"data_collator": lambda rows: hf.default_data_collator(rows) | {"return_loss": True}}
    trainer = compare(hf.CLIPModel(config).double(), data, extra=extra, runs_once=True)
    assert all(trainer.model_wrapped.report().rows)


def test_compute_loss_func(compare):
    def criterion(outputs, labels, num_items_in_batch):
        total = F.cross_entropy(outputs.logits.transpose(1, 2), labels, reduction="sum")
        return total / num_items_in_batch + outputs.logits.mean(0).square().mean()

    data = models.rows(21, token_labels)
    compare(models.gpt2(), data, extra={"compute_loss_func": criterion}, gradient_accumulation_steps=2)


def test_subclass_that_calls_the_model_itself(compare):
    class Own(hf.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            outputs = model(**inputs)
            return (outputs.loss, outputs) if return_outputs else outputs.loss

    compare(models.gpt2(), models.rows(19, token_labels), kind=Own)


@each_main_model
@pytest.mark.parametrize("outputs", ["gathered", "sharded"])
def test_predict(make, model, labels, outputs):
    model, data = model(), models.rows(19, labels)
    one, many = (make(model, data, lanes, {"outputs": outputs}).predict(data) for lanes in (None, LANES))
    assert_close((many.predictions, many.label_ids), (one.predictions, one.label_ids))
    assert many.metrics["test_loss"] == pytest.approx(one.metrics["test_loss"], rel=1e-5)


@pytest.mark.parametrize(
    ("settings", "lanes"),
    [({}, 4), ({"num_beams": 2}, 4), ({"prefix_allowed_tokens_fn": lambda row, _: [2 + row]}, 0)],
    ids=["greedy", "beams", "by row"],
)
def test_seq2seq_trainer_generates_on_every_lane(make, settings, lanes):
    model, data, seen = models.t5(), models.rows(14, token_labels), set()
    model.generation_config.eos_token_id = list(range(1, models.VOCABULARY, 2))  # so the lanes' lengths differ
    arguments = {"kind": hf.Seq2SeqTrainer, "predict_with_generate": True, "generation_max_length": 6}
    trainers = [make(model, data, devices, **arguments) for devices in (None, LANES)]

    def note(module, args, output):
        if output.shape[1] == 1 and (lane := dpfast.current_lane()):  # one new token
            seen.add(lane.index)

    trainers[1].model.lm_head.register_forward_hook(note)
    one, many = (trainer.predict(data, **settings) for trainer in trainers)
    assert seen == set(range(lanes))
    assert "generate" not in vars(trainers[1].model)
    assert_close(many.predictions, one.predictions)
    assert many.metrics["test_loss"] == pytest.approx(one.metrics["test_loss"], rel=1e-5)


@pytest.mark.parametrize("precision", ["bf16", pytest.param("fp16", marks=pytest.mark.cuda)])
def test_mixed_precision_reaches_every_lane(make, precision):
    model, data, seen = models.gpt2(), models.rows(12, token_labels), []
    one = make(model, data, None, **{precision: True})
    one.train()
    many = make(model, data, **{precision: True})
    many.model.lm_head.register_forward_hook(lambda _, __, y: seen.append((dpfast.current_lane().index, y.dtype)))
    many.train()
    predictions = many.predict(data).predictions
    dtype = torch.bfloat16 if precision == "bf16" else torch.float16
    assert sorted(seen) == sorted([(lane, dtype) for lane in range(4)] * 2)
    assert predictions.dtype == "float32"
    assert losses(many) == pytest.approx(losses(one), rel=1e-3)
    ours, theirs = (torch.cat([g.flatten() for g in trainer.gradients[0].values()]) for trainer in (many, one))
    assert (ours - theirs).norm() < 2 * torch.finfo(dtype).eps * theirs.norm()  # each lane rounds its own sum


def test_peft(compare, tmp_path):
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False)
    trainer = compare(peft.get_peft_model(models.llama(), config), models.rows(19, token_labels))
    trainer.save_model(tmp_path / "adapter")
    saved = peft.load_peft_weights(str(tmp_path / "adapter"), device=str(LANES[0]))
    assert_close(saved, peft.get_peft_model_state_dict(trainer.model), rtol=0, atol=0)


def test_saved_model_loads_bare_and_resumes_with_the_same_dropout(make, tmp_path):
    # Lanes on one device share its generator, and take turns at it in order.
    model, data = models.gpt2(dropout=0.2), models.rows(45, token_labels)
    arguments = {"optim": "adamw_torch", "learning_rate": 0.01, "save_strategy": "steps", "save_steps": 2}
    whole = make(model, data, **arguments)
    whole.train()
    loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-4", use_kernels=False)
    assert_close(loaded.state_dict(), whole.model.state_dict(), rtol=0, atol=0, check_device=False)
    resumed = make(model, data, **arguments)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert_close(resumed.gradients, whole.gradients[2:])
    assert_close(resumed.model.state_dict(), whole.model.state_dict())


def test_model_init_and_best_model(make):
    arguments = {"eval_strategy": "steps", "save_strategy": "steps", "save_steps": 1, "load_best_model_at_end": True}
    data, results = models.rows(19, class_label), []
    for lanes in (None, LANES):
        trainer = make(None, data, lanes, extra={"model_init": lambda: models.bert()}, **arguments)
        trainer.train()
        results.append((trainer.evaluate()["eval_loss"], trainer.model.state_dict()))
    assert_close(results[1], results[0], rtol=1e-4, atol=1e-5)


@pytest.mark.cuda
def test_graphs(compare):
    trainer = compare(models.bert(), models.rows(50, class_label), options={"graphs": True})
    assert trainer.model_wrapped.report().replayed


def test_sharded_optimizer(make, tmp_path):
    model, data = models.gpt2().double(), models.rows(31, token_labels)
    sharded = dpfast.ShardedOptimizer, {"optimizer_class": torch.optim.AdamW, "devices": LANES, "eps": 1e-3}
    arguments = {"save_strategy": "steps", "save_steps": 1, "max_grad_norm": 0.5}
    one = make(model, data, None, extra={"optimizer_cls_and_kwargs": (torch.optim.AdamW, {"eps": 1e-3})}, **arguments)
    one.train()
    many = make(model, data, extra={"optimizer_cls_and_kwargs": sharded}, **arguments)
    many.train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    assert len(many.gradients) == 2
    assert_close(many.model.state_dict(), one.model.state_dict())


@pytest.mark.virtual
@pytest.mark.parametrize("arguments", [{}, {"bf16": True}, {"label_smoothing_factor": 0.1}], ids=str)
def test_large_logits_stay_on_the_lanes(make, arguments):
    model = models.gpt2()
    model.resize_token_embeddings(20_000, mean_resizing=False)
    trainer = make(model, models.rows(12, token_labels), **arguments)
    trainer.train()  # probes the links
    with vgpu.trace() as trace:
        trainer.train()
    weights = sum(p.nbytes for p in model.parameters())
    assert weights <= sum(trace.counters.get(f"bytes {lane}>0", 0) for lane in (1, 2, 3)) < 1.1 * weights


@pytest.mark.long
def test_torch_compile(compare):
    data = models.rows(12, functools.partial(token_labels, classes=3))
    compare(Tagger(weighted), data, torch_compile_backend="aot_eager")


@pytest.mark.virtual
def test_subset_of_the_gpus(compare, make):
    compare(models.gpt2(), models.rows(19, token_labels), lanes=[5, 2, 3])
    trainer = make(models.gpt2(), models.rows(19, token_labels), [5, 2, 3])
    with vgpu.trace() as trace:
        trainer.train()
        trainer.evaluate()
    assert [device for device in range(8) if trace.counters.get(f"kernels {device}")] == [2, 3, 5]


@pytest.mark.parametrize("lanes", [["cpu"] * 3, ["cpu"]])
def test_cpu_lanes(compare, lanes):
    compare(models.t5(), models.rows(19, token_labels), lanes=lanes, use_cpu=True)


def test_routers_balancing_loss(compare):
    """On the CPU, since the virtual GPUs cannot count integers with histc."""
    compare(models.mixtral(), models.rows(19, token_labels), lanes=["cpu"] * 3, runs_once=True, use_cpu=True)


@pytest.mark.cuda
def test_every_gpu_by_default(make):
    trainer = make(models.bert(), models.rows(24, class_label), None, batch=3)
    use_in_trainer(trainer)
    assert trainer.args.train_batch_size == 3 * torch.cuda.device_count()
    assert trainer.model_wrapped.device_ids == list(range(torch.cuda.device_count()))


@pytest.mark.parametrize("outer", [lambda model: model, functools.partial(torch.compile, backend="eager")])
def test_wrapper_given_to_the_trainer_is_refused(tmp_path, outer):
    wrapper = dpfast.FastDataParallel(models.gpt2(), LANES)
    assert not hasattr(wrapper, "hf_device_map")
    with pytest.raises(TypeError, match="use_in_trainer"):
        hf.Trainer(outer(wrapper), hf.TrainingArguments(str(tmp_path)))


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"scalars": "sum"}, TypeError, "sets scalars itself"),
        ({"balance": "best"}, ValueError, "balance is 'best'"),
        ({"colour": 1}, TypeError, "colour"),
        pytest.param({"device_ids": ["cpu", "cpu"]}, ValueError, "use_cpu=True", marks=pytest.mark.cuda),
    ],
)
def test_bad_options_leave_the_trainer_alone(make, options, error, words):
    trainer = make(models.bert(), [], None)
    with pytest.raises(error, match=words):
        use_in_trainer(trainer, **options)
    assert trainer.model_wrapped is trainer.model
    assert trainer.args.train_batch_size == 12


@pytest.mark.parametrize(
    "name",
    ["_wrap_model", "_get_num_items_in_batch", "_save_rng_state", "_load_rng_state", "_train_batch_size", "_n_gpu"],
)
def test_renamed_private_member_is_refused_by_name(make, monkeypatch, name):
    trainer = make(models.bert(), [], None)
    monkeypatch.delattr(next(owner for owner in (hf.Trainer, trainer, trainer.args) if name in vars(owner)), name)
    with pytest.raises(RuntimeError, match=f"has no {name} in transformers {hf.__version__}"):
        use_in_trainer(trainer)
    assert trainer.model_wrapped is trainer.model


@pytest.mark.cuda
def test_under_a_patch_a_trainer_that_is_too_old_trains_as_with_nn_data_parallel(make, monkeypatch):
    model, data = models.bert(), models.rows(torch.cuda.device_count() * 3 - 1, lambda row: {"labels": row % 2})
    args = make(model, data, None, batch=3).args
    args._n_gpu = torch.cuda.device_count()
    monkeypatch.delattr(hf.Trainer, "_save_rng_state")
    monkeypatch.setattr(hf, "__version__", "4.30.2")
    (stock := hf.Trainer(copy.deepcopy(model), args, train_dataset=data)).train()
    with dpfast.patch():
        with pytest.warns(dpfast.DpfastWarning, match=r"Install transformers 4\.36 or later"):
            ours = hf.Trainer(copy.deepcopy(model), args, train_dataset=data)
        ours.train()
    assert isinstance(ours.model_wrapped, dpfast.FastDataParallel)
    assert_close((losses(ours), ours.model.state_dict()), (losses(stock), stock.model.state_dict()))


def test_what_cannot_be_replicated_is_refused(make):
    with pytest.raises(TypeError, match=r"must be a transformers\.Trainer"):
        use_in_trainer(models.bert())
    trainer = make(models.bert(), [], None)
    trainer.model.is_loaded_in_8bit = True
    with pytest.raises(ValueError, match="quantized"):
        use_in_trainer(trainer)


@pytest.mark.cuda
def test_under_a_patch_the_trainer_needs_no_further_line(make):
    model, data = models.gpt2(), models.rows(29, token_labels)
    (one := make(model, data, None, batch=2 * torch.cuda.device_count())).train()
    args = copy.copy(one.args)
    args.per_device_train_batch_size, args._n_gpu = 2, torch.cuda.device_count()
    with dpfast.patch(balance="even", scalars="sum"):
        many = hf.Trainer(copy.deepcopy(model), args, train_dataset=data)
        alone = hf.Trainer(copy.deepcopy(model), one.args, train_dataset=data)
    many.train()
    assert losses(many) == pytest.approx(losses(one), rel=1e-5)
    assert_close(many.model.state_dict(), one.model.state_dict())
    assert all(many.model_wrapped.report().rows)
    assert alone.model_wrapped is alone.model
    assert hf.Trainer(model, args).model_wrapped is model


def test_check_command_sees_the_trainers_model(make, capsys, tmp_path):
    (tmp_path / "train.py").write_text("import sys; sys.make_trainer().train()")
    with contextlib.ExitStack() as undo, pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "make_trainer", lambda: make(models.gpt2(), models.rows(24, token_labels), None), False)
        status = main(["check", "--option", f"device_ids=['{LANES[0]}']", str(tmp_path / "train.py")], undo)
    assert (status, capsys.readouterr().err.count("ok: GPT2LMHeadModel.forward")) == (0, 1)


@pytest.mark.long
def test_importing_does_not_import_transformers():
    code = "import sys, dpfast.integrations, dpfast.distributed; sys.exit('transformers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
