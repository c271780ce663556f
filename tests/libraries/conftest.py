import pytest
import torch


@pytest.fixture(autouse=True)
def _precision_restored():
    """TrainingArguments(torch_compile=True) turns on TF32 for the whole process."""
    precision = torch.backends.fp32_precision
    yield
    torch.backends.fp32_precision = precision
