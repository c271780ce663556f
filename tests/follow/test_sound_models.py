"""Followers equal Python lanes bit for bit on the sound models of other libraries."""

import pytest
import torch
from torch import nn

from tests.follow.test_followers import assert_bit_for_bit
from tests.integrations.test_sound_models import MODELS
from tests.oracle import HOME

pytestmark = [pytest.mark.cuda, pytest.mark.long]
FOLLOWED = [name for name in MODELS if not name.startswith("torch ") and "with attentions" not in name]
IN_PYTHON = ("mixtral", "deberta")  # its experts read numbers, and its positions have one dropout mask for all rows


class ByKeywords(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, keywords):
        output = self.module(**keywords)
        return [own for own in output.values() if torch.is_tensor(own)] if isinstance(output, dict) else output


@pytest.mark.parametrize("name", FOLLOWED)
def test_a_sound_model_is_followed_bit_for_bit(name, monkeypatch):
    make, inputs = MODELS[name]
    batches = [(inputs(4),) for _ in range(5)]
    report = assert_bit_for_bit(ByKeywords(make()).to(HOME).train(), batches, monkeypatch, count=2)
    assert report.followed or name.endswith(IN_PYTHON), report.not_followed
