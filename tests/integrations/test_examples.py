"""Each example on four lanes, against the bare model in a loop written for one device."""

from pathlib import Path

import pytest
import torch
import transformers as hf
from torch.nn import functional as F
from torch.testing import assert_close

from examples import detection, distilgpt2, lora, segmentation, trainer
from tests import machine, vgpu

pytestmark = pytest.mark.slow
LANES = machine.lanes(4)
HOME = LANES[0]


def train(optimizer, loss_of_step, steps):
    losses = []
    for _ in range(steps):
        loss = loss_of_step()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def test_examples_are_short():
    lengths = {path.name: len(path.read_text().splitlines()) for path in Path(lora.__file__).parent.glob("*.py")}
    assert max(lengths.values()) < 60, lengths


def test_distilgpt2():
    losses, texts = distilgpt2.main(LANES[:3], steps=2)

    tokenizer = hf.AutoTokenizer.from_pretrained(distilgpt2.NAME, pad_token="<|endoftext|>")
    bare = hf.AutoModelForCausalLM.from_pretrained(distilgpt2.NAME, use_kernels=False).to(HOME)
    batch = tokenizer(distilgpt2.TEXTS, padding=True, return_tensors="pt").to(HOME)
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    expected = train(torch.optim.SGD(bare.parameters(), lr=1e-3), lambda: bare(**batch, labels=labels).loss, 2)
    prompts = tokenizer(distilgpt2.PROMPTS, padding=True, padding_side="left", return_tensors="pt").to(HOME)
    ends = {"eos_token_id": tokenizer.convert_tokens_to_ids("."), "pad_token_id": tokenizer.pad_token_id}
    ids = bare.generate(**prompts, do_sample=False, max_new_tokens=8, **ends)
    assert losses == pytest.approx(expected, rel=1e-5)
    assert losses[1] < losses[0]
    assert texts == tokenizer.batch_decode(ids, skip_special_tokens=True)


def test_trainer(tmp_path):
    losses = trainer.main(LANES)

    bare = trainer.make_trainer(str(tmp_path), rows_per_device=16)
    bare.args._n_gpu, bare._train_batch_size = min(bare.args.n_gpu, 1), 16
    assert losses == pytest.approx((bare.train().training_loss, bare.evaluate()["eval_loss"]), rel=1e-5)


def test_lora():
    losses, _ = lora.main(LANES, steps=3)

    torch.manual_seed(0)
    bare = lora.make_model().to(HOME)
    ids = torch.randint(500, (10, 12)).to(HOME)
    optimizer = torch.optim.AdamW([p for p in bare.parameters() if p.requires_grad], lr=1e-2)
    assert losses == pytest.approx(train(optimizer, lambda: bare(input_ids=ids, labels=ids).loss, 3), rel=1e-5)


@pytest.mark.virtual
def test_only_lora_adapters_cross_links_after_the_first_step():
    def traffic(steps):
        with vgpu.trace() as trace:
            lora.main(LANES, steps)
        return sum(trace.counters.get(f"bytes {a}>{b}", 0) for a in range(4) for b in range(4) if a != b)

    weights = list(lora.make_model().parameters())
    adapters, frozen = (sum(p.nbytes for p in weights if p.requires_grad == trains) for trains in (True, False))
    traffic(1)  # probes the links
    first = traffic(1)
    later = (traffic(3) - first) / 2
    assert first > 3 * frozen > 100 * adapters
    assert 6 * adapters <= later < 6 * adapters + 4096  # out to three lanes and back; the rest is losses and buffers


def test_segmentation():
    torch.set_default_dtype(torch.float64)  # in float32, 50 layers of BatchNorm over 7 images amplify rounding
    try:
        losses, report = segmentation.main(LANES, steps=2)
        bare, images, masks = (part.to(HOME) for part in segmentation.make_task())
    finally:
        torch.set_default_dtype(torch.float32)
    optimizer = torch.optim.SGD(bare.parameters(), lr=0.01)
    expected = train(optimizer, lambda: F.cross_entropy(bare(images)["out"], masks, ignore_index=255), 2)
    assert losses == pytest.approx(expected, rel=1e-10)
    assert report.rows == [2, 2, 2, 1]
    assert not [finding for finding in report.findings if "joined" in finding]


@pytest.fixture
def in_float64():
    """Non-maximum suppression turns float32's rounding, which depends on the processor, into other boxes."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.usefixtures("in_float64")
def test_detection():
    losses, detections = detection.main(LANES, steps=2)

    bare, images, targets = detection.make_task()
    images = [image.to(HOME) for image in images]
    targets = [{key: value.to(HOME) for key, value in target.items()} for target in targets]
    optimizer = torch.optim.SGD(bare.to(HOME).parameters(), lr=0.01)
    assert losses == pytest.approx(train(optimizer, lambda: sum(bare(images, targets).values()), 2), rel=1e-5)
    with torch.no_grad():
        expected = bare.eval()(images)
    assert all(len(found["boxes"]) for found in expected)
    assert_close(detections, expected)
