"""Tiny random transformers without dropout, and rows for them in which some labels are ignored."""

import string

import tokenizers
import torch
import transformers as hf

from tests import machine

VOCABULARY, LENGTH = 23, 6


def gpt2(head=hf.GPT2LMHeadModel, dropout=0.0, **config):
    sizes = {"n_embd": 8, "n_layer": 2, "n_head": 2, "n_positions": 32, "initializer_range": 0.3}
    drops = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 1, "pad_token_id": 0}
    return head(hf.GPT2Config(**sizes, **drops, **tokens, **config))


def llama(kind=hf.LlamaConfig, **config):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = kind(vocab_size=VOCABULARY, num_key_value_heads=1, initializer_range=0.3, **sizes, **config)
    return hf.AutoModelForCausalLM.from_config(config)


def mixtral():
    """Its balancing loss couples the rows."""
    routing = {"num_local_experts": 4, "router_aux_loss_coef": 0.02, "output_router_logits": True}
    return llama(hf.MixtralConfig, experts_implementation="eager", **routing)


def bert(head=hf.BertForSequenceClassification, **config):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    drops = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return head(hf.BertConfig(vocab_size=VOCABULARY, initializer_range=0.3, **sizes, **drops, **config))


def t5():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = hf.T5Config(vocab_size=VOCABULARY, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
    return hf.T5ForConditionalGeneration(config)


def tokens(*shape):
    return torch.randint(2, VOCABULARY, shape)


def token_labels(row, classes=VOCABULARY):
    """Rows have different numbers of labels. Rows 3 to 5, the whole of one shard, have none."""
    labels = torch.randint(classes, (LENGTH,))
    labels[0 if row in (3, 4, 5) else 2 + row % 5 :] = -100
    return {"labels": labels}


def class_label(row):
    return {"labels": torch.tensor(-100 if row in (1, 3, 4, 5) else row % 2)}


def rows(count, labels):
    return [{"input_ids": tokens(LENGTH), **labels(row)} for row in range(count)]


def tokenizer():
    """Its words are the letters from c on."""
    words = ["[PAD]", "[EOS]", *string.ascii_lowercase[2:VOCABULARY]]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "[PAD]"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="[PAD]", eos_token="[EOS]")


def texts(count):
    """Of 1 to 5 words, each with a space after it."""
    return ["".join(f"{string.ascii_lowercase[i]} " for i in tokens(1 + row % 5)) for row in range(count)]


def training_arguments(kind, folder, lanes, **changes):
    """For batches of 12 rows. With `lanes=None` the Trainer sees one device."""
    rows = 12 // len(lanes or [0])
    settings = {
        "per_device_train_batch_size": rows,
        "per_device_eval_batch_size": rows,
        "use_cpu": machine.KIND == "cpu",
        "num_train_epochs": 1,
        "optim": "sgd",
        "learning_rate": 0.1,
        "max_grad_norm": 0,
        "logging_steps": 1,
        "logging_nan_inf_filter": False,
        "save_strategy": "no",
        "disable_tqdm": True,
        "report_to": [],
    }
    args = kind(str(folder), **settings | changes)
    if lanes is None:
        args._n_gpu = min(args.n_gpu, 1)
    return args


def logged(trainer):
    """Each figure that was logged, less those that depend on the clock."""
    clock = ("runtime", "second", "preparation_time", "flos")
    return [{k: v for k, v in entry.items() if not k.endswith(clock)} for entry in trainer.state.log_history]
