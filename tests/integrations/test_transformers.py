"""transformers models straight through the wrapper."""

import copy
import functools

import pytest
import torch
import transformers as hf
from torch.testing import assert_close

from dpfast import FastDataParallel
from tests import machine
from tests.integrations import models

LANES = machine.lanes(4)
HOME = LANES[0]
CAUSAL = {
    "gpt2": models.gpt2,
    "llama": models.llama,
    "sliding window": functools.partial(models.llama, hf.MistralConfig, sliding_window=3),
}
each_causal_model = pytest.mark.parametrize("make", CAUSAL.values(), ids=CAUSAL)


def pair(model, **options):
    bare = model.double().eval().to(HOME)
    return bare, FastDataParallel(copy.deepcopy(bare), LANES, **options)


def tokens(*shape):
    return models.tokens(*shape).to(HOME)


def contents(cache):
    if isinstance(cache, hf.EncoderDecoderCache):
        return contents(cache.self_attention_cache), contents(cache.cross_attention_cache)
    return int(cache.get_seq_length()), [(layer.keys, layer.values) for layer in cache.layers]


@each_causal_model
@pytest.mark.parametrize("outputs", ["gathered", "sharded"])
@torch.no_grad()
def test_cache_from_the_last_call_is_fed_back(make, outputs):
    bare, model = pair(make(), outputs=outputs)
    ours = theirs = None
    for length in (4, 1, 2, 1):
        ids = tokens(7, length)
        actual, expected = model(ids, cache=ours), bare(ids, cache=theirs)
        ours, theirs = actual.cache, expected.cache
        assert type(ours) is type(theirs)
        assert_close(actual.logits, expected.logits)
    assert_close(contents(ours), contents(theirs))
    assert model.report().ran_once == {}


@pytest.mark.parametrize(
    "make", [hf.DynamicCache, functools.partial(hf.StaticCache, max_cache_len=8)], ids=["dynamic", "static"]
)
@pytest.mark.parametrize("rows", [4, 5, 7])
@torch.no_grad()
def test_callers_own_cache_is_filled_in_place(make, rows):
    bare, model = pair(models.llama())
    ours, theirs = make(config=bare.config), make(config=bare.config)
    for length in (4, 1, 1):
        ids = tokens(rows, length)
        actual = model(ids, cache=ours)
        assert actual.cache is ours
        assert_close(actual.logits, bare(ids, cache=theirs).logits)
    assert_close(contents(ours), contents(theirs))


@pytest.mark.parametrize("outputs", ["gathered", "sharded"])
@torch.no_grad()
def test_cache_is_edited_between_calls_and_passed_to_the_bare_model(outputs):
    def search(first, second):
        torch.manual_seed(1)
        cache = first(tokens(7, 4)).cache
        cache.reorder_cache(torch.tensor([6, 6, 0, 1, 3, 2, 2], device=HOME))
        cache = first(tokens(7, 2), cache=cache).cache
        cache.crop(-1)
        cache.batch_select_indices(torch.tensor([5, 0, 1, 2, 3], device=HOME))
        first(tokens(5, 1), cache=cache)
        return second(tokens(5, 1), cache=cache).logits

    bare, model = pair(models.gpt2(), outputs=outputs)
    assert_close(search(model, bare), search(bare, bare))


@torch.no_grad()
def test_encoder_decoder_cache():
    bare, model = pair(models.t5())
    source, ours, theirs = tokens(7, 5), None, None
    for _ in range(3):
        inputs = {"input_ids": source, "decoder_input_ids": tokens(7, 1)}
        actual, expected = model(**inputs, cache=ours), bare(**inputs, cache=theirs)
        ours, theirs = actual.cache, expected.cache
        assert_close(actual.logits, expected.logits)
    assert_close(contents(ours), contents(theirs))
    assert model.report().ran_once == {}


@pytest.mark.parametrize("outputs", ["gathered", "sharded"])
def test_gradients_flow_through_a_cache(outputs):
    prefix, rest, gradients = tokens(7, 4), tokens(7, 2), []
    for model in pair(models.gpt2(), outputs=outputs):
        model(rest, cache=model(prefix).cache).logits.square().mean().backward()
        gradients.append([p.grad for p in model.parameters()])
    assert_close(*gradients)


@pytest.mark.parametrize("make", [models.gpt2, models.llama, models.bert, models.t5])
@pytest.mark.parametrize("bare_first", [False, True])
def test_hidden_states_and_attentions_over_several_calls(make, bare_first):
    """transformers collects these with hooks that it adds to the model during the first such call."""
    network = make()
    network.set_attn_implementation("eager")
    bare, model = pair(network)
    for call, (rows, wanted) in enumerate([(7, True), (9, True), (7, False), (5, True)]):
        inputs = {"input_ids": tokens(rows, 6), "output_hidden_states": wanted, "output_attentions": wanted}
        if make is models.t5:
            inputs["decoder_input_ids"] = tokens(rows, 3)
        if bare_first and call == 0:
            model.module(**inputs)
        results = []
        for candidate in (bare, model, model.module) if call == 3 else (bare, model):
            output = candidate(**inputs)
            results.append({key: value for key, value in output.items() if key != "cache"})
            assert any(key.endswith("attentions") for key in output) == wanted
        for result in results[1:]:
            assert_close(result, results[0])


@pytest.mark.parametrize("make", [models.gpt2, models.llama, models.t5])
@pytest.mark.parametrize(
    "how", [{}, {"num_beams": 2, "num_return_sequences": 2}, {"cache_implementation": "static"}], ids=str
)
def test_generate(make, how):
    bare, model = pair(make())
    ids = tokens(7 if "num_beams" in how else 11, 3)  # with one row in a lane, generate takes another branch
    settings = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 6, "do_sample": False, **how}
    # Most tokens end a sequence, so the lanes stop at different lengths.
    settings |= {"eos_token_id": list(range(8, models.VOCABULARY)), "pad_token_id": 2, "disable_compile": True}
    generate = model.method("generate", pad_value=2)
    for _ in range(2):
        assert_close(generate(ids, **settings), bare.generate(ids, **settings))
    assert bool(model.report().ran_once) == ("num_beams" in how), model.report()  # beams are numbered across the batch
    assert not any("alone" in finding for finding in model.report().findings)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_with_dropout_replays_each_lanes_masks(reentrant):
    ids, gradients = tokens(7, 6), []
    network = models.gpt2(dropout=0.3).to(HOME).double()
    for checkpointed in (False, True):
        model = FastDataParallel(copy.deepcopy(network), LANES, scalars="row_mean")
        if checkpointed:
            model.activation_checkpointing_enable({"use_reentrant": reentrant})
        torch.manual_seed(1)
        model(ids, labels=ids, use_cache=False).loss.backward()
        gradients.append([p.grad for p in model.parameters()])
    assert_close(*gradients)
