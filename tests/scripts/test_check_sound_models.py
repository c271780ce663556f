"""No false alarm: `check --allow batchnorm` passes the sound models, also under TF32."""

import pytest
import torch
from torch import nn

from tests.integrations.test_sound_models import MODELS
from tests.oracle import HOME
from tests.scripts.conftest import graded

pytestmark = [pytest.mark.long, pytest.mark.skipif(torch.cuda.device_count() < 4, reason="needs four GPUs")]

COUNTER, RECORDER = "torch counter and cache", "transformers bert with attentions"
SCRIPT = """
import sys
from torch import nn
from tests.integrations.test_sound_models import MODELS
from tests.oracle import HOME
from tests.checking.test_rounding import convolutions, images

deep = [lambda: convolutions(), lambda: convolutions(lambda: nn.BatchNorm2d(8))]
sound = [model for name, model in MODELS.items() if name not in sys.argv]
for make, batch in [*sound, *((make, lambda rows: {"input": images(rows)}) for make in deep)]:
    module = make().to(HOME).train()
    output = nn.DataParallel(module, range(4))(**{name: value.to(HOME) for name, value in batch(8).items()})
    if getattr(output, "loss", None) is not None:
        output.loss.mean().backward()
"""


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated", "ignore:enable_nested_tensor", "ignore:Was asked")
def test_only_what_nn_data_parallel_itself_gets_wrong_is_reported(command, script):
    """nn.DataParallel really loses the counter, and its threads race to add transformers' hooks for attentions."""
    make, batch = MODELS[COUNTER]
    (counter := nn.DataParallel(make().to(HOME), range(4)))(**batch(8))
    assert counter.module.calls == 0
    result = command("check", "--allow", "batchnorm", script(SCRIPT), COUNTER, RECORDER)
    assert (result.status, len(graded(result.err))) == (0, len(MODELS)), result.err
