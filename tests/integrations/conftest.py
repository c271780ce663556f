import os

import pytest
import torch

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # trl reports each trainer that is built


@pytest.fixture(autouse=True)
def _precision_restored():
    """TrainingArguments(torch_compile=True) turns on TF32 for the whole process."""
    precision = torch.backends.fp32_precision
    yield
    torch.backends.fp32_precision = precision
