import contextlib
import copy

import datasets
import pytest
import sentence_transformers as st
import transformers as hf
from sentence_transformers.sentence_transformer import losses
from torch.testing import assert_close

import dpfast
from tests import machine
from tests.integrations import models

LANES = machine.lanes(4)


@pytest.fixture
def model(tmp_path):
    models.bert(hf.BertModel).save_pretrained(tmp_path / "bert")
    models.tokenizer().save_pretrained(tmp_path / "bert")
    settings = {"local_files_only": True, "model_kwargs": {"use_kernels": False}}  # hub kernels are downloads
    return st.SentenceTransformer(str(tmp_path / "bert"), device=str(LANES[0]), **settings)


@pytest.mark.parametrize(
    "loss",
    [
        losses.MultipleNegativesRankingLoss,
        lambda model: losses.MatryoshkaLoss(model, losses.MultipleNegativesRankingLoss(model), [8, 4]),
        lambda model: losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=7),
    ],
    ids=["in-batch negatives", "matryoshka", "cached"],
)
def test_trainer_under_a_patch(model, loss, tmp_path):
    data, results = datasets.Dataset.from_dict({"anchor": models.texts(19), "positive": models.texts(21)[2:]}), []
    for lanes in (None, LANES):
        own = copy.deepcopy(model)
        args = models.training_arguments(st.SentenceTransformerTrainingArguments, tmp_path, lanes, learning_rate=0.01)
        with dpfast.patch(device_ids=lanes) if lanes else contextlib.nullcontext():
            trainer = st.SentenceTransformerTrainer(own, args, train_dataset=data, eval_dataset=data, loss=loss(own))
        trainer.train()
        trainer.evaluate()
        results.append((models.logged(trainer), own.state_dict()))
    assert_close(results[1], results[0], rtol=1e-4, atol=1e-5)
    assert all(trainer.model_wrapped.report().rows)
    assert trainer.model_wrapped.report().ran_once == {}


@pytest.mark.parametrize("settings", [{}, {"convert_to_tensor": True, "normalize_embeddings": True, "batch_size": 2}])
def test_encode_on_every_lane(model, settings):
    texts, wrapper = models.texts(11), dpfast.FastDataParallel(model, LANES)
    assert_close(wrapper.method("encode", in_dims="items")(texts, **settings), model.encode(texts, **settings))
    assert wrapper.report().rows == [3, 3, 3, 2]
    assert wrapper.report().ran_once == {}
